"""Domains and examples that have another gain, or are in other units.

A gain multiplies both the *level* of the values, which is their slope on the typical map, and their
*noise*. An offset changes only the level, and a restless subject only the noise. Each explanation
is a normal distribution of the two logarithms, and the most probable one decides. How large a gain
has to be therefore depends on the data: a percent on raw intensities, far more on maps about zero.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri._runtime.kernels import REORDER, kernel

# Fewer features are no map: one group mean that is far larger is a finding.
_MAP_SIZE = 10
SAMPLED_FEATURES = 128
# Features rise and fall together, so a trial's many count as only this few independent ones.
EFFECTIVE_FEATURES = 5
_SAMPLED_EXAMPLES, _SAMPLED_STRETCHES = 500, 12
# A feature that is this much smaller than the rest of its domain's lies outside the field of view.
_OUT_OF_VIEW = 0.1
# Prior weight, SD of the log gain, SD of an odd log level, and whether the noise is odd.
_EXPLANATIONS = np.array(
    [
        [0.75, 0.0, 0.0, 0],
        [0.02, 0.0, 3.0, 0],
        [0.1, 0.0, 0.0, 1],
        [0.002, 0.0, 3.0, 1],
        [0.05, 0.5, 0.0, 0],
        [0.05, 4.0, 0.0, 0],
        [0.005, 4.0, 0.0, 1],
    ]
)
# SDs of log noise: the least that is usual, and what is odd in a domain. An example that is loud
# loses nothing by being scaled down, while a quiet one may be an average of trials.
_USUAL_NOISE, _ODD_NOISE, _LOUD, _QUIET = 0.1, 0.7, 0.25, 0.8
# Beyond these multiples of the farthest training example's distance, the evidence stops growing
# with the distance, and then falls.
_REACH = np.array([[1.25], [3.0]])


@np.errstate(all="ignore")
def domain_units(counts: Array, means: Array, squares: Array, all_may_differ: bool) -> Array:
    """What each domain's values are divided by: one, unless a gain explains them best.

    Parameters
    ----------
    counts, means, squares : ndarray of shape (n_domains, n_classes, n_features)
        Cell statistics of some features that vary. ``counts`` may have one feature for all.
    all_may_differ : bool
        Whether even the usual differences in level may be gains, as in raw intensities. That is
        safe where only differences within domains matter.
    """
    is_map = means.shape[2] >= _MAP_SIZE
    if not means.size or not (is_map or means.shape[1] > 1):
        return np.ones(len(means))
    # Many cells make do with fewer features.
    step = max(min(means.size // 2**15, means.shape[2] // 40), 1)
    counts, means, squares = (a[..., ::step] for a in np.broadcast_arrays(counts, means, squares))
    if is_map:
        in_view = _in_view(counts, means, squares)[:, None]
        counts, means, squares = counts * in_view, means * in_view, squares * in_view
    # Against the others' in the same class.
    logs = np.log(means**2 + squares / counts) / 2
    relative = logs - lower_median(logs)
    found = _compare(counts, means, squares, _rough_sizes(relative))

    # The level's error: the spread that domains really have, and something of the bound.
    noise_spread, n_usable = _spread(found.noise), np.isfinite(found.level).sum()
    error = np.sqrt(_spread(found.level) ** 2 + 2 * found.bound**2 / EFFECTIVE_FEATURES / n_usable)
    moves_together = _spread(found.noise - found.level) ** 2 < noise_spread**2 + _USUAL_NOISE**2
    if is_map and all_may_differ and moves_together:
        error = min(error, found.bound / EFFECTIVE_FEATURES**0.5)
    df = found.df * min(means.shape[2], EFFECTIVE_FEATURES)
    noise_error = np.sqrt(max(noise_spread, _USUAL_NOISE) ** 2 + 0.5 / df)
    gains = _gains(found.level, error, found.noise, noise_error, _ODD_NOISE)
    # A large gain shows in most features of some map, and an artefact in a part of one does not.
    for domain in np.flatnonzero(gains > 2):
        if np.fmax.reduce(lower_median(relative[domain].T)) < np.log(gains[domain]) / 3:
            gains[domain] = 1.0
    return gains


def _in_view(counts: Array, means: Array, squares: Array) -> Array:
    """Whether each domain has each feature. Where it is all but zero it tells nothing of a gain."""
    logs = np.log((counts * means**2 + squares).sum(axis=1) / counts.sum(axis=1)) / 2
    logs = np.nan_to_num(logs - lower_median(logs), nan=-np.inf, neginf=-np.inf)
    # The largest features may be artefacts, so they set the standard only if they are small.
    largest = np.quantile(logs, 0.95, axis=1, keepdims=True, method="higher")
    return np.asarray(logs > np.minimum(largest, 0) + np.log(_OUT_OF_VIEW))


def _rough_sizes(relative: Array) -> Array:
    """Each domain's, from the log sizes of its values."""
    logs = np.log(_average(np.exp(relative), (2,)))
    return np.exp(np.nan_to_num(_average(logs - lower_median(logs), (1,))))


