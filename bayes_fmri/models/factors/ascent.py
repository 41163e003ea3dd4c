"""One step of coordinate ascent on the evidence lower bound.

Factors are ordered: the target's codes, any taken over from an earlier fit, then the free ones.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import betaln

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel, map_threads
from bayes_fmri.models.factors.algebra import pivot
from bayes_fmri.models.factors.link import TargetLink, fit_link
from bayes_fmri.models.factors.loadings import Loadings, Statistics, update_loadings
from bayes_fmri.models.factors.problem import FactorProblem

# The Beta prior on the share of domains in which a factor is on. It favours all or few.
_SWITCH_PRIOR = 0.1


@dataclass
class Scores:
    """The Gaussian posterior of every unit's factors."""

    mean: Array  # (n_units, n_factors)
    covariance: Array  # (n_patterns, n_factors, n_factors)
    entropy: float

    def moment(self, problem: FactorProblem, labelled_only: bool = False) -> Array:
        """Sum the units' second moments."""
        mean, counts = self.mean, problem.pattern_counts
        if labelled_only:
            mean, counts = mean[problem.labelled[problem.pattern]], counts * problem.labelled
        return np.asarray(mean.T @ mean + self.spread(counts))

    def spread(self, counts: Array) -> Array:
        """Sum the covariances of so many units of each pattern."""
        total = counts @ self.covariance.reshape(len(counts), -1)
        return np.asarray(total.reshape(self.covariance.shape[1:]))


@dataclass
class State:
    """Where the ascent stands. Its lists have an entry for each block."""

    loadings: list[Loadings]
    link: TargetLink
    switches: Array  # (n_domains, n_factors) which factors are on, where domains share a block
    centres: Array  # (n_domains, n_factors) mean factor values
    scores: Scores = field(default_factory=lambda: Scores(np.empty(0), np.empty(0), 0.0))
    statistics: list[Statistics] = field(default_factory=list)
    objective: float = -np.inf


def ascend(problem: FactorProblem, state: State, n_jobs: int | None = 1, rounds: int = 1) -> State:
    """Update the scores, their scale, the link, the loadings and the noise, in that order."""
    scores = infer_scores(problem, state, n_jobs)

    # Moving scale between a factor and its loadings leaves the likelihood alone, and has a
    # closed-form optimum that the other updates would take hundreds of steps to reach.
    moment = scores.moment(problem)
    scale = np.sqrt(moment.diagonal() / problem.n_units)
    scale[: problem.n_given] = 1
    square = scale * scale[:, None]
    entropy = scores.entropy - problem.n_units * np.log(scale).sum()
    scores = Scores(scores.mean / scale, scores.covariance / square, entropy)

    n_targets, link, moment = problem.n_targets, state.link, moment / square
    n_labelled = int(problem.pattern_counts @ problem.labelled)
    linked = moment if n_labelled == problem.n_units else scores.moment(problem, True)
    if problem.n_given > n_targets:  # The link came with the factors that were taken over.
        objective = -0.5 * float(np.sum(link.precision() * linked))
    else:
        relevance = link.relevance / scale[n_targets:] ** 2
        link, objective = fit_link(linked, n_labelled, relevance, rounds=2)
    objective -= (moment - linked).trace() / 2

    def update(b: int) -> tuple[Loadings, float, Statistics, Array]:
        statistics, centres = block_statistics(problem, b, scores, state.switches)
        old = state.loadings[b].rescaled(scale)
        return *update_loadings(old, statistics, n_targets, rounds), statistics, centres

    loadings, objectives, statistics, centres = zip(
        *map_threads(update, range(len(problem.blocks)), n_jobs), strict=True
    )
    objective += sum(objectives) + entropy - (len(scale) - problem.n_given) * free_cost(problem)
    if not state.switches.all():
        objective += switch_log_prior(state.switches[:, n_targets:].sum(axis=0), problem).sum()
    return State(
        list(loadings),
        link,
        state.switches,
        np.concatenate(centres),
        scores,
        list(statistics),
        float(objective),
    )


def free_cost(problem: FactorProblem) -> float:
    """Log prior odds against one more free factor."""
    return float(np.log(problem.n_units))


def switch_log_prior(n_on: Array, problem: FactorProblem) -> Array:
    """Log prior of a factor being on in a given set of ``n_on`` domains, against all."""
    all_on = betaln(_SWITCH_PRIOR + problem.n_domains, _SWITCH_PRIOR)
    some_on = betaln(_SWITCH_PRIOR + n_on, _SWITCH_PRIOR + problem.n_domains - n_on)
    return np.asarray(some_on - all_on)


def infer_scores(problem: FactorProblem, state: State, n_jobs: int | None = 1) -> Scores:
    """Combine, for each unit, the link's prior with what each of its rows says."""
    n_factors = state.switches.shape[1]
    linear = np.zeros((len(problem.pattern), n_factors))
    precision = np.where(problem.labelled[:, None, None], state.link.precision(), np.eye(n_factors))

    def read(b: int) -> tuple[Array, Array]:
        projection = problem.blocks[b].data @ state.loadings[b].weighted.T
        return projection.astype(float, copy=False), state.loadings[b].information

    for b, message in enumerate(map_threads(read, range(len(problem.blocks)), n_jobs)):
        on = state.switches[problem.spans[b]].astype(float, order="C")
        shifts = (state.centres[problem.spans[b]] * on) @ message[1]
        _add_messages(_rows(problem, b), on, shifts, message, (linear, precision))
    entropies = _condition(linear, precision, problem.given, problem.observed, problem.pattern)
    return Scores(linear, precision, float(problem.pattern_counts @ entropies))


