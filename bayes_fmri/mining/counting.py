"""Support: counted scan by scan, or as one table of bits over all scans for the search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri._runtime.kernels import blocks, map_threads
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.data.arguments import check_choice
from bayes_fmri.data.scans import Scans
from bayes_fmri.mining.bitsets import intersect_pairs, pack, row_supports
from bayes_fmri.mining.pairs import (
    TASK_SIZE,
    GroupPairs,
    Tile,
    count_pairs,
    involved_columns,
    pair_mask,
)
from bayes_fmri.mining.settings import Length, Threshold, Thresholds, check_thresholds
from bayes_fmri.mining.windows import (
    ALL_PAIRS,
    WindowedScans,
    place_windows,
    report_short_scans,
    require_windows,
)

NO_SPANS = np.empty((0, 2), dtype=np.int64)
# A larger table of all pairs is avoided by counting first and keeping the frequent ones.
_ONE_PASS_BYTES = 2.5e9


class PairTable(NamedTuple):
    """The windows of some pairs over all scans and thresholds, as rows of bits."""

    pairs: Array  # (rows,) pair numbers, ascending
    bits: Array  # (rows, words) uint64
    spans: Array  # (64 words, 2) the time of each bit, or NO_SPANS when windows are counted
    supports: Array  # (rows,)


@dataclass(frozen=True)
class SupportRule:
    """What makes a window support a pair, and how support is measured."""

    window: Length
    step: Length
    threshold: Thresholds
    max_global_corr: float | None
    measure: str
    n_jobs: int | None

    def counter(self, scans: Scans) -> "SupportCounter":
        """Check the rule and place its windows on ``scans``."""
        thresholds, opposed = check_thresholds(self.threshold)
        check_choice("measure", self.measure, ("windows", "time"))
        windowed = place_windows(
            scans, self.window, self.step, self.max_global_corr, self.n_jobs, "window", thresholds
        )
        if opposed:
            windowed = replace(windowed, columns=np.arange(2 * scans.n_regions))
        return SupportCounter(windowed, thresholds, opposed, self.measure == "time")

    def checked_counter(self, scans: Scans) -> "SupportCounter":
        """``counter``, with a warning for scans that have no window and an error if none has."""
        counter = self.counter(scans)
        require_windows(counter.windowed)
        report_short_scans(counter.windowed)
        return counter


@dataclass(frozen=True)
class SupportCounter:
    """Counts support in whole units: windows or volumes, summed over the thresholds."""

    windowed: WindowedScans
    thresholds: tuple[Threshold, ...]
    opposed: bool  # Whether groups are anticorrelated: see ``pairs``.
    by_time: bool

    def totals(self) -> Array:
        """The most support that each scan can give."""
        most = self.windowed.counts
        if self.by_time:
            most = np.array([each.volumes() for each in self.windowed.windows])
        return most * len(self.thresholds)

    def as_support(self, units: Array) -> Array:
        """Units as they are reported: averaged over the thresholds."""
        return units if len(self.thresholds) == 1 else units / len(self.thresholds)

    def words(self, scan: int, level: int, tile: Tile, wanted: Array = ALL_PAIRS) -> Array:
        """The (blocks, pairs of the tile) bits of one scan at one threshold."""
        thresholds = self.windowed.thresholds(scan, self.thresholds[level], tile)
        return self.windowed.threshold_pairs(scan, thresholds, tile, wanted)[0]

    def units(self, scan: int, read: Callable[[int], Array]) -> Array:
        """One scan's support in each column of the words that ``read(level)`` gives."""
        windows, levels = self.windowed.windows[scan], range(len(self.thresholds))
        return reduce(np.add, (windows.support(read(level), self.by_time) for level in levels))

    def group_words(self, members: Array) -> "GroupWords":
        """A reader of the bits of the groups ``members``."""
        counter = self
        if len(members):
            columns, members = involved_columns(members)
            if self.opposed or len(columns) < self.windowed.n_regions:
                counter = replace(self, windowed=replace(self.windowed, columns=columns))
        n_regions = counter.windowed.n_regions
        within = GroupPairs.of(members, n_regions)
        pieces = counter.windowed.tiles(self.windowed.threads)
        return GroupWords(counter, members, within, pair_mask(within.pairs, n_regions), pieces)

    def group_units(self, members: Array) -> Array:
        """The support of each group in each scan; shape (scans, groups)."""
        n_scans = len(self.windowed.scans)
        require_memory(
            24 * n_scans * len(members),
            f"The support of {len(members):,} groups in {n_scans:,} scans",
            "Pass fewer groups: raise min_support or set top_k.",
        )
        if not len(members):
            return np.zeros((n_scans, 0), dtype=np.int64)
        reader = self.group_words(members)
        return np.array(map_threads(reader.units, range(n_scans), self.windowed.threads))

    def map_fractions(
        self, function: Callable[[int, Array, Array], None], members: Array, n_surrogates: int
    ) -> None:
        """Call ``function(scan, observed, expected)`` on threads, for each scan with a window.

        They are each group's share of the scan, and of its stationary surrogates (0 with none).
        With surrogates, only the part in which the group's regions have data counts, lest a gap
        pass for less excess; where there is no such part they are NaN.
        """
        reader = self.group_words(members)

        def measure(scan: int) -> None:
            units, totals = np.zeros((2, len(members)), np.int64), np.zeros((2, 1), np.int64)
            present = [np.ones(1)] * 2
            for draw, own in enumerate(reader.counter.windowed.with_surrogates(scan, n_surrogates)):
                counter = replace(self, windowed=own)
                units[min(draw, 1)] += reader._replace(counter=counter).units(0)
                totals[min(draw, 1)] += counter.totals()
                if n_surrogates and draw < 2:  # All surrogates have the same gaps.
                    present[draw] = own.presence(0, reader.members, self.by_time)
            function(scan, *map(np.divide, units / totals.clip(1), present))

        usable = np.flatnonzero(self.windowed.counts).tolist() if len(members) else []
        with one_blas_thread():
            map_threads(measure, usable, reader.counter.windowed.threads_by_scan)

    def pair_table(self, least: int) -> PairTable:
        """A table that holds at least the pairs with ``least`` support."""
        windowed = self.windowed
        n_pairs = count_pairs(windowed.n_regions)
        batches, offsets, n_words = self._layout()
        pairs, wanted = np.arange(n_pairs), ALL_PAIRS
        if 8 * n_words * n_pairs > _ONE_PASS_BYTES:
            wanted = self._pair_totals(batches) >= least
            pairs = np.flatnonzero(wanted)
        require_memory(
            8 * n_words * len(pairs),
            f"The windows of {len(pairs):,} frequent pairs",
            "Raise min_support, threshold or step.",
        )
        bits = np.zeros((len(pairs), n_words), dtype=np.uint64)

        def fill(task: tuple[slice, Tile]) -> None:
            batch, tile = task
            rows, columns = tile.among(pairs)
            for scan in range(batch.start, batch.stop):
                for level, offset in enumerate(offsets[scan]):
                    pack(self.words(scan, level, tile, wanted), columns, bits[rows], offset)

        pieces = windowed.tiles(len(batches))
        map_threads(fill, [(batch, tile) for batch in batches for tile in pieces], windowed.threads)
        spans = self._spans(offsets, n_words) if self.by_time else NO_SPANS
        parts = blocks(len(bits), 2**22 // max(n_words, 1))
        supports = map_threads(
            lambda part: row_supports(bits[part], spans), parts, windowed.threads
        )
        return PairTable(pairs, bits, spans, np.concatenate([np.empty(0, np.int64), *supports]))

    def _layout(self) -> tuple[list[slice], list[list[int]], int]:
        """Batches of scans, the first bit of each scan and threshold, and the words in a row.

        A batch begins at a whole word, so no two threads write the same one.
        """
        counts, levels = self.windowed.counts, len(self.thresholds)
        per_scan = count_pairs(self.windowed.n_regions) * levels * max(int(counts.mean()), 1)
        share = -(-len(counts) // self.windowed.threads)
        batches = blocks(len(counts), min(share, TASK_SIZE // per_scan))
        offsets, bit = [], 0
        for batch in batches:
            for count in counts[batch].tolist():
                offsets.append([bit + level * count for level in range(levels)])
                bit += levels * count
            bit += -bit % 64
        return batches, offsets, bit // 64

    def _pair_totals(self, batches: list[slice]) -> Array:
        """Every pair's support over all scans, without keeping its windows."""
        totals = np.zeros(count_pairs(self.windowed.n_regions), dtype=np.int64)

        def count(task: tuple[slice, Tile]) -> Array:
            batch, tile = task
            scans = range(batch.start, batch.stop)
            return reduce(np.add, (self.units(s, partial(self.words, s, tile=tile)) for s in scans))

        tasks = [(batch, tile) for tile in self.windowed.tiles(len(batches)) for batch in batches]
        for part in blocks(len(tasks), 4 * self.windowed.threads):
            counted = map_threads(count, tasks[part], self.windowed.threads)
            for (_, tile), units in zip(tasks[part], counted, strict=True):
                totals[tile.pairs] += units
        return totals

    def _spans(self, offsets: list[list[int]], n_words: int) -> Array:
        """Each bit's volumes, on a line where scans and thresholds follow one another."""
        spans, clock = np.zeros((64 * n_words, 2), dtype=np.int64), 0
        for scan, (length, starts) in enumerate(self.windowed.windows):
            for offset in offsets[scan]:
                spans[offset : offset + len(starts)] = clock + starts[:, None] + [0, length]
                clock += len(self.windowed.scans[scan])
        return spans


class GroupWords(NamedTuple):
    """Reads the bits of fixed groups from any scan."""

    counter: SupportCounter
    members: Array  # Numbered among the counter's columns.
    within: GroupPairs
    wanted: Array
    tiles: Sequence[Tile]

    def read(self, scan: int, level: int) -> Array:
        """The (blocks, groups) bits of one scan at one threshold."""
        parts = [self.counter.words(scan, level, tile, self.wanted) for tile in self.tiles]
        return intersect_pairs(np.hstack(parts) if len(parts) > 1 else parts[0], *self.within)

    def units(self, scan: int) -> Array:
        """The support of each group in one scan."""
        return self.counter.units(scan, partial(self.read, scan))
