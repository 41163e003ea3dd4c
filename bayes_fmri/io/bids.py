"""BIDS names, as each release of fMRIPrep and XCP-D writes them: what a file is, and whose."""

import os
import re
from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_fmri.io.files import FileError, is_path, name_of

#: The BIDS key of each index level that a name can give.
KEYS = {"study": "study", "subject": "sub", "session": "ses", "task": "task", "run": "run"}
#: What tells apart two runs of one number.
ACQUISITIONS = ("acq", "ce", "trc", "dir", "chunk")
#: Files that differ only in these are versions of one run. Every other entity makes another run.
VERSIONS = (
    *("space", "cohort", "res", "den", "hemi", "desc", "variant", "seg", "atlas", "stat"),
    *("echo", "part", "rec", "proc", "flip", "inv", "mt"),
)

# How names end, once `modern_name` has rewritten them.
BOLD = ("_bold.nii", "_bold.dtseries.nii", "_bold.func.gii")
TIME_SERIES = ("_timeseries.tsv", ".ptseries.nii")
CONFOUNDS, BRAIN_MASK = "desc-confounds_timeseries.tsv", "desc-brain_mask.nii"
EVENTS, OUTLIERS, MOTION = "events.tsv", "outliers.tsv", "motion.tsv"

_RENAMED = {
    r"\.gz$": "",
    # fMRIPrep before 1.2, and its confounds and surfaces before 20.2.
    r"(bold_confounds|desc-confounds_regressors)\.tsv$": CONFOUNDS,
    r"_bold(.*)_brainmask\.": r"\1_desc-brain_mask.",
    r"_bold(.*)_variant-(\w*AROMA\w*)_preproc\.": r"\1_desc-\2_bold.",
    r"_bold(.*)_preproc\.": r"\1_desc-preproc_bold.",
    r"_bold(_space-[^_.]+)\.([LR])\.func": r"\1_hemi-\2_bold.func",
    r"(_hemi-[LR])\.func": r"\1_bold.func",
    # Early XCP-D.
    r"desc-residual(_?[sS]mooth\w*?)_bold": "desc-denoisedSmoothed_bold",
    r"desc-residual_bold": "desc-denoised_bold",
    r"desc-timeseries_bold\.tsv$": "timeseries.tsv",
    r"desc-(filtered|framewisedisplacement)_(motion|bold)\.tsv$": MOTION,
    # SPM puts a letter in front for each step.
    r"^([a-z]{1,6})(sub-.*)_bold\.": r"\2_proc-\1_bold.",
}
_RENAMINGS = [(re.compile(old), new) for old, new in _RENAMED.items()]
_ENTITY = re.compile(r"(?:^|_)([a-z]+)-([^_.]+)")
_MOST_NESTED = 5  # Folders from a person's down to a map: sub-01/ses-1/func/run1.feat/stats.
_GENERIC_FOLDER = re.compile(r"(?i)(fmriprep|xcp_?d).*|derivatives|sourcedata|bids|raw(data)?")


@lru_cache(maxsize=2**16)
def modern_name(name: str) -> str:
    """A file's name as today's pipelines would write it, without ``.gz``."""
    for old, new in _RENAMINGS:
        name = old.sub(new, name)
    return name


def entities(source: Any) -> dict[str, str]:
    """The key-value pairs of a file's name, with subject and session also taken from folders."""
    return dict(_entities(os.fspath(source))) if is_path(source) else {}


@lru_cache(maxsize=2**16)
def _entities(path: str) -> dict[str, str]:
    name, *folders = reversed(path.split(os.sep))  # noqa: PTH206 (far quicker than Path)
    found = dict(_ENTITY.findall(modern_name(name)))
    for folder in filter(is_bids_folder, folders[:_MOST_NESTED]):
        found = {k: label for k, label in _ENTITY.findall(folder) if k in ("sub", "ses")} | found
    indices = [key for key in ("run", "echo", "chunk") if found.get(key, "").isdigit()]
    return found | {key: str(int(found[key])) for key in indices}


def identity(source: Any) -> frozenset[tuple[str, str]]:
    """The entities that all versions of a run share."""
    return frozenset(item for item in entities(source).items() if item[0] not in VERSIONS)


def words(source: Any, ending: str = "") -> frozenset[Any]:
    """The entities of a name before its ``ending``, and the words that BIDS does not know."""
    if not is_path(source):
        return frozenset()
    stem = modern_name(source.name).removesuffix(ending)
    others = filter(None, re.split("[_.]", _ENTITY.sub("", stem)))
    return frozenset([*entities(f"{source.parent}{os.sep}{stem}").items(), *others])


def is_derived(source: Any) -> bool:
    """Whether a name is that of a pipeline's result."""
    return bool(entities(source).keys() & {"desc", "space", "seg", "atlas"})


def is_postprocessed(source: Any) -> bool:
    """Whether a file is named as XCP-D names its results."""
    is_table = is_path(source) and modern_name(source.name).endswith(TIME_SERIES)
    return is_table or entities(source).get("desc", "").startswith(("denoised", "interpolated"))


def is_denoised(source: str) -> bool:
    """Whether AROMA, XCP-D or the like has taken the confounds out of an image."""
    name = re.sub(r"(sub|ses|task|acq)-[^_]*", "", Path(source).name)
    return bool(re.search("(?i)aroma|denoised|interpolated", name))


