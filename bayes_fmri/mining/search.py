"""Running the group search on threads, within a limit and open to Ctrl-C."""

import heapq
import itertools
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri.data.arguments import check_choice, check_count
from bayes_fmri.mining import search_kernel
from bayes_fmri.mining.counting import PairTable, SupportCounter
from bayes_fmri.mining.pairs import NO_MEMBER, GroupPairs, group_sizes, oriented, pair_columns
from bayes_fmri.mining.search_kernel import Bounds, Candidates
from bayes_fmri.mining.settings import check_correlation, check_fraction, check_support, least_count

MAX_GROUPS = 5_000_000
DEFAULT_SUPPORT = 0.02
_SUMMARY_LENGTH = 10
_OUTPUTS = {
    "all": search_kernel.ALL,
    "closed": search_kernel.CLOSED,
    "maximal": search_kernel.MAXIMAL,
    "summary": search_kernel.CLOSED,
}
_ROUND_SECONDS = 0.25
_BUFFER = 16_384


class TooManyGroupsError(ValueError):
    """The search found more than ``max_groups`` groups.

    Examples
    --------
    >>> from bayes_fmri.mining import mine_groups
    >>> together = np.random.default_rng(0).standard_normal((60, 1)).repeat(12, axis=1)
    >>> try:
    ...     groups = mine_groups(together, max_groups=1000)
    ... except TooManyGroupsError:
    ...     groups = mine_groups(together, output="maximal")
    >>> groups["size"].tolist()
    [12]
    """


class Found(NamedTuple):
    """Groups as padded rows of column numbers, and their support in units."""

    members: Array
    units: Array


@dataclass(frozen=True)
class Query:
    """Which groups are wanted; the fields are the arguments of ``mine_groups``."""

    min_support: int | float | None = None
    min_size: int = 2
    max_size: int | None = None
    output: str = "all"
    top_k: int | None = None
    containing: Hashable | None = None
    max_static_corr: float | None = None
    max_pair_support: float | None = None
    max_groups: int = MAX_GROUPS

    def __post_init__(self) -> None:
        check_choice("output", self.output, _OUTPUTS)
        check_count("min_size", self.min_size, 2)
        check_count("max_groups", self.max_groups, 1)
        if self.min_support is not None:
            check_support(self.min_support)
        if self.max_size is not None:
            check_count("max_size", self.max_size, self.min_size)
        if self.top_k is not None:
            check_count("top_k", self.top_k, 1)
        if self.max_static_corr is not None:
            check_correlation("max_static_corr", self.max_static_corr)
        if self.max_pair_support is not None:
            check_fraction("max_pair_support", self.max_pair_support)
        if isinstance(self.containing, list | set | np.ndarray):
            raise ValueError("containing takes one region; filter the result for the others.")

    def check_reachable(self, counter: SupportCounter) -> None:
        """Refuse a query that no group could meet, however the regions were correlated."""
        total = counter.totals().sum()
        if self.least_units(counter) > total:
            unit = "volumes in windows" if counter.by_time else "windows"
            raise ValueError(
                f"min_support={self.min_support} cannot be reached: the scans have only "
                f"{total // len(counter.thresholds):,} usable {unit}. Lower it, or give a fraction."
            )

    def least_units(self, counter: SupportCounter) -> int:
        """The units of support that make a group frequent."""
        if self.min_support is None and self.top_k and self.output in ("all", "closed"):
            return 1
        support = check_support(DEFAULT_SUPPORT if self.min_support is None else self.min_support)
        if isinstance(support, int):
            return support * len(counter.thresholds)
        return least_count(support, int(counter.totals().sum()))


