"""Who is compared with whom: scans pooled by person, the outcome, and what is adjusted for."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.domains import Effects
from bayes_fmri.data.groupings import Target
from bayes_fmri.data.labels import combine, is_nested, ranks_within, require
from bayes_fmri.data.roles import PLACES, named, role_of

# A label whose groups are larger on average is a trait, such as a medication, and no family.
_LARGEST_FAMILY = 5


@dataclass(frozen=True)
class Who:
    """Which columns name people and sites; the fields are arguments of ``compare_networks``."""

    person: str | None
    within: str | None
    effects: str | None

    def labels(self, metadata: pd.DataFrame, by: str, covariates: list[str]) -> pd.DataFrame:
        """Each scan's ``subject``, ``site``, ``scanner``, ``session`` and other groupings.

        Its ``scanner`` is where it was made, and its ``site`` the set of all the person's scanners.
        Sessions count from zero within each person.
        """
        given = {"subject": self.person, "site": None if self.within == "site" else self.within}
        table = metadata.assign(**{k: require(metadata, n) for k, n in given.items() if n})
        effects = self.effects or ("subject" if self.person and not self.within else None)
        ids = [*named(table, "subject")[:1], *(Effects.parse(effects).columns if effects else ())]
        places, sessions = named(table, *PLACES), named(table, "session")[:1]
        known = {name: require(table, name) for name in [*ids, *places, *sessions]}
        known = known if ids else known | {"subject": np.arange(len(table))}
        design = StudyDesign.read(domains=known, effects=effects)
        places = ["site"] if given["site"] else [n for n in places if self.within and n != by]
        people, own = design.subjects, design.codes(*places)
        visited = np.zeros((people.max() + 1, own.max() + 1), bool)
        visited[people, own] = True
        sites = np.unique(visited, axis=0, return_inverse=True)[1].ravel()[people]
        taken = {by, *covariates, *ids, *given.values()}
        others = [name for name in table if name not in taken and role_of(name) is None]
        visits = ranks_within(people, design.codes(*sessions))
        return table[others].assign(subject=people, site=sites, scanner=own, session=visits)


@dataclass(frozen=True)
class Cohort:
    """A row for each person or, if they are ``paired``, for each person and outcome."""

    pooling: sparse.csr_array  # (rows, scans) ones
    outcome: Array  # (rows,) numbers, or 1 for the first of ``levels`` and 0 for the second
    levels: list[Hashable]  # Empty if the outcome is continuous.
    covariates: Array  # (rows, columns)
    design: StudyDesign  # Of the rows.
    strata: Array  # (rows,) the blocks within which the design permutes
    families: list[Array]  # (rows,) for each label that may name families
    paired: bool

    @classmethod
    def read(
        cls, metadata: pd.DataFrame, usable: Array, by: str, levels: list[Hashable],
        covariates: str | Sequence[str], who: Who,
    ) -> Self:  # fmt: skip
        """Find the design of the ``usable`` scans."""
        names = [covariates] if isinstance(covariates, str) else list(covariates)
        table, scans = metadata[usable], np.flatnonzero(usable)
        for name in names:
            if missing := pd.isna(require(table, name)).sum():
                raise ValueError(
                    f"The covariate {name!r} is missing for {missing} scans. Leave them out, or "
                    "fill in their values."
                )
        outcome = (table[by] == levels[0] if levels else table[by]).to_numpy(float)
        labels = who.labels(table, by, names)
        people = labels["subject"].to_numpy()
        places, visits = (labels.pop(name).to_numpy() for name in ("scanner", "session"))
        kept = ~_constant_in(people, outcome)
        paired = _is_paired(people, outcome, kept, bool(levels))
        rows = combine(people, pd.factorize(outcome)[0]) if paired else people
        if paired and not kept.all():
            warnings.warn(
                f"{len(set(people[~kept]))} of {people.max() + 1} people have only one value of "
                f"{by!r} and are left out.",
                stacklevel=3,
            )
            usable = np.isin(np.arange(len(usable)), scans[kept])
            return cls.read(metadata, usable, by, levels, names, who)

        pooling = sparse.csr_array(
            (np.ones(len(rows)), (rows, scans)), (rows.max() + 1, len(usable))
        )
        average = pooling[:, scans] / pooling.sum(axis=1)[:, None]
        numbers = pd.get_dummies(table[names].infer_objects()) if names else table[[]]
        nuisance = [numbers.to_numpy(float)]
        # Blocks cannot hold a place that changes within a person, so it is adjusted for.
        nuisance.append(places[:, None] == np.unique(places[~_constant_in(people, places)]))
        if paired and levels and _is_crossover(people, visits, outcome):
            nuisance.append(visits[:, None])
        adjusted = average @ np.hstack(nuisance)
        first = np.unique(rows, return_index=True)[1]
        outcome = outcome[first] if paired else np.round(average @ outcome, 12)
        # What a person has throughout, such as a family, may also tie people together.
        lasting = [name for name in labels if is_nested(people, pd.factorize(labels[name])[0])]
        labels = labels[lasting].iloc[first].reset_index(drop=True)
        target = Target((outcome > 0.5).astype(np.intp) if levels else outcome, not levels)
        labels = labels.assign(run=labels.index) if paired else labels
        design, strata, families = _read_design(labels, target)
        cohort = cls(pooling, outcome, levels, adjusted, design, strata, families, paired)
        cohort._check(by, names)
        return cohort

    def _check(self, by: str, covariates: list[str]) -> None:
        if _constant_in(self.strata, self.outcome).all():
            names = [one.name for one in self.design.blocks]
            raise ValueError(
                f"{by!r} does not vary within {' and '.join(names) or 'these scans'}, so their "
                "effects cannot be told apart. Pass within=None to compare them regardless."
            )
        left, freedom = self.residuals(self.outcome[:, None])
        if freedom[0] < 2:
            raise ValueError(f"There are too few people to test {by!r}.")
        if not left.any():
            raise ValueError(
                f"Sites and the covariates {covariates} leave nothing of {by!r} to test."
            )

    def pool(self, values: Array, weights: Array) -> Array:
        """Each row's weighted mean of (scans, columns) ``values``; NaN where it has none."""
        if self.pooling.nnz == len(self.outcome):
            return np.asarray(values[self.pooling.indices])
        weighted = (self.pooling * weights).astype(values.dtype)
        with np.errstate(invalid="ignore"):
            return np.asarray(weighted @ np.nan_to_num(values) / (weighted @ ~np.isnan(values)))

    def means(self, values: Array) -> dict[str, Array]:
        """The mean of pooled ``values`` at each level, or over all rows."""
        sets = {f"mean_{level}": self.outcome == 1 - at for at, level in enumerate(self.levels)}
        sets = sets or {"mean": np.ones(len(values), bool)}
        rows, present = np.array([*sets.values()], values.dtype), ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            means = rows @ np.where(present, values, 0) / (rows @ present)
        return dict(zip(sets, means.astype(np.float64), strict=True))

    def residuals(
        self, values: Array, present: Array | None = None, weights: Array | None = None
    ) -> tuple[Array, Array]:
        """Columns less their fit on strata and covariates, and the degrees of freedom left.

        Each column is fitted on the rows where it is ``present``, and is 0 in the others.
        """
        present = np.ones((len(values), 1), bool) if present is None else present
        weights = np.ones(len(values)) if weights is None else weights
        strata = sparse.csr_array((weights, (self.strata, np.arange(len(values)))))
        counts = strata @ present
        basis: list[Array] = []

        def without_fit(columns: Array) -> Array:
            columns = np.where(present, columns, np.float64(0))
            size = column_dot(columns, columns)
            columns -= (strata @ columns / counts.clip(1e-150))[self.strata] * present
            for unit in basis:
                columns -= unit * column_dot(unit * weights[:, None], columns)
            return columns * (column_dot(columns, columns) > 1e-20 * size)

        for covariate in self.covariates.T:
            left = without_fit(covariate[:, None])
            basis.append(left / np.sqrt(weights @ left**2).clip(1e-150))
        freedom = (counts - 1).clip(0).sum(axis=0) - sum(unit.any(axis=0) for unit in basis)
        return without_fit(values), freedom

    def shuffled(self, outcome: Array, count: int, rng: np.random.Generator) -> Array:
        """``count`` null outcomes in each way that people may be exchangeable; (rows, draws).

        Relatives are alike, and so whole families also change sign. People's slopes differ, so
        beyond two rows each, whole people change sign and are not permuted.
        """
        people, flipped, draws = self.design.subjects, self.families, []
        if 1 < people.max() + 1 < len(people) / 2:
            flipped = [people, *flipped]
        else:
            draws = [outcome[self.design.permutation(rng)] for _ in range(count)]
        for groups in flipped:
            draws += [outcome * rng.choice([-1, 1], groups.max() + 1)[groups] for _ in range(count)]
        return np.column_stack(draws)


