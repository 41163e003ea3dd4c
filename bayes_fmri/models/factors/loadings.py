"""Closed-form updates of one block's spike-and-slab loadings and noise.

Voxel v has noise precision ``tau ~ Gamma(shape, rate)`` and, on factor k, a loading
``N(0, slab / tau)`` with probability ``density`` and ``N(0, spike / tau)`` otherwise. Given the
other factors, the data enter through ``n``, the factor's sum of squares, and ``r``, its product
with the voxel's residual. Under a prior variance s the loading then has mean ``r / (n + 1 / s)``,
and the log Bayes factor against no loading is ``(tau r^2 / (n + 1 / s) - log(1 + n s)) / 2``.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import lgamma, log, pi, sqrt

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.models.factors.problem import Block

# Noise that no factor may explain, as a share of the variance; duplicated voxels need it.
_NOISE_FLOOR = 1e-5

# The noise's prior is worth two rows, and is in standard units so that a voxel's own do not matter.
_NOISE_SHAPE = 1.0


@dataclass
class Statistics:
    """All that the loadings need of the rows, given the factors."""

    cross: Array  # (n_factors, n_voxels)
    square: Array  # (n_factors, n_factors)
    voxel_squares: Array  # (n_voxels,)
    dof: float

    def rescaled(self, scale: Array, factors: Array | slice = slice(None)) -> "Statistics":
        """Keep ``factors``, with their values multiplied by ``scale``."""
        cross = self.cross[factors] * scale[:, None].astype(self.cross.dtype)
        square = self.square[factors][:, factors] * np.outer(scale, scale)
        return Statistics(cross, square, self.voxel_squares, self.dof)

    def reweighted(self, loadings: Array, weights: Array) -> "Statistics":
        """Multiply each voxel's residuals around ``loadings`` by its weight."""
        fitted = self.square @ loadings
        rest = self.cross - fitted
        explained, shared = (np.sum(loadings * each, axis=0) for each in (fitted, 2 * rest))
        squares = explained + weights * shared
        squares += weights**2 * (self.voxel_squares - explained - shared)
        return Statistics(fitted + weights * rest, self.square, squares, self.dof)


@dataclass
class LoadingPrior:
    """A block's hyperparameters."""

    spike: Array  # (n_factors,)
    slab: Array  # (n_factors,)
    density: Array  # (n_factors,)
    pooled: Array  # (n_factors,) whether the prior is all domains', and not updated from this block
    noise_shape: float
    noise_rate: Array  # (n_voxels,)


@dataclass
class Loadings:
    """The approximate posterior of one block, in standardised units."""

    mean: Array  # (n_factors, n_voxels)
    variance: Array  # (n_factors, n_voxels)
    inclusion: Array  # (n_factors, n_voxels)
    precision: Array  # (n_voxels,) of the noise
    evidence: Array  # (n_factors,) log Bayes factor against no loadings, given the factor's values
    active: Array  # (n_factors,)
    prior: LoadingPrior

    @property
    def weighted(self) -> Array:
        """Loadings times noise precision: the filters that read the factors off a row."""
        return np.asarray(self.mean * self.precision.astype(self.mean.dtype))

    @cached_property
    def information(self) -> Array:
        """The precision, (n_factors, n_factors), that one row gives about the factors."""
        found = np.asarray(self.weighted @ self.mean.T, float)
        found.flat[:: len(found) + 1] += self.variance @ self.precision.astype(self.variance.dtype)
        return found

    @property
    def supported(self) -> Array:
        """Whether each factor's loadings rise above the noise."""
        return np.asarray(self.evidence > factor_cost(self.mean.shape[1]))

    def rescaled(self, scale: Array, factors: Array | slice = slice(None)) -> "Loadings":
        """Keep ``factors``, with their mean loadings and their prior multiplied by ``scale``."""
        old = self.prior
        spike, slab = old.spike[factors] * scale**2, old.slab[factors] * scale**2
        density, pooled = old.density[factors], old.pooled[factors]
        return Loadings(
            self.mean[factors] * scale[:, None].astype(self.mean.dtype),
            self.variance[factors],
            self.inclusion[factors],
            self.precision,
            self.evidence[factors],
            self.active[factors],
            LoadingPrior(spike, slab, density, pooled, old.noise_shape, old.noise_rate),
        )


