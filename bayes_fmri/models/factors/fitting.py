"""From tables to a fitted model: standardise, tie, solve, pool the target's prior, calibrate."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.models.factors.ascent import State, flip_factors, select_factors
from bayes_fmri.models.factors.calibration import (
    LeftOut,
    Refits,
    folds_of_domains,
    folds_within_domains,
)
from bayes_fmri.models.factors.inputs import Examples, Table, Ties, tie_rows, unit_codes
from bayes_fmri.models.factors.model import (
    Calibration,
    Domain,
    FactorModel,
    Group,
    Space,
    population,
)
from bayes_fmri.models.factors.pooling import adopt_prior, pool_priors
from bayes_fmri.models.factors.problem import Block, Problem, make_block, split_by
from bayes_fmri.models.factors.solver import Ascent, Settings, solve, threads_for
from bayes_fmri.models.factors.targets import Classes, Numbers, excess_variance

# A domain whose spread is this many times the typical one, or less than its inverse, is rescaled.
_OTHER_UNITS = 3.0
# Left-out rows that the pooled error is worth, beside a domain's own.
_POOLED_ROWS = 20


@dataclass
class Part:
    """A table on its way through the fit.

    Attributes
    ----------
    block : Block
    scales, levels : ndarray, (n_domains,)
    codes : ndarray, (n_rows, n_targets)
        Less their domain's level; NaN for rows without a target.
    """

    block: Block
    scales: Array
    levels: Array
    codes: Array


def fit_model(
    examples: Examples, target: Classes | Numbers, merged: bool, settings: Settings
) -> FactorModel:
    """Fit every domain of ``examples``."""
    ties = tie_rows(examples.tables)
    parts = prepare(examples, range(len(examples.tables)), ties, target, settings)
    target = target.oriented([part.block for part in parts], [part.codes for part in parts])
    for part, table in zip(parts, examples.tables, strict=True):
        part.codes = levelled_codes(target, table, part.levels[part.block.domain])
    model = FactorModel(target, parts[0].codes.shape[1], merged)
    known, deviations = unit_codes(ties, [part.codes for part in parts])

    members = _tied_tables(ties)
    problems = [make_problem(parts, tables, known, deviations) for tables in members]
    with threads_for([block for problem in problems for block in problem.blocks], settings) as jobs:
        outer, inner = (jobs, 1) if len(problems) > 1 else (1, jobs)
        settings = replace(settings, n_jobs=inner)
        runs = map_threads(lambda each: solve(each, settings), problems, outer)
        model.target_prior = pool_priors([run.state for run in runs], model.n_targets)
        if len(parts) > 1:
            map_threads(lambda run: resume(model, run), runs, outer)
        order = np.argsort(np.concatenate(members))
        refits = [
            each
            for run, tables in zip(runs, members, strict=True)
            for each in add_group(model, run, [parts[t] for t in tables], ties)
        ]
        model.spaces = [model.spaces[at] for at in order]
        refits = [refits[at] for at in order]
        left_out = map_threads(
            lambda t: left_out_within(model, refits[t], parts[t]), range(len(parts)), jobs
        )
    model.known = _calibrate(model, left_out, [part.codes for part in parts])
    for space, (part, each, found) in enumerate(zip(parts, refits, left_out, strict=True)):
        model.domains += make_domains(model, space, part, each, found)
    model.unseen = _calibrate_unseen(model, refits[0], parts[0])
    longest = max(len(run.history) for run in runs)
    histories = [np.pad(run.history, (0, longest - len(run.history)), "edge") for run in runs]
    model.objective = np.sum(histories, axis=0).tolist()
    model.converged = all(run.converged for run in runs)
    return model


def prepare(
    examples: Examples,
    tables: range | list[int],
    ties: Ties,
    target: Classes | Numbers,
    settings: Settings,
) -> list[Part]:
    """Standardise the numbered ``tables`` and code their targets."""
    size = sum(examples.tables[t].rows.size for t in tables)
    require_memory(6.0 * size, "The standardised copy of X", "Fit fewer voxels or subjects.")

    def one(t: int) -> Part:
        table = examples.tables[t]
        domain = table.domain - table.domain.min()
        scales = domain_scales(table.rows, domain)
        block = make_block(table.rows, domain, ties.units[t], scales)
        if not block.data.shape[1]:
            raise ValueError(
                f"No feature varies within {examples.describe(table.domain[0])}, which has "
                f"{len(table.rows)} sample(s). It needs at least two rows that differ."
            )
        codes = levelled_codes(target, table, 0.0)
        labelled = ~np.isnan(codes[:, 0])
        counts = np.bincount(domain, labelled)
        between = target.between if isinstance(target, Numbers) else 0.0
        levels = np.bincount(domain, np.nan_to_num(codes[:, 0])) * between / (1 + counts * between)
        return Part(block, scales, levels, codes - levels[domain, None])

    return map_threads(one, tables, settings.n_jobs if size > 1e6 else 1)


def levelled_codes(target: Classes | Numbers, table: Table, levels: Array | float) -> Array:
    """Code a table's targets, less each row's level."""
    y = np.full(len(table.rows), np.nan) if table.y is None else table.y
    return np.asarray(target.encode(y) - np.reshape(levels, (-1, 1)))


def some_voxels(values: Array) -> Array:
    """Keep a few hundred evenly spaced voxels of ``values``, (..., n_features)."""
    return values[..., :: -(-values.shape[-1] // 300)].astype(float)


def unit_scale(spread: Array, typical: Array) -> float:
    """What to divide a domain by, given its ``spread`` and the ``typical`` one, voxel by voxel."""
    usable = typical > 0
    ratio = float(np.sqrt(np.mean((spread[usable] / typical[usable]) ** 2))) if usable.any() else 1
    return ratio if ratio > 0 and abs(np.log(ratio)) > np.log(_OTHER_UNITS) else 1.0


def domain_scales(rows: Array, domain: Array) -> Array:
    """Find the domains that are in other units than the rest."""
    scales = np.ones(domain.max() + 1)
    if len(scales) > 1:
        some, parts = some_voxels(rows), enumerate(split_by(domain))
        spreads = {d: some[at].std(axis=0, ddof=1) for d, at in parts if len(at) > 3}
        if spreads:
            typical = np.quantile(list(spreads.values()), 0.5, axis=0, method="lower")
            scales[list(spreads)] = [unit_scale(spread, typical) for spread in spreads.values()]
    return scales


def _tied_tables(ties: Ties) -> list[Array]:
    """Group the tables that stimuli connect."""
    table = np.repeat(np.arange(len(ties.units)), [len(units) for units in ties.units])
    shows = sparse.csr_array((np.ones(len(table)), (table, np.concatenate(ties.units))))
    return split_by(connected_components(shows @ shows.T, directed=False)[1])


def make_problem(
    parts: list[Part], tables: Array | list[int], known: Array, deviations: list[Array]
) -> Problem:
    """Join ``tables`` into a problem. Its units are theirs, in order."""
    used = np.unique(np.concatenate([parts[t].block.units for t in tables]))
    blocks = [
        replace(parts[t].block, units=used.searchsorted(parts[t].block.units)) for t in tables
    ]
    return Problem(blocks, known[used], [deviations[t] for t in tables])


def resume(model: FactorModel, run: Ascent) -> None:
    """Go on from where ``run`` stands, under the prior that the domains share."""
    assert model.target_prior is not None
    run.restart(adopt_prior(run.state, model.target_prior))
    run.finish()


def arrange(model: FactorModel, run: Ascent, alone: bool) -> tuple[State, Array]:
    """Put a run's free factors in order, and return the model's number for each.

    They go strongest first, with their large loadings positive. Those of a domain that is
    ``alone`` are paired with earlier such domains' by their weights on the target.
    """
    state, n_targets, n_given = run.state, model.n_targets, run.problem.n_given
    strength = sum(np.diag(each.information) for each in state.loadings)
    order = n_given + np.argsort(-np.asarray(strength)[n_given:], kind="stable")
    order = order[np.any([each.active[order] for each in state.loadings], axis=0)]
    state = select_factors(state, np.append(np.arange(n_given), order), n_targets)
    skew = np.sum([(each.weighted * np.abs(each.mean)).sum(axis=1) for each in state.loadings], 0)
    signs = np.where(skew < 0, -1.0, 1.0)
    signs[:n_given] = 1
    numbers = model.n_factors + np.arange(len(order))
    if alone:
        reference = np.zeros((n_targets, model.n_factors))
        for group in model.groups:
            reference[:, group.factors[n_targets:]] += group.link.weights
        agreement = state.link.weights.T @ reference[:, model.slots]
        ours, theirs = linear_sum_assignment(np.abs(agreement), maximize=True)
        fresh = np.setdiff1d(np.arange(len(order)), ours)
        numbers[fresh], numbers[ours] = numbers[: len(fresh)].copy(), np.take(model.slots, theirs)
        signs[n_given + ours] = np.where(agreement[ours, theirs] < 0, -1, 1)
        model.slots += numbers[fresh].tolist()
    return flip_factors(state, signs, n_targets), numbers


def add_group(model: FactorModel, run: Ascent, parts: list[Part], ties: Ties) -> list[Refits]:
    """Record a finished run as a group of the model, with a space for each of ``parts``."""
    run.state, numbers = arrange(model, run, alone=run.problem.n_domains == 1)
    factors = np.append(np.arange(model.n_targets), numbers)
    refits = [
        add_space(model, run, b, part, len(model.groups), factors) for b, part in enumerate(parts)
    ]
    units = np.unique(np.concatenate([part.block.units for part in parts]))
    stimuli = [ties.keys[unit] for unit in units[units < len(ties.keys)]]
    spaces = model.spaces[-len(parts) :]
    model.groups.append(
        Group(
            factors,
            run.state.link,
            np.mean([space.moment for space in spaces], axis=0),
            float(np.mean([space.count for space in spaces])),
            stimuli,
            run.state.scores.mean[: len(stimuli)].copy(),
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
    means = block.voxels.standardise(block.means / part.scales[:, None])
    between = max(excess_variance(means, block.counts), 0.0)
    refits = Refits(run.problem, state, b, means, between, borrowed)
    model.spaces.append(
        Space(
            group,
            factors,
            block.voxels,
            replace(state.loadings[b]),
            state.statistics[b],
            *refits.moment(),
            between,
            population(means, refits.centres[:, : model.n_targets], block.counts, between),
        )
    )
    return refits


def left_out_within(model: FactorModel, refits: Refits, part: Part) -> list[LeftOut]:
    """Predict a table's labelled rows from the other rows of their domains."""
    folds = folds_within_domains(part.block.domain, part.codes, isinstance(model.target, Classes))
    return refits.left_out(folds, model.target.evidence)


