"""The hierarchical normal model: group maps, and eight schools."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.domains import Effects, match_domains
from bayes_fmri.data.features import feature_names, select_features
from bayes_fmri.data.groupings import Target
from bayes_fmri.data.labels import check_row_order, given_columns, index_columns
from bayes_fmri.data.roles import PLACES, named, role_of
from bayes_fmri.models.estimators import sampling
from bayes_fmri.models.estimators.base import HierarchicalModel
from bayes_fmri.models.estimators.contrasts import Contrasts
from bayes_fmri.models.estimators.fitting import fitting, unfitted
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.covariates import spanning
from bayes_fmri.models.hierarchy.design import Component
from bayes_fmri.models.hierarchy.formula import Formula
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.marginal_means import FixedTerms
from bayes_fmri.models.hierarchy.population import Estimand
from bayes_fmri.models.hierarchy.prior import FixedPrior
from bayes_fmri.models.hierarchy.protocols import MeansFit
from bayes_fmri.models.hierarchy.quadrature import is_settled
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.terms import choose_components

if TYPE_CHECKING:
    import xarray as xr


class HierarchicalNormal(HierarchicalModel):
    """Each domain's mean, and the population's, for one feature or a map of them.

    ``y ~ N(theta[domain], sigma^2)`` and ``theta ~ N(mu, tau^2)``, with a tau per domain type.

    Parameters
    ----------
    formula : str, optional
        The terms in lme4's notation, such as ``"group * rating + (1 + rating | subject)"``.
        ``effects`` and ``covariates`` are short for it. Without random terms, the design chooses
        them: see ``formula_``.
    method, variance, prior, effects, covariates, spatial, n_jobs
        As for ``HierarchicalGNB``.

    Attributes
    ----------
    theta_ : xarray.DataArray with dims (domain, feature)
    mu_, tau_, sigma_ : xarray.DataArray with dims (feature,)
        None of them has a ``feature`` dim when ``y`` is one-dimensional. ``tau_`` has a dim
        ``effect`` when there are several domain types. With standard errors, ``sigma_`` is that
        of an example of average precision.
    beta_, variance_shares_ : xarray.DataArray
    formula_ : str
    statistics_ : CellStatistics

    Examples
    --------
    >>> rng, subject = np.random.default_rng(0), np.repeat(np.arange(20), 10)
    >>> table = {"subject": subject, "rating": rng.normal(size=200)}
    >>> maps = rng.normal(size=(200, 50)) + np.outer(table["rating"], np.arange(50) < 3)
    >>> model = HierarchicalNormal(formula="rating + (1 + rating | subject)").fit(maps, table)
    >>> np.flatnonzero(model.contrast("rating")["discovery"]).tolist()
    [0, 1, 2]
    """

    formula: str | None = None
    _keeps_rows = True

    def __init__(
        self,
        method: str = "marginal",
        *,
        formula: str | None = None,
        variance: str = "auto",
        prior: str | FixedPrior = "empirical",
        effects: str | None = None,
        covariates: str | Sequence[str] | None = None,
        spatial: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.method = method
        self.formula = formula
        self.variance = variance
        self.prior = prior
        self.effects = effects
        self.covariates = covariates
        self.spatial = spatial
        self.n_jobs = n_jobs

    @property
    def theta_sd_(self) -> "xr.DataArray":
        """The posterior SD of ``theta_``, given the variances."""
        return self._population("theta_sd")

    @property
    def mu_sd_(self) -> "xr.DataArray":
        """The SD of ``mu_`` given the variances: under a flat prior, REML's standard error."""
        return self._population("mu_sd")

    @property
    def beta_sd_(self) -> "xr.DataArray":
        """The same for ``beta_``."""
        return self._population("beta_sd", "covariates")

    @property
    def slopes_(self) -> "xr.DataArray":
        """Each domain's deviation from ``beta_``, with dims (domain, slope, feature)."""
        return self._estimate("slopes", "random slopes")

    @property
    def correlation_(self) -> "xr.DataArray":
        """The correlations between random effects, with dims (pair, feature)."""
        return self._estimate("correlation", "correlated random effects")

    @property
    def tau_ratio_(self) -> "xr.DataArray":
        """Each later group's SD between people over the first's, which is ``tau_``."""
        check_is_fitted(self)
        return self._of_units_._estimate("tau_ratio", "groups of people among its terms")

    def fit(self, y: Any, domains: Any = None, sigma: Any = None) -> Self:
        """Fit by the fast path.

        Parameters
        ----------
        y : array-like of shape (n_examples,) or (n_examples, n_features)
            NaN marks a missing value. A pandas index may carry the domains.
        domains : array-like of shape (n_examples,) or DataFrame, optional
        sigma : float, or array-like of shape (n_examples,) or like ``y``, optional
            Known standard errors.
        """
        with fitting(self, afresh=True):
            statistics = self._summarize(self._read(y, domains, sigma, reset=True))
            self._start(statistics, has_features=np.ndim(y) > 1)
        return self

    def partial_fit(self, y: Any, domains: Any = None, sigma: Any = None) -> Self:
        """Add examples without the earlier ones. A repeated batch is skipped with a warning."""
        if not self.__sklearn_is_fitted__():
            return self.fit(y, domains, sigma)
        with fitting(self, afresh=False):
            if statistics := self._merge_batch(self._read(y, domains, sigma, reset=False)):
                self._fit_statistics(statistics)
        return self

    def summarize(self, y: Any, domains: Any = None, sigma: Any = None) -> CellStatistics:
        """Reduce examples to statistics for ``CellStatistics.merge`` and ``fit_statistics``."""
        model = unfitted(self)
        return model._summarize(model._read(y, domains, sigma, reset=True))

    def fit_statistics(self, statistics: CellStatistics) -> Self:
        """Fit from merged statistics, for data that do not fit in memory together."""
        with fitting(self, afresh=True):
            self._describe(statistics)
            if len(statistics.conditions) > 1:
                raise ValueError("These statistics have classes; fit them with a classifier.")
            self._start(statistics, has_features=True)
        return self

    def predict(self, domains: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The mean of each listed domain, known or new, at the listed covariates.

        Returns an array of shape (n_listed,) or (n_listed, n_features) and, with ``return_std``,
        the SD of a further example from there.
        """
        check_is_fitted(self)
        columns = domains.values() if isinstance(domains, Mapping) else [domains]
        size = max(len(column) if np.ndim(column) else 1 for column in columns)
        batch = self._read_labels(np.empty((size, 0)), None, domains, reset=False)
        rows, new = self._locate(batch)
        fit, moments = self.means_fit_, self.statistics_.covariates
        covariates = self._standard_covariates(batch)
        units = np.concatenate([self.domain_units_, np.ones(len(new))])[rows, None]
        if isinstance(fit, MarginalFit) and moments:
            mean, sd = fit.at_covariates(new, rows, batch.covariates_for(moments.keys), self.n_jobs)
        else:
            fit = fit if self.spatial is None else self.spatial_.adapted
            predictive = fit.predictive(new, self.n_jobs)
            mean = predictive.mean[rows, 0] + covariates @ predictive.slopes
            spread = np.where(predictive.noise > 0, predictive.spread[rows, 0], 0.0)
            sd = np.sqrt(spread * predictive.noise)
        shape = (size, *self._axes().shape(("feature",)))
        is_known = self.statistics_.pooled.count > 0
        if self.spatial is None and fit.statistics.counts.shape[2] > 1:
            weights = np.column_stack([np.ones(size), covariates])
            is_known = FixedTerms(fit.statistics, fit.basis).estimable(weights)
        units = np.where(is_known, units, np.nan)
        mean, sd = ((units * a).reshape(shape) for a in (mean, sd))
        return (mean, sd) if return_std else mean

    def to_pymc(
        self,
        y: Any = None,
        domains: Any = None,
        sigma: Any = None,
        *,
        adaptive: bool = False,
        **options: Any,
    ) -> Any:
        """State the model of ``contrast`` in PyMC. See ``HierarchicalGNB.to_pymc``.

        With ``spatial=`` that takes ``adaptive=True``, and only ``features`` beside it. Otherwise
        the model is that of each domain's own map.
        """
        batch = self._read_optional(y, domains, sigma)
        if not adaptive:
            return sampling.to_pymc(self._of_units_, batch, **options)
        if self.spatial is None or batch or options.keys() - {"features"}:
            raise ValueError("adaptive=True needs spatial=, and takes only features= beside it.")
        from bayes_fmri.models.spatial.population import population_model

        features = select_features(feature_names(self), options.get("features"))
        return population_model(self.spatial_, features, self._axes(features))

    def sample(self, y: Any = None, domains: Any = None, sigma: Any = None, **options: Any) -> Any:
        """Draw from the posterior of ``contrast``. See ``HierarchicalGNB.sample`` for the options.

        With ``spatial=``, ``mu`` and ``beta`` follow the adaptive prior, and are drawn apart from
        the domains' maps; the explicit model has the domains' stationary priors for all.
        """
        from bayes_fmri.models.estimators.population_draws import sample_population

        return sample_population(self, self._read_optional(y, domains, sigma), options)

    def map_estimates(self, posterior: "xr.Dataset") -> "xr.Dataset":
        """The fast path's values of the variables in ``posterior``, for ``compare_map_mcmc``."""
        found = HierarchicalModel.map_estimates(self._of_units_, posterior)
        if "theta" in found and posterior.sizes["domain"] != found.sizes["domain"]:
            found = found.drop_dims("domain").assign(theta=self.theta_)
        if self.spatial is not None and ("theta" not in found or "adaptive" in posterior.attrs):
            maps = [name for name in ("theta", "mu", "beta") if name in found]
            names = [*maps, *(f"{name}_sd" for name in maps)]
            found = found.assign({name: self._population(name) for name in names})
        return found

    @property
    def _is_population(self) -> bool:
        return self._learns_scales and self.spatial is None

    @cached_property
    def _unit_system_(self) -> System | None:
        """Where the independent units are runs or rows, the system with those as its domains."""
        if not self._is_population:
            return None
        if (statistics := self._unit_statistics(by_row=True)) is self.means_fit_.statistics:
            return None
        return Estimand.of_every_slope(statistics).system(
            self.prior, self._known_noise, self.n_jobs
        )

    @cached_property
    def _by_unit_(self) -> Self | None:
        """This model with that system."""
        if (system := self._unit_system_) is None:
            return None
        model, coarse = copy(self), self.statistics_
        assert coarse.finer
        parents = [label[:-1] for label in system.statistics.domains]
        units = self.domain_units_[match_domains(coarse.effects, coarse.domains, parents)]
        model.statistics_, model.means_fit_ = coarse.finer, _solved(system, self.n_jobs)
        model.domain_units_, model.domain_noise_ = units, np.ones(len(units))
        model._unit_system_ = None
        return model

    @property
    def _of_units_(self) -> Self:
        return self._by_unit_ or self

    def _population(self, name: str, needs: str = "") -> "xr.DataArray":
        check_is_fitted(self)
        return Contrasts._population(self if "theta" in name else self._of_units_, name, needs)

    def _population_system(self, estimand: Estimand) -> System:
        fitted = self._unit_system_ or cast(MarginalFit, self.means_fit_).system
        return fitted if estimand.is_served_by(fitted) else super()._population_system(estimand)

    def _fit_means(self, statistics: CellStatistics, known_noise: Array | None) -> MeansFit:
        for cached in ("_unit_system_", "_by_unit_"):
            self.__dict__.pop(cached, None)
        _require_intercept(statistics)
        if not self._is_population or (statistics.finer and len(statistics.finer.domains) > 1):
            return super()._fit_means(statistics, known_noise)
        system = Estimand.of_every_slope(statistics).system(self.prior, known_noise, self.n_jobs)
        return _solved(system, self.n_jobs)

    def _start(self, statistics: CellStatistics, has_features: bool) -> None:
        self.batches_ = []
        self.hidden_dims_ = ["condition"] if has_features else ["condition", "feature"]
        self._fit_statistics(statistics)

    def _components(self, statistics: CellStatistics) -> list[Component] | None:
        is_chosen = self.spatial is None or (statistics.formula and statistics.formula.random)
        return choose_components(statistics) if is_chosen else None

    def _read_labels(
        self, values: Array, X: Any, domains: Any, *, reset: bool, target: Target | None = None
    ) -> Batch:
        if self.formula is None:
            return super()._read_labels(values, X, domains, reset=reset)
        if self.effects is not None or self.covariates is not None or self.method != "marginal":
            raise ValueError(
                "formula= takes the place of effects= and covariates=, and needs method='marginal'."
            )
        formula = Formula.parse(self.formula) if reset else self.statistics_.formula
        assert formula is not None
        size = len(values)
        names = [*(index_columns(X) | given_columns(X, domains, size))]
        effects = _effects_of(formula, names) if reset else self.statistics_.effects
        # Of a table's other columns, only those that name people, places or runs can be domains.
        spare = [
            name for name in names if name and role_of(name) not in ("subject", *PLACES, "run")
        ]
        variables = [*formula.variables, *(spare if effects is None or not effects.types else [])]
        design = StudyDesign.read(
            X, None, domains, effects=effects, variables=variables, n_rows=size
        )
        formula = formula.learn(design.labels) if reset else formula
        keys, columns = formula.columns(design.labels, size)
        classes, codes = np.zeros(1, int), np.zeros(size, np.intp)
        return Batch(values, design.domains, classes, codes, keys, columns, None, design, formula)

    def _read_optional(self, y: Any, domains: Any, sigma: Any) -> Batch | None:
        check_is_fitted(self)
        if y is not None and (sigma is None) == bool(self.statistics_.n_weighted):
            raise ValueError("Pass sigma= with the examples if, and only if, fit() had it.")
        batch = None if y is None else self._read(y, domains, sigma, reset=False)
        return (batch.by_unit(True) or batch) if batch and self._by_unit_ else batch

    def _read(self, y: Any, domains: Any, sigma: Any, *, reset: bool) -> Batch:
        columns = np.asanyarray(y)[:, None] if np.ndim(y) == 1 else y
        batch = self._read_labels(self._read_values(columns, reset=reset), y, domains, reset=reset)
        if sigma is None:
            return batch
        check_row_order(y, sigma, "sigma")
        tables = isinstance(y, pd.DataFrame) and isinstance(sigma, pd.DataFrame)
        if tables and set(y.columns) == set(sigma.columns) and not y.columns.equals(sigma.columns):
            sigma = sigma[y.columns]
        errors, shape = np.asarray(sigma, float), batch.values.shape
        if errors.shape not in ((), shape[:1], shape):
            raise ValueError(
                f"sigma has shape {errors.shape}. Give one number, one per example {shape[:1]}, "
                f"or one per value {shape}."
            )
        errors = errors if errors.ndim == 2 else errors.reshape(-1, 1) + np.zeros((shape[0], 1))
        valid = np.isfinite(errors) & (errors > 0)
        if not (valid | np.isnan(batch.values)).all():
            raise ValueError(
                "sigma must be positive and finite wherever y has a value. Set y to NaN elsewhere."
            )
        return replace(batch, weights=np.where(valid, errors, 1.0) ** -2)


def _require_intercept(statistics: CellStatistics) -> None:
    formula, moments = statistics.formula, statistics.covariates
    if formula is None or formula.has_intercept:
        return
    if not (moments and spanning(moments.keys, moments.coded(formula.fixed, False))):
        raise ValueError(
            f"The formula {formula.text!r} has no intercept, and no factor to stand for it."
        )


def _solved(system: System, n_jobs: int | None) -> MarginalFit:
    solve = MarginalFit.at_centre if is_settled(system.prior) else MarginalFit.at_mode
    return solve(system, n_jobs)


def _effects_of(formula: Formula, labels: list[str]) -> Effects | None:
    """The formula's groupings, and the person if the labels name one. None leaves it to them."""
    types = list(dict.fromkeys(term.columns for term in formula.random))
    columns = Effects(tuple(types)).columns
    if types and not named(columns, "subject"):
        types += [(*named(columns, *PLACES), person) for person in named(labels, "subject")[:1]]
    return Effects(tuple(types)) if types else None
