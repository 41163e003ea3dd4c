"""What every explicit model is made of: priors that a user may replace, and likelihoods."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.transforms import Transform

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.inference.choices import ModelChoices
from bayes_fmri.models.hierarchy.protocols import Axes, Dims, Rows
from bayes_fmri.models.hierarchy.whitening import Whitening

_POSITIVE = ("sigma", "tau", "nu")


def _is_positive(prior: Any) -> bool:
    try:
        below = pm.logp(prior, -1e-300).eval(mode="FAST_COMPILE")
    except NotImplementedError:
        return True
    return not np.isfinite(below).any()


class Standardized(Transform):  # type: ignore[misc]
    """Samplers see ``(value - centre) / unit``, so they start well whatever the data's units."""

    name, ndim_supp = "standard", 0

    def __init__(self, centre: Any, unit: Any = 1.0) -> None:
        self.centre, self.unit = centre, unit

    def forward(self, value: Any, *inputs: Any) -> Any:
        return (value - self.centre) / self.unit

    def backward(self, value: Any, *inputs: Any) -> Any:
        return self.centre + self.unit * value

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return pt.log(self.unit) + pt.zeros_like(value)


def scaled_inverse_chi(df: Any, scale: Any) -> Any:
    """The distribution of an SD whose square is scaled inverse chi-squared."""

    def variance(df: Any, scale: Any, size: Any = None) -> Any:
        return pm.InverseGamma.dist(df / 2, df * scale**2 / 2, size=size)

    return pm.CustomDist.dist(
        df,
        scale,
        dist=lambda *parameters: pt.sqrt(variance(*parameters)),
        logp=lambda sd, *parameters: pm.logp(variance(*parameters), sd**2) + pt.log(2 * sd),
        class_name="ScaledInverseChi",
    )


