"""Naive Bayes log densities of examples under a predictive distribution."""

from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.data.features import refuse_infinity
from bayes_fmri.models.hierarchy.batch import Examples, group_rows, map_columns
from bayes_fmri.models.hierarchy.protocols import Predictive

# Degrees of freedom of a trial's own noise level.
TRIAL_DF = 8.0


class Scenarios(NamedTuple):
    """Log densities of examples under each way that their domains may be, such as in a cluster."""

    scores: Array  # (2, n_examples, n_scenarios, n_conditions) by own means, and the population's
    chances: Array  # (n_examples, n_scenarios) zero where an example has fewer than others
    are_familiar: bool = False  # whether a few examples make a domain as known as its cluster

    @classmethod
    def certain(cls, scores: Array) -> "Scenarios":
        """The only scenario, from scores of shape (2, n_examples, n_conditions)."""
        return cls(scores[:, :, None], np.ones((scores.shape[1], 1)))

    def mix(self, scores: Array) -> Array:
        """Sum log densities (..., n_examples, n_scenarios, n_conditions) over the scenarios."""
        if self.chances.shape[1] == 1:
            return scores[..., 0, :]
        with np.errstate(divide="ignore"):
            weighted = scores + np.log(self.chances)[..., None]
        top = weighted.max(axis=-2, keepdims=True)
        return np.asarray(np.log(np.exp(weighted - top).sum(axis=-2)) + top[..., 0, :])


def distances(
    examples: Examples, predictive: Predictive, population: Array | None, n_jobs: int | None
) -> Array:
    """Sums over the features present, of shape (4, n_examples, n_conditions). They add by block.

    In order: the squared standardised distance to the domain's class mean; that to the
    ``population``'s class mean plus the domain's offset; the log spread; the number of features.
    """
    groups = group_rows(examples.domains, len(predictive.mean))
    means = np.empty((0, 0)) if population is None else population

    def measure(array: Array, first: int, block: slice) -> Array:
        located = Examples(array, *examples[1:])
        return _distances(located, first, groups, predictive, means, block.start, block.stop)

    sums = reduce(iadd, map_columns(measure, examples.values, n_jobs))
    if not np.isfinite(sums).all():
        refuse_infinity(examples.values)
        raise ValueError("The input has values too far from the training data to score.")
    return np.asarray(sums)


def normal_scores(sums: Array) -> Array:
    """Gaussian log densities (n_examples, n_conditions), up to a constant per example."""
    return np.asarray(-0.5 * (sums[0] + sums[2]))


def student_scores(sums: Array) -> Array:
    """Log densities (2, n_examples, n_conditions) by the domain's means and by the population's.

    Each trial has its own noise level, integrated out. Otherwise a noisy trial would be the most
    confident one, and would go to whichever class has the widest predictive.
    """
    scores = -0.5 * (TRIAL_DF + sums[3]) * np.log1p(sums[:2] / TRIAL_DF)
    scores[0] -= 0.5 * sums[2]
    return np.asarray(scores - scores.max(axis=2, keepdims=True))


class _Weights(NamedTuple):
    """One domain's part of a predictive, for a block of features."""

    means: Array  # (n_conditions, width)
    precision: Array  # (n_conditions, width)
    centre: Array  # (n_conditions, width) the population's means plus the domain's offset
    common: Array  # (width,) the classes' average precision
    spread: Array  # (n_conditions, width rounded up to eights) one where a feature is not used


