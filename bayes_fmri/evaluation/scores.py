"""Scores of held-out predictions, with standard errors over subjects."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.evaluation.decoders import MODEL, Prediction
from bayes_fmri.evaluation.examples import Examples, combine, require_columns
from bayes_fmri.evaluation.metrics import Columns, score_each, score_without_each

LOSSES = ("log_loss", "calibration_error", "rmse")

_SCORED = ("row", "truth", "predicted", "p_truth", "p_predicted", "score")


class Record(NamedTuple):
    """One method's predictions for some rows, with their positions and keys such as the fold."""

    method: str
    columns: Prediction


def record(found: Mapping[str, Prediction], rows: Array, **keys: int) -> list[Record]:
    """Tag each method's predictions for ``rows`` with ``keys``."""
    tags = {name: np.full(len(rows), key) for name, key in keys.items()} | {"row": rows}
    return [Record(method, tags | prediction) for method, prediction in found.items()]


def gather(records: Iterable[Record], examples: Examples) -> pd.DataFrame:
    """Make one table of all predictions, indexed by the labels of their rows."""
    methods, parts = zip(*records, strict=True)
    codes, names = pd.factorize(pd.Series(methods))
    sizes = [len(part["row"]) for part in parts]
    columns: dict[str, Any] = {"method": pd.Categorical.from_codes(codes.repeat(sizes), names)}
    for name in dict.fromkeys(name for part in parts for name in part):
        if name == "predicted":
            columns["truth"] = examples.targets[columns["row"]]
        columns[name] = np.concatenate(
            [part[name] if name in part else np.full(len(part["row"]), np.nan) for part in parts]
        )
    for name in () if examples.classes is None else ("truth", "predicted"):
        columns[name] = pd.Categorical.from_codes(columns[name], examples.classes)
    return pd.DataFrame(columns, index=examples.index[columns["row"]])


def summarize_methods(
    predictions: pd.DataFrame,
    keys: Sequence[str],
    examples: Examples,
    metric: str | None,
    within: Array | None = None,
) -> tuple[pd.DataFrame, str]:
    """Score each method at each value of ``keys``, with jackknife standard errors.

    ``gain`` is by how much the model beats that method on ``metric``, with its paired error.
    Also returns the metric, which by default is the model's first score.
    """
    units = _jackknife_units(examples, predictions["row"].to_numpy())
    samples = {
        key: _jackknife(_columns(part), units, within)
        for key, part in predictions.reset_index(drop=True).groupby(
            ["method", *keys], observed=True
        )
    }
    own = next(iter(samples.values()))
    available = [name for name, values in own.items() if not np.isnan(values[0])]
    if metric is not None and metric not in available:
        raise ValueError(f"metric={metric!r} is not among this estimator's scores, {available}.")
    metric, rows = metric or available[0], []
    for (method, *rest), scores in samples.items():
        if method != MODEL and metric in scores:
            gain = samples[MODEL, *rest][metric] - scores[metric]
            scores["gain"] = -gain if metric in LOSSES else gain
        row: dict[str, float] = {}
        for name, values in scores.items():
            others = values[1:][~np.isnan(values[1:])]
            error = np.sqrt((len(others) - 1) * others.var()) if len(others) > 1 else np.nan
            row |= {name: values[0], f"{name}_se": error}
        rows.append(row)
    index = pd.MultiIndex.from_tuples(samples, names=["method", *keys])
    return pd.DataFrame(rows, index if keys else index.get_level_values(0)), metric


def score_groups(predictions: pd.DataFrame, keys: Sequence[str], by: Sequence[str]) -> pd.DataFrame:
    """Score each method within each level of the label columns ``by``."""
    labels = predictions.index.to_frame(index=False).assign(fold=predictions["fold"].to_numpy())
    groups = pd.concat(
        [predictions[["method", *keys]].reset_index(drop=True), require_columns(labels, by)], axis=1
    )
    numbered = [pd.factorize(part, True, use_na_sentinel=False)[0] for _, part in groups.items()]
    codes, methods = combine(*numbered), numbered[0]
    index = pd.MultiIndex.from_frame(groups.iloc[np.unique(codes, return_index=True)[1]])
    columns, parts = _columns(predictions), []
    for method in np.unique(methods):  # Apart, since one may lack scores that the others have.
        own = codes[methods == method]
        own -= own.min()
        parts.append(
            pd.DataFrame(score_each(_subset(columns, methods == method), own, own.max() + 1))
        )
    return pd.concat(parts).set_axis(index)


def score(predictions: pd.DataFrame, within: Array | None = None) -> dict[str, float]:
    """Score one method's predictions, pooled or as the mean over the levels of ``within``."""
    columns = _columns(predictions)
    as_one = np.zeros(columns["row"].max() + 1, int)
    return {name: values[0] for name, values in _jackknife(columns, as_one, within).items()}


def _columns(predictions: pd.DataFrame) -> Columns:
    """Take the scored columns as arrays, classes as their codes."""
    columns = {name: predictions[name] for name in _SCORED if name in predictions}
    return {
        name: (column.cat.codes if column.dtype == "category" else column).to_numpy()
        for name, column in columns.items()
    }


def _subset(columns: Columns, rows: Array) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def _jackknife_units(examples: Examples, tested: Array) -> Array:
    """Group rows by tested subject; by run, or failing that by row, if there is one subject."""
    candidates = (examples.subjects, examples.runs, np.arange(len(examples.y)))
    units = next((c for c in candidates if c is not None and np.ptp(c[tested])), examples.subjects)
    present = np.unique(units[tested])
    return np.searchsorted(present, units).clip(max=len(present) - 1)


def _jackknife(columns: Columns, units: Array, within: Array | None) -> Columns:
    """Score all rows, then all but each unit's; with ``within``, average its levels by size."""
    rows = columns["row"]
    levels = np.zeros_like(rows) if within is None else within[rows]
    weighted: Columns = {}
    for level in np.unique(levels):
        part = _subset(columns, levels == level)
        scores = score_without_each(part, units[part["row"]], units.max() + 1)
        size = scores.pop("n")
        for name, values in scores.items():
            sums = size * np.array([np.nan_to_num(values), ~np.isnan(values)])
            weighted[name] = weighted.get(name, 0) + sums
    with np.errstate(invalid="ignore"):
        return {name: total / weight for name, (total, weight) in weighted.items()}


def with_errors(summary: pd.DataFrame) -> pd.DataFrame:
    """Write each score with its standard error in one cell, for display."""

    def cell(value: float, error: float) -> str:
        if np.isnan(value):
            return ""
        return f"{value:.3f}" if np.isnan(error) else f"{value:.3f} ± {error:.3f}"

    names = [name for name in summary if f"{name}_se" in summary]
    if "accuracy" in names and np.allclose(summary["accuracy"], summary["balanced_accuracy"]):
        names.remove("balanced_accuracy")
    cells = {name: [*map(cell, summary[name], summary[f"{name}_se"])] for name in names}
    return pd.DataFrame(cells, summary.index)
