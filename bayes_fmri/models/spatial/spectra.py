"""The variance of each term and of the noise, as functions of the Laplacian's eigenvalue.

A term is the sum of a smooth field with precision proportional to ``(kappa + L) ** order``, a
rough field of independent features, and a level. Either field may be *blurred*: passed through the
filter that colours the noise, as happens when the images are smoothed. A field's variance is its
mean over the features, in units of the noise variance.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.spatial.noise import Noise

# Columns of the strengths. The first four are logarithms and the rest end as whole numbers.
SMOOTH, ROUGH, LEVEL_VARIANCE, KAPPA, ORDER, SMOOTH_BLUR, ROUGH_BLUR = range(7)
SAMPLED = ("log_smooth_variance", "log_rough_variance", "log_level_variance", "log_kappa")
LIMITS = np.array([[-200, -200, -200, -200, 1, 0, 0], [200, 200, 200, 200, 3, 1, 1]], dtype=float)


@dataclass(frozen=True, eq=False)
class Spectra:
    """The strengths of a spatial model, and the variances that they imply.

    Attributes
    ----------
    strengths : ndarray of shape (n_terms, 7)
        The logs of the smooth, rough and level variances and of kappa's excess over
        ``least_kappa``; the order; and whether the smooth and the rough field are blurred.
    noise : Noise
    eigenvalues, shares : ndarray of shape (n_points,)
        The graph's spectrum as a quadrature rule whose weights sum to one.
    least_kappa : float
    """

    strengths: Array
    noise: Noise
    eigenvalues: Array
    shares: Array
    least_kappa: float

    def at(self, strengths: Array) -> "Spectra":
        """The same model with other strengths."""
        return replace(self, strengths=strengths.reshape(self.strengths.shape))

    @property
    def kappa(self) -> Array:
        return np.asarray(self.least_kappa + np.exp(self.strengths[:, KAPPA]))

    def __call__(self, eigenvalues: Array) -> tuple[Array, Array]:
        """Variances of the terms (n_points, n_terms) and of the noise (n_points,)."""
        own = eigenvalues is self.eigenvalues
        colour, profiles = self._on_quadrature if own else self._profiles(eigenvalues)
        level = np.exp(self.strengths[:, LEVEL_VARIANCE]) * (eigenvalues[:, None] < 0)
        noise = np.where(eigenvalues < 0, self.noise.level, self.noise.peak * colour)
        return (profiles * self.peaks[:, None]).sum(axis=0) + level, noise

    @cached_property
    def peaks(self) -> Array:
        """The smooth and the rough fields' variances at eigenvalue 0; shape (2, n_terms)."""
        sizes = np.exp(self.strengths[:, [SMOOTH, ROUGH]].T)
        return np.asarray(sizes / (self.shares @ self._on_quadrature[1]))

    def jacobian(self) -> Array:
        """Each term's derivatives by its own strengths; shape (n_points, n_terms, 7)."""
        colour, profiles = self._on_quadrature
        fields = profiles * self.peaks[:, None]
        shifted = self.kappa + np.maximum(self.eigenvalues, 0)[:, None]
        by_kappa = -self.strengths[:, ORDER] * np.exp(self.strengths[:, KAPPA]) / shifted

        def reshaping(field: Array, slope: Array) -> Array:
            # A field's mean variance is a strength of its own, so a change of shape preserves it.
            mean = self.shares @ (field * slope) / (self.shares @ field)
            return np.asarray(field * (slope - mean))

        columns = [
            *fields,
            np.exp(self.strengths[:, LEVEL_VARIANCE]) * (self.eigenvalues[:, None] < 0),
            reshaping(fields[0], by_kappa),
            reshaping(fields[0], -np.log(shifted)),
            *(reshaping(field, np.log(colour)[:, None]) for field in fields),
        ]
        return np.stack(columns, axis=-1)

    @cached_property
    def _on_quadrature(self) -> tuple[Array, Array]:
        return self._profiles(self.eigenvalues)

    def _profiles(self, eigenvalues: Array) -> tuple[Array, Array]:
        """The noise's colour, and the smooth and rough shapes (2, n_points, n_terms)."""
        colour = self.noise.colour(eigenvalues)
        blurs = self.strengths[:, [SMOOTH_BLUR, ROUGH_BLUR]].T[:, None]
        profiles = colour[:, None] ** blurs
        decay = 1 + np.maximum(eigenvalues, 0)[:, None] / self.kappa
        profiles[0] *= decay ** -self.strengths[:, ORDER]
        return colour, profiles