@kernel(fastmath=REORDER)
def _distances(
    examples: Examples,
    first: int,
    groups: tuple[Array, Array],
    predictive: Predictive,
    population: Array,
    start: int,
    stop: int,
) -> Array:
    sums = np.zeros((4, len(examples.values), predictive.mean.shape[1]))
    width = 64 * max(8, 64 // sums.shape[2])  # Keeps a domain's classes in cache.
    for at in range(start, stop, width):
        span = first + at - start, at, min(width, stop - at)
        _add_distances(examples, groups, predictive, population, span, sums)
    return sums


@kernel(fastmath=REORDER)
def _add_distances(
    examples: Examples,
    groups: tuple[Array, Array],
    predictive: Predictive,
    population: Array,
    span: tuple[int, int, int],
    sums: Array,
) -> None:
    """``span`` is the first column of the examples, that of the predictive, and the width."""
    (order, starts), (first, start, width), n_conditions = groups, span, sums.shape[2]
    some, lacks = np.zeros((4, width)), np.zeros(4, np.bool_)
    shape, spread = (n_conditions, width), np.ones((n_conditions, (width + 7) // 8 * 8))
    weights = _Weights(np.empty(shape), np.empty(shape), np.empty(shape), np.empty(width), spread)
    log_det, logs, offset = np.empty(n_conditions), np.empty(shape), np.empty(width)
    for domain in range(len(starts) - 1):
        rows, have_logs = order[starts[domain] : starts[domain + 1]], False
        if not len(rows):
            continue
        extra = examples.noise[rows[0]] - 1.0
        n_used = _weigh(predictive, population, domain, extra, start, offset, weights)
        for c in range(n_conditions):
            log_det[c] = _log_product(spread[c])
        for at in range(0, len(rows), 4):
            four = rows[at : at + 4]
            for i, row in enumerate(four):
                lacks[i] = _adjust(examples, row, first, predictive.slopes, start, some[i])
                for c in range(n_conditions):
                    sums[2, row, c] += log_det[c]
                    sums[3, row, c] += n_used
                if lacks[i]:
                    for c in range(0 if have_logs else n_conditions):
                        for f in range(width):
                            logs[c, f] = np.log(spread[c, f])
                    have_logs = True
                    _add_incomplete(some[i], row, weights, logs, sums)
            _add_four(some, four, lacks, weights, sums)


@kernel(fastmath=REORDER, _nrt=False)
def _weigh(
    predictive: Predictive,
    population: Array,
    domain: int,
    extra: float,
    start: int,
    offset: Array,
    out: _Weights,
) -> int:
    """Fill ``out``, and return how many features are used."""
    (means, precision, centre, common, used), noise = out, predictive.noise[start:]
    (n_conditions, width), n_used = precision.shape, 0
    for f in range(width):
        common[f], offset[f] = 0.0, 0.0
    for c in range(n_conditions):
        spread, mean = predictive.spread[domain, c, start:], predictive.mean[domain, c, start:]
        shared = population[c, start:] if len(population) else mean
        for f in range(width):
            own = 1.0 / (noise[f] * (spread[f] + extra)) if noise[f] > 0 else 0.0
            precision[c, f], used[c, f] = own, spread[f] + extra if own > 0 else 1.0
            common[f] += own / n_conditions
        for f in range(width):
            means[c, f], centre[c, f] = mean[f], shared[f]
            offset[f] += (mean[f] - shared[f]) / n_conditions
    for c in range(n_conditions):
        for f in range(width):
            centre[c, f] += offset[f]
    for f in range(width):
        n_used += common[f] > 0
    return n_used


@kernel(fastmath=REORDER, _nrt=False)
def _log_product(factors: Array) -> float:
    """Of a multiple of eight factors. One logarithm serves many."""
    product, total = 1.0, 0.0
    for at in range(0, len(factors), 8):
        x = factors[at:]
        product *= (x[0] * x[1]) * (x[2] * x[3]) * ((x[4] * x[5]) * (x[6] * x[7]))
        if not 1e-100 < product < 1e100:
            product, total = 1.0, total + np.log(product)
    return float(total + np.log(product))


@kernel(fastmath=REORDER, _nrt=False)
def _adjust(
    examples: Examples, row: int, first: int, slopes: Array, start: int, out: Array
) -> bool:
    """An example in the common units, less its covariates' effect. Returns whether it has NaN."""
    source, rescale, lacks = examples.values[row, first:], 1.0 / examples.units[row], False
    for f in range(len(out)):
        out[f] = source[f] * rescale
        lacks |= np.isnan(source[f])
    for p in range(len(slopes)):
        own, covariate = slopes[p, start:], examples.covariates[row, p]
        for f in range(len(out)):
            out[f] -= covariate * own[f]
    return lacks


@kernel(fastmath=REORDER, _nrt=False)
def _add_four(values: Array, rows: Array, skipped: Array, weights: _Weights, sums: Array) -> None:
    """The distances of up to four examples, which share each read of the weights."""
    means, precision, centre, common, _ = weights
    for c in range(len(means)):
        own0 = own1 = own2 = own3 = far0 = far1 = far2 = far3 = 0.0
        for f in range(len(common)):
            x0, x1, x2, x3 = values[0, f], values[1, f], values[2, f], values[3, f]
            m, p, n, q = means[c, f], precision[c, f], centre[c, f], common[f]
            own0, far0 = own0 + (x0 - m) ** 2 * p, far0 + (x0 - n) ** 2 * q
            own1, far1 = own1 + (x1 - m) ** 2 * p, far1 + (x1 - n) ** 2 * q
            own2, far2 = own2 + (x2 - m) ** 2 * p, far2 + (x2 - n) ** 2 * q
            own3, far3 = own3 + (x3 - m) ** 2 * p, far3 + (x3 - n) ** 2 * q
        for i, row in enumerate(rows):
            if not skipped[i]:
                sums[0, row, c] += (own0, own1, own2, own3)[i]
                sums[1, row, c] += (far0, far1, far2, far3)[i]


@kernel(fastmath=REORDER, _nrt=False)
def _add_incomplete(values: Array, row: int, weights: _Weights, logs: Array, sums: Array) -> None:
    """The distances of an example with missing values, and what those take from the totals."""
    means, precision, centre, common, _ = weights
    for c in range(len(means)):
        own = far = lost = n_lost = 0.0
        for f in range(len(common)):
            absent = np.isnan(values[f])
            own += 0.0 if absent else (values[f] - means[c, f]) ** 2 * precision[c, f]
            far += 0.0 if absent else (values[f] - centre[c, f]) ** 2 * common[f]
            lost += logs[c, f] if absent else 0.0
            n_lost += absent & (common[f] > 0)
        sums[0, row, c] += own
        sums[1, row, c] += far
        sums[2, row, c] -= lost
        sums[3, row, c] -= n_lost
