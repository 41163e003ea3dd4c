"""Slow, dense twins of the factor model's closed forms."""

import numpy as np
from scipy import special, stats


def loadings_bound(loadings, rows, factors, n_targets):
    """A block's evidence lower bound, term by term, for known ``factors`` and centred ``rows``.

    Each loading's two conditional means are recovered from the mixture's mean.
    """
    prior, dof = loadings.prior, len(rows) - 1
    shape = prior.noise_shape + dof / 2
    total = -np.log(rows.shape[1] + 1) * loadings.active[n_targets:].sum()
    for v, precision in enumerate(loadings.precision):
        rate = shape / precision
        log_precision = special.digamma(shape) - np.log(rate)
        total += stats.gamma(shape, scale=1 / rate).entropy()
        total += prior.noise_shape * np.log(prior.noise_rate[v]) - special.gammaln(
            prior.noise_shape
        )
        total += (prior.noise_shape - 1) * log_precision - prior.noise_rate[v] * precision
        squares = np.sum((rows[:, v] - factors @ loadings.mean[:, v]) ** 2)
        squares += 1e-5 * np.sum(rows[:, v] ** 2)
        total += dof / 2 * (log_precision - np.log(2 * np.pi)) - precision * squares / 2
        for k in np.flatnonzero(loadings.active):
            n = np.sum(factors[:, k] ** 2)
            chance = np.array([1 - loadings.inclusion[k, v], loadings.inclusion[k, v]])
            widths = np.array([prior.spike[k], prior.slab[k]])
            variances = 1 / (n + 1 / widths)
            means = variances * loadings.mean[k, v] / (chance @ variances)
            second = precision * means**2 + variances
            total -= n / 2 * (chance @ second - precision * loadings.mean[k, v] ** 2)
            total -= chance @ (second / widths - 1 - np.log(variances / widths)) / 2
            total -= special.rel_entr(chance, [1 - prior.density[k], prior.density[k]]).sum()
    return total


def condition(loadings, noise, covariance, rows):
    """The factors' mean and covariance given ``rows``, through the voxels' full covariance."""
    gain = np.linalg.solve(
        loadings.T @ covariance @ loadings + np.diag(noise), loadings.T @ covariance
    )
    return rows @ gain, covariance - covariance @ loadings @ gain


def tied_log_density(loadings, noise, weights, target_noise, codes, rows):
    """Sum one dense Gaussian density per stimulus, over its code and the domains that saw it.

    ``rows[d]`` is (n_stimuli, n_voxels), NaN for stimuli that domain d did not see.
    """
    stacked = np.vstack([weights, np.eye(weights.shape[1])])
    factors = stacked @ stacked.T
    factors[: len(weights), : len(weights)] += target_noise
    # A stimulus without a label has no target term, and its free factors have their prior.
    unlabelled = np.diag(np.arange(len(factors)) >= len(weights)).astype(float)
    maps = np.hstack([np.eye(len(factors), len(weights)), *loadings])
    noises = np.diag(np.concatenate([np.zeros(len(weights)), *noise]))
    total = 0.0
    for values in np.hstack([codes, *rows]):
        seen = ~np.isnan(values)
        covariance = maps.T @ (factors if seen[0] else unlabelled) @ maps + noises
        total += stats.multivariate_normal(cov=covariance[np.ix_(seen, seen)]).logpdf(values[seen])
    return total
