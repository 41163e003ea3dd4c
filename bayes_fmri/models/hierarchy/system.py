"""A design, its data and its prior, laid out for the elimination kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri._runtime.kernels import map_threads, shares
from bayes_fmri.data.domains import Label
from bayes_fmri.models.hierarchy.covariates import CovariateBasis, group_means
from bayes_fmri.models.hierarchy.design import Component, Design, Pattern
from bayes_fmri.models.hierarchy.elimination import Equations
from bayes_fmri.models.hierarchy.prior import FixedPrior, Prior
from bayes_fmri.models.hierarchy.protocols import THETA, Dims
from bayes_fmri.models.hierarchy.statistics import CellStatistics

_BLOCK_SIZE, _WIDEST = 2**19, 4096
_SAMPLED_FEATURES = 512


class Tails(NamedTuple):
    """Heavy tails of the random coefficients, as ``tails.py`` finds them."""

    scales: Array  # (n_random, n_features) what multiplies each one's prior SD
    shares: Array  # (n_random,) the prior probability that it is an outlier
    reach: Array  # (n_random,) the SD of its estimate over its own


@dataclass(frozen=True)
class System:
    """The Gaussian model of every feature, given its variances."""

    statistics: CellStatistics
    basis: CovariateBasis
    design: Design
    prior: Prior
    tails: Tails | None = None

    @classmethod
    def build(
        cls,
        statistics: CellStatistics,
        prior: str | FixedPrior,
        known_noise: Array | None = None,
        components: list[Component] | None = None,
    ) -> "System":
        """Lay out ``statistics`` and, for the ``"empirical"`` prior, learn it."""
        basis = statistics.basis()
        design = Design.build(statistics, len(basis.names), components)
        shape = len(design.is_correlation), design.n_fixed
        start = Prior.build(prior, statistics.pooled, shape, known_noise)
        system = cls(statistics, basis, design, start.with_correlations(design.is_correlation))
        return system.learn() if prior == "empirical" else system

    def learn(self) -> "System":
        """With the prior on the variance ratios learnt from some of the features."""
        if not self.design.components:
            return self
        pattern = self.reordered().pattern
        most = min(max(2**22 // len(pattern.rows), 32), _SAMPLED_FEATURES)
        sample = self.select(evenly(np.flatnonzero(self.prior.varying), most))
        return replace(self, prior=self.prior.learn(pattern, sample.equations))

    def reordered(self) -> "System":
        """The quickest to solve, for results that do not list the random coefficients."""
        design = self.design if self.tails else self.design.by_size
        return self if design is self.design else replace(self, design=design)

    @property
    def pattern(self) -> Pattern:
        """The design's sparsity pattern."""
        return self.design.pattern

    @property
    def known_noise(self) -> Array | None:
        """Each feature's noise variance, if it is known."""
        return self.prior.noise_squares if np.isinf(self.prior.noise_df).all() else None

    @property
    def dims(self) -> dict[str, Dims]:
        """The dimensions of each estimate."""
        dims = {"theta": THETA, "mu": THETA[1:], "tau": ("effect", "feature"), "sigma": THETA[2:]}
        if self.basis.names:
            dims["beta"] = ("covariate", "feature")
        if self.design.copies:
            dims["tau_ratio"] = ("comparison", "feature")
        if self.design.sloped:
            dims["slopes"] = ("domain", "slope", "feature")
        return dims | ({"correlation": ("pair", "feature")} if self.design.pairs else {})

    @cached_property
    def equations(self) -> Equations:
        """The kernels' view of the data and prior."""
        counts, means, squares = self.statistics.flat()
        moments, prior, matrix = self.statistics.covariates, self.prior, self.basis.matrix
        size = self.design.n_covariates
        covariate_means = np.zeros((len(counts), size, counts.shape[1]))
        products = np.zeros((size, size + 1, means.shape[1]))
        own = self.design.slopes
        slope_means = np.zeros((len(counts), len(own.names), counts.shape[1]))
        slope_scatter = np.zeros((*slope_means.shape[:2], len(own.names) + size, counts.shape[1]))
        slope_cross = np.zeros((*slope_means.shape[:2], means.shape[1]))
        if moments is not None and own.names:
            slope_means[:] = own.matrix.T @ moments.means - own.offset[:, None]
            both = np.hstack([own.matrix, matrix])
            slope_scatter[:] = both.T @ np.einsum("pa,cpqf->caqf", own.matrix, moments.scatter)
            np.matmul(own.matrix.T, moments.cross, out=slope_cross)
        if moments is not None:
            covariate_means[:] = matrix.T @ moments.means - self.basis.offset[:, None]
            scatter = moments.scatter.sum(axis=0)
            products[:, :size] = np.einsum("pa,qb,pqf->abf", matrix, matrix, scatter)
            products[:, size] = matrix.T @ moments.cross.sum(axis=0)
        return Equations(
            counts,
            means,
            squares,
            covariate_means,
            products,
            slope_means,
            slope_scatter,
            slope_cross,
            prior.centre,
            prior.fixed_precision,
            prior.noise_df - prior.used_df,
            prior.noise_squares,
            self.tails.scales if self.tails else np.empty((0, len(prior.centre))),
        )

    def fixed_weights(self, weights: Array) -> Array:
        """Rows of weights on the class means and raw slopes, as weights on all coefficients."""
        scaled = weights * np.concatenate([np.ones(self.design.n_conditions), self.basis.scale])
        return np.pad(scaled, ((0, 0), (len(self.pattern.components) - self.design.n_fixed, 0)))

    def select(self, features: slice | Array) -> "System":
        """Some features, under the prior learnt from all."""
        statistics, prior = self.statistics.select(features), self.prior.select(features)
        tails = self.tails and self.tails._replace(scales=self.tails.scales[:, features].copy())
        return replace(self, statistics=statistics, prior=prior, tails=tails)

    def variance_group_at(self, covariates: Array) -> Array:
        """The group of people that each row of raw covariates describes."""
        moments, counts = self.statistics.covariates, self.statistics.counts
        if moments is None or not self.design.variance_groups:
            return np.zeros(len(covariates), np.intp)
        groups = next(iter(self.design.variance_groups.values()))
        count, means, _ = moments.of_fullest(counts)
        gaps = covariates[:, None] - group_means(means, count, groups)
        return np.asarray((abs(gaps) @ ~moments.vary_within(counts, groups)).argmin(axis=1))

    def with_empty(self, domains: list[Label], group: int | None = None) -> "System":
        """With further domains that have no examples or outliers, in ``group`` or the largest."""
        statistics, old = self.statistics.with_empty(domains), self.design
        design = Design.build(statistics, old.n_covariates, old.components)
        groups = {}
        for index, own in old.variance_groups.items():
            of_level = np.full(
                design.sizes[index], np.bincount(own).argmax() if group is None else group
            )
            of_level[old.levels[:, index]] = own
            groups[index] = of_level[design.levels[:, index]]
        design = replace(design, variance_groups=groups, group_names=old.group_names)
        tails = self.tails
        if tails:
            tails = Tails(*(np.ones((design.sizes.sum(), *own.shape[1:])) for own in tails))
            for before, now in zip(old.positions, design.positions, strict=True):
                for known, wider in zip(self.tails or (), tails, strict=True):
                    wider[now][: before.stop - before.start] = known[before]
        return replace(self, statistics=statistics, design=design, tails=tails)

    def map_features(
        self, function: Callable[[slice], None], passes: float, n_jobs: int | None
    ) -> None:
        """Call ``function`` on blocks of features, on threads if the work is large.

        ``passes`` is roughly how often each feature is factorised; under one, they share a factor.
        Smaller blocks would suit the cache, but then threads wait on each other for the GIL.
        """
        n_entries, n_features = len(self.pattern.rows), self.statistics.n_features
        n_rows = n_entries if passes >= 1 else 2 * len(self.pattern.components)
        threads = n_jobs if n_entries * n_features * passes > 2**20 else 1
        width = min(max(_BLOCK_SIZE // n_rows, 64), int(_WIDEST / max(passes / 4, 1)))
        map_threads(function, shares(n_features, width), threads)
