"""A model's domains: the subjects, studies or sites that have effects. Labels match by value."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.labels import check_spelling

Label: TypeAlias = tuple[Any, ...]
# The study or site of a domain: (column, domain, value).
Origin: TypeAlias = tuple[str, Label, Any]

DEFAULT_TYPE = "subject"


class RepeatedLabelError(ValueError):
    """One id turns up in two studies or sites, and may be two people."""


@dataclass(frozen=True)
class Effects:
    """The domain types of a model, each given by the columns that identify one of its levels.

    ``"study/subject"`` has the types ``("study",)`` and ``("study", "subject")``;
    ``"study + subject"`` has ``("study",)`` and ``("subject",)``. No types means one domain.
    """

    types: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def parse(cls, formula: str) -> "Effects":
        """Read a formula of column names joined by ``/`` (nested) and ``+`` (crossed)."""
        if not isinstance(formula, str):
            raise ValueError(f"effects must be a string such as 'study/subject', got {formula!r}.")
        chains = [[name.strip() for name in term.split("/")] for term in formula.split("+")]
        if not all(all(chain) for chain in chains):
            raise ValueError(
                f"effects={formula!r} has an empty name. Write 'study/subject' for nested types "
                "or 'study + subject' for crossed ones."
            )
        types = [tuple(chain[: depth + 1]) for chain in chains for depth in range(len(chain))]
        return cls(tuple(dict.fromkeys(types)))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Every column that the types use."""
        return tuple(dict.fromkeys(name for columns in self.types for name in columns))

    def levels(self, labels: Sequence[Label], columns: tuple[str, ...]) -> list[Label]:
        """Each domain's level of the type identified by ``columns``."""
        if columns == self.columns:
            return list(labels)
        positions = [self.columns.index(name) for name in columns]
        return [tuple(label[position] for position in positions) for label in labels]

    def among(self, labels: Sequence[Label], known: Sequence[Label]) -> list[tuple[Any, ...]]:
        """Each domain's level of each type, or None where no ``known`` domain has that level."""
        columns = []
        for names in self.types if labels else ():
            levels = set(self.levels(known, names))
            columns.append([one if one in levels else None for one in self.levels(labels, names)])
        return [tuple(column[row] for column in columns) for row in range(len(labels))]

    def distinct_new(
        self, new: Sequence[Label], known: Sequence[Label]
    ) -> tuple[list[Label], Array]:
        """One of the ``new`` domains for each set of known levels, and each one's place among them.

        New domains that share the same known levels are predicted alike.
        """
        found: dict[tuple[Any, ...], tuple[int, Label]] = {}
        pairs = zip(self.among(new, known), new, strict=True)
        places = [found.setdefault(levels, (len(found), label))[0] for levels, label in pairs]
        return [label for _, label in found.values()], np.array(places, np.intp)


@dataclass(frozen=True)
class Domains:
    """The domains of some examples.

    Attributes
    ----------
    effects : Effects
    labels : list of tuple
        The distinct domains, sorted, each with one value per ``effects.columns``.
    codes : ndarray of shape (n_examples,)
        Each example's position in ``labels``.
    """

    effects: Effects
    labels: list[Label]
    codes: Array


def match_domains(effects: Effects, known: Sequence[Label], seen: Sequence[Label]) -> Array:
    """Each seen domain's position among the known ones, or -1 for a new domain."""
    position = {label: index for index, label in enumerate(known)}
    found = np.array([position.get(label, -1) for label in seen], np.intp)
    if (found >= 0).all():
        return found
    unknown = [seen[at] for at in np.flatnonzero(found < 0).tolist()]
    for columns in effects.types:
        # A nested label only has to differ from those under the same parent.
        old, new = (_by_parent(effects.levels(labels, columns)) for labels in (known, unknown))
        for parent, values in new.items():
            check_spelling(old.get(parent, ()), values, columns[-1])
    for index, name in enumerate(effects.columns):
        if isinstance(known[0][index], str) != isinstance(seen[0][index], str):
            check_spelling([known[0][index]], [seen[0][index]], name)
    return found


def check_origins(origins: Iterable[Origin]) -> tuple[Origin, ...]:
    """The distinct ``origins``. Refuses a subject label that two studies or sites share."""
    known: dict[tuple[str, Label], Any] = {}
    for name, label, value in origins:
        if known.setdefault((name, label), value) != value:
            raise repeated_label(DEFAULT_TYPE, label[0], name)
    return tuple((name, label, value) for (name, label), value in known.items())


def domain_names(labels: Sequence[Label]) -> list[Any]:
    """Coordinates for domains: the label itself, or its parts joined by ``/``."""
    parts = [label[0] if label and isinstance(label[0], tuple) else label for label in labels]
    return [part[0] if len(part) == 1 else "/".join(map(str, part)) or "all" for part in parts]


def repeated_label(name: str, label: Any, other: str) -> RepeatedLabelError:
    """The question to ask where one id may be two people."""
    return RepeatedLabelError(
        f"The {name} label {label!r} repeats across {other!r}. Fit with "
        f"effects='{other}/{name}' if those are different people, or, if they are the "
        f"same, effects='{other} + {name}' or effects='{name}'."
    )


def _by_parent(levels: Iterable[Label]) -> dict[Label, list[Any]]:
    children: dict[Label, list[Any]] = {}
    for level in levels:
        children.setdefault(level[:-1], []).append(level[-1])
    return children
