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

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel
from bayes_fmri.mining.lanes import (
    LANES,
    flag_above,
    load,
    lowest_bit,
    splat,
    store,
)

BLOCK = 32
_FLOAT32_ROUNDING = 2.0**-24
# Added to a running count of changes for a missing value: more than any window has points.
_MISSING = 2.0**26


class _Panels(NamedTuple):
    """One block of standardised series, in panels of 32 regions."""

    series: Array  # (panels, points, 32)
    means: Array  # (panels, 32 windows, 32)
    spreads: Array  # like means; NaN where the window is flat or has a missing value


@kernel()
def pair_number(first: int, second: int, n_regions: int) -> int:
    """The position of the pair ``first < second`` in the order of ``np.triu_indices``."""
    return first * (2 * n_regions - first - 3) // 2 + second - 1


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


@kernel()
def _standardise(
    values: Array, times: Array, positions: Array, length: int, panel: int, out: _Panels
) -> None:
    """Fill one panel of ``out`` from the volumes ``times``; windows begin at ``positions``."""
    points, first = len(times), panel * LANES
    width = min(LANES, values.shape[1] - first)
    raw = np.empty((points, LANES))
    for point in range(points):
        row = values[times[point], first : first + width]
        for lane in range(width):
            raw[point, lane] = row[lane]
        for lane in range(width, LANES):
            raw[point, lane] = 0.0

    centre, count, scale = np.zeros(LANES), np.zeros(LANES), np.zeros(LANES)
    for point in range(points):
        for lane in range(LANES):
            present = abs(raw[point, lane]) < np.inf
            centre[lane] += raw[point, lane] if present else 0.0
            count[lane] += 1.0 if present else 0.0
    for lane in range(LANES):
        centre[lane] /= count[lane]
    for point in range(points):
        for lane in range(LANES):
            deviation = raw[point, lane] - centre[lane]
            scale[lane] += deviation * deviation if abs(deviation) < np.inf else 0.0
    for lane in range(LANES):
        scale[lane] = 1 / np.sqrt(scale[lane]) if scale[lane] > 0 else 0.0

    running = np.empty((points + 1, 3, LANES))  # Sums, squares and changes up to each point.
    running[0] = 0.0
    series = out.series[panel]
    for point in range(points):
        before, after, previous = running[point], running[point + 1], raw[max(point - 1, 0)]
        for lane in range(LANES):
            value = (raw[point, lane] - centre[lane]) * scale[lane]
            value = value if abs(value) < np.inf else 0.0
            series[point, lane] = value
            after[0, lane] = before[0, lane] + value
            after[1, lane] = before[1, lane] + value * value
        for lane in range(LANES):
            jump = abs(raw[point, lane] - previous[lane])
            change = 1.0 if jump > 0 else 0.0
            after[2, lane] = before[2, lane] + (change if jump < np.inf else _MISSING)

    weight = 1 / np.sqrt(length)
    for window in range(len(positions)):
        before, second = running[positions[window]], running[positions[window] + 1]
        after = running[positions[window] + length]
        means, spreads = out.means[panel, window], out.spreads[panel, window]
        for lane in range(LANES):
            mean = (after[0, lane] - before[0, lane]) * weight
            spread = np.sqrt(abs(after[1, lane] - before[1, lane] - mean * mean))
            changes = after[2, lane] - second[2, lane]
            means[lane] = mean
            spreads[lane] = spread if (changes > 0) & (changes < _MISSING) else np.nan


