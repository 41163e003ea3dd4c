"""ArviZ results from plain groups of draws and back, and the convergence warning."""

import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from scipy.special import chdtri, logsumexp
from sklearn.exceptions import ConvergenceWarning

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.inference.summaries import MIN_DRAWS, summarize

Groups: TypeAlias = dict[str, xr.Dataset]

# The usual limits (Vehtari et al. 2021), and the share of a variable's parameters that may pass
# them, since among thousands a few do by chance.
_R_HAT_LIMIT = 1.01
_ESS_PER_CHAIN = 100
_TOLERATED_SHARE = 0.05
# ArviZ fits a Pareto tail to a fifth of the draws, and needs five there.
_PARETO_DRAWS = 25


def to_result(groups: Mapping[str, xr.Dataset], **attrs: Any) -> Any:
    """Wrap groups as the installed PyMC would: a ``DataTree``, or ``InferenceData`` in PyMC 5.

    ``attrs``, such as ``sampler`` and ``sampling_seconds``, are set on the posterior group.
    """
    groups = dict(groups)
    if "posterior" in groups:
        groups["posterior"] = groups["posterior"].assign_attrs(attrs)
    if version("arviz").startswith("0."):
        import arviz

        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def loo_scores(log_likelihood: Array) -> Array:
    """What ``az.loo`` makes of each column of independent draws, with its Pareto smoothing."""
    if len(log_likelihood) < _PARETO_DRAWS:
        return -np.asarray(logsumexp(-log_likelihood, axis=0, b=1 / len(log_likelihood)))
    scores, varies = log_likelihood[0].copy(), np.ptp(log_likelihood, axis=0) > 0
    values = log_likelihood.T[varies]
    if version("arviz").startswith("0."):
        from arviz import psislw

        log_weights = psislw(-values)[0]
    else:
        from arviz_stats.base import array_stats

        log_weights = array_stats.psislw(values)[0]  # It negates them itself.
    scores[varies] = logsumexp(log_weights + values, axis=1)
    return np.asarray(scores)


def group_names(result: Any) -> list[str]:
    """Name the groups of a ``DataTree``, an ``InferenceData`` or a dict of datasets."""
    if isinstance(result, xr.Dataset):
        return ["posterior"]
    if not isinstance(result, Mapping):
        raise TypeError(f"Expected what sample() returns, not {type(result).__name__}.")
    return [str(name) for name in result]


def get_group(result: Any, name: str) -> xr.Dataset:
    """Take one group out of a sampling result. A bare ``Dataset`` counts as the posterior."""
    if name not in group_names(result):
        raise ValueError(f"The result has no {name!r} group, only {group_names(result)}.")
    group = result if isinstance(result, xr.Dataset) else result[name]
    return group.to_dataset() if isinstance(group, xr.DataTree) else group


def count_divergences(result: Any) -> int:
    """Count divergent transitions; a sampler that records none has had none."""
    if "sample_stats" not in group_names(result):
        return 0
    return int(np.sum(get_group(result, "sample_stats").get("diverging", 0)))


def warn_unless_converged(
    groups: Mapping[str, xr.Dataset], var_names: Sequence[str] | None = None
) -> None:
    """Issue one ``ConvergenceWarning`` if the chains diverged, disagree or are too short.

    A variable fails when more than 5% of its parameters have R-hat above 1.01 or fewer than 100
    effective draws per chain, or when any one is worse than chance explains among so many.
    Pass ``var_names`` to leave out variables that are not identified.
    """
    posterior = get_group(groups, "posterior")
    problems = []
    if divergences := count_divergences(groups):
        problems.append(f"{divergences:,} transitions diverged")
    if posterior.sizes["draw"] < MIN_DRAWS:
        problems.append(f"{posterior.sizes['draw']} draws per chain are too few to judge")
    else:
        for name in posterior.data_vars if var_names is None else var_names:
            problems += _problems(posterior[name])
    if problems:
        warnings.warn(
            f"The chains may not have converged: {'; '.join(problems)}. Raise draws and tune, "
            "or target_accept against divergences, and do not rely on these draws until then.",
            ConvergenceWarning,
            stacklevel=3,
        )


def _problems(draws: xr.DataArray) -> list[str]:
    summary = summarize(draws)
    r_hat, ess = summary["r_hat"].values.ravel(), summary["ess_bulk"].values.ravel()
    r_hat, ess = r_hat[~np.isnan(r_hat)], ess[~np.isnan(r_hat)]
    if r_hat.size == 0:
        return []
    enough = _ESS_PER_CHAIN * draws.sizes["chain"]
    # In mixed chains (R-hat^2 - 1) * ESS / halves is about chi-squared over its degrees of
    # freedom. This is its 1% point over all the parameters, at the lowest acceptable ESS.
    halves = 2 * draws.sizes["chain"]
    by_chance = np.sqrt(1 + halves / enough * chdtri(halves - 1, 0.01 / r_hat.size) / (halves - 1))
    found = []
    if np.mean(r_hat > _R_HAT_LIMIT) > _TOLERATED_SHARE or r_hat.max() > by_chance:
        found.append(f"R-hat of {draws.name} reaches {r_hat.max():.3f}")
    if np.mean(ess < enough) > _TOLERATED_SHARE or ess.min() < enough / 4:
        found.append(f"the effective sample size of {draws.name} falls to {ess.min():.0f}")
    return found
