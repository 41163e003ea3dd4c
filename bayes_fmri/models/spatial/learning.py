"""Learning the strengths from the marginal likelihood, with every map integrated out.

A rotated map x with variance c(L) has log density ``-(tr log c(L) + x' c(L)^-1 x) / 2``. Both
parts are sums over a quadrature rule of a few hundred points, so once the maps' power is measured
each step of the search costs the same whatever the number of voxels.
"""

from dataclasses import dataclass

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.spatial.spectra import (
    KAPPA,
    LEVEL_VARIANCE,
    LIMITS,
    ORDER,
    ROUGH,
    ROUGH_BLUR,
    SMOOTH,
    SMOOTH_BLUR,
    Spectra,
)

_MAX_STEPS = 500
# In log-likelihood units; the strengths' own uncertainty corresponds to about 0.5.
_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Evidence:
    """All that the cell means say about the strengths.

    Attributes
    ----------
    counts : ndarray of shape (n_points,)
        Eigenvalues that each quadrature point stands for, times the point's weight.
    power : ndarray of shape (n_points, n_groups)
        The power there of each group of like rotated maps, times the point's weight.
    leverage : ndarray of shape (n_groups, n_terms)
    sizes : ndarray of shape (n_groups,)
    """

    counts: Array
    power: Array
    leverage: Array
    sizes: Array

    @classmethod
    def of_maps(cls, counts: Array, power: Array, leverage: Array) -> "Evidence":
        """Pool the rotated maps that have the same leverage."""
        key = np.round(leverage / np.maximum(leverage.max(axis=0), 1e-300), 9)
        _, first, group = np.unique(key, axis=0, return_index=True, return_inverse=True)
        member = np.eye(len(first))[group.ravel()]
        return cls(counts, power @ member, leverage[first], member.sum(axis=0))

    def variances(self, spectra: Spectra) -> Array:
        terms, noise = spectra(spectra.eigenvalues)
        return np.asarray(terms @ self.leverage.T + noise[:, None])

    def log_likelihood(self, spectra: Spectra) -> float:
        """Up to a constant."""
        variances = self.variances(spectra)
        determinant = self.counts @ np.log(variances) @ self.sizes
        return -float(determinant + (self.power / variances).sum()) / 2

    def score_and_information(self, spectra: Spectra) -> tuple[Array, Array]:
        """The log-likelihood's gradient and Fisher's information, over the flattened strengths."""
        variances, jacobian = self.variances(spectra), spectra.jacobian()
        expected = np.outer(self.counts, self.sizes)
        slope = ((self.power / variances - expected) / variances) @ self.leverage
        curvature = (self.leverage.T * (np.abs(expected) / variances**2)[:, None]) @ self.leverage
        information = np.array(
            [
                own.T @ (pairs[..., None] * jacobian).reshape(len(own), -1)
                for own, pairs in zip(
                    jacobian.swapaxes(0, 1), curvature.swapaxes(0, 1), strict=True
                )
            ]
        )
        return np.einsum("pk,pks->ks", slope, jacobian).ravel() / 2, np.concatenate(information) / 2


@dataclass(frozen=True, eq=False)
class Hyperprior:
    """Independent normal priors on `Spectra.strengths`. An SD of zero fixes a strength."""

    mean: Array
    sd: Array


def learn(
    blank: Spectra, evidence: Evidence, units: Array, population: Array
) -> tuple[Spectra, Hyperprior]:
    """The posterior mode of the strengths, and their prior with the whole numbers fixed.

    Parameters
    ----------
    blank : Spectra
        Everything but the strengths.
    evidence : Evidence
    units : ndarray of shape (n_terms,)
        The variance at which each term's effects are as large as the noise.
    population : ndarray of shape (n_terms,)
        Which terms are population maps, whose levels are vague.
    """
    mean, sd = np.zeros(blank.strengths.shape), np.ones(blank.strengths.shape)
    mean[:, [SMOOTH, ROUGH, LEVEL_VARIANCE]] = np.log(units)[:, None] + [-2, -4, 0]
    sd[:, [SMOOTH, ROUGH, LEVEL_VARIANCE]] = 4, 4, 8
    mean[:, KAPPA], sd[:, KAPPA] = np.log(blank.noise.bound / 12), 3
    mean[:, [ORDER, SMOOTH_BLUR, ROUGH_BLUR]] = 2, 0.4, 0.4
    start = _moment_estimates(blank.at(mean.copy()), evidence)
    vague = 100 * (units / blank.shares[0] + np.exp(start.strengths[:, LEVEL_VARIANCE]))
    mean[population, LEVEL_VARIANCE] = np.log(vague[population])
    sd[population, LEVEL_VARIANCE] = 0.5
    start.strengths[population, LEVEL_VARIANCE] = mean[population, LEVEL_VARIANCE]
    relaxed = maximise(start, evidence, Hyperprior(mean, sd))
    mean[:, ORDER:], sd[:, ORDER:] = np.round(relaxed.strengths[:, ORDER:]), 0
    prior = Hyperprior(mean, sd)
    return maximise(relaxed, evidence, prior), prior


