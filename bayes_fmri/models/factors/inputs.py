"""Reading the two forms of input: one table for all domains, or a mapping with a table each."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_regressor
from sklearn.utils.validation import column_or_1d

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.estimator import Estimator
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.domains import Effects, Label, Origin, domain_names
from bayes_fmri.data.features import check_features, refuse_infinity
from bayes_fmri.data.groupings import Target
from bayes_fmri.data.labels import check_row_order, encode, index_columns
from bayes_fmri.data.mappings import check_keys, is_mapping
from bayes_fmri.models.factors.algebra import distinct_rows, split_by, sum_by
from bayes_fmri.models.factors.problem import some_voxels


class Columns(Estimator):
    """The number, names and image space of one domain's own voxels."""


@dataclass
class Table:
    """Rows on one set of voxels."""

    rows: Array  # (n_rows, n_features)
    domain: Array  # (n_rows,) positions in ``Tables.labels``
    y: Array | None
    stimuli: Array | None
    has_gaps: bool  # whether some values are NaN
    design: StudyDesign | None = None
    merged: Array | None = None  # (n_rows,) each row's own domain, where all were taken as one

    def take(self, at: Array) -> "Table":
        """Keep the rows ``at``."""
        y, stimuli = (None if each is None else each[at] for each in (self.y, self.stimuli))
        return Table(self.rows[at], self.domain[at], y, stimuli, self.has_gaps)

    def by_gaps(self) -> Sequence[Array | slice]:
        """The sets of rows that lack the same voxels."""
        return split_by(distinct_rows(np.isnan(self.rows))[1]) if self.has_gaps else [slice(None)]

    def by_domain(self) -> dict[int, Array]:
        """Each domain's row numbers."""
        return {d: at for d, at in enumerate(split_by(self.domain)) if len(at)}


@dataclass
class Tables:
    """One call's input."""

    tables: list[Table]  # one, or one per key in the order of ``labels``
    effects: Effects
    labels: list[Label]
    keys: list[Any] | None  # of a mapping
    columns: dict[Label, Columns]  # of a mapping's tables
    origins: list[Origin]  # each domain's study or site, where that is not among the effects

    def like_input(self, values: list[Any]) -> Any:
        """Return one result per table, in the form in which the tables came."""
        return values[0] if self.keys is None else dict(zip(self.keys, values, strict=True))

    def digests(self) -> dict[Label, str]:
        """A digest of each domain's rows, in any order, to know them if they come again."""
        digests = {}
        for table in self.tables:
            sums = np.nansum(some_voxels(table.rows), axis=1)
            for d, at in table.by_domain().items():
                content = repr(self.labels[d]).encode() + np.sort(sums[at]).tobytes()
                digests[self.labels[d]] = hashlib.sha256(content).hexdigest()
        return digests

    def describe(self, domain: int) -> str:
        """Name a domain for a message."""
        return _describe(self.effects, self.labels[domain])


def read_examples(
    estimator: Any, X: Any, y: Any, domains: Any, stimuli: Any, *, reset: bool
) -> Tables:
    """Check the input of a first fit (``reset``), or of any later call."""
    effects = estimator.effects if reset else estimator.effects_
    if is_mapping(X, None if reset else estimator.own_voxels_):
        others = {"y": y, "stimuli": stimuli}
        check_keys(X, domains, **{name: one for name, one in others.items() if one is not None})
        return _read_mapping(X, y, stimuli, effects, {} if reset else estimator.columns_)
    table = _read_table(estimator, X, y, stimuli, reset)
    target = None if table.y is None else _as_target(table.y, is_regressor(estimator))
    design = StudyDesign.read(X, target, domains, effects=effects, n_rows=len(table.rows))
    table = replace(table, domain=design.domains.codes, design=design)
    return Tables([table], design.effects, design.domains.labels, None, {}, design.origins)


def _as_target(y: Array, is_continuous: bool) -> Target:
    """Enough of ``y``, which may have gaps, to know it among the labels."""
    if is_continuous and y.dtype.kind in "iuf":
        return Target(np.nan_to_num(y), True)
    return Target(pd.factorize(y, use_na_sentinel=False)[0], False)


