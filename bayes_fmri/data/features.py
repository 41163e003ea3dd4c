"""Checking the examples x features input of an estimator, and naming its features."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import validate_data

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.arguments import feature_positions
from bayes_fmri.data.scans import Scans

_FLOATS = [np.float64, np.float32]


def check_features(estimator: Any, X: Any, *, reset: bool) -> Array:
    """Return ``X`` as a float32 or float64 array, without a copy where it is one already.

    With ``reset`` the estimator learns the number, names and image space of the features;
    otherwise ``X`` must have the same. NaN and infinity pass: callers meet them in their own pass
    over the data, and call ``refuse_infinity``.
    """
    if isinstance(X, Scans):
        raise TypeError("Scans are time series. Start a Pipeline with TransientFeatures.")
    space = X.attrs.get("space") if isinstance(X, pd.DataFrame) else None
    _check_numbered_columns(estimator, X, reset)
    if reset:
        estimator.space_ = space
    elif space is not None and estimator.space_ is not None and space != estimator.space_:
        raise ValueError(
            f"X does not line up with the data that the model was fitted on: "
            f"{estimator.space_.difference(space)}. Read it with read_trials(..., like=model)."
        )
    if isinstance(X, pd.DataFrame) and all(
        isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in X.dtypes.unique()
    ):  # scikit-learn walks every column in Python, which takes longer than a whole-brain fit.
        known = getattr(estimator, "feature_names_in_", None)
        if reset or known is None or not np.array_equal(known, X.columns):
            validate_data(estimator, X, reset=reset, skip_check_array=True)
        values: Array = X.to_numpy()
        if values.size and values.dtype in _FLOATS:
            return values
    is_ready = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in _FLOATS
    if is_ready and not hasattr(estimator, "feature_names_in_"):
        if reset:  # scikit-learn's checks take longer than a small prediction.
            estimator.n_features_in_ = X.shape[1]
        if estimator.n_features_in_ == X.shape[1]:
            return np.asarray(X)
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(float), np.nan)
    small_integers = isinstance(X, np.ndarray) and X.dtype.kind in "iub" and X.itemsize <= 2
    dtype = np.float32 if small_integers else _FLOATS
    return np.asarray(
        validate_data(estimator, X, reset=reset, dtype=dtype, ensure_all_finite=False)
    )


def _check_numbered_columns(estimator: Any, X: Any, reset: bool) -> None:
    """Integer labels, such as parcel ids, are no names to scikit-learn, yet their order matters."""
    numbered = isinstance(X, pd.DataFrame) and pd.api.types.is_integer_dtype(X.columns)
    if reset:
        estimator.column_numbers_ = X.columns.to_numpy() if numbered else None
        return
    known = getattr(estimator, "column_numbers_", None)
    if not numbered or known is None or len(known) != X.shape[1] or (known == X.columns).all():
        return
    # A later table may number other columns than a table of positions did, but not shuffle them.
    if not _are_positions(known) or X.columns.isin(known).all():
        raise ValueError(
            "The feature names (numbered columns) differ from those at fit, or are in another "
            "order."
        )


def _are_positions(numbers: Array) -> bool:
    return np.array_equal(numbers, np.arange(len(numbers)))


def refuse_infinity(values: Array) -> None:
    """Raise if ``values`` holds an infinity. Call it once a result has come out non-finite."""
    for row, example in enumerate(values):
        if np.isinf(example).any():
            raise ValueError(
                f"The input contains infinity, first in row {row}, feature "
                f"{np.isinf(example).argmax()}. Replace it, with NaN if the value is missing."
            )


def feature_names(estimator: Any) -> Array:
    """The fitted feature names, or the column numbers.

    Integer labels, such as parcel ids, become text, so that none is taken for a position.
    """
    names, numbers = (getattr(estimator, n, None) for n in ("feature_names_in_", "column_numbers_"))
    if names is None and numbers is not None and not _are_positions(numbers):
        names = numbers.astype(str).astype(object)
    return np.arange(estimator.n_features_in_) if names is None else np.asarray(names)


def select_features(names: Array, features: Any) -> Array:
    """Column numbers for ``features``: ``None``, a slice, a mask, numbers or names."""
    if features is None or isinstance(features, slice):
        return np.arange(len(names))[features or slice(None)]
    chosen = wanted = np.atleast_1d(np.asarray(features))
    if wanted.dtype.kind in "USO":
        chosen = np.asarray(pd.Index(names).get_indexer(wanted))
        if (chosen < 0).any():
            raise ValueError(f"features has unknown names: {wanted[chosen < 0][:5].tolist()}.")
    return feature_positions(chosen if chosen.size else [], len(names))
