"""Scores from sums over groups of rows.

Every score is a function of sums, so each group's own score, and the score without each group
that the jackknife needs, all come from one pass.
"""

from typing import TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array

Columns: TypeAlias = dict[str, Array]

_CALIBRATION_BINS = 10


def score_each(columns: Columns, groups: Array, n_groups: int) -> Columns:
    """Score each group on its own rows: ``n`` and the scores, each of shape (groups,)."""
    sums = _sums(columns, groups, n_groups)
    if "score" in columns:
        sums["wins"] = np.bincount(groups, _wins(columns, groups), n_groups) / 2
    return _scores(sums)


def score_without_each(columns: Columns, groups: Array, n_groups: int) -> Columns:
    """Score all rows, then all but each group's: ``n`` and the scores, of shape (1 + groups,)."""
    sums = _sums(columns, groups, n_groups)
    totals = {name: values.sum(axis=0) for name, values in sums.items()}
    if "score" in columns:
        # A group takes away the pairs that it is on either side of.
        wins = _wins(columns, np.zeros_like(groups))
        lost = wins - (_wins(columns, groups) if n_groups > 1 else wins) / 2
        sums["wins"], totals["wins"] = np.bincount(groups, lost, n_groups), wins.sum() / 2
    return _scores(
        {name: np.concatenate([[total], total - sums[name]]) for name, total in totals.items()}
    )


def _sums(columns: Columns, groups: Array, n_groups: int) -> Columns:
    def add(values: Array | None) -> Array:
        return np.bincount(groups, values, n_groups)

    def add_by(kinds: Array, n_kinds: int, values: Array | None) -> Array:
        return np.bincount(groups * n_kinds + kinds, values, n_groups * n_kinds).reshape(
            -1, n_kinds
        )

    truth, predicted = columns["truth"], columns["predicted"]
    if truth.dtype.kind == "f":
        error = truth - predicted
        truth, predicted = truth - truth.mean(), predicted - predicted.mean()
        return {
            "n": add(None),
            "error": add(error**2),
            "first": np.stack([add(truth), add(predicted)], axis=1),
            "second": np.stack([add(truth**2), add(predicted**2)], axis=1),
            "cross": add(truth * predicted),
        }
    correct, n_classes = truth == predicted, max(2, int(truth.max()) + 1)
    sums = {
        "n": add(None),
        "counts": add_by(truth, n_classes, None),
        "hits": add_by(truth, n_classes, correct),
    }
    if "p_truth" in columns:
        confidence = columns["p_predicted"]
        bins = np.minimum(np.nan_to_num(confidence) * _CALIBRATION_BINS, _CALIBRATION_BINS - 1)
        sums["gaps"] = add_by(bins.astype(int), _CALIBRATION_BINS, confidence - correct)
        sums["loss"] = add(-np.log(np.maximum(columns["p_truth"], np.finfo(float).eps)))
    return sums


def _wins(columns: Columns, groups: Array) -> Array:
    """For each row, count the pairs in its group that it is part of and that are ordered rightly.

    A pair is one row of each class, and a tie counts half.
    """
    scores, truth = columns["score"], columns["truth"]
    if np.isnan(scores).any():
        return np.full(len(groups), np.nan)
    ranks = np.unique(scores, return_inverse=True)[1]
    keys, level = np.unique(groups * len(ranks) + ranks, return_inverse=True)
    tied = np.bincount(2 * level + truth, minlength=2 * len(keys)).reshape(-1, 2)
    sizes = np.bincount(2 * groups + truth, minlength=2 * groups.max() + 2).reshape(-1, 2)
    # Counts run on through the groups, so each is measured from its group's start or end.
    middle, ends = (tied.cumsum(axis=0) - tied / 2)[level], sizes.cumsum(axis=0)[groups]
    return np.where(truth, middle[:, 0] - ends[:, 0] + sizes[groups, 0], ends[:, 1] - middle[:, 1])


@np.errstate(divide="ignore", invalid="ignore")
def _scores(sums: Columns) -> Columns:
    """Turn sums into scores; NaN where a group cannot have one."""
    n = sums["n"]
    if "error" in sums:
        squares = sums["second"] - sums["first"] ** 2 / n[:, None]
        squares[squares <= 1e-12 * sums["second"]] = np.nan  # Constant but for rounding.
        cross = sums["cross"] - sums["first"].prod(axis=1) / n
        return {
            "n": n,
            "r2": 1 - sums["error"] / squares[:, 0],
            "correlation": cross / np.sqrt(squares.prod(axis=1)),
            "rmse": np.sqrt(np.maximum(sums["error"], 0) / n),
        }
    counts = sums["counts"]
    scores = {
        "n": n,
        "accuracy": sums["hits"].sum(axis=1) / n,
        "balanced_accuracy": np.nansum(sums["hits"] / counts, axis=1) / (counts > 0).sum(axis=1),
    }
    if "wins" in sums:
        scores["auc"] = sums["wins"] / counts.prod(axis=1)
    if "loss" in sums:
        scores["log_loss"] = sums["loss"] / n
        scores["calibration_error"] = np.abs(sums["gaps"]).sum(axis=1) / n
    return {
        name: np.where(n > 0, values, 0 if name == "n" else np.nan)
        for name, values in scores.items()
    }
