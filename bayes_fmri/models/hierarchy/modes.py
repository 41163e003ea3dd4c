"""Kernels that find the most probable variance ratios, and the means that follow from them."""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.models.hierarchy.correlated import score_block
from bayes_fmri.models.hierarchy.design import Pattern
from bayes_fmri.models.hierarchy.elimination import (
    Equations,
    Normal,
    condition,
    precisions,
    stretch_entries,
)

# Beyond these log ratios a component is all or nothing, and float64 pivots lose their digits.
LOWEST, HIGHEST = -30.0, 25.0
_LONGEST_STEP = 2.5


class Search(NamedTuple):
    """A search for the maximum of ``evidence + slope x - precision (x - location)^2 / 2``.

    With a finite ``df``, the last term is the log density of a Student t.
    """

    location: Array  # (n_components,) also the starting point
    precision: Array  # (n_components,)
    slope: Array  # (n_components,)
    tolerance: float  # on the squared distance to the mode, in posterior SDs
    most_steps: int
    df: float = np.inf


@kernel(_nrt=False)
def log_prior(search: Search, index: int, value: float) -> tuple[float, float]:
    """One parameter's part of the search's target, and its derivative."""
    gap, slope, precision = (
        value - search.location[index],
        search.slope[index],
        search.precision[index],
    )
    if np.isinf(search.df):
        return gap * (slope - 0.5 * precision * gap), slope - precision * gap
    squared = precision * gap * gap
    height = -0.5 * (search.df + 1) * np.log1p(squared / search.df)
    return slope * gap + height, slope - precision * gap * (search.df + 1) / (search.df + squared)


def score(pattern: Pattern, normal: Normal, precision: Array) -> tuple[Array, Array, Array]:
    """The log evidence, its gradient in the log ratios, and a lower bound on their information.

    With C the inverse of A, the gradient for a component is half the sum over its coefficients of
    ``(u^2 / noise + C) / ratio - 1``.
    """
    coefficients, covariance, evidence, noise = condition(pattern, normal, precision)
    shape, posterior = (len(precision), len(noise)), (covariance, coefficients, noise)
    if precision.shape != shape:
        precision = precision.repeat(len(noise), axis=1)
    gradient, information = np.zeros(shape), np.zeros(shape)
    _add_scores(pattern.starts, pattern.components, posterior, precision, gradient, information)
    if (blocks := pattern.blocks) is not None:
        for block in range(len(blocks.parameters)):
            score_block(blocks, pattern.rows, block, posterior, precision, gradient, information)
    return evidence, gradient[:-1], information[:-1]


@kernel(fastmath=REORDER, _nrt=False)
def _add_scores(
    starts: Array,
    components: Array,
    posterior: tuple[Array, Array, Array],
    precision: Array,
    gradient: Array,
    information: Array,
) -> None:
    covariance, coefficients, noise = posterior
    is_shared = covariance.shape[1] == 1
    for column in range(len(components)):
        i, diagonal = components[column], starts[column]
        shared = covariance[diagonal, 0]
        for f in range(len(noise)):
            learnt = 1.0 - (shared if is_shared else covariance[diagonal, f]) * precision[i, f]
            gradient[i, f] += coefficients[column, f] ** 2 * precision[i, f] - learnt * noise[f]
            information[i, f] += 0.5 * learnt * learnt
    for i in range(len(gradient)):
        for f in range(len(noise)):
            gradient[i, f] *= 0.5 / noise[f]


class _Climbers(NamedTuple):
    """The state of each feature's search."""

    trial: Array  # (n_features, size) the point being scored
    point: Array  # the best so far
    slope: Array  # the gradient there
    inverse: Array  # (n_features, size, size) the inverse Hessian
    height: Array  # (n_features,) at the best point
    moving: Array  # (n_features,)


