"""The predictive distribution implied by posterior draws."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri.data.domains import Label
from bayes_fmri.inference.results import get_group
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.protocols import Axes, MeansFit, Predictive
from bayes_fmri.models.hierarchy.sampling import grid_draws

# A new domain's moments are averaged over this many draws of the variances.
_VARIANCE_DRAWS = 64


def predictive_from_draws(
    fast: Predictive, posterior: Any, fit: MeansFit, axes: Axes, new_domains: list[Label]
) -> Predictive:
    """``fast``, with the sampled features' means and variances taken from the draws."""
    sampled = get_group(posterior, "posterior")
    if not {"theta", "sigma"} <= set(sampled.data_vars):
        raise ValueError("posterior needs draws of theta and sigma, as sample() returns them.")
    if (likelihood := sampled.attrs.get("likelihood")) in ("bounded", "custom"):
        raise ValueError(
            f"Under a {likelihood} likelihood theta need not be the examples' mean, so a decoder "
            "cannot use these draws. Use pymc.sample_posterior_predictive."
        )
    features = pd.Index(axes.coords["feature"]).get_indexer(sampled["feature"].values)
    same = (sampled[dim].values.tolist() == axes.coords[dim] for dim in ("domain", "condition"))
    if (features < 0).any() or not all(same):
        raise ValueError(
            "posterior has other domains, classes or features than this model. Sample again "
            "after every fit or partial_fit."
        )
    draws = {
        name: sampled[name].transpose("chain", "draw", *axes.dims(dims)).values
        for name, dims in fit.dims.items()
        if name in sampled
    }
    draws = {name: values.reshape(-1, *values.shape[2:]) for name, values in draws.items()}
    if "nu" in sampled:  # sigma is then a scale, and the decoder needs the noise's SD.
        draws["sigma"] = fit.estimate("sigma")[..., features] + np.zeros(draws["sigma"].shape)
    grid = grid_draws(draws, fit, len(features))
    noise = np.mean(grid.sigma**2, axis=0)
    mean, variance = grid.theta.mean(axis=0), grid.theta.var(axis=0) + noise
    if new_domains:
        if isinstance(fit, MarginalFit) and fit.effect_names:
            new_mean, new_variance = _given_variances(fit, features, draws, new_domains)
        else:
            new_mean = fast.mean[len(mean) :, :, features] + draws["mu"].mean(axis=0)
            new_mean -= np.nan_to_num(fit.estimate("mu")[..., features])
            between = np.mean(draws["tau"] ** 2, axis=0) if "tau" in draws else np.zeros(1)
            between = between.sum(axis=0) if "effect" in sampled.dims else between
            new_variance = np.zeros(new_mean.shape) + noise + draws["mu"].var(axis=0) + between
        mean, variance = np.concatenate([mean, new_mean]), np.concatenate([variance, new_variance])

    result = Predictive(*(array.copy() for array in fast))
    scale = result.noise[features]
    result.mean[..., features] = mean
    usable = (scale > 0) & np.isfinite(result.spread[..., features]) & (variance > 0)
    result.spread[..., features] = np.where(
        usable, variance / np.where(scale > 0, scale, 1), np.inf
    )
    result.slopes[:, features] = grid.slopes.mean(axis=0)
    return result


def _given_variances(
    fit: MarginalFit, features: Array, draws: dict[str, Array], new_domains: list[Label]
) -> tuple[Array, Array]:
    """The new domains' predictive means and variances, mixed over draws of the variances."""
    system, sigma = fit.system.select(features).with_empty(new_domains), draws["sigma"][:, None]
    with np.errstate(invalid="ignore"):
        ratios = np.nan_to_num(draws["tau"].reshape(len(sigma), -1, len(features)) / sigma, nan=1.0)
    parts = [
        MarginalFit.at_ratios(system, 2 * np.log(ratios[draw])).predictive([])
        for draw in evenly(np.arange(len(ratios)), _VARIANCE_DRAWS)
    ]
    new = slice(-len(new_domains), None)
    means = np.array([part.mean[new] for part in parts])
    own = np.mean([part.spread[new] * part.noise for part in parts], axis=0)
    return means.mean(axis=0), own + means.var(axis=0)
