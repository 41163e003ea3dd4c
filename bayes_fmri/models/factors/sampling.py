"""A factor model's draws and checks, aligned with its fast path."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri.data.labels import combine
from bayes_fmri.inference.choices import ModelChoices
from bayes_fmri.inference.results import Groups
from bayes_fmri.inference.samplers import draw_predictive, draw_prior, log_density
from bayes_fmri.inference.sampling import Nuts
from bayes_fmri.models.factors.draws import DrawLayout
from bayes_fmri.models.factors.explicit import add_parameters, explicit_model, model_parts
from bayes_fmri.models.factors.marginal import marginal_model
from bayes_fmri.models.factors.pointwise import DrawLikelihood
from bayes_fmri.models.factors.summary import Scatter
from bayes_fmri.models.factors.trials import TrialRows
from bayes_fmri.models.hierarchy.effects import synonyms


@dataclass(frozen=True)
class FactorSampling:
    """The ``Sampleable`` of some voxels of a factor model."""

    layout: DrawLayout
    data: TrialRows | Scatter | None  # for the explicit model, the marginal one, or the prior
    choices: ModelChoices
    levels: dict[str, Array]  # each row's level of each domain type that can be left out

    @cached_property
    def model(self) -> Any:
        """The PyMC model."""
        if isinstance(self.data, Scatter):
            return marginal_model(self.layout, self.data, self.choices)
        return explicit_model(self.layout, self.data, self.choices)

    @property
    def defaults(self) -> dict[str, Any]:
        """JAX compiles this model's linear algebra fastest."""
        return {"sampler": "numpyro", "tune": 500}

    @property
    def n_parameters(self) -> int:
        """The number of values in one draw."""
        model, n_features = self.layout.model, self.layout.spans[-1].stop
        size = (2 * model.n_factors + 1) * n_features
        if isinstance(self.data, TrialRows):
            size += len(self.data.group) * model.n_factors + len(model.domains) * n_features
        return int(size)

    @property
    def observed(self) -> xr.DataArray | None:
        """The examples, for the explicit model."""
        if not isinstance(self.data, TrialRows):
            return None
        coords = {"trial": self.data.numbers, "feature": self.layout.coords()["feature"]}
        return xr.DataArray(self.data.values, coords, list(coords))

    def exact(self, chains: int, draws: int, rng: np.random.Generator) -> xr.Dataset:
        """There are none."""
        raise ValueError("Factor models have no exact sampler: use 'numpyro', 'nutpie' or 'pymc'.")

    def nuts(self, run: Nuts, rng: np.random.Generator) -> tuple[Groups, list[str] | None]:
        """NUTS from the fast path, with each draw's factors in its order and signs."""
        start = self.layout.start
        start = {rv.name: start[rv.name] for rv in self.model.free_RVs if rv.name in start}
        groups = run(self.model, initvals=start)
        groups_of_units = self.data.group if isinstance(self.data, TrialRows) else np.empty(0, int)
        groups["posterior"] = self.layout.align(groups["posterior"], groups_of_units)
        return groups, ["loadings", "sigma", "weights"]

    def prior(self, draws: int, rng: np.random.Generator) -> Groups:
        """Draws from the prior and, given examples, data like them."""
        is_marginal = isinstance(self.data, Scatter)
        groups = draw_prior(self._parameters() if is_marginal else self.model, draws, rng)
        groups["prior"] = self.layout.masked(groups["prior"])
        if not is_marginal:
            values = self._where_observed(groups["prior_predictive"]["observed"])
            groups["prior_predictive"] = values.to_dataset()
        return groups

    def held_fixed(self, is_exact: bool) -> list[str]:
        """What was fitted to the same examples, and is not drawn."""
        held = ["the number of factors and their switches", "the target's noise"]
        names = ("loadings", "sigma", "relative_weights")
        if learnt := [name for name in names if name not in self.choices.priors]:
            held.append(f"the priors on {', '.join(learnt)}")
        if isinstance(self.data, Scatter):
            held.append("the offsets")
        elif "domain" in self.layout.coords():
            held.append("the spread of the offsets")
        return held

    def log_prior(self, posterior: xr.Dataset) -> xr.Dataset:
        """Of each draw of the variables that a user can give a prior."""
        model = self._parameters()
        return self.layout.masked(log_density(model, posterior, [v.name for v in model.free_RVs]))

    def log_likelihood(self, posterior: xr.Dataset, by: str | None) -> xr.DataArray:
        """Of each trial under each draw, or of each level of the domain type ``by``."""
        trials = self.data
        assert isinstance(trials, TrialRows)
        sets, labels = pd.factorize(self._levels_of(by)[trials.numbers]) if by else (None, None)
        logp = None if self.choices.likelihood == "normal" else self._compile_logp()
        draws = {rv.name: np.concatenate(posterior[rv.name].values) for rv in self.model.free_RVs}
        values = np.where(np.isnan(trials.values), np.nanmax(trials.values), trials.values)
        found = []
        with one_blas_thread():
            for at in range(len(draws["sigma"])):
                draw = {name: each[at] for name, each in draws.items()}
                rest = [trials.scales * draw["sigma"], *(draw[name] for name in {"nu"} & set(draw))]
                density = logp and partial(logp, values, rest)
                found.append(DrawLikelihood(self.layout, trials, draw).log_densities(sets, density))
        coords: dict[str, Any] = {name: posterior[name].values for name in ("chain", "draw")}
        coords[by or "trial"] = labels if by else trials.numbers
        return xr.DataArray(np.reshape(found, [*map(len, coords.values())]), coords, list(coords))

    def check_log_likelihood(self, by: bool | str | None) -> None:
        """Refuse, before any sampling, a ``log_likelihood`` that cannot be given."""
        if not isinstance(by, str) or not isinstance(trials := self.data, TrialRows):
            return
        if self.layout.own_voxels:
            why = "a new person's own voxels have no loadings yet, so there is nothing to score"
        elif not synonyms(by, [*self.levels]):
            why = f"the domain types with several levels are {[*self.levels]}"
        else:
            pairs = combine(pd.factorize(self._levels_of(by)[trials.numbers])[0], trials.unit)
            if np.bincount(pairs).max() == 1:
                return
            why = f"stimuli tie the domains of one {by} to each other"
        raise ValueError(
            f"log_likelihood={by!r} cannot be given: {why}. Use log_likelihood=True to leave out "
            "trials, or cross_validate."
        )

    def replicate(self, posterior: xr.Dataset, rng: np.random.Generator) -> xr.DataArray:
        """Data like the examples, from each draw."""
        return self._where_observed(draw_predictive(self.model, posterior, rng)["observed"])

    def _levels_of(self, kind: str) -> Array:
        return self.levels[synonyms(kind, [*self.levels])[0]]

    def _where_observed(self, values: xr.DataArray) -> xr.DataArray:
        assert isinstance(self.data, TrialRows)
        return values.copy(data=np.where(np.isnan(self.data.values), np.nan, values.values))

    def _parameters(self) -> Any:
        """The model of the variables that take a prior."""
        parts = model_parts(self.layout, self.choices)
        with parts.model:
            add_parameters(parts, self.layout)
            parts.likelihood()
        return parts.model

    def _compile_logp(self) -> Any:
        """The log density of values, given their SDs and any further parameters, and means."""
        parts = model_parts(self.layout, self.choices)
        with parts.model:
            family, further = parts.likelihood()
        inputs = [pt.dmatrix(), pt.dmatrix(), pt.dmatrix(), *(pt.dvector() for _ in further)]
        logp = pytensor.function(inputs, pm.logp(family(*inputs[1:]), inputs[0]))
        return lambda values, rest, mean: logp(values, mean, *rest)