@kernel(_nrt=False)
def _screen(
    panels: _Panels, region: int, panel: int, positions: Array, length: int, threshold: float,
    flags: Array,
) -> None:  # fmt: skip
    """Flag, for ``region`` against a panel, the windows that surely pass and that might."""
    home, lane = np.uint64(region // LANES), np.uint64(region % LANES)
    own, own_means, own_spreads = panels.series[home], panels.means[home], panels.spreads[home]
    other, means, spreads = panels.series[panel], panels.means[panel], panels.spreads[panel]
    bound = np.float32(_FLOAT32_ROUNDING * (2 * len(own) + 32))
    high, low, limit = splat(bound), splat(-bound), np.float32(threshold)
    entered = left = sure = maybe = splat(np.float32(0))
    for point in range(length):
        entered = entered + splat(own[point, lane]) * load(other, point * LANES)
    point = 0
    for window in range(len(positions)):
        while point < positions[window]:
            ahead = point + length
            left = left + splat(own[np.uint64(point), lane]) * load(other, point * LANES)
            entered = entered + splat(own[np.uint64(ahead), lane]) * load(other, ahead * LANES)
            point += 1
        excess = entered - left - splat(own_means[window, lane]) * load(means, window * LANES)
        excess = excess - splat(limit * own_spreads[window, lane]) * load(spreads, window * LANES)
        sure = flag_above(sure, excess, high, 1 << window)
        maybe = flag_above(maybe, excess, low, 1 << window)
    store(flags, 0, sure)
    store(flags, LANES, maybe)


@kernel(_nrt=False)
def _settle(
    values: Array, starts: Array, length: int, threshold: float, first: int,
    seconds: tuple[int, int], flags: Array,
) -> None:  # fmt: skip
    """Add to the sure ``flags`` the doubtful windows that pass in float64."""
    any_doubt = np.uint32(0)
    for lane in range(LANES):
        any_doubt |= flags[lane] ^ flags[LANES + lane]
    for second in range(seconds[0], seconds[1] if any_doubt else 0):
        lane = second % LANES
        doubtful = np.uint64(flags[lane] ^ flags[LANES + lane])
        while doubtful:
            window = lowest_bit(doubtful)
            doubtful &= doubtful - np.uint64(1)
            start = starts[window]
            if exact_correlation(values, first, second, start, start + length) >= threshold:
                flags[lane] |= 1 << window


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
    values: Array, starts: Array, length: int, threshold: float, rows: tuple[int, int],
    wanted: Array,
) -> tuple[Array, Array]:  # fmt: skip
    """Threshold the windowed correlations of the pairs whose first region is in ``rows``.

    ``values`` is (time, regions) float64. ``wanted`` masks all pairs, or is empty to want all;
    the bits of other pairs are unspecified. Returns ``words`` (blocks, pairs of these rows) and
    ``defined`` (blocks, regions), in which bit k of block j stands for window 32 j + k.
    """
    n_regions, n_blocks = values.shape[1], -(-len(starts) // BLOCK)
    n_panels = -(-n_regions // LANES)
    offset = pair_number(rows[0], rows[0] + 1, n_regions)
    words = np.zeros((n_blocks, pair_number(rows[1], rows[1] + 1, n_regions) - offset), np.uint32)
    defined = np.zeros((n_blocks, n_panels * LANES), np.uint32)
    flags = np.empty(2 * LANES, np.uint32)
    for block in range(n_blocks):
        begins = starts[block * BLOCK : (block + 1) * BLOCK]
        times, positions = _lay_out(begins, length)
        panels = _Panels(
            np.empty((n_panels, len(times), LANES), np.float32),
            np.empty((n_panels, BLOCK, LANES), np.float32),
            np.empty((n_panels, BLOCK, LANES), np.float32),
        )
        for panel in range(rows[0] // LANES, n_panels):
            _standardise(values, times, positions, length, panel, panels)
            base = panel * LANES
            usable = defined[block, base : base + LANES]
            for window in range(len(begins)):
                for lane in range(LANES):
                    present = panels.spreads[panel, window, lane] >= 0
                    usable[lane] |= np.uint32(1 << window) if present else np.uint32(0)

            end = min(base + LANES, n_regions)
            for first in range(rows[0], min(rows[1], end - 1)):
                low = max(base, first + 1)
                pair = pair_number(first, low, n_regions)
                if len(wanted) and not _any(wanted, pair, pair + end - low):
                    continue
                _screen(panels, first, panel, positions, length, threshold, flags)
                _settle(values, begins, length, threshold, first, (low, end), flags)
                for second in range(low, end):
                    place = np.uint64(pair - offset + second - low)
                    words[block, place] = flags[np.uint64(second - base)]
    return words, defined


@kernel()
def _any(mask: Array, start: int, stop: int) -> bool:
    found = False
    for index in range(start, stop):
        found |= mask[index]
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
