"""Figures of mined intervals and groups."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from bayes_fmri.data.scans import Scans, ScansLike, as_scans
from bayes_fmri.mining.settings import Length
from bayes_fmri.mining.support import group_correlation

_MOST_ROW_LABELS = 40


def plot_intervals(
    scans: ScansLike,
    pair: Sequence[Hashable],
    intervals: pd.DataFrame,
    scan: int = 0,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Two regions' standardised series, shaded during their intervals.

    Parameters
    ----------
    scans : Scans, a (time, regions) array, or a list of them
    pair : two regions
    intervals : DataFrame
        From ``lamina`` or ``correlated_intervals`` on the same scans.
    scan : int
    ax : Axes, optional
    """
    scans, ax = as_scans(scans), ax or _new_axes(8, 2.4)
    if len(pair) != 2:
        raise ValueError(f"pair must be two regions, not {pair!r}.")
    columns, unit = np.sort(scans.columns(pair)), _time_axis(ax, scans, scan)
    values = pd.DataFrame(scans[scan][:, columns], dtype=float)
    values[scans.censor[scan]] = np.nan
    values = (values - values.mean()) / values.std()
    first, second = (scans.regions[column] for column in columns)
    lines = ax.plot(unit * values.index.to_numpy(), values.to_numpy(), linewidth=1)
    own = intervals[(intervals["scan"] == range(len(scans))[scan])]
    own = own[(own["region_a"] == first) & (own["region_b"] == second)]
    for start, stop in zip(own["start"], own["stop"], strict=True):
        ax.axvspan(unit * (start - 0.5), unit * (stop - 0.5), color="C2", alpha=0.2, linewidth=0)
    ax.set_ylabel("z-score")
    _legend(ax, lines, [first, second])
    return ax