class ModelParts:
    """Adds variables to the model in context, under the dims of the fitted attributes."""

    def __init__(self, axes: Axes, dims: dict[str, Dims], choices: ModelChoices) -> None:
        self.axes, self.dims, self.choices = axes, dims | {"nu": ("feature",)}, choices
        self.model = pm.Model(coords=axes.coords)
        self._offered: list[str] = []

    def data(self, name: str, values: Array) -> Any:
        """Values whose last axis is the features'."""
        return pm.Data(name, values, shape=values.shape) if self.choices.swappable else values

    def prior(self, name: str, default: Any, **transforms: Any) -> Any:
        """A variable with the user's prior, or else with ``default`` and its ``transforms``."""
        self._offered.append(name)
        shape, dims = self.axes.shape(self.dims[name]), self.axes.dims(self.dims[name])
        if name in self.choices.priors:
            default, transforms = self.choices.priors[name], {}
            own = [length or 1 for length in default.type.shape]
            pairs = zip(own[::-1], shape[::-1], strict=False)
            if len(own) > len(shape) or any(length not in (1, full) for length, full in pairs):
                raise ValueError(
                    f"priors[{name!r}] has shape {tuple(own)}, but {name} has dims {dims} and "
                    f"shape {shape}."
                )
            if name in _POSITIVE and not _is_positive(default):
                raise ValueError(
                    f"priors[{name!r}] allows negative values, which {name} cannot take. Use a "
                    "distribution such as pm.HalfNormal.dist(0.5)."
                )
        return self.model.register_rv(
            change_dist_size(default, shape), name, dims=dims or None, **transforms
        )

    def record(self, name: str, value: Any) -> Any:
        """A variable that follows from the others."""
        shape, dims = self.axes.shape(self.dims[name]), self.axes.dims(self.dims[name])
        return pm.Deterministic(name, pt.broadcast_to(value, shape), dims=dims or None)

    def likelihood(self) -> tuple[Callable[..., Any], list[Any]]:
        """A function from mean, SD and any further parameters to a distribution, and those."""
        kind = self.choices.likelihood
        if kind == "student_t":
            nu = self.prior("nu", pm.Gamma.dist(2, 0.1))
            return lambda mean, sd, nu: pm.StudentT.dist(nu, mu=mean, sigma=sd), [nu]
        if kind == "bounded":
            return lambda mean, sd: pm.Censored.dist(pm.Normal.dist(mean, sd), 0.0, 1.0), []
        family: Any = kind if callable(kind) else pm.Normal.dist
        # By position, pm.Gamma.dist would take the mean for its shape.
        if {"mu", "sigma"} <= signature(family).parameters.keys():
            return lambda mean, sd: family(mu=mean, sigma=sd), []
        return family, []

    def observe(self, rows: Rows, mean: Any, sd: Any) -> None:
        """Add the likelihood of independent features. Missing values add nothing."""
        (family, further), shape = self.likelihood(), (-1, *self.axes.shape(("feature",)))
        values = rows.values.reshape(shape).astype(float)
        if self.choices.likelihood == "bounded" and ((values < 0) | (values > 1)).any():
            raise ValueError(
                "likelihood='bounded' is for shares between 0 and 1, but the values run from "
                f"{np.nanmin(values):.3g} to {np.nanmax(values):.3g}."
            )
        present = self.data("present", 1.0 - np.isnan(values))

        def logp(value: Any, *parameters: Any) -> Any:
            density = pm.logp(family(*parameters), value) * present
            return density.sum(axis=-1) if values.ndim == 2 else density

        filled = np.where(np.isnan(values), np.nanmax(values), values)
        self._observe_trials(rows, filled, family, logp, [mean, sd, *further])

    def elliptical(self) -> list[Any]:
        """For correlated noise: the one ``nu`` of a multivariate Student t, or nothing."""
        if self.choices.likelihood not in ("normal", "student_t"):
            raise ValueError(
                "With noise that is correlated between features, likelihood must be 'normal' or "
                "'student_t'. HierarchicalNormal and HierarchicalGNB take the others."
            )
        self.dims["nu"] = ()
        return self.likelihood()[1]

    def observe_jointly(
        self,
        rows: Rows,
        values: Array,
        mean: Any,
        sd: Any,
        root: Array,
        nu: list[Any],
        whitening: Whitening,
        features: str = "feature",
    ) -> None:
        """Add the likelihood of ``mean + sd * (white @ root.T)``, multivariate normal or t.

        ``whitening`` stands for ``root`` in the density. Missing values add nothing.
        """
        present = whitening.stretch > 0

        def family(mean: Any, sd: Any, *nu: Any) -> Any:
            noise = pm.Normal.dist(shape=values.shape) @ root.T
            if nu:
                noise /= pt.sqrt(pm.Gamma.dist(nu[0] / 2, nu[0] / 2, shape=(len(values), 1)))
            return mean + sd * noise

        def logp(value: Any, mean: Any, sd: Any, *further: Any) -> Any:
            squares, size = whitening.distances((value - mean) / sd), present.sum(axis=1)
            log_det = whitening.log_det + 2 * (present * pt.log(sd)).sum(axis=-1)
            if not further:
                return -(squares + log_det + size * np.log(2 * np.pi)) / 2
            nu, total = further[0], further[0] + size
            constant = pt.gammaln(total / 2) - pt.gammaln(nu / 2) - size * pt.log(nu * np.pi) / 2
            return constant - (log_det + total * pt.log1p(squares / nu)) / 2

        filled = np.nan_to_num(values.astype(float))
        self._observe_trials(rows, filled, family, logp, [mean, sd, *nu], features)

    def _observe_trials(
        self,
        rows: Rows,
        values: Array,
        family: Callable[..., Any],
        logp: Callable[..., Any],
        parameters: list[Any],
        features: str = "feature",
    ) -> None:
        """Add ``observed``, with a trial's features as one observation, as ``az.loo`` needs."""
        self.model.add_coord("trial", rows.trials)
        core = "(f)" if values.ndim == 2 else "()"
        cores = [core if np.ndim(parameter) else "()" for parameter in parameters]
        pm.CustomDist(
            "observed",
            *parameters,
            dist=lambda *arguments: family(*arguments[:-1]),
            logp=logp,
            signature=f"{','.join(cores)}->{core}",
            class_name=self.choices.likelihood_name.title().replace("_", ""),
            observed=self.data("values", values),
            dims=("trial", features)[: values.ndim],
        )

    def finish(self) -> Any:
        """The model, once every prior that the user gave has found its variable."""
        if unknown := [name for name in self.choices.priors if name not in self._offered]:
            raise ValueError(
                f"priors has {unknown}, but this model takes priors for {self._offered}."
            )
        return self.model
