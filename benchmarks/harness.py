"""Timing, peak memory and result tables for the studies in models/ and mining/."""

import time
import tracemalloc

import pandas as pd


def seconds(function, repeats=3, warm=True):
    """Best wall time of ``function()``, after one untimed call when ``warm``."""
    if warm:
        function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_megabytes(function):
    """Peak memory that ``function()`` allocates through Python, NumPy and numba."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def report(title, rows):
    """Print ``rows`` (a DataFrame, or a list of dicts) as a Markdown table for the docs."""
    table = pd.DataFrame(rows)
    lines = [list(table.columns), ["---"] * table.shape[1], *table.itertuples(index=False)]
    print(f"\n### {title}\n")
    for line in lines:
        print("|", " | ".join(map(_cell, line)), "|", flush=True)


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
