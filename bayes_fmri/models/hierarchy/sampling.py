"""A hierarchical fit's draws and checks, labelled as its estimates are."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
import xarray as xr

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.inference.choices import DEFAULT_CHOICES, ModelChoices
from bayes_fmri.inference.results import Groups
from bayes_fmri.inference.samplers import draw_predictive, draw_prior, log_density
from bayes_fmri.inference.sampling import Gibbs, Nuts
from bayes_fmri.models.hierarchy.effects import EffectsPosterior, Route, Units
from bayes_fmri.models.hierarchy.posterior import SystemPosterior
from bayes_fmri.models.hierarchy.protocols import (
    THETA,
    Axes,
    Dims,
    GridDraws,
    MeanHook,
    MeansFit,
    Posterior,
    Rows,
)

_OBSERVED = ("trial", "feature")


class FullPosterior(Posterior, Protocol):
    """A posterior whose draws hold every free variable of its explicit model."""

    @property
    def latent(self) -> tuple[dict[str, Dims], dict[str, Any]]:
        """The dims of the variables that have no fitted attribute, and the labels of new dims."""

    def held_fixed(self, route: Route) -> list[str]:
        """What was fitted to the same examples, and is not drawn."""

    def explicit_model(
        self, rows: Rows | None, mean_hook: MeanHook | None, choices: ModelChoices = DEFAULT_CHOICES
    ) -> Any:
        """The PyMC model with every mean explicit; without rows, only the prior."""

    def under(self, choices: ModelChoices) -> "FullPosterior":
        """The posterior as the explicit model has it."""

    def log_likelihood_by(
        self, units: Units, draws: dict[str, Array], rows: Rows, is_bounded: bool
    ) -> Array:
        """Of shape (n_draws, n_sets), with each unit's own effects integrated out."""


