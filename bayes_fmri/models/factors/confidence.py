"""Setting gains, interval widths and departures from left-out rows."""

from collections.abc import Sequence

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.calibration import LeftOut, Refits
from bayes_fmri.models.factors.folds import (
    find_episodes,
    first_folds,
    folds_of_domains,
    folds_of_merged,
    folds_within_domains,
)
from bayes_fmri.models.factors.model import Calibration, Domain, FactorModel
from bayes_fmri.models.factors.parts import Part
from bayes_fmri.models.factors.pooling import TargetPrior
from bayes_fmri.models.factors.readout import OwnEffect
from bayes_fmri.models.factors.solver import Settings
from bayes_fmri.models.factors.targets import Classes, Numbers

# Left-out rows that the pooled error is worth, beside a domain's own.
_POOLED_ROWS = 20
# How far a domain's target loadings may depart from common ones, in their sampling variances, and
# the nats of left-out log loss that any departure has to save.
_DEPARTURES = np.array([0, 0.03, 0.1, 0.3, 1, 3, 30])
_DEPARTURE_COST = 3.0
# Where nothing rises above the noise, left-out rows must earn any confidence.
_GAIN_WITHOUT_FACTORS = 0.1
# The rule of succession: n left-out rows cannot vouch for an error rate much below 1 / n, so the
# class priors keep the weight of this many rows beside them.
_DOUBTING_ROWS = 3
# With fewer independent rows than this per factor, the factor values give away left-out targets.
_ROWS_PER_FACTOR = 4
# Whole new fits that are enough to calibrate a cohort of like domains.
_FITS = 14


def departures_to_try(part: Part) -> Array:
    """The values of ``Calibration.departure`` to try."""
    tried = _DEPARTURES if len(part.scales) > 1 else _DEPARTURES[:1]
    return np.asarray(tried / part.block.counts.mean())


