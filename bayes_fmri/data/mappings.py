"""Input that maps each subject to a table of their own voxels."""

from collections.abc import Mapping
from typing import Any

from scipy.sparse import issparse


def is_mapping(X: Any, fitted_on_one: bool | None = None) -> bool:
    """Whether ``X`` is such a mapping. A fitted model refuses the form that it did not have."""
    found = isinstance(X, Mapping) and not issparse(X)  # One sparse format is a dict.
    if fitted_on_one is not None and found != fitted_on_one:
        forms = ["one table with common features", "a mapping from subject to its own table"]
        raise ValueError(
            f"The model was fitted on {forms[fitted_on_one]}, and X is now {forms[found]}. "
            "Pass X in the form that fit had."
        )
    return found


def check_keys(X: Mapping[Any, Any], domains: Any, **others: Any) -> None:
    """Refuse ``domains``, and ``others`` such as ``y`` unless they have the keys of ``X``."""
    if not X:
        raise ValueError("X is an empty mapping: it needs at least one subject.")
    if domains is not None:
        raise ValueError(
            "With a mapping for X the keys are the domains, so leave out domains=. To name "
            "studies, use (study, subject) tuples as keys."
        )
    for name, other in others.items():
        if not isinstance(other, Mapping):
            raise ValueError(f"X is a mapping, so {name} must be one too, with the keys {[*X]}.")
        lacking = {name: [k for k in X if k not in other], "X": [k for k in other if k not in X]}
        if problem := " and ".join(f"{one} lacks {own}" for one, own in lacking.items() if own):
            raise ValueError(f"X and {name} must have the same keys, but {problem}.")
