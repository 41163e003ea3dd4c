"""A naive Bayes classifier whose domains fall into clusters."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri.models.gnb import HierarchicalGNB
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.calibration import Folds, LeftOut
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.protocols import Axes, Dims
from bayes_fmri.models.hierarchy.scoring import Examples
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.mixture.clustering import Settings
from bayes_fmri.models.mixture.fit import MixtureFit
from bayes_fmri.models.mixture.partitions import Partitions
from bayes_fmri.models.mixture.scenarios import score_folds, score_scenarios

if TYPE_CHECKING:
    import xarray as xr

# Clustering holds several domain x domain matrices, and multiplies them.
_MOST_DOMAINS = 3000


class DomainMixture(HierarchicalGNB):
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
        Class probabilities; by default their frequencies over all domains.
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
    tempering_ : Tempering
    statistics_ : CellStatistics
    """

    means_fit_: MixtureFit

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
        return self._label(self.partitions_.coclustering(), ("domain", "other_domain"))

    @property
    def labels_(self) -> "xr.DataArray":
        """Each domain's cluster in the most probable partition, numbered in order of appearance."""
        return self._label(self.partitions_.labels[0].copy(), ("domain",))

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

    def summary(self) -> pd.Series:
        """What was fitted, the clusters, and how many independent values they rest on."""
        rows = super().summary()
        rows["cluster sizes"] = ", ".join(map(str, np.bincount(self.means_fit_.labels)))
        rows["P(one cluster)"] = f"{float(self.n_clusters_probabilities_[0]):.3f}"
        main = [channel for channel in self.means_fit_.channels if not channel.is_gradient]
        for channel in main:
            rows[f"effective values, {channel.name}"] = f"{channel.n_effective:,.0f}"
        rows["gradients"] = len(self.means_fit_.channels) - len(main)
        return rows

    def map_estimates(self, posterior: "xr.Dataset") -> "xr.Dataset":
        """The fast path's values of the variables in ``posterior``, for ``compare_map_mcmc``."""
        # Cluster numbers are names, with no distance between them.
        return super().map_estimates(posterior.drop_vars("cluster", errors="ignore"))

    def _label(self, values: Array, dims: Dims) -> "xr.DataArray":
        return self._axes().label(values, dims)

    def _axes(self, features: Array | slice = slice(None)) -> Axes:
        coords = super()._axes(features).coords
        return Axes(coords | {"other_domain": coords["domain"]})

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

    def _fit_statistics(self, statistics: CellStatistics) -> None:
        super()._fit_statistics(statistics)
        plain: object = self.means_fit_
        assert isinstance(plain, MarginalFit)
        self.means_fit_ = MixtureFit.build(
            plain,
            Settings(float(self.concentration), int(self.max_clusters), int(self.n_sweeps)),
            np.random.default_rng(self.random_state),
            self.n_jobs,
        )

    def _score_folds(self, folds: Folds) -> LeftOut:
        fit = self.means_fit_
        if not fit.labels.any():
            return folds.left_out(fit.plain.score_folds(folds, self.n_jobs))
        return score_folds(fit, folds, self._log_priors(), self.n_jobs)

    def _joint_log_likelihood(self, batch: Batch, posterior: Any) -> Array:
        fit, (domains, new) = self.means_fit_, self._locate(batch)
        from_draws = None
        if posterior is not None:
            from bayes_fmri.models.hierarchy.sampled import predictive_from_draws

            fast, placed = fit.predictive(new, self.n_jobs), fit.placements(new)[0]
            from_draws = predictive_from_draws(fast, posterior, fit.best, self._axes(), placed)
        scales = self.domain_units_, self.domain_noise_
        examples = Examples(batch.values, domains, self._standard_covariates(batch), *scales)
        scenarios = score_scenarios(fit, examples, new, self.n_jobs, from_draws)
        own_examples = np.append(self.statistics_.cell_counts.sum(axis=1), np.zeros(len(new)))
        assert self.tempering_ is not None
        # A few examples are enough to make a domain as familiar as its cluster.
        if fit.labels.any():
            own_examples = np.where(own_examples > 0, self.tempering_.typical, 0.0)
        return np.asarray(
            scenarios.mixed(self.tempering_, own_examples[domains]) + self._log_priors()
        )
