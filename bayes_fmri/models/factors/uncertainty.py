"""Posterior SDs of the loadings, with the uncertainty that coordinate ascent leaves out."""

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.model import FactorModel


def loadings_sd(model: FactorModel, s: int) -> Array:
    """Return the SDs, (n_factors, n_voxels), of space ``s``, in standardised units.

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
