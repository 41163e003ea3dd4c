"""Figures of mined intervals and groups, and of differences in connectivity."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.scans import Scans, ScansLike, as_scans
from bayes_fmri.mining.settings import Length
from bayes_fmri.mining.support import group_correlation
from bayes_fmri.plotting.axes import legend, name_ticks, new_axes

Coordinates: TypeAlias = pd.DataFrame | Mapping[Hashable, ArrayLike] | ArrayLike

_SIGNED = "RdBu_r"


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

    Examples
    --------
    >>> from bayes_fmri.mining import lamina
    >>> scan = np.random.default_rng(0).normal(size=(100, 3)).cumsum(axis=0)
    >>> axes = plot_intervals(scan, (0, 1), lamina(scan, 10, 0.5))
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

    Examples
    --------
    >>> from bayes_fmri.mining import lamina
    >>> scan = np.random.default_rng(0).normal(size=(100, 3)).cumsum(axis=0)
    >>> axes = plot_interval_raster(lamina(scan, 10, 0.5))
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
    name_ticks(ax.yaxis, names, counts.cumsum() - (counts + 1) / 2, length=60)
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

    Examples
    --------
    >>> scan = np.random.default_rng(0).normal(size=(100, 3)).cumsum(axis=0)
    >>> axes = plot_group_correlation(scan, (0, 1, 2), window=20, threshold=0.5)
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

    Examples
    --------
    >>> curve = pd.DataFrame({"k": [1, 5], "overlap": [1, 0.6], "chance": [0.02, 0.1]})
    >>> axes = plot_overlap(curve)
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
    coords: Coordinates,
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

    Examples
    --------
    >>> coords = {"left": (-40, -20, 50), "right": (40, -20, 50), "front": (0, 50, 10)}
    >>> display = plot_groups_on_brain([("left", "right", "front")], coords, display_mode="z")
    """
    from nilearn.plotting import plot_glass_brain

    shown = list(groups["regions"] if isinstance(groups, pd.DataFrame) else groups)[:top]
    places = [_places(coords, group) for group in shown]
    if ax is None:
        legend_height = 0.2 * (len(shown) + 1)
        figure = plt.figure(figsize=(8, 3 + legend_height))
        share = legend_height / figure.get_figheight()
        ax = figure.add_axes((0, share, 1, 1 - share))
    display = plot_glass_brain(None, display_mode=display_mode, axes=ax)
    handles = []
    for number, points in enumerate(places):
        colour = f"C{number % 10}"
        handles.append(Patch(color=colour))
        display.add_graph(
            1 - np.eye(len(points)),
            points,
            node_color=colour,
            node_size=30,
            edge_cmap=ListedColormap([colour]),
            edge_kwargs={"linewidth": 1.5},
        )
    _legend(ax, handles, list(map(_join, shown)), below=True)
    return display


