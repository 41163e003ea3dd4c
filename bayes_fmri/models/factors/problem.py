"""Training rows as the solver sees them: standardised blocks whose rows point at units.

A *block* is a set of voxels with one loading matrix. A *unit* has one vector of factor values:
it is a single row, or the rows of several domains that show the same stimulus.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, kernel
from bayes_fmri.models.factors.algebra import scatter_root, split_by, sum_by

# Larger blocks are held in single precision, which halves their memory and time.
_DOUBLE_UP_TO = 500_000
# The scatter matrix of more voxels would take longer to form than the ascent takes.
_MOST_SCATTER_VOXELS = 600


@dataclass
class Voxels:
    """How a block's voxels were standardised."""

    varying: Array  # (n_features,) those that vary within a domain, which the model uses
    sd: Array  # (n_varying,)
    present: Array  # (n_varying,) the share of rows that had a value; see ``gaps``

    def standardise(self, values: Array) -> Array:
        """Put ``values``, (..., n_features), in the solver's units, (..., n_varying)."""
        return np.asarray(values[..., self.varying] / self.sd)

    def spread(self, values: Array) -> Array:
        """Place ``values``, (..., n_varying), among all the voxels, with zeros between."""
        full = np.zeros((*values.shape[:-1], len(self.varying)))
        full[..., self.varying] = values
        return full


@dataclass
class Block:
    """The rows of the domains that share one set of voxels."""

    data: Array  # (n_rows, n_varying) centred within each domain, with unit variance
    squares: Array  # (n_varying,) column sums of squares of ``data``
    means: Array  # (n_domains, n_features) what centring removed, in the input's units
    voxels: Voxels
    domain: Array  # (n_rows,) within the block
    units: Array  # (n_rows,)
    ones: Array  # (n_rows,) the constant column; not one in ``FactorProblem.compressed``
    counts: Array  # (n_domains,)

    @cached_property
    def dof(self) -> int:
        """Rows left once each domain has its own mean."""
        return int(self.counts.sum()) - len(self.means)

    def centred(self, values: Array) -> Array:
        """Take each domain's mean from ``values``, (n_rows, n_columns)."""
        sums = sum_by(self.domain, self.ones[:, None] * values, len(self.means))
        return np.asarray(values - self.ones[:, None] * (sums / self.counts[:, None])[self.domain])


def make_block(rows: Array, domain: Array, units: Array, scales: Array) -> Block:
    """Standardise ``rows``, (n_rows, n_features), after dividing each domain by its scale."""
    means, squares = _centred_sums(rows, domain, scales**-2.0)
    dof = max(len(rows) - len(means), 1)
    # A constant voxel's mean can be a rounding error away from its value.
    varying = squares > dof * (1e-14 * np.abs(means / scales[:, None]).max(axis=0)) ** 2
    voxels = Voxels(varying, np.sqrt(squares[varying] / dof), np.ones(varying.sum()))
    data = np.empty(rows.shape, np.float64 if rows.size <= _DOUBLE_UP_TO else np.float32)
    _standardise(rows, domain, means, 1 / scales, voxels.spread(1 / voxels.sd), data)
    data = data if varying.all() else data.compress(varying, axis=1)
    squares, ones = np.full(data.shape[1], float(dof)), np.ones(len(rows))
    return Block(data, squares, means, voxels, domain, units, ones, np.bincount(domain))


@kernel(fastmath=REORDER)
def _centred_sums(rows: Array, domain: Array, weights: Array) -> tuple[Array, Array]:
    """Return each domain's mean row, and the weighted sum of squares around those means."""
    means = np.zeros((len(weights), rows.shape[1]))
    counts = np.zeros(len(weights))
    squares = np.zeros(rows.shape[1])
    for i in range(len(rows)):
        counts[domain[i]] += 1
        mean = means[domain[i]]
        step = 1 / counts[domain[i]]
        weight = weights[domain[i]] * (1 - step)
        for v in range(rows.shape[1]):
            gap = rows[i, v] - mean[v]
            mean[v] += step * gap
            squares[v] += weight * gap * gap
    return means, squares


@kernel(fastmath=REORDER)
def _standardise(
    rows: Array, domain: Array, means: Array, domain_gain: Array, voxel_gain: Array, out: Array
) -> None:
    for i in range(len(rows)):
        mean, gain = means[domain[i]], domain_gain[domain[i]]
        for v in range(len(mean)):
            out[i, v] = (rows[i, v] - mean[v]) * gain * voxel_gain[v]