def climb(
    pattern: Pattern, normal: Normal, search: Search, fixed_precision: Array, shared: float
) -> tuple[Array, Array, int]:
    """BFGS for all features in step. Returns log ratios, inverse Hessians and failures.

    Each entry of ``fixed_precision`` has its own ratios, so a single one serves all features.
    The first step uses ``shared`` in its place, and so takes one factorisation. A feature that has
    converged stays put, so its result does not depend on its neighbours.
    """
    size, lanes = len(search.location), len(fixed_precision)
    trial, scored = search.location[None].repeat(lanes, axis=0), np.arange(lanes)
    inverse, height = np.zeros((lanes, size, size)), np.full(lanes, -np.inf)
    moving, n_moving = np.full(lanes, size > 0), lanes if size else 0
    state = _Climbers(trial, trial.copy(), np.zeros_like(trial), inverse, height, moving)
    log_ratios, fixed = search.location[:, None].copy(), np.full(1, shared)
    for iteration in range(search.most_steps):
        if n_moving == 0:
            break
        if n_moving < 0.7 * len(scored):
            kept = np.flatnonzero(moving[scored])
            normal, scored = _take(normal, kept), scored[kept]
        if iteration:
            log_ratios, fixed = trial.T.take(scored, axis=1), fixed_precision[scored]
        value, gradient, information = score(pattern, normal, precisions(log_ratios, fixed))
        if lanes < len(value):
            value, gradient, information = (
                part.sum(axis=-1, keepdims=True) for part in (value, gradient, information)
            )
        if not iteration:  # Far below the mode the gradient itself is the curvature.
            rise = np.maximum(gradient + search.slope[:, None], 0.0)
            bend = 1.5 * information + rise / 2 + search.precision[:, None] + 1e-3
            inverse.reshape(lanes, -1)[:, :: size + 1] = 1.0 / bend.T
        n_moving -= _step(search, state, scored, value, gradient, iteration)
        if not iteration:
            height[fixed_precision != shared] = -np.inf
    return trial.T.copy(), inverse, n_moving


def _take(normal: Normal, kept: Array) -> Normal:
    return Normal(*(part.take(kept, axis=-1) if part.shape[-1] > 1 else part for part in normal))


@kernel(fastmath=REORDER)
def _step(
    search: Search, state: _Climbers, scored: Array, value: Array, gradient: Array, iteration: int
) -> int:
    """Learn from the evidence at the trial points and choose the next. Returns how many stop."""
    trial, point, slope, inverse, height, moving = state
    size, n_stopped = len(gradient), 0
    step, change, image = np.empty(size), np.empty(size), np.empty(size)
    for at in range(len(scored)):
        f = scored[at]
        if not moving[f]:
            continue
        reached, limit = value[at], 0.0
        for i in range(size):
            density, derivative = log_prior(search, i, trial[f, i])
            reached += density
            gradient[i, at] += derivative
            step[i], change[i] = trial[f, i] - point[f, i], slope[f, i] - gradient[i, at]
            limit = max(limit, 0.5 * abs(step[i]))
        if iteration:
            _update_curvature(inverse[f], step, change, image)
        improved = reached >= height[f] - 1e-12 * abs(height[f])
        if improved:
            height[f], limit = reached, _LONGEST_STEP
        for i in range(size):
            if improved:
                point[f, i], slope[f, i] = trial[f, i], gradient[i, at]
            else:  # The curvature misled: go back to a scaled gradient.
                own = min(inverse[f, i, i], limit / (abs(slope[f, i]) + 1e-300))
                for j in range(size):
                    inverse[f, i, j] = own if i == j else 0.0
        longest, distance = 0.0, 0.0
        for i in range(size):
            target = point[f, i]
            for j in range(size):
                target += inverse[f, i, j] * slope[f, j]
            step[i] = min(max(target, LOWEST), HIGHEST) - point[f, i]
            longest = max(longest, abs(step[i]))
            distance += abs(step[i] * slope[f, i])
        shorten = min(1.0, limit / longest) if longest > 0 else 0.0
        for i in range(size):
            trial[f, i] = point[f, i] + shorten * step[i]
        if (improved and distance < search.tolerance) or limit < 1e-7:
            moving[f] = False
            n_stopped += 1
    return n_stopped


