"""A domain's offset and scale, from examples without labels.

    x = centre + offset + scale * (class pattern + noise)

A batch's mean is its offset plus the mean pattern of its classes, so centring is right only if the
classes have their usual shares. The offset is therefore averaged over the shares they may have.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.domains import Effects, Label, match_domains
from bayes_fmri.models.calibration.shares import (
    Projection,
    Shares,
    posterior_of_shares,
    prior_of_kinds,
)

# The scale is drawn towards one by this many examples.
_PRIOR_EXAMPLES = 3
_MOST_EXAMPLES = 100
# How much of a fitted pattern new examples show, if no left-out ones have told.
_USUAL_FRACTION = 0.7
# An offset along the classes counts once its square is this many times its variance.
_CAUTION = 4.0
# The variance of domains' offsets over the noise's, if training has not told.
USUAL_OFFSET_RATIO = 0.4


class Signature(NamedTuple):
    """What a decoder expects of one domain's examples, in the units of its input."""

    means: Array  # (n_classes, n_features)
    weights: Array  # (n_classes, n_features) log odds per unit of each feature
    shares: Array  # (n_classes,)
    variance: Array  # (n_features,) within a domain, over all classes; zero if unknown
    separation: float  # that of ``Calibration``, in log odds
    most_of_a_class: float  # the most examples that a training domain had of one class
    offset_ratio: float = USUAL_OFFSET_RATIO  # as the training domains had it

    def misfit(self, values: Array) -> float:
        """The negative log likelihood of examples as they are, up to a constant."""
        used = self.variance > 0
        values, variance = values[:, used], self.variance[used]
        squares = [np.nansum((values - mean[used]) ** 2 / variance, axis=1) for mean in self.means]
        return -float(logsumexp(-np.transpose(squares) / 2, axis=1, b=self.shares).sum())


@dataclass(frozen=True, eq=False)
class Adaptation:
    """Examples of the domains ``labels`` are replaced by ``x / scale - offset``.

    Attributes
    ----------
    columns : tuple of str
        The labels that name a domain.
    labels : list of tuple
    offsets : ndarray of shape (n_domains, n_features)
    scales : ndarray of shape (n_domains,)
    """

    columns: tuple[str, ...]
    labels: list[Label]
    offsets: Array
    scales: Array

    def find(self, design: StudyDesign) -> Array:
        """Each row's position among the ``labels``, or -1."""
        labels, codes = levels_of(design, self.columns)
        if not self.labels:
            return np.full(len(codes), -1)
        return np.asarray(match_domains(_effects(self.columns), self.labels, labels)[codes])

    def apply(self, values: Array, places: Array) -> Array:
        """The examples as the decoder should see them, given their ``places`` from ``find``."""
        values = values.copy()
        for place in np.unique(places[places >= 0]):
            rows = places == place
            values[rows] = values[rows] / self.scales[place] - self.offsets[place]
        return values

    def without(self, places: Array) -> Self:
        """Less some domains."""
        kept = np.setdiff1d(np.arange(len(self.labels)), places)
        labels = [self.labels[place] for place in kept]
        return type(self)(self.columns, labels, self.offsets[kept], self.scales[kept])

    def after(self, earlier: "Adaptation | None") -> Self:
        """With the other domains of an ``earlier`` one."""
        if earlier is None:
            return self
        known = [place for place, label in enumerate(earlier.labels) if label in self.labels]
        rest = earlier.without(np.array(known, np.intp))
        offsets, scales = np.vstack([rest.offsets, self.offsets]), np.r_[rest.scales, self.scales]
        return type(self)(self.columns, rest.labels + self.labels, offsets, scales)


def levels_of(design: StudyDesign, columns: tuple[str, ...]) -> tuple[list[Label], Array]:
    """The combinations of some labels, and each row's position among them."""
    domains = StudyDesign(design.labels, design.n_rows, _effects(columns)).domains
    return domains.labels, domains.codes


def _effects(columns: tuple[str, ...]) -> Effects:
    return Effects((columns,) if columns else ())


def learn_shifts(
    batches: Iterable[tuple[Array, Signature]], has_one_class: bool, n_trained: float
) -> tuple[Array, Array]:
    """The offsets and scales of ``Adaptation``, from each domain's examples and signature.

    With ``has_one_class``, as for a person's diagnosis, a domain's examples all have the same.
    ``n_trained`` counts the decoder's training examples.
    """
    domains = [_Domain(*batch) for batch in batches]
    offsets, scales = np.zeros((len(domains), len(domains[0].centre))), np.ones(len(domains))
    if shown := {place: own for place, own in enumerate(domains) if own.n_examples}:
        priors = [prior_of_kinds(d.n_examples, d.most, has_one_class) for d in shown.values()]
        candidates = [own.candidates for own in shown.values()]
        found = posterior_of_shares(candidates, np.array(priors), n_trained)
        for (place, own), chances in zip(shown.items(), found, strict=True):
            offsets[place], scales[place] = own.shift(chances)
    return offsets, scales


