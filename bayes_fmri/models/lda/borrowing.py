"""What a study borrows from studies that ran other conditions.

With P the others' pooled noise covariance and B the covariance of their class means, the study's
own covariance is shrunk towards

    P + c P inverse(B) P

in place of the identity. The second term is what a normal prior on its class means does to the
weights. P has a share of the identity and B a floor of P, and both amounts are learnt.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.calibration.calibrator import Calibration, ClassScores
from bayes_fmri.models.calibration.folds import Fold
from bayes_fmri.models.lda.covariance import Covariance, Metric
from bayes_fmri.models.lda.residuals import pooled_rows

# Candidates for the identity's share of P and for the floor of B, with their log priors. These are
# strong, since a person's examples are far from independent evidence.
_SHARES = {0.25: -8.0, 0.5: 0.0, 0.8: -8.0}
_FLOORS = {0.1: 0.0, 0.6: -5.0, 1e3: -10.0}
# They suit a pool of this many lenders, and weaken in proportion with fewer.
_MANY_LENDERS = 12
# What each lender adds to the prior log odds of borrowing, if their noise is like the study's.
_ODDS_PER_LENDER = 0.25
# The c above, for a B whose mean variance is that of P.
_STRENGTH = 2.0
# Time stays linear in the studies: each borrows from the largest few, through this many rows.
_MOST_LENDERS, _MOST_ROWS, _MOST_AXES = 24, 1024, 512


class Loan(NamedTuple):
    """What one fitted study lends, in units of its noise."""

    noise: Array  # (rank, n_features) its products are the covariance
    signal: Array  # (n_conditions, n_features) class means about their average
    variances: Array  # (n_features,)
    n_examples: int

    @classmethod
    def of(cls, covariance: Covariance, patterns: Array) -> "Loan":
        """From a decoder's covariance and the patterns that it detects."""
        used = covariance.scale > 0
        noise = covariance.residuals() * np.divide(
            1, covariance.scale, np.zeros(len(used)), where=used
        )
        variances = np.einsum("rf,rf->f", noise, noise)
        size = np.sqrt(variances.mean()) or 1.0
        noise, signal = (noise / size).astype(np.float32), patterns * used / size
        return cls(noise, signal, variances / size**2, covariance.n_examples)


class _Spectrum(NamedTuple):
    """P at one share of the identity, and B once P is the identity."""

    deviations: Array  # P's, along the pool's axes
    rest: float  # its variance across them
    directions: Array  # B's axes
    strengths: Array  # and its variances

    def gains(self, floor: float) -> Array:
        """How much lighter the penalty is along each direction than across all of them."""
        return (1 + self.strengths / floor) / (1 + self.strengths / (floor + _STRENGTH))


class _NearestMeans:
    """Scores each fold's left-out examples by the class means of the others."""

    def __init__(self, values: Array, classes: Array, folds: list[Fold]) -> None:
        members = np.eye(classes.max() + 1)[classes]
        self._folds = []
        for rows, scored, _ in folds:
            kept = members.copy()
            kept[rows] = 0
            self._folds.append(((kept / np.maximum(kept.sum(axis=0), 1)).T, scored))
        scored = np.concatenate([fold.scored for fold in folds])
        self._truth, self._sizes = classes[scored], np.sum(values[scored] ** 2, axis=1)
        self._log_priors = np.log(members.mean(axis=0))
        self._weight = min(len(values) / len(scored), 1.0)

    def scores(self, points: Array, weights: Array | float = 1.0) -> Array:
        """The scores and the means' half squared lengths, which both add up over coordinates."""
        found = []
        for average, scored in self._folds:
            means = average @ points
            solved = means * weights
            along, lengths = points[scored] @ solved.T, np.sum(means * solved, axis=1) / 2
            found.append([along - lengths, np.broadcast_to(lengths, along.shape)])
        return np.concatenate(found, axis=1)

    def loss(self, found: Array) -> float:
        """Of such ``scores``, once they are calibrated."""
        scores = ClassScores(found[0], sizes=self._sizes, length=found[1])
        return Calibration.learn(scores, self._truth, self._log_priors, self._weight)[1]


