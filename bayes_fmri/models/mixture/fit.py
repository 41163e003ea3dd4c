"""Cell means under clustered domains. Given a partition, a cluster is one more domain type."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Label, domain_names
from bayes_fmri.models.hierarchy.batch import Examples
from bayes_fmri.models.hierarchy.effects import EffectsPosterior
from bayes_fmri.models.hierarchy.left_out import Folds
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.protocols import Axes, Dims, Predictive
from bayes_fmri.models.hierarchy.scoring import Scenarios
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.system_fit import SystemFit
from bayes_fmri.models.mixture.clustering import ClusterSettings, cluster_domains
from bayes_fmri.models.mixture.evidence import Source
from bayes_fmri.models.mixture.partitions import Partitions
from bayes_fmri.models.mixture.posterior import MixturePosterior, regroup
from bayes_fmri.models.mixture.scenarios import score_folds, score_scenarios

# The fast path averages over this many partitions at most.
_MOST_AVERAGED = 12
# Draws hold a matrix of co-clustering indicators for up to this many domains.
_MOST_PAIRED = 100


@dataclass(frozen=True)
class MixtureFit(SystemFit):
    """The posterior over partitions, and the variances given the most probable one.

    Attributes
    ----------
    plain : MarginalFit
        The fit with no clusters, which gives the population's means.
    best : MarginalFit
        The fit given the most probable partition; ``plain`` itself if that has one cluster.
    partitions : Partitions
    sources : list of Source
        The evidence behind ``partitions``.
    concentration : float
    """

    plain: MarginalFit
    best: MarginalFit
    partitions: Partitions
    sources: list[Source]
    concentration: float

    @classmethod
    def build(
        cls,
        system: System,
        settings: ClusterSettings,
        rng: np.random.Generator,
        n_jobs: int | None,
    ) -> "MixtureFit":
        """Cluster the domains of ``system``, and fit the best partition."""
        plain = MarginalFit.at_centre(system, n_jobs)
        partitions, evidence, given_best = cluster_domains(plain, settings, rng)
        sources = [Source(one.name, one.n_effective, one.is_gradient) for one in evidence]
        best = MarginalFit.at_mode(given_best, n_jobs)
        plain = plain if partitions.labels[0].any() else best
        return cls(plain, best, partitions, sources, settings.concentration)

    @property
    def labels(self) -> Array:
        """The most probable partition."""
        return np.asarray(self.partitions.labels[0])

    @property
    def system(self) -> System:  # type: ignore[override]
        """The system with no clusters, whose contrasts are of the average domain."""
        return self.plain.system

    @property
    def effect_names(self) -> list[str]:
        """The variance components."""
        return self.best.effect_names

    @property
    def dims(self) -> dict[str, Dims]:
        """The dimensions of each estimate."""
        dims = self.best.dims | {"cluster": ("domain",), "n_clusters": ()}
        paired = len(self.labels) <= _MOST_PAIRED
        return dims | ({"coclustering": ("domain", "other_domain")} if paired else {})

    @property
    def coords(self) -> dict[str, Any]:
        """The second axis of the co-clustering matrix."""
        return {"other_domain": domain_names(self.statistics.domains)}

    @cached_property
    def averaged(self) -> Partitions:
        """The partitions that the fast path averages over."""
        if not self.labels.any():
            return Partitions(self.labels[None], np.ones(1))
        return self.partitions.thinned(_MOST_AVERAGED)

    def given(self, labels: Array, n_jobs: int | None = None) -> MarginalFit:
        """The means under another partition, at the variances of the best."""
        if np.array_equal(labels, self.labels):
            return self.best
        solution = self.best.solution
        fit = MarginalFit.at_ratios(regroup(self.best.system, labels), solution.log_ratios, n_jobs)
        return replace(fit, solution=fit.solution._replace(noise=solution.noise))

    def estimate(self, name: str) -> Array:
        """One of the estimates in ``dims``, or ``theta_sd`` or ``mu_sd`` given the variances."""
        if name == "coclustering":
            return self.partitions.coclustering()
        if name in ("cluster", "n_clusters"):
            return self.labels if name == "cluster" else self.partitions.n_clusters[0]
        if name in ("tau", "sigma") or not self.labels.any():
            return self.best.estimate(name)
        of = name.removesuffix("_sd")
        centre = self.best.estimate(of)
        shift, squares = np.zeros(centre.shape), np.zeros(centre.shape)
        for labels, weight in zip(self.averaged.labels, self.averaged.probabilities, strict=True):
            fit = self.given(labels)
            gap = fit.estimate(of) - centre
            shift += weight * gap
            if name != of:
                squares += weight * (gap**2 + fit.estimate(name) ** 2)
        return np.asarray(centre + shift if name == of else np.sqrt(squares - shift**2))

    def placements(self, new_domains: list[Label]) -> tuple[list[Label], Array]:
        """Each new domain in every cluster and then in one of its own, and the chances of those."""
        if not self.labels.any():
            return new_domains, np.ones(1)
        chances = np.append(np.bincount(self.labels), self.concentration)
        placed = [(*domain, cluster) for domain in new_domains for cluster in range(len(chances))]
        return placed, chances / chances.sum()

    def predictive(self, new_domains: list[Label], n_jobs: int | None) -> Predictive:
        """Given the best partition: the fitted domains, then the ``placements`` of the new ones."""
        return self.best.predictive(self.placements(new_domains)[0], n_jobs)

    def slope_shift(self, n_jobs: int | None) -> Array:
        """As ``MarginalFit.slope_shift``, given the best partition."""
        return self.best.slope_shift(n_jobs)

    def class_scores(
        self,
        examples: Examples,
        new_domains: list[Label],
        n_jobs: int | None,
        drawn: Predictive | None = None,
    ) -> Scenarios:
        """Log densities under the likely partitions, or in each cluster that a domain may join."""
        return score_scenarios(self, examples, new_domains, n_jobs, drawn)

    def score_folds(self, folds: Folds, n_jobs: int | None) -> Scenarios:
        """``class_scores`` of the folds' examples, by fits that lack them."""
        if not self.labels.any():
            return self.plain.score_folds(folds, n_jobs)
        return score_folds(self, folds, n_jobs)

    def posterior(self, features: Array, axes: Axes, n_jobs: int | None) -> MixturePosterior:
        """The posterior of some features. That of the partition comes from all of them."""
        best = EffectsPosterior(self.best.system.select(features), axes, self.best.dims, n_jobs)
        with_pairs = "coclustering" in self.dims
        return MixturePosterior(best, self.partitions, self.concentration, with_pairs)
