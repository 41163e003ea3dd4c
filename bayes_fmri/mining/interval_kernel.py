"""The kernel that grows runs of passing windows into maximal intervals, and picks among them.

Every sub-interval of a correlated interval is correlated. So such an interval lies within a run
of passing shortest windows, and the earliest start for each stop can only move right.
"""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel
from bayes_fmri.mining.lanes import (
    DOUBLE_LANES,
    highest_bit,
    lanes_above,
    load,
    lowest_bit,
    magnitude,
    splat,
)
from bayes_fmri.mining.window_pass import BLOCK, exact_correlation, pair_number

NO_BRIDGING = -1
# Times the square of a length, this bounds the float64 error of sums over that length.
_ROUNDING = 16 * 2.0**-53


class Rule(NamedTuple):
    """Which intervals are wanted, in volumes."""

    min_length: int
    threshold: float
    below: bool
    disjoint: bool
    max_gap: int


class _Scratch(NamedTuple):
    """Work space for one pair."""

    sums: Array  # (6, volumes + 8) prefix sums over a run: a, b, a^2, b^2, ab, and a count
    runs: Array  # (2 volumes,) the first window of each run and the one after its last
    found: Array  # (volumes, 2) intervals
    plan: Array  # (volumes + 1, 3) see _longest_disjoint


