"""Which subject, study or site each example comes from.

Labels arrive as ``domains=`` or as the levels of a DataFrame's index, and match by value.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array

Label: TypeAlias = tuple[Any, ...]
# The study or site of a domain: (column, domain, value).
Origin: TypeAlias = tuple[str, Label, Any]

DEFAULT_TYPE = "subject"
_UNNAMED = ""
COLLECTIONS = {"study", "site", "dataset", "cohort", "experiment", "project", "lab"}
_WITHIN_SUBJECT = {"run", "session", "task", "trial", "block", "onset", "half", "condition"}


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

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column that the types use."""
        return tuple(dict.fromkeys(name for columns in self.types for name in columns))

    def levels(self, labels: Sequence[Label], columns: tuple[str, ...]) -> list[Label]:
        """Each domain's level of the type identified by ``columns``."""
        positions = [self.columns.index(name) for name in columns]
        return [tuple(label[position] for position in positions) for label in labels]

    def among(self, labels: Sequence[Label], known: Sequence[Label]) -> list[tuple[Any, ...]]:
        """Each domain's level of each type, or None where no ``known`` domain has that level."""
        columns = []
        for names in self.types if labels else ():
            levels = set(self.levels(known, names))
            columns.append([one if one in levels else None for one in self.levels(labels, names)])
        return [tuple(column[row] for column in columns) for row in range(len(labels))]

    def stand_ins(self, new: Sequence[Label], known: Sequence[Label]) -> tuple[list[Label], Array]:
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
    columns : dict of str to ndarray
        Everything that came with the examples, such as runs and covariates.
    """

    effects: Effects
    labels: list[Label]
    codes: Array
    columns: dict[str, Array]


def label_columns(X: Any, domains: Any, n_examples: int) -> dict[str, Array]:
    """Gather the named index levels of ``X`` and the columns of ``domains``, which win."""
    return _index_columns(X) | _given_columns(X, domains, n_examples)


def read_domains(
    X: Any,
    domains: Any,
    n_examples: int,
    effects: str | Effects | None = None,
    covariates: Iterable[str] = (),
) -> Domains:
    """Find each example's domain.

    ``effects`` is the user's formula, ``None`` to infer it, or the ``Effects`` of a fitted model.
    """
    given = _given_columns(X, domains, n_examples)
    columns = _index_columns(X) | given
    candidates = [name for name in given if name not in covariates]
    if effects is None:
        effects = _infer_effects(columns, candidates)
    elif not isinstance(effects, Effects):
        effects = Effects.parse(effects)
    elif not effects.types and candidates:
        raise ValueError(
            "The model was fitted without domains, so it cannot use domains= now. "
            "Pass domains= to fit as well."
        )
    lacking = [name for name in effects.columns if name not in columns]
    lone = len(given) == 1 and not isinstance(domains, pd.DataFrame | Mapping)
    if lone and len(effects.columns) == 1 and (lacking or _UNNAMED in given):
        columns[effects.columns[0]] = next(iter(given.values()))
    elif lacking:
        present = [name for name in columns if name != _UNNAMED]
        raise ValueError(
            f"The model needs each example's {' and '.join(map(repr, lacking))}, and "
            + (f"the columns at hand are {present}. " if present else "none was given. ")
            + "Pass domains= (a table with a column for each name in effects), or make them "
            "levels of X's index."
        )
    columns.pop(_UNNAMED, None)
    for name in covariates:
        if name in columns and _is_coded(domains if name in given else X, name):
            columns[name] = np.array([v if pd.isna(v) else f"#{v}" for v in columns[name]], object)

    labels: list[Label] = [()]
    codes = np.zeros(n_examples, np.intp)
    for name in effects.columns:
        values, positions = encode(columns[name], f"{name!r} labels")
        used, codes = np.unique(codes * len(values) + positions, return_inverse=True)
        plain = values.tolist()
        labels = [(*labels[code // len(plain)], plain[code % len(plain)]) for code in used.tolist()]
    return Domains(effects, labels, codes, columns)


def encode(values: Array, what: str) -> tuple[Array, Array]:
    """Return the sorted distinct values and each entry's position among them."""
    missing = pd.isna(values)
    if missing.any():
        raise ValueError(
            f"{missing.sum()} of the {what} are missing (NaN or None), the first in row "
            f"{missing.argmax()}. Drop those rows or fill in their labels."
        )
    if values.dtype != object:
        return np.unique(values, return_inverse=True)
    codes, distinct = pd.factorize(values)
    try:
        order = np.argsort(distinct)
    except TypeError:
        raise ValueError(f"The {what} mix text and numbers. Use one or the other.") from None
    return distinct[order], np.argsort(order)[codes]


