"""BIDS names: who a file belongs to, and which files go with it."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_fmri.io.files import FileError, as_list, decoding, in_natural_order, is_path, name_of

#: Index levels, outermost first, and the BIDS key of each.
LEVELS = {"study": "study", "subject": "sub", "session": "ses", "task": "task", "run": "run"}
BOLD = ("_bold.nii.gz", "_bold.nii", "_bold.dtseries.nii", "_bold.func.gii")
TIME_SERIES = ("_timeseries.tsv", ".ptseries.nii")
CONFOUNDS = ("desc-confounds_timeseries.tsv", "desc-confounds_regressors.tsv")

EVENTS = ("events.tsv",)
BRAIN_MASKS = ("desc-brain_mask.nii.gz", "desc-brain_mask.nii")
NATIVE_SPACES = ("T1w", "T2w", "anat", "func", "boldref", "fsnative")

_ENTITY = re.compile(r"(?:^|_)([a-z]+)-([^_.]+)")
# Files that differ in one of these are versions of one run, or runs of different experiments.
_CHOICES = ("task", "space", "res", "den", "hemi", "desc", "seg", "atlas", "echo", "part", "rec")
_IDENTITY = ("study", "sub", "ses", "task", "acq", "dir", "run")
# In the name of a derivative, what follows the name of the run that it was made from.
_DERIVED = re.compile(r"_(space|seg|atlas|hemi|res|den|stat|desc)-.*|_[^_]*$")
_GENERIC_FOLDER = re.compile(r"(fmriprep|xcp_?d).*|derivatives|bids|raw(data)?", re.IGNORECASE)


def entities(source: Any) -> dict[str, str]:
    """The key-value pairs of a file's name, with subject and session also taken from folders."""
    return dict(_entities(os.fspath(source))) if is_path(source) else {}


@lru_cache(maxsize=2**14)
def _entities(path: str) -> dict[str, str]:
    name, *folders = reversed(path.split(os.sep)[-4:])  # noqa: PTH206 (far quicker than Path)
    found = dict(_ENTITY.findall(name))
    for folder in folders:
        if match := re.fullmatch(r"(sub|ses)-([^_.]+)", folder):
            found.setdefault(match[1], match[2])
    if found.get("run", "").isdigit():
        found["run"] = str(int(found["run"]))
    return found


def dataset_folder(path: Path) -> Path | None:
    """The folder that holds the file's ``sub-*`` folder, if it is in one."""
    depths = (depth for depth, name in enumerate(path.parts[-2:-5:-1]) if name.startswith("sub-"))
    return next((path.parents[depth + 1] for depth in depths), None)


def _raw_folder(dataset: Path) -> Path:
    """The raw data set, for a folder at or just under its ``derivatives``."""
    inside = [dataset, *dataset.parents[:2]]
    return next((folder.parent for folder in inside if folder.name == "derivatives"), dataset)


def expand(
    given: Any,
    kinds: Sequence[tuple[str, ...]],
    select: Mapping[str, Any] | None,
    keep: Callable[[list[Path]], list[Path]] = list,
) -> list[Any]:
    """The selected files and images, with each folder replaced by the runs that ``keep`` keeps."""
    select = select or {}
    sources = []
    for source in as_list(given):
        if is_path(source) and source.is_dir():
            sources += _one_version(keep(_find_files(source, kinds, select)), source, select)
        else:
            sources += _selected([source], select)
    if not sources:
        raise ValueError(f"No file matches select={dict(select)}.")
    return sources


def _find_files(
    folder: Path, kinds: Sequence[tuple[str, ...]], select: Mapping[str, Any]
) -> list[Path]:
    """The selected files of the first of ``kinds`` (name endings) that ``folder`` holds."""
    folder = _preprocessed(folder)
    patterns = ("*", "func/*", "ses-*/func/*", "sub-*/*", "sub-*/func/*", "sub-*/ses-*/func/*")
    files = [
        path
        for pattern in patterns
        for path in folder.glob(pattern)
        if not path.name.startswith(".") and not path.name.endswith(CONFOUNDS)
    ]
    files = _selected(in_natural_order(files), select)
    for endings in kinds:
        if found := [path for path in files if path.name.endswith(endings)]:
            return found
    wanted = ", ".join(f"*{ending}" for endings in kinds for ending in endings)
    chosen = f" that match {dict(select)}" if select else ""
    raise FileError(f"{folder}: there are no files named {wanted}{chosen}. List the files instead.")


def _preprocessed(folder: Path) -> Path:
    """fMRIPrep's folder within a raw data set, which stands for it; or else ``folder``."""
    inner = [*folder.glob("derivatives/*/"), *folder.glob("*/")]
    found = [path for path in inner if path.name.casefold().startswith("fmriprep")]
    found = sorted(path for path in found if any(path.glob("sub-*/")))
    if len(found) > 1:
        raise FileError(f"{folder}: it holds both {found[0]} and {found[1]}. Give one of them.")
    found += [folder / "derivatives"] if any(folder.glob("derivatives/sub-*/")) else [folder]
    return found[0]


