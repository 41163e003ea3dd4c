"""Draws of the partition, of the variances, and of the means given both."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.inference.choices import DEFAULT_CHOICES, ModelChoices
from bayes_fmri.models.hierarchy.checks import IndependentChecks
from bayes_fmri.models.hierarchy.design import Design
from bayes_fmri.models.hierarchy.effects import Effect, EffectsPosterior, Route, Units
from bayes_fmri.models.hierarchy.protocols import Dims, MeanHook, Rows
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


def _draw_weights(labels: Array, concentration: float, rng: np.random.Generator) -> Array:
    """The clusters' shares of the stick, given partitions (n_draws, n_domains)."""
    n_draws, size = labels.shape
    cells = (labels + size * np.arange(n_draws)[:, None]).ravel()
    counts = np.bincount(cells, minlength=labels.size).reshape(labels.shape)
    breaks = rng.beta(1 + counts, concentration + size - counts.cumsum(axis=1))
    breaks[:, -1] = 1.0
    left = np.cumprod(1 - breaks[:, :-1], axis=1)
    return np.asarray(breaks * np.column_stack([np.ones(n_draws), left]))


@dataclass(frozen=True)
class MixturePosterior(IndependentChecks):
    """The posterior given the best partition, with each draw's means under its own."""

    given_best: EffectsPosterior
    partitions: Partitions
    concentration: float
    with_pairs: bool

    @property
    def cluster_effects(self) -> list[Effect]:
        """Those of the clusters; none if the best partition has only one."""
        effects, is_split = self.given_best.effects, self.partitions.labels[0].any()
        return [effect for effect in effects if is_split and effect.columns == effects[-1].columns]

    @property
    def latent(self) -> tuple[dict[str, Dims], dict[str, Any]]:
        """With room for every domain to be a cluster of its own."""
        dims, coords = self.given_best.latent
        for effect in self.cluster_effects[:1]:
            dims["weights"] = effect.dims[:1]
            coords[effect.dims[0]] = list(range(len(effect.levels)))
        return dims, coords

    def held_fixed(self, route: Route) -> list[str]:
        """What was fitted to the same examples, and is not drawn."""
        held = self.given_best.held_fixed(route)
        if self.cluster_effects and route == "explicit":
            return held
        return ["the partition that tau and sigma are drawn under", *held]

    def marginal_model(self) -> Any:
        """The PyMC model of the variances given the best partition, with no means."""
        return self.given_best.marginal_model()

    def explicit_model(
        self, rows: Rows | None, mean_hook: MeanHook | None, choices: ModelChoices = DEFAULT_CHOICES
    ) -> Any:
        """The PyMC model with every mean explicit, and the partition by stick breaking."""
        import pymc as pm
        import pytensor.tensor as pt

        from bayes_fmri.models.hierarchy.explicit import add_means, trial_moments
        from bayes_fmri.models.hierarchy.pymc_guided import guided_effects

        best, clustered = self.given_best, [effect.variable for effect in self.cluster_effects]
        if not clustered:
            return best.explicit_model(rows, mean_hook, choices)
        parts, size = best.parts(choices, self.latent), self.partitions.labels.shape[1]
        with parts.model:
            weights = pm.StickBreakingWeights(
                "weights", self.concentration, size - 1, shape=size, dims=parts.dims["weights"]
            )
            cluster = pm.Categorical("cluster", weights, shape=size, dims="domain")
            # As in `regroup`.
            levels = pt.switch(pt.eq(cluster, cluster[0]).all(), np.arange(size), cluster)
            effects = [
                replace(effect, levels=levels) if effect.variable in clustered else effect
                for effect in best.effects
            ]
            standard = pm.Normal
            if choices.guided and rows is not None:
                standard = guided_effects(parts, best.system, effects, rows)
            add_means(parts, best.system, effects, standard)
            if rows is None:
                parts.likelihood()
            else:
                parts.observe(rows, *trial_moments(parts, best.system, rows, mean_hook))
        return parts.finish()

    def under(self, choices: ModelChoices) -> "MixturePosterior":
        """The same."""
        return self

    def log_likelihood_by(
        self, units: Units, draws: dict[str, Array], rows: Rows, is_bounded: bool
    ) -> Array:
        """Of shape (n_draws, n_sets), summed over the clusters that each may join."""
        score, effects = self.given_best.log_likelihood_by, self.cluster_effects
        if not effects:
            return score(units, draws, rows, is_bounded)
        size, total = draws["weights"].shape[1], np.array(-np.inf)
        # Given their other examples, a person is in a cluster that some draw has used.
        for cluster in np.unique(draws["cluster"]) if units.by_example else range(size):
            joined = {e.variable: draws[e.variable][:, [cluster] * size] for e in effects}
            weight = draws["weights"][:, cluster]
            values = score(units, draws | joined, rows, is_bounded)
            total = np.logaddexp(total, values + np.log(np.maximum(weight, 1e-300))[:, None])
        return total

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
        for effect in self.cluster_effects:  # The effects of empty clusters follow their prior.
            used = draws[effect.variable]
            size = used.shape[1] // len(effect.labels) * labels.shape[1]
            draws[effect.variable] = rng.standard_normal((len(used), size, used.shape[2]))
            draws[effect.variable][chosen == 0, : used.shape[1]] = used[chosen == 0]
        for index in np.unique(chosen[chosen > 0]) if labels[0].any() else []:
            rows = np.flatnonzero(chosen == index)
            tau, noise = draws["tau"][rows], sigma[rows, None]
            log_ratios = 2 * np.log(np.divide(tau, noise, out=np.ones(tau.shape), where=noise > 0))
            other = replace(self.given_best, system=regroup(self.given_best.system, labels[index]))
            redrawn = other.recover({"sigma": sigma[rows], "log_ratio": log_ratios}, rng)
            for name, values in redrawn.items():
                draws[name][rows, : values.shape[1]] = values
        drawn = labels[chosen]
        draws |= {"cluster": drawn, "n_clusters": drawn.max(axis=1) + 1}
        if self.cluster_effects:
            draws["weights"] = _draw_weights(drawn, self.concentration, rng)
        if self.with_pairs:
            draws["coclustering"] = (drawn[:, :, None] == drawn[:, None]).astype(np.int8)
        return draws
