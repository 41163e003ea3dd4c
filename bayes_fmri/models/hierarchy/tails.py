"""Heavy tails between people, by reweighting.

Each of a person's effects is normal or, with a probability that is the person's own, a wide
Student t. That probability is learnt across features. What tells the two apart is the effect's
residual when it is left out of the fit, over the spread of everybody else's. Its expected
precision then sets the scale of its prior, and given those scales the model is normal again.

Where most people have outliers, and to one side or to the side that each feature leans to, the
population is skewed. Discounting those would bias its mean, so only a person who has far more of
them than is usual is then discounted. Few features give nobody enough outliers to show either, so
there the skew is read from the bulk of the residuals, and nobody is discounted under it.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import expit, gammaln, logit

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri.models.hierarchy.elimination import assemble, condition, precisions
from bayes_fmri.models.hierarchy.modes import climb
from bayes_fmri.models.hierarchy.quadrature import is_settled
from bayes_fmri.models.hierarchy.system import System, Tails

#: An outlier is Student t with these degrees of freedom, and this many SDs as its scale.
OUTLIER_DF, OUTLIER_SCALE = 2.0, 2.0
# Before the features say otherwise, this share of a person's effects are outliers.
_USUAL_SHARE, _PRIOR_FEATURES = 0.005, 20
_SAMPLED_FEATURES, _EM_STEPS = 512, 8
# An effect that weighs less than this has pulled at the others' residuals, and may mask another.
_GROSS, _MOST_PASSES = 0.25, 3
_FEW_FEATURES = 100
# The trimmed L-skewness of a skewed population (an exponential's is 0.25), and how that varies.
_USUAL_SKEW, _SKEW_SPREAD = 0.2, 0.1
_TRIMMED_SHARE, _LEAST_EVIDENCE = 0.05, 2.0


def learn_tails(system: System, components: list[int], n_jobs: int | None) -> Tails:
    """The heavy tails of some components of a system that has none."""
    design, prior = system.design, system.prior
    owners = system.pattern.components[: -design.n_fixed]
    chosen = np.concatenate([np.r_[design.positions[index]] for index in components])
    # Effects are compared with those that have the same variance.
    peers = np.unique(owners[chosen], return_inverse=True)[1]

    varying = np.flatnonzero(prior.varying | ~prior.varying.any())
    sample = system.select(evenly(varying, _SAMPLED_FEATURES))
    n_sampled = sample.statistics.n_features
    squares, spare, reach = _left_out(sample, chosen)(slice(0, n_sampled))
    odds = _outlier_odds(squares, spare, peers)[0]
    shares = np.full((len(chosen), 1), _USUAL_SHARE, np.float32)
    for _ in range(_EM_STEPS):
        found = expit(odds + logit(shares)).sum(axis=1, keepdims=True)
        found = (found + _USUAL_SHARE * _PRIOR_FEATURES) / (n_sampled + _PRIOR_FEATURES)
        shares = np.maximum(found, np.float32(_USUAL_SHARE))
    outlying = expit(odds + logit(shares)) * np.sign(squares)
    residuals = np.where(spare > 1e-3, np.sign(squares) * np.sqrt(abs(squares)), np.nan)
    sides = 1, _others_lean(residuals, peers)
    doubt = np.min([_beyond_skew(outlying * side, peers) for side in sides], axis=0)
    if n_sampled < _FEW_FEATURES:
        for group in range(peers.max() + 1):
            doubt[peers == group] *= not _is_skewed(residuals[peers == group])

    size, features = len(owners), np.arange(len(prior.centre))
    tails = Tails(np.ones((size, len(features))), np.zeros(size), np.ones(size))
    tails.shares[chosen], tails.reach[chosen] = (shares * doubt)[:, 0], np.sqrt(reach.mean(axis=1))

    def discount(part: System, features: Array, is_last: bool) -> Array:
        """Widen the priors at ``features``. Returns those that must be judged again."""
        measure, again = _left_out(part, chosen), np.zeros(len(features), bool)

        def run(block: slice) -> None:
            squares, spare, reach = measure(block)
            odds, precision = _outlier_odds(squares, spare, peers)
            with np.errstate(over="ignore"):
                weights = 1 - doubt * (1 - precision) / (1 + (1 / shares - 1) * np.exp(-odds))
            is_gross = weights < _GROSS
            again[block] = is_gross.any(axis=0) & (not is_last)
            weights[again[block] & ~is_gross] = 1  # They wait until the gross ones count less.
            where = (chosen, block) if part is system else np.ix_(chosen, features[block])
            tails.scales[where] *= np.sqrt(1 + (1 / weights - 1) * reach)

        part.map_features(run, 4, n_jobs)
        return np.asarray(features[again])

    part = system
    for left in reversed(range(_MOST_PASSES)):
        if not len(features := discount(part, features, not left)):
            break
        part = replace(system, tails=tails).select(features)
    return tails


def _left_out(system: System, chosen: Array) -> Callable[[slice], list[Array]]:
    """From a block of features to three arrays (n_chosen, 1 or width), at the modal variances.

    They are each coefficient's standardised residual, squared but with its sign; one less its
    leverage; and the variance of its own estimate over its prior's, at the usual ratio.
    """
    pattern, prior, settled = system.pattern, system.prior, is_settled(system.prior)
    search = prior.search(len(system.design.levels))._replace(tolerance=0.3)
    diagonal, owners = pattern.starts[chosen], pattern.components[chosen]
    shared = prior.shared_precision

    def measure(block: slice) -> list[Array]:
        normal = assemble(pattern, system.equations, block.start, block.stop)
        mode, fixed = prior.location[:, None].copy(), np.full(1, shared)
        if not settled:
            fixed = prior.fixed_precision[block]
            mode = climb(pattern, normal, search, fixed, shared)[0]
        precision = precisions(mode, fixed)
        effects, factor, _, noise = condition(pattern, normal, precision)
        effects, own, seen = effects[chosen], precision[owners], normal.matrix[diagonal]
        learnt = np.maximum(1 - factor[diagonal] * own, 1e-12)
        error = np.divide(1, seen, out=np.zeros(seen.shape), where=seen > 1e-9)
        spare = np.minimum(learnt * (1 + own * error), 1) * (seen > 1e-9)
        squares = effects * abs(effects) * (own / learnt * (spare > 1e-3)) / (noise + 1e-300)
        reach = 1 + error * np.exp(-prior.location[owners, None])
        return [part.astype(np.float32) for part in (squares, spare, reach)]

    return measure


def _others_lean(residuals: Array, peers: Array) -> Array:
    """The sign of the third central moment of everybody else's residuals, at each feature."""
    members = np.equal.outer(np.arange(peers.max() + 1), peers)
    powers = np.nan_to_num(residuals) ** np.arange(4.0)[:, None, None] * ~np.isnan(residuals)
    count, first, second, third = (members @ powers)[:, peers] - powers
    return np.asarray(np.sign(count**2 * third - 3 * count * first * second + 2 * first**3))


