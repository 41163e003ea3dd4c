"""The spectrum of a graph Laplacian, and the four things that the model does with it.

Every covariance in the model is a function of one Laplacian, so the model needs only to weigh its
eigenvalues, to filter maps, and to read the diagonal or a small block of a filter.

Maps are in units of each feature's noise SD. An edge measures the difference between its ends in
the data's own units, against their mean noise variance. A map that is constant in those units is
then an eigenvector. It is called the *level*, has variances of its own, and is marked by the
eigenvalue ``LEVEL``, always first.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy import linalg, sparse

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks, kernel
from bayes_fmri._runtime.progress import track
from bayes_fmri.data.graph import Graph
from bayes_fmri.data.parcels import Parcels
from bayes_fmri.models.spatial import chebyshev

LEVEL = -1.0
# Graphs up to this size are diagonalised, which is exact. Beyond it, that is also slow.
DENSE_LIMIT = 400
# Up to this many features are drawn from their joint covariance, and more from whole maps.
FEW_FEATURES = 256
_TOLERANCE = 1e-8
_MONTE_CARLO_TOLERANCE = 1e-3
_COLOURS = 256
_BANDS = 48
# Fewer values than this are filtered in milliseconds, and threads would only get in the way.
_THREADED_SIZE = 2**19

# From eigenvalues to values, with one leading entry for each eigenvalue.
Spectrum = Callable[[Array], Array]


class Basis(ABC):
    """Functions of a Laplacian. Maps are rows.

    Attributes
    ----------
    eigenvalues, counts : ndarray of shape (n_points,)
        A quadrature rule: the trace of ``f(L)`` is ``counts @ f(eigenvalues)``.
    level : ndarray of shape (n_features,)
        The unit eigenvector that is constant in the data's units.
    """

    eigenvalues: Array
    counts: Array
    level: Array
    n_jobs: int | None = None

    def threads(self, maps: Array) -> int | None:
        """The ``n_jobs`` that filtering ``maps`` is worth."""
        return self.n_jobs if maps.size >= _THREADED_SIZE else 1

    @abstractmethod
    def power(self, maps: Array) -> Array:
        """Weights (n_points, n_maps) such that ``x' f(L) x = weights[:, i] @ f(eigenvalues)``."""

    @abstractmethod
    def filter(self, maps: Array, gains: Spectrum) -> Array:
        """Filter each map by its own gain; ``gains`` gives (n_points, n_maps)."""

    @abstractmethod
    def mix(self, maps: Array, gains: Spectrum) -> Array:
        """Filter (n_sets, n_in, n_features) by matrix gains (n_points, n_in, n_out)."""

    @abstractmethod
    def diagonal(self, variance: Spectrum) -> Array:
        """Diagonals (n_functions, n_features) of non-negative functions of the Laplacian."""

    @abstractmethod
    def restrict(self, features: Array) -> tuple[Array, Array]:
        """Points and vectors (n_points, rank, n_picked) with ``f(L)[F, F] = sum f(point) v' v``."""


class EigenBasis(Basis):
    """Exact, by a dense eigendecomposition."""

    def __init__(self, graph: Graph, scale: Array) -> None:
        self.level = _unit(1 / scale)
        matrix = weighted_laplacian(graph, scale).toarray()
        eigenvalues, self.vectors = linalg.eigh(
            matrix + LEVEL * np.outer(self.level, self.level), driver="evd"
        )
        self.eigenvalues = np.append(LEVEL, np.maximum(eigenvalues[1:], 0))
        self.counts = np.ones(len(scale))

    def power(self, maps: Array) -> Array:
        return np.asarray(np.square(maps @ self.vectors).T)

    def filter(self, maps: Array, gains: Spectrum) -> Array:
        return np.asarray((maps @ self.vectors) * gains(self.eigenvalues).T @ self.vectors.T)

    def mix(self, maps: Array, gains: Spectrum) -> Array:
        modes = np.ascontiguousarray((maps @ self.vectors).transpose(2, 0, 1))
        parts = [modes[part] @ gains(self.eigenvalues[part]) for part in blocks(len(modes), 32)]
        return np.tensordot(np.concatenate(parts), self.vectors, (0, 1))

    def diagonal(self, variance: Spectrum) -> Array:
        return np.asarray(self.vectors**2 @ variance(self.eigenvalues)).T

    def restrict(self, features: Array) -> tuple[Array, Array]:
        return self.eigenvalues, self.vectors[features].T[:, None]


