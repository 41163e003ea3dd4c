"""The density of all of a person's examples, with the person's own effects integrated out.

Given their own effects a person is far too well predicted for importance sampling to undo. With
z standard normal,

    values = units * (mean + design @ (root @ z) + sigma * noise_factor * noise)

The features come in independent blocks: each by itself, or all in one if they are correlated.
The integral over z is exact for normal noise, and Laplace's approximation for other noise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, log_ndtr, logsumexp

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.models.hierarchy.protocols import Rows
from bayes_fmri.models.hierarchy.tails import OUTLIER_DF, OUTLIER_SCALE

_MOST_STEPS, _TOLERANCE = 20, 0.02
_BLOCK_SIZE = 2**18
# The logarithms of an outlier's variance, over its scale's square, that stand for its Student t.
_LOG_VARIANCES = np.arange(-3.0, 20.0)


class Misfit(NamedTuple):
    """Minus twice the noise's log density, for each draw, block and example."""

    value: Array
    pull: Array  # half its gradient in the residuals
    weight: Array  # multiplies the noise's precision, in a step towards the mode
    curvature: Array  # does so in the volume about the mode


@dataclass(frozen=True)
class UnitDensity:
    """One person's, or one study's, examples under some draws.

    Attributes
    ----------
    rows : Rows
        The unit's examples. Missing values add nothing.
    design : ndarray of shape (n_examples, n_effects)
    correlation : ndarray of shape (width, width)
        Of the noise within a block of features.
    sigma : ndarray of shape (n_draws or 1, n_features)
        Zero for a constant feature, which adds nothing.
    root : ndarray of shape (n_draws or 1, n_blocks, n_effects * width, n_effects * width)
        A square root of the effects' covariance, with the features of one effect together.
    """

    rows: Rows
    design: Array
    correlation: Array
    sigma: Array
    root: Array

    def log_density(
        self,
        mean: Array,
        nu: Array | None = None,
        is_bounded: bool = False,
        outliers: tuple[Array, Array] | None = None,
    ) -> Array:
        """For each draw of ``mean`` (n_draws, n_examples, n_features), which lacks the effects.

        ``nu`` (n_draws, n_blocks) makes the noise Student t. ``outliers`` has each effect's
        probability of being one, and its reach, as in ``Tails``.
        """
        values = self._in_blocks(np.where(self._counted, self.rows.values / self.rows.units, 0.0))
        gaps = (values - self._in_blocks(mean)) * self._per_sd
        gaps = gaps / self._in_blocks(self._sigma[:, None])
        normal, (covariance, log_det) = self._normal(gaps), self._under_normal_noise
        slope = self._gradient(normal.pull)
        mode = covariance @ slope
        total = normal.value.sum(axis=-1) - (slope * mode).sum(axis=(-2, -1)) + log_det
        if nu is not None:
            total, mode = self._laplace(gaps, mode, partial(self._student_t, nu=nu[..., None]))
        elif is_bounded:
            total, mode = self._laplace(gaps, mode, self._bounded)
        if outliers is not None:
            total -= 2 * _allow_outliers(mode[..., 0], covariance, *outliers)
        has_density = self._counted & ~(is_bounded & np.isin(self.rows.values, (0, 1)))
        spread = np.sqrt(2 * np.pi) * self.rows.noise_factor * self.rows.units
        constant = np.log(np.where(has_density, spread, 1.0)).sum()
        constant += np.log(self._sigma) @ has_density.sum(axis=0) + self._noise_log_det / 2
        return np.asarray(-total.sum(axis=1) / 2 - constant)

    def _laplace(
        self, gaps: Array, mode: Array, noise: Callable[[Array], Misfit]
    ) -> tuple[Array, Array]:
        """Minus twice each block's log density, and the mode of z, from a first guess at it."""
        misfit = noise(self._residuals(gaps, mode))
        for _ in range(_MOST_STEPS):
            slope = self._gradient(misfit.pull) - mode
            step = np.linalg.solve(self._precision(misfit.weight), slope)
            misfit = noise(self._residuals(gaps, mode := mode + step))
            if (step * slope).sum(axis=(1, 2, 3)).mean() < _TOLERANCE:
                break
        log_det = np.linalg.slogdet(self._precision(misfit.curvature))[1]
        return misfit.value.sum(axis=-1) + (mode**2).sum(axis=(-2, -1)) + log_det, mode

    @cached_property
    def _counted(self) -> Array:
        return np.asarray(~np.isnan(self.rows.values) & (self.sigma[0] > 0))

    @cached_property
    def _sigma(self) -> Array:
        return np.where(self.sigma > 0, self.sigma, 1.0)

    def _in_blocks(self, values: Array) -> Array:
        """From (..., example, feature) to (..., block, example, width)."""
        return values.reshape(*values.shape[:-1], -1, len(self.correlation)).swapaxes(-2, -3)

    @cached_property
    def _per_sd(self) -> Array:
        return self._in_blocks(self._counted / np.where(self._counted, self.rows.noise_factor, 1.0))

    @cached_property
    def _root(self) -> Array:
        """In noise SDs."""
        sigma = np.tile(self._in_blocks(self._sigma[:, None]), self.design.shape[1])
        return np.asarray(self.root / sigma.mT)

    @cached_property
    def _patterns(self) -> list[tuple[Array | slice, Array]]:
        """The examples with each pattern of missing values, and the precision of their noise."""
        if len(self.correlation) == 1:
            return [(slice(None), self.correlation)]
        patterns, places = np.unique(self._counted, axis=0, return_inverse=True)
        eye = np.eye(len(self.correlation))
        return [
            (places == place, np.linalg.inv(np.where(np.outer(own, own), self.correlation, eye)))
            for place, own in enumerate(patterns)
        ]

    @cached_property
    def _noise_log_det(self) -> float:
        return -sum(len(self.design[at]) * np.linalg.slogdet(own)[1] for at, own in self._patterns)

    @cached_property
    def _under_normal_noise(self) -> tuple[Array, Array]:
        """The covariance of z, and its precision's log determinant."""
        precision = self._precision(np.ones(self._per_sd.shape[:-1]))
        return np.linalg.inv(precision), np.linalg.slogdet(precision)[1]

    def _precision(self, weights: Array) -> Array:
        """Of z, given a weight (..., block, example) on each example's noise."""
        size = self.design.shape[1]
        columns = self.design[:, :, None] * self._per_sd[:, :, None]
        columns = columns.reshape(*columns.shape[:2], self.root.shape[-1])
        weighted = columns.mT * weights[..., None, :]
        gram = sum(
            np.tile(precision, (size, size)) * (weighted[..., at] @ columns[:, at])
            for at, precision in self._patterns
        )
        return np.asarray(np.eye(self.root.shape[-1]) + self._root.mT @ gram @ self._root)

    def _residuals(self, gaps: Array, z: Array) -> Array:
        effects = (self._root @ z).reshape(*z.shape[:2], self.design.shape[1], gaps.shape[-1])
        return np.asarray(gaps - self.design @ effects * self._per_sd)

    def _gradient(self, pull: Array) -> Array:
        """The log likelihood's, in z."""
        on_effects = np.tensordot(pull * self._per_sd, self.design, (2, 0)).mT
        return np.asarray(self._root.mT @ on_effects.reshape(*pull.shape[:2], -1, 1))

    def _normal(self, residuals: Array) -> Misfit:
        pull = residuals
        if len(self.correlation) > 1:
            pull = np.empty(residuals.shape)
            for at, precision in self._patterns:
                pull[:, :, at] = np.tensordot(residuals[:, :, at], precision, 1)
        return Misfit(np.einsum("...f,...f", pull, residuals), pull, np.ones(1), np.ones(1))

    def _student_t(self, residuals: Array, nu: Array) -> Misfit:
        (squares, pull, *_), size = self._normal(residuals), np.count_nonzero(self._per_sd, axis=-1)
        weight = (nu + size) / (nu + squares)
        value = (nu + size) * np.log1p(squares / nu) + size * np.log(nu / 2)
        value += 2 * (gammaln(nu / 2) - gammaln((nu + size) / 2))
        # It is flatter along the residual; that is spread over all directions.
        flatter = np.maximum(1 - 2 * squares / (np.maximum(size, 1) * (nu + squares)), 0)
        return Misfit(value, weight[..., None] * pull, weight, weight * flatter)

    def _bounded(self, residuals: Array) -> Misfit:
        """A value of 0 or 1 has the normal's mass beyond it."""
        values, residuals = self.rows.values, residuals[..., 0]
        side = (self._counted * (1.0 * (values == 0) - (values == 1))).T
        log_mass = log_ndtr(side * residuals)
        hazard = np.exp(-(residuals**2) / 2 - log_mass) / np.sqrt(2 * np.pi)
        weight = np.where(side, hazard * (hazard + side * residuals), 1.0)
        pull = np.where(side, -side * hazard, residuals)[..., None]
        return Misfit(np.where(side, -2 * log_mass, residuals**2), pull, weight, weight)


