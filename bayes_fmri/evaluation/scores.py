"""Scores of held-out predictions, with standard errors over subjects."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.evaluation.decoders import MODEL, Prediction
from bayes_fmri.evaluation.examples import Examples, require_columns

LOSSES = ("log_loss", "calibration_error", "rmse")

_CALIBRATION_BINS = 10
_JACKKNIFE_GROUPS = 100
_SCORED = ("row", "truth", "predicted", "p_truth", "p_predicted", "score")


def record(found: Mapping[str, Prediction], rows: Array, **keys: Any) -> list[Prediction]:
    """Tag each method's predictions for ``rows`` with ``keys``, such as the fold."""
    return [
        {name: np.full(len(rows), key) for name, key in {"method": method, **keys}.items()}
        | {"row": rows, **prediction}
        for method, prediction in found.items()
    ]


def gather(records: Iterable[Prediction], examples: Examples) -> pd.DataFrame:
    """Make one table of all predictions, indexed by the labels of their rows."""
    records = list(records)
    names = dict.fromkeys(name for entry in records for name in entry)
    columns = {
        name: np.concatenate(
            [entry.get(name, np.full(len(entry["row"]), np.nan)) for entry in records]
        )
        for name in names
    }
    table = pd.DataFrame(columns, index=examples.index[columns["row"]])
    table.insert(table.columns.get_loc("predicted"), "truth", examples.targets[columns["row"]])
    table["method"] = pd.Categorical(columns["method"], pd.unique(columns["method"]))
    if examples.classes is not None:
        for name in ("truth", "predicted"):
            table[name] = pd.Categorical.from_codes(table[name], examples.classes)
    return table


def summarize_methods(
    predictions: pd.DataFrame,
    keys: Sequence[str],
    examples: Examples,
    metric: str,
    within: Array | None = None,
) -> pd.DataFrame:
    """Score each method at each value of ``keys``, with jackknife standard errors.

    ``gain`` is by how much the model beats that method on ``metric``, with its paired error.
    """
    units = _jackknife_units(examples, predictions["row"].to_numpy())
    n_units = units.max() + 1
    samples = {}
    for key, part in _grouped(predictions, ["method", *keys]):
        columns = _columns(part)
        left_out = units[columns["row"]]
        # The first entry keeps every unit; with one unit there is nothing to leave out.
        kept = [left_out != unit for unit in range(-1, n_units if n_units > 1 else 0)]
        samples[key] = pd.DataFrame([_score(_subset(columns, keep), within) for keep in kept])

    rows = []
    for (method, *rest), scores in samples.items():
        if method != MODEL and metric in scores:
            gain = samples[MODEL, *rest][metric] - scores[metric]
            scores = scores.assign(gain=-gain if metric in LOSSES else gain)
        errors = np.sqrt(n_units - 1) * scores.iloc[1:].std(ddof=0)
        row: dict[str, float] = {}
        for name in scores:
            row |= {name: scores[name].iloc[0], f"{name}_se": errors[name]}
        rows.append(row)
    index = pd.MultiIndex.from_tuples(samples, names=["method", *keys])
    return pd.DataFrame(rows, index if keys else index.get_level_values(0))


def score_groups(predictions: pd.DataFrame, keys: Sequence[str], by: Sequence[str]) -> pd.DataFrame:
    """Score each method within each level of the label columns ``by``."""
    labels = predictions.index.to_frame(index=False).assign(fold=predictions["fold"].to_numpy())
    groups = pd.concat(
        [predictions[["method", *keys]].reset_index(drop=True), require_columns(labels, by)], axis=1
    )
    columns = _columns(predictions)
    grouped = groups.groupby([*groups], observed=True, dropna=False)
    codes = grouped.ngroup().to_numpy()
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    rows = [{"n": len(rows)} | _score(_subset(columns, rows)) for rows in members]
    return pd.DataFrame(rows, grouped.size().index)


def score(predictions: pd.DataFrame, within: Array | None = None) -> dict[str, float]:
    """Score one method's predictions, pooled or as the mean over the levels of ``within``."""
    return _score(_columns(predictions), within)


