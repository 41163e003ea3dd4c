"""The class means that the decoder compares an example with."""

from dataclasses import dataclass

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.units import evenly

# A noise variance is drawn towards the total by this many examples, so none is near zero by luck.
_PRIOR_EXAMPLES = 4


@dataclass(frozen=True)
class Means:
    """Cell means fitted with one set of variance ratios for all features.

    With correlated noise each feature helps to cancel the noise of the others, which works only
    if all of them weigh the examples alike.

    Attributes
    ----------
    population : ndarray of shape (n_conditions, n_features)
    cells : ndarray of shape (n_domains, n_conditions, n_features)
    population_variance : ndarray of shape (n_conditions,)
    cell_variance : ndarray of shape (n_domains, n_conditions)
        Posterior variances of the means, in noise variances.
    slopes : ndarray of shape (n_covariates, n_features)
    noise : ndarray of shape (n_features,)
        The noise variance; zero for a feature to ignore.
    """

    population: Array
    cells: Array
    population_variance: Array
    cell_variance: Array
    slopes: Array
    noise: Array

    @classmethod
    def fit(cls, system: System, n_jobs: int | None) -> "Means":
        """Solve ``system`` at the centre of its prior."""
        fit = MarginalFit.at_ratios(system, system.prior.location[:, None], n_jobs)
        cells, spread, noise, slopes = fit.predictive([], n_jobs)
        n_conditions = cells.shape[1]
        typical = evenly(np.flatnonzero(noise > 0), 15) if noise.any() else [0]
        return cls(
            fit.solution.fixed[:n_conditions],
            cells,
            np.median(fit.solution.fixed_variance[:n_conditions, typical], axis=1),
            np.median(spread[..., typical], axis=2) - 1,
            slopes,
            noise,
        )

    def patterns(self) -> Array:
        """The population's class means about their average."""
        return np.asarray(self.population - self.population.mean(axis=0))

    def feature_scale(self, n_examples: float) -> Array:
        """What each feature is multiplied by: more if it is quiet or tells the classes apart.

        Shrinking the covariance of scaled features is a ridge penalty, so this lightens the
        penalty on the features with a large F statistic. The scaled noise has mean variance one.
        """
        used = self.noise > 0
        scale = np.zeros(len(used))
        if not used.any():
            return scale
        shares = 1 / self.population_variance
        shares /= shares.sum()
        between = (shares @ (self.population - shares @ self.population) ** 2)[used]
        noise = self.noise[used] + between * _PRIOR_EXAMPLES / (n_examples + _PRIOR_EXAMPLES)
        separation = between / noise
        relevance = 1 + separation / (separation.mean() or 1.0)
        scale[used] = np.sqrt(relevance / (noise * relevance.mean()))
        return scale
