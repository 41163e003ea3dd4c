"""The kernel that decides, for every pair of regions and every window, whether r >= threshold.

Windows go in blocks of 32, one bit each. In a block every series is centred and scaled to unit
energy, so that for a window of n points

    r >= threshold   <=>   sum(a b) - mean_a mean_b - threshold spread_a spread_b >= 0,

with mean = sum / sqrt(n) and spread = sqrt(sum of squared deviations). Every term is at most 1 in
size, so the float32 rounding of the left side has a bound that depends on the block's length
alone. The few windows inside that bound are decided by ``exact_correlation``.

Here and in the other kernels, unsigned indices spare numba's test for negative ones, and
``_nrt=False`` spares a kernel that allocates nothing its atomic reference counts.
"""

from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel
from bayes_fmri._runtime.lanes import (
    FEW_LANES,
    LANES,
    flag_above,
    lanes_above,
    load,
    load_double,
    lowest_bit,
    magnitude,
    root,
    rounded,
    splat,
    splat_double,
    store,
    where_above,
)
from bayes_fmri._runtime.lines import vector_tables

BLOCK = 32
FLOAT32_ROUNDING = 2.0**-24
# Added to a running count of changes for a missing value: more than any window has points.
_MISSING = 2.0**26


@kernel()
def pair_number(first: int, second: int, n_regions: int) -> int:
    """The position of the pair ``first < second`` in the order of ``np.triu_indices``."""
    return first * (2 * n_regions - first - 3) // 2 + second - 1


@kernel(inline="always")
def threshold_of(thresholds: Array, pair: int) -> Any:
    """A pair's own threshold, or the one that all pairs share."""
    return thresholds[min(pair, len(thresholds) - 1)]


@kernel()
def exact_correlation(values: Array, first: int, second: int, start: int, stop: int) -> float:
    """Two-pass float64 Pearson r of two columns over ``[start, stop)``."""
    mean_a = mean_b = 0.0
    for time in range(start, stop):
        mean_a += values[time, first]
        mean_b += values[time, second]
    mean_a /= stop - start
    mean_b /= stop - start
    cross = energy_a = energy_b = 0.0
    for time in range(start, stop):
        a, b = values[time, first] - mean_a, values[time, second] - mean_b
        cross += a * b
        energy_a += a * a
        energy_b += b * b
    # One root keeps r of identical series at exactly 1; two avoid overflow at extreme scales.
    product = energy_a * energy_b
    scale = np.sqrt(product) if 1e-290 < product < 1e290 else np.sqrt(energy_a) * np.sqrt(energy_b)
    return float(max(cross / scale, -1.0))


@kernel(_nrt=False)
def _fill_panel(
    values: Array, times: Array, positions: Array, length: int, panel: int, table: Array,
    work: Array, defined: Array,
) -> None:  # fmt: skip
    """Write the ``table`` and the ``defined`` bits of a panel of 32 regions.

    The table has rows of 32: each window's mean and spread in turn, then the standardised volumes
    ``times``. A spread is NaN where the window is flat or has a missing value.
    """
    n_regions = values.shape[1]
    for lane in range(0, LANES, FEW_LANES):
        first = panel * LANES + lane
        for point in range(len(times)):
            if first + FEW_LANES <= n_regions:
                store(
                    work[0],
                    point * FEW_LANES,
                    load_double(values, times[point] * n_regions + first),
                )
            else:
                store(work[0], point * FEW_LANES, splat_double(0))
                for index in range(n_regions - first):
                    work[0, point, index] = values[times[point], first + index]
        _standardise(work, len(times), table[2 * BLOCK * LANES + lane :])
        _describe(work, positions, length, table[lane:])
    usable = splat(0)
    for window in range(len(positions) - 1, -1, -1):
        usable = flag_above(usable, load(table, (2 * window + 1) * LANES), splat(-1))
    store(defined, panel * LANES, usable)


@kernel(inline="always")
def _if_finite(test: Any, value: Any, otherwise: float) -> Any:
    return where_above(splat_double(np.inf), magnitude(test), value, splat_double(otherwise))


