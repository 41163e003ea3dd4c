"""Kernels that find the most probable variance ratios, and the means that follow from them."""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.models.hierarchy.design import Pattern
from bayes_fmri.models.hierarchy.elimination import (
    LANES,
    Equations,
    assemble,
    factorize,
    invert,
    log_evidence,
    precisions,
    substitute,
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
    shared: bool  # one set of ratios for all features


@kernel(fastmath=REORDER)
def score(
    pattern: Pattern,
    equations: Equations,
    features: Array,
    system: tuple[Array, Array],
    log_ratios: Array,
) -> tuple[Array, Array, Array]:
    """The log evidence, its gradient in the log ratios, and a lower bound on their information.

    With C the inverse of A, the gradient for a component is half the sum over its coefficients of
    ``(u^2 / noise + C) / ratio - 1``.
    """
    normal, df = system
    n_components, width = log_ratios.shape
    factor = normal.copy()
    precision = precisions(equations, features, log_ratios)
    log_det = factorize(pattern, factor, precision)
    evidence, noise = log_evidence(equations, features, df, log_det, factor[-1])
    coefficients = np.zeros((len(pattern.components), width))
    substitute(pattern, factor, coefficients)
    invert(pattern, factor)
    gradient, information = np.zeros((n_components, width)), np.zeros((n_components, width))
    half_precision = 0.5 / noise
    for column, component in enumerate(pattern.components):
        if component < n_components:
            diagonal = pattern.starts[column]
            for f in range(width):
                learnt = 1.0 - factor[diagonal, f] * precision[component, f]
                size = coefficients[column, f] ** 2 * precision[component, f] * half_precision[f]
                gradient[component, f] += size - 0.5 * learnt
                information[component, f] += 0.5 * learnt * learnt
    return evidence, gradient, information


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
    pattern: Pattern,
    equations: Equations,
    features: Array,
    system: tuple[Array, Array],
    search: Search,
) -> tuple[Array, Array, int]:
    """BFGS for all features in step. Returns log ratios, inverse Hessians and failures.

    A feature that has converged stays put, so its result does not depend on its neighbours.
    """
    size, width = len(search.location), len(features)
    lanes = 1 if search.shared else width
    point, trial = np.empty((size, lanes)), np.empty((size, width))
    for i in range(size):
        for f in range(width):
            trial[i, f] = point[i, min(f, lanes - 1)] = search.location[i]
    height, slope, step = np.full(lanes, -np.inf), np.zeros((size, lanes)), np.zeros((size, lanes))
    inverse, moving = np.zeros((lanes, size, size)), np.full(lanes, size > 0)
    change, image = np.empty(size), np.empty(size)
    n_moving = lanes if size else 0
    for iteration in range(search.most_steps):
        if n_moving == 0:
            break
        value, gradient, information = score(pattern, equations, features, system, trial)
        for f in range(lanes, width):
            value[0] += value[f]
            for i in range(size):
                gradient[i, 0] += gradient[i, f]
                information[i, 0] += information[i, f]
        for f in range(lanes):
            if not moving[f]:
                continue
            for i in range(size):
                gap = trial[i, f] - search.location[i]
                value[f] += gap * (search.slope - 0.5 * search.precision[i] * gap)
                gradient[i, f] += search.slope - search.precision[i] * gap
                change[i] = slope[i, f] - gradient[i, f]
                if iteration == 0:  # Far below the mode the gradient itself is the curvature.
                    bend = 1.5 * information[i, f] + max(gradient[i, f], 0.0) / 2
                    inverse[f, i, i] = 1.0 / (bend + search.precision[i] + 1e-3)
            if iteration > 0:
                _update_curvature(inverse, f, step, change, image)
            improved = value[f] >= height[f] - 1e-12 * abs(height[f])
            limit = _LONGEST_STEP
            if improved:
                height[f] = value[f]
                for i in range(size):
                    point[i, f], slope[i, f] = trial[i, f], gradient[i, f]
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
        for f in range(lanes, width):
            for i in range(size):
                trial[i, f] = trial[i, 0]
    return trial, inverse, n_moving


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
    pattern: Pattern, equations: Equations, search: Search, out: Solution, start: int, stop: int
) -> int:
    """Fill ``out`` for a span of features. Returns how many searches did not converge.

    A search of no steps keeps the ratios that ``out`` holds.
    """
    slots, terms, n_terms = pattern.slots, pattern.terms, len(out.log_ratios) + 1
    first_fixed, failures = len(pattern.components) - len(out.fixed), 0
    n_conditions = len(out.fixed) - equations.covariate_means.shape[1]
    for first in range(start, stop, LANES):
        features = np.arange(first, min(first + LANES, stop))
        width = len(features)
        factor, df = assemble(pattern, equations, features)
        log_ratios = out.log_ratios[:, first : first + width].copy()
        if search.most_steps > 0:
            log_ratios, _, failed = climb(pattern, equations, features, (factor, df), search)
            failures += failed
        log_det = factorize(pattern, factor, precisions(equations, features, log_ratios))
        noise = log_evidence(equations, features, df, log_det, factor[-1])[1]
        coefficients = np.zeros((len(pattern.components), width))
        substitute(pattern, factor, coefficients)
        invert(pattern, factor)
        for f in range(width):
            out.noise[first + f] = noise[f]
            for component in range(n_terms - 1):
                out.log_ratios[component, first + f] = log_ratios[component, f]
            for index in range(len(out.fixed)):
                column = first_fixed + index
                if index < n_conditions:
                    coefficients[column, f] += equations.centre[first + f]
                out.fixed[index, first + f] = coefficients[column, f]
                out.fixed_variance[index, first + f] = factor[pattern.starts[column], f]
        for cell in range(len(slots)):
            theta, spread = out.theta[cell, first:], out.spread[cell, first:]
            for f in range(width):
                theta[f], spread[f] = 0.0, 1.0
            for a in range(n_terms):
                column = terms[cell, a]
                for f in range(width):
                    theta[f] += coefficients[column, f]
                for b in range(a, n_terms):
                    slot, times = slots[cell, a, b], 1.0 if a == b else 2.0
                    for f in range(width):
                        spread[f] += times * factor[slot, f]
    return failures
