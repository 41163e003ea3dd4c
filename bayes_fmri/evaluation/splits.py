"""Folds that keep together whatever shares noise with a constant target.

Leaving out one unit of one class would tilt the training set towards the other classes, and noise
would score below chance. Such units leave in balanced sets, a set from each block. A block that
makes only one set, as a person in a crossover does, leaves whole.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from numbers import Integral, Real
from typing import Any, Self, TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.arguments import check_count
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.groupings import Grouping, Target, exchangeable
from bayes_fmri.data.labels import combine, is_nested, ranks_within
from bayes_fmri.data.roles import role_of

#: The rows to train on and to test on, as positions or as masks.
Split: TypeAlias = tuple[Array, Array]

_USUAL_FOLDS = 5
_PARTS_OF_A_RUN = ("row", "stretch", "block", "trial")
# Groups of up to this many units on average, such as families, are dealt like blocks.
_SMALL_GROUP = 4
# The gap on each side of a test set, in stretches. After a whole number of them, the nearest
# training rows of an alternating design would all have one class.
_GAP = 1.5
_WIDEST_GAP = 1 / 8  # of the run


@dataclass(frozen=True)
class Splitter:
    """Draws the folds of one design, for its target or for a permutation of it.

    Attributes
    ----------
    left_out : list of Grouping
        Several if they cross, as runs and stimuli do. A test row then shares none with training.
    cv : int, splitter, list of (train, test) or None
    is_chosen : bool
        Whether the caller named what to leave out.
    keeps_people : bool
        Whether each tested person must also be trained on.
    """

    design: StudyDesign
    left_out: list[Grouping]
    cv: Any
    is_chosen: bool
    keeps_people: bool

    @classmethod
    def plan(
        cls, design: StudyDesign, leave_out: str | None, cv: Any, keeps_people: bool = False
    ) -> Self:
        """Choose what to leave out: never a part of one of the design's units."""
        assert design.target is not None
        if isinstance(cv, Real | str):
            check_count("cv", cv, 2)
        elif isinstance(cv, Iterable):  # Permutations go through it again.
            cv = list(cv)
        asked = wanted = design.grouping(leave_out or _usual(design, keeps_people))
        for unit in design.units:
            # If each class is one unit, telling them apart is the very question.
            is_testable = leave_out is None or design.target.is_replicated_in(unit.codes)
            if is_testable and is_nested(asked.codes, unit.codes):
                asked = unit
        if asked.name == "stretch" and not (design.named("onset") or design.target.is_continuous):
            cells = combine(design.target.values, *(one.codes for one in design.strata))
            if cells.max() + 1 == asked.n_groups:  # These rows may merely be sorted by class.
                return cls(design, [wanted], cv, leave_out is not None, keeps_people)
        crossed = [unit for unit in design.units if not is_nested(unit.codes, asked.codes)]
        left_out = [asked] if leave_out else [asked] * (len(crossed) < len(design.units)) + crossed
        return cls(design, left_out, cv, leave_out is not None, keeps_people)

    def splits(self, target: Target, random: np.random.Generator) -> list[Split]:
        """Split the rows into (train, test) pairs."""
        rows, cv = np.arange(self.design.n_rows), self.cv
        if hasattr(cv, "split"):
            cv = cv.split(rows, target.values, self.groups() if splits_by_group(cv) else None)
        elif cv is None or isinstance(cv, Integral):
            ways = product(*(self._leave_out(one, target, random) for one in self.left_out))
            cv = [masks for way in ways if (masks := np.all(way, axis=0))[1].any()]
        splits = [(np.sort(rows[train]), np.sort(rows[test])) for train, test in cv]
        if not splits or not all(len(train) and len(test) for train, test in splits):
            raise ValueError(
                f"Leaving out by {self.name} gives a fold with no rows to train or test on."
                + " A subject with own voxels needs each class on both sides." * self.keeps_people
            )
        if any(np.isin(test, train, kind="table").any() for train, test in splits):
            raise ValueError("A fold of cv has the same rows in its training and test sets.")
        return splits

    def groups(self) -> Array:
        """The ``groups`` for a scikit-learn splitter: what may be left out on its own."""
        one, target = self.left_out[0], self.design.target
        assert target is not None
        if not self._has_one_target(one):
            return self._levels(one)
        first, block, _, n_sets = self._blocks(one, target)
        whole = (n_sets[block] == 1) & (len(n_sets) > 1)
        return combine(block, np.where(whole, 0, first))[one.codes]

    @property
    def name(self) -> str:
        """What is left out."""
        return " and ".join("trial" if one.name == "row" else one.name for one in self.left_out)

    def describe(self, n_folds: int) -> str:
        """Say how the rows were split."""
        if not (self.cv is None or isinstance(self.cv, Integral)):
            return f"{n_folds} folds"
        one, *crossed = self.left_out
        if self._has_one_target(one):
            return f"{n_folds} folds, leaving out balanced sets by {self.name}"
        is_each = not crossed and n_folds == self._levels(one).max() + 1
        return f"{n_folds} folds, leaving out {'each' if is_each else 'by'} {self.name}"

    def _has_one_target(self, one: Grouping) -> bool:
        return not one.repeats or any(one is unit for unit in self.design.units)

    def _divides_people(self, one: Grouping) -> bool:
        people = self.design.subjects
        return one.n_groups > people.max() + 1 and is_nested(one.codes, people)

    def _levels(self, one: Grouping) -> Array:
        """Level k of a run or a session is every subject's k-th, in all tasks."""
        design = self.design
        if one.name not in ("run", "session"):
            return one.codes
        runs = combine(design.sessions, design.codes(*design.named("run")))
        return ranks_within(design.subjects, runs if one.name == "run" else one.codes)

    def _first_classes(self, target: Target) -> Array:
        """Which class each row's person had first, where sessions or runs have one each."""
        unit, people = self.design.unit, self.design.subjects
        if target.is_continuous or unit.name in _PARTS_OF_A_RUN or not self._divides_people(unit):
            return 0 * people
        rows = np.lexsort((unit.codes, people))
        return np.asarray(target.values[rows[np.searchsorted(people[rows], people)]])

    def _leave_out(self, one: Grouping, target: Target, random: np.random.Generator) -> list[Split]:
        design, people = self.design, self.design.subjects
        order = self._first_classes(target)
        if self._has_one_target(one):
            splits = self._balanced_sets(one, target, order, random)
        else:
            levels = self._levels(one)
            n_levels, is_few = levels.max() + 1, self.is_chosen or one.name != "subject"
            if n_levels == 1:
                raise ValueError(f"There is only one {one.name}, so it cannot be left out.")
            n_folds = min(self.cv or (n_levels if is_few else _USUAL_FOLDS), n_levels)
            if one.name != "run" and n_folds < n_levels:
                first = np.unique(levels, return_index=True)[1]
                keys = (random.random(n_levels), order[first], design.sites[first])
                levels = np.argsort(np.lexsort(keys))[levels]
            splits = [(~test, test) for test in levels % n_folds == np.arange(n_folds)[:, None]]
        if self.keeps_people:
            alone = [test & ~np.isin(people, people[train]) for train, test in splits]
            return [(s[0] | own, s[1] & ~own) for s, own in zip(splits, alone, strict=True)]
        if order.any() and is_nested(people, np.argmax([test for _, test in splits], axis=0)):
            splits = [(_keep_shares(a, people, design.sites, order, random), b) for a, b in splits]
        # Someone who took part in two studies must not be on both sides.
        is_place = bool(set(one.columns[-1:]) & set(design.site_columns))
        if is_place or (not self._divides_people(one) and target.hardly_varies_within(people)):
            return [(train & ~np.isin(people, people[test]), test) for train, test in splits]
        return splits

    def _blocks(self, unit: Grouping, target: Target) -> tuple[Array, Array, Array, Array]:
        """Each unit's first row, block and class, and how many balanced sets each block makes."""
        design, first = self.design, np.unique(unit.codes, return_index=True)[1]
        assert design.target is not None
        blocks = exchangeable(design.target, unit, design.groupings)
        blocks = [one for one in blocks if design.target.varies_within(one.codes)]
        blocks += [
            one
            for one in design.groupings
            if 1 < unit.n_groups / one.n_groups <= _SMALL_GROUP
            and role_of(one.columns[-1]) in (None, "stimulus")
            and is_nested(unit.codes, one.codes)
            and design.target.varies_within(one.codes)
        ][:1]
        block = combine(np.zeros_like(first), *(one.codes[first] for one in blocks))
        if target.is_continuous:
            sizes = np.bincount(block)
            return first, block, 0 * first, np.maximum(sizes // 3, (sizes // 2).clip(1, 2))
        counts = _count(block, target.values[first])
        n_sets = np.where((counts > 0).sum(axis=1) > 1, _typical(counts, counts > 0), 1)
        return first, block, target.values[first], n_sets.astype(np.intp)

    def _balanced_sets(
        self, unit: Grouping, target: Target, order: Array, random: np.random.Generator
    ) -> list[Split]:
        design, inside = self.design, self._divides_people(unit)
        is_part = unit.name in _PARTS_OF_A_RUN
        first, block, kinds, n_sets = self._blocks(unit, target)
        if n_sets.sum() < 2:
            raise ValueError(
                f"y is constant within each {self.name}, and there are too few of them to leave "
                "some out: it takes two of each class, or four for a number."
            )
        heads = np.unique(block, return_index=True)[1]
        owner = design.subjects[first[heads]] if inside else np.arange(len(heads))
        n_folds = _USUAL_FOLDS
        if not is_part and inside and (most := int(np.bincount(owner, n_sets).max())) > 1:
            n_folds = most
        elif not is_part and self.is_chosen:
            n_folds = n_sets.sum()
        n_folds = self.cv or n_folds
        n_sets = np.minimum(n_sets, n_folds)

        sets = _places(block, kinds, random.random(len(first))) % n_sets[block]
        in_order = False
        if inside and not is_part:  # Everyone's early runs leave together, with what they share.
            cell = combine(block, kinds)
            sets = _places(cell) * n_sets[block] // np.bincount(cell)[cell]
        elif is_part:  # Neighbours share slow noise, so they leave together if the classes allow.
            pieces = (
                _places(block, design.times[first]) * n_sets[block] // np.bincount(block)[block]
            )
            piece = combine(block, pieces)
            fair = _count(block, kinds) / n_sets[:, None]
            is_fair = np.abs(_count(piece, kinds)[piece] - fair[block]).max() < 1
            in_order = unit.name == "stretch" or (
                bool(design.named("onset")) if target.is_continuous else is_fair
            )
            sets = pieces if in_order else sets
        # Blocks take their turns by site and by class, to spread both evenly.
        kind, site = (order[first] if inside else kinds)[heads], design.sites[first[heads]]
        turns = np.lexsort((random.random(owner.max() + 1)[owner], kind, site))
        start = (np.cumsum(n_sets[turns]) - n_sets[turns])[np.argsort(turns)]
        folds = ((start[block] + sets) % n_folds)[unit.codes]
        splits = [(folds != fold, folds == fold) for fold in np.unique(folds)]
        if unit.name == "row":
            return splits
        block, items = block[unit.codes], unit.codes
        if in_order:
            splits = _with_gaps(splits, items, block, design.times)
            items = np.arange(len(items))
        if target.is_continuous:
            return splits
        return [(_keep_shares(s[0], items, block, target.values, random), s[1]) for s in splits]


def splits_by_group(splitter: Any) -> bool:
    """Whether a scikit-learn splitter wants ``groups``."""
    routing = getattr(splitter, "get_metadata_routing", None)
    return routing is not None and bool(routing().consumes("split", ["groups"]))


def _usual(design: StudyDesign, keeps_people: bool) -> str:
    """What to leave out if the target varies within everything."""
    n_people = design.subjects.max() + 1
    if design.named("run") and design.runs.max() >= n_people:
        return "run"
    if design.subject_columns and n_people > 1 and not keeps_people:
        return "subject"
    return "session" if design.named("session") and design.sessions.max() >= n_people else "trial"


def _with_gaps(splits: list[Split], units: Array, block: Array, times: Array) -> list[Split]:
    """Train only on rows that lie some way from the test rows of their block."""
    widest = _WIDEST_GAP * np.median(np.bincount(block))
    gap = int(min(_GAP * np.median(np.bincount(units)), widest))
    places = _places(block, times) + block * (len(block) + gap)
    reach = np.arange(-gap, gap + 1)[:, None]
    return [(~np.isin(places, places[test] + reach), test) for _, test in splits]


def _keep_shares(
    train: Array, items: Array, block: Array, classes: Array, random: np.random.Generator
) -> Array:
    """Thin the training items of the classes that lost least, so that each block keeps its mix."""
    first = np.unique(items, return_index=True)[1]
    block, classes, kept = block[first], classes[first], train[first]
    total = _count(block, classes)
    share = _typical(_count(block, classes, kept) / np.maximum(total, 1), total > 0)
    places = _places(combine(block, classes), ~kept, random.random(len(first)))
    return np.asarray(
        train & (places < np.maximum(share[block] * total[block, classes] - 0.5, 1))[items]
    )


def _count(groups: Array, kinds: Array, weights: Array | None = None) -> Array:
    """Tabulate (groups, kinds)."""
    n_groups, n_kinds = groups.max() + 1, kinds.max() + 1
    return np.bincount(groups * n_kinds + kinds, weights, n_groups * n_kinds).reshape(-1, n_kinds)


def _typical(table: Array, present: Array) -> Array:
    """Each row's lower median: the lesser of two classes, yet not the rarest of many."""
    ordered = np.sort(np.where(present, table, np.inf), axis=1)
    return np.asarray(ordered[np.arange(len(table)), (present.sum(axis=1) - 1) // 2])


def _places(groups: Array, *keys: Array) -> Array:
    """Each entry's place in its group, in the order of ``keys``."""
    sizes = np.bincount(groups)
    return np.asarray(
        np.argsort(np.lexsort((*keys[::-1], groups))) - (sizes.cumsum() - sizes)[groups]
    )