def plot_interval_raster(
    intervals: pd.DataFrame, scans: Scans | None = None, by: str = "pair", *, ax: Axes | None = None
) -> Axes:
    """A bar for each interval, on a row for each pair and scan that has one.

    Parameters
    ----------
    intervals : DataFrame
        From ``lamina`` or ``correlated_intervals``, or some of its rows.
    scans : Scans, optional
        The scans that were mined. They give seconds, and the metadata for ``by``.
    by : str
        What orders and colours the rows: ``"pair"``, or a metadata column such as a condition.
        By a column, scans with no interval keep their empty rows.
    ax : Axes, optional
    """
    ax = ax or _new_axes(8, 3.5)
    table = intervals.assign(
        pair=[
            f"{a} - {b}" for a, b in zip(intervals["region_a"], intervals["region_b"], strict=True)
        ]
    )
    if by == "pair":
        rows = table[["pair", "scan"]].drop_duplicates().assign(label=lambda rows: rows["pair"])
    elif scans is not None and by in scans.metadata:
        labels = pd.DataFrame({"scan": range(len(scans)), "label": scans.metadata[by].map(str)})
        rows = table[["pair"]].drop_duplicates().merge(labels, how="cross")
    else:
        raise ValueError(f"by={by!r} must be 'pair' or a metadata column of the scans given.")
    codes, names = pd.factorize(rows["label"])
    rows = rows.assign(code=codes).sort_values("code", kind="stable")
    table = table.merge(rows.assign(row=np.arange(len(rows))), on=["pair", "scan"])

    tr = None if scans is None or scans.tr is None or np.isnan(scans.tr).any() else scans.tr
    unit = np.ones(len(table)) if tr is None else tr[table["scan"]]
    x = table[["start", "stop", "stop", "start"]].to_numpy() * unit[:, None]
    y = table["row"].to_numpy()[:, None] + np.array([-0.4, -0.4, 0.4, 0.4])
    colours = [f"C{code % 10}" for code in table["code"]]
    ax.add_collection(PolyCollection(list(np.stack([x, y], axis=-1)), facecolors=colours))
    end = x.max(initial=1) if scans is None else (scans.lengths * (1 if tr is None else tr)).max()
    ax.set(xlim=(0, end), ylim=(max(len(rows), 1) - 0.5, -0.5))
    ax.set_xlabel("Volume" if tr is None else "Time (s)")
    counts = np.bincount(codes)
    every = -(-max(len(names), 1) // _MOST_ROW_LABELS)
    middles = counts.cumsum() - (counts + 1) / 2
    ax.set_yticks(middles[::every], names[::every], parse_math=False)
    return ax


def plot_group_correlation(
    scans: ScansLike,
    group: Sequence[Hashable],
    window: Length = 30,
    step: Length = 5,
    threshold: float = 0.7,
    *,
    scan: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """A group's weakest correlation in each window, beside the median over all pairs.

    Windows are drawn at their centres, and the supporting ones are marked.
    """
    scans, ax = as_scans(scans), ax or _new_axes(8, 2.4)
    curve = group_correlation(scans[[scan]], group, window, step, median=True)
    # Windows lost to censoring become gaps in the lines.
    stride = np.gcd.reduce(curve["start"].to_numpy()) or 1
    length = curve["stop"][0] - curve["start"][0]
    curve = curve.set_index("start").reindex(range(0, curve["start"].max() + 1, stride))
    times = _time_axis(ax, scans, scan) * (curve.index.to_numpy() + (length - 1) / 2)
    supported = (curve["min_corr"] >= threshold).tolist()
    handles = [
        *ax.plot(times, curve["min_corr"], marker="o", markersize=3, markevery=supported),
        *ax.plot(times, curve["median_corr"], color="0.6", linewidth=1),
        ax.axhline(threshold, color="C3", linestyle="--", linewidth=1),
    ]
    ax.set(ylabel="Correlation", ylim=(-1.05, 1.05))
    weakest = f"weakest of {_join(group)}"
    _legend(ax, handles, [weakest, "median of all pairs", "threshold"])
    return ax


def plot_overlap(
    curves: pd.DataFrame | Mapping[str, pd.DataFrame], *, ax: Axes | None = None
) -> Axes:
    """The overlap of two rankings against k, with the overlap expected by chance dashed.

    Parameters
    ----------
    curves : DataFrame, or a mapping from labels to DataFrames
        From ``top_overlap``.
    ax : Axes, optional
    """
    ax = ax or _new_axes(6, 3.2)
    curves = {"overlap": curves} if isinstance(curves, pd.DataFrame) else curves
    handles = []
    for curve in curves.values():
        handles += ax.plot(curve["k"], curve["overlap"])
        ax.plot(curve["k"], curve["chance"], "--", color=handles[-1].get_color(), linewidth=1)
    handles.append(Line2D([], [], color="0.4", linestyle="--", linewidth=1))
    ax.set(xlabel="k", ylabel="Share of the top k in common", ylim=(0, 1.02))
    _legend(ax, handles, [*curves, "chance"])
    return ax


def plot_groups_on_brain(
    groups: pd.DataFrame | Sequence[Sequence[Hashable]],
    coords: pd.DataFrame | Mapping[Hashable, ArrayLike] | ArrayLike,
    *,
    top: int = 5,
    display_mode: str = "ortho",
    ax: Axes | None = None,
) -> Any:
    """The first ``top`` groups on a glass brain, each in its own colour.

    Parameters
    ----------
    groups : a table from ``mine_groups``, or a list of groups
    coords : DataFrame indexed by region, mapping from region, or array of shape (n_regions, 3)
        MNI coordinates in mm. An array serves where regions are column numbers.
    top : int
    display_mode : str
        As in ``nilearn.plotting.plot_glass_brain``.
    ax : Axes, optional

    Returns
    -------
    The nilearn display.
    """
    from nilearn.plotting import plot_glass_brain

    shown = list(groups["regions"] if isinstance(groups, pd.DataFrame) else groups)[:top]
    places = pd.DataFrame(coords).T if isinstance(coords, Mapping) else pd.DataFrame(coords)
    if places.shape[1] != 3:
        raise ValueError(f"coords needs x, y and z for each region, not {places.shape[1]} values.")
    if unknown := [name for group in shown for name in group if name not in places.index]:
        raise ValueError(f"coords has no region {unknown[0]!r}; index it by the regions' names.")
    if ax is None:
        legend_height = 0.2 * (len(shown) + 1)
        figure = plt.figure(figsize=(8, 3 + legend_height))
        share = legend_height / figure.get_figheight()
        ax = figure.add_axes((0, share, 1, 1 - share))
    display = plot_glass_brain(None, display_mode=display_mode, axes=ax)
    handles = []
    for number, group in enumerate(shown):
        colour, points = f"C{number % 10}", places.loc[list(group)].to_numpy(float)
        handles.append(Patch(color=colour))
        display.add_graph(
            1 - np.eye(len(group)),
            points,
            node_color=colour,
            node_size=30,
            edge_cmap=ListedColormap([colour]),
            edge_kwargs={"linewidth": 1.5},
        )
    _legend(ax, handles, list(map(_join, shown)), below=True)
    return display


def _new_axes(width: float, height: float) -> Axes:
    _, ax = plt.subplots(figsize=(width, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _time_axis(ax: Axes, scans: Scans, scan: int) -> float:
    """Label the x axis, and return its units per volume."""
    known = scans.tr is not None and not np.isnan(scans.tr[scan])
    ax.set_xlabel("Time (s)" if known else "Volume")
    return float(scans.tr[scan]) if known and scans.tr is not None else 1.0


def _join(group: Sequence[Hashable]) -> str:
    return ", ".join(map(str, group))


def _legend(ax: Axes, handles: Sequence[Any], labels: Sequence[Any], below: bool = False) -> None:
    """A legend outside the axes, in which a dollar sign in a name stays a dollar sign."""
    legend = ax.legend(
        handles,
        [str(label) for label in labels],
        loc="upper center" if below else "lower center",
        bbox_to_anchor=(0.5, 0 if below else 1),
        ncols=1 if below else 4,
        frameon=False,
        fontsize="small",
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
