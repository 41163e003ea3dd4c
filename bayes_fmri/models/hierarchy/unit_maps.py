"""One summary map per independent unit, for tests that flip or permute whole units.

The summary is a weighted sum of the unit's examples: the part of the contrast that lies within the
unit, by least squares. The same sum of each column of the design is the unit's row in the design
of the second level, which therefore has the model's own coefficients.
"""

from typing import Any, NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.labels import combine, is_nested
from bayes_fmri.data.roles import PLACES, role_of
from bayes_fmri.models.hierarchy.covariates import CovariateBasis
from bayes_fmri.models.hierarchy.design import level_codes
from bayes_fmri.models.hierarchy.formula import parts_of
from bayes_fmri.models.hierarchy.population import Estimand
from bayes_fmri.models.hierarchy.terms import cell_levels, unit_of, varying_within

_RIDGE = 1e-11


class UnitMaps(NamedTuple):
    """The arguments of ``permutation_maps``."""

    maps: Array  # (n_units, n_features)
    design: Array  # (n_units, n_columns)
    contrast: Array  # (n_rows, n_columns)
    variances: Array | None  # like maps, where the noise is known
    variance_groups: Array  # (n_units,)
    blocks: Array  # (n_units,)


def unit_maps(estimand: Estimand, known_noise: Array | None, name: str) -> UnitMaps:
    """Reduce the cells to units. A unit that cannot estimate its part is left out."""
    statistics, basis = estimand.statistics, estimand.basis
    unit, n_conditions = unit_of(statistics), len(statistics.conditions)
    is_place = unit is not None and role_of(unit[-1]) in PLACES
    if unit is None or (is_place and not statistics.n_weighted and statistics.squares.any()):
        raise ValueError(
            f"There are too few units to test {name} by permutation: the model knows no people "
            "or runs. Give each example's subject among the labels, and in effects if that is set."
        )
    units = cell_levels(statistics, unit)
    part = _within_part(estimand, units, name)
    maps, variances, rows = np.empty((units.max() + 1, statistics.n_features)), [], []
    for number in range(len(maps)):
        maps[number], variance, row = _summarize(estimand, np.flatnonzero(units == number), *part)
        variances.append(variance)
        rows.append(row)
    design = np.array(rows)
    maps[:, statistics.pooled.total_squares == 0] = np.nan  # All that would vary is rounding.
    first = np.unique(units, return_index=True)[1]
    places = [
        code[first // n_conditions]
        for columns, code in level_codes(statistics).items()
        if role_of(columns[-1]) in PLACES and columns != unit and code.max() + 1 < len(maps)
    ]
    blocks = combine(np.zeros(len(maps), np.intp), *places)
    # The last column is the summary of a constant, and so of a site's offset.
    contrast = estimand.weights * np.concatenate([np.ones(n_conditions), basis.scale])
    is_difference = np.allclose(contrast[:, :n_conditions].sum(axis=1), 0)
    offsets = design[:, -1:] * np.eye(blocks.max() + 1)[blocks][:, 1:] * is_difference
    kept = ~np.isnan(maps).all(axis=1)
    if not kept.any():
        raise ValueError(f"No {unit[-1].strip('()')} has enough examples to estimate {name} alone.")
    return UnitMaps(
        maps if kept.all() else maps[kept],
        np.hstack([design[:, :-1], offsets])[kept],
        np.pad(contrast, ((0, 0), (0, offsets.shape[1]))),
        None if known_noise is None else np.array(variances)[kept] * known_noise,
        estimand.variance_groups()[0][first][kept],
        blocks[kept],
    )


def _summarize(
    estimand: Estimand, cells: Array, classes: Array, regressors: CovariateBasis, wanted: Array
) -> tuple[Array, Array, Array]:
    """One unit's summary, its variance in units of the noise, and its row of the design.

    The row is the same summary of each class's indicator, of each covariate and of a constant.
    """
    statistics, basis, n_classes = estimand.statistics, estimand.basis, classes.shape[1]
    counts, means = (array[cells] for array in statistics.flat()[:2])
    labels = cells % len(classes)
    own = np.zeros((len(cells), len(wanted), counts.shape[1]))
    own[:, :n_classes] = classes[labels, :, None]
    if moments := statistics.covariates:
        own[:, n_classes:] = regressors.matrix.T @ moments.means[cells] - regressors.offset[:, None]
    weighted = own * counts[:, None]
    normal = np.einsum("caf,cbf->fab", weighted, own)
    if moments:
        scatter = regressors.matrix.T @ moments.scatter[cells].sum(axis=0).transpose(2, 0, 1)
        normal[:, n_classes:, n_classes:] += scatter @ regressors.matrix
    # What the unit cannot estimate rests on the ridge alone, and so has a huge variance.
    ridge = _RIDGE * np.trace(normal, axis1=1, axis2=2) + 1e-150
    solved = np.linalg.solve(normal + ridge[:, None, None] * np.eye(len(wanted)), wanted)
    is_estimable = ridge * (solved @ wanted) < 1e-5 * (wanted @ wanted)
    fullest = np.lexsort((counts.sum(axis=0), is_estimable))[-1]
    fixed = np.ones((len(cells), estimand.weights.shape[1] + 1))
    fixed[:, : len(classes)] = np.eye(len(classes))[labels]
    if moments:
        fixed[:, len(classes) : -1] = basis.standardize(moments.means[cells, :, fullest])
    crossed = weighted[..., fullest].T @ fixed
    if moments:
        crossed[n_classes:, len(classes) : -1] += scatter[fullest] @ basis.matrix
    row = wanted @ np.linalg.pinv(normal[fullest], _RIDGE) @ crossed
    row[abs(row) < 1e-9 * abs(wanted).max()] = 0.0
    along = np.where(is_estimable, solved.T, np.nan)
    summary = ((weighted * along).sum(axis=1) * means).sum(axis=0)
    if moments:
        cross = moments.cross[cells].sum(axis=0)
        summary += (regressors.matrix @ along[n_classes:] * cross).sum(axis=0)
    return summary, solved @ wanted, row


def _within_part(
    estimand: Estimand, units: Array, name: str
) -> tuple[Array, CovariateBasis, Array]:
    """A unit's own regressors, as sums of classes and as covariates, and the weights on them."""
    statistics, basis, moments = (
        estimand.statistics,
        estimand.basis,
        estimand.statistics.covariates,
    )
    counts, n_conditions = statistics.cell_counts.ravel(), len(statistics.conditions)
    labels = np.arange(len(counts)) % n_conditions
    has_classes = not is_nested(units[counts > 0], labels[counts > 0])
    classes = np.eye(n_conditions) if has_classes else np.ones((n_conditions, 1))
    varying = varying_within(statistics, units)
    # Each column of the model is something that varies within units times something that does not.
    keys = basis.keys(moments) if moments else []
    split: list[tuple[Any, Any]] = [
        (k, ()) if has_classes else ((), k) for k in range(n_conditions)
    ]
    inner = {tuple(parts_of(key)): key for key in moments.keys} if moments else {}
    for key in keys:
        parts = parts_of(key)
        within = tuple(part for part in parts if part in varying)
        split.append((within, tuple(part for part in parts if part not in varying)))
    own = list(dict.fromkeys(within for within, _ in split[n_conditions:] if within))
    means, slopes = np.hsplit(estimand.weights, [n_conditions])
    raw = np.hstack([means, slopes + np.outer(means.sum(axis=1), basis.offset / basis.scale)])
    tables: dict[object, dict[object, float]] = {}
    for row, column in zip(*np.nonzero(abs(raw) > 1e-12 * abs(raw).max()), strict=True):
        within, between = split[column]
        tables.setdefault((row, () if n_conditions == 1 and not column else between), {})[
            within
        ] = raw[row, column]
    leading = next(iter(tables.values()))
    level = leading.get((), 0.0) + sum(leading.get(k, 0.0) for k in range(n_conditions))
    on_classes = np.array([leading.get(k, 0.0) for k in range(n_conditions)])
    if not has_classes or not on_classes.any():
        on_classes = np.full(classes.shape[1], level / classes.shape[1])
    is_within = any(within != () for table in tables.values() for within in table)
    if not inner.keys() >= {*own} or (
        len(raw) > 1 and is_within and len({*map(frozenset, tables.values())}) > 1
    ):
        raise ValueError(
            f"{name} cannot be tested by permutation, which takes one map from each unit. Test one "
            "difference at a time, in a formula that has each interaction's parts as terms."
        )
    if not own or moments is None:
        return classes, CovariateBasis([], basis.matrix[:, :0], np.empty(0)), on_classes
    # A covariate that is only adjusted for is held at its mean. If units are too small to estimate
    # its slope, the second level adjusts for it.
    interacting = {within for within, between in split[n_conditions:] if between}
    if np.median(np.bincount(units, counts)) < len(own) + classes.shape[1]:
        own = [within for within in own if within in leading]
    regressors = CovariateBasis.of_keys(
        moments, statistics.counts, [inner[within] for within in own]
    )
    is_held = [within not in leading and within not in interacting for within in own]
    on_slopes = np.array([leading.get(within, 0.0) for within in own]) * regressors.scale
    on_slopes = np.where(is_held, 0.0, on_slopes - level * regressors.offset)
    return classes, regressors, np.concatenate([on_classes, on_slopes])