def _beyond_skew(outlying: Array, peers: Array) -> Array:
    """How far each one's outliers are their own, from their signed probabilities in a sample."""
    doubt, size = np.ones((len(peers), 1), np.float32), max(outlying.shape[1], 1)
    for group in range(peers.max() + 1):
        own = outlying[peers == group].astype(float) / size
        net, shares = own.sum(axis=1), abs(own).sum(axis=1)
        skew = abs(np.median(net)) * size / (size + _PRIOR_FEATURES) - _USUAL_SHARE / 2
        # Symmetric tails would not move the median by two standard errors.
        if skew > 2.5 * np.sqrt(np.median(np.vecdot(own, own)) / len(own)):
            excess = np.maximum(abs(net - np.median(net)), shares - 2 * np.median(shares))
            excess = np.maximum(excess - 2 * np.sqrt(skew / size), 0)
            doubt[peers == group, 0] = excess**4 / (excess**4 + skew**4)
    return doubt


def _trimmed_skewness(residuals: Array) -> tuple[Array, Array]:
    """The L-skewness of each column that has one, and its variance in a normal sample."""
    counts = (~np.isnan(residuals)).sum(axis=0)
    trimmed = np.ceil(_TRIMMED_SHARE * counts)
    size = np.maximum(counts - 2 * trimmed, 1)
    ranks = (2 * (np.arange(len(residuals))[:, None] - trimmed) + 1) / size - 1
    ordered, is_kept = np.nan_to_num(np.sort(residuals, axis=0)), abs(ranks) < 1
    gaps = (ordered - (ordered * is_kept).sum(axis=0) / size) * is_kept
    second, third = (gaps * ranks).sum(axis=0), 1.5 * (gaps * ranks**2).sum(axis=0)
    # Where the bulk is flat, as with rare events, the extremes are all that there is to estimate.
    skew = np.where(second > 1e-4, third / np.maximum(second, 1e-4), np.sign((ordered**3).sum(0)))
    judged = (size > 3) & ordered.any(axis=0)
    return skew[judged], 0.18 / size[judged]


def _is_skewed(residuals: Array) -> bool:
    """Whether residuals (person, feature) lean to one side, leaving aside the most extreme."""
    skew, error = _trimmed_skewness(residuals)
    wider = error + _SKEW_SPREAD**2
    gaps = skew - np.array([[-_USUAL_SKEW], [_USUAL_SKEW]])
    odds = (skew**2 / error - gaps**2 / wider + np.log(error / wider)) / 2
    # All features lean left, or all right, or each leans its own way or not at all.
    mixed = np.logaddexp(np.logaddexp(*odds), 0) - np.log(3)
    return bool(np.logaddexp.reduce([*odds.sum(axis=1), mixed.sum()]) > np.log(3 * _LEAST_EVIDENCE))


def _outlier_odds(squares: Array, spare: Array, peers: Array) -> tuple[Array, Array]:
    """The log likelihood ratio that each is an outlier, and its expected precision if it is."""
    members = np.equal.outer(np.arange(peers.max() + 1), peers).astype(np.float32)
    squares = abs(squares)
    # Leaving one out takes away its own square, and its pull on all the others' residuals.
    total = (members @ (squares * spare))[peers]
    ratio = squares / np.maximum(total - squares, np.float32(1e-4) * total + np.float32(1e-30))
    df = np.maximum(members @ spare - 1, np.float32(1e-3))
    constant = (gammaln(df / 2 + 0.5) - gammaln(df / 2) - np.log(df * np.pi) / 2)[peers]
    wide = OUTLIER_DF * OUTLIER_SCALE**2 + ratio * (df := df[peers])
    # With two degrees of freedom, the density is scale^2 / wide^1.5.
    odds = 2 * math.log(OUTLIER_SCALE) - 1.5 * np.log(wide)
    odds += (df + 1) / 2 * np.log1p(ratio) - constant
    return np.where(df > OUTLIER_DF, odds, 0), (OUTLIER_DF + 1) / wide
