"""Setting gains, interval widths and departures from left-out rows."""

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.calibration import (
    LeftOut,
    Refits,
    folds_of_domains,
    folds_within_domains,
)
from bayes_fmri.models.factors.model import (
    Calibration,
    Domain,
    FactorModel,
)
from bayes_fmri.models.factors.parts import Part
from bayes_fmri.models.factors.readout import OwnEffect
from bayes_fmri.models.factors.targets import Classes, Numbers

# Left-out rows that the pooled error is worth, beside a domain's own.
_POOLED_ROWS = 20
# How far a domain's target loadings may depart from common ones, in their sampling variances, and
# the nats of left-out log loss that any departure has to save.
_DEPARTURES = np.array([0, 0.03, 0.1, 0.3, 1, 3, 30])
_DEPARTURE_COST = 3.0
# Where nothing rises above the noise, left-out rows must earn any confidence.
_GAIN_WITHOUT_FACTORS = 0.1


def departures_to_try(part: Part) -> Array:
    """The values of ``Calibration.departure`` to try."""
    tried = _DEPARTURES if len(part.scales) > 1 else _DEPARTURES[:1]
    return np.asarray(tried / part.block.counts.mean())


def left_out_within(model: FactorModel, refits: Refits, part: Part) -> list[LeftOut]:
    """Predict a table's labelled rows from the other rows of their domains."""
    by_class = isinstance(model.target, Classes)
    folds = folds_within_domains(part.block, part.codes, part.runs, by_class)
    return refits.left_out(
        folds, part.codes, model.target.evidence, departures_to_try(part).tolist()
    )


def calibrate(
    model: FactorModel, found: list[list[LeftOut]], codes: list[Array], departures: Array
) -> Calibration:
    """Choose the departure and the gain, and leave only that departure's evidence in ``found``."""
    pairs = [(e, own[e.rows]) for each, own in zip(found, codes, strict=True) for e in each]
    truth = np.vstack([codes[0][:0], *(own for _, own in pairs)])
    labelled = ~np.isnan(truth[:, 0])
    expected = (
        1.0 if any(s.loadings.supported.any() for s in model.spaces) else _GAIN_WITHOUT_FACTORS
    )
    if not labelled.any():
        return Calibration(expected)
    truth = truth[labelled]
    evidence = np.concatenate([each.evidence for each, _ in pairs], axis=1)[:, labelled]
    gains, losses = np.transpose([model.target.gain(each, truth, expected) for each in evidence])
    best = int(np.argmin(losses + _DEPARTURE_COST * (departures > 0)))
    for each, _ in pairs:
        each.evidence = each.evidence[[best]]
    inflation = 1.0
    if isinstance(model.target, Numbers):
        inflation = float(np.mean(_error_ratios(evidence[best], truth, gains[best])))
    return Calibration(float(gains[best]), inflation, float(departures[best]), len(truth))


def _error_ratios(evidence: Array, codes: Array, gain: float) -> Array:
    return np.asarray((codes[:, 0] - gain * evidence[:, 0]) ** 2 / evidence[:, 1])


def calibrate_unseen(model: FactorModel, refits: Refits, part: Part) -> Calibration:
    domain = part.block.domain
    if len(part.scales) == 1:
        return model.known
    found = refits.left_out(folds_of_domains(domain), part.codes, model.target.evidence)
    return calibrate(model, [found], [part.codes + part.levels[domain, None]], np.zeros(1))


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
