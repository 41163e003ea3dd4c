"""Which conditions each study ran, and which studies have enough in common to share their means."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.labels import check_spelling, combine

_MOST_SCALINGS = 1000


@dataclass(frozen=True, eq=False)
class Studies:
    """The studies of a classifier's training examples, or failing studies their sites.

    Attributes
    ----------
    column : str
        The label that names them.
    names : list
    conditions : list of tuple
        The classes that each has shown.
    is_task : list of bool
        Whether those vary within its people. A diagnosis does not, and any site may meet any.
    """

    column: str
    names: list[Any]
    conditions: list[tuple[Any, ...]]
    is_task: list[bool]

    @classmethod
    def read(cls, design: StudyDesign, y: Array, earlier: "Studies | None" = None) -> Self | None:
        """Those of labelled rows, after any ``earlier`` ones. None if no label names studies."""
        columns = [*design.named("study", "site"), *design.subject_columns[:-1]]
        column = earlier.column if earlier else next(iter(columns), None)
        if column is None:
            return None
        ran = dict(zip(earlier.names, earlier.conditions, strict=True)) if earlier else {}
        is_task = dict(zip(ran, earlier.is_task, strict=True)) if earlier else {}
        studies, names = pd.factorize(design.labels.get(column, np.full(len(y), None)), sort=True)
        classes, conditions = pd.factorize(y, sort=True)
        check_spelling(list(ran), names.tolist(), column)
        for code, name in enumerate(names.tolist()):
            rows = (studies == code) & (classes >= 0)
            if not rows.any():
                continue
            shown = conditions[np.unique(classes[rows])].tolist()
            ran[name] = tuple(dict.fromkeys([*ran.get(name, ()), *shown]))
            people = combine(design.subjects[rows])
            cells = combine(people, classes[rows])
            varies = np.mean(np.bincount(cells)[cells] < np.bincount(people)[people]) > 0.5
            is_task[name] = is_task.get(name, False) or bool(varies)
        if not design.subject_columns:  # Diagnoses would have the controls in common.
            n_studies = pd.Series([c for own in ran.values() for c in own]).value_counts()
            for name, own in ran.items():
                is_task[name] |= len(ran) > 1 and len(own) > 1 and n_studies[list(own)].max() == 1
        return cls(column, list(ran), list(ran.values()), [bool(is_task[name]) for name in ran])

    def find(self, design: StudyDesign | None, n_rows: int) -> Array:
        """Each row's position among the studies; -1 for another study, or where none is named."""
        if design is None or self.column not in design.labels:
            return np.full(n_rows, -1)
        codes, names = pd.factorize(design.labels[self.column])
        check_spelling(self.names, names.tolist(), self.column)
        known = {name: index for index, name in enumerate(self.names)}
        return np.asarray(np.take([*(known.get(name, -1) for name in names.tolist()), -1], codes))

    def possible(self, classes: Array) -> Array:
        """Whether each study, and last an unknown one, can give each of ``classes``."""
        table = np.ones((len(self.names) + 1, len(classes)), bool)
        places = {name: place for place, name in enumerate(classes.tolist())}
        for index in np.flatnonzero(self.is_task):
            table[index] = False
            table[index, [places[name] for name in self.conditions[index] if name in places]] = True
        return table

    def class_counts(self, design: StudyDesign, classes: Array, counts: Array) -> Array:
        """``comparable_counts``, from the ``counts`` of ``classes`` in each row of ``design``."""
        return comparable_counts(counts, self.possible(classes)[self.find(design, len(counts))])

    def groups(self, settled: list[int]) -> list[int]:
        """Number the groups of studies that share their class means. The first are ``settled``.

        Two studies go together if most conditions of the smaller are also the other's. One name in
        common, such as a baseline, is no contrast, and need not mean the same.
        """
        sets, groups = [set(own) for own in self.conditions], list(settled)
        n_settled = max(settled, default=-1) + 1
        for index in range(len(settled), len(sets)):
            own = sets[index]
            alike = {
                group
                for other, group in enumerate(groups)
                if 2 * len(own & sets[other]) > min(len(own), len(sets[other]))
                or not (self.is_task[index] or self.is_task[other])
            }
            first = min(alike, default=max(groups, default=-1) + 1)
            groups = [first if g in alike and g >= n_settled else g for g in groups] + [first]
        for group in set(groups) - set(settled):  # A single class is nothing to decode.
            if len(set().union(*(s for s, g in zip(sets, groups, strict=True) if g == group))) < 2:
                host = next((g for g in groups if g != group), group)
                groups = [host if g == group else g for g in groups]
        return list(combine(np.array(groups)).tolist())


def comparable_counts(counts: Array, possible: Array) -> Array:
    """The classes' counts as if each group could have given all; both are (n_groups, n_classes).

    A condition that few studies ran is rare overall, but not in those studies. So iterative
    scaling finds the weights whose shares among each group's ``possible`` classes are likeliest.
    """
    weights = totals = counts.sum(axis=0)
    for _ in range(0 if possible.all() else _MOST_SCALINGS):
        expected = weights * (counts.sum(axis=1) / (possible @ weights).clip(1e-300) @ possible)
        if np.allclose(expected, totals, rtol=1e-9):
            break
        weights = weights * totals / expected.clip(1e-300)
    return np.asarray(weights * (totals.sum() / weights.sum()))
