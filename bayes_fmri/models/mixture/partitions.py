"""The posterior over partitions: enumerated for a few domains, sampled for more."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.mixture.moves import PartitionPosterior, best_cut, log_posteriors, walk

# Eight domains have 4,140 partitions, and nine have 21,147.
_MOST_ENUMERATED = 8
_GREEDY_SWEEPS = 20
_LEAST_WEIGHT = 0.005


@dataclass(frozen=True)
class Partitions:
    """Partitions and their probabilities. The first is the most probable.

    Attributes
    ----------
    labels : ndarray of shape (n_partitions, n_domains)
        Clusters are numbered in order of appearance.
    probabilities : ndarray of shape (n_partitions,)
    """

    labels: Array
    probabilities: Array

    @classmethod
    def of(
        cls, target: PartitionPosterior, start: Array, n_sweeps: int, rng: np.random.Generator
    ) -> "Partitions":
        """The exact posterior where that is quick, and otherwise a sample from it."""
        if len(start) > _MOST_ENUMERATED:
            return cls.sampled(target, start, n_sweeps, rng)
        labels = _all_partitions(len(start))
        labels = labels[labels.max(axis=1) < target.max_clusters]
        heights = log_posteriors(target, labels)
        order = np.argsort(-heights.round(9), kind="stable")
        return cls(labels[order], special.softmax(heights[order]))

    @classmethod
    def sampled(
        cls, target: PartitionPosterior, start: Array, n_sweeps: int, rng: np.random.Generator
    ) -> "Partitions":
        """Visit frequencies of a chain from ``start``, which counts as visited and is a mode."""
        visited, heights = walk(target, start, n_sweeps, rng, False)
        visited = np.vstack([start, visited])
        heights = np.concatenate([log_posteriors(target, visited[:1]), heights])
        rows = visited.view(f"V{visited.itemsize * len(start)}").ravel()
        _, first, counts = np.unique(rows, return_index=True, return_counts=True)
        order = np.argsort(-heights[first].round(9), kind="stable")
        return cls(visited[first[order]], counts[order] / len(visited))

    @property
    def n_clusters(self) -> Array:
        """The number of clusters in each partition."""
        return np.asarray(self.labels.max(axis=1) + 1)

    def coclustering(self) -> Array:
        """The probability that two domains share a cluster, of shape (n_domains, n_domains)."""
        together = np.zeros((self.labels.shape[1],) * 2)
        for cluster in range(self.n_clusters.max()):
            members = self.labels == cluster
            together += (members.T * self.probabilities) @ members
        np.fill_diagonal(together, 1.0)
        return np.asarray(np.minimum((together + together.T) / 2, 1.0))

    def thinned(self, most: int) -> "Partitions":
        """At most ``most`` that stand for all: the likely ones, and a sample of the rest."""
        probabilities, weight = self.probabilities, 1 / most
        for _ in range(most):
            likely = probabilities > weight
            weight = max(probabilities[~likely].sum() / max(most - likely.sum(), 1), _LEAST_WEIGHT)
        passed = np.floor(np.cumsum(np.minimum(probabilities / weight, 1.0)) + 0.5)
        chosen = np.diff(passed, prepend=0) > 0
        weights = np.maximum(probabilities[chosen], weight)
        return Partitions(self.labels[chosen], weights / weights.sum())


def best_partition(
    target: PartitionPosterior, trees: list[tuple[Array, int]], rng: np.random.Generator
) -> Array:
    """Search for the best partition, from Ward's tree on each (correlations, most cuts)."""
    n_domains = len(target.pairs)
    starts = []
    for correlation, most in trees if target.max_clusters > 1 else []:
        tree = linkage(np.sqrt(np.maximum(1 - squareform(correlation, checks=False), 0.0)), "ward")
        starts.append(best_cut(target, tree, min(most, target.max_clusters)))
    starts.sort(key=lambda start: -start[0])
    best = np.zeros(n_domains, np.intp)
    highest = log_posteriors(target, best[None])[0]
    for start in {start.tobytes(): start for _, start in starts[:3]}.values():
        visited, heights = walk(target, start, _GREEDY_SWEEPS, rng, True)
        if heights[-1] > highest + 1e-9:
            best, highest = visited[-1], heights[-1]
    return best


@cache
def _all_partitions(n_domains: int) -> Array:
    partitions = [[0]]
    for _ in range(n_domains - 1):
        partitions = [[*p, label] for p in partitions for label in range(max(p) + 2)]
    return np.array(partitions, np.intp)
