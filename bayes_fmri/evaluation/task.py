"""What is to be decoded: the targets of the rows, and the design that their labels give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.domains import Effects
from bayes_fmri.data.groupings import Target
from bayes_fmri.data.labels import check_row_order, encode, given_columns, index_columns, require
from bayes_fmri.data.roles import PLACES, role_of
from bayes_fmri.data.scans import Scans


@dataclass(frozen=True)
class DecodingTask:
    """Everything about the rows except their features.

    Attributes
    ----------
    design : StudyDesign
        As read with the true targets, also after a permutation.
    y : ndarray of shape (rows,)
    classes : ndarray or None
        The sorted classes; None in regression.
    target : Target
    index : Index
        The design's labels, as the index in which they reach an estimator.
    adapts : bool
        Whether estimators see the test rows, without their targets, before they predict them.
    """

    design: StudyDesign
    y: Array
    classes: Array | None
    target: Target
    index: pd.Index
    adapts: bool = False

    @property
    def centred_within(self) -> tuple[str, Array] | None:
        """What is centred for an estimator without ``adapt``: the finest in which y varies."""
        groups = ("subject", self.design.subjects), ("site", self.design.sites)
        return next((one for one in groups if not self.target.hardly_varies_within(one[1])), None)

    def adaptation_notes(self) -> list[str]:
        """What a report says of ``adapts``."""
        if not self.adapts:
            return []
        note = "Decoders adapted to each fold's test rows, without their targets."
        if self.centred_within:
            note += f" Estimators without adapt had each {self.centred_within[0]}'s rows centred."
        return [note]

    def with_targets_from(self, rows: Array) -> Self:
        """Give each row the target of another."""
        return replace(self, y=self.y[rows], target=self.target.take(rows))


def read_task(
    estimator: Any,
    X: Any,
    y: Any,
    domains: Any,
    runs: Any,
    effects: str | None,
    confounds: Sequence[str] = (),
) -> DecodingTask:
    """Validate and gather what ``cross_validate`` and ``learning_curve`` were given."""
    if isinstance(estimator, type):
        raise TypeError(f"Pass an estimator, not its class: {estimator.__name__}().")
    if hasattr(X, "X") and hasattr(X, "y"):
        raise TypeError(f"X is a whole {type(X).__name__}. Pass its .X and its .y.")
    effects = effects or next(filter(None, settings(estimator, "effects").values()), None)
    carrier = pd.DataFrame(index=as_index(X.metadata)) if isinstance(X, Scans) else X
    if isinstance(X, Mapping):
        carrier, y, runs, effects = _stack_subjects(X, y, runs, effects)
    n_rows = carrier.shape[0] if sparse.issparse(carrier) else len(carrier)
    # A confound is no domain, but naming a site as one must not take it from the model.
    variables = [name for name in confounds if role_of(name) not in ("subject", *PLACES)]
    variables += ["run", *(name for name in (y, runs) if isinstance(name, str))]
    for names in settings(estimator, "covariates").values():
        variables += [] if names is None else np.atleast_1d(names).tolist()
    decoded = y if isinstance(y, str) else None
    if decoded is not None:
        y = require(index_columns(carrier) | given_columns(carrier, domains, n_rows), decoded)
    check_row_order(X, y, "y")
    y = column_or_1d(pd.Series(y) if isinstance(y, list) else y)
    if len(y) != n_rows:
        raise ValueError(f"X has {n_rows} rows and y has {len(y)}: the lengths differ.")
    classes, codes = encode(y, "values of y")
    if y.dtype == object:  # NumPy's own types sort many times faster, in every fit.
        classes = np.array(classes.tolist())
        y = classes[codes]
    if (has_classes := is_classifier(estimator)) and y.dtype.kind not in "Uiub":
        check_classification_targets(y)
    if len(classes) < 2:
        raise ValueError(
            f"y has only the value {classes.tolist()}, so there is nothing to predict."
        )

    target = Target(codes if has_classes else y.astype(float), not has_classes)
    design = StudyDesign.read(
        carrier, target, domains, effects=effects, variables=variables, n_rows=n_rows
    )
    labels = design.labels
    if runs is not None:
        check_row_order(X, runs, "runs")
        runs = require(labels, runs) if isinstance(runs, str) else pd.Series(runs).to_numpy()
        if len(runs) != n_rows:
            raise ValueError(f"X has {n_rows} rows and runs has {len(runs)}: the lengths differ.")
        labels = labels | {"run": runs}
    index = as_index(pd.DataFrame(labels, index=range(n_rows)))
    # A site that is asked for by name is the signal, and no source of noise.
    if role_of(decoded) in PLACES and decoded not in design.effects.columns:
        labels = {name: values for name, values in labels.items() if name != decoded}
    design = design if labels is design.labels else replace(design, labels=labels)
    return DecodingTask(design, y, classes if has_classes else None, target, index)


def settings(estimator: Any, name: str) -> dict[str, Any]:
    """Find the parameters called ``name`` at any depth of an estimator."""
    parameters = estimator.get_params(deep=True)
    return {key: value for key, value in parameters.items() if key.split("__")[-1] == name}


def as_index(labels: pd.DataFrame) -> pd.Index:
    """Turn a table's columns into index levels."""
    return pd.MultiIndex.from_frame(labels) if labels.shape[1] else pd.RangeIndex(len(labels))


def _stack_subjects(
    X: Mapping[Any, Any], y: Any, runs: Any, effects: str | None
) -> tuple[pd.DataFrame, Any, Any, str]:
    """Line up the rows of subjects who each have their own voxels. The keys hold the effects."""

    def stack(values: Any, what: str) -> Array:
        if not isinstance(values, Mapping) or set(values) != set(X):
            raise ValueError(f"X maps subjects to arrays, so {what} must map the same subjects.")
        if uneven := [key for key in X if len(values[key]) != len(X[key])]:
            raise ValueError(f"X and {what} of subject {uneven[0]!r}: the lengths differ.")
        return np.concatenate([np.asarray(values[key]) for key in X])

    keys = [key if isinstance(key, tuple) else (key,) for key in X]
    effects = effects or ("study/subject" if any(len(key) > 1 for key in keys) else "subject")
    names = Effects.parse(effects).columns
    if any(len(key) != len(names) for key in keys):
        raise ValueError(f"With effects={effects!r}, each key of X needs the parts {names}.")
    tables = [
        pd.DataFrame(index_columns(rows) | dict(zip(names, key, strict=True)), range(len(rows)))
        for key, rows in zip(keys, X.values(), strict=True)
    ]
    carrier = pd.DataFrame(index=as_index(pd.concat(tables)))
    y = y if isinstance(y, str) else stack(y, "y")
    return carrier, y, stack(runs, "runs") if isinstance(runs, Mapping) else runs, effects
