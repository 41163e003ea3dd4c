"""The intervals during which a pair of regions stays correlated (LAMINA)."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.data.scans import Scans, ScansLike, as_scans
from bayes_fmri.mining.interval_kernel import (
    NO_BRIDGING,
    Rule,
    find_intervals,
    summarize_intervals,
)
from bayes_fmri.mining.pairs import (
    GroupPairs,
    Tile,
    as_members,
    count_pairs,
    involved_columns,
    pair_columns,
    pair_mask,
)
from bayes_fmri.mining.settings import Length, Threshold, check_threshold, in_volumes, read_length
from bayes_fmri.mining.windows import (
    ALL_PAIRS,
    WindowedScans,
    place_windows,
    report_short_scans,
    require_windows,
)

SUMMARIES = ("occupancy", "count", "mean_duration", "longest_duration")
_BYTES_PER_ROW = 64
_FEWER_ROWS = "Choose pairs, or pass fewer scans at a time"


def correlated_intervals(
    scans: ScansLike,
    min_length: Length = 25,
    threshold: float | str = 0.7,
    *,
    pairs: Sequence[Any] | pd.DataFrame | None = None,
    below: bool | None = None,
    max_gap: Length | None = None,
    max_global_corr: float | None = None,
    summary: bool = False,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Find the maximal intervals during which pairs of regions stay correlated.

    An interval is correlated when it, and every part of it with at least ``min_length`` points,
    has Pearson r of at least ``threshold``. It is maximal when no such interval contains it.
    Maximal intervals may overlap. None spans a censored or missing volume.

    Parameters
    ----------
    scans : Scans, a (time, regions) array, or a list of them
    min_length : int or str
        Volumes, or seconds as ``"60s"``, or ``"auto"`` as for the window of ``mine_groups``.
    threshold : float or str
        A correlation, or standard deviations from each pair's whole-scan r, as ``"1.5sd"``.
    pairs : a pair of regions, a list of pairs, or a table from ``mine_groups``, optional
        All pairs by default. A larger group stands for the pairs within it.
    below : bool, optional
        Find where r stays under ``threshold`` instead. This is the default if it is negative.
    max_gap : int or str, optional
        Bridge short dips: join intervals that overlap or are at most this far apart.
    max_global_corr : float, optional
        Leave out global events: no interval holds a window of ``min_length`` whose median r over
        all pairs exceeds this.
    summary : bool
        Return a row per scan and pair instead of a row per interval.
    n_jobs : int, optional
        Threads; every core by default.

    Returns
    -------
    DataFrame
        ``scan`` (its position), ``region_a``, ``region_b`` (in column order), and the half-open
        ``start`` and ``stop``. A summary has, in place of the last two, ``occupancy`` (the share
        of usable time covered), ``count``, ``mean_duration`` and ``longest_duration``. Durations
        are 0 where there is no interval; in seconds if ``min_length`` is, and else in volumes.

    Examples
    --------
    >>> scan = np.random.default_rng(0).standard_normal((120, 4))
    >>> scan[40:80, 1:3] = scan[40:80, :1]  # three regions move together for a while
    >>> correlated_intervals(scan, min_length=20, threshold=0.999, pairs=(0, 1))
       scan  region_a  region_b  start  stop
    0     0         0         1     40    80
    """
    rule = IntervalRule(min_length, threshold, below, False, max_gap, max_global_corr)
    return _interval_table(as_scans(scans), rule, pairs, summary, n_jobs)


