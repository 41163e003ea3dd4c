"""Tempering naive Bayes by how well it predicted examples that it had not seen."""

from dataclasses import dataclass

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel
from bayes_fmri.models.hierarchy.calibration import LeftOut


@dataclass(frozen=True)
class Tempering:
    """How far class scores are trusted.

    Attributes
    ----------
    new, known : float
        Factors on the log densities, for a new domain and for one with ``typical`` examples.
    typical : float
    own_weight : float
        The weight of a known domain's own class means against the population's. Correlated noise
        in a few examples misleads naive Bayes more than its model of them expects.
    """

    new: float
    known: float
    typical: float
    own_weight: float

    @classmethod
    def learn(cls, left_out: LeftOut, log_priors: Array, n_features: int) -> "Tempering":
        """Fit each factor to its own kind of example, or to all if that kind has few."""
        possible = np.isfinite(log_priors[left_out.truth])
        known = possible & (left_out.own_examples > 0)
        new = possible & ~known
        own, shared = left_out.scores

        def best_factor(scores: Array, kind: Array) -> float:
            rows = kind if kind.sum() >= 10 else possible
            base = log_priors + np.zeros((rows.sum(), 1))
            # Copies of one feature would need 1 / n_features; outliers can ask for less.
            lowest = np.log(0.01 / n_features)
            return float(np.exp(_posterior_mean(base, scores[rows], left_out.truth[rows], lowest)))

        factor, weight = best_factor(own, known), 1.0
        typical = left_out.own_examples[known].mean() if known.any() else 1.0
        # With a trial or two per cell, a left-out one shares its run's noise with other classes
        # only, which makes the domain's own means look worse than they are on a new run.
        if known.sum() >= 10 and typical >= 3 * len(log_priors):
            base, gain = factor * shared[known] + log_priors, factor * (own - shared)[known]
            weight = _posterior_mean(base, gain, left_out.truth[known], np.nan)
            factor = best_factor(shared + weight * (own - shared), known)
        return cls(best_factor(own, new), factor, float(typical), weight)

    def apply(self, scores: Array, own_examples: Array) -> Array:
        """Temper ``student_scores`` of examples whose domains have so many training examples."""
        familiarity = np.sqrt(np.minimum(own_examples / self.typical, 1.0))[:, None]
        weight = np.where(familiarity > 0, self.own_weight, 1.0)
        mixed = scores[1] + weight * (scores[0] - scores[1])
        return np.asarray(self.new * (self.known / self.new) ** familiarity * mixed)


@kernel()
def _posterior_mean(base: Array, scores: Array, truth: Array, lowest: float) -> float:
    """The mean of x in the classifier ``softmax(base + exp(x) * scores)``, flat on [lowest, 0].

    If ``lowest`` is NaN, that of x in ``softmax(base + x * scores)``, flat on [0, 1]. Unlike a
    maximum it stays sensible when every left-out example is right, or none is.
    """
    n_points, linear = 10, np.isnan(lowest)
    bottom, top = (0.0, 1.0) if linear else (lowest, 0.0)
    fit, low, high, mean = np.empty(n_points), bottom, top, 0.0
    for _ in range(3):
        step = (high - low) / n_points
        for point in range(n_points):
            x, fit[point], product = low + (point + 0.5) * step, 0.0, 1.0
            factor = x if linear else np.exp(x)
            for row in range(len(scores)):
                best, total = -np.inf, 0.0
                for c in range(scores.shape[1]):
                    best = max(best, factor * scores[row, c] + base[row, c])
                for c in range(scores.shape[1]):
                    gap = factor * scores[row, c] + base[row, c] - best
                    total += np.exp(gap) if gap < 0 else 1.0
                fit[point] += factor * scores[row, truth[row]] + base[row, truth[row]] - best
                product *= total
                if product > 1e200:
                    fit[point], product = fit[point] - np.log(product), 1.0
            fit[point] -= np.log(product)
        peak, mass, mean, first, last = -np.inf, 0.0, 0.0, n_points, 0
        for point in range(n_points):
            peak = max(peak, fit[point])
        for point in range(n_points):
            weight = np.exp(fit[point] - peak)
            mass, mean = mass + weight, mean + weight * (low + (point + 0.5) * step)
            if weight > 1e-3:
                first, last = min(first, point), point
        mean /= mass
        if last - first >= 3:  # The grid resolves the posterior; otherwise zoom in.
            break
        low, high = max(low + (first - 0.5) * step, bottom), min(low + (last + 1.5) * step, top)
    return mean
