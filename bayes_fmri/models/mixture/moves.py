"""Kernels that score a partition of the domains and move between partitions.

In one source the domains' profiles have covariance ``scale * (K + separation * Z Z')``, where Z
holds the cluster indicators. Let P be the inverse of K with the fixed effects projected out, G the
profiles' Gram matrix and ``Q = P G P / trace(P G)``. With the scale integrated out, the log Bayes
factor against a single cluster is

    -n_effective / 2 * (log det M + rank * log(1 - separation * trace(M^-1 Z'QZ))),

where ``M = I + separation * Z'PZ``. So a partition needs only the sums of P and Q over each pair
of clusters, and its cost does not depend on the number of features or classes.
"""

from math import lgamma
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel

_NEAREST = 4


class PartitionPosterior(NamedTuple):
    """The posterior over partitions, laid out for the kernels."""

    pairs: Array  # (n_domains, n_domains, 2 * n_sources) each source's P, then each one's Q
    n_effective: Array  # (n_sources,)
    rank: Array  # (n_sources,) of P
    separations: Array  # (n_sources, n_steps) equally likely, if the source separates at all
    similarity: Array  # (n_domains, n_domains) rough log odds, which only guide proposals
    log_concentration: float
    max_clusters: int


class Tally(NamedTuple):
    """A partition and its sums. A cluster of size zero is a free slot."""

    labels: Array  # (n_domains,)
    sizes: Array  # (max_clusters,)
    sums: Array  # (max_clusters, max_clusters, 2 * n_sources)


@kernel()
def log_posteriors(target: PartitionPosterior, partitions: Array) -> Array:
    """The unnormalised log posterior of each row of ``partitions``."""
    out = np.empty(len(partitions))
    for index in range(len(partitions)):
        out[index] = _log_posterior(target, _tally(target, partitions[index]))
    return out


@kernel()
def best_cut(target: PartitionPosterior, merges: Array, most: int) -> tuple[float, Array]:
    """The best of a SciPy linkage's partitions into 2 to ``most`` clusters, after its height."""
    n_domains = len(merges) + 1
    nodes, labels = np.arange(n_domains), np.empty(n_domains, np.intp)
    for step in range(n_domains - most):
        _join(nodes, merges[step], n_domains + step)
    _renumber(nodes, labels)
    tally, best, best_height = _tally(target, labels), labels.copy(), -np.inf
    for step in range(n_domains - most, n_domains - 1):
        height = _log_posterior(target, tally)
        if height >= best_height:
            best_height = height
            _renumber(tally.labels, best)
        kept = tally.labels[np.argmax(nodes == merges[step, 0])]
        gone = tally.labels[np.argmax(nodes == merges[step, 1])]
        _join(nodes, merges[step], n_domains + step)
        _absorb(tally, kept, gone)
    return best_height, best


@kernel()
def _join(nodes: Array, pair: Array, parent: int) -> None:
    for domain in range(len(nodes)):
        if nodes[domain] == pair[0] or nodes[domain] == pair[1]:
            nodes[domain] = parent


@kernel()
def _absorb(tally: Tally, kept: int, gone: int) -> None:
    """Merge two clusters. The free slot's sums go stale, so the tally is only fit to be scored."""
    for domain, label in enumerate(tally.labels):
        tally.labels[domain] = kept if label == gone else label
    tally.sizes[kept], tally.sizes[gone] = tally.sizes[kept] + tally.sizes[gone], 0
    for other in range(len(tally.sizes)):
        for entry in range(tally.sums.shape[2]):
            tally.sums[kept, other, entry] += tally.sums[gone, other, entry]
    for other in range(len(tally.sizes)):
        for entry in range(tally.sums.shape[2]):
            tally.sums[other, kept, entry] += tally.sums[other, gone, entry]


