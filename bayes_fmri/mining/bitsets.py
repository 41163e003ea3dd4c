"""Kernels over sets of windows held as bits."""

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel
from bayes_fmri._runtime.lanes import lowest_bit
from bayes_fmri.mining.window_pass import BLOCK


@kernel()
def count_bits(word: np.uint64) -> int:
    """The number of set bits. The compiler knows this form, and makes it one instruction."""
    ones = np.uint64(0x0101010101010101)
    word -= word >> np.uint64(1) & ones * np.uint64(0x55)
    word = (word & ones * np.uint64(0x33)) + (word >> np.uint64(2) & ones * np.uint64(0x33))
    word = word + (word >> np.uint64(4)) & ones * np.uint64(0x0F)
    return np.int64(word * ones >> np.uint64(56))  # type: ignore[return-value]


@kernel()
def time_covered(bits: Array, row: int, spans: Array) -> int:
    """The length of the union of the ordered ``spans`` (start, stop) of a row's set bits."""
    covered = reached = 0
    for index in range(bits.shape[1]):
        word = bits[row, index]
        while word:
            window = 64 * index + lowest_bit(word)
            word &= word - np.uint64(1)
            covered += spans[window, 1] - max(spans[window, 0], reached)
            reached = spans[window, 1]
    return covered


@kernel()
def row_support(bits: Array, row: int, spans: Array) -> int:
    """A row's support: the time it covers, or its set bits if ``spans`` is empty."""
    if len(spans):
        return time_covered(bits, row, spans)
    total = 0
    for index in range(bits.shape[1]):
        total += count_bits(bits[row, index])
    return total


@kernel()
def row_supports(bits: Array, spans: Array) -> Array:
    """``row_support`` of every row."""
    supports = np.empty(len(bits), np.int64)
    for row in range(len(bits)):
        supports[row] = row_support(bits, row, spans)
    return supports


@kernel()
def pack(words: Array, columns: Array, bits: Array, offset: int) -> None:
    """Copy ``columns`` of one scan's (blocks, pairs) words to rows of ``bits``, from a bit on."""
    for row in range(len(columns)):
        for block in range(len(words)):
            word = np.uint64(words[block, columns[row]])
            place = offset + BLOCK * block
            shift = np.uint64(place & 63)
            bits[row, place >> 6] |= word << shift
            # The next word may be another thread's, or past the end, unless bits spill into it.
            if shift > BLOCK and word >> (np.uint64(64) - shift):
                bits[row, (place >> 6) + 1] |= word >> (np.uint64(64) - shift)


@kernel()
def intersect_pairs(words: Array, pairs: Array, bounds: Array) -> Array:
    """The (blocks, groups) words of groups: the AND over each group's ``pairs``."""
    shared = np.empty((len(words), len(bounds) - 1), np.uint32)
    for block in range(len(words)):
        for group in range(len(bounds) - 1):
            word = words[block, pairs[bounds[group]]]
            for place in range(bounds[group] + 1, bounds[group + 1]):
                if not word:
                    break
                word &= words[block, pairs[place]]
            shared[block, group] = word
    return shared
