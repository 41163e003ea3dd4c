"""Fitting any estimator on some rows and testing it on others."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import isfunction
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.estimator import Estimator
from bayes_fmri.data.scans import Scans
from bayes_fmri.evaluation.metrics import Arrays
from bayes_fmri.evaluation.splits import Splitter, splits_by_group
from bayes_fmri.evaluation.task import DecodingTask, settings

MODEL = "model"
_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}


@dataclass(frozen=True)
class Workflow:
    """Features, the transformers to fit on each training set, and the estimators they feed."""

    X: Any
    steps: list[Any]
    finals: dict[str, Any]
    may_adapt: bool = True

    @cached_property
    def _parts(self) -> list[Any]:
        parts = (*self.steps, *self.finals.values())
        return [part.estimator if isinstance(part, PerSubject) else part for part in parts]

    @cached_property
    def _plain_settings(self) -> list[Any] | None:
        """The values of all settings, if every part is plain."""
        if not all(map(_is_plain, self._parts)):
            return None
        return [value for part in self._parts for value in part.get_params().values()]

    @property
    def threaded_bytes(self) -> int:
        """The size of X if copies may be fitted side by side, and otherwise 0.

        Some of scikit-learn's random estimators share one generator, and others' are unknown.
        """
        is_safe = all(
            isinstance(part, Estimator) or (_is_plain(part) and not hasattr(part, "random_state"))
            for part in self._parts
        )
        is_dense = isinstance(self.X, np.ndarray) or _is_matrix(self.X)
        return np.asarray(self.X).nbytes if is_safe and is_dense else 0

    def task_for(self, task: DecodingTask) -> DecodingTask:
        """``task`` as the parts get it. scikit-learn sorts numbers far faster than names."""
        task, values = task if self.may_adapt else replace(task, adapts=False), self._plain_settings
        if task.classes is None or values is None or set(values) & set(task.classes.tolist()):
            return task
        return replace(task, y=task.target.values, classes=np.arange(len(task.classes)))

    def fit(self, task: DecodingTask, rows: Array) -> "FittedWorkflow":
        """Fit copies of the steps and the estimators on ``rows``."""
        X, task = _take(self.X, rows), self.task_for(task)
        steps = [_OwnStep(s, {}) if isinstance(X, Mapping) else clone(s) for s in self.steps]
        for step in steps:
            X = step.fit_transform(_for(step, X, task, rows), _targets(X, task, rows))
        finals = {name: _fit(final, X, task, rows) for name, final in self.finals.items()}
        return FittedWorkflow(self, steps, finals, rows)


@dataclass(frozen=True)
class FittedWorkflow:
    """A ``Workflow`` after fitting."""

    workflow: Workflow
    steps: list[Any]
    finals: dict[str, Any]
    rows: Array

    def updated(self, task: DecodingTask, rows: Array) -> Self:
        """Add a new subject's ``rows`` to copies of the estimators, keeping the steps."""
        task = self.workflow.task_for(task)
        X, every = self._features(task, rows), np.union1d(self.rows, rows)
        finals = {}
        for name, final in self.finals.items():
            if isinstance(final, PerSubject):
                finals[name] = _fit(final, X, task, rows)
            elif hasattr(final, "partial_fit"):
                finals[name] = deepcopy(final).partial_fit(*_training(final, X, task, rows))
            else:
                finals[name] = _fit(final, self._features(task, every), task, every)
        return replace(self, finals=finals, rows=every)

    def predict(self, task: DecodingTask, rows: Array) -> dict[str, Arrays]:
        """Test each estimator on ``rows``."""
        X, task = self._features(task, rows), self.workflow.task_for(task)
        return {name: _predict(final, X, task, rows) for name, final in self.finals.items()}

    def _features(self, task: DecodingTask, rows: Array) -> Any:
        X = _take(self.workflow.X, rows)
        for step in self.steps:
            X = step.transform(_for(step, X, task, rows))
        return X


@dataclass(frozen=True)
class PerSubject:
    """One estimator per subject, fitted when that subject is tested, on that subject's rows."""

    estimator: Any
    sees_labels: bool
    X: Any = None
    rows: Array | None = None


@dataclass(frozen=True)
class _OwnStep:
    """A transformer of its own for each subject of a mapping."""

    step: Any
    fitted: dict[Any, Any]

    def fit_transform(self, X: Mapping[Any, Any], y: Mapping[Any, Any]) -> dict[Any, Any]:
        self.fitted.update({key: clone(self.step) for key in X})
        return {key: self.fitted[key].fit_transform(X[key], y[key]) for key in X}

    def transform(self, X: Mapping[Any, Any]) -> dict[Any, Any]:
        if new := [key for key in X if key not in self.fitted]:
            raise ValueError(f"Subject {new[0]!r} has own voxels, and no rows to fit a step on.")
        return {key: self.fitted[key].transform(X[key]) for key in X}


