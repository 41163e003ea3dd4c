"""The spatial model on arrays: cell means and a design in, a Gaussian posterior out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks, map_threads
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri._runtime.progress import track
from bayes_fmri.data.graph import Graph
from bayes_fmri.data.parcels import Parcels
from bayes_fmri.models.spatial import learning
from bayes_fmri.models.spatial.basis import (
    FEW_FEATURES,
    Basis,
    make_basis,
    smallest_kappa,
    square_root,
)
from bayes_fmri.models.spatial.learning import Evidence, Hyperprior
from bayes_fmri.models.spatial.noise import Noise, fit_noise, noise_share, normalised
from bayes_fmri.models.spatial.residuals import NoiseBands
from bayes_fmri.models.spatial.spectra import LIMITS, Spectra
from bayes_fmri.models.spatial.strata import Strata, rotate

# Work is cut into pieces of about this many numbers.
_CHUNK = 2**23


@dataclass(frozen=True, eq=False)
class Term:
    """Maps that share a prior; ``design`` (n_cells, n_maps) adds them into the cells."""

    name: str
    design: Array
    population: bool = False


@dataclass(frozen=True, eq=False)
class CellMaps:
    """The data.

    Attributes
    ----------
    means : ndarray of shape (n_cells, n_features)
    counts : ndarray of shape (n_cells,)
    scale : ndarray of shape (n_features,)
        The noise SD of one example.
    residuals : NoiseBands or None
        Of the examples about their cell means.
    freedom : float
        Those residuals' degrees of freedom.
    known_noise : bool
        Whether ``scale`` was given rather than estimated.
    """

    means: Array
    counts: Array
    scale: Array
    residuals: NoiseBands | None = None
    freedom: float = 0.0
    known_noise: bool = False


@dataclass(frozen=True, eq=False)
class FieldPosterior:
    """The posterior of every map, given the learnt strengths.

    Methods take ``weights`` of shape (n_sums, n_effects), which name sums of the effects.

    Attributes
    ----------
    effects : ndarray of shape (n_effects, n_features)
        Posterior means in the data's units, the terms' maps one after the other.
    rotated : ndarray of shape (n_cells, n_features)
        The data, as rotated maps in units of the noise SD.
    """

    structure: Graph | Parcels
    scale: Array
    strata: Strata
    spectra: Spectra
    prior: Hyperprior
    evidence: Evidence
    rotated: Array
    effects: Array
    n_jobs: int | None

    @cached_property
    def basis(self) -> Basis:
        return make_basis(self.structure, self.scale, self.n_jobs)

    def covariance(self, weights: Array, eigenvalues: Array, full: bool = True) -> Array:
        """The sums' covariance, or only their variances, at each eigenvalue in noise units."""
        largest = max(map(len, self.strata.blocks), default=0)
        size = _CHUNK // (largest**2 + len(weights) * len(self.rotated))
        parts = (self.spectra(eigenvalues[part]) for part in blocks(len(eigenvalues), size))
        return np.concatenate(list(self.strata.posterior_covariances(weights, parts, full)))

    @cached_property
    def mean_covariance(self) -> Array:
        """Covariance of the effects at one feature, in noise units, averaged over features."""
        spectra = self.spectra
        return self.strata.mean_covariance(spectra.shares, *spectra(spectra.eigenvalues))

    def sd(self, weights: Array) -> Array:
        """Posterior SDs (n_sums, n_features). Sums that the design treats alike share the work."""
        profiles = self.covariance(
            weights, np.array([0, 0.01, 0.1, 1]) * self.spectra.noise.bound, False
        )
        key = np.log(np.maximum(profiles, 1e-300)).round(6)
        _, first, group = np.unique(key, axis=1, return_index=True, return_inverse=True)
        variances = self.basis.diagonal(lambda at: self.covariance(weights[first], at, False))
        return np.asarray(self.scale * np.sqrt(np.maximum(variances, 0)))[group.ravel()]

    def given(
        self, means: Array, counts: Array, terms: list[Term], marker: Array
    ) -> "FieldPosterior":
        """The posterior from other cells, in single precision, with the strengths unchanged."""
        rotation, strata = rotate([term.design for term in terms], counts, marker)
        # The first term is what all cells share, and may be a baseline too large for few digits.
        shared = self.effects[0]
        rotated = rotation @ (means - terms[0].design * shared) / self.scale
        effects = posterior_means(self.basis, strata, self.spectra, rotated.astype(np.float32))
        effects *= self.scale
        effects[0] += shared
        posterior = replace(self, strata=strata, rotated=rotated, effects=effects)
        vars(posterior)["basis"] = self.basis
        return posterior

    def alone(self, features: Array) -> "FieldPosterior":
        """The priors on the graph of ``features``. Its data and noise are left as they are."""
        if np.array_equal(features, np.arange(len(self.scale))):
            return self
        part = replace(
            self, structure=self.structure.subgraph(features), scale=self.scale[features]
        )
        shares = part.basis.counts / len(features)
        spectra = replace(self.spectra, eigenvalues=part.basis.eigenvalues, shares=shares)
        return replace(part, spectra=spectra)

    def noise_root(self, features: Array) -> Array:
        """Cholesky factor of one example's noise covariance at ``features``, in noise units."""
        return self.root(features, self.spectra.noise)

    def root(self, features: Array, variance: Callable[[Array], Array]) -> Array:
        """The same for a field that has ``variance`` at each eigenvalue."""
        require_memory(
            32 * len(features) ** 2,
            f"The covariance of {len(features):,} features",
            "Choose fewer with features=, or sample without passing the examples.",
        )
        rows = [np.empty((0, len(features)))]
        for part in blocks(len(features), _CHUNK // len(self.scale)):
            impulses = (features[part, None] == np.arange(len(self.scale))).astype(float)
            spread = self.basis.filter(impulses, lambda at: variance(at)[:, None])
            rows.append(spread[:, features])
        # A solver's error must not outweigh the weakest modes of smoothed noise.
        floor = 1e-7 * variance(np.zeros(1)) * np.eye(len(features))
        return np.linalg.cholesky(np.vstack(rows) + floor)

    def draw(
        self, weights: Array, n_draws: int, features: Array, rng: np.random.Generator
    ) -> Array:
        """Independent draws (n_draws, n_sums, n_picked), joint across sums and features."""
        shape = (n_draws, len(weights), len(features))
        require_memory(16 * float(np.prod(shape)), "The draws", "Ask for fewer draws or features.")
        draws = np.empty(shape)
        if not len(features):
            return draws
        if len(features) <= FEW_FEATURES:
            points, vectors = self.basis.restrict(features)
            roots = square_root(self.covariance(weights, points)).astype(np.float32)
            vectors = vectors.reshape(-1, len(features)).astype(np.float32)
            for part in track(blocks(n_draws, _CHUNK // (len(vectors) * len(weights))), "Drawing"):
                count = (part.stop - part.start) * len(vectors) // len(points)
                white = rng.standard_normal((len(points), count, len(weights)), dtype=np.float32)
                mixed = (white @ roots).reshape(len(vectors), -1).T @ vectors
                draws[part] = mixed.reshape(-1, *shape[1:])
        else:
            size = (len(weights), len(self.scale))

            @cache
            def root_at(points: tuple[float, ...]) -> Array:
                return square_root(self.covariance(weights, np.array(points)))

            for part in track(blocks(n_draws, 2 * _CHUNK // (size[0] * size[1])), "Drawing"):
                white = rng.standard_normal((part.stop - part.start, *size), dtype=np.float32)
                draws[part] = self.basis.mix(white, lambda at: root_at(tuple(at)))[..., features]
        draws *= self.scale[features]
        draws += weights @ self.effects[:, features]
        return draws

    def draw_at(self, strengths: Array, rng: np.random.Generator) -> Array:
        """One draw of every effect under other strengths, by a perturbed solve.

        Effects and data are drawn from the prior; the effects are then moved by the posterior mean
        of the difference between the real and the drawn data.
        """
        spectra, strata = self.spectra.at(strengths), self.strata
        columns = np.append(strata.term_of, np.full(len(self.rotated), -1))
        white = rng.standard_normal((len(columns), len(self.scale)))
        drawn = self.basis.filter(
            white, lambda at: np.sqrt(np.column_stack(spectra(at)))[:, columns]
        )
        effects, noise = np.split(drawn, [len(strata.term_of)])
        gap = self.rotated - strata.loadings @ effects - noise
        return np.asarray(
            (effects + posterior_means(self.basis, strata, spectra, gap)) * self.scale
        )


def fit_fields(
    structure: Graph | Parcels,
    cells: CellMaps,
    terms: list[Term],
    marker: Array | float = 0.0,
    n_jobs: int | None = None,
) -> FieldPosterior:
    """Learn the strengths, then solve for every map. List ``terms`` from coarse to fine."""
    basis = make_basis(structure, cells.scale, n_jobs)
    rotation, strata = rotate([term.design for term in terms], cells.counts, marker)
    rotated = rotation @ cells.means
    rotated /= cells.scale
    noise = _learn_noise(structure, basis, cells, strata, rotated)
    blank = Spectra(
        np.zeros((len(terms), LIMITS.shape[1])),
        noise,
        basis.eigenvalues,
        basis.counts / len(structure),
        smallest_kappa(structure),
    )
    # An error at one eigenvalue costs in proportion to the noise there. Unweighted, the many fine
    # modes that smoothing has emptied would decide strengths that matter only at coarse ones.
    weights = noise.colour(basis.eigenvalues)
    evidence = Evidence.of_maps(
        weights * basis.counts, weights[:, None] * basis.power(rotated), strata.leverage
    )
    units = np.array([1 / (np.square(term.design).sum(axis=1).mean() or 1.0) for term in terms])
    population = np.array([term.population for term in terms])
    spectra, prior = learning.learn(blank, evidence, units, population)
    effects = posterior_means(basis, strata, spectra, rotated)
    effects *= cells.scale
    posterior = FieldPosterior(
        structure, cells.scale, strata, spectra, prior, evidence, rotated, effects, n_jobs
    )
    vars(posterior)["basis"] = basis
    return posterior


def _learn_noise(
    structure: Graph | Parcels, basis: Basis, cells: CellMaps, strata: Strata, rotated: Array
) -> Noise:
    """From the residuals or, without any, from the maps that hold only the finest term."""
    if cells.residuals is not None and cells.freedom > 0:
        power, level = cells.residuals.relative_power(cells.scale)
        freedom = cells.freedom
        noise = fit_noise(structure, basis, power / freedom, level / freedom, freedom)
        return normalised(noise, basis)
    finest = rotated[strata.coarsest == strata.coarsest.max()]
    freedom, total = len(finest), float(np.square(finest).mean())
    bands = NoiseBands.of_maps(structure, finest * cells.scale, basis.n_jobs)
    power, level = bands.relative_power(cells.scale)
    power, level = noise_share(power / freedom, level / freedom, total, cells.known_noise)
    noise = fit_noise(structure, basis, power, level, freedom)
    return normalised(noise, basis) if cells.known_noise else noise


def posterior_means(basis: Basis, strata: Strata, spectra: Spectra, rotated: Array) -> Array:
    """Each effect's mean, ``g(L) A' C(L)^-1 x``, for prior variance g and covariance C of x."""
    holds = strata.leverage > 0

    # Both filter one map for each pair of a rotated map and a term that it holds.
    def filter_independent() -> tuple[Array, Array, Array]:
        maps, terms = np.nonzero(holds & strata.independent[:, None])

        def gains(eigenvalues: Array) -> Array:
            prior, noise = spectra(eigenvalues)
            return np.asarray(prior[:, terms] / strata.variances(prior, noise)[:, maps])

        return maps, terms, basis.filter(rotated[maps], gains) if len(maps) else rotated[:0]

    def filter_block(number: int) -> tuple[Array, Array, Array]:
        block = strata.blocks[number]
        maps, terms = np.nonzero(holds[block])

        def gains(eigenvalues: Array) -> Array:
            prior, noise = spectra(eigenvalues)
            precision = strata.block_precision(number, prior, noise)
            return np.asarray(precision[..., maps] * prior[:, None, terms])

        return block[maps], terms, basis.mix(rotated[None, block], gains)[0]

    parts = map_threads(
        lambda number: filter_independent() if number < 0 else filter_block(number),
        range(-1, len(strata.blocks)),
        basis.threads(rotated),
    )
    maps, terms, filtered = (np.concatenate(column) for column in zip(*parts, strict=True))
    del parts
    effects = np.empty((len(strata.term_of), rotated.shape[1]))
    for term, own in enumerate(strata.membership.T > 0):
        effects[own] = strata.loadings[np.ix_(maps[terms == term], own)].T @ filtered[terms == term]
    return effects