def spike_share(n_voxels: int) -> float:
    """The spike's variance, relative to a loading's sampling variance.

    Two standard errors of a variance estimated from ``n_voxels``: the data cannot rule out
    loadings this small. A spike of some width also lets NUTS move between it and the slab.
    """
    return min(0.25, 2 * sqrt(2 / max(n_voxels, 1)))


def factor_cost(n_voxels: int) -> float:
    """Log prior odds against a factor being on in a block."""
    return log(n_voxels + 1)


def initial_loadings(block: Block, mean: Array) -> Loadings:
    """Wrap a first guess of the loadings, (n_factors, n_voxels), with priors to match."""
    n_factors, n_voxels = mean.shape
    dof = max(block.dof, 1)
    unexplained = np.maximum(1 - np.square(mean).sum(axis=0, dtype=float), 0)
    noise = (dof * unexplained + 2) / (max(dof - n_factors, 0) + 2)
    strength = (np.square(mean) / noise).mean(axis=1)
    prior = LoadingPrior(
        spike=np.full(n_factors, spike_share(n_voxels) / dof),
        slab=np.maximum(strength / 0.2, 1 / dof),
        density=np.full(n_factors, 0.2),
        pooled=np.zeros(n_factors, bool),
        noise_shape=_NOISE_SHAPE,
        noise_rate=np.full(n_voxels, _NOISE_SHAPE / np.mean(1 / noise)),
    )
    mean = np.ascontiguousarray(mean, block.data.dtype)
    zeros = np.broadcast_to(mean.dtype.type(0), mean.shape)
    return Loadings(
        mean, zeros, zeros, 1 / noise, np.zeros(n_factors), np.ones(n_factors, bool), prior
    )


def update_loadings(
    old: Loadings, statistics: Statistics, n_targets: int, rounds: int = 1
) -> tuple[Loadings, float]:
    """Update each factor's loadings and prior in turn, then the noise.

    The first ``n_targets`` factors are never switched off. Slab and density are updated ``rounds``
    times. The float is this block's part of the evidence lower bound.
    """
    n_voxels = old.mean.shape[1]
    prior = replace(old.prior, slab=old.prior.slab.copy(), density=old.prior.density.copy())
    mean, variance, inclusion = old.mean.copy(), np.empty_like(old.mean), np.empty_like(old.mean)
    residual, cost = statistics.voxel_squares * (1 + _NOISE_FLOOR), factor_cost(n_voxels)
    evidence, active, complexity = _sweep(
        (np.ascontiguousarray(statistics.cross), statistics.square, old.precision),
        (prior.spike, prior.slab, prior.density, prior.spike / spike_share(n_voxels)),
        rounds * ~prior.pooled,
        (n_targets, cost),
        (mean, variance, inclusion, residual),
    )
    shape = prior.noise_shape + statistics.dof / 2
    half_residual = np.maximum(residual, _NOISE_FLOOR * statistics.voxel_squares) / 2
    for _ in range(2):
        explained = (prior.noise_rate / (prior.noise_rate + half_residual)).sum() / n_voxels
        prior.noise_rate = prior.noise_rate * (prior.noise_shape / (shape * explained))
    rate = prior.noise_rate + half_residual
    objective = (
        n_voxels * (lgamma(shape) - lgamma(prior.noise_shape) - statistics.dof / 2 * log(2 * pi))
        + prior.noise_shape * np.log(prior.noise_rate).sum()
        - shape * np.log(rate).sum()
        - complexity
    )
    loadings = Loadings(mean, variance, inclusion, shape / rate, evidence, active, prior)
    return loadings, float(objective)


def refitted(loadings: Loadings, statistics: Statistics, n_targets: int) -> Loadings:
    """Let ``loadings`` settle on new ``statistics``."""
    for _ in range(10):
        loadings, _ = update_loadings(loadings, statistics, n_targets, rounds=2)
    return loadings


def partial_products(loadings: Loadings, statistics: Statistics) -> Array:
    """Return ``r``, (n_factors, n_voxels): each factor times what the others leave."""
    others = statistics.square - np.diag(np.diag(statistics.square))
    return np.asarray(statistics.cross - others.astype(loadings.mean.dtype) @ loadings.mean)


