"""How much each feature is scaled before the covariance is shrunk.

Shrinking the covariance of scaled features is a ridge penalty, so a larger scale is a lighter
penalty. It goes to features that are quiet, and to those that tell the classes apart.
"""

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.lda.means import Means

# Among more than MANY features only the best few are upweighted, so folds can share the others.
MANY, _MOST_WEIGHTED = 16384, 2048
# Candidates for the weight of the F statistics. Tuning starts from the first.
F_WEIGHTS = (1.0, 0.0)
# A noise variance is drawn towards the total by this many examples, so none is near zero by luck.
_PRIOR_EXAMPLES = 4


def plain_scale(system: System) -> Array | None:
    """For many features, one over each one's SD within domains; this does not use the classes."""
    varying, statistics = system.prior.varying, system.statistics
    if np.count_nonzero(varying) <= MANY:
        return None
    counts, scale = np.broadcast_to(statistics.counts, statistics.means.shape), varying * 1.0
    for block in blocks(len(scale), max(2**16 // statistics.cell_counts.size, 64)):
        count, gaps = counts[..., block], statistics.means[..., block] - system.prior.centre[block]
        sums = count * gaps
        total = (statistics.squares[..., block] + sums * gaps).sum(axis=(0, 1))
        sizes = count.sum(axis=1)
        within = total - (sums.sum(axis=1) ** 2 / np.maximum(sizes, 1)).sum(axis=0)
        freedom = np.maximum(sizes - 1, 0).sum(axis=0)
        total = np.where(varying[block], total / np.maximum(sizes.sum(axis=0), 1), 1.0)
        share = np.where(within > 1e-9 * total, within / np.maximum(freedom, 1) / total, 1.0)
        # One imagined example has the variance of all domains together.
        scale[block] /= np.sqrt(total * share ** (freedom / (freedom + 1)))
    return scale


def feature_scale(
    means: Means, n_examples: float, plain: Array | None, f_weight: float = F_WEIGHTS[0]
) -> Array:
    """What each feature is multiplied by. The scaled noise has a mean variance of about one.

    ``f_weight`` multiplies the extra weight of features that tell the classes apart.
    """
    used = means.noise > 0
    scale = np.zeros(len(used))
    if not used.any():
        return scale
    between = between_classes(means.population, means.population_variance)[used]
    if plain is not None:
        noise = plain[used] ** -2
        relevance = 1 + f_weight * extra_weight(between * plain[used] ** 2)
    else:
        noise = means.noise[used] + between * _PRIOR_EXAMPLES / (n_examples + _PRIOR_EXAMPLES)
        relevance = 1 + f_weight * extra_weight(between / noise, len(noise))
    scale[used] = np.sqrt(relevance / (noise * relevance.mean()))
    return scale


def between_classes(population: Array, variances: Array) -> Array:
    """Each feature's variance among the class means, which count by their precision."""
    shares = 1 / variances / np.sum(1 / variances)
    return np.asarray(shares @ (population - shares @ population) ** 2)


def extra_weight(separation: Array, most: int = _MOST_WEIGHTED) -> Array:
    """Each F statistic over their mean, less what leaves ``most`` of them above zero."""
    threshold = np.partition(separation, -most - 1)[-most - 1] if len(separation) > most else 0.0
    return np.asarray(np.maximum(separation - threshold, 0) / (separation.mean() or 1.0))
