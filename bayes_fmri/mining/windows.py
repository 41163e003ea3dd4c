"""Where the windows of each scan lie, and which of them count."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads, thread_count
from bayes_fmri.data.scans import Scans
from bayes_fmri.mining.bitsets import intersect_pairs, pack, row_supports
from bayes_fmri.mining.correlation import (
    correlation_time,
    mean_correlations,
    median_correlation,
    whole_scan_correlations,
)
from bayes_fmri.mining.pairs import NO_MEMBER, WORTH_A_THREAD, Tile, count_pairs, tiles
from bayes_fmri.mining.settings import Length, Threshold, check_correlation, in_volumes, read_length
from bayes_fmri.mining.surrogates import Spectrum
from bayes_fmri.mining.window_pass import BLOCK, pairs_per_window, window_pass

Result = TypeVar("Result")

ALL_PAIRS = np.empty(0, dtype=bool)


class ShortScanWarning(UserWarning):
    """Some scans have no usable window, and contribute nothing.

    Examples
    --------
    >>> import warnings
    >>> from bayes_fmri.mining import group_support
    >>> scan = np.random.default_rng(0).standard_normal((60, 2))
    >>> with warnings.catch_warnings(action="ignore", category=ShortScanWarning):
    ...     group_support([scan, scan[:10]], (0, 1)).to_numpy().tolist()
    [[0.0], [nan]]
    """


class Windows(NamedTuple):
    """The usable windows of one scan."""

    length: int
    starts: Array

    def volumes(self) -> int:
        """How many volumes lie in at least one window."""
        return int(np.diff(self.starts, prepend=-self.length).clip(max=self.length).sum())

    def support(self, words: Array, by_time: bool) -> Array:
        """The windows whose bits are set in each column of ``words``, or the volumes in them."""
        if not by_time:
            return np.bitwise_count(words).sum(axis=0, dtype=np.int32)
        bits = np.zeros((words.shape[1], -(-len(self.starts) // 64)), dtype=np.uint64)
        pack(words, np.arange(len(bits)), bits, 0)
        return row_supports(bits, np.column_stack([self.starts, self.starts + self.length]))


@dataclass(frozen=True)
class WindowedScans:
    """Scans with their usable windows: the input of both miners.

    ``columns`` restricts the work to some members, which are then numbered among themselves.
    """

    scans: Scans
    placed: list[Windows]  # Before global events are left out.
    windows: list[Windows]
    max_global_corr: float | None
    correlation_times: list[float]  # Empty unless a window or a threshold needs them.
    n_jobs: int
    name: str  # What the user calls a window's length.
    columns: Array | None = None
    # Thresholds by pair, kept for the surrogates that have the same whole-scan correlations.
    shared: dict[tuple[Threshold, tuple[int, int]], Array] | None = None

    @property
    def n_regions(self) -> int:
        """The number of regions in play."""
        return self.scans.n_regions if self.columns is None else len(self.columns)

    @cached_property
    def counts(self) -> Array:
        """The number of windows in each scan."""
        return np.array([len(windows.starts) for windows in self.windows])

    @cached_property
    def threads(self) -> int:
        """``n_jobs``, or one if a pass over the windows ends sooner than threads could start."""
        work = int(self.counts.sum()) * max(count_pairs(self.n_regions), BLOCK**2)
        return self.n_jobs if work >= WORTH_A_THREAD else 1

    @property
    def threads_by_scan(self) -> int:
        """``n_jobs``, or one if a pass over one scan is too short to leave the interpreter."""
        work = self.counts.mean() * count_pairs(self.n_regions)
        return self.n_jobs if work >= WORTH_A_THREAD / 16 else 1

    def values(self, scan: int) -> Array:
        """A scan in the one array type for which the kernels are compiled."""
        values = self.scans[scan]
        if self.columns is not None:
            negated, columns = np.divmod(self.columns, self.scans.n_regions)
            values = values[:, columns] * (1.0 - 2 * negated)
        values = np.ascontiguousarray(values, np.float64)
        return values if values.flags.behaved else values.copy()

    def tiles(self, n_tasks: int) -> Sequence[Tile]:
        """Tiles of pairs, so that with ``n_tasks`` tasks for each no thread stands idle."""
        return tiles(self.n_regions, int(self.counts.max()), -(-self.threads // n_tasks))

    def map_tiles(self, function: Callable[[int, Tile], Result]) -> list[list[Result]]:
        """``function(scan, tile)`` on threads; a list over scans of lists over tiles."""
        pieces = self.tiles(len(self.scans))
        tasks = [(scan, tile) for scan in range(len(self.scans)) for tile in pieces]
        results = map_threads(lambda task: function(*task), tasks, self.threads)
        return [results[at : at + len(pieces)] for at in range(0, len(tasks), len(pieces))]

    def thresholds(self, scan: int, threshold: Threshold, tile: Tile) -> Array:
        """The correlation that a tile's pairs must reach: one for all, or each its own."""
        if not threshold.relative:
            return np.array([threshold.value])
        known, key = {} if self.shared is None else self.shared, (threshold, tile.rows)
        if key not in known:
            independent = self.windows[scan].length / self.correlation_times[scan]
            rise = np.tanh(threshold.value / np.sqrt(max(independent - 2, 1)))
            static = whole_scan_correlations(self.values(scan), self.scans.censor[scan], tile.rows)
            known[key] = (static + rise) / (1 + static * rise)  # The sum of their Fisher z.
        return known[key]

    def threshold_pairs(
        self, scan: int, thresholds: Array, tile: Tile, wanted: Array = ALL_PAIRS
    ) -> tuple[Array, Array]:
        """The ``words`` and ``defined`` of ``window_pass``."""
        length, starts = self.windows[scan]
        return window_pass(self.values(scan), starts, length, thresholds, tile.rows, wanted)

    def presence(self, scan: int, members: Array, by_time: bool) -> Array:
        """The share of a scan in which no region of a group is flat or missing; NaN for none."""
        windows, no_pairs = self.windows[scan], Tile((0, 0), slice(0))
        defined = self.threshold_pairs(scan, np.ones(1), no_pairs)[1]
        if (windows.support(defined[:, : self.n_regions], False) == len(windows.starts)).all():
            return np.ones(1)
        held = members != NO_MEMBER
        bounds = np.append(0, held.sum(axis=1).cumsum())
        words = intersect_pairs(defined, members[held].astype(np.int64), bounds)
        share = windows.support(words, by_time) / (
            windows.volumes() if by_time else len(windows.starts)
        )
        return np.where(share > 0, share, np.nan)

    def mean_correlations(self) -> Array:
        """Each pair's whole-scan r, averaged over the scans that have a window."""
        usable = np.flatnonzero(self.counts).tolist()
        return mean_correlations((self.values(scan), self.scans.censor[scan]) for scan in usable)

    def subset(self, scans: list[int]) -> "WindowedScans":
        """Some of the scans, without their metadata, for one thread."""
        lists = ("placed", "windows", "correlation_times")
        parts: Any = {n: [own[s] for s in scans] for n in lists if (own := getattr(self, n))}
        series, censor = ([own[s] for s in scans] for own in (self.scans.series, self.scans.censor))
        return replace(
            self, scans=Scans(series, None, self.scans.regions, None, censor), n_jobs=1, **parts
        )

    def with_series(self, series: Sequence[Array]) -> "WindowedScans":
        """The same windows on other series, less the global events of those."""
        other = replace(self, scans=self.scans.with_series(series), windows=self.placed)
        if self.max_global_corr is None:
            return other
        return replace(other, windows=_without_global_events(replace(other, columns=None)).windows)

    def with_surrogates(self, scan: int, count: int) -> Iterator["WindowedScans"]:
        """One scan, then ``count`` stationary Gaussian series with its spectrum and gaps."""
        values, censor = self.scans[scan], self.scans.censor[scan]
        is_whole = not censor.any() and np.isfinite(values).all()
        yield (alone := replace(self.subset([scan]), shared={} if is_whole else None))
        if count:
            spectrum = Spectrum.fit(values, censor)
            rng, columns = np.random.default_rng(spectrum.seed), None
            if self.columns is not None and self.max_global_corr is None:
                columns = self.columns % self.scans.n_regions
            for _ in range(count):
                yield alone.with_series([spectrum.draw(rng, columns)])


