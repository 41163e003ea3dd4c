"""Predictions for training rows by loadings and a link that have not seen them.

Real voxels share more noise than any few factors hold, so the model's own confidence runs high.
These predictions correct it. Each fold subtracts its rows from the statistics and repeats the
closed-form updates; the other rows' factor values and the priors stay as fitted. Where there are
nearly as many factors as independent rows, those values would leak, and each fold is fitted afresh.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.ascent import State, row_scores
from bayes_fmri.models.factors.loadings import Statistics, update_loadings
from bayes_fmri.models.factors.pooling import TargetPrior
from bayes_fmri.models.factors.problem import (
    Block,
    Problem,
    make_block,
    some_voxels,
    split_by,
    summing_matrix,
)
from bayes_fmri.models.factors.readout import (
    Belief,
    DomainReadout,
    OwnEffect,
    Readout,
    factor_covariance,
    shrink_means,
)
from bayes_fmri.models.factors.solver import Settings, scout, solve

_FOLDS = 5
# Rows of this many domains are enough to calibrate them all.
_MOST_DOMAINS = 50
# Standard errors by which neighbouring rows must resemble each other for their order to count.
_NEIGHBOUR_Z = 3.5


@dataclass
class LeftOut:
    """Left-out ``rows`` of one domain, and their ``evidence``, (n_departures, n_rows, ...)."""

    rows: Array
    evidence: Array


def folds_within_domains(block: Block, codes: Array, runs: Array | None, by_class: bool) -> Array:
    """Deal each domain's labelled rows into folds, class by class; -1 is never left out.

    Trials of one run share their noise, and should leave together. Without ``runs``, stretches of
    rows stand in for them if neighbours are alike; otherwise the order of the rows plays no part.
    """
    folds = np.full(len(codes), -1)
    rows = np.flatnonzero(~np.isnan(codes[:, 0]) & _among_calibrated(block.domain))
    if not len(rows):
        return folds
    kind = np.unique(codes[rows] @ np.cos(np.arange(codes.shape[1])), return_inverse=True)[1]
    cell = np.unique(block.domain[rows] * len(rows) + kind * by_class, return_inverse=True)[1]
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


def folds_of_merged(domain: Array, codes: Array) -> Array:
    """Deal whole domains into folds in the order of their targets, to keep the folds alike."""
    level = pd.Series(codes[:, 0]).groupby(domain).first()
    return np.asarray((level.rank(method="first") % _FOLDS).fillna(-1).loc[domain], int)


def _among_calibrated(domain: Array) -> Array:
    return np.asarray(domain % -(-(domain.max() + 1) // _MOST_DOMAINS) == 0)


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
        # The factors whose values come from the targets, an earlier fit or other blocks.
        self.given = np.arange(state.switches.shape[1]) < problem.n_given
        for other in state.loadings[:b] + state.loadings[b + 1 :]:
            self.given |= other.active
        self.link = state.link.select(np.flatnonzero(self.given[self.n_targets :]))
        self.loadings, self.statistics = state.loadings[b], state.statistics[b]
        self.means, self.between, self.borrowed = means, between, borrowed
        self.switches = state.switches[problem.spans[b]]
        self.centres = state.centres[problem.spans[b]]
        self.scores, self.patterns = state.scores, problem.pattern[self.block.units]
        self.values = row_scores(problem, b, state.scores)
        self.labelled = problem.labelled[self.patterns]
        self.domain_rows = split_by(self.block.domain)

    def moment(self, rows: Array | bool = True) -> tuple[Array, float]:
        """Sum the factors' second moments over the labelled ones of ``rows``, and count those."""
        used = self.labelled & rows
        own = self.values[used].T @ self.values[used] + self.scores.spread(self.patterns[used])
        return own + self.borrowed[0], float(used.sum()) + self.borrowed[1]

    def left_out(
        self,
        folds: Array,
        codes: Array,
        evidence: Callable[[Belief], Array],
        departures: Sequence[float] = (0.0,),
    ) -> list[LeftOut]:
        """Predict each fold's rows from the others, under each of ``departures``."""
        found = []
        for fold in np.unique(folds[folds >= 0]):
            own_codes = (
                np.where((folds == fold)[:, None], np.nan, codes) if any(departures) else None
            )
            for rows, readout, projection, code_mean in self._without(folds == fold, own_codes):
                beliefs = (readout.believe(projection, code_mean, each) for each in departures)
                found.append(LeftOut(rows, np.array([evidence(belief) for belief in beliefs])))
        return found

    def left_out_afresh(
        self,
        folds: Array,
        codes: Array,
        evidence: Callable[[Belief], Array],
        common: TargetPrior | None,
        settings: Settings,
    ) -> list[LeftOut]:
        """Predict each fold of a block with one domain from a whole new fit to its other rows."""
        block, n_targets, found = self.block, self.n_targets, []
        known = self.values[:, self.given]
        known[~self.labelled, :n_targets] = np.nan
        link = self.link if len(self.link.relevance) else None
        for fold in np.unique(folds[folds >= 0]):
            stay = np.flatnonzero(folds != fold)
            rows = np.flatnonzero((folds == fold) & ~np.isnan(codes[:, 0]))
            labelled = self.labelled[stay]
            rest = make_block(
                block.data[stay], block.domain[stay], np.arange(len(stay)), np.ones(1)
            )
            if not rest.data.size or not labelled.any():
                continue
            problem = Problem([rest], known[stay], [np.zeros((len(stay), n_targets))])
            state = solve(problem, scout(problem, settings, link), common, settings).state
            covariance = state.link.covariance()
            readout = Readout.expected(state.loadings[0], covariance, n_targets)
            view = DomainReadout(readout, state.switches[0], None)
            projection = view.project(rest.voxels.standardise(block.data[rows] - rest.means))
            belief = view.believe(projection, state.centres[0, :n_targets], 0.0)
            found.append(LeftOut(rows, evidence(belief)[None]))
        return found

    def _without(
        self, out: Array, codes: Array | None
    ) -> Iterator[tuple[Array, DomainReadout, Array, Array]]:
        block, full = self.block, self.statistics
        rows = np.flatnonzero(out)
        domain, data = block.domain[rows], block.data[rows]
        counts = np.bincount(block.domain[~out], minlength=len(block.counts))
        dof = int(counts.sum() - np.count_nonzero(counts))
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
        # The fitted loadings are no start: where few rows stay, they would remember those that go.
        prior, on = self.loadings.prior, self.loadings.active
        width = prior.spike + on * prior.density * (prior.slab - prior.spike)
        ridge = np.linalg.inv(statistics.square + np.diag(1 / width))
        loadings = replace(self.loadings, mean=ridge.astype(data.dtype) @ statistics.cross)
        for _ in range(2):
            loadings, _ = update_loadings(loadings, statistics, len(full.square), rounds=0)
        covariance = factor_covariance(*self.moment(~out), self.n_targets)
        readout = Readout.expected(loadings, covariance, self.n_targets)

        means = shrink_means(self.means - data_shift, counts, self.between)[0]
        code_means = (self.centres - value_shift)[:, : self.n_targets]
        code_means = shrink_means(code_means, counts, self.between)[0]
        usual = usual_switches(self.switches[counts > 0])
        for d, at in enumerate(split_by(domain)):
            if len(at):
                mine = self.domain_rows[d]
                own = None if codes is None else OwnEffect.of(codes[mine], block.data[mine])
                view = DomainReadout(readout, self.switches[d] if counts[d] else usual, own)
                projection = view.project(data[at] + (self.means[d] - means[d]))
                yield rows[at], view, projection, code_means[d]


def usual_switches(switches: Array) -> Array:
    """The factors to expect in a new domain: those that are on in two others, or in all."""
    return np.asarray(switches.sum(axis=0) >= min(2, len(switches)))
