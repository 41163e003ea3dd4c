"""What the figures share. Users' labels are drawn as they are, never as mathematics."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

MOST_NAMED = 40


def new_axes(width: float, height: float) -> Axes:
    """Axes of their own, in a figure that pyplot shows."""
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def shorten(label: Any, most: int = 60) -> str:
    """A label on one line that a figure has room for. Similar ones often differ at the end."""
    text = " ".join(str(label).encode(errors="replace").decode().split())
    return (
        text
        if len(text) <= most
        else f"{text[: most // 2 - 1]}\N{HORIZONTAL ELLIPSIS}{text[-(most // 2) :]}"
    )


def name_ticks(axis: Axis, names: Iterable[Any], places: Any = None, length: int = 32) -> None:
    """Name the ``places``, by default 0, 1, 2 and so on: as many as fit, and the last."""
    names = list(names)
    step = max(-(-len(names) // MOST_NAMED), 1)
    shown = np.arange((len(names) - 1) % step, len(names), step)
    labels = [shorten(names[tick], length) for tick in shown]
    ticks = shown if places is None else np.asarray(places)[shown]
    axis.set_ticks(ticks, labels, size=8, rotation=90 * (axis is axis.axes.xaxis), parse_math=False)


def legend(owner: Axes | Figure, handles: Any, names: Iterable[Any], **options: Any) -> None:
    """Add a legend without a frame."""
    drawn = owner.legend(handles, [str(name) for name in names], frameon=False, **options)
    for text in drawn.get_texts():
        text.set_parse_math(False)