def lamina(
    scans: ScansLike,
    min_length: Length = 25,
    threshold: float | str = 0.7,
    *,
    pairs: Sequence[Any] | pd.DataFrame | None = None,
    below: bool | None = None,
    max_gap: Length | None = None,
    max_global_corr: float | None = None,
    summary: bool = False,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """For each pair, the non-overlapping maximal intervals of greatest total length.

    Among sets of equal length it takes the one with fewest intervals, then the earliest. The
    parameters and the result are those of ``correlated_intervals``.

    Examples
    --------
    >>> scan = np.random.default_rng(0).standard_normal((120, 4))
    >>> scan[40:80, 1:3] = scan[40:80, :1]  # three regions move together for a while
    >>> summary = lamina(scan, min_length=20, threshold=0.999, pairs=(0, 1), summary=True)
    >>> summary[["count", "longest_duration"]].to_numpy().tolist()
    [[1.0, 40.0]]
    """
    rule = IntervalRule(min_length, threshold, below, True, max_gap, max_global_corr)
    return _interval_table(as_scans(scans), rule, pairs, summary, n_jobs)


@dataclass(frozen=True)
class IntervalRule:
    """Which intervals are wanted, as the user gave it."""

    min_length: Length
    threshold: float | str
    below: bool | None
    disjoint: bool
    max_gap: Length | None
    max_global_corr: float | None

    def finder(self, scans: Scans, n_jobs: int | None) -> "IntervalFinder":
        """Check the rule and express it in each scan's volumes."""
        threshold = check_threshold(self.threshold)
        below = threshold.value < 0 and not threshold.literal if self.below is None else self.below
        gaps = np.full(len(scans), NO_BRIDGING)
        if self.max_gap is not None:
            gaps = in_volumes("max_gap", self.max_gap, scans, 0)
        windowed = place_windows(
            scans, self.min_length, 1, self.max_global_corr, n_jobs, "min_length", [threshold]
        )
        rules = [
            Rule(windows.length, bool(below), self.disjoint, gap)
            for windows, gap in zip(windowed.windows, gaps.tolist(), strict=True)
        ]
        in_seconds = read_length(self.min_length)[1] == "s"
        return IntervalFinder(windowed, threshold, rules, in_seconds)


@dataclass(frozen=True)
class IntervalFinder:
    """Finds or summarises the intervals of one scan and one tile of pairs at a time."""

    windowed: WindowedScans
    threshold: Threshold
    rules: list[Rule]
    in_seconds: bool
    wanted: Array = field(default_factory=lambda: ALL_PAIRS)

    def only(self, pairs: Any) -> "IntervalFinder":
        """The same for chosen ``pairs``."""
        groups = pairs["regions"] if isinstance(pairs, pd.DataFrame) else pairs
        if not len(members := as_members(groups, self.windowed.scans)):
            raise ValueError("pairs is empty. Name some, or leave it out to search them all.")
        columns, members = involved_columns(members)
        wanted = pair_mask(GroupPairs.of(members, len(columns)).pairs, len(columns))
        return replace(self, windowed=replace(self.windowed, columns=columns), wanted=wanted)

    def intervals(self, scan: int, tile: Tile) -> Array:
        """Rows of (first region, second region, start, stop)."""
        windowed, rule, wanted = self.windowed, self.rules[scan], self.wanted
        values, starts = windowed.values(scan), windowed.windows[scan].starts
        thresholds = windowed.thresholds(scan, self.threshold, tile)
        words, defined = windowed.threshold_pairs(scan, thresholds, tile, wanted)
        return find_intervals(values, starts, words, defined, tile.rows, wanted, thresholds, rule)

    def summaries(self, scan: int, tile: Tile) -> Array:
        """``SUMMARIES``, of shape (4, pairs of the tile); NaN if the scan is too short."""
        windowed, pairs = self.windowed, tile.pairs
        covered, count, total, longest = summarize_intervals(
            self.intervals(scan, tile), windowed.n_regions, pairs.start, pairs.stop - pairs.start
        )
        usable, tr = windowed.windows[scan].volumes(), windowed.scans.tr
        if not usable:
            return np.full((len(SUMMARIES), len(count)), np.nan)
        unit = tr[scan] if self.in_seconds and tr is not None else 1.0
        return np.stack([covered / usable, count, unit * total / count.clip(1), unit * longest])

    def excess(self, scan: int, tile: Tile, n_surrogates: int) -> Array:
        """``summaries`` less their mean over surrogates, with ``min_length`` as the unit of time.

        Gaps and the end of the scan cut the surrogates' intervals just as they cut the scan's.
        """
        rule, pairs = self.rules[scan], np.arange(tile.pairs.start, tile.pairs.stop)
        members = np.column_stack(pair_columns(pairs, self.windowed.n_regions))
        sums, drawn = np.zeros((2, len(SUMMARIES), len(pairs))), np.zeros((2, 1, 1))
        for draw, windowed in enumerate(self.windowed.with_surrogates(scan, n_surrogates)):
            if usable := windowed.windows[0].volumes():
                found = IntervalFinder(windowed, self.threshold, [rule], False).summaries(0, tile)
                if drawn.sum() < 2:  # All surrogates have the same gaps.
                    present = np.nan_to_num(windowed.presence(0, members, True), nan=1)
                found[:2] /= present
                found[1] *= rule.min_length / usable
                found[2:] /= rule.min_length
                sums[min(draw, 1)] += found
                drawn[min(draw, 1)] += 1
        return np.asarray(np.subtract(*sums / np.where(drawn, drawn, np.nan)))


def _interval_table(
    scans: Scans, rule: IntervalRule, pairs: Any, summary: bool, n_jobs: int | None
) -> pd.DataFrame:
    finder = rule.finder(scans, n_jobs)
    require_windows(finder.windowed)
    report_short_scans(finder.windowed)
    regions: Sequence[Hashable] = scans.regions
    if pairs is not None:
        finder = finder.only(pairs)
    if finder.windowed.columns is not None:
        regions = [regions[column] for column in finder.windowed.columns]
    columns = _summary_columns(finder) if summary else _interval_columns(finder)
    names = pd.Index(regions, tupleize_cols=False).values
    for side in ("region_a", "region_b"):
        columns[side] = names.take(columns[side])
    table = pd.DataFrame(columns, copy=False)
    table.attrs = {"settings": dict(vars(rule))}
    return table


def _interval_columns(finder: IntervalFinder) -> dict[str, Array]:
    counts: list[int] = []

    def find(scan: int, tile: Tile) -> Array:
        intervals = finder.intervals(scan, tile)
        counts.append(len(intervals))
        if len(intervals) > 100_000 or len(counts) % 64 == 0:
            what = f"The {sum(counts):,} intervals found so far"
            require_memory(_BYTES_PER_ROW * sum(counts), what, f"{_FEWER_ROWS}; or use summary.")
        return intervals.copy()  # Drops the kernel's spare room.

    found = finder.windowed.map_tiles(find)
    types = {"region_a": np.int32, "region_b": np.int32, "start": np.int64, "stop": np.int64}
    return {"scan": np.repeat(np.arange(len(found)), [sum(map(len, scan)) for scan in found])} | {
        name: np.concatenate([part[:, column] for scan in found for part in scan], dtype=dtype)
        for column, (name, dtype) in enumerate(types.items())
    }


def _summary_columns(finder: IntervalFinder) -> dict[str, Array]:
    windowed, chosen = finder.windowed, len(finder.wanted) > 0
    pairs = np.flatnonzero(finder.wanted) if chosen else np.arange(count_pairs(windowed.n_regions))
    n_scans = len(windowed.scans)
    what = f"A summary of {len(pairs):,} pairs in {n_scans:,} scans"
    require_memory(_BYTES_PER_ROW * n_scans * len(pairs), what, f"{_FEWER_ROWS}.")
    summaries = np.empty((len(SUMMARIES), n_scans, len(pairs)))

    def fill(scan: int, tile: Tile) -> None:
        places, columns = tile.among(pairs)
        summaries[:, scan, places] = finder.summaries(scan, tile)[:, columns]

    windowed.map_tiles(fill)
    first, second = pair_columns(pairs, windowed.n_regions)
    return {
        "scan": np.repeat(np.arange(n_scans), len(pairs)),
        "region_a": np.tile(first, n_scans),
        "region_b": np.tile(second, n_scans),
    } | dict(zip(SUMMARIES, summaries.reshape(len(SUMMARIES), -1), strict=True))
