"""Kernels for per-cell counts, means and sums of squares. NaN is a missing value.

Sums run in float64 about a value of the cell, so a large baseline costs no precision and a constant
has exactly no spread.
"""

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel


@kernel(fastmath={"contract"})
def complete_moments(
    values: Array, first: int, groups: tuple[Array, Array], out: tuple[Array, Array], span: slice
) -> bool:
    """Write the means and squares of the features in ``span``, from ``values[:, first:]``.

    Gives up, and returns False, at the first cell with a value that is missing or too large.
    """
    (order, starts), (means, squares), width = groups, out, span.stop - span.start
    shift, total, total_square = np.zeros(width), np.zeros(width), np.zeros(width)
    for cell in range(len(starts) - 1):
        start, stop, finite = starts[cell], starts[cell + 1], True
        origin = values[order[start] if stop > start else 0, first:]
        for f in range(width):
            shift[f] = origin[f] if stop > start else 0.0
        # Four rows a pass. The first row adds nothing, so it fills up the last four.
        for at in range(start + 1, stop, 4):
            a = values[order[at], first:]
            b = values[order[at + 1 if at + 1 < stop else start], first:]
            c = values[order[at + 2 if at + 2 < stop else start], first:]
            d = values[order[at + 3 if at + 3 < stop else start], first:]
            for f in range(width):
                p, q, r, s = a[f] - shift[f], b[f] - shift[f], c[f] - shift[f], d[f] - shift[f]
                total[f] += (p + q) + (r + s)
                total_square[f] += (p * p + q * q) + (r * r + s * s)
        mean, square = means[cell, span.start :], squares[cell, span.start :]
        share = 1 / max(stop - start, 1)
        for f in range(width):
            step = total[f] * share
            mean[f], square[f] = shift[f] + step, max(total_square[f] - step * total[f], 0.0)
            finite &= np.isfinite(total_square[f] + shift[f])
            total[f], total_square[f] = 0.0, 0.0
        if not finite:
            return False
    return True


@kernel(fastmath={"contract"})
def weighted_moments(
    values: Array,
    first: int,
    groups: tuple[Array, Array],
    out: tuple[Array, Array],
    span: slice,
    weights: Array | None,
) -> tuple[Array, bool]:
    """The same with missing values, or ``weights`` for the span. Returns (counts, all finite)."""
    (order, starts), (means, squares), width = groups, out, span.stop - span.start
    shift, total, total_square = np.empty(width), np.empty(width), np.empty(width)
    counts, finite = np.zeros((len(means), width)), True
    for cell in range(len(means)):
        count = counts[cell]
        for f in range(width):
            shift[f], total[f], total_square[f] = np.nan, 0.0, 0.0
        for row in order[starts[cell] : starts[cell + 1]]:
            example = values[row, first:]
            for f in range(width):
                present = not np.isnan(example[f])
                shift[f] = example[f] if np.isnan(shift[f]) else shift[f]
                step = example[f] - shift[f] if present else 0.0
                weight = (1.0 if weights is None else weights[row, f]) if present else 0.0
                total[f] += weight * step
                total_square[f] += weight * step * step
                count[f] += weight
        mean, square = means[cell, span.start :], squares[cell, span.start :]
        for f in range(width):
            step = total[f] / count[f] if count[f] > 0 else 0.0
            mean[f] = shift[f] + step if count[f] > 0 else 0.0
            square[f] = max(total_square[f] - step * total[f], 0.0)
            finite &= np.isfinite(total_square[f])
    return counts, finite


@kernel()
def add_moments(
    counts: Array,
    means: Array,
    squares: Array,
    cells: Array,
    more: tuple[Array, Array, Array],
    sign: float,
) -> None:
    """Add (``sign`` 1) or remove (-1) the moments ``more`` to the rows ``cells``, in place."""
    more_counts, more_means, more_squares = more
    is_shared, is_more_shared = counts.shape[1] == 1, more_counts.shape[1] == 1
    for source, cell in enumerate(cells):
        shared, more_shared = counts[cell, 0], more_counts[source, 0]
        if is_more_shared and more_shared == 0:
            continue
        for f in range(means.shape[1]):
            count = shared if is_shared else counts[cell, f]
            added = sign * (more_shared if is_more_shared else more_counts[source, f])
            share, gap = added / (count + added), more_means[source, f] - means[cell, f]
            square = squares[cell, f] + sign * more_squares[source, f] + count * share * gap * gap
            means[cell, f] = means[cell, f] + share * gap if count + added > 0 else 0.0
            squares[cell, f] = max(square, 0.0) if count + added > 0 else 0.0
        for f in range(counts.shape[1]):
            counts[cell, f] += sign * (more_shared if is_more_shared else more_counts[source, f])


@kernel()
def pool_moments(counts: Array, means: Array, squares: Array) -> Array:
    """Pool cells per feature. Rows: count, mean, total squares, within squares, cells present."""
    pooled = np.zeros((5, means.shape[1]))
    for cell in range(len(means)):
        shared = counts[cell, 0]
        for f in range(means.shape[1]):
            added, count = shared if counts.shape[1] == 1 else counts[cell, f], pooled[0, f]
            share = added / (count + added) if added > 0 else 0.0
            gap, square = means[cell, f] - pooled[1, f], squares[cell, f]
            pooled[0, f] += added
            pooled[1, f] += share * gap
            pooled[2, f] += square + count * share * gap * gap
            pooled[3, f] += square
            pooled[4, f] += added > 0
    return pooled
