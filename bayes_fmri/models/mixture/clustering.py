"""From a fit with no clusters to the posterior over partitions."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri.data.domains import Effects
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.mixture.evidence import (
    WeightedProfiles,
    drop_repeats,
    fit_sources,
    lay_out,
    within_variance,
)
from bayes_fmri.models.mixture.moves import PartitionPosterior
from bayes_fmri.models.mixture.partitions import Partitions, best_partition
from bayes_fmri.models.mixture.profiles import Profiles, measure_profiles
from bayes_fmri.models.mixture.residuals import DomainCovariance

_MOST_ROUNDS = 6
# Clusters not yet found look like correlation, so the first search overrates the evidence.
_FIRST_OPTIMISM = 20.0
# What one more parameter per domain must save in each domain's deviance, as in Akaike's criterion.
_GAIN_COST = 2.0


@dataclass(frozen=True)
class ClusterSettings:
    """The prior over partitions, and the length of the chain."""

    concentration: float
    max_clusters: int
    n_sweeps: int


class _Found(NamedTuple):
    """The best partition, and the evidence that it was found by."""

    labels: Array
    split: Array  # the latest with several clusters, though they may have become gradients since
    sources: list[WeightedProfiles]
    target: PartitionPosterior


def with_clusters(statistics: CellStatistics, labels: Array) -> CellStatistics:
    """With the clusters as one more domain type, whose column comes last."""
    name = "cluster"
    while name in statistics.effects.columns:
        name = f"latent {name}"
    pairs = zip(statistics.domains, labels.tolist(), strict=True)
    effects = Effects((*statistics.effects.types, (name,)))
    return statistics.relabelled(effects, [(*domain, label) for domain, label in pairs])


@one_blas_thread()
def cluster_domains(
    plain: MarginalFit, settings: ClusterSettings, rng: np.random.Generator
) -> tuple[Partitions, list[WeightedProfiles], System]:
    """The posterior over partitions, its evidence, and the system given the best one.

    Domains get a gain each if that fits better.
    """
    n_domains = len(plain.statistics.domains)
    prior = n_domains, settings.concentration, settings.max_clusters
    parts = measure_profiles(plain) if n_domains > 2 else []
    systems = {np.zeros(n_domains, np.intp).tobytes(): plain.system}

    def given(labels: Array) -> System:
        if (key := labels.tobytes()) not in systems:
            systems[key] = System.build(with_clusters(plain.statistics, labels), "empirical")
        return systems[key]

    found = _search(given, parts, prior, rng)
    varies = found.labels.any() or any(source.is_gradient for source in found.sources)
    divided = [part.less_gains() for part in parts] if varies else []

    def gains_pay(labels: Array, sources: list[WeightedProfiles]) -> bool:
        """Whether gains and these clusters beat the clusters ``found``, by Akaike's criterion."""
        n_effective = {s.name: s.n_effective for s in sources if not s.is_gradient}
        advantage, fewer = 0.0, (found.split.max() - labels.max()) / n_domains
        for before, after in zip(parts, divided, strict=True):
            left = within_variance(before, found.split), within_variance(after, labels)
            if min(left) > 0 and after.name in n_effective:
                saved = np.log(left[0] / left[1]) + fewer
                advantage += n_effective[after.name] * saved - _GAIN_COST
        return advantage > 0

    # Gains that explain nothing, within these clusters or in their place, are not worth a search.
    trials = (found.split, 0 * found.split) if any(np.ptp(p.gains) for p in divided) else ()
    if any(gains_pay(labels, found.sources) for labels in trials):
        other = _search(given, divided, prior, rng)
        # Dividing can cut a gradient in two, so it may confirm clusters but not bring the first.
        is_supported = found.labels.any() or np.array_equal(other.labels, found.split)
        found = other if is_supported and gains_pay(other.labels, other.sources) else found
    partitions = Partitions.of(found.target, found.labels, settings.n_sweeps, rng)
    return partitions, found.sources, given(partitions.labels[0])


def _search(
    given: Callable[[Array], System],
    parts: list[Profiles],
    prior: tuple[int, float, int],
    rng: np.random.Generator,
) -> _Found:
    """Find the best partition and weigh the evidence in turns; the weights are then held fixed."""
    n_domains = prior[0]
    labels = split = np.zeros(n_domains, np.intp)
    types = given(labels).statistics.effects.types
    gradients: dict[str, list[Array]] = {part.name: [] for part in parts}
    for turn in range(_MOST_ROUNDS):
        system, sources = given(labels), []
        for part in parts:
            found = fit_sources(
                part,
                _covariance(part, system, types),
                labels,
                gradients[part.name] if turn else None,
            )
            if found and not turn:
                hopeful = min(_FIRST_OPTIMISM * found[0].n_effective, part.n_values)
                found = [replace(found[0], n_effective=hopeful)]
            sources += found
        sources = drop_repeats(sources, n_domains)
        target, correlations = lay_out(sources, *prior)
        clear = np.reshape([one.clear_separations for one in sources], target.separations.shape)
        search = target._replace(separations=clear)
        previous, labels = labels, best_partition(search, correlations, rng)
        split = labels if labels.any() else split
        if turn and np.array_equal(previous, labels):
            break
    return _Found(labels, split, sources, target)


def _covariance(part: Profiles, system: System, types: Container[object]) -> DomainCovariance:
    """Within clusters, each domain's own variance and the covariance from other domain types."""
    ratios = np.exp(system.prior.location + system.prior.spread.clip(max=1.5) ** 2 / 2)
    design = system.design
    by_domain = design.levels[:: design.n_conditions].T
    own, shared = part.noise.copy(), np.empty((len(part.noise), 0))
    for component, ratio, levels in zip(design.components, ratios, by_domain, strict=True):
        if component.columns not in types:  # The clusters.
            continue
        if component.per_condition:
            levels = levels // design.n_conditions
            ratio /= design.n_conditions if part.name == "baseline" else 1
        elif part.name != "baseline":
            continue
        if levels.max() + 1 == len(levels):
            own += ratio
        else:
            members = levels[part.domains, None] == np.arange(levels.max() + 1)
            shared = np.hstack([shared, np.sqrt(ratio) * members])
    return DomainCovariance(own / part.coverage / part.gains**2, shared / part.gains[:, None])
