"""The hierarchical model in textbook form. The marginal model and the fast path solve this.

value ~ Normal(theta[domain, condition] + covariates @ beta, sigma)
theta = mu + sum over effects of tau[effect] * standardized[level]

Random slopes are further effects, which multiply a covariate and may be correlated with the rest.
Groups of people multiply tau by a ratio of their own, and a person's effect may be an outlier.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import log

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.prior import Prior
from bayes_fmri.models.hierarchy.protocols import MeanHook, Rows
from bayes_fmri.models.hierarchy.pymc_models import correlation_root, correlations, parameter_family
from bayes_fmri.models.hierarchy.pymc_parts import ModelParts, Standardized, scaled_inverse_chi
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.tails import OUTLIER_DF, OUTLIER_SCALE

if TYPE_CHECKING:
    from bayes_fmri.models.hierarchy.effects import Effect

# The prior SD of a class mean or a standardised slope, in SDs of the data, as in Bambi.
MEAN_WIDTH = 2.5


def add_means(
    parts: ModelParts, system: System, effects: list["Effect"], standard: Callable[..., Any]
) -> None:
    """Add every parameter. ``standard(name, shape, dims)`` makes an effect of unit variance."""
    axes, design, prior = parts.axes, system.design, system.prior
    centre = _by_feature(parts, "centre", prior.centre)
    unit = _by_feature(parts, "unit", prior.noise_guess**0.5)
    _add_sigma(parts, system, unit)
    if effects:
        _add_tau(parts, system, unit)
    theta = _add_fixed(parts, system, centre, unit)
    values = [
        standard(e.variable, shape=axes.shape(e.dims), dims=axes.dims(e.dims)) for e in effects
    ]
    values = _in_groups(parts, system, _correlated(parts, system, values))
    for index, effect in enumerate(effects):
        tau = parts.model["tau"][index] if len(effects) > 1 else parts.model["tau"]
        values[index] = (tau * values[index])[effect.levels]
        if typical := design.typical[index] / design.scale[index]:
            is_offset = "condition" in axes.coords and "condition" not in effect.dims
            theta = theta + typical * (values[index][:, None] if is_offset else values[index])
    parts.record("theta", theta)
    if design.sloped:
        parts.record("slopes", pt.stack([values[index] for index in design.sloped], axis=1))
    if prior.flat_power:
        _finish_flat(parts, system)


def _add_sigma(parts: ModelParts, system: System, unit: Any) -> None:
    prior = system.prior
    if np.isinf(prior.noise_df).all():
        parts.record("sigma", unit)
    elif prior.flat_power:
        parts.prior("sigma", pm.HalfFlat.dist(), **_positive(unit))
    else:
        # Few features leave next to no degrees of freedom, and so no sensible prior draws.
        is_weak = prior.noise_df[prior.varying.argmax()] < 1 and not parts.choices.wide
        df = 1.0 if is_weak else prior.noise_df[prior.varying.argmax()]
        variance = _fitted_noise(system) if is_weak else prior.noise_squares / prior.noise_df
        scale = _by_feature(parts, "noise_scale", np.sqrt(variance))
        parts.prior("sigma", scaled_inverse_chi(df, scale), **_positive(unit))


def _add_tau(parts: ModelParts, system: System, unit: Any) -> None:
    prior, sigma = system.prior, parts.model["sigma"]
    own = slice(len(system.design.components)) if "effect" in parts.axes.coords else 0
    location, spread, per_unit = (values[own] for values in _by_parameter(parts, system))
    about_sigma = _log_scale(prior, 2 * pt.log(sigma * per_unit) + location, spread)
    default = pm.HalfFlat.dist() if prior.flat_power else about_sigma
    parts.prior("tau", default, **_positive(unit * per_unit))


def _add_fixed(parts: ModelParts, system: System, centre: Any, unit: Any) -> Any:
    """Add ``mu``, which is returned, and any ``beta``."""
    sigma, is_flat = parts.model["sigma"], system.prior.flat_power
    width = _by_feature(parts, "width", _mean_width(system, parts.choices.wide))
    # Only a FixedPrior ties the means' prior to the noise.
    width = width * (sigma if _is_fixed(system) else unit)
    means = pm.Flat.dist() if is_flat else pm.Normal.dist(centre, width)
    mu = parts.prior("mu", means, transform=Standardized(centre, unit))
    if system.design.n_covariates:
        steps = system.basis.scale.reshape(-1, *(1,) * sigma.ndim)
        slopes = pm.Flat.dist() if is_flat else pm.Normal.dist(0, width * steps)
        parts.prior("beta", slopes, transform=Standardized(0, unit * steps))
    return mu


def _correlated(parts: ModelParts, system: System, values: list[Any]) -> list[Any]:
    """Add the correlations, and mix the standardised effects by them."""
    if not (design := system.design).pairs:
        return values
    location, spread = (own[design.is_correlation] for own in _by_parameter(parts, system)[:2])
    z = parts.prior("correlation_z", parameter_family(system.prior, unnamed=True)(location, spread))
    parts.record("correlation", correlations(design, z))
    return [sum(w * values[j] for j, w in row.items()) for row in correlation_root(design, z)]


def _in_groups(parts: ModelParts, system: System, values: list[Any]) -> list[Any]:
    """Add ``tau_ratio``, and multiply each level's effects by that of its group."""
    if not (design := system.design).copies:
        return values
    location, spread, per_unit = _by_parameter(parts, system)
    tau, sigma = parts.model["tau"], parts.model["sigma"]
    first, later = [index for index, _ in design.copies], slice(-len(design.copies), None)
    first_ratio = 2 * pt.log((tau[first] if len(values) > 1 else tau) / (sigma * per_unit[first]))
    ratio = _log_scale(system.prior, location[later] - first_ratio, spread[later])
    ratio = parts.prior("tau_ratio", ratio, default_transform=log)
    ratio = pt.concatenate([pt.ones((len(values) + len(design.pairs), *sigma.shape)), ratio])
    return [
        own * ratio[design.pattern.components[where]] if index in design.variance_groups else own
        for index, (own, where) in enumerate(zip(values, design.positions, strict=True))
    ]


