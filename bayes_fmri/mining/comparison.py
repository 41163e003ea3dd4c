"""A permutation test of one outcome against many measures of connectivity.

With u the outcome and e a measure, both less their fit on blocks and covariates, the statistic is

    T = sum(u e) / sqrt(sum(u^2 e^2)).

Each person brings their own variance to the denominator, so T is close to standard normal also when
one group's scans are shorter or noisier. For p-values the denominator's e is taken about a fit that
weighs people by their precision, since a plain fit absorbs the errors of a small, noisy group.

The support of a short scan is skewed as well, which gives T a long tail that no permutation has.
Hall's (1992) cubic takes that out:

    T + k T^2 / 3 + k^2 T^3 / 27 + k / 6,    k = sum(u^3 m3) / sum(u^2 m2)^1.5,

where m2 and m3 are a person's moments over all measures of one kind.
"""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.kernels import blocks, map_threads
from bayes_fmri.data.arguments import check_choice, check_count
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.domains import Effects
from bayes_fmri.data.groupings import Target
from bayes_fmri.data.labels import combine, is_nested, require
from bayes_fmri.data.roles import PLACES, named, role_of
from bayes_fmri.inference.clusters import Neighbours, corrected_p
from bayes_fmri.inference.skew import hall_shift

# Edges join into one giant cluster at low heights, so heights weigh more than among voxels.
_TFCE_HEIGHT_POWER = 3.0
_PERMUTATIONS_AT_ONCE = 125
_CELLS_AT_ONCE = 2**17
_PRIOR_MEASURES = 4  # How many measures of average variance a person's own is pooled with.


@dataclass(frozen=True)
class Correction:
    """How the family-wise error is controlled; the fields are arguments of ``compare_networks``."""

    control: str
    edge_threshold: float
    n_permutations: int
    random_state: Seed
    n_jobs: int | None

    def __post_init__(self) -> None:
        check_choice("control", self.control, ("fwe", "tfce", "nbs"))
        check_count("n_permutations", self.n_permutations, 1)
        if not self.edge_threshold > 0:
            raise ValueError(f"edge_threshold is a positive t, not {self.edge_threshold!r}.")

    def networks(self, t: Array, graph: Neighbours) -> Array:
        """A positive number for each network of edges of one sign beyond the threshold, else 0."""
        above, below = (graph.clusters(side > self.edge_threshold) for side in (t, -t))
        return np.asarray(above + (below + len(t)) * (below > 0))

    def scores(self, t: Array, unskewed: Array, graph: Neighbours) -> Array:
        """Each edge's evidence from the edges of its own sign that regions join it to."""
        if self.control == "tfce":
            sides = (graph.tfce(s, height_power=_TFCE_HEIGHT_POWER) for s in (unskewed, -unskewed))
            return np.asarray(sum(sides))
        networks = self.networks(t, graph)
        counted = (networks > 0) & (np.abs(unskewed) > self.edge_threshold)
        return np.bincount(networks, counted)[networks]


@dataclass(frozen=True)
class Who:
    """Which columns name people and sites; the fields are arguments of ``compare_networks``."""

    person: str | None
    within: str | None
    effects: str | None

    def labels(self, metadata: pd.DataFrame, by: str, covariates: list[str]) -> pd.DataFrame:
        """Each scan's ``subject``, ``site`` and other groupings; a ``scanner`` is its own place.

        People who were scanned at the same set of places have one ``site``.
        """
        given = {"subject": self.person, "site": None if self.within == "site" else self.within}
        table = metadata.assign(**{k: require(metadata, n) for k, n in given.items() if n})
        effects = self.effects or ("subject" if self.person and not self.within else None)
        ids = [*named(table, "subject")[:1], *(Effects.parse(effects).columns if effects else ())]
        places = named(table, *PLACES)
        known = {name: require(table, name) for name in [*ids, *places]}
        known = known if ids else known | {"subject": np.arange(len(table))}
        design = StudyDesign.read(domains=known, effects=effects)
        places = ["site"] if given["site"] else [n for n in places if self.within and n != by]
        people, own = design.subjects, design.codes(*places)
        visited = np.zeros((people.max() + 1, own.max() + 1), bool)
        visited[people, own] = True
        sites = np.unique(visited, axis=0, return_inverse=True)[1].ravel()[people]
        taken = {by, *covariates, *ids, *given.values()}
        others = [name for name in table if name not in taken and role_of(name) is None]
        return table[others].assign(subject=people, site=sites, scanner=own)


