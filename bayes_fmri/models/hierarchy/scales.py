"""How domains differ in scale: values in other units, and more or less noise."""

import numpy as np
from scipy.special import chdtrc

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri.models.calibration import units
from bayes_fmri.models.hierarchy.statistics import CellStatistics

# Bounds on a domain's weight, which is one over its noise variance.
_LEAST_WEIGHT, _MOST_WEIGHT = 3.0**-4, 3.0**2
# The most that one cell adds to the typical precision, in medians.
_MOST_PRECISE = 4


def typical_variance(statistics: CellStatistics) -> Array:
    """Of an example with a known error; it scales the prior on the variation between domains.

    One error that has collapsed, as at the edge of a mask, must not take that prior with it.
    """
    cells = statistics.counts.reshape(-1, statistics.counts.shape[2])
    with np.errstate(divide="ignore"):
        median = np.nan_to_num(1 / units.lower_median(1 / cells))
    precision = np.minimum(cells, _MOST_PRECISE * median).sum(axis=0) / statistics.n_weighted
    return np.asarray(1 / np.where(precision > 0, precision, 1.0))


def as_fitted(finer: CellStatistics, fitted: CellStatistics, gains: Array) -> CellStatistics:
    """Statistics of the same examples by finer units, on the scale of the ``fitted`` ones."""
    wanted, own = (part.counts.sum(axis=(0, 1)) for part in (fitted, finer))
    ratio = np.where(own > 0, wanted / np.where(own > 0, own, 1.0), 1.0)
    return in_common_units(finer, gains, np.ones(1), ratio if finer.n_weighted else None)[0]


def in_common_units(
    statistics: CellStatistics, gains: Array, noise: Array, known_noise: Array | None = None
) -> tuple[CellStatistics, Array | None]:
    """What a model fits, given each domain's scales; and the noise variance if it is known.

    Known precisions become multiples of that of ``known_noise``, by default their mean.
    """
    if statistics.n_weighted:
        precision = statistics.counts.sum(axis=(0, 1)) / statistics.n_weighted
        if known_noise is None:
            known_noise = 1 / np.where(precision > 0, precision, 1.0)
        known_noise = known_noise[: len(precision)]  # Features may share their counts.
        statistics = statistics.scaled(known_noise, np.ones(1))
        known_noise = known_noise + np.zeros(statistics.n_features)
    if (gains != 1).any():
        statistics = statistics.scaled(np.ones(1), gains[:, None])
    if (noise != 1).any():
        statistics = statistics.scaled(1 / noise[:, None], np.ones(1))
    return statistics, known_noise


def domain_units(statistics: CellStatistics) -> Array:
    """What each domain's values are divided by."""
    if len(statistics.domains) < 2 or not statistics.pooled.total_squares.any():
        return np.ones(len(statistics.domains))
    sample, is_within = _sample(statistics), np.mean((statistics.cell_counts > 0).sum(axis=1) > 1)
    return units.domain_units(sample.counts, sample.means, sample.squares, bool(is_within > 0.5))


def domain_noise(statistics: CellStatistics, gains: Array) -> Array:
    """Each domain's noise variance as a multiple of sigma squared: one, unless they clearly differ.

    It is read from repeated examples or, in a domain with few, from what the class means and its
    offset leave unexplained. Estimates are shrunk towards one.
    """
    ones = np.ones(len(statistics.domains))
    examples = statistics.cell_counts.sum(axis=1)
    if (examples > 1).sum() < 3 or not statistics.pooled.total_squares.any():
        return ones
    sample = in_common_units(_sample(statistics), gains, ones)[0]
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
    precision = df * min(sample.n_features, units.EFFECTIVE_FEATURES) / 2
    logs -= precision @ logs / precision.sum()
    disagreement, expected = precision @ logs**2, len(logs) - 1
    if chdtrc(expected, disagreement) > 1e-3:
        return ones
    between = (disagreement - expected) / precision.sum()
    weights = ones.copy()
    weights[usable] = np.exp(-logs * between / (between + 1 / precision))
    weights = np.clip(weights, _LEAST_WEIGHT, _MOST_WEIGHT)
    # Weighted counts still sum to the number of examples, and subtract without rounding.
    return np.asarray(2.0**30 / np.round(2.0**30 * weights * examples.sum() / (weights @ examples)))


def _log_variance_ratios(squares: Array, df: Array) -> Array:
    """Each domain's variance over that of all domains, averaged over features; NaN if unknown."""
    df = np.where(squares > 0, df, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        standard = np.where(df > 0, squares * df.sum(axis=0) / squares.sum(axis=0), 0)
        return np.asarray(np.log(standard.sum(axis=1) / df.sum(axis=1)))


def _sample(statistics: CellStatistics) -> CellStatistics:
    """Enough of the varying features to judge a domain's scale."""
    varying = np.flatnonzero(statistics.pooled.total_squares)
    if len(varying) == statistics.n_features <= units.SAMPLED_FEATURES:
        return statistics
    return statistics.select(evenly(varying, units.SAMPLED_FEATURES))
