"""Between the fitted model and labelled arrays: maps, the posterior's layout, and its draws."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import linear_sum_assignment

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.models.factors.maps import loadings_sd
from bayes_fmri.models.factors.model import Domain, FactorModel
from bayes_fmri.models.factors.readout import Readout
from bayes_fmri.models.factors.sharing import factor_names
from bayes_fmri.models.factors.targets import excess_variance

# Predictions average over at most this many evenly spaced draws.
_MOST_DRAWS = 400
# The prior SD of a feature's mean, in SDs of the data, as in the other families.
_MEAN_WIDTH = 2.5
# The least variance between the domains' offsets, relative to that within a domain.
_LEAST_BETWEEN = 1e-3

DIMS: dict[str, tuple[str, ...]] = {
    "sigma": ("feature",),
    "loadings": ("factor", "feature"),
    "inclusion": ("factor", "feature"),
    "weights": ("group", "target", "factor"),
    "relative_weights": ("group", "target", "free_factor"),
    "offset_standardized": ("feature", "domain"),
    "scores": ("unit", "free_factor"),
}


class FittedPriors(NamedTuple):
    """The priors that the fast path learnt, in the input's units."""

    noise_df: Array  # (feature,)
    noise_scale: Array  # (feature,)
    is_on: Array  # (factor, feature)
    density: Array  # (factor, feature)
    widths: Array  # (factor, feature, 2) the spike's and the slab's SD, in noise SDs
    weight_sd: Array  # (group, target, free_factor) zero on factors that a group lacks
    centre: Array  # (feature,)
    width: Array  # (feature,)
    tau: Array  # (feature,) the SD of the domains' offsets


