"""Setting gains, interval widths and the variance of own loadings from left-out rows."""

from collections.abc import Sequence

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri.data.labels import combine
from bayes_fmri.models.factors.algebra import inverse
from bayes_fmri.models.factors.model import Confidence, Domain, FactorModel
from bayes_fmri.models.factors.parts import Part
from bayes_fmri.models.factors.pooling import TargetPrior
from bayes_fmri.models.factors.readout import OwnEffect
from bayes_fmri.models.factors.refits import NO_ROWS, LeftOutRows, Refits
from bayes_fmri.models.factors.solver import AscentSettings
from bayes_fmri.models.factors.targets import Classes, Numbers, doubt_of_classes, error_ratios

# Left-out rows that the pooled error is worth, beside a domain's own.
_POOLED_ROWS = 20
# How far a domain's target loadings may depart from common ones, in their sampling variances, and
# the nats of left-out log loss that any such variance has to save.
_OWN_VARIANCES = np.array([0, 0.03, 0.1, 0.3, 1, 3, 30])
_OWN_VARIANCE_COST = 3.0
# Where nothing rises above the noise, left-out rows must earn any slope.
_SLOPE_WITHOUT_FACTORS = 0.1
# With fewer independent rows than this per factor, the factor values give away left-out targets.
_ROWS_PER_FACTOR = 4
# Whole new fits that are enough to calibrate a cohort of like domains.
_FITS = 14
# Rows of this many domains are enough to calibrate them all.
_MOST_DOMAINS = 50
# Folds within domains stop once they have left out this many rows.
_ENOUGH_ROWS = 1500


def calibrate_model(
    model: FactorModel,
    parts: list[Part],
    refits: list[Refits],
    common: TargetPrior | None,
    settings: AscentSettings,
    n_jobs: int,
) -> float:
    """Give ``model`` its confidence and its domains; return the left-out log loss."""
    cohort, people = [len(part.codes) for part in parts], parts[0].table.merged
    found = map_threads(
        lambda t: left_out_within(model, refits[t], parts[t], common, settings, cohort),
        range(len(parts)),
        n_jobs,
    )
    codes, most = [part.codes for part in parts], None if people is None else int(people.max()) + 1
    model.known, found, loss = _calibrate(model, found, codes, _own_variances(parts[0]), most)
    model.unseen = _calibrate_unseen(model, refits[0], parts[0])
    if not model.known.count:  # No domain can spare a row, but whole domains may have left.
        model.known = model.unseen
    for space, part in enumerate(parts):
        model.domains += make_domains(model, space, part, refits[space], found[space])
    for space, part in enumerate(parts):
        calibrate_if_small(model, space, part, found[space])
    return loss


def _own_variances(part: Part) -> Array:
    tried = _OWN_VARIANCES if len(part.scales) > 1 else _OWN_VARIANCES[:1]
    return np.asarray(tried / part.block.counts.mean())


