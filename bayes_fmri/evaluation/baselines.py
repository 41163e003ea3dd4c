"""What an estimator is compared with. Linear models are slow to import, so that waits for use."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline

from bayes_fmri import models
from bayes_fmri.data.labels import require
from bayes_fmri.evaluation.task import DecodingTask
from bayes_fmri.evaluation.workflows import MODEL, PerSubject, Workflow, make_workflow, with_effects

Baselines: TypeAlias = str | Iterable[str] | Mapping[str, Any] | None

_OWN, _POOLED = "individual", "pooled"


def with_baselines(
    estimator: Any, X: Any, task: DecodingTask, baselines: Baselines
) -> list[Workflow]:
    """Prepare the estimator, then its baselines: named ones share its transformers."""
    if isinstance(baselines, str):
        baselines = [baselines]
    if not isinstance(baselines, Mapping):
        baselines = {name: name for name in baselines or ()}
    if MODEL in baselines:
        raise ValueError(f"{MODEL!r} names the estimator under test; rename that baseline.")
    named = {name: _named(one, X, task) for name, one in baselines.items() if isinstance(one, str)}
    model = make_workflow(estimator, X, task)
    others = (make_workflow(baselines[n], X, task, n) for n in baselines if n not in named)
    return [replace(model, finals=model.finals | named), *others]


def confounds_workflow(names: list[str], task: DecodingTask) -> Workflow:
    """Make a linear model that sees only the named labels, such as site and head motion."""
    table = pd.DataFrame({name: require(task.design.labels, name) for name in names})
    table = table.astype({name: "category" for name in names if name in task.design.site_columns})
    *steps, linear = _linear(task)
    return Workflow(pd.get_dummies(table).to_numpy(float), steps, {"confounds": linear}, False)


def _named(name: str, X: Any, task: DecodingTask) -> Any:
    if name not in (_OWN, _POOLED):
        raise ValueError(
            f"Unknown baseline {name!r}: use {_OWN!r}, {_POOLED!r} or a dict of named estimators."
        )
    if name == _POOLED and isinstance(X, Mapping):
        raise ValueError("Subjects with their own voxels cannot be pooled; drop that baseline.")
    is_number = task.classes is None
    estimator = make_pipeline(*_linear(task)) if is_number else models.HierarchicalGNB(method=name)
    return PerSubject(estimator, False) if name == _OWN else with_effects(estimator, task)


def _linear(task: DecodingTask) -> list[Any]:
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression, RidgeCV
    from sklearn.preprocessing import StandardScaler

    final = RidgeCV(alphas=np.logspace(-1, 6, 8)) if task.classes is None else LogisticRegression()
    return [SimpleImputer(keep_empty_features=True), StandardScaler(), final]
