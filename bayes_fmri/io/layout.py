"""Finding runs in folders, and the files that go with each. Every folder is listed once."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from isal import igzip

from bayes_fmri.io import bids
from bayes_fmri.io.files import (
    FileError,
    Summary,
    as_list,
    decoding,
    downloaded,
    in_natural_order,
    is_path,
)

_RAW_FOLDERS = ("", "rawdata", "sourcedata/raw", "sourcedata", "raw", "bids", "BIDS")
_TOOLS = ("derivatives", "fmriprep", "xcp")


class Layout:
    """What one reading has learnt of the folders, and its summary of what it found."""

    def __init__(self) -> None:
        self.summary = Summary()
        self._listing, self._json = cache(_listing), cache(_read_json)
        self._index, self._upstream = cache(self._new_index), cache(self._new_upstream)
        self._runs_in, self._derived = cache(self._new_runs_in), cache(self._new_derived)

    def expand(
        self,
        given: Any,
        kinds: Sequence[tuple[str, ...]],
        select: Mapping[str, Any] | None,
        keep: Callable[[list[Path]], list[Path]] = list,
    ) -> list[Any]:
        """The selected files and images. A folder gives the first of ``kinds`` that it holds."""
        select = select or {}
        sources: list[Any] = []
        for source in as_list(given):
            if is_path(source) and source.is_dir():
                found = keep(self._in_folder(source, kinds, select))
                sources += map(downloaded, self._one_version(found, source, select))
            else:
                sources += self._selected([source], select)
        if not sources:
            raise ValueError(f"No file matches select={dict(select)}.")
        why = "further file(s) of the same runs: sidecars, headers, copies or joined runs"
        sources = self._without(_without_repeats, sources, why)
        paths = [source for source in sources if is_path(source)]
        self.summary["Files", "image(s) in memory"] += len(sources) - len(paths)
        for drive in {path.anchor for path in paths}:
            common = os.path.commonpath({path.parent for path in paths if path.anchor == drive})
            folder = _as_typed(Path(common))
            for found_in in (bids.entities(path) for path in paths if path.anchor == drive):
                version = [f"{key}-{found_in[key]}" for key in bids.VERSIONS if key in found_in]
                self.summary["Files", " ".join([*version, f"file(s) under {folder}"])] += 1
        return sources

    def _without(self, choose: Callable[[Any], Iterable[Any]], files: Any, why: str) -> list[Any]:
        kept = list(choose(files))
        self.summary["Left out", why] += len(files) - len(kept)
        return kept

    def _selected(self, files: list[Any], select: Mapping[str, Any]) -> list[Any]:
        """The files whose names have one of the wanted values for each key (None: no such key)."""
        for name, values in select.items():
            key = bids.KEYS.get(name, name)
            values = values if isinstance(values, list | tuple | set | range) else [values]
            # "sub-01" is "01", and run "01" is "1".
            written = [f"{key}-{str(value).removeprefix(key + '-')}" for value in values]
            wanted = {bids.entities(text).get(key) for text in written}
            wanted |= {None} if None in values else set()
            kept = [file for file in files if bids.entities(file).get(key) in wanted]
            self.summary["Left out", f"file(s) of another {name}"] += len(files) - len(kept)
            files = kept
        return files

    def _in_folder(
        self, folder: Path, kinds: Sequence[tuple[str, ...]], select: Mapping[str, Any]
    ) -> list[Path]:
        """A folder's files, or those that a pipeline made from them."""
        dataset = (bids.is_bids_folder(folder.name) and bids.dataset_folder(folder)) or folder
        for endings in kinds:
            files = self._files(folder, endings)
            is_derived = any(map(bids.is_derived, files))
            if not is_derived and not (files and endings != bids.BOLD):
                below = folder.relative_to(dataset)
                made = self._preprocessed(dataset, below, endings)
                done = set(map(bids.identity, made))
                lacking = {bids.identity(file) for file in files if made} - done
                self.summary["Left out", "raw run(s) with no preprocessed one"] += len(lacking)
                files = made or files
            if found := self._selected(in_natural_order(files), select):
                return found
        wanted = ", ".join(f"*{ending}" for endings in kinds for ending in endings)
        chosen = f" that match {dict(select)}" if select else ""
        raise FileError(f"{folder}: there are no files named {wanted}{chosen}. List them instead.")

    def _files(self, folder: Path, endings: tuple[str, ...]) -> list[Path]:
        files, folders = self._listing(folder)
        found = [folder / name for name, modern in files.items() if modern.endswith(endings)]
        found = [path for path in found if not files[path.name].endswith(bids.CONFOUNDS)]
        inner = filter(bids.is_bids_folder, folders)
        return found + [path for name in inner for path in self._files(folder / name, endings)]

    def _preprocessed(self, dataset: Path, below: Path, endings: tuple[str, ...]) -> list[Path]:
        """The files of the derivative that stands for a raw data set: fMRIPrep's, if any."""
        found = {one: self._files(one / below, endings) for one in self._derived(dataset)}
        ranks = {
            one: (
                any(part.casefold().startswith("fmriprep") for part in one.parts[-2:]),
                any(bids.entities(file).get("desc") == "preproc" for file in files),
            )
            for one, files in found.items()
            if files
        }
        best = [one for one, rank in ranks.items() if rank == max(ranks.values())]
        if len(best) > 1:
            raise FileError(f"{dataset}: both {best[0]} and {best[1]} hold its runs. Give one.")
        return found[best[0]] if best else []

    def _new_derived(self, dataset: Path) -> list[Path]:
        """The data sets that pipelines made from this one, inside it or beside it."""
        inside = [dataset / n for n in self._listing(dataset)[1] if n.casefold().startswith(_TOOLS)]
        found = [one for folder in inside for one in self._datasets(folder)]
        if (dataset / ".gitmodules").exists():  # DataLad leaves empty what was not installed.
            for folder in dataset.glob("derivatives/fmriprep*/"):
                if not any(folder.iterdir()):
                    raise FileError(f"{folder}: it is empty. Fetch it, or list the raw runs.")
        for above in dataset.parents[:2]:
            others = self._datasets(above / "derivatives")
            others += [above] * self._is_derivative(above)
            found += [one for one in others if one != dataset and dataset in self._upstream(one)]
        return sorted(set(found))

    def _is_derivative(self, folder: Path) -> bool:
        """Whether a folder is a pipeline's results, which may hold their raw data."""
        about = folder / "dataset_description.json"
        kind = os.access(about, os.R_OK) and self._json(about).get("DatasetType")
        return kind == "derivative" or folder.name.casefold().startswith(_TOOLS[1:])

    def _datasets(self, folder: Path, depth: int = 3) -> list[Path]:
        files, inner = self._listing(folder) if os.access(folder, os.R_OK) else ({}, [])
        for name in (name for name in files if name.casefold().startswith(_TOOLS)):
            downloaded(folder / name)
        if any(name.startswith("sub-") for name in inner):
            return [folder]
        inner = [name for name in inner if depth and name not in ("sourcedata", "work")]
        return [one for name in inner for one in self._datasets(folder / name, depth - 1)]

    def _new_upstream(self, dataset: Path) -> list[Path]:
        """The data sets that this one was made from: where it says, then where they usually are."""
        found = [dataset]
        for one in found:
            about = one / "dataset_description.json"
            described = self._json(about) if os.path.lexists(about) else {}
            with decoding(about, "a description of a data set"):
                named = described.get("DatasetLinks", {})
                links = [named.get("raw"), *(named[k] for k in named if k != "templateflow")]
                links += [source.get("URL") for source in described.get("SourceDatasets", [])]
                places = [unquote(re.sub("^file:(//)?", "", link)) for link in links if link]
            near = [one / place for place in places]
            if (project := bids.project_folder(one)) != one:
                near += [project / name for name in _RAW_FOLDERS]
            near += [one / "sourcedata/raw", one / "sourcedata"]
            near = [Path(os.path.normpath(one)) for one in near if os.access(one, os.R_OK)]
            found += [folder for folder in dict.fromkeys(near) if folder not in found]
        return found[1:]

    def _one_version(self, paths: list[Path], folder: Path, select: Mapping[str, Any]) -> Any:
        """Refuse a folder's files if they mix tasks, contrasts, spaces or other versions."""
        paths = self._without(_one_format, paths, "surface file(s), where there are volumes")
        for key in ("task", "contrast", *bids.VERSIONS):
            values = sorted({bids.entities(path).get(key) for path in paths}, key=str)
            if len(values) > 1 and key not in select:
                example = next(value for value in values if value is not None)
                raise FileError(
                    f"{folder}: the files differ in {key}: {values}. Choose with "
                    f"select={{{key!r}: {example!r}}}."
                )
        return paths

    def _new_index(self, folder: Path, ending: str) -> bids.NameIndex:
        files = self._listing(folder)[0].items()
        found = {name.removesuffix(".gz"): name for name, new in files if new.endswith(ending)}
        paths = [folder / name for name in found.values()]
        return bids.NameIndex({path: bids.words(path, ending) for path in paths})

    def _inherited(self, run: Path, ending: str, upstream: bool) -> Iterable[Any]:
        """The index of each folder that a run inherits from, nearest first, and what applies."""
        dataset = bids.dataset_folder(run.parent) or run.parent
        below, own = run.parts[len(dataset.parts) : -1], bids.words(run)
        for root in [dataset, *(self._upstream(dataset) if upstream else ())]:
            for depth in range(len(below), -1, -1):
                index = self._index(root.joinpath(*below[:depth]), ending)
                if index.words and (files := index.applying(own)):
                    yield index, files

    def companion(self, run: Any, ending: str) -> Path | None:
        """The run's events, by the inheritance principle, or a file made for this very run."""
        is_shared = ending == bids.EVENTS
        for index, files in self._inherited(run, ending, is_shared) if is_path(run) else ():
            if files := [one for one in files if is_shared or _is_made_for(one, run, ending)]:
                return downloaded(index.best(files, run))
        return None

    def sidecar(self, run: Any) -> dict[str, Any]:
        """The JSON metadata of a file: its own sidecar over those that it inherits."""
        if not is_path(run):
            return {}
        stem = re.sub(r"\.\w+(\.gz)?$", "", run.name)
        own = [f"{name}.json" for name in (stem, re.sub(r"\.(func|[dp]tseries)$", "", stem))]
        files = [run.with_name(name) for name in own if name in self._listing(run.parent)[0]]
        if "_bold." in bids.modern_name(run.name):
            files += [one for _, found in self._inherited(run, "bold.json", False) for one in found]
        return {key: value for one in reversed(files) for key, value in self._json(one).items()}

    def originals(self, run: Any) -> list[Path]:
        """The same run, or its confounds, at earlier steps of the pipeline. The rawest is last."""
        if not bids.is_derived(run):
            return []
        dataset = bids.dataset_folder(run.parent) or run.parent
        roots = self._upstream(dataset)
        if bids.is_postprocessed(run):
            roots = [dataset, *self._derived(bids.project_folder(dataset)), *roots]
        found = [self._runs_in(root / run.parent.relative_to(dataset)) for root in roots]
        return [path for runs in found for path in runs.get(bids.identity(run), [])]

    def _new_runs_in(self, folder: Path) -> dict[Any, list[Path]]:
        runs: dict[Any, list[Path]] = {}
        for name, modern in self._listing(folder)[0].items():
            if modern.endswith((*bids.BOLD, bids.CONFOUNDS)) and not bids.is_denoised(name):
                runs.setdefault(bids.identity(folder / name), []).append(folder / name)
        return runs


