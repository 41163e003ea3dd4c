"""The estimators of Rustandi (2007), and the individual and pooled baselines.

Each fits every class and feature on its own, from

    theta_s = (n_s ybar_s / sigma^2 + pull * centre) / (n_s / sigma^2 + pull)
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks, kernel, map_threads
from bayes_fmri.data.domains import Effects, Label, domain_names
from bayes_fmri.models.hierarchy.covariates import CovariateBasis
from bayes_fmri.models.hierarchy.posterior import SystemPosterior
from bayes_fmri.models.hierarchy.protocols import THETA, Axes, ContrastMoments, Dims, Predictive
from bayes_fmri.models.hierarchy.quadrature import integrate_contrast
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System

METHODS = ("peb", "direct", "individual", "pooled")
_SINGLE_EXAMPLE_VARIANCE = 0.001
_MOST_STEPS = 100_000


@dataclass(frozen=True)
class PublishedFit:
    """Estimates per class and feature.

    Attributes
    ----------
    theta : ndarray of shape (n_domains, n_conditions, n_features)
    centre, between : ndarray of shape (n_conditions, n_features)
        The population mean, and ``1 / pull``.
    noise : ndarray of shape (n_conditions, n_features), or like ``theta`` for ``"individual"``
    collapsed : ndarray of shape (n_conditions, n_features)
        Where ``"direct"`` has no local mode, so that every theta is the weighted mean.
    """

    statistics: CellStatistics
    method: str
    noise_is_known: bool
    theta: Array
    centre: Array
    between: Array
    noise: Array
    collapsed: Array

    @classmethod
    def fit(
        cls,
        statistics: CellStatistics,
        method: str,
        noise: Array | None,
        noise_is_known: bool,
        n_jobs: int | None,
    ) -> "PublishedFit":
        """Fit by ``method``. ``noise`` is the caller's variance per feature, if there is one."""
        has_several = len(statistics.effects.types) > 1 and method != "pooled"  # It ignores them.
        if has_several or statistics.covariates is not None:
            raise ValueError(
                f"method={method!r} takes one domain type and no covariates. Use method='marginal'."
            )
        if method in ("individual", "pooled"):
            return cls._baseline(statistics, method, noise)
        shape, separate = statistics.means.shape, _per_class(statistics)
        start = median_variance(statistics) if noise is None else noise + np.zeros(shape[1:])
        theta = np.empty(separate.flat()[1].shape)
        out = np.stack([start.ravel(), *np.empty((3, start.size))])
        options = method == "direct", not noise_is_known
        failures = map_threads(
            lambda block: _shrink(*separate.flat(), options, theta, out, block.start, block.stop),
            blocks(start.size, 4096),
            n_jobs,
        )
        if sum(failures):
            warnings.warn(
                f"The {method!r} iteration did not converge for {sum(failures)} features.",
                ConvergenceWarning,
                stacklevel=2,
            )
        variance, centre, between, flags = out.reshape(4, *shape[1:])
        estimates = theta.reshape(shape), centre, between, variance, flags > 0
        return cls(statistics, method, noise_is_known, *estimates)

    @classmethod
    def _baseline(
        cls, statistics: CellStatistics, method: str, noise: Array | None
    ) -> "PublishedFit":
        """Plain means and variances, of each domain or of all."""
        shape, pooled = statistics.means.shape, _per_class(statistics).pooled
        centre = np.where(pooled.count > 0, pooled.mean, np.nan).reshape(shape[1:])
        count, theta, squares = statistics.counts, statistics.means, statistics.squares
        if method == "pooled":
            count, squares = (a.reshape(shape[1:]) for a in (pooled.count, pooled.total_squares))
            theta = centre + np.zeros(shape)
        variance = np.where(count > 1, squares / np.maximum(count, 1), _SINGLE_EXAMPLE_VARIANCE)
        if noise is not None:
            variance = noise + np.zeros(variance.shape)
        theta, variance = (np.where(count > 0, a, np.nan) for a in (theta, variance))
        between = np.full(shape[1:], 0.0 if method == "pooled" else np.inf)
        estimates = theta, centre, between, variance, np.zeros(shape[1:], bool)
        return cls(statistics, method, noise is not None, *estimates)

    @property
    def basis(self) -> CovariateBasis:
        """No covariates."""
        return CovariateBasis.from_moments(None, self.statistics.counts)

    @property
    def effect_names(self) -> list[str]:
        """The one domain type."""
        return [columns[-1] for columns in self.statistics.effects.types[-1:]]

    @property
    def dims(self) -> dict[str, Dims]:
        """The dimensions of each estimate."""
        own = THETA if self.method == "individual" else THETA[1:]
        return {"theta": THETA, "mu": own, "tau": THETA[1:], "sigma": own}

    @property
    def extras(self) -> dict[str, Dims]:
        """Further estimates."""
        return {"collapsed": THETA[1:]}

    @property
    def coords(self) -> dict[str, Any]:
        """It has no dimensions of its own."""
        return {}

    def estimate(self, name: str) -> Array:
        """One of the estimates in ``dims`` or ``extras``."""
        mu = self.theta if self.method == "individual" else self.centre
        if name in ("tau", "sigma"):
            return np.asarray(np.sqrt(self.between if name == "tau" else self.noise))
        return {"theta": self.theta, "mu": mu, "collapsed": self.collapsed}[name]

    def predictive(self, new_domains: list[Label], n_jobs: int | None = None) -> Predictive:
        """Theta and sigma squared, plugged in. A new domain gets the centre."""
        if new_domains and self.method == "individual":
            raise ValueError(
                f"method='individual' has no model for the new domain "
                f"{domain_names(new_domains)[0]!r}. Add some of its examples with partial_fit, "
                "or use a hierarchical method."
            )
        mean = np.concatenate([self.theta, np.tile(self.centre, (len(new_domains), 1, 1))])
        pooled = self.statistics.pooled
        total = pooled.total_squares / np.maximum(pooled.count, 1)
        # The floor is relative to each feature's own variance, so units do not matter.
        spread = np.maximum(self.noise / np.where(total > 0, total, 1), 1e-9) + 0 * mean
        missing = np.isnan(spread)
        unusable = (missing & ~missing.all(axis=2, keepdims=True)).any(axis=1, keepdims=True)
        spread[missing | unusable] = np.inf
        return Predictive(np.nan_to_num(mean), spread, total, np.empty((0, len(total))))

    def contrast(self, weights: Array, threshold: float, n_jobs: int | None) -> ContrastMoments:
        """The posterior of a contrast of class means.

        Classes are independent, so means and variances add; the tails of a sum over several
        classes are a Student-t's on the fewest domains.
        """
        if self.method == "individual":
            raise ValueError("method='individual' has no population to take a contrast of.")
        used = np.flatnonzero(weights)
        parts = [
            integrate_contrast(
                self._system(slice(None), used[[i]]), weights[used[[i]]], threshold, n_jobs
            )
            for i in range(len(used))
        ]
        if len(parts) == 1:
            return parts[0]
        mean = np.sum([part.mean for part in parts], axis=0)
        sd = np.sqrt(np.sum([part.sd**2 for part in parts], axis=0))
        counts = self.statistics.counts[:, used]
        sizes = (counts if self.method == "pooled" else counts > 0).sum(axis=0).min(axis=0)
        df = np.maximum(sizes - {"pooled": 1, "peb": 2, "direct": 3}[self.method], 3)
        with np.errstate(divide="ignore", invalid="ignore"):
            t = (mean - threshold) / (sd * np.sqrt(1 - 2 / df))
        t = np.where((sd == 0) & (mean == threshold), -np.inf, t)
        return ContrastMoments(mean, sd, special.stdtr(df, t), special.stdtr(df, -t))

    def posterior(self, features: Array, axes: Axes, n_jobs: int | None) -> SystemPosterior:
        """The posterior under the estimator's own flat prior."""
        return SystemPosterior(self._system(features, slice(None)), axes, self.dims, n_jobs)

    def _system(self, features: slice | Array, conditions: slice | Array) -> System:
        """The model in which every separately fitted series is a feature of its own."""
        statistics = _per_class(self.statistics.select(features, conditions))
        if self.method in ("individual", "pooled"):
            moments: Any = statistics.flat()
            if self.method == "pooled":
                moments = statistics.pooled[:3]
            counts, means, squares = (array.reshape(1, 1, -1) for array in moments)
            if (counts == 0).any() and self.method == "individual":
                raise ValueError(
                    "The posterior is improper: method='individual' needs examples of every class "
                    "in every domain."
                )
            statistics = CellStatistics(
                Effects(), [()], statistics.conditions, counts, means, squares
            )
        known = (
            self.noise[..., conditions, :][..., features].ravel() if self.noise_is_known else None
        )
        system = System.build(statistics, "flat", known)
        if self.method in ("peb", "direct") and not system.design.components:
            raise ValueError(
                "The posterior is improper: a flat prior needs at least three domains."
            )
        power = 2.0 if self.method == "direct" else 1.0
        return replace(system, prior=replace(system.prior, flat_power=power))


