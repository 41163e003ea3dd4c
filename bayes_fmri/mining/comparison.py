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

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.kernels import blocks, map_threads
from bayes_fmri.data.arguments import check_choice, check_count
from bayes_fmri.data.labels import combine
from bayes_fmri.inference.clusters import Neighbours, corrected_p
from bayes_fmri.inference.skew import hall_shift
from bayes_fmri.mining.cohort import Cohort, column_dot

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


def _fit(cohort: Cohort, values: Array, n_jobs: int | None) -> tuple[Array, Array]:
    """Residuals of unit length, and each column's slope, T, rows and degrees of freedom."""
    residuals, found = np.empty(values.shape, np.float32), np.empty((4, values.shape[1]))

    def fill(columns: Array) -> None:
        present = _present(part := values[:, columns])
        left, freedom = cohort.residuals(part, present)
        outcome = np.broadcast_to(cohort.residuals(cohort.outcome[:, None], present)[0], left.shape)
        products = outcome * left
        with np.errstate(invalid="ignore", divide="ignore"):
            found[0, columns] = products.sum(axis=0) / column_dot(outcome, outcome)
            found[1, columns] = products.sum(axis=0) / np.sqrt(column_dot(products, products))
        found[2, columns], found[3, columns] = present.sum(axis=0), freedom - 1
        residuals[:, columns] = left / np.sqrt(column_dot(left, left)).clip(1e-150)

    map_threads(fill, _alike(values, np.zeros(values.shape[1], np.intp)), n_jobs)
    return residuals, found


def _squares(
    cohort: Cohort, values: Array, residuals: Array, kinds: Array, n_jobs: int | None
) -> Array:
    """Squared residuals of a fit that weighs rows by their precision in each kind."""
    squares, parts = residuals**2, _alike(values, kinds)
    sums = np.full((2, kinds.max(initial=0) + 1, len(values)), float(_PRIOR_MEASURES))
    for columns in parts:
        own = squares[:, columns]
        present = ~np.isnan(values[:, columns]) & own.any(axis=0)
        sums[:, kinds[columns[0]]] += present.sum(axis=1), own @ present.sum(axis=0, dtype="f")

    def fill(columns: Array) -> None:
        weights, present = np.divide(*sums[:, kinds[columns[0]]]), _present(values[:, columns])
        squares[:, columns] = cohort.residuals(residuals[:, columns], present, weights)[0] ** 2

    map_threads(fill, parts, n_jobs)
    return squares


def adjusted_slopes(cohort: Cohort, values: Array, n_jobs: int | None) -> Array:
    """The adjusted difference between the levels, or the slope, of each column."""
    return np.asarray(_fit(cohort, values, n_jobs)[1][0])


@one_blas_thread()
def permutation_test(
    cohort: Cohort, values: Array, edges: Array, kinds: Array, correction: Correction
) -> dict[str, Array]:
    """Test the columns of pooled ``values``, which are (n, 2) ``edges`` of some ``kinds``."""
    residuals, (slopes, own, n_rows, freedom) = _fit(cohort, values, correction.n_jobs)
    rng = np.random.default_rng(correction.random_state)
    outcome = cohort.residuals(cohort.outcome[:, None])[0][:, 0]
    draws = cohort.shuffled(outcome, correction.n_permutations, rng)
    outcomes = cohort.residuals(np.column_stack([outcome, draws]))[0]
    outcomes = np.ascontiguousarray(outcomes.T / np.abs(outcome).max(), np.float32)
    squares = _squares(cohort, values, residuals, kinds, correction.n_jobs)
    graph, is_nbs = Neighbours.from_edges(edges), correction.control == "nbs"
    plain = residuals**2 if is_nbs else squares  # A network's edges are those of the table's t.
    shares = (kinds[:, None] == np.arange(kinds.max(initial=0) + 1)) * squares.any(axis=0)[:, None]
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
    columns = {"difference" if cohort.levels else "slope": slopes, "t": as_t(own)}
    if is_nbs:
        columns["network"] = correction.networks(as_t(statistics(slice(1), plain)[0]), graph)
    observed, ways = next(evidence(slice(1))), maxima.reshape(-1, correction.n_permutations)
    return columns | {"p_corrected": np.max([corrected_p(observed, way) for way in ways], axis=0)}


def ranked_table(
    cohort: Cohort, columns: dict[str, Array], regions: Sequence[Hashable]
) -> pd.DataFrame:
    """The results, with the strongest evidence first."""
    order = np.lexsort((-np.abs(columns["t"]), columns["p_corrected"]))
    table = pd.DataFrame({name: values[order] for name, values in columns.items()}, copy=False)
    if "network" in table:
        table["network"] = pd.factorize(table["network"].where(table["network"] > 0))[0] + 1
    table.attrs = {"n_regions": len(regions), "regions": tuple(regions), "paired": cohort.paired}
    table.attrs["design"] = repr(cohort.design)
    return table


def _alike(values: Array, kinds: Array) -> list[Array]:
    """Blocks of columns of one kind, which all lack some value or all lack none."""
    codes, size = combine(kinds, np.isnan(values.sum(axis=0))), _CELLS_AT_ONCE // len(values)
    sets = (np.flatnonzero(codes == code) for code in np.unique(codes))
    return [own[part] for own in sets for part in blocks(len(own), size)]


def _present(values: Array) -> Array:
    """Where there are values; one column for all if none is missing, which shares their fit."""
    present = ~np.isnan(values)
    return present[:, :1] if present.all() else present