@dataclass
class DrawLayout:
    """Some voxels of every space, side by side, under all the model's factors."""

    model: FactorModel
    names: list[Array]  # every feature's, for each space
    chosen: list[Array]  # the columns wanted of each space
    domains: list[Any]  # their names
    own_voxels: bool

    @cached_property
    def voxels(self) -> list[Array]:
        """The chosen columns that vary, numbered among the varying ones."""
        varying = [space.voxels.varying for space in self.model.spaces]
        return [
            (np.cumsum(mask) - 1)[columns[mask[columns]]]
            for mask, columns in zip(varying, self.chosen, strict=True)
        ]

    @cached_property
    def spans(self) -> list[slice]:
        """Where each space's voxels lie along the ``feature`` dimension."""
        edges = np.cumsum([0, *map(len, self.voxels)]).tolist()
        return [slice(edges[s], edges[s + 1]) for s in range(len(self.voxels))]

    def labels(self, s: int) -> Array:
        """The ``feature`` coordinates of space ``s``: names, after ``domain:`` if it has one."""
        names = self.names[s][self.model.spaces[s].voxels.varying][self.voxels[s]]
        if not self.own_voxels:
            return names
        return np.array([f"{self.domains[s]}:{name}" for name in names])

    @cached_property
    def sd(self) -> Array:
        """Each feature's SD within domains."""
        return self.per_voxel([space.voxels.sd for space in self.model.spaces])

    def coords(self) -> dict[str, Any]:
        """The coordinates of the posterior. Domains have offsets where several share voxels."""
        factors, n_targets = factor_names(self.model), self.model.n_targets
        coords: dict[str, Any] = {
            "factor": factors,
            "feature": np.concatenate([self.labels(s) for s in range(len(self.voxels))]),
            "group": np.arange(len(self.model.groups)),
            "target": factors[:n_targets],
            "free_factor": factors[n_targets:],
            "domain": self.domains[: len(self.model.domains)] if len(self.offsets) > 1 else [],
        }
        return {name: labels for name, labels in coords.items() if len(labels)}

    @cached_property
    def offsets(self) -> Array:
        """The fast path's offsets: (n_domains, feature), or one row for domains' own voxels."""
        model = self.model
        each = [d.mean - d.centre @ model.spaces[d.space].loadings.mean for d in model.domains]
        rows = [self.per_voxel(each)] if self.own_voxels else [self.per_voxel([e]) for e in each]
        return np.asarray(rows * self.sd)

    @cached_property
    def priors(self) -> FittedPriors:
        """The priors of the PyMC models."""
        model, fits = self.model, [space.loadings for space in self.model.spaces]
        shape = self.per_voxel([np.full(len(f.precision), f.prior.noise_shape) for f in fits])
        rate = self.per_voxel([fit.prior.noise_rate for fit in fits])
        is_on = self.gather([fit.active[:, None] for fit in fits]) > 0
        spike, slab, density = (
            self.gather([getattr(fit.prior, name)[:, None] for fit in fits])
            for name in ("spike", "slab", "density")
        )
        weight_sd = np.zeros((len(model.groups), model.n_targets, model.n_factors))
        for own, group in zip(weight_sd, model.groups, strict=True):
            own[:, group.factors[model.n_targets :]] = group.link.relevance**-0.5
        widths = np.where(is_on[..., None], np.stack([spike, slab], -1), 1 / self._dof[:, None])
        # From the offsets themselves, which include the domains that were added later.
        counts = np.array([domain.count for domain in model.domains[: len(self.offsets)]])
        between = max(excess_variance(self.offsets / self.sd, counts), _LEAST_BETWEEN)
        return FittedPriors(
            2 * shape,
            self.sd * np.sqrt(rate / shape),
            is_on,
            np.where(is_on, density, 0.5),
            np.sqrt(widths),
            weight_sd[:, :, model.n_targets :],
            self.offsets.mean(axis=0),
            _MEAN_WIDTH * self.sd * np.sqrt(1 + between),
            self.sd * np.sqrt(between),
        )

    @cached_property
    def start(self) -> dict[str, Array]:
        """The fast path's values of the PyMC models' free variables, but for the scores."""
        start = {str(name): values.values for name, values in self.estimates().items()}
        weights = np.linalg.solve(self.target_roots(), start["weights"])
        start["relative_weights"] = weights[..., self.model.n_targets :]
        start["mu"] = self.priors.centre
        return start | {"offset_standardized": ((self.offsets - start["mu"]) / self.priors.tau).T}

    def standard_errors(self) -> dict[str, Array]:
        """Rough posterior SDs, on the scale that samplers see."""
        counts = np.array([max(group.count, 1) for group in self.model.groups])
        error = self.start["sigma"] / np.sqrt(self._dof)
        weights = np.minimum(counts[:, None, None] ** -0.5, self.priors.weight_sd)
        return {
            "sigma": (2 * self._dof) ** -0.5,
            "loadings": error,
            "mu": error,
            "relative_weights": np.where(weights, weights, 1.0),
        }

    @property
    def _dof(self) -> Array:
        spaces = self.model.spaces
        return self.per_voxel([np.full(len(s.voxels.sd), s.statistics.dof) for s in spaces])

    def target_roots(self) -> Array:
        """The Cholesky factor of each group's target noise, (group, target, target)."""
        return np.linalg.cholesky([group.link.noise for group in self.model.groups])

    def gather(self, values: list[Array]) -> Array:
        """Lay out each space's ``values``, (its factors, its voxels or 1), with zeros elsewhere."""
        full = np.zeros((self.model.n_factors, self.spans[-1].stop))
        for s, (space, own) in enumerate(zip(self.model.spaces, values, strict=True)):
            every = np.broadcast_to(own, space.loadings.mean.shape)
            full[space.factors, self.spans[s]] = every[:, self.voxels[s]]
        return full

    def per_voxel(self, values: list[Array]) -> Array:
        """Lay out each space's ``values``, (its voxels,)."""
        return np.concatenate([own[at] for own, at in zip(values, self.voxels, strict=True)])

    def weights(self) -> Array:
        """The fast path's weights, (group, target, factor), zero on factors a group lacks."""
        model = self.model
        weights = np.zeros((len(model.groups), model.n_targets, model.n_factors))
        for own, group in zip(weights, model.groups, strict=True):
            own[:, group.factors[model.n_targets :]] = group.link.weights
        return weights

    def map(self, s: int, name: str) -> xr.DataArray:
        """The ``loadings``, ``loadings_sd`` or ``inclusion`` of every feature of space ``s``."""
        space, fit = self.model.spaces[s], self.model.spaces[s].loadings
        if name == "inclusion":
            values = fit.inclusion
        else:
            values = fit.mean if name == "loadings" else loadings_sd(self.model, s)
            values = values * space.voxels.sd
        full = np.zeros((self.model.n_factors, len(self.names[s])))
        full[space.factors] = space.voxels.spread(values)
        coords = {"factor": factor_names(self.model), "feature": self.names[s]}
        return xr.DataArray(full, coords, list(coords), name)

    def estimates(self) -> xr.Dataset:
        """The fast path's values of the posterior's variables."""
        fits = [space.loadings for space in self.model.spaces]
        sd, spread = self.sd, [loadings_sd(self.model, s) for s in range(len(fits))]
        dims = ("factor", "feature")
        variables = {
            "loadings": (dims, self.gather([fit.mean for fit in fits]) * sd),
            "loadings_sd": (dims, self.gather(spread) * sd),
            "sigma": ("feature", self.per_voxel([s.noise for s in self.model.spaces]) ** 0.5 * sd),
            "weights": (("group", "target", "factor"), self.weights()),
        }
        return xr.Dataset(variables, self.coords())

    def masked(self, draws: xr.Dataset) -> xr.Dataset:
        """Set to zero the loadings and weights that are off, which only their prior moves."""
        masks = {"loadings": self.priors.is_on, "relative_weights": self.priors.weight_sd > 0}
        return draws.assign({name: draws[name] * on for name, on in masks.items() if name in draws})

    def align(self, posterior: xr.Dataset, groups_of_units: Array) -> xr.Dataset:
        """Permute and flip each draw's free factors to match the fast path's, group by group.

        Only factors that are on in the same places can trade theirs.
        """
        model, posterior, n_targets = self.model, self.masked(posterior), self.model.n_targets
        standard = (self.start["loadings"] / self.start["sigma"] ** 2)[n_targets:]
        places = np.hstack([self.priors.is_on, model.activity(every=True).T])[n_targets:]
        axes = {name: {"factor", "free_factor"} & set(posterior[name].dims) for name in posterior}
        moved = {n: posterior[n].transpose(..., *axis) for n, axis in axes.items() if axis}
        moved = {name: each.copy(data=np.array(each)) for name, each in moved.items()}
        # Each variable as (chain, draw, ..., free factor).
        arrays = {n: each.values[..., each.shape[-1] - len(places) :] for n, each in moved.items()}
        for g in range(len(model.groups) if len(places) else 0):
            spans = [span for span, s in zip(self.spans, model.spaces, strict=True) if s.group == g]
            columns = np.r_[tuple(spans)]
            parts = {"feature": columns, "group": [g], "unit": np.flatnonzero(groups_of_units == g)}
            overlaps = standard[:, columns] @ arrays["loadings"][:, :, columns]
            gains = np.where((places[:, None] == places).all(axis=2), np.abs(overlaps), -np.inf)
            gains += 1e-9 * np.eye(len(places))  # Factors that the group lacks stay where they are.
            orders = np.array([[linear_sum_assignment(-m)[1] for m in chain] for chain in gains])
            signs = np.where(np.take_along_axis(overlaps, orders[..., None], -1)[..., 0] < 0, -1, 1)
            for name, values in arrays.items():
                at, middle = parts[str(moved[name].dims[2])], tuple(range(2, values.ndim - 1))
                turned = np.take_along_axis(values[:, :, at], np.expand_dims(orders, middle), -1)
                values[:, :, at] = turned * (name == "inclusion" or np.expand_dims(signs, middle))
        return posterior.assign(
            {n: each.transpose(*posterior[n].dims) for n, each in moved.items()}
        )

    def readouts(self, s: int, posterior: Any) -> tuple[list[Readout], Array]:
        """Return a readout of space ``s`` for each draw, and the voxels that they read."""
        draws, voxels = self._draws(s, posterior)
        return [Readout(*draw, self.model.n_targets) for draw in draws], voxels

    def covariance(self, domain: Domain, posterior: Any) -> pd.DataFrame:
        """The covariance between ``domain``'s voxels, from the fast path or the mean over draws."""
        space = self.model.spaces[domain.space]
        if posterior is None:
            readout = self.model.readout(domain.space)
            draws = [(readout.loadings, readout.noise, readout.covariance)]
            voxels = self.voxels[domain.space]
        else:
            draws, voxels = self._draws(domain.space, posterior)
        require_memory(24.0 * len(voxels) ** 2, "The covariance", "Work from loadings_ instead.")
        total = np.zeros((len(voxels), len(voxels)))
        for loadings, noise, factors in draws:
            on = loadings * domain.switches[:, None]
            total += on.T @ factors @ on
            total[np.diag_indices_from(total)] += noise
        unit = space.voxels.sd[voxels] * domain.scale
        names = self.names[domain.space][space.voxels.varying][voxels]
        return pd.DataFrame(total * np.outer(unit, unit / len(draws)), names, names)

    def _draws(self, s: int, posterior: Any) -> tuple[list[tuple[Array, Array, Array]], Array]:
        """Standardised loadings, noise variances and factor covariance of space ``s``, by draw."""
        from bayes_fmri.inference.results import get_group

        model, space = self.model, self.model.spaces[s]
        draws = get_group(posterior, "posterior")
        if not np.array_equal(draws.coords.get("factor", []), factor_names(model)):
            raise ValueError("The posterior has other factors: it was drawn from another fit.")
        voxels = pd.Index(self.labels(s)).get_indexer(draws["feature"].values)
        if (voxels < 0).all():
            raise ValueError("The posterior has none of this domain's features.")
        draws = draws.isel(feature=voxels >= 0, factor=space.factors, group=space.group)
        voxels = voxels[voxels >= 0]
        step = -(-draws.sizes["chain"] * draws.sizes["draw"] // _MOST_DRAWS)
        loadings, sigma, weights = (
            np.concatenate(draws[name].values)[::step] for name in ("loadings", "sigma", "weights")
        )
        if "nu" in draws:  # The best linear readout weighs each feature by its noise's variance.
            nu = np.maximum(np.concatenate(draws["nu"].values)[::step], 2.5)
            sigma = sigma * np.sqrt(nu / (nu - 2))
        # The draws give the part of the target's covariance that the free factors explain.
        target, free = slice(model.n_targets), slice(model.n_targets, None)
        fitted = model.readout(s).covariance
        covariance = np.tile(np.eye(len(fitted)), (len(weights), 1, 1))
        explained = weights[:, :, free]
        covariance[:, target, free], covariance[:, free, target] = explained, explained.mT
        noise = fitted[target, target] - fitted[target, free] @ fitted[free, target]
        covariance[:, target, target] = noise + explained @ explained.mT
        sd = space.voxels.sd[voxels]
        return list(zip(loadings / sd, (sigma / sd) ** 2, covariance, strict=True)), voxels