def median_variance(statistics: CellStatistics) -> Array:
    """The median over domains of the sample variances, of shape (n_conditions, n_features)."""
    replicated = statistics.counts > 1
    if not replicated.any(axis=(0, 2)).all():
        raise ValueError(
            "This estimator is undefined with one example per domain and class: it takes sigma "
            "from the domains' sample variances. Use method='marginal' with unknown variance, "
            "or give HierarchicalNormal a known sigma."
        )
    variances = statistics.squares / np.where(replicated, statistics.counts - 1, np.nan)
    ordered = np.sort(variances, axis=0)  # NaN sorts last, and this is quicker than nanmedian.
    size = replicated.sum(axis=0, keepdims=True)
    middle = (np.take_along_axis(ordered, index, 0)[0] for index in ((size - 1) // 2, size // 2))
    return np.asarray(sum(middle) / 2)


def _per_class(statistics: CellStatistics) -> CellStatistics:
    """One condition, with every (class, feature) as a feature."""
    arrays = (
        statistics.counts + np.zeros(statistics.means.shape),
        statistics.means,
        statistics.squares,
    )
    counts, means, squares = (array.reshape(len(array), 1, -1) for array in arrays)
    one_condition = statistics.conditions[:1]
    return CellStatistics(
        statistics.effects, statistics.domains, one_condition, counts, means, squares
    )


@kernel()
def _shrink(
    counts: Array,
    means: Array,
    squares: Array,
    options: tuple[bool, bool],
    theta: Array,
    out: Array,
    start: int,
    stop: int,
) -> int:
    """Fill theta and ``out`` (noise, centre, 1 / pull, collapsed). Returns the failures."""
    direct, update_noise = options
    failures = 0
    for f in range(start, stop):
        present = np.flatnonzero(counts[:, f])
        size, noise = len(present), out[0, f]
        if size == 0:
            theta[:, f], out[:3, f], out[3, f] = np.nan, np.nan, 0.0
            continue
        count, origin = counts[:, f][present], means[present[0], f]
        mean, within = means[:, f][present] - origin, squares[:, f].sum()
        shrunk, centre, initial = mean.copy(), mean.mean(), mean.var() * size
        pulled = size > (3 if direct else 1) and not np.isnan(noise)
        between = initial / (size - (3 if direct else 1)) if pulled else np.inf
        collapsed, converged = False, False
        for _ in range(_MOST_STEPS):
            if direct and pulled and between <= 1e-12 * min(initial, noise / count.sum()):
                collapsed, between, centre = True, 0.0, (count * mean).sum() / count.sum()
            moved, residual, total = 0.0, within, 0.0
            for s in range(size):
                shrinkage = noise / (noise + count[s] * between) if pulled and noise > 0 else 0.0
                value = mean[s] + shrinkage * (centre - mean[s])
                moved, total = moved + (value - shrunk[s]) ** 2, total + value
                residual += count[s] * (mean[s] - value) ** 2
                shrunk[s] = value
            previous = noise
            if update_noise:
                noise = residual / (count.sum() + 2)
            remaining = initial
            if direct and pulled and not collapsed:
                centre, remaining = total / size, 0.0
                for s in range(size):
                    remaining += (shrunk[s] - centre) ** 2
                between = remaining / (size - 3)
            if moved <= 1e-22 * remaining and not abs(noise - previous) > 1e-11 * noise:
                converged = True
                break
        failures += not converged
        theta[:, f] = origin + centre
        for s in range(size):
            theta[present[s], f] = origin + shrunk[s]
        out[0, f], out[1, f], out[2, f], out[3, f] = noise, origin + centre, between, collapsed
    return failures
