"""Predictions for training rows by loadings and a link that have not seen them.

Real voxels share more noise than any few factors hold, so the model's own confidence runs high.
These predictions correct it. Each fold subtracts its rows from the statistics and repeats the
closed-form updates; the other rows' factor values and the priors stay as fitted. Where there are
nearly as many factors as independent rows, those values would leak, and each fold is fitted afresh.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.algebra import inverse, sum_by
from bayes_fmri.models.factors.ascent import State, row_scores
from bayes_fmri.models.factors.loadings import Statistics, update_loadings
from bayes_fmri.models.factors.pooling import TargetPrior
from bayes_fmri.models.factors.problem import FactorProblem, make_block
from bayes_fmri.models.factors.readout import (
    CodeLikelihood,
    DomainReadouts,
    OwnEffect,
    Readout,
    factor_covariance,
    shrink_means,
)
from bayes_fmri.models.factors.solver import AscentSettings, scout, solve

# Later steps of a fold's own fit tidy the factors, and hardly change its predictions.
_FOLD_STEPS = 4


class LeftOutRows(NamedTuple):
    """Left-out labelled rows of a block."""

    rows: Array
    evidence: Array  # (n_own_variances, n_rows, ...)


NO_ROWS = LeftOutRows(np.empty(0, int), np.empty((1, 0, 2)))


class _FoldFit(NamedTuple):
    """A fit without some rows, in its own standardised units."""

    readout: Readout
    switches: Array  # (n_domains, n_factors)
    code_means: Array  # (n_domains, n_targets)
    rows: Array  # those left out, less their domain's mean row
    own: OwnEffect | None


class Refits:
    """Block ``b`` of a fitted problem, ready to be refitted without some rows.

    ``means`` are the domains' standardised mean rows, and ``between`` is for ``shrink_means``. The
    link has ``borrowed`` a second moment and a count from an earlier fit.
    """

    def __init__(
        self,
        problem: FactorProblem,
        state: State,
        b: int,
        means: Array,
        between: float,
        borrowed: tuple[Array | float, float],
    ) -> None:
        self.block, self.n_targets = problem.blocks[b], problem.n_targets
        # The factors whose values come from the targets, an earlier fit or other blocks.
        self.given = np.arange(state.switches.shape[1]) < problem.n_given
        for other in state.loadings[:b] + state.loadings[b + 1 :]:
            self.given |= other.active
        self.link = state.link.select(np.flatnonzero(self.given[self.n_targets :]))
        self.loadings, self.statistics = state.loadings[b], state.statistics[b]
        self.means, self.between = means, between
        self.switches = state.switches[problem.spans[b]]
        self.centres = state.centres[problem.spans[b]]
        self.scores, self.patterns = state.scores, problem.pattern[self.block.units]
        self.values = row_scores(problem, b, state.scores)
        self.labelled = problem.labelled[self.patterns]
        self.centred = self.values * self.switches[self.block.domain]
        self.centred -= self.centres[self.block.domain]
        self.spread = self.statistics.square - self.centred.T @ self.centred
        self.moment = self._moment(np.flatnonzero(self.labelled)) + borrowed[0]
        self.count = float(self.labelled.sum()) + borrowed[1]

    def left_out(
        self,
        folds: Array,
        codes: Array,
        evidence: Callable[[CodeLikelihood], Array],
        own_variances: Array,
        afresh: tuple[TargetPrior | None, AscentSettings] | None = None,
    ) -> LeftOutRows:
        """Predict each fold's rows from the others, under each of ``own_variances``.

        With ``afresh``, the arguments of ``solve``, the others get a whole new fit.
        """
        block, found, own = self.block, [], None
        if own_variances.any():
            own = OwnEffect.of(codes, block.data, block.domain, len(block.means))
        for fold in np.flatnonzero(np.bincount(folds + 1)[1:]):
            rows, staying = np.flatnonzero(folds == fold), None
            domain, data = block.domain[rows], block.data[rows]
            if own is not None:
                staying = own - OwnEffect.of(codes[rows], data, domain, len(block.means))
            fit = (
                self._afresh(rows, data, staying, *afresh)
                if afresh
                else self._without(rows, data, staying)
            )
            if fit is None:
                continue
            shown = np.bincount(domain, minlength=len(block.means)) > 0
            domain, at = (np.cumsum(shown) - 1)[domain], slice(None) if shown.all() else shown
            views = DomainReadouts(
                fit.readout, fit.switches[at], fit.code_means[at], fit.own and fit.own[at]
            )
            likelihood = views.likelihood(
                views.filters.apply(fit.rows, domain), domain, own_variances
            )
            found.append(LeftOutRows(rows, evidence(likelihood)))
        if not found:
            return NO_ROWS
        rows = np.concatenate([each.rows for each in found])
        values = np.concatenate([each.evidence for each in found], axis=1)
        labelled = ~np.isnan(codes[rows, 0])
        return LeftOutRows(rows[labelled], values.compress(labelled, axis=1))

    def _moment(self, rows: Array) -> Array:
        """Sum the factors' second moments over ``rows``."""
        counts = np.bincount(self.patterns[rows], minlength=len(self.scores.covariance))
        values = self.values.take(rows, axis=0)
        return np.asarray(values.T @ values + self.scores.spread(counts))

    def _afresh(
        self,
        rows: Array,
        data: Array,
        own: OwnEffect | None,
        common: TargetPrior | None,
        settings: AscentSettings,
    ) -> _FoldFit | None:
        block, n_targets = self.block, self.n_targets
        stay, scales = np.delete(np.arange(len(block.data)), rows), np.ones(len(block.means))
        rest = make_block(block.data[stay], block.domain[stay], np.arange(len(stay)), scales)
        if not rest.data.size or not self.labelled[stay].any():
            return None
        known = self.values[stay][:, self.given]
        known[~self.labelled[stay], :n_targets] = np.nan
        problem = FactorProblem([rest], known, [np.zeros((len(stay), n_targets))])
        settings = replace(settings, max_iter=min(settings.max_iter, _FOLD_STEPS))
        starts = scout(problem, settings, self.link if len(self.link.relevance) else None)
        state = solve(problem, starts, common, settings).state
        return _FoldFit(
            Readout.expected(state.loadings[0], state.link.covariance(), n_targets),
            state.switches,
            state.centres[:, :n_targets],
            rest.voxels.standardise(data - rest.means[block.domain[rows]]),
            own and OwnEffect(own.square, rest.voxels.standardise(own.cross)),
        )

    def _without(self, rows: Array, data: Array, own: OwnEffect | None) -> _FoldFit | None:
        block, full, n_targets = self.block, self.statistics, self.n_targets
        domain, values = block.domain[rows], self.centred.take(rows, axis=0)
        counts = block.counts - np.bincount(domain, minlength=len(block.counts))
        dof = int(counts.sum() - np.count_nonzero(counts))
        if dof < 1:
            return None
        # Each domain's rows sum to zero, so those that stay have minus the sum of those that go.
        staying = np.maximum(counts, 1)[:, None]
        value_shift, data_shift = (sum_by(domain, x, len(counts)) / staying for x in (values, data))
        lost = values + value_shift.take(domain, axis=0)
        lost_squares = np.einsum("iv,iv->v", data, data) + counts @ np.square(data_shift)
        statistics = Statistics(
            full.cross - lost.astype(data.dtype, copy=False).T @ data,
            full.square - lost.T @ values - self.spread * (len(rows) / len(block.data)),
            np.maximum(full.voxel_squares - lost_squares, 1e-3),
            dof,
        )
        # The fitted loadings are no start: where few rows stay, they would remember those that go.
        prior, on = self.loadings.prior, self.loadings.active
        width = prior.spike + on * prior.density * (prior.slab - prior.spike)
        ridge = inverse(statistics.square + np.diag(1 / width))
        loadings = replace(self.loadings, mean=ridge.astype(data.dtype) @ statistics.cross)
        for _ in range(2):
            loadings, _ = update_loadings(loadings, statistics, len(full.square), rounds=0)
        labelled = rows[self.labelled[rows]]
        moment, count = self.moment - self._moment(labelled), self.count - len(labelled)
        readout = Readout.expected(loadings, factor_covariance(moment, count, n_targets), n_targets)

        means = shrink_means(self.means - data_shift, counts, self.between)[0]
        code_means = (self.centres - value_shift)[:, :n_targets]
        return _FoldFit(
            readout,
            np.where(counts[:, None], self.switches, usual_switches(self.switches[counts > 0])),
            shrink_means(code_means, counts, self.between)[0],
            data + (self.means - means).astype(data.dtype).take(domain, axis=0),
            own,
        )


def usual_switches(switches: Array) -> Array:
    """The factors to expect in a new domain: those that are on in two others, or in all."""
    return np.asarray(switches.sum(axis=0) >= min(2, len(switches)))
