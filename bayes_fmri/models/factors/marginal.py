"""The factor model in PyMC, with the factor values integrated out and the offsets as fitted.

A unit whose rows give the linear term h and, with the prior, the precision Q contributes
``h Q^-1 h / 2 - log|Q| / 2`` over its unknown factors.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_fmri.inference.choices import ModelChoices
from bayes_fmri.models.factors.draws import DrawLayout
from bayes_fmri.models.factors.explicit import add_parameters, model_parts
from bayes_fmri.models.factors.summary import Scatter


def marginal_model(layout: DrawLayout, summary: Scatter, choices: ModelChoices) -> Any:
    """State the fitted model on the voxels of ``layout``, given the data in ``summary``."""
    parts, sd = model_parts(layout, choices), layout.sd
    with parts.model as model:
        sigma, loadings, _ = add_parameters(parts, layout)
        present = layout.per_voxel([space.voxels.present for space in layout.model.spaces])
        standard = loadings / sd, present * (sd / sigma) ** 2, model["weights"]
        pm.Potential("likelihood", _log_likelihood(layout, summary, *standard))
    return parts.finish()


def _log_likelihood(
    layout: DrawLayout, summary: Scatter, loadings: Any, precision: Any, weights: Any
) -> Any:
    model = layout.model
    n_targets, n_factors = model.n_targets, model.n_factors
    is_free = np.arange(n_factors) >= n_targets
    residual = np.eye(n_targets, n_factors) - weights
    whitening = np.linalg.inv(layout.target_roots())
    whitened = pt.matmul(whitening, residual)
    priors = pt.matmul(whitened.mT, whitened)
    groups = np.array([model.spaces[view.space].group for view in summary.views])
    joint = priors[groups[summary.members.argmax(axis=1)]]
    linked = summary.labelled[:, None, None]
    joint = joint * linked + np.diag(is_free.astype(float))

    total, linear = 0.0, pt.zeros((len(summary.codes), n_factors))
    for s, (space, span) in enumerate(zip(model.spaces, layout.spans, strict=True)):
        mine = [v for v, view in enumerate(summary.views) if view.space == s]
        if not mine:
            continue
        views = [summary.views[v] for v in mine]
        rows, deviations, units = (
            np.concatenate([getattr(view, name) for view in views])
            for name in ("rows", "deviations", "units")
        )
        on = np.zeros((len(views), n_factors))
        on[:, space.factors] = [view.switches for view in views]
        own, noise = loadings[:, span], precision[span]
        if np.abs(deviations).max() > 1e-9:
            rows = rows - deviations @ own[:n_targets]
        filters = own * noise
        total += sum(view.dof for view in views) * pt.log(noise).sum() / 2
        total -= (noise * (rows**2).sum(axis=0)).sum() / 2
        row_on = np.repeat(on, [len(view.units) for view in views], axis=0)
        linear = linear[units].inc(pt.dot(rows, filters.T) * row_on)
        shown = np.einsum("pv,vj,vk->pjk", summary.members[:, mine], on, on)
        joint = joint + shown * pt.dot(filters, own.T)

    # Sum over each pattern's units first, so that only small matrices are left.
    target, free = slice(n_targets), slice(n_targets, None)
    pull = (joint[summary.pattern][:, target] * summary.codes[:, :, None]).sum(axis=1)
    total += (summary.codes * (linear - pull / 2)[:, target]).sum()
    if n_factors == n_targets:
        return total
    rest, inner = (linear - pull)[:, free], joint[:, free, free]
    adding = np.eye(len(summary.counts))[summary.pattern].T
    outer = (rest[:, :, None] * rest[:, None]).reshape((len(summary.codes), -1))
    scatter = pt.dot(adding, outer).reshape(inner.shape)
    log_root = pt.log(pt.diagonal(pt.linalg.cholesky(inner), axis1=1, axis2=2)).sum(axis=1)
    return total + (pt.linalg.inv(inner) * scatter).sum() / 2 - (summary.counts * log_root).sum()
