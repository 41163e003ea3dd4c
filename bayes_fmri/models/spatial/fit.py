"""The fit that ``spatial=`` gives a hierarchical estimator, available as its ``spatial_``."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri._runtime.blas import one_blas_thread
from bayes_fmri.data.domains import Label
from bayes_fmri.data.graph import Graph
from bayes_fmri.data.parcels import Parcels
from bayes_fmri.models.hierarchy.batch import Examples
from bayes_fmri.models.hierarchy.contrasts import contrast_rows
from bayes_fmri.models.hierarchy.left_out import Folds
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.marginal_means import FixedTerms
from bayes_fmri.models.hierarchy.protocols import (
    Axes,
    ContrastAbout,
    ContrastMoments,
    Dims,
    Predictive,
)
from bayes_fmri.models.hierarchy.scoring import Scenarios
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.system_fit import SystemFit
from bayes_fmri.models.spatial.adaptive import AdaptiveMap, independent_maps
from bayes_fmri.models.spatial.basis import make_basis
from bayes_fmri.models.spatial.cells import (
    class_marker,
    grid_terms,
    observations,
    residual_variance,
)
from bayes_fmri.models.spatial.deviations import AdaptedEffects
from bayes_fmri.models.spatial.estimates import Estimates, estimate_contrasts
from bayes_fmri.models.spatial.noise import moderate
from bayes_fmri.models.spatial.residuals import NoiseBands
from bayes_fmri.models.spatial.scoring import class_scores
from bayes_fmri.models.spatial.solver import CellMaps, FieldPosterior, Term, fit_fields
from bayes_fmri.models.spatial.spectra import (
    ORDER,
    ROUGH,
    ROUGH_BLUR,
    SAMPLED,
    SMOOTH,
    SMOOTH_BLUR,
)

if TYPE_CHECKING:
    from bayes_fmri.models.spatial.sampling import SpatialPosterior

# With fewer independent domains than this, their residuals say too little of the error's spectrum.
_FEWEST_ERRORS, _SIMULATED_ERRORS = 3, 16


@dataclass(frozen=True, eq=False, repr=False)
class SpatialFit(SystemFit):
    """Maps with spatial priors, fitted to cell statistics.

    Attributes
    ----------
    structure : Graph or Parcels
        What ``spatial=`` was, with learnt parcels filled in.
    system : System
        The statistics and the effects design.
    live : ndarray
        The features that vary. The others keep their constant value and touch no neighbour.
    fields : FieldPosterior
        The posterior of the live features under stationary priors, which decoders and PyMC use.
    adapts : bool
        Whether the estimates come from the adaptive priors, or were saved with ``fields`` alone.
    """

    structure: Graph | Parcels
    system: System
    live: Array
    fields: FieldPosterior
    adapts: bool

    @classmethod
    @one_blas_thread()
    def build(cls, plain: MarginalFit, n_jobs: int | None) -> "SpatialFit":
        """Fit the maps, taking each feature's noise variance from the non-spatial fit."""
        system, bands = plain.system, plain.statistics.bands
        known = bool(np.isinf(system.prior.noise_df).all())
        if system.design.sloped:  # They bear on the population maps, which fit them again.
            kept = [replace(c, block=None) for c in system.design.components if not c.slope]
            noise = system.prior.noise_squares if known else None
            system = System.build(system.statistics, "empirical", noise, kept)
        if not isinstance(bands, NoiseBands):
            raise ValueError("These statistics were summarised without spatial=. Summarise again.")
        structure = bands.structure
        (live,) = np.nonzero(plain.solution.noise > 0)
        if len(live) < 2:
            raise ValueError("spatial= needs at least two features that vary.")
        rows, maps, counts, precision = observations(system, live)
        variance = plain.solution.noise[live]
        within, freedom = residual_variance(system, live)
        if not known:
            unbiased = (
                (within, freedom) if freedom else (variance, len(maps) - system.design.n_fixed)
            )
            variance, _, factor = moderate(variance, *unbiased)
            # Thousands of features would take a bias of 1% for a rough effect.
            variance = variance * factor
        part = structure if len(live) == len(structure) else structure.subgraph(live)
        residuals = replace(bands, structure=part, squares=bands.squares[:, live])
        cells = CellMaps(maps, counts, np.sqrt(variance / precision), residuals, freedom, known)
        fields = fit_fields(
            part, cells, _observed_terms(system, rows), class_marker(system, rows), n_jobs
        )
        return cls(structure, system, live, fields, bands.adapts)

    @one_blas_thread()
    def refit(self, statistics: CellStatistics) -> "SpatialFit":
        """The maps from other statistics on the same grid, with the strengths unchanged.

        They are solved to about three digits, which is enough to score left-out examples.
        """
        system = replace(self.system, statistics=statistics)
        rows, maps, counts, _ = observations(system, self.live)
        fields = self.fields.given(
            maps, counts, _observed_terms(system, rows), class_marker(system, rows)
        )
        return replace(self, system=system, fields=fields)

    def __repr__(self) -> str:
        return f"SpatialFit({self.structure!r})\n{self.strengths.round(3)}"

    @property
    def strengths(self) -> pd.DataFrame:
        """What was learnt about each term's prior.

        ``smooth_sd`` and ``rough_sd`` are the two fields' SDs, in noise SDs. ``kappa`` and
        ``order`` give the smooth field's precision, ``(kappa + L) ** order``, and ``range`` is
        ``sqrt(order / kappa)`` edges, in the graph's units of length. A blurred field has also
        passed through the noise's filter.
        """
        spectra = self.fields.spectra
        learnt = spectra.strengths
        table = {
            "smooth_sd": np.exp(learnt[:, SMOOTH] / 2),
            "rough_sd": np.exp(learnt[:, ROUGH] / 2),
            "order": learnt[:, ORDER].astype(int),
            "kappa": spectra.kappa,
        }
        if isinstance(self.structure, Graph):
            table["range"] = self.structure.spacing * np.sqrt(learnt[:, ORDER] / spectra.kappa)
        table["smooth_blurred"], table["rough_blurred"] = learnt[:, [SMOOTH_BLUR, ROUGH_BLUR]].T > 0
        return pd.DataFrame(table, pd.Index(self.coords["term"], name="term"))

    @property
    def noise_correlation(self) -> float:
        """The learnt correlation of the noise between neighbours: 0 for white noise."""
        spectra = self.fields.spectra
        roughness, noise = np.maximum(spectra.eigenvalues, 0), spectra.noise(spectra.eigenvalues)
        white = (spectra.shares @ roughness) * (spectra.shares @ noise)
        return float(1 - spectra.shares @ (roughness * noise) / white) if white > 1e-9 else 0.0

    def draw(self, contrast: Any = None, draws: int = 100, random_state: Seed = None) -> Array:
        """Whole maps of a contrast, drawn from the posterior; shape (draws, n_features).

        ``contrast`` is as in the model's ``contrast``. Each draw keeps the dependence between
        features, so it gives the uncertainty of a region's mean, a peak or a cluster's size.
        """
        weights, *others = contrast_rows(contrast, FixedTerms(self.statistics, self.basis))
        if others:
            raise ValueError(f"{contrast!r} is several contrasts. Name one difference.")
        if not isinstance(draws, int | np.integer) or draws < 1:
            raise ValueError(f"draws={draws!r} must be a positive integer.")
        sums, rng = self.contrast_sums(weights), np.random.default_rng(random_state)
        maps = self.adaptive(weights).draw(draws, rng)
        return self.expand(maps, sums[:, :1])

    def population(self, name: str) -> Array:
        """``mu``, ``beta`` or ``theta``, or with ``_sd`` its SD, under the adaptive priors."""
        if not self.adapts:
            return self.estimate(name)
        if name == "theta_sd":
            return np.asarray(self.estimate(name) * self.theta_widening)
        if name == "theta":
            return self.adapted.estimate(name)
        means, variances = self._population_maps
        sums = self.sums(name.removesuffix("_sd"))[:, : len(means)]
        if name.endswith("_sd"):
            return self.expand(np.sqrt(sums**2 @ variances))
        return self.expand(sums @ means, sums[:, :1])

    @cached_property
    def adapted(self) -> "SpatialFit":
        """This fit, with the means of all its effects from the adaptive priors."""
        if not self.adapts:
            return self
        return replace(self, fields=replace(self.fields, effects=self._adapted_effects.mean))

    @cached_property
    @one_blas_thread()
    def theta_widening(self) -> Array:
        """The SD of ``theta`` under the adaptive priors, over that under the stationary ones."""
        sums, fields = self.cell_sums, self.fields
        stationary = np.outer(np.vecdot(sums @ fields.mean_covariance, sums), fields.scale**2)
        return self.expand(np.sqrt(self._adapted_effects.variance(sums) / stationary))

    @cached_property
    @one_blas_thread()
    def _adapted_effects(self) -> AdaptedEffects:
        is_repeated = bool(self.statistics.n_weighted or self.statistics.squares.any())
        return AdaptedEffects.fit(self.fields, *self._population_maps, is_repeated)

    @cached_property
    @one_blas_thread()
    def _population_maps(self) -> tuple[Array, Array]:
        """The means and the variances of the population's effects.

        The mean over the classes and each class's departure from it have priors of their own, so
        that a baseline does not hide how smooth or sparse the differences are.
        """
        n_classes = self.system.design.n_conditions
        weights = np.diag(np.append(np.ones(n_classes), 1 / self.basis.scale))
        classes, slopes = np.split(weights, [n_classes])
        # Zero means nothing to a baseline, which is shrunk towards its mean.
        centre = self.statistics.pooled.mean[self.live].mean() if n_classes > 1 else 0
        maps = chain(
            [self.adaptive(classes.mean(axis=0), centre=centre)],
            self._adaptive_each(classes - classes.mean(axis=0)) if n_classes > 1 else (),
            map(self.adaptive, slopes),
        )
        means, variances = np.stack([(own.mean, own.summarize(0.0)[0] ** 2) for own in maps], 1)
        means[0] += centre
        return means.astype(float), variances.astype(float)

    def to_image(self, values: Any) -> Any:
        """A NIfTI image of ``values``, of shape (n_features,) or (n_maps, n_features)."""
        return self.structure.to_image(values)

    @cached_property
    def terms(self) -> list[Term]:
        """The terms on the full grid of cells."""
        return grid_terms(self.system.design, self.basis.names)

    @property
    def dims(self) -> dict[str, Dims]:
        """The dimensions of each estimate."""
        return self.system.dims | dict.fromkeys(SAMPLED, ("term",))

    @property
    def coords(self) -> dict[str, Any]:
        """The axis of the strengths."""
        return {"term": [term.name for term in self.terms]}

    @cached_property
    def cell_sums(self) -> Array:
        """Each cell's ``theta`` as weights on the effects."""
        return np.hstack([term.design for term in self.terms])[: len(self.system.design.levels)]

    @cached_property
    def fixed_sums(self) -> Array:
        """The class means, then the slopes, as weights on the effects."""
        design = self.system.design
        rows = np.r_[: design.n_conditions, len(design.levels) + np.arange(design.n_covariates)]
        return np.hstack([term.design[rows] * term.population for term in self.terms])

    def expand(self, values: Array, weight: Array | float = 0.0) -> Array:
        """Values of the live features among all; a constant feature is ``weight`` times itself."""
        if len(self.live) == len(self.structure):
            return values
        present = self.statistics.counts.any(axis=(0, 1))
        constants = np.where(present, self.system.prior.centre, np.nan) * weight
        full = np.zeros((*values.shape[:-1], len(self.structure))) + constants
        full[..., self.live] = values
        return full

    def tau_ratios(self, strengths: Array) -> Array:
        """Each variance component's SD over the noise's, for strengths (..., n_terms, columns)."""
        terms = [self.coords["term"].index(name) for name in self.effect_names]
        variances = np.exp(strengths[..., terms, :3])
        return np.asarray(np.sqrt(variances @ [1, 1, 1 / len(self.live)]))

    @property
    def sigma(self) -> Array:
        """The noise SD of each live feature."""
        spectra = self.fields.spectra
        mean = spectra.shares @ spectra.noise(spectra.eigenvalues)
        return np.asarray(self.fields.scale * np.sqrt(mean))

    @property
    def mu_variance(self) -> Array:
        """Each class mean's posterior variance, in noise variances, averaged over the features."""
        sums = self.sums("mu")
        ratio = (self.fields.scale[0] / self.sigma[0]) ** 2
        return np.asarray(np.vecdot(sums @ self.fields.mean_covariance, sums) * ratio)

    def estimate(self, name: str) -> Array:
        """One of the estimates in ``dims`` or ``extras``, under the stationary priors."""
        fields = self.fields
        if name in SAMPLED:
            return fields.spectra.strengths[:, SAMPLED.index(name)]
        if name == "sigma":
            return self.expand(self.sigma)
        if name == "tau":
            return self.expand(np.outer(self.tau_ratios(fields.spectra.strengths), fields.scale))
        sums = self.sums(name.removesuffix("_sd"))
        if name.endswith("_sd"):
            return self.expand(fields.sd(sums))
        return self.expand(sums @ fields.effects, sums[:, :1])

    def sums(self, name: str) -> Array:
        """``theta``, ``mu`` or ``beta`` as weights on the effects."""
        means, slopes = np.split(self.fixed_sums, [self.system.design.n_conditions])
        return {"theta": self.cell_sums, "mu": means, "beta": slopes * self.basis.scale[:, None]}[
            name
        ]

    def contrast_sums(self, weights: Array) -> Array:
        """Weights on the class means and slopes, as one row of weights on the effects."""
        return np.asarray(weights[None] @ np.vstack([self.sums("mu"), self.sums("beta")]))

    def grid_sums(self, new_domains: list[Label]) -> tuple[Array, Array]:
        """The cells of the fitted and then the new domains, as sums of effects.

        Returns weights on the fitted effects, and how many unseen effects of each term are added.
        """
        if not new_domains:
            return self.cell_sums, np.zeros((len(self.cell_sums), len(self.terms)))
        design = self.system.with_empty(new_domains).design
        wider = {term.name: term.design for term in grid_terms(design, self.basis.names)}
        parts = [
            np.hsplit(wider[term.name][: len(design.levels)], [term.design.shape[1]])
            for term in self.terms
        ]
        known, unseen = zip(*parts, strict=True)
        return np.hstack(known), np.column_stack([part.sum(axis=1) for part in unseen])

    @one_blas_thread()
    def slope_shift(self, n_jobs: int | None) -> Array:
        """As ``MarginalFit.slope_shift``, in each pattern as far as its slopes are not shrunk.

        Only that share of their errors has gone into the class means.
        """
        sums = self.fixed_sums[self.system.design.n_conditions :]
        if not len(sums):
            return np.empty((0, len(self.structure)))
        rows, maps, counts, _ = observations(self.system, self.live)
        terms = _observed_terms(self.system, rows)
        terms = [replace(t, design=t.design * (t.name != "condition")) for t in terms]
        fields = self.fields
        blind = fields.given(maps, counts, terms, class_marker(self.system, rows))
        slopes = [term.name.startswith("slope:") for term in terms]

        def unshrunk(eigenvalues: Array) -> Array:
            prior = fields.spectra(eigenvalues)[0][:, slopes]
            return np.asarray(1 - fields.covariance(sums, eigenvalues, full=False) / prior)

        shift = (sums @ (blind.effects - fields.effects) / fields.scale).astype(np.float32)
        return np.nan_to_num(self.expand(fields.basis.filter(shift, unshrunk) * fields.scale))

    @one_blas_thread()
    def class_scores(
        self,
        examples: Examples,
        new_domains: list[Label],
        n_jobs: int | None,
        drawn: Predictive | None = None,
    ) -> Scenarios:
        """Log densities by the domains' own means, which stand for the population's as well."""
        predictive = drawn or self.predictive(new_domains, n_jobs)
        scores = class_scores(self, examples, predictive, new_domains)
        return Scenarios.certain(np.array([scores] * 2))

    def score_folds(self, folds: Folds, n_jobs: int | None) -> Scenarios:
        """``class_scores`` of the folds' examples, by fits that lack them."""
        scores = []
        for fold in folds.plans:
            system, examples = folds.reduce(folds.system, slice(None), fold)
            fit = self.refit(system.statistics)
            scores.append(
                fit.class_scores(examples.less(fit.slope_shift(n_jobs)), [], n_jobs).scores
            )
        return Scenarios.certain(np.concatenate(scores, axis=1)[:, :, 0])

    @one_blas_thread()
    def predictive(self, new_domains: list[Label], n_jobs: int | None = None) -> Predictive:
        """The predictive distribution of the fitted domains, followed by the new ones.

        A cell's posterior variance enters as its mean over the features, in noise variances.
        """
        system, fields, spectra, sigma = self.system, self.fields, self.fields.spectra, self.sigma
        sums, unseen = self.grid_sums(new_domains)
        variance = unseen @ (spectra.shares @ spectra(spectra.eigenvalues)[0])
        variance += np.vecdot(sums @ fields.mean_covariance, sums)
        spread = 1 + np.maximum(variance, 0) * (fields.scale[0] / sigma[0]) ** 2
        shape = (-1, system.design.n_conditions, len(self.structure))
        slopes = self.fixed_sums[system.design.n_conditions :] @ fields.effects
        return Predictive(
            np.nan_to_num(self.expand(sums @ fields.effects, 1.0), copy=False).reshape(shape),
            np.repeat(spread, len(self.structure)).reshape(shape),
            np.nan_to_num(self.expand(sigma**2)),
            np.nan_to_num(self.expand(slopes)),
        )

    def contrast(self, weights: Array, threshold: float, n_jobs: int | None) -> ContrastMoments:
        """The posterior of ``weights`` times the class means and slopes."""
        return self.contrast_about(weights, False)(threshold)

    def contrast_about(self, weights: Array, new_sites: bool) -> ContrastAbout:
        """The same for any threshold, from one fit of the prior."""
        posterior = self.adaptive(weights, new_sites)
        mean = self.expand(posterior.mean, self.contrast_sums(weights)[0, 0])
        used = np.flatnonzero(weights[: self.system.design.n_conditions])
        is_seen = self.statistics.counts.any(axis=0)[used].all(axis=0)

        def about(threshold: float) -> ContrastMoments:
            sd, tails = np.split(self.expand(posterior.summarize(threshold)), [1])
            # One value is no constant.
            seen = is_seen & ((sd[0] > 0) | (self.statistics.pooled.count > 1))
            moments = np.vstack([mean, sd, np.where(sd > 0, tails, np.nan)])
            return ContrastMoments(*np.where(seen, moments, np.nan))

        return about

    def posterior(self, features: Array, axes: Axes, n_jobs: int | None) -> "SpatialPosterior":
        """The posterior of some features, given the data at all of them."""
        from bayes_fmri.models.spatial.sampling import SpatialPosterior

        if self.omits_slopes:
            raise ValueError(
                "With spatial=, the model of each domain's map has no random slope, and the "
                "formula has one. Use to_pymc(adaptive=True), or sample() with no examples, "
                "priors or sampler, for the population's maps."
            )
        return SpatialPosterior(self, features, axes)

    @property
    def omits_slopes(self) -> bool:
        """Whether the formula states random slopes, which only the population's maps allow for."""
        formula = self.statistics.formula
        return bool(formula and any(term.slopes for term in formula.random))

    @one_blas_thread()
    def adaptive(self, weights: Array, new_sites: bool = False, centre: float = 0) -> AdaptiveMap:
        """At the live features: ``weights`` times the class means and slopes, less ``centre``."""
        return next(self._adaptive_each(weights[None], new_sites, centre))

    def _adaptive_each(
        self, rows: Array, new_sites: bool = False, centre: float = 0
    ) -> Iterator[AdaptiveMap]:
        found = estimate_contrasts(self.system, rows, self.live, new_sites, self.fields.n_jobs)
        return (self._shrunk(*pair, centre) for pair in zip(rows, found, strict=True))

    def _shrunk(self, weights: Array, estimates: Estimates, centre: float) -> AdaptiveMap:
        fields, (estimate, sd, errors) = self.fields, estimates
        # Where a feature has too few values for an estimate, the stationary model's stands in.
        known = np.isfinite(estimate) & np.isfinite(sd) & (sd > 0)
        if not known.all():
            sums = self.contrast_sums(weights)
            estimate = np.where(np.isfinite(estimate), estimate, (sums @ fields.effects)[0])
            sd = np.where(known, sd, fields.scale * np.linalg.norm(sums))
        if independent_maps(errors / sd) < _FEWEST_ERRORS:
            errors = self._simulated_errors(weights)
        # In these units, a region where people differ much leans on its neighbours, not they on it.
        scale = np.sqrt(moderate(sd**2, sd**2, 2 * independent_maps(errors / sd))[0])
        basis = make_basis(fields.structure, scale, fields.n_jobs)
        return AdaptiveMap.fit(
            basis, fields.spectra.noise.bound, scale, estimate - centre, sd, errors
        )

    def _simulated_errors(self, weights: Array) -> Array:
        """Errors of a contrast as the stationary model draws them, with vague population maps."""
        fields = self.fields
        strengths, shared = fields.spectra.strengths.copy(), [t.population for t in self.terms]
        largest = strengths[:, [SMOOTH, ROUGH]].max()
        strengths[shared, ROUGH], strengths[shared, ROUGH_BLUR] = max(largest, 0) + 7, 1
        vague, sums = (
            replace(fields, spectra=fields.spectra.at(strengths)),
            self.contrast_sums(weights),
        )
        shape = _SIMULATED_ERRORS, len(self.live)
        white = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        errors = fields.basis.filter(
            white, lambda at: np.abs(vague.covariance(sums, at, False)) ** 0.5
        )
        return np.asarray(errors * fields.scale)


def _observed_terms(system: System, rows: Array) -> list[Term]:
    terms = grid_terms(system.design, system.basis.names)
    return [replace(term, design=rows @ term.design) for term in terms]
