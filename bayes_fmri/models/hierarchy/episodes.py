"""Finding examples that share their noise, such as the volumes of one block.

Leaving out part of a block leaks the rest of it, and calibrates to overconfidence. Without run
labels the blocks show in the residuals: pairs of one class are more alike than pairs of two.
"""

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.units import evenly

_FEATURES, _TESTED_ROWS, _SAMPLES = 512, 400, 3
_SMALLEST_CELL, _LARGEST_CELL = 4, 4000
# Classes may differ a little in their noise, so a significant excess must also be this large.
_LEAST_LOG_EXCESS = 0.25


def find_runs(batch: Batch, varying: Array) -> Array | None:
    """Each example's run as a number: the given one, a stand-in, or None if there is no need."""
    if (runs := batch.domains.columns.get("run")) is not None:
        return np.unique(runs.astype(str), return_inverse=True)[1]
    return stand_in_runs(batch.values, batch.domains.codes, batch.cells, np.flatnonzero(varying))


def stand_in_runs(values: Array, domains: Array, cells: Array, features: Array) -> Array | None:
    """Runs that each hold one group of alike examples from each cell, or None if there is no need.

    Row order plays no part.
    """
    features = evenly(features, _FEATURES)
    order = np.lexsort((*values[:, evenly(features, 3)].T, cells))
    sizes = np.bincount(cells)[cells[order]]
    order = order[(sizes >= _SMALLEST_CELL) & (sizes <= _LARGEST_CELL)]
    if len(features) < 2 or not len(order):
        return None
    # A sample is the domains that begin within one stretch of the rows.
    stretch = np.searchsorted(domains[order], domains[order]) // (_TESTED_ROWS // 2)
    samples = (
        evenly(order[stretch == s], _TESTED_ROWS) for s in evenly(np.unique(stretch), _SAMPLES)
    )
    with one_blas_thread():
        if not any(
            _has_episodes(values[r[:, None], features], domains[r], cells[r]) for r in samples
        ):
            return None
    from scipy.cluster.hierarchy import fcluster, linkage  # Slower to import than a fit is to run.

    runs, rng = np.zeros(len(cells), np.intp), np.random.default_rng(0)
    for rows in np.split(order, np.flatnonzero(np.diff(cells[order])) + 1):
        alike = _correlations(values[rows[:, None], features], cells[rows])
        tree = linkage(2 - alike[np.triu_indices(len(rows), 1)], "average")
        groups = fcluster(tree, 2 - np.median(alike.max(axis=1)) / 3, "distance") - 1
        runs[rows] = rng.permutation(groups.max() + 1)[groups]
    return runs


def _has_episodes(values: Array, domains: Array, cells: Array) -> bool:
    """Compare the upper tails of the correlations within and between classes, in a few domains."""
    within, between = cells[:, None] == cells, domains[:, None] == domains
    between &= ~within
    np.fill_diagonal(within, False)
    if not within.any() or not between.any():
        return False
    alike = _correlations(values, cells)
    ours, theirs = (np.square(alike[pairs].clip(0) ** 2) for pairs in (within, between))
    # Such a power of a normal variable has 22 times its squared mean as variance; pairs come twice.
    error = np.sqrt(44 / len(ours) + 44 / len(theirs))
    return bool(ours.mean() > theirs.mean() * np.exp(_LEAST_LOG_EXCESS + 3 * error))


def _correlations(values: Array, cells: Array) -> Array:
    """Between the rows' residuals about their cell's mean, less what that mean induces."""
    members = (cells == np.unique(cells)[:, None]).astype(float)
    present = ~np.isnan(values)
    residuals = np.where(present, values, np.float64(0))
    residuals -= members.T @ (members @ residuals / np.maximum(members @ present, 1))
    residuals *= present
    for axis in (0, 1):
        residuals /= np.maximum(np.linalg.norm(residuals, axis=axis, keepdims=True), 1e-300)
    alike = residuals @ residuals.T + members.T / np.maximum(members.sum(axis=1) - 1, 1) @ members
    np.fill_diagonal(alike, 0.0)
    return np.asarray(alike)