@kernel(_nrt=False)
def _update_curvature(inverse: Array, step: Array, change: Array, image: Array) -> None:
    """The BFGS update of an inverse Hessian; ``change`` is the gradient's decrease."""
    size, along, bend = len(step), 0.0, 0.0
    for i in range(size):
        image[i] = 0.0
        for j in range(size):
            image[i] += inverse[i, j] * change[j]
        along += step[i] * change[i]
        bend += image[i] * change[i]
    for i in range(size):
        for j in range(size):
            if along > 0:
                mixed = step[i] * image[j] + image[i] * step[j]
                inverse[i, j] += ((1 + bend / along) * step[i] * step[j] - mixed) / along
            else:  # Still steepening: take longer steps.
                inverse[i, j] *= 2.0


class Solution(NamedTuple):
    """Each feature's variances, and the posterior of its means given them."""

    log_ratios: Array  # (n_parameters, n_features), with any correlations' z last
    noise: Array  # (n_features,) variance
    fixed: Array  # (n_fixed, n_features) class means, then standardised slopes
    fixed_variance: Array  # the same shape, in units of the noise
    theta: Array  # (n_cells, n_features)
    spread: Array  # the same shape: 1 + the variance of theta in units of the noise


def solve(
    pattern: Pattern, equations: Equations, normal: Normal, precision: Array, out: Solution, at: int
) -> None:
    """Fill in the noise and the means of the features from ``at`` on."""
    coefficients, covariance, _, noise = condition(pattern, normal, precision)
    span, n_covariates = slice(at, at + len(noise)), len(equations.covariate_products)
    covariance = stretch_entries(pattern, equations.scales[:, span], covariance)
    n_means, diagonals = len(out.fixed) - n_covariates, pattern.starts[:-1]
    out.noise[span] = noise
    out.fixed_variance[:n_means, span] = covariance[diagonals[pattern.first_mean :][:n_means]]
    out.fixed_variance[n_means:, span] = covariance[diagonals[len(diagonals) - n_covariates :]]
    write_means(pattern, equations, coefficients, out.fixed, out.theta, at)
    typical = pattern.typical[: len(pattern.typical) - n_covariates]
    _write_spread(pattern.slots, typical, covariance, out.spread, at, len(noise))


@kernel(fastmath=REORDER)
def _write_spread(
    slots: Array, typical: Array, covariance: Array, out: Array, at: int, width: int
) -> None:
    lanes = covariance.shape[1]
    total = np.empty(lanes)
    for cell in range(len(slots)):
        for f in range(lanes):
            total[f] = 1.0
        for a in range(len(typical)):
            for b in range(a + 1):
                slot, times = slots[cell, b, a], (1.0 if a == b else 2.0) * typical[a] * typical[b]
                for f in range(lanes):
                    total[f] += times * covariance[slot, f]
        spread, shared = out[cell, at:], total[0]
        for f in range(width):
            spread[f] = total[f] if lanes > 1 else shared


@kernel(fastmath=REORDER, _nrt=False)
def write_means(
    pattern: Pattern, equations: Equations, coefficients: Array, fixed: Array, theta: Array, at: int
) -> None:
    """Add up ``coefficients`` into the columns of ``fixed`` and ``theta`` from ``at`` on."""
    n_covariates, width = equations.covariate_means.shape[1], coefficients.shape[1]
    centre = equations.centre[at:]
    for column in range(len(equations.scales)):
        for f in range(width):
            coefficients[column, f] *= equations.scales[column, at + f]
    for index in range(len(fixed)):
        is_mean, target = index < len(fixed) - n_covariates, fixed[index, at:]
        column = index + (pattern.first_mean if is_mean else len(coefficients) - len(fixed))
        for f in range(width):
            coefficients[column, f] += centre[f] if is_mean else 0.0
            target[f] = coefficients[column, f]
    for cell in range(len(theta)):
        target = theta[cell, at:]
        for term in range(pattern.terms.shape[1] - n_covariates):
            column, typical = pattern.terms[cell, term], pattern.typical[term]
            for f in range(width):
                target[f] = (target[f] if term else 0.0) + typical * coefficients[column, f]
