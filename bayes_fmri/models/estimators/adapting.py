"""``adapt`` for the hierarchical classifiers: what their fit expects of each domain."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any, Self

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.calibration.adaptation import (
    USUAL_OFFSET_RATIO,
    Adaptation,
    Signature,
    learn_shifts,
    levels_of,
)
from bayes_fmri.models.calibration.studies import Studies
from bayes_fmri.models.estimators.grid import GridClassifier
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.statistics import CellStatistics


class AdaptingClassifier(GridClassifier):
    """A classifier on one grid of means that can learn domains' offsets without labels."""

    def _placements(self, domain: int) -> dict[int, float]:
        """The chance of each set of means that a domain may have, by place in ``_signatures``."""
        return {domain: 1.0}

    def _adapted(self, batch: Batch, studies: Studies | None, class_counts: Array) -> Self:
        """A copy with the offset and scale of each domain in ``batch``."""
        assert batch.design is not None
        counts, columns = self.statistics_.cell_counts, self.statistics_.effects.columns
        has_one_class = bool(np.mean((counts > 0).sum(axis=1) > 1) <= 0.5)
        most = np.inf if has_one_class else float(counts.max())
        if has_one_class and studies:
            columns, has_one_class = (studies.column,), False
        labels, codes = levels_of(batch.design, columns)
        firsts = np.unique(codes, return_index=True)[1]
        possible = np.tile(class_counts > 0, (len(labels), 1))
        if studies:
            study = studies.find(batch.design, len(codes))[firsts]
            possible &= studies.possible(self.statistics_.conditions)[study]

        domains, new = self._locate(batch)
        units = gains = np.append(self.domain_units_, np.ones(len(new)))[domains]
        if self.usual_examples_ is not None:
            gains = self.usual_examples_.judge(batch.values, units)[0]
        gains = np.array([np.median(gains[codes == code]) for code in range(len(labels))])
        covariates = self._standard_covariates(batch)
        placements = [self._placements(domain) for domain in domains[firsts].tolist()]
        distinct = np.unique([place for places in placements for place in places])
        rules = dict(zip(distinct.tolist(), self._signatures(distinct, new), strict=True))
        variance, offset_ratio = _spreads(self.means_fit_.statistics)
        separation = self.decoder_.calibration.separation if self.decoder_ else 0.0

        def expected(code: int, rule: Sequence[Any]) -> tuple[Array, Signature]:
            (means, weights, slopes, sharpness), rows, ran = rule, codes == code, possible[code]
            classes = means[ran], weights[ran], class_counts[ran] / class_counts[ran].sum()
            signature = Signature(*classes, variance, separation * sharpness, most, offset_ratio)
            return batch.values[rows] / gains[code] - covariates[rows] @ slopes, signature

        def batches() -> Iterator[tuple[Array, Signature]]:
            for code, chances in enumerate(placements):
                own = [rules[place] for place in chances]
                if len(own) == 1:
                    yield expected(code, own[0])
                elif columns == self.statistics_.effects.columns:
                    options = (expected(code, rule) for rule in own)
                    yield min(options, key=lambda option: option[1].misfit(option[0]))
                else:  # A site's people need not be placed alike.
                    parts = zip(*own, strict=True)
                    yield expected(code, [np.average(p, 0, [*chances.values()]) for p in parts])

        offsets, scales = learn_shifts(batches(), has_one_class, counts.sum())
        offsets, scales = offsets * units[firsts, None], scales * gains / units[firsts]
        adapted = copy(self)
        adapted.adaptation_ = Adaptation(columns, labels, offsets, scales).after(self.adaptation_)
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
        return variance, USUAL_OFFSET_RATIO
    ratios = centres[:, 0, usable].var(axis=0, ddof=1) / variance[usable]
    return variance, float(np.median(ratios - np.mean(1 / sizes[:, 0, usable], axis=0)))