def check_spelling(
    known: Iterable[Any], seen: Iterable[Any], what: str, strict: bool = True
) -> None:
    """Refuse a new label of another type or, if ``strict``, a known one spelt another way."""
    known = set(known)
    new = [value for value in dict.fromkeys(seen) if value not in known]
    if not new or not known:
        return
    spellings = {_spelling(value): value for value in known}
    example = next(iter(known))
    for value in new:
        if isinstance(value, str) != isinstance(example, str):
            kinds = ("numbers", "strings") if isinstance(value, str) else ("strings", "numbers")
            raise ValueError(
                f"The {what} labels were {kinds[0]} such as {example!r} and are now {kinds[1]} "
                f"such as {value!r}. Labels match by value, so use the same type throughout."
            )
        if strict and isinstance(value, str) and _spelling(value) in spellings:
            raise ValueError(
                f"{what} {value!r} is new, but looks like the known "
                f"{spellings[_spelling(value)]!r}. Spell it the same way or, if it really is "
                "another one, give it a clearly different label."
            )


def match_domains(effects: Effects, known: Sequence[Label], seen: Sequence[Label]) -> Array:
    """Each seen domain's position among the known ones, or -1 for a new domain."""
    position = {label: index for index, label in enumerate(known)}
    found = np.array([position.get(label, -1) for label in seen], np.intp)
    if (found >= 0).all():
        return found
    for columns in effects.types:
        # A nested label only has to differ from those under the same parent.
        old, new = (_by_parent(effects.levels(labels, columns)) for labels in (known, seen))
        for parent, values in new.items():
            check_spelling(old.get(parent, ()), values, columns[-1])
    for index, name in enumerate(effects.columns):
        if isinstance(known[0][index], str) != isinstance(seen[0][index], str):
            check_spelling([known[0][index]], [seen[0][index]], name)
    return found


def read_origins(domains: Domains) -> list[Origin]:
    """The study or site of each domain, from the columns that are not among its effects."""
    return [
        (name, domains.labels[code], value)
        for name, column in domains.columns.items()
        if name.casefold() in COLLECTIONS
        and name not in domains.effects.columns
        and domains.effects.types
        for code, value in dict.fromkeys(zip(domains.codes.tolist(), column.tolist(), strict=True))
        if not pd.isna(value)
    ]


def check_origins(origins: Iterable[Origin]) -> tuple[Origin, ...]:
    """The distinct ``origins``. Refuses a subject label that two studies or sites share."""
    known: dict[tuple[str, Label], Any] = {}
    for name, label, value in origins:
        if known.setdefault((name, label), value) != value:
            raise _repeats(DEFAULT_TYPE, label[0], name)
    return tuple((name, label, value) for (name, label), value in known.items())


def domain_names(labels: Sequence[Label]) -> list[Any]:
    """Coordinates for domains: the label itself, or its parts joined by ``/``."""
    parts = [label[0] if label and isinstance(label[0], tuple) else label for label in labels]
    return [part[0] if len(part) == 1 else "/".join(map(str, part)) or "all" for part in parts]


def _repeats(name: str, label: Any, other: str) -> ValueError:
    return ValueError(
        f"The {name} label {label!r} repeats across {other!r}. Fit with "
        f"effects='{other}/{name}' if those are different people, or, if they are the "
        f"same, effects='{other} + {name}' or effects='{name}'."
    )