def read_outcome(
    metadata: pd.DataFrame, by: str, levels: Sequence[Hashable] | None
) -> tuple[list[Hashable], Array]:
    """The two levels compared, or none for numbers, and which scans have an outcome."""
    require(metadata, by)
    values = metadata[by].infer_objects()
    labels = values.dropna().unique().tolist()
    if levels is None and len(labels) > 2 and values.dtype.kind in "iuf":
        return [], np.isfinite(values.to_numpy(float, na_value=np.nan))
    present = sorted(labels, key=lambda label: (isinstance(label, str), label))
    chosen = present if levels is None else list(levels)
    if len(chosen) != 2 or len(set(chosen) & set(present)) != 2:
        raise ValueError(f"levels must name two of the labels in {by!r}, which are {present[:10]}.")
    return chosen, values.isin(chosen).to_numpy()


def _is_paired(people: Array, outcome: Array, varies: Array, has_levels: bool) -> bool:
    """Whether the outcome varies within more people than could be compared with each other."""
    others = outcome[~varies][np.unique(people[~varies], return_index=True)[1]]
    n_between = min(others.sum(), (1 - others).sum()) if has_levels else len(others)
    is_common = len(set(people[varies])) > n_between
    return bool(is_common and not Target(outcome, True).hardly_varies_within(people))


