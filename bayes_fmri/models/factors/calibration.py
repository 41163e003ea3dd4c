"""Predictions for training rows by loadings and a link that have not seen them.

Real voxels share more noise than any few factors hold, so the model's own confidence runs high.
These predictions correct it. Each fold subtracts its rows from the statistics and repeats the
closed-form updates; the other rows' factor values and the priors stay as fitted.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.ascent import State, row_scores
from bayes_fmri.models.factors.loadings import Statistics, update_loadings
from bayes_fmri.models.factors.problem import Problem, split_by, summing_matrix
from bayes_fmri.models.factors.readout import Belief, Readout, factor_covariance, shrink_means

_FOLDS = 5


@dataclass
class LeftOut:
    """A block's left-out ``rows``, and the target's ``evidence`` for each."""

    rows: Array
    evidence: Array


def folds_within_domains(domain: Array, codes: Array, by_class: bool) -> Array:
    """Cut each domain's labelled rows, class by class, into stretches; -1 is never left out.

    Stretches keep neighbouring trials, whose noise is alike, on the same side.
    """
    labelled = ~np.isnan(codes[:, 0])
    kind = np.unique(codes[labelled], axis=0, return_inverse=True)[1] * by_class
    cells = pd.Series(kind).groupby([domain[labelled], kind])
    size = cells.transform("size").to_numpy()
    stretch = cells.cumcount().to_numpy() * np.minimum(size, _FOLDS) // size
    folds = np.full(len(domain), -1)
    folds[labelled] = np.where(size > (1 if by_class else 3), stretch, -1)
    return folds


def folds_of_domains(domain: Array) -> Array:
    """Deal whole domains into folds."""
    return np.asarray(domain % _FOLDS)


class Refits:
    """Block ``b`` of a fitted problem, ready to be refitted without some rows.

    Parameters
    ----------
    means : ndarray, (n_domains, n_voxels)
        The domains' mean rows, standardised.
    between : float
        See ``shrink_means``.
    borrowed : tuple of ndarray and float
        A second moment and a count that the link gets from an earlier fit.
    """

    def __init__(
        self,
        problem: Problem,
        state: State,
        b: int,
        means: Array,
        between: float,
        borrowed: tuple[Array | float, float],
    ) -> None:
        self.block, self.n_targets = problem.blocks[b], problem.n_targets
        self.loadings, self.statistics = state.loadings[b], state.statistics[b]
        self.means, self.between, self.borrowed = means, between, borrowed
        self.switches = state.switches[problem.spans[b]]
        self.centres = state.centres[problem.spans[b]]
        self.scores, self.patterns = state.scores, problem.pattern[self.block.units]
        self.values = row_scores(problem, b, state.scores)
        self.labelled = problem.observed[self.patterns, 0]

    def moment(self, rows: Array | bool = True) -> tuple[Array, float]:
        """Sum the factors' second moments over the labelled ones of ``rows``, and count those."""
        used = self.labelled & rows
        own = self.values[used].T @ self.values[used] + self.scores.spread(self.patterns[used])
        return own + self.borrowed[0], float(used.sum()) + self.borrowed[1]

    def left_out(self, folds: Array, evidence: Callable[[Belief], Array]) -> list[LeftOut]:
        """Predict each fold's rows from the others."""
        return [
            LeftOut(rows, evidence(belief))
            for fold in np.unique(folds[folds >= 0])
            for rows, belief in self._without(folds == fold)
        ]

    def _without(self, out: Array) -> Iterator[tuple[Array, Belief]]:
        block, full = self.block, self.statistics
        rows = np.flatnonzero(out)
        domain, data = block.domain[rows], block.data[rows]
        counts = np.bincount(block.domain[~out], minlength=len(block.counts))
        dof = counts.sum() - np.count_nonzero(counts)
        if dof < 1:
            return
        # Each domain's rows sum to zero, so those that stay have minus the sum of those that go.
        adding = summing_matrix(domain, len(counts))
        staying = np.maximum(counts, 1)[:, None]
        values = self.values[rows] * self.switches[domain] - self.centres[domain]
        value_shift, data_shift = (
            adding @ values / staying,
            adding.astype(data.dtype) @ data / staying,
        )
        lost = values + value_shift[domain]
        every = self.values * self.switches[block.domain] - self.centres[block.domain]
        spread = full.square - every.T @ every
        lost_squares = np.einsum("iv,iv->v", data, data) + counts @ np.square(data_shift)
        statistics = Statistics(
            full.cross - lost.astype(data.dtype).T @ data,
            full.square - lost.T @ values - spread * out.mean(),
            np.maximum(full.voxel_squares - lost_squares, 1e-3),
            dof,
        )
        loadings = self.loadings
        for _ in range(2):
            loadings, _ = update_loadings(loadings, statistics, len(full.square), rounds=0)
        readout = Readout.expected(loadings, factor_covariance(*self.moment(~out), self.n_targets))

        own_means = self.means @ readout.filters.T
        trained = np.hstack(
            [
                own_means - data_shift @ readout.filters.T,
                (self.centres - value_shift)[:, : self.n_targets],
            ]
        )
        anchors, code_means = np.hsplit(
            shrink_means(trained, counts, self.between)[0], [len(full.square)]
        )
        projection = data @ readout.filters.T.astype(data.dtype) + (own_means - anchors)[domain]
        usual = usual_switches(self.switches[counts > 0])
        for d, at in enumerate(split_by(domain)):
            if len(at):
                switches = self.switches[d] if counts[d] else usual
                yield rows[at], readout.believe(projection[at], code_means[d], switches)


def usual_switches(switches: Array) -> Array:
    """The factors to expect in a new domain: those that are on in two others, or in all."""
    return np.asarray(switches.sum(axis=0) >= min(2, len(switches)))
