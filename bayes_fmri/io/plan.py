"""Checking every header and table, and deciding what to read, before the voxels are read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io import bids
from bayes_fmri.io.atlases import check_atlas_space
from bayes_fmri.io.betas import Betas, are_betas, plan_betas
from bayes_fmri.io.cleaning import Preprocessing, find_confounds, is_auto
from bayes_fmri.io.estimates import with_durations
from bayes_fmri.io.events import find_events, read_events
from bayes_fmri.io.files import FileError, Summary
from bayes_fmri.io.images import Image
from bayes_fmri.io.labels import Selection, as_index, describe_images, per_file
from bayes_fmri.io.layout import Layout
from bayes_fmri.io.masks import build_space, read_mask, without_empty_regions
from bayes_fmri.io.runs import Run, plan_run, tabulate_runs
from bayes_fmri.io.space import FILL, Space


@dataclass(frozen=True)
class Plan:
    """The space, the parts to read, and the table row and label of each example, in order."""

    space: Space
    parts: Sequence[Run | Betas]
    table: pd.DataFrame
    labels: pd.Series
    summary: Summary

    @property
    def rows(self) -> list[slice]:
        """The examples that each part gives."""
        stops = np.cumsum([len(part) for part in self.parts]).tolist()
        return list(map(slice, [0, *stops], stops))


def plan_trials(
    images: Any,
    events: Any = None,
    *,
    mask: Any = None,
    atlas: Any = None,
    atlas_labels: Any = None,
    like: Any = None,
    label: str | None = None,
    conditions: Sequence[Any] | None = None,
    metadata: Any = None,
    select: Mapping[str, Any] | None = None,
    confounds: Any = "auto",
    tr: Any = None,
    override_tr: bool = False,
    start_time: Any = None,
    drop_unrecorded: bool = False,
    keep_zeros: bool = False,
    **preprocessing: Any,
) -> Plan:
    """Plan the work of `read_trials`, which documents the arguments."""
    if unknown := sorted(preprocessing.keys() - asdict(Preprocessing()).keys()):
        raise TypeError(f"read_trials has no option {unknown[0]!r}.")
    space = None if like is None else _space_of(like, mask, atlas, preprocessing)
    settings = (space and space.preprocessing) or Preprocessing(**preprocessing)
    wanted = None if conditions is None else np.array(conditions, dtype=object).ravel().tolist()
    choice, layout = Selection(label, wanted, needs_labels=like is None), Layout()
    summary = layout.summary
    keep = partial(_with_events, layout) if events is None else list
    sources = layout.expand(images, [bids.BOLD], select, keep)
    opened = (Image(source, f"Image {number}") for number, source in enumerate(sources))
    if space is None:
        regions = mask, atlas, atlas_labels
        space, checked = choose_space(sources, opened, *regions, layout, keep_zeros)
    else:
        checked = [space.admit(image, "the fitted model") for image in opened]
    # With no mask, a surface keeps the vertices that are zero in every image, such as its wall.
    keep_zeros |= space.grid.kind != "NIfTI" and all(one is None for one in (mask, atlas, like))
    keep_zeros |= space.keep_zeros
    space = replace(space, keep_zeros=keep_zeros) if like is None else space
    if atlas is not None:
        check_atlas_space(atlas, sources, checked)
    about = describe_images(sources, metadata, summary)

    parts: Sequence[Run | Betas]
    is_timed = bool({"window", "estimate"} & set(preprocessing) or space.preprocessing)
    if are_betas(sources, checked, events, is_timed):
        has_timing = tr is not None or start_time is not None
        if preprocessing or has_timing or not (confounds is None or is_auto(confounds)):
            raise ValueError("Beta images are read as they are: tr and cleaning do not apply.")
        bids.refuse_duplicates(sources, None)
        planned = plan_betas(sources, checked, events, about, choice, summary, keep_zeros)
        parts, levels, table, labels = planned
        found = replace(space, preprocessing=None)
    else:
        bids.refuse_duplicates(sources, about)
        if like is not None and not settings.has_confounds and is_auto(confounds):
            confounds = None
        confounds = find_confounds(sources, confounds, layout)
        settings = replace(settings, has_confounds=confounds[0] is not None)
        listed = read_events(find_events(sources, events, layout), sources, about, choice, summary)
        listed, usual = with_durations(listed, summary)
        checks: dict[str, Any] = {"override_tr": override_tr, "drop_unrecorded": drop_unrecorded}
        checks |= {"usual_duration": usual, "keep_zeros": keep_zeros}
        plan = partial(plan_run, layout=layout, settings=settings, **checks)
        trs = per_file(tr, sources, about, "tr")
        starts = per_file(start_time, sources, about, "start_time")
        parts = runs = list(map(plan, sources, checked, listed, confounds, trs, starts))
        levels, table, labels = tabulate_runs(runs, sources, about, choice, summary)
        found = replace(space, preprocessing=settings)
    if like is not None and (difference := space.difference(found)):
        raise ValueError(f"These images cannot be read as the model's were: {difference}.")
    index = as_index(levels, table)
    # pandas refuses to group by a name that is both a column and a level.
    names = [None if name in table and name not in about else name for name in index.names]
    table, labels = table.set_axis(index.set_names(names)), labels.set_axis(index)
    parts = [part for part in parts if len(part)]
    return Plan(found if like is None else space, parts, table, labels.rename(choice.name), summary)


def _space_of(like: Any, mask: Any, atlas: Any, preprocessing: dict[str, Any]) -> Space:
    steps = [step for _, step in getattr(like, "steps", ())]
    candidates = [like, getattr(like, "space", None)]
    candidates += [getattr(model, "space_", None) for model in [like, *steps]]
    space = next((found for found in candidates if isinstance(found, Space)), None)
    if space is None:
        raise ValueError(
            "like takes Trials, or a model that was fitted to the X of read_trials. After a step "
            "such as StandardScaler a model no longer knows its mask, so pass the Trials."
        )
    if mask is not None or atlas is not None:
        raise ValueError("like brings its own mask or atlas; leave mask and atlas out.")
    if space.preprocessing is not None:
        asked = Preprocessing(**asdict(space.preprocessing) | preprocessing)
        if difference := space.difference(replace(space, preprocessing=asked)):
            raise ValueError(f"like brings its own settings, and these are {difference}.")
    return space


def _with_events(layout: Layout, runs: list[Any]) -> list[Any]:
    """Leave out the tasks that have no events at all: those are resting scans."""
    tasks = [bids.entities(run).get("task") for run in runs]
    timed = {task for n, task in enumerate(tasks) if layout.companion(runs[n], bids.EVENTS)}
    for task in (task for task in tasks if timed and task not in timed):
        layout.summary["Left out", f"run(s) of task-{task}, which has no events"] += 1
    return [run for task, run in zip(tasks, runs, strict=True) if task in timed] or runs


def choose_space(
    sources: list[Any],
    opened: Iterator[Image],
    mask: Any,
    atlas: Any,
    atlas_labels: Any,
    layout: Layout,
    keep_zeros: bool,
) -> tuple[Space, list[Image]]:
    """The space, and the images on it. With no mask or atlas it is what every image covers."""
    first = next(opened)
    space = without_empty_regions(whole := build_space(first, mask, atlas, atlas_labels))
    lost = len(whole.regions or ()) - len(space.regions or ())
    inside, anywhere, images = np.ones(first.grid.size, bool), np.zeros(first.grid.size, bool), []
    for source, image in zip(sources, chain([first], opened), strict=True):
        if mask is None and atlas is None and not space.grid.difference(image.grid):
            inside &= (covered := _coverage(layout, keep_zeros, source, image))
            anywhere |= covered
            if not inside.any():
                raise FileError(f"{image.name}: it has no data where the others do. Pass mask=.")
        images.append(space.admit(image, first.name))
    partly = anywhere & ~inside
    inside = inside if first.grid.kind == "NIfTI" else ~partly
    layout.summary["Left out", "region(s) outside the images"] += lost
    layout.summary["Left out", "location(s) that only some images cover"] += int(partly.sum())
    return replace(space, locations=space.locations[inside[space.locations]]), images


def _coverage(layout: Layout, keep_zeros: bool, source: Any, image: Image) -> Array:
    """fMRIPrep's brain mask for the image, or else where its first volumes hold data."""
    if image.grid.kind == "NIfTI" and (brain := layout.companion(source, bids.BRAIN_MASK)):
        return read_mask(brain, image)
    volumes = next(image.chunks())[:8]
    return np.asarray((np.isfinite(volumes) & ~np.isin(volumes, FILL[keep_zeros:])).any(axis=0))