def _selected(paths: Iterable[Path], select: Mapping[str, Any]) -> list[Path]:
    """The paths whose names have one of the wanted values for each key (None: no such key)."""
    paths = list(paths)
    for name, values in select.items():
        key = LEVELS.get(name, name)
        values = values if isinstance(values, list | tuple | set | range) else [values]
        wanted = [None if value is None else _value(key, value) for value in values]
        paths = [path for path in paths if entities(path).get(key) in wanted]
    return paths


def _value(key: str, value: Any) -> str | None:
    """A wanted value as `entities` would report it: "sub-01" is "01", and run "01" is "1"."""
    return entities(f"{key}-{str(value).removeprefix(key + '-')}").get(key)


def _one_version(paths: list[Path], folder: Path, select: Mapping[str, Any]) -> list[Path]:
    """Refuse a folder's files if they mix tasks, spaces or other versions that were not chosen."""
    volumes = [path for path in paths if path.name.endswith(BOLD[:2])]
    paths = volumes or [path for path in paths if path.suffix == ".nii"] or paths
    for key in _CHOICES:
        values = sorted({entities(path).get(key) for path in paths}, key=str)
        if len(values) > 1 and key not in select:
            example = next(value for value in values if value is not None)
            raise FileError(
                f"{folder}: the runs differ in {key}: {values}. Choose with "
                f"select={{{key!r}: {example!r}}}."
            )
    # XCP-D can also write a task's runs joined end to end, under a name without run or dir.
    names = [frozenset(_identity(path).items()) for path in paths]
    joined = {
        whole
        for name in names
        for keys in (("run",), ("dir",), ("run", "dir"))
        if (whole := frozenset(item for item in name if item[0] not in keys)) != name
    }
    return [
        path
        for path, name in zip(paths, names, strict=True)
        if name not in joined or not is_postprocessed(path)
    ]


def is_postprocessed(path: Path) -> bool:
    """Whether a file is named as XCP-D names its results."""
    return path.name.endswith(TIME_SERIES) or "_desc-denoised" in path.name


def outliers(source: Any) -> Path | None:
    """The table in which XCP-D flags the volumes that it removed or interpolated."""
    if not is_path(source) or not is_postprocessed(source):
        return None
    table: Path = source.with_name(_DERIVED.sub("", source.name, count=1) + "_outliers.tsv")
    return table if table.is_file() else None


def companions(path: Path, endings: tuple[str, ...], raw: bool = False) -> list[Path]:
    """The files that apply to ``path`` by the BIDS inheritance principle, most specific first."""
    dataset = dataset_folder(path)
    roots = [dataset or path.parent]
    if raw and dataset:
        roots += [_raw_folder(dataset), dataset / "sourcedata/raw", dataset / "sourcedata"]
    below = path.parts[len(roots[0].parts) : -1]
    depths = range(len(below), -1, -1)
    folders = [root.joinpath(*below[:depth]) for root in roots for depth in depths]
    # Comparing names as text first keeps a flat folder of thousands of runs quick.
    prefix = (path.name.split("_")[0].split(".")[0] + "_", "task-", "ses-", "run-", *endings)
    found = [
        folder / name
        for folder in dict.fromkeys(folders)
        if folder.is_dir()
        for name in os.listdir(folder)  # noqa: PTH208
        if name.endswith(endings) and name.startswith(prefix)
    ]
    applying = [file for file in found if _applies(file, path, endings)]
    return sorted(applying, key=lambda file: -len(entities(file)))


def _applies(file: Path, path: Path, endings: tuple[str, ...]) -> bool:
    keys = entities(file)
    if endings[0].startswith("desc-"):
        del keys["desc"]
    if not keys.items() <= entities(path).items():
        return False
    # Words that BIDS does not know, as in sub-01_second_events.tsv, must be the run's too.
    words = {word for word in file.name.split("_")[:-1] if not _ENTITY.match(word)}
    return words <= set(re.split("[_.]", path.name))


def beside(run: Any, endings: tuple[str, ...]) -> Path | None:
    """The run's own file with one of ``endings``, or None."""
    return next(iter(companions(run, endings)), None) if is_path(run) else None


def sidecar(path: Path) -> dict[str, Any]:
    """The JSON metadata of an image: its own sidecar over those that it inherits."""
    own = path.with_name(re.sub(r"(\.[a-z]+)?\.(nii|gii)(\.gz)?$|\.\w+$", ".json", path.name))
    files = companions(path, ("bold.json",)) if "_bold." in path.name else []
    metadata: dict[str, Any] = {}
    for file in [*reversed(files), *([own] if own.is_file() else [])]:
        with decoding(file, "a JSON sidecar"):
            metadata.update(json.loads(file.read_text(encoding="utf-8-sig")))
    return metadata


