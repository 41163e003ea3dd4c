"""Designs whose effects cannot be told apart."""

from itertools import combinations

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.roles import PLACES, role_of
from bayes_fmri.models.hierarchy.design import level_codes, level_labels
from bayes_fmri.models.hierarchy.statistics import CellStatistics


def check_identifiable(statistics: CellStatistics) -> None:
    """Refuse domain types that coincide, and a class that coincides with a site."""
    codes = {columns: code for columns, code in level_codes(statistics).items() if code.any()}
    types = [columns for columns in statistics.effects.types if columns in codes]
    for first, second in combinations(types, 2):
        if np.array_equal(codes[first], codes[second]):
            raise ValueError(
                f"The effects of {first[-1]!r} and {second[-1]!r} cannot be told apart: they group "
                f"the examples in the same way (one {second[-1]} per {first[-1]}). "
                "Keep one of them in effects."
            )
    for columns in dict.fromkeys([*types, *codes]):
        _check_confounding(statistics, columns, codes[columns])


def _check_confounding(statistics: CellStatistics, columns: tuple[str, ...], code: Array) -> None:
    """``code`` gives each domain's level of the type ``columns``."""
    name, present = columns[-1], statistics.cell_counts > 0
    if present.all():
        return
    # People may each belong to one class, as patients do; sites and studies may not.
    is_collection = role_of(name) != "subject" and (
        role_of(name) in PLACES or code.max() + 1 < len(code)
    )
    holds = np.zeros((code.max() + 1, present.shape[1]), bool)
    np.logical_or.at(holds, code, present)
    for index, condition in enumerate(statistics.conditions.tolist()):
        own = holds[holds[:, index]]
        if len(own) and own.sum() == len(own) and (is_collection or len(own) == 1):
            labels = level_labels(statistics, columns)
            where = sorted({labels[at][-1] for at in np.flatnonzero(present[:, index])}, key=str)
            raise ValueError(
                f"Class {condition!r} is wholly confounded with {name}: it occurs only in "
                f"{where[:5]}, where no other class does, so its effect cannot be told apart from "
                "theirs. Add examples of another class there, or leave the class out."
            )
