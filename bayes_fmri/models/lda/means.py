"""The class means that the decoder compares an example with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri.data.domains import Label
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.design import Component, Design, type_codes
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.protocols import MeansFit
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System


class SharedMaps(MeansFit, Protocol):
    """A fit whose means share across features."""

    @property
    def mu_variance(self) -> Array:
        """Each class mean's posterior variance, in noise variances."""

    def refit(self, statistics: CellStatistics) -> Self:
        """The maps from other statistics on the same grid."""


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
    slopes, slope_shift : ndarray of shape (n_covariates, n_features)
        New examples are adjusted by their sum: see ``MarginalFit.slope_shift``.
    noise : ndarray of shape (n_features,)
        The noise variance; zero for a feature to ignore.
    """

    population: Array
    cells: Array
    population_variance: Array
    cell_variance: Array
    slopes: Array
    slope_shift: Array
    noise: Array


@dataclass(frozen=True)
class MeansSource:
    """Fits the decoder's means: from ``spatial`` if there is one, otherwise feature by feature."""

    system: System
    spatial: SharedMaps | None
    n_jobs: int | None

    def fit(self, new_domains: Sequence[Label] = ()) -> Means:
        """The means of the system's domains, followed by the new ones."""
        new = list(new_domains)
        system = self.system.with_empty(new) if new else self.system
        # The mean of a log-normal ratio; with few features the spread is mostly ignorance.
        log_ratios = system.prior.location + np.minimum(system.prior.spread**2 / 2, 1.0)
        fit = MarginalFit.at_ratios(system, log_ratios, self.n_jobs)
        cells, spread, noise, slopes = fit.predictive([], self.n_jobs)
        population, blind = fit.population, slopes + fit.slope_shift(self.n_jobs)
        variance = fit.solution.fixed_variance[: cells.shape[1]]
        if (spatial := self.spatial) is not None:
            if spatial.statistics is not self.system.statistics:
                spatial = spatial.refit(self.system.statistics)
            cells, spread, _, slopes = spatial.predictive(new, self.n_jobs)
            population = np.nan_to_num(spatial.estimate("mu"))
            variance = np.broadcast_to(spatial.mu_variance[:, None], population.shape)
        rest = slopes, blind - slopes, noise
        if not noise.any():
            return Means(population, cells, np.ones(len(variance)), spread[..., 0], *rest)
        typical = evenly(np.flatnonzero(noise > 0), 15)
        variances = np.median(variance[:, typical], axis=1), np.median(spread[..., typical], axis=2)
        return Means(population, cells, variances[0], variances[1] - 1, *rest)

    def without(self, batch: Batch, rows: Array) -> Means:
        """The means once some rows of ``batch`` are taken out of the statistics."""
        statistics = self.system.statistics
        no_domains = np.zeros(len(statistics.domains), bool)
        left = statistics.without(CellStatistics.from_batch(batch, rows, self.n_jobs), no_domains)
        return replace(self, system=replace(self.system, statistics=left)).fit()


def separable_components(statistics: CellStatistics) -> list[Component]:
    """The usual random effects, less those of a type with one example a level: they are noise."""
    sizes, codes = statistics.cell_counts.sum(axis=1), type_codes(statistics)
    components = Design.build(statistics).components
    return [one for one in components if np.bincount(codes[one.columns], sizes).max() > 1]