def _is_crossover(people: Array, visits: Array, outcome: Array) -> bool:
    """Whether each visit has one of two outcomes, and a quarter of people or more start with each.

    With fewer, it is a study of before and after, and adjusting for the order leaves no power.
    """
    starters = [len(set(people[(visits == 0) & (outcome == level)])) for level in (0, 1)]
    return is_nested(combine(people, visits), outcome) and 4 * min(starters) >= sum(starters)


def _read_design(labels: pd.DataFrame, target: Target) -> tuple[StudyDesign, Array, list[Array]]:
    """The design, its strata, and the small groups of people in which the outcome runs.

    A label of unknown name may be a unit but no block, or a score that goes with the outcome
    would be adjusted for unasked.
    """
    design = StudyDesign.read(y=target, domains=labels, effects="subject")
    others = {one.name: one.codes for one in design.groupings if role_of(one.name) is None}
    others = {name: others[name] for name in others if name not in (u.name for u in design.units)}
    design = replace(design, labels={k: v for k, v in design.labels.items() if k not in others})
    strata = combine(design.codes(), *(one.codes for one in design.blocks))
    small = (one for one in others.values() if np.bincount(one)[one].mean() <= _LARGEST_FAMILY)
    return design, strata, [one for one in small if target.differs_between(one, strata)]


def _constant_in(groups: Array, values: Array) -> Array:
    """For each row, whether all of its group have one value."""
    return np.asarray(pd.Series(values).groupby(groups).transform("nunique") == 1)


def column_dot(first: Array, second: Array) -> Array:
    """The inner product of each column with its fellow."""
    return np.asarray(np.einsum("i...,i...->...", first, second))
