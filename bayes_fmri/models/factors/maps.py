"""What a fit says about each voxel: its loadings' SDs, and the linear decoder that it is."""

from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.calibration.adaptation import Signature
from bayes_fmri.models.factors.model import Domain, FactorModel
from bayes_fmri.models.factors.targets import Classes

# For adapting, a number stands as three classes with its mean and variance.
_LEVELS = np.array([[-1.0], [0.0], [1.0]]) * 1.5**0.5


class LinearMaps(NamedTuple):
    """In the input's units, with a row per class or one for a number: (n_rows, n_features).

    The SDs are those of the loadings' posterior, to first order and given the rest.
    """

    weights: Array
    weights_sd: Array
    patterns: Array
    patterns_sd: Array
    intercept: Array  # (n_rows,)


def loadings_sd(model: FactorModel, s: int) -> Array:
    """Return the loadings' SDs, (n_factors, n_voxels), of space ``s``, in standardised units.

    The ascent's variances hold the factor values fixed. Three things add to them: the factor
    values are themselves read from the voxels; n rows fix a free factor's scale only to a relative
    variance of 1 / 2n; and factor k can take a copy of free factor j's loadings, with variance
    1 / n, less as j has voxels on which k is known to be zero.
    """
    space, fit = model.spaces[s], model.spaces[s].loadings
    free = np.arange(len(space.factors)) >= model.n_targets
    information = np.eye(model.n_factors)
    for other in model.spaces:
        if other.group == space.group:
            information[np.ix_(other.factors, other.factors)] += other.loadings.information
    covariance = np.linalg.inv(information[np.ix_(*[space.factors[free]] * 2)])
    standard = fit.mean[free] * np.sqrt(fit.precision)
    leverage = np.minimum(np.sum(standard * (covariance @ standard), axis=0), 0.999)
    known = np.ones(len(free))
    known[free] = np.maximum(1 - np.diag(covariance), 1e-3)

    count = np.maximum(np.diag(space.statistics.square)[free], 1)
    if stimuli := model.groups[space.group].stimuli:  # Tied rows count once.
        longest = max(domain.count for domain in model.domains if domain.space == s)
        count = np.minimum(count, max(len(stimuli), longest))
    copies = 1 / (count * (1 + (1 - fit.inclusion) @ np.square(standard).T))
    copies[free, np.arange(free.sum())] = 1 / (2 * count)
    variance = fit.variance / np.outer(known, 1 - leverage) + copies @ np.square(fit.mean[free])
    return np.asarray(np.sqrt(variance) * fit.active[:, None])


def linear_maps(model: FactorModel, domain: Domain) -> LinearMaps:
    """The prediction, or each class's log odds, as ``weights @ x + intercept``."""
    space, readout, target = model.spaces[domain.space], model.readout(domain.space), model.target
    views, (mean,) = model.views([domain], readout)
    filters = np.vstack([views.filters.common, views.filters.own[0]])
    probes, first = np.eye(len(filters) + 1, len(filters), -1), np.zeros(len(filters) + 1, int)
    evidence = target.evidence(views.likelihood(probes, first, model.known.own_variance))
    evidence = evidence * model.confidence([domain]).gain
    if isinstance(target, Classes):
        with np.errstate(divide="ignore"):
            evidence, base = evidence - evidence.mean(axis=1, keepdims=True), np.log(target.prior)
        codes = target.codes - target.codes.mean(axis=0)
    else:
        evidence = evidence[:, :1] * target.sd
        base = np.array([target.centre + target.sd * domain.level])
        codes = np.array([[1 / target.sd]])
    reading, writing = (evidence[1:] - evidence[0]).T, codes @ readout.slopes * domain.switches
    unit, variance = space.voxels.sd * domain.scale, space.loadings.variance
    spread = space.voxels.spread
    return LinearMaps(
        spread(reading @ filters / unit),
        spread(np.sqrt(reading[:, : len(variance)] ** 2 @ variance) / readout.noise / unit),
        spread(writing @ readout.loadings * unit),
        spread(np.sqrt(writing**2 @ variance) * unit),
        base + evidence[0] - reading @ filters @ mean,
    )


def signature(model: FactorModel, domain: Domain, shares: Array) -> Signature:
    """What the model expects of a domain in which any classes have these relative ``shares``."""
    voxels, target = model.spaces[domain.space].voxels, model.target
    (mean,), (code_mean,) = model.anchors([domain])
    maps, readout = linear_maps(model, domain), model.readout(domain.space)
    unit = voxels.sd * domain.scale
    effects = voxels.spread(readout.slopes * domain.switches @ readout.loadings * unit)
    centre, variance = voxels.spread(mean * unit), voxels.spread(unit**2)
    if isinstance(target, Classes):
        codes, weights, shares = (each[shares > 0] for each in (target.codes, maps.weights, shares))
    else:
        explained = np.clip(maps.weights[0] @ effects[0] / target.sd, 0.0, 0.95)
        codes, shares = _LEVELS, np.ones(len(_LEVELS))
        weights = codes * maps.weights / target.sd / (1 - explained)
    means, shares = centre + (codes - code_mean) @ effects, shares / shares.sum()
    # The loadings are shrunk already, so only what calibration took away is noise.
    lead = shares @ np.sum((means - shares @ means) * weights, axis=1)
    most = np.inf if model.merged else max(each.count for each in model.domains) * shares.max()
    return Signature(means, weights, shares, variance, lead * min(model.known.gain, 1.0), most)
