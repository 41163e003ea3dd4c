"""Depth-first search for groups, as a kernel that can pause and resume.

A frame of the stack belongs to a group. It has an entry for each region that extends the group
frequently, holding the windows of that extension. Entries before the cursor have had their turn:
they are never added again, but they show whether a group is closed or maximal.
"""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel
from bayes_fmri.mining.bitsets import count_bits, row_support, time_covered
from bayes_fmri.mining.pairs import NO_MEMBER

ALL, CLOSED, MAXIMAL = range(3)
BEGIN, END, CURSOR, LAST = range(4)
BOTH_CAMPS = 3
# Words of bits to combine before handing control back: a few tens of milliseconds.
_WORK = 50_000_000


class Candidates(NamedTuple):
    """What is searched. Regions are numbered in the order of the search."""

    bits: Array  # (table rows, words)
    spans: Array
    rows: Array  # (regions, regions) each pair's row of bits, or -1 if it cannot be in a group
    columns: Array  # (regions,) each region's column in the scans
    camps: Array  # (regions,) 1 or 2 if a group needs one of each, and otherwise BOTH_CAMPS
    min_size: int
    max_size: int
    output: int


class Stack(NamedTuple):
    """The state of one thread's search."""

    bits: Array  # (entries, words)
    regions: Array  # (entries,)
    supports: Array  # (entries,)
    frames: Array  # (depths, 4): entries [BEGIN, END), of which [CURSOR, LAST) await their turn


class Bounds(NamedTuple):
    """What a group must reach. The last two rise as a top-k search goes on."""

    frequent: int  # the support of a frequent group
    support: int  # the support worth reporting
    size: int  # the greatest size worth reporting at exactly that support


@kernel()
def advance(
    problem: Candidates, stack: Stack, depth: int, bounds: Bounds, members: Array, supports: Array
) -> tuple[int, int, bool]:
    """Search on from ``depth``, writing groups to ``members`` and ``supports``.

    Returns the new depth (-1 when done), the groups written, and whether the stack must grow.
    """
    table, spans, rows = problem.bits, problem.spans, problem.rows
    bits, regions, held, frames = stack
    found = work = 0
    while depth >= 0 and found < len(supports) and work < _WORK:
        begin, end, entry = frames[depth, BEGIN], frames[depth, END], frames[depth, CURSOR]
        if entry == frames[depth, LAST]:
            depth -= 1
            continue
        if 2 * end - begin >= len(regions) or depth + 2 > len(frames):
            return depth, found, True
        frames[depth, CURSOR] += 1
        size, support, region = depth + 1, held[entry], regions[entry]
        beaten = support < bounds.support or (support == bounds.support and size > bounds.size)
        if beaten or size + end - entry - 1 < problem.min_size:
            continue

        top = untried = end
        closed = True
        first = entry if problem.output == ALL else begin
        for other in range(first, end if size < problem.max_size else first):
            if other == entry:
                untried = top
            row = rows[region, regions[other]]
            if row < 0:
                continue
            shared = 0
            for index in range(bits.shape[1]):
                word = bits[entry, index] & bits[other, index] & table[row, index]
                bits[top, index] = word
                shared += count_bits(word)
            if len(spans):
                shared = time_covered(bits, top, spans)
            work += bits.shape[1] + 16 + (shared if len(spans) else 0)
            if shared >= bounds.frequent:
                regions[top], held[top] = regions[other], shared
                closed &= shared < support
                top += 1
        work += 64

        wanted = top == end if problem.output == MAXIMAL else closed or problem.output == ALL
        camps = 0
        for place in range(size):
            camps |= problem.camps[regions[frames[place, CURSOR] - 1]]
        if wanted and size >= problem.min_size and camps == BOTH_CAMPS:
            _write_group(problem.columns, regions, frames, size, members, found)
            supports[found] = support
            found += 1
        for other in range(untried, top if camps != BOTH_CAMPS else untried):
            camps |= problem.camps[regions[other]]
        if untried < top and camps == BOTH_CAMPS:
            depth += 1
            frames[depth, BEGIN], frames[depth, END] = end, top
            frames[depth, CURSOR], frames[depth, LAST] = untried, top
            # The shortcuts argue from larger groups, so they need room below max_size.
            if problem.output != ALL and size + top - untried < problem.max_size:
                _narrow(problem, stack, depth, entry, bounds.frequent)
    return depth, found, False


