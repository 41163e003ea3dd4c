"""The effects design: which coefficients add up to each example's mean.

    x = mu[condition] + beta' z
        + sum over components of coefficient[level] * (1, or the covariate that it is a slope on)

The design is the same for every feature, so its sparsity pattern is worked out once. Its variance
parameters are a log ratio for each component, and then those of the correlations: a block of
components has the correlation matrix ``L L'``, where row i of L is the unit vector along
``(sinh z[i, 0], ..., sinh z[i, i - 1], 1)``. For two components, z is Fisher's.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Label
from bayes_fmri.models.hierarchy.covariates import CovariateBasis
from bayes_fmri.models.hierarchy.formula import CovariateKey, column_name
from bayes_fmri.models.hierarchy.statistics import CellStatistics

# Beyond this, a correlation is within two millionths of one.
LARGEST_Z = 7.0


@dataclass(frozen=True)
class Component:
    """One variance component: a domain type's offsets, deviations per condition, or slopes.

    Attributes
    ----------
    columns : tuple of str
        The labels that identify a level.
    per_condition : bool
    slope : (name, level), optional
        The covariate that the coefficients multiply, in units of its SD.
    is_centred : bool
        Whether that covariate is taken about its mean, or about zero.
    block : int, optional
        Components with the same number are correlated.
    label : str, optional
        The type's name, if not its last column's.
    """

    columns: tuple[str, ...]
    per_condition: bool
    slope: CovariateKey | None = None
    is_centred: bool = True
    block: int | None = None
    label: str | None = None

    @property
    def name(self) -> str:
        """``"subject"``, ``"subject:condition"`` or ``"rating|subject"``."""
        name = (self.label or self.columns[-1]) + (":condition" if self.per_condition else "")
        return name if self.slope is None else f"{column_name(self.slope)}|{name}"


class Blocks(NamedTuple):
    """Where the sets of correlated components lie, among the parameters and in a ``Pattern``."""

    parameters: Array  # (n_blocks, most, most) log ratios on the diagonal, z below, or -1
    starts: Array  # (n_blocks + 1,) where each block's levels begin in slots
    slots: Array  # (n_levels, most, most) the entry for each pair of a level's coefficients


class Pattern(NamedTuple):
    """The lower triangle of the normal equations, with room for its factor, stored by column.

    Random effects come first, then class means (but see ``Design.by_size``), then covariates.
    """

    starts: Array  # (n_coefficients + 1,) where each column begins; its diagonal is first
    rows: Array  # (n_entries,)
    components: Array  # (n_coefficients,) the parameter that is each one's variance; fixed last
    terms: Array  # (n_cells, n_terms) a cell's coefficients, ascending
    slots: Array  # (n_cells, n_terms, n_terms) the entry for each pair of a cell's terms
    values: Array  # (n_terms,) which of the slopes, then covariates, a term multiplies; or -1
    typical: Array  # (n_terms,) what it multiplies in the average example
    first_mean: int  # the column of the first class mean
    blocks: Blocks | None  # with None, the code for correlations is not even compiled


@dataclass(frozen=True)
class Design:
    """Variance components and the cells that each of their levels covers.

    Attributes
    ----------
    components : list of Component
        In the order of the formula.
    levels : ndarray of shape (n_cells, n_components)
        Each cell's level of each component, from zero.
    n_conditions, n_covariates : int
    has_class_means : bool
        Otherwise all classes share the first one's mean.
    slopes : CovariateBasis
        The column that each of the components ``sloped`` multiplies.
    typical : ndarray of shape (n_components,)
        What each component multiplies in the average example.
    variance_groups : dict of int to ndarray of shape (n_cells,)
        For some components, each cell's group. Every group after the first has a log ratio of its
        own, and these come last among the parameters.
    group_names : tuple of str
    vague : int, optional
        A component whose coefficients have the fixed effects' prior, whatever its log ratio.
    is_by_type : bool
        Whether each domain type's components are eliminated together, as the PyMC model needs.
    """

    components: list[Component]
    levels: Array
    n_conditions: int
    n_covariates: int
    slopes: CovariateBasis
    typical: Array
    has_class_means: bool = True
    variance_groups: dict[int, Array] = field(default_factory=dict)
    group_names: tuple[str, ...] = ()
    vague: int | None = None
    is_by_type: bool = True

    @classmethod
    def build(
        cls,
        statistics: CellStatistics,
        n_covariates: int = 0,
        components: list[Component] | None = None,
    ) -> "Design":
        """Lay out the cells. A type with one level is left out: it is part of the class means."""
        n_conditions = len(statistics.conditions)
        codes = type_codes(statistics)
        if components is None:
            components = [
                Component(columns, per_condition)
                for columns, code in codes.items()
                if code.max() > 0
                for per_condition in ((False, True) if n_conditions > 1 else (False,))
            ]
        if any(component.columns not in codes for component in components):
            codes = origin_codes(statistics) | codes
        levels = np.empty((len(statistics.domains), n_conditions, len(components)), np.intp)
        for index, component in enumerate(components):
            code = codes[component.columns][:, None]
            per_condition = code * n_conditions + np.arange(n_conditions)
            levels[:, :, index] = per_condition if component.per_condition else code
        sloped = [i for i, component in enumerate(components) if component.slope]
        slopes, typical = CovariateBasis.from_moments(None, levels), np.ones(len(components))
        if sloped and statistics.covariates:
            keys = [key for component in components if (key := component.slope)]
            slopes = CovariateBasis.of_keys(statistics.covariates, statistics.counts, keys)
            typical[sloped] = slopes.offset * [not components[i].is_centred for i in sloped]
            slopes = CovariateBasis(slopes.names, slopes.matrix, slopes.offset - typical[sloped])
        by_cell = levels.reshape(len(statistics.domains) * n_conditions, -1)
        return cls(components, by_cell, n_conditions, n_covariates, slopes, typical)

    @cached_property
    def sizes(self) -> Array:
        """The number of levels of each component."""
        return np.asarray(self.levels.max(axis=0) + 1)

    @property
    def n_fixed(self) -> int:
        """The number of class means and slopes."""
        return self.n_conditions + self.n_covariates

    @property
    def sloped(self) -> list[int]:
        """The components that are slopes."""
        return [index for index, component in enumerate(self.components) if component.slope]

    @property
    def scale(self) -> Array:
        """What each component's coefficients are multiplied by to be per unit of its covariate."""
        scale = np.ones(len(self.components))
        scale[self.sloped] = self.slopes.scale
        return scale

    @cached_property
    def blocks(self) -> list[list[int]]:
        """The sets of correlated components."""
        found: dict[int | None, list[int]] = {}
        for index, component in enumerate(self.components):
            found.setdefault(component.block, []).append(index)
        return [own for block, own in found.items() if block is not None and len(own) > 1]

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The two components of each correlation parameter, the later one first."""
        return [(i, j) for block in self.blocks for at, i in enumerate(block) for j in block[:at]]

    @cached_property
    def is_correlation(self) -> Array:
        """For each variance parameter, whether it is a correlation's."""
        sizes = [len(self.components), len(self.pairs), len(self.copies)]
        return np.repeat([False, True, False], sizes)

    @cached_property
    def copies(self) -> list[tuple[int, int]]:
        """The component and the group of each log ratio that follows the correlations."""
        by_component = sorted(self.variance_groups.items(), key=lambda item: item[0])
        return [(i, group) for i, own in by_component for group in range(1, own.max() + 1)]

    def group_ratios(self, parameters: Array) -> Array:
        """Each later group's SD over the first's, from (..., n_parameters, n_features)."""
        own = parameters[..., len(self.components) + len(self.pairs) :, :]
        return np.asarray(np.exp((own - parameters[..., [i for i, _ in self.copies], :]) / 2))

    def typical_ratios(self, parameters: Array) -> Array:
        """Each component's variance ratio, averaged over its levels."""
        ratios, owners = np.exp(parameters), self.pattern.components
        sizes = (np.bincount(owners[own], minlength=len(ratios)) for own in self.positions)
        found = [size @ ratios / size.sum() for size in sizes]
        return np.reshape(found, (len(found), ratios.shape[1]))

    def correlation_roots(self, parameters: Array) -> Array:
        """L for all components, from parameters (..., n_parameters, n_features).

        Returns an array of shape (..., n_features, n_components, n_components).
        """
        size, parameters = len(self.components), np.moveaxis(parameters, -2, -1)
        root = np.zeros((*parameters.shape[:-1], size, size)) + np.eye(size)
        for index, (i, j) in enumerate(self.pairs, size):
            root[..., i, j] = np.sinh(np.clip(parameters[..., index], -LARGEST_Z, LARGEST_Z))
        return np.asarray(root / np.linalg.norm(root, axis=-1, keepdims=True))

    def correlations(self, parameters: Array) -> Array:
        """The correlation of each of the ``pairs``, with shape (..., n_pairs, n_features)."""
        root, (later, earlier) = self.correlation_roots(parameters), np.transpose(self.pairs)
        return np.asarray(np.vecdot(root[..., later, :], root[..., earlier, :]).mT)

    def domain_slopes(self, coefficients: Array) -> Array:
        """Each domain's deviation from the population's slopes, per unit of the covariate.

        Takes (..., n_coefficients, n_features) and gives (..., n_domains, n_slopes, n_features).
        """
        starts = [self.positions[index].start for index in self.sloped]
        columns = self.levels[:: self.n_conditions, self.sloped] + np.array(starts, np.intp)
        return np.asarray(coefficients[..., columns, :] * self.slopes.scale[:, None])

    def elimination_order(self) -> list[int]:
        """Most levels first, and deviations before offsets, which keeps the fill small."""
        sizes, parts = self.sizes.tolist(), self.components
        per_type = [
            n // self.n_conditions**c.per_condition for c, n in zip(parts, sizes, strict=True)
        ]
        return sorted(range(len(parts)), key=lambda i: (-per_type[i], parts[i].columns, -sizes[i]))

    @cached_property
    def by_size(self) -> "Design":
        """With less fill where classes outnumber domains, but with other ``positions``."""
        other = replace(self, is_by_type=False)
        return self if list(other._spans) == list(self._spans) else other

    @cached_property
    def _spans(self) -> dict[int, slice]:
        """The columns of each component, and (as -1) of the class means, in their order."""
        sizes, order = [*self.sizes.tolist(), self.n_conditions], [*self.elimination_order(), -1]
        order = order if self.is_by_type else sorted(order, key=lambda i: -sizes[i])
        stops = accumulate(sizes[i] for i in order)
        return {i: slice(stop - sizes[i], stop) for i, stop in zip(order, stops, strict=True)}

    @cached_property
    def positions(self) -> list[slice]:
        """Where each component's coefficients lie among all."""
        return [self._spans[index] for index in range(len(self.components))]

    @cached_property
    def pattern(self) -> Pattern:
        """The sparsity pattern of the normal equations and of their Cholesky factor."""
        order, n_cells = list(self._spans), len(self.levels)
        first_mean, size = self._spans[-1].start, int(self.sizes.sum()) + self.n_fixed
        classes = np.arange(n_cells) % self.n_conditions * self.has_class_means
        terms = np.empty((n_cells, len(order) + self.n_covariates), np.intp)
        terms[:, : len(order)] = np.column_stack([self.levels, classes])[:, order]
        terms[:, : len(order)] += [span.start for span in self._spans.values()]
        terms[:, len(order) :] = np.arange(size - self.n_covariates, size)

        below: list[set[int]] = [set() for _ in range(size)]
        if self.is_by_type:  # So that the fixed effects have all their covariances.
            below[first_mean].update(range(first_mean + 1, size))
        for first, *rest in terms.tolist():
            below[first].update(rest)
        rows, starts = [], [0]
        for column, entries in enumerate(below):
            # Eliminating a column couples all its rows, which the first of them inherits.
            ordered = sorted(entries)
            if ordered:
                below[ordered[0]].update(ordered[1:])
            rows += [column, *ordered]
            starts.append(len(rows))
        row_of, start_of = np.array(rows), np.array(starts)
        keys = np.repeat(np.arange(size), np.diff(start_of)) * size + row_of

        def slots(coefficients: Array) -> Array:
            left, right = coefficients[:, :, None], coefficients[:, None, :]
            pairs = np.minimum(left, right) * size + np.maximum(left, right)
            return np.asarray(np.searchsorted(keys, pairs))

        components, sloped = self._variance_of_each(size), self.sloped
        values = [sloped.index(i) if i in sloped else -1 for i in order]
        values += range(len(sloped), len(sloped) + self.n_covariates)
        typical = np.append(np.append(self.typical, 1.0)[order], np.zeros(self.n_covariates))
        layout = start_of, row_of, components, terms, slots(terms), np.array(values), typical
        if not self.blocks:
            return Pattern(*layout, first_mean, None)
        parameters, block_starts, members = self._correlated(components)
        return Pattern(*layout, first_mean, Blocks(parameters, block_starts, slots(members)))

    def _variance_of_each(self, n_coefficients: int) -> Array:
        parameters = np.full(n_coefficients, len(self.is_correlation))
        free = len(self.components) + len(self.pairs)
        for index, where in enumerate(self.positions):
            if index == self.vague:
                continue
            parameters[where] = index
            if (groups := self.variance_groups.get(index)) is not None:
                own = np.where(groups > 0, free + groups - 1, index)
                parameters[where.start + self.levels[:, index]] = own
                free += int(groups.max())
        return parameters

    def _correlated(self, variance_of: Array) -> tuple[Array, Array, Array]:
        """Each block, once for each group: its parameters, and its levels' coefficients."""
        most = max(map(len, self.blocks))
        parameters, members = [], [np.empty((0, most), np.intp)]
        for block in self.blocks:
            own = np.column_stack([np.r_[self.positions[index]] for index in block])
            table = np.full((most, most), -1)
            for index, (i, j) in enumerate(self.pairs, len(self.components)):
                if i in block:
                    table[block.index(i), block.index(j)] = index
            for variances in np.unique(variance_of[own], axis=0):
                table[np.diag_indices(len(block))] = variances
                parameters.append(table.copy())
                chosen = own[(variance_of[own] == variances).all(axis=1)]
                members.append(np.pad(chosen, ((0, 0), (0, most - len(block))), mode="edge"))
        starts = np.cumsum([len(part) for part in members])
        return np.array(parameters, np.intp).reshape(-1, most, most), starts, np.vstack(members)


