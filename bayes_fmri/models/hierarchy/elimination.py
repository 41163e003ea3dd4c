"""Sparse LDL' elimination of the normal equations, for a block of features at once.

In units of the noise variance, the coefficients u of one feature have the precision
``A = Z'WZ + diag(1 / ratio)``. The data y are appended to Z as a last column, so one
factorisation gives ``log det A``, the solution (the last row of L) and the penalised residual sum
of squares (the last pivot). Every array's last axis runs over features, which is the axis that
vectorises; each feature has its own counts and variances.
"""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.models.hierarchy.design import Pattern

# Features solved side by side: enough to fill the vector units, few enough to stay in cache.
LANES = 128


class Equations(NamedTuple):
    """The data and priors of every feature. A last axis of one is shared by all features."""

    counts: Array  # (n_cells, 1 or n_features)
    means: Array  # (n_cells, n_features)
    squares: Array  # (n_cells, n_features)
    covariate_means: Array  # (n_cells, n_covariates, 1 or n_features), standardised
    covariate_products: Array  # (n_covariates, n_covariates + 1, n_features), within cells
    centre: Array  # (n_features,) prior mean of the class means
    fixed_precision: Array  # (n_features,) prior precision of class means and slopes
    noise_df: Array  # (n_features,) prior degrees of freedom; infinite if the noise is known
    noise_squares: Array  # (n_features,) prior sum of squares, or the known variance


@kernel(fastmath=REORDER)
def assemble(pattern: Pattern, equations: Equations, features: Array) -> tuple[Array, Array]:
    """Return ``[Z y]' W [Z y]`` by entry, and the noise's posterior degrees of freedom."""
    slots, counts, covariate_means = pattern.slots, equations.counts, equations.covariate_means
    means, squares = equations.means, equations.squares
    width, n_terms, n_covariates = len(features), slots.shape[1], covariate_means.shape[1]
    first_covariate = n_terms - 1 - n_covariates
    normal = np.zeros((len(pattern.rows), width))
    term, weight = np.ones((n_terms, width)), np.empty(width)
    centre, df = np.empty(width), np.empty(width)
    for f in range(width):
        centre[f], df[f] = equations.centre[features[f]], equations.noise_df[features[f]]
    for cell in range(len(slots)):
        if counts.shape[1] == 1 and counts[cell, 0] == 0:
            continue
        for f in range(width):
            feature = np.uintp(features[f])
            weight[f] = counts[cell, feature] if counts.shape[1] > 1 else counts[cell, 0]
            term[n_terms - 1, f] = means[cell, feature] - centre[f]
            normal[len(normal) - 1, f] += squares[cell, feature]
            df[f] += weight[f]
        for p in range(n_covariates):
            for f in range(width):
                column = min(features[f], covariate_means.shape[2] - 1)
                term[first_covariate + p, f] = covariate_means[cell, p, column]
        for a in range(n_terms):
            for b in range(a, n_terms):
                slot = slots[cell, a, b]
                for f in range(width):
                    normal[slot, f] += weight[f] * term[a, f] * term[b, f]
    for p in range(n_covariates):
        for q in range(p, n_covariates + 1):
            slot = slots[0, first_covariate + p, first_covariate + q]
            for f in range(width):
                normal[slot, f] += equations.covariate_products[p, q, features[f]]
    return normal, df


@kernel()
def precisions(equations: Equations, features: Array, log_ratios: Array) -> Array:
    """Prior precisions per component, with that of the fixed effects last."""
    precision = np.empty((len(log_ratios) + 1, len(features)))
    for f in range(len(features)):
        for component in range(len(log_ratios)):
            precision[component, f] = np.exp(-log_ratios[component, f])
        precision[len(log_ratios), f] = equations.fixed_precision[features[f]]
    return precision


