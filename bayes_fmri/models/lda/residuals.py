"""Examples less their means, scaled: the one pass over the data that fits and predictions make."""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, blocks, kernel
from bayes_fmri.models.hierarchy.batch import Examples, map_columns
from bayes_fmri.models.lda.covariance import Covariance, Metric
from bayes_fmri.models.lda.means import Means

# Beyond this many examples and features, residuals are pooled at random into this many rows.
MOST_RANK = 4096


class _Plan(NamedTuple):
    """Row ``sources[i]``, less ``means[cells[i]]``, is added to row ``targets[i]``."""

    sources: Array
    cells: Array
    targets: Array
    signs: Array
    covariates: Array
    means: Array
    slopes: Array
    scale: Array


def noise_rows(
    examples: Examples,
    rows: Array,
    means: Means,
    scale: Array,
    earlier: Covariance | None,
    n_jobs: int | None,
    metric: Metric | None = None,
    double_size: int = 2**17,
) -> Array:
    """The R of ``Covariance``, from some rows and from what an earlier covariance holds.

    It is in single precision if the examples have more than ``double_size`` values.
    """
    n_features = len(scale)
    n_kept, n_earlier = (len(earlier.loadings), earlier.n_examples) if earlier else (0, 0)
    weight = max(len(rows) + n_earlier - len(means.population), 1) ** -0.5
    n_rows = n_kept + len(rows)
    signs: Array = np.ones(len(rows))
    if min(n_rows, n_features) > MOST_RANK:
        # As ``pooled_rows``, without holding the rows.
        n_rows, signs = MOST_RANK, np.random.default_rng(0).choice([-1.0, 1.0], len(rows))
    large = (len(examples.values) + n_earlier) * n_features > double_size
    result = np.zeros((n_rows, n_features), np.float32 if large else np.float64)
    if earlier:
        rescale = np.divide(scale, earlier.scale, out=np.zeros(n_features), where=earlier.scale > 0)
        rescale *= weight * max(n_earlier - len(means.population), 1) ** 0.5
        np.multiply(earlier.residuals(), rescale, out=result[:n_kept], casting="same_kind")

    # Part of each domain's offset stays in, so that the weights avoid the directions in which a
    # new domain will differ. All told, an offset counts for no more than one example does.
    domains, positions = np.unique(examples.domains[rows], return_inverse=True)
    cells = means.cells[domains]
    offsets = cells.mean(axis=1) - means.population.mean(axis=0)
    size = np.einsum("df,df->f", offsets, offsets) @ scale**2 / (means.noise @ scale**2 or 1.0)
    share = len(domains) / np.sqrt(max(size * len(rows), 4 * len(domains) ** 2, 1))
    cells -= share * offsets[:, None]
    plan = _Plan(
        rows,
        positions * cells.shape[1] + examples.classes[rows],
        (n_kept + np.arange(len(rows))) % n_rows,
        signs,
        examples.covariates[rows],
        cells.reshape(-1, n_features),
        np.ascontiguousarray(means.slopes),
        weight * scale,
    )
    _run(examples.values, plan, result, n_jobs)
    return metric.apply(result) if metric else result


def centre_rows(
    examples: Examples,
    rows: Array,
    origins: tuple[Array, Array],
    slopes: Array,
    scale: Array,
    dtype: np.dtype[np.floating],
    n_jobs: int | None,
) -> tuple[Array, Array]:
    """Some rows about their origins, scaled, and how many values each lacks; those become zero.

    ``origins`` holds a table of shape (n_origins, n_features), and each row's place in it.
    """
    table, places = origins
    result = np.zeros((len(rows), len(scale)), dtype)
    order, signs = np.arange(len(rows)), np.ones(len(rows))
    slopes = np.ascontiguousarray(slopes)
    plan = _Plan(rows, places, order, signs, examples.covariates[rows], table, slopes, scale)
    return result, _run(examples.values, plan, result, n_jobs)


def pooled_rows(rows: Array, most: int) -> Array:
    """Sums of rows with random signs, which have the same expected products."""
    if len(rows) <= most:
        return rows
    signed = rows * np.random.default_rng(0).choice(np.array([-1, 1], rows.dtype), (len(rows), 1))
    for some in blocks(len(rows), most)[1:]:
        signed[: some.stop - some.start] += signed[some]
    return np.array(signed[:most])


def _run(values: Array, plan: _Plan, result: Array, n_jobs: int | None) -> Array:
    def run_block(array: Array, first: int, block: slice) -> Array:
        return _accumulate(array, first, plan, result, block.start, block.stop)

    return np.asarray(np.sum(map_columns(run_block, values, n_jobs), axis=0))


@kernel(fastmath=REORDER)
def _accumulate(
    values: Array, first: int, plan: _Plan, result: Array, start: int, stop: int
) -> Array:
    scale, gap = plan.scale[start:stop], np.empty(stop - start)
    n_missing = np.zeros(len(plan.sources), np.int64)
    for row in range(len(plan.sources)):
        source, mean = values[plan.sources[row], first:], plan.means[plan.cells[row], start:stop]
        for f in range(len(gap)):
            gap[f] = source[f] - mean[f]
        for p in range(len(plan.slopes)):
            slopes, covariate = plan.slopes[p, start:stop], plan.covariates[row, p]
            for f in range(len(gap)):
                gap[f] -= covariate * slopes[f]
        target, sign, missing = result[plan.targets[row], start:stop], plan.signs[row], 0
        for f in range(len(gap)):
            absent = np.isnan(gap[f])
            missing += absent & (scale[f] > 0)
            target[f] += 0.0 if absent else sign * scale[f] * gap[f]
        n_missing[row] = missing
    return n_missing
