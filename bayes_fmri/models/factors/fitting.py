"""From tables to a fitted model: standardise, tie, solve, pool the target's prior, calibrate."""

import warnings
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
from bayes_fmri.models.factors.pooling import pool_priors
from bayes_fmri.models.factors.problem import Block, Problem, make_block, some_voxels, split_by
from bayes_fmri.models.factors.readout import OwnEffect
from bayes_fmri.models.factors.solver import Ascent, Settings, scout, solve, threads_for
from bayes_fmri.models.factors.targets import Classes, Numbers, excess_variance

# A domain whose spread is this many times the typical one, or less than its inverse, is rescaled.
_OTHER_UNITS = 3.0
# Left-out rows that the pooled error is worth, beside a domain's own.
_POOLED_ROWS = 20
# How far a domain's target loadings may depart from common ones, in their sampling variances, and
# the nats of left-out log loss that any departure has to save.
_DEPARTURES = np.array([0, 0.03, 0.1, 0.3, 1, 3, 30])
_DEPARTURE_COST = 3.0


@dataclass
class Part:
    """A table on its way through the fit.

    Attributes
    ----------
    block : Block
    scales, levels : ndarray, (n_domains,)
    codes : ndarray, (n_rows, n_targets)
        Less their domain's level; NaN for rows without a target.
    runs : ndarray, (n_rows,), or None
    """

    block: Block
    scales: Array
    levels: Array
    codes: Array
    runs: Array | None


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

    if len(examples.labels) > 1 and ties.keys and ties.n_units == sum(map(len, ties.units)):
        warnings.warn("No stimulus id occurs in two domains, so they tie nothing.", stacklevel=4)
    members = _tied_tables(ties)
    problems = [make_problem(parts, tables, known, deviations) for tables in members]
    with threads_for([block for problem in problems for block in problem.blocks], settings) as jobs:
        outer, inner = (jobs, 1) if len(problems) > 1 else (1, jobs)
        settings = replace(settings, n_jobs=inner)
        starts = map_threads(lambda problem: scout(problem, settings), problems, outer)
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
        left_out = map_threads(
            lambda t: left_out_within(model, refits[t], parts[t]), range(len(parts)), jobs
        )
    model.known = _calibrate(model, left_out, [p.codes for p in parts], _departures(parts[0]))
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
        table = examples.tables[t].filled()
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
        return Part(block, scales, levels, codes - levels[domain, None], table.runs)

    return map_threads(one, tables, settings.n_jobs if size > 1e6 else 1)


def levelled_codes(target: Classes | Numbers, table: Table, levels: Array | float) -> Array:
    """Code a table's targets, less each row's level."""
    y = np.full(len(table.rows), np.nan) if table.y is None else table.y
    return np.asarray(target.encode(y) - np.reshape(levels, (-1, 1)))


def unit_scale(spread: Array, typical: Array) -> float:
    """What to divide a domain by, given its ``spread`` and the ``typical`` one, voxel by voxel."""
    usable = (typical > 0) & np.isfinite(spread)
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


def _departures(part: Part) -> Array:
    """The values of ``Calibration.departure`` to try."""
    return _DEPARTURES[: None if len(part.scales) > 1 else 1] / part.block.counts.mean()


def left_out_within(model: FactorModel, refits: Refits, part: Part) -> list[LeftOut]:
    """Predict a table's labelled rows from the other rows of their domains."""
    by_class = isinstance(model.target, Classes)
    folds = folds_within_domains(part.block, part.codes, part.runs, by_class)
    return refits.left_out(folds, part.codes, model.target.evidence, _departures(part).tolist())


def _calibrate(
    model: FactorModel, found: list[list[LeftOut]], codes: list[Array], departures: Array
) -> Calibration:
    """Choose the departure and the gain, and leave only that departure's evidence in ``found``."""
    pairs = [(e, own[e.rows]) for each, own in zip(found, codes, strict=True) for e in each]
    truth = np.vstack([codes[0][:0], *(own for _, own in pairs)])
    labelled = ~np.isnan(truth[:, 0])
    if not labelled.any():
        return Calibration()
    truth = truth[labelled]
    evidence = np.concatenate([each.evidence for each, _ in pairs], axis=1)[:, labelled]
    gains, losses = np.transpose([model.target.gain(each, truth) for each in evidence])
    best = int(np.argmin(losses + _DEPARTURE_COST * (departures > 0)))
    for each, _ in pairs:
        each.evidence = each.evidence[[best]]
    inflation = 1.0
    if isinstance(model.target, Numbers):
        inflation = float(np.mean(_error_ratios(evidence[best], truth, gains[best])))
    return Calibration(float(gains[best]), inflation, float(departures[best]), len(truth))


def _error_ratios(evidence: Array, codes: Array, gain: float) -> Array:
    return np.asarray((codes[:, 0] - gain * evidence[:, 0]) ** 2 / evidence[:, 1])


def _calibrate_unseen(model: FactorModel, refits: Refits, part: Part) -> Calibration:
    domain = part.block.domain
    if len(part.scales) == 1:
        return model.known
    found = refits.left_out(folds_of_domains(domain), part.codes, model.target.evidence)
    return _calibrate(model, [found], [part.codes + part.levels[domain, None]], np.zeros(1))


def make_domains(
    model: FactorModel, space: int, part: Part, refits: Refits, found: list[LeftOut]
) -> list[Domain]:
    """Record a table's domains, with their own left-out error shrunk towards the pooled one."""
    block, known = part.block, model.known
    counts = np.full(len(block.counts), _POOLED_ROWS)
    ratios = counts * known.inflation
    for each in found if isinstance(model.target, Numbers) else []:
        d = block.domain[each.rows[0]]
        ratios[d] += _error_ratios(each.evidence[0], part.codes[each.rows], known.gain).sum()
        counts[d] += len(each.rows)
    domains = []
    for d, rows in enumerate(refits.domain_rows):
        codes, own = part.codes[rows] + part.levels[d], None
        if known.departure:
            shift = refits.means[d] - model.spaces[space].population[: -model.n_targets]
            own = OwnEffect.of(codes, block.data[rows], shift)
        domains.append(
            Domain(
                space,
                refits.switches[d],
                float(part.scales[d]),
                len(rows),
                refits.means[d],
                refits.centres[d],
                float(part.levels[d]),
                int(np.sum(~np.isnan(codes[:, 0]))),
                float(ratios[d] / counts[d]),
                own,
            )
        )
    return domains
