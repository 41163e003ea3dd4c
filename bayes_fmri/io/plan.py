"""Checking every header and table, and deciding what to read, before any voxel is read."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io import bids
from bayes_fmri.io.cleaning import Preprocessing, beside, find_confounds, read_nuisance
from bayes_fmri.io.events import LABEL, in_window, label_column, read_events, recorded
from bayes_fmri.io.files import FileError, as_list, is_path, name_of, naming
from bayes_fmri.io.images import Image
from bayes_fmri.io.parts import Betas, Run, require_grid
from bayes_fmri.io.space import Space, build_space, read_mask, without_empty_regions
from bayes_fmri.io.tables import find_column, read_table, with_types
from bayes_fmri.io.timing import per_file, run_timing

_EVENTS = ("events.tsv",)
_BRAIN_MASKS = ("desc-brain_mask.nii.gz", "desc-brain_mask.nii")
_FILE_COLUMNS = ("file", "filename", "path", "image")
_LEVEL_COLUMNS = {
    "study": ("study",),
    "site": ("site",),
    "subject": ("subject", "participant_id", "subject_id", "sub"),
    "session": ("session", "session_id", "ses"),
    "task": ("task",),
    "run": ("run",),
}
_BETAS_PER_PART = 64


@dataclass(frozen=True)
class Plan:
    """The space, the parts to read, and a row of ``table`` for each example that they give."""

    space: Space
    parts: list[Run | Betas]
    rows: list[Array]
    table: pd.DataFrame
    labels: pd.Series


def plan_trials(
    images: Any,
    events: Any = None,
    *,
    mask: Any = None,
    atlas: Any = None,
    atlas_labels: Any = None,
    like: Any = None,
    label: str | None = None,
    conditions: Iterable[Any] | None = None,
    metadata: Any = None,
    select: Mapping[str, Any] | None = None,
    confounds: Any = "auto",
    tr: Any = None,
    override_tr: bool = False,
    drop_unrecorded: bool = False,
    **preprocessing: Any,
) -> Plan:
    """Plan the work of `read_trials`, which documents the arguments."""
    space = None if like is None else _space_of(like, mask, atlas, preprocessing)
    settings = (space and space.preprocessing) or Preprocessing(**preprocessing)
    sources = _find_images(images, events, select or {})
    names = [name_of(source, f"Image {position}") for position, source in enumerate(sources)]
    if space is None:
        first = Image(sources[0], names[0])
        if mask is None and atlas is None:
            mask = _common_mask(sources, names, first)
        space = without_empty_regions(build_space(first, mask, atlas, atlas_labels))
    reference = names[0] if like is None else "the fitted model"
    headers = []
    for source, name in zip(sources, names, strict=True):
        image = Image(source, name)
        require_grid(image, space, reference)
        headers.append(image.header)
    about = _describe(sources, metadata)
    wanted = _Wanted(label, conditions, needs_labels=like is None)

    if _are_betas(events, [header.n_volumes for header in headers]):
        if preprocessing or tr is not None or not (confounds is None or confounds == "auto"):
            raise ValueError("Beta images are read as they are: tr and cleaning do not apply.")
        parts, table, rows = _plan_betas(sources, headers, events, about, wanted)
        found = replace(space, preprocessing=None)
    else:
        bids.refuse_duplicates(sources, about)
        if like is not None and not settings.has_confounds and isinstance(confounds, str):
            confounds = None if confounds == "auto" else confounds
        tables = find_confounds(sources, confounds)
        settings = replace(settings, has_confounds=tables[0] is not None)
        runs = zip(sources, headers, _find_events(sources, events), tables, strict=True)
        trs = per_file(tr, len(sources))
        parts = [
            _plan_run(*run, seconds, override_tr, drop_unrecorded, settings, wanted)
            for run, seconds in zip(runs, trs, strict=True)
        ]
        parts, table, rows = _tabulate_runs(parts, about)
        found = replace(space, preprocessing=settings)
    if like is not None and (difference := space.difference(found)):
        raise ValueError(f"These images cannot be read as the model's were: {difference}.")
    return Plan(found if like is None else space, parts, rows, *_finish(table, wanted))


@dataclass(frozen=True)
class _Wanted:
    """Which column holds the labels, and which labels become examples."""

    label: str | None
    conditions: Any
    needs_labels: bool

    @property
    def names(self) -> list[Any]:
        return [self.conditions] if np.isscalar(self.conditions) else list(self.conditions)

    def matches(self, labels: pd.Series, name: Any) -> Array:
        same = labels.astype(str) == str(name)
        if not isinstance(name, str):
            same |= pd.to_numeric(labels, errors="coerce") == name
        return np.asarray(same)

    def rows(self, labels: pd.Series) -> Array:
        if self.conditions is None:
            return np.array(labels.notna())
        return np.array([self.matches(labels, name) for name in self.names]).any(axis=0)


def _space_of(like: Any, mask: Any, atlas: Any, preprocessing: dict[str, Any]) -> Space:
    steps = [step for _, step in getattr(like, "steps", ())]
    candidates = [like, getattr(like, "space", None)]
    candidates += [getattr(model, "space_", None) for model in [like, *steps]]
    space = next((found for found in candidates if isinstance(found, Space)), None)
    if space is None:
        raise ValueError("like takes Trials, or a model that was fitted to the X of read_trials.")
    if mask is not None or atlas is not None:
        raise ValueError("like brings its own mask or atlas; leave mask and atlas out.")
    if space.preprocessing is not None:
        asked = Preprocessing(**asdict(space.preprocessing) | preprocessing)
        if difference := space.difference(replace(space, preprocessing=asked)):
            raise ValueError(f"like brings its own settings, and these are {difference}.")
    return space


def _find_images(images: Any, events: Any, select: Mapping[str, Any]) -> list[Any]:
    sources: list[Any] = []
    for source in as_list(images):
        if not (is_path(source) and source.is_dir()):
            sources += bids.selected([source], select) if select else [source]
            continue
        runs = bids.find_files(source, bids.BOLD, select=select)
        if events is None:  # A task that has no events at all is a resting scan.
            tasks = {bids.entities(run).get("task") for run in runs if _own_events(run)}
            runs = [run for run in runs if bids.entities(run).get("task") in tasks] or runs
        sources += bids.one_version(runs, source, select)
    if not sources:
        raise ValueError(f"No image matches select={dict(select)}.")
    return sources


def _own_events(run: Any) -> Path | None:
    return next(iter(bids.companions(run, _EVENTS, raw=True)), None) if is_path(run) else None


def _find_events(sources: list[Any], events: Any) -> list[Any]:
    if events is not None:
        return bids.pair(sources, events, "events")
    found = [_own_events(source) for source in sources]
    if None in found:
        raise FileError(
            f"{name_of(sources[found.index(None)], 'The image')}: no events file goes with it. "
            "Pass events=: the files, or the raw BIDS folder."
        )
    return found


def _common_mask(sources: list[Any], names: list[str], first: Image) -> Array:
    """What all of fMRIPrep's brain masks cover, or else where every image has data."""
    inside = np.ones(first.grid.size, bool)
    everywhere = Space(first.grid, np.empty(0, int))
    for source, name in zip(sources, names, strict=True):
        image = Image(source, name)
        require_grid(image, everywhere, names[0])
        if image.grid.kind == "NIfTI" and (brain := beside(source, _BRAIN_MASKS)):
            inside &= read_mask(brain, image)
        else:
            volumes = next(image.chunks())
            inside &= np.isfinite(volumes).all(axis=0) & volumes.any(axis=0)
        if not inside.any():
            raise FileError(f"{name}: it has no data where the other images do. Pass mask=.")
    return inside.reshape(first.grid.shape, order="F")


