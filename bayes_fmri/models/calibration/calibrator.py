"""Turning class scores into probabilities, with weights learnt on left-out examples.

    log odds = sharpness * (population + weights @ (own, bias, length) - z @ slopes)
    log sharpness = level + novelty @ new_steps - tail * log size

Every classifier supplies ``ClassScores`` of examples that it was fitted without, and this does the
rest. z are the covariates, and ``tail`` makes the noise heavy-tailed:
an example twice as large is not twice as convincing.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel

# Normal priors, as (mean, SD, lower bound, upper bound). The level's is for scores of SD one.
_OWN_WEIGHT = (0.5, 0.4, 0.0, 1.5)
_BIAS_WEIGHT = (0.0, 0.7, -1.0, 3.0)
_LENGTH_WEIGHT = (0.3, 0.2, 0.0, 0.7)
_TAIL = (0.4, 0.25, 0.0, 0.5)
_LEVEL = (0.0, 2.0, -12.0, 12.0)
_NEW_STEP = (-0.15, 0.4, -12.0, 12.0)
_SMALLEST_SIZE = 0.1


class ClassScores(NamedTuple):
    """The evidence about some examples. A family leaves out the parts that it does not have."""

    population: Array  # (n_examples, n_classes) by the population's class means
    own: Array | float = 0.0  # what the domain's own means add to that
    bias: Array | float = 0.0  # what the noise in the population's means has taken from it
    novelty: Array | None = None  # (n_examples, n_types) 1 where a domain is new, 0 where known
    sizes: Array | None = None  # (n_examples,) squared lengths
    covariates: Array | None = None  # (n_examples, n_covariates) standardised
    length: Array | float = 0.0  # half the squared length of each of the population's patterns


@dataclass(frozen=True, eq=False)
class Calibration:
    """The weights in the formula above.

    Attributes
    ----------
    level, own_weight, bias_weight, tail, typical_size : float
    new_steps : ndarray of shape (n_types,)
    slopes : ndarray of shape (n_covariates, n_classes)
        How the scores of left-out examples of one class followed their covariates.
    separation : float
        By how much a left-out example's score for its own class led its average one, before the
        sharpness; zero if that is not known.
    length_weight : float
        One less the fraction of a fitted pattern that new examples show.
    """

    level: float
    own_weight: float = _OWN_WEIGHT[0]
    bias_weight: float = 0.0
    tail: float = 0.0
    typical_size: float = 1.0
    new_steps: Array = field(default_factory=lambda: np.empty(0))
    slopes: Array = field(default_factory=lambda: np.empty((0, 0)))
    separation: float = 0.0
    length_weight: float = 0.0

    @classmethod
    def guess(cls, sharpness: float, n_types: int) -> Self:
        """The priors' means, for data so few that nothing can be left out."""
        return cls(float(np.log(sharpness)), new_steps=np.full(n_types, _NEW_STEP[0]))

    @classmethod
    def learn(
        cls,
        scores: ClassScores,
        truth: Array,
        log_priors: Array,
        weight: float = 1.0,
        expected: float | None = None,
    ) -> tuple[Self, float]:
        """The most probable calibration, and its negative log posterior.

        Parameters
        ----------
        scores : ClassScores
        truth : ndarray of shape (n_examples,)
        log_priors : ndarray of shape (n_classes,) or (n_examples, n_classes)
            Minus infinity for a class that an example could not be given.
        weight : float
            What one example counts for: under one if examples are used again or share noise.
        expected : float, optional
            The sharpness that the model itself vouches for, to within a factor of e.
        """
        n_examples = len(truth)
        parts = {
            "own_weight": (scores.own, _OWN_WEIGHT),
            "bias_weight": (scores.bias, _BIAS_WEIGHT),
            "length_weight": (scores.length, _LENGTH_WEIGHT),
        }
        parts = {name: part for name, part in parts.items() if np.ndim(part[0])}
        given = np.broadcast_arrays(*(part for part, _ in parts.values()), scores.population)
        terms = np.array([part.T for part in given], float, order="C")
        log_priors = np.ascontiguousarray((log_priors + np.zeros(scores.population.shape)).T)
        possible = np.isfinite(log_priors)
        terms *= possible
        terms -= possible * terms.sum(axis=1, keepdims=True) / possible.sum(axis=0)
        own = terms[0] if "own_weight" in parts else 0.0
        slopes = np.empty((0, 0))
        if scores.covariates is not None and scores.covariates.size:
            slopes = _slopes_within(scores.covariates, terms[-1] + _OWN_WEIGHT[0] * own, truth)
            terms[-1] -= slopes.T @ scores.covariates.T
        spread = float(np.std(terms[-1] + _OWN_WEIGHT[0] * own)) or 1.0
        level = _LEVEL if expected is None else (np.log(expected * spread), 1.0, -np.inf, np.inf)
        novelty = np.empty((n_examples, 0)) if scores.novelty is None else scores.novelty
        design = np.ones((2 + novelty.shape[1], n_examples))
        typical_size = 1.0 if scores.sizes is None else float(np.median(scores.sizes)) or 1.0
        design[0], design[2:] = -_log_sizes(scores.sizes, typical_size), novelty.T
        # One imagined error, as in Platt's scaling, keeps separable classes short of certainty.
        error = 1 / (weight * n_examples + 2)
        targets = np.exp(log_priors)
        targets *= error / targets.sum(axis=0)
        targets[truth, np.arange(n_examples)] += 1 - error
        priors = [*(prior for _, prior in parts.values()), _TAIL, level]
        table = np.array(priors + [_NEW_STEP] * len(novelty.T))
        values, loss = _most_probable(terms / spread, design, log_priors, targets, weight, table)
        weights: dict[str, Any] = dict(
            zip([*parts, "tail", "level"], values.tolist(), strict=False)
        )
        weights["tail"] *= scores.sizes is not None
        weights["level"] -= float(np.log(spread))
        steps = values[len(priors) :]
        found = cls(**weights, typical_size=typical_size, new_steps=steps, slopes=slopes)
        leads = (terms[-1] + found.own_weight * own)[truth, np.arange(n_examples)]
        separation = np.average(leads, weights=found.sharpness(None, scores.sizes) + 0 * leads)
        return replace(found, separation=max(float(separation), 1e-6 * spread)), loss

    def sharpness(self, novelty: Array | None = None, sizes: Array | None = None) -> Array:
        """What each example's scores are multiplied by."""
        steps = 0.0 if novelty is None else novelty @ self.new_steps
        return np.asarray(
            np.exp(self.level + steps - self.tail * _log_sizes(sizes, self.typical_size))
        )

    def temper(self, scores: ClassScores) -> Array:
        """Calibrated log likelihoods, (..., n_examples, n_classes)."""
        total = scores.population + self.own_weight * scores.own + self.bias_weight * scores.bias
        total = total + self.length_weight * scores.length
        if self.slopes.size and scores.covariates is not None:
            total = total - scores.covariates @ self.slopes
        return np.asarray(self.sharpness(scores.novelty, scores.sizes)[..., None] * total)

    def widened(self, covariates: Array, classes: Array) -> Self:
        """For more covariates or classes, given (n_now, n_before) matrices that place the old."""
        slopes = covariates @ self.slopes @ classes.T if self.slopes.size else self.slopes
        return replace(self, slopes=slopes)


