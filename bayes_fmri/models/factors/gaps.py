"""Filling missing training values from the other voxels of their row.

A mean would shrink the loadings, so that complete rows are over-read, and each subject's gaps
would show as factors of their own. The targets play no part, so left-out rows stay left out.
"""

from dataclasses import replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.algebra import leading_directions, sum_by
from bayes_fmri.models.factors.inputs import Table

_MOST_COMPONENTS = 40
# Each pass admits components down to this share of the last pass's strength.
_DESCENT = 0.8
_FINAL_PASSES = 6


def filled(table: Table, fallback: Array | None = None) -> Table:
    """Replace NaN. A domain that lacks a voxel altogether gets ``fallback`` or the others' mean."""
    if not table.has_gaps:
        return table
    missing, domain = np.isnan(table.rows), np.unique(table.domain, return_inverse=True)[1]
    rows = np.where(missing, 0, table.rows)
    counts, sums = (sum_by(domain, each, int(domain.max()) + 1) for each in (~missing, rows))
    if fallback is None:
        fallback = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    means = np.where(counts > 0, sums / np.maximum(counts, 1), fallback).astype(rows.dtype)
    rows -= means[domain]
    rows[missing] = 0
    present = np.maximum(counts.sum(axis=0), 1)
    sd = np.sqrt(np.einsum("iv,iv->v", rows, rows, dtype=float) / present)
    # A constant voxel's mean can be a rounding error away from its value.
    varying = sd > 1e-14 * np.abs(means).max(axis=0)
    rows /= np.where(varying, sd, np.inf)
    gappy = np.flatnonzero(missing.any(axis=0))
    missing = missing[:, gappy]
    fitted = _low_rank(rows, gappy, missing)
    # Without noise of its own, a voxel with many gaps would pass for a precise one.
    noise = np.sqrt(np.sum((rows[:, gappy] - fitted) ** 2, axis=0, where=~missing) / present[gappy])
    fitted += noise * np.random.default_rng(0).standard_normal(fitted.shape, rows.dtype)
    guess = fitted * (sd * varying)[gappy] + means[:, gappy][domain]
    rows[:] = table.rows
    rows[:, gappy] = np.where(missing, guess, rows[:, gappy])
    return replace(table, rows=rows, has_gaps=False)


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
