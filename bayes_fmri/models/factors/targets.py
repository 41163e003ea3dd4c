"""Targets as codes with mean 0 and unit variance: one column for a number, C - 1 for C classes."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg
from scipy.special import expit
from sklearn.utils.multiclass import check_classification_targets

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.labels import encode
from bayes_fmri.models.calibration.calibrator import Calibration, ClassScores, class_priors
from bayes_fmri.models.factors.inputs import Table, joined
from bayes_fmri.models.factors.problem import Block
from bayes_fmri.models.factors.readout import CodeLikelihood

# The rule of succession: n left-out rows cannot vouch for an error rate much below 1 / n, so the
# class priors keep the weight of this many rows beside them.
_DOUBTING_ROWS = 3


class Calibrated(NamedTuple):
    """The ``gain`` and ``inflation`` of ``Confidence``, and the left-out log loss."""

    gain: float
    inflation: float
    loss: float


def labelled_values(tables: list[Table]) -> tuple[Array, Array]:
    """Return the targets that are not missing, and their domains."""
    pairs = [(t.y[pd.notna(t.y)], t.domain[pd.notna(t.y)]) for t in tables if t.y is not None]
    if not sum(len(values) for values, _ in pairs):
        raise ValueError("Every value of y is missing (NaN or None): some rows need a target.")
    return joined([values for values, _ in pairs]), np.concatenate([at for _, at in pairs])


@dataclass
class Classes:
    """A target with classes."""

    classes: Array  # (n_classes,)
    codes: Array  # (n_classes, n_classes - 1)
    prior: Array  # (n_classes,)

    @classmethod
    def learn(cls, values: Array, classes: Any, priors: Any) -> "Classes":
        """Code the classes so that their contrasts are uncorrelated in ``values``."""
        names = encode(values if classes is None else np.asarray(classes), "class labels")[0]
        check_classification_targets(names if classes is not None else values)
        if len(names) < 2:
            raise ValueError(f"y has one class, {names.tolist()[0]!r}, and needs at least two.")
        counts = np.bincount(_positions(names, values), minlength=len(names))
        shares = counts / counts.sum() if counts.all() else np.full(len(names), 1 / len(names))
        prior = class_priors(priors, names, shares)
        codes = linalg.null_space(np.sqrt(shares)[None]) / np.sqrt(shares)[:, None]
        return cls(names, codes, prior)

    @property
    def shares(self) -> Array:
        """Of the rows that the codes were made for."""
        return np.asarray(1 / (1 + np.square(self.codes).sum(axis=1)))

    def encode(self, y: Array) -> Array:
        """Return the codes, (n_rows, n_targets), NaN where ``y`` is missing."""
        codes = np.full((len(y), self.codes.shape[1]), np.nan)
        codes[pd.notna(y)] = self.codes[_positions(self.classes, y[pd.notna(y)])]
        return codes

    def oriented(self, blocks: list[Block], codes: list[Array]) -> "Classes":
        """Turn the codes to the axes along which the classes differ most, over all blocks."""
        between = np.zeros((self.codes.shape[1],) * 2)
        for block, own in zip(blocks, codes, strict=True):
            centred = block.centred(np.nan_to_num(own))
            cross = centred.astype(block.data.dtype).T @ block.data
            between += cross @ cross.T / cross.shape[1] - centred.T @ centred
        turned = self.codes @ np.linalg.eigh(between)[1][:, ::-1]
        return replace(self, codes=turned * np.where(turned[-1] < 0, -1, 1))

    def evidence(self, found: CodeLikelihood) -> Array:
        """Each class's log likelihood, (..., n_rows, n_classes), up to a constant per row."""
        penalty = np.sum(self.codes @ found.information * self.codes, axis=-1) / 2
        return np.asarray(found.linear @ self.codes.T - penalty.take(found.domain, axis=-2))

    def kinds(self, codes: Array) -> Array:
        """The class of each row of ``codes``; the first if it has none."""
        lengths = np.square(self.codes).sum(axis=1)
        return np.asarray(np.argmax(np.nan_to_num(codes @ self.codes.T - lengths / 2), axis=1))

    def calibrate(self, evidence: Array, codes: Array, expected: float, count: int) -> Calibrated:
        """What left-out rows call for, if they are worth ``count`` independent ones."""
        # The training shares, not the user's priors, describe these rows.
        log_shares, truth = np.log(self.shares), self.kinds(codes)
        found, loss = Calibration.learn(
            ClassScores(evidence), truth, log_shares, count / len(codes), expected
        )
        saved = -count * log_shares[truth].mean() - loss
        return Calibrated(float(found.sharpness()), doubt_of_classes(count, saved), loss)


