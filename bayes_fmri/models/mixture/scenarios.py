"""Class scores when it is uncertain which cluster a domain is in, and their calibration."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Label, match_domains
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.calibration import LeftOut, plan_folds
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.protocols import Predictive
from bayes_fmri.models.hierarchy.scoring import Examples, distances, student_scores
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.tempering import Tempering
from bayes_fmri.models.mixture.clustering import with_clusters
from bayes_fmri.models.mixture.fit import MixtureFit
from bayes_fmri.models.mixture.partitions import Partitions


@dataclass(frozen=True)
class Scenarios:
    """Log densities of examples under each way that their domains may be clustered.

    Attributes
    ----------
    scores : ndarray of shape (2, n_examples, n_scenarios, n_conditions)
        By the domain's own means, and by the population's.
    chances : ndarray of shape (n_examples, n_scenarios)
        Zero where an example has fewer scenarios than others.
    """

    scores: Array
    chances: Array

    def mixed(self, tempering: Tempering, own_examples: Array) -> Array:
        """Tempered log densities of shape (n_examples, n_conditions), summed over scenarios."""
        flat = self.scores.reshape(2, len(self.chances), -1)
        return self.sum_over(tempering.apply(flat, own_examples).reshape(self.scores.shape[1:]))

    def sum_over(self, scores: Array) -> Array:
        """Mix log densities (..., n_examples, n_scenarios, n_conditions) over the scenarios."""
        with np.errstate(divide="ignore"):
            weighted = scores + np.log(self.chances)[..., None]
        top = weighted.max(axis=-2, keepdims=True)
        return np.asarray(np.log(np.exp(weighted - top).sum(axis=-2)) + top[..., 0, :])


def calibrating(
    parts: list[tuple[Scenarios, Array, Array]], log_priors: Array, n_features: int
) -> LeftOut:
    """Sum left-out (scenarios, truth, own_examples) over the scenarios, ready for tempering.

    The sum depends on the tempering that it is meant to yield, so the two are iterated.
    """
    tempering = Tempering(n_features**-0.5, n_features**-0.5, 1.0, 1.0)
    for turn in range(3):
        summed = []
        for scenarios, truth, own_examples in parts:
            factors = tempering.apply(np.ones((2, len(truth), 1)), own_examples)
            scores = scenarios.sum_over(scenarios.scores * factors[..., None]) / factors
            summed.append(LeftOut(scores, truth, own_examples))
        left_out = LeftOut.join(summed)
        if turn < 2:
            tempering = Tempering.learn(left_out, log_priors, n_features)
    return left_out


def score_scenarios(
    fit: MixtureFit,
    examples: Examples,
    new_domains: list[Label],
    n_jobs: int | None,
    from_draws: Predictive | None = None,
) -> Scenarios:
    """Score examples whose new domains follow the fitted ones, and have no units or noise listed.

    A fitted domain's scenarios are the likely partitions, and a new one's are the clusters that it
    may join. ``from_draws`` replaces ``fit.predictive``, and has averaged over the partitions.
    """
    values, domains, covariates = examples[:3]
    n_fitted, (placed, joining) = len(fit.labels), fit.placements(new_domains)
    scales = [np.append(scale, np.ones(len(placed))) for scale in examples[3:]]
    best = from_draws or fit.predictive(new_domains, n_jobs)
    population = fit.plain.solution.fixed[: best.mean.shape[1]]
    known, new = np.flatnonzero(domains < n_fitted), np.flatnonzero(domains >= n_fitted)
    jobs = []
    if len(known) and from_draws is not None:
        jobs.append((known, 0, 1.0, domains[known], fit.labels))
    elif len(known):
        averaged = zip(fit.averaged.probabilities, fit.averaged.labels, strict=True)
        jobs += [(known, i, p, domains[known], labels) for i, (p, labels) in enumerate(averaged)]
    if len(new):
        first = n_fitted + (domains[new] - n_fitted) * len(joining)
        jobs += [(new, i, p, first + i, fit.labels) for i, p in enumerate(joining)]
    chances = np.zeros((len(values), max(job[1] for job in jobs) + 1))
    sums = np.empty((4, *chances.shape, len(population)))
    for rows, scenario, chance, positions, labels in jobs:
        predictive = best
        if not np.array_equal(labels, fit.labels):
            predictive = fit.given(labels, n_jobs).predictive([])
        some = values if len(rows) == len(values) else values[rows]
        located = Examples(some, positions, covariates[rows], *scales)
        chances[rows, scenario] = chance
        sums[:, rows, scenario:] = distances(located, predictive, population, n_jobs)[:, :, None]
    scores = student_scores(sums.reshape(4, len(values), -1))
    return Scenarios(scores.reshape(2, *sums.shape[1:]), chances)


def score_left_out_scenarios(
    fit: MixtureFit, batch: Batch, scales: tuple[Array, Array], n_jobs: int | None
) -> list[tuple[Scenarios, Array, Array]]:
    """Score examples of ``batch`` by fits that lack them, under the best partition.

    A domain that is left out whole is scored as a new one, whose cluster is unknown.
    """
    statistics, system, (units, noise) = fit.statistics, fit.best.system, scales
    position = match_domains(statistics.effects, statistics.domains, batch.domains.labels)
    truth = np.searchsorted(statistics.conditions, batch.conditions)[batch.condition_codes]
    keys = statistics.covariates.keys if statistics.covariates else []
    covariates = system.basis.standardize(batch.covariates_for(keys))
    certain = Partitions(fit.labels[None], np.ones(1))
    parts = []
    for fold in plan_folds(batch, statistics, system.prior.varying):
        rows = np.concatenate([fold.rows, fold.new_rows])
        examples = batch.take(rows, slice(None)).in_units(units[position])
        removed = CellStatistics.from_batch(examples, np.arange(len(fold.rows)), n_jobs)
        removed = removed.scaled(1 / noise[position, None], np.ones(1))
        reduced = statistics.without(removed, fold.new_domains)
        plain, best = (
            MarginalFit.at_centre(replace(whole, statistics=left), n_jobs)
            for whole, left in (
                (fit.plain.system, reduced),
                (system, with_clusters(reduced, fit.labels)),
            )
        )
        gone, domains = np.flatnonzero(fold.new_domains), position[examples.domains.codes]
        places = np.arange(len(units))
        places[gone] = len(units) + np.arange(len(gone))
        found = score_scenarios(
            replace(fit, plain=plain, best=best, partitions=certain),
            Examples(
                examples.values, places[domains], covariates[rows], np.ones(len(units)), noise
            ),
            [statistics.domains[index] for index in gone],
            n_jobs,
        )
        counts = np.round(reduced.cell_counts * noise[:, None])
        fair = counts.any(axis=0)[truth[rows]]  # A class with no example left cannot be judged.
        scenarios = Scenarios(found.scores[:, fair], found.chances[fair])
        parts.append((scenarios, truth[rows][fair], counts.sum(axis=1)[domains][fair]))
    return parts
