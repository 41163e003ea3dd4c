"""What users read off a fitted hierarchical model: estimates, contrasts and a summary."""

from html import escape
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.estimator import Estimator
from bayes_fmri.data.domains import domain_names
from bayes_fmri.data.features import feature_names
from bayes_fmri.models.hierarchy import contrasts
from bayes_fmri.models.hierarchy.contrasts import ScepticalModel
from bayes_fmri.models.hierarchy.prior import FixedPrior
from bayes_fmri.models.hierarchy.protocols import THETA, Axes, ContrastMoments, MeansFit
from bayes_fmri.models.hierarchy.published import PublishedFit
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import FittedSystem, System

if TYPE_CHECKING:
    import xarray as xr

    from bayes_fmri.models.spatial.fit import SpatialFit
    from bayes_fmri.models.spatial.spread import LocalSpread


class FittedHierarchy(Estimator):
    """The read-only side of a hierarchical estimator."""

    statistics_: CellStatistics
    means_fit_: MeansFit
    domain_units_: Array
    domain_noise_: Array
    hidden_dims_: list[str]
    prior: str | FixedPrior

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "means_fit_")

    @property
    def theta_(self) -> "xr.DataArray":
        """Each domain's mean, with dims (domain, condition, feature)."""
        return self._estimate("theta")

    @property
    def mu_(self) -> "xr.DataArray":
        """The population mean, with dims (condition, feature)."""
        return self._estimate("mu")

    @property
    def tau_(self) -> "xr.DataArray":
        """The SD between domains, with a dim ``effect`` where there are several components."""
        return self._estimate("tau")

    @property
    def sigma_(self) -> "xr.DataArray":
        """The SD of examples about their cell's mean."""
        return self._estimate("sigma")

    @property
    def beta_(self) -> "xr.DataArray":
        """Slopes per unit of each covariate, with dims (covariate, feature)."""
        return self._estimate("beta")

    @property
    def spatial_(self) -> "SpatialFit":
        """With ``spatial=``: the learnt strengths, draws of whole maps, and their images."""
        check_is_fitted(self)
        if not hasattr(self.means_fit_, "strengths"):
            raise AttributeError("spatial_ needs a model fitted with spatial=.")
        return cast("SpatialFit", self.means_fit_)

    @property
    def collapsed_(self) -> "xr.DataArray":
        """Where ``method="direct"`` found no local mode and pooled completely."""
        if not isinstance(self.means_fit_, PublishedFit):
            raise AttributeError("Only the published methods have collapsed_.")
        return self._axes().label(self.means_fit_.collapsed, THETA[1:])

    @property
    def variance_shares_(self) -> "xr.DataArray":
        """Each source's share of a feature's variance, with dims (source, feature).

        ``"common"`` is the variance among the population's class means; then come the offsets
        and per-condition deviations of each domain type, and the ``"noise"``.
        """
        fit, n_features = self.means_fit_, self.n_features_in_
        if isinstance(fit, PublishedFit):
            raise AttributeError("Only method='marginal' has variance_shares_.")
        sources = dict(zip(fit.effect_names, fit.estimate("tau") ** 2, strict=True))
        if "condition" not in self.hidden_dims_:
            sources = {"common": fit.estimate("mu").reshape(-1, n_features).var(axis=0)} | sources
        variances = np.array([*sources.values(), fit.estimate("sigma") ** 2])
        with np.errstate(invalid="ignore"):
            shares = variances / variances.sum(axis=0)
        axes = Axes({"source": [*sources, "noise"], **self._axes().coords})
        return axes.label(shares, ("source", "feature"))

    def contrast(
        self,
        contrast: Any = None,
        threshold: float = 0.0,
        *,
        alternative: str = "greater",
        fdr: float = 0.05,
    ) -> "xr.Dataset":
        """Summarise the posterior of a population contrast in every feature, without draws.

        Parameters
        ----------
        contrast : str, mapping or array-like, optional
            ``"face - house"``, ``"a - 0.5 * b - 0.5 * c"``, a covariate's name, or weights by
            name or in class order. Leave it out for the mean of a model without classes.
        threshold : float
            The effect size to exceed, in the units of the data.
        alternative : {"greater", "less", "two-sided"}
            What a discovery claims: that the contrast is above the threshold, below it, or
            larger than it in size.
        fdr : float
            The false discovery rate of the discovery set.

        Returns
        -------
        xarray.Dataset
            ``mean``, ``sd``, ``probability`` that the contrast exceeds the threshold, ``q_value``
            (Benjamini-Hochberg on the posterior tail probabilities) and ``discovery``.
        """
        import xarray as xr

        check_is_fitted(self)
        if alternative not in contrasts.ALTERNATIVES:
            raise ValueError(f"alternative={alternative!r} is not one of {contrasts.ALTERNATIVES}.")
        if not 0 < fdr < 1 or not np.isfinite(threshold):
            raise ValueError(f"fdr={fdr} must be in (0, 1) and threshold={threshold} finite.")
        if alternative == "two-sided" and threshold < 0:
            raise ValueError("A two-sided threshold is a size, so it cannot be negative.")
        fit, conditions = self.means_fit_, self.statistics_.conditions.tolist()
        weights = contrasts.contrast_weights(contrast, conditions, fit.basis.names)
        moments = fit.contrast(weights, threshold, self.n_jobs)
        tails = self._tails(fit, weights, threshold, alternative, moments)
        candidates = np.flatnonzero((tails <= max(fdr, 0.1)) & (moments.sd > 0))
        if len(candidates) and not isinstance(fit, PublishedFit):
            sceptical = self._sceptical_tails(weights, threshold, alternative, candidates)
            tails[candidates] = np.maximum(tails[candidates], sceptical)
        q_values = contrasts.adjust(np.where(moments.sd > 0, tails, np.nan))
        maps = {
            "mean": moments.mean,
            "sd": moments.sd,
            "probability": moments.above,
            "q_value": q_values,
            "discovery": q_values <= fdr,
        }
        axes = self._axes()
        settings = {"threshold": threshold, "alternative": alternative, "fdr": fdr}
        return xr.Dataset(
            {name: axes.label(values, ("feature",)) for name, values in maps.items()},
            attrs={"contrast": "mean" if contrast is None else str(contrast), **settings},
        )

    def map_estimates(self, posterior: "xr.Dataset") -> "xr.Dataset":
        """The fast path's values of the variables in ``posterior``, for ``compare_map_mcmc``."""
        import xarray as xr

        fit, axes = self.means_fit_, self._axes()
        estimates = {name: self._estimate(name) for name in fit.dims if name in posterior}
        if not isinstance(fit, PublishedFit):
            for name in {"theta", "mu"} & set(estimates):
                estimates[f"{name}_sd"] = axes.label(fit.estimate(f"{name}_sd"), fit.dims[name])
        return xr.Dataset(estimates)

    def summary(self) -> pd.Series:
        """What was fitted, and the typical size of each source of variation."""
        check_is_fitted(self)
        statistics, fit = self.statistics_, self.means_fit_
        rows: dict[str, object] = {
            "examples": statistics.n_weighted or int(statistics.cell_counts.sum()),
            "features": statistics.n_features,
        }
        if "condition" not in self.hidden_dims_:
            rows["classes"] = _abridge(statistics.conditions.tolist())
        for columns in statistics.effects.types:
            rows[f"{columns[-1]} levels"] = len(
                set(statistics.effects.levels(statistics.domains, columns))
            )
        if fit.basis.names:
            rows["covariates"] = _abridge(fit.basis.names)
        units = zip(domain_names(statistics.domains), self.domain_units_, strict=True)
        if rescaled := [f"{name} (x{unit:.3g})" for name, unit in units if unit != 1]:
            rows["in other units"] = _abridge(rescaled)
        sizes = {"sigma": fit.estimate("sigma")}
        if fit.effect_names:
            taus = np.split(fit.estimate("tau"), len(fit.effect_names))
            sizes |= {f"tau {name}": tau for name, tau in zip(fit.effect_names, taus, strict=True)}
        for name, values in sizes.items():
            rows[f"median {name}"] = f"{pd.Series(values.ravel()).median():.3g}"
        if getattr(fit, "method", None) == "direct":
            rows["collapsed"] = f"{float(self.collapsed_.mean()):.0%}"
        return pd.Series(rows, name="fit")

    def _repr_html_(self) -> str:
        title = f"<code>{escape(repr(self))}</code>"
        if not self.__sklearn_is_fitted__():
            return f"{title} (not fitted)"
        return title + str(self.summary().to_frame().to_html(header=False))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _tails(
        self,
        fit: "MeansFit | ScepticalModel | LocalSpread",
        weights: Array,
        threshold: float,
        alternative: str,
        moments: ContrastMoments | None = None,
    ) -> Array:
        """The posterior probability that the claim ``alternative`` is wrong."""
        moments = moments or fit.contrast(weights, threshold, self.n_jobs)
        if alternative != "two-sided":
            return np.array(moments.below if alternative == "greater" else moments.above)
        lower = fit.contrast(weights, -threshold, self.n_jobs) if threshold else moments
        return np.asarray(np.minimum(2 * np.minimum(moments.below, lower.above), 1.0))

    def _sceptical_tails(
        self, weights: Array, threshold: float, alternative: str, features: Array
    ) -> Array:
        """Tails in a model of the contrast's own classes that borrows no variance between domains.

        Some contrasts and voxels vary far more between subjects than the shared prior expects.
        """
        fit, n_conditions = self.means_fit_, len(self.statistics_.conditions)
        used = np.flatnonzero(weights[:n_conditions])
        used = used if len(used) else np.arange(n_conditions)
        is_whole = len(used) == n_conditions
        statistics = fit.statistics if is_whole else fit.statistics.select(conditions=used)
        model: ScepticalModel | LocalSpread
        if self.spatial is not None:  # Voxels are fitted together, so only the classes change.
            together = self.spatial_ if is_whole else self._fit_means(statistics, None)
            model, chosen = cast("SpatialFit", together).sceptical(), features
        elif is_whole and isinstance(fit, FittedSystem):
            model, chosen = ScepticalModel(fit.system.select(features)), np.arange(len(features))
        else:
            system = System.build(statistics.select(features), self.prior)
            model, chosen = ScepticalModel(system), np.arange(len(features))
        slopes = dict(zip(fit.basis.names, weights[n_conditions:], strict=True))
        own = np.array([*weights[used], *(slopes[name] for name in model.basis.names)])
        return np.asarray(self._tails(model, own, threshold, alternative)[chosen])

    def _estimate(self, name: str) -> "xr.DataArray":
        check_is_fitted(self)
        fit = self.means_fit_
        if name not in fit.dims:
            raise AttributeError(f"{name}_ needs a model fitted with covariates.")
        return self._axes().label(np.array(fit.estimate(name)), fit.dims[name])

    def _axes(self, features: Array | slice = slice(None)) -> Axes:
        fit = self.means_fit_
        coords = {
            "domain": domain_names(self.statistics_.domains),
            "condition": self.statistics_.conditions.tolist(),
            "feature": feature_names(self)[features],
            "effect": fit.effect_names,
            "covariate": fit.basis.names,
            **getattr(fit, "coords", {}),
        }
        hidden = set(self.hidden_dims_)
        if len(fit.effect_names) == 1 or isinstance(fit, PublishedFit):
            hidden.add("effect")
        if not fit.basis.names:
            hidden.add("covariate")
        return Axes({name: labels for name, labels in coords.items() if name not in hidden})

    def _fit_means(self, statistics: CellStatistics, known_noise: Array | None) -> MeansFit:
        raise NotImplementedError


def _abridge(items: list[Any], most: int = 6) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown}, ... ({len(items)} in all)"
