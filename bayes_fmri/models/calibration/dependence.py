"""Finding examples that share their noise although no label says so.

Leaving out part of a block leaks the rest of it, and calibrates to overconfidence. Blocks show in
the residuals, whatever the order of the rows: pairs of one class are more alike than pairs of two.
Drift, and runs that were centred together, show as neighbours in time that are alike or opposed.
Runs with one example of each class show in the classes' first examples, their second, and so on.
"""

from itertools import pairwise

import numpy as np

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.data.labels import combine, ranks_within

_FEATURES, _TESTED_ROWS, _SAMPLES = 320, 400, 3
_SMALLEST_CELL, _LARGEST_CELL = 4, 4000
# Classes may differ a little in their noise, so a significant excess must also be this large.
_LEAST_LOG_EXCESS = 0.25
_NEIGHBOUR_Z = 4.0


@one_blas_thread()
def find_dependence(
    values: Array, features: Array, rows: Array, domains: Array, cells: Array, times: Array
) -> tuple[Array | None, bool]:
    """Test some ``rows``, which are sorted by cell and value, in a few domains.

    Returns each example's block or time within its cell, or None if they are independent; and
    whether those are times.
    """
    if (size := np.median(np.bincount(cells)[cells[rows]])) < _SMALLEST_CELL:
        # Too few to test. Their order does no harm if they are independent.
        return (times, True) if size > 1 else (None, False)
    features, neighbours, of_a_turn = evenly(features, _FEATURES), [], []
    # A sample is the domains that begin within one stretch of the rows.
    stretch = np.searchsorted(domains[rows], domains[rows]) // (_TESTED_ROWS // 2)
    for number in evenly(np.unique(stretch), _SAMPLES) if len(features) > 1 else ():
        sample = rows[stretch == number]
        sample = sample[np.sort(np.lexsort((times[sample], domains[sample]))[:_TESTED_ROWS])]
        own, domain, time = cells[sample], domains[sample], times[sample]
        residuals = _residuals(values, sample, features, own)
        is_large = np.median(np.bincount(own)[own]) >= _SMALLEST_CELL
        if is_large and _has_blocks(_correlations(residuals, own), domain, own):
            return _cluster(values, features, rows, cells), False
        neighbours += [*_in_sequence(residuals, own, domain, time)]
        turns = combine(domain, ranks_within(own, combine(own, time)))
        of_a_turn += [*_in_sequence(residuals, own, turns, own)]
    is_serial = any(
        abs(np.sum(found)) > _NEIGHBOUR_Z * np.linalg.norm(found) + 1e-3
        for found in (neighbours, of_a_turn)
    )
    return (times if is_serial else None), is_serial


def _in_sequence(residuals: Array, cells: Array, groups: Array, places: Array) -> Array:
    """The correlations of rows at successive ``places`` of a group, less what means induce."""
    order = np.lexsort((places, groups))
    first, second = order[:-1], order[1:]
    found = np.einsum("nf,nf->n", residuals[first], residuals[second])
    induced = (cells[first] == cells[second]) / np.maximum(np.bincount(cells)[cells[first]] - 1, 1)
    return np.asarray((found + induced * (found != 0))[groups[first] == groups[second]])


def _cluster(values: Array, features: Array, rows: Array, cells: Array) -> Array:
    """Group each cell's examples by their correlation."""
    from scipy.cluster.hierarchy import fcluster, linkage  # Slower to import than a fit is to run.

    blocks, rng = np.zeros(len(cells), np.intp), np.random.default_rng(0)
    for own in np.split(rows, np.flatnonzero(np.diff(cells[rows])) + 1):
        blocks[own] = np.argsort(np.argsort(own)) * 20 // len(own)
        if _SMALLEST_CELL <= len(own) <= _LARGEST_CELL:
            alike = _correlations(_residuals(values, own, features, cells[own]), cells[own])
            tree = linkage(2 - alike[np.triu_indices(len(own), 1)], "average")
            groups = fcluster(tree, 2 - np.median(alike.max(axis=1)) / 3, "distance") - 1
            blocks[own] = rng.permutation(groups.max() + 1)[groups]
    return blocks


def _has_blocks(alike: Array, domains: Array, cells: Array) -> bool:
    """Compare the upper tails of the correlations within and between classes."""
    (between, within), n_pairs = _tails(alike, domains, cells)
    if not n_pairs.all():
        return False
    # Such a power of a normal variable has 22 times its squared mean as variance.
    error = np.sqrt(np.sum(22 / n_pairs))
    return bool(within > between * np.exp(_LEAST_LOG_EXCESS + 3 * error))


def _starts(cells: Array) -> Array:
    return np.flatnonzero(np.diff(cells, prepend=-1, append=-1))


def _residuals(values: Array, rows: Array, features: Array, cells: Array) -> Array:
    # Whole rows copy several times faster.
    some = values[rows] if len(features) == values.shape[1] else values[rows[:, None], features]
    return np.asarray(_unit_residuals(np.ascontiguousarray(some), _starts(cells)))


def _correlations(residuals: Array, cells: Array) -> Array:
    """Between the rows' residuals about their cell's mean, less what that mean induces."""
    alike = residuals @ residuals.T
    for start, stop in pairwise(_starts(cells).tolist()):
        alike[start:stop, start:stop] += 1 / max(stop - start - 1, 1)
    np.fill_diagonal(alike, 0.0)
    return np.asarray(alike)


@kernel(fastmath=REORDER)
def _unit_residuals(values: Array, starts: Array) -> Array:
    """Residuals of equal spread in every column, as rows of length one. Missing ones are zero."""
    width = values.shape[1]
    residuals, squares = np.empty(values.shape, np.float32), np.zeros(width)
    means = np.empty((len(starts) - 1, width))
    for cell in range(len(means)):
        total, count = np.zeros(width), np.zeros(width)
        for row in range(starts[cell], starts[cell + 1]):
            for f in range(width):
                is_present = not np.isnan(values[row, f])
                total[f] += values[row, f] if is_present else 0.0
                count[f] += is_present
        for f in range(width):
            means[cell, f] = total[f] / count[f]
        for row in range(starts[cell], starts[cell + 1]):
            for f in range(width):
                gap = values[row, f] - means[cell, f]
                squares[f] += 0.0 if np.isnan(gap) else gap * gap
    for f in range(width):
        squares[f] = 1.0 / np.sqrt(squares[f]) if squares[f] > 0 else 0.0
    for cell in range(len(means)):
        for row in range(starts[cell], starts[cell + 1]):
            length = 1e-30
            for f in range(width):
                gap = (values[row, f] - means[cell, f]) * squares[f]
                residuals[row, f] = 0.0 if np.isnan(gap) else gap
                length += residuals[row, f] ** 2
            for f in range(width):
                residuals[row, f] /= np.sqrt(length)
    return residuals


@kernel()
def _tails(alike: Array, domains: Array, cells: Array) -> tuple[Array, Array]:
    """The mean fourth power of positive correlations between and within a domain's cells; pairs."""
    powers, n_pairs = np.zeros(2), np.zeros(2)
    for i in range(len(alike)):
        for j in range(i):
            if domains[i] == domains[j]:
                powers[int(cells[i] == cells[j])] += max(alike[i, j], 0.0) ** 4
                n_pairs[int(cells[i] == cells[j])] += 1
    for kind in range(2):
        powers[kind] /= n_pairs[kind]
    return powers, n_pairs
