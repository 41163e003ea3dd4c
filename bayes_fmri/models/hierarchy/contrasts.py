"""Reading a contrast, and turning its tail probabilities into a discovery set."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.marginal_means import FixedTerms
from bayes_fmri.models.hierarchy.protocols import ContrastAbout

_ALTERNATIVES, _CONTROLS = ("greater", "less", "two-sided"), ("fdr", "fwe", "tfce")
_COEFFICIENT = r"(?:(\d+\.?\d*|\.\d+)\s*\*\s*)?"


def contrast_rows(contrast: Any, terms: FixedTerms) -> Array:
    """Independent rows of weights: one for a contrast, or several for a joint test."""
    conditions = terms.statistics.conditions.tolist()
    is_list = isinstance(contrast, list | tuple | np.ndarray) and len(contrast) > 0
    if is_list and (isinstance(contrast[0], str | Mapping) or np.ndim(contrast[0])):
        rows = np.vstack([contrast_rows(one, terms) for one in contrast])
        rank = np.linalg.matrix_rank(rows)
        return rows if rank == len(rows) else np.linalg.svd(rows)[2][:rank]
    is_text = isinstance(contrast, str) and contrast.strip() not in map(str, conditions)
    if is_text and (whole := terms.whole(contrast.strip())) is not None:
        return whole
    aliases = terms.aliases(
        " ".join(map(str, contrast)) if isinstance(contrast, Mapping) else str(contrast)
    )
    return contrast_weights(contrast, conditions, terms.basis.names, aliases)[None]


def contrast_weights(
    contrast: Any,
    conditions: Sequence[Any],
    covariates: Sequence[str],
    aliases: Mapping[str, Array] | None = None,
) -> Array:
    """Weights on the class means, then the slopes, from a formula, a mapping or a vector."""
    names = [*conditions, *covariates]
    shown = names if len(conditions) > 1 else ["Intercept", *covariates]
    weights = np.zeros(len(names))
    known: dict[Any, Array] = dict(zip(names, np.eye(len(names)), strict=True))
    known |= {k: v for k, v in (aliases or {}).items() if k not in conditions}
    if isinstance(contrast, pd.Series) and not isinstance(contrast.index, pd.RangeIndex):
        contrast = contrast.to_dict()
    if contrast is None:
        if len(conditions) > 1:
            raise ValueError(f"Name a contrast, such as '{conditions[0]} - {conditions[1]}'.")
        weights[0] = 1.0
    elif isinstance(contrast, str):
        weights = _parse(contrast, {str(name): own for name, own in known.items()}, shown)
    elif isinstance(contrast, Mapping):
        for name, weight in contrast.items():
            if name not in known:
                raise ValueError(f"The contrast names {name!r}, which is not one of {shown}.")
            weights += weight * known[name]
    elif np.shape(contrast) in ((len(conditions),), (len(names),)):
        weights[: len(contrast)] = contrast
    else:
        raise ValueError(f"The contrast needs one weight for each of {list(conditions)}.")
    if not weights.any() or not np.isfinite(weights).all():
        raise ValueError(
            f"The contrast {contrast!r} needs finite weights that are not all zero. A factor's "
            "first level is its reference, and has no coefficient."
        )
    return weights


def check_settings(threshold: float, alternative: str, fdr: float, control: str) -> None:
    """Refuse arguments of ``contrast`` that mean nothing."""
    if alternative not in _ALTERNATIVES:
        raise ValueError(f"alternative={alternative!r} is not one of {_ALTERNATIVES}.")
    if control not in _CONTROLS:
        raise ValueError(f"control={control!r} is not one of {_CONTROLS}.")
    if not 0 < fdr < 1 or not np.isfinite(threshold):
        raise ValueError(f"fdr={fdr} must be in (0, 1) and threshold={threshold} finite.")
    if alternative == "two-sided" and threshold < 0:
        raise ValueError("A two-sided threshold is a size, so it cannot be negative.")


def summarize_contrast(
    posterior: ContrastAbout, threshold: float, alternative: str
) -> dict[str, Array]:
    """The maps that ``contrast`` returns."""
    moments = posterior(threshold)
    # The posterior probability that the claim ``alternative`` is wrong.
    tails = moments.below if alternative == "greater" else moments.above
    if alternative == "two-sided":
        lower = posterior(-threshold) if threshold else moments
        tails = np.minimum(2 * np.minimum(moments.below, lower.above), 1.0)
    q_values = adjust(np.where(moments.sd > 0, tails, np.nan))
    mean, sd, above, _ = moments
    return {"mean": mean, "sd": sd, "probability": above, "q_value": q_values}


def adjust(tails: Array) -> Array:
    """Benjamini-Hochberg adjusted values; NaN marks a feature that is not tested."""
    # Not SciPy's, since scipy.stats is slower to import than a fit is to run.
    order = np.argsort(tails)[: np.count_nonzero(~np.isnan(tails))]
    scaled = np.maximum(tails[order], 0) * len(order) / np.arange(1, len(order) + 1)
    adjusted = np.full(len(tails), np.nan)
    adjusted[order] = np.minimum.accumulate(np.minimum(scaled, 1)[::-1])[::-1]
    return adjusted


def _parse(formula: str, vectors: dict[str, Array], names: list[Any]) -> Array:
    # Names may hold spaces and hyphens, so match the known ones, longest first.
    known = "|".join(re.escape(name) for name in sorted(vectors, key=len, reverse=True))
    first, later = (
        re.compile(rf"\s*({sign})\s*{_COEFFICIENT}({known})\s*(?=[+-]|$)")
        for sign in ("[+-]??", "[+-]")  # A leading minus may belong to a name, as in -1.
    )
    weights, position = np.zeros(len(next(iter(vectors.values())))), 0
    while position < len(formula):
        match = (later if position else first).match(formula, position)
        if match is None:
            raise ValueError(
                f"Cannot read {formula[position:].strip()!r} in the contrast {formula!r}. Write "
                f"terms like 'a - 0.5 * b - 0.5 * c' with names from {[*map(str, names)]}."
            )
        sign, coefficient, name = match.groups()
        weights += float(sign + (coefficient or "1")) * vectors[name]
        position = match.end()
    return weights
