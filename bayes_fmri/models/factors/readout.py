"""What a new row says about its factors, the target's among them."""

from dataclasses import dataclass

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.link import fit_link
from bayes_fmri.models.factors.loadings import Loadings


@dataclass
class Belief:
    """A Gaussian over the factors of some rows.

    Attributes
    ----------
    mean : ndarray, (n_rows, n_factors)
    covariance, prior_covariance : ndarray, (n_factors, n_factors)
    """

    mean: Array
    covariance: Array
    prior_covariance: Array


class Readout:
    """The best linear predictor of the factors from a row.

    Parameters
    ----------
    loadings : ndarray, (n_factors, n_voxels)
    noise : ndarray, (n_voxels,)
        Variances.
    covariance : ndarray, (n_factors, n_factors)
        The factors' prior.
    """

    def __init__(self, loadings: Array, noise: Array, covariance: Array) -> None:
        self.filters = loadings / noise
        self.information = self.filters @ loadings.T
        self.covariance = covariance
        self._precision = np.linalg.inv(covariance)
        self._posteriors: dict[bytes, Array] = {}

    @classmethod
    def expected(cls, loadings: Loadings, covariance: Array) -> "Readout":
        """Read through the mean loadings. Their uncertainty acts on a new row as extra noise."""
        return cls(loadings.mean, predictive_noise(loadings), covariance)

    def believe(self, projection: Array, code_mean: Array, switches: Array) -> Belief:
        """Infer the factors of one domain's rows.

        Parameters
        ----------
        projection : ndarray, (n_rows, n_factors)
            ``filters`` applied to the rows less the domain's mean row.
        code_mean : ndarray, (n_targets,)
            The mean target code of the rows behind that mean.
        switches : ndarray of bool, (n_factors,)
        """
        key = switches.tobytes()
        if key not in self._posteriors:
            information = self.information * np.outer(switches, switches)
            self._posteriors[key] = np.linalg.inv(self._precision + information)
        target = slice(len(code_mean))
        centre = self.covariance[:, target] @ np.linalg.solve(
            self.covariance[target, target], code_mean
        )
        linear = (projection + self.information @ (centre * switches)) * switches
        return Belief(linear @ self._posteriors[key], self._posteriors[key], self.covariance)


def predictive_noise(loadings: Loadings) -> Array:
    """Each voxel's variance around the mean loadings' prediction."""
    return np.asarray(1 / loadings.precision + loadings.variance.sum(axis=0))


def factor_covariance(moment: Array, count: float, n_targets: int) -> Array:
    """The factors' joint covariance, from the summed second moment of labelled rows."""
    n_free = len(moment) - n_targets
    link, _ = fit_link(moment, count, np.full(n_free, max(n_free, 1.0)), rounds=10)
    return link.covariance()


def shrink_means(means: Array, counts: Array, between: float) -> tuple[Array, Array]:
    """Pull each domain's ``means`` towards the population's; return them, and the population's.

    ``between`` is the variance between domains relative to that within. A domain with a count of
    zero gets the population's.
    """
    weights = counts / (1 + counts * between)
    population = weights @ means / weights.sum()
    return population + (weights * between)[:, None] * (means - population), population
