"""Numerical integration over each feature's variance ratios.

With the means and the noise variance integrated out, one log ratio per component is left. Its
posterior is integrated on lattice nodes from a Student-t that is moved and stretched to fit
the feature, with importance weights. Given a node, the noise is inverse chi-squared and the
means are normal, so draws are independent.

A contrast depends on the ratios chiefly through its own variance. So it needs nodes only on the
line through the mode along which that variance grows fastest, however many ratios there are.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri._runtime.kernels import REORDER, blocks, kernel
from bayes_fmri.models.hierarchy.design import Pattern
from bayes_fmri.models.hierarchy.elimination import (
    Normal,
    assemble,
    eliminate,
    factorize,
    log_evidence,
    precisions,
)
from bayes_fmri.models.hierarchy.modes import HIGHEST, LOWEST, Search, climb, log_prior, score
from bayes_fmri.models.hierarchy.prior import Prior
from bayes_fmri.models.hierarchy.propriety import check_proper, spare_levels
from bayes_fmri.models.hierarchy.protocols import ContrastMoments
from bayes_fmri.models.hierarchy.system import System

_PROPOSAL_DF = 4
# Features integrated together: few enough that a small job still spreads over the cores.
_BLOCK = 64
_NUDGE = 0.05
#: The prior SD of a log ratio that the data cannot tell. It is below that of any that is learnt.
SPLIT_SPREAD = 0.3
# A contrast with this many noise variances rests on the vague prior alone.
_UNSEEN_VARIANCE = 1e8


class Nodes(NamedTuple):
    """A quadrature rule for a block of features, and the conditional posterior at its nodes."""

    log_ratios: Array  # (n_nodes, n_components, width)
    weights: Array  # (n_nodes, width), summing to one
    noise: Array  # (n_nodes, width) scale of the noise variance
    df: Array  # (width,) its degrees of freedom; infinite if the noise is known
    mean: Array  # (n_nodes, width, n_rows) of the contrast
    variance: Array  # (n_nodes, width, n_rows, n_rows) of the contrast, in units of the noise


class Quadrature:
    """Integrates the features of a system, a block at a time."""

    def __init__(self, system: System, n_nodes: int = 0) -> None:
        check_proper(system)
        self.system, prior = system, system.prior
        self.is_settled = is_settled(prior)
        size = len(prior.location)
        # Flat in tau is, in the log ratio x, exp(x / 2) and one more power of sigma.
        is_ratio = ~system.design.is_correlation
        lost = prior.flat_power * is_ratio.sum() * prior.varying
        self.equations = system.equations._replace(noise_df=system.equations.noise_df - lost)
        slope = prior.flat_power / 2 * is_ratio
        self.search = Search(prior.location, prior.spread**-2, slope, 1e-2, 100, prior.tail_df)
        n_trials = 0 if prior.is_narrow else 2 if prior.flat_power or size > 2 else 1
        rounds = [max(64, 16 << min(size, 5))] * n_trials + [n_nodes]
        self.rounds = [_standard_nodes(size, count) for count in rounds if n_nodes]

    def line(self, features: slice, contrast: Array) -> Nodes:
        """The rule for a contrast, which is rows of weights on all the coefficients."""
        search, prior = self.search, self.system.prior
        pattern, fixed = self.system.pattern, prior.fixed_precision[features]
        normal = assemble(pattern, self.equations, features.start, features.stop)
        if self.is_settled:
            centre = np.zeros((1, 1, len(fixed))) + prior.location[:, None]
            _, noise, mean, variance = _evaluate(pattern, normal, centre, fixed, contrast)
            return Nodes(centre, np.ones(noise.shape), noise, normal.df, mean, variance)
        mode = climb(pattern, normal, search, fixed, prior.shared_precision)[0]
        near = mode + _NUDGE * np.eye(len(mode) + 1, len(mode), -1)[:, :, None]
        _, noise, mean, variance = _evaluate(pattern, normal, near, fixed, contrast)
        gradients = np.array([score(pattern, normal, precisions(at, fixed))[1] for at in near])
        gradients += _log_priors(search, near)[1]
        bend = np.nan_to_num(gradients[0] - gradients[1:]).T / _NUDGE
        curvatures, axes = np.linalg.eigh((bend + bend.transpose(0, 2, 1)) / 2)
        covariance = (axes / np.clip(curvatures, 0.1, 1e6)[:, None]) @ axes.transpose(0, 2, 1)
        if len(contrast) == 1:
            log_det = np.log(variance[..., 0, 0])
        else:  # The ridge lets rows depend on each other.
            ridge = 1e-6 * variance * np.eye(len(contrast))
            log_det = np.linalg.slogdet(variance + ridge)[1]
        logs = np.log(noise) + log_det / len(contrast)
        rise = np.nan_to_num(logs[1:] - logs[0]).T[:, :, None] + 1e-12
        direction = covariance @ rise
        direction /= np.sqrt((direction * rise).sum(axis=1, keepdims=True))
        # To first order, the other directions move the contrast's mean and not its variance.
        moves = (mean[1:] - mean[0]).transpose(1, 2, 0) / _NUDGE
        across = (
            moves
            @ (covariance - direction * direction.transpose(0, 2, 1))
            @ moves.transpose(0, 2, 1)
        )
        # The trapezoid rule in u, at sinh(u) posterior SDs from the mode.
        grid = np.linspace(-3.6, 3.6, 61) if prior.flat_power else np.linspace(-2.45, 3.15, 17)
        unbounded = mode + np.sinh(grid)[:, None, None] * direction[:, :, 0].T
        log_ratios = np.ascontiguousarray(np.clip(unbounded, LOWEST, HIGHEST))
        log_weights, noise, mean, variance = _evaluate(pattern, normal, log_ratios, fixed, contrast)
        log_weights += (
            _log_priors(search, np.ascontiguousarray(unbounded))[0] + np.log(np.cosh(grid))[:, None]
        )
        variance += across / noise[:, :, None, None]
        return Nodes(
            log_ratios, _normalized(log_weights, unbounded), noise, normal.df, mean, variance
        )

    def nodes(self, features: slice, contrast: Array | None = None) -> Nodes:
        """The lattice rule, which covers every direction."""
        search, prior = self.search, self.system.prior
        contrast = (
            np.empty((0, len(self.system.pattern.components))) if contrast is None else contrast
        )
        pattern, fixed = self.system.pattern, prior.fixed_precision[features]
        normal = assemble(pattern, self.equations, features.start, features.stop)
        centre, covariance, _ = climb(pattern, normal, search, fixed, prior.shared_precision)
        # The last round is repeated, better placed, while some feature rests on few nodes.
        for number, (standard, log_density) in enumerate(self.rounds + self.rounds[-1:] * 3, 1):
            variances, directions = np.linalg.eigh(covariance)
            root = directions * np.sqrt(np.clip(variances, 1e-6, 25.0))[:, None]
            # The symmetric root: where variances tie, rounding would otherwise turn the lattice.
            root = root @ directions.transpose(0, 2, 1)
            unbounded = centre + np.tensordot(standard, root.T, 1)
            log_ratios = np.ascontiguousarray(np.clip(unbounded, LOWEST, HIGHEST))
            log_weights, noise, mean, variance = _evaluate(
                pattern, normal, log_ratios, fixed, contrast
            )
            # A constant feature has no evidence, so under a flat prior it gets a normal stand-in.
            stand_in = (unbounded**2).sum(axis=1) * ~prior.varying[features] * prior.flat_power / 2
            log_weights += _log_priors(search, np.ascontiguousarray(unbounded))[0] - stand_in
            log_weights -= log_density[:, None]
            weights = _normalized(log_weights, unbounded)
            # A node that far outweighs the next few would draw the next round to itself.
            capped = np.minimum(weights, 10 * np.sort(weights, axis=0)[-4:][0] + 1e-300)
            capped /= capped.sum(axis=0)
            centre = np.einsum("nf,nif->if", capped, log_ratios)
            gap = log_ratios - centre
            fitted = np.einsum("nif,njf->fij", capped[:, None] * gap, gap)
            covariance = 0.9 * fitted + 0.1 * (root @ root.transpose(0, 2, 1))
            effective = 1 / (weights**2).sum(axis=0)[prior.varying[features]]
            if number >= len(self.rounds) and (effective >= min(len(weights), 320) / 10).all():
                break
        else:
            warnings.warn(
                "Numerical integration over the variances rests on few nodes for some features. "
                "Check them with sample(sampler='nutpie').",
                ConvergenceWarning,
                stacklevel=2,
            )
        return Nodes(log_ratios, weights, noise, normal.df, mean, variance)


def integrate_contrast(
    system: System, weights: Array, threshold: float, n_jobs: int | None
) -> ContrastMoments:
    """The posterior of a contrast: per feature, a mixture of Student-ts.

    ``weights`` is for the class means and slopes or, as one row, for all the coefficients.
    """
    contrast = system.fixed_weights(weights[None]) if weights.ndim == 1 else weights
    return integrate_each(system, contrast, np.array([threshold]), n_jobs)[0]


def integrate_each(
    system: System, contrast: Array, thresholds: Array, n_jobs: int | None
) -> list[ContrastMoments]:
    """The same for each row of weights on the coefficients, on nodes that they share.

    Their variances must depend on the ratios alike, and a feature that lacks one lacks all.
    """
    prior, rule, thresholds = system.prior, _contrast_rule(system), thresholds[:, None]
    baseline, unseen = _baseline(system, contrast).T, _unseen(system, contrast)
    moments = np.empty((4, *baseline.shape))

    @np.errstate(all="ignore")
    def integrate(block: slice) -> None:
        nodes = rule(block, contrast)
        # Axes: node, row, feature.
        means, weights = nodes.mean.mT + baseline[:, block], nodes.weights[:, None]
        squared_scale = nodes.variance.diagonal(axis1=2, axis2=3).mT * nodes.noise[:, None]
        mean, inflation = (weights * means).sum(axis=0), 1 / np.maximum(1 - 2 / nodes.df, 0)
        second = weights * (squared_scale * np.minimum(inflation, 1e300) + (means - mean) ** 2)
        t = (means - thresholds) / np.sqrt(squared_scale)
        tail = _tail(np.abs(t), nodes.df)
        above = (weights * np.where(t > 0, 1 - tail, tail)).sum(axis=0)
        below = (weights * np.where(t > 0, tail, 1 - tail)).sum(axis=0)
        sd = np.where(np.isinf(inflation), np.inf, np.sqrt(second.sum(axis=0)))
        moments[..., block] = mean, sd, above, below
        unseen[block] |= _rests_on_prior(system, contrast, nodes) & prior.varying[block]

    system.map_features(integrate, 16 * len(contrast), n_jobs)
    if prior.flat_power:
        for spare in spare_levels(system).values():
            moments[1][:, spare <= prior.flat_power + 2] = np.inf
    constant = baseline[:, ~prior.varying]
    sides = constant > thresholds, constant <= thresholds
    moments[..., ~prior.varying] = constant, 0 * constant, *sides
    return [ContrastMoments(*own) for own in np.where(unseen, np.nan, moments).swapaxes(0, 1)]


def integrate_joint(system: System, contrast: Array, n_jobs: int | None) -> tuple[Array, Array]:
    """For rows of weights on the coefficients: F, and the posterior mass beyond zero's contour."""
    rule, baseline = _contrast_rule(system), _baseline(system, contrast)
    out, unseen = np.empty((2, len(baseline))), _unseen(system, contrast) | ~system.prior.varying

    @np.errstate(all="ignore")
    def integrate(block: slice) -> None:
        nodes = rule(block, contrast)
        means = nodes.mean + baseline[block]
        unseen[block] |= _rests_on_prior(system, contrast, nodes)
        nodes.variance[:, unseen[block]] = np.eye(len(contrast))  # Theirs may be singular.
        distance = np.vecdot(means, np.linalg.solve(nodes.variance, means[..., None])[..., 0])
        ratio = distance / (len(contrast) * nodes.noise)
        tail = special.fdtrc(len(contrast), np.minimum(nodes.df, 1e6), ratio)
        out[:, block] = (nodes.weights * [ratio, tail]).sum(axis=1)

    system.map_features(integrate, 16, n_jobs)
    out[:, unseen] = np.nan
    return out[0], out[1]


