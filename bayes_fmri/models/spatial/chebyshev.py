"""Functions of a sparse symmetric matrix, applied to many maps by Chebyshev iteration.

With the matrix scaled so that its spectrum lies in [-1, 1], ``T_0 x = x``, ``T_1 x = A x`` and
``T_(k+1) x = 2 A T_k x - T_(k-1) x``. One sparse product per degree serves every function at once,
and the degree that reaches a tolerance is known before the first product.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, sparse
from scipy.linalg import get_blas_funcs

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, blocks, kernel, map_threads
from bayes_fmri._runtime.lanes import LINE_BYTES, load_line, splat_line, store

MAX_DEGREE = 4096
_DOUBLES = LINE_BYTES // 8


class Recurrence(NamedTuple):
    """``2 A`` in compressed rows. It multiplies blocks of maps whose rows fill one cache line."""

    starts: Array
    columns: Array
    weights: Array

    @classmethod
    def of(cls, matrix: Any, bound: float) -> "Recurrence":
        """Prepare a sparse matrix whose eigenvalues lie in ``[0, bound]``."""
        doubled = sparse.csr_array(matrix * (4 / bound) - 2 * sparse.eye_array(matrix.shape[0]))
        return cls(
            doubled.indptr.astype(np.uint64), doubled.indices.astype(np.uint32), doubled.data
        )

    def astype(self, dtype: Any) -> "Recurrence":
        return self._replace(weights=self.weights.astype(dtype, copy=False))


def nodes(count: int, bound: float) -> Array:
    """Chebyshev points of ``[0, bound]``, from the largest down."""
    return np.asarray(bound * np.cos(np.pi * (np.arange(count) + 0.5) / (2 * count)) ** 2)


def expand(function: Callable[[Array], Array], bound: float, tolerance: float) -> Array:
    """Coefficients, along the first axis, of a series within ``tolerance`` of ``function``.

    The error is judged against the largest value of each output, along the last axis. An output
    that needs fewer terms than the rest ends in zeros.
    """
    count = 64
    while count <= MAX_DEGREE:
        values = function(nodes(count, bound))
        coefficients: Array = fft.dct(values, axis=0) / count
        coefficients[0] /= 2
        peak = np.abs(values).reshape(-1, values.shape[-1]).max(axis=0)
        sizes = np.abs(coefficients) / np.maximum(peak, 1e-4 * peak.max() + 1e-300)
        sizes = sizes.reshape(count, -1, sizes.shape[-1]).max(axis=1)
        spare = sizes[::-1].cumsum(axis=0)[::-1] <= tolerance
        needed = np.count_nonzero(~spare.all(axis=1))
        if needed <= count * 7 // 8:
            np.moveaxis(coefficients, -1, 1)[spare] = 0
            return coefficients[: max(needed, 1)]
        count *= 2
    raise RuntimeError(
        f"The spatial solver did not converge to {tolerance:g} in {MAX_DEGREE} iterations: the "
        "prior's range is too long for this graph. Check it for a few nodes with far heavier "
        "edges, or far more of them, than the rest."
    )


def quadrature(recurrence: Recurrence, maps: Array, steps: int, n_jobs: int | None) -> Array:
    """Weights on ``nodes(2 * steps)`` that give ``x' f(A) x`` for each row x of ``maps``.

    Exact for polynomials of degree below ``2 * steps``. Returns shape (2 * steps, n_maps).
    """

    def run(rows: slice) -> Array:
        block = _block(maps[rows].astype(float, copy=False))
        found = _products(recurrence, block, _aligned(block.shape, float), steps)
        return found[:, : rows.stop - rows.start]

    products = np.hstack(map_threads(run, blocks(len(maps), _DOUBLES), n_jobs))
    # T_2k = 2 T_k T_k - T_0 and T_(2k+1) = 2 T_k T_(k+1) - T_1: two moments for each product.
    moments = 2 * products - np.tile(products[:2], (steps, 1))
    weights: Array = fft.dct(moments, type=3, axis=0) / (2 * steps)
    return weights


def apply_each(
    recurrence: Recurrence, maps: Array, coefficients: Array, n_jobs: int | None
) -> Array:
    """Apply to each row of ``maps`` the series in its column of ``coefficients``."""
    recurrence = recurrence.astype(maps.dtype)
    coefficients = np.broadcast_to(coefficients, (len(coefficients), len(maps))).astype(maps.dtype)
    # A block stops with its longest series, so those of like length go together.
    lengths = len(coefficients) - (coefficients[::-1] == 0).cumprod(axis=0).sum(axis=0)
    order, result = np.argsort(-lengths, kind="stable"), np.empty(maps.shape, maps.dtype)

    def run(part: slice) -> None:
        rows = order[part]
        series = _block(coefficients[: lengths[rows[0]], rows].T)
        block = _block(maps[rows])
        total = _series(recurrence, block, series, *_aligned((2, *block.shape), block.dtype))
        result[rows] = total[:, : len(rows)].T

    map_threads(run, blocks(len(maps), LINE_BYTES // maps.itemsize), n_jobs)
    return result


def apply_mixing(recurrence: Recurrence, maps: Array, coefficients: Array) -> Array:
    """Apply a series with matrix coefficients (degree, inputs, outputs) to (sets, inputs, size)."""
    sets, inputs, size = maps.shape
    lanes = LINE_BYTES // maps.itemsize
    padding = (0, 0), (0, -inputs % (lanes // gcd(sets, lanes))), (0, 0)
    maps, coefficients = np.pad(maps, padding), np.pad(coefficients.astype(maps.dtype), padding)
    total = np.zeros((coefficients.shape[2], size * sets), maps.dtype, order="F")
    gemm = get_blas_funcs("gemm", (total,))
    terms = _terms(recurrence.astype(maps.dtype), _block(maps.reshape(-1, size)))
    for matrix, term in zip(coefficients, terms, strict=False):
        total = gemm(1.0, matrix.T, term.reshape(size * sets, -1).T, 1.0, total, overwrite_c=True)
    return np.ascontiguousarray(total.T.reshape(size, sets, -1).transpose(1, 2, 0))


def summed_squares(
    recurrence: Recurrence, maps: Array, coefficients: Array, n_jobs: int | None
) -> Array:
    """``(f(A) x) ** 2`` summed over the rows x of ``maps``, for each short series f (a column)."""

    def run(share: list[slice]) -> Array:
        total = np.zeros((maps.shape[1], coefficients.shape[1]))
        terms = _aligned((len(coefficients), maps.shape[1], _DOUBLES), float)
        for rows in share:
            terms[0] = _block(maps[rows].astype(float, copy=False))
            _add_squares(recurrence, terms, np.ascontiguousarray(coefficients.T), total)
        return total

    rows = blocks(len(maps), _DOUBLES)
    shares = [rows[part] for part in blocks(len(rows), -(-len(rows) // 2))]
    return sum(map_threads(run, shares, n_jobs), np.zeros((maps.shape[1], coefficients.shape[1]))).T


def cross_products(recurrence: Recurrence, picked: Array, count: int) -> Array:
    """``T_k[picked, picked]`` for k below ``count``."""
    impulses = picked[:, None] == np.arange(len(recurrence.starts) - 1)
    terms = islice(_terms(recurrence, _block(impulses.astype(float))), count)
    return np.array([term[picked, : len(picked)] for term in terms])


def _terms(recurrence: Recurrence, current: Array) -> Iterator[Array]:
    """``T_k x`` for the columns x of a block. Each is overwritten by the next but one."""
    previous, factor = _aligned(current.shape, current.dtype), 0.5
    while True:
        yield current
        _advance(recurrence, current, previous, previous, factor)
        current, previous, factor = previous, current, 1.0


def _block(maps: Array) -> Array:
    """Maps as columns, with empty ones added so that each row fills whole cache lines."""
    width = len(maps) + -len(maps) % (LINE_BYTES // maps.itemsize)
    block = _aligned((maps.shape[1], width), maps.dtype)
    block[:, : len(maps)] = maps.T
    return block


def _aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros that start on a cache line."""
    size = prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + LINE_BYTES, np.uint8)
    start = -int(memory.ctypes.data) % LINE_BYTES
    return np.asarray(memory[start : start + size].view(dtype).reshape(shape))


