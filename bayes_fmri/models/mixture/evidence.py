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
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.models.mixture.moves import PartitionPosterior
from bayes_fmri.models.mixture.profiles import Profiles
from bayes_fmri.models.mixture.residuals import DomainCovariance, Residuals

# A domain with up to twice the usual variance is a noisy member; beyond that it stands alone.
_QUIETEST, _NOISIEST = 0.25, 2.0
# The degrees of freedom that a domain's variance is drawn towards the usual one with.
_PRIOR_DF = 20.0
# Within clusters, variances and gradients are only told from chance with this many spare domains.
_LEAST_RANK = 6
_MOST_GRADIENTS = 8
# Slicing a normal distribution in two leaves 36% of its variance within, and in four 12%.
_WITHIN_SHARE = 0.08
# The faintest clusters lie a quarter as far from their centre as their members do from them.
_FAINTEST, _SEPARATION_STEPS = 1 / 16, 4.0 ** np.arange(8)


class Source(NamedTuple):
    """What a fit keeps of ``WeightedProfiles``."""

    name: str
    n_effective: float
    is_gradient: bool


@dataclass(frozen=True)
class WeightedProfiles:
    """Profiles that count as ``n_effective`` independent draws from one normal distribution.

    Attributes
    ----------
    name : str
    domains : ndarray of shape (n,)
    gram : ndarray of shape (n, n)
    covariance : DomainCovariance
        What is expected of ``gram`` within a cluster, up to a factor. A typical own variance is 1.
    fixed : ndarray of shape (n, n_fixed)
    n_effective : float
    is_gradient : bool
        True where each domain has one value, its score on a gradient.
    """

    name: str
    domains: Array
    gram: Array
    covariance: DomainCovariance
    fixed: Array
    n_effective: float
    is_gradient: bool = False

    @property
    def separations(self) -> Array:
        """The possible ratios of the variance between clusters to a domain's own.

        The least is fixed, unless many values could show a smaller one. So where the data are too
        few to rule out faint clusters, pairs are not rated as surely together.
        """
        least = max(min(_FAINTEST, 2 / np.sqrt(self.n_effective)), 1 / self.n_effective)
        return np.asarray(least * _SEPARATION_STEPS)

    @property
    def clear_separations(self) -> Array:
        """Those that the data could show. A search with fainter ones would find them in noise."""
        least = max(2 / np.sqrt(self.n_effective), 8 / self.n_effective)
        return np.asarray(least * _SEPARATION_STEPS)


def fit_sources(
    profiles: Profiles, expected: DomainCovariance, labels: Array, gradients: list[Array] | None
) -> list[WeightedProfiles]:
    """Learn from the residuals about the clusters ``labels`` how to weigh ``profiles``.

    A gradient is taken out of the profiles and becomes a source of one value, where only a gap
    between the domains' scores is evidence of clusters. New ones are appended to ``gradients``.
    """
    gram, typical, most = profiles.gram, np.median(expected.own), profiles.n_values
    own, shared = expected.own / typical, expected.shared / np.sqrt(typical)
    labels = np.unique(labels[profiles.domains], return_inverse=True)[1]
    clusters, alone = np.eye(labels.max() + 1)[labels], np.bincount(labels)[labels] == 1
    factors, found = np.ones(len(own)), [] if gradients is None else gradients

    def residuals(*columns: Array) -> Residuals:
        fixed = np.column_stack([profiles.fixed, *found, *columns])
        return Residuals.of(gram, DomainCovariance(own * factors, shared), fixed)

    overall = residuals()
    if overall.rank < 2 or not overall.scale > 0:
        return []
    room = 0 if gradients is None else min(_MOST_GRADIENTS - len(found), overall.rank - 1)
    if alone.any() and overall.rank >= _LEAST_RANK:
        factors[alone] = _variance_factors(overall, factors, most)[alone]
    within, n_settled = residuals(clusters) if labels.any() else overall, 0
    while within.rank >= _LEAST_RANK and within.scale > 0 and n_settled < 2:
        scores = _gradient(within, gram, most) if n_settled and room > 0 else None
        if scores is None:
            factors, n_settled = _variance_factors(within, factors, most), n_settled + 1
        else:
            found.append(scores)
            room, n_settled = room - 1, 0
        within = residuals(clusters)
    if labels.any() and within.scale > 0:
        sliced = _sliced_gradients(residuals(), within, gram, clusters, most)
        if sliced:
            found += sliced[: max(room, 0)]
            within = residuals(clusters) if len(sliced) <= room else residuals()
    judged = within if within.rank > 1 and within.scale > 0 else overall
    n_effective = _n_effective(judged.squares, judged.rank, most)
    fixed = np.column_stack([profiles.fixed, *found])
    main = WeightedProfiles(
        profiles.name, profiles.domains, gram, within.covariance, fixed, n_effective
    )
    single = replace(main, fixed=profiles.fixed, n_effective=1.0, is_gradient=True)
    # Gains may be log-normal, so only a gap between their logarithms speaks for clusters.
    logs = [_standardized(np.log(profiles.gains))] if np.ptp(profiles.gains) > 1e-9 else []
    ones = np.ones(len(own))
    even = replace(single, covariance=DomainCovariance.diagonal(ones), fixed=ones[:, None])
    return [
        main,
        *(replace(even, gram=np.outer(scores, scores)) for scores in logs),
        *(replace(single, gram=np.outer(scores, scores)) for scores in found),
    ]