def is_settled(prior: Prior) -> bool:
    """Whether no ratio is left to learn: any that there is only splits a variance in two."""
    return not len(prior.spread) or (prior.is_learnt and bool((prior.spread <= SPLIT_SPREAD).all()))


def _contrast_rule(system: System) -> Callable[[slice, Array], Nodes]:
    """The line, unless there are so few features that the prior is wide and the lattice cheap."""
    size = len(system.prior.location)
    if 2 <= size <= 4 and system.statistics.n_features <= _BLOCK:
        return Quadrature(system, 1024).nodes
    return Quadrature(system).line


def _on_classes(system: System, contrast: Array) -> Array:
    return contrast[:, -system.design.n_fixed :][:, : system.design.n_conditions]


def _baseline(system: System, contrast: Array) -> Array:
    """The contrast of the prior means, which the kernels leave out; (n_features, n_rows)."""
    return np.outer(system.prior.centre, _on_classes(system, contrast).sum(axis=1))


def _unseen(system: System, contrast: Array) -> Array:
    """The features that lack one of the contrast's classes, or have nothing to show their noise."""
    prior, statistics = system.prior, system.statistics
    lone = statistics.pooled.count <= np.maximum(prior.used_df, 1) * np.isfinite(prior.noise_df)
    used = _on_classes(system, contrast).any(axis=0)
    return np.asarray(lone | ~statistics.counts.any(axis=0)[used].all(axis=0))