def place_windows(
    scans: Scans,
    window: Length,
    step: Length,
    max_global_corr: float | None,
    n_jobs: int | None,
    name: str = "window",
    thresholds: Sequence[Threshold] = (),
) -> WindowedScans:
    """Windows at 0, step, 2 step, ... that hold no censored volume and no global event."""
    if scans.n_regions < 2:
        raise ValueError(f"Correlation needs two regions, and the scans have {scans.n_regions}.")
    scans = _with_blanks_censored(scans)
    steps, times = in_volumes("step", step, scans, 1).tolist(), []
    amount, unit = read_length(window)
    if unit == "df" or any(threshold.relative for threshold in thresholds):
        times = list(map(correlation_time, scans, scans.censor))
    if unit == "df":
        lengths = list(map(partial(_length_worth, max(amount, 3)), times, scans.censor, steps))
    else:
        lengths = in_volumes(name, window, scans, 3).tolist()
    placed = []
    for censor, length, stride in zip(scans.censor, lengths, steps, strict=True):
        starts = np.arange(0, len(censor) - length + 1, stride, dtype=np.int64)
        if censor.any():
            before = np.concatenate([[0], np.cumsum(censor)])
            starts = starts[before[starts + length] == before[starts]]
        placed.append(Windows(length, starts))
    if max_global_corr is not None:
        max_global_corr = check_correlation("max_global_corr", max_global_corr)
    return _without_global_events(
        WindowedScans(scans, placed, placed, max_global_corr, times, thread_count(n_jobs), name)
    )


