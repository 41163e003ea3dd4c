"""Scoring training examples by fits that lack them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks, map_threads
from bayes_fmri.data.domains import match_domains
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.scoring import Examples, distances, student_scores
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.units import evenly

# A large fit stops once it has left out this many examples of each kind, and this many domains.
_ENOUGH, _ENOUGH_DOMAINS = 150, 4
# Up to this many cells x features x folds, every fold is run.
_CHEAP = 300_000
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
    scores : ndarray of shape (2, n_examples, n_conditions)
        By the domain's own means, and by the population's.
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
        return cls(
            np.concatenate([part.scores for part in parts], axis=1)[:, -_MOST_KEPT:],
            np.concatenate([part.truth for part in parts])[-_MOST_KEPT:],
            np.concatenate([part.own_examples for part in parts])[-_MOST_KEPT:],
        )

    def among(self, classes: Array, n_classes: int) -> "LeftOut":
        """With its classes at these positions among more, which its examples cannot be."""
        scores = np.full((*self.scores.shape[:2], n_classes), -1e100)
        scores[..., classes] = self.scores
        return LeftOut(scores, classes[self.truth], self.own_examples)


def plan_folds(batch: Batch, statistics: CellStatistics, varying: Array) -> list[Fold]:
    """Folds of ``batch``, which is part of ``statistics``. Its order and units do not matter.

    A domain loses whole runs where runs are given, and otherwise equally many examples of each
    class, so that the true class is not the one with fewest examples left.
    """
    position = match_domains(statistics.effects, statistics.domains, batch.domains.labels)
    cells = batch.cells
    order = np.lexsort((*batch.values[:, evenly(np.flatnonzero(varying), 3)].T, cells))
    cells, codes, size = cells[order], batch.domains.codes[order], len(order)
    # Rows are sorted by value, so each cell starts its turns somewhere else: left-out examples
    # of equal rank would have alike noise, and flatter what remains.
    start = np.random.default_rng(0).integers(2**30, size=cells[-1] + 1)[cells]
    turn = (np.arange(size) + start) % np.bincount(cells)[cells]
    if "run" in batch.domains.columns:
        runs = np.unique(batch.domains.columns["run"].astype(str), return_inverse=True)[1][order]
        visits, visit = np.unique(codes * size + runs, return_inverse=True)
        if len(visits) > len(position):
            turn = visit - np.searchsorted(visits, codes * size)
    n_folds = max(min(max(size // 40, 3), 10), size // 200)
    turn = (turn + codes + 1) % n_folds
    n_domains = len(statistics.domains)
    wanted = np.array([_ENOUGH, _ENOUGH * (n_domains > 2), _ENOUGH_DOMAINS * (n_domains > 2)])
    cheap = statistics.means.size * n_folds <= _CHEAP
    stride = n_folds if cheap else min(n_folds, max(len(position) // _ENOUGH_DOMAINS, 4))
    folds = []
    for fold in range(n_folds):
        goes = np.zeros(n_domains, bool)
        goes[position[np.arange(len(position)) % stride == fold]] = n_domains > 2
        new = goes[position[codes]]
        folds.append(Fold(order[~new & (turn == fold)], evenly(order[new], _ENOUGH), goes))
        wanted -= len(folds[-1].rows), new.sum(), goes.sum()
        if wanted.max() <= 0 and not cheap:
            break
    return [fold for fold in folds if len(fold.rows) + len(fold.new_rows)]


def score_left_out(
    system: System,
    batch: Batch,
    scales: tuple[Array, Array],
    n_jobs: int | None,
    score_jointly: Callable[[CellStatistics, tuple[Array, Array, Array]], Array] | None = None,
) -> LeftOut:
    """Score examples of ``batch`` by fits that lack them. ``scales`` is (units, noise) by domain.

    Folds use the prior's median ratios: at their own, thousands of features would each
    leak a little of the left-out label. Distances add over features, so blocks stay in cache,
    unless ``score_jointly`` scores (values, domains, covariates) from the reduced statistics.
    """
    statistics, (units, noise) = system.statistics, scales
    position = match_domains(statistics.effects, statistics.domains, batch.domains.labels)
    n_conditions, ones = len(statistics.conditions), np.ones(len(units))
    conditions = np.searchsorted(statistics.conditions, batch.conditions)
    keys = statistics.covariates.keys if statistics.covariates else []
    covariates = system.basis.standardize(batch.covariates_for(keys))
    domains, truth = position[batch.domains.codes], conditions[batch.condition_codes]
    folds = plan_folds(batch, statistics, system.prior.varying)
    if not folds:
        return LeftOut(np.empty((2, 0, n_conditions)), np.empty(0, int), np.empty(0))
    scored = [np.concatenate([fold.rows, fold.new_rows]) for fold in folds]

    def measure(part: System, block: slice, fold: Fold, rows: Array) -> Array:
        examples = batch.take(rows, block).in_units(units[position])
        removed = CellStatistics.from_batch(examples, np.arange(len(fold.rows)), n_jobs=1)
        if (noise != 1).any():
            removed = removed.scaled(1 / noise[position, None], np.ones(1))
        reduced = replace(part, statistics=part.statistics.without(removed, fold.new_domains))
        located = examples.values, domains[rows], covariates[rows]
        if score_jointly is not None:
            return np.array([score_jointly(reduced.statistics, located)] * 2)
        fit = MarginalFit.at_centre(reduced, n_jobs=1)
        placed = Examples(*located, ones, np.where(fold.new_domains, 1.0, noise))
        return distances(placed, fit.predictive([]), fit.solution.fixed[:n_conditions], n_jobs=1)

    def measure_block(block: slice) -> Array:
        part = system if block.stop - block.start == statistics.n_features else system.select(block)
        return np.concatenate(
            [measure(part, block, *f) for f in zip(folds, scored, strict=True)], 1
        )

    width = int(np.clip(2**17 // len(system.design.levels), 256, 4096))
    width = width if score_jointly is None else statistics.n_features
    sums = np.sum(map_threads(measure_block, blocks(statistics.n_features, width), n_jobs), axis=0)
    scores = student_scores(sums) if score_jointly is None else sums
    counts, own, fair = np.round(statistics.cell_counts * noise[:, None]), [], []
    for fold, rows in zip(folds, scored, strict=True):
        left = counts * ~fold.new_domains[:, None]
        np.subtract.at(left, (domains[fold.rows], truth[fold.rows]), 1)
        own.append(left.sum(axis=1)[domains[rows]])
        fair.append(left.any(axis=0)[truth[rows]])  # A class with no example left cannot be judged.
    kept = np.concatenate(fair)
    return LeftOut(scores[:, kept], truth[np.concatenate(scored)][kept], np.concatenate(own)[kept])
