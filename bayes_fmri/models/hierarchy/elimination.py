"""Sparse LDL' elimination of the normal equations, for a block of features at once.

In units of the noise variance, the coefficients u of one feature have the precision
``A = Z'WZ + P``, where P is ``diag(1 / ratio)`` unless some are correlated. Its factors give
``log det A``, the solution and the penalised residual sum of squares.

Every array's last axis runs over features, which is the axis that
vectorises. Where features share their counts and ratios they share A too: that axis then has
length one, and each feature costs only its right-hand side.
"""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.models.hierarchy.correlated import add_correlations
from bayes_fmri.models.hierarchy.design import Pattern


class Equations(NamedTuple):
    """The data and priors of every feature. A last axis of one is shared by all features."""

    counts: Array  # (n_cells, 1 or n_features)
    means: Array  # (n_cells, n_features)
    squares: Array  # (n_cells, n_features)
    covariate_means: Array  # (n_cells, n_covariates, 1 or n_features), standardised
    covariate_products: Array  # (n_covariates, n_covariates + 1, n_features), within cells
    slope_means: Array  # (n_cells, n_slopes, 1 or n_features) what the random slopes multiply
    slope_scatter: Array  # (n_cells, n_slopes, n_slopes + n_covariates, 1 or n_features)
    slope_cross: Array  # (n_cells, n_slopes, n_features); both are sums of products within cells
    centre: Array  # (n_features,) prior mean of the class means
    fixed_precision: Array  # (n_features,) prior precision of class means and slopes
    noise_df: Array  # (n_features,) prior degrees of freedom; infinite if the noise is known
    noise_squares: Array  # (n_features,) prior sum of squares, or the known variance
    scales: Array  # (n_random or 0, n_features) what multiplies each coefficient's prior SD


class Normal(NamedTuple):
    """The normal equations of a block of features."""

    matrix: Array  # (n_entries, 1 or width) Z'WZ
    sums: Array  # (n_coefficients, width) Z'Wy
    squares: Array  # (width,) y'Wy
    df: Array  # (width,) of the noise's posterior
    noise_squares: Array  # (width,) as in Equations


def assemble(pattern: Pattern, equations: Equations, start: int, stop: int) -> Normal:
    """The normal equations of a span of features."""
    span, width = slice(start, stop), stop - start
    lanes = span if equations.counts.shape[1] > 1 else slice(1)
    columns = equations.slope_means[..., lanes], equations.covariate_means[..., lanes]
    values = np.concatenate(columns, axis=1)
    normal = Normal(
        np.zeros((len(pattern.rows), values.shape[2])),
        np.zeros((len(pattern.components), width)),
        np.zeros(width),
        equations.noise_df[span].copy(),
        equations.noise_squares[span].copy(),
    )
    cells = equations.counts, equations.means, equations.squares, equations.centre
    _add_cells(pattern, cells, np.ascontiguousarray(values), start, normal)
    if values.shape[1]:
        _add_within_cells(pattern, equations, start, normal)
    if len(scales := equations.scales[:, span]):  # The kernels solve for coefficient / scale.
        normal.sums[: len(scales)] *= scales
        return normal._replace(matrix=stretch_entries(pattern, scales, normal.matrix))
    return normal


def stretch_entries(pattern: Pattern, scales: Array, entries: Array) -> Array:
    """A matrix on the pattern, with its rows and its columns multiplied by their scales."""
    if not len(scales):
        return entries
    every = np.ones((len(pattern.components), scales.shape[1]))
    every[: len(scales)] = scales
    stretched = every.repeat(np.diff(pattern.starts), axis=0)
    stretched *= every[pattern.rows]
    stretched *= entries
    return stretched


@kernel(fastmath=REORDER)
def _add_cells(
    pattern: Pattern, cells: tuple[Array, ...], values: Array, start: int, out: Normal
) -> None:
    """Add each cell's mean. ``values`` holds the means of its slopes' and covariates' columns."""
    (counts, means, within, centre), (matrix, sums, squares, df, _) = cells, out
    slots, terms, lanes, width = pattern.slots, pattern.terms, matrix.shape[1], len(squares)
    first, n_terms, centre = start if counts.shape[1] > 1 else 0, terms.shape[1], centre[start:]
    term, total = np.empty((n_terms, lanes)), np.empty((1, width))
    for cell in range(len(slots)):
        weight, mean, square = counts[cell, first:], means[cell, start:], within[cell, start:]
        shared = weight[0]
        if lanes == 1 and shared == 0:
            continue
        for f in range(width):
            count, gap = weight[f] if lanes > 1 else shared, mean[f] - centre[f]
            total[0, f] = -count * gap
            squares[f] += square[f] + count * gap * gap
            df[f] += count
        for a in range(n_terms):
            value = pattern.values[a]
            for f in range(lanes):
                term[a, f] = values[cell, value, f] if value >= 0 else 1.0
            _subtract(sums, terms[cell, a], term, a, total, len(total) - 1)
            for b in range(a + 1):
                slot = slots[cell, b, a]
                for f in range(lanes):
                    matrix[slot, f] += weight[f] * term[a, f] * term[b, f]


