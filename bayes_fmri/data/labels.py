"""Columns of labels: finding them beside the rows, and numbering their values."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.roles import id_key

#: The name of ``domains=`` when it is a bare array.
UNNAMED = ""


def index_columns(X: Any) -> dict[str, Array]:
    """The named levels of a pandas index."""
    if not isinstance(X, pd.DataFrame | pd.Series):
        return {}
    names = [name for name in X.index.names if isinstance(name, str)]
    return {name: np.asarray(X.index.get_level_values(name)) for name in names}


def unnamed_levels(X: Any, needed: tuple[str, ...] | None) -> dict[str, Array]:
    """The ``needed`` levels that have no name, called ``level_0`` and so on as in pandas.

    By default, those that look like ids. Row numbers repeat too, after ``concat`` or resampling,
    but not several times in a row.
    """
    found = {}
    for number, name in enumerate(X.index.names if isinstance(X, pd.DataFrame | pd.Series) else ()):
        if name is None and (needed is None or f"level_{number}" in needed):
            values = np.asarray(X.index.get_level_values(number))
            is_text = values.dtype.kind in "OU" and len(pd.unique(values)) < len(values)
            if needed or is_text or 4 * np.sum(values[1:] == values[:-1]) > 3 * len(values):
                found[f"level_{number}"] = values
    return found


def given_columns(X: Any, domains: Any, n_examples: int) -> dict[str, Array]:
    """The columns of ``domains``: an array, a table or a mapping."""
    if domains is None:
        return {}
    if isinstance(domains, pd.MultiIndex):
        domains = domains.to_frame(index=False)
    check_row_order(X, domains, "domains")
    if not isinstance(domains, pd.DataFrame | Mapping):
        name = getattr(domains, "name", None)
        domains = {name if isinstance(name, str) else UNNAMED: domains}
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


def require(labels: Any, name: str) -> Array:
    """One label of a mapping or table. If it is missing, say where labels come from."""
    if name not in labels:
        raise ValueError(
            f"{name!r} is not among the examples' labels {[*labels]}. Labels are the levels of "
            "X's index, the metadata of Scans, and the columns of domains=."
        )
    return np.asarray(labels[name])


def is_coded(source: Any, name: str) -> bool:
    """Whether a column is a pandas categorical of numbers, which are then names and no amounts."""
    if isinstance(source, pd.DataFrame | pd.Series) and name in source.index.names:
        source = source.index.get_level_values(name)
    elif isinstance(source, pd.DataFrame | Mapping):
        source = source[name]
    dtype = getattr(source, "dtype", None)
    return isinstance(dtype, pd.CategoricalDtype) and dtype.categories.dtype.kind in "iuf"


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


def encode(values: Array, what: str) -> tuple[Array, Array]:
    """Return the sorted distinct values and each entry's position among them."""
    is_text = values.dtype == object  # Sorting objects is slow, so only the distinct ones are.
    codes, distinct = pd.factorize(values) if is_text else (values, values)
    if (missing := codes < 0 if is_text else pd.isna(values)).any():
        raise ValueError(
            f"{missing.sum()} of the {what} are missing (NaN or None), the first in row "
            f"{missing.argmax()}. Drop those rows or fill in their labels."
        )
    if not is_text:
        return np.unique(values, return_inverse=True)
    try:
        order = np.argsort(distinct)
    except TypeError:
        text = next((value for value in distinct if isinstance(value, str)), distinct[0])
        raise ValueError(
            f"The {what} mix text and numbers, such as {text!r}. Use one or the other."
        ) from None
    return distinct[order], np.argsort(order)[codes]


def combine(first: Array, *others: Array) -> Array:
    """Number the distinct combinations of several codes from zero, in their sorted order."""
    combined = first
    for codes in others or (np.zeros_like(first),):
        combined = combined * (int(codes.max(initial=0)) + 1) + codes
        if combined.max(initial=0) < 8 * len(combined):  # Counting beats sorting.
            combined = (np.cumsum(np.bincount(combined) > 0) - 1)[combined]
        else:
            combined = np.unique(combined, return_inverse=True)[1]
    return combined


def is_nested(inner: Array, outer: Array) -> bool:
    """Whether the rows of each ``inner`` code all have one value of ``outer``."""
    some = np.empty(inner.max(initial=0) + 1, outer.dtype)
    some[inner] = outer
    return bool((some[inner] == outer).all())


def ranks_within(groups: Array, codes: Array) -> Array:
    """Number the distinct ``codes`` of each group from zero, in their order."""
    pairs = combine(groups, codes)
    first = np.full(groups.max(initial=0) + 1, len(groups))
    np.minimum.at(first, groups, pairs)
    return np.asarray(pairs - first[groups])


def check_spelling(
    known: Iterable[Any], seen: Iterable[Any], what: str, strict: bool = True
) -> None:
    """Refuse a new label of another type or, if ``strict``, a known one spelt another way."""
    known = set(known)
    new = [value for value in dict.fromkeys(seen) if value not in known]
    if not new or not known:
        return
    spellings = {id_key(value): value for value in known}
    example = next(iter(known))
    for value in new:
        if isinstance(value, str) != isinstance(example, str):
            kinds = ("numbers", "strings") if isinstance(value, str) else ("strings", "numbers")
            raise ValueError(
                f"The {what} labels were {kinds[0]} such as {example!r} and are now {kinds[1]} "
                f"such as {value!r}. Labels match by value, so use the same type throughout."
            )
        if strict and isinstance(value, str) and id_key(value) in spellings:
            raise ValueError(
                f"{what} {value!r} is new, but looks like the known "
                f"{spellings[id_key(value)]!r}. Spell it the same way or, if it really is "
                "another one, give it a clearly different label."
            )


def check_distinct(values: Iterable[Any], what: str) -> None:
    """Refuse one id spelt in two ways, which would pass for two."""
    spellings: dict[str, str] = {}
    for value in (value for value in values if isinstance(value, str) and len(value) > 1):
        if (other := spellings.setdefault(id_key(value), value)) != value:
            raise ValueError(
                f"The {what} labels {other!r} and {value!r} look like one. Spell them the same "
                "way or, if they really are two, give them clearly different labels."
            )