def _as_typed(folder: Path) -> str:
    """A folder from the working one if it lies there, so that a summary can be shared."""
    if folder == (here := Path.cwd()):
        return "the working folder"
    return str(folder.relative_to(here) if here in folder.parents else folder)


def _listing(folder: Path) -> tuple[dict[str, str], list[str]]:
    """The modern name of each file in a folder, dangling links included, and its folders."""
    if not folder.is_dir():
        return {}, []
    entries = {entry.name: entry.is_dir() for entry in os.scandir(folder) if entry.name[0] != "."}
    files = {name: bids.modern_name(name) for name in sorted(entries) if not entries[name]}
    return files, sorted(entries.keys() - files.keys())


def _read_json(path: Path) -> dict[str, Any]:
    with decoding(path, "a JSON sidecar"):
        return dict(json.loads(downloaded(path).read_text(encoding="utf-8-sig")))


def _is_made_for(file: Path, run: Path, ending: str) -> bool:
    spaces = {bids.entities(path).get("space") for path in (file, run)}
    is_own = bids.identity(file) == bids.identity(run)
    return is_own and (ending != bids.BRAIN_MASK or len(spaces) == 1)


def _one_format(paths: list[Path]) -> list[Path]:
    volumes = [path for path in paths if bids.modern_name(path.name).endswith(bids.BOLD[0])]
    return volumes or [path for path in paths if path.suffix == ".nii"] or paths


