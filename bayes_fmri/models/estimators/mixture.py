"""A naive Bayes classifier whose domains fall into clusters."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri.data.domains import Label
from bayes_fmri.models.calibration.calibrator import Calibration
from bayes_fmri.models.estimators.classifier import HierarchicalClassifier
from bayes_fmri.models.hierarchy.batch import Batch, Examples
from bayes_fmri.models.hierarchy.naive_bayes import NaiveBayesDecoder
from bayes_fmri.models.hierarchy.protocols import Axes
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.mixture.clustering import ClusterSettings
from bayes_fmri.models.mixture.fit import MixtureFit
from bayes_fmri.models.mixture.partitions import Partitions

if TYPE_CHECKING:
    import xarray as xr

# Clustering holds several domain x domain matrices, and multiplies them.
_MOST_DOMAINS = 3000


class DomainMixture(HierarchicalClassifier):
    """``HierarchicalGNB`` with Dirichlet-process clusters, so a subject borrows from those like it.

    The number of clusters is inferred. Where one is most probable, the predictions are those of
    ``HierarchicalGNB``. The evidence for clusters is weighed by how many independent values the
    features really hold, so correlated voxels do not make it overconfident.

    Parameters
    ----------
    concentration : float
        Of the Dirichlet process. Two domains share a cluster with prior probability
        ``1 / (1 + concentration)``.
    max_clusters : int
        Partitions into more clusters are ruled out.
    effects : str, optional
        The domain types, as in ``HierarchicalGNB``. With ``"study/subject"``, subjects are
        clustered on what their studies do not explain.
    covariates : str or list of str, optional
        Columns or index levels to adjust for, such as age, sex or motion.
    priors : "uniform", array-like or mapping, optional
        Class probabilities; by default their frequencies, within the studies that ran each class.
    n_sweeps : int
        Gibbs sweeps over the partition. Up to eight domains, every partition is enumerated instead.
    random_state : int, Generator or None
        Seeds those sweeps.
    n_jobs : int, optional
        Threads; by default every core.

    Attributes
    ----------
    coclustering_, labels_, n_clusters_probabilities_ : xarray.DataArray
    n_clusters_ : int
    partitions_ : Partitions
    theta_, mu_, tau_, sigma_, beta_, variance_shares_ : xarray.DataArray
        With several clusters, ``mu_`` is their centre and ``tau_`` includes the SD between them.
    classes_, class_prior_ : ndarray of shape (n_classes,)
    tempering_ : Calibration
    statistics_ : CellStatistics

    Examples
    --------
    >>> rng, y, subject = np.random.default_rng(0), np.tile([0, 1], 24), np.arange(48) // 8
    >>> patterns = rng.normal(size=(2, 2, 50))  # strategies x classes x voxels
    >>> X = patterns[subject % 2, y] + rng.normal(size=(48, 50))
    >>> DomainMixture().fit(X, y, domains=subject).labels_.values.tolist()
    [0, 1, 0, 1, 0, 1]
    """

    means_fit_: MixtureFit
    decoder_: NaiveBayesDecoder
    _weighs_noise = True

    def __init__(
        self,
        concentration: float = 1.0,
        *,
        max_clusters: int = 20,
        effects: str | None = None,
        covariates: str | Sequence[str] | None = None,
        priors: Any = None,
        n_sweeps: int = 500,
        random_state: Seed = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.concentration = concentration
        self.max_clusters = max_clusters
        self.effects = effects
        self.covariates = covariates
        self.priors = priors
        self.n_sweeps = n_sweeps
        self.random_state = random_state
        self.n_jobs = n_jobs

    @property
    def coclustering_(self) -> "xr.DataArray":
        """The probability that two domains share a cluster, with dims (domain, other_domain)."""
        return self._axes().label(self.partitions_.coclustering(), ("domain", "other_domain"))

    @property
    def labels_(self) -> "xr.DataArray":
        """Each domain's cluster in the most probable partition, numbered in order of appearance."""
        return self._axes().label(self.partitions_.labels[0].copy(), ("domain",))

    @property
    def n_clusters_(self) -> int:
        """The number of clusters in the most probable partition."""
        return int(self.partitions_.n_clusters[0])

    @property
    def n_clusters_probabilities_(self) -> "xr.DataArray":
        """The posterior of the number of clusters."""
        chances = np.bincount(self.partitions_.n_clusters, self.partitions_.probabilities)
        return Axes({"n_clusters": np.arange(1, len(chances))}).label(chances[1:], ("n_clusters",))

    @property
    def partitions_(self) -> Partitions:
        """Partitions (``.labels``) with their ``.probabilities``, the most probable first."""
        check_is_fitted(self)
        return self.means_fit_.partitions

    @property
    def tempering_(self) -> Calibration:
        """The weights that calibrate the log densities."""
        return self.decoder_.calibration

    def summary(self) -> pd.Series:
        """What was fitted, the clusters, and how many independent values they rest on."""
        rows = super().summary()
        rows["cluster sizes"] = ", ".join(map(str, np.bincount(self.means_fit_.labels)))
        rows["P(one cluster)"] = f"{float(self.n_clusters_probabilities_[0]):.3f}"
        main = [source for source in self.means_fit_.sources if not source.is_gradient]
        for source in main:
            rows[f"effective values, {source.name}"] = f"{source.n_effective:,.0f}"
        rows["gradients"] = len(self.means_fit_.sources) - len(main)
        return rows

    def map_estimates(self, posterior: "xr.Dataset") -> "xr.Dataset":
        """The fast path's values of the variables in ``posterior``, for ``compare_map_mcmc``."""
        # Cluster numbers are names, with no distance between them.
        return super().map_estimates(posterior.drop_vars("cluster", errors="ignore"))

    def _check_settings(self, statistics: CellStatistics) -> None:
        super()._check_settings(statistics)
        if not isinstance(self.concentration, Real) or not 0 < self.concentration < np.inf:
            raise ValueError(f"concentration={self.concentration!r} must be a positive number.")
        for name, count in {"max_clusters": self.max_clusters, "n_sweeps": self.n_sweeps}.items():
            if not isinstance(count, Integral) or count < 1:
                raise ValueError(f"{name}={count!r} must be a positive integer.")
        if len(statistics.domains) > _MOST_DOMAINS:
            raise ValueError(
                f"DomainMixture clusters at most {_MOST_DOMAINS:,} domains, and there are "
                f"{len(statistics.domains):,}. Make the site or study the domain, or use "
                "HierarchicalGNB."
            )

    def _fit_means(self, statistics: CellStatistics, known_noise: Array | None) -> MixtureFit:
        return MixtureFit.build(
            System.build(statistics, self.prior),
            ClusterSettings(float(self.concentration), int(self.max_clusters), int(self.n_sweeps)),
            np.random.default_rng(self.random_state),
            self.n_jobs,
        )

    def _learn_decoder(self, batches: Iterable[Batch], earlier: Any) -> NaiveBayesDecoder:
        scales = self.domain_units_, self.domain_noise_
        return NaiveBayesDecoder.learn(self.means_fit_, batches, scales, earlier, self.n_jobs)

    def _placements(self, domain: int) -> dict[int, float]:
        """A new domain may join any cluster, or start its own."""
        n_fitted, chances = len(self.means_fit_.labels), self.means_fit_.placements([])[1]
        first = n_fitted + (domain - n_fitted) * len(chances)
        return {domain: 1.0} if domain < n_fitted else dict(enumerate(chances.tolist(), first))

    def _log_likelihood(self, examples: Examples, new: list[Label], posterior: Any) -> Array:
        fit, drawn = self.means_fit_, None
        if posterior is not None:
            from bayes_fmri.models.hierarchy.sampled import predictive_from_draws

            fast, placed = fit.predictive(new, self.n_jobs), fit.placements(new)[0]
            drawn = predictive_from_draws(fast, posterior, fit.best, self._axes(), placed)
        return self.decoder_.log_likelihood(fit, examples, new, drawn, self.n_jobs)