def some_voxels(values: Array) -> Array:
    """Keep a few hundred evenly spaced voxels of ``values``, (..., n_features)."""
    return values[..., :: -(-values.shape[-1] // 300)].astype(float)


class FactorProblem:
    """Domains that common voxels or stimuli tie together, to be solved as one.

    Parameters
    ----------
    blocks : list of Block
    known : ndarray, (n_units, n_given)
        The target's codes, then any factors taken over from an earlier fit; NaN where unknown.
        An unknown code counts as 0 and has no link to the factors. Were it inferred, many
        unlabelled rows would turn it into just another free factor.
    deviations : list of ndarray, (n_rows, n_targets)
        For each block, how far each row's own target code lies from its unit's, which is the mean
        over the unit's rows.
    """

    def __init__(self, blocks: list[Block], known: Array, deviations: list[Array]) -> None:
        self.blocks, self.known, self.deviations = blocks, known, deviations
        self.n_targets = deviations[0].shape[1]
        self.n_units, self.n_given = known.shape
        edges = np.cumsum([0, *(len(block.means) for block in blocks)])
        self.spans = [slice(edges[b], edges[b + 1]) for b in range(len(blocks))]
        self.n_domains = int(edges[-1])
        self.size = sum(block.data.size for block in blocks)

        # Units with the same domains and known factors have one pattern, and share a posterior
        # covariance. A sum of random 64-bit numbers names such a set without a row for each unit.
        is_known, n_flags = ~np.isnan(known), self.n_domains + self.n_given
        names = np.random.default_rng(0).integers(2**64, size=n_flags, dtype=np.uint64)
        sets = is_known.astype(np.uint64) @ names[self.n_domains :]
        for block, span in zip(blocks, self.spans, strict=True):
            np.add.at(sets, block.units, names[span][block.domain])
        _, first, self.pattern = np.unique(sets, return_index=True, return_inverse=True)
        self.members = []  # For each block, the pairs of a pattern and one of its domains.
        for block in blocks:
            pattern = self.pattern[block.units]
            rows = first[pattern] == block.units
            self.members.append(np.column_stack([pattern[rows], block.domain[rows]]))
        self.given = np.ascontiguousarray(np.where(is_known, known, 0.0))
        self.observed = np.ascontiguousarray(is_known[first])
        self.labelled = self.observed[:, 0].copy()
        self.observed[:, : self.n_targets] = True
        self.pattern_counts = np.bincount(self.pattern)

    @cached_property
    def compressed(self) -> "FactorProblem":
        """The same problem on fewer rows.

        Untied rows count only through their scatter within domains, and each domain's mean code. A
        root of that scatter and a row per domain stand in for them. Long domains get a root each.
        Short ones share one, which holds for as long as every factor is on in all of them.
        """
        block, n_codes, n_domains = self.blocks[0], self.n_given, self.n_domains
        n_rows, n_voxels = block.data.shape
        is_plain = len(self.blocks) == 1 and self.n_units == n_rows
        is_long = n_voxels <= _MOST_SCATTER_VOXELS and n_rows > 2 * (n_voxels + n_domains)
        if not (is_plain and is_long) or np.isnan(self.known).any():
            return self
        codes, ones = self.known[block.units], np.sqrt(block.counts)
        rows = np.hstack([block.centred(codes), block.data])
        is_apart = n_rows > 8 * n_domains * rows.shape[1]
        parts = [rows.take(at, axis=0) for at in split_by(block.domain)] if is_apart else [rows]
        roots, each = [*map(scatter_root, parts)], np.arange(len(parts))
        between = np.zeros((n_domains, rows.shape[1]))
        between[:, :n_codes] = sum_by(block.domain, codes, n_domains) / ones[:, None]
        rows, domain = np.vstack([*roots, between]), np.repeat(each, [*map(len, roots)])
        short = replace(
            block,
            data=rows[:, n_codes:].astype(block.data.dtype),
            domain=np.append(domain, np.arange(n_domains)),
            units=np.arange(len(rows)),
            ones=np.append(0 * domain, ones),
        )
        found = copy(self)
        found.blocks, found.deviations = [short], [np.zeros((len(rows), self.n_targets))]
        found.known = found.given = rows[:, :n_codes].copy()
        found.pattern, found.pattern_counts = short.domain % len(each), np.array([*map(len, parts)])
        found.observed, found.labelled = self.observed[0 * each], self.labelled[0 * each]
        found.members = [np.column_stack([each, each])]
        return found

    @property
    def keeps_domains_apart(self) -> bool:
        """Whether each domain has rows of its own, from which to tell its switches."""
        return bool(self.blocks[0].ones.all()) or len(self.pattern_counts) == self.n_domains
