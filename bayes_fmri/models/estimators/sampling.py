"""From a hierarchical estimator and its examples to a PyMC model or to draws."""

from typing import TYPE_CHECKING, Any, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.features import feature_names, refuse_infinity, select_features
from bayes_fmri.inference.choices import ModelChoices
from bayes_fmri.models.estimators.base import HierarchicalModel
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.protocols import MeanHook, Rows
from bayes_fmri.models.hierarchy.system_fit import SystemFit

if TYPE_CHECKING:
    from bayes_fmri.models.hierarchy.sampling import FitSampling

_MODEL_OPTIONS = ("features", "marginalize", "priors", "likelihood", "mean_hook")


def _rows(model: HierarchicalModel, batch: Batch, features: Array) -> Rows:
    batch = model._place(batch).take(slice(None), features)
    refuse_infinity(batch.values)
    # A trial with none of these features is no observation, and would break az.loo.
    trials = np.flatnonzero(~np.isnan(batch.values).all(axis=1))
    batch, domains = batch.take(trials, slice(None)), batch.domains.codes[trials]
    noise_factor = np.sqrt(model.domain_noise_[domains, None])
    if batch.weights is not None:
        sigma = model.means_fit_.estimate("sigma").reshape(-1, model.n_features_in_)
        noise_factor = batch.weights**-0.5 / np.nanmax(sigma[:, features], axis=0)
    covariates, fit = model._standard_covariates(batch), model.means_fit_
    if "slopes" in fit.dims:  # What the random slopes multiply follows the fixed columns.
        slopes = cast(SystemFit, fit).system.design.slopes
        covariates = np.hstack([covariates, slopes.standardize(batch.covariates)])
    return Rows(
        batch.values,
        domains,
        batch.condition_codes,
        covariates,
        noise_factor,
        model.domain_units_[domains, None],
        trials,
    )


def _sampling(
    model: HierarchicalModel,
    batch: Batch | None,
    is_explicit: bool,
    marginalize: bool | None = None,
    features: Any = None,
    priors: Any = None,
    likelihood: Any = "normal",
    mean_hook: MeanHook | None = None,
) -> "FitSampling":
    """The marginal model, unless the options or ``is_explicit`` call for the explicit one."""
    from bayes_fmri.models.hierarchy.sampling import ExplicitSampling, FitSampling

    check_is_fitted(model)
    choices = ModelChoices({} if priors is None else priors, likelihood)
    is_explicit |= mean_hook is not None or not choices.is_default
    if marginalize and is_explicit:
        raise ValueError(
            "The marginal model is built from the fitted statistics alone. Examples, priors, "
            "likelihood and mean_hook belong to the explicit model: leave out marginalize=True."
        )
    if mean_hook is not None and batch is None:
        raise ValueError("mean_hook needs the examples. Pass them as you did to fit().")
    chosen = select_features(feature_names(model), features)
    rows = None if batch is None else _rows(model, batch, chosen)
    scales = {"units": model.domain_units_, "noise level": model.domain_noise_}
    fixed = [f"each domain's {name}" for name, values in scales.items() if (values != 1).any()]
    if model.variance == "known" and not model.statistics_.n_weighted:
        fixed.append("sigma")
    kind = ExplicitSampling if is_explicit or marginalize is False else FitSampling
    axes = model._axes(chosen)
    return kind(model.means_fit_, chosen, axes, rows, model.n_jobs, choices, mean_hook, fixed)


def to_pymc(model: HierarchicalModel, batch: Batch | None, **options: Any) -> Any:
    """What the estimators' ``to_pymc`` does."""
    from bayes_fmri.models.hierarchy.sampling import ExplicitSampling

    if unknown := sorted(options.keys() - _MODEL_OPTIONS):
        raise TypeError(f"to_pymc() takes the options {_MODEL_OPTIONS}, not {unknown}.")
    source = _sampling(model, batch, batch is not None, **options)
    is_explicit = isinstance(source, ExplicitSampling)
    return source.explicit_model() if is_explicit else source.posterior.marginal_model()


def sample(model: HierarchicalModel, batch: Batch | None, **options: Any) -> Any:
    """What the estimators' ``sample`` does."""
    from bayes_fmri.inference import sampling
    from bayes_fmri.models.hierarchy.sampling import ExplicitSampling

    own = {name: options.pop(name) for name in _MODEL_OPTIONS if name in options}
    source = _sampling(model, batch, False, **own)
    if isinstance(source, ExplicitSampling) and batch is None:
        raise ValueError(
            "Sampling with priors, likelihood or marginalize=False needs the examples, which the "
            "model does not keep. Pass them to sample() as you did to fit()."
        )
    if batch is not None and isinstance(by := options.get("log_likelihood"), str):
        source.units(by)  # A refusal should not cost a run of the sampler.
    # Power-scaling needs draws of what has a prior, which a spatial fit's exact draws hold fixed.
    if options.get("log_prior") and source.held_fixed(True) != source.held_fixed(False):
        options.setdefault("sampler", "nutpie")
    result = sampling.sample(source, **options)
    result["posterior"].attrs["fitted_to"] = model.statistics_.fingerprint()
    result["posterior"].attrs["likelihood"] = source.choices.likelihood_name
    return result
