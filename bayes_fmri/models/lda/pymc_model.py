"""The explicit PyMC model with correlated features."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm

from bayes_fmri.inference.choices import ModelChoices
from bayes_fmri.models.hierarchy.explicit import add_means, trial_moments
from bayes_fmri.models.hierarchy.protocols import MeanHook, Rows
from bayes_fmri.models.hierarchy.pymc_guided import guided_effects

if TYPE_CHECKING:
    from bayes_fmri.models.lda.posterior import CorrelatedPosterior


def explicit_model(
    posterior: "CorrelatedPosterior",
    rows: Rows | None,
    hook: MeanHook | None,
    choices: ModelChoices,
) -> Any:
    """The hierarchy's explicit model, with multivariate effects and noise."""
    system, root = posterior.system, posterior.root
    parts = posterior.parts(choices, posterior.latent)
    with parts.model:
        correlated: Callable[..., Any] = partial(pm.MvNormal, mu=np.zeros(len(root)), chol=root)
        if choices.guided and rows is not None:
            correlated = guided_effects(parts, system, posterior.effects, rows, correlated, root)
        add_means(parts, system, posterior.effects, correlated)
        nu = parts.elliptical()
        if rows is not None:
            mean, sd = trial_moments(parts, system, rows, hook)
            parts.observe_jointly(rows, rows.values, mean, sd, root, nu, posterior.whitening(rows))
    return parts.finish()
