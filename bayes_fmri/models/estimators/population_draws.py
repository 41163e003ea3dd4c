"""``HierarchicalNormal``'s draws, where the model of its contrasts is not that of its domains."""

from typing import TYPE_CHECKING, Any, cast

import numpy as np
import xarray as xr

from bayes_fmri.data.domains import match_domains
from bayes_fmri.data.features import feature_names, select_features
from bayes_fmri.inference.results import get_group, group_names, to_result
from bayes_fmri.inference.samplers import check_counts
from bayes_fmri.models.estimators import sampling
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.effects import EffectsPosterior
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.protocols import THETA, Axes

if TYPE_CHECKING:
    from bayes_fmri.models.estimators.normal import HierarchicalNormal

_PLAIN_OPTIONS = {"features", "draws", "chains", "random_state", "progress"}
_HELD = "the weights of the adaptive priors on the population's maps"


def sample_population(
    model: "HierarchicalNormal", batch: Batch | None, options: dict[str, Any]
) -> Any:
    """What ``HierarchicalNormal.sample`` does."""
    units, is_plain = model._of_units_, batch is None and options.keys() <= _PLAIN_OPTIONS
    if model.spatial is not None and model.spatial_.omits_slopes and is_plain:
        counts = {"chains": options.get("chains", 4), "draws": options.get("draws", 1000)}
        check_counts(**counts)
        draws = _adaptive(model, counts["chains"], counts["draws"], options)
        return to_result({"posterior": xr.Dataset(draws)}, sampler="exact", held_fixed=_HELD)
    result = sampling.sample(units, batch, **options)
    is_explicit = options.get("marginalize") is False or any(
        options.get(name) not in (None, "normal", {})
        for name in ("priors", "likelihood", "mean_hook")
    )
    if units is model and (model.spatial is None or is_explicit):
        return result
    groups = {name: get_group(result, name) for name in group_names(result)}
    posterior = groups["posterior"]
    if model.spatial is None:
        theta = _of_domains(model, posterior)
        return to_result(groups | {"posterior": posterior.drop_dims("domain").assign(theta=theta)})
    draws = _adaptive(model, posterior.sizes["chain"], posterior.sizes["draw"], options)
    draws["theta"] = _adapted_theta(model, posterior["theta"], options)
    held = f"{posterior.attrs['held_fixed']}; {_HELD}"
    return to_result(groups | {"posterior": posterior.assign(draws)}, adaptive=1, held_fixed=held)


def _adaptive(
    model: "HierarchicalNormal", chains: int, draws: int, options: dict[str, Any]
) -> dict[str, xr.DataArray]:
    from bayes_fmri.models.spatial.population import population_draws

    features = select_features(feature_names(model), options.get("features"))
    rng = np.random.default_rng(options.get("random_state")).spawn(1)[0]
    axes = Axes({"chain": range(chains), "draw": range(draws), **model._axes(features).coords})
    return {
        name: axes.label(values, ("chain", "draw", *model.means_fit_.dims[name]))
        for name, values in population_draws(model.spatial_, features, chains * draws, rng).items()
    }


def _adapted_theta(
    model: "HierarchicalNormal", theta: xr.DataArray, options: dict[str, Any]
) -> xr.DataArray:
    """Stationary draws, moved and stretched to the adaptive mean and SD."""
    fit, features = model.spatial_, select_features(feature_names(model), options.get("features"))
    if not fit.adapts:
        return theta
    stationary, adaptive, widening = (
        values[:, features].reshape(theta.shape[2:])
        for values in (fit.estimate("theta"), fit.population("theta"), fit.theta_widening)
    )
    return (theta - stationary) * widening + adaptive


def _of_domains(model: "HierarchicalNormal", posterior: xr.Dataset) -> xr.DataArray:
    """``theta`` without the effects of the runs or rows within each domain."""
    coarse, fit = model.statistics_, cast(MarginalFit, model._of_units_.means_fit_)
    parents = [label[:-1] for label in fit.statistics.domains]
    first = np.unique(match_domains(coarse.effects, coarse.domains, parents), return_index=True)[1]
    at = xr.DataArray(first, {"domain": model._axes().coords["domain"]})
    theta, design = posterior["mu"] + 0 * at, fit.system.design
    for index, effect in enumerate(
        EffectsPosterior(fit.system, model._axes(), fit.dims, 1).effects
    ):
        if effect.columns != fit.statistics.effects.types[-1] and index not in design.sloped:
            tau = posterior["tau"].isel(effect=index, drop=True)
            levels = {effect.dims[0]: at.copy(data=effect.levels[first])}
            theta = theta + tau * posterior[effect.variable].isel(levels).reset_coords(drop=True)
    return theta.transpose("chain", "draw", *THETA, missing_dims="ignore")
