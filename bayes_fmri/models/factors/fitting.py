"""From tables to a fitted model: standardise, tie, solve, pool the target's prior, calibrate."""

import warnings
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri.models.factors.algebra import split_by
from bayes_fmri.models.factors.ascent import State, block_statistics, select_factors
from bayes_fmri.models.factors.confidence import calibrate_model
from bayes_fmri.models.factors.inputs import Tables, Ties, tie_rows, unit_codes
from bayes_fmri.models.factors.loadings import refitted
from bayes_fmri.models.factors.model import FactorModel, Group, VoxelSet
from bayes_fmri.models.factors.parts import Part, levelled_codes, make_problem, prepare
from bayes_fmri.models.factors.pooling import pool_priors
from bayes_fmri.models.factors.readout import shrink_means
from bayes_fmri.models.factors.refits import Refits
from bayes_fmri.models.factors.solver import Ascent, AscentSettings, scout, solve, threads_for
from bayes_fmri.models.factors.targets import Classes, Numbers, excess_variance

# Left-out log loss, in all and per row, that a fit must save to overrule the user's stimulus ids.
_UNTYING_COST, _UNTYING_COST_PER_ROW = 3.0, 0.02
# With this share of max_factors in use, tied domains may have had no room for their own.
_CROWDED = 0.8


def fit_model(
    examples: Tables, target: Classes | Numbers, merged: bool, settings: AscentSettings
) -> FactorModel:
    """Fit every domain of ``examples``."""
    model, loss = _fit(examples, target, merged, settings)
    if _ties_may_hurt(model, settings):
        tables = [replace(table, stimuli=None) for table in examples.tables]
        untied, untied_loss = _fit(replace(examples, tables=tables), target, merged, settings)
        if untied_loss + _UNTYING_COST + _UNTYING_COST_PER_ROW * model.known.count < loss:
            warnings.warn(
                "The stimulus ids were set aside: left-out rows are predicted better without "
                "them, because much of the variance does not follow the stimuli.",
                stacklevel=4,
            )
            return untied
    return model


def _ties_may_hurt(model: FactorModel, settings: AscentSettings) -> bool:
    """Whether tied domains may lack a factor for what is their own, such as motion."""
    sizes = [len(group.factors) - model.n_targets for group in model.groups if group.stimuli]
    if not sizes or len(model.domains) == 1:
        return False
    if len(model.spaces) == 1:
        return True
    needed = any(domain.labelled < 2 for domain in model.domains)
    return not needed and max(sizes) >= _CROWDED * settings.max_factors


def _fit(
    examples: Tables, target: Classes | Numbers, merged: bool, settings: AscentSettings
) -> tuple[FactorModel, float]:
    """Return the model and its left-out log loss."""
    ties = tie_rows(examples.tables)
    parts = prepare(examples, ties, target, settings.n_jobs)
    target = target.oriented([part.block for part in parts], [part.codes for part in parts])
    for part, table in zip(parts, examples.tables, strict=True):
        part.codes = levelled_codes(target, table, part.levels[part.block.domain])
    model = FactorModel(target, parts[0].codes.shape[1], merged)
    known, deviations = unit_codes(ties, [part.codes for part in parts])

    if len(examples.labels) > 1 and ties.keys and ties.n_units == sum(map(len, ties.units)):
        warnings.warn("No stimulus id occurs in two domains, so they tie nothing.", stacklevel=5)
    members = _tied_tables(ties)
    problems = [make_problem(parts, tables, known, deviations) for tables in members]
    jobs = threads_for([part.block for part in parts], settings)
    with one_blas_thread():
        outer, inner = (jobs, 1) if len(problems) > 1 else (1, jobs)
        settings = replace(settings, n_jobs=inner)
        starts = map_threads(lambda problem: scout(problem, settings), problems, outer)
        if examples.keys is not None:  # Only then can another set of voxels join.
            model.target_prior = pool_priors([each[0] for each in starts], model.n_targets)
        common = model.target_prior if len(parts) > 1 else None
        runs = map_threads(
            lambda p: solve(problems[p], starts[p], common, settings), range(len(problems)), outer
        )
        order = np.argsort(np.concatenate(members))
        refits = [
            each
            for run, tables in zip(runs, members, strict=True)
            for each in add_group(model, run, [parts[t] for t in tables], ties)
        ]
        model.spaces = [model.spaces[at] for at in order]
        refits = [refits[at] for at in order]
        loss = calibrate_model(model, parts, refits, common, settings, jobs)
    longest = max(len(run.history) for run in runs)
    histories = [np.pad(run.history, (0, longest - len(run.history)), "edge") for run in runs]
    model.objective = np.sum(histories, axis=0).tolist()
    model.converged = all(run.converged for run in runs)
    return model, loss


