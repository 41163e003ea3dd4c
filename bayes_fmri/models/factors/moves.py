"""Jumps that coordinate ascent cannot make. The solver keeps one only if the objective rises."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.algebra import inverse, sum_by
from bayes_fmri.models.factors.ascent import State, free_cost, select_factors, switch_log_prior
from bayes_fmri.models.factors.loadings import factor_cost, partial_products
from bayes_fmri.models.factors.problem import FactorProblem
from bayes_fmri.models.factors.starts import strongest_voxels


def support(problem: FactorProblem, state: State) -> Array:
    """Estimate what the objective would lose without each factor, with the rest held."""
    variance = np.diagonal(state.scores.covariance, axis1=1, axis2=2)
    surprise = -problem.pattern_counts @ np.log(np.where(variance > 0, variance, 1)) / 2
    gain = sum(
        each.active * (each.evidence - factor_cost(each.mean.shape[1])) for each in state.loadings
    )
    return np.asarray(gain - surprise - free_cost(problem))


def drop_unsupported(problem: FactorProblem, state: State) -> Iterator[State]:
    """Propose to drop, all at once, the factors that cost more than they explain."""
    keep = support(problem, state) > 0
    keep[: problem.n_given] = True
    if not keep.all():
        yield select_factors(state, np.flatnonzero(keep))


def drop_one(problem: FactorProblem, state: State) -> Iterator[State]:
    """Propose to hand the weakest factor's loadings, or the most redundant one's, to the others."""
    free = np.arange(problem.n_given, state.switches.shape[1])
    if not len(free):
        return
    moment = state.scores.moment(problem) / problem.n_units
    precision = inverse(moment + 1e-6 * np.eye(len(moment)))
    worth = support(problem, state)[free]
    inflation = np.diag(precision)[free]
    # A factor on one or two voxels looks strong, but their noise could take its place.
    reach = sum(each.inclusion[free].sum(axis=1) for each in state.loadings)
    suspects = [
        (np.argmin(worth), worth.min() < 2 * problem.n_units),
        (np.argmin(reach), np.min(reach) < 4),
        (np.argmax(inflation), inflation.max() > 3),
    ]
    for k in dict.fromkeys(free[at] for at, suspect in suspects if suspect):
        mixing = np.eye(len(moment))
        mixing[:, k] = -precision[k] / precision[k, k]
        others = np.delete(np.arange(len(moment)), k)
        yield select_factors(_mixed(state, mixing), others)


def shear(problem: FactorProblem, state: State) -> Iterator[State]:
    """Propose to clear each factor's loadings of faint copies of the others'.

    Factors that correlate in the sample leave such copies after an orthogonal rotation. They are
    found by a regression with Cauchy weights, which ignores a factor's own large loadings.
    """
    n_factors = state.switches.shape[1]
    if n_factors == problem.n_given:
        return
    parts = []
    for loadings, statistics in zip(state.loadings, state.statistics, strict=True):
        squares = np.diag(statistics.square)[:, None] + 1e-6
        rough = partial_products(loadings, statistics) / squares
        parts.append(strongest_voxels(rough * np.sqrt(statistics.dof * loadings.precision)))
    standard = strongest_voxels(np.hstack(parts))
    sources = (np.arange(n_factors) >= problem.n_given) & ~np.eye(n_factors, dtype=bool)
    mixing = np.eye(n_factors)
    for _ in range(8):
        current = mixing @ standard
        weights = 1 / (4 + current * current)
        # Loadings within the noise say nothing about a copy.
        clear = np.where(np.abs(current) > 3, current, 0)
        slopes = (weights * current) @ clear.T / (weights @ (clear * clear).T + 1) * sources
        mixing -= slopes / np.maximum(np.abs(slopes).sum(axis=1, keepdims=True), 1) @ mixing
    if np.abs((mixing - np.eye(n_factors)) @ standard).max() > 1:
        yield _mixed(state, mixing)


def switch(problem: FactorProblem, state: State, least: float) -> Iterator[State]:
    """Propose, for domains with common voxels, the set of domains in which each factor is on.

    A least-squares score has variance ``error`` where its factor is off, and more where it is on.
    The change must promise ``least`` nats.
    """
    block, loadings = problem.blocks[0], state.loadings[0]
    free = np.arange(problem.n_given, state.switches.shape[1])
    if len(block.means) == 1 or not len(free) or not problem.keeps_domains_apart:
        return
    covariance = inverse(loadings.information + 1e-6 * np.eye(len(loadings.mean)))[:, free]
    error = np.diag(covariance[free])
    filters = (loadings.weighted.T @ covariance).astype(block.data.dtype)
    squares = sum_by(block.domain, np.square(block.data @ filters), problem.n_domains)
    dof = block.counts[:, None] - 1
    gain = (squares / error - squares / (error + 1) - dof * np.log1p(1 / error)) / 2
    order = np.argsort(-gain, axis=0)
    prior = switch_log_prior(np.arange(1, problem.n_domains + 1), problem)
    last = np.argmax(np.sort(gain, axis=0)[::-1].cumsum(axis=0) + prior[:, None], axis=0)
    switches = state.switches.copy()
    switches[:, free] = np.argsort(order, axis=0) <= last
    changed = (switches != state.switches).any(axis=0)
    on, was_on = switches[:, free], state.switches[:, free]
    priors = prior[last] - switch_log_prior(was_on.sum(axis=0), problem)
    if np.sum(gain * on - gain * was_on) + priors.sum() <= least:
        return
    scale = np.ones(len(changed))
    variance = (squares * on).sum(axis=0) / np.maximum((dof * on).sum(axis=0), 1) - error
    scale[free] = np.where(changed[free], np.sqrt(np.maximum(variance, 1)), 1)
    yield replace(state, switches=switches, loadings=[loadings.rescaled(scale)])


def _mixed(state: State, mixing: Array) -> State:
    loadings = [
        replace(each, mean=mixing.astype(each.mean.dtype) @ each.mean) for each in state.loadings
    ]
    return replace(state, loadings=loadings)
