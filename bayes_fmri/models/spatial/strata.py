"""The effects design, rotated so that most combinations of cells are independent.

At one eigenvalue of the Laplacian the cell means follow an ordinary mixed model. The rotation is
that of an analysis of variance: first the span of the first term, then what the second adds, and
so on. It does not depend on the variances, so it serves every eigenvalue. In a balanced design the
rotated maps are independent; imbalance leaves blocks of them coupled.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg
from scipy.sparse.csgraph import connected_components

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri._runtime.memory import require_memory

_NEGLIGIBLE = 1e-9
# Smaller blocks are solved together, since narrow sparse products waste the processor.
_PACKED_SIZE = 32


@dataclass(frozen=True, eq=False)
class Strata:
    """How each rotated map, which has unit noise, depends on the effects.

    Attributes
    ----------
    loadings : ndarray of shape (n_cells, n_effects)
    term_of : ndarray of shape (n_effects,)
        The term that each effect belongs to.
    blocks : list of ndarray
        Sets of rotated maps that are correlated with each other and with no others.
    """

    loadings: Array
    term_of: Array
    blocks: list[Array]

    @cached_property
    def membership(self) -> Array:
        """Indicators (n_effects, n_terms)."""
        return np.asarray(np.eye(self.term_of.max() + 1)[self.term_of])

    @cached_property
    def leverage(self) -> Array:
        """What each term's variance adds to each rotated map's; shape (n_cells, n_terms)."""
        return np.asarray(self.loadings**2 @ self.membership)

    @cached_property
    def coarsest(self) -> Array:
        """The first term that each rotated map holds; the number of terms for pure noise."""
        holds = np.column_stack([self.leverage > 0, np.ones(len(self.loadings))])
        return np.asarray(holds.argmax(axis=1))

    @cached_property
    def independent(self) -> Array:
        """Which rotated maps are in no block."""
        return ~np.isin(np.arange(len(self.loadings)), np.concatenate([[], *self.blocks]))

    @cached_property
    def _grams(self) -> list[Array]:
        parts = (self.loadings[block] for block in self.blocks)
        return [(part * self.membership.T[:, None]) @ part.T for part in parts]

    def variances(self, terms: Array, noise: Array) -> Array:
        """Each rotated map's variance, from those of the terms (n_points, n_terms) and noise."""
        return np.asarray(terms @ self.leverage.T + noise[:, None])

    def block_precision(self, number: int, terms: Array, noise: Array) -> Array:
        """The inverse covariance of one block at each point; shape (n_points, size, size)."""
        size = len(self.blocks[number])
        require_memory(
            48 * len(noise) * size**2,
            f"A spatial fit of {size:,} cells with unequal counts",
            "Give every domain the same number of examples per class, or fit fewer domains.",
        )
        covariance = np.tensordot(terms, self._grams[number], 1)
        np.einsum("pii->pi", covariance)[...] += noise[:, None]
        return np.linalg.inv(covariance)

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
            for number, block in enumerate(self.blocks):
                solved[..., block] = cross[..., block] @ self.block_precision(number, terms, noise)
            explained = solved @ cross.mT if full else np.vecdot(solved, cross)
            yield np.tensordot(terms, priors, 1) - explained

    def mean_covariance(self, shares: Array, terms: Array, noise: Array) -> Array:
        """Posterior covariance of all effects, averaged over the points with ``shares``."""
        pairs = np.einsum("p,pk,pl->klp", shares, terms, terms)
        diagonals = pairs @ (self.independent / self.variances(terms, noise))
        coupled = [
            sum(
                np.tensordot(
                    pairs[..., part], self.block_precision(number, terms[part], noise[part]), 1
                )
                for part in blocks(len(shares), 2**22 // len(block) ** 2)
            )
            for number, block in enumerate(self.blocks)
        ]
        result = np.diag((shares @ terms)[self.term_of])
        columns = [np.flatnonzero(member) for member in self.membership.T]
        for first, second in np.ndindex(pairs.shape[:2]):
            left, right = self.loadings[:, columns[first]], self.loadings[:, columns[second]]
            solved = diagonals[first, second, :, None] * right
            for block, precisions in zip(self.blocks, coupled, strict=True):
                solved[block] = np.asarray(precisions)[first, second] @ right[block]
            result[np.ix_(columns[first], columns[second])] -= left.T @ solved
        return result


def rotate(
    designs: list[Array], counts: Array, marker: Array | float = 0.0
) -> tuple[Array, Strata]:
    """The matrix that turns cell means into rotated maps, and those maps' `Strata`.

    Parameters
    ----------
    designs : list of ndarray of shape (n_cells, n_levels)
        Each term's design, from the coarsest to the finest.
    counts : ndarray of shape (n_cells,)
        Each cell mean's noise precision, relative to one example's.
    marker : ndarray of shape (n_cells, n_cells), optional
        A symmetric matrix whose eigenvectors settle ties. It affects speed, not the posterior.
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
        blend = blend + 0.01 * marker / len(counts)
        spans.append(span @ np.linalg.eigh(span.T @ blend @ span)[1])
    rotation = np.hstack([*spans, rest]).T
    loadings = [rotation @ design for design in weighted]
    linked = np.zeros(rotation.shape, dtype=bool)
    for loading in loadings:
        loading[np.linalg.norm(loading, axis=1) < _NEGLIGIBLE * np.linalg.norm(loading)] = 0
        gram = loading @ loading.T
        linked |= np.abs(gram) > _NEGLIGIBLE * gram.max()
    term_of = np.repeat(np.arange(len(designs)), [design.shape[1] for design in designs])
    return rotation * root.T, Strata(np.hstack(loadings), term_of, _blocks(linked))


def _blocks(linked: Array) -> list[Array]:
    _, piece = connected_components(linked, directed=False)
    packed: list[Array] = []
    for number in np.flatnonzero(np.bincount(piece) > 1):
        block = np.flatnonzero(piece == number)
        if packed and len(packed[-1]) + len(block) <= _PACKED_SIZE:
            block = np.append(packed.pop(), block)
        packed.append(block)
    return packed
