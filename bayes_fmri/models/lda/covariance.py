"""A covariance that is diagonal plus low rank, held without a features x features matrix.

For features multiplied by ``scale``, and residuals R of mean variance one,

    covariance = (1 - shrinkage) R'R + shrinkage I.

Woodbury's identity inverts it through a Cholesky factor, of the smaller of R'R and RR'. A study
that borrows from others has the same form after a linear map, its ``Metric``.
"""

from collections.abc import Callable
from ctypes import CFUNCTYPE, byref, c_int, c_void_p
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numba.extending import get_cython_function_address
from scipy import linalg

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri._runtime.memory import require_memory

_GROUP_SIZE = 32


@dataclass(frozen=True)
class Metric:
    """A linear map of the scaled features, under which the target of shrinkage is the identity.

    Attributes
    ----------
    axes : ndarray of shape (rank, n_features)
        Orthonormal.
    root : ndarray of shape (rank, rank)
        Multiplies the coordinates along them, from the right.
    rest : float
        Multiplies what is left.
    """

    axes: Array
    root: Array
    rest: float

    @cached_property
    def _change(self) -> Array:
        return np.asarray(self.root @ self.axes - self.rest * self.axes)

    @cached_property
    def _matrix(self) -> Array:
        return np.asarray(self.axes.T @ self._change + self.rest * np.eye(self.axes.shape[1]))

    def apply(self, vectors: Array, transposed: bool = False) -> Array:
        """The rows of ``vectors`` times the map, in their own precision."""
        if 2 * len(self.axes) > self.axes.shape[1]:
            mapped = vectors @ (self._matrix.T if transposed else self._matrix)
        else:
            first, second = (self._change, self.axes) if transposed else (self.axes, self._change)
            mapped = vectors @ first.T @ second + self.rest * vectors
        return np.asarray(mapped, vectors.dtype)

    def inverse(self) -> "Metric":
        """The map back."""
        return Metric(self.axes, np.linalg.inv(self.root), 1 / self.rest)


@dataclass(frozen=True)
class Covariance:
    """The noise covariance of the scaled features.

    Attributes
    ----------
    scale : ndarray of shape (n_features,)
        Multiplies each feature; zero for one that never varies.
    loadings : ndarray of shape (rank, n_features)
        Has ``loadings.T @ loadings = R'R``.
    core : ndarray of shape (rank, rank)
        With ``V = core @ loadings``, the inverse covariance is ``(I - V'V) / shrinkage``.
    shrinkage : float
    n_examples : int
        How many examples the residuals came from.
    metric : Metric or None
        If there is one, the loadings and the core describe the features after it.
    """

    scale: Array
    loadings: Array
    core: Array
    shrinkage: float
    n_examples: int
    metric: Metric | None = None

    def residuals(self) -> Array:
        """Rows whose products are R'R, for the scaled features."""
        return self.metric.inverse().apply(self.loadings) if self.metric else self.loadings

    def solve(self, vectors: Array) -> Array:
        """The rows of ``vectors`` times the inverse covariance."""
        vectors = vectors.astype(self.loadings.dtype, copy=False)
        vectors = self.metric.apply(vectors) if self.metric else vectors
        solution: Array = vectors @ self.loadings.T @ self.core.T @ self.core @ self.loadings
        np.subtract(vectors, solution, out=solution)
        solution /= self.shrinkage
        return self.metric.apply(solution, transposed=True) if self.metric else solution

    def diagonals(self) -> tuple[Array, Array]:
        """The diagonals of the covariance and of its inverse."""
        roots, targets = self.core @ self.loadings, np.ones((2, 1))
        if metric := self.metric:
            roots = metric.apply(roots, transposed=True)
            left = 1 - np.sum(metric.axes**2, axis=0)
            maps = (metric.inverse().root, 1 / metric.rest), (metric.root.T, metric.rest)
            targets = np.array([np.sum((m @ metric.axes) ** 2, 0) + r**2 * left for m, r in maps])
        variances = (1 - self.shrinkage) * np.sum(self.residuals() ** 2, axis=0)
        precisions = np.maximum(targets[1] - np.sum(roots**2, axis=0), 0) / self.shrinkage
        return variances + self.shrinkage * targets[0], precisions

    def _units(self, features: Array) -> Array:
        units = np.zeros((len(features), len(self.scale)))
        units[np.arange(len(features)), features] = 1
        return units

    def hidden_distances(self, gradients: Array, missing: Array) -> Array:
        """What integrating out the features ``missing`` takes off squared distances.

        ``gradients`` are residuals times the inverse covariance P, at those features. The
        distance falls by ``g' inverse(P[missing, missing]) g``, whatever filled the gaps.
        """
        if self.metric:
            parts = (self._units(missing[some]) for some in blocks(len(missing), 256))
            precision = np.vstack([self.solve(units)[:, missing] for units in parts]).astype(float)
            return np.asarray(
                np.einsum("nf,fn->n", gradients, np.linalg.solve(precision, gradients.T))
            )
        root = (self.core @ self.loadings[:, missing]).astype(float)
        if len(missing) <= len(root):
            solved = np.linalg.solve(np.eye(len(missing)) - root.T @ root, gradients.T)
            return np.asarray(self.shrinkage * np.einsum("nf,fn->n", gradients, solved))
        inner = root @ gradients.T
        solved = np.linalg.solve(np.eye(len(root)) - root @ root.T, inner)
        lengths = np.einsum("nf,nf->n", gradients, gradients) + np.einsum("rn,rn->n", inner, solved)
        return np.asarray(self.shrinkage * lengths)

    def correlation(self, features: Array) -> Array:
        """The dense correlation matrix of some features."""
        require_memory(
            32 * len(features) ** 2,
            f"The correlation matrix of {len(features):,} features",
            "Choose fewer with features=, or use contrast(), which summarises every feature.",
        )
        loadings = self.residuals()[:, features].astype(float)
        matrix = (1 - self.shrinkage) * loadings.T @ loadings
        if self.metric:
            roots = self.metric.inverse().apply(self._units(features), transposed=True)
            matrix += self.shrinkage * roots @ roots.T
        else:
            matrix[np.diag_indices_from(matrix)] += self.shrinkage
        deviations = np.sqrt(np.diag(matrix))
        return np.asarray(matrix / np.outer(deviations, deviations))


