"""What a new row says about its factors, the target's among them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.algebra import inverse, multiply_by, pivot_from, products_by
from bayes_fmri.models.factors.link import fit_link
from bayes_fmri.models.factors.loadings import Loadings


class CodeLikelihood(NamedTuple):
    """A row's log likelihood of the target's code t is ``linear @ t - t @ information @ t / 2``."""

    linear: Array  # (..., n_rows, n_targets)
    information: Array  # (..., n_domains, n_targets, n_targets)
    domain: Array  # (n_rows,)
    prior: Array  # (n_targets, n_targets) the code's covariance


@dataclass
class OwnEffect:
    """Sums over a domain's labelled rows, which show how its target loadings depart.

    With ``a = (1, codes)``, ``square`` sums ``a a^T`` and ``cross`` sums ``a x^T``. Several
    domains are stacked.
    """

    square: Array
    cross: Array

    @classmethod
    def of(cls, codes: Array, data: Array, domain: Array, n_domains: int) -> "OwnEffect":
        """Sum over the rows of each domain; those with NaN ``codes`` are skipped."""
        terms = np.ones((len(codes), 1 + codes.shape[1]))
        terms[:, 1:] = codes
        terms[np.isnan(codes[:, 0])] = 0
        return cls(*(products_by(domain, terms, x, n_domains, x.dtype) for x in (terms, data)))

    def shifted(self, shifts: Array) -> "OwnEffect":
        """Add ``shifts``, (n_domains, n_voxels), to each domain's rows."""
        return OwnEffect(self.square, self.cross + self.square[..., :1] * shifts[..., None, :])

    def __add__(self, other: "OwnEffect") -> "OwnEffect":
        return OwnEffect(self.square + other.square, self.cross + other.cross)

    def __sub__(self, other: "OwnEffect") -> "OwnEffect":
        return OwnEffect(self.square - other.square, self.cross - other.cross)

    def __getitem__(self, domains: Array | slice | int) -> "OwnEffect":
        return OwnEffect(self.square[domains], self.cross[domains])


class Filters(NamedTuple):
    """What reads a row: each factor's loadings, and its domain's departure, over the noise."""

    common: Array  # (n_factors, n_voxels)
    own: Array  # (n_domains, n_targets or 0, n_voxels)

    def apply(self, rows: Array, domain: Array) -> Array:
        """The projections of ``rows``, (n_rows, n_filters)."""
        common = rows @ self.common.T.astype(rows.dtype, copy=False)
        return np.concatenate([common, multiply_by(domain, self.own, rows)], axis=1)


class Readout:
    """The best linear predictor of the factors from a row.

    ``noise`` has each voxel's variance, infinite if it is missing. ``covariance`` is the factors'.
    """

    def __init__(self, loadings: Array, noise: Array, covariance: Array, n_targets: int) -> None:
        self.loadings, self.noise = loadings, noise
        self.covariance, self.n_targets = covariance, n_targets
        self.filters = loadings / noise
        self.information = self.filters @ loadings.T
        # Row t holds the factors' expected values per unit of target code t.
        self.slopes = inverse(covariance[:n_targets, :n_targets]) @ covariance[:n_targets]
        # The precision of the free factors, given the code.
        self.free_precision = inverse(covariance)[n_targets:, n_targets:]

    @classmethod
    def expected(
        cls, fit: Loadings, covariance: Array, n_targets: int, present: Array | float = 1.0
    ) -> "Readout":
        """Read through the mean loadings. Their uncertainty acts on a new row as extra noise."""
        noise = present / fit.precision + fit.variance.sum(axis=0)
        return cls(fit.mean.astype(float), noise, covariance, n_targets)

    def without(self, missing: Array) -> "Readout":
        """Ignore the ``missing`` voxels."""
        noise = np.where(missing, np.inf, self.noise)
        return Readout(self.loadings, noise, self.covariance, self.n_targets)


