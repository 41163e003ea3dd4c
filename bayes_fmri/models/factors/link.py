"""The regression of the target on the factors: ``t = weights @ z + noise``, with z ~ N(0, I).

Each factor's weights have prior covariance ``noise / relevance``. They are integrated out, and
the noise covariance takes its mode under a prior worth one example.
"""

from dataclasses import dataclass

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.models.factors.algebra import inverse, pivot


@dataclass
class TargetLink:
    """The approximate posterior of the target's regression."""

    weights: Array  # (n_targets, n_free)
    uncertainty: Array  # (n_free, n_free) covariance of a row of weights, relative to the noise
    noise: Array  # (n_targets, n_targets)
    relevance: Array  # (n_free,)

    def precision(self) -> Array:
        """Expected joint precision of the target and the free factors."""
        n_targets, n_free = self.weights.shape
        joint = np.empty((n_targets + n_free,) * 2)
        target, free = slice(n_targets), slice(n_targets, None)
        joint[target, target] = inverse(self.noise)
        joint[target, free] = -joint[target, target] @ self.weights
        joint[free, target] = joint[target, free].T
        joint[free, free] = n_targets * self.uncertainty - joint[free, target] @ self.weights
        joint[free, free] += np.eye(n_free)
        return joint

    def covariance(self) -> Array:
        """Predictive joint covariance of the target and the free factors."""
        n_targets, n_free = self.weights.shape
        stacked = np.concatenate([self.weights, np.eye(n_free)])
        joint = stacked @ stacked.T
        joint[:n_targets, :n_targets] += self.noise * (1 + np.trace(self.uncertainty))
        return np.asarray(joint)

    def select(self, factors: Array, signs: Array | float = 1.0) -> "TargetLink":
        """Keep the free ``factors``, in that order and with those ``signs``."""
        uncertainty = self.uncertainty[factors][:, factors] * np.outer(signs, signs)
        weights = self.weights[:, factors] * signs
        return TargetLink(weights, uncertainty, self.noise, self.relevance[factors])

    def padded(self, n_free: int) -> "TargetLink":
        """Add factors that the target does not depend on, up to ``n_free``."""
        extra = (0, n_free - len(self.relevance))
        return TargetLink(
            np.pad(self.weights, [(0, 0), extra]),
            np.pad(self.uncertainty, extra),
            self.noise,
            np.pad(self.relevance, extra, constant_values=1e6),
        )


def blank_link(n_targets: int, n_free: int) -> TargetLink:
    """A target that is independent of the factors."""
    weights, uncertainty = np.zeros((n_targets, n_free)), np.zeros((n_free, n_free))
    return TargetLink(weights, uncertainty, np.eye(n_targets), np.full(n_free, max(n_free, 1.0)))


def fit_link(
    moment: Array, count: float, relevance: Array, rounds: int
) -> tuple[TargetLink, float]:
    """Fit the link to ``moment``, the summed second moment of (target, free factors).

    The relevances are updated ``rounds`` times. The float is the link's and the factors' prior's
    part of the evidence lower bound.
    """
    n_targets, relevance = len(moment) - len(relevance), relevance.astype(float)
    found, objective = _regress(np.ascontiguousarray(moment), float(count), relevance, rounds)
    target, free = slice(n_targets), slice(n_targets, None)
    link = TargetLink(found[target, free], -found[free, free], found[target, target], relevance)
    return link, objective


@kernel(fastmath=REORDER)
def _regress(moment: Array, count: float, relevance: Array, rounds: int) -> tuple[Array, float]:
    """Return ``[[noise, weights], [., -uncertainty]]`` and the objective; update ``relevance``."""
    size, n_targets = len(moment), len(moment) - len(relevance)
    found, objective, noise = moment, 0.0, np.empty((n_targets, n_targets))
    for remaining in range(rounds, -1, -1):
        found, objective = moment.copy(), -(count + 1) * n_targets
        for k in range(n_targets, size):
            found[k, k] += relevance[k - n_targets]
        for k in range(n_targets, size):
            objective += n_targets * (np.log(relevance[k - n_targets]) - pivot(found, k))
            objective -= moment[k, k]
        for s in range(n_targets):
            for t in range(n_targets):
                found[s, t] = noise[s, t] = (found[s, t] + (s == t)) / (count + 1)
        for t in range(n_targets):
            objective -= (count + 1) * pivot(noise, t)
        for k in range(n_targets, size if remaining else 0):
            variance = -found[k, k]
            for s in range(n_targets):
                for t in range(n_targets):
                    variance -= found[k, s] * noise[s, t] * found[k, t] / n_targets
            relevance[k - n_targets] = 1 / variance
    return found, objective / 2
