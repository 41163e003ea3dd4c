"""Naive Bayes log densities of examples under a predictive distribution."""

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.data.features import refuse_infinity
from bayes_fmri.models.hierarchy.batch import group_rows, map_columns
from bayes_fmri.models.hierarchy.protocols import Predictive


def class_log_densities(
    values: Array,
    domains: Array,
    covariates: Array,
    predictive: Predictive,
    n_jobs: int | None,
    units: Array,
) -> Array:
    """Log densities of shape (n_examples, n_conditions), up to a constant per example.

    ``domains`` holds each example's row of ``predictive``, and ``units`` what each row's values
    are divided by. Missing values are left out.
    """
    groups = (*group_rows(domains, len(predictive.mean)), 1 / units)

    def score_block(array: Array, first: int, block: slice) -> Array:
        return _score(array, first, groups, covariates, predictive, block.start, block.stop)

    scores = np.sum(map_columns(score_block, values, n_jobs), axis=0)
    if not np.isfinite(scores).all():
        refuse_infinity(values)
        raise ValueError("The input has values too far from the training data to score.")
    return np.asarray(scores)


@kernel(fastmath=REORDER)
def _score(
    values: Array,
    first: int,
    groups: tuple[Array, Array, Array],
    covariates: Array,
    predictive: Predictive,
    start: int,
    stop: int,
) -> Array:
    order, starts, rescale = groups
    n_conditions, width = predictive.mean.shape[1], stop - start
    noise = predictive.noise[start:stop]
    scores = np.zeros((len(values), n_conditions))
    precision, log_spread = np.empty((n_conditions, width)), np.empty((n_conditions, width))
    log_det, example = np.empty(n_conditions), np.empty(width)
    for domain in range(len(starts) - 1):
        if starts[domain] == starts[domain + 1]:
            continue
        for c in range(n_conditions):
            spread = predictive.spread[domain, c, start:stop]
            for f in range(width):
                precision[c, f] = 1.0 / (noise[f] * spread[f]) if noise[f] > 0 else 0.0
            product, log_det[c] = 1.0, 0.0
            for f in range(width):
                product *= spread[f] if precision[c, f] > 0 else 1.0
                if not 1e-150 < product < 1e150:  # One logarithm serves many features.
                    log_det[c] += np.log(product)
                    product = 1.0
            log_det[c] += np.log(product)
        have_logs = False
        for row in order[starts[domain] : starts[domain + 1]]:
            source, missing = values[row, first:], False
            for f in range(width):
                example[f] = source[f] * rescale[domain]
                missing |= np.isnan(source[f])
            for p in range(covariates.shape[1]):
                slopes = predictive.slopes[p, start:stop]
                for f in range(width):
                    example[f] -= covariates[row, p] * slopes[f]
            if missing and not have_logs:
                have_logs = True
                for c in range(n_conditions):
                    for f in range(width):
                        own = predictive.spread[domain, c, start + f]
                        log_spread[c, f] = np.log(own) if precision[c, f] > 0 else 0.0
            for c in range(n_conditions):
                mean, total = predictive.mean[domain, c, start:stop], 0.0
                if missing:
                    for f in range(width):
                        term = (example[f] - mean[f]) ** 2 * precision[c, f] + log_spread[c, f]
                        total += 0.0 if np.isnan(example[f]) else term
                else:
                    for f in range(width):
                        total += (example[f] - mean[f]) ** 2 * precision[c, f]
                    total += log_det[c]
                scores[row, c] = -0.5 * total
    return scores
