"""The naive Bayes decoder: scores by a fit's predictive, calibrated on left-out examples."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Label
from bayes_fmri.models.calibration.calibrator import Calibration, ClassScores
from bayes_fmri.models.hierarchy.batch import Batch, Examples
from bayes_fmri.models.hierarchy.left_out import Folds
from bayes_fmri.models.hierarchy.protocols import MeansFit, Predictive
from bayes_fmri.models.hierarchy.scoring import Scenarios
from bayes_fmri.models.hierarchy.system import System

_MOST_KEPT = 2000
# Later batches add to the calibration once the data have grown by this factor.
_GROWTH = 1.1


class NaiveBayesFit(MeansFit, Protocol):
    """A fit whose features are scored one by one."""

    @property
    def system(self) -> System:
        """The statistics and the effects design."""

    def slope_shift(self, n_jobs: int | None) -> Array:
        """What the slopes gain when they are estimated as if the classes did not differ."""

    def class_scores(
        self,
        examples: Examples,
        new_domains: list[Label],
        n_jobs: int | None,
        drawn: Predictive | None = None,
    ) -> Scenarios:
        """Log densities, under ``predictive`` or the ``drawn`` one."""

    def score_folds(self, folds: Folds, n_jobs: int | None) -> Scenarios:
        """``class_scores`` of the folds' examples, by fits that lack them."""


class LeftOutScores(NamedTuple):
    """Class scores of left-out examples. A class that came later has NaN."""

    own: Array  # (n_examples, n_conditions) by the domain's own means
    population: Array  # (n_examples, n_conditions)
    truth: Array  # (n_examples,)
    own_examples: Array  # (n_examples,) how many of its domain the fit had
    covariates: Array  # (n_examples, n_covariates)

    @classmethod
    def join(cls, parts: Iterable["LeftOutScores"]) -> "LeftOutScores":
        """The most recent examples of ``parts``."""
        return cls(*(np.concatenate(own)[-_MOST_KEPT:] for own in zip(*parts, strict=True)))

    def widened(self, covariates: Array, classes: Array) -> "LeftOutScores":
        """As ``Calibration.widened``."""
        absent = np.where(classes.any(axis=1), 0.0, np.nan)
        places = classes.argmax(axis=1)
        own, population = (scores[:, places] + absent for scores in self[:2])
        truth = classes.argmax(axis=0)[self.truth]
        return LeftOutScores(
            own, population, truth, self.own_examples, self.covariates @ covariates.T
        )


@dataclass(frozen=True, eq=False)
class NaiveBayesDecoder:
    """What ``HierarchicalGNB`` and ``DomainMixture`` learn beyond the means.

    Attributes
    ----------
    calibration : Calibration
    typical : float
        A domain with this many training examples is wholly known, and one with none wholly new.
    slope_shift : ndarray of shape (n_covariates, n_features)
    left_out : LeftOutScores
    n_calibrated : float
        How many examples the model held when it was calibrated.
    """

    calibration: Calibration
    typical: float
    slope_shift: Array
    left_out: LeftOutScores
    n_calibrated: float

    @classmethod
    def learn(
        cls,
        fit: NaiveBayesFit,
        batches: Iterable[Batch],
        scales: tuple[Array, Array],
        earlier: "NaiveBayesDecoder | None",
        n_jobs: int | None,
    ) -> "NaiveBayesDecoder":
        """Learn from ``batches`` on the fit's grid. ``scales`` are the domains' units and noise."""
        earlier = earlier if earlier and len(earlier.left_out.truth) else None
        parts, shift = [earlier.left_out] if earlier else [], fit.slope_shift(n_jobs)
        counts = fit.statistics.cell_counts.sum(axis=0)
        for batch in batches:
            # A batch of only some classes would calibrate for those alone.
            is_whole = len(np.unique(batch.condition_codes)) > len(counts) / 2
            if earlier and not (is_whole and counts.sum() >= _GROWTH * earlier.n_calibrated):
                return replace(earlier, slope_shift=shift)
            parts.append(_score_left_out(fit, Folds(fit.system, batch, *scales), n_jobs))
        left_out = LeftOutScores.join(parts)
        return cls(*_calibrate(left_out, fit), shift, left_out, float(counts.sum()))

    def widened(self, covariates: Array, classes: Array, change: float) -> Self:
        """As ``Calibration.widened``. Scores have no units to ``change``."""
        calibration = self.calibration.widened(covariates, classes)
        return replace(
            self, calibration=calibration, left_out=self.left_out.widened(covariates, classes)
        )

    def log_likelihood(
        self,
        fit: NaiveBayesFit,
        examples: Examples,
        new_domains: list[Label],
        drawn: Predictive | None,
        n_jobs: int | None,
    ) -> Array:
        """Calibrated, of shape (n_examples, n_conditions)."""
        scenarios = fit.class_scores(examples.less(self.slope_shift), new_domains, n_jobs, drawn)
        counts = np.concatenate([fit.statistics.cell_counts.sum(axis=1), [0] * len(new_domains)])
        if scenarios.are_familiar:
            counts = np.where(counts > 0, self.typical, 0.0)
        own, population = scenarios.scores.transpose(0, 2, 1, 3)
        share = counts[examples.domains] / self.typical
        scores = _class_scores(own, population, share, examples.covariates)
        return scenarios.mix(self.calibration.temper(scores).transpose(1, 0, 2))