def _rows(problem: FactorProblem, b: int) -> tuple[Array, ...]:
    block = problem.blocks[b]
    return block.domain, block.units, block.ones, problem.deviations[b], problem.members[b]


@kernel(fastmath=REORDER)
def _add_messages(
    rows: tuple[Array, ...],
    on: Array,
    shifts: Array,
    message: tuple[Array, Array],
    out: tuple[Array, Array],
) -> None:
    """Add a block's rows to their units' linear terms and their patterns' precisions."""
    (domain, units, ones, deviations, members), (projection, information) = rows, message
    (linear, precision), n_factors = out, on.shape[1]
    for i in range(len(domain)):
        total, d = linear[units[i]], domain[i]
        for k in range(n_factors):
            total[k] += on[d, k] * (projection[i, k] + ones[i] * shifts[d, k])
        for t in range(deviations.shape[1]):
            for k in range(n_factors if deviations[i, t] else 0):
                total[k] -= on[d, k] * deviations[i, t] * information[t, k]
    for pair in range(len(members)):
        p, d = members[pair, 0], members[pair, 1]
        for j in range(n_factors):
            for k in range(n_factors):
                precision[p, j, k] += on[d, j] * on[d, k] * information[j, k]


@kernel(unroll=True, fastmath=REORDER)
def _condition(
    linear: Array, precision: Array, given: Array, observed: Array, pattern: Array
) -> Array:
    """Turn linear terms into means and precisions into covariances; return the entropies."""
    n_factors, entropies = linear.shape[1], np.zeros(len(precision))
    latent, rest = np.ones((len(precision), n_factors)), np.empty(n_factors)
    for p in range(len(precision)):
        for k in range(n_factors):
            if k < observed.shape[1] and observed[p, k]:
                latent[p, k] = 0
            else:
                entropies[p] += (1 - pivot(precision[p], k)) / 2
    for unit in range(len(pattern)):
        mean, p = linear[unit], pattern[unit]
        for k in range(n_factors):
            rest[k] = mean[k] if latent[p, k] else given[unit, k]
        for k in range(n_factors):
            total = 0.0
            for j in range(n_factors):
                total -= precision[p, k, j] * rest[j]
            mean[k] = total if latent[p, k] else rest[k]
    for p in range(len(precision)):
        for j in range(n_factors):
            for k in range(n_factors):
                precision[p, j, k] *= -latent[p, j] * latent[p, k]
    return entropies


def row_scores(problem: FactorProblem, b: int, scores: Scores) -> Array:
    """Return the factor values of block ``b``'s rows, each with its own target code."""
    values = scores.mean[problem.blocks[b].units]
    values[:, : problem.n_targets] += problem.deviations[b]
    return np.asarray(values)


def block_statistics(
    problem: FactorProblem, b: int, scores: Scores, switches: Array
) -> tuple[Statistics, Array]:
    """Return block ``b``'s statistics, and its domains' mean factor values."""
    block, on = problem.blocks[b], switches[problem.spans[b]].astype(float, order="C")
    values, centres, spread = _centre_scores(
        _rows(problem, b), on, block.counts, scores.mean, scores.covariance, problem.pattern_counts
    )
    cross = values.astype(block.data.dtype, copy=False).T @ block.data
    return Statistics(cross, values.T @ values + spread, block.squares, block.dof), centres


@kernel(fastmath=REORDER)
def _centre_scores(
    rows: tuple[Array, ...],
    on: Array,
    counts: Array,
    mean: Array,
    covariance: Array,
    pattern_counts: Array,
) -> tuple[Array, Array, Array]:
    """Return the rows' factors less their domain's mean, those means, and summed covariances."""
    (domain, units, ones, deviations, members), n_factors = rows, on.shape[1]
    values, centres = np.empty((len(domain), n_factors)), np.zeros((len(on), n_factors))
    for i in range(len(domain)):
        d, unit, share = domain[i], units[i], ones[i] / counts[domain[i]]
        for k in range(n_factors):
            values[i, k] = on[d, k] * mean[unit, k]
        for t in range(deviations.shape[1]):
            values[i, t] += deviations[i, t]
        for k in range(n_factors):
            centres[d, k] += share * values[i, k]
    for i in range(len(domain)):
        d = domain[i]
        for k in range(n_factors):
            values[i, k] -= ones[i] * centres[d, k]
    spread = np.zeros((n_factors, n_factors))
    for pair in range(len(members)):
        p, d = members[pair, 0], members[pair, 1]
        for j in range(n_factors):
            for k in range(n_factors):
                spread[j, k] += pattern_counts[p] * on[d, j] * on[d, k] * covariance[p, j, k]
    return values, centres, spread


def select_factors(state: State, factors: Array, signs: Array | None = None) -> State:
    """Keep ``factors``, which begin with the target's, in that order and with those ``signs``."""
    signs, scores = np.ones(len(factors)) if signs is None else signs, state.scores
    both, n_targets = np.outer(signs, signs), len(state.link.noise)
    means, spread = scores.mean[:, factors], scores.covariance[:, factors][:, :, factors]
    return State(
        [loadings.rescaled(signs, factors) for loadings in state.loadings],
        state.link.select(factors[n_targets:] - n_targets, signs[n_targets:]),
        state.switches[:, factors],
        state.centres[:, factors] * signs,
        Scores(means * signs, spread * both, scores.entropy),
        [each.rescaled(signs, factors) for each in state.statistics],
        state.objective,
    )
