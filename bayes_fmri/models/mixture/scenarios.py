"""Class scores when it is uncertain which cluster a domain is in, and their calibration."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Label, match_domains
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.calibration import LeftOut, Tempering, plan_folds
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.protocols import Predictive
from bayes_fmri.models.hierarchy.scoring import class_log_densities
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.mixture.fit import MixtureFit

_MOST_KEPT = 2000
_FOLD_SWEEPS = 100


@dataclass(frozen=True)
class Scenarios:
    """Log densities of examples under each way that their domains may be clustered.

    Attributes
    ----------
    scores : ndarray of shape (n_examples, n_scenarios, n_conditions)
    chances : ndarray of shape (n_examples, n_scenarios)
        Zero where an example has fewer scenarios than others.
    """

    scores: Array
    chances: Array

    def mixed(self, factors: Array) -> Array:
        """Log densities (n_examples, n_conditions), with each example's tempered by its factor."""
        tempered = self.scores * factors[:, None, None]
        if tempered.shape[1] == 1:
            return np.asarray(tempered[:, 0])
        with np.errstate(divide="ignore"):
            return np.asarray(logsumexp(tempered + np.log(self.chances)[..., None], axis=1))


@dataclass(frozen=True)
class LeftOutScenarios:
    """``LeftOut`` with several scenarios for each example."""

    scenarios: Scenarios
    truth: Array
    own_examples: Array

    @classmethod
    def certain(cls, left_out: LeftOut) -> "LeftOutScenarios":
        """With one scenario each."""
        scenarios = Scenarios(left_out.scores[:, None], np.ones((len(left_out.truth), 1)))
        return cls(scenarios, left_out.truth, left_out.own_examples)

    @classmethod
    def join(cls, parts: list["LeftOutScenarios"]) -> "LeftOutScenarios":
        """The most recent examples of ``parts``."""
        width = max(part.scenarios.chances.shape[1] for part in parts)

        def widen(array: Array) -> Array:
            return np.insert(array, [array.shape[1]] * (width - array.shape[1]), 0.0, axis=1)

        columns = zip(
            *(
                (widen(p.scenarios.scores), widen(p.scenarios.chances), p.truth, p.own_examples)
                for p in parts
            ),
            strict=True,
        )
        scores, chances, *rest = (np.concatenate(column)[-_MOST_KEPT:] for column in columns)
        return cls(Scenarios(scores, chances), *rest)

    def tempering(self, log_priors: Array, n_features: int) -> Tempering:
        """The factors that calibrate the mixed scores, which themselves depend on the factors."""
        factors = np.full(len(self.truth), n_features**-0.5)
        for _ in range(1 if self.scenarios.chances.shape[1] == 1 else 4):
            scores = self.scenarios.mixed(factors) / factors[:, None]
            left_out = LeftOut(scores, self.truth, self.own_examples)
            tempering = Tempering.learn(left_out, log_priors, n_features)
            factors = tempering.factors(self.own_examples)
        return tempering


def score_scenarios(
    fit: MixtureFit,
    examples: tuple[Array, Array, Array],
    new_domains: list[Label],
    units: Array,
    n_jobs: int | None,
    from_draws: Predictive | None = None,
) -> Scenarios:
    """Score (values, domains, covariates), where the new domains follow the fitted ones.

    A fitted domain's scenarios are the likely partitions, and a new one's are the clusters that it
    may join. ``from_draws`` replaces ``fit.predictive``, and has averaged over the partitions.
    """
    values, domains, covariates = examples
    n_fitted, (placed, joining) = len(fit.labels), fit.placements(new_domains)
    units = np.concatenate([units, np.ones(len(placed))])
    best = from_draws or fit.predictive(new_domains, n_jobs)
    is_new = domains >= n_fitted
    known, new = np.flatnonzero(~is_new), np.flatnonzero(is_new)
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
    scores = np.zeros((*chances.shape, best.mean.shape[1]))
    for rows, scenario, chance, positions, labels in jobs:
        predictive = best
        if not np.array_equal(labels, fit.labels):
            predictive = fit.given(labels, n_jobs).predictive([])
        some = values if len(rows) == len(values) else values[rows]
        chances[rows, scenario] = chance
        scores[rows, scenario] = class_log_densities(
            some, positions, covariates[rows], predictive, n_jobs, units[: len(predictive.mean)]
        )
    return Scenarios(scores - scores[:, :1].max(axis=2, keepdims=True), chances)


def score_reclustered(
    fit: MixtureFit, batch: Batch, units: Array, n_jobs: int | None, rng: np.random.Generator
) -> list[LeftOutScenarios]:
    """Score examples of ``batch`` by fits that lack them, and that find their own clusters.

    With the full fit's clusters, a left-out example would have helped to place its own domain.
    """
    statistics, system = fit.statistics, fit.plain.system
    position = match_domains(statistics.effects, statistics.domains, batch.domains.labels)
    domains = position[batch.domains.codes]
    truth = np.searchsorted(statistics.conditions, batch.conditions)[batch.condition_codes]
    covariates = batch.covariates_for(statistics.covariates.keys if statistics.covariates else [])
    settings = replace(fit.settings, n_sweeps=min(fit.settings.n_sweeps, _FOLD_SWEEPS))
    parts = []
    for fold in plan_folds(batch, statistics, system.prior.varying):
        rows = np.concatenate([fold.rows, fold.new_rows])
        examples = batch.take(rows, slice(None)).in_units(units[position])
        removed = CellStatistics.from_batch(examples, np.arange(len(fold.rows)), n_jobs)
        reduced = statistics.without(removed, fold.new_domains)
        counts = reduced.cell_counts
        stays, fair = counts.any(axis=1), counts.any(axis=0)[truth[rows]]
        if not fair.any():
            continue
        left = System.build(_some_domains(reduced, stays), "empirical")
        plain = MarginalFit.at_ratios(left, left.prior.location[:, None], n_jobs)
        refit = MixtureFit.build(plain, settings, lambda s: MarginalFit.near_mode(s, n_jobs), rng)
        gone = np.flatnonzero(~stays)
        order = np.argsort(np.concatenate([np.flatnonzero(stays), gone]))
        located = examples.values, order[domains[rows]], left.basis.standardize(covariates[rows])
        new = [statistics.domains[index] for index in gone]
        found = score_scenarios(refit, located, new, np.ones(stays.sum()), n_jobs)
        scenarios = Scenarios(found.scores[fair], found.chances[fair])
        own_examples = counts.sum(axis=1)[domains[rows]]
        parts.append(LeftOutScenarios(scenarios, truth[rows][fair], own_examples[fair]))
    return parts


def _some_domains(statistics: CellStatistics, kept: Array) -> CellStatistics:
    covariates = statistics.covariates
    if covariates is not None:
        cells = np.flatnonzero(np.repeat(kept, len(statistics.conditions)))
        covariates = covariates.select(cells, slice(None))
    return replace(
        statistics,
        domains=[statistics.domains[index] for index in np.flatnonzero(kept)],
        counts=statistics.counts[kept],
        means=statistics.means[kept],
        squares=statistics.squares[kept],
        covariates=covariates,
    )