def _class_scores(own: Array, population: Array, share: Array, covariates: Array) -> ClassScores:
    """``share`` is each one's domain's number of training examples, over the typical number."""
    novelty = 1 - np.sqrt(np.minimum(share, 1.0))[:, None]
    population = np.where(novelty < 1, population, own)
    return ClassScores(population, own - population, novelty=novelty, covariates=covariates)


def _calibrate(left_out: LeftOutScores, fit: NaiveBayesFit) -> tuple[Calibration, float]:
    own, population, truth, own_examples, covariates = left_out
    if not len(truth):  # Between independent features and copies of one.
        return Calibration.guess(_n_varying(fit) ** -0.5 / 2, 1), 1.0
    typical = float(own_examples[own_examples > 0].mean()) if own_examples.any() else 1.0
    absent, counts = np.isnan(own), fit.statistics.cell_counts.sum(axis=0)
    own, population = (np.where(absent, 0.0, scores) for scores in (own, population))
    scores = _class_scores(own, population, own_examples / typical, covariates)
    log_priors = np.where(absent | (counts == 0), -np.inf, np.log(counts + 1e-300))
    return Calibration.learn(scores, truth, log_priors)[0], typical


def _n_varying(fit: NaiveBayesFit) -> int:
    return max(int(fit.system.prior.varying.sum()), 1)


def _score_left_out(fit: NaiveBayesFit, folds: Folds, n_jobs: int | None) -> LeftOutScores:
    batch, none = folds.batch, np.empty(0, np.intp)
    if not folds.plans:
        scores = np.empty((0, len(batch.conditions)))
        return LeftOutScores(scores, scores, none, none, np.empty((0, len(fit.basis.names))))
    rows, own_examples, is_fair = folds.scored()
    scenarios = fit.score_folds(folds, n_jobs)
    covariates = fit.basis.standardize(batch.covariates[rows])
    labels = batch.condition_codes[rows], own_examples, covariates
    sharpness = np.full((len(rows), 1), _n_varying(fit) ** -0.5)
    # The sum over scenarios depends on the sharpness that it is meant to yield, so they alternate.
    for turns_left in (2, 1, 0) if scenarios.chances.shape[1] > 1 else (0,):
        scores = scenarios.mix(scenarios.scores * sharpness[..., None]) / sharpness
        left_out = LeftOutScores(*(array[is_fair] for array in (*scores, *labels)))
        if turns_left:
            calibration, typical = _calibrate(left_out, fit)
            novelty = _class_scores(
                scores[0], scores[1], own_examples / typical, covariates
            ).novelty
            sharpness = calibration.sharpness(novelty)[:, None]
    return left_out
