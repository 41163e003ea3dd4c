"""Hierarchical Gaussian naive Bayes."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Label
from bayes_fmri.models.calibration.calibrator import Calibration
from bayes_fmri.models.estimators.classifier import HierarchicalClassifier
from bayes_fmri.models.hierarchy.batch import Batch, Examples
from bayes_fmri.models.hierarchy.naive_bayes import NaiveBayesDecoder, NaiveBayesFit
from bayes_fmri.models.hierarchy.prior import FixedPrior
from bayes_fmri.models.hierarchy.scoring import distances, normal_scores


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
        Class probabilities; by default their frequencies, within the studies that ran each class.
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
    tempering_ : Calibration or None
    statistics_ : CellStatistics

    Examples
    --------
    >>> y, subject = np.tile(["face", "house"], 12), np.repeat(["a", "b", "c"], 8)
    >>> X = np.random.default_rng(0).normal(size=(24, 5)) + 3 * (y == "house")[:, None]
    >>> model = HierarchicalGNB().fit(X, y, domains=subject)
    >>> model.predict(X[:2], domains=["a", "new"]).tolist()
    ['face', 'house']
    >>> dict(model.theta_.sizes)
    {'domain': 3, 'condition': 2, 'feature': 5}
    """

    decoder_: NaiveBayesDecoder | None
    _weighs_noise = True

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

    @property
    def _has_parts(self) -> bool:  # type: ignore[override]
        return self.method == "marginal"

    @property
    def tempering_(self) -> Calibration | None:
        """The weights that calibrate the log densities; None for the published methods."""
        return self.decoder_.calibration if self.decoder_ else None

    def _learn_decoder(self, batches: Iterable[Batch], earlier: Any) -> NaiveBayesDecoder | None:
        if self.method != "marginal":
            return None
        fit, scales = cast(NaiveBayesFit, self.means_fit_), (self.domain_units_, self.domain_noise_)
        return NaiveBayesDecoder.learn(fit, batches, scales, earlier, self.n_jobs)

    def _log_likelihood(self, examples: Examples, new: list[Label], posterior: Any) -> Array:
        fit, drawn = cast(NaiveBayesFit, self.means_fit_), None
        if posterior is not None:
            from bayes_fmri.models.hierarchy.sampled import predictive_from_draws

            fast = fit.predictive(new, self.n_jobs)
            drawn = predictive_from_draws(fast, posterior, fit, self._axes(), new)
        if self.decoder_ is not None:
            return self.decoder_.log_likelihood(fit, examples, new, drawn, self.n_jobs)
        predictive = drawn or fit.predictive(new, self.n_jobs)
        scores = normal_scores(distances(examples, predictive, None, self.n_jobs))
        if self.method == "individual":  # Each domain has its own classes, and their shares.
            counts = self.statistics_.cell_counts
            with np.errstate(divide="ignore"):
                shares = np.log(counts / counts.sum(axis=0) if self.priors is None else counts > 0)
            scores += shares.astype(float)[examples.domains]
        return scores