def plot_difference_matrix(
    differences: pd.DataFrame,
    kind: str = "dynamic pair",
    *,
    alpha: float = 0.05,
    value: str = "t",
    regions: Sequence[Hashable] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Every pair's signed difference below the diagonal, and the significant ones above it.

    Parameters
    ----------
    differences : DataFrame
        From ``compare_support`` or ``compare_networks``.
    kind : {"dynamic pair", "static pair"}
        The rows of ``compare_support`` to draw.
    alpha : float
        The family-wise level.
    value : str
        The column to draw, such as ``"difference"``.
    regions : sequence, optional
        The regions to show, in order: by network, say.
    ax : Axes, optional

    Examples
    --------
    >>> pairs = [("left", "right"), ("left", "front")]
    >>> table = pd.DataFrame({"regions": pairs, "t": [4.2, -1], "p_corrected": [0.01, 0.8]})
    >>> axes = plot_difference_matrix(table)
    """
    rows, ax = _pairs_of(differences, kind), ax or _new_axes(5.6, 4.8)
    names = list(regions or differences.attrs.get("regions") or _regions_in(rows))
    found = rows[rows["p_corrected"] <= alpha]
    lower = np.tri(len(names), dtype=bool)
    matrix = np.where(lower, _matrix(rows, value, names), _matrix(found, value, names))
    scale = _signed_scale(ax, rows, value)
    ax.imshow(matrix, cmap=_SIGNED, norm=scale, interpolation="nearest")
    ax.axline((0, 0), slope=1, color="0.6", linewidth=0.6)
    name_ticks(ax.xaxis, names)
    name_ticks(ax.yaxis, names)
    ax.spines[:].set_visible(True)
    ax.set_title(f"Above the diagonal: {len(found):,} pairs with p ≤ {alpha:g}", fontsize="medium")
    return ax


def plot_differences_on_brain(
    differences: pd.DataFrame,
    coords: Coordinates,
    kind: str = "dynamic pair",
    *,
    alpha: float = 0.05,
    value: str = "t",
    top: int = 100,
    display_mode: str = "lzr",
    ax: Axes | None = None,
) -> Any:
    """The ``top`` significant pairs on a glass brain, red if positive and blue if negative.

    The parameters are those of ``plot_difference_matrix`` and ``plot_groups_on_brain``.

    Returns
    -------
    The nilearn display.

    Examples
    --------
    >>> coords = {"left": (-40, -20, 50), "right": (40, -20, 50), "front": (0, 50, 10)}
    >>> pairs = [("left", "right"), ("left", "front")]
    >>> table = pd.DataFrame({"regions": pairs, "t": [4.2, -1], "p_corrected": [0.01, 0.8]})
    >>> display = plot_differences_on_brain(table, coords, display_mode="z")
    """
    from nilearn.plotting import plot_glass_brain

    rows = _pairs_of(differences, kind)
    found = rows[rows["p_corrected"] <= alpha]
    shown = found.sort_values("p_corrected", kind="stable").head(top)
    names = _regions_in(shown)
    points = _places(coords, names)
    ax = ax or plt.figure(figsize=(9, 3)).add_axes((0, 0, 0.97, 0.9))
    scale = _signed_scale(ax, shown if names else rows, value, shrink=0.7, pad=0.01, fraction=0.05)
    count = f"{len(shown)} of " * (len(shown) < len(found)) + f"{len(found):,}"
    ax.set_title(f"{count} pairs with p ≤ {alpha:g}", fontsize="medium")
    display = plot_glass_brain(None, display_mode=display_mode, axes=ax)
    if names:
        display.add_graph(
            np.nan_to_num(_matrix(shown, value, names)),
            points,
            node_color="0.3",
            node_size=12,
            edge_cmap=_SIGNED,
            edge_vmin=scale.vmin,
            edge_vmax=scale.vmax,
            edge_kwargs={"linewidth": 1.5},
        )
    return display


def _pairs_of(differences: pd.DataFrame, kind: str) -> pd.DataFrame:
    if not {"regions", "p_corrected"} <= set(differences):
        raise ValueError("Pass the table from compare_support or compare_networks.")
    if "kind" not in differences:
        return differences
    rows = differences[(differences["kind"] == kind) & (differences["size"] == 2)]
    if rows.empty:
        raise ValueError(f"The table has no pairs of kind={kind!r}: {set(differences['kind'])}.")
    return rows


def _regions_in(rows: pd.DataFrame) -> list[Hashable]:
    return list(dict.fromkeys(name for pair in rows["regions"] for name in pair))


def _matrix(rows: pd.DataFrame, value: str, names: list[Hashable]) -> Array:
    """A column of pairs as a symmetric matrix, missing elsewhere."""
    place = {name: column for column, name in enumerate(names)}
    first, second = ([place.get(pair[end], -1) for pair in rows["regions"]] for end in (0, 1))
    matrix = np.full((len(names) + 1,) * 2, np.nan)
    matrix[first, second] = matrix[second, first] = rows[value].to_numpy()
    return matrix[:-1, :-1]


def _signed_scale(ax: Axes, rows: pd.DataFrame, value: str, **options: Any) -> Normalize:
    """A scale that is white at zero, with a colour bar that says which way the difference goes."""
    reach = float(np.abs(np.nan_to_num(rows[value])).max(initial=0)) or 1.0
    levels = [name.removeprefix("mean_") for name in rows if name.startswith("mean_")]
    bar = ax.figure.colorbar(ScalarMappable(Normalize(-reach, reach), _SIGNED), ax=ax, **options)
    bar.set_label(f"{value}, {' - '.join(levels)}" if levels else value, parse_math=False)
    return bar.norm


def _places(coords: Coordinates, regions: Sequence[Hashable]) -> Array:
    places = pd.DataFrame(coords).T if isinstance(coords, Mapping) else pd.DataFrame(coords)
    if places.shape[1] != 3:
        raise ValueError(f"coords needs x, y and z for each region, not {places.shape[1]} values.")
    if unknown := [name for name in regions if name not in places.index]:
        raise ValueError(f"coords has no region {unknown[0]!r}; index it by the regions' names.")
    return np.asarray(places.loc[list(regions)], dtype=np.float64)


def _new_axes(width: float, height: float) -> Axes:
    ax = new_axes(width, height)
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
    """A legend outside the axes."""
    side, height, columns = ("upper center", 0, 1) if below else ("lower center", 1, 4)
    style = {"ncols": columns, "fontsize": "small"}
    legend(ax, handles, labels, loc=side, bbox_to_anchor=(0.5, height), **style)
