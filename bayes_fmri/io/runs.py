"""Runs with events: checked first, and cut into trials later, perhaps on another machine."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.io import bids
from bayes_fmri.io.cleaning import (
    Nuisance,
    Preprocessing,
    clean,
    nuisance_basis,
    read_nuisance,
    read_outliers,
    with_global_signal,
)
from bayes_fmri.io.events import in_window, read_events, recorded, trial_weights
from bayes_fmri.io.files import FileError, is_path, name_of, naming
from bayes_fmri.io.images import Image
from bayes_fmri.io.labels import LABEL, Selection, count_within
from bayes_fmri.io.space import Space
from bayes_fmri.io.timing import run_timing

_BLOCK_VALUES = 2**17  # A block of features and its residuals stay in the cache.


@dataclass(frozen=True)
class Run:
    """A 4-D image, its events, and which of them become examples."""

    image: Image
    tr: float
    times: Array
    events: pd.DataFrame
    chosen: Array
    nuisance: Nuisance

    def __len__(self) -> int:
        return int(self.chosen.sum())

    @property
    def names(self) -> list[str]:
        """The files that are read."""
        return [self.image.name]

    def read(self, space: Space) -> Array:
        """The (chosen events, features) examples."""
        settings = space.preprocessing
        assert settings is not None
        series = space.read(self.image)
        kept = ~self.nuisance.censored
        series[~kept] = 0
        examples = np.empty((len(self), series.shape[1]), np.float32)
        with naming(self.image.name), np.errstate(invalid="ignore"):
            regressors = with_global_signal(self.nuisance, series, space.sizes).regressors
            basis = nuisance_basis(regressors, kept, self.tr, settings)
            weights = trial_weights(self.events, self.chosen, self.times, kept, basis, settings)
            weights = weights.astype(np.float32)
            for block in blocks(series.shape[1], max(256, _BLOCK_VALUES // len(series))):
                examples[:, block] = weights @ clean(series[:, block], basis, kept, settings)
        return space.checked(examples, self.image.name)


def own_events(run: Any) -> Path | None:
    """The events file that BIDS assigns to a run, also from the raw data set."""
    found = bids.companions(run, bids.EVENTS, raw=True) if is_path(run) else []
    return found[0] if found else None


def find_events(sources: list[Any], events: Any) -> list[Any]:
    """An events table for each run."""
    if events is not None:
        return bids.pair(sources, events, "events")
    found = [own_events(source) for source in sources]
    if None in found:
        raise FileError(
            f"{name_of(sources[found.index(None)], 'The image')}: no events file goes with it. "
            "Pass events=: the files, or the raw BIDS folder."
        )
    return found


def plan_run(
    source: Any,
    image: Image,
    events_source: Any,
    confounds: Any,
    tr: float | None,
    *,
    override_tr: bool,
    drop_unrecorded: bool,
    settings: Preprocessing,
    selection: Selection,
) -> Run:
    """Check a run's timing, events and confounds against each other."""
    with naming(image.name):
        tr, start = run_timing(source, image, tr, override_tr)
        if tr is None:
            raise ValueError("the TR is missing from header and sidecar. Pass tr= in seconds.")
    times = start + tr * np.arange(image.n_volumes)
    nuisance = read_nuisance(confounds, image.n_volumes, settings, image.name)
    if len(flagged := read_outliers(source, image.n_volumes)) > image.n_volumes:
        raise FileError(
            f"{image.name}: {flagged.sum()} volumes were removed from it, so onsets no longer "
            "fit. Read fMRIPrep's run instead, with max_fd."
        )
    nuisance = replace(nuisance, censored=nuisance.censored | flagged)
    with naming(f"{name_of(events_source, 'The events')} (for {image.name})"):
        events = read_events(events_source)
        events[LABEL] = labels = selection.labels(events)
        if labels.count() == 0:
            raise ValueError("every label is n/a. Choose another column with label=.")
        chosen = recorded(events, selection.rows(labels), times, tr, settings, drop_unrecorded)
        inside = in_window(events, times, settings)
        if settings.estimate == "window" and (empty := chosen & ~inside.any(axis=1)).any():
            raise ValueError(
                f"no volume falls in the window of the event on line {events.index[empty][0]}. "
                f"Make window at least as long as the TR, {tr:g} s."
            )
    if (lost := chosen & inside.any(axis=1) & ~(inside & ~nuisance.censored).any(axis=1)).any():
        message = f"{image.name}: left out {lost.sum()} trials whose volumes are all censored."
        warnings.warn(message, stacklevel=4)
    return Run(image, tr, times, events, chosen & ~lost, nuisance)


def tabulate_runs(runs: list[Run], about: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The index levels and the event of every example. ``about`` has a row per run."""
    # Runs that have no number in their names are counted in the order given.
    if "run" not in about or about["run"].hasnans:
        order = count_within(about.drop(columns="run", errors="ignore"))
        about = about.assign(run=about["run"].fillna(order) if "run" in about else order)
    levels = about.loc[about.index.repeat([len(run) for run in runs])]
    trials = np.concatenate([np.flatnonzero(run.chosen) + 1 for run in runs])
    events = pd.concat([run.events for run in runs])
    return levels.assign(trial=trials), events[np.concatenate([run.chosen for run in runs])]
