"""Kernels that find the most probable variance ratios, and the means that follow from them."""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.models.hierarchy.design import Pattern
from bayes_fmri.models.hierarchy.elimination import (
    Equations,
    Normal,
    eliminate,
    factorize,
    invert,
    log_evidence,
    precisions,
    substitute,
    widen,
)

# Beyond these log ratios a component is all or nothing, and float64 pivots lose their digits.
LOWEST, HIGHEST = -30.0, 25.0
_LONGEST_STEP = 2.5


class Search(NamedTuple):
    """A search for the maximum of ``evidence + slope x - precision (x - location)^2 / 2``."""

    location: Array  # (n_components,) also the starting point
    precision: Array  # (n_components,)
    slope: float
    tolerance: float  # on the squared distance to the mode, in posterior SDs
    most_steps: int


@kernel(fastmath=REORDER)
def score(pattern: Pattern, normal: Normal, precision: Array) -> tuple[Array, Array, Array]:
    """The log evidence, its gradient in the log ratios, and a lower bound on their information.

    With C the inverse of A, the gradient for a component is half the sum over its coefficients of
    ``(u^2 / noise + C) / ratio - 1``.
    """
    factor, log_det = factorize(pattern, normal.matrix, precision)
    coefficients, residual = eliminate(pattern, factor, normal)
    evidence, noise = log_evidence(normal, log_det, residual)
    substitute(pattern, factor, coefficients)
    invert(pattern, factor)
    size, lanes, width = len(precision) - 1, factor.shape[1], len(noise)
    precision, gradient = widen(precision, width), np.zeros((size, width))
    levels, information = np.zeros((size, lanes)), np.zeros((size, lanes))
    for column, component in enumerate(pattern.components):
        if component < size:
            diagonal = pattern.starts[column]
            for f in range(lanes):
                learnt = 1.0 - factor[diagonal, f] * precision[component, f]
                levels[component, f] += learnt
                information[component, f] += 0.5 * learnt * learnt
            for f in range(width):
                gradient[component, f] += coefficients[column, f] ** 2
    levels = widen(levels, width)
    for i in range(size):
        for f in range(width):
            gradient[i, f] = 0.5 * (gradient[i, f] * precision[i, f] / noise[f] - levels[i, f])
    return evidence, gradient, widen(information, width)


@kernel()
def _update_curvature(inverse: Array, f: int, step: Array, change: Array, image: Array) -> None:
    """The BFGS update of feature f's inverse Hessian; ``change`` is the gradient's decrease."""
    size, along, bend = len(step), 0.0, 0.0
    for i in range(size):
        image[i] = 0.0
        for j in range(size):
            image[i] += inverse[f, i, j] * change[j]
        along += step[i, f] * change[i]
        bend += image[i] * change[i]
    for i in range(size):
        for j in range(size):
            if along > 0:
                mixed = step[i, f] * image[j] + image[i] * step[j, f]
                inverse[f, i, j] += ((1 + bend / along) * step[i, f] * step[j, f] - mixed) / along
            else:  # Still steepening: take longer steps.
                inverse[f, i, j] *= 2.0


@kernel()
def climb(
    pattern: Pattern, normal: Normal, search: Search, fixed_precision: Array, shared: float
) -> tuple[Array, Array, int]:
    """BFGS for all features in step. Returns log ratios, inverse Hessians and failures.

    Each entry of ``fixed_precision`` has its own ratios, so a single one serves all features.
    The first step uses ``shared`` in its place, and so takes one factorisation. A feature that has
    converged stays put, so its result does not depend on its neighbours.
    """
    size, lanes = len(search.location), len(fixed_precision)
    trial = widen(search.location.reshape(size, 1), lanes)
    point, slope, step = trial.copy(), np.zeros((size, lanes)), np.zeros((size, lanes))
    height, inverse = np.full(lanes, -np.inf), np.zeros((lanes, size, size))
    change, image = np.empty(size), np.empty(size)
    moving, scored = np.full(lanes, size > 0), np.arange(lanes)
    n_moving = lanes if size else 0
    for iteration in range(search.most_steps):
        if n_moving == 0:
            break
        if n_moving < 0.7 * len(scored):
            kept = np.flatnonzero(moving[scored])
            normal, scored = _take(normal, kept), scored[kept]
        if iteration == 0:
            precision = precisions(trial, np.full(1, shared))
        else:
            precision = precisions(_columns(trial, scored), fixed_precision[scored])
        value, gradient, information = score(pattern, normal, precision)
        for at in range(len(scored), len(value)):
            value[0] += value[at]
            for i in range(size):
                gradient[i, 0] += gradient[i, at]
                information[i, 0] += information[i, at]
        for at in range(len(scored)):
            f = int(scored[at])
            if not moving[f]:
                continue
            for i in range(size):
                gap = trial[i, f] - search.location[i]
                value[at] += gap * (search.slope - 0.5 * search.precision[i] * gap)
                gradient[i, at] += search.slope - search.precision[i] * gap
                change[i] = slope[i, f] - gradient[i, at]
                if iteration == 0:  # Far below the mode the gradient itself is the curvature.
                    bend = 1.5 * information[i, at] + max(gradient[i, at], 0.0) / 2
                    inverse[f, i, i] = 1.0 / (bend + search.precision[i] + 1e-3)
            if iteration > 0:
                _update_curvature(inverse, f, step, change, image)
            improved = value[at] >= height[f] - 1e-12 * abs(height[f])
            limit = _LONGEST_STEP
            if improved:
                height[f] = value[at] if iteration or fixed_precision[f] == shared else -np.inf
                for i in range(size):
                    point[i, f], slope[i, f] = trial[i, f], gradient[i, at]
            else:
                limit = 0.0
                for i in range(size):
                    limit = max(limit, 0.5 * abs(step[i, f]))
                for i in range(size):  # The curvature misled: go back to a scaled gradient.
                    own = min(inverse[f, i, i], limit / (abs(slope[i, f]) + 1e-300))
                    for j in range(size):
                        inverse[f, i, j] = own if i == j else 0.0
            longest, distance = 0.0, 0.0
            for i in range(size):
                image[i] = 0.0
                for j in range(size):
                    image[i] += inverse[f, i, j] * slope[j, f]
                image[i] = min(max(point[i, f] + image[i], LOWEST), HIGHEST) - point[i, f]
                longest = max(longest, abs(image[i]))
                distance += abs(image[i] * slope[i, f])
            shorten = min(1.0, limit / longest) if longest > 0 else 0.0
            for i in range(size):
                step[i, f] = shorten * image[i]
                trial[i, f] = point[i, f] + step[i, f]
            if (improved and distance < search.tolerance) or limit < 1e-7:
                moving[f] = False
                n_moving -= 1
    return trial, inverse, n_moving


