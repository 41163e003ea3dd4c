"""Checks of plain arguments, with errors that name them."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array


def is_number(value: Any, kind: type = Real) -> bool:
    """Whether ``value`` is a number of that kind, which True and False are not."""
    return isinstance(value, kind) and not isinstance(value, bool)


def check_count(name: str, value: Any, least: int) -> int:
    """Return ``value`` if it is a whole number of at least ``least``."""
    if not is_number(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse a ``value`` that is not one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")


def feature_positions(features: Any, n_features: int) -> Array:
    """Column numbers from positions, a slice or a boolean mask."""
    try:
        chosen: Array = np.arange(n_features)[features]
    except IndexError as error:
        raise ValueError(f"features must pick from the {n_features} columns: {error}") from None
    if chosen.ndim != 1 or not 0 < len(chosen) == len(np.unique(chosen)):
        raise ValueError("features must name at least one feature, and none twice.")
    return chosen