@kernel(fastmath=REORDER)
def _add_within_cells(pattern: Pattern, equations: Equations, start: int, out: Normal) -> None:
    """Add how the slopes' and covariates' columns vary about their cells' means."""
    slots, terms, matrix, sums = pattern.slots, pattern.terms, out.matrix, out.sums
    products, lanes, width = equations.covariate_products, matrix.shape[1], sums.shape[1]
    first, n_terms = start if equations.counts.shape[1] > 1 else 0, terms.shape[1]
    n_covariates = len(products)
    n_indicators = n_terms - n_covariates
    for cell in range(len(slots)):
        for a in range(n_indicators):
            slope, column = pattern.values[a], terms[cell, a]
            if slope < 0:
                continue
            for f in range(width):
                sums[column, f] += equations.slope_cross[cell, slope, start + f]
            for b in range(a, n_terms):
                slot, other = slots[cell, a, b], pattern.values[b]
                for f in range(lanes if other >= 0 else 0):
                    matrix[slot, f] += equations.slope_scatter[cell, slope, other, first + f]
    for p in range(n_covariates):
        for f in range(width):
            sums[len(sums) - n_covariates + p, f] += products[p, n_covariates, start + f]
        for q in range(p, n_covariates):
            slot = slots[0, n_indicators + p, n_indicators + q]
            for f in range(lanes):
                matrix[slot, f] += products[p, q, start + f]


@kernel(fastmath=REORDER)
def precisions(log_ratios: Array, fixed_precision: Array) -> Array:
    """``exp(-parameter)``, which for a log ratio is a precision; that of the fixed effects last."""
    precision = np.empty((len(log_ratios) + 1, len(fixed_precision)))
    for f in range(len(fixed_precision)):
        for component in range(len(log_ratios)):
            precision[component, f] = np.exp(-log_ratios[component, f])
        precision[len(log_ratios), f] = fixed_precision[f]
    return precision


@kernel(fastmath=REORDER)
def factorize(pattern: Pattern, matrix: Array, precision: Array) -> tuple[Array, Array]:
    """L with 1 / D on its diagonal, and ``log det A`` less that of the prior precision."""
    starts, rows, width = pattern.starts, pattern.rows, max(matrix.shape[1], precision.shape[1])
    factor, precision = widen(matrix, width), widen(precision, width)
    ratio, log_det = np.empty(precision.shape), np.empty(width)
    product, scaled = np.empty(width), np.empty(width)
    for f in range(width):
        log_det[f], product[f] = 0.0, 1.0
        for component in range(len(ratio)):
            ratio[component, f] = 1.0 / precision[component, f]
    add_correlations(pattern.blocks, factor, precision, log_det)
    n_columns = len(pattern.components)
    for column in range(n_columns):
        diagonal, stop, component = starts[column], starts[column + 1], pattern.components[column]
        large = False
        for f in range(width):
            pivot = max(factor[diagonal, f], 0.0) + precision[component, f]
            factor[diagonal, f] = 1.0 / pivot
            product[f] *= pivot * ratio[component, f]
            large |= product[f] > 1e200
        # Logarithms are slow, so take them only at the end, or before the product overflows.
        if large or column == n_columns - 1:
            for f in range(width):
                log_det[f] += np.log(product[f])
                product[f] = 1.0
        for a in range(diagonal + 1, stop):
            target = starts[rows[a]]
            for f in range(width):
                scaled[f] = factor[a, f] * factor[diagonal, f]
                factor[target, f] -= scaled[f] * factor[a, f]
                factor[a, f] = scaled[f]
            for b in range(a + 1, stop):
                while rows[target] != rows[b]:
                    target += 1
                for f in range(width):
                    factor[target, f] -= scaled[f] * factor[b, f]
    return factor, log_det