@kernel(_nrt=False)
def _standardise(work: Array, points: int, series: Array) -> None:
    """From eight series in ``work[0]``, their sums, squares and changes before each point."""
    raw, sums, squares, changes = work[0], work[1], work[2], work[3]
    zero, one = splat_double(0), splat_double(1)
    centre = count = energy = total = square = changed = zero
    for point in range(points):
        value = load_double(raw, point * FEW_LANES)
        centre, count = centre + _if_finite(value, value, 0), count + _if_finite(value, one, 0)
    centre = centre / count
    for point in range(points):
        deviation = load_double(raw, point * FEW_LANES) - centre
        energy = energy + _if_finite(deviation, deviation * deviation, 0)
    scale, previous = where_above(energy, zero, one / root(energy), zero), load_double(raw, 0)
    for point in range(points):
        value = load_double(raw, point * FEW_LANES)
        jump, previous = magnitude(value - previous), value
        changed = changed + _if_finite(jump, where_above(jump, zero, one, zero), _MISSING)
        value = (value - centre) * scale
        value = _if_finite(value, value, 0)
        total, square, after = total + value, square + value * value, (point + 1) * FEW_LANES
        store(series, point * LANES, rounded(value))
        store(sums, after, total)
        store(squares, after, square)
        store(changes, after, changed)


@kernel(_nrt=False)
def _describe(work: Array, positions: Array, length: int, table: Array) -> None:
    """Write the means and spreads of eight series, from what ``_standardise`` left."""
    sums, squares, changes = work[1], work[2], work[3]
    weight, undefined = splat_double(1 / np.sqrt(length)), splat_double(np.nan)
    for window in range(len(positions)):
        before, after = positions[window] * FEW_LANES, (positions[window] + length) * FEW_LANES
        mean = (load_double(sums, after) - load_double(sums, before)) * weight
        energy = load_double(squares, after) - load_double(squares, before) - mean * mean
        changed = load_double(changes, after) - load_double(changes, before + FEW_LANES)
        energy = where_above(changed, splat_double(0), magnitude(energy), undefined)
        energy = where_above(splat_double(_MISSING), changed, energy, undefined)
        store(table, 2 * window * LANES, rounded(mean))
        store(table, (2 * window + 1) * LANES, root(rounded(energy)))


@kernel(inline="always")
def _product(own: Array, other: Array, place: int) -> Any:
    return splat(own[np.uint64(place)]) * load(other, place)


@kernel(_nrt=False)
def _screen(
    own: Array, other: Array, positions: Array, length: int, limits: Array, slack: float,
    flags: Array,
) -> bool:  # fmt: skip
    """Flag the windows in which a region passes with a panel, once ``slack`` is added.

    ``other`` is the panel's flat table, and ``own`` begins at the region's lane of its own.
    Returns whether a window might fail if ``slack`` were subtracted instead.
    """
    window, span, limit = len(positions) - 1, length * LANES, load(limits, 0)
    products, later, passed, closest = splat(slack), splat(0), splat(0), splat(np.inf)
    position, half = positions[window], length // 2
    place = (2 * BLOCK + position) * LANES
    for point in range(half):  # Two sums, so that neither waits for the other.
        products = products + _product(own, other, place + point * LANES)
        later = later + _product(own, other, place + (half + point) * LANES)
    if length % 2:
        later = later + _product(own, other, place + span - LANES)
    products = products + later
    while True:  # Backwards, so that the first window ends in the lowest bit.
        if position == positions[np.uint64(window)]:
            means, spreads = 2 * window * LANES, (2 * window + 1) * LANES
            excess = products - _product(own, other, means)
            excess = excess - limit * splat(own[np.uint64(spreads)]) * load(other, spreads)
            passed, size = flag_above(passed, excess, splat(0)), magnitude(excess)
            closest = where_above(closest, size, size, closest)
            if not window:
                break
            window -= 1
        position, place = position - 1, place - LANES
        products = products + (_product(own, other, place) - _product(own, other, place + span))
    store(flags, 0, passed)
    return bool(lanes_above(splat(2 * slack), closest))


@kernel(_nrt=False)
def _settle(
    values: Array, starts: Array, length: int, thresholds: Array, first: int,
    seconds: tuple[int, int], flags: Array,
) -> None:  # fmt: skip
    """Of the windows that might pass (row 0) but not surely (row 1), clear those that fail."""
    for second in range(seconds[0], seconds[1]):
        lane, threshold = second % LANES, threshold_of(thresholds, second - seconds[0])
        doubtful = np.uint64(flags[0, lane] ^ flags[1, lane])
        while doubtful:
            window = lowest_bit(doubtful)
            doubtful &= doubtful - np.uint64(1)
            start = starts[window]
            if not exact_correlation(values, first, second, start, start + length) >= threshold:
                flags[0, lane] ^= 1 << window


