"""Laying a mask or an atlas on an image's grid."""

from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.cifti2.cifti2_axes import BrainModelAxis

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io.atlases import region_names, unpack
from bayes_fmri.io.files import FileError, is_path, name_of, naming
from bayes_fmri.io.images import Grid, Image, is_image
from bayes_fmri.io.space import Space


def build_space(image: Image, mask: Any, atlas: Any = None, atlas_labels: Any = None) -> Space:
    """The features that a mask, an atlas or both pick on the grid of ``image``.

    Every region of the atlas is listed, even one with no location left on this grid.
    """
    grid = image.grid
    inside = np.ones(grid.size, bool) if mask is None else read_mask(mask, image)
    if atlas is not None:
        codes, names = _read_atlas(atlas, atlas_labels, image)
        inside = inside & np.isin(codes, list(names))
    elif atlas_labels is not None:
        raise ValueError("atlas_labels names the regions of an atlas; pass atlas= too.")
    if not inside.any():
        culprit = name_of(mask, "The mask") if atlas is None else name_of(atlas, "The atlas")
        raise FileError(f"{culprit}: it is empty over {image.name}. Is it in another space?")
    if atlas is not None:
        locations = np.flatnonzero(inside)
        membership = np.searchsorted(list(names), codes[locations])
        return Space(grid, locations, membership, tuple(names.values()))
    # The last axis runs fastest, as in nilearn's maskers and in ``mask.nonzero()``.
    voxels = np.nonzero(inside.reshape(grid.shape, order="F"))
    return Space(grid, np.ravel_multi_index(voxels, grid.shape, order="F"))


def without_empty_regions(space: Space) -> Space:
    """Drop the regions that have no location on the grid."""
    if space.membership is None or space.regions is None:
        return space
    used, membership = np.unique(space.membership, return_inverse=True)
    regions = tuple(space.regions[region] for region in used)
    return Space(space.grid, space.locations, membership, regions)


def read_mask(mask: Any, image: Image) -> Array:
    """True for each location of ``image`` that ``mask`` covers."""
    values = _one_map(mask, image, "mask")
    levels = np.unique(values[values != 0])
    if len(levels) > 1 and not np.allclose(levels, levels[-1], rtol=1e-3):
        raise FileError(
            f"{name_of(mask, 'The mask')}: a mask holds 0 and one other value, but this has "
            f"{len(levels)} others. Threshold it, or pass it as atlas= if it numbers regions."
        )
    inside: Array = values != 0
    return inside


def _one_map(source: Any, image: Image, role: str) -> Array:
    """The values of a mask or atlas at each location of ``image``."""
    grid = image.grid
    if not is_path(source) and not is_image(source):
        if np.shape(source) != grid.shape:
            raise ValueError(
                f"The {role} has shape {np.shape(source)}, but {image.name} has {grid.shape}."
            )
        return np.asarray(np.nan_to_num(source), dtype=np.float64).ravel(order="F")
    own = Image(source, f"The {role}")
    if own.n_volumes != 1:
        raise FileError(f"{own.name}: a {role} is one map, but this has {own.n_volumes}.")
    values: Array = np.nan_to_num(own.read()[0])
    difference = grid.difference(own.grid)
    if difference is None:
        return values
    if own.grid.kind == grid.kind == "NIfTI" and role == "atlas":
        from nilearn.image import resample_img

        volume = nib.Nifti1Image(values.reshape(own.grid.shape, order="F"), own.grid.affine)
        with naming(own.name):
            resampled = resample_img(volume, grid.affine, grid.shape, interpolation="nearest")
        return np.asarray(resampled.dataobj).ravel(order="F")
    if own.grid.kind == grid.kind == "CIFTI" and _same_meshes(own.grid.axis, grid.axis):
        positions = _grayordinates(own.grid.axis).get_indexer(_grayordinates(grid.axis))
        return np.where(positions >= 0, values[positions], 0)
    hint = " Resample it with nilearn.image.resample_to_img." if grid.kind == "NIfTI" else ""
    raise FileError(
        f"{own.name}: the {role} is in another space than {image.name}: {difference}.{hint}"
    )


def _same_meshes(first: Any, second: Any) -> bool:
    """Whether two CIFTI axes differ only in what they cover, such as the medial wall."""
    if not all(isinstance(axis, BrainModelAxis) for axis in (first, second)):
        return False
    if first.affine is not None and second.affine is not None:
        volumes = [Grid("NIfTI", axis.volume_shape, axis.affine) for axis in (first, second)]
        if volumes[0].difference(volumes[1]):
            return False
    return all(second.nvertices.get(name, n) == n for name, n in first.nvertices.items())


def _grayordinates(axis: Any) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([axis.name, axis.vertex, *axis.voxel.T])


def _read_atlas(atlas: Any, labels: Any, image: Image) -> tuple[Array, dict[int, str]]:
    """Each location's region number, and the names by ascending number."""
    atlas, labels = unpack(atlas, labels)
    codes = _one_map(atlas, image, "atlas")
    stored, names = codes, {}
    if is_path(atlas) or is_image(atlas):
        own = Image(atlas)
        stored, names = np.nan_to_num(own.read()[0]), own.region_names
    numbers = np.sort(pd.unique(stored))
    numbers = numbers[numbers > 0]
    if (np.abs(numbers - np.rint(numbers)) > 1e-3).any():
        raise FileError(
            f"{name_of(atlas, 'The atlas')}: an atlas holds whole region numbers, but this has "
            "fractions. Was it resampled with interpolation?"
        )
    present = [int(number) for number in np.unique(np.rint(numbers))]
    return np.rint(codes).astype(np.int64), region_names(present, names, labels)
