"""Which training examples are left out together when a model tunes and calibrates itself.

Whole domains stand for new ones, and parts of domains for later trials of known ones. Splitting
examples that share noise would reward too little shrinkage and too much confidence, so people, runs
and whatever else has one label stay whole.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.labels import combine, is_nested, ranks_within
from bayes_fmri.models.calibration.dependence import find_dependence

_MOST_SCORED = 300
# New domains differ from each other, so a round goes on until it has left out this many.
_ENOUGH_DOMAINS = 3


class Fold(NamedTuple):
    """What one fold leaves out."""

    rows: Array
    scored: Array  # those of the rows to score
    whole: Array  # the domains that stand for new ones


@dataclass(frozen=True)
class FoldPlanner:
    """Examples and what ties them together. Arrays have shape (n_examples,).

    Attributes
    ----------
    domains, classes : ndarray
    groups : ndarray
        Examples that leave together. Groups are numbered in the order in which they are dealt.
    is_serial : ndarray of bool
        Where neighbours in that order are dependent, so that folds take consecutive stretches.
    order : ndarray
        The examples by domain, class and value.
    is_crossed : bool
        Whether groups span domains, as families or stimuli do.
    """

    domains: Array
    classes: Array
    groups: Array
    is_serial: Array
    order: Array
    is_crossed: bool = False

    @classmethod
    def read(
        cls,
        values: Array,
        features: Array,
        domains: Array,
        classes: Array,
        design: StudyDesign | None,
        units: Array | None = None,
    ) -> Self:
        """Group examples by their labels or, where those do not divide a domain, by their noise.

        ``features`` are the columns of ``values`` that vary. ``units`` groups examples beyond what
        ``design`` knows.
        """
        cells, is_serial = combine(domains, classes), np.zeros(len(domains), bool)
        order = np.lexsort((*values[:, evenly(features, 3)].T, cells))
        times, labelled = np.arange(len(domains)), []
        if design is not None and design.labels.keys() - set(design.effects.columns):
            units = design.unit.codes if design.unit.columns else units
            times = combine(design.runs, design.times)
            labelled = [one.codes for one in design.groupings if one.name in ("subject", "run")]
        if units is not None and not is_nested(units, domains):
            return cls(domains, classes, units, is_serial, order, is_crossed=True)

        # Each domain takes the first of the labels that divides it, and failing those, the rest.
        kinds, groups = np.full(len(domains), len(labelled)), np.zeros(len(domains), np.intp)
        for kind, codes in enumerate(labelled):
            if units is None or is_nested(units, codes):
                within = combine(domains, codes)
                takes = (kinds > kind) & _divides(within, cells, domains)
                kinds[takes], groups[takes] = kind, within[takes]
        rest = kinds == len(labelled)
        if units is None and rest.any():
            rows = order[rest[order]]
            turns, is_serial[rest] = find_dependence(values, features, rows, domains, cells, times)
            units = combine(cells, _turns(cells, order) if turns is None else turns)
        groups = groups if units is None else np.where(rest, units, groups)
        return cls(domains, classes, combine(kinds, groups), is_serial, order)

    @property
    def n_independent(self) -> int:
        """Examples of one group and class, such as a block's volumes, count once."""
        return int(combine(self.groups, self.classes).max()) + 1

    def divisible(self) -> Array:
        """Whether each example's domain can lose a part and still show each of its classes."""
        cells = combine(self.domains, self.classes)
        has_several = np.bincount(self.domains)[self.domains] > np.bincount(cells)[cells]
        is_fair = has_several | (not self.classes.any())
        return np.asarray(_divides(self.groups, cells, self.domains) & is_fair)

    def parts(self, n_folds: int) -> Array:
        """Each example's fold when domains stay: they lose runs, or equally of each class."""
        if self.is_crossed:
            return self._deal(self.groups, n_folds)
        strata = combine(self.domains, self._pure_classes(self.groups))
        ranks = ranks_within(strata, self.groups)
        if self.is_serial.any():
            sizes = np.bincount(strata)[strata]
            ranks = np.where(self.is_serial, ranks * np.minimum(sizes, n_folds) // sizes, ranks)
        return np.asarray((ranks + combine(self.domains) // 2) % n_folds)

    def wholes(self, n_folds: int, rows: Array | slice = slice(None)) -> Array:
        """The fold of each of ``rows`` when its domain goes whole, with any that it is tied to."""
        is_coarser = self.is_crossed and is_nested(self.domains, self.groups)
        return self._deal(self.groups if is_coarser else self.domains, n_folds, rows)

    def plan(
        self,
        n_folds: int,
        has_others: bool,
        enough: float = np.inf,
        swap: bool = False,
        levels: Sequence[Array] = (),
    ) -> Iterator[Fold]:
        """Folds in which every other domain, and any that cannot be divided, goes whole.

        Parameters
        ----------
        n_folds : int
        has_others : bool
            Whether the model has more than one domain, among these examples or not.
        enough : float
            A round of folds stops once it has scored this many examples.
        swap : bool
            Add a round in which the domains swap roles.
        levels : list of ndarray of shape (n_examples,)
            Types that group the domains, such as studies. Each gets a round of its own.
        """
        parts, numbers, rounds = self.parts(n_folds), combine(self.domains), []
        divisible = self.divisible()
        for parity in (1, 0) if swap and has_others and divisible.any() else (1,):
            goes = has_others & (~divisible | (numbers % 2 == parity))
            if self.is_crossed:
                goes = np.full(len(parts), is_nested(self.domains, self.groups))
            folds = parts.copy()
            folds[goes] = self.wholes(n_folds, goes)
            rounds.append((folds, goes))
        for level in map(combine, levels):
            if 0 < level.max() <= numbers.max() // 2:
                rounds.append((level % n_folds, np.ones(len(parts), bool)))
        for folds, goes in rounds:
            n_scored, n_gone = 0, _ENOUGH_DOMAINS * (not goes.any())
            for fold in np.unique(folds):
                if n_scored >= enough and n_gone >= _ENOUGH_DOMAINS:
                    break
                rows = scored = self.order[folds[self.order] == fold]
                if len(rows) > _MOST_SCORED:  # At random: even steps could fall on one class.
                    chosen = np.random.default_rng(0).permutation(len(rows))[:_MOST_SCORED]
                    scored = rows[np.sort(chosen)]
                whole = np.unique(self.domains[rows[goes[rows]]])
                n_scored, n_gone = n_scored + len(scored), n_gone + len(whole)
                yield Fold(rows, scored, whole)

    def _deal(self, units: Array, n_folds: int, rows: Array | slice = slice(None)) -> Array:
        """Deal units in turn, those of one class after those of another."""
        return np.asarray(combine(self._pure_classes(units)[rows], units[rows]) % n_folds)

    def _pure_classes(self, units: Array) -> Array:
        """One more than each example's class if its whole unit has that class, otherwise zero."""
        cells = combine(units, self.classes)
        return np.where(np.bincount(cells)[cells] == np.bincount(units)[units], self.classes + 1, 0)


def _turns(cells: Array, order: Array) -> Array:
    """Independent examples' turns in their cells, whatever the order of the rows.

    Each cell starts somewhere else, since examples of equal rank in ``order`` have alike noise.
    """
    start = np.random.default_rng(0).integers(2**30, size=cells.max() + 1)[cells]
    return np.asarray((np.argsort(order) + start) % np.bincount(cells)[cells])


def _divides(groups: Array, cells: Array, domains: Array) -> Array:
    """For each example, whether most of its domain's lie in cells that have several groups."""
    pairs = combine(cells, groups)
    is_part = np.bincount(pairs)[pairs] < np.bincount(cells)[cells]
    return np.asarray((2 * np.bincount(domains, is_part) > np.bincount(domains))[domains])
