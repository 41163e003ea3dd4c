"""Which features are neighbours: voxels of a mask, vertices of a mesh, regions of an atlas."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.data.arguments import feature_positions

# The most axes along which a neighbour may differ: it shares a face, an edge or a corner.
_AXES_MOVED = {6: 1, 18: 2, 26: 3}


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A weighted, undirected graph with one node per column of ``X``, in the same order.

    Build one with `from_mask`, `from_coords`, `from_mesh` or `from_adjacency`, and pass it to a
    model as ``spatial=``. It may have several pieces and nodes without neighbours.

    Attributes
    ----------
    adjacency : scipy.sparse.csr_array of shape (n_nodes, n_nodes)
        Symmetric, non-negative edge weights.
    spacing : float
        Length of an edge of weight 1, in the units of the coordinates (millimetres for an image).
    voxels : ndarray of shape (n_nodes, 3), or None
        Each node's index in the volume, for a graph built from a mask.
    volume_shape : tuple of int, or None
    affine : ndarray of shape (4, 4), or None
    coords : ndarray of shape (n_nodes, n_dimensions), or None
        Each node's place, for a graph built from coordinates or a mesh.

    Examples
    --------
    >>> Graph.from_mask(np.ones((2, 2, 1)))
    Graph(nodes=4, edges=4, pieces=1)
    """

    adjacency: Any
    spacing: float = 1.0
    voxels: Array | None = None
    volume_shape: tuple[int, ...] | None = None
    affine: Array | None = None
    coords: Array | None = None

    @classmethod
    def from_mask(cls, mask: Any, neighbours: int = 6) -> Graph:
        """Join the adjacent voxels of a mask, numbered as nilearn's maskers number them.

        An edge's weight is the inverse of its squared length, relative to the shortest voxel side,
        so that thick slices and diagonals pull less.

        Parameters
        ----------
        mask : image, path or array of up to three dimensions
            Non-zero voxels are nodes. An array has voxels of unit size.
        neighbours : {6, 18, 26}
            Join voxels that share a face; a face or an edge; or a face, an edge or a corner.
        """
        if neighbours not in _AXES_MOVED:
            raise ValueError(f"neighbours must be 6, 18 or 26, not {neighbours!r}.")
        inside, affine = _read_mask(mask)
        voxels = np.argwhere(inside)
        number = np.full(np.add(inside.shape, 2), -1, dtype=np.int32)
        number[1:-1, 1:-1, 1:-1][inside] = np.arange(len(voxels))
        sides = np.linalg.norm(affine[:3, :3], axis=0)
        spacing = float(min(sides[np.greater(inside.shape, 1)], default=1.0))
        pairs, weights = [], []
        for step in product((-1, 0, 1), repeat=3):
            if step > (0, 0, 0) and np.count_nonzero(step) <= _AXES_MOVED[neighbours]:
                other = number[tuple((voxels + 1 + step).T)]
                (first,) = np.nonzero(other >= 0)
                pairs.append(np.column_stack([first, other[first]]))
                length = np.linalg.norm(affine[:3, :3] @ step)
                weights.append(np.full(len(first), (spacing / length) ** 2))
        adjacency = _symmetric(np.vstack(pairs), np.concatenate(weights), len(voxels))
        return cls(adjacency, spacing, voxels, inside.shape, affine)

    @classmethod
    def from_coords(cls, coords: Any, radius: float | None = None) -> Graph:
        """Join points that lie within ``radius`` of each other, weighted as in `from_mask`.

        Parameters
        ----------
        coords : array of shape (n_nodes, n_dimensions)
            Voxel indices or positions in millimetres.
        radius : float, optional
            By default, points on a grid are joined to the next point along each axis, whatever
            the voxel's sides, and scattered points to their six nearest.
        """
        points = np.asarray(coords, dtype=float)
        points = points[:, None] if points.ndim == 1 else points
        if points.ndim != 2 or not points.size or not np.isfinite(points).all():
            raise ValueError(
                f"coords must be finite, with one row per node; got shape {points.shape}."
            )
        if points.shape[1] > max(3, len(points)):
            raise ValueError(f"coords has shape {points.shape}: transpose it to one row per node.")
        if len(np.unique(points, axis=0)) < len(points):
            raise ValueError("coords holds the same point twice; each node needs its own place.")
        if radius is None:
            pairs = _natural_pairs(points)
        elif radius > 0:
            tree, reach = KDTree(points), radius * (1 + 1e-6)
            require_memory(
                60 * tree.count_neighbors(tree, reach), "The edges", "Use a smaller radius."
            )
            pairs = tree.query_pairs(reach, output_type="ndarray")
        else:
            raise ValueError(f"radius must be positive, not {radius!r}.")
        if not len(pairs):
            return cls(_symmetric(pairs, np.empty(0), len(points)), coords=points)
        lengths = np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1)
        # A low quantile, so that one very close pair does not make every other edge negligible.
        spacing = float(np.quantile(lengths, 0.1, method="lower"))
        weights = np.minimum((spacing / lengths) ** 2, 1.0)
        return cls(_symmetric(pairs, weights, len(points)), spacing, coords=points)

    @classmethod
    def from_mesh(cls, mesh: Any, faces: Any = None) -> Graph:
        """Join the vertices of a surface along the sides of its triangles, with equal weights.

        Parameters
        ----------
        mesh : path, nilearn mesh, (coordinates, faces), or array of shape (n_vertices, 3)
            A nilearn ``PolyMesh`` gives its hemispheres one after the other, unconnected.
        faces : array of shape (n_faces, 3), optional
            Vertex numbers from 0, when ``mesh`` holds only coordinates.
        """
        if hasattr(mesh, "parts"):
            parts = [cls.from_mesh(part) for part in mesh.parts.values()]
            adjacency = sparse.block_diag([part.adjacency for part in parts], format="csr")
            points = np.vstack([np.asarray(part.coords) for part in parts])
            return cls(adjacency, float(np.mean([part.spacing for part in parts])), coords=points)
        if faces is None:
            from nilearn.surface import load_surf_mesh

            surface = load_surf_mesh(mesh)
            mesh, faces = surface.coordinates, surface.faces
        points, faces = np.asarray(mesh, dtype=float), np.asarray(faces)
        if faces.ndim != 2 or faces.shape[1] != 3 or not faces.size or (faces % 1).any():
            raise ValueError(f"faces must be rows of three vertex numbers; got {faces.shape}.")
        if faces.min() < 0 or faces.max() >= len(points):
            raise ValueError(
                f"faces name vertices {faces.min()} to {faces.max()}, but the mesh has "
                f"{len(points)} vertices, numbered from 0."
            )
        pairs = _distinct(faces.astype(int)[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2))
        lengths = np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1)
        adjacency = _symmetric(pairs, np.ones(len(pairs)), len(points))
        return cls(adjacency, float(np.median(lengths)), coords=points)

    @classmethod
    def from_adjacency(cls, adjacency: Any) -> Graph:
        """Use a sparse or dense symmetric matrix of edge weights. Its diagonal is ignored.

        Only relative weights matter: they are scaled so that the largest is 1.
        """
        shape = np.shape(adjacency)
        if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
            raise ValueError(f"The adjacency must be square and not empty; got shape {shape}.")
        matrix = sparse.csr_array(adjacency, dtype=float)
        matrix = (sparse.triu(matrix, 1) + sparse.tril(matrix, -1)).tocoo()
        if not np.isfinite(matrix.data).all():
            raise ValueError("The adjacency holds NaN or infinite weights.")
        if matrix.min() < 0:
            worst = matrix.data.argmin()
            raise ValueError(
                f"The adjacency has negative weights, such as {matrix.data[worst]:g} between nodes "
                f"{matrix.row[worst]} and {matrix.col[worst]}. Weights must be zero or more."
            )
        gap = abs(matrix - matrix.T).tocoo()
        if gap.max() > 1e-6 * matrix.max():
            worst = gap.data.argmax()
            raise ValueError(
                f"The adjacency is asymmetric: the two weights between nodes {gap.row[worst]} and "
                f"{gap.col[worst]} differ. To join nodes in both directions, pass A + A.T."
            )
        return cls(sparse.csr_array(matrix + matrix.T) / (2 * matrix.max() or 1.0))

    def __len__(self) -> int:
        return int(self.adjacency.shape[0])

    def __repr__(self) -> str:
        return f"Graph(nodes={self.n_nodes}, edges={self.n_edges}, pieces={self.n_pieces})"

    @property
    def n_nodes(self) -> int:
        """Number of nodes."""
        return len(self)

    @property
    def n_edges(self) -> int:
        """Number of edges."""
        return int(self.adjacency.nnz) // 2

    @property
    def n_pieces(self) -> int:
        """Number of connected pieces; a lone node is a piece."""
        return int(connected_components(self.adjacency, directed=False)[0])

    def laplacian(self) -> Any:
        """The sparse Laplacian: weighted degrees on the diagonal, minus the adjacency."""
        return (sparse.diags_array(self.adjacency.sum(axis=1)) - self.adjacency).tocsr()

    def subgraph(self, features: Any) -> Graph:
        """The graph of ``X[:, features]``, for positions or a boolean mask of the nodes."""
        nodes = feature_positions(features, len(self))
        voxels, coords = (None if one is None else one[nodes] for one in (self.voxels, self.coords))
        return replace(
            self, adjacency=self.adjacency[nodes][:, nodes], voxels=voxels, coords=coords
        )

    def to_image(self, values: Any) -> Any:
        """A NIfTI image of ``values``, of shape (n_nodes,) or (n_maps, n_nodes); 0 outside."""
        from nibabel.nifti1 import Nifti1Image

        if self.voxels is None or self.volume_shape is None:
            raise ValueError("Only a graph built by Graph.from_mask knows where its voxels lie.")
        maps = np.asarray(values, dtype=np.float32)
        if maps.ndim not in (1, 2) or maps.shape[-1] != len(self):
            raise ValueError(
                f"Expected shape ({len(self)},) or (n_maps, {len(self)}), a value per node; "
                f"got {maps.shape}."
            )
        volume = np.zeros((*self.volume_shape, *maps.shape[:-1]), dtype=np.float32)
        volume[tuple(self.voxels.T)] = maps.T
        return Nifti1Image(volume, self.affine)