@kernel(fastmath=REORDER)
def eliminate(pattern: Pattern, factor: Array, normal: Normal) -> tuple[Array, Array]:
    """``(L D)^-1 Z'Wy``, and the penalised residual sum of squares."""
    starts, rows = pattern.starts, pattern.rows
    width, is_shared = len(normal.squares), factor.shape[1] == 1
    sums, residual = widen(normal.sums, width), np.empty(width)
    for f in range(width):
        residual[f] = normal.squares[f]
    for column in range(len(sums)):
        diagonal = starts[column]
        for a in range(diagonal + 1, starts[column + 1]):
            _subtract(sums, rows[a], factor, a, sums, column)
        shared = factor[diagonal, 0]
        for f in range(width):
            scaled = sums[column, f] * (shared if is_shared else factor[diagonal, f])
            residual[f] = max(residual[f] - scaled * sums[column, f], 0.0)
            sums[column, f] = scaled
    return sums, residual


@kernel(fastmath=REORDER, _nrt=False)
def substitute(pattern: Pattern, factor: Array, coefficients: Array) -> None:
    """Turn what ``eliminate`` returned into the posterior mean, in place.

    Adding noise of variance 1 / D first gives a posterior draw instead.
    """
    starts, rows = pattern.starts, pattern.rows
    for column in range(len(coefficients) - 1, -1, -1):
        for a in range(starts[column] + 1, starts[column + 1]):
            _subtract(coefficients, column, factor, a, coefficients, rows[a])


@kernel(fastmath=REORDER)
def invert(pattern: Pattern, factor: Array) -> None:
    """Overwrite ``factor`` with A's inverse on its pattern (Takahashi's recursion)."""
    starts, rows, width = pattern.starts, pattern.rows, factor.shape[1]
    inverse = np.empty((len(starts), width))
    for column in range(len(pattern.components) - 1, -1, -1):
        diagonal, stop = starts[column], starts[column + 1]
        first = diagonal + 1
        for a in range(first, stop):
            source = starts[rows[a]]
            for f in range(width):
                inverse[a - first, f] = -factor[a, f] * factor[source, f]
        for a in range(first, stop):
            source = starts[rows[a]]
            for b in range(a + 1, stop):
                while rows[source] != rows[b]:
                    source += 1
                for f in range(width):
                    inverse[a - first, f] -= factor[b, f] * factor[source, f]
                for f in range(width):
                    inverse[b - first, f] -= factor[a, f] * factor[source, f]
        for a in range(first, stop):
            for f in range(width):
                factor[diagonal, f] -= factor[a, f] * inverse[a - first, f]
                factor[a, f] = inverse[a - first, f]


@kernel(fastmath=REORDER)
def log_evidence(normal: Normal, log_det: Array, residual: Array) -> tuple[Array, Array]:
    """The log likelihood of the ratios, and the noise variance's mode given them.

    The noise variance is integrated out; maximising over its logarithm gives the same function.
    """
    evidence, noise = np.empty(len(residual)), np.empty(len(residual))
    for f in range(len(residual)):
        prior, df = normal.noise_squares[f], normal.df[f]
        noise[f] = prior if np.isinf(df) else (prior + residual[f]) / df
        misfit = residual[f] / prior if np.isinf(df) else df * np.log(noise[f])
        evidence[f] = -0.5 * (log_det[min(f, len(log_det) - 1)] + misfit)
    return evidence, noise


@kernel(fastmath=REORDER)
def condition(
    pattern: Pattern, normal: Normal, precision: Array
) -> tuple[Array, Array, Array, Array]:
    """Given the ratios: the coefficients, A's inverse on its pattern, and ``log_evidence``."""
    factor, log_det = factorize(pattern, normal.matrix, precision)
    coefficients, residual = eliminate(pattern, factor, normal)
    evidence, noise = log_evidence(normal, log_det, residual)
    substitute(pattern, factor, coefficients)
    invert(pattern, factor)
    return coefficients, factor, evidence, noise


@kernel(fastmath=REORDER)
def widen(array: Array, width: int) -> Array:
    """A copy with ``width`` columns, of an array that has that many or one."""
    wide = np.empty((len(array), width))
    is_shared = array.shape[1] == 1
    for row in range(len(array)):
        shared = array[row, 0]
        for f in range(width):
            wide[row, f] = shared if is_shared else array[row, f]
    return wide


@kernel(fastmath=REORDER, forceinline=True, _nrt=False)
def _subtract(target: Array, i: int, weights: Array, j: int, source: Array, k: int) -> None:
    """``target[i] -= weights[j] * source[k]``, where ``weights`` may have one column for all."""
    if weights.shape[1] == 1:
        weight = weights[j, 0]
        for f in range(target.shape[1]):
            target[i, f] -= weight * source[k, f]
    else:
        for f in range(target.shape[1]):
            target[i, f] -= weights[j, f] * source[k, f]