@kernel()
def _write_group(
    columns: Array, regions: Array, frames: Array, size: int, members: Array, row: int
) -> None:
    """Write the current group's columns in ascending order."""
    for place in range(size):
        column = columns[regions[frames[place, CURSOR] - 1]]
        while place > 0 and members[row, place - 1] > column:
            members[row, place] = members[row, place - 1]
            place -= 1
        members[row, place] = column
    for place in range(size, members.shape[1]):
        members[row, place] = NO_MEMBER


@kernel()
def _narrow(problem: Candidates, stack: Stack, depth: int, parent: int, frequent: int) -> None:
    """Skip the branches of a new frame that can hold no closed, or no maximal, group."""
    frame = stack.frames[depth]
    untried = frame[CURSOR]
    for entry in range(frame[BEGIN], frame[END]):
        if stack.supports[entry] == stack.supports[parent] and _costs_nothing(
            problem, stack, entry, untried, frame[END], parent
        ):
            # Only groups with this region can be closed; if it had its turn, they were found.
            frame[LAST] = untried if entry < untried else untried + 1
            _swap(stack, max(entry, untried), untried)
            return
    if problem.output == MAXIMAL and _frequent_together(
        problem, stack, untried, frame[END], frequent
    ):
        frame[LAST] = untried + 1


@kernel()
def _costs_nothing(
    problem: Candidates, stack: Stack, entry: int, untried: int, end: int, parent: int
) -> bool:
    """Whether adding ``entry`` keeps every window of every group below this frame.

    Keeping the parent's windows is not enough, as it would be for itemsets: the region must also
    correlate with each other candidate wherever that one extends the group.
    """
    bits = stack.bits
    for index in range(bits.shape[1]):
        if bits[entry, index] != bits[parent, index]:
            return False
    for other in range(untried, end):
        if other == entry:
            continue
        row = problem.rows[stack.regions[entry], stack.regions[other]]
        if row < 0:
            return False
        for index in range(bits.shape[1]):
            if bits[other, index] & ~problem.bits[row, index]:
                return False
    return True


@kernel()
def _frequent_together(
    problem: Candidates, stack: Stack, untried: int, end: int, frequent: int
) -> bool:
    """Whether the group with all its candidates is frequent. Entry ``end`` is scratch."""
    bits = stack.bits
    for index in range(bits.shape[1]):
        bits[end, index] = bits[untried, index]
    for entry in range(untried + 1, end):
        for other in range(untried, entry):
            row = problem.rows[stack.regions[entry], stack.regions[other]]
            if row < 0:
                return False
            for index in range(bits.shape[1]):
                bits[end, index] &= bits[entry, index] & problem.bits[row, index]
        if row_support(bits, end, problem.spans) < frequent:
            return False
    return True


@kernel()
def _swap(stack: Stack, first: int, second: int) -> None:
    bits, regions, supports, _ = stack
    regions[first], regions[second] = regions[second], regions[first]
    supports[first], supports[second] = supports[second], supports[first]
    for index in range(bits.shape[1]):
        bits[first, index], bits[second, index] = bits[second, index], bits[first, index]


def new_stack(n_regions: int, n_words: int, total: int) -> Stack:
    """A stack whose first frame holds every region alone, supported by every window."""
    stack = Stack(
        np.empty((4 * n_regions, n_words), dtype=np.uint64),
        np.arange(4 * n_regions),
        np.full(4 * n_regions, total),
        np.zeros((12, 4), dtype=np.int64),
    )
    stack.bits[:n_regions] = ~np.uint64(0)
    return stack


def grown(stack: Stack, depth: int) -> Stack:
    """``stack`` with twice the frames if it is out of those, or else twice the entries."""
    if depth + 2 > len(stack.frames):
        return stack._replace(frames=np.concatenate([stack.frames] * 2))
    bits, regions, supports = (np.concatenate([part] * 2) for part in stack[:3])
    return Stack(bits, regions, supports, stack.frames)
