"""What the short vectors of ``_runtime/lanes.py`` gain: each use's hot loop beside plain numba.

Plain loops get what suits them best: fast arithmetic, unrolling, and the quickest of several
numbers of columns. Times are on one thread.
"""

import numpy as np
from scipy import sparse

from bayes_fmri import Graph
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri._runtime.lanes import FEW_LANES, LANES, load, splat, store
from bayes_fmri.evaluation.local_decoders import _slide
from bayes_fmri.mining.interval_kernel import Rule, _grow_exactly, _grow_starts
from bayes_fmri.mining.window_pass import BLOCK, _screen
from bayes_fmri.models.spatial.chebyshev import Recurrence, _advance, _aligned
from benchmarks.harness import report, seconds

plain = kernel(unroll=True, fastmath=REORDER)
rng = np.random.default_rng(0)
WIDTHS = (32, 128, 512)


def best(function, *arguments):
    return seconds(lambda: function(*arguments), repeats=15)


def noise(*shape):
    values = _aligned(shape, np.float32)
    values[:] = rng.standard_normal(shape, np.float32)
    return values


@kernel()
def screen(owns, table, positions, length, limits, flags):
    for region in range(len(flags)):
        _screen(owns[region % LANES :], table, positions, length, limits, 0.0, flags[region])


@plain
def plain_screen(table, positions, length, limit, flags):
    """Without the test for windows in doubt, which ours also makes."""
    products, series = np.empty(table.shape[1], np.float32), table[2 * BLOCK :]
    for region in range(len(flags)):
        own, passed, position = region % LANES, flags[region], positions[-1]
        products[:] = 0
        for point in range(position, position + length):
            added = series[point, own]
            for f in range(len(products)):
                products[f] += added * series[point, f]
        for window in range(len(positions) - 1, -1, -1):
            while position > positions[window]:
                position -= 1
                first, last = series[position], series[position + length]
                added, dropped = first[own], last[own]
                for f in range(len(products)):
                    products[f] += added * first[f] - dropped * last[f]
            means, spreads = table[2 * window], table[2 * window + 1]
            mean, spread = means[own], limit * spreads[own]
            for f in range(len(products)):
                passed[f] = 2 * passed[f] + (products[f] > mean * means[f] + spread * spreads[f])


def windows():
    positions, times = 5 * np.arange(BLOCK), []
    for width in WIDTHS[::-1]:
        table, flags = noise(2 * BLOCK + 185, width), np.zeros((400, width), np.uint32)
        times.append(best(plain_screen, table, positions, 30, np.float32(0.7), flags) / width)
    ours, limits = np.zeros_like(flags), np.full(LANES, 0.7, np.float32)
    fast = best(screen, table.ravel(), table.ravel(), positions, 30, limits, ours) / LANES
    assert np.mean(ours == flags) > 0.99
    return times[-1] / fast, min(times) / fast


@kernel()
def grow(first, second, rule, gains):
    growth = np.empty((2, FEW_LANES), np.float32)
    for start in range(0, len(gains), FEW_LANES):
        _grow_starts(first, second, start, 45, 0.7, rule, growth)
        for lane in range(FEW_LANES):
            gains[start + lane] = growth[0, lane]


@plain
def plain_grow(values, rule, gains):
    for start in range(len(gains)):
        gains[start] = _grow_exactly(values, (0, 1), start, start + 45, 0.7, rule)


def intervals():
    series, rule = noise(2, 20_000) + 1.7 * noise(20_000), Rule(25, False, False, 0)
    ours, theirs = np.empty((2, 19_000), int)
    slow = best(plain_grow, np.ascontiguousarray(series.T, float), rule, theirs)
    ratio = slow / best(grow, *series, rule, ours)
    assert np.mean(ours == theirs) > 0.99
    return ratio, ratio


@plain
def plain_advance(recurrence, current, previous, following):
    starts, columns, weights = recurrence
    for row in range(len(current)):
        for f in range(current.shape[1]):
            following[row, f] = -previous[row, f]
        for at in range(starts[row], starts[row + 1]):
            weight, column = weights[at], columns[at]
            for f in range(current.shape[1]):
                following[row, f] += weight * current[column, f]


def spatial():
    graph = Graph.from_coords(np.argwhere(np.ones((20, 20, 20))))
    recurrence = Recurrence.of(sparse.csr_array(graph.adjacency), 12.0).astype(np.float32)
    times = []
    for width in (*WIDTHS[::-1], 16):
        current, previous, theirs, ours = noise(4, 8000, width)
        times.append(best(plain_advance, recurrence, current, previous, theirs) / width)
    fast = best(_advance, recurrence, current, previous, ours, 1.0) / width
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    return times[-1] / fast, min(times) / fast


@plain
def plain_slide(terms, steps, sums):
    starts, features, signs, fresh = steps
    for place in range(len(fresh)):
        for f in range(terms.shape[1]):
            sums[place, f] = 0 if fresh[place] else sums[max(place - 1, 0), f]
        for at in range(starts[place], starts[place + 1]):
            sign, feature = signs[at], features[at]
            for f in range(terms.shape[1]):
                sums[place, f] += sign * terms[feature, f]


def searchlight():
    places, times = np.arange(2000), []
    features = (places[:, None] + rng.integers(600, size=40)).ravel().astype(np.uint32)
    steps = 40 * np.arange(2001), features, np.sign(noise(80_000)), places % 20 == 0
    for width in WIDTHS[::-1]:
        terms, (ours, theirs) = noise(2600, width), noise(2, 2000, width)
        times.append(best(plain_slide, terms, steps, theirs) / width)
    fast = best(_slide, terms, steps, ours) / LANES
    np.testing.assert_allclose(ours, theirs, atol=1e-2)
    return times[-1] / fast, min(times) / fast


@kernel()
def flip(signs, values, out):
    """The simplest form of the loop in ``inference/refits.py``."""
    for draw in range(len(signs)):
        total = splat(0)
        for unit in range(len(values)):
            total = total + splat(signs[draw, unit]) * load(values, unit * LANES)
        store(out, draw * LANES, total)


@plain
def plain_flip(signs, values, out):
    for draw in range(len(signs)):
        for f in range(out.shape[1]):
            out[draw, f] = 0
        for unit in range(len(values)):
            sign = signs[draw, unit]
            for f in range(out.shape[1]):
                out[draw, f] += sign * values[unit, f]


def permutations():
    signs, times = np.sign(noise(2000, 30)), []
    for width in WIDTHS[::-1]:
        values, (ours, theirs) = noise(30, width), noise(2, 2000, width)
        times.append(best(plain_flip, signs, values, theirs) / width)
    fast = best(flip, signs, values, ours) / LANES
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    return times[-1] / fast, min(times) / fast


USES = {
    "Thresholding windowed correlations": windows,
    "Growing correlated intervals": intervals,
    "Chebyshev steps on a graph": spatial,
    "Sums over searchlights": searchlight,
    "Sums under sign flips": permutations,
}

if __name__ == "__main__":
    columns = "loop", "x plain, same layout", "x plain, its best layout"
    rows = [dict(zip(columns, (name, *race()), strict=True)) for name, race in USES.items()]
    report("Short vectors", rows)
