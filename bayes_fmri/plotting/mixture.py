"""Which domains belong together."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from scipy.cluster.hierarchy import leaves_list, linkage

from bayes_fmri.models.estimators.mixture import DomainMixture
from bayes_fmri.plotting.axes import name_ticks, new_axes


def plot_coclustering(model: DomainMixture, *, ax: Axes | None = None) -> Figure:
    """Show the probability that each pair of domains shares a cluster.

    Similar domains are placed side by side, and the clusters of ``model.labels_`` are outlined.

    Parameters
    ----------
    model : DomainMixture
        Fitted.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from bayes_fmri.data import simulate_study
    >>> from bayes_fmri.models import DomainMixture
    >>> study = simulate_study(4, voxel_size=36, random_state=0)
    >>> figure = plot_coclustering(DomainMixture().fit(study.X, study.y))
    """
    if not isinstance(model, DomainMixture):
        raise TypeError(
            f"plot_coclustering takes a fitted DomainMixture, not {type(model).__name__}. "
            "For a Pipeline, pass its last step."
        )
    coclustering, labels = model.coclustering_, model.labels_.values
    together, n_domains = coclustering.values, len(labels)
    order = np.arange(n_domains)
    if n_domains > 2 and np.ptp(together) > 0.1:
        order = leaves_list(linkage(1 - together[np.triu_indices(n_domains, 1)], "average"))
        # Domains that are surely together stay in the order of their names.
        sure = (together > 0.95).argmax(axis=1)
        order = np.argsort(np.argsort(order)[sure], kind="stable")
    order = order[np.argsort(labels[order], kind="stable")]
    side = float(np.clip(2.5 + 0.12 * n_domains, 4, 9))
    ax = ax or new_axes(side + 1, side)
    image = ax.imshow(together[np.ix_(order, order)], vmin=0, vmax=1, cmap="Blues")
    sizes = np.bincount(labels)
    for corner, size in zip(np.cumsum(sizes) - sizes - 0.5, sizes.tolist(), strict=True):
        ax.add_patch(Rectangle((corner, corner), size, size, fill=False, color="C1", clip_on=False))
    for axis in (ax.xaxis, ax.yaxis):
        name_ticks(axis, coclustering["domain"].values[order])
    chance = float(model.n_clusters_probabilities_.sel(n_clusters=len(sizes)))
    ax.set_title(f"{len(sizes)} cluster{'s' * (len(sizes) > 1)} (probability {chance:.2f})")
    ax.figure.colorbar(image, ax=ax, label="probability of sharing a cluster", shrink=0.8)
    return ax.figure.figure