def choose_metric(metric: str | None, predictions: pd.DataFrame) -> str:
    """Check that the predictions have the score ``metric``; by default take their first."""
    available = [name for name, value in score(predictions).items() if not np.isnan(value)]
    if metric is not None and metric not in available:
        raise ValueError(f"metric={metric!r} is not among this estimator's scores, {available}.")
    return metric or available[0]


def _grouped(predictions: pd.DataFrame, keys: Sequence[str]) -> Any:
    return predictions.reset_index(drop=True).groupby(list(keys), observed=True)


def _columns(predictions: pd.DataFrame) -> Prediction:
    """Take the scored columns as arrays, classes as their codes."""
    columns = {name: predictions[name] for name in _SCORED if name in predictions}
    return {
        name: (column.cat.codes if column.dtype == "category" else column).to_numpy()
        for name, column in columns.items()
    }


def _subset(columns: Prediction, rows: Array) -> Prediction:
    return {name: values[rows] for name, values in columns.items()}


def _jackknife_units(examples: Examples, tested: Array) -> Array:
    """Group rows by tested subject; by run, or failing that by row, if there is one subject."""
    candidates = (examples.subjects, examples.runs, np.arange(len(examples.y)))
    units = next((c for c in candidates if c is not None and np.ptp(c[tested])), examples.subjects)
    present = np.unique(units[tested])
    return np.asarray(
        np.searchsorted(present, units).clip(max=len(present) - 1) % _JACKKNIFE_GROUPS
    )


def _score(columns: Prediction, within: Array | None = None) -> dict[str, float]:
    if within is not None:
        levels = within[columns["row"]]
        present, sizes = np.unique(levels, return_counts=True)
        parts = [_score(_subset(columns, levels == level)) for level in present]
        values = np.array([[*part.values()] for part in parts])
        with np.errstate(invalid="ignore"):
            means = sizes @ np.nan_to_num(values) / (sizes @ ~np.isnan(values))
        return dict(zip(parts[0], means, strict=True))
    if len(columns["row"]) == 0:
        return {}
    if columns["truth"].dtype.kind == "f":
        return _regression_scores(columns["truth"], columns["predicted"])
    return _classification_scores(columns)


def _regression_scores(truth: Array, predicted: Array) -> dict[str, float]:
    error = np.mean((truth - predicted) ** 2)
    variance = truth.var() if np.ptp(truth) else np.nan
    spread = predicted.std() if np.ptp(predicted) else np.nan
    covariance = np.mean((truth - truth.mean()) * (predicted - predicted.mean()))
    return {
        "r2": 1 - error / variance,
        "correlation": covariance / (np.sqrt(variance) * spread),
        "rmse": np.sqrt(error),
    }


def _classification_scores(columns: Prediction) -> dict[str, float]:
    truth = columns["truth"]
    correct = truth == columns["predicted"]
    counts = np.bincount(truth)
    recalls = np.bincount(truth, correct)[counts > 0] / counts[counts > 0]
    scores = {"accuracy": correct.mean(), "balanced_accuracy": recalls.mean()}
    if "score" in columns:
        scores["auc"] = _auc(columns["score"][truth == 0], columns["score"][truth == 1])
    if "p_truth" in columns:
        confidence = columns["p_predicted"]
        bins = (np.nan_to_num(confidence) * _CALIBRATION_BINS).astype(int)
        gaps = np.bincount(bins.clip(max=_CALIBRATION_BINS - 1), confidence - correct)
        scores["log_loss"] = -np.log(np.maximum(columns["p_truth"], np.finfo(float).eps)).mean()
        scores["calibration_error"] = np.abs(gaps).sum() / len(truth)
    return scores


def _auc(negatives: Array, positives: Array) -> float:
    """The chance that a positive outscores a negative, ties counting half."""
    if len(negatives) == 0 or len(positives) == 0 or np.isnan(positives[0]):
        return np.nan
    negatives, positives = np.sort(negatives), np.sort(positives)
    beaten = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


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
