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
from bayes_fmri.io.betas import Betas, are_betas, plan_betas
from bayes_fmri.io.cleaning import Preprocessing, find_confounds, is_auto
from bayes_fmri.io.files import FileError, is_path
from bayes_fmri.io.images import Image
from bayes_fmri.io.labels import Selection, describe_images, index_examples
from bayes_fmri.io.runs import Run, find_events, own_events, plan_run, tabulate_runs
from bayes_fmri.io.space import Space, build_space, read_mask, without_empty_regions
from bayes_fmri.io.timing import per_file


@dataclass(frozen=True)
class Plan:
    """The space, the parts to read, and the table row and label of each example, in order."""

    space: Space
    parts: Sequence[Run | Betas]
    table: pd.DataFrame
    labels: pd.Series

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
    drop_unrecorded: bool = False,
    **preprocessing: Any,
) -> Plan:
    """Plan the work of `read_trials`, which documents the arguments."""
    if unknown := sorted(preprocessing.keys() - asdict(Preprocessing()).keys()):
        raise TypeError(f"read_trials has no option {unknown[0]!r}.")
    space = None if like is None else _space_of(like, mask, atlas, preprocessing)
    settings = (space and space.preprocessing) or Preprocessing(**preprocessing)
    wanted = None if conditions is None else np.array(conditions, dtype=object).ravel().tolist()
    selection = Selection(label, wanted, needs_labels=like is None)
    sources = bids.expand(images, [bids.BOLD], select, _with_events if events is None else list)
    opened = (Image(source, f"Image {number}") for number, source in enumerate(sources))
    if space is None:
        space, checked = _choose_space(sources, opened, mask, atlas, atlas_labels)
    else:
        checked = [space.admit(image, "the fitted model") for image in opened]
    about = describe_images(sources, metadata)

    parts: Sequence[Run | Betas]
    if are_betas(checked, events):
        if preprocessing or tr is not None or not (confounds is None or is_auto(confounds)):
            raise ValueError("Beta images are read as they are: tr and cleaning do not apply.")
        parts, levels, table = plan_betas(sources, checked, events, about, selection)
        tables = [events] * len(parts)
        found = replace(space, preprocessing=None)
    else:
        bids.refuse_duplicates(sources, about)
        if like is not None and not settings.has_confounds and is_auto(confounds):
            confounds = None
        confounds, tables = find_confounds(sources, confounds), find_events(sources, events)
        settings = replace(settings, has_confounds=confounds[0] is not None)
        checks: dict[str, Any] = {"override_tr": override_tr, "drop_unrecorded": drop_unrecorded}
        plan = partial(plan_run, settings=settings, selection=selection, **checks)
        parts = runs = list(map(plan, sources, checked, tables, confounds, per_file(tr, sources)))
        levels, table = tabulate_runs(runs, about)
        found = replace(space, preprocessing=settings)
    if like is not None and (difference := space.difference(found)):
        raise ValueError(f"These images cannot be read as the model's were: {difference}.")
    files = np.array([source if is_path(source) else None for source in tables], dtype=object)
    origins = files.repeat([len(part) for part in parts])
    table, labels = index_examples(levels, table, selection, origins)
    return Plan(found if like is None else space, [p for p in parts if len(p)], table, labels)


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


def _with_events(runs: list[Any]) -> list[Any]:
    """Leave out the tasks that have no events at all: those are resting scans."""
    tasks = {bids.entities(run).get("task") for run in runs if own_events(run)}
    return [run for run in runs if bids.entities(run).get("task") in tasks] or runs


def _choose_space(
    sources: list[Any], opened: Iterator[Image], mask: Any, atlas: Any, atlas_labels: Any
) -> tuple[Space, list[Image]]:
    """The space, and the images on it. With no mask or atlas it is what every image covers."""
    first = next(opened)
    space = without_empty_regions(build_space(first, mask, atlas, atlas_labels))
    inside, images = np.ones(first.grid.size, bool), []
    for source, image in zip(sources, chain([first], opened), strict=True):
        if mask is None and atlas is None and not space.grid.difference(image.grid):
            inside &= _coverage(source, image)
            if not inside.any():
                raise FileError(f"{image.name}: it has no data where the others do. Pass mask=.")
        images.append(space.admit(image, first.name))
    return replace(space, locations=space.locations[inside[space.locations]]), images


def _coverage(source: Any, image: Image) -> Array:
    """fMRIPrep's brain mask for the image, or else where its first volumes hold data."""
    is_volume = image.grid.kind == "NIfTI"
    if is_volume and (brain := bids.beside(source, bids.BRAIN_MASKS)):
        return read_mask(brain, image)
    volumes = next(image.chunks())[:8]
    covered: Array = np.isfinite(volumes).any(axis=0) & (volumes.any(axis=0) | (not is_volume))
    return covered
