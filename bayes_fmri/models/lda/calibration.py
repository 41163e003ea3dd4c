"""Turning discriminant scores into probabilities, with weights learnt on left-out examples.

    log odds = sharpness * (population + own_weight * (own - population) + bias_weight * bias)
    log sharpness = level + (a step for each domain type that is new) - tail * log size

``population`` scores the class means moved by the domain's offset, and ``own`` the domain's own
means. A noisy mean looks far from every example, by its variance times the usual squared distance
of an example: both scores are corrected for that, and ``bias`` is the population's correction once
more, because favouring the features that separate the classes enlarges their noise. ``size`` is
the example's squared length, so ``tail`` makes the noise heavy-tailed: an example twice as large
is not twice as convincing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import log_softmax

from bayes_fmri._runtime.arrays import Array

# Normal priors, as (mean, SD, lower bound, upper bound). The level's is for scores of SD one.
_OWN_WEIGHT = (0.5, 0.4, 0.0, 1.5)
_BIAS_WEIGHT = (0.0, 0.7, -1.0, 3.0)
_TAIL = (0.4, 0.25, 0.0, 0.5)
_LEVEL = (0.0, 2.0, -12.0, 12.0)
_NEW_STEP = (-0.15, 0.4, -12.0, 12.0)
_SMALLEST_SIZE = 0.1


class Evidence(NamedTuple):
    """Scores of left-out examples. Arrays have shape (n_examples, n_classes) unless noted."""

    population: Array
    own: Array
    distance: float
    population_variance: Array
    cell_variance: Array
    sizes: Array  # (n_examples,)
    is_new: Array  # (n_examples, n_types)
    log_priors: Array  # of the examples that were not left out
    classes: Array  # (n_examples,)


@dataclass(frozen=True)
class Calibration:
    """The weights in the formula above."""

    own_weight: float
    bias_weight: float
    tail: float
    level: float
    new_steps: Array
    typical_size: float
    distance: float

    @classmethod
    def untuned(cls, n_types: int, n_features: int, shrinkage: float) -> "Calibration":
        """The priors' means, for data so few that nothing can be left out."""
        steps = np.full(n_types, _NEW_STEP[0])
        level = float(np.log(shrinkage / max(n_features, 1)))
        return cls(_OWN_WEIGHT[0], 0.0, 0.0, level, steps, 1.0, n_features / shrinkage)

    def corrections(self, population_variance: Array, cell_variance: Array) -> Array:
        """What the variances of the means add to the scores."""
        population_weight = 1 - self.own_weight + self.bias_weight
        variance = population_weight * population_variance + self.own_weight * cell_variance
        return self.distance / 2 * variance

    def sharpness(self, sizes: Array, is_new: Array) -> Array:
        """What each example's scores are multiplied by."""
        log_sizes = _log_sizes(sizes, self.typical_size)
        return np.asarray(np.exp(self.level + is_new @ self.new_steps - self.tail * log_sizes))


def calibrate(evidence: Evidence, weight: float) -> tuple[Calibration, float]:
    """The most probable calibration, and its negative log posterior.

    ``weight`` is what one left-out example counts for: under one if examples are used again.
    """
    bias = evidence.distance / 2 * evidence.population_variance
    population = evidence.population + bias
    own = evidence.own + evidence.distance / 2 * evidence.cell_variance - population
    population, own, bias = (a - a.mean(axis=1, keepdims=True) for a in (population, own, bias))
    n_examples = len(population)
    spread = float(np.std(population + _OWN_WEIGHT[0] * own)) or 1.0
    typical_size = float(np.median(evidence.sizes)) or 1.0
    design = np.column_stack(
        [-_log_sizes(evidence.sizes, typical_size), np.ones(n_examples), evidence.is_new]
    )
    # One imagined error, as in Platt's scaling, keeps separable classes short of certainty.
    doubt = 1 / (weight * n_examples + 2)
    targets = doubt * np.exp(evidence.log_priors)
    targets[np.arange(n_examples), evidence.classes] += 1 - doubt
    priors = [_OWN_WEIGHT, _BIAS_WEIGHT, _TAIL, _LEVEL] + [_NEW_STEP] * evidence.is_new.shape[1]
    means, deviations, lower, upper = np.array(priors).T

    def objective(values: Array) -> tuple[float, Array]:
        sharpness = np.exp(design @ values[2:]) / spread
        scores = population + values[0] * own + values[1] * bias
        log_probabilities = log_softmax(sharpness[:, None] * scores + evidence.log_priors, axis=1)
        errors = (np.exp(log_probabilities) - targets) * sharpness[:, None]
        slopes = np.einsum("nk,nk->n", errors, scores) @ design
        gradient = np.array([np.vdot(errors, own), np.vdot(errors, bias), *slopes])
        gaps = (values - means) / deviations
        loss = gaps @ gaps / 2 - weight * np.vdot(targets, log_probabilities)
        return loss, weight * gradient + gaps / deviations

    bounds = optimize.Bounds(lower, upper)
    result = optimize.minimize(objective, means, jac=True, method="L-BFGS-B", bounds=bounds)
    own_weight, bias_weight, tail, level = result.x[:4].tolist()
    level, steps = level - float(np.log(spread)), result.x[4:]
    learnt = Calibration(
        own_weight, bias_weight, tail, level, steps, typical_size, evidence.distance
    )
    return learnt, float(result.fun)


def _log_sizes(sizes: Array, typical: float) -> Array:
    return np.asarray(np.log((sizes / typical + _SMALLEST_SIZE) / (1 + _SMALLEST_SIZE)))
