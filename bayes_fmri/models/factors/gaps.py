"""Missing training values.

Factors are sought in rows whose gaps are *filled* from the other voxels of their row, plus noise. A
mean would shrink the loadings, and each subject's gaps would show as factors of their own. Filled
values are no data, though, so the loadings are then fitted to *reweighted* rows: in a voxel with a
share p of its values, residuals are divided by p where present and are zero elsewhere (Robins,
Rotnitzky and Zhao 1994). That gives the estimates and errors of the present values alone, and 1 / p
times their noise variance. The targets play no part, so left-out rows stay left out.
"""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.algebra import leading_directions, sum_by

_MOST_COMPONENTS = 40
# Each pass admits components down to this share of the last pass's strength.
_DESCENT = 0.8
_FINAL_PASSES = 6


class Gaps(NamedTuple):
    """Complete rows, (n_rows, n_features), in two forms with the same domain means."""

    filled: Array
    reweighted: Array
    present: Array  # (n_features,) each voxel's share of values


def fill_gaps(values: Array, domain: Array, scales: Array) -> Gaps:
    """Complete rows in units of ``scales``. A domain that lacks a voxel gets the others' mean."""
    missing, units = np.isnan(values), scales.astype(values.dtype)[domain, None]
    rows = np.where(missing, 0, values / units)
    counts, sums = (sum_by(domain, each, len(scales)) for each in (~missing, rows))
    present = np.maximum(counts.sum(axis=0), 1)
    means = np.where(counts > 0, sums / np.maximum(counts, 1), sums.sum(axis=0) / present)
    means = means.astype(rows.dtype)
    rows -= means[domain]
    rows[missing] = 0
    sd = np.sqrt(np.einsum("iv,iv->v", rows, rows, dtype=float) / present)
    # A constant voxel's mean can be a rounding error away from its value.
    sd[sd <= 1e-14 * np.abs(means).max(axis=0)] = 0
    rows /= np.where(sd, sd, np.inf)
    gappy, shares = np.flatnonzero(missing.any(axis=0)), present / len(rows)
    missing, counts = missing[:, gappy], np.maximum(counts[:, gappy], 1)
    fitted = _low_rank(rows, gappy, missing)
    residual = np.where(missing, 0, rows[:, gappy] - fitted)
    fitted += (sum_by(domain, residual, len(scales)) / counts)[domain]
    residual = np.where(missing, 0, rows[:, gappy] - fitted)
    noise = np.random.default_rng(0).standard_normal(fitted.shape, rows.dtype) * missing
    noise *= np.sqrt(np.square(residual).sum(axis=0) / present[gappy])
    noise -= (sum_by(domain, noise, len(scales)) / np.bincount(domain)[:, None])[domain]
    found = Gaps(values.copy(), values.copy(), shares)
    for complete, rest in zip(found, (residual + noise, residual / shares[gappy]), strict=False):
        complete[:, gappy] = ((fitted + rest) * sd[gappy] + means[:, gappy][domain]) * units
    return found


def _low_rank(rows: Array, gappy: Array, missing: Array) -> Array:
    """Return the part of the ``gappy`` columns that components above the noise explain.

    ``rows`` are standardised, and their gaps are filled along the way. Strong components go first:
    once those are filled in, the ones that only the gaps made are gone.
    """
    basis = leading_directions(rows, _MOST_COMPONENTS)
    edge, least, passes = np.sqrt(rows.shape).sum() ** 2, np.inf, _FINAL_PASSES
    while True:
        loadings = basis.T @ rows
        values, vectors = np.linalg.eigh(loadings @ loadings.T)
        least = max(_DESCENT * min(least, values[-1]), edge)
        kept = vectors[:, values > least]
        own = kept.T @ loadings[:, gappy]
        # James-Stein shrinkage, or the gaps would confirm a voxel's chance loadings.
        own *= 1 - len(own) / np.maximum(np.square(own).sum(axis=0), max(len(own), 1))
        fitted = basis @ kept @ own
        passes -= least == edge
        if not passes or not kept.size:
            return np.asarray(fitted)
        rows[:, gappy] = np.where(missing, fitted, rows[:, gappy])
        basis = np.linalg.qr(rows @ loadings.T)[0]
