"""The model in which a contrast is judged, and the population that it speaks of.

It is ``HierarchicalNormal``'s fit. A decoder's fit serves every class at once, so its contrasts
build this model for their own classes. It must hold in the features where people differ most:

- It has the terms that the design calls for, which a decoder does without.
- A difference within people learns nothing from their offsets. Those may vary less than the
  deviations imply, as in centred maps, and would then make the deviations look small.
- Groups of people have their own variances, and people's effects have heavy tails.
- The prior on the variance ratios has heavy tails, and the noise borrows from other features.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import digamma, polygamma

from bayes_fmri._runtime.arrays import Array, evenly
from bayes_fmri.data.domains import match_domains
from bayes_fmri.data.labels import combine, is_nested
from bayes_fmri.data.roles import PLACES, role_of
from bayes_fmri.models.hierarchy.batch import ROW, RUN
from bayes_fmri.models.hierarchy.covariates import CovariateBasis, group_means
from bayes_fmri.models.hierarchy.design import Component, Design
from bayes_fmri.models.hierarchy.formula import column_name, is_factor, term_of
from bayes_fmri.models.hierarchy.marginal import MarginalFit
from bayes_fmri.models.hierarchy.prior import FixedPrior, Prior, learnt_spread
from bayes_fmri.models.hierarchy.quadrature import SPLIT_SPREAD
from bayes_fmri.models.hierarchy.scales import as_fitted
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System, Tails
from bayes_fmri.models.hierarchy.tails import learn_tails
from bayes_fmri.models.hierarchy.terms import (
    cell_levels,
    choose_components,
    unit_of,
    varying_within,
)

_TAIL_DF = 4.0
_FLAT_PRECISION, _VAGUE_PRECISION = 1e-10, 1e-8
# With one example a cell, nothing tells a person's effect from the noise, and the prior on their
# log ratio splits the variance: evenly, or nearly all to the one that the user has a name for.
_LOPSIDED = 4.0
_MOST_GROUPS, _MOST_CROSSED, _SMALLEST_GROUP = 8, 4, 3
_SAMPLED_FEATURES = 2048


@dataclass(frozen=True)
class Estimand:
    """Rows of weights on the class means and on the slopes of ``basis``, and the data for them."""

    statistics: CellStatistics
    basis: CovariateBasis
    weights: Array

    @classmethod
    def of_every_slope(cls, statistics: CellStatistics) -> "Estimand":
        """What a model without classes fits before any contrast is named."""
        basis = statistics.basis()
        return cls(statistics, basis, np.eye(1 + len(basis.names)))

    def narrowed(self) -> "Estimand":
        """With only the classes that have weight, unless the others are needed for the slopes."""
        statistics, n_conditions = self.statistics, len(self.statistics.conditions)
        means, slopes = np.hsplit(self.weights, [n_conditions])
        used = np.flatnonzero(means.any(axis=0))
        if len(used) in (0, n_conditions):
            return self
        fewer = statistics.select(conditions=used).occupied()
        basis = fewer.basis() if fewer.domains else self.basis
        if basis.names != self.basis.names or not fewer.domains:
            return self
        moved = self.basis.offset / self.basis.scale - basis.offset / basis.scale
        slopes = slopes + np.outer(means.sum(axis=1), moved)
        return Estimand(fewer, basis, np.hstack([means[:, used], slopes]))

    def variance_groups(self) -> tuple[Array, tuple[str, ...]]:
        """Each cell's group among the groups of units that are compared, and the groups' names.

        Factors divide the units in turn, as long as they leave few groups and none too small.
        """
        statistics = self.statistics
        counts, n_conditions = statistics.cell_counts.ravel(), len(statistics.conditions)
        if (unit := unit_of(statistics)) is None:
            return np.zeros(len(counts), np.intp), ()
        units, classes = cell_levels(statistics, unit), np.arange(len(counts)) % n_conditions
        factors: list[dict[str, Array]] = []
        is_between = n_conditions > 1 and is_nested(units[counts > 0], classes[counts > 0])
        if is_between and self.weights[:, :n_conditions].any():
            factors.append({str(c): classes == k for k, c in enumerate(statistics.conditions)})
        if moments := statistics.covariates:
            weighed = self.weights[:, n_conditions:].any(axis=0)
            keys = [key for key, on in zip(self.basis.keys(moments), weighed, strict=True) if on]
            within = {key[0] for key in varying_within(statistics, units)}
            # A unit may lack some features, so each cell's indicators are read where it has most.
            fullest = statistics.flat()[0].argmax(axis=1)
            columns = moments.means[np.arange(len(counts)), :, fullest].T
            names = dict.fromkeys(name for key in keys for name in term_of(key))
            for name in sorted(names, key=lambda name: role_of(name) in PLACES):
                own = zip(moments.keys, columns, strict=True)
                levels = {column_name(k): c for k, c in own if k[0] == name and is_factor(k)}
                factors += [levels] if levels and name not in within else []
        groups, labels = np.zeros(units.max() + 1, np.intp), [""] * (units.max() + 1)
        for levels in factors:
            marks = group_means(np.column_stack([*levels.values()]), counts, units).argmax(axis=1)
            finer = combine(groups, marks)
            is_few = finer.max() < (_MOST_CROSSED if groups.any() else _MOST_GROUPS)
            if is_few and np.bincount(finer).min() >= _SMALLEST_GROUP:
                pairs = zip(labels, np.array([*levels])[marks], strict=True)
                groups, labels = finer, [f"{old}:{new}".lstrip(":") for old, new in pairs]
        firsts = np.unique(groups, return_index=True)[1]
        return groups[units], tuple(labels[at] for at in firsts) if groups.any() else ()

    def is_served_by(self, system: System) -> bool:
        """Whether ``system`` is such a model of these statistics, with groups at least as fine."""
        groups, fitted = self.variance_groups()[0], system.design.variance_groups.values()
        is_same = system.statistics.domains == self.statistics.domains and system.tails is not None
        return is_same and is_nested(next(iter(fitted), 0 * groups), groups)

    def is_within(self, units: Array) -> bool:
        """Whether it is a difference between classes that nearly every unit has several of."""
        counts = self.statistics.cell_counts
        means, slopes = np.hsplit(self.weights, [counts.shape[1]])
        held = group_means(counts, np.ones(len(counts)), units[:: counts.shape[1]]) > 0
        is_difference = np.allclose(means.sum(axis=1), 0) and np.allclose(slopes, 0)
        return bool(is_difference and np.mean(held.sum(axis=1) > 1) > 0.8)

    def system(
        self, prior: str | FixedPrior, known_noise: Array | None, n_jobs: int | None = None
    ) -> System:
        """The model, given the estimator's ``prior``. Only the empirical one is changed."""
        statistics, components = self.statistics, choose_components(self.statistics)
        if prior != "empirical":
            return System.build(statistics, prior, known_noise, components)
        unit = unit_of(statistics)
        if unit == (ROW,) and Component(unit, False) not in components:
            components.append(Component(unit, False))
        is_unrepeated = known_noise is None and not statistics.squares.any()
        if is_unrepeated and len(statistics.conditions) > 1:
            statistics = replace(statistics, counts=(statistics.counts > 0).astype(float))
        components, twins = _distinct(statistics, components, is_unrepeated)
        basis, design, own = self._lay_out(statistics, components)
        start = _starting_prior(statistics, design, known_noise)
        if twins and design.group_names:  # What the groups differ in is then tau, and is learnt.
            start = replace(start, location=start.location + _LOPSIDED * ~design.is_correlation)
            twins = []
        split = np.isin(np.arange(len(start.location)), twins)

        def with_split(prior: Prior, spread: float) -> Prior:
            location = np.where(split, -_LOPSIDED * (unit == (ROW,)), prior.location)
            return replace(prior, location=location, spread=np.where(split, spread, prior.spread))

        def learnt(tails: Tails | None) -> System:
            system = System(statistics, basis, design, with_split(start, 1e-3), tails).learn()
            return replace(system, prior=with_split(system.prior, SPLIT_SPREAD))

        system = learnt(None)
        if own:
            system = learnt(learn_tails(system, own, n_jobs))
        return system if known_noise is not None else replace(system, prior=_moderated(system))

    def _lay_out(
        self, statistics: CellStatistics, components: list[Component]
    ) -> tuple[CovariateBasis, Design, list[int]]:
        """The fixed columns, the design, and which components are the units' random effects."""
        unit, (groups, names) = unit_of(statistics), self.variance_groups()
        own = [i for i, component in enumerate(components) if component.columns == unit]
        vague, basis = None, self.basis
        if unit and own and self.is_within(units := cell_levels(statistics, unit)):
            vague = own.pop(0)
            components[vague] = replace(components[vague], block=None)
            if moments := statistics.covariates:  # The offsets take in what is constant per unit.
                within = varying_within(statistics, units)
                keys = [key for key in basis.keys(moments) if key in within]
                basis = CovariateBasis.of_keys(moments, statistics.counts, keys)
        design = Design.build(statistics, len(basis.names), components)
        by_group = dict.fromkeys(own, groups) if names else {}
        return basis, replace(design, variance_groups=by_group, group_names=names, vague=vague), own

    def on_coefficients(self, system: System, new_sites: bool) -> Array:
        """The weights on all of the system's coefficients, of shape (n_rows, n_coefficients).

        Unless ``new_sites``, they take in the effects of the studies and sites in hand, each by
        its share of the people.
        """
        statistics, design = system.statistics, system.design
        means, slopes = np.hsplit(self.weights, [design.n_conditions])
        kept = np.isin(self.basis.names, system.basis.names)
        weights = system.fixed_weights(np.hstack([means, slopes[:, kept]]))
        unit, counts = unit_of(statistics), statistics.cell_counts
        # A study that gives a single estimate is itself the unit, as in a meta-analysis.
        has_people = not statistics.n_weighted and statistics.squares.any()
        for index, component in enumerate(design.components):
            is_place = role_of(component.columns[-1]) in PLACES and not new_sites
            if unit is None or not is_place or (component.columns == unit and not has_people):
                continue
            units = cell_levels(statistics, unit)[:: design.n_conditions]
            people = (
                counts.sum(axis=1) if component.columns == unit else 1 / np.bincount(units)[units]
            )
            places = cell_levels(statistics, component.columns)[:: design.n_conditions]
            holds = (group_means(counts, people, places) > 0)[:, means.any(axis=0)].all(axis=1)
            shares = np.bincount(places, people) * (holds if holds.any() else 1)
            total = design.typical[index] * means.sum(axis=1, keepdims=True)
            if component.slope and (name := component.name.rpartition("|")[0]) in self.basis.names:
                total = total + design.scale[index] * slopes[:, [self.basis.names.index(name)]]
            own = means if component.per_condition else total
            own = own[:, None] * (shares / shares.sum())[:, None]
            weights[:, design.positions[index]] = own.reshape(len(own), -1)
        return weights


