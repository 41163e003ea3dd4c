"""From a hierarchical model's statistics and design to the spatial solver's cells and terms."""

import numpy as np
import pandas as pd
from scipy.special import polygamma

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.graph import Graph
from bayes_fmri.data.parcels import Parcels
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


def moderate(variance: Array, freedom: float) -> Array:
    """Shrink estimated variances towards their common value, by the share that is sampling error.

    The shrinkage is the same for all, so variances that vary smoothly still do.
    """
    logs = np.log(variance)
    kept = max(0.0, 1 - float(polygamma(1, max(freedom, 1) / 2)) / max(logs.var(), 1e-300))
    shrunk = np.exp(kept * (logs - logs.mean()))
    return np.asarray(shrunk * np.mean(variance / shrunk))


def check_order(structure: Graph | Parcels, names: Array | None) -> None:
    """Refuse columns whose names show that they are not the graph's nodes in order."""
    graph = structure.graph if isinstance(structure, Parcels) else structure
    if names is None:
        return
    labels = pd.Series(names, dtype=str).str.replace(r"^.*__", "", regex=True)
    if labels.str.fullmatch(r"\d+_\d+_\d+").all() and graph and graph.voxels is not None:
        expected = ["{}_{}_{}".format(*voxel) for voxel in graph.voxels.tolist()]
    elif set(labels) == {f"x{column}" for column in range(len(labels))}:
        # scikit-learn's names for the columns of an array that a transformer has reordered.
        expected = [f"x{column}" for column in range(len(labels))]
    else:
        return
    if (wrong := np.flatnonzero(labels != expected)).size:
        raise ValueError(
            f"Column {wrong[0]} of X is {labels[wrong[0]]!r}, but that node of the spatial graph is "
            f"{expected[wrong[0]]!r}. The columns were reordered or come from another mask: "
            "restore their order, or pass spatial=graph.subgraph(order)."
        )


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