@kernel()
def find_intervals(
    values: Array, starts: Array, words: Array, defined: Array, rows: tuple[int, int],
    wanted: Array, rule: Rule,
) -> Array:  # fmt: skip
    """Rows of (first region, second region, start, stop), from the output of ``window_pass``."""
    n_volumes, n_regions = values.shape
    series = np.empty((n_regions, n_volumes))
    for begin in range(0, n_volumes, BLOCK):
        for region in range(rows[0], n_regions):
            for time in range(begin, min(begin + BLOCK, n_volumes)):
                series[region, np.uint64(time)] = values[np.uint64(time), region]
    # A window continues a run only if it starts right after the window before it.
    follows = np.zeros(len(words), np.uint32)
    for window in range(1, len(starts)):
        follows[window // BLOCK] |= (starts[window] == starts[window - 1] + 1) << (window % BLOCK)
    scratch = _Scratch(
        np.zeros((6, n_volumes + 2 * DOUBLE_LANES)),
        np.empty(2 * n_volumes + 2, np.int64),
        np.empty((n_volumes, 2), np.int64),
        np.empty((n_volumes + 1, 3), np.int64),
    )
    for time in range(scratch.sums.shape[1]):
        scratch.sums[5, time] = time

    offset = pair_number(rows[0], rows[0] + 1, n_regions)
    out, filled = np.empty((1024, 4), np.int32), 0
    for first in range(rows[0], rows[1]):
        for second in range(first + 1, n_regions):
            pair = pair_number(first, second, n_regions)
            if len(wanted) and not wanted[pair]:
                continue
            edges = _find_runs(
                words, pair - offset, defined, (first, second), follows, rule, scratch.runs
            )
            count = 0
            for edge in range(0, edges, 2):
                run = (
                    starts[scratch.runs[edge]],
                    starts[scratch.runs[edge + 1] - 1] + rule.min_length,
                )
                count = _grow(series, first, second, run, rule, scratch.sums, scratch.found, count)
            if count > 1 and rule.max_gap != NO_BRIDGING:
                count = _bridge(scratch.found, count, starts, defined, first, second, rule)
            if count > 1 and rule.disjoint:
                count = _longest_disjoint(scratch.found, count, scratch.plan)
            if filled + count > len(out):
                out = _enlarged(out, count)
            for index in range(count):
                out[filled, 0], out[filled, 1] = first, second
                out[filled, 2], out[filled, 3] = scratch.found[index, 0], scratch.found[index, 1]
                filled += 1
    return out[:filled]


@kernel()
def _enlarged(rows: Array, at_least: int) -> Array:
    larger = np.empty((2 * len(rows) + at_least, 4), np.int32)
    for index in range(len(rows)):
        for column in range(4):
            larger[index, column] = rows[index, column]
    return larger


@kernel(_nrt=False)
def _find_runs(
    words: Array, column: int, defined: Array, pair: tuple[int, int], follows: Array, rule: Rule,
    runs: Array,
) -> int:  # fmt: skip
    """Write the first window of each run and the one past its last; return how many values."""
    flip = 2**BLOCK - 1 if rule.below else 0
    first, second = np.uint64(pair[0]), np.uint64(pair[1])
    begun = ended = carry = 0
    for block in range(len(words)):
        passing = np.int64(words[block, np.uint64(column)]) ^ flip
        passing &= defined[block, first] & defined[block, second]
        if not passing | carry:
            continue
        before = (passing << 1 | carry) & (2**BLOCK - 1)
        joined, carry = passing & before & follows[block], passing >> (BLOCK - 1)
        begins, ends = passing ^ joined, before ^ joined
        while begins | ends:
            runs[2 * begun] = BLOCK * block + lowest_bit(begins)
            runs[2 * ended + 1] = BLOCK * block + lowest_bit(ends)
            begun, ended = begun + (begins != 0), ended + (ends != 0)
            begins, ends = begins & (begins - 1), ends & (ends - 1)
    runs[2 * ended + 1] = BLOCK * len(words)
    return 2 * begun


@kernel(_nrt=False)
def _grow(
    series: Array, first: int, second: int, run: tuple[int, int], rule: Rule, sums: Array,
    found: Array, count: int,
) -> int:  # fmt: skip
    """Append the maximal intervals of a ``run`` of volumes whose shortest windows all pass.

    r >= t is tested as c |c| >= t |t| v_a v_b, which needs no root. Places in ``sums`` count from
    the run's beginning.
    """
    begin, length, left, width = run[0], run[1] - run[0], 0, sums.shape[1]
    if length > rule.min_length:
        _accumulate(series[first, begin : run[1]], series[second, begin : run[1]], sums)
    error_a = 2 * _ROUNDING * length**2 * sums[2, length]
    error_b = 2 * _ROUNDING * length**2 * sums[3, length]
    # Beyond this range of scales the fourth powers overflow or vanish, and all is in doubt.
    floor = (
        error_a * error_b
        if 1e-140 < min(error_a, error_b) <= max(error_a, error_b) < 1e110
        else np.nan
    )
    limit = splat(rule.threshold * abs(rule.threshold))
    for stop in range(rule.min_length + 1, length + 1):
        failing, last = -1, stop - rule.min_length
        for start in range(left, last, DOUBLE_LANES):
            a = splat(sums[0, np.uint64(stop)]) - load(sums, start)
            b = splat(sums[1, np.uint64(stop)]) - load(sums, width + start)
            n = splat(sums[5, np.uint64(stop)]) - load(sums, 5 * width + start)
            spread_a = n * (splat(sums[2, np.uint64(stop)]) - load(sums, 2 * width + start)) - a * a
            spread_b = n * (splat(sums[3, np.uint64(stop)]) - load(sums, 3 * width + start)) - b * b
            cross = n * (splat(sums[4, np.uint64(stop)]) - load(sums, 4 * width + start)) - a * b
            excess = cross * magnitude(cross) - limit * spread_a * spread_b
            margin = splat(floor) + splat(error_a) * magnitude(spread_b)
            margin = margin + splat(error_b) * magnitude(spread_a)
            live = (1 << min(last - start, DOUBLE_LANES)) - 1
            if live & ~lanes_above(magnitude(excess), margin):
                pair = first, second
                failing = _last_failing(series, pair, begin + left, begin + stop, rule) - begin
                break
            above = lanes_above(excess, splat(0.0))
            failed = live & (above if rule.below else ~above)
            failing = start + highest_bit(failed) if failed else failing
        if failing >= left:
            found[count, 0], found[count, 1] = begin + left, begin + stop - 1
            count, left = count + 1, failing + 1
    found[count, 0], found[count, 1] = begin + left, run[1]
    return count + 1


@kernel(inline="always")
def _accumulate(first: Array, second: Array, sums: Array) -> None:
    """Prefix sums of a, b, a^2, b^2 and ab, with each series shifted to start at 0."""
    origin_a, origin_b = first[0], second[0]
    sum_a = sum_b = sum_aa = sum_bb = sum_ab = 0.0
    for time in range(len(first)):
        a, b = first[time] - origin_a, second[time] - origin_b
        sum_a, sum_b = sum_a + a, sum_b + b
        sum_aa, sum_bb, sum_ab = sum_aa + a * a, sum_bb + b * b, sum_ab + a * b
        after = np.uint64(time + 1)
        sums[0, after], sums[1, after] = sum_a, sum_b
        sums[2, after], sums[3, after], sums[4, after] = sum_aa, sum_bb, sum_ab


@kernel(_nrt=False)
def _last_failing(series: Array, pair: tuple[int, int], left: int, stop: int, rule: Rule) -> int:
    """The latest start, from ``left`` on, of a failing interval that ends at ``stop``; or -1.

    Sums run back from ``stop`` and hold nothing outside the interval, so a spike cannot swamp them.
    """
    first, second = pair
    origin_a, origin_b = series[first, stop - 1], series[second, stop - 1]
    sum_a = sum_b = sum_aa = sum_bb = sum_ab = 0.0
    for start in range(stop - 1, left - 1, -1):
        a = series[first, np.uint64(start)] - origin_a
        b = series[second, np.uint64(start)] - origin_b
        sum_a, sum_b = sum_a + a, sum_b + b
        sum_aa, sum_bb, sum_ab = sum_aa + a * a, sum_bb + b * b, sum_ab + a * b
        n = stop - start
        if n > rule.min_length:
            scale = np.sqrt(n * sum_aa - sum_a * sum_a) * np.sqrt(n * sum_bb - sum_b * sum_b)
            r = (n * sum_ab - sum_a * sum_b) / scale
            if not abs(r - rule.threshold) > _ROUNDING * n * n:
                r = exact_correlation(series.T, first, second, start, stop)
            if (r >= rule.threshold) == rule.below:
                return start
    return -1


@kernel(_nrt=False)
def _bridge(
    found: Array, count: int, starts: Array, defined: Array, first: int, second: int, rule: Rule
) -> int:
    """Join neighbours at most ``max_gap`` apart, unless a window between them is unusable."""
    kept = window = 0
    for index in range(1, count):
        last, following = found[kept, 1] - rule.min_length, found[index, 0]
        joined = following - found[kept, 1] <= rule.max_gap
        while starts[window] < last:
            window += 1
        while joined and last < following:
            window, last = window + 1, last + 1
            both = defined[window // BLOCK, first] & defined[window // BLOCK, second]
            joined = starts[window] == last and (both >> (window % BLOCK)) & 1 == 1
        if not joined:
            kept += 1
            found[kept, 0] = following
        found[kept, 1] = found[index, 1]
    return kept + 1


@kernel(_nrt=False)
def _longest_disjoint(found: Array, count: int, plan: Array) -> int:
    """Keep the disjoint intervals of greatest total length; ties go to fewest, then earliest.

    Row i of ``plan`` is the best from interval i on: its length, its number of intervals, and the
    next interval to consider if it takes i, or 0 if it skips i.
    """
    plan[count, 0] = plan[count, 1] = 0
    free = count
    for index in range(count - 1, -1, -1):
        while found[free - 1, 0] >= found[index, 1]:
            free -= 1
        length, number = plan[free, 0] + found[index, 1] - found[index, 0], plan[free, 1] + 1
        skip_length, skip_number = plan[index + 1, 0], plan[index + 1, 1]
        if length > skip_length or (length == skip_length and number <= skip_number):
            plan[index, 0], plan[index, 1], plan[index, 2] = length, number, free
        else:
            plan[index, 0], plan[index, 1], plan[index, 2] = skip_length, skip_number, 0
    kept = index = 0
    while index < count:
        if plan[index, 2]:
            found[kept, 0], found[kept, 1] = found[index, 0], found[index, 1]
            kept += 1
        index = max(plan[index, 2], index + 1)
    return kept


@kernel()
def summarise_intervals(intervals: Array, n_regions: int, offset: int, n_pairs: int) -> Array:
    """Volumes covered, count, total length and longest length; shape (4, pairs from ``offset``)."""
    totals = np.zeros((4, n_pairs), np.int32)
    previous = reached = -1
    for index in range(len(intervals)):
        pair = pair_number(intervals[index, 0], intervals[index, 1], n_regions) - offset
        start, stop = intervals[index, 2], intervals[index, 3]
        totals[0, pair] += stop - (max(start, reached) if pair == previous else start)
        totals[1, pair] += 1
        totals[2, pair] += stop - start
        totals[3, pair] = max(totals[3, pair], stop - start)
        previous, reached = pair, stop
    return totals
