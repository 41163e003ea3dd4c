"""The two miners in well-vectorised NumPy: the yardsticks of the speed scripts."""

from bisect import bisect_left

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view


def numpy_groups(series, window, step, threshold, min_support):
    """Batched matrix products, packed bits and a depth-first search over them."""
    n_regions = series[0].shape[1]
    upper = np.triu_indices(n_regions, 1)
    flat = np.ravel_multi_index(upper, (n_regions, n_regions))
    passed = []
    for values in series:
        windows = sliding_window_view(values.astype(np.float64), window, axis=0)[::step]
        windows = windows - windows.mean(axis=2, keepdims=True)
        with np.errstate(invalid="ignore"):
            windows /= np.linalg.norm(windows, axis=2, keepdims=True)
        above = windows @ np.ascontiguousarray(windows.mT) >= threshold
        passed.append(above.reshape(len(windows), -1).take(flat, axis=1))
    packed = np.packbits(np.concatenate(passed), axis=0).T
    words = np.ascontiguousarray(np.pad(packed, ((0, 0), (0, -packed.shape[1] % 8))))
    bits = np.zeros((n_regions, n_regions, words.shape[1] // 8), dtype=np.uint64)
    bits[upper] = words.view(np.uint64)
    found = []

    def extend(group, candidates, shared):
        supports = np.bitwise_count(shared).sum(axis=1)
        frequent = supports >= min_support
        candidates, shared = candidates[frequent], shared[frequent]
        both = zip(candidates.tolist(), supports[frequent].tolist(), strict=True)
        for place, (region, support) in enumerate(both, start=1):
            found.append(((*group, region), len(group) + 1, support))
            if place < len(candidates):
                later = candidates[place:]
                extend(
                    (*group, region),
                    later,
                    shared[place:] & shared[place - 1] & bits[region, later],
                )

    for region in range(n_regions - 1):
        extend((region,), np.arange(region + 1, n_regions), bits[region, region + 1 :])
    return pd.DataFrame(found, columns=["regions", "size", "support"])


def numpy_lamina(values, min_length, threshold):
    """Bottom-up search on prefix sums: each length extends the survivors of the one before."""
    series = (values - values.mean(axis=0)).T.astype(np.float64)
    first, second = np.triu_indices(len(series), 1)

    def prefix(terms):
        return np.pad(terms.cumsum(axis=1), ((0, 0), (1, 0)))

    sums, squares, products = map(prefix, (series, series**2, series[first] * series[second]))
    n = min_length
    total = sums[:, n:] - sums[:, :-n]
    spread = np.sqrt(n * (squares[:, n:] - squares[:, :-n]) - total**2)
    cross = n * (products[:, n:] - products[:, :-n]) - total[first] * total[second]
    pair, start = np.nonzero(cross >= threshold * spread[first] * spread[second])

    maximal = []
    while len(pair):
        n += 1
        grows = np.flatnonzero((pair[1:] == pair[:-1]) & (start[1:] == start[:-1] + 1))
        own, begin = pair[grows], start[grows]
        a, b, end = first[own], second[own], begin + n
        sum_a, sum_b = sums[a, end] - sums[a, begin], sums[b, end] - sums[b, begin]
        spread_a = n * (squares[a, end] - squares[a, begin]) - sum_a**2
        spread_b = n * (squares[b, end] - squares[b, begin]) - sum_b**2
        cross = n * (products[own, end] - products[own, begin]) - sum_a * sum_b
        grows = grows[cross >= threshold * np.sqrt(spread_a * spread_b)]
        ended = np.ones(len(pair), dtype=bool)
        ended[grows] = ended[grows + 1] = False
        maximal.append(np.column_stack([pair[ended], start[ended], start[ended] + n - 1]))
        pair, start = pair[grows], start[grows]

    maximal = np.concatenate([np.empty((0, 3), dtype=int), *maximal])
    maximal = maximal[np.lexsort(maximal.T[1::-1])]
    by_pair = np.split(maximal, np.flatnonzero(np.diff(maximal[:, 0])) + 1)
    chosen = np.array([row for rows in by_pair for row in _schedule(rows.tolist())], dtype=int)
    pair, start, stop = chosen.reshape(-1, 3).T
    columns = {"region_a": first[pair], "region_b": second[pair], "start": start, "stop": stop}
    return pd.DataFrame(columns)


def _schedule(rows):
    starts = [start for _, start, _ in rows]
    best = [(0, 0, ())] * (len(rows) + 1)
    for index in reversed(range(len(rows))):
        _, start, stop = rows[index]
        length, count, rest = best[bisect_left(starts, stop)]
        taken = (length + stop - start, count - 1, (rows[index], *rest))
        best[index] = taken if taken[:2] >= best[index + 1][:2] else best[index + 1]
    return best[0][2]
