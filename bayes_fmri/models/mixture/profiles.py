"""Each domain's profile: how its cell means depart from the population's, in units of the noise.

A profile has two parts, the domain's mean over classes (its baseline) and what is left of each
class (its pattern). Clustering needs only their inner products.

A domain's gain multiplies whatever it shares with others, so the members of a cluster lie along a
ray. The inner products also give each profile's gain, and the profiles divided by it.
"""

from dataclasses import dataclass, replace

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.models.hierarchy.batch import take_features
from bayes_fmri.models.hierarchy.marginal import MarginalFit

# Gains need this many values to be told from clusters, and are kept within this factor.
_FEWEST_VALUES, _LARGEST_GAIN = 20, 4.0


@dataclass(frozen=True)
class Profiles:
    """One part of the profiles of the domains that have it.

    Attributes
    ----------
    name : {"baseline", "pattern"}
    domains : ndarray of shape (n,)
        Positions among all the domains.
    gram : ndarray of shape (n, n)
        Inner products, per value.
    n_values : int
        The length of a profile: an upper bound on the independent values in it.
    noise : ndarray of shape (n,)
        The variance that trial noise gives each value.
    coverage : ndarray of shape (n,)
        The share of the values that a domain has. The rest count as zero, and the profile is
        divided by this share, which keeps its inner products unbiased.
    fixed : ndarray of shape (n, n_fixed)
        Columns whose effects are fitted without any prior: a constant, and covariates.
    along : ndarray of shape (n,)
    size : float
        Each profile's product with the population's own means, and theirs with themselves.
    gains : ndarray of shape (n,)
        What the profiles in ``gram`` were divided by.
    """

    name: str
    domains: Array
    gram: Array
    n_values: int
    noise: Array
    coverage: Array
    fixed: Array
    along: Array
    size: float
    gains: Array

    def less_gains(self) -> "Profiles":
        """Divided by their gains, if there are enough values to tell them."""
        along, size = self.along, self.size
        if self.n_values < _FEWEST_VALUES:
            return self
        # Products with other domains hold none of a domain's own noise.
        shared = (self.gram + (along + size) + along[:, None]) ** 2
        np.fill_diagonal(shared, 0.0)
        if not shared.any(axis=1).all():
            return self
        gains = self.gains
        for _ in range(5):
            gains = np.sqrt(shared @ gains**-2)
            gains = np.clip(gains / np.median(gains), 1 / _LARGEST_GAIN, _LARGEST_GAIN)
        change = 1 / gains - 1
        cross = np.outer(along / gains + size * change / 2, change)
        gram = self.gram / np.outer(gains, gains) + cross + cross.T
        fixed = np.column_stack([self.fixed[:, 0], self.fixed[:, 1:] / gains[:, None]])
        return replace(self, gram=gram, fixed=fixed, gains=gains)


def measure_profiles(fit: MarginalFit) -> list[Profiles]:
    """The baselines and the patterns, from a fit with no clusters."""
    system, statistics = fit.system, fit.statistics
    n_domains, n_conditions, n_features = statistics.means.shape
    n_varying = int(system.prior.varying.sum())
    if not n_varying:
        return []
    scale = system.prior.varying / np.sqrt(system.prior.noise_guess)
    class_means, slopes = np.split(fit.solution.fixed, [n_conditions])
    covariates = system.equations.covariate_means
    grams, along, sizes = np.zeros((2, n_domains, n_domains)), np.zeros((2, n_domains)), np.zeros(2)
    n_present, inverse_counts = np.zeros((2, n_domains)), np.zeros((2, n_domains))
    for block in blocks(n_features, max(2**16 // (n_domains * n_conditions), 256, n_domains // 2)):
        counts = take_features(statistics.counts, block)
        present = counts > 0
        gaps = statistics.means[..., block] - class_means[:, block]
        if len(slopes):
            adjustment = (take_features(covariates, block) * slopes[:, block]).sum(axis=1)
            gaps -= adjustment.reshape(gaps.shape)
        gaps *= scale[block]
        n_classes = present.sum(axis=1)
        divisor = np.maximum(n_classes, 1)
        baseline = np.sum(gaps if present.all() else gaps * present, axis=1) / divisor
        gaps -= baseline[:, None]
        pattern = (gaps if present.all() else gaps * present).reshape(n_domains, -1)
        for gram, values in zip(grams, (baseline, pattern), strict=True):
            gram += values @ values.T
        own = class_means[:, block] * scale[block]
        level, contrast = own.mean(axis=0), (own - own.mean(axis=0)).ravel()
        along += baseline @ level, pattern @ contrast
        sizes += level @ level, contrast @ contrast

        varying = system.prior.varying[block].astype(float)
        varying = varying if counts.shape[2] > 1 else varying.sum(keepdims=True)
        inverse = (present / np.where(present, counts, 1.0)).sum(axis=1) / divisor
        n_present += (n_classes > 0) @ varying, (divisor - 1) @ varying
        inverse_counts += (inverse / divisor) @ varying, (inverse * (divisor - 1)) @ varying

    weights = statistics.cell_counts[:, :, None]
    cell_covariates = covariates.mean(axis=2).reshape(n_domains, n_conditions, len(slopes))
    domain_covariates = (weights * cell_covariates).sum(axis=1) / weights.sum(axis=1).clip(1e-300)
    parts = []
    for part, name in enumerate(("baseline", "pattern")):
        domains = np.flatnonzero(n_present[part])
        n_values = n_varying * (n_conditions - 1 if part else 1)
        coverage = n_present[part, domains] / max(n_values, 1)
        gram = grams[part, domains].take(domains, axis=1)
        gram /= np.outer(coverage * n_values, coverage)
        noise = inverse_counts[part, domains] / n_present[part, domains]
        fixed = np.c_[np.ones(len(domains)), domain_covariates[domains, : 0 if part else None]]
        if len(domains) > 2:
            usual = along[part, domains] / coverage / n_values, sizes[part] / n_values
            ones = np.ones(len(domains))
            parts.append(
                Profiles(name, domains, gram, n_values, noise, coverage, fixed, *usual, ones)
            )
    return parts
