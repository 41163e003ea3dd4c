"""Slow, dense twins of the factor model's closed forms."""

import numpy as np
from scipy import linalg, special, stats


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


def left_out_density(trials, prior, draw, rows):
    """log p(values of ``rows`` | all other values, other units' scores, other domains' offsets).

    One dense Gaussian over the offsets, the scores and the values, given the codes.
    """
    n_targets, (n_units, n_free) = trials.codes.shape[1], draw["scores"].shape
    offsets = draw["mu"] + prior.tau * draw["offset_standardized"].T
    n_domains, n_voxels = offsets.shape
    between = np.kron(np.eye(n_domains) - 1 / n_domains, np.diag(prior.tau**2))
    between += np.kron(np.ones((n_domains, n_domains)), np.diag(prior.width**2))
    weights = draw["relative_weights"][0]
    given = np.linalg.inv(np.eye(n_free) + weights.T @ weights)
    spreads = [given if labelled else np.eye(n_free) for labelled in trials.labelled]
    centre = np.r_[np.tile(prior.centre, n_domains), (trials.whitened @ weights @ given).ravel()]
    maps = [
        np.hstack(
            [
                np.kron(np.eye(n_domains)[d], np.eye(n_voxels)),
                np.kron(np.eye(n_units)[unit], draw["loadings"][n_targets:].T * on),
            ]
        )
        for d, unit, on in zip(trials.domain, trials.unit, trials.switches, strict=True)
    ]
    maps = np.vstack([np.eye(len(centre)), *maps])
    covariance = maps @ linalg.block_diag(between, *spreads) @ maps.T
    covariance += np.diag(np.r_[0 * centre, np.tile(draw["sigma"] ** 2, len(trials.unit))])
    values = trials.values - trials.codes @ draw["loadings"][:n_targets]
    gaps = np.r_[offsets.ravel(), draw["scores"].ravel(), values.ravel()] - maps @ centre
    hidden = np.r_[
        np.repeat(np.isin(range(n_domains), trials.domain[rows]), n_voxels),
        np.repeat(np.isin(range(n_units), trials.unit[rows]), n_free),
    ]
    with_them = ~np.r_[hidden, np.isnan(values).ravel()]
    without = with_them & ~np.r_[hidden, np.repeat(np.isin(range(len(values)), rows), n_voxels)]
    densities = [
        stats.multivariate_normal(cov=covariance[np.ix_(seen, seen)]).logpdf(gaps[seen])
        for seen in (with_them, without)
    ]
    return densities[0] - densities[1]


def student_t_densities(trials, prior, draw, by_person):
    """Each person's or trial's log density, on a grid over two voxels' offsets and one factor."""
    offsets = draw["mu"] + prior.tau * draw["offset_standardized"].T
    steps, scores = np.linspace(-3, 3, 41)[:, None], np.linspace(-6, 6, 49)
    weight, (effect, loadings) = draw["relative_weights"].item(), draw["loadings"]
    chances = -(scores**2 + (trials.whitened - weight * scores) ** 2) / 2
    chances, found = special.log_softmax(chances, axis=1), []
    for d in range(len(offsets)):
        others, grid = np.delete(offsets, d, axis=0), offsets[d] + steps
        between = prior.width**2 - prior.tau**2 / len(offsets)
        doubt = 1 / (1 / between + len(others) / prior.tau**2)
        mean = doubt * (prior.centre / between + others.sum(axis=0) / prior.tau**2)
        log_prior = stats.norm.logpdf(grid, mean, np.sqrt(doubt + prior.tau**2))
        rows = np.flatnonzero(trials.domain == d)
        gaps = (trials.values - trials.codes * effect)[rows, None] - grid  # (row, offset, voxel)
        noise = stats.t(draw["nu"], scale=draw["sigma"])
        each = noise.logpdf(gaps[:, :, None] - scores[:, None] * loadings)
        each = each[:, :, None, :, 0] + each[:, None, :, :, 1] + chances[rows, None, None]
        each = special.logsumexp(each, axis=3)  # (row, first voxel's offset, second's)
        drawn = noise.logpdf(gaps - draw["scores"][rows, None] * loadings)
        rest = [log_prior] if by_person else log_prior + drawn.sum(axis=0) - drawn
        for before, own in zip(rest, [each.sum(axis=0)] if by_person else each, strict=True):
            before = special.log_softmax(before, axis=0)
            found.append(special.logsumexp(before[:, :1] + before[:, 1] + own))
    return np.array(found)
