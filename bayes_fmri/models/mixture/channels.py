"""How much the profiles really say about clusters.

Voxels are correlated, so a profile of thousands of values may hold the evidence of a few dozen.
What is left of the profiles within clusters shows this, and two other things that would otherwise
pass for clusters: domains that vary more than the rest, and strong continuous gradients, such as
a global signal or the size of each subject's response.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.mixture.moves import Target
from bayes_fmri.models.mixture.profiles import Profiles

# A domain with up to twice the usual variance is a noisy member; beyond that it stands alone.
_QUIETEST, _NOISIEST = 0.25, 2.0
# The degrees of freedom that a domain's variance is drawn towards the usual one with.
_PRIOR_DF = 20.0
# Variances and gradients are only told from chance with this many spare domains.
_LEAST_RANK = 6
_MOST_GRADIENTS = 4
_SEPARATION_STEPS = 3.0 ** np.arange(8)


@dataclass(frozen=True)
class Channel:
    """Profiles that count as ``n_effective`` independent draws from one normal distribution.

    Attributes
    ----------
    name : str
    domains : ndarray of shape (n,)
    gram, covariance : ndarray of shape (n, n)
        Observed, and expected within a cluster up to a factor. A typical domain's own variance is 1.
    fixed : ndarray of shape (n, n_fixed)
    n_effective : float
    """

    name: str
    domains: Array
    gram: Array
    covariance: Array
    fixed: Array
    n_effective: float

    @property
    def separations(self) -> Array:
        """The possible ratios of the variance between clusters to a domain's own.

        The least is one that the data could show: with less, every partition would fit as well as
        a single cluster, and could never be ruled out.
        """
        least = max(2 / np.sqrt(self.n_effective), 8 / self.n_effective)
        return np.asarray(least * _SEPARATION_STEPS)


class _Residuals(NamedTuple):
    """A Gram matrix G less some fixed effects, whitened."""

    precision: Array  # P
    product: Array  # P G, scaled so that its non-zero eigenvalues average one
    rank: int
    scale: float


def fit_channels(
    profiles: Profiles, own: Array, shared: Array, labels: Array, find_gradients: bool
) -> list[Channel]:
    """Learn from the residuals about the clusters ``labels`` how to weigh ``profiles``.

    ``own`` holds each domain's variance, and ``shared`` the covariance that other domain types add.
    A gradient is taken out of the profiles and becomes a channel of one value, where only a gap
    between the domains' scores is evidence of clusters.
    """
    gram, typical = profiles.gram, np.median(own)
    own, shared = own / typical, shared / typical
    labels = np.unique(labels[profiles.domains], return_inverse=True)[1]
    clusters, alone = np.eye(labels.max() + 1)[labels], np.bincount(labels)[labels] == 1
    overall = _residuals(gram, shared + np.diag(own), profiles.fixed)
    if overall.rank < 2 or not overall.scale > 0:
        return []
    factors, gradients = np.ones(len(own)), list[Array]()
    if alone.any() and overall.rank >= _LEAST_RANK:
        factors[alone] = _variance_factors(overall, factors, profiles.n_values)[alone]
    n_settled = 0
    while True:
        covariance = shared + np.diag(own * factors)
        within = _residuals(
            gram, covariance, np.column_stack([profiles.fixed, clusters, *gradients])
        )
        if within.rank < _LEAST_RANK or not within.scale > 0 or n_settled == 2:
            break
        if n_settled and find_gradients and len(gradients) < _MOST_GRADIENTS:
            scores = _gradient(within, gram, covariance, profiles.n_values)
            if scores is not None:
                gradients.append(scores)
                n_settled = 0
                continue
        factors = _variance_factors(within, factors, profiles.n_values)
        n_settled += 1
    judged = within if within.rank > 1 and within.scale > 0 else overall
    squares = np.vdot(judged.product, judged.product.T)
    n_effective = _n_effective(squares, judged.rank, profiles.n_values)
    fixed = np.column_stack([profiles.fixed, *gradients])
    main = Channel(profiles.name, profiles.domains, gram, covariance, fixed, n_effective)
    single = replace(main, fixed=profiles.fixed, n_effective=1.0)
    return [main] + [
        replace(single, name=f"{main.name} gradient {number}", gram=np.outer(scores, scores))
        for number, scores in enumerate(gradients, 1)
    ]


def lay_out(
    channels: list[Channel], n_domains: int, concentration: float, max_clusters: int
) -> tuple[Target, list[Array]]:
    """The kernels' view of the posterior, and correlations between domains to start a search from."""
    n_channels = len(channels)
    pairs, ranks = np.zeros((n_domains, n_domains, 2 * n_channels)), np.empty(n_channels)
    similarity, correlations, total = np.zeros((n_domains, n_domains)), [], 0.0
    for index, channel in enumerate(channels):
        precision, product, ranks[index], _ = _residuals(
            channel.gram, channel.covariance, channel.fixed
        )
        squares, cells = (
            product @ precision / ranks[index],
            np.ix_(channel.domains, channel.domains),
        )
        pairs[(*cells, index)], pairs[(*cells, n_channels + index)] = precision, squares
        correlation = np.zeros((n_domains, n_domains))
        if channel.n_effective > 1:
            size = np.sqrt(np.maximum(squares.diagonal(), 1e-12 * squares.max()))
            correlation[cells] = squares / np.outer(size, size)
        else:  # Single values correlate perfectly, so their distances stand in.
            gram = channel.gram
            distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
            correlation[cells] = 1 - distances / distances.mean()
        weight = channel.n_effective / (1 + 1 / channel.separations[0])
        similarity, total = similarity + weight * correlation, total + weight
        correlations.append(correlation)
    target = Target(
        pairs,
        np.array([channel.n_effective for channel in channels], float),
        ranks,
        np.array([c.separations for c in channels]).reshape(n_channels, len(_SEPARATION_STEPS)),
        similarity,
        float(np.log(concentration)),
        int(min(max_clusters, n_domains)),
    )
    return target, [*correlations, similarity / total] if n_channels > 1 else correlations