@dataclass
class Numbers:
    """A continuous target: a domain's level, plus ``sd`` times the code."""

    centre: float
    sd: float
    between: float  # the variance of the domains' levels, in units of ``sd ** 2``

    @classmethod
    def learn(cls, values: Array, domain: Array) -> "Numbers":
        """Split the variance of ``values`` within and between domains, by moments."""
        values = _numbers(values)
        domain = np.unique(domain, return_inverse=True)[1]
        counts = np.bincount(domain)
        means = np.bincount(domain, values) / counts
        within = np.sum((values - means[domain]) ** 2) / max(len(values) - len(counts), 1)
        sd = float(np.sqrt(within or np.var(values))) or 1.0
        between = max(excess_variance(means / sd, counts), 0.0)
        weights = counts / (1 + counts * between)
        return cls(float(np.average(means, weights=weights)), sd, between)

    def encode(self, y: Array) -> Array:
        """Return ``y`` in standard units, (n_rows, 1), NaN where it is missing."""
        codes = np.full((len(y), 1), np.nan)
        codes[pd.notna(y), 0] = (_numbers(y[pd.notna(y)]) - self.centre) / self.sd
        return codes

    def oriented(self, blocks: list[Block], codes: list[Array]) -> "Numbers":
        """One column has nothing to turn."""
        return self

    def evidence(self, found: CodeLikelihood) -> Array:
        """The code's posterior mean and variance, (..., n_rows, 2)."""
        variance = (1 / (found.information[..., 0] + 1 / found.prior)).take(found.domain, axis=-2)
        return np.concatenate([found.linear * variance, variance], axis=-1)

    def kinds(self, codes: Array) -> Array:
        """Numbers are all of one class."""
        return np.zeros(len(codes), np.intp)

    def calibrate(self, evidence: Array, codes: Array, expected: float, count: int) -> Calibrated:
        """Regress left-out targets on their predictions, with a prior SD of 1/2 for the slope."""
        predicted, truth = evidence[:, 0], codes[:, 0]
        pull = 4 / count * min(np.sum((truth - predicted) ** 2), truth @ truth) + 1e-12
        slope = max((predicted @ truth + pull * expected) / (predicted @ predicted + pull), 0)
        loss = count / 2 * np.log(np.sum((truth - slope * predicted) ** 2) + 1e-12)
        # The level and the slope were fitted to these rows: Akaike's final prediction error.
        ratio = error_ratios(evidence, codes, slope).mean() * (count + 2) / max(count - 2, 1)
        return Calibrated(float(slope), float(ratio), float(loss))


def error_ratios(evidence: Array, codes: Array, gain: float) -> Array:
    """The squared errors of predicted numbers, over what the model expects."""
    return np.asarray((codes[:, 0] - gain * evidence[:, 0]) ** 2 / evidence[:, 1])


def doubt_of_classes(count: int, saved: float = 0.0) -> float:
    """One over the weight of class probabilities that ``saved`` nats on ``count`` left-out rows.

    Beforehand, the odds are even that there is a signal at all. Fitting the sharpness saves about
    one nat. Two rows that agree by chance each predict the other, so the rest counts half.
    """
    return (1 + _DOUBTING_ROWS / max(count, 1)) / float(expit(max(saved - 1, -60) / 2))


def excess_variance(means: Array, counts: Array) -> float:
    """Variance between ``means``, (n_domains, ...), beyond sampling, for rows of variance 1."""
    if len(counts) < 2:
        return 0.0
    return float(np.var(means, axis=0, ddof=1).mean() - np.mean(1 / counts))


def _positions(classes: Array, values: Array) -> Array:
    positions = pd.Index(classes).get_indexer(pd.Index(values).infer_objects())
    if (positions < 0).any():
        raise ValueError(
            f"y has the class {values[positions < 0].tolist()[0]!r}, which is not among "
            f"{classes.tolist()}. List every class in the first call's classes=, or fit again."
        )
    return np.asarray(positions)


def _numbers(values: Array) -> Array:
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported in y.")
    try:
        numbers = values.astype(float)
    except (TypeError, ValueError):
        raise ValueError(
            f"y must be numbers, and has {values.tolist()[0]!r}. For classes use "
            "SparseFactorClassifier."
        ) from None
    if not np.isfinite(numbers).all():
        raise ValueError("y contains infinity. Use NaN for a target that is missing.")
    return numbers
