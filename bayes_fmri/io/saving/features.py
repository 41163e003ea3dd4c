"""The number and names of an estimator's features, and the image space that they came from."""

from dataclasses import asdict
from typing import Any

from bayes_fmri.io.cleaning import Preprocessing
from bayes_fmri.io.images import Grid
from bayes_fmri.io.saving.netcdf import Group, arguments, declare
from bayes_fmri.io.space import Space

_GRID = {"kind": "kind", "shape": "shape", "affine": "affine(row, column)", "anatomy": "anatomy"}
_SPACE = {
    "locations": "location(location)",
    "membership": "region(location)",
    "regions": "regions",
    "keep_zeros": "keep_zeros",
}


def to_groups(holder: Any) -> Group:
    names = getattr(holder, "feature_names_in_", getattr(holder, "column_numbers_", None))
    is_read = isinstance(holder.space_, Space)  # A table's attrs may have its own, such as "MNI".
    return {
        "n_features": holder.n_features_in_,
        "feature(feature)": names,
        "space/": _space_to_group(holder.space_) if is_read else None,
        "other_space": None if is_read else holder.space_,
    }


def from_groups(holder: Any, saved: Group) -> Any:
    names, holder.n_features_in_ = saved["feature"], saved["n_features"]
    are_text = names is not None and isinstance(names[0], str)
    if are_text:
        holder.feature_names_in_ = names
    holder.column_numbers_ = None if are_text else names
    holder.space_ = _space_from_group(saved["space"]) if saved["space"] else saved["other_space"]
    return holder


def _space_to_group(space: Space) -> Group:
    cleaning = space.preprocessing and asdict(space.preprocessing)
    return declare(space.grid, _GRID) | declare(space, _SPACE) | {"preprocessing": cleaning}


def _space_from_group(saved: Group) -> Space:
    cleaning = saved["preprocessing"] and Preprocessing(**saved["preprocessing"])
    return Space(
        Grid(**arguments(saved, _GRID)), preprocessing=cleaning, **arguments(saved, _SPACE)
    )