def _rests_on_prior(system: System, contrast: Array, nodes: Nodes) -> Array:
    """The features of a block whose missing values leave some row of the contrast undetermined."""
    least = nodes.variance.diagonal(axis1=2, axis2=3).min(axis=0)
    is_vague = (least > _UNSEEN_VARIANCE * np.sum(contrast**2, axis=1)).any(axis=1)
    return np.asarray(is_vague & (system.statistics.counts.shape[2] > 1))


def _normalized(log_weights: Array, unbounded: Array) -> Array:
    log_weights[(unbounded > HIGHEST + 1e-6).any(axis=1)] = -1e300
    weights = np.exp(log_weights - log_weights.max(axis=0))
    return np.asarray(weights / weights.sum(axis=0))


def feature_blocks(n_features: int) -> list[slice]:
    """An even number of equal blocks, whatever the thread count, so that seeds give one result."""
    n_blocks = 2 * -(-n_features // (2 * _BLOCK))
    return blocks(n_features, max(-(-n_features // n_blocks), 16))


def _tail(t: Array, df: Array) -> Array:
    """P(T > t). Wallace's (1959) normal form is far quicker, and within 1% from 30 df on."""
    if df.min() < 30:
        return np.asarray(special.stdtr(np.minimum(df, 1e12), -t))
    df = np.minimum(df, 1e12)
    squares = df * np.log1p(t * t / df)
    correction = 2 * np.sqrt(-np.expm1(-((0.184 * (8 * df + 3)) ** 2) / (df * squares + 1e-100)))
    return np.asarray(special.ndtr(-np.sqrt(squares) * (1 - correction / (8 * df + 3))))


@cache
def _standard_nodes(size: int, count: int) -> tuple[Array, Array]:
    """A Korobov lattice through the Student-t quantile function, and its log density.

    The weighted integrand vanishes at the cube's faces, so it is smooth and periodic, and a
    lattice is then far more accurate than Sobol points.
    """
    if size == 0:
        return np.empty((1, 0)), np.zeros(1)

    def lattice(generator: int) -> Array:
        steps = [pow(int(generator), power, count) for power in range(size)]
        return np.asarray(np.outer(np.arange(count), steps) % count / count)

    def worst_error(generator: int) -> float:
        points = lattice(generator)
        return float(np.prod(1 + 6 * (points**2 - points + 1 / 6), axis=1).mean())

    best = min(evenly(np.arange(1, count // 2, 2), 61 if size > 1 else 1), key=worst_error)
    nodes = special.stdtrit(_PROPOSAL_DF, lattice(best) + 0.5 / count)
    return nodes, -(_PROPOSAL_DF + 1) / 2 * np.log1p(nodes**2 / _PROPOSAL_DF).sum(axis=1)


@kernel()
def _log_priors(search: Search, points: Array) -> tuple[Array, Array]:
    """The log prior at points (n_points, n_parameters, width), and its gradient."""
    density, gradient = np.zeros((len(points), points.shape[2])), np.empty(points.shape)
    for point in range(len(points)):
        for i in range(points.shape[1]):
            for f in range(points.shape[2]):
                own, gradient[point, i, f] = log_prior(search, i, points[point, i, f])
                density[point, f] += own
    return density, gradient


@kernel(fastmath=REORDER)
def _evaluate(
    pattern: Pattern, normal: Normal, log_ratios: Array, fixed_precision: Array, contrast: Array
) -> tuple[Array, Array, Array, Array]:
    """At each node: the log evidence, the noise, and the contrast's mean and relative variance."""
    width, (n_rows, size) = len(fixed_precision), contrast.shape
    first = size
    for row in range(n_rows):
        for column in range(size):
            first = min(first, column) if contrast[row, column] else first
    evidences, noises = np.empty((len(log_ratios), width)), np.empty((len(log_ratios), width))
    mean = np.zeros((len(log_ratios), width, n_rows))
    variance = np.zeros((len(log_ratios), width, n_rows, n_rows))
    whitened = np.empty((n_rows, size - first, width))
    for node in range(len(log_ratios)):
        precision = precisions(log_ratios[node], fixed_precision)
        factor, log_det = factorize(pattern, normal.matrix, precision)
        scaled, residual = eliminate(pattern, factor, normal)
        evidence, noise = log_evidence(normal, log_det, residual)
        for f in range(width):
            evidences[node, f], noises[node, f] = evidence[f], noise[f]
        for row in range(n_rows):  # Solve L z = contrast.
            z = whitened[row]
            for i in range(size - first):
                for f in range(width):
                    z[i, f] = contrast[row, first + i]
            for i in range(size - first):
                diagonal = pattern.starts[first + i]
                for entry in range(diagonal + 1, pattern.starts[first + i + 1]):
                    j = pattern.rows[entry] - first
                    for f in range(width):
                        z[j, f] -= factor[entry, f] * z[i, f]
                for f in range(width):
                    mean[node, f, row] += z[i, f] * scaled[first + i, f]
                for other in range(row + 1):
                    for f in range(width):
                        product = z[i, f] * whitened[other, i, f] * factor[diagonal, f]
                        variance[node, f, row, other] += product
                        variance[node, f, other, row] = variance[node, f, row, other]
    return evidences, noises, mean, variance