def _without_repeats(sources: list[Any]) -> Iterable[Any]:
    """Leave out what a wildcard or a folder gives beside a run, and holds nothing new."""
    paths = {source for source in sources if is_path(source)}
    # XCP-D can also write a task's runs joined end to end, under a name without run or dir.
    joined = {
        (path.parent, whole)
        for path in paths
        for keys in (("run",), ("dir",), ("run", "dir"))
        if (whole := frozenset(i for i in bids.identity(path) if i[0] not in keys))
        != bids.identity(path)
    }
    images = {re.sub(r"\.(nii|img)(\.gz)?$", "", str(path)) for path in paths}
    for source in sources:
        if is_path(source):
            part = re.fullmatch(r"(.*)\.(hdr|hdr\.gz|mat)", str(source))
            is_part = source.suffix == ".json" or (part and part[1] in images)
            is_joined = (source.parent, bids.identity(source)) in joined
            if is_part or (is_joined and bids.is_postprocessed(source)) or _is_copy(source, paths):
                continue
        yield source


def _is_copy(path: Path, others: set[Path]) -> bool:
    """Whether a file is another of ``others``, compressed."""
    if path.suffix != ".gz" or path.with_suffix("") not in others:
        return False
    with decoding(path, "gzip"):
        return bool(igzip.decompress(path.read_bytes()) == path.with_suffix("").read_bytes())  # type: ignore[no-untyped-call]
