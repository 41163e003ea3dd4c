"""From a factor estimator and its examples to a PyMC model or to draws."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import domain_names
from bayes_fmri.inference import sampling
from bayes_fmri.inference.choices import ModelChoices
from bayes_fmri.models.factors.inputs import Tables
from bayes_fmri.models.factors.sampling import FactorSampling
from bayes_fmri.models.factors.summary import SUMMARY_VOXELS, Scatter, summarize
from bayes_fmri.models.factors.targets import labelled_values
from bayes_fmri.models.factors.trials import TrialRows

_MODEL_OPTIONS = ("features", "marginalize", "priors", "likelihood")


def to_pymc(model: Any, data: tuple[Any, ...], **options: Any) -> Any:
    """What the estimators' ``to_pymc`` does. ``data`` is X, y, domains and stimuli."""
    if unknown := sorted(options.keys() - _MODEL_OPTIONS):
        raise TypeError(f"to_pymc() takes the options {_MODEL_OPTIONS}, not {unknown}.")
    source = _sampling(model, data, **options)
    if isinstance(source.data, Scatter):
        for variable in source.model.free_RVs:
            source.model.set_initval(variable, source.layout.start[variable.name])
    return source.model


def sample(model: Any, data: tuple[Any, ...], **options: Any) -> Any:
    """What the estimators' ``sample`` does."""
    own = {name: options.pop(name) for name in _MODEL_OPTIONS if name in options}
    source = _sampling(model, data, **own)
    if source.data is None:
        raise ValueError(
            "Sampling with likelihood or marginalize=False needs the examples, which the model "
            "does not keep. Pass them to sample() as you did to fit()."
        )
    if own.get("marginalize") and any(map(options.get, ("log_likelihood", "posterior_predictive"))):
        raise ValueError("The log likelihood and predictive draws need marginalize=False.")
    source.check_log_likelihood(options.get("log_likelihood"))
    return sampling.sample(source, **options)


def _sampling(
    model: Any,
    data: tuple[Any, ...],
    features: Any = None,
    marginalize: bool | None = None,
    priors: Any = None,
    likelihood: Any = "normal",
) -> FactorSampling:
    check_is_fitted(model)
    layout, has_rows = model._layout(features), data[0] is not None
    choices = ModelChoices({} if priors is None else priors, likelihood)
    if not all(map(len, layout.voxels)):
        raise ValueError("features must include a voxel that varies, for every domain.")
    if marginalize and likelihood != "normal":
        raise ValueError("Only a normal likelihood has a marginal model: leave out marginalize.")
    if marginalize is None:
        marginalize = not has_rows and likelihood == "normal"
    if has_rows:
        examples, positions = model._read(*data, known_only=True)
        labelled_values(examples.tables)
        if marginalize:
            summary = summarize(model.model_, examples.tables, positions, layout.voxels)
            return FactorSampling(layout, summary, choices, {})
        trials = TrialRows.place(layout, examples.tables, positions)
        return FactorSampling(layout, trials, choices, _levels(examples))
    if marginalize and model.summary_ is None:
        raise ValueError(
            f"A model with over {SUMMARY_VOXELS} voxels, or one that partial_fit has changed, "
            "keeps too little for MCMC. Pass the training data again, as in sample(X, y), and "
            "choose a few hundred voxels with features=."
        )
    kept = model.summary_.on(layout.voxels) if marginalize else None
    return FactorSampling(layout, kept, choices, {})


def _levels(examples: Tables) -> dict[str, Array]:
    """Each row's level of every domain type that has several, on common voxels."""
    design, effects = examples.tables[0].design, examples.effects
    if examples.keys is not None or design is None:
        return {}
    levels = {each[-1]: effects.levels(design.domains.labels, each) for each in effects.types}
    return {
        name: np.array(domain_names(own))[design.domains.codes]
        for name, own in levels.items()
        if len({*own}) > 1
    }