@dataclass(frozen=True)
class Comparison:
    """A row for each person or, if they are ``paired``, for each person and outcome."""

    pooling: sparse.csr_array  # (rows, scans) ones
    outcome: Array  # (rows,) numbers, or 1 for the first of ``levels`` and 0 for the second
    levels: list[Hashable]  # Empty if the outcome is continuous.
    covariates: Array  # (rows, columns)
    design: StudyDesign  # Of the rows.
    strata: Array  # (rows,) the blocks within which the design permutes
    paired: bool

    @classmethod
    def read(
        cls, metadata: pd.DataFrame, usable: Array, by: str, levels: list[Hashable],
        covariates: str | Sequence[str], who: Who,
    ) -> Self:  # fmt: skip
        """Find the design of the ``usable`` scans."""
        names = [covariates] if isinstance(covariates, str) else list(covariates)
        table, scans = metadata[usable], np.flatnonzero(usable)
        for name in names:
            if missing := pd.isna(require(table, name)).sum():
                raise ValueError(
                    f"The covariate {name!r} is missing for {missing} scans. Leave them out, or "
                    "fill in their values."
                )
        outcome = (table[by] == levels[0] if levels else table[by]).to_numpy(float)
        labels = who.labels(table, by, names)
        people, places = labels["subject"].to_numpy(), labels.pop("scanner").to_numpy()
        kept = ~_constant_in(people, outcome)
        paired = not Target(outcome, True).hardly_varies_within(people)
        # A few people who were measured again do not make a number one that varies within people.
        paired &= bool(levels) or 2 * len(set(people[kept])) > people.max()
        rows = combine(people, pd.factorize(outcome)[0]) if paired else people
        if paired and not kept.all():
            warnings.warn(
                f"{len(set(people[~kept]))} of {people.max() + 1} people have only one value of "
                f"{by!r} and are left out.",
                stacklevel=3,
            )
            usable = np.isin(np.arange(len(usable)), scans[kept])
            return cls.read(metadata, usable, by, levels, names, who)

        pooling = sparse.csr_array(
            (np.ones(len(rows)), (rows, scans)), (rows.max() + 1, len(usable))
        )
        average = pooling[:, scans] / pooling.sum(axis=1)[:, None]
        numbers = pd.get_dummies(table[names].infer_objects()) if names else table[[]]
        first = np.unique(rows, return_index=True)[1]
        outcome = outcome[first] if paired else np.round(average @ outcome, 12)
        # What a person has throughout, such as a family, may also tie people together.
        lasting = [name for name in labels if is_nested(people, pd.factorize(labels[name])[0])]
        labels = labels[lasting].iloc[first].reset_index(drop=True)
        design = StudyDesign.read(
            y=Target(outcome, True) if not levels else outcome > 0.5,
            domains=labels.assign(run=labels.index) if paired else labels,
            effects="subject",
        )
        strata = combine(np.zeros(len(first), np.intp), *(one.codes for one in design.blocks))
        # Blocks cannot hold a place that changes within a person, so it is adjusted for.
        changing = np.unique(places[~_constant_in(people, places)])
        adjusted = average @ np.hstack([numbers.to_numpy(float), places[:, None] == changing])
        comparison = cls(pooling, outcome, levels, adjusted, design, strata, bool(paired))
        comparison._check(by, names)
        return comparison

    def _check(self, by: str, covariates: list[str]) -> None:
        if _constant_in(self.strata, self.outcome).all():
            names = [one.name for one in self.design.blocks]
            raise ValueError(
                f"{by!r} does not vary within {' and '.join(names) or 'these scans'}, so their "
                "effects cannot be told apart. Pass within=None to compare them regardless."
            )
        left, freedom = self._residuals(self.outcome[:, None])
        if freedom[0] < 2:
            raise ValueError(f"There are too few people to test {by!r}.")
        if not left.any():
            raise ValueError(
                f"Sites and the covariates {covariates} leave nothing of {by!r} to test."
            )

    def pool(self, values: Array, weights: Array) -> Array:
        """Each row's weighted mean of (scans, columns) ``values``; NaN where it has none."""
        if self.pooling.nnz == len(self.outcome):
            return np.asarray(values[self.pooling.indices])
        weighted = (self.pooling * weights).astype(values.dtype)
        with np.errstate(invalid="ignore"):
            return np.asarray(weighted @ np.nan_to_num(values) / (weighted @ ~np.isnan(values)))

    def means(self, values: Array) -> dict[str, Array]:
        """The mean of pooled ``values`` at each level, or over all rows."""
        sets = {f"mean_{level}": self.outcome == 1 - at for at, level in enumerate(self.levels)}
        sets = sets or {"mean": np.ones(len(values), bool)}
        rows, present = np.array([*sets.values()], values.dtype), ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            means = rows @ np.where(present, values, 0) / (rows @ present)
        return dict(zip(sets, means.astype(np.float64), strict=True))

    def _residuals(
        self, values: Array, present: Array | None = None, weights: Array | None = None
    ) -> tuple[Array, Array]:
        """Columns less their fit on strata and covariates, and the degrees of freedom left.

        Each column is fitted on the rows where it is ``present``, and is 0 in the others.
        """
        present = np.ones((len(values), 1), bool) if present is None else present
        weights = np.ones(len(values)) if weights is None else weights
        strata = sparse.csr_array((weights, (self.strata, np.arange(len(values)))))
        counts = strata @ present
        basis: list[Array] = []

        def without_fit(columns: Array) -> Array:
            columns = np.where(present, columns, np.float64(0))
            size = _dot(columns, columns)
            columns -= (strata @ columns / counts.clip(1e-150))[self.strata] * present
            for unit in basis:
                columns -= unit * _dot(unit * weights[:, None], columns)
            return columns * (_dot(columns, columns) > 1e-20 * size)

        for covariate in self.covariates.T:
            left = without_fit(covariate[:, None])
            basis.append(left / np.sqrt(weights @ left**2).clip(1e-150))
        freedom = (counts - 1).clip(0).sum(axis=0) - sum(unit.any(axis=0) for unit in basis)
        return without_fit(values), freedom

    def _fit(self, values: Array, n_jobs: int | None) -> tuple[Array, Array]:
        """Residuals of unit length, and each column's slope, T, rows and degrees of freedom."""
        residuals, found = np.empty(values.shape, np.float32), np.empty((4, values.shape[1]))

        def fill(columns: Array) -> None:
            present = _present(part := values[:, columns])
            left, freedom = self._residuals(part, present)
            outcome = np.broadcast_to(
                self._residuals(self.outcome[:, None], present)[0], left.shape
            )
            products = outcome * left
            with np.errstate(invalid="ignore", divide="ignore"):
                found[0, columns] = products.sum(axis=0) / _dot(outcome, outcome)
                found[1, columns] = products.sum(axis=0) / np.sqrt(_dot(products, products))
            found[2, columns], found[3, columns] = present.sum(axis=0), freedom - 1
            residuals[:, columns] = left / np.sqrt(_dot(left, left)).clip(1e-150)

        map_threads(fill, _alike(values, np.zeros(values.shape[1], np.intp)), n_jobs)
        return residuals, found

    def _squares(self, values: Array, residuals: Array, kinds: Array, n_jobs: int | None) -> Array:
        """Squared residuals of a fit that weighs rows by their precision in each kind."""
        squares, parts = residuals**2, _alike(values, kinds)
        sums = np.full((2, kinds.max(initial=0) + 1, len(values)), float(_PRIOR_MEASURES))
        for columns in parts:
            own = squares[:, columns]
            present = ~np.isnan(values[:, columns]) & own.any(axis=0)
            sums[:, kinds[columns[0]]] += present.sum(axis=1), own @ present.sum(axis=0, dtype="f")

        def fill(columns: Array) -> None:
            weights, present = np.divide(*sums[:, kinds[columns[0]]]), _present(values[:, columns])
            squares[:, columns] = self._residuals(residuals[:, columns], present, weights)[0] ** 2

        map_threads(fill, parts, n_jobs)
        return squares

    def slopes(self, values: Array, n_jobs: int | None) -> Array:
        """The adjusted difference between the levels, or the slope, of each column."""
        return np.asarray(self._fit(values, n_jobs)[1][0])

    def _shuffled(self, outcome: Array, rng: np.random.Generator) -> Array:
        """People's slopes differ, so beyond two rows each, whole people change sign instead."""
        people = self.design.subjects
        if 1 < people.max() + 1 < len(people) / 2:
            return np.asarray(outcome * rng.choice([-1, 1], people.max() + 1)[people])
        return np.asarray(outcome[self.design.permutation(rng)])

    @one_blas_thread()
    def test(
        self, values: Array, edges: Array, kinds: Array, correction: Correction
    ) -> dict[str, Array]:
        """Test the columns of pooled ``values``, which are (n, 2) ``edges`` of some ``kinds``."""
        residuals, (slopes, own, n_rows, freedom) = self._fit(values, correction.n_jobs)
        rng = np.random.default_rng(correction.random_state)
        outcome = self._residuals(self.outcome[:, None])[0][:, 0]
        draws = [self._shuffled(outcome, rng) for _ in range(correction.n_permutations)]
        outcomes = self._residuals(np.column_stack([outcome, *draws]))[0]
        outcomes = np.ascontiguousarray(outcomes.T / np.abs(outcome).max(), np.float32)
        squares = self._squares(values, residuals, kinds, correction.n_jobs)
        graph, is_nbs = Neighbours.from_edges(edges), correction.control == "nbs"
        plain = residuals**2 if is_nbs else squares  # A network's edges are those of the table's t.
        shares = (kinds[:, None] == np.arange(kinds.max(initial=0) + 1)) * squares.any(axis=0)[
            :, None
        ]
        shares = (shares / shares.sum(axis=0).clip(1)).astype(np.float32)
        spreads = outcomes**2 @ (squares @ shares)
        skews = outcomes**3 @ (squares * residuals @ shares) / spreads.clip(1e-20) ** 1.5

        def as_t(statistic: Array) -> Array:
            # For two equal groups, and for pairs, this is exactly Student's t.
            left = (n_rows - statistic**2).clip(1e-6)
            return np.asarray(statistic * np.sqrt(freedom.clip(0) / left))

        def statistics(draws: slice, squares: Array) -> Array:
            scale = outcomes[draws] ** 2 @ squares + np.float32(1e-12)
            return np.asarray(np.divide(outcomes[draws] @ residuals, np.sqrt(scale, scale), scale))

        def evidence(draws: slice) -> Iterator[Array]:
            rows = statistics(draws, squares)
            joining = statistics(draws, plain) if is_nbs else rows
            for row, joins, skew in zip(rows, joining, skews[draws], strict=True):
                shift = hall_shift(row, skew[kinds]) * (row != 0)
                if correction.control == "fwe":
                    yield abs(row + shift)
                else:
                    yield correction.scores(as_t(joins), as_t(row) + shift, graph)

        def largest(draws: slice) -> list[float]:
            return [row.max(initial=0) for row in evidence(draws)]

        batches = blocks(len(outcomes), _PERMUTATIONS_AT_ONCE)
        maxima = np.concatenate(map_threads(largest, batches, correction.n_jobs))[1:]
        columns = {"difference" if self.levels else "slope": slopes, "t": as_t(own)}
        if is_nbs:
            columns["network"] = correction.networks(as_t(statistics(slice(1), plain)[0]), graph)
        return columns | {"p_corrected": corrected_p(next(evidence(slice(1))), maxima)}

    def table(self, columns: dict[str, Array], regions: Sequence[Hashable]) -> pd.DataFrame:
        """The results, with the strongest evidence first."""
        order = np.lexsort((-np.abs(columns["t"]), columns["p_corrected"]))
        table = pd.DataFrame({name: values[order] for name, values in columns.items()}, copy=False)
        if "network" in table:
            table["network"] = pd.factorize(table["network"].where(table["network"] > 0))[0] + 1
        table.attrs = {"n_regions": len(regions), "regions": tuple(regions), "paired": self.paired}
        table.attrs["design"] = repr(self.design)
        return table