class DomainReadouts:
    """A readout for several domains at once.

    A row is ``(t - code_mean) @ (pattern + shrinkage @ departure) + u @ loadings + noise``, where u
    is what the code t leaves of the free factors that are on. Integrating u out, once for each
    domain, leaves a small problem in t for each shrinkage of the domain's own departure.

    ``switches`` is (n_domains, n_factors). ``code_means``, (n_domains, n_targets), are the mean
    codes of the rows behind each domain's mean row, which projected rows must have lost.
    """

    def __init__(
        self, readout: Readout, switches: Array, code_means: Array, own: OwnEffect | None
    ) -> None:
        self.readout, self.code_means = readout, code_means
        (n_domains, n_factors), n_targets = switches.shape, readout.n_targets
        self.on = switches[:, n_targets:].astype(float)
        self.slopes = readout.slopes * switches[:, None]
        self.n_directions = n = n_targets * (1 + (own is not None))
        # The directions' products with each other, and with the factors' loadings.
        overlaps, joint = self.slopes @ readout.information, np.empty((n_domains, n, n))
        self.square, filters = None, np.empty((n_domains, 0, len(readout.noise)))
        if own is not None:
            mean = own.square[:, 1:, :1] / np.maximum(own.square[:, :1, :1], 1)
            self.square = own.square[:, 1:, 1:] - mean * own.square[:, :1, 1:]
            dtype, centring = own.cross.dtype, np.eye(n_targets, n_targets + 1, 1) + 0 * mean
            centring[:, :, :1] = -mean
            departure = centring.astype(dtype) @ own.cross
            flat, fitted = departure.reshape(-1, len(readout.noise)), self.square @ self.slopes
            flat -= fitted.reshape(-1, n_factors).astype(dtype) @ readout.loadings.astype(dtype)
            filters = departure * (1 / readout.noise).astype(dtype)
            theirs = (flat @ readout.filters.T.astype(dtype)).reshape(overlaps.shape)
            overlaps = np.concatenate([overlaps, theirs], axis=1)
            joint[:, n_targets:, n_targets:] = filters @ departure.mT
        joint[:, :, :n_targets] = overlaps @ self.slopes.mT
        joint[:, :n_targets, n_targets:] = joint[:, n_targets:, :n_targets].mT
        self.solved = np.empty((n_domains, *[n + n_factors - n_targets] * 2))
        self.solved[:, :n, :n] = joint
        self.solved[:, :n, n:] = overlaps[:, :, n_targets:] * self.on[:, None]
        self.solved[:, n:, :n] = self.solved[:, :n, n:].mT
        free = readout.information[n_targets:, n_targets:] * self.on[:, None] * self.on[:, :, None]
        self.solved[:, n:, n:] = free + readout.free_precision
        pivot_from(self.solved, n)
        self.filters = Filters(readout.filters, filters)

    def likelihood(
        self, projection: Array, domain: Array, own_variance: Array | float
    ) -> CodeLikelihood:
        """What the rows behind a ``projection`` say about their code.

        ``own_variance`` is the prior variance of a domain's own target loadings around the common
        ones, relative to the variance of a row. An array gives the result a leading axis.
        """
        n, (n_targets, n_factors) = self.n_directions, self.readout.slopes.shape
        reading = np.zeros((len(self.on), n, projection.shape[1]))
        reading[:, :n_targets, :n_factors] = self.slopes
        reading[:, n_targets:, n_factors:] = np.eye(n - n_targets)
        reading[:, :, n_targets:n_factors] -= self.solved[:, :n, n:] * self.on[:, None]
        mixing = self._mixing(own_variance)
        information = mixing @ self.solved[:, :n, :n] @ mixing.mT
        # One pass over the rows serves every variance.
        reading = np.moveaxis(mixing @ reading, -3, 0)
        linear = multiply_by(
            domain, reading.reshape(len(reading), -1, reading.shape[-1]), projection
        )
        shifts = np.moveaxis((information @ self.code_means[:, :, None])[..., 0], -2, 0)
        linear = linear.reshape(-1, *shifts.shape[1:]) + shifts.take(domain, axis=0)
        prior = self.readout.covariance[:n_targets, :n_targets]
        return CodeLikelihood(np.moveaxis(linear, 0, -2), information, domain, prior)

    def factors(self, projection: Array, domain: Array, own_variance: float) -> tuple[Array, Array]:
        """Each row's posterior mean of all factors, and each domain's covariance of them."""
        n, (n_targets, n_factors) = self.n_directions, self.readout.slopes.shape
        found = self.likelihood(projection, domain, own_variance)
        code_covariance = inverse(found.information + inverse(found.prior))
        codes = multiply_by(domain, code_covariance, found.linear)
        taken, rest = self._mixing(own_variance) @ self.solved[:, :n, n:], -self.solved[:, n:, n:]
        effects = self.readout.slopes - np.pad(taken, [(0, 0), (0, 0), (n_targets, 0)])
        mean = multiply_by(domain, effects.mT, codes)
        covariance = effects.mT @ code_covariance @ effects
        free = slice(n_targets, n_factors)
        mean[:, free] += multiply_by(domain, rest * self.on[:, None], projection[:, free])
        mean[:, free] += (self.code_means[:, None] @ taken)[domain, 0]
        covariance[:, free, free] += rest
        return mean, covariance

    def _mixing(self, own_variance: Array | float) -> Array:
        """``[I, shrinkage]``, (..., n_domains, n_targets, n_directions)."""
        spread, n_targets = np.asarray(own_variance)[..., None, None, None], self.slopes.shape[1]
        mixing = np.empty((*spread.shape[:-3], len(self.on), n_targets, self.n_directions))
        mixing[..., :n_targets] = identity = np.eye(n_targets)
        if self.square is not None:
            mixing[..., n_targets:] = spread * inverse(identity + spread * self.square)
        return mixing


def factor_covariance(moment: Array, count: float, n_targets: int) -> Array:
    """The factors' joint covariance, from the summed second moment of labelled rows."""
    n_free = len(moment) - n_targets
    link, _ = fit_link(moment, count, np.full(n_free, max(n_free, 1.0)), rounds=10)
    return link.covariance()


def shrink_means(means: Array, counts: Array, between: float) -> tuple[Array, Array]:
    """Pull each domain's ``means`` towards the population's; return them, and the population's.

    ``between`` is the variance between domains relative to that within. A domain with a count of
    zero gets the population's.
    """
    weights = counts / (1 + counts * between)
    population = weights @ means / weights.sum()
    return population + (weights * between)[:, None] * (means - population), population
