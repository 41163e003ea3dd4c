"""Mergeable sufficient statistics: all that a hierarchical model keeps of its examples."""

import hashlib
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.data.domains import (
    Effects,
    Label,
    Origin,
    check_origins,
    match_domains,
)
from bayes_fmri.data.features import refuse_infinity
from bayes_fmri.data.labels import check_spelling
from bayes_fmri.data.roles import PLACES, role_of
from bayes_fmri.models.hierarchy.batch import ROW, Batch, group_rows, map_columns, take_features
from bayes_fmri.models.hierarchy.covariates import CovariateBasis, CovariateMoments
from bayes_fmri.models.hierarchy.formula import Formula
from bayes_fmri.models.hierarchy.moments import (
    add_moments,
    complete_moments,
    pool_moments,
    weighted_moments,
)


class ResidualSummary(Protocol):
    """What a model keeps of the residuals beyond their squares, such as a spatial spectrum."""

    def plus(self, other: Any, gaps: Array) -> Self:
        """Both batches together; ``gaps`` holds each shared cell's scaled change of mean."""


class Pooled(NamedTuple):
    """Per-feature totals over cells."""

    count: Array  # type: ignore[assignment]
    mean: Array
    total_squares: Array
    within_squares: Array
    n_cells: Array


@dataclass(frozen=True)
class CellStatistics:
    """Count, mean and sum of squares of every feature in every cell.

    A cell is one condition in one domain. The grid is full: an empty cell is all zeros.

    Attributes
    ----------
    effects : Effects
    domains : list of tuple
        Sorted labels, one value per ``effects.columns``.
    conditions : ndarray of shape (n_conditions,)
    counts : ndarray of shape (n_domains, n_conditions, 1 or n_features)
        Examples present; per feature only where values are missing.
    means, squares : ndarray of shape (n_domains, n_conditions, n_features)
        Cell means, and sums of squares about them.
    covariates : CovariateMoments or None
    n_weighted : int
        How many examples came with standard errors: all or none. ``counts`` sums their precisions.
    origins : tuple of (column, domain, value)
        Each domain's study or site, where that was given but ``effects`` was not.
    feature_names, space : optional
        What the features were, so that different ones are never merged.
    bands : ResidualSummary or None
        With ``spatial=``, the spatial spectrum of the residuals.
    formula : Formula or None
    finer : CellStatistics or None
        The same examples by run or by row, where those are the independent units and no domains.

    Examples
    --------
    >>> from bayes_fmri.models import HierarchicalGNB
    >>> X, y = np.arange(8.0).reshape(4, 2), [0, 1, 0, 1]
    >>> parts = [HierarchicalGNB().summarize(X, y, domains=[name] * 4) for name in "ab"]
    >>> CellStatistics.merge(parts).cell_counts.tolist()
    [[2.0, 2.0], [2.0, 2.0]]
    """

    effects: Effects
    domains: list[Label]
    conditions: Array
    counts: Array
    means: Array
    squares: Array
    covariates: CovariateMoments | None = None
    n_weighted: int = 0
    feature_names: Array | None = None
    space: object = None
    origins: tuple[Origin, ...] = ()
    bands: ResidualSummary | None = None
    formula: Formula | None = None
    finer: "CellStatistics | None" = None

    @classmethod
    def from_batch(
        cls, batch: Batch, rows: Array | None = None, n_jobs: int | None = None
    ) -> "CellStatistics":
        """Summarise ``batch``, or only its ``rows``, in one pass."""
        grid = (len(batch.domains.labels), len(batch.conditions))
        n_cells, n_features = grid[0] * grid[1], batch.values.shape[1]
        if n_cells * n_features > 2**27:
            require_memory(
                32 * n_cells * n_features,
                f"A model of {grid[0]} domains x {grid[1]} classes x {n_features} features",
                "Select fewer features or, where each subject gives one example, make the site "
                "the domain.",
            )
        order, starts = group_rows(batch.cells if rows is None else batch.cells[rows], n_cells)
        order = order if rows is None else rows[order]
        means, squares = np.empty((n_cells, n_features)), np.empty((n_cells, n_features))
        sizes = (starts[1:] - starts[:-1]).astype(float)[:, None]

        def summarize_block(values: Array, first: int, block: slice) -> tuple[slice, Array | None]:
            job, weights = (values, first, (order, starts), (means, squares), block), batch.weights
            if weights is None and complete_moments(*job):
                return block, None
            if weights is not None:
                weights = np.broadcast_to(weights, batch.values.shape)[:, block].copy()
            own_counts, finite = weighted_moments(*job, weights)
            if not finite:
                refuse_infinity(batch.values)
                raise ValueError("The input has values too large to square. Rescale it.")
            return block, None if (own_counts == sizes).all() else own_counts

        counts = sizes.copy()
        for block, own_counts in map_columns(summarize_block, batch.values, n_jobs):
            if own_counts is not None:
                if counts.shape[1] < n_features:
                    counts = np.repeat(counts, n_features, axis=1)
                counts[:, block] = own_counts
        covariates = None
        if batch.covariate_keys:
            cell_rows = np.split(order, starts[1:-1])
            covariates = CovariateMoments.from_batch(batch, cell_rows, counts, means)
        return cls(
            batch.domains.effects,
            batch.domains.labels,
            batch.conditions,
            counts.reshape(*grid, -1),
            means.reshape(*grid, -1),
            squares.reshape(*grid, -1),
            covariates,
            n_weighted=0 if batch.weights is None else len(order),
            formula=batch.formula,
        )

    @classmethod
    def merge(cls, parts: Iterable["CellStatistics"]) -> "CellStatistics":
        """The statistics of all the parts' examples together. Labels match by value."""
        parts = list(parts)
        if not parts:
            raise ValueError("There are no statistics to merge.")
        first = parts[0]
        domains, conditions = first.domains, set(first.conditions.tolist())
        for part in parts[1:]:
            first._check_mergeable(part)
            match_domains(first.effects, domains, part.domains)
            check_spelling(conditions, part.conditions.tolist(), "class", strict=False)
            domains = list(dict.fromkeys(domains + part.domains))
            conditions.update(part.conditions.tolist())
        domains = sorted(domains)
        classes = np.unique(np.concatenate([part.conditions for part in parts]))
        grid, n_features = (len(domains), len(classes)), first.n_features
        width = max(part.counts.shape[2] for part in parts)
        covariates = None
        if first.covariates is not None:
            names = [name for name, _ in first.covariates.keys]
            seen = {key for part in parts if part.covariates for key in part.covariates.keys}
            keys = sorted(seen, key=lambda key: (names.index(key[0]), key[1]))
            covariates = CovariateMoments.zeros(keys, grid[0] * grid[1], width, n_features)
        merged = replace(
            first,
            domains=domains,
            conditions=classes,
            counts=np.zeros((*grid, width)),
            means=np.zeros((*grid, n_features)),
            squares=np.zeros((*grid, n_features)),
            covariates=covariates,
            origins=check_origins(origin for part in parts for origin in part.origins),
            n_weighted=sum(part.n_weighted for part in parts),
            finer=_merge_finer(parts, len(domains)),
        )
        bands = first.bands
        for part in parts:
            if bands is not None and part.bands is not None and part is not first:
                bands = bands.plus(part.bands, merged._gaps(part))
            merged._add(part, 1.0)
        return replace(merged, bands=bands)

    @property
    def n_features(self) -> int:
        """The number of features."""
        return int(self.means.shape[2])

    @property
    def cell_counts(self) -> Array:
        """Examples per (domain, condition), in the best covered feature."""
        return np.asarray(self.counts.max(axis=2))

    def basis(self, strict: bool = False) -> CovariateBasis:
        """The columns of the fixed slopes. If ``strict``, one that is not identified is refused."""
        return CovariateBasis.from_moments(self.covariates, self.counts, strict, self.formula)

    def flat(self) -> tuple[Array, Array, Array]:
        """Views of the counts, means and squares with one row per cell."""
        n_cells = len(self.domains) * len(self.conditions)
        return (
            self.counts.reshape(n_cells, -1),
            self.means.reshape(n_cells, -1),
            self.squares.reshape(n_cells, -1),
        )

    @cached_property
    def pooled(self) -> Pooled:
        """Totals over all cells."""
        return Pooled(*pool_moments(*self.flat()))

    def fingerprint(self) -> str:
        """A digest that is the same for the same examples in any order.

        Its first half, from plain sums over features, is all that format-1 files hold. The second
        weighs features unequally, since shares, ranks and counts often have the same sum.
        """
        digest, halves = hashlib.sha256(repr((self.domains, self.conditions.tolist())).encode()), ""
        arrays = self.counts, self.means, self.squares
        plain = [array.sum(axis=2) for array in arrays]
        weighted = [array @ (2 + np.sin(np.arange(array.shape[2]))) for array in arrays]
        for sums in (plain, weighted):
            for mantissas, exponents in map(np.frexp, sums):
                digest.update(mantissas.round(9).tobytes() + exponents.tobytes())
            halves += digest.hexdigest()
        return halves

    def select(
        self, features: slice | Array = slice(None), conditions: slice | Array = slice(None)
    ) -> "CellStatistics":
        """Some features and conditions."""
        covariates, names = self.covariates, self.feature_names
        if covariates is not None:
            cells = np.arange(len(covariates.means)).reshape(self.means.shape[:2])
            covariates = covariates.select(cells[:, conditions].ravel(), features)
        counts, means, squares = (
            np.ascontiguousarray(take_features(array[:, conditions], features))
            for array in (self.counts, self.means, self.squares)
        )
        return replace(
            self,
            conditions=self.conditions[conditions],
            counts=counts,
            means=means,
            squares=squares,
            covariates=covariates,
            feature_names=None if names is None else names[features],
            bands=self.bands if means.shape[2] == self.n_features else None,
            finer=None,
        )

    def relabelled(self, effects: Effects, domains: list[Label]) -> "CellStatistics":
        """The same cells under other labels. Their totals are not summed again."""
        other = copy(self)
        vars(other).update(effects=effects, domains=domains)
        return other

    def occupied(self) -> "CellStatistics":
        """Without the domains that have no examples."""
        kept = self.counts.any(axis=(1, 2))
        if kept.all():
            return self
        cells = np.repeat(kept, len(self.conditions))
        return replace(
            self,
            domains=list(compress(self.domains, kept)),
            counts=self.counts[kept],
            means=self.means[kept],
            squares=self.squares[kept],
            covariates=self.covariates and self.covariates.select(cells, slice(None)),
        )

    def scaled(self, weights: Array, units: Array) -> "CellStatistics":
        """With examples reweighted and values divided by ``units``.

        Both broadcast against (n_domains, 1 or n_features). A weight of zero empties a domain.
        """
        shape = (len(self.domains), 1)
        weights, units = weights * np.ones(shape), units * np.ones(shape)
        covariates = self.covariates
        if covariates is not None:
            per_cell = (np.repeat(a, len(self.conditions), axis=0) for a in (weights, units))
            covariates = covariates.scaled(*per_cell)
        return replace(
            self,
            counts=self.counts * weights[:, None],
            means=self.means * ((weights > 0) / units)[:, None],
            squares=self.squares * (weights / units**2)[:, None],
            covariates=covariates,
        )

    def without(self, examples: "CellStatistics", domains: Array) -> "CellStatistics":
        """On the same grid, less the domains marked true and some ``examples`` of the others."""
        left = self.scaled(1.0 - domains[:, None], np.ones((1, 1)))
        left._add(examples, -1.0)
        return left

    def with_empty(self, domains: list[Label]) -> "CellStatistics":
        """With further domains that have no examples, appended after the present ones."""

        def pad(array: Array, rows: int) -> Array:
            return np.concatenate([array, np.zeros((rows, *array.shape[1:]))])

        covariates = self.covariates
        if covariates is not None:
            arrays = (covariates.means, covariates.scatter, covariates.cross)
            n_cells = len(domains) * len(self.conditions)
            covariates = CovariateMoments(covariates.keys, *(pad(a, n_cells) for a in arrays))
        return replace(
            self,
            domains=self.domains + domains,
            counts=pad(self.counts, len(domains)),
            means=pad(self.means, len(domains)),
            squares=pad(self.squares, len(domains)),
            covariates=covariates,
        )

    def _cells_of(self, part: "CellStatistics") -> Array:
        domains = np.arange(len(self.domains))
        if part.domains is not self.domains:
            domains = match_domains(self.effects, self.domains, part.domains)
        conditions = np.searchsorted(self.conditions, part.conditions)
        return np.ravel(domains[:, None] * len(self.conditions) + conditions)

    def _gaps(self, part: "CellStatistics") -> Array:
        """The residual map that each shared cell gains when ``part`` is added."""
        cells, (counts, means, _), (added, their_means, _) = (
            self._cells_of(part),
            self.flat(),
            part.flat(),
        )
        shared = counts[cells].any(axis=1) & added.any(axis=1)
        counts, added = counts[cells[shared]], added[shared]
        weights = np.sqrt(counts * added / np.maximum(counts + added, 1e-300))
        return np.asarray(weights * (means[cells[shared]] - their_means[shared]))

    def _add(self, part: "CellStatistics", sign: float) -> None:
        cells, ours, theirs = self._cells_of(part), self.flat(), part.flat()
        if self.covariates is not None and part.covariates is not None:
            counts = (ours[0][cells], sign * theirs[0])
            self.covariates.add(cells, part.covariates, counts, theirs[1] - ours[1][cells])
        add_moments(*ours, cells, theirs, sign)

    def _check_mergeable(self, other: "CellStatistics") -> None:
        def kinds(part: "CellStatistics") -> set[tuple[str, bool]]:
            keys = part.covariates.keys if part.covariates else []
            return {(name, level is None) for name, level in keys}

        named = self.feature_names is not None and other.feature_names is not None
        differences = {
            "domain types": self.effects != other.effects,
            "numbers of features": self.n_features != other.n_features,
            "feature names": named
            and not np.array_equal(np.asarray(self.feature_names), np.asarray(other.feature_names)),
            "masks or preprocessing": self.space is not None
            and other.space is not None
            and self.space != other.space,
            "spatial= settings": (self.bands is None) != (other.bands is None),
            "formulas, or the rows that their transforms learnt from,": self.formula
            != other.formula,
            "covariates": kinds(self) != kinds(other),
            "noise (sigma= is given for only one)": bool(self.n_weighted) != bool(other.n_weighted),
        }
        for what, differs in differences.items():
            if differs:
                raise ValueError(f"These examples cannot be combined: their {what} differ.")


def _merge_finer(parts: list[CellStatistics], n_domains: int) -> CellStatistics | None:
    """Rows are numbered on. Runs are the units only while all are one person's."""
    finer = [part.finer for part in parts if part.finer]
    if len(finer) < len(parts) or len({part.effects for part in finer}) > 1:
        return None
    is_by_row = finer[0].effects.columns[-1] == ROW
    places = all(role_of(name) in PLACES for name in parts[0].effects.columns)
    if n_domains > 1 and not (is_by_row and places):
        return None
    if is_by_row:
        starts = np.cumsum([0, *(len(part.domains) for part in finer)]).tolist()
        finer = [
            replace(part, domains=[(*label[:-1], label[-1] + start) for label in part.domains])
            for part, start in zip(finer, starts, strict=False)
        ]
    return CellStatistics.merge(finer)
