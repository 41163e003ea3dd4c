"""Scoring training examples by naive Bayes fits that lack them."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads, shares
from bayes_fmri.models.calibration.folds import Fold
from bayes_fmri.models.hierarchy.batch import Batch, Examples
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System

# A large fit stops once it has scored this many examples.
_ENOUGH = 300
# Up to this many cells x features, every fold is run.
_CHEAP = 75_000
# Arrays of this size are reused by the allocator; larger ones are mapped afresh for every block.
_BLOCK_MEANS = 2**19

# Takes a system without a fold, the fold's examples, its number, and the features in both.
Measure: TypeAlias = Callable[[System, Examples, int, slice], Array]


class Folds:
    """Examples of a batch, and the statistics that lack them, fold by fold.

    Fits without them should use the prior's median ratios: at their own, thousands of features
    would each leak a little of the left-out label.
    """

    def __init__(self, system: System, batch: Batch, units: Array, noise: Array) -> None:
        self.system, self.batch, self.units, self.noise = system, batch, units, noise
        self.plans = list(
            batch.planner(system.prior.varying).plan(
                3 if len(batch.values) < 160 else 4,
                has_others=len(units) > 1,
                enough=np.inf if system.statistics.means.size <= _CHEAP else _ENOUGH,
                swap=len(np.unique(batch.domains.codes)) < 4,
            )
        )

    def is_whole(self, fold: Fold) -> Array:
        """Which of the fitted domains go whole."""
        return np.bincount(fold.whole, minlength=len(self.units)) > 0

    def reduce(self, system: System, features: slice, fold: Fold) -> tuple[System, Examples]:
        """``system``, which holds ``features``, without a fold; and that fold's examples."""
        goes, domains = self.is_whole(fold), self.batch.domains.codes
        unscored = fold.rows[:0]
        if len(fold.rows) > len(fold.scored):
            unscored = np.setdiff1d(fold.rows[~goes[domains[fold.rows]]], fold.scored)
        batch = self.batch.take(np.append(unscored, fold.scored), features).in_units(self.units)
        domains = batch.domains.codes
        removed = CellStatistics.from_batch(batch, np.flatnonzero(~goes[domains]), n_jobs=1)
        if (self.noise != 1).any():
            removed = removed.scaled(1 / self.noise[:, None], np.ones(1))
        examples = Examples(
            batch.values,
            domains,
            batch.condition_codes,
            system.basis.standardize(batch.covariates),
            np.ones(len(domains)),
            np.where(goes, 1.0, self.noise)[domains],
        )
        reduced = replace(system, statistics=system.statistics.without(removed, goes))
        return reduced, examples.take(slice(len(unscored), None))

    def add_over_features(self, measure: Measure, n_jobs: int | None) -> Array:
        """Add ``measure`` over blocks of features, and join the folds."""
        system, n_features = self.system, self.system.statistics.n_features

        def measure_block(block: slice) -> Array:
            part = system if block.stop - block.start == n_features else system.select(block)
            folds = enumerate(self.plans)
            parts = [measure(*self.reduce(part, block, fold), i, block) for i, fold in folds]
            return np.concatenate(parts, axis=1)

        width = min(max(_BLOCK_MEANS // len(system.design.levels), 256), 4096)
        return np.asarray(np.sum(map_threads(measure_block, shares(n_features, width), n_jobs), 0))

    def scored(self) -> tuple[Array, Array, Array]:
        """The scored rows in order, how many examples of its domain each one's fit had, and
        whether that fit had every class: one with no example left cannot be judged."""
        domains, classes = self.batch.domains.codes, self.batch.condition_codes
        counts = np.round(self.system.statistics.cell_counts * self.noise[:, None])
        parts = []
        for fold in self.plans:
            left = counts * ~self.is_whole(fold)[:, None]
            np.subtract.at(left, (domains[fold.rows], classes[fold.rows]), 1)
            left = np.maximum(left, 0)  # A row of NaN was never counted.
            is_fair = left.any(axis=0)[classes[fold.scored]] & (left.any(axis=0).sum() > 1)
            parts.append((fold.scored, left.sum(axis=1)[domains[fold.scored]], is_fair))
        rows, own_examples, is_fair = map(np.concatenate, zip(*parts, strict=True))
        return rows, own_examples, is_fair
