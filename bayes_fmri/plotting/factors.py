"""Which factors are on in which domains."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.utils.validation import check_is_fitted

from bayes_fmri.plotting.axes import MOST_NAMED, name_ticks, new_axes


def plot_factor_sharing(model: Any, ax: Axes | None = None) -> Figure:
    """Plot each factor's share of each domain's variance, blank where the factor is off.

    Parameters
    ----------
    model : SparseFactorRegressor or SparseFactorClassifier
        Fitted. Factors go from the most widely shared down, and are labelled with their scope.
    ax : Axes, optional

    Returns
    -------
    Figure

    Examples
    --------
    >>> from bayes_fmri.data import simulate_study
    >>> from bayes_fmri.models import SparseFactorClassifier
    >>> study = simulate_study(4, voxel_size=36, random_state=0)
    >>> figure = plot_factor_sharing(SparseFactorClassifier().fit(study.X, study.y))
    """
    if not hasattr(type(model), "sharing_"):
        raise TypeError(
            f"plot_factor_sharing takes a sparse factor model, not {type(model).__name__}."
        )
    check_is_fitted(model)
    table = model.sharing_.sort_values("n_domains", ascending=False, kind="stable")
    shares = 100 * model.variance_explained_[table.index].T
    n_factors, n_domains = shares.shape
    ax = ax or new_axes(4.5 + 0.25 * min(n_domains, MOST_NAMED), 1.8 + 0.25 * min(n_factors, 80))
    figure = ax.figure.figure
    if not n_factors:
        ax.text(0.5, 0.5, "No factors above the noise", ha="center", transform=ax.transAxes)
        ax.set_axis_off()
        return figure
    mesh = ax.pcolormesh(
        np.ma.masked_equal(shares.to_numpy(), 0), vmin=0, edgecolors="white", linewidth=0.5
    )
    figure.colorbar(mesh, ax=ax, label="variance explained (%)")
    labels = [
        f"{name}: {scope}" + ("" if owner is None else f" {owner}")
        for name, scope, owner in zip(table.index, table["scope"], table["owner"], strict=True)
    ]
    ax.set_yticks(np.arange(n_factors) + 0.5, labels, parse_math=False)
    name_ticks(ax.xaxis, shares.columns, np.arange(n_domains) + 0.5)
    ax.invert_yaxis()
    ax.set_xlabel("domain")
    return figure