def _describe(sources: list[Any], metadata: Any) -> pd.DataFrame:
    """A row of index levels per image: from its name, then from ``metadata``."""
    about = bids.describe(sources)
    if metadata is None:
        return about
    if isinstance(metadata, Mapping):
        metadata = pd.DataFrame(dict(metadata), index=range(len(sources)))
    with naming(name_of(metadata, "metadata")):
        table = _name_levels(read_table(metadata))
        if len(table) != len(sources):
            raise ValueError(f"there are {len(table)} rows for {len(sources)} images.")
        table = with_types(table, text=["study", "site", "subject", "session"])
    return about.assign(**table.reset_index(drop=True))


def _name_levels(table: pd.DataFrame) -> pd.DataFrame:
    found = {find_column(table, *names): level for level, names in _LEVEL_COLUMNS.items()}
    return table.rename(columns=found)


def _are_betas(events: Any, counts: list[int]) -> bool:
    """Images are betas when each is one map, or when their table has no onsets."""
    if max(counts) == 1:
        return True
    if events is None:
        return False
    first = events[0] if isinstance(events, list | tuple) and len(events) == 1 else events
    if isinstance(first, pd.DataFrame) or (is_path(first) and Path(first).is_file()):
        with naming(name_of(first, "events")):
            table = read_table(first)
        return find_column(table, "onset") is None and len(table) == sum(counts)
    return np.ndim(first) == 1 and not is_path(first) and len(first) == sum(counts)