def _calibrate(model: FactorModel, found: list[list[LeftOut]], codes: list[Array]) -> Calibration:
    pairs = [
        (e.evidence, own[e.rows]) for each, own in zip(found, codes, strict=True) for e in each
    ]
    if not pairs:
        return Calibration()
    evidence, truth = map(np.vstack, zip(*pairs, strict=True))
    evidence, truth = evidence[~np.isnan(truth[:, 0])], truth[~np.isnan(truth[:, 0])]
    gain = model.target.gain(evidence, truth)
    if isinstance(model.target, Classes) or not len(truth):
        return Calibration(gain, count=len(truth))
    error = np.mean((truth[:, 0] - gain * evidence[:, 0]) ** 2)
    return Calibration(gain, float(error / evidence[:, 1].mean()), float(error), len(truth))


def _calibrate_unseen(model: FactorModel, refits: Refits, part: Part) -> Calibration:
    domain = part.block.domain
    if len(part.scales) == 1:
        return model.known
    found = refits.left_out(folds_of_domains(domain), model.target.evidence)
    return _calibrate(model, [found], [part.codes + part.levels[domain, None]])


def make_domains(
    model: FactorModel, space: int, part: Part, refits: Refits, found: list[LeftOut]
) -> list[Domain]:
    """Record a table's domains, with their own left-out error shrunk towards the pooled one."""
    block = part.block
    labelled = np.bincount(block.domain, ~np.isnan(part.codes[:, 0])).astype(int)
    squares, counts = np.zeros((2, len(block.counts)))
    for each in found:
        errors = part.codes[each.rows, 0] - model.known.gain * each.evidence[:, 0]
        squares[block.domain[each.rows[0]]] += errors @ errors
        counts[block.domain[each.rows[0]]] += len(errors)
    readout, domains = model.readout(space), []
    for d, switches in enumerate(refits.switches):
        domain = Domain(
            space,
            switches,
            float(part.scales[d]),
            int(block.counts[d]),
            refits.means[d],
            refits.centres[d],
            float(part.levels[d]),
            int(labelled[d]),
        )
        if isinstance(model.target, Numbers):
            belief = readout.believe(np.zeros((1, len(switches))), np.zeros(1), switches)
            expected = model.known.inflation * belief.covariance[0, 0]
            domain.variance = (squares[d] + _POOLED_ROWS * expected) / (counts[d] + _POOLED_ROWS)
        domains.append(domain)
    return domains
