"""Draws from a system's posterior: the variances first, then the means given them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, blocks, kernel, map_threads
from bayes_fmri.models.hierarchy.checks import IndependentChecks
from bayes_fmri.models.hierarchy.design import Pattern
from bayes_fmri.models.hierarchy.elimination import (
    Equations,
    Normal,
    assemble,
    eliminate,
    factorize,
    precisions,
    substitute,
)
from bayes_fmri.models.hierarchy.modes import write_means
from bayes_fmri.models.hierarchy.propriety import check_proper
from bayes_fmri.models.hierarchy.protocols import Axes, Dims
from bayes_fmri.models.hierarchy.quadrature import Quadrature, feature_blocks
from bayes_fmri.models.hierarchy.system import System

# Takes some draws, a block of features, their equations, and normals (draw, coefficient, feature).
DrawMeans: TypeAlias = Callable[[slice, slice, Normal, Array], None]

_PARAMETERS = ("log_ratio", "correlation_z", "group_log_ratio")


@dataclass(frozen=True)
class SystemPosterior(IndependentChecks):
    """The posterior of a system, with the axes and dims that its variables are given."""

    system: System
    axes: Axes
    dims: dict[str, Dims]
    n_jobs: int | None

    def marginal_model(self) -> Any:
        """The PyMC model of the variances, with every mean integrated out."""
        from bayes_fmri.models.hierarchy.pymc_models import marginal_model

        check_proper(self.system)
        return marginal_model(self.system, self.axes, self.dims)

    def exact_draws(self, n_draws: int, rng: np.random.Generator) -> dict[str, Array]:
        """Independent draws: a node by its weight, the noise given the node, then the means."""
        size, n_features = len(self.system.prior.location), self.system.statistics.n_features
        quadrature = Quadrature(self.system, 2048 if size <= 2 else 8192)
        log_ratios, sigma = np.empty((n_draws, size, n_features)), np.empty((n_draws, n_features))
        streams = _streams(rng, n_features)

        def draw_variances(block: slice) -> None:
            stream = streams[block.start]
            nodes = quadrature.nodes(block)
            lanes = np.arange(len(nodes.df))
            repeats = stream.multinomial(n_draws, nodes.weights.T)
            chosen = np.repeat(np.arange(repeats.size), repeats.ravel()) % repeats.shape[1]
            chosen = stream.permuted(chosen.reshape(-1, n_draws), axis=1).T
            noise = nodes.noise[chosen, lanes]
            if np.isfinite(nodes.df).all():
                noise *= nodes.df / stream.chisquare(nodes.df, noise.shape)
            sigma[:, block] = np.sqrt(noise)
            log_ratios[..., block] = nodes.log_ratios[chosen, :, lanes].transpose(0, 2, 1)

        map_threads(draw_variances, feature_blocks(n_features), self.n_jobs, "Drawing variances")
        return self._with_means(log_ratios, sigma, rng)

    def recover(self, draws: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """Complete the marginal model's draws of the variances with draws of the means."""
        n_draws, n_features = len(draws["sigma"]), self.system.statistics.n_features
        parts = (draws.get(name, np.empty(0)) for name in _PARAMETERS)
        log_ratios = np.hstack([part.reshape(n_draws, -1, n_features) for part in parts])
        return self._with_means(log_ratios, draws["sigma"].reshape(n_draws, n_features), rng)

    def _with_means(
        self, log_ratios: Array, sigma: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        system, (n_draws, n_features) = self.system, sigma.shape
        design, sigma = system.design, sigma * system.prior.varying
        sizes = len(design.levels), design.n_fixed, len(system.pattern.components) - design.n_fixed
        theta, fixed, random = (np.empty((n_draws, size, n_features)) for size in sizes)
        inputs = system.pattern, system.equations

        def draw(some: slice, block: slice, normal: Normal, normals: Array) -> None:
            variances = log_ratios[some, :, block].copy(), sigma[some, block].copy()
            out = fixed[some], theta[some], random[some]
            _draw_means(*inputs, normal, variances, normals, out, block.start)

        self._draw_with_normals(draw, n_draws, rng)
        return self.named(log_ratios, sigma, theta, fixed, random)

    def named(
        self, log_ratios: Array, sigma: Array, theta: Array, fixed: Array, random: Array
    ) -> dict[str, Array]:
        """Draws (draw, ..., feature) as the model's variables. ``random`` may be overwritten."""
        system, design = self.system, self.system.design
        scale = design.scale[:, None]
        draws = {
            "theta": theta,
            "mu": fixed[:, : design.n_conditions],
            "beta": fixed[:, design.n_conditions :] * system.basis.scale[:, None],
            "tau": sigma[:, None] * np.exp(log_ratios[:, : len(scale)] / 2) * scale,
            "tau_ratio": design.group_ratios(log_ratios),
            "sigma": sigma,
            "slopes": design.domain_slopes(random),
        }
        if design.pairs:
            draws["correlation"] = design.correlations(log_ratios)
        return {name: values for name, values in draws.items() if values.size}

    def _draw_with_normals(self, draw: DrawMeans, n_draws: int, rng: np.random.Generator) -> None:
        """Call ``draw`` until it has had a standard normal for every draw and coefficient."""
        system, n_features = self.system, self.system.statistics.n_features
        streams = _streams(rng, n_features)

        def draw_block(block: slice) -> None:
            normal = assemble(system.pattern, system.equations, block.start, block.stop)
            for some in blocks(n_draws, max(2**16 // normal.sums.size, 8)):
                shape = some.stop - some.start, *normal.sums.shape
                draw(some, block, normal, streams[block.start].standard_normal(shape))

        map_threads(draw_block, feature_blocks(n_features), self.n_jobs, "Drawing means")


def _streams(rng: np.random.Generator, n_features: int) -> dict[int, np.random.Generator]:
    """A fast generator for each block of features, by the block's start."""
    return {
        block.start: np.random.Generator(np.random.SFC64(rng.integers(2**63, size=2)))
        for block in feature_blocks(n_features)
    }


@kernel(fastmath=REORDER)
def _draw_means(
    pattern: Pattern,
    equations: Equations,
    normal: Normal,
    variances: tuple[Array, Array],
    normals: Array,
    out: tuple[Array, Array, Array],
    at: int,
) -> None:
    (log_ratios, sigma), (fixed, theta, random) = variances, out
    fixed_precision = equations.fixed_precision[at : at + sigma.shape[1]]
    for draw in range(len(sigma)):
        factor, _ = factorize(pattern, normal.matrix, precisions(log_ratios[draw], fixed_precision))
        coefficients, _ = eliminate(pattern, factor, normal)
        for column in range(len(coefficients)):
            diagonal = pattern.starts[column]
            for f in range(sigma.shape[1]):
                sd = sigma[draw, f] * np.sqrt(factor[diagonal, f])
                coefficients[column, f] += sd * normals[draw, column, f]
        substitute(pattern, factor, coefficients)
        write_means(pattern, equations, coefficients, fixed[draw], theta[draw], at)
        for column in range(random.shape[1]):
            for f in range(sigma.shape[1]):
                random[draw, column, at + f] = coefficients[column, f]