@kernel(_nrt=False)
def _decide(
    values: Array, starts: Array, positions: Array, length: int, thresholds: Array,
    rows: tuple[int, int], wanted: Array, tables: Array, panel: int, limits: Array, flags: Array,
    words: Array,
) -> None:  # fmt: skip
    """Write one block's ``words`` for the pairs whose second region is in ``panel``."""
    n_regions, base = values.shape[1], panel * LANES
    offset, end = pair_number(rows[0], rows[0] + 1, n_regions), min(base + LANES, n_regions)
    bound = FLOAT32_ROUNDING * (2 * (positions[-1] + length) + 32)
    for first in range(rows[0], min(rows[1], end - 1)):
        low = max(base, first + 1)
        pair = pair_number(first, low, n_regions)
        if len(wanted) and not _any(wanted, pair, pair + end - low):
            continue
        own, other = tables[first // LANES, first % LANES :], tables[panel]
        some = thresholds
        if len(thresholds) > 1:
            some, lanes = thresholds[pair - offset :], limits[low - base :]
            for index in range(end - low):
                lanes[index] = some[index]
        if _screen(own, other, positions, length, limits, bound, flags[0]):
            _screen(own, other, positions, length, limits, -bound, flags[1])
            _settle(values, starts, length, some, first, (low, end), flags)
        source, target = flags[0, low - base :], words[pair - offset :]
        for index in range(end - low):
            target[index] = source[index]


@kernel()
def _lay_out(starts: Array, length: int) -> tuple[Array, Array]:
    """The volumes that some windows cover, and where each window begins among them."""
    positions = np.zeros(len(starts), np.int64)
    for window in range(1, len(starts)):
        positions[window] = positions[window - 1] + min(starts[window] - starts[window - 1], length)
    times = np.empty(positions[-1] + length, np.int64)
    for window in range(len(starts)):
        for offset in range(length):
            times[positions[window] + offset] = starts[window] + offset
    return times, positions


@kernel()
def window_pass(
    values: Array, starts: Array, length: int, thresholds: Array, rows: tuple[int, int],
    wanted: Array,
) -> tuple[Array, Array]:  # fmt: skip
    """Threshold the windowed correlations of the pairs whose first region is in ``rows``.

    ``values`` is (time, regions) float64. ``thresholds`` has one entry, or one for each of those
    pairs. ``wanted`` masks all pairs, or is empty to want all; the bits of other pairs are
    unspecified. Returns ``words`` (blocks, pairs of these rows) and ``defined`` (blocks, regions),
    in which bit k of block j stands for window 32 j + k.
    """
    n_regions, n_blocks = values.shape[1], -(-len(starts) // BLOCK)
    n_panels = -(-n_regions // LANES)
    offset = pair_number(rows[0], rows[0] + 1, n_regions)
    words = np.zeros((n_blocks, pair_number(rows[1], rows[1] + 1, n_regions) - offset), np.uint32)
    defined = np.zeros((n_blocks, n_panels * LANES), np.uint32)
    limits, flags = np.full(LANES, thresholds[0], np.float32), np.empty((2, LANES), np.uint32)
    for block in range(n_blocks):
        begins = starts[block * BLOCK : (block + 1) * BLOCK]
        times, positions = _lay_out(begins, length)
        tables = vector_tables(n_panels, 2 * BLOCK + len(times))
        work = np.zeros((4, len(times) + 1, FEW_LANES))
        for panel in range(rows[0] // LANES, n_panels):
            _fill_panel(
                values, times, positions, length, panel, tables[panel], work, defined[block]
            )
            _decide(
                values, begins, positions, length, thresholds, rows, wanted, tables, panel, limits,
                flags, words[block],
            )  # fmt: skip
    return words, defined


@kernel(_nrt=False)
def _any(mask: Array, start: int, stop: int) -> bool:
    found = False
    for index in range(start, stop):
        found |= mask[np.uint64(index)]
    return found


@kernel()
def pairs_per_window(words: Array) -> Array:
    """How many pairs (or regions) have each window's bit set; 32 counts per block."""
    counts = np.zeros(len(words) * BLOCK, np.int64)
    for block in range(len(words)):
        for bit in range(BLOCK):
            total = 0
            for pair in range(words.shape[1]):
                total += (words[block, pair] >> bit) & 1
            counts[block * BLOCK + bit] = total
    return counts