def within_variance(profiles: Profiles, labels: Array) -> float:
    """What the clusters and gains leave of a value, in the undivided profiles' units."""
    own = labels[profiles.domains]
    fixed = np.column_stack([profiles.fixed, own[:, None] == np.unique(own)])
    return Residuals.of(profiles.gram, DomainCovariance.diagonal(profiles.gains**-2), fixed).scale


def drop_repeats(sources: list[WeightedProfiles], n_domains: int) -> list[WeightedProfiles]:
    """Count a gradient once, though it shows in both baselines and patterns, as a gain does."""
    kept, seen = [], np.ones((n_domains, 1))
    for source in sources:
        if source.is_gradient:
            scores = np.zeros(n_domains)
            scores[source.domains] = source.gram[source.gram.diagonal().argmax()]
            new = scores - seen @ np.linalg.lstsq(seen, scores)[0]
            if new @ new < 0.2 * scores @ scores:
                continue
            seen = np.c_[seen, scores]
        kept.append(source)
    return kept


def lay_out(
    sources: list[WeightedProfiles], n_domains: int, concentration: float, max_clusters: int
) -> tuple[PartitionPosterior, list[tuple[Array, int]]]:
    """The kernels' view of the posterior, and correlations to start a search from."""
    n_sources = len(sources)
    require_memory(
        8 * (3 * n_sources + 6) * n_domains**2,
        f"Clustering {n_domains:,} domains",
        "Make the site or study the domain, or use HierarchicalGNB.",
    )
    pairs, ranks = np.empty((n_domains, n_domains, 2 * n_sources)), np.empty(n_sources)
    similarity, correlations, total = np.zeros((n_domains, n_domains)), [], 0.0

    def among_all(matrix: Array, domains: Array) -> Array:
        if len(domains) == n_domains:
            return matrix
        wider = np.zeros((n_domains, n_domains))
        wider[np.ix_(domains, domains)] = matrix
        return wider

    for index, source in enumerate(sources):
        residuals = Residuals.of(source.gram, source.covariance, source.fixed)
        squares, ranks[index] = residuals.sandwich(), residuals.rank
        squares /= residuals.rank
        pairs[..., index] = among_all(residuals.precision(), source.domains)
        pairs[..., n_sources + index] = among_all(squares, source.domains)
        if source.n_effective > 1:
            sizes = squares.diagonal()
            scale = np.maximum(sizes, 1e-12 * sizes.max()) ** -0.5
            squares *= scale
            squares *= scale[:, None]
            correlation = among_all(squares, source.domains)
        else:  # Single values correlate perfectly, so their distances stand in.
            gram = source.gram
            distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
            correlation = among_all(1 - distances / distances.mean(), source.domains)
        weight = source.n_effective / (1 + 1 / source.clear_separations[0])
        similarity += weight * correlation
        total += weight
        correlations.append((correlation, n_domains if source.n_effective > 1 else 4))
    target = PartitionPosterior(
        pairs,
        np.array([source.n_effective for source in sources], float),
        ranks,
        np.array([c.separations for c in sources]).reshape(n_sources, len(_SEPARATION_STEPS)),
        similarity,
        float(np.log(concentration)),
        int(min(max_clusters, n_domains)),
    )
    if n_sources > 1:
        correlations.append((similarity / total, n_domains))
    return target, correlations


