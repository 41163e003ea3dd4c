"""Tempering naive Bayes by how well it predicts training examples that it has not seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks, kernel, map_threads
from bayes_fmri.data.domains import match_domains
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.scoring import class_log_densities
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.units import evenly

_N_FOLDS = 4
# Folds stop once this many examples of each kind are left out; each fold scores at most twice it.
_ENOUGH = 150
_MOST_KEPT = 2000


class Fold(NamedTuple):
    """What one fold leaves out: some examples of most domains, and the other domains whole."""

    rows: Array  # left-out examples of domains that stay
    new_rows: Array  # examples to score from the domains that go
    new_domains: Array  # (n_fitted_domains,) true for those that go


@dataclass(frozen=True)
class LeftOut:
    """Class scores of left-out examples.

    Attributes
    ----------
    scores : ndarray of shape (n_examples, n_conditions)
    truth : ndarray of shape (n_examples,)
    own_examples : ndarray of shape (n_examples,)
        How many examples of its domain the model had; zero for a left-out domain.
    """

    scores: Array
    truth: Array
    own_examples: Array

    @classmethod
    def join(cls, parts: list["LeftOut"]) -> "LeftOut":
        """The most recent examples of ``parts``."""
        columns = zip(
            *((part.scores, part.truth, part.own_examples) for part in parts), strict=True
        )
        return cls(*(np.concatenate(column)[-_MOST_KEPT:] for column in columns))


@dataclass(frozen=True)
class Tempering:
    """Factors on the log densities, for a new domain and for one with ``typical`` examples."""

    new: float
    known: float
    typical: float

    @classmethod
    def learn(cls, left_out: LeftOut, log_priors: Array, n_features: int) -> "Tempering":
        """Fit each factor to its own kind of example, or to all if that kind has few."""
        known, factors = left_out.own_examples > 0, []
        possible = np.isfinite(log_priors[left_out.truth])
        for kind in (~known, known):
            rows = possible & (kind if kind.sum() >= 10 else True)
            scores, truth = left_out.scores[rows], left_out.truth[rows]
            # Copies of one feature would need 1 / n_features; outliers can ask for less.
            factors.append(_best_factor(scores, truth, log_priors, np.log(0.01 / n_features)))
        return cls(*factors, float(left_out.own_examples.sum() / max(known.sum(), 1)) or 1.0)

    def factors(self, own_examples: Array) -> Array:
        """The factor for domains with these numbers of training examples."""
        familiarity = np.sqrt(np.minimum(own_examples / self.typical, 1.0))
        return np.asarray(self.new * (self.known / self.new) ** familiarity)


def plan_folds(batch: Batch, statistics: CellStatistics, varying: Array) -> list[Fold]:
    """Folds of ``batch``, which is part of ``statistics``. Its order and units do not matter.

    Whole runs are left out where runs are given.
    """
    position = match_domains(statistics.effects, statistics.domains, batch.domains.labels)
    domains, cells = position[batch.domains.codes], batch.cells
    order = np.lexsort((*batch.values[:, evenly(np.flatnonzero(varying), 3)].T, cells))
    turn = np.arange(len(order))
    if "run" in batch.domains.columns:
        runs = np.unique(batch.domains.columns["run"].astype(str), return_inverse=True)[1][order]
        visits, visit = np.unique(domains[order] * len(order) + runs, return_inverse=True)
        if len(visits) > len(position):
            turn = visit
    n_domains = len(statistics.domains)
    folds, left_out = [], np.zeros(2)
    for fold in range(_N_FOLDS):
        goes = np.zeros(n_domains, bool)
        goes[position[fold::_N_FOLDS]] = n_domains > 2
        new = goes[domains[order]]
        rows = evenly(order[~new & (turn % _N_FOLDS == fold)], 2 * _ENOUGH)
        folds.append(Fold(rows, evenly(order[new], 2 * _ENOUGH), goes))
        left_out += len(rows), new.sum() if n_domains > 2 else _ENOUGH
        if left_out.min() >= _ENOUGH:
            break
    return [fold for fold in folds if len(fold.rows) + len(fold.new_rows)]


def score_left_out(
    system: System,
    batch: Batch,
    units: Array,
    n_jobs: int | None,
    score_jointly: Callable[[CellStatistics, tuple[Array, Array, Array]], Array] | None = None,
) -> LeftOut:
    """Score examples of ``batch`` by fits that lack them. ``units`` is per fitted domain.

    Each feature's ratios are fitted again: at the full fit's, thousands of features would each
    leak a little of the left-out label. Scores add over features, so blocks stay in cache,
    unless ``score_jointly`` scores (values, domains, covariates) from the reduced statistics.
    """
    statistics = system.statistics
    position = match_domains(statistics.effects, statistics.domains, batch.domains.labels)
    conditions = np.searchsorted(statistics.conditions, batch.conditions)
    keys = statistics.covariates.keys if statistics.covariates else []
    covariates = system.basis.standardize(batch.covariates_for(keys))
    domains, truth = position[batch.domains.codes], conditions[batch.condition_codes]
    folds = plan_folds(batch, statistics, system.prior.varying)
    scored = [np.concatenate([fold.rows, fold.new_rows]) for fold in folds]

    def score_block(block: slice) -> Array:
        part, scores = system.select(block), [np.empty((0, len(statistics.conditions)))]
        for fold, rows in zip(folds, scored, strict=True):
            examples = batch.take(rows, block).in_units(units[position])
            removed = CellStatistics.from_batch(examples, np.arange(len(fold.rows)), n_jobs=1)
            reduced = replace(part, statistics=part.statistics.without(removed, fold.new_domains))
            if score_jointly is not None:
                located = examples.values, domains[rows], covariates[rows]
                scores.append(score_jointly(reduced.statistics, located))
                continue
            predictive = MarginalFit.near_mode(reduced, n_jobs=1).predictive([])
            scores.append(
                class_log_densities(
                    examples.values,
                    domains[rows],
                    covariates[rows],
                    predictive,
                    1,
                    np.ones(len(units)),
                )
            )
        return np.concatenate(scores)

    width = int(np.clip(2**17 // len(system.design.levels), 256, 4096))
    width = width if score_jointly is None else statistics.n_features
    scores = np.sum(map_threads(score_block, blocks(statistics.n_features, width), n_jobs), axis=0)
    counts, own, fair = statistics.cell_counts, [np.empty(0)], [np.empty(0, bool)]
    for fold, rows in zip(folds, scored, strict=True):
        left = counts * ~fold.new_domains[:, None]
        np.subtract.at(left, (domains[fold.rows], truth[fold.rows]), 1)
        own.append(left.sum(axis=1)[domains[rows]])
        fair.append(left.any(axis=0)[truth[rows]])  # A class with no example left cannot be judged.
    rows, kept = np.concatenate([np.empty(0, int), *scored]), np.concatenate(fair)
    return LeftOut(scores[kept], truth[rows][kept], np.concatenate(own)[kept])


@kernel()
def _best_factor(scores: Array, truth: Array, log_priors: Array, lowest: float) -> float:
    """The posterior mean of the log factor under a flat prior from ``lowest`` to zero.

    Unlike the maximum it stays finite when every left-out example is right, or none is.
    """
    n_points = 16
    fit, low, high, mean = np.empty(n_points), lowest, 0.0, 0.0
    for _ in range(2):
        step = (high - low) / n_points
        for point in range(n_points):
            factor, fit[point] = np.exp(low + (point + 0.5) * step), 0.0
            for row in range(len(scores)):
                best, total = -np.inf, 0.0
                for c in range(len(log_priors)):
                    best = max(best, factor * scores[row, c] + log_priors[c])
                for c in range(len(log_priors)):
                    gap = factor * scores[row, c] + log_priors[c] - best
                    total += np.exp(gap) if gap < 0 else 1.0
                own = factor * scores[row, truth[row]] + log_priors[truth[row]]
                fit[point] += own - best - np.log(total)
        peak, mass, mean, first, last = fit.max(), 0.0, 0.0, n_points, 0
        for point in range(n_points):
            weight = np.exp(fit[point] - peak)
            mass, mean = mass + weight, mean + weight * (low + (point + 0.5) * step)
            if weight > 1e-4:
                first, last = min(first, point), point
        mean /= mass
        low, high = max(low + (first - 0.5) * step, lowest), min(low + (last + 1.5) * step, 0.0)
    return float(np.exp(mean))