@dataclass(frozen=True)
class Pool:
    """The other studies' noise and signal, on orthonormal axes of which P is diagonal.

    Attributes
    ----------
    scale : ndarray of shape (n_features,)
        One over each feature's pooled noise SD; zero if it never varied.
    axes : ndarray of shape (rank, n_features)
    variances : ndarray of shape (rank,)
    rest : float
        The variance along every other direction.
    signal : ndarray of shape (n_patterns, rank)
    n_lenders : int
    """

    scale: Array
    axes: Array
    variances: Array
    rest: float
    signal: Array
    n_lenders: int

    @classmethod
    def gather(cls, loans: Sequence[Loan]) -> Self:
        """Pool the noise by the number of examples, and the signal by the number of conditions."""
        n_features, total = loans[0].noise.shape[1], sum(loan.n_examples for loan in loans)
        pooled = sum(loan.variances * (loan.n_examples / total) for loan in loans)
        scale = np.divide(1, np.sqrt(pooled), np.zeros(n_features), where=np.greater(pooled, 0))
        factors = ((scale * (loan.n_examples / total) ** 0.5).astype(np.float32) for loan in loans)
        noise = np.vstack([loan.noise * own for loan, own in zip(loans, factors, strict=True)])
        signal = np.vstack([loan.signal for loan in loans]) * scale
        signal /= np.maximum(np.linalg.norm(signal, axis=1, keepdims=True), 1e-300)
        signal = pooled_rows(signal, _MOST_AXES)
        if n_features <= _MOST_ROWS:
            variances, axes = np.linalg.eigh((noise.T @ noise).astype(float))
            return cls(scale, axes.T, np.maximum(variances, 0), 0.0, signal @ axes, len(loans))
        noise = pooled_rows(noise, _MOST_ROWS)
        axes, variances = _principal(noise, _MOST_AXES)
        further = _principal(signal - signal @ axes.T @ axes, _MOST_AXES // 2, np.sum(signal**2))[0]
        rest = max(float(np.sum(noise**2) - variances.sum()), 0.0) / (n_features - len(axes))
        axes = np.vstack([axes, further.astype(axes.dtype)])
        variances = np.r_[variances, np.full(len(further), rest)]
        return cls(scale, axes, variances, rest, signal @ axes.T, len(loans))

    @cached_property
    def _spectra(self) -> dict[float, _Spectrum]:
        found = {}
        for share in _SHARES:
            deviations = np.sqrt((1 - share) * self.variances + share)
            directions, strengths = _principal(self.signal / deviations, _MOST_AXES)
            strengths *= len(self.scale) / (strengths.sum() or 1.0)
            rest = (1 - share) * self.rest + share
            found[share] = _Spectrum(deviations, rest, directions, strengths)
        return found

    def scale_for(self, noise: Array) -> Array:
        """The pool's scale, at the size of a study with these noise variances.

        A small study's own SDs are too rough: their errors would undo the pooled correlations.
        """
        own = np.divide(1, np.sqrt(noise), 0 * noise, where=noise > 0)
        shared = noise * self.scale > 0
        size = np.sqrt(np.mean((noise * self.scale**2)[shared])) if shared.any() else 1.0
        return np.where(shared, self.scale / size, own)

    def choose(self, values: Array, classes: Array, folds: list[Fold]) -> tuple[Metric, float]:
        """The metric under which left-out examples are nearest to their means, and its log odds.

        ``values`` are scaled and about their mean.
        """
        nearest, inside = _NearestMeans(values, classes, folds), values @ self.axes.T
        outside = nearest.scores(values) - nearest.scores(inside)
        losses, firmness = {}, min(self.n_lenders / _MANY_LENDERS, 1.0)
        for share, spectrum in self._spectra.items():
            white = inside / spectrum.deviations
            plain = nearest.scores(white) + outside / spectrum.rest
            along = white @ spectrum.directions.T
            for floor in _FLOORS:
                loss = nearest.loss(plain + nearest.scores(along, spectrum.gains(floor) - 1))
                losses[share, floor] = loss - firmness * (_SHARES[share] + _FLOORS[floor])
        share, floor = min(losses, key=losses.__getitem__)
        members = np.eye(classes.max() + 1)[classes]
        residuals = values - members @ ((members / members.sum(axis=0)).T @ values)
        return self._metric(self._spectra[share], floor, residuals)

    def _metric(self, spectrum: _Spectrum, floor: float, residuals: Array) -> tuple[Metric, float]:
        """The map that keeps the size of a study's ``residuals``, and the log odds of borrowing."""
        deviations, rest, directions, _ = spectrum
        stretch = directions.T * (np.sqrt(spectrum.gains(floor)) - 1) @ directions
        root = (np.eye(len(deviations)) + stretch) / deviations[:, None]
        inside, total = residuals @ self.axes.T, np.sum(residuals**2)
        outside = (total - np.sum(inside**2)) / rest
        size = float(np.sqrt((np.sum((inside @ root) ** 2) + outside) / total)) if total else 1.0
        metric = Metric(self.axes, (root / size).astype(self.axes.dtype), rest**-0.5 / size)
        # The noise is alike if it is likelier under P than under the identity, at any size.
        misfit = np.sum((inside / deviations) ** 2) + outside
        volume = 2 * np.log(deviations).sum() + (len(self.scale) - len(deviations)) * np.log(rest)
        is_alike = misfit * np.exp(volume / len(self.scale)) < total
        return metric, _ODDS_PER_LENDER * self.n_lenders * float(is_alike)


def pools(loans: Sequence[Loan], borrowers: Sequence[int]) -> Iterator[Pool]:
    """What the largest studies lend to each borrower, itself apart. Small ones share one pool."""
    lenders = np.argsort([-loan.n_examples for loan in loans], kind="stable")[:_MOST_LENDERS]
    common = None
    for borrower in borrowers:
        if borrower in lenders:
            yield Pool.gather([loans[index] for index in lenders if index != borrower])
        else:
            yield (common := common or Pool.gather([loans[index] for index in lenders]))


def _principal(rows: Array, most: int, size: float = 0.0) -> tuple[Array, Array]:
    """The leading unit axes of ``rows``, and their sums of squares, unless tiny beside ``size``."""
    variances, rotation = np.linalg.eigh(rows @ rows.T)
    kept = np.flatnonzero(variances > 1e-5 * max(variances[-1], size / len(rows)))[-most:]
    return (rotation[:, kept] / np.sqrt(variances[kept])).T @ rows, variances[kept].astype(float)
