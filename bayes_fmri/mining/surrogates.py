"""Two kinds of stationary stand-in for a scan."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, linalg, ndimage

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel

_ORDER = 8
_POINTS_PER_LAG = 10
# The filter is fitted as if white noise of this relative variance were added. Full whitening of a
# band-passed scan smears each shock over many residuals, and shuffling then thins the tails.
_ADDED_NOISE = 1.0
# Runs are long enough to hold a shock, and too short to hold an episode of coupling.
_RUNS_PER_WINDOW = 5
_CUT_WIDTH = 4  # The residuals around a cut whose energy is weighed.


def _filled(values: Array, censor: Array) -> Array:
    """Centred series, with censored and missing values interpolated and flat regions at zero."""
    filled = values.astype(np.float64)
    absent = ~np.isfinite(filled) | censor[:, None]
    times = np.arange(len(filled))
    for region in np.flatnonzero(absent.any(axis=0)):
        known = times[~absent[:, region]]
        filled[:, region] = np.interp(times, known, filled[known, region]) if len(known) else 0
    return np.where(np.ptp(filled, axis=0) > 0, filled - filled.mean(axis=0), 0)


def with_gaps_of(surrogate: Array, values: Array) -> Array:
    """``surrogate``, missing wherever ``values`` is."""
    return np.where(np.isfinite(values), surrogate, np.nan)


def randomise_phases(values: Array, censor: Array, rng: np.random.Generator) -> Array:
    """Turn each frequency by one angle in all regions.

    Every auto- and cross-correlation is kept exactly, but the series become Gaussian.
    """
    spectrum = fft.rfft(_filled(values, censor), axis=0)
    turns = np.exp(2j * np.pi * rng.random(len(spectrum)))
    if len(values) % 2 == 0:
        turns[-1] = np.sign(turns[-1].real)
    return with_gaps_of(fft.irfft(spectrum * turns[:, None], len(values), axis=0), values)


class Autoregression(NamedTuple):
    """One filter for all regions of a scan, and the short runs of shocks that drive it."""

    polynomial: Array  # The whitening filter, from lag 0.
    runs: Array  # The run that each usable residual is in.

    @classmethod
    def fit(cls, values: Array, censor: Array, window: int) -> "Autoregression":
        """Whiten gently, and cut the residuals where they are quiet, so that shocks stay whole."""
        series = _filled(values, censor)
        norms = np.linalg.norm(series, axis=0)
        series /= np.where(norms > 0, norms, np.inf)
        order = max(1, min(_ORDER, len(series) // _POINTS_PER_LAG))
        lagged = np.array([np.vdot(series[:-lag], series[lag:]) for lag in range(1, order + 1)])
        variance = (1 + _ADDED_NOISE) * max(int(np.count_nonzero(norms)), 1)
        polynomial = np.r_[1, -linalg.solve_toeplitz(np.r_[variance, lagged[:-1]], lagged)]

        energy = (_residuals(series, censor, polynomial) ** 2).sum(axis=1)
        loudness = ndimage.uniform_filter1d(energy, _CUT_WIDTH)
        run = max(1, window // _RUNS_PER_WINDOW)
        stretches = loudness[: len(energy) // run * run].reshape(-1, run)
        cuts = run * np.arange(len(stretches)) + stretches.argmin(axis=1)
        return cls(polynomial, np.bincount(cuts, minlength=len(energy)).cumsum())

    def reshuffle(self, values: Array, censor: Array, rng: np.random.Generator) -> Array:
        """Drive the filter with the scan's own runs of residual vectors, in a random order."""
        residuals = _residuals(_filled(values, censor), censor, self.polynomial)
        order = np.argsort(rng.random(self.runs[-1] + 1)[self.runs], kind="stable")
        # The first half is a run-in, in which the series forget that they began at zero.
        shocks = (residuals - residuals.mean(axis=0))[np.resize(order, 2 * len(values))]
        return with_gaps_of(_drive(shocks, self.polynomial)[len(values) :], values)


def _residuals(series: Array, censor: Array, polynomial: Array) -> Array:
    """The whitened volumes that are not censored."""
    residuals = sliding_window_view(series, len(polynomial), axis=0) @ polynomial[::-1]
    usable = ~censor[len(polynomial) - 1 :]
    return np.asarray(residuals[usable] if usable.any() else residuals)


@kernel()
def _drive(shocks: Array, polynomial: Array) -> Array:
    series = shocks.copy()
    for time in range(len(series)):
        for lag in range(1, min(time + 1, len(polynomial))):
            for region in range(series.shape[1]):
                series[time, region] -= polynomial[lag] * series[time - lag, region]
    return series