def read_outcome(
    metadata: pd.DataFrame, by: str, levels: Sequence[Hashable] | None
) -> tuple[list[Hashable], Array]:
    """The two levels compared, or none for numbers, and which scans have an outcome."""
    require(metadata, by)
    values = metadata[by].infer_objects()
    labels = values.dropna().unique().tolist()
    if levels is None and len(labels) > 2 and values.dtype.kind in "iuf":
        return [], np.isfinite(values.to_numpy(float, na_value=np.nan))
    present = sorted(labels, key=lambda label: (isinstance(label, str), label))
    chosen = present if levels is None else list(levels)
    if len(chosen) != 2 or len(set(chosen) & set(present)) != 2:
        raise ValueError(f"levels must name two of the labels in {by!r}, which are {present[:10]}.")
    return chosen, values.isin(chosen).to_numpy()


def _alike(values: Array, kinds: Array) -> list[Array]:
    """Blocks of columns of one kind, which all lack some value or all lack none."""
    codes, size = combine(kinds, np.isnan(values.sum(axis=0))), _CELLS_AT_ONCE // len(values)
    sets = (np.flatnonzero(codes == code) for code in np.unique(codes))
    return [own[part] for own in sets for part in blocks(len(own), size)]


def _present(values: Array) -> Array:
    """Where there are values; one column for all if none is missing, which shares their fit."""
    present = ~np.isnan(values)
    return present[:, :1] if present.all() else present


def _constant_in(groups: Array, values: Array) -> Array:
    """For each row, whether all of its group have one value."""
    return np.asarray(pd.Series(values).groupby(groups).transform("nunique") == 1)


def _dot(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("i...,i...->...", first, second))
