"""Dealing training rows into folds, so that rows which share their noise leave together."""

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.problem import Block, some_voxels, summing_matrix
from bayes_fmri.models.hierarchy.episodes import stand_in_runs

_FOLDS = 5
# Rows of this many domains are enough to calibrate them all.
_MOST_DOMAINS = 50
# Standard errors by which neighbouring rows must resemble each other for their order to count.
_NEIGHBOUR_Z = 3.5


def find_episodes(block: Block, codes: Array, runs: Array | None) -> tuple[Array | None, int]:
    """Return the ``runs`` or stand-ins, and the number of independent rows that they leave.

    The rows of a domain that have the same run and target, such as a block's volumes, count once.
    """
    cells = _cells(block.domain, np.nan_to_num(codes))
    if runs is None:
        runs = stand_in_runs(block.data, block.domain, cells, np.arange(block.data.shape[1]))
    if runs is None:
        return None, len(cells)
    labelled = ~np.isnan(codes[:, 0])
    episodes = np.unique((cells + len(cells) * pd.factorize(runs)[0])[labelled])
    return runs, len(episodes) + int(np.sum(~labelled))


def _cells(domain: Array, codes: Array) -> Array:
    """Number the distinct pairs of a domain and a target."""
    kind = np.unique(codes @ np.cos(np.arange(codes.shape[1])), return_inverse=True)[1]
    return np.unique(domain * len(domain) + kind, return_inverse=True)[1]


def folds_within_domains(block: Block, codes: Array, runs: Array | None, by_class: bool) -> Array:
    """Deal each domain's labelled rows into folds, class by class; -1 is never left out.

    Trials of one run share their noise, and should leave together. Without ``runs``, stretches of
    rows stand in for them if neighbours are alike; otherwise the order of the rows plays no part.
    """
    folds = np.full(len(codes), -1)
    rows = np.flatnonzero(~np.isnan(codes[:, 0]) & _among_calibrated(block.domain))
    if not len(rows):
        return folds
    cell = _cells(block.domain[rows], codes[rows] * by_class)
    counts = np.bincount(cell)
    size, some = counts[cell], some_voxels(block.data)[rows]
    residual = some - (summing_matrix(cell, len(counts)) @ some / counts[:, None])[cell]
    products = np.einsum("iv,iv->i", residual[1:], residual[:-1])
    alike = products.sum() > _NEIGHBOUR_Z * np.linalg.norm(products)
    order = np.lexsort((rows if alike else some.sum(axis=1), cell))
    rank = np.argsort(order) - (np.cumsum(counts) - counts)[cell]
    dealt = rank * np.minimum(size, _FOLDS) // size if alike else rank % _FOLDS
    if runs is not None:
        run = pd.factorize(runs[rows], sort=True)[0] % _FOLDS
        dealt = np.where(pd.Series(run).groupby(cell).transform("nunique") > 1, run, dealt)
    folds[rows] = np.where(size > (1 if by_class else 3), dealt, -1)
    return folds


def folds_of_domains(domain: Array) -> Array:
    """Deal whole domains into folds."""
    step = -(-(domain.max() + 1) // _MOST_DOMAINS)
    return np.where(_among_calibrated(domain), domain // step % _FOLDS, -1)


def first_folds(folds: Array, count: int) -> Array:
    """Leave out only the first ``count`` folds."""
    return np.where(np.isin(folds, np.unique(folds[folds >= 0])[:count]), folds, -1)


def folds_of_merged(domain: Array, codes: Array) -> Array:
    """Deal whole domains into folds in the order of their targets, to keep the folds alike."""
    level = pd.Series(codes[:, 0]).groupby(domain).first()
    return np.asarray((level.rank(method="first") % _FOLDS).fillna(-1).loc[domain], int)


def _among_calibrated(domain: Array) -> Array:
    return np.asarray(domain % -(-(domain.max() + 1) // _MOST_DOMAINS) == 0)
