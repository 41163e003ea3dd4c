"""The kernel that grows runs of passing windows into maximal intervals, and picks among them.

Every sub-interval of a correlated interval is correlated. So such an interval lies within a run
of passing shortest windows, and the earliest start for each stop can only move right.
"""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel
from bayes_fmri.mining.lanes import lowest_bit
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


@kernel()
def find_intervals(
    values: Array, starts: Array, words: Array, defined: Array, rows: tuple[int, int],
    wanted: Array, rule: Rule,
) -> Array:  # fmt: skip
    """Rows of (first region, second region, start, stop), from the output of ``window_pass``."""
    n_volumes, n_regions = values.shape
    series = np.ascontiguousarray(values.T)
    offset = pair_number(rows[0], rows[0] + 1, n_regions)
    flip = ~np.uint32(0) if rule.below else np.uint32(0)
    sums = np.empty((6, n_volumes + 1))
    sums[5] = np.arange(n_volumes + 1)
    found, plan = np.empty((n_volumes, 2), np.int64), np.empty((n_volumes + 1, 3), np.int64)
    out, filled = np.empty((1024, 4), np.int32), 0
    for first in range(rows[0], rows[1]):
        for second in range(first + 1, n_regions):
            pair = pair_number(first, second, n_regions)
            if len(wanted) and not wanted[pair]:
                continue
            count = begin = end = 0
            for block in range(len(words)):
                both = defined[block, first] & defined[block, second]
                word = np.uint64((words[block, pair - offset] ^ flip) & both)
                while word:
                    start = starts[BLOCK * block + lowest_bit(word)]
                    word &= word - np.uint64(1)
                    if start + rule.min_length > end + 1 or not end:
                        if end:
                            count = _grow(
                                series, first, second, begin, end, rule, sums, found, count
                            )
                        begin = start
                    end = start + rule.min_length
            if not end:
                continue
            count = _grow(series, first, second, begin, end, rule, sums, found, count)
            if rule.max_gap != NO_BRIDGING:
                count = _bridge(found, count, starts, defined, first, second, rule)
            if rule.disjoint and count > 1:
                count = _longest_disjoint(found, count, plan)
            if filled + count > len(out):
                out = np.concatenate((out, np.empty((len(out) + count, 4), np.int32)))
            for index in range(count):
                out[filled, 0], out[filled, 1] = first, second
                out[filled, 2], out[filled, 3] = found[index, 0], found[index, 1]
                filled += 1
    return out[:filled].copy()


@kernel()
def _grow(
    series: Array, first: int, second: int, begin: int, end: int, rule: Rule, sums: Array,
    found: Array, count: int,
) -> int:  # fmt: skip
    """Append the maximal intervals of the run ``[begin, end)``, whose shortest windows all pass."""
    left = begin
    if end - begin > rule.min_length:
        _accumulate(series, first, second, begin, end, sums)
    for stop in range(begin + rule.min_length + 1, end + 1):
        doubtful = _count_doubtful(sums, left, stop, stop - begin, rule)
        if doubtful:
            failing = _last_failing(series, first, second, left, stop, rule)
            if failing >= left:
                found[count, 0], found[count, 1] = left, stop - 1
                count += 1
                left = failing + 1
    found[count, 0], found[count, 1] = left, end
    return count + 1


@kernel(inline="always")
def _accumulate(series: Array, first: int, second: int, begin: int, end: int, sums: Array) -> None:
    """Prefix sums of a, b, a^2, b^2 and ab over a run, with each series shifted to start at 0."""
    origin_a, origin_b = series[first, begin], series[second, begin]
    sum_a = sum_b = sum_aa = sum_bb = sum_ab = 0.0
    for row in range(5):
        sums[row, begin] = 0.0
    for time in range(np.uint64(begin), np.uint64(end)):
        a, b = series[first, time] - origin_a, series[second, time] - origin_b
        sum_a, sum_b = sum_a + a, sum_b + b
        sum_aa, sum_bb, sum_ab = sum_aa + a * a, sum_bb + b * b, sum_ab + a * b
        after = time + np.uint64(1)
        sums[0, after], sums[1, after] = sum_a, sum_b
        sums[2, after], sums[3, after], sums[4, after] = sum_aa, sum_bb, sum_ab


@kernel(inline="always")
def _count_doubtful(sums: Array, left: int, stop: int, summed: int, rule: Rule) -> int:
    """How many intervals from ``left`` or later to ``stop`` fail, or pass by less than rounding.

    r >= t is tested as c |c| >= t |t| v_a v_b, which needs no root and vectorises.
    """
    end_a, end_b, end_ab = sums[0, stop], sums[1, stop], sums[4, stop]
    end_aa, end_bb, end_time = sums[2, stop], sums[3, stop], sums[5, stop]
    error_a, error_b = _ROUNDING * summed**2 * end_aa, _ROUNDING * summed**2 * end_bb
    floor = 2 * error_a * error_b + 1e-290
    limit, sign = rule.threshold * abs(rule.threshold), -1.0 if rule.below else 1.0
    doubtful = 0
    for start in range(np.uint64(left), np.uint64(stop - rule.min_length)):
        n, a, b = end_time - sums[5, start], end_a - sums[0, start], end_b - sums[1, start]
        cross = n * (end_ab - sums[4, start]) - a * b
        spread_a = n * (end_aa - sums[2, start]) - a * a
        spread_b = n * (end_bb - sums[3, start]) - b * b
        excess = sign * (cross * abs(cross) - limit * spread_a * spread_b)
        margin = 2 * (error_a * abs(spread_b) + error_b * abs(spread_a)) + floor
        doubtful += not ((excess > margin) & (excess < np.inf))
    return doubtful


@kernel()
def _last_failing(series: Array, first: int, second: int, left: int, stop: int, rule: Rule) -> int:
    """The latest start, from ``left`` on, of a failing interval that ends at ``stop``; or -1.

    Sums run back from ``stop`` and hold nothing outside the interval, so a spike cannot swamp them.
    """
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


@kernel()
def _bridge(
    found: Array, count: int, starts: Array, defined: Array, first: int, second: int, rule: Rule
) -> int:
    """Join neighbours at most ``max_gap`` apart, unless a window between them is unusable."""
    kept = 0
    for index in range(1, count):
        last, following = found[kept, 1] - rule.min_length, found[index, 0]
        joined = following - found[kept, 1] <= rule.max_gap
        window = np.searchsorted(starts, last)
        while joined and last < following:
            window, last = window + 1, last + 1
            both = defined[window // BLOCK, first] & defined[window // BLOCK, second]
            joined = starts[window] == last and (both >> (window % BLOCK)) & 1 == 1
        if not joined:
            kept += 1
            found[kept, 0] = following
        found[kept, 1] = found[index, 1]
    return kept + 1


@kernel()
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
