"""How a hierarchical model shares strength: shrinkage, and where the variance lies."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import evenly
from bayes_fmri.data.features import feature_names, select_features
from bayes_fmri.models.estimators.base import HierarchicalModel
from bayes_fmri.models.hierarchy.contrasts import contrast_weights
from bayes_fmri.plotting.axes import MOST_NAMED, legend, name_ticks, new_axes

_MOST_DRAWN = 400


def plot_shrinkage(
    model: HierarchicalModel, feature: Any = None, contrast: Any = None, *, ax: Axes | None = None
) -> Figure:
    """Show how far each domain's own mean is drawn towards the population's.

    Parameters
    ----------
    model : fitted hierarchical estimator
    feature : name or column number, optional
        By default the feature with the largest population effect against its noise.
    contrast : str, mapping or array-like, optional
        As for ``model.contrast``; by default the first class less the second.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> from bayes_fmri.data import simulate_study
    >>> from bayes_fmri.models import HierarchicalGNB
    >>> study = simulate_study(4, voxel_size=36, random_state=0)
    >>> figure = plot_shrinkage(HierarchicalGNB().fit(study.X, study.y), feature=0)
    """
    _check_model(model)
    statistics, names = model.statistics_, feature_names(model)
    conditions, shape = statistics.conditions.tolist(), statistics.means.shape
    if contrast is None and len(conditions) > 1:
        weights = np.eye(len(conditions))[0] - np.eye(len(conditions))[1]
        contrast = f"{conditions[0]} - {conditions[1]}"
    else:
        weights = contrast_weights(contrast, conditions, [])
    used = np.flatnonzero(weights)
    theta = weights[used] @ model.theta_.values.reshape(shape)[:, used]
    mu = np.ma.masked_invalid(model.mu_.values.reshape(-1, *shape[1:])).mean(axis=0)
    population = (weights[used] @ mu[used].filled(np.nan)).ravel()
    if feature is None:
        noise = np.sqrt(statistics.pooled.within_squares + statistics.pooled.total_squares / 100)
        column = int(
            np.nan_to_num(np.abs(population) / np.where(noise > 0, noise, np.inf)).argmax()
        )
    else:
        column = int(select_features(names, [feature])[0])
    counts = np.broadcast_to(statistics.counts, shape)[:, used, column]
    own = np.where(counts > 0, statistics.means[:, used, column], np.nan) @ weights[used]
    own, shrunk = own / model.domain_units_, theta[:, column]

    order = np.argsort(np.where(np.isnan(own), shrunk, own))
    places = np.arange(len(order))
    ax = ax or new_axes(5.5, float(np.clip(1.5 + 0.2 * len(order), 3, 8)))
    ax.hlines(places, own[order], shrunk[order], color="0.75", zorder=1)
    sizes = 15 + 45 * counts.sum(axis=1) / max(counts.sum(axis=1).max(), 1e-300)
    label = "own mean (area: data)"
    ax.scatter(own[order], places, sizes[order], facecolors="white", edgecolors="0.3", label=label)
    ax.scatter(shrunk[order], places, 22, color="C0", label="estimate")
    ax.axvline(population[column], color="C1", linestyle="--", label="population", zorder=0)
    name_ticks(ax.yaxis, model.theta_["domain"].values[order])
    where = f" in feature {names[column]}" if len(names) > 1 else ""
    ax.set_xlabel(f"{'mean' if contrast is None else contrast}{where}", parse_math=False)
    ax.legend(frameon=False, fontsize=8, loc="lower right")
    return ax.figure.figure


def plot_variance_shares(
    model: HierarchicalModel, features: Any = None, *, ax: Axes | None = None
) -> Figure:
    """Stack each feature's ``variance_shares_``, from the least noisy feature to the most.

    Parameters
    ----------
    model : fitted hierarchical estimator
    features : names, column numbers or a mask, optional
        By default all; beyond 400, evenly spaced ones in that order.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> from bayes_fmri.data import simulate_study
    >>> from bayes_fmri.models import HierarchicalGNB
    >>> study = simulate_study(4, voxel_size=36, random_state=0)
    >>> figure = plot_variance_shares(HierarchicalGNB().fit(study.X, study.y))
    """
    _check_model(model)
    names, table = feature_names(model), model.variance_shares_
    sources = table["source"].values
    shares = table.values.reshape(len(sources), -1)
    chosen = select_features(names, features)
    chosen = chosen[np.isfinite(shares[-1, chosen])]
    chosen = evenly(chosen[np.argsort(shares[-1, chosen])], _MOST_DRAWN)
    ax = ax or new_axes(7.5, 3.4)
    edges, tops = np.arange(len(chosen) + 1) - 0.5, np.cumsum(shares[:, chosen], axis=0)
    for index, (source, top) in enumerate(zip(sources, tops, strict=True)):
        colour = "0.85" if index == len(tops) - 1 else f"C{index}"
        bottom = top - shares[index, chosen]
        ax.stairs(top, edges, baseline=bottom, fill=True, color=colour, label=str(source))
    name_ticks(ax.xaxis, names[chosen] if len(chosen) <= MOST_NAMED else ())
    ax.set(xlim=edges[[0, -1]], ylim=(0, 1), xlabel="feature", ylabel="share of variance")
    legend(ax, ax.patches[-len(tops) :], sources, loc=(1.01, 0.4), reverse=True)
    return ax.figure.figure


def _check_model(model: object) -> None:
    if not isinstance(model, HierarchicalModel):
        raise TypeError(
            f"Expected a fitted hierarchical estimator, not {type(model).__name__}. "
            "For a Pipeline, pass its last step."
        )
    check_is_fitted(model)