class _Domain:
    """One domain's examples, reduced to what its offset and scale need."""

    def __init__(self, values: Array, signature: Signature) -> None:
        self.means, self.usual = signature.means, signature.shares
        self.centre, self.most = self.usual @ self.means, signature.most_of_a_class
        values = values[~np.isnan(values).all(axis=1)]
        self.n_examples = len(values)
        if not self.n_examples:
            return
        self.mean, gaps, self.counts = _about_their_mean(values - self.centre)
        used, patterns = (signature.variance > 0) & (self.counts > 1), self.means - self.centre
        precision = 1 / signature.variance[used] / max(int(used.sum()), 1)
        self.variance = np.sum(gaps[:, used] ** 2, axis=0) / (self.counts[used] - 1) @ precision
        self.products = patterns[:, used] * precision @ patterns[:, used].T

        weights = signature.weights - self.usual @ signature.weights
        odds = patterns @ weights.T
        lengths, axes = np.linalg.eigh((odds + odds.T) / 2)
        kept = lengths > max(1e-3 * lengths[-1], 1e-12)
        project = weights.T @ (axes[:, kept] / np.sqrt(lengths[kept])) / self.scale(self.usual)
        centres, lead = axes[:, kept] * np.sqrt(lengths[kept]), self.usual @ np.diag(odds)
        some = gaps[evenly(np.lexsort(gaps[:, :3].T), _MOST_EXAMPLES)] @ project
        fraction, stretch = _USUAL_FRACTION, 1.0
        if signature.separation and lead > 0:
            fraction = float(np.clip(signature.separation / lead, 0.05, 1.2))
        elif some.any():  # Uncalibrated weights take their size from the batch's scatter.
            stretch = (fraction / np.mean(some**2)) ** 0.5
        self.projection = Projection(
            stretch * self.mean @ project,
            stretch * some,
            self.n_examples,
            stretch * (centres - self.usual @ centres),
            fraction,
            signature.offset_ratio,
        )
        self.candidates = Shares.weigh(self.projection, self.usual)

    def scale(self, shares: Array) -> float:
        """Its SD over that which classes with these shares would give."""
        if not self.variance:
            return 1.0
        between = (shares - self.usual) @ np.diag(self.products) - shares @ self.products @ shares
        log_scale = np.log(self.variance / max(1 + between, 0.1)) / 2
        # Under a heavy-tailed prior, a scale that is far from one is shrunk the least.
        prior = _PRIOR_EXAMPLES / (1 + log_scale**2)
        return float(np.exp(log_scale * (self.n_examples - 1) / (self.n_examples - 1 + prior)))

    def shift(self, chances: Array) -> tuple[Array, float]:
        """Its offset and scale, given the probability of each of the candidates."""
        batch, shares = self.projection, self.candidates.values
        trust = chances @ self.candidates.trust
        explained, middles = chances * self.candidates.pattern @ shares, shares @ batch.centres
        # Taking a class for an offset costs far more than leaving an offset in, and only a mixed
        # batch gains much. So along the classes the offset is shrunk by James and Stein's rule,
        # with the doubt about the shares as its error.
        doubt = (trust * batch.fraction) ** 2 * chances @ (middles - chances @ middles) ** 2
        along = trust * batch.mean - explained @ batch.centres
        gain = (along @ along + 1e-300) * (chances[self.candidates.is_mixed].sum() + 0.1)
        left = min(_CAUTION * doubt.sum() / gain, 1.0)
        explained += left * along @ np.linalg.pinv(batch.centres, 1e-6)
        scale = self.scale(chances @ shares)
        offset = trust * self.mean - scale * explained @ (self.means - self.centre)
        return (self.centre + (self.counts > 0) * offset) / scale - self.centre, scale


def _about_their_mean(values: Array) -> tuple[Array, Array, Array]:
    """The mean, the gaps from it and each feature's count. A far outlying row counts for little."""
    present, values = ~np.isnan(values), np.where(np.isnan(values), 0.0, values)
    sizes = np.mean((values - np.median(values, axis=0)) ** 2, axis=1) + 1e-300
    weights = np.minimum(9 * np.quantile(sizes, 0.5, method="higher") / sizes, 1.0)
    mean = weights @ values / np.maximum(weights @ present, 1e-300)
    return mean, present * (values - mean) * np.sqrt(weights)[:, None], present.sum(axis=0)
