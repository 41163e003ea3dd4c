"""A spatial fit as PyMC models and as draws, under the names that every model uses."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import polygamma

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.progress import track
from bayes_fmri.inference.choices import DEFAULT_CHOICES, ModelChoices
from bayes_fmri.models.hierarchy.checks import IndependentChecks
from bayes_fmri.models.hierarchy.deletion import Deletion
from bayes_fmri.models.hierarchy.effects import Route, Units
from bayes_fmri.models.hierarchy.protocols import Axes, Dims, GridDraws, MeanHook, Rows
from bayes_fmri.models.hierarchy.unit_density import UnitDensity, draw_blocks
from bayes_fmri.models.hierarchy.whitening import Whitening
from bayes_fmri.models.spatial.basis import DENSE_LIMIT
from bayes_fmri.models.spatial.spectra import SAMPLED

if TYPE_CHECKING:
    from bayes_fmri.models.spatial.fit import SpatialFit

# With more cells than this, or more features than DENSE_LIMIT, a solve for every draw of the
# strengths is slow, and the strengths are so well determined that it changes little.
_MOST_CELLS = 64


@dataclass(frozen=True)
class SpatialPosterior:
    """The posterior at ``features``. Draws are given the data at every feature of the graph."""

    fit: "SpatialFit"
    features: Array
    axes: Axes
    is_explicit: bool = False  # Whether the draws are of the model of these features alone.

    def under(self, choices: ModelChoices) -> "SpatialPosterior":
        """As the explicit model has it."""
        return replace(self, is_explicit=True)

    @cached_property
    def latent(self) -> tuple[dict[str, Dims], dict[str, Any]]:
        """The dims of each term's maps, and the labels of new dims."""
        dims: dict[str, Dims] = {}
        coords = {self._live_dim: np.asarray(self.axes.coords["feature"])[self._is_live]}
        for term in self.fit.terms:
            name = re.sub(r"\W", "_", term.name)
            dims[f"{name}_maps"] = f"{name}_map", self._live_dim
            coords[f"{name}_map"] = np.arange(term.design.shape[1])
        return dims, coords

    def held_fixed(self, route: Route) -> list[str]:
        """What was fitted to the same examples, and is not drawn."""
        held = ["sigma", "the noise's correlation", "the fields' orders and blurs"]
        if route == "exact":
            return ["the fields' variances and ranges, and tau (NUTS draws these)", *held]
        is_plugged_in = route == "marginal" and self._is_large
        return ["the variances and ranges that the maps are drawn under"] * is_plugged_in + held

    def marginal_model(self) -> Any:
        """The PyMC model of the strengths, with every map integrated out."""
        from bayes_fmri.models.hierarchy.pymc_parts import ModelParts
        from bayes_fmri.models.spatial.pymc_fields import Fields

        parts = ModelParts(self.axes, self.fit.dims, DEFAULT_CHOICES)
        with parts.model:
            Fields(self.fit.fields, parts).add_marginal_likelihood()
        return parts.finish()

    def explicit_model(
        self, rows: Rows | None, mean_hook: MeanHook | None, choices: ModelChoices = DEFAULT_CHOICES
    ) -> Any:
        """The PyMC model of these features alone, every map explicit; without rows, the prior."""
        import pytensor.tensor as pt

        from bayes_fmri.models.hierarchy.pymc_parts import ModelParts
        from bayes_fmri.models.spatial.pymc_fields import Fields

        fit, (live,) = self.fit, np.nonzero(self._is_live)
        if not len(live):
            raise ValueError("The chosen features are all constant, so there is nothing to model.")
        parts = ModelParts(Axes(self.axes.coords | self.latent[1]), fit.dims, choices)
        with parts.model:
            fields = Fields(fit.fields.alone(self._picked), parts)
            rotated = fit.fields.rotated[:, self._picked]
            effects = fields.add_maps(self.latent[0], rotated, *self._level_prior(choices))
            for name in self._map_names:
                sums = fit.sums(name)
                maps = pt.as_tensor(self._constants * sums[:, :1])[:, live].set(sums @ effects)
                parts.record(name, maps.reshape(self.axes.shape(fit.dims[name])))
            parts.record("sigma", fit.estimate("sigma")[self.features])
            nu = parts.elliptical()
            if rows is None:
                return parts.finish()
            mean = rows.units * self._trial_sums(rows) @ effects
            mean = mean if mean_hook is None else mean_hook(mean)
            values, sd = rows.values[:, live], (rows.units * rows.noise_factors)[:, live]
            noise = self._noise_root, nu, self._whitening(rows)
            parts.observe_jointly(rows, values, mean, sd, *noise, self._live_dim)
        return parts.finish()

    def exact_draws(self, n_draws: int, rng: np.random.Generator) -> dict[str, Array]:
        """Independent draws of the maps, given the learnt strengths."""
        fields = self.fit.fields
        maps = self._named(fields.draw(np.eye(len(fields.effects)), n_draws, self._picked, rng))
        return maps | {name: np.tile(self.fit.estimate(name), (n_draws, 1)) for name in SAMPLED}

    def recover(self, draws: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """Complete the draws of the strengths with a draw of the maps for each."""
        fields = self.fit.fields
        sampled = np.stack([draws[name] for name in SAMPLED], axis=-1)
        strengths = np.repeat(fields.spectra.strengths[None], len(sampled), axis=0)
        strengths[..., : len(SAMPLED)] = sampled
        if self._is_large:
            maps = self.exact_draws(len(strengths), rng)
        else:
            each = [
                fields.draw_at(row, rng)[:, self._picked] for row in track(strengths, "Drawing")
            ]
            maps = self._named(np.array(each))
        scale = self.fit.expand(fields.scale)[self.features]
        if self.fit.effect_names:
            maps["tau"] = self.fit.tau_ratios(strengths)[..., None] * scale
        return maps | {name: draws[name] for name in SAMPLED}

    def pointwise_log_likelihood(self, draws: GridDraws, rows: Rows, n_jobs: int | None) -> Array:
        """Of shape (n_draws, n_examples), with the noise's correlation between the features."""
        whitening, live = self._whitening(rows), self._is_live
        factor, present = rows.noise_factors[:, live], whitening.stretch > 0
        # Rescaling only the gap from the fitted mean lets the draws be whitened once for all rows.
        fitted = rows.units * self._trial_sums(rows) @ self.fit.fields.effects[:, self._picked]
        values = fitted + np.nan_to_num(rows.values[:, live] - fitted) * whitening.stretch
        scores = np.empty((len(draws.theta), len(values)))
        for place, whitener in enumerate(whitening.whiteners):
            at = whitening.places == place
            whitener = whitener.T[:, present[at][0]]  # Its rows for missing features are zero.
            used, domains = np.unique(rows.domains[at], return_inverse=True)
            theta, slopes = (
                np.tensordot(maps[..., live], whitener, 1)
                for maps in (draws.theta[:, used], draws.slopes)
            )
            white = GridDraws(theta, np.ones((len(theta), 1, 1, theta.shape[-1])), slopes)
            own = rows.take(at)._replace(
                values=values[at] @ whitener,
                domains=domains,
                noise_factor=factor[at][:, present[at][0]],
            )
            scores[:, at] = IndependentChecks().pointwise_log_likelihood(white, own, n_jobs)
        return np.asarray(scores - whitening.log_det / 2)

    def log_likelihood_by(
        self, units: Units, draws: dict[str, Array], rows: Rows, is_bounded: bool
    ) -> Array:
        """Of shape (n_draws, n_sets), with each unit's own maps integrated out."""
        terms, live = self.fit.terms, self._is_live
        own_names = np.array(self.fit.effect_names)[units.owns(self.fit.system.design.components)]
        term_of = np.repeat(np.arange(len(terms)), [term.design.shape[1] for term in terms])
        roots = {t: self._prior_root(t, draws) for t, x in enumerate(terms) if x.name in own_names}
        is_own, sums = np.isin(term_of, [*roots]), self._trial_sums(rows)
        shared = [draws[name] for t, name in enumerate(self.latent[0]) if t not in roots]
        maps, nu = np.hstack(shared), draws.get("nu")
        sigma = np.linalg.norm(self._noise_root, axis=1)
        correlation = self._noise_root @ self._noise_root.T / np.outer(sigma, sigma)
        seen = rows._replace(values=rows.values[:, live], noise_factor=rows.noise_factors[:, live])
        shifts = enumerate(self._left_out_scale(rows, units.codes))
        sets = [(at, shift) for unit, shift in shifts for at in units.sets(unit)]
        scores = np.empty((len(maps), len(sets)))
        for column, (at, shift) in enumerate(sets):
            own = is_own & sums[at].any(axis=0)
            root = block_diag(*(shift[:, None] * roots[t] for t in term_of[own]))[None, None]
            density = UnitDensity(
                seen.take(at), sums[at][:, own], correlation, (sigma * shift)[None], root
            )
            size = len(sigma) * at.sum() if nu is None else len(root[0, 0]) ** 2
            for some in draw_blocks(len(maps), size):
                mean = sums[at][:, ~is_own] @ maps[some]
                tails = None if nu is None else nu[some, None]
                scores[some, column] = density.log_density(mean, tails)
        return scores

    def _prior_root(self, term: int, draws: dict[str, Array]) -> Array:
        """A root of the covariance of one of a term's maps, at the draws' mean strengths."""
        fields, features = self.fit.fields, self._picked
        if self.is_explicit:
            fields, features = fields.alone(features), np.arange(len(features))
        strengths = fields.spectra.strengths.copy()
        strengths[:, : len(SAMPLED)] = np.transpose([draws[name].mean(axis=0) for name in SAMPLED])
        spectra = fields.spectra.at(strengths)
        root = fields.root(features, lambda at: spectra(at)[0][:, term])
        return np.asarray(fields.scale[features, None] * root)

    def replicate(self, draws: GridDraws, rows: Rows, rng: np.random.Generator) -> Array:
        """New data like ``rows``, of shape (n_draws, n_examples, n_features)."""
        root, live = self._noise_root, self._is_live
        factor = rows.noise_factors[:, live]
        copies = draws.theta[:, rows.domains, rows.conditions]
        for copy, slopes in zip(copies, draws.slopes, strict=True):
            copy += rows.covariates @ slopes
            copy[:, live] += factor * (rng.standard_normal(factor.shape) @ root.T)
            copy *= rows.units
        return copies

    def _level_prior(self, choices: ModelChoices) -> tuple[float, Array]:
        """The data's mean, and SDs on their scale for the population's levels.

        The fast path's are so vague, and about zero, that a prior check would say nothing.
        """
        from bayes_fmri.models.hierarchy.explicit import MEAN_WIDTH

        if choices.wide:
            return 0.0, np.full(len(self.fit.terms), np.nan)
        pooled, live = self.fit.statistics.pooled, self.fit.live
        within = (pooled.total_squares / np.maximum(pooled.count - 1, 1))[live].mean()
        sd = np.sqrt(max(within, (self.fit.fields.scale**2).mean()) + pooled.mean[live].var())
        steps = [np.square(t.design).sum(axis=1).mean() or 1.0 for t in self.fit.terms]
        widths = np.where([t.population for t in self.fit.terms], MEAN_WIDTH * sd, np.nan)
        return float(pooled.mean[live].mean()), widths / np.sqrt(steps)

    @cached_property
    def _noise_root(self) -> Array:
        fields = self.fit.fields
        return np.asarray(fields.scale[self._picked, None] * fields.noise_root(self._picked))

    def _whitening(self, rows: Rows) -> Whitening:
        stretch = ~np.isnan(rows.values[:, self._is_live]) / self._left_out_scale(rows)
        return Whitening.of(self._noise_root @ self._noise_root.T, stretch)

    def _left_out_scale(self, rows: Rows, units: Array | None = None) -> Array:
        """Each live feature's noise SD without each example or unit, over the fitted one.

        The SDs are not drawn, so a likelihood that kept them would be a score on training data.
        """
        fit, system = self.fit, self.fit.system.select(self.features)
        if np.isinf(system.prior.noise_df).all():
            n_units = len(rows.values) if units is None else units.max() + 1
            return np.ones((n_units, len(self._picked)))
        left_out = Deletion.of(system, rows, units)
        # `moderate` kept this share of each log variance, to judge by the spread that is left.
        spread = np.log(fit.fields.scale**2).var() / polygamma(1, left_out.freedom / 2)
        kept = (np.sqrt(spread**2 + 4 * spread) - spread) / 2
        return np.asarray(left_out.noise_shift()[:, self._is_live] ** (kept / 2))

    def _trial_sums(self, rows: Rows) -> Array:
        """Each example's mean as weights on the effects."""
        fit, n_conditions = self.fit, self.fit.system.design.n_conditions
        sums = fit.cell_sums[rows.domains * n_conditions + rows.conditions]
        return np.asarray(sums + rows.covariates @ fit.fixed_sums[n_conditions:])

    @property
    def _is_large(self) -> bool:
        fields = self.fit.fields
        return len(fields.scale) > DENSE_LIMIT or len(fields.rotated) > _MOST_CELLS

    @property
    def _live_dim(self) -> str:
        return "feature" if self._is_live.all() else "varying_feature"

    @property
    def _map_names(self) -> list[str]:
        return [name for name in ("theta", "mu", "beta") if name in self.fit.dims]

    @property
    def _sums(self) -> Array:
        return np.vstack([self.fit.sums(name) for name in self._map_names])

    @property
    def _is_live(self) -> Array:
        return np.isin(self.features, self.fit.live)

    @property
    def _picked(self) -> Array:
        """The chosen features that are live, as positions among the live ones."""
        return np.searchsorted(self.fit.live, self.features[self._is_live])

    @property
    def _constants(self) -> Array:
        return self.fit.expand(np.zeros(len(self.fit.live)), 1.0)[self.features]

    def _named(self, effects: Array) -> dict[str, Array]:
        """Name draws (draw, effect, picked) and their sums, and add what is held fixed."""
        fit, draws = self.fit, self._sums @ effects
        if not self._is_live.all():
            picked, draws = draws, np.tile(self._constants * self._sums[:, :1], (len(draws), 1, 1))
            draws[..., self._is_live] = picked
        ends = np.cumsum([len(fit.sums(name)) for name in self._map_names])
        named = dict(zip(self._map_names, np.split(draws, ends[:-1], axis=1), strict=True))
        for name in ("sigma", "tau") if fit.effect_names else ("sigma",):
            named[name] = np.repeat(fit.estimate(name)[None, ..., self.features], len(draws), 0)
        ends = np.cumsum([term.design.shape[1] for term in fit.terms])
        return named | dict(zip(self.latent[0], np.split(effects, ends[:-1], axis=1), strict=True))