def by_unit(fitted: CellStatistics, by_row: bool = True) -> CellStatistics:
    """What was fitted, by run or (if ``by_row``) by row where those are the units."""
    finer = fitted.finer
    if finer is None or len(finer.domains) < 2 or not (by_row or RUN in finer.effects.columns):
        return fitted
    parents = match_domains(fitted.effects, fitted.domains, [own[:-1] for own in finer.domains])

    def mean_squares(part: CellStatistics, groups: Array) -> Array:
        totals = (part.counts * part.means**2 + part.squares).sum(axis=(1, 2))
        counts = part.counts.mean(axis=2).sum(axis=1)
        return (np.bincount(groups, totals) + 1e-300) / (np.bincount(groups, counts) + 1e-300)

    gains = np.ones(len(parents))
    if len(fitted.domains) > 1 and not finer.n_weighted:  # A domain may have been rescaled.
        own = mean_squares(fitted, np.arange(len(fitted.domains)))
        gains = np.sqrt(mean_squares(finer, parents) / own)[parents]
    return as_fitted(finer, fitted, gains)


def _distinct(
    statistics: CellStatistics, components: list[Component], is_unrepeated: bool
) -> tuple[list[Component], list[int]]:
    """Without components that are another's twin or, unless they are the unit's, the noise's.

    Also returns the positions of the twins of the noise that are left.
    """
    occupied, unit = statistics.cell_counts.ravel() > 0, unit_of(statistics)
    levels = Design.build(statistics, 0, components).levels[occupied].T
    sizes = {c: len(np.unique(own)) for c, own in zip(components, levels, strict=True)}
    offsets = {c.columns: n for c, n in sizes.items() if not c.per_condition and not c.slope}
    kept: list[Component] = []
    twins = []
    for component, size in sizes.items():
        is_noise = is_unrepeated and not component.slope and size == occupied.sum()
        if component.per_condition and size == offsets[component.columns]:
            continue
        if not is_noise or component.columns == unit:
            twins += [len(kept)] * bool(is_noise)
            kept.append(component)
    return kept, twins


