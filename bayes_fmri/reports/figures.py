"""A report's small charts."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_fmri.plotting.axes import legend, name_ticks, shorten
from bayes_fmri.reports.page import Picture

_MOST_BARS = 20
_BLUE, _GREY = "#2166ac", "0.55"


def matrix(table: pd.DataFrame, caption: str, highest: float | None = 1) -> Picture:
    """A table of fractions, with its index down and its columns across."""
    side = float(np.clip(3.4 + 0.12 * max(table.shape), 4, 7.5))
    axes = _axes(table.columns.name, table.index.name, (side + 0.6, side))
    image = axes.imshow(table, vmin=0, vmax=highest, cmap="Blues", aspect="auto")
    axes.figure.colorbar(image, shrink=0.7)
    name_ticks(axes.xaxis, table.columns)
    name_ticks(axes.yaxis, table.index)
    return _picture(axes, caption)


def predictions(truth: pd.Series, predicted: pd.Series, has_classes: bool) -> tuple[str, Picture]:
    """A file name, and predicted against true numbers or the confusions between classes."""
    if not has_classes:
        axes = _axes("true", "predicted", (4.4, 4))
        axes.plot(truth.to_numpy(), predicted.to_numpy(), "o", ms=3, alpha=0.5, color=_BLUE)
        return "scatter.png", _picture(axes, "Each held-out prediction against the truth.")
    shares = pd.crosstab(np.asarray(truth), np.asarray(predicted), normalize="index")
    shares = shares.reindex(columns=shares.index.union(shares.columns), fill_value=0)
    shares = shares.rename_axis(index="true", columns="predicted")
    return "confusion.png", matrix(shares, "Where the held-out trials of each class went.")


def bars(values: pd.Series, caption: str, expected: Any = None) -> Picture:
    """The first values, with a mark at what was ``expected`` of each."""
    values = values[:_MOST_BARS]
    axes, places = _axes(values.name, "", (9, 0.8 + 0.22 * len(values))), -np.arange(len(values))
    axes.barh(places, values.to_numpy(), color=_BLUE)
    if expected is not None:
        axes.plot(np.asarray(expected)[:_MOST_BARS], places, "|", color="C1", ms=11, mew=2)
    name_ticks(axes.yaxis, values.index, places, 70)
    return _picture(axes, caption)


def dots(table: pd.DataFrame, label: str, caption: str, line: float | None = None) -> Picture:
    """A dot for each row in each column, the rows ordered by the first column."""
    table = table.sort_values(table.columns[0])
    axes, places = _axes("", label, (9, 3)), np.arange(len(table))
    handles = axes.plot(places, table.to_numpy(), "o", ms=4)
    for other in handles[1:]:  # Rings, so that a tie hides no dot.
        other.set(markersize=8, fillstyle="none")
    if line is not None:
        axes.axhline(line, color=_GREY, linestyle=":")
    name_ticks(axes.xaxis, table.index, length=20)
    if len(handles) > 1:
        legend(axes, handles, map(shorten, table), loc=(1.01, 0.5))
    return _picture(axes, caption)


def histogram(values: Any, label: str, caption: str, line: float | None = None) -> Picture:
    """The distribution of the finite ``values``, with a dotted line."""
    values = np.asarray(values, float)
    levels, axes = np.unique(values := values[np.isfinite(values)].round(12)), _axes(label, "count")
    counts, edges = np.histogram(values, int(np.clip(len(levels) // 3, 5, 40)))
    axes.stairs(counts, edges, fill=True, color=_BLUE)
    if line is not None:
        axes.axvline(line, color="C1", linestyle=":")
    return _picture(axes, caption)


def calibration(stated: pd.Series, is_right: pd.Series, caption: str) -> Picture:
    """How often predictions were right against how sure they were, in bins of equal count."""
    order = np.argsort(stated.to_numpy())
    bins = np.array_split(order, int(np.clip(len(order) // 25, 2, 10)))
    sure, right = (np.array([v.to_numpy()[b].mean() for b in bins]) for v in (stated, is_right))
    axes = _axes("stated probability", "share that was right")
    axes.axline((0, 0), slope=1, color=_GREY, linestyle=":")
    errors = np.sqrt(sure * (1 - sure) / [len(own) for own in bins])
    axes.errorbar(sure, right, errors, fmt="o-", color=_BLUE, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    return _picture(axes, caption)


def _axes(across: Any, up: Any, size: tuple[float, float] = (4.4, 3)) -> Axes:
    axes = Figure(figsize=size, dpi=100, layout="constrained").add_subplot()
    axes.set_xlabel(shorten(across or ""), parse_math=False)
    axes.set_ylabel(shorten(up or ""), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _picture(axes: Axes, caption: str) -> Picture:
    return Picture.of(axes.figure.figure, caption)