class ChebyshevBasis(Basis):
    """By sparse products alone, for graphs of any size."""

    def __init__(self, graph: Graph, scale: Array, n_jobs: int | None) -> None:
        self.level, self.n_jobs = _unit(1 / scale), n_jobs
        self.adjacency = graph.adjacency
        self.bound = spectral_bound(graph)
        self.steps = _steps(len(graph))
        self.recurrence = chebyshev.Recurrence.of(weighted_laplacian(graph, scale), self.bound)
        self.eigenvalues = np.append(LEVEL, chebyshev.nodes(2 * self.steps, self.bound))
        weights = self.power(trace_probes(len(graph))).mean(axis=1)[1:]
        self.counts = np.append(1, weights * (len(graph) - 1) / weights.sum())

    def power(self, maps: Array) -> Array:
        levels, rest = self._split(maps)
        return np.vstack(
            [levels**2, chebyshev.quadrature(self.recurrence, rest, self.steps, self.n_jobs)]
        )

    def filter(self, maps: Array, gains: Spectrum) -> Array:
        levels, rest = self._split(maps)
        result = chebyshev.apply_each(
            self.recurrence, rest, self._expand(gains, maps), self.threads(maps)
        )
        result += np.outer(levels * gains(np.array([LEVEL]))[0], self.level)
        return result

    def mix(self, maps: Array, gains: Spectrum) -> Array:
        at_level = gains(np.array([LEVEL]))[0]
        if at_level.shape == (1, 1):
            return self.filter(maps[:, 0], lambda points: gains(points)[:, 0])[:, None]
        levels, rest = self._split(maps)
        result = chebyshev.apply_mixing(self.recurrence, rest, self._expand(gains, maps))
        result += (levels @ at_level)[..., None] * self.level
        return result

    def diagonal(self, variance: Spectrum) -> Array:
        """Sum the squares of ``sqrt(f(L)) z`` over probes z, one for each colour of the nodes.

        A probe has random signs on its colour. The sum is unbiased, and its only error comes from
        nodes of one colour, which lie far apart.
        """
        size = len(self.level)
        rng = np.random.default_rng(0)
        colours = _colour(
            self.adjacency.indptr, self.adjacency.indices, rng.permutation(size), _COLOURS
        )
        signs = rng.choice(np.array([-1, 1], np.float32), size)
        at_zero, at_level = variance(np.array([0.0, LEVEL]))
        total = np.outer(at_level - at_zero, self.level**2)
        series = self._expand(lambda at: np.sqrt(np.maximum(variance(at), 0)), signs)
        for part in track(blocks(_COLOURS, 64), "Measuring SDs"):
            probes = (colours == np.arange(_COLOURS)[part, None]) * signs
            for row, own in zip(total, series.T, strict=True):
                row += np.square(
                    chebyshev.apply_each(self.recurrence, probes, own[:, None], self.n_jobs)
                ).sum(0)
        return total

    def restrict(self, features: Array) -> tuple[Array, Array]:
        """Split the spectrum into bands by smooth, non-negative windows that sum to one.

        Jackson's damping keeps each window non-negative, so each band's block is a covariance.
        """
        count = 6 * self.steps
        products = chebyshev.cross_products(self.recurrence, features, count)
        level = self.level[features]
        products -= (-1.0) ** np.arange(count)[:, None, None] * np.outer(level, level)
        angles = np.pi * np.arange(count) / (count + 1)
        damping = (1 - angles / np.pi) * np.cos(angles)
        damping += np.sin(angles) / np.tan(angles[1]) / (count + 1)
        damping[1:] *= 2
        fine = chebyshev.nodes(count, self.bound)
        offset = self.bound / self.steps**2
        points = np.maximum(np.geomspace(offset, self.bound + offset, _BANDS) - offset, 0)
        windows = np.array([np.interp(fine, points, row) for row in np.eye(len(points))])
        series = windows @ chebvander(2 * fine / self.bound - 1, count - 1) * damping / count
        covariances = np.concatenate([[np.outer(level, level)], np.tensordot(series, products, 1)])
        return np.append(LEVEL, points), square_root(covariances)

    def _split(self, maps: Array) -> tuple[Array, Array]:
        level = self.level.astype(maps.dtype)
        levels = maps @ level
        return levels, maps - levels[..., None] * level

    def _expand(self, function: Spectrum, maps: Array) -> Array:
        # Single precision is used only for random probes and draws, whose own error is larger.
        tolerance = _TOLERANCE if maps.dtype == np.float64 else _MONTE_CARLO_TOLERANCE
        return chebyshev.expand(function, self.bound, tolerance)


class ParcelBasis(Basis):
    """Exact for parcels, whose Laplacian is 0 on parcel means and 1 on deviations from them."""

    def __init__(self, parcels: Parcels, scale: Array) -> None:
        self.level = _unit(1 / scale)
        self.members = parcel_vectors(parcels, scale)
        self.eigenvalues = np.array([LEVEL, 0.0, 1.0])
        n_parcels = self.members.shape[0]
        self.counts = np.array([1.0, n_parcels - 1, len(scale) - n_parcels])

    def power(self, maps: Array) -> Array:
        return np.array([np.square(part).sum(axis=-1) for part in self._parts(maps)])

    def filter(self, maps: Array, gains: Spectrum) -> Array:
        return np.asarray(
            sum(map(np.multiply, self._parts(maps), gains(self.eigenvalues)[..., None]))
        )

    def mix(self, maps: Array, gains: Spectrum) -> Array:
        return np.asarray(sum(map(np.matmul, gains(self.eigenvalues).mT, self._parts(maps))))

    def diagonal(self, variance: Spectrum) -> Array:
        shares = np.diff(
            [self.level**2, self.members.power(2).sum(axis=0)], axis=0, prepend=0, append=1
        )
        return np.asarray(variance(self.eigenvalues).T @ shares)

    def restrict(self, features: Array) -> tuple[Array, Array]:
        level, members = self.level[features], self.members[:, features]
        nested = [np.outer(level, level), (members.T @ members).toarray(), np.eye(len(level))]
        return self.eigenvalues, square_root(np.diff(nested, axis=0, prepend=0))

    def _parts(self, maps: Array) -> list[Array]:
        level = (maps @ self.level)[..., None] * self.level
        means = (maps.reshape(-1, len(self.level)) @ self.members.T) @ self.members
        means = means.reshape(maps.shape)
        return [level, means - level, maps - means]