def make_workflow(estimator: Any, X: Any, task: DecodingTask, name: str = MODEL) -> Workflow:
    """Take a Pipeline apart, and put ``X`` in the form that its parts read quickest."""
    *steps, final = _flatten(with_effects(estimator, task))
    if isinstance(X, Mapping):
        joint = isinstance(final, Estimator) and get_tags(final).input_tags.dict
        return Workflow(X, steps, {name: final if joint else PerSubject(final, True)})
    rows = np.arange(len(task.y))
    # What treats each row on its own cannot leak, so it runs once and not in every fold.
    while steps and getattr(steps[0], "row_wise", False):
        step = steps.pop(0)
        X = step.fit_transform(_for(step, X, task, rows))
    if _is_matrix(X):
        values, needs_names = np.ascontiguousarray(X), any(map(_reads_names, (*steps, final)))
        X = pd.DataFrame(values, X.index, X.columns, copy=False) if needs_names else values
    elif isinstance(X, list) and np.ndim(X[0]) == 1:
        X = np.asarray(X)
    return Workflow(X.tocsr() if sparse.issparse(X) else X, steps, {name: final})


def with_effects(estimator: Any, task: DecodingTask) -> Any:
    """Copy the estimator, telling the models in it which labels are domains unless they know."""
    formula = " + ".join("/".join(columns) for columns in task.design.effects.types)
    unset = [key for key, value in settings(estimator, "effects").items() if value is None]
    return clone(estimator).set_params(**dict.fromkeys(unset, formula or None))


def _flatten(estimator: Any) -> list[Any]:
    if type(estimator) is not Pipeline:
        return [] if estimator in (None, "passthrough") else [estimator]
    return [part for _, step in estimator.steps for part in _flatten(step)]


def _fit(final: Any, X: Any, task: DecodingTask, rows: Array) -> Any:
    if isinstance(final, PerSubject):
        return replace(final, X=X, rows=rows)
    options = {}
    if splits_by_group(getattr(final, "cv", None)):
        is_one_person = not np.ptp(task.design.subjects[rows])
        options["groups"] = Splitter.plan(task.design, None, None, is_one_person).groups()[rows]
    with _keeping_index(final):
        return clone(final).fit(*_training(final, X, task, rows), **options)


def _training(final: Any, X: Any, task: DecodingTask, rows: Array) -> tuple[Any, Any]:
    return _for_final(final, X, task, rows), _targets(X, task, rows)


def _predict(final: Any, X: Any, task: DecodingTask, rows: Array) -> Arrays:
    """Return ``predicted`` and, where the estimator gives them, probabilities and a score."""
    if isinstance(final, PerSubject):
        return _predict_per_subject(final, X, task, rows)
    X = _for_final(final, X, task, rows)
    if task.adapts and hasattr(final, "adapt"):
        final = final.adapt(X)

    def call(method: str) -> Array:
        with _keeping_index(final):
            found = getattr(final, method)(X)
        return (
            np.concatenate([found[key] for key in X])
            if isinstance(X, Mapping)
            else np.asarray(found)
        )

    if task.classes is None:
        return {"predicted": call("predict").astype(float).reshape(len(rows))}
    classes, binary = task.classes, len(task.classes) == 2
    if not hasattr(final, "predict_proba"):
        prediction = {"predicted": np.searchsorted(classes, call("predict"))}
        if binary and hasattr(final, "decision_function"):
            prediction["score"] = call("decision_function").reshape(len(rows))
        return prediction
    # Naive Bayes rounds most probabilities to 0 or 1, and such ties would lower its AUC.
    logs = np.full((len(rows), len(classes)), -np.inf)
    with np.errstate(divide="ignore"):
        has_logs = hasattr(final, "predict_log_proba")
        found = call("predict_log_proba") if has_logs else np.log(call("predict_proba"))
    logs[:, np.searchsorted(classes, final.classes_)] = found
    # Naive Bayes takes as long to predict as to fit, so it is spared a second pass.
    is_generative = hasattr(final, "predict_joint_log_proba") and _is_plain(final)
    if isinstance(final, Estimator) or is_generative:
        predicted = logs.argmax(axis=1)
    else:  # Other classifiers may apply a threshold of their own.
        predicted = np.searchsorted(classes, call("predict"))
    each = np.arange(len(rows))
    return {
        "predicted": predicted,
        "p_truth": np.exp(logs[each, task.target.values[rows]]),
        "p_predicted": np.exp(logs[each, predicted]),
    } | ({"score": logs[:, 1] - logs[:, 0]} if binary else {})


