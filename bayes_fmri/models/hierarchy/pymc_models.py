"""A system as a PyMC model, with its means integrated out or explicit."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import sparse

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.models.hierarchy.protocols import THETA, Axes, Dims, MeanHook, Rows
from bayes_fmri.models.hierarchy.system import System

# Up to this size, elementwise elimination is faster than one LAPACK call per feature.
_UNROLLED_SIZE = 4


def marginal_model(system: System, axes: Axes, dims: dict[str, Dims]) -> Any:
    """The variances, and the likelihood of the statistics with the means integrated out."""
    equations = system.equations
    with pm.Model(coords=axes.coords) as model:
        log_ratios, log_noise = _variances(system, axes, dims)
        log_det, residual = _eliminate(system, log_ratios)
        # Scaled as the samplers see it: the noise relative to its guess.
        count = equations.counts.sum(axis=0) - system.prior.used_df
        pm.Potential(
            "evidence", -0.5 * (log_det + count * log_noise + residual / pt.exp(log_noise)).sum()
        )
    if not model.free_RVs:
        raise ValueError(
            "With one domain and known noise there is no variance to sample. "
            "Use sampler='exact', or marginalize=False."
        )
    return model


def explicit_model(
    system: System, axes: Axes, dims: dict[str, Dims], rows: Rows | None, mean_hook: MeanHook | None
) -> Any:
    """Non-centred effects and, given rows, a likelihood with one entry per trial."""
    design, prior = system.design, system.prior
    n_features, scale = len(prior.centre), np.sqrt(prior.noise_guess)
    with pm.Model(coords=axes.coords) as model:
        log_ratios, log_noise = _variances(system, axes, dims)
        sigma = scale * pt.exp(log_noise / 2)
        shape = (design.n_fixed, n_features)
        if prior.flat_power:
            standard = pm.Flat("fixed_standardized", shape=shape)
        else:
            # Only a FixedPrior ties the means' prior to the noise.
            sd = pt.exp(log_noise * (prior.used_df == 0) / 2) / np.sqrt(prior.fixed_precision)
            standard = pm.Normal("fixed_standardized", 0.0, sd, shape=shape)
        mu = prior.centre + scale * standard[: design.n_conditions]
        slopes = scale * standard[design.n_conditions :]
        theta = mu[np.arange(len(design.levels)) % design.n_conditions]
        for index, component in enumerate(design.components):
            name = f"{component.name.replace(':', '_').replace('/', '_')}_standardized"
            effect = pm.Normal(name, shape=(int(design.sizes[index]), n_features))
            theta += sigma * pt.exp(log_ratios[index] / 2) * effect[design.levels[:, index]]
        if len(design.levels) * n_features < np.prod(axes.shape(THETA)):
            theta = pt.tile(theta, (axes.shape(THETA)[0], 1))  # Pooled: one mean for all domains.
        record("mu", mu, axes, dims["mu"])
        record("theta", theta, axes, THETA)
        if design.n_covariates:
            record("beta", slopes * system.basis.scale[:, None], axes, dims["beta"])
        if rows is not None:
            grid = [len(axes.coords.get(name, [0])) for name in THETA]
            sigma_grid = [
                n if name in dims["sigma"] else 1 for name, n in zip(THETA, grid, strict=True)
            ]
            cells = rows.domains, rows.conditions
            mean = theta.reshape(grid)[cells]
            if design.n_covariates:
                mean += rows.covariates @ slopes
            noise = pt.broadcast_to(sigma.reshape(sigma_grid), grid)[cells] * rows.noise_factor
            observe(rows, rows.units * mean, rows.units * noise, axes, mean_hook)
    return model


def record(name: str, value: Any, axes: Axes, dims: Dims) -> None:
    """Register ``value`` with the model in context, under the dims of the MAP attribute."""
    pm.Deterministic(name, value.reshape(axes.shape(dims)), dims=axes.dims(dims) or None)


def observe(rows: Rows, mean: Any, sd: Any, axes: Axes, mean_hook: MeanHook | None) -> None:
    """Add the normal likelihood of (trial, feature) values. A trial is one observation."""
    values = rows.values
    pm.modelcontext(None).add_coord("trial", rows.trials)
    shape = (len(values), *axes.shape(("feature",)))
    mean, sd = mean.reshape(shape), sd.reshape(shape)
    if mean_hook is not None:
        mean = mean_hook(mean)
    present = ~np.isnan(values).reshape(shape)

    def logp(value: Any, mean: Any, sd: Any) -> Any:
        density = pm.logp(pm.Normal.dist(mean, sd), value) * present
        return density.sum(axis=-1) if len(shape) == 2 else density

    def random(mean: Array, sd: Array, rng: np.random.Generator, size: Any) -> Array:
        return np.asarray(rng.normal(mean, sd))

    pm.CustomDist(
        "observed",
        mean,
        sd,
        logp=logp,
        random=random,
        signature="(f),(f)->(f)" if len(shape) == 2 else "(),()->()",
        observed=np.nan_to_num(values.reshape(shape).astype(float)),
        dims=("trial", *axes.dims(("feature",))),
    )


def _variances(system: System, axes: Axes, dims: dict[str, Dims]) -> tuple[Any, Any]:
    """The log ratios (component, feature), and the log of the noise variance over its guess."""
    prior = system.prior
    size, n_features = len(prior.location), len(prior.centre)

    def variable(family: Any, name: str, like: str, *parameters: Array) -> Any:
        shape = axes.shape(dims[like])
        parameters = tuple(np.reshape(parameter, shape) for parameter in parameters)
        return family(name, *parameters, dims=axes.dims(dims[like]) or None)

    log_ratios, log_noise = pt.zeros((size, n_features)), pt.zeros(n_features)
    if size and prior.flat_power:
        log_ratios = variable(pm.Flat, "log_ratio", "tau").reshape((size, n_features))
        # A constant feature has no evidence, so it gets a standard normal stand-in.
        slope = pt.where(prior.varying, prior.flat_power / 2, -log_ratios / 2)
        pm.Potential("flat_tau", (slope * log_ratios).sum())
    elif size:
        parameters = (a[:, None] + np.zeros(n_features) for a in (prior.location, prior.spread))
        log_ratios = variable(pm.Normal, "log_ratio", "tau", *parameters).reshape(
            (size, n_features)
        )
    if np.isfinite(prior.noise_df).all():
        squares = prior.noise_squares / prior.noise_guess
        if prior.flat_power:
            log_noise = variable(pm.Flat, "log_noise", "sigma").reshape((n_features,))
            df = np.where(prior.varying, -prior.flat_power * size, prior.noise_df)
            pm.Potential("flat_sigma", -0.5 * (df * log_noise + squares / pt.exp(log_noise)).sum())
        else:
            noise = variable(pm.InverseGamma, "noise", "sigma", prior.noise_df / 2, squares / 2)
            log_noise = pt.log(noise).reshape((n_features,))
    sigma = np.sqrt(prior.noise_guess) * pt.exp(log_noise / 2)
    record("sigma", sigma, axes, dims["sigma"])
    if size:
        record("tau", sigma * pt.exp(log_ratios / 2), axes, dims["tau"])
    return log_ratios, log_noise


def _eliminate(system: System, log_ratios: Any) -> tuple[Any, Any]:
    """The log determinant and residual squares of ``elimination.factorize``, as tensors.

    The largest domain type's deviations, and then its offsets, are diagonal blocks. What they
    leave is dense: the other types, the fixed effects and the data.
    """
    design, prior = system.design, system.prior
    order = design.elimination_order()
    n_inner = sum(
        design.components[i].columns == design.components[order[0]].columns for i in order
    )
    counts, columns, dense = _dense_columns(system, order[n_inner:])
    log_det: Any = pt.zeros(len(prior.centre))
    matrix = pt.as_tensor(dense)
    if n_inner:
        levels = design.levels[:, order[0]]
        indicator = sparse.csr_array((np.ones(len(levels)), (levels, np.arange(len(levels)))))
        weight = indicator @ counts
        totals = indicator @ (counts[:, None] * columns).reshape(len(levels), -1)
        totals = pt.as_tensor(totals.reshape(len(weight), *columns.shape[1:]))
        for step, component in enumerate(order[:n_inner]):
            if step:  # From a level's deviations to its offset.
                weight = weight.reshape((-1, design.n_conditions, len(prior.centre))).sum(axis=1)
                totals = totals.reshape((-1, design.n_conditions, *columns.shape[1:])).sum(axis=1)
            ratio = pt.exp(log_ratios[component])
            kept = 1 / (1 + ratio * weight)
            log_det -= pt.log(kept).sum(axis=0)
            matrix -= ratio * _gram(kept, totals)
            weight, totals = kept * weight, kept[:, None] * totals

    outer = order[n_inner:]
    parts = [pt.tile(pt.exp(-log_ratios[i]), (int(design.sizes[i]), 1)) for i in outer]
    fixed = np.tile(prior.fixed_precision, (design.n_fixed + 1, 1))
    fixed[-1] = ~prior.varying  # Keeps a constant feature's matrix positive definite.
    log_det += sum(int(design.sizes[i]) * log_ratios[i] for i in outer)
    size = len(dense)
    matrix += np.eye(size)[:, :, None] * pt.concatenate([*parts, fixed])
    if size > _UNROLLED_SIZE:
        root = pt.linalg.cholesky(matrix.transpose(2, 0, 1))
        pivots = root[:, np.arange(size), np.arange(size)] ** 2
        return log_det + pt.log(pivots[:, :-1]).sum(axis=1), pivots[:, -1]
    entries = {(i, j): matrix[i, j] for i in range(size) for j in range(i, size)}
    for k in range(size - 1):
        log_det += pt.log(entries[k, k])
        for i, j in [pair for pair in entries if pair[0] > k]:
            entries[i, j] -= entries[k, i] * entries[k, j] / entries[k, k]
    return log_det, entries[size - 1, size - 1]


def _gram(weights: Any, columns: Any) -> Any:
    """The weighted products of columns, summed over rows: (column, column, feature)."""
    if columns.type.shape[1] <= _UNROLLED_SIZE:
        return ((weights[:, None] * columns)[:, :, None] * columns[:, None]).sum(axis=0)
    weighted = (weights[:, None] * columns).transpose(2, 1, 0)
    return (weighted @ columns.transpose(2, 0, 1)).transpose(1, 2, 0)


def _dense_columns(system: System, outer: list[int]) -> tuple[Array, Array, Array]:
    """Counts, the cells' dense columns (cell, column, feature), and their normal equations."""
    design, equations, prior = system.design, system.equations, system.prior
    n_cells, n_features = equations.means.shape
    indicators = [np.eye(design.sizes[i])[design.levels[:, i]] for i in outer]
    indicators.append(np.eye(design.n_conditions)[np.arange(n_cells) % design.n_conditions])
    size = sum(block.shape[1] for block in indicators) + design.n_covariates + 1
    require_memory(
        48 * (n_cells + size) * size * n_features,
        f"The PyMC model of {n_features} features",
        "Choose fewer with features=, or use sampler='exact'.",
    )
    scale = np.sqrt(prior.noise_guess)
    data = (equations.means - prior.centre) / scale
    parts = [np.hstack(indicators)[:, :, None], equations.covariate_means, data[:, None]]
    columns = np.concatenate([part + np.zeros(n_features) for part in parts], axis=1)
    counts = equations.counts + np.zeros(n_features)
    normal = np.einsum("cif,cjf->ijf", counts[:, None] * columns, columns, optimize=True)
    first = size - 1 - design.n_covariates
    normal[first:-1, first:-1] += equations.covariate_products[:, :-1]
    normal[first:-1, -1] += equations.covariate_products[:, -1] / scale
    normal[-1, first:-1] = normal[first:-1, -1]
    normal[-1, -1] += equations.squares.sum(axis=0) / prior.noise_guess
    return counts, columns, normal
