"""What a fitted hierarchical estimator shows: labelled estimates, and a summary."""

from collections.abc import Callable
from html import escape
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.estimator import Estimator
from bayes_fmri.data.domains import domain_names
from bayes_fmri.data.features import feature_names
from bayes_fmri.models.hierarchy.protocols import Axes, MeansFit
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system_fit import SystemFit

if TYPE_CHECKING:
    import xarray as xr

    from bayes_fmri.models.spatial.fit import SpatialFit


class FittedAttributes(Estimator):
    """The part of ``HierarchicalModel`` that labels the arrays of its ``MeansFit``."""

    statistics_: CellStatistics
    means_fit_: MeansFit
    domain_units_: Array
    hidden_dims_: list[str]
    method: str
    spatial: Any
    _population: Callable[..., "xr.DataArray"]

    @property
    def theta_(self) -> "xr.DataArray":
        """Each domain's mean, with dims (domain, condition, feature)."""
        return self._population("theta")

    @property
    def mu_(self) -> "xr.DataArray":
        """The population mean, with dims (condition, feature)."""
        return self._population("mu")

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
        return self._population("beta", "covariates")

    @property
    def spatial_(self) -> "SpatialFit":
        """With ``spatial=``: the learnt strengths, draws of whole maps, and their images."""
        check_is_fitted(self)
        if self.spatial is None:
            raise AttributeError("spatial_ needs a model fitted with spatial=.")
        return cast("SpatialFit", self.means_fit_)

    @property
    def collapsed_(self) -> "xr.DataArray":
        """Where ``method="direct"`` found no local mode and pooled completely."""
        return self._estimate("collapsed", "a published method")

    @property
    def variance_shares_(self) -> "xr.DataArray":
        """Each source's share of a feature's variance, with dims (source, feature).

        ``"common"`` is the variance among the population's class means; then come the offsets
        and per-condition deviations of each domain type, and the ``"noise"``.
        """
        check_is_fitted(self)
        fit, n_features = self.means_fit_, self.n_features_in_
        if self.method != "marginal":
            raise AttributeError("Only method='marginal' has variance_shares_.")
        taus = fit.estimate("tau")
        if "slopes" in fit.dims:  # A slope's share is that at a covariate of the usual size.
            design = cast(SystemFit, fit).system.design
            usual = np.hypot(design.typical, [bool(c.slope) for c in design.components])
            taus = taus * (usual / design.scale)[:, None]
        sources = dict(zip(fit.effect_names, taus**2, strict=True))
        if "condition" not in self.hidden_dims_:
            sources = {"common": fit.estimate("mu").reshape(-1, n_features).var(axis=0)} | sources
        variances = np.array([*sources.values(), fit.estimate("sigma") ** 2])
        with np.errstate(invalid="ignore"):
            shares = variances / variances.sum(axis=0)
        axes = Axes({"source": [*sources, "noise"], **self._axes().coords})
        return axes.label(shares, ("source", "feature"))

    def map_estimates(self, posterior: "xr.Dataset") -> "xr.Dataset":
        """The fast path's values of the variables in ``posterior``, for ``compare_map_mcmc``."""
        import xarray as xr

        names = self.means_fit_.dims | self.means_fit_.extras
        return xr.Dataset(
            {n: self._estimate(n) for n in names if n.removesuffix("_sd") in posterior}
        )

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
        if self.method == "direct":
            rows["collapsed"] = f"{float(self.collapsed_.mean()):.0%}"
        return pd.Series(rows, name="fit")

    def _repr_html_(self) -> str:
        title = f"<code>{escape(repr(self))}</code>"
        if not self.__sklearn_is_fitted__():
            return f"{title} (not fitted)"
        return title + str(self.summary().to_frame().to_html(header=False))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _estimate(self, name: str, needs: str = "") -> "xr.DataArray":
        check_is_fitted(self)
        dims = self.means_fit_.dims | self.means_fit_.extras
        if name not in dims:
            raise AttributeError(f"{name}_ needs a model fitted with {needs}.")
        return self._axes().label(np.array(self.means_fit_.estimate(name)), dims[name])

    def _axes(self, features: Array | slice = slice(None)) -> Axes:
        fit = self.means_fit_
        coords: dict[str, Any] = {
            "domain": domain_names(self.statistics_.domains),
            "condition": self.statistics_.conditions.tolist(),
            "feature": feature_names(self)[features],
        }
        if len(fit.effect_names) != 1 and "effect" in fit.dims["tau"]:
            coords["effect"] = fit.effect_names
        if fit.basis.names:
            coords["covariate"] = fit.basis.names
        return Axes(
            {n: own for n, own in (coords | fit.coords).items() if n not in self.hidden_dims_}
        )


def _abridge(items: list[Any], most: int = 6) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown}, ... ({len(items)} in all)"
