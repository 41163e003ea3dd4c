"""Stationary, correlated, autocorrelated series: nothing in them is transient."""

import numpy as np
from scipy import fft, signal, stats

PROCESSES = (
    "AR(1)",
    "moving average",
    "band-passed",
    "mixed AR(1)",
    "slow factor",
    "VAR(1)",
    "BOLD-like",
)
_RUN_IN = 100


def stationary_series(process, n_volumes, n_regions, heavy_tails, rng):
    """One (time, regions) scan, with Gaussian or multivariate t5 innovations."""
    length = n_volumes + 2 * _RUN_IN
    shocks = rng.standard_normal((length, n_regions + 1))
    if heavy_tails:
        shocks /= np.sqrt(rng.chisquare(5, (length, 1)) / 5)
    common, own = shocks[:, :1], shocks[:, 1:]
    series = 0.4**0.5 * common + 0.6**0.5 * own
    if process == "AR(1)":
        series = signal.lfilter([1], [1, -0.6], series, axis=0)
    elif process == "moving average":
        series = signal.lfilter(np.ones(11), [1], series, axis=0)
    elif process == "band-passed":
        series = signal.filtfilt(*signal.butter(3, [0.04, 0.4], "band"), series, axis=0)
    elif process == "BOLD-like":  # At a TR of 2 s: a response, thermal noise, then 0.01-0.1 Hz.
        seconds = np.arange(0, 32, 2)
        response = stats.gamma.pdf(seconds, 6) - stats.gamma.pdf(seconds, 16) / 6
        series = signal.lfilter(response / np.linalg.norm(response), [1], series, axis=0)
        series += 0.5 * rng.standard_normal(series.shape)
        hertz = fft.rfftfreq(length, 2)[:, None]
        series = fft.irfft(fft.rfft(series, axis=0) * ((hertz > 0.01) & (hertz < 0.1)), length, 0)
    elif process == "slow factor":
        series = own + 0.45 * signal.lfilter([1], [1, -0.9], common, axis=0)
    else:
        lagged = np.diag(np.resize([0.85, 0.85, 0.5, 0.1], n_regions))
        if process == "VAR(1)":
            lagged = 0.4 * np.eye(n_regions) + 0.3 * np.roll(np.eye(n_regions), 1, axis=1)
        for time in range(1, length):
            series[time] += lagged @ series[time - 1]
    return series[_RUN_IN:-_RUN_IN]
