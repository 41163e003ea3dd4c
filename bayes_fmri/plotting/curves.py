"""Learning curves."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from bayes_fmri.evaluation.curves import LearningCurve
from bayes_fmri.plotting.axes import legend

_USUAL = ("accuracy", "log_loss", "calibration_error", "r2", "correlation", "rmse")


def plot_learning_curve(curve: LearningCurve, metrics: Sequence[str] | None = None) -> Figure:
    """Plot the result of ``learning_curve``: a panel per score, a line per method.

    Bands are one standard error and dotted lines mark guessing. By default the panels are
    accuracy, log loss and calibration error, or the three scores of a regressor.

    Examples
    --------
    >>> from bayes_fmri import learning_curve
    >>> from bayes_fmri.data import simulate_study
    >>> from bayes_fmri.models import HierarchicalGNB
    >>> study = simulate_study(4, voxel_size=36, random_state=0)
    >>> curve = learning_curve(HierarchicalGNB(), study.X, study.y, cv=2, incremental=True)
    >>> figure = plot_learning_curve(curve, ["accuracy"])
    """
    table = curve.table
    if metrics is None:
        metrics = [name for name in _USUAL if name in table]
    metrics = [metrics] if isinstance(metrics, str) else metrics
    if unknown := [name for name in metrics if f"{name}_se" not in table]:
        raise ValueError(f"The curve has no score {unknown[0]!r}.")
    guessing = {"auc": 0.5, "r2": 0.0, "correlation": 0.0}
    if curve.n_classes:
        guessing |= dict.fromkeys(["accuracy", "balanced_accuracy"], 1 / curve.n_classes)
        guessing["log_loss"] = np.log(curve.n_classes)

    figure, axes = plt.subplots(
        1, len(metrics), figsize=(1 + 3 * len(metrics), 3.4), layout="constrained", squeeze=False
    )
    methods, sizes = table.index.unique("method"), curve.trials_used.index
    places = np.log2(1 + sizes.to_numpy())
    unit = "trials per class" if curve.n_classes else "trials"
    for panel, name in zip(axes[0], metrics, strict=True):
        for number, method in enumerate(methods):
            value, error = table.loc[method, name], table.loc[method, f"{name}_se"]
            colour = f"C{number}"
            panel.plot(places, value, "o-", color=colour, markersize=4, zorder=3 + (number == 0))
            panel.fill_between(places, value - error, value + error, color=colour, alpha=0.15, lw=0)
        if name in guessing:
            panel.axhline(guessing[name], color="0.4", linestyle=":", linewidth=1)
        if name == "log_loss" and table[name].max() > 5 * table[name].min():
            panel.set_yscale("log")
        panel.set(xlabel=f"subject's own {unit}", ylabel=name.replace("_", " "))
        panel.set_xticks(places, [str(size) for size in sizes])
    columns = min(len(methods), len(metrics) + 1)
    lines = axes[0, 0].lines[: len(methods)]
    legend(figure, lines, methods, loc="outside upper center", ncols=columns)
    return figure