class _Comparison(NamedTuple):
    """Each domain against the others. Logarithms are about their medians."""

    level: Array
    noise: Array
    df: Array  # of the noise, in each feature
    bound: float  # the usual error of a level, if all features erred together


def _compare(counts: Array, means: Array, squares: Array, rough: Array) -> _Comparison:
    """Regress each domain on the others' mean map. ``rough`` sizes keep one from being that map."""
    means, squares = means / rough[:, None, None], squares / rough[:, None, None] ** 2
    present, sizes = counts > 0, counts.max(axis=2).sum(axis=1)
    others = present.sum(axis=0) - present
    typical = np.where(present & (others > 0), (means.sum(axis=0) - means) / others, 0.0)
    shared = counts * (others > 0)
    weight = np.nan_to_num(1 / (squares + shared * (means - typical) ** 2).sum((0, 1)), posinf=0.0)
    power = (counts * typical**2).sum(axis=1) @ weight
    slope = (counts * typical * means).sum(axis=1) @ weight / power
    gaps = means - np.nan_to_num(slope)[:, None, None] * typical
    misfit, within = (shared * gaps**2).sum(axis=1) @ weight, squares.sum(axis=1) @ weight

    # Noise is read from repeated examples or, with few, from what the typical map leaves.
    repeats = np.maximum(counts - 1, 0).sum(axis=1)
    is_repeated = 3 * repeats.max(axis=1) >= sizes
    df = np.where(is_repeated[:, None], repeats, counts.sum(axis=1))
    noise = np.log(np.where(is_repeated, within, within + misfit) / (df @ (weight > 0))) / 2
    noise, level = noise + np.log(rough), np.log(abs(slope) * rough)
    for alike in (is_repeated, ~is_repeated):
        noise[alike] -= _weighted_median(noise[alike], sizes[alike])
    bound = float(np.sqrt(lower_median(misfit / power)) / lower_median(slope))
    level -= _weighted_median(level, sizes)
    return _Comparison(level, noise, df.max(axis=1), bound if bound >= 0 else np.inf)


@dataclass(frozen=True, eq=False)
class UsualExamples:
    """The range of the training examples, against which each new one is measured on its own.

    Attributes
    ----------
    features : ndarray of shape (n_sampled,)
    mean, sd : ndarray of shape (n_sampled,)
    noise : float
        The mean log size of what ``mean`` leaves of an example, in SDs.
    limits : ndarray of shape (3,)
        The farthest that an example's level, log noise and values have been from the usual.
    """

    features: Array
    mean: Array
    sd: Array
    noise: float
    limits: Array

    @classmethod
    @np.errstate(all="ignore")
    def learn(cls, values: Array, units: Array, classes: Array, varying: Array) -> Self | None:
        """Of examples that are divided by ``units``; None if too few features are ``varying``."""
        # Short stretches of features are read several times faster than scattered ones.
        stretches = evenly(np.arange(0, len(varying), 8), _SAMPLED_STRETCHES)
        features = varying[np.unique(np.minimum(stretches[:, None] + range(8), len(varying) - 1))]
        rows = _of_each_class(classes)
        some = values[rows[:, None], features] / units[rows, None]
        mean = _average(some, (0,))
        sd = np.sqrt(_average((some - mean) ** 2, (0,)))
        if (usable := sd > 1e-9 * abs(mean)).sum() < _MAP_SIZE:
            return None
        usual = cls(features[usable], mean[usable], sd[usable], 0.0, np.zeros(3))
        found = usual._measure(values, rows, units)
        noise = float(_average(found[1], (0,)))
        found[1] -= noise
        return replace(usual, noise=noise)._covering(found)

    def widened(self, values: Array, units: Array, classes: Array, change: float = 1.0) -> Self:
        """To cover more examples, after the common units were divided by ``change``."""
        usual = replace(self, mean=self.mean / change, sd=self.sd / change)
        return usual._covering(usual._measure(values, _of_each_class(classes), units))

    def judge(self, values: Array, units: Array) -> tuple[Array, Array]:
        """Each example's units, given its domain's, and the weight that its evidence deserves."""
        found, trust = self._measure(values, np.arange(len(units)), units), np.ones(len(units))
        if not (is_odd := abs(found) > self.limits[:, None]).any():
            return units, trust
        odd = np.flatnonzero(is_odd.any(axis=0))
        with np.errstate(all="ignore"):
            slope, noise = 1 + found[0, odd], found[1, odd]
            level, error = np.log(abs(slope) + 1e-300), self.limits[0] / 3
            is_quiet = noise < (level if error < 0.5 else 0.0)
            noise_error = max(self.limits[1] / 2, _USUAL_NOISE)
            gains = _gains(level, error, noise, noise_error, np.where(is_quiet, _QUIET, _LOUD))
            units = units.copy()
            units[odd] *= np.where(abs(slope / gains - 1) <= 2 * self.limits[0], gains, 1.0)
            distance = self._measure(values, odd, units)[2]
            trust[odd] = 1 / np.fmax(distance / (_REACH * self.limits[2]), 1.0).prod(axis=0)
        return units, trust

    def _measure(self, values: Array, rows: Array, units: Array) -> Array:
        values = values.view()
        values.flags.writeable = False  # So that one build serves both.
        return np.asarray(
            _measure(values, rows, units, self.features, self.mean, self.sd, self.noise)
        )

    def _covering(self, found: Array) -> Self:
        # A few examples do not reach as far as the next may.
        found = np.where(np.isfinite(found), abs(found), 0.0) * (1 + 8 / found.shape[1])
        return replace(self, limits=np.maximum(self.limits, found.max(axis=1)))