def _predict_per_subject(own: PerSubject, X: Any, task: DecodingTask, rows: Array) -> Arrays:
    assert own.rows is not None
    if not own.sees_labels:  # One subject, one domain.
        task = replace(task, index=pd.RangeIndex(len(task.y)))
    prediction: Arrays = {}
    for subject in np.unique(task.design.subjects[rows]):
        train = np.flatnonzero(task.design.subjects[own.rows] == subject)
        test = np.flatnonzero(task.design.subjects[rows] == subject)
        if len(np.unique(task.target.values[own.rows[train]])) > 1:
            fitted = _fit(own.estimator, _one_subject(own.X, train), task, own.rows[train])
        else:  # With nothing of the subject's to learn from, guess.
            from sklearn.dummy import DummyClassifier, DummyRegressor

            guess = DummyRegressor() if task.classes is None else DummyClassifier()
            y = task.y[own.rows] if task.classes is None else task.classes
            fitted = guess.fit(np.zeros((len(y), 1)), y)
        for name, values in _predict(fitted, _one_subject(X, test), task, rows[test]).items():
            blank = np.full(len(rows), np.nan if values.dtype.kind == "f" else 0)
            prediction.setdefault(name, blank)[test] = values
    return prediction


def _one_subject(X: Any, rows: Array) -> Any:
    taken = _take(X, rows)
    if not isinstance(taken, Mapping):
        return taken
    if len(taken) > 1:
        raise ValueError(f"The keys {[*taken]} are one person, but each has its own voxels.")
    own = next(iter(taken.values()))
    return np.asarray(own) if isinstance(own, list) else own


def _take(X: Any, rows: Array) -> Any:
    """Select ascending ``rows``; those of a mapping count through its values in order."""
    if isinstance(X, Mapping):
        ends = np.cumsum([len(values) for values in X.values()])
        parts = np.split(rows, np.searchsorted(rows, ends[:-1]))
        return {
            key: _take(values, part - end + len(values))
            for (key, values), part, end in zip(X.items(), parts, ends, strict=True)
            if len(part)
        }
    if _is_matrix(X):  # iloc would leave the values in column order.
        return pd.DataFrame(X.to_numpy()[rows], X.index[rows], X.columns, copy=False)
    if isinstance(X, pd.DataFrame | np.ndarray):
        return X.take(rows, axis=0)
    return [X[row] for row in rows] if isinstance(X, list | tuple) else X[rows]


def _targets(X: Any, task: DecodingTask, rows: Array) -> Any:
    if not isinstance(X, Mapping):
        return task.y[rows]
    ends = np.cumsum([len(values) for values in X.values()])
    return dict(zip(X, np.split(task.y[rows], ends[:-1]), strict=True))


def _for(estimator: Any, X: Any, task: DecodingTask, rows: Array) -> Any:
    """Put the rows' labels in the index of ``X`` if the estimator may read domains there."""
    if isinstance(X, Mapping | Scans | list) or sparse.issparse(X) or not _is_ours(estimator):
        return X
    if isinstance(X, pd.DataFrame):
        return X.set_axis(task.index[rows])
    return pd.DataFrame(X, task.index[rows], copy=False) if X.ndim == 2 else X


def _for_final(final: Any, X: Any, task: DecodingTask, rows: Array) -> Any:
    """As ``_for``, but spare scikit-learn's plain estimators their slow check of each column."""
    if task.adapts and not hasattr(final, "adapt") and (groups := task.centred_within):
        X = _centred(X, groups[1][rows])
    return X.to_numpy() if _is_matrix(X) and _is_plain(final) else _for(final, X, task, rows)


def _centred(X: Any, groups: Array) -> Any:
    if not (_is_matrix(X) or (isinstance(X, np.ndarray) and X.ndim == 2)):
        raise ValueError(
            "adapt=True centres the rows for an estimator that has no adapt, so they must be a "
            f"dense table of numbers, not a {type(X).__name__}."
        )
    return X - pd.DataFrame(np.asarray(X)).groupby(groups).transform("mean").to_numpy()


def _is_plain(estimator: Any) -> bool:
    """Whether it is scikit-learn's own, with no setting that could look at labels."""

    def built_in(value: Any) -> bool:
        return str(getattr(value, "__module__", "")).startswith("sklearn.")

    return built_in(estimator) and all(
        value is None or np.isscalar(value) or (isfunction(value) and built_in(value))
        for value in estimator.get_params(deep=False).values()
    )


def _reads_names(part: Any) -> bool:
    """Checking a brain's column names takes as long as a fit, and ours need them only in space."""
    if isinstance(part, Estimator):
        return getattr(part, "spatial", None) is not None
    return not _is_plain(part)


def _is_matrix(X: Any) -> bool:
    """Whether ``X`` is a DataFrame of floats and nothing else."""
    return isinstance(X, pd.DataFrame) and set(X.dtypes.unique()) <= _FLOATS


def _is_ours(estimator: Any) -> bool:
    return isinstance(estimator, Estimator) or any(
        isinstance(part, Estimator) for part in estimator.get_params(deep=True).values()
    )


def _keeping_index(final: Any) -> Any:
    """Stop scikit-learn's transformers inside a search from dropping the index."""
    wraps_ours = not isinstance(final, Estimator) and _is_ours(final)
    return config_context(transform_output="pandas" if wraps_ours else "default")