def _residuals(gram: Array, covariance: Array, fixed: Array) -> _Residuals:
    basis, sizes, _ = np.linalg.svd(fixed, full_matrices=False)
    basis = basis[:, sizes > 1e-8 * sizes[0]]
    is_diagonal = np.count_nonzero(covariance) == len(covariance)
    inverse = np.diag(1 / covariance.diagonal()) if is_diagonal else np.linalg.inv(covariance)
    weighted = inverse @ basis
    fitted = np.linalg.solve(basis.T @ weighted, weighted.T)
    product = inverse.diagonal()[:, None] * gram if is_diagonal else inverse @ gram
    product -= weighted @ (fitted @ gram)
    rank = len(gram) - basis.shape[1]
    scale = np.trace(product) / max(rank, 1)
    if scale <= 1e-10 * np.vdot(inverse.diagonal(), gram.diagonal()) / len(gram):
        scale = 0.0  # Identical domains leave only rounding error.
    return _Residuals(inverse - weighted @ fitted, product / (scale or 1.0), rank, float(scale))


def _n_effective(squares: float, rank: int, most: int) -> float:
    """A lower 90% bound on the number of independent values, from the eigenvalues' spread.

    For a Wishart matrix with n degrees of freedom and ``rank`` eigenvalues that average one,
    ``n * (sum of their squares - rank) / 2`` is about chi-squared.
    """
    df = rank * (rank + 1) / 2 - (rank if rank >= _LEAST_RANK else 1)
    return float(np.clip(2 * chdtri(df, 0.9) / max(squares - rank, 1e-12), 1.0, most))


def _variance_factors(residuals: _Residuals, factors: Array, most: int) -> Array:
    """One step towards each domain's variance, as a multiple of the one expected of it."""
    precision, product, rank, _ = residuals
    expected = precision.diagonal()
    spare = expected > 1e-8 * expected.max()
    observed = (product * precision).sum(axis=1)[spare] / expected[spare]
    if not np.median(observed) > 0:
        return factors
    # Unequal variances spread the eigenvalues too, so judge the precision without them.
    squares = np.vdot(product, product.T) - rank * observed.var()
    n_effective = _n_effective(squares, rank, most)
    wanted = factors[spare] * observed
    wanted = np.maximum(wanted / np.median(wanted), 1e-12) ** (
        n_effective / (n_effective + _PRIOR_DF)
    )
    updated = factors.copy()
    updated[spare] = np.clip(wanted, _QUIETEST, _NOISIEST)
    return updated


def _gradient(residuals: _Residuals, gram: Array, covariance: Array, most: int) -> Array | None:
    """Every domain's score on the leading direction within clusters, if it stands out from chance."""
    precision, product, rank, scale = residuals
    weights = precision[:, product.diagonal().argmax()]
    for _ in range(30):
        weights = product @ weights
        weights /= np.sqrt(weights @ weights) or 1.0
    if not weights.any():
        return None
    image = covariance @ weights
    top = weights @ gram @ weights / (weights @ image) / scale
    rest = max((rank - top) / (rank - 1), 1e-6)
    squares = (np.vdot(product, product.T) - top**2) / rest**2
    edge = (1 + np.sqrt(rank / _n_effective(squares, rank - 1, most))) ** 2  # Marchenko-Pastur
    if top / rest < 1.1 * edge:
        return None
    scores = gram @ weights - rest * scale * image
    return np.asarray((scores - scores.mean()) / scores.std())
