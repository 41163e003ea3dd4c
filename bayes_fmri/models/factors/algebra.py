"""Linear algebra on many small matrices and on groups of rows.

A fit inverts thousands of small matrices, and LAPACK's call would cost more than the arithmetic.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.utils.extmath import randomized_range_finder

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel

_EXACT_UP_TO = 600


@kernel(fastmath=REORDER)
def pivot(matrix: Array, k: int) -> float:
    """Take a Gauss-Jordan pivot on ``k`` in place, and return the logarithm of the pivot.

    Once a set A is done, ``[[A, B], [B', C]]`` has become ``[[-A^-1, A^-1 B], [B' A^-1, C - B' A^-1
    B]]``, and the logarithms add up to A's log determinant.
    """
    row, inverse = matrix[k], 1 / matrix[k, k]
    for i in range(len(row)):
        if i != k:
            other, factor = matrix[i], matrix[i, k] * inverse
            for j in range(len(row)):
                other[j] -= factor * row[j]
            other[k] = factor
    for j in range(len(row)):
        row[j] *= inverse
    row[k] = -inverse
    return float(-np.log(inverse))


@kernel(fastmath=REORDER)
def pivot_from(matrices: Array, first: int) -> Array:
    """Pivot each of ``matrices`` on every index from ``first``; return the log determinants."""
    logs = np.zeros(len(matrices))
    for m in range(len(matrices)):
        for k in range(first, matrices.shape[1]):
            logs[m] += pivot(matrices[m], k)
    return logs


def inverse(matrices: Array) -> Array:
    """Invert positive definite ``matrices``, (..., n, n)."""
    found = np.array(matrices, float, order="C")
    if found.size:
        pivot_from(found.reshape(-1, *found.shape[-2:]), 0)
    return -found


def sum_by(groups: Array, values: Array, n_groups: int) -> Array:
    """Add up the rows of ``values``, (n_rows, n_columns), in each group."""
    return products_by(groups, np.ones((len(groups), 1)), values, n_groups)[:, 0]


def products_by(
    groups: Array, left: Array, right: Array, n_groups: int, dtype: Any = float
) -> Array:
    """Return ``left.T @ right`` over the rows of each group, (n_groups, n_left, n_right)."""
    sums = np.zeros((n_groups, left.shape[1], right.shape[1]), dtype)
    right = np.ascontiguousarray(right, np.promote_types(right.dtype, np.float32))
    _add_products(np.ascontiguousarray(groups), np.ascontiguousarray(left, dtype), right, sums)
    return sums


@kernel(fastmath=REORDER)
def _add_products(groups: Array, left: Array, right: Array, sums: Array) -> None:
    for i in range(len(groups)):
        for k in range(left.shape[1]):
            total, weight = sums[groups[i], k], left[i, k]
            for v in range(len(total)):
                total[v] += weight * right[i, v]


def multiply_by(groups: Array, matrices: Array, rows: Array) -> Array:
    """Multiply each row by its group's matrix: ``matrices[groups[i]] @ rows[i]``."""
    out = np.empty((len(rows), matrices.shape[1]))
    if out.size:
        rows = np.ascontiguousarray(rows, matrices.dtype)
        _multiply(np.ascontiguousarray(matrices), rows, groups, out)
    return out


@kernel(unroll=True, fastmath=REORDER)
def _multiply(matrices: Array, rows: Array, groups: Array, out: Array) -> None:
    for i in range(len(rows)):
        matrix, row = matrices[groups[i]], rows[i]
        for k in range(len(matrix)):
            total = 0.0
            for v in range(len(row)):
                total += matrix[k, v] * row[v]
            out[i, k] = total


def split_by(groups: Array) -> list[Array]:
    """Return the rows of group 0, of group 1, and so on."""
    order, ends = np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups)).tolist()
    return [order[start:end] for start, end in pairwise([0, *ends])]


def distinct_rows(flags: Array) -> tuple[Array, Array]:
    """Return the distinct rows of a boolean matrix, and each row's position among them."""
    packed = np.ascontiguousarray(np.packbits(flags, axis=1))
    _, first, position = np.unique(
        packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True
    )
    return flags[first], position


def scatter_root(rows: Array) -> Array:
    """Return rows with the same scatter matrix, and no more of them than there are columns."""
    if len(rows) < rows.shape[1]:
        return np.asarray(np.linalg.qr(rows, mode="r"))
    triangle, order, rank, _ = linalg.lapack.dpstrf(rows.T @ rows)
    return np.asarray(np.triu(triangle[:rank]).take(np.argsort(order), axis=1))


def leading_directions(data: Array, most: int) -> Array:
    """Return an orthonormal basis, (n_rows, rank), of the top principal components' scores."""
    rank = min(most, *data.shape)
    if min(data.shape) > _EXACT_UP_TO:
        basis = randomized_range_finder(data, size=rank + 10, n_iter=3, random_state=0)
        return np.asarray(basis @ leading_directions(basis.T @ data, rank))
    is_tall = len(data) > data.shape[1]
    gram = data.T @ data if is_tall else data @ data.T
    # Past a small share of the eigenvectors, it is quicker to find them all.
    if 5 * rank > len(gram):
        vectors = np.linalg.eigh(gram)[1][:, -rank:]
    else:
        top = (len(gram) - rank, len(gram) - 1)
        vectors = linalg.eigh(gram, subset_by_index=top, check_finite=False)[1]
    return np.asarray(np.linalg.qr(data @ vectors[:, ::-1])[0] if is_tall else vectors)
