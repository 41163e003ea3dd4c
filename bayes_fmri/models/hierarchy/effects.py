"""Draws that keep each level's effects, and the explicit model that they are draws of.

PyMC redraws from the prior any variable that a posterior lacks, so ``theta`` alone is not enough.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri.data.domains import domain_names
from bayes_fmri.data.labels import is_nested
from bayes_fmri.data.roles import role_of
from bayes_fmri.inference.choices import DEFAULT_CHOICES, ModelChoices
from bayes_fmri.models.hierarchy.design import LARGEST_Z, Component, level_codes, level_labels
from bayes_fmri.models.hierarchy.posterior import SystemPosterior
from bayes_fmri.models.hierarchy.propriety import check_proper
from bayes_fmri.models.hierarchy.protocols import Axes, Dims, MeanHook, Rows
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.unit_effects import EffectDraws

if TYPE_CHECKING:
    from bayes_fmri.models.hierarchy.pymc_parts import ModelParts

#: Independent draws, or NUTS on one of the two PyMC models.
Route: TypeAlias = Literal["exact", "marginal", "explicit"]

# With up to this many examples a domain, importance sampling flatters by more than LOO's standard
# error. Integrating the domain's effects out costs a pass over the draws for each example.
_FEW_EXAMPLES = 4


@dataclass(frozen=True)
class Effect:
    """One variance component as a variable: its values over its ``tau``, before any correlation.

    Attributes
    ----------
    variable : str
    dims : tuple of str
        The first is that of its levels.
    labels : list
        Of those levels.
    levels : ndarray of shape (n_domains,)
        Each domain's level.
    columns : tuple of str
        The labels that identify a level.
    """

    variable: str
    dims: Dims
    labels: list[Any]
    levels: Any
    columns: tuple[str, ...]


def synonyms(kind: str, names: list[str]) -> list[str]:
    """Those of ``names`` that mean ``kind``, as "participant_id" does "subject"; itself first."""
    role = role_of(kind)
    return [kind] * (kind in names) + [name for name in names if role and role_of(name) == role]


class Units(NamedTuple):
    """The people, or studies, that are left out in turn."""

    labels: list[Any]
    codes: Array  # (n_examples,) each one's position among the labels
    nested: list[tuple[str, ...]]  # the domain types whose every level lies within one unit
    by_example: bool = False  # whether a unit is also scored without each of its examples

    @classmethod
    def of(cls, statistics: CellStatistics, kind: str, rows: Rows) -> "Units":
        """The levels of the domain type ``kind`` that ``rows`` hold, under any of its names."""
        types = level_codes(statistics)
        meant = synonyms(kind, [own[-1] for own in types])
        named = [own for name in meant for own in types if own[-1] == name]
        if not named or not (of_domain := types[named[0]]).any():
            names = [own[-1].strip("()") for own, codes in types.items() if codes.any()]
            raise ValueError(f"log_likelihood={kind!r} is not one of the domain types {names}.")
        labels = _level_names(statistics, named[0], of_domain)
        held, codes = np.unique(of_domain[rows.domains], return_inverse=True)
        nested = [columns for columns, levels in types.items() if is_nested(levels, of_domain)]
        return cls([labels[level] for level in held], codes, nested)

    @classmethod
    def of_few_examples(cls, statistics: CellStatistics, rows: Rows) -> "Units | None":
        """The domains, if each has so few examples that any one of them moves its effects."""
        n_domains = len(statistics.domains)
        nested = [
            own
            for own, codes in level_codes(statistics).items()
            if codes.max() + 1 == n_domains > 1
        ]
        n_examples = statistics.n_weighted or statistics.cell_counts.sum()
        if not nested or round(n_examples / n_domains) > _FEW_EXAMPLES:
            return None
        held, codes = np.unique(rows.domains, return_inverse=True)
        return cls(held.tolist(), codes, nested, len(held) < len(codes))

    def sets(self, unit: int) -> list[Array]:
        """Masks of the examples to score together: the unit's, then those less each in turn."""
        at = self.codes == unit
        left_out = np.flatnonzero(at & (self.by_example and at.sum() > 1))
        return [at, *(at & (np.arange(len(at)) != row) for row in left_out)]

    def given_others(self, scores: Array) -> Array:
        """Each example's log density given its unit's others, from a column for each set."""
        each, start = np.empty((len(scores), len(self.codes))), 0
        for at, *fewer in map(self.sets, range(len(self.labels))):
            whole, parts = np.hsplit(scores[:, start : (start := start + 1 + len(fewer))], [1])
            each[:, at] = whole - parts if fewer else whole
        return each

    def owns(self, components: list[Component]) -> Array:
        """Whether a unit takes each component's effects away with it, as a site its people's."""
        return np.array([component.columns in self.nested for component in components], bool)


def _level_names(statistics: CellStatistics, columns: tuple[str, ...], levels: Array) -> list[Any]:
    labels = level_labels(statistics, columns)
    return domain_names([labels[at] for at in np.unique(levels, return_index=True)[1]])


