"""Region time series in which known groups are coupled now and then."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri.data.scans import Scans


class SimulatedScans(NamedTuple):
    """Simulated scans, and a table of what was planted: ``scan, regions, start, stop``."""

    scans: Scans
    episodes: pd.DataFrame


def simulate_scans(
    n_scans: int = 20,
    n_volumes: int = 400,
    n_regions: int = 10,
    *,
    groups: Sequence[Sequence[int]] = ((0, 1, 2, 3), (4, 5), (6, 7), (8, 9)),
    n_episodes: int = 2,
    duration: int = 60,
    smoothing: int = 11,
    noise: float = 0.115,
    n_sites: int = 1,
    site_effect: float = 0.0,
    diagnosis_effect: float = 0.0,
    same_static: bool = False,
    tr: float = 2.0,
    random_state: Seed = None,
) -> SimulatedScans:
    """Smooth noise in which each group's members copy the first during a few episodes.

    With the defaults each scan is the synthetic data of Atluri (2014), Table 4.1, scaled to unit
    variance. The metadata has a ``subject``, a ``site`` and a ``diagnosis`` for each scan.

    Parameters
    ----------
    n_scans, n_volumes, n_regions : int
    groups : sequence of sequences of column numbers
    n_episodes, duration : int
        Each group is coupled this many times in each scan, for this many volumes.
    smoothing : int
        Points in the moving average that gives the series their autocorrelation.
    noise : float
        The SD of the white noise added to the copies; the series have SD 1.
    n_sites : int
    site_effect : float
        The SD of the regions' loadings on a signal that they share throughout. Each site has its
        own loadings, and so its own background connectivity.
    diagnosis_effect : float
        The fraction, from 0 to 1, by which the first group's episodes are shorter in patients.
    same_static : bool
        Spread the coupling that patients lose over their whole scan, so that they differ from
        controls in what is transient alone.
    tr : float
    random_state : int or Generator, optional

    Returns
    -------
    scans : Scans
    episodes : DataFrame

    Examples
    --------
    >>> scans, episodes = simulate_scans(2, 200, 4, groups=[(0, 1)], random_state=0)
    >>> scans[0].shape, len(episodes)
    ((200, 4), 4)
    """
    if min(n_scans, n_volumes, n_regions, n_sites, smoothing, duration) < 1 or n_episodes < 0:
        raise ValueError("Sizes, duration and smoothing must be positive.")
    if not 0 <= diagnosis_effect <= 1:
        raise ValueError(f"diagnosis_effect is a fraction from 0 to 1, not {diagnosis_effect!r}.")
    if any(not 0 <= region < n_regions for group in groups for region in group):
        raise ValueError(f"groups={groups!r} does not fit in n_regions={n_regions}.")
    if len(groups) and n_episodes * duration > n_volumes:
        raise ValueError(f"{n_episodes} episodes of {duration} do not fit in {n_volumes} volumes.")

    rng = np.random.default_rng(random_state)
    loadings = site_effect * rng.standard_normal((n_sites, n_regions))
    sites, patient = np.arange(n_scans) // 2 % n_sites, np.arange(n_scans) % 2 == 1
    series, episodes = [], []
    for scan in range(n_scans):
        values = _smooth_noise(rng, n_volumes, n_regions, smoothing)
        for number, (first, *others) in enumerate(groups):
            shortened = number == 0 and patient[scan]
            length = round(duration * (1 - diagnosis_effect)) if shortened else duration
            if shortened and same_static:
                lost = n_episodes * (duration - length) / max(n_volumes - n_episodes * length, 1)
                shared = lost**0.5 * _smooth_noise(rng, n_volumes, 1, smoothing)
                values[:, [first, *others]] *= (1 - lost) ** 0.5
                values[:, [first, *others]] += shared
            for start in _episode_starts(rng, n_episodes if length else 0, length, n_volumes):
                during = slice(start, start + length)
                jitter = noise * rng.standard_normal((length, len(others)))
                values[during, others] = values[during, first, None] + jitter
                episodes.append((scan, (first, *others), start, start + length))
        series.append(values + _smooth_noise(rng, n_volumes, 1, smoothing) * loadings[sites[scan]])

    metadata = {
        "subject": [f"sub-{scan + 1:03d}" for scan in range(n_scans)],
        "site": [f"site-{site + 1}" for site in sites],
        "diagnosis": np.where(patient, "patient", "control"),
    }
    return SimulatedScans(
        Scans(series, tr=tr, metadata=metadata),
        pd.DataFrame(episodes, columns=["scan", "regions", "start", "stop"]),
    )


def _smooth_noise(rng: np.random.Generator, n_volumes: int, n_series: int, points: int) -> Array:
    totals = rng.uniform(-1, 1, (n_volumes + points, n_series)).cumsum(axis=0)
    return (totals[points:] - totals[:-points]) * (3 / points) ** 0.5  # type: ignore[no-any-return]


def _episode_starts(rng: np.random.Generator, count: int, length: int, n_volumes: int) -> Array:
    slack = np.sort(rng.integers(0, n_volumes - count * length + 1, count))
    return slack + length * np.arange(count)