def _n_effective(squares: float, rank: int, most: int) -> float:
    """A lower 90% bound on the number of independent values, from the eigenvalues' spread.

    For a Wishart matrix with n degrees of freedom and ``rank`` eigenvalues that average one,
    ``n * (sum of their squares - rank) / 2`` is about chi-squared.
    """
    df = rank * (rank + 1) / 2 - (rank if rank >= _LEAST_RANK else 1)
    return float(np.clip(2 * chdtri(df, 0.9) / max(squares - rank, 1e-12), 1.0, most))


def _variance_factors(residuals: Residuals, factors: Array, most: int) -> Array:
    """One step towards each domain's variance, as a multiple of the one expected of it."""
    (expected, observed), rank = residuals.diagonals(), residuals.rank
    spare = expected > 1e-8 * expected.max()
    observed = observed[spare] / expected[spare]
    if not np.median(observed) > 0:
        return factors
    # Unequal variances spread the eigenvalues too, so judge the precision without them.
    squares = residuals.squares - rank * observed.var()
    n_effective = _n_effective(squares, rank, most)
    wanted = factors[spare] * observed
    wanted = np.maximum(wanted / np.median(wanted), 1e-12) ** (
        n_effective / (n_effective + _PRIOR_DF)
    )
    updated = factors.copy()
    updated[spare] = np.clip(wanted, _QUIETEST, _NOISIEST)
    return updated


def _gradient(residuals: Residuals, gram: Array, most: int) -> Array | None:
    """Scores on the leading direction within clusters, if it stands out from chance."""
    product, rank, scale = residuals.product, residuals.rank, residuals.scale
    weights = residuals.weigh(np.eye(1, len(gram), product.diagonal().argmax())[0])
    for _ in range(30):
        weights = product @ weights
        weights /= np.sqrt(weights @ weights) or 1.0
    if not weights.any():
        return None
    image = residuals.covariance.times(weights)
    top = weights @ gram @ weights / (weights @ image) / scale
    rest = max((rank - top) / (rank - 1), 1e-6)
    squares = (residuals.squares - top**2) / rest**2
    edge = (1 + np.sqrt(rank / _n_effective(squares, rank - 1, most))) ** 2  # Marchenko-Pastur
    if top / rest < 1.1 * edge:
        return None
    scores = gram @ weights - rest * scale * image
    return _standardized(scores)


def _sliced_gradients(
    overall: Residuals, within: Residuals, gram: Array, clusters: Array, most: int
) -> list[Array]:
    """Scores on the directions between clusters that show no clear gap, the strongest first.

    Such clusters may be slices of one cloud that is long in that direction, which a likelihood with
    equal variance in all directions would take for strong evidence.
    """

    def excess(columns: Array) -> Array:
        return np.asarray(gram @ columns - within.scale * within.covariance.times(columns))

    sizes, directions = np.linalg.eigh(clusters.T @ overall.weigh(clusters))
    real = sizes > 1e-8 * np.sum(1 / overall.covariance.own)
    scores = excess(overall.weigh(clusters) @ directions[:, real] / np.sqrt(sizes[real]))
    totals, directions = np.linalg.eigh(scores.T @ overall.weigh(scores))
    n_effective = _n_effective(within.squares, max(within.rank, 2), most)
    by_chance = 6 * overall.rank / n_effective * within.scale**2
    sliced, stronger = [], np.empty((len(gram), 0))
    for total, along in zip(totals[::-1], (scores @ directions).T[::-1], strict=True):
        if total <= by_chance:
            break
        if along @ within.weigh(along) > _WITHIN_SHARE * total:
            # Power steps shed the imprint of the partition, which would look like a gap.
            for _ in range(3):
                along = _standardized(excess(overall.weigh(along)))
                along -= stronger @ (stronger.T @ overall.weigh(along))
            sliced.append(_standardized(along))
        stronger = np.c_[stronger, along / np.sqrt(along @ overall.weigh(along))]
    return sliced


def _standardized(scores: Array) -> Array:
    return np.asarray((scores - scores.mean()) / scores.std())
