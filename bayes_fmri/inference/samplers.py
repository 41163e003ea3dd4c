"""NUTS by nutpie, NumPyro or PyMC behind one call, and draws from the prior."""

import gc
import logging
import math
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from bayes_fmri._runtime.arrays import Seed
from bayes_fmri._runtime.forks import jax_is_running, process
from bayes_fmri._runtime.kernels import HELPER_NAME, map_threads, thread_count
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.inference.results import Groups, get_group, group_names, to_result

# The samplers hold the draws once in their own buffers and once more while converting them.
_COPIES = 2


def run_nuts(
    pymc_model: Any,
    *,
    sampler: str,
    draws: int,
    tune: int,
    chains: int,
    random_state: Seed,
    initvals: Mapping[str, Any] | None = None,
    var_names: Sequence[str] | None = None,
    progress: bool = True,
    single: Any = None,
    **sampler_options: Any,
) -> Groups:
    """Sample a PyMC model by NUTS.

    Parameters
    ----------
    pymc_model : pymc.Model
    sampler : {"nutpie", "numpyro", "pymc"}
    draws, tune, chains : int
        Kept and warm-up draws per chain, and the number of chains.
    random_state : int, Generator or None
    initvals : mapping, optional
        Starting values by variable name. Each chain jitters them.
    var_names : sequence of str, optional
        The variables to keep; by default all free and deterministic ones.
    progress : bool
        Show the sampler's progress bar in a terminal or a notebook.
    single : pymc.Model, optional
        Where the features are independent, the model of one of them. Both models hold all that
        differs between features in ``pm.Data``. nutpie then compiles ``single``, and runs it on
        each feature's data; other samplers take the features together.
    **sampler_options
        ``target_accept`` and ``max_treedepth`` work with every sampler. Others go to
        ``nutpie.sample``, ``pymc.sampling.jax.sample_jax_nuts`` or ``pymc.sample``.

    Returns
    -------
    dict of xarray.Dataset
        ``posterior`` and ``sample_stats``. The posterior's attributes ``sampler`` and
        ``sampling_seconds`` (compilation included) record the run.
    """
    runners: dict[str, Callable[..., Any]] = {
        "nutpie": _run_nutpie,
        "numpyro": _run_numpyro,
        "pymc": _run_pymc,
    }
    if sampler not in runners:
        raise ValueError(f"sampler={sampler!r} is not a NUTS sampler; choose from {[*runners]}.")
    check_counts(draws=draws, tune=tune, chains=chains)
    if not 0 < sampler_options.get("target_accept", 0.8) < 1:
        raise ValueError(f"target_accept={sampler_options['target_accept']} must be in (0, 1).")
    free = [variable.name for variable in pymc_model.free_RVs]
    names = [variable.name for variable in pymc_model.unobserved_RVs]
    if var_names is not None:
        if unknown := sorted(set(var_names) - set(names)):
            raise ValueError(f"var_names has {unknown}, which the model lacks; it has {names}.")
        names = list(var_names)

    with pymc_turn():
        _require_room(pymc_model, {*free, *names}, draws * chains)
        started = time.perf_counter()
        options = {"draws": draws, "tune": tune, "chains": chains, **sampler_options}
        if single is not None:
            runners["nutpie"] = partial(_run_apart, single)
        result = runners[sampler](
            pymc_model,
            names,
            None if initvals is None else dict(initvals),
            _integer_seed(random_state),
            progress and _is_watched(),
            options,
        )
        # nutpie's sampler is left in a reference cycle. A forked child that collected it would
        # wait for ever on threads that only the parent has.
        gc.collect()
    posterior = _with_model_coords(get_group(result, "posterior")[names], pymc_model)
    posterior.attrs.update(sampler=sampler, sampling_seconds=time.perf_counter() - started)
    return {"posterior": posterior, "sample_stats": get_group(result, "sample_stats")}