def level_labels(statistics: CellStatistics, columns: tuple[str, ...]) -> list[Label]:
    """Each domain's level of a domain type, or of a study or site among the origins."""
    if columns in statistics.effects.types:
        return statistics.effects.levels(statistics.domains, columns)
    place = {label: (value,) for name, label, value in statistics.origins if (name,) == columns}
    return [place.get(label, ("unknown", *label)) for label in statistics.domains]


def type_codes(statistics: CellStatistics) -> dict[tuple[str, ...], Array]:
    """For each domain type, every domain's level, numbered in order of appearance."""
    return {columns: _codes(statistics, columns) for columns in statistics.effects.types}


def origin_codes(statistics: CellStatistics) -> dict[tuple[str, ...], Array]:
    """The same for the studies and sites that are known but are no domain types."""
    names = dict.fromkeys(name for name, _, _ in statistics.origins)
    return {(name,): _codes(statistics, (name,)) for name in names}


def level_codes(statistics: CellStatistics) -> dict[tuple[str, ...], Array]:
    """Both of those."""
    return origin_codes(statistics) | type_codes(statistics)


def _codes(statistics: CellStatistics, columns: tuple[str, ...]) -> Array:
    seen: dict[object, int] = {}
    levels: Iterable[object]
    if columns in statistics.effects.types:
        levels = map(
            itemgetter(*map(statistics.effects.columns.index, columns)), statistics.domains
        )
    else:
        levels = level_labels(statistics, columns)
    return np.array([seen.setdefault(level, len(seen)) for level in levels])
