"""Which training examples are left out together when the decoder tunes itself.

A fold leaves out some domains whole, which stand for new ones, and part of some others, which
stands for later trials of a known one. Examples of one run share noise and are often centred
together, and splitting them rewards too little shrinkage and too much confidence. So where
neighbouring examples are dependent, runs or consecutive stretches stay together.
"""

from collections.abc import Iterator

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.batch import group_rows
from bayes_fmri.models.hierarchy.units import evenly
from bayes_fmri.models.lda.residuals import Examples

_FOLDS = 5
# A handful of parameters is settled by this many left-out examples, from three folds or more.
_ENOUGH_SCORED, _MOST_SCORED_PER_FOLD = 700, 300


def plan_folds(
    examples: Examples, runs: Array | None, levels: Array, varying: Array, thorough: bool
) -> Iterator[tuple[Array, Array]]:
    """Yield, for each fold, the rows left out and those of them to score.

    ``levels`` holds each domain's level of each type, and ``varying`` the features that vary.
    ``thorough`` asks for twice as many folds.
    """
    domains = np.unique(examples.domains, return_inverse=True)[1]
    cells = domains * (examples.classes.max() + 1) + examples.classes
    sample = examples.values[:, evenly(varying, 128)].astype(float)
    several = domains.max() > 0
    n_folds = 2 * _FOLDS if thorough and not several else _FOLDS

    # Ordering by value makes the folds the same however independent examples are shuffled.
    order = np.lexsort((*sample[:, :3].T, cells))
    ranks, sizes = _ranks(cells, order)
    parts = ranks % n_folds
    in_time = np.lexsort((domains,) if runs is None else (runs, domains))
    if _are_dependent(sample[in_time], domains[in_time], cells[in_time]):
        ranks, sizes = _ranks(cells, np.argsort(cells, kind="stable"))
        parts = ranks * np.minimum(sizes, n_folds) // sizes
        if runs is not None:
            visits = np.unique(domains * (runs.max() + 1) + runs, return_inverse=True)[1]
            if visits.max() > domains.max():
                parts = visits - np.minimum.reduceat(*_grouped(visits, domains))[domains]

    # Every other domain is left out whole; a second round swaps the roles.
    rounds = [
        domains // 2 + np.where(domains % 2 == parity, 0, parts)
        for parity in ((1, 0) if thorough and several else (1,))
    ]
    # Types that group the domains, such as studies, are left out in their turn.
    for level in levels[examples.domains].T:
        level = np.unique(level, return_inverse=True)[1]
        if 0 < level.max() <= domains.max() // 2:
            rounds.append(level)
    for folds in rounds:
        folds, n_scored = folds[order] % n_folds, 0
        for fold in np.unique(folds):
            if thorough or n_scored < _ENOUGH_SCORED:
                rows = order[folds == fold]
                scored = _spread(rows)
                n_scored += len(scored)
                yield rows, scored


def _spread(rows: Array) -> Array:
    """Some of ``rows``, at random: even steps could fall on one class only."""
    chosen = np.random.default_rng(0).permutation(len(rows))[:_MOST_SCORED_PER_FOLD]
    return np.asarray(rows[np.sort(chosen)])


def _grouped(values: Array, codes: Array) -> tuple[Array, Array]:
    order, starts = group_rows(codes, codes.max() + 1)
    return values[order], starts[:-1]


def _ranks(cells: Array, order: Array) -> tuple[Array, Array]:
    """Each example's rank within its cell, in an order that groups cells, and the cell's size."""
    sizes = np.bincount(cells)
    ranks = np.empty(len(cells), np.intp)
    ranks[order] = np.arange(len(cells)) - (np.cumsum(sizes) - sizes)[cells[order]]
    return ranks, sizes[cells]


def _are_dependent(values: Array, domains: Array, cells: Array) -> bool:
    """Whether the residuals of neighbouring examples are clearly correlated."""
    n_present = np.maximum(np.count_nonzero(~np.isnan(values), axis=0), 1)
    values = np.nan_to_num(values - np.nansum(values, axis=0) / n_present)
    cells = np.unique(cells, return_inverse=True)[1]
    sizes = np.bincount(cells)
    residuals = values - (np.add.reduceat(*_grouped(values, cells)) / sizes[:, None])[cells]
    deviations = residuals.std(axis=0)
    residuals /= np.where(deviations > 0, deviations, 1.0)
    products = np.einsum("nf,nf->n", residuals[1:], residuals[:-1])
    # Two residuals about the same mean are negatively correlated even if the examples are not.
    squares = np.einsum("nf,nf->n", residuals, residuals) / np.maximum(sizes[cells] - 1, 1)
    products += (cells[1:] == cells[:-1]) * (squares[1:] + squares[:-1]) / 2
    products = products[domains[1:] == domains[:-1]]
    return bool(abs(products.sum()) > 4 * np.sqrt(products @ products) + 1e-6)
