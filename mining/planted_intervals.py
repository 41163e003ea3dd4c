"""Section 6.5.2 of Atluri (2014): precision and recall of planted intervals."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bayes_fmri.mining import lamina, supporting_windows
from benchmarks.harness import report


def planted_pair(rng, length=1000):
    """Smoothed uniform noise, with alternate stretches of 51 to 150 points copied."""
    values = sliding_window_view(rng.random((length + 10, 2)), 11, axis=0).mean(axis=2)
    edges = rng.integers(51, 151, length // 51).cumsum()
    edges = edges[edges <= length]
    planted = edges[: len(edges) // 2 * 2].reshape(-1, 2)
    for start, stop in planted:
        values[start:stop, 1] = values[start:stop, 0] + rng.normal(0, 0.01, stop - start)
    return values, planted


def best_match(intervals, others):
    """The share of each interval within the one of ``others`` that it overlaps most."""
    overlap = np.minimum(intervals[:, 1:], others[:, 1]) - np.maximum(
        intervals[:, :1], others[:, 0]
    )
    return overlap.max(axis=1, initial=0) / (intervals[:, 1] - intervals[:, 0])


def score(table, truth):
    found = [
        table.loc[table["scan"] == scan, ["start", "stop"]].to_numpy() for scan in range(len(truth))
    ]
    return {
        "precision": np.concatenate(list(map(best_match, found, truth))).mean(),
        "recall": np.concatenate(list(map(best_match, truth, found))).mean(),
    }


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    series, truth = zip(*(planted_pair(rng) for _ in range(100)), strict=True)
    results = [
        ("LAMINA (20, 0.9)", lamina(series, 20, 0.9), "0.92, 1.00"),
        ("LAMINA (20, 0.95)", lamina(series, 20, 0.95), "0.95, 0.96"),
        ("LAMINA (20, 0.95), max_gap=0", lamina(series, 20, 0.95, max_gap=0), ""),
        ("sliding windows (80, 0.8)", supporting_windows(series, (0, 1), 80, 1, 0.8), "0.87, 0.73"),
    ]
    rows = [
        {"method": name} | score(table, truth) | {"thesis": thesis}
        for name, table, thesis in results
    ]
    report("Planted intervals in 100 pairs", rows)
