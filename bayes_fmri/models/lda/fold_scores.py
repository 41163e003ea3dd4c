"""The scores of one fold's left-out examples, at any shrinkage of the covariance."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.lda.covariance import Covariance, Metric, solve_shrunken
from bayes_fmri.models.lda.refits import Refit
from bayes_fmri.models.lda.residuals import centre_rows, noise_rows, pooled_rows

# Tuning needs few digits, so all but small data are in single precision.
_DOUBLE_SIZE = 2**15
# Only the sum of the examples' distances is needed, so they are pooled: into this many rows, or
# more if the patterns cost as much anyway. The pool keeps their size, which is most of that sum.
_POOLED_ROWS = 16


class FoldScores(NamedTuple):
    """The first three have shape (n_examples, n_classes)."""

    population: Array
    own: Array
    lengths: Array  # half the squared length of the population's patterns
    distance: Array  # (1,) the sum of the squares, from the mean of each example's own cell


@dataclass(frozen=True)
class FoldProducts:
    """What the scores of some examples need.

    With fewer residuals than features, Woodbury's identity takes what lies along the residuals off
    the ``plain`` scores, so that nothing of the features' size is held.

    Attributes
    ----------
    gram : ndarray of shape (rank, rank)
    examples : ndarray of shape (n_examples, rank)
    vectors : ndarray of shape (n_vectors, rank)
        Each domain's patterns, the population's, and the pooled gaps of the examples from theirs.
    places : ndarray of shape (n_examples,)
        Each example's domain among those.
    sizes : ndarray of shape (n_examples,)
    variances : tuple of ndarray of shape (n_examples, n_classes)
        Of the population's means, and of the domain's own.
    shape : tuple
        Of the residuals.
    """

    gram: Array
    examples: Array
    vectors: Array
    places: Array
    sizes: Array
    variances: tuple[Array, Array]
    shape: tuple[int, int]
    plain: FoldScores | None = None

    @classmethod
    def of_each(
        cls,
        refits: list[Refit],
        kept: Array,
        rows: Array,
        earlier: Covariance | None,
        metric: Metric | None,
        n_jobs: int | None,
    ) -> list[Self]:
        """Those of ``rows``, with the covariance of the ``kept`` ones, for each of the refits."""
        first = cls._build(refits[0], kept, rows, earlier, metric, n_jobs)
        return [first] + [
            first._rescaled(refits[0].scale, refit.scale)
            if refit.means is refits[0].means and not first.plain
            else cls._build(refit, kept, rows, earlier, metric, n_jobs)
            for refit in refits[1:]
        ]

    def score(self, shrinkage: float) -> FoldScores:
        """At one shrinkage."""
        found = self._scores(solve_shrunken(self.gram, shrinkage, self.vectors))
        if not self.plain:
            return found
        pairs = zip(self.plain, found, strict=True)
        return FoldScores(*((whole - (1 - shrinkage) * part) / shrinkage for whole, part in pairs))

    def ledoit_wolf(self) -> float:
        """Roughly that shrinkage: sampling error's share in the scatter's gap from a sphere."""
        size, (n_rows, n_features) = float(np.trace(self.gram)) ** 2, self.shape
        gap = float(np.vdot(self.gram, self.gram)) - size / n_features
        return size / n_rows / gap if gap > 0 else 1.0

    @classmethod
    def _build(
        cls,
        refit: Refit,
        kept: Array,
        rows: Array,
        earlier: Covariance | None,
        metric: Metric | None,
        n_jobs: int | None,
    ) -> Self:
        examples, means, scale = refit
        noise = noise_rows(examples, kept, means, scale, earlier, n_jobs, metric, _DOUBLE_SIZE)
        domains, places = np.unique(examples.domains[rows], return_inverse=True)
        patterns = np.concatenate([means.cells[domains], means.population[None]])
        origins, slopes = patterns.mean(axis=1), means.slopes + means.slope_shift
        patterns -= origins[:, None]
        patterns = np.multiply(patterns, scale, out=np.empty(patterns.shape, noise.dtype))
        centred, _ = centre_rows(
            examples, rows, (origins, places), slopes, scale, noise.dtype, n_jobs
        )
        own, classes = means.cell_variance[domains], examples.classes[rows]
        gaps = centred - patterns[places, classes]
        gaps /= np.sqrt(1 + own[places, classes])[:, None]
        pooled = pooled_rows(gaps, max(_POOLED_ROWS, patterns[..., 0].size))
        pooled = pooled * float(np.linalg.norm(gaps) / (np.linalg.norm(pooled) or 1.0))
        vectors = np.vstack([*patterns, pooled])
        sizes = np.vecdot(centred, centred)
        variances = np.tile(means.population_variance, (len(rows), 1)), own[places]
        if metric:
            centred, vectors = metric.apply(centred), metric.apply(vectors)
        is_wide = len(noise) < len(scale)
        gram = noise @ noise.T if is_wide else noise.T @ noise
        found = cls(gram, centred, vectors, places, sizes, variances, (len(noise), len(scale)))
        if not is_wide:
            return found
        plain = found._scores(vectors)
        return replace(found, examples=centred @ noise.T, vectors=vectors @ noise.T, plain=plain)

    def _rescaled(self, scale: Array, wanted: Array) -> Self:
        ratio = (wanted / np.where(scale > 0, scale, 1.0)).astype(self.gram.dtype)
        gram, examples = self.gram * ratio * ratio[:, None], self.examples * ratio
        sizes = np.vecdot(examples, examples)
        return replace(
            self, gram=gram, examples=examples, vectors=self.vectors * ratio, sizes=sizes
        )

    def _scores(self, solved: Array) -> FoldScores:
        """From the vectors times an inverse covariance."""
        places, examples = self.places, self.examples
        grid = places.max() + 2, self.variances[0].shape[1]
        squares, n_patterns = np.vecdot(self.vectors, solved).astype(float), grid[0] * grid[1]
        weights, lengths = solved[:n_patterns].reshape(*grid, -1), squares[:n_patterns] / 2
        lengths = lengths.reshape(grid)
        population, own = examples @ weights[-1].T - lengths[-1], -lengths[places]
        if grid[0] > grid[1]:  # Loop over whichever are fewer.
            for k in range(grid[1]):
                own[:, k] += np.vecdot(examples, weights[places, k])
        else:
            for place in range(grid[0] - 1):
                own[places == place] += examples[places == place] @ weights[place].T
        distance = squares[n_patterns:].sum(keepdims=True)
        return FoldScores(population, own, np.broadcast_to(lengths[-1], own.shape), distance)