def class_priors(priors: Any, classes: Array, counts: Array) -> Array:
    """The probabilities that ``priors=`` asks for; by default the shares of the ``counts``."""
    names = classes.tolist()
    if priors is None or (isinstance(priors, str) and priors == "uniform"):
        chances = counts if priors is None else np.ones(len(names))
        return np.asarray(chances / chances.sum())
    by_name = hasattr(priors, "keys")
    chances = np.array([priors.get(name, np.nan) for name in names] if by_name else priors)
    valid = chances.shape == (len(names),) and chances.dtype.kind in "fi" and (chances >= 0).all()
    if not valid or not np.isclose(chances.sum(), 1):
        raise ValueError(
            f"priors must be 'uniform', or probabilities that sum to 1 for the classes {names}; "
            f"got {priors!r}."
        )
    return np.asarray(chances / chances.sum())


def _slopes_within(covariates: Array, scores: Array, classes: Array) -> Array:
    """Regress scores (n_classes, n_examples) on the covariates within classes.

    That says nothing of how the covariates follow the class. The slopes are shrunk by James and
    Stein's rule, or their own error would lend a covariate to the prediction.
    """
    members = np.eye(len(scores))[classes]
    both = np.hstack([covariates, scores.T])
    both -= members @ (members.T @ both / members.sum(axis=0).clip(1)[:, None])
    gaps, scores = np.hsplit(both, [covariates.shape[1]])
    slopes = np.linalg.solve(gaps.T @ gaps + np.eye(gaps.shape[1]), gaps.T @ scores)
    explained = np.sum((gaps @ slopes) ** 2) + 1e-300
    # Each fold's own slopes err about as much again as sampling does.
    by_chance = 2 * (len(slopes) + 2) * np.sum((scores - gaps @ slopes) ** 2) / len(scores)
    return np.asarray(slopes * max(1 - by_chance / explained, 0.0))