class NoiseRoot:
    """Rows with the products of some scaled residuals, of which it takes ownership.

    Attributes
    ----------
    rows : ndarray of shape (rank, n_features)
    products : ndarray of shape (rank, rank)
        ``rows @ rows.T``.
    """

    def __init__(self, residuals: Array) -> None:
        self._are_examples = len(residuals) < residuals.shape[1]
        if not self._are_examples:
            parts = (residuals[rows] for rows in blocks(len(residuals), 8192))
            scatter = sum((part.T @ part for part in parts), np.zeros(1))
            residuals = cholesky(scatter, _rounding(scatter, residuals.dtype)).T
        self.rows, self.products = residuals, residuals @ residuals.T

    def to_covariance(self, scale: Array, shrinkage: float, n_examples: int) -> Covariance:
        """Turn the rows into loadings, in place."""
        rows, products = self.rows, self.products
        # A model must not hold anyone's examples. Replacing each group of residuals by its own
        # principal axes loses them, at a fraction of the cost of rotating all of them together.
        n_groups = max(len(rows) // _GROUP_SIZE, 1) * self._are_examples
        bounds = np.linspace(0, len(rows), n_groups + 1).astype(int)
        for group in map(slice, bounds[:-1], bounds[1:]):
            axes = np.linalg.eigh(products[group, group])[1].T
            rows[group], products[group] = axes @ rows[group], axes @ products[group]
            products[:, group] = products[:, group] @ axes.T
        root = cholesky((1 - shrinkage) * products, shrinkage)
        core = linalg.get_lapack_funcs("trtri", [root])(root, lower=True, overwrite_c=True)[0]
        core *= (1 - shrinkage) ** 0.5
        rows, core = np.ascontiguousarray(rows), np.ascontiguousarray(core)
        return Covariance(scale, rows, core, shrinkage, n_examples)


def cholesky(products: Array, ridge: float = 0.0) -> Array:
    """The lower factor once ``ridge`` is added, in place."""
    # The transpose is in LAPACK's order, so it is not copied.
    matrix = _with_ridge(products, ridge).T
    return np.asarray(linalg.cholesky(matrix, True, overwrite_a=True, check_finite=False))


def solve_shrunken(products: Array, shrinkage: float, vectors: Array) -> Array:
    """The rows of ``vectors`` times the inverse of shrunken ``products``.

    SciPy's wrappers hold the GIL, so LAPACK is called directly, which lets folds run side by side.
    """
    matrix = _with_ridge(np.multiply(products, 1 - shrinkage, order="C"), shrinkage)
    solved, failed = np.array(vectors, matrix.dtype, order="C"), c_int()
    size, count = byref(c_int(len(matrix))), byref(c_int(len(solved)))
    _solver(matrix.dtype)(
        b"L", size, count, matrix.ctypes, size, solved.ctypes, size, byref(failed)
    )
    if failed.value:
        raise np.linalg.LinAlgError("A fold's covariance is not positive definite.")
    return solved


@cache
def _solver(dtype: np.dtype[np.floating]) -> Callable[..., None]:
    name = "sposv" if dtype == np.float32 else "dposv"
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    return CFUNCTYPE(None, *[c_void_p] * 8)(address)


def _with_ridge(products: Array, ridge: float) -> Array:
    """In place, and enough to outweigh rounding."""
    products.flat[:: len(products) + 1] += max(ridge, _rounding(products, products.dtype), 1e-30)
    return products


def _rounding(products: Array, dtype: np.dtype[np.floating]) -> float:
    return float(8 * np.finfo(dtype).eps * np.linalg.norm(products))