def find_groups(counter: SupportCounter, query: Query) -> Found:
    """The groups that ``query`` asks for, by falling support, then size, then columns."""
    windowed, scans = counter.windowed, counter.windowed.scans
    root = None if query.containing is None else int(scans.columns([query.containing])[0])
    least, total = query.least_units(counter), int(counter.totals().sum())
    table = counter.pair_table(least)
    allowed = table.supports >= least
    if query.max_pair_support is not None:
        fraction = check_fraction("max_pair_support", query.max_pair_support)
        allowed &= table.supports < least_count(fraction, total)
    if query.max_static_corr is not None:
        allowed &= ~(windowed.mean_correlations()[table.pairs] > query.max_static_corr)

    problem = _arrange(
        table, np.flatnonzero(allowed), scans.n_regions, counter.opposed, root, query
    )
    # Strong regions come last in the order. Starting with them lifts a top-k bound early.
    # Starting from no negated region leaves out each group's mirror image.
    roots = np.flatnonzero(problem.columns < scans.n_regions).tolist() if root is None else [0]
    top_k = None if query.output == "summary" else query.top_k
    search = _Search(problem, roots, least, top_k, query.max_groups)
    found = search.run(total, counter.windowed.n_jobs)
    if query.output == "summary":
        found = _summarize(found, table, windowed.n_regions, query.top_k or _SUMMARY_LENGTH)
    if counter.opposed:
        return _ranked([found._replace(members=oriented(found.members, scans.n_regions))])
    return found


def _arrange(
    table: PairTable, rows: Array, n_regions: int, opposed: bool, root: int | None, query: Query
) -> Candidates:
    """Order the regions from weak to strong, which keeps the frames short; ``root`` is first.

    If groups are to be ``opposed``, each region is followed by its negation.
    """
    copies = 1 + opposed
    first, second = pair_columns(table.pairs[rows], copies * n_regions)
    apart = second - first != n_regions
    first, second, rows = first[apart], second[apart], rows[apart]
    supports = table.supports[rows]
    strength = np.bincount(np.r_[first, second] % n_regions, np.r_[supports, supports], n_regions)
    if root is not None:
        strength[root] = -1
    columns = np.argsort(strength, kind="stable")
    columns = (columns[strength[columns] != 0, None] + n_regions * np.arange(copies)).ravel()
    rank = np.empty(copies * n_regions, dtype=np.int32)
    rank[columns] = np.arange(len(columns))
    lookup = np.full((len(columns), len(columns)), -1, dtype=np.int32)
    lookup[rank[first], rank[second]] = lookup[rank[second], rank[first]] = rows
    camps = 1 + columns // n_regions if opposed else np.full_like(columns, search_kernel.BOTH_CAMPS)
    sizes = int(query.min_size), int(query.max_size or n_regions + 1)
    output = _OUTPUTS[query.output]
    return Candidates(table.bits, table.spans, lookup, columns, camps, *sizes, output)


class _Search:
    """What the threads of one search share: the roots left, the groups found and the bounds."""

    def __init__(
        self, problem: Candidates, roots: list[int], least: int, top_k: int | None, max_groups: int
    ) -> None:
        self.problem, self.roots, self.top_k, self.max_groups = problem, roots, top_k, max_groups
        self.bounds = Bounds(least, least, problem.max_size)
        self.parts: list[Found] = []
        self.count = 0
        self.lock = threading.Lock()

    def run(self, total: int, n_jobs: int) -> Found:
        """Search in short rounds; between them the main thread can hear Ctrl-C."""
        workers = [_Worker(self, total) for _ in self.roots[:n_jobs]]
        while workers:
            busy = map_threads(_Worker.work, workers, n_jobs)
            workers = [worker for worker, more in zip(workers, busy, strict=True) if more]
        return _ranked(self.parts)

    def next_root(self) -> int | None:
        with self.lock:
            return self.roots.pop() if self.roots else None

    def add(self, found: Found) -> None:
        with self.lock:
            self.parts.append(found)
            self.count += len(found.units)
            if self.top_k is not None and self.count >= self.top_k:
                self._keep_best(self.top_k)
            if self.count > self.max_groups:
                raise TooManyGroupsError(
                    f"There are more than max_groups={self.max_groups:,} groups: n regions that "
                    "move together make 2^n. Ask for output='closed' or output='maximal', set "
                    "top_k or max_size, raise min_support or threshold, filter with "
                    "max_static_corr, max_pair_support or max_global_corr, or raise max_groups."
                )

    def _keep_best(self, top_k: int) -> None:
        members, units = _ranked(self.parts)
        self.parts, self.count = [Found(members[:top_k], units[:top_k])], top_k
        support, size = int(units[top_k - 1]), int(group_sizes(members[top_k - 1 : top_k])[0])
        # Whether a group is maximal still depends on its weakest frequent extension.
        frequent = self.bounds.frequent if self.problem.output == search_kernel.MAXIMAL else support
        self.bounds = Bounds(frequent, support, size)