@kernel(fastmath=REORDER)
def factorize(pattern: Pattern, factor: Array, precision: Array) -> Array:
    """Overwrite the normal equations with L, 1 / D on its diagonal, and the residual squares last.

    Returns ``log det A`` less the log determinant of the prior precision.
    """
    starts, rows, width = pattern.starts, pattern.rows, factor.shape[1]
    ratio = 1.0 / precision
    log_det, product, scaled = np.zeros(width), np.ones(width), np.empty(width)
    for column, component in enumerate(pattern.components):
        diagonal, stop = starts[column], starts[column + 1]
        large = False
        for f in range(width):
            pivot = max(factor[diagonal, f], 0.0) + precision[component, f]
            factor[diagonal, f] = 1.0 / pivot
            product[f] *= pivot * ratio[component, f]
            large |= product[f] > 1e200
        if large:  # Logarithms are slow, so take them only before the product overflows.
            for f in range(width):
                log_det[f] += np.log(product[f])
                product[f] = 1.0
        for a in range(diagonal + 1, stop):
            for f in range(width):
                scaled[f] = factor[a, f] * factor[diagonal, f]
            target = starts[rows[a]]
            for b in range(a, stop):
                while rows[target] != rows[b]:
                    target += 1
                for f in range(width):
                    factor[target, f] -= scaled[f] * factor[b, f]
            for f in range(width):
                factor[a, f] = scaled[f]
    for f in range(width):
        log_det[f] += np.log(product[f])
        factor[len(factor) - 1, f] = max(factor[len(factor) - 1, f], 0.0)
    return log_det


@kernel(fastmath=REORDER)
def substitute(pattern: Pattern, factor: Array, coefficients: Array) -> None:
    """Overwrite ``coefficients``, which holds zeros or noise of variance 1 / D, with a solution.

    Zeros give the posterior mean, and noise a posterior draw.
    """
    starts, rows = pattern.starts, pattern.rows
    for column in range(len(coefficients) - 1, -1, -1):
        data = starts[column + 1] - 1
        for f in range(factor.shape[1]):
            coefficients[column, f] += factor[data, f]
        for a in range(starts[column] + 1, data):
            row = rows[a]
            for f in range(factor.shape[1]):
                coefficients[column, f] -= factor[a, f] * coefficients[row, f]


@kernel(fastmath=REORDER)
def invert(pattern: Pattern, factor: Array) -> None:
    """Overwrite ``factor`` with A's inverse on its pattern (Takahashi's recursion)."""
    starts, rows, width = pattern.starts, pattern.rows, factor.shape[1]
    longest = 0
    for column in range(len(starts) - 1):
        longest = max(longest, starts[column + 1] - starts[column])
    inverse = np.empty((longest, width))
    for column in range(len(pattern.components) - 1, -1, -1):
        diagonal, data = starts[column], starts[column + 1] - 1
        first = diagonal + 1
        for a in range(first, data):
            source = starts[rows[a]]
            for f in range(width):
                inverse[a - first, f] = -factor[a, f] * factor[source, f]
        for a in range(first, data):
            source = starts[rows[a]]
            for b in range(a + 1, data):
                while rows[source] != rows[b]:
                    source += 1
                for f in range(width):
                    inverse[a - first, f] -= factor[b, f] * factor[source, f]
                for f in range(width):
                    inverse[b - first, f] -= factor[a, f] * factor[source, f]
        for a in range(first, data):
            for f in range(width):
                factor[diagonal, f] -= factor[a, f] * inverse[a - first, f]
            for f in range(width):
                factor[a, f] = inverse[a - first, f]


@kernel()
def log_evidence(
    equations: Equations, features: Array, df: Array, log_det: Array, residual: Array
) -> tuple[Array, Array]:
    """The log likelihood of the ratios, and the noise variance's mode given them.

    The noise variance is integrated out; maximising over its logarithm gives the same function.
    """
    evidence, noise = np.empty(len(features)), np.empty(len(features))
    for f in range(len(features)):
        prior = equations.noise_squares[features[f]]
        if np.isinf(df[f]):
            noise[f] = prior
            evidence[f] = -0.5 * (log_det[f] + residual[f] / prior)
        else:
            noise[f] = (prior + residual[f]) / df[f]
            evidence[f] = -0.5 * (log_det[f] + df[f] * np.log(noise[f]))
    return evidence, noise
