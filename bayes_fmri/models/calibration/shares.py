"""Which shares the classes have in batches without labels.

Each candidate is weighted by how well it explains its batch's mean and scatter, on axes along which
the noise is spherical. With weak classes one batch says little, so batches inform each other.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp, softmax, xlogy

from bayes_fmri._runtime.arrays import Array

# The kinds of batch and their priors: the usual shares, any, four fifths of a class, one class.
_KINDS = np.array([0.3, 0.05, 0.2, 0.45])
# The chance that a batch is not of the others' kind, and the prior of each such chance.
_STRAY = {0.01: 0.9, 1.0: 0.1}
# A decoder errs alike on all batches. Their evidence is correlated by the first of these, plus the
# second over the number of training examples.
_ERR_ALIKE = 0.02, 5.0
# Fitted patterns hold noise that new examples lack, so only a fraction of them comes back.
# Left-out examples showed the usual fraction, and these are the logs of a domain's over that.
_LOG_FRACTIONS, _FRACTION_SD = np.linspace(-0.6, 0.6, 5), 0.3
# Under calibrated weights the variances of noise and offset add up to the usual fraction.
_NOISES, _NOISE_SD = np.exp(np.linspace(-1.5, 0.9, 7)), 0.3
# The offset's variance over the noise's. Its log has an SD of one about the training domains',
# except that with this probability it is any of them.
_OFFSETS, _ODD_OFFSET = np.array([0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 1e3]), 0.1


class Projection(NamedTuple):
    """A batch, on the axes that tell its classes apart."""

    mean: Array  # (n_axes,)
    gaps: Array  # (n_sampled, n_axes) some examples, less the mean
    n_examples: int
    centres: Array  # (n_classes, n_axes) about their mean at the usual shares
    fraction: float  # how much of the centres left-out examples showed
    offset_ratio: float  # the variance of the training domains' offsets, over the noise's


class Shares(NamedTuple):
    """The shares that a batch may have. Each array has a row for each."""

    values: Array
    kinds: Array
    evidence: Array  # log likelihood, and log prior within its kind
    trust: Array  # the part of an unexplained mean that is offset
    pattern: Array  # the mean of that part times the fraction

    @property
    def is_mixed(self) -> Array:
        """Whether no one class is presumed to dominate."""
        return np.asarray(self.kinds < 2)

    @classmethod
    def weigh(cls, batch: Projection, usual: Array) -> "Shares":
        """Sum over the fraction, the noise and the size of the offset."""
        shares, kinds, priors = _propose(batch, usual)
        middles, n_axes = shares @ batch.centres, len(batch.mean)
        # Axes from here on: fraction, noise, shares, offset.
        fraction = batch.fraction * np.exp(_LOG_FRACTIONS)[:, None, None, None]
        noise = batch.fraction * _NOISES[:, None, None]
        variance = noise * (_OFFSETS + 1 / batch.n_examples)
        misfit = np.sum((batch.mean - fraction * middles) ** 2, axis=-1, keepdims=True)
        logs = _log_prior(batch.offset_ratio) - (misfit / variance + n_axes * np.log(variance)) / 2
        if batch.n_examples > 1:
            logs += _scatter(batch, shares, fraction, noise)[..., None]
        evidence = logsumexp(logs, axis=(0, 1, 3))
        trust = np.tile(_OFFSETS / (_OFFSETS + 1 / batch.n_examples), (len(shares), 1))
        # A session has just the usual shares, so its own noise goes with the offset.
        trust[0] = 1.0
        trust = trust * np.exp(logs - evidence[:, None])
        sums = (part.sum(axis=(0, 1, 3)) for part in (trust, trust * fraction))
        return cls(shares, kinds, evidence + priors, *sums)


def prior_of_kinds(n_examples: int, most_of_a_class: float, has_one_class: bool) -> Array:
    """What a batch's size says, against the most that a training domain had of one class.

    A larger one is probably a session: almost surely if a class is a map or two, since nobody has
    more of one contrast, and less so if it is trials, of which a run may have any number.
    """
    if has_one_class or n_examples == 1:
        return np.array([0.0, 0.0, 0.0, 1.0])
    fits_a_class = 1 / (1 + (n_examples / most_of_a_class / 1.25) ** 12)
    odds = min(fits_a_class + 0.1 / (1 + (3 / most_of_a_class) ** 6) + 0.002, 1.0)
    weights = _KINDS * [1, odds, odds, odds]
    return np.asarray(weights / weights.sum())


def posterior_of_shares(batches: list[Shares], priors: Array, n_trained: float) -> list[Array]:
    """The probability of each batch's candidates, given all batches and their priors of kinds.

    Batches that come together were mostly gathered alike. So they share one uniform number, which
    picks a kind from each one's own prior, and leaves that prior as it is for a batch alone.
    """
    kinds = np.arange(len(_KINDS))
    evidence = np.array(
        [np.logaddexp.reduceat(b.evidence, b.kinds.searchsorted(kinds)) for b in batches]
    )
    likely = softmax(evidence, axis=1) + 1e-300
    tops = priors.cumsum(axis=1)[:, :-1]
    edges = np.unique(np.r_[0, tops.ravel(), 1].round(4))
    picked = np.sum(tops[:, None] < (edges[1:] + edges[:-1])[:, None] / 2, axis=2)
    shared = picked[..., None] == kinds
    # Axes: chance of straying, batch, stretch of the number, kind.
    joint = np.array([(1 - s) * shared + s * priors[:, None] for s in _STRAY]) * likely[:, None]
    totals = joint.sum(axis=-1)
    alike = min(_ERR_ALIKE[0] + _ERR_ALIKE[1] / n_trained, 1.0)
    logs = np.log(totals).sum(axis=1) / (1 + alike * (len(batches) - 1))
    weights = softmax(logs + np.log(np.outer([*_STRAY.values()], np.diff(edges))))
    of_kinds = np.einsum("su,sbuk->bk", weights, joint / totals[..., None])
    return [
        chances[batch.kinds] * np.exp(batch.evidence - total[batch.kinds])
        for batch, chances, total in zip(batches, of_kinds, evidence, strict=True)
    ]


def _propose(batch: Projection, usual: Array) -> tuple[Array, Array, Array]:
    """Shares of each kind, their kinds, and their log priors within those."""
    centres, n_classes, n_seen = batch.centres, len(usual), len(batch.gaps)
    scores = (batch.mean + batch.gaps) @ centres.T - np.sum(centres**2, axis=1) / 2
    seen, single = softmax(scores, axis=1).sum(axis=0), np.eye(n_classes)
    # Shares that were fitted to the batch pay for that, as under a flat Dirichlet prior.
    price = gammaln(seen + 1).sum() + gammaln(n_classes) - gammaln(n_seen + n_classes)
    price -= xlogy(seen, seen / n_seen).sum()
    mostly = 0.8 * single + 0.2 * (1 - single) / max(n_classes - 1, 1)
    return (
        np.vstack([usual, seen / n_seen, mostly, single]),
        np.repeat(range(len(_KINDS)), [1, 1, n_classes, n_classes]),
        np.r_[0.0, price, np.log(usual), np.log(usual)],
    )


def _log_prior(offset_ratio: float) -> Array:
    """Of the fraction, the noise and the offset."""
    fractions = (_LOG_FRACTIONS / _FRACTION_SD)[:, None, None, None]
    noises = (np.log(_NOISES * (1 + np.clip(offset_ratio, 0, 1.5))) / _NOISE_SD)[:, None, None]
    offsets = softmax(-(np.log(_OFFSETS / np.clip(offset_ratio, 0.04, 10)) ** 2) / 2)
    return np.asarray(np.log(offsets + _ODD_OFFSET / len(offsets)) - (fractions**2 + noises**2) / 2)


def _scatter(batch: Projection, shares: Array, fraction: Array, noise: Array) -> Array:
    """The log likelihood of the gaps, with axes (fraction, noise, shares)."""
    gaps, centres, freedom = batch.gaps, batch.centres, 1 - 1 / batch.n_examples
    variances = noise / fraction * freedom
    # The sum over each example's class is a product of (example, class) and (class, shares).
    along = (gaps - gaps.mean(axis=0)) @ centres.T / variances
    lengths = np.sum((centres - (shares @ centres)[:, None]) ** 2, axis=2).T
    with np.errstate(divide="ignore"):
        costs = np.log(shares.T) - fraction * lengths / (2 * variances)
    tops = along.max(axis=-1, keepdims=True), costs.max(axis=-2, keepdims=True)
    sums = np.log(np.exp(along - tops[0]) @ np.exp(costs - tops[1]) + 1e-300) + tops[0] + tops[1]
    spread = np.sum(gaps**2) / (noise * freedom) + gaps.size * np.log(noise)
    return np.asarray(freedom * (sums.sum(axis=-2) - spread[..., 0] / 2))
