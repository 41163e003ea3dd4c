"""Reading a contrast, and turning its tail probabilities into a discovery set."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.protocols import ContrastMoments
from bayes_fmri.models.hierarchy.quadrature import integrate_contrast
from bayes_fmri.models.hierarchy.system import FittedSystem, System

ALTERNATIVES = ("greater", "less", "two-sided")
_COEFFICIENT = r"(?:(\d+\.?\d*|\.\d+)\s*\*\s*)?"


def contrast_weights(contrast: Any, conditions: Sequence[Any], covariates: Sequence[str]) -> Array:
    """Weights on the class means, then the slopes, from a formula, a mapping or a vector."""
    names = [*conditions, *covariates]
    weights = np.zeros(len(names))
    if isinstance(contrast, pd.Series) and not isinstance(contrast.index, pd.RangeIndex):
        contrast = contrast.to_dict()
    if contrast is None:
        if len(conditions) > 1:
            raise ValueError(f"Name a contrast, such as '{conditions[0]} - {conditions[1]}'.")
        weights[0] = 1.0
    elif isinstance(contrast, str):
        weights = _parse(contrast, [str(name) for name in names])
    elif isinstance(contrast, Mapping):
        for name, weight in contrast.items():
            if name not in names:
                raise ValueError(f"The contrast names {name!r}, which is not one of {names}.")
            weights[names.index(name)] = weight
    elif np.shape(contrast) in ((len(conditions),), (len(names),)):
        weights[: len(contrast)] = contrast
    else:
        raise ValueError(f"The contrast needs one weight for each of {list(conditions)}.")
    if not weights.any() or not np.isfinite(weights).all():
        raise ValueError(f"The contrast {contrast!r} needs finite weights that are not all zero.")
    return weights


@dataclass(frozen=True)
class ScepticalModel(FittedSystem):
    """A system whose learnt prior is widened until each feature speaks for itself."""

    system: System

    def contrast(self, weights: Array, threshold: float, n_jobs: int | None) -> ContrastMoments:
        """The posterior of ``weights`` times the class means and slopes."""
        wide = replace(self.system, prior=self.system.prior.widened())
        return integrate_contrast(wide, weights, threshold, n_jobs)


def adjust(tails: Array) -> Array:
    """Benjamini-Hochberg adjusted values; NaN marks a feature that is not tested."""
    from scipy import stats  # Slower to import than a fit is to run.

    tested = ~np.isnan(tails)
    adjusted = np.full(len(tails), np.nan)
    if tested.any():
        adjusted[tested] = stats.false_discovery_control(np.clip(tails[tested], 0, 1))
    return adjusted


def _parse(formula: str, names: list[str]) -> Array:
    # Names may hold spaces and hyphens, so match the known ones, longest first.
    known = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True))
    first, later = (
        re.compile(rf"\s*({sign})\s*{_COEFFICIENT}({known})\s*(?=[+-]|$)")
        for sign in ("[+-]??", "[+-]")  # A leading minus may belong to a name, as in -1.
    )
    weights, position = np.zeros(len(names)), 0
    while position < len(formula):
        match = (later if position else first).match(formula, position)
        if match is None:
            raise ValueError(
                f"Cannot read {formula[position:].strip()!r} in the contrast {formula!r}. Write "
                f"terms like 'a - 0.5 * b - 0.5 * c' with names from {names}."
            )
        sign, coefficient, name = match.groups()
        weights[names.index(name)] += float(sign + (coefficient or "1"))
        position = match.end()
    return weights
