"""Folds that keep runs, subjects and sites whole, and label shuffles that respect them."""

from itertools import pairwise
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.evaluation.examples import Examples, combine

Fold: TypeAlias = tuple[Array, Array]

_DEFAULT_FOLDS = 5


def default_unit(examples: Examples, own_voxels: bool) -> str:
    """Choose what to leave out when the caller has not."""
    several = examples.subjects.max() > 0
    # A label that belongs to the person could be read off that person's other runs.
    if several and examples.target_belongs_to_subject():
        return "subject"
    if examples.runs is not None and examples.runs.max() > 0:
        return "run"
    if several:
        return "trial" if own_voxels else "subject"
    has_sessions = "session" in examples.labels and examples.codes("session").any()
    return "session" if has_sessions else "trial"


def make_folds(examples: Examples, unit: str, cv: Any, random: np.random.Generator) -> list[Fold]:
    """Split rows into (train, test) pairs.

    ``cv`` is a number of folds, None for one per unit, a scikit-learn splitter or a list of pairs.
    """
    rows = np.arange(len(examples.y))
    units = unit_codes(examples, unit)
    if hasattr(cv, "split"):
        cv = cv.split(rows, examples.y, units if splits_by_group(cv) else None)
    elif cv is None or isinstance(cv, Integral):
        if cv is not None and int(cv) < 2:
            raise ValueError(f"cv={cv} must be at least 2.")
        if units.max() == 0:
            raise ValueError(f"There is only one {unit}, so it cannot be left out.")
        n_folds = units.max() + 1 if cv is None else min(int(cv), units.max() + 1)
        if unit == "run" or n_folds == units.max() + 1:
            assigned = units % n_folds
        else:
            groups = examples.subjects if unit == "trial" else examples.sites
            assigned = deal(units, _strata(examples, units, groups), n_folds, random)
        # Someone who took part in two studies must not be on both sides.
        apart = unit in examples.site_columns or (
            unit != "run" and examples.is_constant_within(examples.subjects)
        )
        tests = [assigned == fold for fold in range(n_folds)]
        cv = [
            (~np.isin(examples.subjects, examples.subjects[test]) if apart else ~test, test)
            for test in tests
        ]
    folds = [(np.sort(rows[train]), np.sort(rows[test])) for train, test in cv]
    for train, test in folds:
        if len(train) == 0 or len(test) == 0:
            raise ValueError(
                f"Leaving out by {unit} gives a fold with no rows to train or test on."
            )
        if np.isin(test, train).any():
            raise ValueError("A fold of cv has the same rows in its training and test sets.")
    return folds


def default_fold_count(unit: str, chosen: bool) -> int | None:
    """One fold per unit, except for trials and for subjects that the caller did not ask for."""
    return _DEFAULT_FOLDS if unit == "trial" or (unit == "subject" and not chosen) else None


def unit_codes(examples: Examples, unit: str) -> Array:
    """Number the units to leave out. Unit k of ``"run"`` is every subject's k-th run."""
    if unit == "trial":
        return np.arange(len(examples.y))
    if unit == "run" and examples.runs is not None:
        return examples.runs
    return examples.codes(unit)


def splits_by_group(splitter: Any) -> bool:
    """Whether a scikit-learn splitter wants ``groups``."""
    routing = getattr(splitter, "get_metadata_routing", None)
    return routing is not None and bool(routing().consumes("split", ["groups"]))


def deal(units: Array, strata: Array, n_folds: int, random: np.random.Generator) -> Array:
    """Deal shuffled units to the folds in turn, one stratum after another; return each row's."""
    first = np.unique(units, return_index=True)[1]
    order = np.lexsort((random.random(len(first)), strata[first]))
    return np.asarray(np.argsort(order)[units] % n_folds)


def shuffle_targets(
    examples: Examples, random: np.random.Generator, within: Array | None = None
) -> Examples:
    """Permute the targets among units that are exchangeable if the features say nothing of them.

    Whole subjects move within a site if each has one target, whole runs within a subject if each
    run has one, and otherwise trials within a run. Nothing moves between levels of ``within``.
    """
    runs = np.zeros_like(examples.subjects) if examples.runs is None else examples.runs
    own_runs = combine(examples.subjects, examples.sites, runs)
    # Runs are numbered afresh for each task, so one number may cover several acquisitions.
    acquired = combine(own_runs, examples.codes("task")) if "task" in examples.labels else own_runs
    levels = [examples.sites, examples.subjects, own_runs, acquired, np.arange(len(runs))]
    blocks, units = next(pair for pair in pairwise(levels) if examples.is_constant_within(pair[1]))
    if within is not None:
        blocks = combine(blocks, within)
    first = np.unique(units, return_index=True)[1]
    donors = np.empty_like(first)
    shuffled = np.lexsort((random.random(len(first)), blocks[first]))
    donors[np.argsort(blocks[first], kind="stable")] = first[shuffled]
    return examples.with_targets_from(donors[units])


def _strata(examples: Examples, units: Array, groups: Array) -> Array:
    if examples.classes is not None and examples.is_constant_within(units):
        return combine(examples.targets, groups)
    return groups