def _by_feature(parts: ModelParts, name: str, values: Array) -> Any:
    return parts.data(name, values.reshape(parts.axes.shape(parts.dims["sigma"])))


def _by_parameter(parts: ModelParts, system: System) -> list[Array]:
    """The prior's locations and spreads, and the components' scales, to broadcast with sigma."""
    arrays = system.prior.location, system.prior.spread, system.design.scale
    return [values.reshape(-1, *(1,) * parts.model["sigma"].ndim) for values in arrays]


def _positive(unit: Any) -> dict[str, Any]:
    """The transforms of an SD of about the size ``unit``."""
    return {"default_transform": log, "transform": Standardized(pt.log(unit))}


def _log_scale(prior: Prior, location: Any, spread: Any) -> Any:
    """The distribution of an SD, given that of the logarithm of its square."""
    if np.isinf(prior.tail_df):
        return pm.LogNormal.dist(location / 2, spread / 2)
    family = parameter_family(prior, unnamed=True)
    return pm.CustomDist.dist(
        location / 2,
        spread / 2,
        dist=lambda mu, scale, size: pt.exp(family(mu, scale, size=size)),
        logp=lambda sd, mu, scale: pm.logp(family(mu, scale), pt.log(sd)) - pt.log(sd),
        class_name="LogStudentT",
    )


def effect_priors(parts: ModelParts, system: System, effects: list["Effect"]) -> dict[str, Any]:
    """Each effect's distribution, over its tau."""
    tails, priors = system.tails, {}
    for effect, where in zip(effects, system.design.positions, strict=True):
        shape = parts.axes.shape(effect.dims)
        priors[effect.variable] = usual = pm.Normal.dist(shape=shape)
        if tails and tails.shares[where].any():
            share, reach = (own[where].reshape(-1, *(1,) * len(shape[1:])) for own in tails[1:])
            outlier = pm.StudentT.dist(OUTLIER_DF, sigma=OUTLIER_SCALE * reach, shape=shape)
            weights = np.stack([1 - share, share], axis=-1)
            priors[effect.variable] = pm.Mixture.dist(weights, [usual, outlier], shape=shape)
    return priors


def trial_moments(
    parts: ModelParts, system: System, rows: Rows, hook: MeanHook | None
) -> tuple[Any, Any]:
    """Each trial's mean and noise SD, in its domain's units."""
    model, axes = parts.model, parts.axes
    cells = (rows.domains, rows.conditions)[: len(axes.dims(("domain", "condition")))]
    mean, sd = model["theta"][cells], model["sigma"]
    design = system.design
    covariates, sloped = np.hsplit(rows.covariates, [design.n_covariates])
    if design.n_covariates:
        mean += (covariates / system.basis.scale) @ model["beta"]
    for index, centred in enumerate(
        ((sloped - design.typical[design.sloped]) / design.slopes.scale).T
    ):
        mean += (model["slopes"][rows.domains, index].T * centred).T
    if "condition" in parts.dims["sigma"]:
        sd = pt.broadcast_to(sd, model["theta"].shape)[cells]
    units, noise = rows.units, rows.units * rows.noise_factor
    if mean.ndim == 1:
        units, noise = units[:, 0], noise[:, 0]
    if (units != 1).any():
        mean = units * mean
    if parts.choices.swappable or (noise != 1).any():
        sd = sd * parts.data("noise_factor", noise + np.zeros(axes.shape(("feature",))))
    return mean if hook is None else hook(mean), sd


def _fitted_noise(system: System) -> Array:
    """The scale of a weak prior on the noise variance, which all but rules out far smaller values.

    The rough guess will not do: it also holds what covariates explain and, without repeats, tau.
    """
    noise = MarginalFit.at_centre(system, 1).solution.noise
    return np.where(noise > 0, noise, system.prior.noise_guess)


def _mean_width(system: System, wide: bool) -> Array:
    """The prior SD of the means, in noise SDs."""
    prior, pooled = system.prior, system.statistics.pooled
    if wide or _is_fixed(system):
        return np.asarray(prior.fixed_precision**-0.5)
    total = pooled.total_squares / np.maximum(pooled.count - 1, 1) / prior.noise_guess
    return np.asarray(MEAN_WIDTH * np.sqrt(np.maximum(total, 1.0)))


def _is_fixed(system: System) -> bool:
    return bool(system.prior.varying.any() and not system.prior.used_df.any())


def _finish_flat(parts: ModelParts, system: System) -> None:
    """Make the prior flat in log sigma and, for ``method="direct"``, in tau squared."""
    if not system.prior.varying.all():
        raise ValueError(
            "Under a flat prior a constant feature has no posterior. Leave it out with features=."
        )
    for name, power in {"sigma": -1, "tau": system.prior.flat_power - 1}.items():
        is_free = any(variable.name == name for variable in parts.model.free_RVs)
        if power and is_free and name not in parts.choices.priors:
            pm.Potential(f"flat_{name}", power * pt.log(parts.model[name]).sum())