def _starting_prior(statistics: CellStatistics, design: Design, known_noise: Array | None) -> Prior:
    """All but flat in the fixed effects and the noise, before anything is learnt."""
    shape = len(design.is_correlation), design.n_fixed
    prior = Prior.build("empirical", statistics.pooled, shape, known_noise)
    used_df, precision = prior.used_df, _FLAT_PRECISION
    if design.vague is not None:  # Each further offset uses up a degree of freedom.
        units = design.levels[:, design.vague]
        seen = group_means(statistics.flat()[0], np.ones(len(units)), units) > 0
        used_df, precision = used_df + np.maximum(seen.sum(axis=0) - 1, 0), _VAGUE_PRECISION
    prior = replace(
        prior,
        fixed_precision=np.full(statistics.n_features, precision),
        used_df=np.minimum(used_df, statistics.pooled.count) * prior.varying,
        tail_df=_TAIL_DF,
    ).with_correlations(design.is_correlation)
    return prior if known_noise is not None else _with_noise(prior, 1e-6, prior.noise_guess)


def _moderated(system: System) -> Prior:
    """With a prior on the noise variance that is learnt across features (Smyth 2004).

    Features in different units disagree so much that nothing is borrowed.
    """
    prior = system.prior
    df = system.statistics.pooled.count - prior.used_df
    chosen = evenly(np.flatnonzero(prior.varying & (df >= 1)), _SAMPLED_FEATURES)
    if len(chosen) < 2:
        return prior
    noise, half = MarginalFit.at_centre(system.select(chosen), 1).solution.noise, df[chosen] / 2
    logs = np.log(noise) - digamma(half) + np.log(half)
    excess = max(logs.var(ddof=1) - polygamma(1, half).mean(), 0.0)
    variance = max(float(learnt_spread(excess, len(chosen))) ** 2, excess)
    return _with_noise(prior, 2 / variance, np.exp(logs.mean() - variance / 2))


def _with_noise(prior: Prior, df: float, scale: Array | float) -> Prior:
    return replace(
        prior,
        noise_df=np.where(prior.varying, df, prior.noise_df),
        noise_squares=np.where(prior.varying, df * scale, prior.noise_squares),
    )
