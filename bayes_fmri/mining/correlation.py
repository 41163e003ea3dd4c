"""Dense correlation matrices: of a whole scan, and the median of one window."""

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.scans import Scans, ScansLike, as_scans


def above_diagonal(matrix: Array) -> Array:
    """The entries above the diagonal, in the order of ``np.triu_indices``."""
    columns = np.arange(len(matrix))
    return matrix[columns[:, None] < columns]


def unit_columns(values: Array) -> Array:
    """Centre and scale along axis -2. A flat or incomplete column becomes NaN."""
    values = np.asarray(values, dtype=np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        centred = values - values.mean(axis=-2, keepdims=True)
        norms = np.linalg.norm(centred, axis=-2, keepdims=True)
        return np.where(np.ptp(values, axis=-2, keepdims=True) > 0, centred / norms, np.nan)


def median_correlation(window: Array) -> float:
    """The median r over the pairs that have one in a (time, regions) window."""
    units = unit_columns(window)
    units = units[:, ~np.isnan(units[0])]
    return float(np.median(above_diagonal(units.T @ units))) if units.shape[1] > 1 else np.nan


def whole_scan_correlations(scans: Scans, scan: int) -> Array:
    """Each pair's r over the uncensored volumes that both regions have; shape (pairs,)."""
    values = scans[scan][~scans.censor[scan]].astype(np.float64)
    present = np.isfinite(values)
    if len(values) > 2 and present.all():
        units = unit_columns(values)
        return np.clip(above_diagonal(units.T @ units), -1, 1)

    # Shifting by one of a column's own values makes a flat column exactly zero.
    shift = values[present.argmax(axis=0), np.arange(scans.n_regions)] if len(values) else 0
    with np.errstate(invalid="ignore", divide="ignore"):
        shifted, weights = np.where(present, values - shift, 0), present.astype(np.float64)
        counts, sums, squares = weights.T @ weights, shifted.T @ weights, (shifted**2).T @ weights
        spreads = squares - sums**2 / counts
        spreads[(spreads <= 1e-12 * squares) | (counts < 3)] = np.nan
        matrix = (shifted.T @ shifted - sums * sums.T / counts) / np.sqrt(spreads * spreads.T)
    return np.clip(above_diagonal(matrix), -1, 1)


def mean_correlations(scans: Scans) -> Array:
    """Each pair's whole-scan r, averaged over the scans that have one, weighted by length."""
    total = weight = np.zeros(scans.n_regions * (scans.n_regions - 1) // 2)
    for scan, censor in enumerate(scans.censor):
        correlations, volumes = whole_scan_correlations(scans, scan), (~censor).sum()
        total = total + volumes * np.nan_to_num(correlations)
        weight = weight + volumes * ~np.isnan(correlations)
    return total / np.where(weight > 0, weight, np.nan)


def static_correlation(scans: ScansLike) -> pd.DataFrame:
    """The whole-series correlation of each pair of regions: what ``max_static_corr`` filters on.

    Parameters
    ----------
    scans : Scans, a (time, regions) array, or a list of them

    Returns
    -------
    DataFrame of shape (n_regions, n_regions)
        The mean over scans, weighted by their uncensored volumes.
    """
    scans = as_scans(scans)
    matrix = np.eye(scans.n_regions)
    upper = np.triu_indices(scans.n_regions, 1)
    matrix[upper] = matrix.T[upper] = mean_correlations(scans)
    return pd.DataFrame(matrix, index=list(scans.regions), columns=list(scans.regions))