@kernel(fastmath=REORDER)
def _measure(
    values: Array, rows: Array, units: Array, features: Array, mean: Array, sd: Array, noise: float
) -> Array:
    """Each row's level less one, log noise and distance, (3, n_rows); NaN if most is missing."""
    found, gaps = np.empty((3, len(rows))), np.empty(len(features))
    weight, pattern = np.empty(len(features)), np.empty(len(features))
    for f in range(len(features)):
        weight[f], pattern[f] = 1 / sd[f], mean[f] / sd[f]
    for i in range(len(rows)):
        source, rescale = values[rows[i]], 1 / units[rows[i]]
        for f in range(len(features)):
            gaps[f] = source[np.uintp(features[f])]
        count, power, along, squares = 0.0, 1e-300, 0.0, 0.0
        for f in range(len(features)):
            gap = gaps[f] * rescale * weight[f] - pattern[f]
            is_present = not np.isnan(gap)
            gap = gap if is_present else 0.0
            count, power = count + is_present, power + is_present * pattern[f] ** 2
            along, squares = along + gap * pattern[f], squares + gap * gap
        unknown = np.nan if count < _MAP_SIZE else 0.0
        found[0, i], found[2, i] = along / power + unknown, np.sqrt(squares / (count + unknown))
        found[1, i] = np.log(max(squares - along**2 / power, 0.0) / (count + unknown)) / 2 - noise
    return found


@np.errstate(all="ignore")
def _gains(
    level: Array, error: float, noise: Array, noise_error: Array | float, odd: Array | float
) -> Array:
    """The most probable gains, from log levels and log noises with their usual SDs."""
    prior, gain, offset, is_odd = _EXPLANATIONS.T[:, :, None]
    # A level that its error could bring to zero has no logarithm to speak of.
    error = max(error / (1 - 2 * error), 1e-7) if error < 0.499 else 1e3
    if (abs(level) < 2.5 * error).all() and (abs(noise) < 2.5 * noise_error).all():
        return np.ones(len(level))  # As the sums below would find.
    a = np.where(np.isfinite(level), error, 1e3) ** 2 + offset**2
    b = np.where(np.isfinite(noise), noise_error, 1e3) ** 2 + (is_odd * odd) ** 2
    level, noise = (np.where(np.isfinite(logs), logs, 0.0) for logs in (level, noise))
    determinant = a * b + gain**2 * (a + b)
    misfit = (b * level**2 + a * noise**2 + gain**2 * (level - noise) ** 2) / determinant
    best = np.argmax(2 * np.log(prior) - np.log(determinant) - misfit, axis=0)
    logs = gain**2 * (b * level + a * noise) / determinant
    return np.asarray(np.exp(np.nan_to_num(logs[best, np.arange(len(best))])))


def _of_each_class(classes: Array) -> Array:
    """Enough examples to show the range, that of a rare class included."""
    if len(classes) <= _SAMPLED_EXAMPLES:
        return np.arange(len(classes))
    firsts = np.unique(classes, return_index=True)[1]
    return np.union1d(evenly(np.arange(len(classes)), _SAMPLED_EXAMPLES), firsts)


def _average(values: Array, axes: tuple[int, ...]) -> Array:
    """The mean of the finite values."""
    finite = np.isfinite(values)
    if finite.all():
        return np.asarray(values.mean(axis=axes))
    return np.asarray(np.where(finite, values, 0.0).sum(axis=axes) / finite.sum(axis=axes))


def lower_median(values: Array) -> Array:
    """Of the finite values along the first axis; NaN where there are none."""
    finite = np.isfinite(values)
    middle = np.maximum(finite.sum(axis=0, keepdims=True) - 1, 0) // 2
    ordered = np.sort(np.where(finite, values, np.nan), axis=0)
    return np.asarray(np.take_along_axis(ordered, middle, axis=0)[0])


def _weighted_median(values: Array, weights: Array) -> float:
    finite = np.isfinite(values)
    order = values[finite].argsort()
    mass = weights[finite][order].cumsum()
    return float(values[finite][order[mass.searchsorted(mass[-1] / 2)]]) if len(order) else np.nan


def _spread(logs: Array) -> float:
    """An SD from the median absolute deviation."""
    return float(np.fmax(1.48 * lower_median(abs(logs - lower_median(logs))), 0.0))
