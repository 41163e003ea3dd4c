"""Checks of the miners' arguments, and lengths given in seconds."""

import math
import re
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.scans import Scans

Length: TypeAlias = int | str
Thresholds: TypeAlias = float | Sequence[float]

_SECONDS = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*s\s*", re.IGNORECASE)


def _is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def check_count(name: str, value: Any, least: int) -> int:
    """Return ``value`` if it is a whole number of at least ``least``."""
    if not _is_number(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse a ``value`` that is not one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")


def check_correlation(name: str, value: Any) -> float:
    """Return ``value`` if it is a possible correlation."""
    if not _is_number(value) or not -1 <= value <= 1:
        raise ValueError(f"{name} is a correlation, between -1 and 1, not {value!r}.")
    return float(value)


def check_thresholds(threshold: Any) -> tuple[float, ...]:
    """One threshold, or the several of a graded support, as a tuple."""
    levels = list(threshold) if np.ndim(threshold) == 1 and len(threshold) else [threshold]
    return tuple(check_correlation("threshold", level) for level in levels)


def check_fraction(name: str, value: Any) -> float:
    """Return ``value`` if it is in (0, 1]."""
    if not _is_number(value) or not 0 < value <= 1:
        raise ValueError(f"{name} as a fraction must be above 0 and at most 1, not {value!r}.")
    return float(str(value))  # A float32 0.28 means 0.28.


def least_count(fraction: float, total: int) -> int:
    """The least n with ``n / total >= fraction``: 7 for 0.28 of 25, though 0.28 * 25 > 7."""
    count = max(math.floor(fraction * total) - 1, 1)
    while total and count / total < fraction:
        count += 1
    return count


def check_support(min_support: Any) -> int | float:
    """Return ``min_support`` as a count (an int) or a fraction (a float)."""
    if _is_number(min_support, Integral):
        return check_count("min_support", min_support, 1)
    if _is_number(min_support) and min_support > 1:
        raise ValueError(
            f"min_support={min_support!r} is a float, so a fraction, and above 1. "
            "Give a count as an integer."
        )
    return check_fraction("min_support", min_support)


def in_volumes(name: str, length: Any, scans: Scans, least: int) -> Array:
    """A length in volumes, or in seconds as ``"60s"``, as the nearest count for each scan."""
    if not isinstance(length, str):
        if not _is_number(length, Integral) or length < least:
            raise ValueError(
                f"{name} must be a whole number of at least {least} volumes, or seconds such as "
                f"'60s', not {length!r}."
            )
        return np.full(len(scans), length, dtype=np.int64)
    match = _SECONDS.fullmatch(length)
    if match is None:
        raise ValueError(f"{name}={length!r} is neither volumes (30) nor seconds ('60s').")
    tr = known_tr(scans, f"{name}={length!r} is in seconds")
    # Halves round up, also when the TR has been through float32.
    volumes: Array = np.floor(float(match[1]) / tr * (1 + 1e-6) + 0.5).astype(np.int64)
    if volumes.min() < least:
        raise ValueError(
            f"{name}={length!r} is {volumes.min()} volumes at a TR of {tr.max():g} s, "
            f"and must be at least {least}."
        )
    return volumes


def known_tr(scans: Scans, why: str) -> Array:
    """Every scan's TR, or an error that begins with ``why``."""
    if scans.tr is None or np.isnan(scans.tr).any():
        raise ValueError(f"{why}, which needs every scan's TR. Give it with tr=.")
    return scans.tr