@kernel(inline="always")
def _product(recurrence: Recurrence, block: Array, row: int, first: int) -> Any:
    """One line of ``2 A block``: that of ``row`` which begins at column ``first``."""
    total = splat_line(block, 0)
    for at in range(recurrence.starts[row], recurrence.starts[row + 1]):
        line = load_line(block, recurrence.columns[at] * block.shape[1] + first)
        total = total + splat_line(block, recurrence.weights[at]) * line
    return total


@kernel()
def _advance(
    recurrence: Recurrence, current: Array, previous: Array, following: Array, factor: float
) -> None:
    """Set ``following``, which may be ``previous``, to ``factor * 2 A current - previous``."""
    size, width = current.shape
    for row in range(size):
        for first in range(0, width, LINE_BYTES // current.itemsize):
            line = splat_line(current, factor) * _product(recurrence, current, row, first)
            store(following, row * width + first, line - load_line(previous, row * width + first))


@kernel()
def _products(recurrence: Recurrence, current: Array, previous: Array, steps: int) -> Array:
    """``T_k x . T_k x`` and ``T_k x . T_(k+1) x``, interleaved, for each column x."""
    size, width = current.shape
    products = np.empty((2 * steps, width))
    for step in range(steps):
        factor = splat_line(current, 1.0 if step else 0.5)
        square = cross = splat_line(current, 0)
        for row in range(size):
            own = load_line(current, row * width)
            line = factor * _product(recurrence, current, row, 0) - load_line(previous, row * width)
            store(previous, row * width, line)
            square, cross = square + own * own, cross + own * line
        store(products, 2 * step * width, square)
        store(products, (2 * step + 1) * width, cross)
        current, previous = previous, current
    return products


@kernel()
def _series(
    recurrence: Recurrence, maps: Array, coefficients: Array, ahead: Array, further: Array
) -> Array:
    """Clenshaw's recurrence, in two arrays of zeros like ``maps``."""
    size, width = maps.shape
    for degree in range(len(coefficients) - 1, -1, -1):
        factor = splat_line(maps, 1.0 if degree else 0.5)
        coefficient = load_line(coefficients, degree * width)
        for row in range(size):
            own = coefficient * load_line(maps, row * width) - load_line(further, row * width)
            store(further, row * width, own + factor * _product(recurrence, ahead, row, 0))
        ahead, further = further, ahead
    return ahead


@kernel(fastmath=REORDER)
def _add_squares(recurrence: Recurrence, terms: Array, series: Array, total: Array) -> None:
    """Fill ``terms`` from its first, then add each series' squares into a column of ``total``."""
    n_terms, size, width = terms.shape
    terms[1] = 0
    for degree in range(1, n_terms):
        previous, factor = (terms[degree - 2], 1.0) if degree > 1 else (terms[1], 0.5)
        _advance(recurrence, terms[degree - 1], previous, terms[degree], factor)
    squares = np.empty((len(series), width))
    for row in range(size):
        for band in range(len(series)):
            line = splat_line(terms, 0)
            for degree in range(n_terms):
                term = load_line(terms, (degree * size + row) * width)
                line = line + splat_line(terms, series[band, degree]) * term
            store(squares, band * width, line * line)
        for band in range(len(series)):
            added = 0.0
            for lane in range(_DOUBLES):
                added += squares[band, lane]
            total[row, band] += added