def _plan_run(
    source: Any,
    header: Any,
    events_source: Any,
    confounds: Any,
    tr: float | None,
    override_tr: bool,
    drop_unrecorded: bool,
    settings: Preprocessing,
    wanted: _Wanted,
) -> Run:
    with naming(header.name):
        tr, start = run_timing(source, header, tr, override_tr)
        if tr is None:
            raise ValueError(
                "the TR is missing from the header and any sidecar. Pass tr= in seconds."
            )
    times = start + tr * np.arange(header.n_volumes)
    nuisance = read_nuisance(confounds, header.n_volumes, settings, header.name)
    with naming(f"{name_of(events_source, 'The events')} (for {header.name})"):
        events = read_events(events_source, wanted.label, wanted.needs_labels)
        chosen = wanted.rows(events[LABEL])
        chosen[chosen] = recorded(events[chosen], times, tr, settings, drop_unrecorded)
        inside = in_window(events, times, settings)
        if settings.estimate == "window" and (empty := chosen & ~inside.any(axis=1)).any():
            raise ValueError(
                f"no volume falls in the window of the event on line {events.index[empty][0]}. "
                f"Make window at least as long as the TR, {tr:g} s."
            )
    if (lost := chosen & inside.any(axis=1) & ~(inside & ~nuisance.censored).any(axis=1)).any():
        message = f"{header.name}: left out {lost.sum()} trials whose volumes are all censored."
        warnings.warn(message, stacklevel=5)
    return Run(source, header.name, tr, times, events, chosen & ~lost, nuisance)


def _tabulate_runs(runs: list[Any], about: pd.DataFrame) -> tuple[list[Any], Any, list[Array]]:
    # Runs that have no number in their names are counted in the order given.
    within = [level for level in ("study", "subject", "session", "task") if level in about]
    order = about.assign(all=0).groupby(["all", *within], dropna=False).cumcount() + 1
    about = about.assign(run=about["run"].fillna(order) if "run" in about else order)
    used = [position for position, run in enumerate(runs) if run.chosen.any()]
    tables = [
        run.events.assign(trial=np.arange(1, len(run.events) + 1))[run.chosen] for run in runs
    ]
    counts = [len(table) for table in tables]
    table = pd.concat(tables, ignore_index=True)
    levels = about.loc[about.index.repeat(counts)].reset_index(drop=True)
    levels["trial"] = table.pop("trial")
    rows = np.split(np.arange(len(table)), np.cumsum(counts)[:-1])
    return [runs[i] for i in used], (levels, table), [rows[i] for i in used]