def draw_prior(pymc_model: Any, draws: int, random_state: Seed) -> Groups:
    """Draw from a model's prior.

    Returns the group ``prior`` and, when the model has observed variables, ``prior_predictive``
    and ``observed_data``.
    """
    import pymc as pm

    check_counts(draws=draws)
    flat = (pm.Flat, pm.HalfFlat)
    if improper := [v.name for v in pymc_model.free_RVs if isinstance(v.owner.op, flat)]:
        raise ValueError(f"Nothing can be drawn for {improper}: a flat prior is improper.")
    with pymc_turn():
        variables = pymc_model.unobserved_RVs + pymc_model.observed_RVs
        _require_room(pymc_model, {variable.name for variable in variables}, draws)
        result = pm.sample_prior_predictive(
            draws, model=pymc_model, random_seed=_integer_seed(random_state)
        )
    wanted = {"prior", "prior_predictive", "observed_data"}
    groups = {name: get_group(result, name) for name in group_names(result) if name in wanted}
    return {name: group for name, group in groups.items() if group.data_vars}


def draw_predictive(pymc_model: Any, posterior: xr.Dataset, random_state: Seed) -> xr.Dataset:
    """Draw the observed variables once for each of the posterior's draws."""
    import pymc as pm

    with pymc_turn():
        seed = _integer_seed(random_state)
        result = pm.sample_posterior_predictive(
            to_result({"posterior": posterior}), pymc_model, random_seed=seed, progressbar=False
        )
    return get_group(result, "posterior_predictive")


def log_density(pymc_model: Any, posterior: xr.Dataset, names: Sequence[str]) -> xr.Dataset:
    """The log density, at each draw, of some free variables or else of some observed ones."""
    import pymc as pm

    is_observed = pymc_model[names[0]] in pymc_model.observed_RVs
    compute = pm.stats.compute_log_likelihood if is_observed else pm.stats.compute_log_prior
    options = {"var_names": names, "extend_inferencedata": False, "progressbar": False}
    with pymc_turn():
        found: xr.Dataset = compute(
            to_result({"posterior": posterior}), model=pymc_model, **options
        )
    return found


def check_counts(**counts: int) -> None:
    """Raise ``ValueError`` unless each of ``counts`` (draws, chains, ...) is a positive integer."""
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name}={count!r} must be a positive integer.")


def _run_nutpie(
    model: Any, names: list[str], start: Any, seed: int, progress: bool, options: dict[str, Any]
) -> Any:
    # Called directly because PyMC 5 does not hand starting values to nutpie.
    import nutpie

    compiled = nutpie.compile_pymc_model(model, initial_points=start, var_names=names)
    return _sample_compiled(compiled, seed, progress, options)