def _with_blanks_censored(scans: Scans) -> Scans:
    """Some tools censor a volume by writing NaN in all of its regions."""
    censor = list(scans.censor)
    for scan, values in enumerate(scans):
        if np.isnan(values[:, 0]).any():
            censor[scan] = censor[scan] | np.isnan(values).all(axis=1)
    scans = copy(scans)
    scans.censor = tuple(censor)
    return scans


def _length_worth(independent: float, time: float, censor: Array, step: int) -> int:
    """A window worth so many independent volumes, as far as a scan's length and gaps allow."""
    gaps, least = np.flatnonzero(np.r_[True, censor, True]), round(independent)
    longest, half = int(max(gaps[1:] - 1 + gaps[:-1] // -step * step)), int((~censor).sum()) // 2
    # Change shows only between two windows, so a scan without room for them gets none.
    return max(min(round(independent * time), longest, half), least * (1 + (half < least)))


def require_windows(windowed: WindowedScans) -> None:
    """Refuse scans of which none has a window."""
    if not windowed.counts.any():
        raise ValueError(f"No scan has a usable window. {_why_empty(windowed)}")


def report_short_scans(windowed: WindowedScans) -> None:
    """Warn of the scans that have no window."""
    if empty := int(np.count_nonzero(windowed.counts == 0)):
        warnings.warn(
            f"{empty} of {len(windowed.scans)} scans have no usable window and contribute nothing. "
            + _why_empty(windowed),
            ShortScanWarning,
            stacklevel=4,
        )


def _why_empty(windowed: WindowedScans) -> str:
    empty, name = np.flatnonzero(windowed.counts == 0), windowed.name
    reasons = []
    for scan in empty[:5]:
        censor, length = windowed.scans.censor[scan], windowed.windows[scan].length
        if len(censor) < length:
            reason = f"is too short: {len(censor)} volumes, shorter than the {name} of {length}"
        elif censor.any():
            reason = f"has censored volumes, or a global event, in every {name} of {length}"
        else:
            reason = "exceeds max_global_corr in every window"
        reasons.append(f"Scan {scan} {reason}.")
    return " ".join(reasons) + (f" {len(empty) - 5} more have none." if len(empty) > 5 else "")


def _without_global_events(windowed: WindowedScans) -> WindowedScans:
    """Drop windows whose median r exceeds the limit: those where over half of the pairs do."""
    if (limit := windowed.max_global_corr) is None:
        return windowed

    def count(scan: int, tile: Tile) -> tuple[Array, Array]:
        words, defined = windowed.threshold_pairs(scan, np.nextafter([limit], 2), tile)
        return pairs_per_window(words), pairs_per_window(defined)

    counted = windowed.map_tiles(count)
    kept = []
    for scan, (length, starts) in enumerate(windowed.windows):
        above = np.sum([pairs for pairs, _ in counted[scan]], axis=0)[: len(starts)]
        regions = counted[scan][0][1][: len(starts)]
        surplus = 2 * above - regions * (regions - 1) // 2
        # With exactly half above, the median is the mean of the two values around the limit.
        for window in np.flatnonzero((surplus == 0) & (above > 0)):
            values = windowed.scans[scan][starts[window] : starts[window] + length]
            surplus[window] = median_correlation(values) > limit
        kept.append(Windows(length, starts[surplus <= 0]))
    return replace(windowed, windows=kept)
