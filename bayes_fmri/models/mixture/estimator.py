"""A naive Bayes classifier whose domains fall into clusters."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.calibration import score_left_out
from bayes_fmri.models.hierarchy.classifier import HierarchicalClassifier
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.protocols import Axes, Dims
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.mixture.clustering import Settings
from bayes_fmri.models.mixture.fit import MixtureFit
from bayes_fmri.models.mixture.partitions import Partitions
from bayes_fmri.models.mixture.scenarios import LeftOutScenarios, score_reclustered, score_scenarios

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
        n_sweeps: int = 1000,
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
        for channel in self.means_fit_.channels:
            rows[f"effective values, {channel.name}"] = f"{channel.n_effective:,.0f}"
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
            lambda system: MarginalFit.at_mode(system, self.n_jobs),
            np.random.default_rng(self.random_state),
        )

    def _learn_from_examples(self, batches: Iterable[Batch]) -> None:
        self._calibrate([part for batch in batches for part in self._score_left_out(batch)])

    def _update(self, statistics: CellStatistics, batch: Batch) -> None:
        same_classes = len(statistics.conditions) == len(self.statistics_.conditions)
        was_clustered = self.n_clusters_ > 1
        self._fit_statistics(statistics)
        if not same_classes or was_clustered != (self.n_clusters_ > 1):
            self._learn_from_examples([batch])
        elif statistics.cell_counts.sum() >= 1.1 * self.calibrated_on_:
            self._calibrate([self.left_out_, *self._score_left_out(batch)])

    def _score_left_out(self, batch: Batch) -> list[LeftOutScenarios]:
        fit, units = self.means_fit_, self.domain_units_
        if self.n_clusters_ > 1:
            rng = np.random.default_rng(self.random_state)
            if parts := score_reclustered(fit, batch, units, self.n_jobs, rng):
                return parts
        return [
            LeftOutScenarios.certain(score_left_out(fit.plain.system, batch, units, self.n_jobs))
        ]

    def _calibrate(self, parts: list[LeftOutScenarios]) -> None:
        if not parts:
            raise ValueError("calibration is empty. Pass the examples of a few training domains.")
        self.left_out_ = LeftOutScenarios.join(parts)
        self.calibrated_on_ = float(self.statistics_.cell_counts.sum())
        n_varying = max(int(self.means_fit_.plain.system.prior.varying.sum()), 1)
        self.tempering_ = self.left_out_.tempering(self._log_priors(), n_varying)

    def _joint_log_likelihood(self, batch: Batch, posterior: Any) -> Array:
        fit, (domains, new) = self.means_fit_, self._locate(batch)
        from_draws = None
        if posterior is not None:
            from bayes_fmri.models.hierarchy.sampled import predictive_from_draws

            fast, placed = fit.predictive(new, self.n_jobs), fit.placements(new)[0]
            from_draws = predictive_from_draws(fast, posterior, fit.best, self._axes(), placed)
        examples = batch.values, domains, self._standard_covariates(batch)
        scenarios = score_scenarios(fit, examples, new, self.domain_units_, self.n_jobs, from_draws)
        own_examples = np.append(self.statistics_.cell_counts.sum(axis=1), np.zeros(len(new)))
        scores = scenarios.mixed(self.tempering_.factors(own_examples)[domains])
        return np.asarray(scores + self._log_priors())
