"""Groups of rows that share noise, how a target varies among them, and its permutations."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.labels import combine, encode, is_nested

# A target with less than this share of its variance within groups belongs to the groups.
_MOST_WITHIN = 0.25
# Standard errors by which neighbours must agree on the target, beyond chance, to form stretches.
_PERSISTENCE_Z = 2.5
# Rows sorted by class look like blocks. They pass for blocks if this many are free to move.
_FREE_STRETCHES = 7
_CHAIN = ("site", "subject", "session", "run", "block")


class Grouping(NamedTuple):
    """A division of the rows into groups."""

    name: str
    columns: tuple[str, ...]  # the labels that it was read from
    codes: Array  # (n_rows,) each row's group, from zero and without gaps

    @property
    def n_groups(self) -> int:
        """The number of groups."""
        return int(self.codes.max(initial=0)) + 1

    @property
    def repeats(self) -> bool:
        """Whether some group has several rows."""
        return self.n_groups < len(self.codes)


@dataclass(frozen=True, eq=False)
class Target:
    """What is to be predicted or compared: class codes from zero, or numbers."""

    values: Array
    is_continuous: bool

    @classmethod
    def read(cls, y: Any, n_rows: int) -> Self:
        """Take fractional numbers as continuous, and anything else as classes."""
        values = pd.Series(y).to_numpy()
        if len(values) != n_rows:
            raise ValueError(f"y has {len(values)} values for {n_rows} rows: the lengths differ.")
        codes = encode(values, "values of y")[1]
        is_continuous = values.dtype.kind == "f" and bool((values % 1).any())
        return cls(values if is_continuous else codes, is_continuous)

    def take(self, rows: Array) -> "Target":
        """The targets of some rows."""
        return Target(self.values[rows], self.is_continuous)

    @property
    def n_classes(self) -> int:
        """The number of classes present; two for numbers, which are high or low."""
        return 2 if self.is_continuous else int(np.count_nonzero(np.bincount(self.values)))

    def squares_within(self, groups: Array) -> float:
        """The sum of squares about the groups' means; for classes, of each one's indicator."""
        sizes = np.maximum(np.bincount(groups), 1)
        if self.is_continuous:
            means = np.bincount(groups, self.values) / sizes
            return float(np.sum((self.values - means[groups]) ** 2))
        cells = combine(groups, self.values)
        return float(len(groups) - np.sum(np.bincount(cells)[cells] / sizes[groups]))

    def varies_within(self, groups: Array) -> bool:
        """Whether some group holds two values."""
        return not is_nested(groups, self.values)

    def hardly_varies_within(self, groups: Array) -> bool:
        """Whether it belongs to the groups, as a diagnosis or an age belongs to a person."""
        n_rows, total = len(groups), self.squares_within(np.zeros_like(groups))
        within = self.squares_within(groups) / max(n_rows - groups.max() - 1, 1)
        return bool(within < _MOST_WITHIN * total / max(n_rows - 1, 1))

    def is_replicated_in(self, groups: Array) -> bool:
        """Whether each class fills two groups or more, so that one can be left out."""
        if self.is_continuous:
            return bool(groups.max() >= 3)
        cells = combine(groups, self.values)
        owns = 2 * np.bincount(cells)[cells] > np.bincount(groups)[groups]
        first = np.unique(cells[owns], return_index=True)[1]
        return bool(np.sum(np.bincount(self.values[owns][first]) >= 2) >= self.n_classes)

    def is_spelt_by(self, labels: Array, groups: Array) -> bool:
        """Whether a label is the target under another name, or little more."""
        if self.is_continuous:
            return labels.dtype.kind in "iuf" and np.array_equal(labels, self.values)
        return self.hardly_varies_within(groups) and not self.is_replicated_in(groups)

    def differs_between(self, groups: Array, within: Array, n_tests: int = 1) -> bool:
        """Whether it differs between groups, inside those ``within``: an F test at 5% in all."""
        parts = combine(within, groups)
        left, n_parts = self.squares_within(parts), parts.max() + 1
        df = np.array([n_parts - combine(within).max() - 1, len(parts) - n_parts])
        if not df.all():
            return False
        ratio = (self.squares_within(within) - left) / df[0] / max(left / df[1], 1e-300)
        return bool(fdtrc(*df * max(self.n_classes - 1, 1), max(ratio, 0)) < 0.05 / n_tests)


def stretches(target: Target, runs: Array, times: Array, is_timed: bool) -> Array | None:
    """Number the stretches of a run in which the target stays as it is, as in a block design.

    A number stays on one side of its run's mean. Returns None if neighbours agree no more than
    by chance, or if the rows may merely be sorted by class.
    """
    sizes, kinds = np.bincount(runs), target.values
    if target.is_continuous:
        kinds = (kinds > (np.bincount(runs, kinds) / sizes)[runs]).astype(np.intp)
    cells, order = combine(runs, kinds), np.lexsort((times, runs))
    starts = np.diff(cells[order], prepend=-1) != 0
    # Wald and Wolfowitz's test, with a binomial variance.
    chance = (np.bincount(cells)[cells] - 1) / np.maximum(sizes[runs] - 1, 1)
    chance = np.bincount(runs, chance) / sizes
    agreeing, variance = len(runs) - starts.sum(), (sizes - 1) @ (chance * (1 - chance))
    if agreeing - (sizes - 1) @ chance <= _PERSISTENCE_Z * np.sqrt(variance) + 1e-9:
        return None
    n_stretches = int(starts.sum())
    recur = n_stretches >= 1.5 * (cells.max() + 1)
    if not (is_timed or recur or n_stretches - len(sizes) >= _FREE_STRETCHES):
        return None
    codes = np.empty(len(runs), np.intp)
    codes[order] = np.cumsum(starts) - 1
    return codes


def exchangeable(target: Target, unit: Grouping, groupings: list[Grouping]) -> list[Grouping]:
    """The groupings inside which units are exchangeable.

    Places, people, sessions and runs always count. Any other label counts if the target depends on
    it: only then can its noise pass for signal, and crossing them all would leave nothing to move.
    One that gathers a person's runs, as a day does, counts as a session.
    """
    first = np.unique(unit.codes, return_index=True)[1]
    found: list[Grouping] = []
    block = np.zeros(len(first), np.intp)
    n_tests = len({one.columns for one in groupings if one.name not in _CHAIN})
    for one in groupings:
        # Someone who took part in two studies moves with the first.
        holds = is_nested(unit.codes, one.codes) or (one.name, unit.name) == ("site", "subject")
        if not holds or one.n_groups >= unit.n_groups or one.name == "trial":
            continue
        own, codes = target.take(first), one.codes[first]
        is_day = one.name.endswith(" in session") and unit.name.endswith("run")
        is_day = is_day and own.varies_within(combine(block, codes))
        if one.name in _CHAIN or is_day or own.differs_between(codes, block, n_tests):
            found.append(one)
            block = combine(block, codes)
    return found


def permute(units: Array, blocks: Array, times: Array, random: np.random.Generator) -> Array:
    """Shuffle units within blocks; give each row the one as far along in its unit's donor."""
    order, sizes = np.lexsort((times, units)), np.bincount(units)
    starts = np.cumsum(sizes) - sizes
    block = blocks[order[starts]]
    donors = np.empty(len(sizes), np.intp)
    donors[np.argsort(block, kind="stable")] = np.lexsort((random.random(len(sizes)), block))
    along = np.argsort(order) - starts[units]
    return np.asarray(order[starts[donors[units]] + along * sizes[donors[units]] // sizes[units]])
