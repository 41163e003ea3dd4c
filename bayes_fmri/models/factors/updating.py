"""Adding rows or domains to a fitted model, which leaves the other domains as they are."""

from copy import copy
from dataclasses import replace

import numpy as np
from scipy import linalg

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri.data.labels import check_spelling
from bayes_fmri.models.calibration.units import domain_units
from bayes_fmri.models.factors import fitting
from bayes_fmri.models.factors.confidence import calibrate_if_small, left_out_within, make_domains
from bayes_fmri.models.factors.inputs import Table, Tables, tie_rows, unit_codes
from bayes_fmri.models.factors.loadings import Statistics, refitted
from bayes_fmri.models.factors.model import Domain, FactorModel, VoxelSet, plain_excess
from bayes_fmri.models.factors.parts import cell_moments, levelled_codes, make_problem, prepare
from bayes_fmri.models.factors.pooling import inherited_prior
from bayes_fmri.models.factors.problem import some_voxels
from bayes_fmri.models.factors.readout import OwnEffect
from bayes_fmri.models.factors.solver import AscentSettings, scout, solve
from bayes_fmri.models.factors.targets import Classes, Numbers

# Rows that must show known stimuli before a new domain is tied to them.
_LEAST_OVERLAP = 3


def update_model(
    model: FactorModel, examples: Tables, positions: Array, settings: AscentSettings
) -> FactorModel:
    """Return ``model`` with ``examples`` added; new domains (position -1) go last, in order."""
    model = copy(model)
    model.groups, model.spaces = [*model.groups], [*model.spaces]
    model.domains, model.slots = [*model.domains], [*model.slots]
    for t, table in enumerate(examples.tables):
        if examples.keys is not None and positions[t] < 0:
            _add_own_voxels(model, replace(examples, tables=[table]), settings)
            continue
        for d, at in table.by_domain().items():
            if positions[d] < 0:
                model.domains.append(_newcomer(model, table.rows[at]))
            alone = examples.keys is not None or len(model.domains) == 1
            _add_rows(model, positions[d], table.take(at), refit=alone)
    return model


def _add_own_voxels(model: FactorModel, examples: Tables, settings: AscentSettings) -> None:
    """Fit a new domain under the common prior, tied to the stimuli of a group if it shares any."""
    ties = tie_rows(examples.tables)
    (part,) = prepare(examples, ties, model.target, 1)
    known, deviations = unit_codes(ties, [part.codes])
    seen = [name for group in model.groups for name, _ in group.stimuli]
    check_spelling(seen[:1], [name for name, _ in ties.keys[:1] if name not in seen], "stimulus")
    overlaps = [len(set(group.stimuli) & set(ties.keys)) for group in model.groups]
    tied = int(np.argmax(overlaps)) if max(overlaps) >= _LEAST_OVERLAP else None
    link, common = None, model.target_prior
    if tied is not None:
        group = model.groups[tied]
        rows = dict(zip(group.stimuli, group.scores, strict=True))
        given = np.full((ties.n_units, len(group.factors)), np.nan)
        for unit, key in enumerate(ties.keys):
            given[unit] = rows.get(key, np.nan)
        given[:, : model.n_targets] = np.where(np.isnan(known), given[:, : model.n_targets], known)
        known, link = given, group.link
        fits = [space.loadings for space in model.spaces if space.group == tied]
        common = inherited_prior(fits, len(group.factors))
    problem = make_problem([part], [0], known, deviations)
    with one_blas_thread():
        run = solve(problem, scout(problem, settings, link), common, settings)
        if tied is None:
            (refits,) = fitting.add_group(model, run, [part], ties)
        else:
            run.state, numbers = fitting.arrange(model, run, alone=False)
            moment = linalg.block_diag(group.moment, group.count * np.eye(len(numbers)))
            factors = np.append(group.factors, numbers)
            refits = fitting.add_space(model, run, 0, part, tied, factors, (moment, group.count))
        found = left_out_within(model, refits, part, common, settings)
    model.domains += make_domains(model, len(model.spaces) - 1, part, refits, found)
    calibrate_if_small(model, len(model.spaces) - 1, part, found)
    model.converged = model.converged and run.converged


def _newcomer(model: FactorModel, rows: Array) -> Domain:
    """A new domain on the common voxels, in the units that its ``rows`` show."""
    domain, space = model.new_domain(), model.spaces[0]
    some, count = some_voxels(rows[:, space.voxels.varying]), 1e6
    sd, mean = some_voxels(space.voxels.sd), some_voxels(space.population[: -model.n_targets])
    others = np.array([count + 0 * sd, mean * sd, count * sd**2])[:, None]
    counts, means, squares = np.stack([others, cell_moments(some, np.zeros(len(some), int), 1)], 1)
    units = domain_units(counts, means, squares, all_may_differ=True)
    domain.scale = float(units[1] / units[0])
    if isinstance(model.target, Classes):
        domain.inflation = model.known.inflation
    return domain


