"""Which random effects a model has: those of its formula, or those that the design calls for."""

from dataclasses import replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.roles import PLACES, role_of
from bayes_fmri.models.hierarchy.batch import ROW, RUN
from bayes_fmri.models.hierarchy.design import Component, level_codes, origin_codes, type_codes
from bayes_fmri.models.hierarchy.formula import CovariateKey, Formula, is_factor, term_of
from bayes_fmri.models.hierarchy.statistics import CellStatistics

# More slopes than this have too many correlations to learn, so they are taken as independent.
_MOST_CORRELATED = 3


def unit_of(statistics: CellStatistics) -> tuple[str, ...] | None:
    """The domain type that results generalise over: people, or else the finest there is."""
    sizes = {columns: code.max() + 1 for columns, code in type_codes(statistics).items()}
    types = [columns for columns, size in sizes.items() if size > 1]
    people = [columns for columns in types if role_of(columns[-1]) == "subject"]
    others = [columns for columns in types if role_of(columns[-1]) not in PLACES]
    return (
        min(people, key=len)
        if people
        else max(others or types, key=sizes.__getitem__, default=None)
    )


def cell_levels(statistics: CellStatistics, columns: tuple[str, ...]) -> Array:
    """Each cell's level of a domain type, or of a known study or site."""
    codes = level_codes(statistics)[columns]
    return np.repeat(codes, len(statistics.conditions))


def varying_within(statistics: CellStatistics, groups: Array | int) -> set[CovariateKey]:
    """The covariate columns that vary within some ``groups`` of cells."""
    if (moments := statistics.covariates) is None:
        return set()
    varies = moments.vary_within(statistics.counts, groups)
    return {key for key, does in zip(moments.keys, varies, strict=True) if does}


def choose_components(statistics: CellStatistics, strict: bool = False) -> list[Component]:
    """The formula's random terms or, without any, what the design calls for.

    That is an offset and class deviations for each domain type, an offset for each study or site
    among the labels, and a slope per unit for whatever varies within units.
    """
    if statistics.formula and statistics.formula.random:
        return _stated(statistics, statistics.formula, strict)
    codes = {columns: code for columns, code in type_codes(statistics).items() if code.max() > 0}
    kinds = (False, True) if len(statistics.conditions) > 1 else (False,)
    components = [Component(columns, kind) for columns in codes for kind in kinds]
    fixed = {key[0] for key in statistics.covariates.keys} if statistics.covariates else set()
    for columns, code in origin_codes(statistics).items():
        is_new = not any(np.array_equal(code, other) for other in codes.values())
        if code.max() > 0 and is_new and columns[0] not in fixed:
            components.append(Component(columns, False))
            codes[columns] = code
    unit = unit_of(statistics)
    if unit is None or role_of(unit[-1]) in PLACES or statistics.covariates is None:
        return components
    within = varying_within(statistics, cell_levels(statistics, unit))
    # In a product with something constant per unit, the slope is that on the other part.
    names = {key[0] for key in within if len(term_of(key)) == 1}
    slopes = [
        key
        for key in statistics.basis().keys(statistics.covariates)
        if key in within and names.issuperset(term_of(key))
    ]
    block = 0 if 0 < len(slopes) <= _MOST_CORRELATED else None
    at = components.index(Component(unit, False))
    components[at] = replace(components[at], block=block)
    return components + [Component(unit, False, key, block=block) for key in slopes]


def _stated(statistics: CellStatistics, formula: Formula, strict: bool) -> list[Component]:
    components: dict[object, Component] = {}
    for number, term in enumerate(formula.random):
        levels, name = cell_levels(statistics, term.columns), ":".join(term.columns)
        if not levels.any():
            continue
        moments, within = statistics.covariates, varying_within(statistics, levels)
        keys = moments.coded(term.slopes, term.has_intercept) if moments else []
        keys = list(filter(varying_within(statistics, 0).__contains__, keys))
        # (0 + group | subject) is lme4's way to give groups of people their own variances.
        by_group = not term.has_intercept and all(map(is_factor, keys)) and within.isdisjoint(keys)
        for slope in term.slopes if strict and not by_group else ():
            if not any(term_of(key) == slope for key in within):
                raise ValueError(
                    f"The random slope ({':'.join(slope)} | {name}) cannot be estimated: "
                    f"{':'.join(slope)!r} never varies within a {name}. Keep it as a fixed term."
                )
        label = name if term.columns[-1] in formula.variables and len(term.columns) > 1 else None
        for key in [*[None] * term.has_intercept, *keys]:
            is_centred, block = term.has_intercept, None if by_group else number
            component = Component(term.columns, False, key, is_centred, block, label)
            components.setdefault((term.columns, key), component)
    return list(components.values())


def describe(statistics: CellStatistics, components: list[Component]) -> str:
    """The model in lme4's notation."""
    formula, moments = statistics.formula, statistics.covariates
    if formula and formula.random:
        return formula.text
    fixed = [_quoted(key[0]) for key in moments.keys] if moments and not formula else []
    terms = ["condition"] * (len(statistics.conditions) > 1) + list(dict.fromkeys(fixed))
    terms = [formula.text] if formula else terms or ["1"]
    bars: dict[object, tuple[list[str], str]] = {}
    for component in components:
        columns = [
            {RUN: "run", ROW: "row"}.get(name) or _quoted(name) for name in component.columns
        ]
        group, left = ":".join(columns + ["condition"] * component.per_condition), "1"
        if component.slope:
            left = ":".join(term_of(component.slope)) if formula else _quoted(component.slope[0])
            if component.block is None:
                left = f"0 + {left}" if is_factor(component.slope) else f"0 + center({left})"
        key = (group, left) if component.block is None else component.block
        bars.setdefault(key, ([], group))[0].append(left)
    random = [f"({' + '.join(dict.fromkeys(left))} | {group})" for left, group in bars.values()]
    return " + ".join(terms + random)


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"