def _allow_outliers(mean: Array, covariance: Array, shares: Array, reach: Array) -> Array:
    """What heavy tails add to the log density, from the posterior of z under a normal prior.

    Each effect's variance is summed out in turn, and then set to what gives its posterior mean.
    """
    log_masses = -OUTLIER_DF / 2 * (_LOG_VARIANCES + np.exp(-_LOG_VARIANCES))  # Inverse gamma.
    log_masses -= logsumexp(log_masses)
    gain = np.zeros(mean.shape[:-1])
    for k in np.flatnonzero(shares):
        variances = np.append(1.0, (OUTLIER_SCALE * reach[k]) ** 2 * np.exp(_LOG_VARIANCES))
        own, variance = mean[..., k, None], covariance[..., k, k, None]
        shrink = 1 / np.maximum(1 + variance * (1 / variances - 1), 1e-300)
        each = np.append(np.log1p(-shares[k]), np.log(shares[k]) + log_masses)
        each = each + (np.log(shrink / variances) + own**2 / variance * (shrink - 1)) / 2
        # SciPy's logsumexp and softmax would take most of the time.
        masses = np.exp(each - (top := each.max(axis=-1))[..., None])
        gain += top + np.log(total := masses.sum(axis=-1))
        change = (np.vecdot(masses, shrink) / total)[..., None] - 1
        along = covariance[..., k] / variance
        mean = mean + change * own * along
        covariance = covariance + (change * variance * along)[..., None] * along[..., None, :]
    return gain


def draw_blocks(n_draws: int, size: int) -> list[slice]:
    """Few enough draws at a time for arrays of ``size`` values a draw to stay small."""
    return blocks(n_draws, _BLOCK_SIZE // size)
