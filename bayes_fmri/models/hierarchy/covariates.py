"""Per-cell moments of the covariates, mergeable like those of the features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.models.hierarchy.batch import Batch, CovariateKey, take_features


@dataclass(frozen=True)
class CovariateMoments:
    """Covariate moments for flattened cells. A last axis of one is shared by all features.

    Attributes
    ----------
    keys : list of (name, level)
    means : ndarray of shape (n_cells, n_covariates, 1 or n_features)
    scatter : ndarray of shape (n_cells, n_covariates, n_covariates, 1 or n_features)
        Within-cell sums of products of the covariates.
    cross : ndarray of shape (n_cells, n_covariates, n_features)
        Within-cell sums of products of covariate and feature.
    """

    keys: list[CovariateKey]
    means: Array
    scatter: Array
    cross: Array

    @classmethod
    def zeros(
        cls, keys: list[CovariateKey], n_cells: int, width: int, n_features: int
    ) -> "CovariateMoments":
        """Moments of no examples; ``width`` is that of the counts."""
        shape = (n_cells, len(keys))
        scatter = np.zeros((*shape, len(keys), width))
        return cls(keys, np.zeros((*shape, width)), scatter, np.zeros((*shape, n_features)))

    @classmethod
    def from_batch(
        cls, batch: Batch, cell_rows: Sequence[Array], counts: Array, means: Array
    ) -> "CovariateMoments":
        """Moments of the rows of each cell, given the features' ``counts`` and ``means``."""
        moments = cls.zeros(batch.covariate_keys, len(counts), counts.shape[1], means.shape[1])
        for cell, rows in enumerate(cell_rows):
            if not len(rows):
                continue
            origin = batch.covariates[rows].mean(axis=0)
            shifted = batch.covariates[rows] - origin
            products = shifted[:, :, None] * shifted[:, None, :]
            for block in blocks(means.shape[1], 2**20 // len(rows)):
                residuals = batch.values[rows, block] - means[cell, block]
                present = ~np.isnan(residuals)
                shared = counts.shape[1] == 1
                weights = (present[:, :1] if shared else present).astype(float)
                if batch.weights is not None:
                    known = take_features(batch.weights[rows], block)
                    weights = np.where(weights > 0, known, 0.0)
                columns = slice(None) if shared else block
                count = counts[cell, columns]
                step = shifted.T @ weights / np.where(count > 0, count, 1.0)
                moments.means[cell, :, columns] = origin[:, None] + step
                moments.scatter[cell, :, :, columns] = (
                    np.tensordot(products, weights, (0, 0)) - count * step[:, None] * step
                )
                moments.cross[cell, :, block] = shifted.T @ np.where(
                    present, residuals * weights, 0
                )
        return moments

    def add(
        self, cells: Array, more: "CovariateMoments", counts: tuple[Array, Array], gap: Array
    ) -> None:
        """Add ``more`` to the rows ``cells``, in place.

        ``counts`` holds those rows' counts and the added ones (negative to remove examples), and
        ``gap`` the added features' means less the present ones.
        """
        count, added = counts
        total = count + added
        share = np.divide(added, total, out=np.zeros(total.shape), where=total > 0)[:, None]
        # One-hot coding: a level that `more` never saw is a column of zeros.
        place = np.array([[key == other for other in more.keys] for key in self.keys], float)
        step = np.einsum("pq,cqf->cpf", place, more.means) - self.means[cells]
        weighted = count[:, None] * share * step
        sign, kept = np.sign(added)[:, None], (total > 0)[:, None]
        scatter = np.einsum("pq,rs,cqsf->cprf", place, place, more.scatter, optimize=True)
        cross = sign * (place @ more.cross) + weighted * gap[:, None]
        scatter = sign[:, None] * scatter + weighted[:, None] * step[:, :, None]
        self.scatter[cells] = kept[:, None] * (self.scatter[cells] + scatter)
        self.cross[cells] = kept * (self.cross[cells] + cross)
        self.means[cells] += share * step

    def select(self, cells: slice | Array, features: slice | Array) -> "CovariateMoments":
        """Some cells and features."""
        arrays = (self.means, self.scatter, self.cross)
        return CovariateMoments(self.keys, *(take_features(a[cells], features) for a in arrays))

    def scaled(self, weights: Array, units: Array) -> "CovariateMoments":
        """With each cell's examples reweighted, and its features divided by ``units``."""
        return replace(
            self,
            means=self.means * np.ones(weights.shape)[:, None],
            scatter=self.scatter * weights[:, None, None],
            cross=self.cross * (weights / units)[:, None],
        )


@dataclass(frozen=True)
class CovariateBasis:
    """The standardised columns that enter the design: ``covariates @ matrix - offset``.

    The first level of a categorical covariate is its reference and has no column. Columns are
    centred, so class means refer to the average training example.
    """

    names: list[str]
    matrix: Array
    offset: Array

    @classmethod
    def from_moments(
        cls, moments: CovariateMoments | None, counts: Array, strict: bool = False
    ) -> "CovariateBasis":
        """Choose the columns, given the counts of shape (domain, condition, 1 or feature).

        One that the class and earlier columns determine is left out or, if ``strict``, refused.
        """
        if moments is None:
            return cls([], np.empty((0, 0)), np.empty(0))
        keys = moments.keys
        kept = [
            index
            for index, (name, level) in enumerate(keys)
            if level is None or (index and keys[index - 1][0] == name)
        ]
        names = [keys[i][0] if keys[i][1] is None else "{}[{}]".format(*keys[i]) for i in kept]
        fullest = int(counts.sum(axis=(0, 1)).argmax())
        count = counts[:, :, fullest, None]
        means = moments.means[:, kept, fullest].reshape(*counts.shape[:2], len(kept))
        within = moments.scatter[..., fullest].sum(axis=0)[np.ix_(kept, kept)]

        def scatter_about(centre: Array) -> Array:
            gaps = means - centre
            return np.asarray(within + np.einsum("dkp,dkq->pq", count * gaps, gaps))

        centre = (count * means).sum(axis=(0, 1)) / count.sum()
        spread = np.sqrt(np.maximum(np.diag(scatter_about(centre)), 0) / count.sum())
        # A covariate that has not varied yet (the first of several batches) adjusts nothing.
        varies = np.flatnonzero(spread > 1e-7 * np.abs(centre))
        class_means = (count * means).sum(axis=0) / np.maximum(count.sum(axis=0), 1e-300)
        left = scatter_about(class_means)[np.ix_(varies, varies)]
        left /= count.sum() * np.outer(spread[varies], spread[varies])
        distinct: list[int] = []
        for position, index in enumerate(varies):
            trial = [*distinct, position]
            if np.linalg.eigvalsh(left[np.ix_(trial, trial)])[0] >= 1e-9:
                distinct = trial
            elif strict:
                raise ValueError(
                    f"Covariate {names[index]!r} is determined by the class and the other "
                    "covariates, so their effects cannot be told apart. Leave one out."
                )
        varies = varies[distinct]
        matrix = np.eye(len(keys))[:, kept][:, varies] / spread[varies]
        return cls([names[i] for i in varies], matrix, centre[varies] / spread[varies])

    @property
    def scale(self) -> Array:
        """What a standardised slope is multiplied by to be per unit of its covariate."""
        return np.asarray(self.matrix.sum(axis=0))

    def standardize(self, covariates: Array) -> Array:
        """Design columns for rows of raw covariates."""
        return np.asarray(covariates @ self.matrix - self.offset)