def _plan_betas(
    sources: list[Any], headers: list[Any], labels: Any, about: pd.DataFrame, wanted: _Wanted
) -> tuple[list[Any], Any, list[Array]]:
    counts = [header.n_volumes for header in headers]
    file = np.repeat(np.arange(len(sources)), counts)
    with naming(name_of(labels, "The label table")):
        table = _label_table(labels, sources, counts, wanted)
    levels = about.loc[file].reset_index(drop=True)
    given = [level for level in _LEVEL_COLUMNS if level in table]
    levels = levels.assign(**with_types(table[given], text=set(given) - {"run"}))
    within = [level for level in _LEVEL_COLUMNS if level in levels]
    levels["trial"] = levels.assign(all=0).groupby(["all", *within], dropna=False).cumcount() + 1
    chosen = wanted.rows(table[LABEL])
    maps = np.split(chosen, np.cumsum(counts)[:-1])
    file = file[chosen]
    # A part is a stretch of files, so rows stay in the order given.
    stretch = np.cumsum([0, *counts[:-1]]) // _BETAS_PER_PART
    parts, rows = [], []
    for number in np.unique(stretch[file]):
        own = np.flatnonzero(stretch[file] == number)
        files = np.unique(file[own]).tolist()
        names = [headers[i].name for i in files]
        parts.append(Betas([sources[i] for i in files], names, [maps[i] for i in files]))
        rows.append(own)
    return parts, (levels[chosen], table.drop(columns=given)[chosen]), rows


def _label_table(labels: Any, sources: list[Any], counts: list[int], wanted: _Wanted) -> Any:
    if labels is None and wanted.needs_labels:
        raise ValueError("beta images need labels: pass a table or list with a row per image.")
    if labels is None:
        labels = ["unlabelled"] * sum(counts)
    if isinstance(labels, list | tuple) and len(labels) == 1 and sum(counts) > 1:
        labels = labels[0]
    if not is_path(labels) and not isinstance(labels, pd.DataFrame | Mapping):
        labels = pd.DataFrame({wanted.label or "trial_type": list(labels)})
    table = read_table(labels)
    table = _name_levels(table.assign(**{LABEL: table[label_column(table, wanted.label)]}))
    column = find_column(table, *_FILE_COLUMNS)
    if column and max(counts) == 1 and all(map(is_path, sources)):
        table = table.iloc[_rows_by_file(table[column], sources)]
    elif len(table) != sum(counts):
        raise ValueError(f"there are {len(table)} rows for {sum(counts)} beta maps.")
    return table.reset_index(drop=True)


def _rows_by_file(files: pd.Series, sources: list[Path]) -> list[int] | slice:
    """The row that names each image, by the last parts of its path."""
    rows: dict[tuple[str, ...], list[int]] = {}
    for row, file in enumerate(files):
        rows.setdefault(Path(str(file).replace("\\", "/")).parts, []).append(row)
    found = [
        next((rows[path.parts[n:]] for n in range(len(path.parts)) if path.parts[n:] in rows), [])
        for path in sources
    ]
    if len(files) == len(sources):
        # The column may name stimuli, or files such as beta_0001.nii that every subject has.
        in_order = all(row in matches for row, matches in enumerate(found))
        if in_order or not any(found):
            return slice(None)
    claimed: dict[int, Path] = {}
    for path, matches in zip(sources, found, strict=True):
        if len(matches) != 1 or claimed.setdefault(matches[0], path) is not path:
            raise ValueError(
                f"the column {files.name!r} has "
                + ("no row" if not matches else "duplicate or shared rows")
                + f" for {path}."
            )
    return [matches[0] for matches in found]


def _finish(pieces: Any, wanted: _Wanted) -> tuple[pd.DataFrame, pd.Series]:
    """Index the examples, and type the columns once all files are in."""
    levels, table = pieces
    if wanted.conditions is not None and wanted.needs_labels:
        for name in wanted.names:
            if not wanted.matches(table[LABEL], name).any():
                raise ValueError(f"No trial has the label {name!r} that conditions asks for.")
    if table.empty:
        raise ValueError("There are no trials: every label is n/a, or every event was left out.")
    if "subject" in levels and levels["subject"].isna().any():
        raise ValueError("Only some images name their subject. Give them all with metadata=.")
    order = [level for level in _LEVEL_COLUMNS if level in levels]
    levels = levels[[*order, *levels.columns.difference([*order, "trial"], sort=False), "trial"]]
    index = pd.MultiIndex.from_frame(levels.astype(object).infer_objects())
    name = wanted.label or "trial_type"
    categorical = find_column(pd.DataFrame(columns=[name]), "trial_type")
    table = table.set_axis(np.arange(len(table)) + 1)
    text = [find_column(table, "trial_type") or "", *([LABEL] if categorical else [])]
    table = with_types(table, text).set_axis(index)
    return table, table.pop(LABEL).rename(name)
