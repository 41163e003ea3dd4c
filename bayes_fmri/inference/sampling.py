"""The one ``sample``: its options, their checks, and the groups of its result."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
import xarray as xr

from bayes_fmri._runtime.arrays import Seed
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.inference.results import Groups, to_result, warn_unless_converged
from bayes_fmri.inference.samplers import check_counts, run_nuts

SAMPLERS = ("exact", "gibbs", "nutpie", "numpyro", "pymc")

#: ``run_nuts`` with the user's settings filled in.
Nuts: TypeAlias = Callable[..., Groups]
#: From the numbers of chains, draws and warm-up sweeps, a generator and ``progress``, to what
#: ``Sampleable.nuts`` returns.
Gibbs: TypeAlias = Callable[..., tuple[Groups, list[str] | None]]

_GIBBS_TUNE = 200
# PyMC's and Bambi's names for options. A sampler would refuse them only once it had compiled.
_OWN_NAMES = {
    "random_seed": "random_state",
    "progressbar": "progress",
    "family": "likelihood",
    "nuts_sampler": "sampler",
    "inference_method": "sampler",
}


class Sampleable(Protocol):
    """What a family of models supplies. Draws are labelled, with chain and draw first.

    One that has a Gibbs sampler offers it as the attribute ``gibbs``, and it is then the default.
    """

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The ``sampler`` that suits the model, and settings for NUTS: ``tune`` at least."""

    @property
    def n_parameters(self) -> int:
        """The number of values in one draw."""

    @property
    def observed(self) -> xr.DataArray | None:
        """The examples, if the caller passed them."""

    def exact(self, chains: int, draws: int, rng: np.random.Generator) -> xr.Dataset:
        """Independent draws."""

    def nuts(self, run: Nuts, rng: np.random.Generator) -> tuple[Groups, list[str] | None]:
        """Draws by ``run``, and the variables to judge their convergence on."""

    def prior(self, draws: int, rng: np.random.Generator) -> Groups:
        """Draws from the prior and, given examples, data like them."""

    def held_fixed(self, is_exact: bool) -> list[str]:
        """What was fitted to the same examples, and is not drawn."""

    def log_prior(self, posterior: xr.Dataset) -> xr.Dataset:
        """Of each draw of the variables that a user can give a prior."""

    def log_likelihood(self, posterior: xr.Dataset, by: str | None) -> xr.DataArray:
        """Of each example under each draw, or of each level of the domain type ``by``."""

    def replicate(self, posterior: xr.Dataset, rng: np.random.Generator) -> xr.DataArray:
        """Data like the examples, from each draw."""


def sample(
    model: Sampleable,
    *,
    sampler: str | None = None,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    log_likelihood: bool | str | None = None,
    log_prior: bool = False,
    posterior_predictive: bool = False,
    prior_predictive: bool = False,
    random_state: Seed = None,
    progress: bool = True,
    **sampler_options: Any,
) -> Any:
    """What every estimator's ``sample`` does. Bad requests are refused before any work."""
    if own := [
        f"{_OWN_NAMES[name]}= for {name}=" for name in sampler_options if name in _OWN_NAMES
    ]:
        raise TypeError(f"sample() takes {', and '.join(own)}.")
    given = {
        name: value for name, value in [("sampler", sampler), ("tune", tune)] if value is not None
    }
    settings = {**model.defaults, **given, **sampler_options}
    gibbs: Gibbs | None = getattr(model, "gibbs", None)
    sampler = "gibbs" if gibbs and sampler is None and not sampler_options else settings["sampler"]
    if sampler not in SAMPLERS:
        raise ValueError(f"sampler={sampler!r} is not one of {SAMPLERS}.")
    if sampler in ("exact", "gibbs") and sampler_options:
        raise TypeError(f"sampler={sampler!r} takes no options, got {[*sampler_options]}.")
    if sampler == "gibbs" and not gibbs:
        raise ValueError(
            "sampler='gibbs' is for the explicit model of independent features, with normal or "
            "Student t noise, normal priors on mu and beta, and no mean_hook. Leave sampler out."
        )
    check_counts(draws=draws, chains=chains)
    observed, size = model.observed, model.n_parameters * (1 + prior_predictive)
    if observed is not None:
        size += len(observed) + (posterior_predictive + 2 * prior_predictive) * observed.size
    elif log_likelihood or posterior_predictive:
        raise ValueError(
            "The log likelihood and predictive draws need the examples, which the model does "
            "not keep. Pass them to sample() as you did to fit()."
        )
    require_memory(
        1.3 * 8 * size * draws * chains,
        f"{draws * chains:,} draws of {size:,} values",
        "Choose fewer features with features=, or use contrast(), which summarises every "
        "feature without holding draws.",
    )

    rng, started = np.random.default_rng(random_state), time.perf_counter()
    groups = model.prior(draws, rng) if prior_predictive else {}
    if sampler == "exact":
        groups["posterior"] = model.exact(chains, draws, rng)
    else:
        if gibbs and sampler == "gibbs":
            check_counts(tune=(tune := _GIBBS_TUNE if tune is None else tune))
            drawn, judged = gibbs((chains, draws, tune), rng, progress)
        else:
            settings |= {"draws": draws, "chains": chains, "progress": progress}
            drawn, judged = model.nuts(partial(run_nuts, random_state=rng, **settings), rng)
        warn_unless_converged(drawn, judged)
        groups |= drawn
    seconds, posterior = time.perf_counter() - started, groups["posterior"]

    if observed is not None:
        arrays = {"observed_data": observed}
        if log_likelihood is None or log_likelihood:
            by = log_likelihood if isinstance(log_likelihood, str) else None
            arrays["log_likelihood"] = model.log_likelihood(posterior, by)
        if posterior_predictive:
            arrays["posterior_predictive"] = model.replicate(posterior, rng)
        groups |= {name: values.to_dataset(name="observed") for name, values in arrays.items()}
    if log_prior:
        groups["log_prior"] = model.log_prior(posterior)
    held = "; ".join(model.held_fixed(sampler == "exact"))
    return to_result(groups, sampler=sampler, sampling_seconds=seconds, held_fixed=held)