def _add_rows(model: FactorModel, position: int, table: Table, refit: bool) -> None:
    """Move a domain's means to take in new rows and, if ``refit``, update its loadings."""
    old, rows, first = model.domains[position], table.rows, np.zeros(len(table.rows), int)
    space, codes = model.spaces[old.space], levelled_codes(model.target, table, 0.0)
    if space.usual is not None:
        usual = space.usual.widened(rows, old.scale + first, model.target.kinds(codes))
        space = model.spaces[old.space] = replace(space, usual=usual)
    labelled = ~np.isnan(codes[:, 0])
    new = replace(old, count=old.count + len(rows), labelled=old.labelled + int(labelled.sum()))
    new.total += float(np.nansum(codes[:, 0]))
    if isinstance(model.target, Numbers) and not refit:
        count = max(new.labelled, 1)
        between = max(model.target.between, float(plain_excess((new.total / count) ** 2, count)))
        new.level = float(new.total * between / (1 + count * between))
        # What a newcomer adds to the error falls as labelled rows pin down its offset.
        floor = max(model.known.inflation, 1e-12)
        extra = max(old.inflation - floor, 0.0)
        new.inflation = old.inflation - extra + extra / (1 + labelled.sum() * extra / floor)
    values, spread, labelled_spread = _factor_values(model, old, table, codes - new.level)
    values *= old.switches
    data = space.voxels.standardise(rows) / old.scale
    if not (is_present := ~np.isnan(data)).all():  # The model fills the gaps.
        fitted = values @ space.loadings.mean
        (count,), (offset,), _ = cell_moments(data - fitted, first, 1)
        before = model.anchors([old])[0][0] - old.centre @ space.loadings.mean
        data = np.where(is_present, data, fitted + np.where(count, offset, before))
    if model.known.own_variance:
        own = OwnEffect.of(codes, data, first, 1)[0].shifted(-space.population[: -model.n_targets])
        new.own = own if old.own is None else old.own + own
    share, centre = len(data) / new.count, old.centre.copy()
    centre[0] -= new.level - old.level
    mean_step, centre_step = data.mean(axis=0) - old.mean, values.mean(axis=0) - centre
    new.mean, new.centre = old.mean + share * mean_step, centre + share * centre_step
    model.domains[position] = new
    if refit:
        # One more row carries the step between the old and the new rows' means.
        root = np.sqrt(old.count * share)
        centred = np.vstack([values - values.mean(axis=0), root * centre_step])
        data = np.vstack([data - data.mean(axis=0), root * mean_step])
        space = _with_rows(space, centred, spread, data, is_present, model.n_targets)
        # As in the ascent, free factors keep unit variance over all the rows.
        scale = np.sqrt(space.statistics.square.diagonal() / space.statistics.dof)
        scale[: model.n_targets] = 1
        moment = space.moment + values[labelled].T @ values[labelled] + labelled_spread
        new.centre /= scale
        model.spaces[old.space] = replace(
            space,
            loadings=space.loadings.rescaled(scale),
            statistics=space.statistics.rescaled(1 / scale),
            moment=moment / np.outer(scale, scale),
            count=space.count + float(labelled.sum()),
            population=np.append(new.mean, new.centre[: model.n_targets]),
        )


def _with_rows(
    space: VoxelSet, values: Array, spread: Array, data: Array, is_present: Array, n_targets: int
) -> VoxelSet:
    """Refit the loadings with more ``data`` and their factor ``values``; see ``gaps``."""
    fit, dof = space.loadings, space.statistics.dof + len(is_present)
    present = (space.voxels.present * space.statistics.dof + is_present.sum(axis=0)) / dof
    before = space.statistics.reweighted(fit.mean, space.voxels.present / present)
    fitted, weights = values @ fit.mean, np.vstack([is_present, is_present.any(axis=0)]) / present
    data = fitted + weights * (data - fitted)
    statistics = Statistics(
        (before.cross + values.T @ data).astype(fit.mean.dtype),
        before.square + values.T @ values + spread,
        before.voxel_squares + np.square(data).sum(axis=0),
        dof,
    )
    voxels, fit = replace(space.voxels, present=present), refitted(fit, statistics, n_targets)
    return replace(space, voxels=voxels, loadings=fit, statistics=statistics)


def _factor_values(
    model: FactorModel, domain: Domain, table: Table, codes: Array
) -> tuple[Array, Array, Array]:
    """Infer the factors given any ``codes``; sum the covariances of all and of labelled rows."""
    readout, target = model.readout(domain.space), slice(model.n_targets)
    free = np.arange(len(domain.switches)) >= model.n_targets
    values, spreads = np.empty((len(codes), len(free))), np.zeros((2, len(free), len(free)))
    for at in table.by_gaps():
        own, labelled = codes[at], ~np.isnan(codes[at, 0])
        first = np.zeros(len(own), int)
        views, projection = model.project(table.rows[at], first, [domain], readout)
        mean, (covariance,) = views.factors(projection, first, model.known.own_variance)
        gain = np.linalg.solve(covariance[target, target], covariance[target])
        values[at] = np.where(labelled[:, None], mean + (own - mean[:, target]) @ gain, mean * free)
        spreads[0] += (~labelled).sum() * covariance * np.outer(free, free)
        spreads[1] += labelled.sum() * (covariance - covariance[:, target] @ gain)
    return values, spreads.sum(axis=0), spreads[1]
