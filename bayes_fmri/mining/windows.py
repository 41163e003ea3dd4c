"""Where the windows of each scan lie, and which of them count."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads, thread_count
from bayes_fmri.data.scans import Scans
from bayes_fmri.mining.correlation import median_correlation
from bayes_fmri.mining.pairs import WORTH_A_THREAD, Tile, count_pairs, tiles
from bayes_fmri.mining.settings import Length, check_correlation, in_volumes
from bayes_fmri.mining.window_pass import BLOCK, pairs_per_window, window_pass

Result = TypeVar("Result")

ALL_PAIRS = np.empty(0, dtype=bool)
# Per-scan work of one kind is kept for later folds only while all of it fits in this.
_REMEMBERED_BYTES = 1e9
_TYPICAL_WINDOWS = 1024


class ShortScanWarning(UserWarning):
    """Some scans have no usable window, and contribute nothing."""


class Windows(NamedTuple):
    """The usable windows of one scan."""

    length: int
    starts: Array

    def volumes(self) -> int:
        """How many volumes lie in at least one window."""
        return int(np.diff(self.starts, prepend=-self.length).clip(max=self.length).sum())


@dataclass(frozen=True)
class WindowedScans:
    """Scans with their usable windows: the input of both miners.

    ``columns`` restricts the work to some regions, which are then numbered among themselves.
    With ``remember``, per-scan work is kept on the scans for other subsets of them to find.
    """

    scans: Scans
    windows: list[Windows]
    n_jobs: int
    name: str  # What the user calls a window's length.
    remember: bool = False
    columns: Array | None = None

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

    def values(self, scan: int) -> Array:
        """A scan in the one array type for which the kernels are compiled."""
        values = self.scans[scan] if self.columns is None else self.scans[scan][:, self.columns]
        values = np.ascontiguousarray(values, np.float64)
        return values if values.flags.behaved else values.copy()

    def tiles(self, n_tasks: int) -> Sequence[Tile]:
        """Tiles of pairs, so that with ``n_tasks`` tasks for each no thread stands idle."""
        # Remembered work is found by its tile, so then the tiles depend on the regions alone.
        if self.remember:
            return tiles(self.n_regions, _TYPICAL_WINDOWS)
        at_least = -(-self.threads // n_tasks)
        return tiles(self.n_regions, int(self.counts.max()), at_least)

    def map_tiles(self, function: Callable[[int, Tile], Result]) -> list[list[Result]]:
        """``function(scan, tile)`` on threads; a list over scans of lists over tiles."""
        pieces = self.tiles(len(self.scans))
        tasks = [(scan, tile) for scan in range(len(self.scans)) for tile in pieces]
        results = map_threads(lambda task: function(*task), tasks, self.threads)
        return [results[at : at + len(pieces)] for at in range(0, len(tasks), len(pieces))]

    def threshold_pairs(
        self, scan: int, threshold: float, tile: Tile, wanted: Array = ALL_PAIRS
    ) -> tuple[Array, Array]:
        """The ``words`` and ``defined`` of ``window_pass``."""
        length, starts = self.windows[scan]
        return window_pass(self.values(scan), starts, length, threshold, tile.rows, wanted)

    def keeping(self, bytes_per_pair: float) -> "WindowedScans":
        """The same, remembering only if work of this size for every scan is small enough."""
        size = bytes_per_pair * count_pairs(self.n_regions) * len(self.scans)
        return replace(self, remember=False) if self.remember and size > _REMEMBERED_BYTES else self

    def once(
        self, scan: int, kind: Hashable, settings: Hashable, compute: Callable[[], Result]
    ) -> Result:
        """``compute()``, or what it gave before for this scan, its windows and ``settings``."""
        if not self.remember:
            return compute()
        length, starts = self.windows[scan]
        return self.scans.remember(scan, kind, (settings, length, starts.tobytes()), compute)


def place_windows(
    scans: Scans,
    window: Length,
    step: Length,
    max_global_corr: float | None,
    n_jobs: int | None,
    name: str = "window",
    remember: bool = False,
) -> WindowedScans:
    """Windows at 0, step, 2 step, ... that hold no censored volume and no global event."""
    if scans.n_regions < 2:
        raise ValueError(f"Correlation needs two regions, and the scans have {scans.n_regions}.")
    lengths = in_volumes(name, window, scans, 3).tolist()
    steps = in_volumes("step", step, scans, 1).tolist()
    windows = []
    for censor, length, stride in zip(scans.censor, lengths, steps, strict=True):
        starts = np.arange(0, len(censor) - length + 1, stride, dtype=np.int64)
        if censor.any():
            before = np.concatenate([[0], np.cumsum(censor)])
            starts = starts[before[starts + length] == before[starts]]
        windows.append(Windows(length, starts))
    windowed = WindowedScans(scans, windows, thread_count(n_jobs), name, remember)
    if max_global_corr is None:
        return windowed
    return _without_global_events(windowed, check_correlation("max_global_corr", max_global_corr))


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


def _without_global_events(windowed: WindowedScans, limit: float) -> WindowedScans:
    """Drop windows whose median r exceeds ``limit``: those where over half of the pairs do."""

    def count(scan: int, tile: Tile) -> tuple[Array, Array]:
        words, defined = windowed.threshold_pairs(scan, float(np.nextafter(limit, 2)), tile)
        return pairs_per_window(words), pairs_per_window(defined)

    counted = windowed.map_tiles(
        lambda scan, tile: windowed.once(
            scan, ("global", tile.rows[0]), (limit, tile.rows), lambda: count(scan, tile)
        )
    )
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


def window_bytes(windowed: WindowedScans) -> float:
    """The mean bytes that one pair's bits take in one scan."""
    return float(4 * np.ceil(windowed.counts / BLOCK).mean())
