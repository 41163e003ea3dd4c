"""From a hierarchical model's statistics and design to the spatial solver's cells and terms."""

import numpy as np
from scipy.special import polygamma

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.design import Design
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.spatial.solver import Term


def grid_terms(design: Design, covariate_names: list[str]) -> list[Term]:
    """The terms, coarse to fine, with a row for each cell of the grid and then each slope.

    A row names a sum of effects: a cell's ``theta``, or a covariate's slope.
    """
    n_cells, n_slopes = len(design.levels), design.n_covariates

    def indicators(levels: Array) -> Array:
        return np.pad(np.eye(levels.max() + 1)[levels], ((0, n_slopes), (0, 0)))

    # What the classes share, such as a baseline, may be far larger and rougher than the rest.
    terms = [Term("mean", indicators(np.zeros(n_cells, int)), population=True)]
    if design.n_conditions > 1:
        conditions = np.arange(n_cells) % design.n_conditions
        terms.append(Term("condition", indicators(conditions), population=True))
    for slope, name in enumerate(covariate_names):
        column = np.arange(n_cells + n_slopes)[:, None] == n_cells + slope
        terms.append(Term(f"slope:{name}", column.astype(float), population=True))
    for index in np.argsort(design.sizes, kind="stable"):
        terms.append(Term(design.components[index].name, indicators(design.levels[:, index])))
    return terms


def observations(system: System, live: Array) -> tuple[Array, Array, Array, Array]:
    """The independent maps that hold all the information about the effects.

    These are the occupied cells' means and, with covariates, the regressions within cells.

    Returns
    -------
    rows : ndarray of shape (n_maps, n_cells + n_slopes)
        Each map's mean, as weights on the rows of `grid_terms`.
    maps : ndarray of shape (n_maps, n_live)
    counts : ndarray of shape (n_maps,)
    precision : ndarray of shape (n_live,)
        A further factor on the counts, where known standard errors differ between features.
    """
    equations = system.equations
    counts, precision, first = equations.counts[:, 0], np.ones(len(live)), 0
    if equations.counts.shape[1] > 1:
        table, first = equations.counts[:, live], live[0]
        counts, precision = table[:, 0], table.sum(axis=0) / table[:, 0].sum()
        if not np.allclose(table, np.outer(counts, precision), rtol=1e-6, atol=0):
            raise ValueError(_uneven(system))
    occupied = counts > 0
    n_slopes = system.design.n_covariates
    rows = np.hstack([np.eye(len(counts)), equations.covariate_means[:, :, first]])[occupied]
    maps, counts = equations.means[np.ix_(occupied, live)], counts[occupied]
    if n_slopes:
        products = equations.covariate_products
        spread, axes = np.linalg.eigh(products[:, :-1, live[0]])
        spread, axes = (part[..., spread > 1e-9 * counts.sum()] for part in (spread, axes))
        rows = np.vstack([rows, np.pad(axes.T, ((0, 0), (len(occupied), 0)))])
        maps = np.vstack([maps, (axes / spread).T @ products[:, -1, live] / precision])
        counts = np.append(counts, spread)
    return rows, maps, counts, precision


def class_marker(system: System, rows: Array) -> Array:
    """A matrix over the observed maps that acts alike on every domain's classes.

    Its eigenvalues tell the class contrasts apart, so where each domain has one count for all its
    classes the rotation can solve each contrast by itself.
    """
    n_domains, n_conditions = system.statistics.cell_counts.shape
    steps = np.diff(rows[:, : n_domains * n_conditions].reshape(len(rows), n_domains, -1), axis=2)
    return np.tensordot(steps, steps, ((1, 2), (1, 2)))


def residual_variance(system: System, live: Array) -> tuple[Array, float]:
    """Each live feature's unbiased variance within cells, and its degrees of freedom."""
    equations = system.equations
    counts = system.statistics.cell_counts  # Weighted, but they sum to the number of examples.
    freedom = np.round(counts.sum()) - np.count_nonzero(counts)
    squares = equations.squares.sum(axis=0)[live]
    if system.design.n_covariates:
        scatter, cross = (
            equations.covariate_products[:, :-1, live[0]],
            equations.covariate_products[:, -1, live],
        )
        slopes, _, rank, _ = np.linalg.lstsq(scatter, cross, rcond=1e-9)
        squares, freedom = squares - (slopes * cross).sum(axis=0), freedom - rank
    if system.statistics.n_weighted or freedom < 1 or not squares.max() > 0:
        return np.zeros(len(live)), 0.0
    return squares / freedom, float(freedom)


def moderate(variance: Array, unbiased: Array, freedom: float) -> Array:
    """Shrink estimated variances towards their common value, by the share that is sampling error.

    The shrinkage is the same for all, so variances that vary smoothly still do. Their overall size
    comes from ``unbiased``: thousands of features would take a bias of 1% for a rough effect.
    """
    logs, error = np.log(variance), float(polygamma(1, max(freedom, 1) / 2))
    kept = max(0.0, 1 - error / max(logs.var(), 1e-300))
    shrunk = np.exp(kept * (logs - logs.mean()))
    # The last factor allows for the shrunk values having followed part of that error.
    return np.asarray(shrunk * np.mean(unbiased / shrunk) * np.exp(kept * error))


def _uneven(system: System) -> str:
    if system.statistics.n_weighted:
        return (
            "With spatial=, sigma may vary by example or by feature, but not by both freely. "
            "Pass one sigma per example, such as the root mean square over its features."
        )
    return (
        "With spatial=, a feature must be present in every example or in none, but X has "
        "scattered missing values. Keep the complete ones: kept = ~np.isnan(X).any(axis=0), "
        "then fit X[:, kept] with spatial=graph.subgraph(kept)."
    )
