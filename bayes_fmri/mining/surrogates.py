"""Stationary surrogates of a scan: Gaussian ones, and ones that keep its heavy tails."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, linalg, ndimage

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri._runtime.kernels import kernel
from bayes_fmri.data.scans import Scans, ScansLike, as_scans
from bayes_fmri.mining.correlation import standardized

_ORDER = 8
_POINTS_PER_LAG = 10
# The filter is fitted as if white noise of this relative variance were added. Full whitening of a
# band-passed scan smears each shock over many residuals, and shuffling then thins the tails.
_ADDED_NOISE = 1.0
# Runs are long enough to hold a shock, and too short to hold an episode of coupling.
_RUNS_PER_WINDOW = 10
_CUT_WIDTH = 4  # The residuals around a cut whose energy is weighed.


def stationary_surrogates(scans: ScansLike, random_state: Seed = None) -> Scans:
    """Copies of the scans in which nothing is transient: run any analysis on them as its null.

    Each frequency is turned by one random angle in all regions. That keeps every mean, variance,
    auto- and cross-correlation, and makes the series Gaussian. Length, TR, metadata, censored
    volumes and missing values are kept too.

    Parameters
    ----------
    scans : Scans, a (time, regions) array, or a list of them
    random_state : int or Generator, optional

    Examples
    --------
    >>> scan = np.random.default_rng(0).standard_normal((100, 3))
    >>> np.allclose(np.cov(stationary_surrogates(scan)[0].T), np.cov(scan.T))
    True
    """
    scans, rng, series = as_scans(scans), np.random.default_rng(random_state), []
    for values, censor in zip(scans, scans.censor, strict=True):
        kept = np.ma.masked_invalid(values[~censor].astype(np.float64))
        drawn = Spectrum.fit(values, censor).draw(rng) if len(kept) else values
        series.append(np.ma.filled(kept.mean(axis=0) + kept.std(axis=0) * drawn, np.nan))
    return scans.with_series(series)


def _filled(values: Array, censor: Array) -> tuple[Array, Array]:
    """``standardized``, with what is absent interpolated."""
    series, present = standardized(values, censor)
    times = np.arange(len(series))
    for region in np.flatnonzero(present.any(axis=0) & ~present.all(axis=0)):
        known = times[present[:, region]]
        series[:, region] = np.interp(times, known, series[known, region])
    return series, present


def _gap_filter(series: Array, present: Array) -> Array:
    """The gain at each frequency that gives filled series the autocorrelation of their data."""
    n_volumes = len(series)

    def lagged(values: Array, period: int) -> Array:
        power = (np.abs(fft.rfft(values, period, axis=0)) ** 2).sum(axis=1)
        return np.asarray(fft.irfft(power, period)[: n_volumes // 4 + 1])

    known = lagged(series * present, 2 * n_volumes) / lagged(1.0 * present, 2 * n_volumes).clip(1)
    filled = lagged(series, n_volumes) / series.size
    taper = np.cos(np.linspace(0, np.pi / 2, len(known), endpoint=False)) ** 2
    wanted, held = (2 * fft.rfft(c * taper, n_volumes).real - c[0] for c in (known, filled))
    floor = 1e-3 * filled[0]
    return np.asarray(np.sqrt(wanted.clip(floor) / held.clip(floor)))


class Spectrum(NamedTuple):
    """All that a stationary Gaussian series keeps of a scan."""

    amplitudes: Array  # (frequencies, regions) complex
    missing: Array  # (time, regions)
    seed: int  # The scan's own, so that its surrogates depend on no other scan.

    @classmethod
    def fit(cls, values: Array, censor: Array) -> "Spectrum":
        """Transform the standardised series."""
        series, present = _filled(values, censor)
        # Rises and falls are the same in any units and any order of the regions.
        rises = np.count_nonzero((series[1:] > series[:-1]) & present[1:] & present[:-1], axis=1)
        seed = zlib.crc32(rises.astype("<i4").tobytes())
        amplitudes, varying = fft.rfft(series, axis=0), series.any(axis=0)
        if not present[:, varying].all():
            amplitudes *= _gap_filter(series[:, varying], present[:, varying])[:, None]
        return cls(amplitudes, ~np.isfinite(values), seed)

    def draw(self, rng: np.random.Generator, columns: Array | None = None) -> Array:
        """Turn each frequency by one angle in all regions; those outside ``columns`` are flat."""
        turns = np.exp(2j * np.pi * rng.random((len(self.amplitudes), 1)))
        turns[0] = 1
        if len(self.missing) % 2 == 0:
            turns[-1] = np.sign(turns[-1].real)
        if columns is None or 2 * len(columns) > self.missing.shape[1]:
            series = fft.irfft(self.amplitudes * turns, len(self.missing), axis=0)
        else:
            series = np.zeros(self.missing.shape)
            series[:, columns] = fft.irfft(self.amplitudes[:, columns] * turns, len(series), axis=0)
        series[self.missing] = np.nan
        return np.asarray(series)


class Autoregression(NamedTuple):
    """One filter for all regions of a scan, and the short runs of shocks that drive it."""

    polynomial: Array  # The whitening filter, from lag 0.
    shocks: Array  # (usable volumes, regions) the centred residuals
    runs: Array  # The run that each of them is in.
    missing: Array  # (time, regions)

    @classmethod
    def fit(cls, values: Array, censor: Array, window: int) -> "Autoregression":
        """Whiten gently, and cut the residuals where they are quiet, so that shocks stay whole."""
        series = _filled(values, censor)[0]
        order = max(1, min(_ORDER, len(series) // _POINTS_PER_LAG))
        lagged = np.array([np.vdot(series[:-lag], series[lag:]) for lag in range(1, order + 1)])
        variance = (1 + _ADDED_NOISE) * (np.vdot(series, series) or 1)
        polynomial = np.r_[1, -linalg.solve_toeplitz(np.r_[variance, lagged[:-1]], lagged)]
        shocks = sliding_window_view(series, order + 1, axis=0) @ polynomial[::-1]
        shocks = shocks if censor[order:].all() else shocks[~censor[order:]]

        energy = (shocks**2).sum(axis=1)
        loudness = ndimage.uniform_filter1d(energy, _CUT_WIDTH)
        run = max(1, window // _RUNS_PER_WINDOW)
        stretches = loudness[: len(energy) // run * run].reshape(-1, run)
        cuts = run * np.arange(len(stretches)) + stretches.argmin(axis=1)
        runs = np.bincount(cuts, minlength=len(energy)).cumsum()
        return cls(polynomial, shocks - shocks.mean(axis=0), runs, ~np.isfinite(values))

    def reshuffle(self, rng: np.random.Generator) -> Array:
        """Drive the filter with the scan's own runs of residual vectors, in a random order."""
        order = np.argsort(rng.random(self.runs[-1] + 1)[self.runs], kind="stable")
        # The first half is a run-in, in which the series forget that they began at zero.
        series = _drive(self.shocks[np.resize(order, 2 * len(self.missing))], self.polynomial)
        return np.where(self.missing, np.nan, series[len(self.missing) :])


@kernel()
def _drive(shocks: Array, polynomial: Array) -> Array:
    series = shocks.copy()
    for time in range(len(series)):
        for lag in range(1, min(time + 1, len(polynomial))):
            for region in range(series.shape[1]):
                series[time, region] -= polynomial[lag] * series[time - lag, region]
    return series
