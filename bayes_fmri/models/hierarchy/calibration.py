"""Scoring training examples by fits that lack them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks, map_threads
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.episodes import find_runs
from bayes_fmri.models.hierarchy.scoring import Examples
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.units import evenly

# A large fit stops once it has left out this many examples of each kind, and this many domains.
_ENOUGH, _ENOUGH_DOMAINS = 150, 4
# Up to this many cells x features x folds, every fold is run.
_CHEAP = 300_000
_MOST_KEPT = 2000
# Arrays of this size are reused by the allocator; larger ones are mapped afresh for every block.
_BLOCK_MEANS = 2**16

# Takes a system without a fold, the fold's examples, its number, and the features in both.
Measure: TypeAlias = Callable[[System, Examples, int, slice], Array]


class Fold(NamedTuple):
    """What one fold leaves out: some examples of most domains, and the other domains whole."""

    rows: Array  # left-out examples of domains that stay
    new_rows: Array  # examples to score from the domains that go
    new_domains: Array  # (n_fitted_domains,) true for those that go

    @property
    def scored(self) -> Array:
        """All the examples to score."""
        return np.concatenate([self.rows, self.new_rows])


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
    """Folds of ``batch``, which is part of ``statistics`` and on its grid. Its order is ignored.

    A domain loses whole runs where there are any, and otherwise equally many examples of each
    class, so that the true class is not the one with fewest examples left.
    """
    position, codes = np.unique(batch.domains.codes, return_inverse=True)
    cells, runs = batch.cells, find_runs(batch, varying)
    order = np.lexsort((*batch.values[:, evenly(np.flatnonzero(varying), 3)].T, cells))
    cells, codes, size = cells[order], codes[order], len(order)
    # Rows are sorted by value, so each cell starts its turns somewhere else: left-out examples
    # of equal rank would have alike noise, and flatter what remains.
    start = np.random.default_rng(0).integers(2**30, size=cells[-1] + 1)[cells]
    turn = (np.arange(size) + start) % np.bincount(cells)[cells]
    if runs is not None:
        visits, visit = np.unique(codes * size + runs[order], return_inverse=True)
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
    return [fold for fold in folds if len(fold.scored)]


class Folds:
    """Examples of a batch, and the statistics that lack them, fold by fold.

    Fits without them should use the prior's median ratios: at their own, thousands of features
    would each leak a little of the left-out label.
    """

    def __init__(self, system: System, batch: Batch, units: Array, noise: Array) -> None:
        self.system, self.batch, self.units, self.noise = system, batch, units, noise
        self.plans = plan_folds(batch, system.statistics, system.prior.varying)

    def reduce(self, system: System, features: slice, fold: Fold) -> tuple[System, Examples]:
        """``system``, which holds ``features``, without a fold; and that fold's examples."""
        examples = self.batch.take(fold.scored, features).in_units(self.units)
        removed = CellStatistics.from_batch(examples, np.arange(len(fold.rows)), n_jobs=1)
        if (self.noise != 1).any():
            removed = removed.scaled(1 / self.noise[:, None], np.ones(1))
        statistics = system.statistics.without(removed, fold.new_domains)
        return replace(system, statistics=statistics), Examples(
            examples.values,
            examples.domains.codes,
            system.basis.standardize(examples.covariates),
            np.ones(len(self.units)),
            np.where(fold.new_domains, 1.0, self.noise),
        )

    def add_over_features(self, measure: Measure, n_jobs: int | None) -> Array:
        """Add ``measure`` over blocks of features, which stay in cache, and join the folds."""
        system, n_features = self.system, self.system.statistics.n_features

        def measure_block(block: slice) -> Array:
            part = system if block.stop - block.start == n_features else system.select(block)
            folds = enumerate(self.plans)
            parts = [measure(*self.reduce(part, block, fold), i, block) for i, fold in folds]
            return np.concatenate(parts, axis=1)

        width = int(np.clip(_BLOCK_MEANS // len(system.design.levels), 256, 4096))
        return np.asarray(np.sum(map_threads(measure_block, blocks(n_features, width), n_jobs), 0))

    def left_out(self, scores: Array) -> LeftOut:
        """``scores`` (2, n_examples, ...) of the folds' examples in order, with their answers."""
        domains, classes = self.batch.domains.codes, self.batch.condition_codes
        counts = np.round(self.system.statistics.cell_counts * self.noise[:, None])
        parts = []
        for fold in self.plans:
            left, truth = counts * ~fold.new_domains[:, None], classes[fold.scored]
            np.subtract.at(left, (domains[fold.rows], classes[fold.rows]), 1)
            left = np.maximum(left, 0)  # A row of NaN was never counted.
            # A class with no example left cannot be judged.
            parts.append((truth, left.sum(axis=1)[domains[fold.scored]], left.any(axis=0)[truth]))
        truth, own_examples, fair = map(np.concatenate, zip(*parts, strict=True))
        return LeftOut(scores[:, fair], truth[fair], own_examples[fair])