def _read_mask(mask: Any) -> tuple[Array, Array]:
    """A mask's voxels as a 3-D boolean array, and its affine."""
    if isinstance(mask, np.ndarray | list):
        values, affine = np.asarray(mask), np.eye(4)
    else:
        if not hasattr(mask, "dataobj"):
            from nilearn.image import load_img  # It takes a second to import.

            mask = load_img(mask, wildcards=False)
        values, affine = np.asanyarray(mask.dataobj), mask.affine
    if any(size != 1 for size in values.shape[3:]):
        raise ValueError(f"A mask is one volume, but this one has shape {values.shape}.")
    inside = (np.nan_to_num(values) != 0).reshape((*values.shape, 1, 1, 1)[:3])
    if not inside.any():
        raise ValueError("The mask is empty: none of its voxels is non-zero.")
    return inside, affine


def _natural_pairs(points: Array) -> Array:
    """Neighbours along the axes of a grid, even an oblique one, or else each point's nearest."""
    gaps = [np.diff(np.unique(axis.round(4))) for axis in points.T]
    sides = np.array([gap.min() if len(gap) else 1.0 for gap in gaps])
    if len(points) == 1:
        return np.empty((0, 2), int)
    distances, nearest = KDTree(points).query(points, min(7, len(points)))
    offsets = points - points[distances.sum(axis=1).argmin()]
    for grid in (points / sides, offsets @ np.linalg.pinv(_grid_steps(offsets))):
        pairs: Array = KDTree(grid).query_pairs(1.2, output_type="ndarray")
        steps = grid[pairs[:, 0]] - grid[pairs[:, 1]]
        if len(np.unique(pairs)) > len(points) / 2 and np.allclose(steps, steps.round(), 0, 0.1):
            return pairs
    return _distinct(np.column_stack([nearest[:, 0].repeat(nearest.shape[1]), nearest.ravel()]))


def _grid_steps(offsets: Array) -> Array:
    """The shortest offsets that point well away from each other: on a grid, a voxel's sides."""
    lengths, rest, steps = np.linalg.norm(offsets, axis=1), offsets, []
    while (is_new := np.linalg.norm(rest, axis=1) > lengths / 2).any():
        steps.append(offsets[np.where(is_new, lengths, np.inf).argmin()])
        rest = offsets - offsets @ np.linalg.pinv(steps) @ steps
    return np.array(steps)


def _distinct(pairs: Array) -> Array:
    """Each edge once, without loops."""
    return np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1), axis=0)


def _symmetric(pairs: Array, weights: Array, n_nodes: int) -> Any:
    half = sparse.csr_array((weights, tuple(pairs.T.astype(np.int32))), shape=(n_nodes, n_nodes))
    return half + half.T