@dataclass(frozen=True)
class FitSampling:
    """The ``Sampleable`` of some features of a fit, by way of its marginal model."""

    fit: MeansFit
    features: Array
    axes: Axes
    rows: Rows | None
    n_jobs: int | None
    choices: ModelChoices
    mean_hook: MeanHook | None
    fixed_scales: list[str]

    @property
    def defaults(self) -> dict[str, Any]:
        """Every such model has independent draws."""
        return {"sampler": "exact", "tune": 1000}

    @cached_property
    def posterior(self) -> FullPosterior:
        """The family's own part."""
        posterior = self.fit.posterior(self.features, self.axes, self.n_jobs)
        is_plain = type(posterior) is SystemPosterior
        return EffectsPosterior(**vars(posterior)) if is_plain else cast(FullPosterior, posterior)

    @property
    def n_parameters(self) -> int:
        """The number of values in one draw."""
        dims, coords = self.posterior.latent
        axes = Axes(self.axes.coords | coords)
        return sum(int(np.prod(axes.shape(own))) for own in (self.fit.dims | dims).values())

    @property
    def observed(self) -> xr.DataArray | None:
        """The examples, if the caller passed them."""
        return None if self.rows is None else self._label(self.rows.values, _OBSERVED)

    def explicit_model(self, **changes: bool) -> Any:
        """The PyMC model with every mean explicit."""
        choices = replace(self.choices, **cast(Any, changes))
        return self.posterior.explicit_model(self.rows, self.mean_hook, choices)

    def exact(self, chains: int, draws: int, rng: np.random.Generator) -> xr.Dataset:
        """Independent draws."""
        return self._dataset(self.posterior.exact_draws(chains * draws, rng), (chains, draws))

    def nuts(self, run: Nuts, rng: np.random.Generator) -> tuple[Groups, list[str] | None]:
        """NUTS on the marginal model, completed with what that integrates out."""
        groups = run(self.posterior.marginal_model())
        sampled = groups["posterior"]
        draws = self.posterior.recover(_flatten(sampled), rng)
        groups["posterior"] = self._dataset(draws, _counts(sampled))
        return groups, [name for name in self.fit.dims if name in sampled] or None

    def prior(self, draws: int, rng: np.random.Generator) -> Groups:
        """Draws from the prior and, given examples, data like them."""
        return draw_prior(self.explicit_model(), draws, rng)

    def held_fixed(self, is_exact: bool) -> list[str]:
        """What was fitted to the same examples, and is not drawn."""
        return self.posterior.held_fixed("exact" if is_exact else "marginal") + self.fixed_scales

    def log_prior(self, posterior: xr.Dataset) -> xr.Dataset:
        """Under the prior that the draws were made with."""
        wide = replace(self.choices, wide=True)
        return self._log_prior(self.posterior.explicit_model(None, None, wide), posterior)

    def log_likelihood(self, posterior: xr.Dataset, by: str | None) -> xr.DataArray:
        """Of each trial under each draw, or of each level of the domain type ``by``."""
        assert self.rows is not None
        if by is not None:
            units = self.units(by)
            coords = {name: posterior[name].values for name in ("chain", "draw")}
            axes = Axes(coords | {by: units.labels})
            return axes.label(self._by_unit(posterior, units), (*coords, by))
        # Given effects that little else informs, an example is predicted from itself.
        integrates = self._scores_units and not getattr(self.posterior, "has_closed_form", False)
        if integrates and (few := Units.of_few_examples(self.fit.statistics, self.rows)):
            values = few.given_others(self._by_unit(posterior, few))
            return self._label(values, ("trial",), _counts(posterior))
        if not self._has_direct_checks:
            return log_density(self._model, posterior, ["observed"])["observed"]
        grid = grid_draws(_flatten(posterior), self.fit, len(self.features))
        values = self.posterior.pointwise_log_likelihood(grid, self.rows, self.n_jobs)
        return self._label(values, ("trial",), _counts(posterior))

    def units(self, by: str) -> Units:
        """The levels of the domain type ``by``, if the model can score a new one."""
        if not self._scores_units:
            raise ValueError(
                "A mean_hook, a likelihood given as a function and method='individual' say "
                f"nothing of a new {by}, so log_likelihood={by!r} cannot be had. Score trials."
            )
        units = Units.of(self.fit.statistics, by, rows := cast(Rows, self.rows))
        if "cluster" in self.fit.dims and len(units.labels) < len(np.unique(rows.domains)):
            raise ValueError(f"log_likelihood={by!r} must name the domains that are clustered.")
        return units

    def replicate(self, posterior: xr.Dataset, rng: np.random.Generator) -> xr.DataArray:
        """Data like the examples, from each draw."""
        assert self.rows is not None
        if not self._has_direct_checks:
            return draw_predictive(self._model, posterior, rng)["observed"]
        grid = grid_draws(_flatten(posterior), self.fit, len(self.features))
        values = self.posterior.replicate(grid, self.rows, rng)
        return self._label(values, _OBSERVED, _counts(posterior))

    @cached_property
    def _model(self) -> Any:
        return self.explicit_model()

    @property
    def _scores_units(self) -> bool:
        """Whether it is known which variables a new domain would lack, and what their prior is."""
        is_custom = callable(self.choices.likelihood) or self.mean_hook is not None
        return not is_custom and "domain" not in self.fit.dims["mu"]

    @property
    def _is_scale_mixture(self) -> bool:
        """Whether, given a weight for each value, the model is the linear, normal one."""
        return self.choices.likelihood in ("normal", "student_t") and self.mean_hook is None

    @property
    def _has_direct_checks(self) -> bool:
        """Whether the family can score and replicate trials itself, with nothing compiled."""
        is_plain = self.choices.likelihood == "normal" and self.mean_hook is None
        return is_plain and "slopes" not in self.fit.dims

    @property
    def _is_separable(self) -> bool:
        """Whether each feature has a model of its own, with one noise SD."""
        return type(self.posterior) is EffectsPosterior and self.fit.dims["sigma"] == ("feature",)

    def _by_unit(self, posterior: xr.Dataset, units: Units) -> Array:
        rows, is_bounded = cast(Rows, self.rows), self.choices.likelihood == "bounded"
        return self.posterior.log_likelihood_by(units, _flatten(posterior), rows, is_bounded)

    def _log_prior(self, model: Any, posterior: xr.Dataset) -> xr.Dataset:
        # Scaling the effects' own prior by a power would only rescale tau.
        below = {*self.posterior.latent[0], "cluster"} - {"correlation_z"}
        names = [variable.name for variable in model.free_RVs if variable.name not in below]
        return log_density(model, posterior, names)

    def _label(self, values: Array, dims: Dims, counts: tuple[int, ...] = ()) -> xr.DataArray:
        coords: dict[str, Any] = dict(zip(("chain", "draw"), map(np.arange, counts), strict=False))
        coords |= self.axes.coords | self.posterior.latent[1]
        trials = {} if self.rows is None else {"trial": self.rows.trials}
        return Axes(coords | trials).label(values, ("chain", "draw", *dims))

    def _dataset(self, draws: dict[str, Array], counts: tuple[int, int]) -> xr.Dataset:
        shape = self.axes.shape(THETA)
        if draws["theta"][0].size < np.prod(shape):  # Pooled: one mean for all domains.
            draws["theta"] = np.repeat(draws["theta"], shape[0], axis=1)
        dims = self.fit.dims | self.posterior.latent[0] | {"nu": ("feature",)}
        return xr.Dataset({n: self._label(draws[n], dims[n], counts) for n in dims if n in draws})


