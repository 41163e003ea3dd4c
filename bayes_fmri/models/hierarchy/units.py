"""How domains differ in scale: values in other units, and more or less noise."""

import numpy as np
from scipy.special import chdtrc

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.statistics import CellStatistics

# Subjects differ in noise by less than this; a factor beyond it is a change of units.
_SMALLEST_FACTOR = 3.0
# Without repeated examples there is no noise to confirm it, so the factor has to be larger.
_SMALLEST_UNCONFIRMED_FACTOR = 10.0
# Features rise and fall together, so a trial's many count as only this few independent ones.
_EFFECTIVE_FEATURES = 5
_SAMPLED_FEATURES = 512


def evenly(items: Array, most: int) -> Array:
    """At most ``most`` of ``items``, evenly spaced."""
    return items if len(items) <= most else items[np.arange(most) * len(items) // most]


def sample_varying(statistics: CellStatistics) -> CellStatistics:
    """Enough of the varying features to judge a domain's scale."""
    varying = np.flatnonzero(statistics.pooled.total_squares)
    if len(varying) == statistics.n_features <= _SAMPLED_FEATURES:
        return statistics
    return statistics.select(evenly(varying, _SAMPLED_FEATURES))


def domain_units(statistics: CellStatistics) -> Array:
    """What each domain's values are divided by: one, unless they are clearly in other units.

    A change of units multiplies both the size of the values and their noise. An offset changes
    only the size, and a noisy subject on a common baseline only the noise, so both must agree.
    """
    units = np.ones(len(statistics.domains))
    if len(units) < 2 or not statistics.pooled.total_squares.any():
        return units
    sample = sample_varying(statistics)
    counts, squares = sample.counts, sample.squares.sum(axis=1)
    count = counts.sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean_square = (squares + (counts * sample.means**2).sum(axis=1)) / count
        size, size_error = _log_factors(mean_square, count)
        off = np.abs(size) - size_error > np.log(_SMALLEST_FACTOR)
        if not off.any():
            return units
        df = np.maximum(counts - 1, 0).sum(axis=1)
        noise, noise_error = _log_factors(squares / df, df)
    confirmed = (np.abs(noise) - noise_error > np.log(_SMALLEST_FACTOR)) & (size * noise > 0)
    plain = np.abs(size) - size_error > np.log(_SMALLEST_UNCONFIRMED_FACTOR)
    off &= np.where(np.isnan(noise), plain & sample.cell_counts.all(axis=1), confirmed)
    # The size is exact under a large baseline, where the noise's error would shift the means.
    return np.where(off, np.exp(np.where(np.abs(size - noise) > np.log(2), noise, size)), units)


def domain_noise(statistics: CellStatistics) -> Array:
    """Each domain's noise variance as a multiple of sigma squared: one, unless they clearly differ.

    It is read from repeated examples or, in a domain with few, from what the class means and its
    offset leave unexplained. Estimates are shrunk towards one.
    """
    ones = np.ones(len(statistics.domains))
    examples = statistics.cell_counts.sum(axis=1)
    if (examples > 1).sum() < 3 or not statistics.pooled.total_squares.any():
        return ones
    sample = sample_varying(statistics)
    counts, gaps = sample.counts, sample.means
    for axis in (0, 1):
        total = np.maximum(counts.sum(axis=axis, keepdims=True), 1)
        gaps = gaps - (counts * gaps).sum(axis=axis, keepdims=True) / total
    within, within_df = sample.squares.sum(axis=1), np.maximum(counts - 1, 0).sum(axis=1)
    unexplained = within + (counts * gaps**2).sum(axis=1)
    replicates = within_df.max(axis=1)
    replicated = 3 * replicates >= examples
    logs = np.where(
        replicated,
        _log_variance_ratios(within, within_df),
        _log_variance_ratios(unexplained, np.maximum(counts.sum(axis=1) - 1, 0)),
    )
    usable = np.isfinite(logs)
    if usable.sum() < 3:
        return ones
    logs = logs[usable]
    df = np.where(replicated, replicates, examples - 1)[usable]
    precision = df * min(sample.n_features, _EFFECTIVE_FEATURES) / 2
    logs -= precision @ logs / precision.sum()
    disagreement, expected = precision @ logs**2, len(logs) - 1
    if chdtrc(expected, disagreement) > 1e-3:
        return ones
    between = (disagreement - expected) / precision.sum()
    weights = ones.copy()
    weights[usable] = np.exp(-logs * between / (between + 1 / precision))
    weights = np.clip(weights, _SMALLEST_FACTOR**-4, _SMALLEST_FACTOR**2)
    # Weighted counts still sum to the number of examples, and subtract without rounding.
    return np.asarray(2.0**30 / np.round(2.0**30 * weights * examples.sum() / (weights @ examples)))


def _log_variance_ratios(squares: Array, df: Array) -> Array:
    """Each domain's variance over that of all domains, averaged over features; NaN if unknown."""
    df = np.where(squares > 0, df, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        standard = np.where(df > 0, squares * df.sum(axis=0) / squares.sum(axis=0), 0)
        return np.asarray(np.log(standard.sum(axis=1) / df.sum(axis=1)))


def _log_factors(variance: Array, df: Array) -> tuple[Array, Array]:
    """Each domain's log SD relative to the typical domain's, and a generous bound on its error."""
    logs = np.log(variance) / 2
    usable = np.isfinite(logs)
    logs, df = np.where(usable, logs, 0.0), np.where(usable, df, np.inf)
    centre = logs.sum(axis=0) / np.maximum(usable.sum(axis=0), 1)
    level = (usable * (logs - centre)).sum(axis=1) / usable.sum(axis=1)
    order = np.argsort(level)[: np.isfinite(level).sum()]
    if not len(order):
        return level, level
    support = np.cumsum(np.where(usable, df, 0).max(axis=1)[order])
    typical = order[np.searchsorted(support, support[-1] / 2)]
    both = usable & usable[typical]
    factor = (both * (logs - logs[typical])).sum(axis=1) / both.sum(axis=1)
    # Half a log chi-squared has variance under 1.3 / df, and falls short by under 0.7 / df.
    error = np.sqrt((both * (1.3 / df + 1.3 / df[typical])).sum(axis=1)) / both.sum(axis=1)
    bias = (both * np.abs(0.7 / df - 0.7 / df[typical])).sum(axis=1) / both.sum(axis=1)
    return factor, 4 * error + bias