@kernel()
def walk(
    target: PartitionPosterior, start: Array, n_sweeps: int, rng: np.random.Generator, greedy: bool
) -> tuple[Array, Array]:
    """The partition after each sweep, and its log posterior.

    A sweep reassigns every domain by collapsed Gibbs sampling and proposes a split or a merge.
    Domains with no plausible alternative at the start are visited only every tenth sweep.
    A ``greedy`` walk takes each domain's best among the near clusters, and ends when none moves.
    """
    n_domains, n_slots = len(start), target.max_clusters
    tally = _tally(target, start)
    visited, heights = np.empty((n_sweeps, n_domains), np.intp), np.empty(n_sweeps)
    height = _log_posterior(target, tally)
    # A domain's options hold until another domain moves, so a settled chain costs almost nothing.
    options, scored_at, n_moves = np.empty((n_domains, n_slots)), np.full(n_domains, -1), 0
    settled = np.zeros(n_domains, np.bool_)
    for sweep in range(n_sweeps):
        before = n_moves
        for domain in range(n_domains):
            if settled[domain] and (sweep + domain) % 10:
                continue
            if scored_at[domain] != n_moves:
                near = _nearest(target, tally, domain) if greedy else tally.sizes
                _score_options(target, tally, domain, near, height, options[domain])
            own = choice = tally.labels[domain]
            best, n_close = -np.inf, 0
            for slot in range(n_slots):
                value = options[domain, slot]
                n_close += value > height - 6
                if value > height - 40:
                    value += 1e-9 * (slot == own) if greedy else -np.log(-np.log(rng.random()))
                    if value > best:
                        best, choice = value, slot
            if sweep == 0:  # Fixed from here on, so the chain's target is unchanged.
                settled[domain] = n_close == 1 and not greedy
            if choice != own:
                links = _links(target, tally, domain)
                _shift(target, tally, domain, links, own, -1)
                _shift(target, tally, domain, links, choice, 1)
                height, n_moves = options[domain, choice], n_moves + 1
            scored_at[domain] = n_moves
        if not greedy and sweep % (1 + n_domains**2 // 40_000) == 0:
            labels = tally.labels.copy()
            log_ratio, kept, other = _propose(target, labels, tally.sizes, rng)
            if log_ratio > -np.inf:
                if tally.sizes[other]:  # A merge is scored without a pass over all the pairs.
                    proposal = Tally(tally.labels.copy(), tally.sizes.copy(), tally.sums.copy())
                    _absorb(proposal, kept, other)
                else:
                    proposal = _tally(target, labels)
                proposed = _log_posterior(target, proposal)
                if np.log(rng.random()) < proposed - height + log_ratio:
                    tally, height, n_moves = _tally(target, labels), proposed, n_moves + 1
        _renumber(tally.labels, visited[sweep])
        heights[sweep] = height
        if greedy and n_moves == before:
            return visited[: sweep + 1], heights[: sweep + 1]
    return visited, heights


@kernel()
def _propose(
    target: PartitionPosterior, labels: Array, sizes: Array, rng: np.random.Generator
) -> tuple[float, int, int]:
    """Split the cluster of two random domains, or merge their two.

    The other members join one or the other in random order, by their similarity to each side.
    Returns the log Hastings ratio and the two slots.
    """
    n_domains = len(labels)
    order = np.arange(n_domains)
    for position in range(n_domains):
        swap = position + int(rng.random() * (n_domains - position))
        order[position], order[swap] = order[swap], order[position]
    kept, other = labels[order[0]], labels[order[1]]
    split = kept == other
    if split:
        other = _free_slot(sizes)
        if other < 0:
            return -np.inf, kept, other
        labels[order[1]] = other
    closeness, counts, log_chance = np.zeros((2, n_domains)), np.zeros(2), 0.0
    for position, domain in enumerate(order):
        if labels[domain] != kept and labels[domain] != other:
            continue
        side = min(position, 1)
        if position > 1:
            gap = closeness[1, domain] / counts[1] - closeness[0, domain] / counts[0]
            odds = counts[1] / counts[0] * np.exp(min(max(gap, -30.0), 30.0))
            side = int(rng.random() * (1 + odds) < odds if split else labels[domain] == other)
            log_chance += np.log((odds if side else 1.0) / (1 + odds))
        labels[domain] = other if split and side else kept
        counts[side] += 1
        for neighbour in range(n_domains):
            closeness[side, neighbour] += target.similarity[domain, neighbour]
    return -log_chance if split else log_chance, kept, other


@kernel()
def _nearest(target: PartitionPosterior, tally: Tally, domain: int) -> Array:
    """The clusters' sizes, with zero for all but the few that are most like ``domain``."""
    closeness, sizes = np.zeros(len(tally.sizes)), tally.sizes.copy()
    for other, slot in enumerate(tally.labels):
        closeness[slot] += target.similarity[domain, other] / sizes[slot]
    for slot in range(len(sizes)):
        n_closer = 0
        for other in range(len(sizes)):
            n_closer += tally.sizes[other] > 0 and closeness[other] > closeness[slot]
        sizes[slot] *= n_closer < _NEAREST
    return sizes


@kernel()
def _score_options(
    target: PartitionPosterior, tally: Tally, domain: int, near: Array, height: float, out: Array
) -> None:
    """The log posterior with ``domain`` in each cluster that is ``near``, or in a new one."""
    own, links = tally.labels[domain], _links(target, tally, domain)
    _shift(target, tally, domain, links, own, -1)
    new = own if tally.sizes[own] == 0 else _free_slot(tally.sizes)
    for slot in range(len(out)):
        out[slot] = height if slot == own else -np.inf
        if slot != own and (near[slot] > 0 or slot == new):
            _shift(target, tally, domain, links, slot, 1)
            out[slot] = _log_posterior(target, tally)
            _shift(target, tally, domain, links, slot, -1)
    _shift(target, tally, domain, links, own, 1)


@kernel(fastmath=REORDER)
def _log_posterior(target: PartitionPosterior, tally: Tally) -> float:
    n_sources, n_steps = target.separations.shape
    used, size, log_prior = np.empty(len(tally.sizes), np.intp), 0, 0.0
    for slot, members in enumerate(tally.sizes):
        if members > 0:
            used[size], size = slot, size + 1
            log_prior += target.log_concentration + lgamma(members)
    if size == 1 or n_sources == 0:
        return log_prior
    # Every separation of every source is a lane of one symmetric elimination.
    n_lanes = n_sources * n_steps
    matrix, squares = np.empty((size, size, n_lanes)), np.empty((size, size, n_lanes))
    for i in range(size):
        for j in range(i + 1):
            for source in range(n_sources):
                precision = tally.sums[used[i], used[j], source]
                square = tally.sums[used[i], used[j], n_sources + source]
                for step in range(n_steps):
                    separation = target.separations[source, step]
                    matrix[i, j, source * n_steps + step] = separation * precision + (i == j)
                    squares[i, j, source * n_steps + step] = separation * square
    lanes = np.zeros((5, n_lanes))
    log_det, det, explained, fit, inverse = lanes[0], lanes[1], lanes[2], lanes[3], lanes[4]
    for k in range(size):
        for lane in range(n_lanes):
            inverse[lane] = 1.0 / matrix[k, k, lane]
            det[lane] = (det[lane] if k % 16 else 1.0) * matrix[k, k, lane]
            explained[lane] += squares[k, k, lane] * inverse[lane]
        for lane in range(n_lanes if k % 16 == 15 or k == size - 1 else 0):
            log_det[lane] += np.log(det[lane])
        # Row k, which the triangle does not use, takes the multipliers and their corrections.
        for i in range(k + 1, size):
            for lane in range(n_lanes):
                matrix[k, i, lane] = share = matrix[i, k, lane] * inverse[lane]
                squares[k, i, lane] = squares[i, k, lane] - 0.5 * share * squares[k, k, lane]
            for j in range(k + 1, i + 1):
                for lane in range(n_lanes):
                    matrix[i, j, lane] -= matrix[k, i, lane] * matrix[j, k, lane]
                for lane in range(n_lanes):
                    squares[i, j, lane] -= (
                        matrix[k, i, lane] * squares[k, j, lane]
                        + matrix[k, j, lane] * squares[k, i, lane]
                    )
    # Each non-empty set of sources is equally likely to be the one that separates the clusters.
    total = -np.inf
    for source in range(n_sources):
        best, mass = -np.inf, 0.0
        for lane in range(source * n_steps, (source + 1) * n_steps):
            left_over = target.rank[source] * np.log(max(1.0 - explained[lane], 1e-12))
            fit[lane] = -0.5 * target.n_effective[source] * (log_det[lane] + left_over)
            best = max(best, fit[lane])
        for lane in range(source * n_steps, (source + 1) * n_steps):
            mass += np.exp(fit[lane] - best) if fit[lane] > best - 40 else 0.0
        factor = best + np.log(mass / n_steps)
        total = np.logaddexp(total + np.logaddexp(0.0, factor), factor)
    return float(log_prior + total - np.log(2.0**n_sources - 1))


@kernel()
def _tally(target: PartitionPosterior, labels: Array) -> Tally:
    (n_domains, _, width), n_slots = target.pairs.shape, target.max_clusters
    sizes, sums = np.zeros(n_slots, np.intp), np.zeros((n_slots, n_slots, width))
    rows, total = target.pairs.reshape(n_domains, n_domains * width), np.empty(n_domains * width)
    for slot in range(n_slots):  # Whole rows first, which vectorises.
        for i in range(n_domains):
            if labels[i] == slot:
                is_first = sizes[slot] == 0
                for at in range(len(total)):
                    total[at] = rows[i, at] + (0.0 if is_first else total[at])
                sizes[slot] += 1
        for j in range(n_domains if sizes[slot] else 0):
            for entry in range(width):
                sums[slot, labels[j], entry] += total[j * width + entry]
    return Tally(labels.copy(), sizes, sums)


@kernel()
def _links(target: PartitionPosterior, tally: Tally, domain: int) -> Array:
    """The sums between ``domain`` and the other members of each cluster."""
    links = np.zeros(tally.sums.shape[1:])
    for other, slot in enumerate(tally.labels):
        for entry in range(links.shape[1] if other != domain else 0):
            links[slot, entry] += target.pairs[domain, other, entry]
    return links


@kernel()
def _shift(
    target: PartitionPosterior, tally: Tally, domain: int, links: Array, slot: int, sign: int
) -> None:
    """Add ``domain`` to a cluster, or with a negative sign take it out."""
    tally.labels[domain] = slot
    for other, members in enumerate(tally.sizes):
        for entry in range(links.shape[1] if members > 0 else 0):
            tally.sums[slot, other, entry] += sign * links[other, entry]
            tally.sums[other, slot, entry] += sign * links[other, entry]
    for entry in range(links.shape[1]):
        tally.sums[slot, slot, entry] += sign * target.pairs[domain, domain, entry]
    tally.sizes[slot] += sign


@kernel()
def _free_slot(sizes: Array) -> int:
    for slot, members in enumerate(sizes):
        if members == 0:
            return slot
    return -1


@kernel()
def _renumber(labels: Array, out: Array) -> None:
    """Number clusters in order of appearance, so that equal partitions have equal labels."""
    number, n_seen = np.full(2 * len(labels), -1), 0
    for domain, label in enumerate(labels):
        if number[label] < 0:
            number[label], n_seen = n_seen, n_seen + 1
        out[domain] = number[label]