class _Worker:
    """One thread's place in the search."""

    def __init__(self, search: _Search, total: int) -> None:
        self.search, self.depth = search, -1
        problem = search.problem
        self.stack = search_kernel.new_stack(len(problem.columns), problem.bits.shape[1], total)
        # NumPy sorts keys of 16 bits or fewer by radix, several times faster.
        self.member_type = np.min_scalar_type(-int(problem.columns.max(initial=0)) - 1)

    def work(self) -> bool:
        """Search for one round, and return whether there may be more to do."""
        search, deadline = self.search, time.monotonic() + _ROUND_SECONDS
        while time.monotonic() < deadline:
            if self.depth < 0:
                if (root := search.next_root()) is None:
                    return False
                self.stack.frames[0] = 0, len(search.problem.columns), root, root + 1
                self.depth = 0
            members = np.empty((_BUFFER, len(self.stack.frames)), dtype=np.int32)
            units = np.empty(_BUFFER, dtype=np.int64)
            self.depth, count, cramped = search_kernel.advance(
                search.problem, self.stack, self.depth, search.bounds, members, units
            )
            if count:
                search.add(Found(members[:count].astype(self.member_type), units[:count].copy()))
            if cramped:
                self.stack = search_kernel.grown(self.stack, self.depth)
        return True


def _ranked(parts: list[Found]) -> Found:
    """Join ``parts`` and sort by falling support, then size, then columns."""
    if not any(len(part.units) for part in parts):
        return Found(np.empty((0, 2), dtype=np.int32), np.empty(0, dtype=np.int64))
    units = np.concatenate([part.units for part in parts])
    width = max(part.members.shape[1] for part in parts)
    columns, at = np.full((width, len(units)), NO_MEMBER, dtype=parts[0].members.dtype), 0
    for members, _ in parts:
        columns[: members.shape[1], at : at + len(members)] = members.T
        at += len(members)
    sizes = (columns != NO_MEMBER).sum(axis=0, dtype=np.min_scalar_type(width))
    columns = columns[: sizes.max()]
    shortfall = (units.max() - units).astype(np.min_scalar_type(units.max()))
    order = np.lexsort((*columns[::-1], sizes, shortfall))
    return Found(columns.take(order, axis=1).T, units[order])


def _summarize(found: Found, table: PairTable, n_regions: int, length: int) -> Found:
    """Pick, in turn, the group that covers most (pair, window) cells not yet covered.

    A group's gain can only fall, so it is recomputed only when it reaches the head of the queue.
    """
    within = GroupPairs.of(found.members, n_regions)
    # Support is at least the number of windows, by either measure, so these bound the gains.
    queue = list(zip((-found.units * np.diff(within.bounds)).tolist(), itertools.count()))
    heapq.heapify(queue)
    used, places = np.unique(np.searchsorted(table.pairs, within.pairs), return_inverse=True)
    uncovered = table.bits[used]
    chosen: list[int] = []
    while queue and len(chosen) < length:
        _, group = heapq.heappop(queue)
        rows = places[within.bounds[group] : within.bounds[group + 1]]
        windows = np.bitwise_and.reduce(table.bits[used[rows]], axis=0)
        entry = (-int(np.bitwise_count(uncovered[rows] & windows).sum()), group)
        if entry[0] and queue and entry > queue[0]:
            heapq.heappush(queue, entry)
        elif entry[0]:
            chosen.append(group)
            uncovered[rows] &= ~windows
    return Found(found.members[chosen], found.units[chosen])