def _read_mapping(
    X: Mapping[Any, Any],
    y: Any,
    stimuli: Any,
    effects: str | Effects | None,
    known: dict[Label, Columns],
) -> Tables:
    keys = list(X)
    labels = [key if isinstance(key, tuple) else (key,) for key in keys]
    if effects is None:
        effects = "subject" if len(labels[0]) == 1 else "study/subject"
    effects = effects if isinstance(effects, Effects) else Effects.parse(effects)
    tables, columns = [], {}
    for d, (key, label) in enumerate(zip(keys, labels, strict=True)):
        if len(label) != len(effects.columns):
            raise ValueError(f"The key {key!r} must have one part for each of {effects.columns}.")
        columns[label] = known.get(label, Columns())
        own_y, ids = (None if other is None else other[key] for other in (y, stimuli))
        try:
            table = _read_table(columns[label], X[key], own_y, ids, reset=label not in known)
        except ValueError as error:
            raise ValueError(f"For {_describe(effects, label)}: {error}") from None
        labelled = index_columns(X[key])
        design = StudyDesign(labelled, len(table.rows)) if labelled else None
        tables.append(replace(table, domain=table.domain + d, design=design))
    return Tables(tables, effects, labels, keys, columns, [])


def _read_table(holder: Any, X: Any, y: Any, stimuli: Any, reset: bool) -> Table:
    rows = check_features(holder, X, reset=reset)
    with np.errstate(all="ignore"):
        has_gaps = not np.isfinite(rows @ np.ones(rows.shape[1], rows.dtype)).all()
    if has_gaps:
        refuse_infinity(rows)
    y, stimuli = _per_row(X, y, "y", len(rows)), _per_row(X, stimuli, "stimuli", len(rows))
    return Table(rows, np.zeros(len(rows), int), y, stimuli, has_gaps)


def _per_row(X: Any, values: Any, name: str, n_rows: int) -> Array | None:
    if values is None:
        return None
    check_row_order(X, values, name)
    if isinstance(values, list | tuple | np.ma.MaskedArray):
        values = pd.DataFrame(values).squeeze("columns")  # Keeps NaN among strings missing.
    column = np.asarray(values)
    if column.ndim != 1:
        column = column_or_1d(column, warn=True)
    if len(column) != n_rows:
        raise ValueError(f"{name} has {len(column)} values for {n_rows} rows: the lengths differ.")
    return column


def _describe(effects: Effects, label: Label) -> str:
    return f"{effects.columns[-1]} {domain_names([label])[0]!r}" if label else "the data"


def joined(parts: list[Array]) -> Array:
    """Concatenate labels without turning numbers into text."""
    if len({part.dtype for part in parts}) == 1 and parts[0].dtype.kind in "biuf":
        return np.concatenate(parts)
    return np.asarray(pd.concat([pd.Series(part) for part in parts if len(part)]).infer_objects())


@dataclass
class Ties:
    """Which rows share their factor values: the n-th showing of a stimulus in each domain."""

    units: list[Array]  # for each table, each row's unit
    keys: list[tuple[Any, int]]  # (stimulus, showing) of the first units; later ones have none
    n_units: int


def tie_rows(tables: list[Table]) -> Ties:
    """Number the units of ``tables``."""
    domain = np.concatenate([table.domain for table in tables])
    units = np.full(len(domain), -1)
    keys: list[tuple[Any, int]] = []
    given = [np.full(len(t.rows), np.nan) if t.stimuli is None else t.stimuli for t in tables]
    if (named := np.concatenate([pd.notna(ids) for ids in given])).any():
        names, stimulus = encode(joined([ids[pd.notna(ids)] for ids in given]), "stimulus ids")
        showing = pd.Series(stimulus).groupby([domain[named], stimulus]).cumcount().to_numpy()
        used, units[named] = np.unique(showing * len(names) + stimulus, return_inverse=True)
        showings, ids = np.divmod(used, len(names))
        keys = list(zip(names[ids].tolist(), showings.tolist(), strict=True))
    n_units = len(keys) + int(np.sum(units < 0))
    units[units < 0] = np.arange(len(keys), n_units)
    return Ties(np.split(units, np.cumsum([len(t.rows) for t in tables])[:-1]), keys, n_units)


def unit_codes(ties: Ties, codes: list[Array]) -> tuple[Array, list[Array]]:
    """Return each unit's mean target code, NaN if it has none, and each row's distance from it."""
    stacked, units = np.vstack(codes), np.concatenate(ties.units)
    labelled = ~np.isnan(stacked[:, 0])
    sums = sum_by(units, np.where(labelled[:, None], stacked, 0.0), ties.n_units)
    counts = np.bincount(units, labelled, ties.n_units)[:, None]
    known = sums / np.where(counts > 0, counts, np.nan)
    return known, [
        np.nan_to_num(own - known[at]) for own, at in zip(codes, ties.units, strict=True)
    ]
