"""Two kinds of stationary stand-in for a scan."""

from typing import NamedTuple

import numpy as np
from scipy import fft

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel

_MAX_ORDER = 12
_POINTS_PER_LAG = 10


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
    """An autoregression for each region. Its residual vectors hold the scan's shocks."""

    coefficients: Array  # (lags, regions)
    run: int  # Residuals are moved in runs of this many.

    @classmethod
    def fit(cls, values: Array, censor: Array, window: int) -> "Autoregression":
        """Burg's estimate, which is always stable, at the order of least mean AIC."""
        forward = backward = _filled(values, censor)
        coefficients = best = np.empty((0, values.shape[1]))
        criterion = least = 0.0
        for _ in range(min(_MAX_ORDER, len(values) // _POINTS_PER_LAG)):
            forward, backward = forward[1:], backward[:-1]
            energy = (forward**2 + backward**2).sum(axis=0)
            partial = 2 * (forward * backward).sum(axis=0) / np.where(energy > 0, energy, np.inf)
            partial = partial.clip(-0.9999, 0.9999)
            forward, backward = forward - partial * backward, backward - partial * forward
            coefficients = np.vstack([coefficients - partial * coefficients[::-1], partial])
            criterion += len(values) * np.log1p(-(partial**2)).mean() + 2
            if criterion < least:
                best, least = coefficients, criterion
        # A band-pass filter smears one shock over about as many residuals as the model has lags.
        # Runs keep such a shock whole, and stay too short to keep an episode of coupling.
        return cls(best, max(1, min(len(best), window // 3)))

    def reshuffle(self, values: Array, censor: Array, rng: np.random.Generator) -> Array:
        """Drive the model with the scan's own residual vectors, in a random order."""
        residuals = _residuals(_filled(values, censor), self.coefficients)
        usable = ~censor[len(self.coefficients) :]
        residuals = residuals[usable] if usable.any() else residuals
        runs = (np.arange(len(residuals)) + rng.integers(self.run)) // self.run
        order = np.argsort(rng.random(runs[-1] + 1)[runs], kind="stable")
        # The first half is a run-in, in which the series forget that they began at zero.
        order = np.resize(order, 2 * len(values))
        series = _drive((residuals - residuals.mean(axis=0))[order], self.coefficients)
        return with_gaps_of(series[len(values) :], values)


@kernel()
def _residuals(series: Array, coefficients: Array) -> Array:
    lags = len(coefficients)
    residuals = series[lags:].copy()
    for time in range(len(residuals)):
        for lag in range(lags):
            for region in range(series.shape[1]):
                residuals[time, region] -= (
                    coefficients[lag, region] * series[time + lags - 1 - lag, region]
                )
    return residuals


@kernel()
def _drive(shocks: Array, coefficients: Array) -> Array:
    series = shocks.copy()
    for time in range(len(series)):
        for lag in range(min(time, len(coefficients))):
            for region in range(series.shape[1]):
                series[time, region] += coefficients[lag, region] * series[time - 1 - lag, region]
    return series