def _by_parent(levels: Iterable[Label]) -> dict[Label, list[Any]]:
    children: dict[Label, list[Any]] = {}
    for level in levels:
        children.setdefault(level[:-1], []).append(level[-1])
    return children


def _spelling(value: Any) -> tuple[str, ...]:
    words = re.findall(r"\d+|[^\W\d_]+", str(value).casefold())
    return tuple(word.lstrip("0") for word in words if word not in ("sub", "subject"))


def _is_coded(source: Any, name: str) -> bool:
    """Whether a column is a pandas categorical of numbers, which are then names and no amounts."""
    if isinstance(source, pd.DataFrame | pd.Series) and name in source.index.names:
        source = source.index.get_level_values(name)
    elif isinstance(source, pd.DataFrame | Mapping):
        source = source[name]
    dtype = getattr(source, "dtype", None)
    return isinstance(dtype, pd.CategoricalDtype) and dtype.categories.dtype.kind in "iuf"


def _index_columns(X: Any) -> dict[str, Array]:
    if not isinstance(X, pd.DataFrame | pd.Series):
        return {}
    names = [name for name in X.index.names if isinstance(name, str)]
    return {name: np.asarray(X.index.get_level_values(name)) for name in names}


def _given_columns(X: Any, domains: Any, n_examples: int) -> dict[str, Array]:
    if domains is None:
        return {}
    if isinstance(domains, pd.MultiIndex):
        domains = domains.to_frame(index=False)
    check_row_order(X, domains, "domains")
    if not isinstance(domains, pd.DataFrame | Mapping):
        name = getattr(domains, "name", None)
        domains = {name if isinstance(name, str) else _UNNAMED: domains}
    columns = {}
    for name, values in domains.items():
        if isinstance(values, list | tuple):
            values = pd.Series(values)  # np.asarray would turn NaN among strings into "nan".
        column = np.full(n_examples, values) if np.isscalar(values) else np.asarray(values)
        if column.ndim != 1:
            raise ValueError(
                f"domains has shape {column.shape}. Give one label per example, or a DataFrame "
                "with a named column per domain type."
            )
        if len(column) != n_examples:
            raise ValueError(
                f"domains has {len(column)} labels for {n_examples} examples: the lengths differ."
            )
        columns[str(name)] = column
    return columns


def check_row_order(X: Any, other: Any, what: str) -> None:
    """Refuse pandas inputs that hold the same rows in different orders."""
    if not all(isinstance(table, pd.DataFrame | pd.Series) for table in (X, other)):
        return
    ours, theirs = X.index, other.index
    if isinstance(theirs, pd.RangeIndex) or isinstance(ours, pd.RangeIndex) or ours.equals(theirs):
        return
    if len(ours) == len(theirs) and ours.names == theirs.names and ours.isin(theirs).all():
        raise ValueError(
            f"X and {what} have the same index in different orders, and rows pair by position. "
            f"Put {what} in the order of X."
        )


def _infer_effects(columns: dict[str, Array], candidates: list[str]) -> Effects:
    if len(candidates) == 1:
        name = candidates[0]
    elif DEFAULT_TYPE in columns:
        name = DEFAULT_TYPE
    elif candidates:
        raise ValueError(
            f"domains has the columns {candidates}. Say which are domain types with effects=, "
            "such as 'study/subject' (nested) or 'study + subject' (crossed)."
        )
    else:
        return Effects()
    others = (set(candidates) - _WITHIN_SUBJECT) | {
        other for other in columns if other.casefold() in COLLECTIONS
    }
    for other in sorted(others - {name}):
        if columns[other].dtype.kind == "f" and (np.nan_to_num(columns[other]) % 1).any():
            continue  # A measurement, such as a reaction time.
        pairs = pd.DataFrame({"label": columns[name], "other": columns[other]}).drop_duplicates()
        repeated = pairs["label"][pairs["label"].duplicated()].tolist()
        if repeated:
            raise _repeats(name or DEFAULT_TYPE, repeated[0], other)
    return Effects(((name or DEFAULT_TYPE,),))
