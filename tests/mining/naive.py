"""Slow, obvious twins of the miners, written from the definitions in two-pass float64."""

from functools import cache
from itertools import combinations

import numpy as np


def correlation(a, b):
    """Pearson r, or NaN if either series is flat or incomplete."""
    a, b = np.asarray(a, dtype=np.float64), np.asarray(b, dtype=np.float64)
    if (
        not (np.isfinite(a).all() and np.isfinite(b).all())
        or a.min() == a.max()
        or b.min() == b.max()
    ):
        return np.nan
    a, b = a - a.mean(), b - b.mean()
    return a @ b / np.sqrt(a @ a) / np.sqrt(b @ b)


def window_correlations(scans, window, step, max_global_corr=None):
    """``(scan, start, {pair: r})`` for every usable window."""
    pairs = list(combinations(range(scans.n_regions), 2))
    windows = []
    for scan, values in enumerate(scans):
        for start in range(0, len(values) - window + 1, step):
            part = values[start : start + window]
            if scans.censor[scan][start : start + window].any():
                continue
            r = {(a, b): correlation(part[:, a], part[:, b]) for a, b in pairs}
            known = [value for value in r.values() if not np.isnan(value)]
            if max_global_corr is None or not known or np.median(known) <= max_global_corr:
                windows.append((scan, start, r))
    return windows


def supporting(windows, group, threshold):
    """``(scan, start)`` of the windows that support ``group``."""
    pairs = list(combinations(group, 2))
    return [(scan, start) for scan, start, r in windows if all(r[p] >= threshold for p in pairs)]


def support(windows, group, threshold, window=None):
    """Supporting windows or, given the ``window`` length, volumes; averaged over thresholds."""
    counts = []
    for level in np.atleast_1d(threshold):
        found = supporting(windows, group, level)
        volumes = {(scan, start + offset) for scan, start in found for offset in range(window or 0)}
        counts.append(len(volumes) if window else len(found))
    return sum(counts) / len(counts)


def all_supports(windows, n_regions, threshold, window=None):
    """The support of every group of two or more regions."""
    sizes = range(2, n_regions + 1)
    groups = [group for size in sizes for group in combinations(range(n_regions), size)]
    return {group: support(windows, group, threshold, window) for group in groups}


def condense(frequent, output):
    """All, the closed or the maximal of the ``frequent`` groups, ranked as the miner ranks them."""

    def absorbed(group):
        larger = [frequent[other] for other in frequent if set(other) > set(group)]
        return bool(larger) if output == "maximal" else frequent[group] in larger

    kept = [group for group in frequent if output == "all" or not absorbed(group)]
    return sorted(((g, frequent[g]) for g in kept), key=lambda x: (-x[1], len(x[0]), x[0]))


def maximal_intervals(a, b, min_length, threshold, below=False, usable=None):
    """Maximal correlated intervals. ``usable`` holds the allowed starts of shortest windows."""
    correlated = set()
    for length in range(min_length, len(a) + 1):
        for start in range(len(a) - length + 1):
            stop = start + length
            if length == min_length:
                parts_pass = usable is None or start in usable
            else:
                parts_pass = {(start + 1, stop), (start, stop - 1)} <= correlated
            if parts_pass:
                r = correlation(a[start:stop], b[start:stop])
                if r < threshold if below else r >= threshold:
                    correlated.add((start, stop))
    return sorted((i, j) for i, j in correlated if not {(i - 1, j), (i, j + 1)} & correlated)


def longest_disjoint(intervals):
    """Greatest total length, then fewest intervals, then earliest."""

    @cache
    def best(time):
        options = [((start, stop), *best(stop)) for start, stop in intervals if start >= time]
        return min(options, key=lambda o: (sum(i - j for i, j in o), len(o), o), default=())

    return list(best(0))
