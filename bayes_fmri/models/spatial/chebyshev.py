"""Functions of a sparse symmetric matrix, applied to many maps by Chebyshev iteration.

With the matrix scaled so that its spectrum lies in [-1, 1], ``T_0 x = x``, ``T_1 x = A x`` and
``T_(k+1) x = 2 A T_k x - T_(k-1) x``. One sparse product per degree serves every function at once,
and the degree that reaches a tolerance is known before the first product.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, sparse
from scipy.linalg import get_blas_funcs

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, blocks, kernel, map_threads

MAX_DEGREE = 4096
# A voxel and its six neighbours. Rows are padded to a multiple, so the inner loop is unrolled.
_STENCIL = 7
# Maps advance in blocks whose rows fill whole vector registers and cache lines.
_ROW_BYTES = 128


class Recurrence(NamedTuple):
    """``2 A`` in compressed rows, each padded with zeros to a multiple of seven entries."""

    starts: Array
    columns: Array
    weights: Array

    @classmethod
    def of(cls, matrix: Any, bound: float) -> "Recurrence":
        """Prepare a sparse matrix whose eigenvalues lie in ``[0, bound]``."""
        size = matrix.shape[0]
        doubled = sparse.csr_array(matrix * (4 / bound) - 2 * sparse.eye_array(size))
        lengths = np.diff(doubled.indptr)
        padded = np.maximum(-(-lengths // _STENCIL), 1) * _STENCIL
        starts = np.concatenate([[0], np.cumsum(padded)])
        columns = np.arange(size, dtype=np.uint32).repeat(padded)
        weights = np.zeros(len(columns))
        places = np.arange(doubled.nnz) + (starts - doubled.indptr)[:-1].repeat(lengths)
        columns[places], weights[places] = doubled.indices, doubled.data
        return cls(starts, columns, weights)

    def astype(self, dtype: Any) -> "Recurrence":
        return self._replace(weights=self.weights.astype(dtype, copy=False))


def nodes(count: int, bound: float) -> Array:
    """Chebyshev points of ``[0, bound]``, from the largest down."""
    return np.asarray(bound * np.cos(np.pi * (np.arange(count) + 0.5) / (2 * count)) ** 2)


def expand(function: Callable[[Array], Array], bound: float, tolerance: float) -> Array:
    """Coefficients, along the first axis, of a series within ``tolerance`` of ``function``.

    The error is judged against the largest value of each output, along the last axis.
    """
    count = 64
    while count <= MAX_DEGREE:
        values = function(nodes(count, bound))
        coefficients: Array = fft.dct(values, axis=0) / count
        coefficients[0] /= 2
        peak = np.abs(values).reshape(-1, values.shape[-1]).max(axis=0)
        sizes = np.abs(coefficients) / np.maximum(peak, 1e-4 * peak.max() + 1e-300)
        tails = sizes.reshape(count, -1).max(axis=1)[::-1].cumsum()[::-1]
        needed = np.count_nonzero(~(tails <= tolerance))
        if needed <= count * 7 // 8:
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
        return _products(*recurrence, _block(maps[rows]), steps)[:, : rows.stop - rows.start]

    products = np.hstack(map_threads(run, _row_blocks(maps), n_jobs))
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
    result = np.empty(maps.shape, maps.dtype)

    def run(rows: slice) -> None:
        total = _series(*recurrence, _block(maps[rows]), _block(coefficients.T[rows]))
        result[rows] = total[:, : rows.stop - rows.start].T

    map_threads(run, _row_blocks(maps), n_jobs)
    return result


def apply_mixing(recurrence: Recurrence, maps: Array, coefficients: Array) -> Array:
    """Apply a series with matrix coefficients (degree, inputs, outputs) to (sets, inputs, size)."""
    recurrence = recurrence.astype(maps.dtype)
    sets, inputs, size = maps.shape
    current = np.array(maps.reshape(-1, size).T, order="C")
    previous = np.zeros_like(current)
    total = np.zeros((coefficients.shape[2], size * sets), maps.dtype, order="F")
    gemm = get_blas_funcs("gemm", (total,))
    for degree, matrix in enumerate(coefficients.astype(maps.dtype)):
        if degree:
            _advance(*recurrence, current, previous, degree == 1)
            current, previous = previous, current
        total = gemm(1.0, matrix.T, current.reshape(-1, inputs).T, 1.0, total, overwrite_c=True)
    return np.ascontiguousarray(total.T.reshape(size, sets, -1).transpose(1, 2, 0))


def summed_squares(
    recurrence: Recurrence, maps: Array, coefficients: Array, n_jobs: int | None
) -> Array:
    """``(f(A) x) ** 2`` summed over the rows x of ``maps``, for each short series f (a column)."""

    def run(share: list[slice]) -> Array:
        total = np.zeros((maps.shape[1], coefficients.shape[1]))
        terms = np.zeros((len(coefficients), maps.shape[1], _ROW_BYTES // maps.itemsize))
        for rows in share:
            terms[0] = _block(maps[rows])
            _add_squares(*recurrence, terms, np.ascontiguousarray(coefficients.T), total)
        return total

    rows = _row_blocks(maps)
    shares = [rows[part] for part in blocks(len(rows), -(-len(rows) // 2))]
    return sum(map_threads(run, shares, n_jobs), np.zeros((maps.shape[1], coefficients.shape[1]))).T


def cross_products(recurrence: Recurrence, picked: Array, count: int) -> Array:
    """``T_k[picked, picked]`` for k below ``count``."""
    current = np.zeros((len(recurrence.starts) - 1, len(picked)))
    current[picked, np.arange(len(picked))] = 1
    previous = np.zeros_like(current)
    products = [current[picked]]
    for degree in range(1, count):
        _advance(*recurrence, current, previous, degree == 1)
        current, previous = previous, current
        products.append(current[picked])
    return np.array(products)


def _row_blocks(maps: Array) -> list[slice]:
    return blocks(len(maps), _ROW_BYTES // maps.itemsize)


def _block(maps: Array) -> Array:
    """Maps as the columns of a full-width block."""
    block = np.zeros((maps.shape[1], _ROW_BYTES // maps.itemsize), maps.dtype)
    block[:, : len(maps)] = maps.T
    return block


@kernel(fastmath=REORDER, inline="always")
def _advance_row(
    starts: Array, columns: Array, weights: Array, current: Array, previous: Array, row: int
) -> None:
    """Overwrite a row of ``previous`` with that of ``2 A current - previous``."""
    sign = weights.dtype.type(-1)
    for at in range(starts[row], starts[row + 1], _STENCIL):
        a, b, c, d = columns[at], columns[at + 1], columns[at + 2], columns[at + 3]
        e, f, g = columns[at + 4], columns[at + 5], columns[at + 6]
        wa, wb, wc, wd = weights[at], weights[at + 1], weights[at + 2], weights[at + 3]
        we, wf, wg = weights[at + 4], weights[at + 5], weights[at + 6]
        for k in range(current.shape[1]):
            previous[row, k] = (
                sign * previous[row, k]
                + (wa * current[a, k] + wb * current[b, k] + wc * current[c, k])
                + (wd * current[d, k] + we * current[e, k])
                + (wf * current[f, k] + wg * current[g, k])
            )
        sign = weights.dtype.type(1)


@kernel(fastmath=REORDER)
def _advance(
    starts: Array, columns: Array, weights: Array, current: Array, previous: Array, first: bool
) -> None:
    """Overwrite ``previous`` with the next term; on the first step it must be zero."""
    for row in range(len(current)):
        _advance_row(starts, columns, weights, current, previous, row)
        if first:
            for k in range(current.shape[1]):
                previous[row, k] /= 2


@kernel(fastmath=REORDER)
def _products(starts: Array, columns: Array, weights: Array, current: Array, steps: int) -> Array:
    """``T_k x . T_k x`` and ``T_k x . T_(k+1) x``, interleaved, for each column x."""
    products = np.zeros((2 * steps, current.shape[1]))
    previous = np.zeros_like(current)
    for step in range(steps):
        square, cross = products[2 * step], products[2 * step + 1]
        for row in range(len(current)):
            _advance_row(starts, columns, weights, current, previous, row)
            for k in range(current.shape[1]):
                square[k] += current[row, k] * current[row, k]
                cross[k] += current[row, k] * previous[row, k]
        if step == 0:
            for row in range(len(current)):
                for k in range(current.shape[1]):
                    previous[row, k] /= 2
            for k in range(len(cross)):
                cross[k] /= 2
        current, previous = previous, current
    return products


@kernel(fastmath=REORDER)
def _series(
    starts: Array, columns: Array, weights: Array, current: Array, coefficients: Array
) -> Array:
    total, previous = np.zeros_like(current), np.zeros_like(current)
    for degree in range(len(coefficients)):
        for row in range(len(current)):
            _advance_row(starts, columns, weights, current, previous, row)
            for k in range(current.shape[1]):
                total[row, k] += coefficients[degree, k] * current[row, k]
        if degree == 0:
            for row in range(len(current)):
                for k in range(current.shape[1]):
                    previous[row, k] /= 2
        current, previous = previous, current
    return total


@kernel(fastmath=REORDER)
def _add_squares(
    starts: Array, columns: Array, weights: Array, terms: Array, series: Array, total: Array
) -> None:
    """Fill ``terms`` from its first, then add each series' squares into a column of ``total``."""
    n_terms, size, width = terms.shape
    for degree in range(1, n_terms):
        for row in range(size):
            for k in range(width):
                terms[degree, row, k] = terms[degree - 2, row, k] if degree > 1 else 0.0
        _advance(starts, columns, weights, terms[degree - 1], terms[degree], degree == 1)
    flat = terms.reshape(n_terms, -1)
    rows_at_once = 32
    filtered = np.empty(rows_at_once * width)
    for first in range(0, size, rows_at_once):
        count = min(rows_at_once, size - first)
        for band in range(len(series)):
            filtered[:] = 0.0
            for degree in range(n_terms):
                weight, term = series[band, degree], flat[degree, first * width :]
                for k in range(count * width):
                    filtered[k] += weight * term[k]
            for row in range(count):
                square, values = 0.0, filtered[row * width :]
                for k in range(width):
                    square += values[k] * values[k]
                total[first + row, band] += square
