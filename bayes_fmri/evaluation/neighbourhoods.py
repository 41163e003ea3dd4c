"""The sets of features that a searchlight visits: spheres, patches of a surface, or regions."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.data.graph import Graph
from bayes_fmri.data.parcels import Parcels
from bayes_fmri.models.spatial.alignment import check_alignment

_LISTED_AT_ONCE, _SUMMED_AT_ONCE = 2**11, 2**15


@dataclass(frozen=True, eq=False)
class Neighbourhoods:
    """A neighbourhood around each feature, or one for each region of an atlas.

    Their members are listed a part at a time: for a 2 mm brain the list outgrows the data.

    Attributes
    ----------
    names : Index
        Itself named "feature" or "region".
    graph : Graph or None
    radius : float
    regions : ndarray of shape (n_features,), or None
        Each feature's position in ``names``; -1 outside every region.
    """

    names: pd.Index
    graph: Graph | None
    radius: float
    regions: Array | None = None

    @classmethod
    def read(cls, X: Any, mask: Any, radius: float, atlas: Any) -> Self:
        """Check the arguments of ``searchlight`` against the columns of ``X``."""
        space, n_features = getattr(X, "attrs", {}).get("space"), X.shape[1]
        has_voxels = space is not None and space.grid.kind == "NIfTI" and space.regions is None
        own = Graph.from_mask(space.mask_image()) if space and has_voxels and mask is None else None
        graph = own if mask is None else mask if isinstance(mask, Graph) else Graph.from_mask(mask)
        if graph is None and np.ndim(atlas) != 1:
            raise ValueError("Say where the features lie with mask=: an image, or a Graph.")
        if graph is not None:
            if len(graph) != n_features:
                raise ValueError(
                    f"The mask has {len(graph):,} voxels but X has {n_features:,} features. Pass "
                    "the mask that X was read with."
                )
            check_alignment(graph, X, n_features)
        if atlas is not None:
            return cls._from_atlas(atlas, graph, n_features)
        assert graph is not None
        if not isinstance(radius, Real) or not graph.spacing * (1 - 1e-4) <= radius < np.inf:
            raise ValueError(
                f"radius={radius!r} must reach the next voxel or vertex, {graph.spacing:.3g} away. "
                "It is in the mask's units: millimetres for an image, voxels for an array."
            )
        names = X.columns if isinstance(X, pd.DataFrame) else pd.RangeIndex(n_features)
        return cls(names.to_flat_index().rename("feature"), graph, radius * (1 + 1e-4))

    @classmethod
    def _from_atlas(cls, atlas: Any, graph: Graph | None, n_features: int) -> Self:
        if graph is not None and isinstance(atlas, np.ndarray) and atlas.ndim > 1:
            if graph.voxels is None or np.shape(np.atleast_3d(atlas)) != graph.volume_shape:
                raise ValueError(f"atlas has shape {np.shape(atlas)}, which is not the mask's.")
            atlas = np.atleast_3d(atlas)[*graph.voxels.T]
        elif graph is not None and np.ndim(atlas) != 1:
            atlas = Parcels.from_atlas(atlas, graph.to_image(np.ones(n_features))).labels
        labels = pd.Series(np.asarray(atlas))
        inside = (labels.notna() & (labels != 0)).to_numpy()
        if len(labels) != n_features or not inside.any():
            raise ValueError(
                f"atlas has {len(labels):,} labels, {inside.sum():,} of them not 0, for "
                f"{n_features:,} features. It needs one for each, with 0 outside the regions."
            )
        regions = np.full(n_features, -1)
        regions[inside], names = pd.factorize(labels[inside], sort=True)
        return cls(names.rename("region"), graph, 0.0, regions)

    def __len__(self) -> int:
        return len(self.names)

    def members(self, part: slice) -> Any:
        """A sparse (neighbourhoods in ``part``, features) matrix of ones."""
        own = np.arange(len(self))[part]
        if self.regions is not None:
            return sparse.csr_array(self.regions == own[:, None], dtype=np.int8)
        assert self.graph is not None
        if self.graph.voxels is None:
            return self._reached(own).sorted_indices().astype(np.int8)
        numbers, centres, offsets = self._grid
        found = numbers[centres[part, None] + offsets]
        inside = found >= 0
        starts = np.append(0, np.cumsum(inside.sum(axis=1))).astype(np.int32)
        entries = np.ones(starts[-1], np.int8), found[inside], starts
        return sparse.csr_array(entries, (len(own), len(self)))

    def _reached(self, centres: Array) -> Any:
        """What edges join to each centre without leaving the radius, so that no sulcus is jumped.

        Without coordinates, every edge is ``graph.spacing`` long.
        """
        assert self.graph is not None
        edges, coords = self.graph.adjacency.astype(bool), self.graph.coords
        reached = sparse.eye_array(len(centres), len(self), k=centres[0], dtype=bool, format="csr")
        rim = reached
        for _ in range(int(self.radius / self.graph.spacing) if coords is None else len(self)):
            rim = ((rim @ edges) > reached).tocoo()
            if coords is not None:
                steps = coords[centres[rim.row]] - coords[rim.col]
                rim.data &= np.linalg.norm(steps, axis=1) <= self.radius
                rim.eliminate_zeros()
            if not rim.nnz:
                break
            reached = reached + rim
        return reached

    @cached_property
    def _grid(self) -> tuple[Array, Array, Array]:
        """A padded, flat volume of feature numbers; each voxel's place in it; a sphere's steps."""
        assert self.graph is not None
        voxels, affine, shape = self.graph.voxels, self.graph.affine, self.graph.volume_shape
        assert voxels is not None and affine is not None and shape is not None
        reach = self.radius * np.linalg.norm(np.linalg.inv(affine[:3, :3]), axis=1)
        reach = np.minimum(reach, np.subtract(shape, 1)).astype(int)
        steps = np.indices(2 * reach + 1).reshape(3, -1).T - reach
        steps = steps[np.linalg.norm(steps @ affine[:3, :3].T, axis=1) <= self.radius]
        numbers = np.full(shape + 2 * reach, -1, np.int32)
        strides = np.array(numbers.strides) // numbers.itemsize
        numbers[*(voxels + reach).T] = np.arange(len(voxels))
        return numbers.ravel(), (voxels + reach) @ strides, steps @ strides

    @cached_property
    def changes(self) -> list[tuple[slice, slice, Any, Array]]:
        """Each neighbourhood as the one before it, plus and minus some features.

        For each part: its neighbourhoods, its span of features, a sparse matrix of +1 and -1 over
        that span, and which rows instead start afresh, as is shorter at the start of a line.
        """
        found = []
        for part in blocks(len(self), _SUMMED_AT_ONCE):
            pieces, fresh = [], []
            for some in blocks(part.stop - part.start, _LISTED_AT_ONCE):
                members = self.members(slice(part.start + some.start, part.start + some.stop))
                sizes = np.diff(members.indptr)
                steps = members[1:] - members[:-1]
                fresh.append(np.append(True, np.diff(steps.indptr) >= sizes[1:]))
                rows = np.arange(len(sizes)) + ~fresh[-1] * (len(sizes) - 1)
                pieces.append(sparse.vstack([members, steps], format="csr")[rows])
            matrix = sparse.vstack(pieces, format="csr")
            span = slice(matrix.indices.min(), matrix.indices.max() + 1)
            found.append((part, span, matrix[:, span], np.concatenate(fresh)))
        return found

    def to_features(self, values: Any) -> Array:
        """Values (..., n_neighbourhoods) at each centre, or throughout each region; else NaN."""
        values = np.asarray(values, np.float64)
        if values.shape[-1:] != (len(self),):
            raise ValueError(f"Expected {len(self):,} values, one per {self.names.name}.")
        if self.regions is None:
            return np.asarray(values)
        return np.where(self.regions >= 0, values[..., self.regions], np.nan)