@dataclass(frozen=True)
class EffectsPosterior(SystemPosterior):
    """The posterior of a system, with every variable of its explicit model."""

    @cached_property
    def effects(self) -> list[Effect]:
        """One for each variance component."""
        statistics, design, found = self.system.statistics, self.system.design, []
        for component, cells in zip(design.components, design.levels.T, strict=True):
            levels = cells[:: design.n_conditions] // design.n_conditions**component.per_condition
            labels = _level_names(statistics, component.columns, levels)
            kind = component.label or component.columns[-1]
            name, kind = (re.sub(r"\W", "_", own) for own in (component.name, kind))
            dims = f"{kind}_level", *("condition",) * component.per_condition, *self.dims["sigma"]
            found.append(Effect(f"{name}_standardized", dims, labels, levels, component.columns))
        return found

    @property
    def latent(self) -> tuple[dict[str, Dims], dict[str, Any]]:
        """The dims of the variables that have no fitted attribute, and the labels of new dims."""
        dims = {"correlation_z": self.dims["correlation"]} if self.system.design.pairs else {}
        dims |= {effect.variable: effect.dims for effect in self.effects}
        return dims, {effect.dims[0]: effect.labels for effect in self.effects}

    def held_fixed(self, route: Route) -> list[str]:
        """What was fitted to the same examples, and is not drawn."""
        held = ["the prior on tau / sigma"] if self.system.prior.is_learnt and self.effects else []
        return held + ["which effects are outliers"] * bool(
            self.system.tails and route != "explicit"
        )

    def under(self, choices: ModelChoices) -> "EffectsPosterior":
        """As the explicit model has it.

        Its effects are normal if the user changes the model, with one tau if they give its prior.
        """
        system, dims = self.system, self.dims
        if not choices.is_default:
            system = replace(system, tails=None)
        if "tau" in choices.priors and (size := len(system.design.copies)):
            own = system.prior
            own = replace(own, location=own.location[:-size], spread=own.spread[:-size])
            system = replace(system, design=replace(system.design, variance_groups={}), prior=own)
            dims = {name: dims[name] for name in dims if name != "tau_ratio"}
        return replace(self, system=system, dims=dims)

    def explicit_model(
        self, rows: Rows | None, mean_hook: MeanHook | None, choices: ModelChoices = DEFAULT_CHOICES
    ) -> Any:
        """The PyMC model with every mean explicit; without rows, only the prior."""
        from bayes_fmri.models.hierarchy.explicit import add_means, effect_priors, trial_moments
        from bayes_fmri.models.hierarchy.pymc_guided import guided_effects

        parts = self.parts(choices, self.latent)
        with parts.model:
            priors = effect_priors(parts, self.system, self.effects)

            def standard(name: str, shape: tuple[int, ...], dims: Dims) -> Any:
                return parts.model.register_rv(priors[name], name, dims=dims)

            if choices.guided and rows is not None:
                standard = guided_effects(
                    parts, self.system, self.effects, rows, standard, None, priors
                )
            add_means(parts, self.system, self.effects, standard)
            if rows is None:
                parts.likelihood()
            else:
                parts.observe(rows, *trial_moments(parts, self.system, rows, mean_hook))
        return parts.finish()

    def parts(
        self, choices: ModelChoices, latent: tuple[dict[str, Dims], dict[str, Any]]
    ) -> "ModelParts":
        """An empty model with this one's dims."""
        from bayes_fmri.models.hierarchy.pymc_parts import ModelParts

        if "tau" not in choices.priors:
            check_proper(self.system)
        return ModelParts(Axes(self.axes.coords | latent[1]), self.dims | latent[0], choices)

    def correlations_without(self, units: Units, rows: Rows) -> Iterable[Array]:
        """For each unit, the correlation within a block of features: here, each is a block."""
        return [np.ones((1, 1))] * len(units.labels)

    def log_likelihood_by(
        self, units: Units, draws: dict[str, Array], rows: Rows, is_bounded: bool
    ) -> Array:
        """Of shape (n_draws, n_sets), with each unit's own effects integrated out."""
        if "condition" in self.dims["sigma"]:
            rows = _by_class(rows, self.system.statistics)
        drawn = EffectDraws(self.system, [e.variable for e in self.effects], draws, rows)
        is_own = units.owns(self.system.design.components)

        def score(task: tuple[int, Array]) -> Array:
            sets, correlation = units.sets(task[0]), task[1]
            return np.column_stack(
                [drawn.unit_density(at, is_own, correlation, is_bounded) for at in sets]
            )

        tasks = enumerate(self.correlations_without(units, rows))
        return np.column_stack(map_threads(score, tasks, self.n_jobs))

    def named(
        self, log_ratios: Array, sigma: Array, theta: Array, fixed: Array, random: Array
    ) -> dict[str, Array]:
        """With each effect over its ``tau``."""
        design, draws = self.system.design, super().named(log_ratios, sigma, theta, fixed, random)
        tau = np.where(sigma[:, None] > 0, sigma[:, None] * np.exp(log_ratios / 2), np.inf)
        standard = [random[:, where] for where in design.positions]
        for values, where in zip(standard, design.positions, strict=True):
            owners = design.pattern.components[where]
            values /= tau[:, owners if np.ptp(owners) else owners[:1]]
        if design.pairs:
            z = log_ratios[:, design.is_correlation]
            draws["correlation_z"] = z.clip(-LARGEST_Z, LARGEST_Z)
            roots = design.correlation_roots(log_ratios)[:, None]
            for i, values in enumerate(standard):  # Forward substitution undoes the correlation.
                values -= sum(roots[..., i, j] * standard[j] for k, j in design.pairs if k == i)
                values /= roots[..., i, i]
        draws |= {e.variable: values for e, values in zip(self.effects, standard, strict=True)}
        return {name: values for name, values in draws.items() if values.size}


def _by_class(rows: Rows, statistics: CellStatistics) -> Rows:
    """As the published estimators have them: each class's features are features of their own."""
    n_classes = statistics.n_features // rows.values.shape[1]
    is_own = np.repeat(np.eye(n_classes, dtype=bool)[rows.conditions], rows.values.shape[1], 1)
    return rows._replace(
        values=np.where(is_own, np.tile(rows.values, n_classes), np.nan),
        domains=rows.domains % len(statistics.domains),
        conditions=0 * rows.conditions,
        noise_factor=np.tile(rows.noise_factors, n_classes),
    )