def _most_probable(
    terms: Array, design: Array, log_priors: Array, targets: Array, weight: float, priors: Array
) -> tuple[Array, float]:
    """Fisher scoring within bounds, which takes a third of the evaluations that L-BFGS does.

    ``terms`` is (n_terms, n_classes, n_examples), the population's last. ``design`` holds what the
    log sharpness is linear in.
    """
    means, deviations, lower, upper = priors.T
    precision, values = deviations**-2, means.copy()
    best, loss, step = values, np.inf, np.zeros(len(values))
    for _ in range(40):
        found, score, information = _fit(terms, design, log_priors, targets, values)
        gaps = values - means
        if (found := weight * found + precision @ gaps**2 / 2) > loss:
            step /= 2
        else:
            best, loss, slope = values, found, weight * score - precision * gaps
            free = np.where(slope < 0, values > lower, values < upper)
            information = weight * information * free * free[:, None] + np.diag(precision)
            step = np.linalg.solve(information, slope * free)
            step /= max(abs(step).max() / 1.5, 1.0)
        if step @ slope < 2e-3:
            break
        values = np.minimum(np.maximum(best + step, lower), upper)
    return best, float(loss)


@kernel()
def _fit(
    terms: Array, design: Array, log_priors: Array, targets: Array, values: Array
) -> tuple[float, Array, Array]:
    """The cross entropy, and the score and Fisher information of the ``values``."""
    size, last, n_classes = len(values), len(terms) - 1, terms.shape[1]
    loss, score, information = 0.0, np.zeros(size), np.zeros((size, size))
    slopes, logits, mean = np.empty((n_classes, size)), np.empty(n_classes), np.empty(size)
    for n in range(terms.shape[2]):
        level, top, total = 0.0, -np.inf, 0.0
        for p in range(last, size):
            level += values[p] * design[p - last, n]
        sharpness = np.exp(level)
        for k in range(n_classes):
            tempered = sharpness * terms[last, k, n]
            for p in range(last):
                slopes[k, p] = sharpness * terms[p, k, n]
                tempered += values[p] * slopes[k, p]
            logits[k] = tempered + log_priors[k, n]
            top = max(top, logits[k])
            for p in range(last, size):
                slopes[k, p] = tempered * design[p - last, n]
        for k in range(n_classes):
            loss -= targets[k, n] * (logits[k] - top) if targets[k, n] else 0.0
            logits[k] = np.exp(logits[k] - top)
            total += logits[k]
        loss += np.log(total)
        for p in range(size):
            mean[p] = 0.0
            for k in range(n_classes):
                mean[p] += logits[k] / total * slopes[k, p]
            for k in range(n_classes):
                score[p] += targets[k, n] * (slopes[k, p] - mean[p])
        for k in range(n_classes):
            for p in range(size):
                gap = logits[k] / total * (slopes[k, p] - mean[p])
                for q in range(size):
                    information[p, q] += gap * (slopes[k, q] - mean[q])
    return loss, score, information


def _log_sizes(sizes: Array | None, typical: float) -> Array | float:
    if sizes is None:
        return 0.0
    return np.asarray(np.log((sizes / typical + _SMALLEST_SIZE) / (1 + _SMALLEST_SIZE)))