def make_basis(structure: Graph | Parcels, scale: Array, n_jobs: int | None) -> Basis:
    """The cheapest basis for a graph or parcels, given each feature's noise SD."""
    if isinstance(structure, Parcels):
        return ParcelBasis(structure, scale)
    if len(structure) <= DENSE_LIMIT:
        return EigenBasis(structure, scale)
    return ChebyshevBasis(structure, scale, n_jobs)


def weighted_laplacian(graph: Graph, scale: Array) -> Any:
    """The Laplacian for maps in units of ``scale``; the ordinary one where that is constant."""
    upper = sparse.triu(graph.adjacency).tocoo()
    ends = np.array([upper.row, upper.col])
    weights = scale[ends] * np.sqrt(2 * upper.data) / np.hypot(*scale[ends]) * [[1], [-1]]
    edges = np.tile(np.arange(ends.shape[1]), 2)
    incidence = sparse.csr_array(
        (weights.ravel(), (edges, ends.ravel())), shape=(ends.shape[1], len(graph))
    )
    return (incidence.T @ incidence).tocsr()


def parcel_vectors(parcels: Parcels, scale: Array) -> Any:
    """Orthonormal rows, each constant on one parcel in the data's units."""
    labels = parcels.codes
    norms = np.sqrt(np.bincount(labels, scale**-2.0))
    return sparse.csr_array((1 / (scale * norms[labels]), (labels, np.arange(len(labels)))))


def spectral_bound(structure: Graph | Parcels) -> float:
    """No eigenvalue exceeds this, whatever the noise SDs."""
    if isinstance(structure, Parcels):
        return 1.0
    return 2 * float(structure.adjacency.sum(axis=1).max()) or 1.0


def smallest_kappa(structure: Graph | Parcels) -> float:
    """The lower limit on kappa: the longest range that the quadrature resolves."""
    if isinstance(structure, Parcels):
        return 1e-9
    return spectral_bound(structure) * (2.5 / _steps(len(structure))) ** 2


def trace_probes(size: int) -> Array:
    """Fixed maps whose mean ``x' A x`` is the trace of A: exactly if small, else in expectation."""
    if size <= DENSE_LIMIT:
        return np.diag(np.full(size, np.sqrt(size)))
    count = 16 if size > 20_000 else 32 if size > 4_000 else 64
    return np.random.default_rng(0).choice([-1.0, 1.0], (count, size))


def square_root(covariances: Array) -> Array:
    """Symmetric square roots of a stack of covariance matrices, singular ones included."""
    values, vectors = np.linalg.eigh(covariances)
    root: Array = (vectors * np.sqrt(np.maximum(values, 0))[..., None, :]) @ vectors.mT
    return root


def _steps(size: int) -> int:
    """Sparse products for the quadrature: enough to cross a brain of this many voxels."""
    return int(np.clip(2 * np.cbrt(size), 48, 96))


def _unit(vector: Array) -> Array:
    vector = vector / vector.max()
    return np.asarray(vector / np.linalg.norm(vector))


@kernel()
def _colour(starts: Array, neighbours: Array, order: Array, n_colours: int) -> Array:
    """Give each node, in ``order``, the colour that a search outwards from it meets last."""
    colours = np.full(len(order), -1)
    visited_by = np.full(len(order), -1)
    met_by = np.full(n_colours, -1)
    queue = np.empty(len(order), np.int64)
    for turn, node in enumerate(order):
        queue[0], visited_by[node] = node, node
        head, tail, met = 0, 1, 0
        while head < tail and tail < 2 * n_colours and met < n_colours - 1:
            for at in range(starts[queue[head]], starts[queue[head] + 1]):
                other = neighbours[at]
                if visited_by[other] != node:
                    visited_by[other], queue[tail] = node, other
                    tail += 1
                    colour = colours[other]
                    if colour >= 0 and met_by[colour] != node and met < n_colours - 1:
                        met_by[colour] = node
                        met += 1
            head += 1
        colour = turn % n_colours
        while met_by[colour] == node:
            colour = (colour + 1) % n_colours
        colours[node] = colour
    return colours