@dataclass(frozen=True)
class ExplicitSampling(FitSampling):
    """The same by way of the explicit model, which may have other priors, noise or terms."""

    @cached_property
    def posterior(self) -> FullPosterior:
        """The family's own part."""
        return super().posterior.under(self.choices)

    @property
    def defaults(self) -> dict[str, Any]:
        """Only PyMC's own sampler can step through a partition."""
        settings = {"tune": 1000, "target_accept": 0.9}
        if self._model.discrete_value_vars:
            return settings | {"sampler": "pymc"}
        # JAX compiles the larger models, of features that go together, in a third of the time.
        return settings | {"sampler": "nutpie" if self._is_separable else "numpyro"}

    def exact(self, chains: int, draws: int, rng: np.random.Generator) -> xr.Dataset:
        """There are none."""
        raise ValueError(
            "sampler='exact' draws only from the model as fitted. With priors, likelihood, "
            "mean_hook or marginalize=False, leave sampler out or name a NUTS sampler."
        )

    @property
    def gibbs(self) -> Gibbs | None:
        """The collapsed Gibbs sampler, if it suits the model."""
        from bayes_fmri.models.hierarchy.pymc_priors import suits_gibbs

        suits = self._is_separable and self._is_scale_mixture and suits_gibbs(self._model)
        return self._run_gibbs if suits else None

    def nuts(self, run: Nuts, rng: np.random.Generator) -> tuple[Groups, list[str] | None]:
        """NUTS on the explicit model, a feature at a time where they share nothing."""
        assert self.rows is not None
        self._refuse_constants()
        is_guided = not (self.mean_hook or np.isnan(self.rows.values).any())
        is_common = all(p.type.shape[-1:] in ((), (1,)) for p in self.choices.priors.values())
        is_apart = self._is_separable and is_common and not self.mean_hook
        if is_apart and "feature" in self.axes.coords:
            first = replace(
                self,
                features=self.features[:1],
                axes=Axes(self.axes.coords | {"feature": self.axes.coords["feature"][:1]}),
                rows=self.rows._replace(
                    values=np.nan_to_num(self.rows.values[:, :1]),
                    noise_factor=self.rows.noise_factor[:, :1],
                ),
            )
            models = (one.explicit_model(swappable=True, guided=is_guided) for one in (self, first))
            groups = run(next(models), single=next(models))
        else:
            model = self.explicit_model(guided=is_guided)
            start = {"cluster": self.fit.estimate("cluster")} if "cluster" in model else None
            groups = run(model, initvals=start)
        stated = [name for name in groups["posterior"] if not str(name).endswith("_guided")]
        return self._judged(groups | {"posterior": groups["posterior"][stated]})

    def _run_gibbs(
        self, counts: tuple[int, int, int], rng: np.random.Generator, progress: bool
    ) -> tuple[Groups, list[str] | None]:
        from bayes_fmri.models.hierarchy.gibbs import gibbs_draws

        own, rows = cast(EffectsPosterior, self.posterior), cast(Rows, self.rows)
        self._refuse_constants()
        draws = gibbs_draws(own, rows, self._model, counts, rng, progress)
        return self._judged({"posterior": self._dataset(draws, counts[:2])})

    def _refuse_constants(self) -> None:
        """Their noise would fall towards zero for ever."""
        values = cast(Rows, self.rows).values
        is_constant = np.fmax.reduce(values) == np.fmin.reduce(values)
        if is_constant.any() and self._model["sigma"] in self._model.free_RVs:
            names = np.asarray(self.axes.coords.get("feature", [0]))[is_constant].tolist()
            raise ValueError(
                f"{len(names)} features, such as {names[:3]}, are constant, and have no posterior "
                "in the explicit model. Leave them out with features=."
            )

    def _judged(self, groups: Groups) -> tuple[Groups, list[str] | None]:
        unjudged = {*self.posterior.latent[0], "cluster"}
        return groups, [str(name) for name in groups["posterior"] if name not in unjudged]

    def held_fixed(self, is_exact: bool) -> list[str]:
        """What was fitted to the same examples, and is not drawn."""
        held = self.posterior.held_fixed("explicit") + self.fixed_scales
        return [one for one in held if "tau" not in self.choices.priors or "tau / " not in one]

    def log_prior(self, posterior: xr.Dataset) -> xr.Dataset:
        """Of each draw of the variables that a user can give a prior, or has added."""
        return self._log_prior(self._model, posterior)


def grid_draws(draws: dict[str, Array], fit: MeansFit, n_features: int) -> GridDraws:
    """Shape draws for the likelihood."""
    n_draws, grid = len(draws["theta"]), (*fit.statistics.means.shape[:2], n_features)
    noise_grid = [
        n if name in fit.dims["sigma"] else 1 for name, n in zip(THETA, grid, strict=True)
    ]
    beta = draws.get("beta", np.empty(0)).reshape(n_draws, -1, n_features)
    return GridDraws(
        draws["theta"].reshape(n_draws, *grid),
        draws["sigma"].reshape(n_draws, *noise_grid),
        beta / fit.basis.scale[:, None],
    )


def _counts(posterior: xr.Dataset) -> tuple[int, int]:
    return posterior.sizes["chain"], posterior.sizes["draw"]


def _flatten(posterior: xr.Dataset) -> dict[str, Array]:
    return {str(name): v.values.reshape(-1, *v.shape[2:]) for name, v in posterior.items()}
