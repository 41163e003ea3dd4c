"""Draws of the partition, of the variances, and of the means given both."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.checks import IndependentChecks
from bayes_fmri.models.hierarchy.design import Design
from bayes_fmri.models.hierarchy.posterior import SystemPosterior
from bayes_fmri.models.hierarchy.protocols import MeanHook, Rows
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.mixture.partitions import Partitions


def regroup(system: System, labels: Array) -> System:
    """A system with clusters, under another partition and the same prior."""
    if not labels.any():
        # With no clusters their variance is the domains' own, as if each were a cluster.
        labels = np.arange(len(labels))
    pairs = zip(system.statistics.domains, labels.tolist(), strict=True)
    domains = [(*domain[:-1], label) for domain, label in pairs]
    statistics = replace(system.statistics, domains=domains)
    design = Design.build(statistics, system.design.n_covariates, system.design.components)
    return replace(system, statistics=statistics, design=design)


@dataclass(frozen=True)
class MixturePosterior(IndependentChecks):
    """The posterior given the best partition, with each draw's means under its own."""

    given_best: SystemPosterior
    partitions: Partitions
    with_pairs: bool

    def marginal_model(self) -> Any:
        """The PyMC model of the variances given the best partition, with no means."""
        return self.given_best.marginal_model()

    def explicit_model(self, rows: Rows | None, mean_hook: MeanHook | None) -> Any:
        """The PyMC model given the best partition, with every mean explicit."""
        return self.given_best.explicit_model(rows, mean_hook)

    def recover(self, draws: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """Complete the marginal model's draws with partitions and means."""
        return self._with_partitions(self.given_best.recover(draws, rng), rng)

    def exact_draws(self, n_draws: int, rng: np.random.Generator) -> dict[str, Array]:
        """Independent draws."""
        return self._with_partitions(self.given_best.exact_draws(n_draws, rng), rng)

    def _with_partitions(
        self, draws: dict[str, Array], rng: np.random.Generator
    ) -> dict[str, Array]:
        labels, sigma = self.partitions.labels, draws["sigma"]
        chosen = rng.choice(len(labels), len(sigma), p=self.partitions.probabilities)
        for index in np.unique(chosen[chosen > 0]) if labels[0].any() else []:
            rows = np.flatnonzero(chosen == index)
            tau, noise = draws["tau"][rows], sigma[rows, None]
            log_ratios = 2 * np.log(np.divide(tau, noise, out=np.ones(tau.shape), where=noise > 0))
            other = replace(self.given_best, system=regroup(self.given_best.system, labels[index]))
            redrawn = other.recover({"sigma": sigma[rows], "log_ratio": log_ratios}, rng)
            for name, values in redrawn.items():
                draws[name][rows] = values
        drawn = labels[chosen]
        draws |= {"cluster": drawn, "n_clusters": drawn.max(axis=1) + 1}
        if self.with_pairs:
            draws["coclustering"] = (drawn[:, :, None] == drawn[:, None]).astype(np.int8)
        return draws