def _run_apart(
    single: Any,
    model: Any,
    names: list[str],
    start: Any,
    seed: int,
    progress: bool,
    options: dict[str, Any],
) -> Groups:
    """Each feature has its own step size and tree depth, so the time is linear in their number."""
    import nutpie

    compiled = nutpie.compile_pymc_model(single, initial_points=start, var_names=names)
    data = {variable.name: variable.get_value() for variable in model.data_vars}

    def run(feature: int) -> Any:
        own = compiled
        for name, values in data.items():
            with suppress(KeyError):  # The user's priors may leave some data unused.
                own = own.with_data(**{name: values[..., [feature]]})
        return _sample_compiled(own, seed + feature, False, dict(options))

    n_workers = max(thread_count(None) // options.get("cores", options["chains"]), 1)
    features, title = range(len(model.coords["feature"])), "Sampling features" if progress else None
    results = map_threads(run, features, n_workers, title)
    each = [get_group(result, "posterior") for result in results]
    posterior = xr.concat(each, "feature", data_vars="all")
    # ArviZ expects one flag a draw.
    diverging = sum(get_group(result, "sample_stats")["diverging"] for result in results) > 0
    return {"posterior": posterior, "sample_stats": xr.Dataset({"diverging": diverging})}


def _sample_compiled(compiled: Any, seed: int, progress: bool, options: dict[str, Any]) -> Any:
    import nutpie

    if "max_treedepth" in options:
        options["maxdepth"] = options.pop("max_treedepth")
    options.setdefault("cores", min(options["chains"], thread_count(None)))
    # A blocking call answers Ctrl-C with unfinished chains, padded with NaN.
    running = nutpie.sample(
        compiled, seed=seed, progress_bar=progress, save_warmup=False, blocking=False, **options
    )
    try:
        return running.wait()
    except BaseException:
        running.cancel()
        raise


def _run_numpyro(
    model: Any, names: list[str], start: Any, seed: int, progress: bool, options: dict[str, Any]
) -> Any:
    if process.inherited_jax:
        raise RuntimeError(
            "sampler='numpyro' would hang here: this process was forked from one that had "
            "already started JAX. Use sampler='nutpie', or workers started by 'spawn' or joblib."
        )
    import jax
    from pymc.sampling.jax import sample_jax_nuts

    # A JAX call made before PyMC's import leaves one CPU device, too few for parallel chains.
    if jax.local_device_count() < options["chains"]:
        on_cpu = jax.default_backend() == "cpu"
        options.setdefault("chain_method", "sequential" if on_cpu else "vectorized")
    if "max_treedepth" in options:
        depth = {"max_tree_depth": options.pop("max_treedepth")}
        options["nuts_kwargs"] = options.get("nuts_kwargs", {}) | depth
    return sample_jax_nuts(
        model=model,
        nuts_sampler="numpyro",
        var_names=names,
        initvals=start,
        random_seed=seed,
        progressbar=progress,
        compute_convergence_checks=False,
        **options,
    )


def _run_pymc(
    model: Any, names: list[str], start: Any, seed: int, progress: bool, options: dict[str, Any]
) -> Any:
    import pymc as pm

    # PyMC runs chains in processes. Spawning them would rerun an unguarded script, so chains
    # run one after another unless forking is safe or the caller asks for cores.
    can_fork = (
        sys.platform == "linux"
        # Our own helpers hold no lock between calls, and a child starts its own.
        and sum(not thread.name.startswith(HELPER_NAME) for thread in threading.enumerate()) == 1
        and not multiprocessing.current_process().daemon
        and not jax_is_running()
        and not model.discrete_value_vars  # Each process would compile every step for itself.
    )
    options.setdefault("cores", min(options["chains"], thread_count(None)) if can_fork else 1)
    options.setdefault("mp_ctx", "fork" if can_fork else "spawn")
    with np.errstate(all="ignore"):  # Early warm-up steps overflow and are rejected.
        result = pm.sample(
            model=model,
            nuts_sampler="pymc",
            var_names=names,
            initvals=start,
            random_seed=seed,
            progressbar=progress,
            compute_convergence_checks=False,
            **options,
        )
    # PyMC answers Ctrl-C with fewer or shorter chains.
    sizes = get_group(result, "posterior").sizes
    if sizes["chain"] * sizes["draw"] < options["chains"] * options["draws"]:
        raise KeyboardInterrupt
    return result


@contextmanager
def pymc_turn() -> Iterator[None]:
    """Use PyMC from one thread at a time, with its running commentary off."""
    import pymc  # Sets the level of its logger on import.

    logger = logging.getLogger(pymc.__name__)
    with process.pymc_turn:
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)


def _require_room(model: Any, names: set[str], draws: int) -> None:
    size = sum(_size(model, name) for name in names)
    require_memory(
        _COPIES * 8.0 * size * draws,
        f"{draws:,} draws of {size:,} parameters",
        "Pass fewer features=, draws or chains.",
    )


def _size(model: Any, name: str) -> int:
    """Count a variable's elements, without compiling anything if its shape or dims tell."""
    variable = model[name]
    if None not in variable.type.shape:
        return int(math.prod(variable.type.shape))
    labels = [model.coords.get(dim) for dim in model.named_vars_to_dims.get(name, [None])]
    if all(values is not None for values in labels):
        return math.prod(map(len, labels))
    return int(variable.size.eval(mode="FAST_COMPILE"))


def _with_model_coords(posterior: xr.Dataset, model: Any) -> xr.Dataset:
    """Give labels the same type whichever sampler carried them."""
    labels = {dim: model.coords.get(dim) for dim in posterior.dims}
    return posterior.assign_coords({dim: list(at) for dim, at in labels.items() if at is not None})


def _integer_seed(random_state: Seed) -> int:
    return int(np.random.default_rng(random_state).integers(2**30))


def _is_watched() -> bool:
    from rich.console import Console

    screen = Console(stderr=True)
    return screen.is_terminal or screen.is_jupyter