def _tied_tables(ties: Ties) -> list[Array]:
    """Group the tables that stimuli connect."""
    if not ties.keys:
        return list(np.arange(len(ties.units))[:, None])
    table = np.repeat(np.arange(len(ties.units)), [len(units) for units in ties.units])
    shows = sparse.csr_array((np.ones(len(table)), (table, np.concatenate(ties.units))))
    return split_by(connected_components(shows @ shows.T, directed=False)[1])


def arrange(model: FactorModel, run: Ascent, alone: bool) -> tuple[State, Array]:
    """Put a run's free factors in order, and return the model's number for each.

    They go strongest first, with their large loadings positive. Those of a domain that is
    ``alone`` are paired with earlier such domains' by their weights on the target.
    """
    state, n_targets, n_given = run.state, model.n_targets, run.problem.n_given
    strength = sum(np.diag(each.information) for each in state.loadings)
    order = n_given + np.argsort(-np.asarray(strength)[n_given:], kind="stable")
    order = order[np.any([each.active[order] for each in state.loadings], axis=0)]
    skew = np.sum([(each.weighted * np.abs(each.mean)).sum(axis=1) for each in state.loadings], 0)
    signs = np.append(np.ones(n_given), np.where(skew[order] < 0, -1, 1))
    numbers = model.n_factors + np.arange(len(order))
    if alone:
        reference = np.zeros((n_targets, model.n_factors))
        for group in model.groups:
            reference[:, group.factors[n_targets:]] += group.link.weights
        agreement = state.link.weights[:, order - n_targets].T @ reference[:, model.slots]
        ours, theirs = linear_sum_assignment(np.abs(agreement), maximize=True)
        fresh = np.setdiff1d(np.arange(len(order)), ours)
        numbers[fresh], numbers[ours] = numbers[: len(fresh)].copy(), np.take(model.slots, theirs)
        signs[n_given + ours] = np.where(agreement[ours, theirs] < 0, -1, 1)
        model.slots += numbers[fresh].tolist()
    return select_factors(state, np.append(np.arange(n_given), order), signs), numbers


def add_group(model: FactorModel, run: Ascent, parts: list[Part], ties: Ties) -> list[Refits]:
    """Record a finished run as a group of the model, with a space for each of ``parts``."""
    run.state, numbers = arrange(model, run, alone=run.problem.n_domains == 1)
    factors = np.append(np.arange(model.n_targets), numbers)
    refits = [
        add_space(model, run, b, part, len(model.groups), factors) for b, part in enumerate(parts)
    ]
    units = np.concatenate([part.block.units for part in parts])
    stimuli = [ties.keys[unit] for unit in np.unique(units[units < len(ties.keys)])]
    scores = run.state.scores.mean[: len(stimuli)].copy()
    scores[:, : model.n_targets] = run.problem.known[: len(stimuli)]
    spaces = model.spaces[-len(parts) :]
    model.groups.append(
        Group(
            factors,
            run.state.link,
            np.mean([space.moment for space in spaces], axis=0),
            float(np.mean([space.count for space in spaces])),
            stimuli,
            scores,
        )
    )
    return refits


def add_space(
    model: FactorModel,
    run: Ascent,
    b: int,
    part: Part,
    group: int,
    factors: Array,
    borrowed: tuple[Array | float, float] = (0.0, 0.0),
) -> Refits:
    """Record block ``b`` of a finished run as a space of the model."""
    block, state = part.block, run.state
    if part.reweighted is not None:
        block.data[:], block.squares[:] = part.reweighted, np.square(part.reweighted).sum(axis=0)
        state.statistics[b] = block_statistics(run.problem, b, state.scores, state.switches)[0]
        state.loadings[b] = refitted(state.loadings[b], state.statistics[b], model.n_targets)
    means = block.voxels.standardise(block.means / part.scales[:, None])
    between = max(excess_variance(means, block.counts), 0.0)
    if isinstance(model.target, Numbers):  # A level from a few rows needs their mean row with it.
        between = max(between, model.target.between)
    refits = Refits(run.problem, state, b, means, between, borrowed)
    centres = np.hstack([means, refits.centres[:, : model.n_targets]])
    model.spaces.append(
        VoxelSet(
            group,
            factors,
            block.voxels,
            replace(state.loadings[b]),
            state.statistics[b],
            refits.moment,
            refits.count,
            between,
            shrink_means(centres, block.counts, between)[1],
            part.usual,
        )
    )
    return refits
