"""A covariance that is diagonal plus low rank, held without a features x features matrix.

For features multiplied by ``scale``, and residuals R of mean variance one,

    covariance = (1 - shrinkage) R'R + shrinkage I.

Woodbury's identity inverts it through the eigenvectors of the smaller of R'R and RR'.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks


@dataclass(frozen=True)
class Covariance:
    """The noise covariance of the scaled features.

    Attributes
    ----------
    scale : ndarray of shape (n_features,)
        Multiplies each feature; zero for one that never varies.
    loadings : ndarray of shape (rank, n_features)
        Orthogonal rows, with ``loadings.T @ loadings = R'R``.
    variances : ndarray of shape (rank,)
        The rows' squared lengths.
    shrinkage : float
    n_examples : int
        How many examples the residuals came from.
    """

    scale: Array
    loadings: Array
    variances: Array
    shrinkage: float
    n_examples: int

    def solve(self, vectors: Array) -> Array:
        """The rows of ``vectors`` times the inverse covariance."""
        vectors = vectors.astype(self.loadings.dtype, copy=False)
        coordinates = vectors @ self.loadings.T
        coordinates *= damping(self.variances, self.shrinkage)
        solution: Array = coordinates @ self.loadings
        np.subtract(vectors, solution, out=solution)
        solution /= self.shrinkage
        return solution

    def hidden_distances(self, gradients: Array, missing: Array) -> Array:
        """What integrating out the features ``missing`` takes off squared distances.

        ``gradients`` are residuals times the inverse covariance P, at those features. The
        distance falls by ``g' inverse(P[missing, missing]) g``, whatever filled the gaps.
        """
        root = self.loadings[:, missing] * np.sqrt(damping(self.variances, self.shrinkage))[:, None]
        if len(missing) <= len(root):
            solved = np.linalg.solve(np.eye(len(missing)) - root.T @ root, gradients.T)
            return np.asarray(self.shrinkage * np.einsum("nf,fn->n", gradients, solved))
        inner = root @ gradients.T
        solved = np.linalg.solve(np.eye(len(root)) - root @ root.T, inner)
        lengths = np.einsum("nf,nf->n", gradients, gradients) + np.einsum("rn,rn->n", inner, solved)
        return np.asarray(self.shrinkage * lengths)

    def correlation(self, features: Array) -> Array:
        """The dense correlation matrix of some features."""
        loadings = self.loadings[:, features].astype(float)
        matrix = (1 - self.shrinkage) * loadings.T @ loadings
        matrix[np.diag_indices_from(matrix)] += self.shrinkage
        deviations = np.sqrt(np.diag(matrix))
        return np.asarray(matrix / np.outer(deviations, deviations))


class Spectrum:
    """The principal axes of scaled residuals, of which it takes ownership."""

    def __init__(self, residuals: Array) -> None:
        self._wide = len(residuals) < residuals.shape[1]
        if self._wide:
            products = residuals @ residuals.T
        else:
            parts = (residuals[rows] for rows in blocks(len(residuals), 8192))
            products = sum((part.T @ part for part in parts), np.zeros(1))
        variances, self._rotation = linalg.eigh(products, driver="evd", overwrite_a=True)
        self.variances: Array = np.maximum(variances, 0).astype(float)
        if self._wide:
            self._rows = residuals
        else:
            self._rows = np.ascontiguousarray((self._rotation * np.sqrt(self.variances)).T)

    @property
    def dtype(self) -> np.dtype[np.floating]:
        """The precision that products with the loadings have."""
        return self._rows.dtype

    def project(self, vectors: Array) -> Array:
        """The products of the rows of ``vectors`` with the loadings."""
        products = vectors @ self._rows.T
        return np.asarray(products @ self._rotation if self._wide else products)

    def to_covariance(self, scale: Array, shrinkage: float, n_examples: int) -> Covariance:
        """Turn the residuals into loadings, in place; the spectrum cannot be used afterwards."""
        if self._wide:
            for block in blocks(len(scale), 4096):
                self._rows[:, block] = self._rotation.T @ self._rows[:, block]
        return Covariance(scale, self._rows, self.variances, shrinkage, n_examples)


def damping(variances: Array, shrinkage: float | Array) -> Array:
    """The d in ``inverse covariance = (I - loadings.T @ diag(d) @ loadings) / shrinkage``."""
    return (1 - shrinkage) / ((1 - shrinkage) * variances + shrinkage)
