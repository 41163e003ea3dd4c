"""Which locations of an image the features are, and the way back to an image."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.ndimage
import scipy.sparse
from isal import igzip

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io.cleaning import Preprocessing
from bayes_fmri.io.files import FileError, PathLike
from bayes_fmri.io.images import Grid, Image
from bayes_fmri.io.results import atomically

#: What programs write where they have no data.
FILL = (0, -999, -9999, -99999)


@dataclass(frozen=True, eq=False, repr=False)
class Space:
    """The mask or atlas, grid and preprocessing that features came from.

    It is ``trials.space``, travels in ``X.attrs["space"]``, and becomes a fitted model's
    ``space_``. Two are equal when their features mean the same.

    Attributes
    ----------
    grid : Grid
        The kind of image, its shape and its affine.
    locations : array of shape (n_locations,)
        The voxels or vertices that are read.
    membership : array of shape (n_locations,), or None
        With an atlas, the feature that each location is averaged into.
    regions : tuple, or None
        With an atlas, the name of each feature.
    preprocessing : Preprocessing, or None
        None for beta images, which are read as they are.
    keep_zeros : bool
        Whether exact zeros were values, and not missing.

    Examples
    --------
    >>> from bayes_fmri import read_trials
    >>> import nibabel as nib
    >>> betas = nib.Nifti1Image(np.random.default_rng(0).normal(size=(2, 2, 2, 4)), np.eye(4))
    >>> space = read_trials(betas, ["a", "b", "a", "b"]).space
    >>> space.features[:3].tolist()
    ['0_0_0', '0_0_1', '0_1_0']
    >>> float(space.to_image(pd.Series({"0_0_1": 5.0})).get_fdata()[0, 0, 1])
    5.0
    """

    grid: Grid
    locations: Array
    membership: Array | None = None
    regions: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None
    keep_zeros: bool = False

    @cached_property
    def features(self) -> pd.Index:
        """The features' names: regions, ``i_j_k`` for voxels, or numbered vertices."""
        return pd.Index(self.regions or self.grid.names(self.locations), object, name="feature")

    @property
    def sizes(self) -> Array | None:
        """With an atlas, the number of locations in each region."""
        if self.membership is None or self.regions is None:
            return None
        return np.bincount(self.membership, minlength=len(self.regions))

    def difference(self, other: object) -> str | None:
        """How ``other`` differs, in words, or None if its features mean the same."""
        if other is self:
            return None
        if not isinstance(other, Space):
            return "it was not read from images"
        if grids := self.grid.difference(other.grid):
            return f"another space: {grids}"
        if self.regions != other.regions or not np.array_equal(self.membership, other.membership):  # type: ignore[arg-type]
            return "another atlas"
        if not np.array_equal(self.locations, other.locations):
            shared = len(np.intersect1d(self.locations, other.locations))
            return f"another mask, which shares {shared} of {len(self.locations)} locations"
        if self.preprocessing == other.preprocessing:
            return None
        if self.preprocessing is None or other.preprocessing is None:
            return "beta images against trials cut from runs"
        ours, theirs = asdict(self.preprocessing), asdict(other.preprocessing)
        changes = [f"{k}={theirs[k]!r} against {v!r}" for k, v in ours.items() if theirs[k] != v]
        return "other preprocessing: " + ", ".join(changes)

    def __eq__(self, other: object) -> bool:
        return self.difference(other) is None

    def __hash__(self) -> int:
        return hash((self.grid.shape, len(self.locations)))

    def __deepcopy__(self, memo: Any) -> "Space":
        return self  # pandas deep-copies attrs on most operations, and this never changes.

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("features", "_members")
        }

    def __repr__(self) -> str:
        what = f"{len(self.regions)} regions" if self.regions else f"{len(self.locations)} features"
        return f"Space({what} of a {self.grid.kind} grid {self.grid.shape})"

    def admit(self, image: Image, reference: str) -> Image:
        """The image, unless it is on another grid than ``reference``, which this came from."""
        if difference := self.grid.difference(image.grid):
            raise FileError(
                f"{image.name}: it is in another space than {reference}: {difference}. Resample "
                "the images to one grid."
            )
        return image.on(self.grid)

    def checked(self, examples: Array, name: str) -> Array:
        """Refuse (examples, features) with an infinity or an empty row. NaN marks a gap."""
        if not np.isfinite(examples).all():
            if (infinite := np.isinf(examples).any(axis=0)).any():
                raise FileError(f"{name}: feature {self.features[infinite.argmax()]} is infinite.")
            if np.isnan(examples).all(axis=1).any():
                raise FileError(f"{name}: every feature is NaN.")
        return examples

    def read(self, image: Image, keep_zeros: bool = False) -> Array:
        """The (volumes, features) of a run. What is zero throughout was not measured: NaN."""
        chunks = (
            [image.read(self.locations)]
            if self.membership is None
            else image.chunks(self.locations)
        )
        parts, first = [], None
        for chunk in chunks:
            if first is None:
                first, blank = chunk[0].copy(), np.flatnonzero(np.isin(chunk[0], FILL[keep_zeros:]))
            blank = blank[(chunk[:, blank] == first[blank]).all(axis=0)]
            if self.membership is None:
                chunk[:, blank] = np.nan
                return chunk
            parts.append(self._totals(chunk))
        assert first is not None
        sums, counts = (np.concatenate(part) for part in zip(*parts, strict=True))
        members = self._members[:, blank]
        return _ratio(sums - members @ first[blank], counts - members.sum(axis=1))

    def read_maps(self, image: Image, keep_zeros: bool) -> Array:
        """The (maps, features) of estimates. Exact zeros are NaN, but for lone ones in a volume."""
        parts = []
        for whole in image.chunks():
            values = whole.take(self.locations, axis=1)
            blank = np.isin(values, FILL[keep_zeros:])
            if blank.any() and self.grid.kind == "NIfTI":
                # Rounding makes single zeros. A field of view ends in many, or at the grid's edge.
                volumes = whole.reshape(-1, *self.grid.shape[::-1]) != 0
                around = scipy.ndimage.generate_binary_structure(3, 1)[None]
                around[0, 1, 1, 1] = False
                lone = scipy.ndimage.binary_erosion(volumes, around) & ~volumes
                blank &= ~lone.reshape(len(whole), -1)[:, self.locations]
            values[blank] = np.nan
            parts.append(values if self.membership is None else _ratio(*self._totals(values)))
        return np.concatenate(parts)

    @cached_property
    def _members(self) -> Any:
        count = len(self.locations)
        entries = np.ones(count), self.membership, np.arange(count + 1)
        return scipy.sparse.csc_array(entries, (len(self.features), count))

    def _totals(self, chunk: Array) -> tuple[Array, Array]:
        """(volumes, regions): the sum and the number of the values that are not NaN."""
        if np.isfinite(sums := self._members @ chunk.T).all():
            return sums.T, np.broadcast_to(self.sizes, sums.T.shape)  # type: ignore[arg-type]
        present = np.isfinite(chunk.T)
        return (self._members @ np.where(present, chunk.T, 0)).T, (self._members @ present).T

    def to_image(self, values: Any, background: float = 0.0) -> Any:
        """Put per-feature values back into an image of the kind they came from.

        Parameters
        ----------
        values : array, Series, DataFrame or DataArray of shape (n_features,) or (..., n_features)
            Values labelled with feature names are placed by name and may cover only some.
        background : float
            The value of every other location.

        Returns
        -------
        Nifti1Image, Cifti2Image or GiftiImage
            One map, or one per row of ``values``.
        """
        maps, names = self._as_maps(values, background)
        full = np.full((len(maps), self.grid.size), background, np.float32)
        full[:, self.locations] = maps if self.membership is None else maps[:, self.membership]
        return self.grid.to_image(full, names)

    def write_image(self, values: Any, stem: PathLike, background: float = 0.0) -> str:
        """Write `to_image` to ``stem`` plus the extension of its kind, and return that path."""
        path = f"{stem}{self.grid.extension}"
        content = self.to_image(values, background).to_bytes()
        with atomically(path) as scratch:
            scratch.write_bytes(igzip.compress(content, mtime=0) if path[-3:] == ".gz" else content)
        return path

    def mask_image(self) -> Any:
        """An image that is 1 at the locations that are read, as ``Graph.from_mask`` takes."""
        return self.to_image(np.ones(len(self.features)))

    def _as_maps(self, values: Any, background: float) -> tuple[Array, list[str] | None]:
        labels = rows = None
        if "feature" in getattr(values, "dims", ()):
            values = values.transpose(..., "feature")
            labels = values.indexes.get("feature")
            rows = values.indexes.get(values.dims[0]) if values.ndim == 2 else None
        elif isinstance(values, pd.Series):
            labels = values.index
        elif isinstance(values, pd.DataFrame):
            values = values.T if values.index.name == "feature" else values
            labels, rows = values.columns, values.index
        array = np.asarray(values, dtype=np.float32)
        maps = array.reshape(-1, array.shape[-1] if array.ndim else 1)
        if labels is not None and len(labels) and isinstance(labels[0], str):
            positions = self.features.get_indexer(labels)
            if (positions < 0).any():
                raise ValueError(
                    f"The values name {labels[positions.argmin()]!r}, which is no feature of "
                    f"{self}. They come from another mask or atlas."
                )
            maps, given = np.full((len(maps), len(self.features)), background, np.float32), maps
            maps[:, positions] = given
        elif maps.shape[1] != len(self.features):
            raise ValueError(
                f"The values have shape {array.shape}, but the last axis must hold the "
                f"{len(self.features)} features."
            )
        if array.ndim == 1:
            return maps, None
        return maps, [str(row) for row in (range(len(maps)) if rows is None else rows)]


def _ratio(sums: Array, counts: Array) -> Array:
    return np.asarray(sums / np.where(counts > 0, counts, np.nan), np.float32)