def left_out_within(
    model: FactorModel,
    refits: Refits,
    part: Part,
    common: TargetPrior | None,
    settings: AscentSettings,
    cohort: Sequence[int] = (),
) -> LeftOutRows:
    """Predict a table's labelled rows from the other rows of their domains.

    ``cohort`` has the row counts of the tables that are calibrated together.
    """
    block, active = part.block, refits.loadings.active
    folds = np.full(len(part.codes), -1)
    if np.isnan(part.codes[:, 0]).all():
        return NO_ROWS
    planner, rows = part.planner()
    if part.table.merged is not None:
        folds[rows], afresh = planner.wholes(_n_folds(int(part.table.merged.max()) + 1)), True
    else:
        # A mean needs a few rows, and so does a class.
        sizes = np.bincount(planner.domains)[planner.domains]
        can_spare = planner.divisible() & (sizes > (1 if part.kinds.any() else 3))
        folds[rows] = np.where(
            can_spare & _is_sampled(block.domain)[rows], planner.parts(_n_folds(len(rows))), -1
        )
        untied = np.bincount(block.units).max() == 1
        count = planner.n_independent + len(folds) - len(rows)
        crowded = count - len(block.means) < _ROWS_PER_FACTOR * active.sum()
        afresh = untied and crowded and bool(active[model.n_targets :].any())
        sizes = np.bincount(folds + 1)[1:]
        folds[folds > np.searchsorted(np.cumsum(sizes), _ENOUGH_ROWS)] = -1
    if afresh and cohort and not _is_small(len(folds), cohort):
        first = np.unique(folds[folds >= 0])[: -(-_FITS // len(cohort))]
        folds[~np.isin(folds, first)] = -1
    own_variances, solving = _own_variances(part), (common, settings) if afresh else None
    return refits.left_out(folds, part.codes, model.target.evidence, own_variances, solving)


def _calibrate(
    model: FactorModel,
    found: list[LeftOutRows],
    codes: list[Array],
    own_variances: Array,
    n_independent: int | None = None,
) -> tuple[Confidence, list[LeftOutRows], float]:
    """Choose the own variance and the gain. The rows count as at most ``n_independent``.

    Also return ``found`` with that variance's evidence alone, and its log loss.
    """
    truth = np.concatenate([own[each.rows] for each, own in zip(found, codes, strict=True)])
    count = min(len(truth), n_independent or len(truth))
    if not count:
        return Confidence(1.0, doubt_of_classes(0)), found, 0.0
    evidence = np.concatenate([each.evidence for each in found if len(each.rows)], axis=1)
    expected = _earned(count)
    has_factors = any(space.loadings.supported.any() for space in model.spaces)
    if isinstance(model.target, Numbers) and not has_factors:
        expected *= _SLOPE_WITHOUT_FACTORS
    tried = [model.target.calibrate(each, truth, expected, count) for each in evidence]
    best = int(np.argmin([each.loss for each in tried] + _OWN_VARIANCE_COST * (own_variances > 0)))
    found = [LeftOutRows(rows, each[[best]] if len(rows) else each) for rows, each in found]
    gain, inflation, loss = tried[best]
    return Confidence(gain, inflation, float(own_variances[best]), count), found, loss


def _earned(count: int) -> float:
    """The prior mean of a gain, which few left-out rows cannot vouch for."""
    return count / (count + _POOLED_ROWS)


def _calibrate_unseen(model: FactorModel, refits: Refits, part: Part) -> Confidence:
    """Calibrate for new domains on common voxels, by leaving out whole domains."""
    domain = part.block.domain
    if len(part.scales) == 1:
        return model.known
    sampled, folds = _is_sampled(domain), np.full(len(domain), -1)
    n_folds = _n_folds(len(domain)) if len(part.scales) > 9 else 5
    folds[sampled] = combine(domain[sampled]) % n_folds
    found = refits.left_out(folds, part.codes, model.target.evidence, np.zeros(1))
    return _calibrate(model, [found], [part.codes + part.levels[domain, None]], np.zeros(1))[0]


def _n_folds(count: int) -> int:
    """A fit to two thirds of many rows is near enough to the whole fit."""
    return 5 if count < 500 else 3


def _is_sampled(domain: Array) -> Array:
    return np.asarray(domain % -(-(domain.max() + 1) // _MOST_DOMAINS) == 0)


def _is_small(count: int, cohort: Sequence[int]) -> bool:
    return bool(2 * count < np.average(cohort, weights=cohort))


def calibrate_if_small(model: FactorModel, space: int, part: Part, found: LeftOutRows) -> None:
    """Give a domain with its own voxels and under half the usual rows its own calibration.

    It has learnt less of its noise than the others have, so their confidence is not its own.
    """
    if len(part.scales) > 1:
        return
    domain, target = model.domains[space], model.target
    count = len(found.rows)
    if isinstance(target, Numbers) and not count and 1 < domain.labelled == domain.count:
        readout = model.readout(space)  # Too few targets to leave one out: predict their mean.
        variance = inverse(inverse(readout.covariance) + readout.information)[0, 0]
        domain.gain, domain.inflation = 0.0, float(1 / variance)
    if not _is_small(domain.count, [each.count for each in model.domains]):
        return
    if isinstance(target, Classes) and domain.labelled:
        domain.inflation = doubt_of_classes(count)
    if count and (pooled := model.known.gain):
        gain, domain.inflation, _ = target.calibrate(
            found.evidence[0], part.codes[found.rows], pooled * _earned(count), count
        )
        domain.gain = gain / pooled


def make_domains(
    model: FactorModel, space: int, part: Part, refits: Refits, found: LeftOutRows
) -> list[Domain]:
    """Record a table's domains, with their own left-out error shrunk towards the pooled one."""
    block, known, n_domains = part.block, model.known, len(part.scales)
    codes, levels = part.codes + part.levels[block.domain, None], part.levels.copy()
    labelled = ~np.isnan(codes[:, 0])
    n_labelled = np.bincount(block.domain[labelled], minlength=n_domains)
    totals = np.bincount(block.domain[labelled], codes[labelled, 0], n_domains)
    inflation, own = np.full(n_domains, known.inflation), None
    if isinstance(model.target, Numbers):
        ratios = error_ratios(found.evidence[0], part.codes[found.rows], known.gain)
        if n_domains > 1 or len(model.spaces) > 1:
            domain = block.domain[found.rows]
            excess = np.bincount(domain, ratios - known.inflation, n_domains)
            inflation += excess / (np.bincount(domain, minlength=n_domains) + _POOLED_ROWS)
        for d in np.flatnonzero((n_labelled > 0) & (n_labelled < block.counts)):
            rows = block.domain == d
            levels[d] -= _sampling_error(model, space, refits.values[rows], labelled[rows])
    if known.own_variance:
        shifts = refits.means - model.spaces[space].population[: -model.n_targets]
        own = OwnEffect.of(codes, block.data, block.domain, n_domains).shifted(shifts)
    return [
        Domain(
            space,
            refits.switches[d],
            float(part.scales[d]),
            int(block.counts[d]),
            refits.means[d],
            refits.centres[d],
            float(levels[d]),
            int(n_labelled[d]),
            float(totals[d]),
            float(inflation[d]),
            own and own[d],
        )
        for d in range(n_domains)
    ]


def _sampling_error(model: FactorModel, space: int, values: Array, labelled: Array) -> float:
    """How far a level is off because the labelled rows' factors are not typical of all rows'."""
    assert isinstance(model.target, Numbers)
    gap = values[labelled, 1:].mean(axis=0) - values[:, 1:].mean(axis=0)
    count = labelled.sum()
    pooled = 1 / (1 + count * model.target.between)
    influence = 1 - pooled + pooled * count / max(model.known.count, count)
    return float(influence * model.readout(space).covariance[0, 1:] @ gap)