@kernel(unroll=True, fastmath=REORDER)
def _sweep(
    given: tuple[Array, Array, Array],
    prior: tuple[Array, Array, Array, Array],
    rounds: Array,
    switching: tuple[int, float],
    out: tuple[Array, Array, Array, Array],
) -> tuple[Array, Array, float]:
    """Update the factors one by one, in place, and take each from ``residual``.

    Return their evidence, whether they are on, and what those that are on cost the objective.
    """
    n_targets, cost = switching
    cross, square, precision = given
    spike, slab, density, least_slab = prior
    mean, variance, inclusion, residual = out
    n_factors, n_voxels = mean.shape
    evidence, active, total_cost = np.zeros(n_factors), np.zeros(n_factors, np.bool_), 0.0
    earlier, later = np.empty(n_voxels, mean.dtype), np.empty(n_voxels, mean.dtype)
    r, score, odds = np.empty(n_voxels), np.empty(n_voxels), np.empty(n_voxels)
    weights = np.empty(n_factors, mean.dtype)
    for turn in range(n_factors):
        # The target goes last, or it would take loadings from free factors that resemble it.
        k = (turn + n_targets) % n_factors
        n = max(square[k, k], 1e-100)
        earlier[:], later[:] = 0, 0
        for j in range(n_factors):
            if j != k:
                weights[j] = square[k, j]
                is_done = (j - n_targets) % n_factors < turn
                total, weight = earlier if is_done else later, weights[j]
                for v in range(n_voxels):
                    total[v] += weight * mean[j, v]
        for v in range(n_voxels):
            r[v] = cross[k, v] - earlier[v] - later[v]
            score[v] = precision[v] * r[v] * r[v]
        in_spike = 1 / (n + 1 / spike[k])
        for _ in range(max(rounds[k], 1)):
            base = np.log(density[k] / (1 - density[k]))
            base -= 0.5 * np.log((1 + n * slab[k]) / (1 + n * spike[k]))
            slope = 0.5 * (1 / (n + 1 / slab[k]) - in_spike)
            count, included_score, entropy = _include(score, base, slope, odds)
            if rounds[k] and n > 1e-6:
                density[k] = min(max(count, 0.1), n_voxels - 0.1) / n_voxels
                slab[k] = max((included_score / (n * count + 1e-100) - 1) / n, least_slab[k])
        in_slab = 1 / (n + 1 / slab[k])
        complexity = (
            count * (0.5 * np.log1p(n * slab[k]) - np.log(density[k]))
            + (n_voxels - count) * (0.5 * np.log1p(n * spike[k]) - np.log1p(-density[k]))
            - entropy
        )
        fit = included_score * (in_slab - in_spike) + score.sum() * in_spike
        evidence[k] = 0.5 * fit - complexity
        if k >= n_targets and evidence[k] <= cost:
            mean[k], variance[k], inclusion[k] = 0, 0, 0
            continue
        active[k] = True
        total_cost += complexity + cost * (k >= n_targets)
        gap = in_slab - in_spike
        for v in range(n_voxels):
            included = odds[v]
            shrunk = in_spike + included * gap
            mean[k, v] = shrunk * r[v]
            variance[k, v] = shrunk / precision[v] + included * (1 - included) * (gap * r[v]) ** 2
            inclusion[k, v] = included
            residual[v] += shrunk * r[v] * (r[v] + 2 * (earlier[v] - cross[k, v]))
    return evidence, active, total_cost


@kernel(fastmath=REORDER)
def _include(score: Array, base: float, slope: float, out: Array) -> tuple[float, float, float]:
    """Write ``expit(base + slope * score)``; return its sum, weighted sum and entropy."""
    count = weighted = entropy = 0.0
    # One logarithm serves 512 voxels: their product of terms below 2 cannot overflow.
    for start in range(0, len(score), 512):
        scores, chances = score[start : start + 512], out[start : start + 512]
        product = 1.0
        for v in range(len(scores)):
            logit = base + slope * scores[v]
            size = min(abs(logit), 40.0)
            small = _exp_minus(size)
            chances[v] = (1.0 if logit > 0 else small) / (1 + small)
            product *= 1 + small
            entropy += size * small / (1 + small)
            count += chances[v]
            weighted += chances[v] * scores[v]
        entropy += np.log(product)
    return count, weighted, entropy


@kernel(fastmath=REORDER, inline="always")
def _exp_minus(x: float) -> float:
    """``exp(-x)`` on [0, 40] to 1e-12, in plain arithmetic so that its loop vectorises."""
    y = -x / 256
    y = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y / 720)))))
    for _ in range(8):
        y *= y
    return y
