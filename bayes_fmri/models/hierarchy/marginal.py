"""The default fit: variances at the mode of their marginal posterior, means in closed form."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Label
from bayes_fmri.models.hierarchy.batch import Examples
from bayes_fmri.models.hierarchy.design import Pattern
from bayes_fmri.models.hierarchy.elimination import (
    Normal,
    assemble,
    condition,
    precisions,
    stretch_entries,
)
from bayes_fmri.models.hierarchy.left_out import Folds
from bayes_fmri.models.hierarchy.modes import Solution, climb, solve
from bayes_fmri.models.hierarchy.posterior import SystemPosterior
from bayes_fmri.models.hierarchy.protocols import Axes, Dims, Predictive
from bayes_fmri.models.hierarchy.scoring import Scenarios, distances, student_scores
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.system_fit import SystemFit


@dataclass(frozen=True)
class MarginalFit(SystemFit):
    """A system and its solution."""

    system: System
    solution: Solution

    @classmethod
    def at_mode(cls, system: System, n_jobs: int | None = None) -> "MarginalFit":
        """Find each feature's most probable variances."""
        search, failures = system.prior.search(len(system.design.levels)), []
        shared = system.prior.shared_precision

        def find(pattern: Pattern, normal: Normal, block: slice) -> tuple[Array, Array]:
            fixed = system.prior.fixed_precision[block]
            log_ratios, _, failed = climb(pattern, normal, search, fixed, shared)
            failures.append(failed)
            return log_ratios, fixed

        fit = cls._solve(system, find, 4, n_jobs)
        if sum(failures):
            warnings.warn(
                f"The variances of {sum(failures)} features did not converge in "
                f"{search.most_steps} steps.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return fit

    @classmethod
    def at_centre(cls, system: System, n_jobs: int | None = None) -> "MarginalFit":
        """Solve at the prior's median ratios."""
        return cls.at_ratios(system, system.prior.location, n_jobs)

    @classmethod
    def at_ratios(
        cls, system: System, log_ratios: Array, n_jobs: int | None = None
    ) -> "MarginalFit":
        """Solve at log ratios of shape (n_components, n_features), or (n_components,) for all."""
        shared = np.full(1, system.prior.shared_precision)

        def given(_pattern: Pattern, _normal: Normal, block: slice) -> tuple[Array, Array]:
            if log_ratios.ndim == 1:
                return log_ratios[:, None].copy(), shared
            return log_ratios[:, block].copy(), system.prior.fixed_precision[block]

        return cls._solve(system, given, 0.25 if log_ratios.ndim == 1 else 1, n_jobs)

    @classmethod
    def _solve(
        cls,
        system: System,
        choose: Callable[[Pattern, Normal, slice], tuple[Array, Array]],
        passes: float,
        n_jobs: int | None,
    ) -> "MarginalFit":
        """``choose`` gives a block's log ratios, and the precision of its fixed effects."""
        design, n_features = system.design, system.statistics.n_features
        fixed, cells = (design.n_fixed, n_features), (len(design.levels), n_features)
        shapes = [
            (len(design.is_correlation), n_features),
            (n_features,),
            fixed,
            fixed,
            cells,
            cells,
        ]
        solution, solved = Solution(*map(np.empty, shapes)), system.reordered()
        inputs = solved.pattern, solved.equations

        def solve_block(block: slice) -> None:
            normal = assemble(*inputs, block.start, block.stop)
            log_ratios, fixed_precision = choose(inputs[0], normal, block)
            solution.log_ratios[:, block] = log_ratios
            solve(*inputs, normal, precisions(log_ratios, fixed_precision), solution, block.start)

        solved.map_features(solve_block, passes, n_jobs)
        solution.noise[~system.prior.varying] = 0.0
        return cls(system, solution)

    @property
    def extras(self) -> dict[str, Dims]:
        """The SDs of the means and slopes, given the variances."""
        slopes = {"beta_sd": self.dims["beta"]} if self.basis.names else {}
        return super().extras | slopes

    @property
    def population(self) -> Array:
        """The class means, of shape (n_conditions, n_features)."""
        return np.asarray(self.solution.fixed[: self.system.design.n_conditions])

    def estimate(self, name: str) -> Array:
        """One of the estimates in ``dims``, or ``theta_sd`` or ``mu_sd`` given the variances."""
        solution, n_conditions = self.solution, self.system.design.n_conditions
        noise, design, scale = solution.noise, self.system.design, self.basis.scale[:, None]
        ratios = np.exp(solution.log_ratios[: len(design.components)])
        estimates: dict[str, Callable[[], Array]] = {
            "theta": lambda: solution.theta,
            "theta_sd": lambda: np.sqrt(noise * np.maximum(solution.spread - 1, 0)),
            "mu": lambda: self.population,
            "mu_sd": lambda: np.sqrt(noise * solution.fixed_variance[:n_conditions]),
            "beta": lambda: solution.fixed[n_conditions:] * scale,
            "beta_sd": lambda: np.sqrt(noise * solution.fixed_variance[n_conditions:]) * scale,
            "tau": lambda: np.sqrt(noise * ratios) * design.scale[:, None],
            "correlation": lambda: design.correlations(solution.log_ratios),
            "tau_ratio": lambda: design.group_ratios(solution.log_ratios),
            "slopes": lambda: design.domain_slopes(self._conditional()[0]),
            "sigma": lambda: np.sqrt(noise),
        }
        return np.where(self.statistics.counts.any(axis=(0, 1)), estimates[name](), np.nan)

    def predictive(self, new_domains: list[Label], n_jobs: int | None = None) -> Predictive:
        """The predictive distribution of the fitted domains, followed by the new ones.

        A new domain is a row of empty cells: it shares the effects of its known levels and gets
        the prior variance of the others. With no known level, that needs no new solution.
        """
        solution, statistics = self.solution, self.statistics
        with_effects = {component.columns for component in self.system.design.components}
        fitted = [columns in with_effects for columns in statistics.effects.types]
        levels = statistics.effects.among(new_domains, statistics.domains)
        has_slopes = bool(new_domains and self.system.design.sloped)
        if has_slopes or any(any(compress(known, fitted)) for known in levels):
            wider = self.system.with_empty(new_domains)
            return self.at_ratios(wider, solution.log_ratios, n_jobs).predictive([])
        noise, shape = solution.noise, statistics.means.shape
        if statistics.counts.shape[2] > 1:  # A feature that some class lacks cannot compare them.
            observed = statistics.counts.any(axis=0)
            noise = np.where(observed[observed.any(axis=1)].all(axis=0), noise, 0.0)
        mean, spread = solution.theta.reshape(shape), solution.spread.reshape(shape)
        population, slopes = self.population, solution.fixed[shape[1] :]
        if new_domains:
            between = self.system.design.typical_ratios(solution.log_ratios).sum(axis=0)
            wide = 1 + solution.fixed_variance[: shape[1]] + between
            mean = np.concatenate([mean, [population] * len(new_domains)])
            spread = np.concatenate([spread, [wide] * len(new_domains)])
        return Predictive(mean, spread, noise, slopes)

    def at_covariates(
        self, new_domains: list[Label], domains: Array, covariates: Array, n_jobs: int | None
    ) -> tuple[Array, Array]:
        """The mean of some examples of the first class, and the SD of a further one.

        ``domains`` counts the fitted domains and then the new ones. ``covariates`` is raw.
        """
        moments = np.empty((2, len(domains), self.statistics.n_features))
        groups = self.system.variance_group_at(covariates)
        for group in np.unique(groups):
            at, wider = groups == group, self.system.with_empty(new_domains, group)
            moments[:, at] = replace(self, system=wider)._at(domains[at], covariates[at], n_jobs)
        return moments[0], moments[1]

    def _at(self, domains: Array, covariates: Array, n_jobs: int | None) -> Array:
        design, pattern = self.system.design, self.system.pattern
        columns = [own.standardize(covariates) for own in (design.slopes, self.basis) if own.names]
        values = np.column_stack([*columns, np.ones(len(domains))]).T[pattern.values, :, None]
        cells = domains * design.n_conditions
        mean, spread = moments = np.ones((2, len(cells), self.statistics.n_features))

        def add_terms(block: slice) -> None:
            coefficients, covariance = self.select(block)._conditional()
            mean[:, block] = self.system.prior.centre[block]
            for a, value in enumerate(values):
                mean[:, block] += value * coefficients[pattern.terms[cells, a]]
                for b, other in enumerate(values):
                    spread[:, block] += value * other * covariance[pattern.slots[cells, a, b]]

        self.system.map_features(add_terms, 1, n_jobs)
        np.sqrt(np.maximum(spread, 1) * self.solution.noise, out=spread)
        return moments

    def _conditional(self) -> tuple[Array, Array]:
        """Given the variances: every coefficient's mean, and their covariances on the pattern."""
        system, pattern = self.system, self.system.pattern
        normal = assemble(pattern, system.equations, 0, self.statistics.n_features)
        precision = precisions(self.solution.log_ratios, system.prior.fixed_precision)
        coefficients, covariance, *_ = condition(pattern, normal, precision)
        scales = system.equations.scales
        coefficients[: len(scales)] *= scales
        return coefficients, stretch_entries(pattern, scales, covariance)

    def slope_shift(self, n_jobs: int | None) -> Array:
        """What the slopes gain when they are estimated as if the classes did not differ.

        The errors of the fitted slopes go with those of the class means. Over many features, taking
        out their effect would therefore write the covariate, and any label that follows it, into
        the example. The errors of these slopes are independent of the class differences.
        """
        design = self.system.design
        slopes = self.solution.fixed[design.n_conditions :]
        if not len(slopes):
            return slopes.copy()
        blind = replace(self.system, design=replace(design, has_class_means=False))
        log_ratios = self.solution.log_ratios
        log_ratios = log_ratios if np.ptp(log_ratios, axis=1).any() else log_ratios[:, 0]
        found = self.at_ratios(blind, log_ratios, n_jobs).solution.fixed[design.n_conditions :]
        return np.asarray(found - slopes)

    def class_scores(
        self,
        examples: Examples,
        new_domains: list[Label],
        n_jobs: int | None,
        drawn: Predictive | None = None,
    ) -> Scenarios:
        """Log densities by the domains' own means, and by the population's."""
        predictive = drawn or self.predictive(new_domains, n_jobs)
        sums = distances(examples, predictive, self.population, n_jobs)
        return Scenarios.certain(student_scores(sums))

    def score_folds(self, folds: Folds, n_jobs: int | None) -> Scenarios:
        """``class_scores`` of the folds' examples, by fits that lack them."""

        def measure(system: System, examples: Examples, *_: object) -> Array:
            fit = self.at_centre(system, n_jobs=1)
            examples = examples.less(fit.slope_shift(n_jobs=1))
            return distances(examples, fit.predictive([]), fit.population, n_jobs=1)

        return Scenarios.certain(student_scores(folds.add_over_features(measure, n_jobs)))

    def select(self, features: slice | Array) -> "MarginalFit":
        """Some features, under the prior learnt from all."""
        parts = (np.ascontiguousarray(array[..., features]) for array in self.solution)
        return replace(self, system=self.system.select(features), solution=Solution(*parts))

    def posterior(self, features: Array, axes: Axes, n_jobs: int | None) -> SystemPosterior:
        """The posterior of some features."""
        return SystemPosterior(self.system.select(features), axes, self.dims, n_jobs)
