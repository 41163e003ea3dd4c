"""The effects design, rotated so that most combinations of cells are independent.

At one eigenvalue of the Laplacian the cell means follow an ordinary mixed model. The rotation is
that of an analysis of variance: first the span of the first term, then what the second adds, and
so on. It does not depend on the variances, so it serves every eigenvalue. In a balanced design the
rotated maps are independent; imbalance leaves a block of them coupled.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from bayes_fmri._runtime.arrays import Array

_NEGLIGIBLE = 1e-10


@dataclass(frozen=True, eq=False)
class Strata:
    """How each rotated map, which has unit noise, depends on the effects.

    Attributes
    ----------
    loadings : ndarray of shape (n_cells, n_effects)
    term_of : ndarray of shape (n_effects,)
        The term that each effect belongs to.
    coupled : ndarray of shape (n_cells,)
        Whether a rotated map is correlated with another.
    """

    loadings: Array
    term_of: Array
    coupled: Array

    @cached_property
    def membership(self) -> Array:
        """Indicators (n_effects, n_terms)."""
        return np.asarray(np.eye(self.term_of.max() + 1)[self.term_of])

    @cached_property
    def leverage(self) -> Array:
        """What each term's variance adds to each rotated map's; shape (n_cells, n_terms)."""
        return np.dot(self.loadings**2, self.membership)

    @cached_property
    def _coupling(self) -> Array:
        loadings = self.loadings[self.coupled]
        return np.array([(loadings * member) @ loadings.T for member in self.membership.T])

    def variances(self, terms: Array, noise: Array) -> Array:
        """Each rotated map's variance, from those of the terms (n_points, n_terms) and noise."""
        return np.asarray(terms @ self.leverage.T + noise[:, None])

    def coupled_covariance(self, terms: Array, noise: Array) -> Array:
        """The coupled maps' covariance at each point; shape (n_points, n_coupled, n_coupled)."""
        covariance = np.tensordot(terms, self._coupling, 1)
        np.einsum("pii->pi", covariance)[...] += noise[:, None]
        return covariance

    def posterior_covariances(
        self, weights: Array, batches: Iterable[tuple[Array, Array]], full: bool
    ) -> Iterator[Array]:
        """For each batch of variances, the covariance of sums of effects with ``weights``.

        Each has shape (n_points, n_sums, n_sums) if ``full``, else only its diagonal.
        """
        split = weights * self.membership.T[:, None]
        priors = split @ weights.T if full else np.square(split).sum(axis=2)
        crosses = split @ self.loadings.T
        for terms, noise in batches:
            cross = np.tensordot(terms, crosses, 1)
            solved = cross / self.variances(terms, noise)[:, None]
            solved[..., self.coupled] = np.linalg.solve(
                self.coupled_covariance(terms, noise), cross[..., self.coupled].mT
            ).mT
            explained = solved @ cross.mT if full else np.vecdot(solved, cross)
            yield np.tensordot(terms, priors, 1) - explained

    def mean_covariance(self, shares: Array, terms: Array, noise: Array) -> Array:
        """Posterior covariance of all effects, averaged over the points with ``shares``."""
        precisions = ~self.coupled / self.variances(terms, noise)
        pairs = np.einsum("p,pk,pl->klp", shares, terms, terms)
        n_coupled = np.count_nonzero(self.coupled)
        coupled = np.zeros((*pairs.shape[:2], n_coupled, n_coupled))
        for point in range(len(shares) if n_coupled else 0):
            covariance = self.coupled_covariance(terms[point, None], noise[point, None])
            coupled += pairs[..., point, None, None] * np.linalg.inv(covariance)
        result = np.diag((shares @ terms)[self.term_of])
        columns = [np.flatnonzero(member) for member in self.membership.T]
        for first, second in np.ndindex(pairs.shape[:2]):
            left, right = self.loadings[:, columns[first]], self.loadings[:, columns[second]]
            explained = (left.T * (pairs[first, second] @ precisions)) @ right
            explained += left[self.coupled].T @ coupled[first, second] @ right[self.coupled]
            result[np.ix_(columns[first], columns[second])] -= explained
        return result


def rotate(designs: list[Array], counts: Array) -> tuple[Array, Strata]:
    """The matrix that turns cell means into rotated maps, and those maps' `Strata`.

    Parameters
    ----------
    designs : list of ndarray of shape (n_cells, n_levels)
        Each term's design, from the coarsest to the finest.
    counts : ndarray of shape (n_cells,)
        Each cell mean's noise precision, relative to one example's.
    """
    root = np.sqrt(counts)[:, None]
    weighted = [design * root for design in designs]
    grams = [design @ design.T for design in weighted]
    grams = [gram / (np.trace(gram) or 1.0) for gram in grams]
    spans, rest = [], np.eye(len(counts))
    for term, design in enumerate(weighted):
        if not rest.size:
            break
        vectors, singular, _ = linalg.svd(rest.T @ design)
        rank = np.count_nonzero(singular > 1e-8 * np.linalg.norm(design))
        span, rest = np.hsplit(rest @ vectors, [rank])
        # Unrelated weights, so that terms which commute are all diagonalised together.
        blend = sum(gram / np.pi**later for later, gram in enumerate(grams[term:]))
        spans.append(span @ np.linalg.eigh(span.T @ blend @ span)[1])
    rotation = np.hstack([*spans, rest]).T
    loadings = [rotation @ design for design in weighted]
    coupled = np.zeros(len(counts), dtype=bool)
    for loading in loadings:
        loading[np.linalg.norm(loading, axis=1) < _NEGLIGIBLE * np.linalg.norm(loading)] = 0
        gram = loading @ loading.T
        coupled |= (np.abs(gram - np.diag(np.diag(gram))) > _NEGLIGIBLE * gram.max()).any(axis=1)
    term_of = np.repeat(np.arange(len(designs)), [design.shape[1] for design in designs])
    return rotation * root.T, Strata(np.hstack(loadings), term_of, coupled)