def _moment_estimates(start: Spectra, evidence: Evidence) -> Spectra:
    """Size each term by the rotated maps that hold no coarser one."""
    strengths, noise = start.strengths.copy(), start.noise(start.eigenvalues)
    ratio = (evidence.power[1:] / noise[1:, None]).sum(axis=0) / evidence.sizes
    excess = np.maximum(ratio / (evidence.counts[1:].sum() or 1.0) - 1, 0.1)
    for term, leverage in enumerate(evidence.leverage.T):
        own = (leverage > 0) & ~evidence.leverage[:, :term].any(axis=1)
        if own.any():
            total = evidence.sizes[own] @ leverage[own]
            variance = evidence.sizes[own] @ excess[own] / total
            level = variance + evidence.power[0, own].sum() / total
            strengths[term, [SMOOTH, ROUGH, LEVEL_VARIANCE]] = np.log(
                [0.8 * variance, 0.2 * variance, level]
            )
    return start.at(strengths)


def maximise(spectra: Spectra, evidence: Evidence, prior: Hyperprior) -> Spectra:
    """Fisher scoring with Levenberg's damping, keeping each order between 1 and 3."""
    mean, free = prior.mean.ravel(), prior.sd.ravel() > 0
    precision = np.divide(1, prior.sd.ravel() ** 2, out=np.zeros(len(free)), where=free)
    low, high = np.tile(LIMITS, len(prior.mean))

    def log_posterior(candidate: Spectra) -> float:
        penalty = precision @ (candidate.strengths.ravel() - mean) ** 2 / 2
        return evidence.log_likelihood(candidate) - float(penalty)

    spectra = spectra.at(np.where(free, spectra.strengths.ravel(), mean))
    best, damping = log_posterior(spectra), 1.0
    # Past this, rounding in the log-likelihood's sum hides any gain.
    tolerance = max(_TOLERANCE, 1e-12 * evidence.counts.sum() * evidence.sizes.sum())
    score, information = evidence.score_and_information(spectra)
    correction = np.zeros_like(information)
    for _ in range(_MAX_STEPS):
        vector = spectra.strengths.ravel()
        slope = score - precision * (vector - mean)
        curvature = information + np.diag(precision)
        room = np.where(free, [low - vector, high - vector], 0)
        if slope @ _newton_step(slope, curvature, 0, room) / 2 < tolerance:
            return spectra
        while True:
            step = _newton_step(slope, curvature + correction, damping, room)
            if np.abs(step).max() < 1e-9:
                return spectra
            if np.abs(step).max() <= 3:
                candidate = spectra.at(np.clip(vector + step, low, high))
                gain = log_posterior(candidate) - best
                if gain > 0:
                    break
            damping = 3 * damping + 1e-3
        spectra, best, step = candidate, best + gain, candidate.strengths.ravel() - vector
        damping *= 0.2 if gain > slope @ step / 4 else 2
        previous = score
        score, information = evidence.score_and_information(spectra)
        # What the information misses of the true curvature, by a symmetric rank-one update.
        missed = previous - score - information @ step
        correction *= min(1, abs(step @ missed) / (abs(step @ correction @ step) + 1e-300))
        missed -= correction @ step
        if abs(missed @ step) > 1e-3 * np.linalg.norm(missed) * np.linalg.norm(step):
            correction += np.outer(missed, missed) / (missed @ step)
    raise RuntimeError(
        f"The spatial strengths did not converge in {_MAX_STEPS} steps. Check that the columns of "
        "X are in the graph's order and that no few values dwarf the rest."
    )


def _newton_step(slope: Array, curvature: Array, damping: float, room: Array) -> Array:
    """A damped uphill step that leaves alone the strengths that it would push past a limit."""
    moving = np.where(slope > 0, room[1], room[0]) != 0
    while True:
        values, axes = np.linalg.eigh(curvature[moving][:, moving])
        step = np.zeros(len(slope))
        step[moving] = axes @ (slope[moving] @ axes / (np.abs(values) + damping + 1e-3))
        blocked = moving & (np.where(step > 0, room[1], room[0]) == 0)
        if not blocked.any():
            return step
        moving &= ~blocked
