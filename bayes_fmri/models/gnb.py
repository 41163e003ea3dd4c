"""Hierarchical Gaussian naive Bayes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.calibration import Folds, LeftOut
from bayes_fmri.models.hierarchy.classifier import HierarchicalClassifier
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.prior import FixedPrior
from bayes_fmri.models.hierarchy.scoring import Examples, distances, normal_scores
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.tempering import Tempering
from bayes_fmri.models.hierarchy.units import domain_noise

if TYPE_CHECKING:
    from bayes_fmri.models.spatial.fit import SpatialFit


class HierarchicalGNB(HierarchicalClassifier):
    """Gaussian naive Bayes whose class means, per subject, borrow strength from the others.

    Parameters
    ----------
    method : {"marginal", "peb", "direct", "individual", "pooled"}
        ``"marginal"`` learns the variances with the means integrated out and calibrates its
        probabilities. ``"peb"`` and ``"direct"`` are Rustandi's (2007) estimators, and the other
        two fit a plain GNB to each domain or to all; none of these four is calibrated.
    variance : {"auto", "known", "unknown"}
        ``"known"`` plugs in the median of the domains' sample variances and ``"unknown"``
        estimates the noise with the rest. ``"auto"`` is known for ``"peb"`` and ``"direct"``.
    prior : {"empirical", "flat"} or FixedPrior
        For ``"marginal"``: learnt across features, flat (REML), or fixed.
    effects : str, optional
        The domain types: ``"subject"``, ``"study/subject"`` (nested), ``"study + subject"``
        (crossed). Names are columns of ``domains`` or levels of X's index.
    covariates : str or list of str, optional
        Columns or index levels to adjust for, such as age, sex or motion.
    spatial : Graph or Parcels, optional
        Share across neighbouring features, or within parcels; see ``spatial_``.
    priors : "uniform", array-like or mapping, optional
        Class probabilities; by default their frequencies over all domains.
    n_jobs : int, optional
        Threads; by default every core.

    Attributes
    ----------
    theta_, mu_, tau_, sigma_, beta_, variance_shares_ : xarray.DataArray
    classes_, class_prior_ : ndarray of shape (n_classes,)
    domain_units_ : ndarray of shape (n_domains,)
        One, except for a domain whose values are in other units and were divided by this.
    domain_noise_ : ndarray of shape (n_domains,)
        Each domain's noise variance as a multiple of ``sigma_ ** 2``.
    tempering_ : Tempering or None
        The factors that calibrate the log densities.
    statistics_ : CellStatistics
    """

    def __init__(
        self,
        method: str = "marginal",
        *,
        variance: str = "auto",
        prior: str | FixedPrior = "empirical",
        effects: str | None = None,
        covariates: str | Sequence[str] | None = None,
        spatial: Any = None,
        priors: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.method = method
        self.variance = variance
        self.prior = prior
        self.effects = effects
        self.covariates = covariates
        self.spatial = spatial
        self.priors = priors
        self.n_jobs = n_jobs

    def _domain_noise(self, statistics: CellStatistics) -> Array:
        return domain_noise(statistics)

    def _learn_from_examples(self, batches: Iterable[Batch]) -> None:
        self.left_out_: LeftOut | None = None
        self.tempering_: Tempering | None = None
        if self.method == "marginal":
            self._calibrate([self._score_left_out(batch) for batch in batches])

    def _update(self, batch: Batch, earlier_classes: Array) -> None:
        statistics = self.statistics_
        if self.left_out_ is None or len(earlier_classes) == 1:
            self._learn_from_examples([batch])
            return
        classes = np.searchsorted(statistics.conditions, earlier_classes)
        self.left_out_ = self.left_out_.among(classes, len(statistics.conditions))
        # A batch of only some classes would calibrate for those alone.
        is_whole = len(np.unique(batch.condition_codes)) > len(statistics.conditions) / 2
        if is_whole and statistics.cell_counts.sum() >= 1.1 * self.calibrated_on_:
            self._calibrate([self.left_out_, self._score_left_out(batch)])

    def _score_left_out(self, batch: Batch) -> LeftOut:
        folds = Folds(self._scorer.system, batch, self.domain_units_, self.domain_noise_)
        if not folds.plans:
            return LeftOut(np.empty((2, 0, len(batch.conditions))), np.empty(0, int), np.empty(0))
        return self._score_folds(folds)

    def _score_folds(self, folds: Folds) -> LeftOut:
        return folds.left_out(self._scorer.score_folds(folds, self.n_jobs))

    @property
    def _scorer(self) -> "MarginalFit | SpatialFit":
        return cast("MarginalFit | SpatialFit", self.means_fit_)

    def _calibrate(self, parts: list[LeftOut]) -> None:
        if not parts:
            raise ValueError("calibration is empty. Pass the examples of a few training domains.")
        self.left_out_ = LeftOut.join(parts)
        self.calibrated_on_ = float(self.statistics_.cell_counts.sum())
        n_varying = int((self.means_fit_.estimate("sigma") > 0).sum()) or 1
        self.tempering_ = Tempering.learn(self.left_out_, self._log_priors(), n_varying)

    def _joint_log_likelihood(self, batch: Batch, posterior: Any) -> Array:
        domains, new = self._locate(batch)
        predictive = self.means_fit_.predictive(new, self.n_jobs)
        if posterior is not None:
            from bayes_fmri.models.hierarchy.sampled import predictive_from_draws

            predictive = predictive_from_draws(
                predictive, posterior, self.means_fit_, self._axes(), new
            )
        counts = self.statistics_.cell_counts
        units, noise, own_examples = (
            np.concatenate([known, np.full(len(new), unknown)])
            for known, unknown in (
                (self.domain_units_, 1.0),
                (self.domain_noise_, 1.0),
                (counts.sum(axis=1), 0.0),
            )
        )
        examples = Examples(batch.values, domains, self._standard_covariates(batch), units, noise)
        if self.tempering_ is None:
            scores = normal_scores(distances(examples, predictive, None, self.n_jobs))
        else:
            scores = self._scorer.class_scores(examples, predictive, new, self.n_jobs)
            scores = self.tempering_.apply(scores, own_examples[domains])
        if self.method != "individual":
            return np.asarray(scores + self._log_priors())
        with np.errstate(divide="ignore"):
            own_priors = (
                counts if self.priors is None else (counts > 0) * np.exp(self._log_priors())
            )
            return np.asarray(scores + np.log(own_priors)[domains])
