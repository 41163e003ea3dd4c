"""Draws whose noise and domain effects share the fitted correlation between features.

Each feature's variances are drawn from its own likelihood. Given them, its means are a linear map
of standard normals, and those are correlated across features as the noise is. That is the exact
joint posterior if the features have the same variance ratios, and keeps each feature's own
posterior if they do not.

The correlation was fitted to the examples, and is not drawn. So the likelihood of an example, or of
a person, takes the correlation that the others give, or ``az.loo`` would reward every fitted entry.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri.inference.choices import DEFAULT_CHOICES, ModelChoices
from bayes_fmri.inference.results import loo_scores
from bayes_fmri.models.hierarchy.deletion import Deletion
from bayes_fmri.models.hierarchy.effects import EffectsPosterior, Route, Units
from bayes_fmri.models.hierarchy.elimination import assemble
from bayes_fmri.models.hierarchy.posterior import DrawMeans
from bayes_fmri.models.hierarchy.protocols import GridDraws, MeanHook, Rows
from bayes_fmri.models.hierarchy.unit_density import UnitDensity, draw_blocks
from bayes_fmri.models.hierarchy.whitening import Whitening

# With more features than examples, the unshrunk correlation is singular.
_MOST_KEPT = 0.999


@dataclass(frozen=True)
class CorrelatedPosterior(EffectsPosterior):
    """The posterior of a system, given the correlation matrix of its features."""

    correlation: Array
    is_explicit: bool = False  # Whether the draws are of the explicit model, and so truly joint.

    def under(self, choices: ModelChoices) -> "CorrelatedPosterior":
        """As the explicit model has it."""
        return replace(self, is_explicit=True)

    @property
    def has_closed_form(self) -> bool:
        """Whether its log likelihood already predicts each example from the others."""
        return not self.is_explicit

    @cached_property
    def root(self) -> Array:
        """The correlation's Cholesky factor."""
        return np.linalg.cholesky(self.correlation)

    def held_fixed(self, route: Route) -> list[str]:
        """What was fitted to the same examples, and is not drawn."""
        return ["the correlation between features", *super().held_fixed(route)]

    def explicit_model(
        self, rows: Rows | None, mean_hook: MeanHook | None, choices: ModelChoices = DEFAULT_CHOICES
    ) -> Any:
        """The PyMC model with multivariate normal effects and noise."""
        from bayes_fmri.models.lda.pymc_model import explicit_model

        return explicit_model(self, rows, mean_hook, choices)

    def whitening(self, rows: Rows) -> Whitening:
        """For each example, the others' correlation."""
        return self._whitening(rows, Deletion.of(self.system, rows))

    def correlations_without(self, units: Units, rows: Rows) -> Iterator[Array]:
        """For each unit, the others' correlation."""
        return self._correlations(Deletion.of(self.system, rows, units.codes))

    def _whitening(self, rows: Rows, deletion: Deletion) -> Whitening:
        shrunk, own = self._scatter(deletion)
        present = ~np.isnan(rows.values) & self.system.prior.varying
        return Whitening.of(shrunk, present * np.sqrt(1 - own**2), own)

    def _correlations(self, deletion: Deletion) -> Iterator[Array]:
        (shrunk, own), units = self._scatter(deletion), deletion.units
        for unit in range(units.max() + 1):
            others = shrunk - own[units == unit].T @ own[units == unit]
            yield others / np.sqrt(np.outer(others.diagonal(), others.diagonal()))

    def _scatter(self, deletion: Deletion) -> tuple[Array, Array]:
        """The examples' correlation, shrunk as much as the fitted one is, and each one's part."""
        size = np.sqrt((deletion.root**2).sum(axis=0))
        per_size = np.divide(self.system.prior.varying, size, np.zeros(len(size)), where=size > 0)
        root, eye = deletion.root * per_size, np.eye(len(size))
        between = root.T @ root * (1 - eye)
        kept = np.vdot(between, self.correlation) / (np.vdot(between, between) or 1)
        kept = np.clip(kept, 0, _MOST_KEPT)
        return kept * between + eye, np.sqrt(kept) * deletion.residuals * per_size

    def pointwise_log_likelihood(self, draws: GridDraws, rows: Rows, n_jobs: int | None) -> Array:
        """Of shape (n_draws, n_examples). Missing values and constant features add nothing."""
        deletion = Deletion.of(self.system, rows)
        whitening = self._whitening(rows, deletion)
        present = whitening.stretch > 0

        def evaluate(block: slice) -> Array:
            mean, sd = _moments(GridDraws(*(part[block] for part in draws)), rows)
            sd = np.where(present, sd, 1.0)
            squares = whitening.distances(np.where(present, (rows.values - mean) / sd, 0.0))
            log_sd = (present * np.log(np.sqrt(2 * np.pi) * sd)).sum(axis=2)
            return np.asarray(-(squares + whitening.log_det) / 2 - log_sd)

        parts = draw_blocks(len(draws.theta), rows.values.size)
        values = np.concatenate(map_threads(evaluate, parts, n_jobs))
        if self.is_explicit:
            return values
        sd = np.where(present, _noise_without(deletion, draws.sigma[:, 0, 0]), 1.0)
        spread = np.sqrt(2 * np.pi) * sd * rows.units * deletion.inflation[:, None]
        squares = whitening.distances(deletion.residuals / sd) + whitening.log_det
        return _levelled(values, -squares / 2 - (present * np.log(spread)).sum(axis=1))

    def log_likelihood_by(
        self, units: Units, draws: dict[str, Array], rows: Rows, is_bounded: bool
    ) -> Array:
        """Of shape (n_draws, n_units). As fitted, all means are integrated out given the others."""
        if self.is_explicit:
            return super().log_likelihood_by(units, draws, rows, is_bounded)
        deletion = Deletion.of(self.system, rows, units.codes)
        inflation, without = deletion.inflation[:, None], _noise_without(deletion, draws["sigma"])
        errors = deletion.residuals * inflation * rows.units
        errors[np.isnan(rows.values)] = np.nan
        predicted = rows._replace(values=errors, noise_factor=inflation)

        def score(task: tuple[int, Array]) -> Array:
            own, correlation = predicted.take(units.codes == task[0]), task[1]
            sigma = np.vstack([without[task[0]], draws["sigma"]])
            design, root = np.empty((len(own.values), 0)), np.empty((1, 1, 0, 0))  # No effects.
            no_mean = np.zeros((1, *own.values.shape))
            parts = (sigma[some] for some in draw_blocks(len(sigma), own.values.size))
            densities = (UnitDensity(own, design, correlation, part, root) for part in parts)
            return np.concatenate([density.log_density(no_mean) for density in densities])

        tasks = enumerate(self._correlations(deletion))
        scores = np.column_stack(map_threads(score, tasks, self.n_jobs))
        return _levelled(scores[1:], scores[0])

    def replicate(self, draws: GridDraws, rows: Rows, rng: np.random.Generator) -> Array:
        """New data like ``rows``, of shape (n_draws, n_examples, n_features)."""
        copies = np.empty((len(draws.theta), *rows.values.shape))
        for block in draw_blocks(len(copies), rows.values.size):
            mean, sd = _moments(GridDraws(*(part[block] for part in draws)), rows)
            copies[block] = mean + sd * (rng.standard_normal(mean.shape) @ self.root.T)
        return copies

    def _draw_with_normals(self, draw: DrawMeans, n_draws: int, rng: np.random.Generator) -> None:
        n_features = len(self.correlation)
        normal = assemble(self.system.pattern, self.system.equations, 0, n_features)
        parts = draw_blocks(n_draws, normal.sums.size)

        def draw_some(task: tuple[slice, np.random.Generator]) -> None:
            some, stream = task
            shape = (some.stop - some.start) * len(normal.sums), n_features
            normals = stream.standard_normal(shape) @ self.root.T
            draw(some, slice(0, n_features), normal, normals.reshape(-1, *normal.sums.shape))

        map_threads(draw_some, zip(parts, rng.spawn(len(parts)), strict=True), self.n_jobs)


def _noise_without(deletion: Deletion, sigma: Array) -> Array:
    """Each feature's noise SD without each unit, from its draws."""
    return np.asarray(np.sqrt(np.mean(sigma**2, axis=0) * deletion.noise_shift()))


def _levelled(values: Array, scores: Array) -> Array:
    """Plus the constant that makes each unit's ``az.loo`` estimate its closed-form score.

    Draws made a feature at a time scatter in ways that a correlated likelihood punishes, and
    importance sampling takes that for overfitting. A constant leaves power-scaling as it is.
    """
    return np.asarray(values + scores - loo_scores(values))


def _moments(draws: GridDraws, rows: Rows) -> tuple[Array, Array]:
    """Each draw's mean and SD of the examples, in their own units."""
    mean = draws.theta[:, rows.domains, rows.conditions] + rows.covariates @ draws.slopes
    return rows.units * mean, rows.units * draws.sigma[:, 0]