@kernel()
def _take(normal: Normal, kept: Array) -> Normal:
    matrix = normal.matrix if normal.matrix.shape[1] == 1 else _columns(normal.matrix, kept)
    squares, df, noise_squares = normal.squares[kept], normal.df[kept], normal.noise_squares[kept]
    return Normal(matrix, _columns(normal.sums, kept), squares, df, noise_squares)


@kernel()
def _columns(array: Array, kept: Array) -> Array:
    chosen = np.empty((len(array), len(kept)))
    for row in range(len(array)):
        for at in range(len(kept)):
            chosen[row, at] = array[row, np.uintp(kept[at])]
    return chosen


class Solution(NamedTuple):
    """Each feature's variances, and the posterior of its means given them."""

    log_ratios: Array  # (n_components, n_features)
    noise: Array  # (n_features,) variance
    fixed: Array  # (n_fixed, n_features) class means, then standardised slopes
    fixed_variance: Array  # the same shape, in units of the noise
    theta: Array  # (n_cells, n_features)
    spread: Array  # the same shape: 1 + the variance of theta in units of the noise


@kernel(fastmath=REORDER)
def solve(
    pattern: Pattern, equations: Equations, normal: Normal, precision: Array, out: Solution, at: int
) -> None:
    """Fill in the noise and the means of the features from ``at`` on."""
    factor, log_det = factorize(pattern, normal.matrix, precision)
    coefficients, residual = eliminate(pattern, factor, normal)
    noise = log_evidence(normal, log_det, residual)[1]
    substitute(pattern, factor, coefficients)
    invert(pattern, factor)
    lanes, first_fixed = factor.shape[1], len(coefficients) - len(out.fixed)
    for f in range(len(noise)):
        out.noise[at + f] = noise[f]
        for index in range(len(out.fixed)):
            diagonal = pattern.starts[first_fixed + index]
            out.fixed_variance[index, at + f] = factor[diagonal, min(f, lanes - 1)]
    write_means(pattern, equations, coefficients, out.fixed, out.theta, at)
    total = np.empty(lanes)
    for cell in range(len(pattern.slots)):
        for f in range(lanes):
            total[f] = 1.0
        for a in range(len(precision)):
            for b in range(a, len(precision)):
                slot, times = pattern.slots[cell, a, b], 1.0 if a == b else 2.0
                for f in range(lanes):
                    total[f] += times * factor[slot, f]
        spread, shared = out.spread[cell, at:], total[0]
        for f in range(len(noise)):
            spread[f] = total[f] if lanes > 1 else shared


@kernel(fastmath=REORDER)
def write_means(
    pattern: Pattern, equations: Equations, coefficients: Array, fixed: Array, theta: Array, at: int
) -> None:
    """Add up ``coefficients`` into the columns of ``fixed`` and ``theta`` from ``at`` on."""
    n_covariates, width = equations.covariate_means.shape[1], coefficients.shape[1]
    centre = equations.centre[at:]
    for index in range(len(fixed)):
        column, target = len(coefficients) - len(fixed) + index, fixed[index, at:]
        is_mean = index < len(fixed) - n_covariates
        for f in range(width):
            coefficients[column, f] += centre[f] if is_mean else 0.0
            target[f] = coefficients[column, f]
    for cell in range(len(theta)):
        target = theta[cell, at:]
        for term in range(pattern.terms.shape[1] - n_covariates):
            column = pattern.terms[cell, term]
            for f in range(width):
                target[f] = (target[f] if term else 0.0) + coefficients[column, f]
