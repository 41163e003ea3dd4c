"""Spotting a domain whose values are in other units than the rest."""

import numpy as np
from scipy.special import digamma

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.statistics import CellStatistics

# Subjects differ in noise by less than this; a factor beyond it is a change of units.
_SMALLEST_FACTOR = 3.0
_SAMPLED_FEATURES = 512


def domain_units(statistics: CellStatistics) -> Array:
    """What each domain's values are divided by: one, unless they are clearly in other units.

    A change of units multiplies both the size of the values and their spread. An offset changes
    only the size, and a noisy subject on a common baseline only the spread, so both must agree.
    """
    units = np.ones(len(statistics.domains))
    varying = np.flatnonzero(statistics.pooled().total_squares)
    if len(units) < 2 or not len(varying):
        return units
    sample = statistics.select(evenly(varying, _SAMPLED_FEATURES))
    counts, means = sample.counts, sample.means
    count = counts.sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = (counts * means).sum(axis=1) / count
        squares = (sample.squares + counts * (means - mean[:, None]) ** 2).sum(axis=1)
        size, size_is_off = _log_factors(mean**2 + squares / count, count, statistics)
        if not size_is_off.any():
            return units
        spread, spread_is_off = _log_factors(squares / (count - 1), count - 1, statistics)
    lone = count.max(axis=1) < 2
    off = size_is_off & (lone | (spread_is_off & (size * spread > 0)))
    # The size is exact under a large baseline, where the spread's error would shift the means.
    factor = np.where(lone | (np.abs(size - spread) < np.log(2)), size, spread)
    return np.where(off, np.exp(factor), units)


def evenly(items: Array, most: int) -> Array:
    """At most ``most`` of ``items``, evenly spaced."""
    return items if len(items) <= most else items[np.arange(most) * len(items) // most]


def _log_factors(variance: Array, df: Array, statistics: CellStatistics) -> tuple[Array, Array]:
    """Each domain's log SD relative to the typical domain, and whether that is clearly large."""
    logs = np.log(variance) / 2
    usable = np.isfinite(logs)
    logs = np.where(usable, logs, 0.0)
    # Without the baseline's say, few examples bias a log variance downwards: allow for that.
    bias = np.where(usable, np.abs(digamma(df / 2) - np.log(df / 2)) / 2, 0.0)
    n_usable = usable.sum(axis=1)
    level = (usable * (logs - logs.sum(axis=0) / np.maximum(usable.sum(axis=0), 1))).sum(axis=1)
    level = level / n_usable
    order = np.argsort(level)[: np.count_nonzero(n_usable)]
    if not len(order):
        return level, np.zeros(len(level), bool)
    examples = np.cumsum(statistics.cell_counts.sum(axis=1)[order])
    typical = order[np.searchsorted(examples, examples[-1] / 2)]
    both = usable & usable[typical]
    factor = (both * (logs - logs[typical])).sum(axis=1) / both.sum(axis=1)
    error = np.sqrt(np.where(both, 1.3 / df + 1.3 / df[typical], 0).sum(axis=1)) / both.sum(axis=1)
    allowance = 4 * error + bias.sum(axis=1) / n_usable
    return factor, np.abs(factor) > np.log(_SMALLEST_FACTOR) + allowance
