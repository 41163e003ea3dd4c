"""``adapt`` for the hierarchical classifiers: what their fit expects of each domain."""

from collections.abc import Iterator
from copy import copy
from typing import TypeVar

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.calibration.adaptation import Adaptation, Signature, learn_shifts, levels_of
from bayes_fmri.models.calibration.studies import Studies
from bayes_fmri.models.estimators.grid import GridClassifier
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.statistics import CellStatistics

Classifier = TypeVar("Classifier", bound=GridClassifier)


def adapted_copy(model: Classifier, batch: Batch, studies: Studies | None) -> Classifier:
    """A model of one grid of means, with the offset and scale of each domain in ``batch``."""
    assert batch.design is not None
    statistics, counts = model.means_fit_.statistics, model.statistics_.cell_counts
    columns = model.statistics_.effects.columns
    has_one_class = bool(np.mean((counts > 0).sum(axis=1) > 1) <= 0.5)
    most = np.inf if has_one_class else float(counts.max())
    if has_one_class and studies:
        columns, has_one_class = (studies.column,), False
    labels, codes = levels_of(batch.design, columns)
    firsts = np.unique(codes, return_index=True)[1]

    domains, new = model._locate(batch)
    units = gains = np.append(model.domain_units_, np.ones(len(new)))[domains]
    if model.usual_examples_ is not None:
        gains = model.usual_examples_.judge(batch.values, units)[0]
    covariates = model._standard_covariates(batch)
    distinct, places = np.unique(domains[firsts], return_inverse=True)
    signatures = model._signatures(distinct, new)
    shares, (variance, offset_ratio) = statistics.cell_counts.sum(axis=0), _spreads(statistics)
    separation = model.decoder_.calibration.separation if model.decoder_ else 0.0
    possible = np.tile(shares > 0, (len(labels), 1))
    if studies:
        study = studies.find(batch.design, len(codes))[firsts]
        possible &= studies.possible(model.statistics_.conditions)[study]

    gains = np.array([np.median(gains[codes == code]) for code in range(len(labels))])

    def batches() -> Iterator[tuple[Array, Signature]]:
        for code, (place, ran) in enumerate(zip(places, possible, strict=True)):
            (means, weights, slopes, sharpness), rows = signatures[place], codes == code
            classes = means[ran], weights[ran], shares[ran] / shares[ran].sum()
            training = most, offset_ratio, counts.sum()
            expected = Signature(*classes, variance, separation * sharpness, *training)
            yield batch.values[rows] / gains[code] - covariates[rows] @ slopes, expected

    offsets, scales = learn_shifts(batches(), has_one_class)
    offsets, scales = offsets * units[firsts, None], scales * gains / units[firsts]
    adapted = copy(model)
    adapted.adaptation_ = Adaptation(columns, labels, offsets, scales).after(model.adaptation_)
    return adapted


def _spreads(statistics: CellStatistics) -> tuple[Array, float]:
    """Each feature's variance about its domain's mean, and that of the domains' means over it."""
    counts = np.broadcast_to(statistics.counts, statistics.means.shape)
    sizes = counts.sum(axis=1, keepdims=True)
    centres = (counts * statistics.means).sum(axis=1, keepdims=True) / np.maximum(sizes, 1e-300)
    squares = (statistics.squares + counts * (statistics.means - centres) ** 2).sum(axis=(0, 1))
    freedom = np.maximum(sizes - 1, 0).sum(axis=(0, 1))
    variance = np.where(statistics.pooled.total_squares > 0, squares, 0) / freedom.clip(1)
    usable = (variance > 0) & (sizes > 0).all(axis=(0, 1))
    if len(centres) < 3 or not usable.any():
        return variance, Signature._field_defaults["offset_ratio"]
    ratios = centres[:, 0, usable].var(axis=0, ddof=1) / variance[usable]
    return variance, float(np.median(ratios - np.mean(1 / sizes[:, 0, usable], axis=0)))