def left_out_within(
    model: FactorModel,
    refits: Refits,
    part: Part,
    common: TargetPrior | None,
    settings: Settings,
    cohort: Sequence[int] = (),
) -> list[LeftOut]:
    """Predict a table's labelled rows from the other rows of their domains.

    ``cohort`` has the row counts of the tables that are calibrated together.
    """
    block, active = part.block, refits.loadings.active
    if model.merged and part.runs is not None:
        folds, afresh = folds_of_merged(part.runs, part.codes), True
    else:
        runs, count = find_episodes(block, part.codes, part.runs)
        folds = folds_within_domains(block, part.codes, runs, isinstance(model.target, Classes))
        untied = len(np.unique(block.units)) == len(block.units)
        crowded = count - len(block.means) < _ROWS_PER_FACTOR * active.sum()
        afresh = untied and crowded and bool(active[model.n_targets :].any())
    if afresh and cohort and not _is_small(len(folds), cohort):
        folds = first_folds(folds, -(-_FITS // len(cohort)))
    departures, solving = departures_to_try(part).tolist(), (common, settings) if afresh else None
    return refits.left_out(folds, part.codes, model.target.evidence, departures, solving)


def calibrate(
    model: FactorModel,
    found: list[list[LeftOut]],
    codes: list[Array],
    departures: Array,
    n_independent: int | None = None,
) -> tuple[Calibration, float]:
    """Choose the departure and the gain, and return their log loss too.

    Only that departure's evidence stays in ``found``. Its rows count as at most
    ``n_independent``.
    """
    pairs = [(e, own[e.rows]) for each, own in zip(found, codes, strict=True) for e in each]
    truth = np.vstack([codes[0][:0], *(own for _, own in pairs)])
    labelled = ~np.isnan(truth[:, 0])
    expected = (
        1.0 if any(s.loadings.supported.any() for s in model.spaces) else _GAIN_WITHOUT_FACTORS
    )
    count = int(min(labelled.sum(), n_independent or len(labelled)))
    inflation = 1 + _DOUBTING_ROWS / max(count, 1)
    if not count:
        return Calibration(expected, inflation), 0.0
    truth = truth[labelled]
    evidence = np.concatenate([each.evidence for each, _ in pairs], axis=1)[:, labelled]
    gains, losses = np.transpose([model.target.gain(each, truth, expected) for each in evidence])
    best = int(np.argmin(losses + _DEPARTURE_COST * (departures > 0)))
    for each, _ in pairs:
        each.evidence = each.evidence[[best]]
    if isinstance(model.target, Numbers):
        inflation = float(np.mean(_error_ratios(evidence[best], truth, gains[best])))
    calibration = Calibration(float(gains[best]), inflation, float(departures[best]), count)
    return calibration, float(losses[best])


def _error_ratios(evidence: Array, codes: Array, gain: float) -> Array:
    return np.asarray((codes[:, 0] - gain * evidence[:, 0]) ** 2 / evidence[:, 1])


def calibrate_unseen(model: FactorModel, refits: Refits, part: Part) -> Calibration:
    """Calibrate for new domains on common voxels, by leaving out whole domains."""
    domain = part.block.domain
    if len(part.scales) == 1:
        return model.known
    found = refits.left_out(folds_of_domains(domain), part.codes, model.target.evidence)
    return calibrate(model, [found], [part.codes + part.levels[domain, None]], np.zeros(1))[0]


def _is_small(count: int, cohort: Sequence[int]) -> bool:
    return bool(2 * count < np.average(cohort, weights=cohort))


def calibrate_if_small(model: FactorModel, space: int, part: Part, found: list[LeftOut]) -> None:
    """Give a domain with its own voxels and under half the usual rows its own calibration.

    It has learnt less of its noise than the others have, so their confidence is not its own.
    """
    if len(part.scales) > 1:
        return
    domain, target = model.domains[space], model.target
    count = sum(len(each.rows) for each in found)
    if isinstance(target, Numbers) and not count and 1 < domain.labelled == domain.count:
        readout = model.readout(space)  # Too few targets to leave one out: predict their mean.
        variance = np.linalg.inv(readout.precision + readout.information)[0, 0]
        domain.gain, domain.inflation = 0.0, float(1 / variance)
    if not _is_small(domain.count, [each.count for each in model.domains]):
        return
    if isinstance(target, Classes) and domain.labelled:
        domain.inflation = 1 + _DOUBTING_ROWS / max(count, 1)
    if count and model.known.gain:
        truth = np.vstack([part.codes[each.rows] for each in found])
        evidence = np.vstack([each.evidence[0] for each in found])
        gain, _ = target.gain(evidence, truth, model.known.gain * count / (count + _POOLED_ROWS))
        domain.gain = gain / model.known.gain
        if isinstance(target, Numbers):
            domain.inflation = float(np.mean(_error_ratios(evidence, truth, gain)))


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
        level, labelled = part.levels[d], ~np.isnan(codes[:, 0])
        if isinstance(model.target, Numbers) and 0 < labelled.sum() < len(rows):
            level -= _sampling_error(model, space, refits.values[rows], labelled)
        domains.append(
            Domain(
                space,
                refits.switches[d],
                float(part.scales[d]),
                len(rows),
                refits.means[d],
                refits.centres[d],
                float(level),
                int(labelled.sum()),
                float(codes[labelled, 0].sum()),
                float(ratios[d] / counts[d]),
                own,
            )
        )
    return domains


def _sampling_error(model: FactorModel, space: int, values: Array, labelled: Array) -> float:
    """How far a level is off because the labelled rows' factors are not typical of all rows'."""
    assert isinstance(model.target, Numbers)
    gap = values[labelled, 1:].mean(axis=0) - values[:, 1:].mean(axis=0)
    count = labelled.sum()
    pooled = 1 / (1 + count * model.target.between)
    influence = 1 - pooled + pooled * count / max(model.known.count, count)
    return float(influence * model.readout(space).covariance[0, 1:] @ gap)
