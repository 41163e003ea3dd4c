"""Scores of held-out predictions, with standard errors over people or whatever else was sampled."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.groupings import Grouping, Target
from bayes_fmri.data.labels import combine, is_nested, require
from bayes_fmri.evaluation.metrics import Arrays, score_each, score_without_each
from bayes_fmri.evaluation.task import DecodingTask
from bayes_fmri.evaluation.workflows import MODEL

Within: TypeAlias = str | bool | None
#: A method's name, and its predictions for some rows with their positions and their fold.
Record: TypeAlias = tuple[str, Arrays]

LOSSES = ("log_loss", "calibration_error", "rmse")


def record(found: Mapping[str, Arrays], rows: Array, **keys: int) -> list[Record]:
    """Tag each method's predictions for ``rows`` with ``keys``."""
    tags = {name: np.full(len(rows), key) for name, key in keys.items()} | {"row": rows}
    return [(method, tags | prediction) for method, prediction in found.items()]


@dataclass(frozen=True)
class Scoring:
    """Which predictions are compared with each other: those of one group, and of one fold.

    A group's mean can be learnt from its noise. A fold's predictions share an offset that goes
    with the training rows' targets, and so against its own.
    """

    design: StudyDesign
    groupings: list[Grouping]
    by_fold: bool

    @classmethod
    def plan(cls, design: StudyDesign, within: Within) -> Self:
        """Take the label ``within``, or else the design's strata."""
        if within is not None and within is not True:
            return cls(design, [design.grouping(within)] if within else [], by_fold=False)
        assert design.target is not None
        scoring = cls(design, design.strata, by_fold=True)
        if not design.target.varies_within(scoring.groups):
            raise ValueError(
                f"y is wholly confounded with {scoring.names}: each has a single value of y, and "
                "too few share a value to leave some out. Drop any label that only describes "
                "people; within=False scores it regardless."
            )
        return scoring

    @property
    def names(self) -> str:
        """The groupings in words."""
        return " and ".join(one.name for one in self.groupings)

    @property
    def groups(self) -> Array:
        """Each row's combination of the groupings."""
        return combine(self.design.codes(), *(one.codes for one in self.groupings))

    def gather(self, records: Iterable[Record], task: DecodingTask) -> pd.DataFrame:
        """Make one table of all predictions, indexed by the labels of their rows."""
        methods, parts = zip(*records, strict=True)
        codes, names = pd.factorize(pd.Series(methods))
        sizes = [len(part["row"]) for part in parts]
        columns: dict[str, Any] = {"method": pd.Categorical.from_codes(codes.repeat(sizes), names)}
        columns |= self._stack(parts, task.target)
        for name in () if task.classes is None else ("truth", "predicted"):
            columns[name] = pd.Categorical.from_codes(columns[name], task.classes)
        return pd.DataFrame(columns, task.index[columns["row"]], copy=False)

    def score(self, records: Iterable[Record], target: Target, metric: str) -> float:
        """Score one method's predictions."""
        columns = self._stack([part for _, part in records], target)
        return float(score_each(columns, 0 * columns["row"], bool(self.groupings))[metric][0])

    def summarize(
        self, predictions: pd.DataFrame, keys: Sequence[str], metric: str | None
    ) -> tuple[pd.DataFrame, str]:
        """Score each method at each value of ``keys``, with jackknife standard errors.

        ``gain`` is by how much the model beats that method on ``metric``, with its paired error.
        Also returns the metric, which by default is the model's first score.
        """
        whole, methods = _columns(predictions), predictions["method"].array
        ways, levels = _sampled(self.design, whole["row"]), [whole[key] for key in keys]
        parts = combine(methods.codes.astype(np.intp), *levels)
        samples: dict[Any, dict[str, list[Array]]] = {}
        for part in range(parts.max() + 1):
            places = np.flatnonzero(parts == part)
            key = methods[places[0]], *(int(values[places[0]]) for values in levels)
            columns = {name: values[places] for name, values in whole.items()}
            found = [
                score_without_each(columns, combine(units[columns["row"]]), bool(self.groupings))
                for units in ways
            ]
            samples[key] = {name: [one[name] for one in found] for name in found[0] if name != "n"}
        own = next(iter(samples.values()))
        available = [name for name, values in own.items() if not np.isnan(values[0][0])]
        if metric is not None and metric not in available:
            raise ValueError(
                f"metric={metric!r} is not among this estimator's scores, {available}."
            )
        metric, rows = metric or next(iter(available or own)), []
        for (method, *rest), scores in samples.items():
            if method != MODEL and metric in scores:
                pairs = zip(samples[MODEL, *rest][metric], scores[metric], strict=True)
                scores["gain"] = [b - a if metric in LOSSES else a - b for a, b in pairs]
            row: dict[str, float] = {}
            for name, values in scores.items():
                row |= {name: values[0][0], f"{name}_se": max(map(_jackknife_error, values))}
            rows.append(row)
        names = ["method", *keys]
        index = (
            pd.MultiIndex.from_tuples(samples, names=names)
            if keys
            else pd.Index([method for (method,) in samples], name="method")
        )
        return pd.DataFrame(rows, index), metric

    def score_by(
        self, predictions: pd.DataFrame, keys: Sequence[str], by: Sequence[str]
    ) -> pd.DataFrame:
        """Score each method within each level of the label columns ``by``."""
        labels = predictions.index.to_frame(index=False).assign(fold=predictions["fold"].to_numpy())
        groups = predictions[["method", *keys]].reset_index(drop=True)
        groups = groups.assign(**{name: require(labels, name) for name in by})
        numbered = [pd.factorize(v, True, use_na_sentinel=False)[0] for _, v in groups.items()]
        codes, columns, parts = combine(*numbered), _columns(predictions), []
        index = pd.MultiIndex.from_frame(groups.iloc[np.unique(codes, return_index=True)[1]])
        for method in np.unique(numbered[0]):  # Apart, since one may lack the others' scores.
            own = numbered[0] == method
            part = {name: values[own] for name, values in columns.items()}
            parts.append(pd.DataFrame(score_each(part, combine(codes[own]), bool(self.groupings))))
        return pd.concat(parts).set_axis(index)

    def notes(self, predictions: pd.DataFrame) -> list[str]:
        """Say what was compared, what base rates alone would give, and how the labels were read."""
        columns = _columns(predictions[predictions["method"] == MODEL])
        is_number, notes = columns["truth"].dtype.kind == "f", []
        if self.groupings:
            scores = "r2 and correlation" if is_number else "balanced_accuracy and auc"
            notes.append(f"{scores} compare rows within {self.names}; within=False pools them.")
        if self.by_fold and not is_nested(columns["stratum"], columns["fold"]):
            notes.append(
                "No fold tests two values of y in a group, so noise can score below chance."
            )
        if not is_number:
            lasting = [one for one in self.design.strata if one.name not in ("run", "block")]
            groups = combine(self.design.codes(), *(one.codes for one in lasting))[columns["row"]]
            rate = pd.crosstab(groups, columns["truth"]).max(axis=1).sum() / len(groups)
            whose = f"each {lasting[-1].name}'s" if lasting else "the"
            notes.append(f"Always naming {whose} commonest class has an accuracy of {rate:.3f}.")
        return [*notes, *repr(self.design).splitlines()]

    def _stack(self, parts: Sequence[Arrays], target: Target) -> Arrays:
        columns: Arrays = {}
        for name in dict.fromkeys(name for part in parts for name in part):
            if name == "predicted":
                tested, groups = target.take(columns["row"]), self.groups[columns["row"]]
                strata = combine(groups, columns["fold"])
                # The caller's own folds may each hold a single value of the target.
                is_split = self.by_fold and tested.varies_within(strata)
                columns |= {"stratum": strata if is_split else groups, "truth": tested.values}
            columns[name] = np.concatenate(
                [p[name] if name in p else np.full(len(p["row"]), np.nan) for p in parts]
            )
        return columns


def _columns(predictions: pd.DataFrame) -> Arrays:
    """Take the columns as arrays, classes as their codes."""
    columns = {str(name): column.array for name, column in predictions.items()}
    return {name: np.asarray(getattr(values, "codes", values)) for name, values in columns.items()}


def _sampled(design: StudyDesign, tested: Array) -> list[Array]:
    """What the jackknife drops: people, or else runs or rows; and units that those do not hold."""
    chain = (design.subjects, design.runs, np.arange(design.n_rows))
    usual = next((codes for codes in chain if np.ptp(codes[tested])), chain[-1])
    return [usual, *(one.codes for one in design.units if not is_nested(one.codes, usual))]


def _jackknife_error(values: Array) -> float:
    others = values[1:][~np.isnan(values[1:])]
    return float(np.sqrt((len(others) - 1) * others.var())) if len(others) > 1 else np.nan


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