class NameIndex:
    """Files by the words of their names, to find those that apply to a run without a search."""

    def __init__(self, files: dict[Path, frozenset[Any]]) -> None:
        counts = Counter(word for own in files.values() for word in own)
        self.words = files
        self.by_rarest_word = defaultdict(list)
        for file, own in files.items():
            self.by_rarest_word[min(own, key=counts.__getitem__, default=None)].append(file)

    def applying(self, run: frozenset[Any]) -> list[Path]:
        """The files whose words are all among those of ``run``: nearest, then fullest, first."""
        found = [file for word in (None, *run) for file in self.by_rarest_word.get(word, ())]
        found = [file for file in found if self.words[file] <= run]
        return sorted(found, key=lambda file: (-_depth(file), -len(self.words[file]), file))

    def best(self, files: list[Path], run: Any) -> Path:
        """The first of the files that apply, unless another beside it has as good a claim."""
        for other in files[1:]:
            is_beside = _depth(other) == _depth(files[0])
            if is_beside and not self.words[other] < self.words[files[0]]:
                raise FileError(f"{run}: both {files[0]} and {other} apply to it. Keep one.")
        return files[0]


def is_bids_folder(name: str) -> bool:
    """Whether a folder is one of those between a data set and its runs."""
    return name == "func" or name.startswith(("sub-", "ses-"))


def _depth(file: Path) -> int:
    return sum(map(is_bids_folder, file.parts[-4:-1]))


def dataset_folder(folder: Path) -> Path | None:
    """The folder that holds the ``sub-*`` folder that ``folder`` is, or is in."""
    upwards = folder.parts[::-1][:_MOST_NESTED]
    depths = (depth for depth, name in enumerate(upwards) if name.startswith("sub-"))
    return next((folder.parents[depth] for depth in depths), None)


def project_folder(dataset: Path) -> Path:
    """The folder that holds the ``derivatives`` that a data set is in; or else the data set."""
    inside = [dataset, *dataset.parents[:3]]
    return next((folder.parent for folder in inside if folder.name == "derivatives"), dataset)


def describe(sources: list[Any]) -> pd.DataFrame:
    """A row per file with its study, subject, session, task and run, where names give them."""
    found = [entities(source) for source in sources]
    columns: dict[str, Any] = {name: [one.get(key) for one in found] for name, key in KEYS.items()}
    studies = zip(columns["study"], _study_names(sources), strict=True)
    columns["study"] = [named or folder for named, folder in studies]
    for level in ("subject", "session"):
        columns[level] = [label and f"{KEYS[level]}-{label}" for label in columns[level]]
    columns = {level: labels for level, labels in columns.items() if any(labels)}
    if "run" in columns and all(run is None or run.isdigit() for run in columns["run"]):
        columns["run"] = pd.array([run and int(run) for run in columns["run"]], "Int64")
    return pd.DataFrame(columns, index=range(len(found)))


def _study_names(sources: list[Any]) -> list[str | None]:
    """Each data set's folder name, with as many parents as it takes to tell them apart."""
    datasets = [dataset_folder(source.parent) if is_path(source) else None for source in sources]
    folders = {dataset: project_folder(dataset) for dataset in set(datasets) if dataset}
    for dataset in folders:  # Many studies have a folder called fmriprep.
        while _GENERIC_FOLDER.fullmatch(folders[dataset].name):
            folders[dataset] = folders[dataset].parent
    distinct, depth = set(folders.values()), 1
    while len({folder.parts[-depth:] for folder in distinct}) < len(distinct):
        depth += 1
    return ["/".join(folders[dataset].parts[-depth:]) if dataset else None for dataset in datasets]


def with_acquisitions(about: pd.DataFrame, sources: list[Any]) -> pd.DataFrame:
    """Name the runs in full, as in ``dir-AP_run-1``, if acquisitions share a run's number."""
    found = [entities(source) for source in sources]
    keys = [key for key in ACQUISITIONS if len({one.get(key) for one in found}) > 1]
    if not keys:
        return about
    numbers = about["run"] if "run" in about else [None] * len(about)
    names = [
        "_".join([f"{key}-{one[key]}" for key in keys if key in one] + [f"run-{n}"] * pd.notna(n))
        for one, n in zip(found, numbers, strict=True)
    ]
    runs = about.filter(list(KEYS)).assign(named=names).drop_duplicates()
    is_shared = runs.assign(named=0).duplicated().any()
    return about.assign(run=[name or "run-1" for name in names]) if is_shared else about


def refuse_duplicates(sources: list[Any], about: pd.DataFrame | None) -> None:
    """Refuse a file that is given twice and, for runs with a row in ``about``, two versions."""
    seen: dict[Any, int] = {}
    studies = about["study"].tolist() if about is not None and "study" in about else None
    for position, source in enumerate(sources):
        keys: list[Any] = [id(source)]
        if is_path(source):
            own, name = identity(source), modern_name(source.name)
            keys = [(os.path.realpath(source), own), source.with_name(name)]
            if about is not None and "sub" in dict(own):
                # Names that BIDS does not cover, such as sub-01_first and sub-01_second, differ.
                study = studies and str(studies[position])
                keys.append((study, own, _ENTITY.sub("", name).split(".")[0]))
        for key in keys:
            if (first := seen.setdefault(key, position)) != position:
                raise FileError(
                    f"{name_of(source, f'Image {position}')}: duplicate of "
                    f"{name_of(sources[first], f'image {first}')}, the same file or another "
                    "version of the same run. Give each once."
                )
