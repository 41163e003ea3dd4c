"""The domains' deviations from a given population, under priors whose amplitude varies in space.

People differ most where the effect is, and a stationary prior would flatten that. So each term's
prior is tried at several amplitudes, which every feature weighs by the likelihood of the rotated
maps in its neighbourhood. All of a term's maps share those weights.
"""

from dataclasses import dataclass

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.spatial.adaptive import heat_kernel, mixing_weights
from bayes_fmri.models.spatial.solver import FieldPosterior, posterior_means
from bayes_fmri.models.spatial.spectra import LEVEL_VARIANCE, ROUGH, SMOOTH, Spectra

_AMPLITUDES = 5.0 ** np.arange(-1, 5)
# However smooth the noise, a neighbourhood and its rim see about this many of its modes.
_LEAST_MODES = 3.0
# The prior variance that holds a population map at its given value.
_HELD = 1e-8


@dataclass(frozen=True, eq=False)
class AdaptedEffects:
    """The posterior of all effects, laid out as `FieldPosterior.effects`, in the data's units.

    Attributes
    ----------
    mean : ndarray of shape (n_effects, n_features)
    doubt : ndarray of shape (n_effects, n_features)
        A population map's variance; for a deviation, that of its mean over the amplitudes.
    amplitudes : ndarray of shape (n_amplitudes,)
    weights : ndarray of shape (n_deviation_terms, n_amplitudes, n_features)
    """

    fields: FieldPosterior
    mean: Array
    doubt: Array
    amplitudes: Array
    weights: Array

    @classmethod
    def fit(
        cls, fields: FieldPosterior, population: Array, variance: Array, is_repeated: bool
    ) -> "AdaptedEffects":
        """Given the means and variances of the first effects, which are the population's.

        Without repeats or known errors, a larger deviation may as well be noise: it keeps its size.
        """
        amplitudes = _AMPLITUDES if is_repeated else np.ones(1)
        strata, basis, scale, size = fields.strata, fields.basis, fields.scale, len(population)
        terms = np.unique(strata.term_of[size:])
        gaps = fields.rotated - strata.loadings[:, :size] @ (population / scale)
        gaps, loadings = gaps.astype(np.float32), strata.loadings.astype(np.float32)
        # A term is judged by the rotated maps that hold no coarser one, if there are any.
        judges = strata.coarsest == terms[:, None]
        judges |= (strata.leverage.T[terms] > 0) & ~judges.any(axis=1, keepdims=True)
        means, misfits = [], []
        for amplitude in amplitudes:
            spectra = _spectra(fields, len(terms), amplitude)
            means.append(posterior_means(basis, strata, spectra, gaps).astype(np.float32))
            # As in `Evidence`, each eigenvalue counts by the noise's power there.
            squares = gaps * (gaps - loadings @ means[-1]) / spectra.noise.peak
            logs = fields.evidence.counts @ np.log(strata.variances(*spectra(spectra.eigenvalues)))
            misfits.append(judges @ squares + (judges @ logs / len(scale))[:, None])
        heat = heat_kernel(fields.spectra.noise.bound)
        seen = len(scale) / (basis.counts @ heat(basis.eigenvalues))
        seen += _LEAST_MODES * fields.spectra.noise.peak
        stacked, mean, doubt = np.array(means), *np.empty((2, *means[0].shape))
        weights = np.empty((len(terms), len(amplitudes), len(scale)))
        for term, misfit, weight in zip(terms, np.swapaxes(misfits, 0, 1), weights, strict=True):
            local = basis.filter((misfit - misfit[-1]) / scale, heat) * scale * -seen / 2
            weight[:] = mixing_weights(local, np.minimum(amplitudes, 1 / amplitudes))
            for row in np.flatnonzero(strata.term_of == term):
                mean[row] = (weight * stacked[:, row]).sum(axis=0)
                doubt[row] = (weight * (stacked[:, row] - mean[row]) ** 2).sum(axis=0)
        mean[size:] *= scale
        doubt[size:] *= scale**2
        mean[:size], doubt[:size] = population, variance
        return cls(fields, mean, doubt, amplitudes, weights)

    def variance(self, sums: Array) -> Array:
        """Of sums of effects (n_sums, n_features), as if the graph had no border."""
        fields, (n_terms, *_) = self.fields, self.weights.shape
        strata, passed = fields.strata, sums.copy()
        members = strata.membership[:, strata.membership.shape[1] - n_terms :]
        is_held, total = ~members.any(axis=1), np.zeros((len(sums), len(fields.scale)))
        for amplitude, weights in zip(self.amplitudes, self.weights.swapaxes(0, 1), strict=True):
            spectra = _spectra(fields, n_terms, amplitude)
            priors, noise = spectra(spectra.eigenvalues)
            priors[:, : priors.shape[1] - n_terms] = _HELD
            covariance = sums @ strata.mean_covariance(spectra.shares, priors, noise)
            total += np.maximum((covariance * sums) @ members, 0) @ weights
            if amplitude == 1:  # The share of an error in the population that the data leave in.
                passed[:, is_held] = covariance[:, is_held] / _HELD
        return np.asarray(total * fields.scale**2 + passed**2 @ self.doubt)


def _spectra(fields: FieldPosterior, n_deviations: int, amplitude: float) -> Spectra:
    """With the population's maps held, and the last terms' fields times ``amplitude``."""
    strengths = fields.spectra.strengths.copy()
    population, deviations = np.split(strengths, [len(strengths) - n_deviations])
    population[:, [SMOOTH, ROUGH, LEVEL_VARIANCE]] = -100
    deviations[:, [SMOOTH, ROUGH]] += np.log(amplitude)
    return fields.spectra.at(strengths)