def pair(runs: list[Any], given: Any, role: str) -> list[Any]:
    """One of ``given`` for each run: by BIDS name where names disagree with the order."""
    given = as_list(given)
    if len(given) == 1 and is_path(given[0]) and given[0].is_dir():
        endings = EVENTS if role == "events" else CONFOUNDS
        files = [path for path in given[0].rglob("*.tsv") if path.name.endswith(endings)]
        given = [path for path in files if "derivatives" not in path.relative_to(given[0]).parts]
        return [_by_name(run, given, role) for run in runs]
    if len(given) == 1 and (len(runs) == 1 or role == "events"):
        given *= len(runs)
    if len(given) == len(runs) and (len(runs) == 1 or all(map(_agree, runs, given))):
        return list(given)
    if all(_identity(source) for source in [*runs, *given]):
        return [_by_name(run, given, role) for run in runs]
    raise ValueError(f"There are {len(runs)} runs and {len(given)} {role} tables; give one each.")


def _identity(source: Any) -> dict[str, str]:
    return {key: value for key, value in entities(source).items() if key in _IDENTITY}


def _agree(run: Any, other: Any) -> bool:
    own = _identity(run)
    return all(own.get(key, value) == value for key, value in _identity(other).items())


def _by_name(run: Any, candidates: list[Any], role: str) -> Any:
    own = _identity(run)
    named = [path for path in candidates if f"sub-{own.get('sub')}" in str(path)] or candidates
    matches = {path for path in named if _identity(path).items() <= own.items()}
    matches = matches or {path for path in candidates if _identity(path).items() <= own.items()}
    most = max((len(_identity(path)) for path in matches), default=0)
    best = sorted(path for path in matches if len(_identity(path)) == most)
    if len(best) != 1:
        raise FileError(
            f"{name_of(run, 'An image without a name')}: {len(best)} of the {role} files match "
            "its subject, session, task and run" + (f" ({best[0]} and {best[1]})." if best else ".")
        )
    return best[0]


def describe(sources: list[Any]) -> pd.DataFrame:
    """A row per file with its study, subject, session, task and run, where names give them."""
    found = [entities(source) for source in sources]
    columns: dict[str, Any] = {
        level: [each.get(key) for each in found] for level, key in LEVELS.items()
    }
    studies = zip(columns["study"], _study_names(sources), strict=True)
    columns["study"] = [named or folder for named, folder in studies]
    for level in ("subject", "session"):
        columns[level] = [label and f"{LEVELS[level]}-{label}" for label in columns[level]]
    columns = {level: labels for level, labels in columns.items() if any(labels)}
    if "run" in columns and all(run is None or run.isdigit() for run in columns["run"]):
        columns["run"] = pd.array([run and int(run) for run in columns["run"]], "Int64")
    return pd.DataFrame(columns, index=range(len(found)))


def _study_names(sources: list[Any]) -> list[str | None]:
    """Each data set's folder name, with as many parents as it takes to tell them apart."""
    datasets = [dataset_folder(source) if is_path(source) else None for source in sources]
    folders = [dataset and _study_folder(dataset) for dataset in datasets]
    distinct = {folder for folder in folders if folder}
    depth = 1
    while len({folder.parts[-depth:] for folder in distinct}) < len(distinct):
        depth += 1
    return ["/".join(folder.parts[-depth:]) if folder else None for folder in folders]


def _study_folder(dataset: Path) -> Path:
    """The nearest folder with a name of its own: many studies have one called ``fmriprep``."""
    folder = _raw_folder(dataset)
    while _GENERIC_FOLDER.fullmatch(folder.name):
        folder = folder.parent
    return folder


def refuse_duplicates(sources: list[Any], table: pd.DataFrame) -> None:
    """Refuse a file given twice, and two versions of one run."""
    seen: dict[Any, int] = {}
    studies = table["study"].tolist() if "study" in table else [None] * len(sources)
    for position, (source, study) in enumerate(zip(sources, studies, strict=True)):
        if not is_path(source):
            continue
        keys = _identity(source)
        # Names that BIDS does not cover, such as sub-01_first and sub-01_second, are distinct.
        rest = _ENTITY.sub(lambda m: "" if m[1] in _CHOICES + _IDENTITY else m[0], source.name)
        key = (str(study), *keys.items(), rest.split(".")[0]) if "sub" in keys else source
        if (first := seen.setdefault(key, position)) != position:
            raise FileError(
                f"{source}: duplicate of {sources[first]}, with the same subject, session, task "
                "and run. Give each run once."
            )
