"""Priors on the variances: learnt across features, flat, or fixed by the user."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.design import Pattern
from bayes_fmri.models.hierarchy.elimination import Equations, assemble, precisions
from bayes_fmri.models.hierarchy.modes import Search, climb, score
from bayes_fmri.models.hierarchy.statistics import Pooled

# The prior variance of a class mean, as a multiple of its feature's total variance.
_MEAN_VAGUENESS = 1000.0
_SHARED_PRECISION, _FLAT_PRECISION = 1e-8, 1e-20
# The SD of a log variance ratio when no other feature says anything about it, and its floor.
_WIDEST_SPREAD, _NARROWEST_SPREAD = 3.0, 0.5
# Fisher's z of a uniform correlation has an SD of 0.91.
_CORRELATION_SPREAD = 0.9


@dataclass(frozen=True)
class FixedPrior:
    """A proper prior that is set by hand, so that features share nothing.

    Parameters
    ----------
    noise_scale, noise_df : float
        ``sigma^2`` is scaled inverse chi-squared with scale ``noise_scale^2``. By default
        that is each feature's own variance within cells.
    ratio_median, ratio_spread : float
        Each ``tau^2 / sigma^2`` is log-normal with this median and this SD of its logarithm.
    mean, mean_ratio : float
        Each class mean is normal about ``mean`` with variance ``mean_ratio * sigma^2``. By
        default it is about each feature's own mean.

    Examples
    --------
    >>> FixedPrior(ratio_median=0.1).ratio_spread
    1.5
    """

    noise_scale: float | None = None
    noise_df: float = 4.0
    ratio_median: float = 0.3
    ratio_spread: float = 1.5
    mean: float | None = None
    mean_ratio: float = 100.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None and name in ("noise_scale", "mean"):
                continue
            if value is None or not np.isfinite(value) or (name != "mean" and value <= 0):
                raise ValueError(f"FixedPrior needs a finite, positive {name}, got {value}.")


@dataclass(frozen=True)
class Prior:
    """The prior of a fit.

    Attributes
    ----------
    location, spread : ndarray of shape (n_components,)
        Mean and SD of each log ratio ``log(tau^2 / sigma^2)``; the SD is infinite if flat.
    flat_power : float
        0 for a proper prior, 1 if flat in tau and 2 if flat in tau squared.
    centre, fixed_precision, noise_df, noise_squares : ndarray of shape (n_features,)
        As in ``Equations``.
    used_df : ndarray of shape (n_features,)
        Degrees of freedom that the fixed effects use up, because their prior is vague whatever
        the noise. This is REML's correction.
    noise_guess : ndarray of shape (n_features,)
        A rough noise variance, which sets the scale that samplers work on.
    varying : ndarray of shape (n_features,)
        False for a constant or wholly missing feature.
    correlations : tuple of int
        The parameters that are a correlation's z. Their prior is always proper.
    tail_df : float
        If finite, the parameters are Student t with the scale ``spread``.
    """

    location: Array
    spread: Array
    flat_power: float
    centre: Array
    fixed_precision: Array
    noise_df: Array
    noise_squares: Array
    used_df: Array
    noise_guess: Array
    varying: Array
    correlations: tuple[int, ...] = ()
    tail_df: float = np.inf

    @classmethod
    def build(
        cls,
        kind: str | FixedPrior,
        pooled: Pooled,
        shape: tuple[int, int],
        known_noise: Array | None,
    ) -> "Prior":
        """The prior for (n_components, n_fixed), before anything is learnt across features."""
        n_components, n_fixed = shape
        ones = np.ones(len(pooled.mean))
        varying = pooled.total_squares > 0
        total = np.where(varying, pooled.total_squares / np.maximum(pooled.count - 1, 1), 1.0)
        if known_noise is None:
            # The within-cell variance, drawn towards the total by one degree of freedom.
            df = np.where(pooled.within_squares > 0, pooled.count - pooled.n_cells, 0.0)
            within = np.where(df > 0, pooled.within_squares / np.maximum(df, 1), total)
            guess = within * (total / within) ** (1 / (df + 1))
        else:
            varying = (pooled.count > 0) & (known_noise > 0)
            guess = np.where(varying, known_noise, 1.0)
            total = np.where(pooled.total_squares > 0, total, 0.0) + guess
        prior = cls(
            location=np.zeros(n_components),
            spread=np.full(n_components, _WIDEST_SPREAD),
            flat_power=0.0,
            centre=pooled.mean,
            fixed_precision=guess / (_MEAN_VAGUENESS * total),
            noise_df=ones,
            noise_squares=guess,
            used_df=np.minimum(pooled.count, n_fixed) * varying,
            noise_guess=guess,
            varying=varying,
        )
        if isinstance(kind, FixedPrior):
            noise = guess if kind.noise_scale is None else kind.noise_scale**2 * ones
            prior = replace(
                prior,
                location=np.full(n_components, np.log(kind.ratio_median)),
                spread=np.full(n_components, float(kind.ratio_spread)),
                centre=pooled.mean if kind.mean is None else kind.mean * ones,
                fixed_precision=ones / kind.mean_ratio,
                noise_df=kind.noise_df * ones,
                noise_squares=kind.noise_df * noise,
                used_df=0 * ones,
                # A constant feature has no scale of its own.
                varying=varying if kind.noise_scale is None else pooled.count > 0,
            )
        elif kind == "flat":
            prior = replace(
                prior,
                spread=np.full(n_components, np.inf),
                flat_power=1.0,
                fixed_precision=_FLAT_PRECISION * ones,
                noise_df=np.where(varying, 0.0, 10.0),
                noise_squares=np.where(varying, 0.0, 10.0),
            )
        if known_noise is not None:
            return replace(prior, noise_df=np.inf * ones, noise_squares=guess)
        return prior

    @property
    def is_learnt(self) -> bool:
        """Whether it is the empirical prior."""
        return not self.flat_power and bool(self.used_df.any())

    def select(self, features: slice | Array) -> "Prior":
        """The prior of some features."""
        shared = ("location", "spread", "flat_power", "correlations", "tail_df")
        own = {name: value[features] for name, value in vars(self).items() if name not in shared}
        return replace(self, **own)

    def with_correlations(self, is_correlation: Array) -> "Prior":
        """With the parameters marked true about uniform as correlations."""
        return replace(
            self,
            location=np.where(is_correlation, 0.0, self.location),
            spread=np.where(is_correlation, _CORRELATION_SPREAD, self.spread),
            correlations=tuple(np.flatnonzero(is_correlation).tolist()),
        )

    @property
    def shared_precision(self) -> float:
        """A prior precision of the means that does for every feature: vaguer than any usual one."""
        is_common = self.flat_power or not self.used_df.any()
        return float(self.fixed_precision.min(initial=np.inf)) if is_common else _SHARED_PRECISION

    @property
    def is_narrow(self) -> bool:
        """Whether it keeps every feature's log ratios near normal about their mode."""
        return bool((self.spread < 1.1).all())

    def search(self, n_cells: int) -> Search:
        """The search for each feature's modal ratios."""
        # A large fit settles for about a tenth of a posterior SD, which saves a pass or two.
        loose = min(2e-7 * n_cells * int(self.varying.sum()) + 1e-9, 0.1)
        tolerance = 1e-13 if self.flat_power else loose
        precision = self.spread**-2 * (not self.flat_power)
        return Search(self.location, precision, 0 * precision, tolerance, 500, self.tail_df)

    def learn(self, pattern: Pattern, equations: Equations) -> "Prior":
        """Empirical Bayes for the ratios, from the equations of some varying features.

        The ratio that suits all features best estimates the mean ratio. If the features shared
        it, their scores would have the variance I of the information; a true ratio that varies
        with squared coefficient of variation v makes that I + I^2 v.
        """
        n_components, n_features = len(self.location), len(equations.centre)
        if not n_features:
            return self
        normal, fixed = assemble(pattern, equations, 0, n_features), np.full(1, _SHARED_PRECISION)
        search = Search(self.location, self.spread**-2, np.zeros(n_components), 0.1, 100)
        shared = climb(pattern, normal, search, fixed, _SHARED_PRECISION)[0]
        _, scores, information = score(pattern, normal, precisions(shared, fixed))
        mean_score, information = scores.mean(axis=1), information.mean(axis=1)
        for component, nudge in enumerate(0.01 * np.eye(n_components)):
            nudged = score(pattern, normal, precisions(shared + nudge[:, None], fixed))[1]
            curvature = (mean_score[component] - nudged[component].mean()) / 0.01
            information[component] = max(information[component], curvature + mean_score[component])
        excess = scores.var(axis=1) - information
        # The estimate of v has variance 2 / (I^2 n); it is weighed against a guess of 1 +- 1.
        weight = information**2 * (n_features - 1) / 2
        variation = np.maximum((excess * (n_features - 1) / 2 + 1) / (weight + 1), 0.0)
        log_variance = np.log1p(variation)
        borrowed = (n_features - 1) / (n_features + 3)
        spread = learnt_spread(log_variance, n_features)
        location = shared[:, 0] - borrowed * log_variance / 2
        for index in self.correlations:  # Where a variance vanishes, its correlations run wild.
            location[index] = borrowed * np.clip(shared[index, 0], -1.0, 1.0)
            spread[index] = _CORRELATION_SPREAD
        return replace(self, location=location, spread=spread)


def learnt_spread(log_variance: Array | float, n_features: int) -> Array:
    """The prior SD of a logarithm whose variance over some features was ``log_variance``."""
    borrowed = (n_features - 1) / (n_features + 3)
    own = borrowed * (log_variance + _NARROWEST_SPREAD**2)
    return np.asarray(np.sqrt(own + (1 - borrowed) * _WIDEST_SPREAD**2))
