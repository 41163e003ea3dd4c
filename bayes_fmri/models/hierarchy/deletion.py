"""Deletion residuals, which take a trial or a person out of a noise model that was fitted to it."""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.protocols import Rows
from bayes_fmri.models.hierarchy.system import System


class Deletion(NamedTuple):
    """Residuals E and a matrix R with the scatter R'R, under the prior's typical variance ratios.

    Without the examples ``at`` of one unit, the scatter is exactly ``R'R - E[at]'E[at]``.
    """

    residuals: Array  # (n_examples, n_features) errors of the others' prediction, whitened
    root: Array
    freedom: float
    inflation: Array  # (n_examples,) the SD of such an error over the noise's
    units: Array  # (n_examples,) each one's unit, from zero

    @classmethod
    def of(cls, system: System, rows: Rows, units: Array | None = None) -> "Deletion":
        """Predict each unit from the others. By default each example is a unit."""
        design, n_rows = system.design, len(rows.values)
        levels = design.levels[rows.domains * design.n_conditions + rows.conditions]
        random = [np.eye(size)[own] for size, own in zip(design.sizes, levels.T, strict=True)]
        weight = 1 / rows.noise_factors.mean(axis=1, keepdims=True, where=~np.isnan(rows.values))
        fixed = np.eye(design.n_conditions)[rows.conditions], rows.covariates
        columns = weight * np.hstack([*random, *fixed])
        sizes = [*design.sizes, design.n_fixed]
        precision = np.repeat([*np.exp(-system.prior.location), 1e-8], sizes)
        fitting = np.linalg.solve(columns.T @ columns + np.diag(precision), columns.T)
        values = weight * (rows.values / rows.units - system.prior.centre)
        values = _without_gaps(values, columns, fitting)
        coefficients = fitting @ values
        residuals = values - columns @ coefficients
        root = np.vstack([residuals, np.sqrt(precision)[:, None] * coefficients])
        left = np.maximum(1 - np.vecdot(columns, fitting.T), 1e-12)
        white = residuals / np.sqrt(left)[:, None]
        for unit in [] if units is None else np.unique(units):
            at = units == unit
            own, axes = np.linalg.eigh(np.eye(at.sum()) - columns[at] @ fitting[:, at])
            own = np.maximum(own, 1e-12)
            white[at] = axes / np.sqrt(own) @ axes.T @ residuals[at]
            left[at] = np.exp(np.log(own).mean())
        units = np.arange(n_rows) if units is None else units
        return cls(white, root, max(n_rows - design.n_fixed, 2), left**-0.5, units)

    def noise_shift(self) -> Array:
        """Each feature's noise variance without each unit, over that with all."""
        total, sizes = (self.root**2).sum(axis=0), np.bincount(self.units)[:, None]
        shares = np.zeros((len(sizes), len(total)))
        np.add.at(shares, self.units, self.residuals**2 / np.where(total > 0, total, 1.0))
        usual = shares.sum(axis=0) * sizes / sizes.sum()
        return np.asarray(np.maximum(1 - shares, 1e-6) / np.maximum(1 - usual, 1e-6))


def _without_gaps(values: Array, columns: Array, fitting: Array) -> Array:
    """With each missing value at its prediction from the rest, where it moves no coefficient."""
    missing, filled = np.isnan(values), np.nan_to_num(values)
    for feature in np.flatnonzero(missing.any(axis=0) & ~missing.all(axis=0)):
        gaps = missing[:, feature]
        spare = np.eye(gaps.sum()) - columns[gaps] @ fitting[:, gaps]
        predicted = columns[gaps] @ (fitting @ filled[:, feature])
        filled[gaps, feature] = np.linalg.solve(spare, predicted)
    return np.asarray(filled)
