"""Cluster statistics on any graph, and family-wise p-values from their permutation maxima.

Features with a height are added from the highest down, and a union-find joins them into the
clusters of each level. So TFCE (Smith and Nichols 2009), the integral of ``size^0.5 height^H`` over
all heights up to a feature's own, is exact, with no step to choose.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel


def corrected_p(observed: Array, maxima: Array) -> Array:
    """The share of null ``maxima`` that reach each statistic, counting the data as one draw."""
    reached = len(maxima) - np.searchsorted(np.sort(maxima), observed - 1e-5 * np.abs(observed))
    return (reached + 1) / (len(maxima) + 1)


class Neighbours(NamedTuple):
    """What each feature touches: ``indices[indptr[i]:indptr[i + 1]]``, as in a CSR matrix.

    A node after the last feature is a junction. It joins what touches it and has no size, as a
    region joins its edges.
    """

    indptr: Array
    indices: Array
    n_nodes: int

    @classmethod
    def from_adjacency(cls, adjacency: sparse.sparray) -> Self:
        """Features are the nodes of a symmetric matrix, such as voxels."""
        rows = sparse.csr_array(adjacency)
        return cls(rows.indptr.astype(np.uint32), rows.indices.astype(np.uint32), rows.shape[1])

    @classmethod
    def from_edges(cls, edges: Array) -> Self:
        """Features are (n, 2) edges, which touch if they share an end."""
        ends = len(edges) + edges.astype(np.uint32).ravel()
        starts = 2 * np.arange(len(edges) + 1, dtype=np.uint32)
        return cls(starts, ends, int(ends.max(initial=0)) + 1)

    def clusters(self, chosen: Array) -> Array:
        """For each feature, a positive number for its cluster of ``chosen`` ones, or else 0."""
        order, labels = np.flatnonzero(chosen), np.zeros(len(chosen), np.int64)
        labels[order] = 1 + _roots(_grow(self, order)[0])
        return labels

    def tfce(self, heights: Array, height_power: float = 2.0) -> Array:
        """Threshold-free cluster enhancement of the positive ``heights``; 0 elsewhere."""
        order, own = self._enhance(heights, height_power)
        scores = np.zeros(len(heights))
        scores[order] = own
        return scores

    def largest_tfce(self, *sides: Array) -> float:
        """The largest ``tfce`` in any of ``sides``, such as a map and its negative."""
        largest = 0.0
        for bound, side in sorted(((_as_one_cluster(s), k) for k, s in enumerate(sides)))[::-1]:
            if bound > largest:
                largest = self._enhance(sides[side], 2.0)[1].max(initial=largest)
        return largest

    def _enhance(self, heights: Array, height_power: float) -> tuple[Array, Array]:
        order = np.flatnonzero(heights > 0)
        # Positive floats sort as their bits do, and sorting keys is quicker than argsort.
        bits = heights[order].astype(np.float32).view(np.int32).astype(np.int64)
        order = np.sort(-bits << 32 | order) & 0xFFFFFFFF
        parents, extents = _grow(self, order)
        levels = heights[order].astype(np.float64)
        areas = levels**height_power * levels / (height_power + 1)
        return order, _integrate(parents, np.sqrt(extents), areas)


@kernel()
def _as_one_cluster(heights: Array) -> float:
    """A bound on TFCE: as if all that exceeds each height touched, and heights were rounded up."""
    counts, step = np.zeros(257, np.int64), heights.max() / 255
    if not step > 0:
        return 0.0
    for height in heights:
        counts[int(max(height / step + 1, 0))] += 1
    bound, size = 0.0, 0
    for level in range(256, 0, -1):
        size += counts[level]
        bound += np.sqrt(size) * (level**3 - (level - 1) ** 3) * step**3 / 3
    return bound


@kernel()
def _grow(graph: Neighbours, order: Array) -> tuple[Array, Array]:
    """Add the features in ``order``. Each step makes one cluster, which a later step absorbs.

    Returns that later step (the step itself if there is none), and the cluster's size.
    """
    n_steps, n_features = len(order), len(graph.indptr) - 1
    parents, extents = np.arange(n_steps), np.ones(n_steps)
    # Each peak founds a cluster, numbered from 1; ``into`` leads to the one that holds it now.
    cluster, into = np.zeros(graph.n_nodes, np.uint32), np.zeros(n_steps + 1, np.uint32)
    latest, n_clusters = np.zeros(n_steps + 1, np.uint32), 0
    # Fetched ahead, so that the cache's misses overlap.
    starts, stops = graph.indptr[order], graph.indptr[order + 1]
    for step in range(n_steps):
        # Most features touch one cluster only, which this finds out without a branch.
        own, least = np.uint32(0), np.uint32(0xFFFFFFFF)
        for at in range(starts[step], stops[step]):
            other = into[cluster[graph.indices[at]]]
            own, least = max(own, other), min(least, other if other else least)
        if own == 0:
            n_clusters += 1
            own = into[n_clusters] = np.uint32(n_clusters)
        else:
            is_plain = own == least and own == into[own]
            while own != into[own]:
                own = into[own]
            parents[latest[own]] = step
            extents[step] += extents[latest[own]]
            for at in range(starts[step], starts[step] if is_plain else stops[step]):
                first = other = cluster[graph.indices[at]]
                while other != into[other]:
                    other = into[other]
                if other != 0 and other != own:
                    parents[latest[other]] = step
                    size = extents[latest[other]]
                    own, other = (other, own) if size > extents[step] else (own, other)
                    into[other], extents[step] = own, extents[step] + size
                into[first] = own if first else first
        cluster[order[step]], latest[own] = own, step
        if graph.n_nodes > n_features:
            for at in range(starts[step], stops[step]):
                cluster[graph.indices[at]] = own
    return parents, extents


@kernel()
def _roots(parents: Array) -> Array:
    roots = parents.copy()
    for step in range(len(parents) - 1, -1, -1):
        roots[step] = roots[parents[step]]
    return roots


@kernel()
def _integrate(parents: Array, weights: Array, areas: Array) -> Array:
    """Sum each cluster's ``weight`` over the heights for which it lasts, from the lowest up."""
    scores = np.zeros(len(parents))
    for step in range(len(parents) - 1, -1, -1):
        parent = parents[step]
        below = areas[parent] if parent != step else 0.0
        scores[step] = scores[parent] + weights[step] * (areas[step] - below)
    return scores
