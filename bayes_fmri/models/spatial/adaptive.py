"""The posterior of one population map, under a prior whose amplitude varies from place to place.

The map's estimate is split into bands of spatial frequency that add up to it. Around a feature,
the effect has ``ratio[k, b]`` times the power of the estimate's error in band b, where k is one
of a few dozen stationary priors. Given k, each band is shrunk by ``ratio / (1 + ratio)``. The power
of the bands in the neighbourhood weighs the priors (Whittle's likelihood), and how common each
prior is is learnt from the whole map. Every feature's posterior is then a mixture of Student-ts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammainc, ndtr, softmax

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.models.spatial.basis import FEW_FEATURES, Basis, Spectrum, square_root
from bayes_fmri.models.spatial.noise import moderate

_BANDS = 7
# The coarsest band ends near this share of the largest eigenvalue: a wavelength of about 40 edges.
_COARSEST = 1 / 400
# A neighbourhood is the heat kernel at this time, over the largest eigenvalue: an SD of 0.8 voxels.
_DIFFUSION = 4.0
# However coarse a band, a neighbourhood and its rim see about this many of its modes.
_LEAST_MODES = 1.5
# A prior is held to account for a value that lies more than this many of its SDs from zero.
_SURPRISING = 2.0
# The priors: multiples of the whole map's ratios, each also tilted to a longer and a shorter range.
_AMPLITUDES, _TILTS = 3.0 ** np.arange(-2, 7), np.array([0.6, 1.0, 1 / 0.6])
# Run to the end, EM would leave a handful of priors and intervals that are too sure of them.
_EM_STEPS = 10
_SAMPLED_FEATURES, _BLOCK = 4096, 1024


@dataclass(frozen=True, eq=False)
class AdaptiveMap:
    """One map's posterior. Its arrays are in units of ``scale``.

    Attributes
    ----------
    basis : Basis
    windows : callable
        From eigenvalues to each band's share of them, of shape (n_points, n_bands).
    scale, estimate : ndarray of shape (n_features,)
    parts : ndarray of shape (n_bands, n_features)
        The bands of the estimate.
    noise : ndarray of shape (n_bands, n_features)
        Each band's share of the variance of the estimate's error.
    gains : ndarray of shape (n_priors, n_bands)
    weights : ndarray of shape (n_priors, n_features)
        The posterior probability of each prior.
    freedom : ndarray of shape (n_priors,)
        The degrees of freedom of the error variance that each prior lets through.
    """

    basis: Basis
    windows: Spectrum
    scale: Array
    estimate: Array
    parts: Array
    noise: Array
    gains: Array
    weights: Array
    freedom: Array

    @classmethod
    def fit(
        cls, basis: Basis, bound: float, scale: Array, estimate: Array, sd: Array, errors: Array
    ) -> "AdaptiveMap":
        """Learn the prior from a map, and weigh it at every feature.

        Parameters
        ----------
        basis, bound, scale
            Of the Laplacian: its functions, its largest eigenvalue, and the features' units.
        estimate, sd : ndarray of shape (n_features,)
            From a model that shares no means between features.
        errors : ndarray of shape (n_maps, n_features)
            Independent maps with the spatial correlation of the estimate's error, in any size.
        """
        windows, modes = _band_windows(basis, bound), basis.counts / len(scale)
        profile = windows(basis.eigenvalues)
        shares, passed = modes @ profile, (modes @ profile**2)[:, None]
        estimate, errors = estimate / scale, (errors / scale).astype(np.float32)
        parts = basis.filter(np.tile(estimate, (len(shares), 1)), windows)
        error_power, patterns = np.empty(parts.shape), np.maximum(shares * len(scale), 1)
        for band in range(len(shares)):
            filtered = basis.filter(errors, _column(windows, band)).astype(float)
            error_power[band] = np.square(filtered).sum(axis=0)
            patterns[band] = min(patterns[band], _independent_patterns(filtered))

        heat = heat_kernel(bound)
        squares = np.vstack([parts**2, error_power, np.square(errors).sum(0), (sd / scale) ** 2])
        # The Laplacian smooths in the data's units, where these would not be alike.
        local = basis.filter(squares / scale, heat) * scale
        local = np.maximum(local, 1e-6 * squares.mean(axis=1, keepdims=True) + 1e-100)
        power, noise = np.split(local[:-2], 2) / passed
        noise *= local[-1] / local[-2]
        seen = shares / (modes @ heat(basis.eigenvalues))
        n_errors, freedom = independent_maps(errors), np.empty(len(shares))
        for band, own in enumerate(noise):
            noise[band], freedom[band], _ = moderate(own, own, n_errors * max(seen[band], 1))
        freedom = np.minimum(freedom, n_errors * patterns)
        power /= noise
        ratios, noise = _ratios(power, patterns), noise * shares[:, None]
        weights = _weigh_priors(ratios, power, seen, freedom, parts, noise)
        gains = ratios / (1 + ratios)
        through = gains * noise.mean(axis=1)
        freedom = through.sum(axis=1) / (through @ (1 / freedom))
        return cls(basis, windows, scale, estimate, parts, noise, gains, weights, freedom)

    @cached_property
    def mean(self) -> Array:
        """The posterior mean, in the data's units."""
        removed = ((1 - self.gains).T @ self.weights * self.parts).sum(axis=0)
        return np.asarray((self.estimate - removed) * self.scale)

    def summarize(self, threshold: float) -> Array:
        """The posterior SD, and the probabilities above and below ``threshold``."""
        result, freedom = np.empty((3, len(self.scale))), self.freedom[:, None]
        for block in blocks(len(self.scale), _BLOCK):
            (means, variances), weights = self._given_prior(block), self.weights[:, block]
            spread = variances * freedom / (freedom - 2) + (means - self.mean[block]) ** 2
            gaps = means - threshold
            # Wallace's (1959) normal form of Student's t.
            z = np.sign(gaps) * np.sqrt((freedom - 0.5) * np.log1p(gaps**2 / variances / freedom))
            result[:, block] = [(weights * it).sum(axis=0) for it in (spread, ndtr(z), ndtr(-z))]
        return np.array([np.sqrt(result[0]), *np.minimum(result[1:], 1)])

    def mixture(self, features: Array) -> list[Array]:
        """Each prior's weight, degrees of freedom, mean and squared scale: (n_priors, n_picked)."""
        weights = self.weights[:, features]
        freedom = np.broadcast_to(self.freedom[:, None], weights.shape)
        return [weights / weights.sum(axis=0), freedom, *self._given_prior(features)]

    def draw(self, n_draws: int, rng: np.random.Generator, features: Array | None = None) -> Array:
        """Maps (n_draws, n_picked) that follow each feature's posterior; by default whole ones.

        The features are tied by a Gaussian copula with the posterior's mean spectrum: one field
        chooses the prior, and another the error under it.
        """
        features = np.arange(len(self.scale)) if features is None else features
        require_memory(16.0 * n_draws * len(features), "The draws", "Ask for fewer draws.")
        weights, freedoms, means, variances = self.mixture(features)
        order, picked = means.argsort(axis=0), np.arange(len(features))
        limits = np.take_along_axis(weights, order, 0).cumsum(axis=0)[:-1, None]
        fields, draws = self._copula(features, rng), np.empty((n_draws, len(features)))
        for some in blocks(n_draws, max(2**21 // len(features), 1)):
            chooser, z = np.split(fields(2 * (some.stop - some.start)), 2)
            prior = order[(limits < ndtr(chooser)).sum(axis=0), picked], picked
            freedom = freedoms[prior]
            t = np.sign(z) * np.sqrt(freedom * np.expm1(z**2 / (freedom - 0.5)))
            draws[some] = means[prior] + t * np.sqrt(variances[prior])
        return draws

    def _copula(self, features: Array, rng: np.random.Generator) -> Callable[[int], Array]:
        """From a count to so many standard normal fields at ``features``."""
        size, basis = len(self.scale), self.basis
        shares = basis.counts @ self.windows(basis.eigenvalues)
        power = (self.gains.T @ self.weights * self.noise).sum(axis=1) / shares

        def spectrum(eigenvalues: Array) -> Array:
            return np.asarray(self.windows(eigenvalues) @ power[:, None] / power.max())

        if len(features) <= FEW_FEATURES:
            impulses = np.equal.outer(features, np.arange(size)).astype(np.float32)
            root = square_root(basis.filter(impulses, spectrum)[:, features])
            root /= np.linalg.norm(root, axis=0)
            return lambda count: rng.standard_normal((count, len(root))) @ root
        spread = np.sqrt(basis.diagonal(spectrum))

        def filtered(some: slice) -> Array:
            white = rng.standard_normal((some.stop - some.start, size), dtype=np.float32)
            fields = basis.filter(white, lambda at: np.sqrt(spectrum(at))) / spread
            return np.asarray(fields[:, features])

        return lambda count: np.vstack([*map(filtered, blocks(count, max(2**23 // size, 1)))])

    def _given_prior(self, block: slice | Array) -> tuple[Array, Array]:
        """Each prior's posterior mean and squared scale, in the data's units."""
        means = self.estimate[block] - (1 - self.gains) @ self.parts[:, block]
        scale = self.scale[block]
        return means * scale, self.gains @ self.noise[:, block] * scale**2


def independent_maps(errors: Array) -> float:
    """The degrees of freedom of the summed squares of residual maps that differ in size."""
    sizes = np.square(errors, dtype=float).sum(axis=1)
    return float(sizes.sum() ** 2 / (sizes @ sizes) - 1) if sizes.any() else 0.0


def _independent_patterns(maps: Array) -> float:
    """In how many dimensions independent maps would correlate as much as these do by chance.

    Real errors have a few large patterns, such as a global signal, and so far fewer than modes.
    """
    products = maps @ maps.T
    norms = np.sqrt(products.diagonal()) + 1e-100
    correlations = (products / np.outer(norms, norms))[np.triu_indices(len(maps), 1)]
    return float(1 / (correlations.var() + 1e-12))


def _ratios(power: Array, modes: Array) -> Array:
    """The priors (n_priors, n_bands), for a map with ``modes`` independent patterns a band."""
    # The whole map's shrinkage, 1 / (1 + ratio), is its posterior mean under a uniform prior.
    shape, rate = modes / 2 + 1, modes / 2 * np.maximum(power.mean(axis=1), 1)
    typical = rate / shape * gammainc(shape, rate) / gammainc(shape + 1, rate) - 1
    typical += modes**-0.5  # About its standard error: too small a ratio is the costly mistake.
    shapes = typical * _TILTS[:, None] ** (np.arange(len(modes)) - (len(modes) - 1) / 2)
    return np.asarray(np.multiply.outer(_AMPLITUDES, shapes).reshape(-1, len(modes)))


def _weigh_priors(
    ratios: Array, power: Array, seen: Array, freedom: Array, parts: Array, noise: Array
) -> Array:
    """The priors' probabilities (n_priors, n_features).

    ``power`` is each band's local power over the error's, an F ratio with ``seen`` and ``freedom``
    degrees of freedom. At a peak the bands also agree in sign, which their powers do not show. So
    a prior also loses weight where the feature's own value, at any smoothing, is too large for it.
    """
    counted, seen = seen + _LEAST_MODES, np.maximum(seen, 1)
    slopes = (seen / freedom / (1 + ratios)).astype(np.float32)[..., None]
    exponents = (counted * (1 + freedom / seen) / 2).astype(np.float32)
    constants, power = np.log1p(ratios) @ counted[:, None] / 2, power.astype(np.float32)
    totals = (np.tri(len(seen)) * (1 + ratios[:, None])).astype(np.float32)
    squares, noise = np.square(parts.cumsum(axis=0), dtype=np.float32), noise.astype(np.float32)
    log_likelihood = np.empty((len(ratios), power.shape[1]))
    for block in blocks(power.shape[1], _BLOCK):
        surprise = squares[:, block] / (totals @ noise[:, block] + 1e-20) - _SURPRISING**2
        whittle = -constants - exponents @ np.log1p(slopes * power[:, block])
        log_likelihood[:, block] = whittle - np.maximum(surprise, 0).sum(axis=1)
    start = np.repeat(np.minimum(_AMPLITUDES, 1), len(_TILTS))  # A faint prior is a strong claim.
    return mixing_weights(log_likelihood, start)


def mixing_weights(log_likelihood: Array, common: Array) -> Array:
    """Each prior's probability at each feature. EM learns how ``common`` each is, from a start."""
    sampled = evenly(np.arange(log_likelihood.shape[1]), _SAMPLED_FEATURES)
    likelihood = softmax(log_likelihood[:, sampled], axis=0)
    for _ in range(_EM_STEPS):
        # No prior is ruled out: one feature in the map may always need it.
        common = common * (likelihood / (common @ likelihood)).mean(axis=1)
        common += 1 / log_likelihood.size
    return np.asarray(softmax(log_likelihood + np.log(common)[:, None], axis=0))


def heat_kernel(bound: float) -> Spectrum:
    """The filter that averages over a feature's neighbourhood."""
    return lambda eigenvalues: np.exp(-_DIFFUSION * np.maximum(eigenvalues, 0) / bound)[:, None]


def _band_windows(basis: Basis, bound: float) -> Spectrum:
    """Smooth windows that sum to one, evenly spaced in log frequency. Empty ones are left out."""
    centres, step = np.linspace(np.log(_COARSEST), np.log(0.7), _BANDS, retstep=True)

    def windows(eigenvalues: Array) -> Array:
        position = np.log(np.maximum(eigenvalues, 0) / bound + _COARSEST)[:, None]
        return np.asarray(softmax(-2 * ((position - centres) / step) ** 2, axis=1))

    profile = windows(basis.eigenvalues)
    centres = centres[basis.counts @ profile**2 > 0.2 * basis.counts @ profile + 1e-3]
    return windows


def _column(windows: Spectrum, band: int) -> Spectrum:
    return lambda eigenvalues: windows(eigenvalues)[:, [band]]
