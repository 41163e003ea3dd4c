"""The study's design: who gave each row, where and when, and what varies within what."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import DEFAULT_TYPE, Domains, Effects, Label, Origin, repeated_label
from bayes_fmri.data.groupings import Grouping, Target, exchangeable, permute, stretches
from bayes_fmri.data.labels import (
    UNNAMED,
    check_distinct,
    combine,
    encode,
    given_columns,
    index_columns,
    is_coded,
    is_nested,
    require,
    unnamed_levels,
)
from bayes_fmri.data.roles import OCCASIONS, PLACES, Role, is_gathering, named, role_of

# More numbers of unknown name about each person than this are a table of phenotypes.
_MOST_CODES = 2


@dataclass(frozen=True, repr=False, eq=False)
class StudyDesign:
    """How a study's labels were read. Models, evaluation, mining and the readers all ask this.

    Make one with ``StudyDesign.read``, and ``print`` it. Codes count from zero and have shape
    (n_rows,).

    Attributes
    ----------
    labels : dict of str to ndarray
        Everything that came with the rows.
    n_rows : int
    effects : Effects
        The labels that are a model's domains.
    target : Target or None
    variables : tuple of str
        Labels that the caller uses as covariates, confounds or the target.

    Examples
    --------
    >>> labels = {"Participant": [1, 1, 2, 2, 3, 3, 4, 4], "visit": [1, 2] * 4}
    >>> design = StudyDesign.read(domains=labels, y=list("aaaabbbb"))
    >>> design.unit.name
    'subject'
    """

    labels: dict[str, Array]
    n_rows: int
    effects: Effects = Effects()  # noqa: RUF009
    target: Target | None = None
    variables: tuple[str, ...] = ()

    @classmethod
    def read(
        cls,
        X: Any = None,
        y: Any = None,
        domains: Any = None,
        *,
        effects: str | Effects | None = None,
        variables: Iterable[str] = (),
        n_rows: int | None = None,
    ) -> Self:
        """Read the levels of X's index and the columns of ``domains``, which win.

        Parameters
        ----------
        X : array-like or DataFrame, optional
        y : array-like or Target, optional
            Fractional numbers are a continuous target, and anything else is classes.
        domains : array-like or DataFrame, optional
        effects : str, optional
            As for the models. By default the people are the domains or, failing them, the one
            other grouping.
        variables : list of str
            Labels that are covariates, confounds or the target, and so no domains.
        n_rows : int, optional
            By default the length of X or of ``domains``.
        """
        if n_rows is None:
            n_rows = len(pd.DataFrame(domains) if X is None else X)
        given = given_columns(X, domains, n_rows)
        needed = effects.columns if isinstance(effects, Effects) else None
        unnamed = unnamed_levels(X, needed) if domains is None else {}
        labels, variables = unnamed | index_columns(X) | given, tuple(variables)
        for name in variables:
            if name in labels and is_coded(domains if name in given else X, name):
                labels[name] = np.array([v if pd.isna(v) else f"#{v}" for v in labels[name]], "O")
        target = y if y is None or isinstance(y, Target) else Target.read(y, n_rows)
        offered = [name for name in given if name not in variables]
        is_fitted = isinstance(effects, Effects)
        if effects is None:
            effects = cls(labels, n_rows, Effects(), target, variables)._infer_effects(offered)
        elif not isinstance(effects, Effects):
            effects = Effects.parse(effects)
        elif not effects.types and any(role_of(name) not in OCCASIONS for name in offered):
            raise ValueError(
                "The model was fitted without domains, so it cannot use domains= now. "
                "Pass domains= to fit as well."
            )
        is_lone = len(given) == 1 and not isinstance(domains, pd.DataFrame | Mapping)
        only = effects.columns[0] if len(effects.columns) == 1 else None
        if is_lone and only is not None and (UNNAMED in given or only not in labels):
            labels[only] = next(iter(given.values()))
        labels.pop(UNNAMED, None)
        design = cls(_under_names(labels, effects.columns), n_rows, effects, target, variables)
        if not is_fitted:
            design._check_ids()
        return design

    def with_target(self, target: Target) -> Self:
        """The same rows with another target."""
        other = replace(self, target=target)
        vars(other).update(_codes=self._codes)
        return other

    def codes(self, *names: str) -> Array:
        """Number the combinations of some labels' values, in their sorted order."""
        parts = [self._encoded(name)[1] for name in names]
        return parts[0] if len(parts) == 1 else combine(np.zeros(self.n_rows, np.intp), *parts)

    def named(self, *roles: Role) -> list[str]:
        """The labels that have one of the ``roles``, such as ``"site"``."""
        return named(self.labels, *roles)

    @cached_property
    def domains(self) -> Domains:
        """Each row's combination of the levels of ``effects``."""
        codes = self.codes(*self.effects.columns)
        rows = np.empty(codes.max(initial=0) + 1, np.intp)
        rows[codes] = np.arange(self.n_rows)
        parts = (self._encoded(name) for name in self.effects.columns)
        columns = [values[own[rows]].tolist() for values, own in parts]
        labels: list[Label] = list(zip(*columns, strict=True)) if columns else [()]
        return Domains(self.effects, labels, codes)

    @property
    def origins(self) -> list[Origin]:
        """The study or site of each domain, from the labels that are not among its effects."""
        places = [n for n in self.named("study", "site") if n not in self.effects.columns]
        return [
            (name, self.domains.labels[code], value)
            for name in (places if self.effects.types else [])
            for code, value in dict.fromkeys(
                zip(self.domains.codes.tolist(), self.labels[name].tolist(), strict=True)
            )
            if not pd.isna(value)
        ]

    @cached_property
    def subject_columns(self) -> tuple[str, ...]:
        """The labels that identify a person, the person's own last; none if nobody is named."""
        for name in self.named("subject")[:1]:
            return next((own for own in self.effects.types if own[-1] == name), (name,))
        others = [own for own in self.effects.types if role_of(own[-1]) not in PLACES]
        return max(others, key=lambda own: self.codes(*own).max(), default=())

    @cached_property
    def site_columns(self) -> tuple[str, ...]:
        """The labels that gather people: studies, sites, scanners and other domain types."""
        names = dict.fromkeys([*self.named(*PLACES), *self.effects.columns])
        person = self.subject_columns[-1:]
        return tuple(n for n in names if n not in person and role_of(n) not in OCCASIONS)

    @cached_property
    def sites(self) -> Array:
        """Each row's combination of the ``site_columns``."""
        return self.codes(*self.site_columns)

    @cached_property
    def subjects(self) -> Array:
        """Each row's person. If nobody is named, runs are one person's, and mere rows one each."""
        if self.subject_columns or self.named(*OCCASIONS):
            return self.codes(*self.subject_columns)
        return np.arange(self.n_rows)

    @cached_property
    def sessions(self) -> Array:
        """Each row's visit of one person to one place."""
        return combine(self.subjects, self.sites, self.codes(*self.named("session")))

    @cached_property
    def runs(self) -> Array:
        """Each row's acquisition. Runs may be numbered afresh in each session and task."""
        return combine(self.sessions, self.codes(*self.named("run", "task")))

    @cached_property
    def times(self) -> Array:
        """What puts the rows of a run in order: onsets, trial numbers, or else their positions."""
        for name in self.named("onset", "trial"):
            if role_of(name) == "onset" or (
                self.labels[name].dtype.kind in "iuf"
                and combine(self.runs, self.codes(name)).max() + 1 == self.n_rows
            ):
                return self.codes(name)
        return np.arange(self.n_rows)

    @cached_property
    def groupings(self) -> list[Grouping]:
        """Every way in which rows may share noise, each with several groups. Outermost first."""
        chain = [
            Grouping("site", self.site_columns, self.sites),
            Grouping("subject", self.subject_columns, self.subjects),
            Grouping("session", tuple(self.named("session")), self.sessions),
            Grouping("run", tuple(self.named("run", "task")), self.runs),
        ]
        for role in ("block", "trial"):
            if names := self.named(role):
                codes = combine(chain[-1].codes, self.codes(*names))
                chain.append(Grouping(role, tuple(names), codes))
        found = [one for one in chain if one.columns]
        for name in self._other_groupings():
            found += self._place(name)
        return [one for one in found if one.n_groups > 1 and (one.name != "trial" or one.repeats)]

    def grouping(self, name: str) -> Grouping:
        """The groups that a role or a label names. Runs, say, are each person's own."""
        role = "subject" if name in self.subject_columns[-1:] else role_of(name)
        if role == "subject":
            return Grouping(role, self.subject_columns, self.subjects)
        if role == "trial" or (role in ("session", "run", "block") and self.named(role)):
            rows = Grouping("row", (), np.arange(self.n_rows))
            lone = rows if role == "trial" else Grouping(role, (), self.codes())
            return next((one for one in self.groupings if one.name == role), lone)
        name = (
            self.named(role)[0] if name not in self.labels and role and self.named(role) else name
        )
        return Grouping(name, (name,), self.codes(name))

    @property
    def unit(self) -> Grouping:
        """The first of the ``units``."""
        return self.units[0]

    @cached_property
    def units(self) -> list[Grouping]:
        """The coarsest groups in which the target hardly varies; single rows if there are none.

        Their noise is confounded with the target, so folds and permutations keep them whole.
        Without labels to say so, they can be stretches of neighbouring rows. There are several
        kinds if they cross, as stimuli and stretches do.
        """
        if (target := self.target) is None:
            raise ValueError("The design was read without a target.")
        constant = [
            one
            for one in self.groupings
            if target.hardly_varies_within(one.codes)
            and (one.name in ("subject", "session", "run") or target.is_replicated_in(one.codes))
        ]
        found: list[Grouping] = []
        for one in sorted(constant, key=lambda one: one.n_groups):
            if not any(is_nested(one.codes, other.codes) for other in found):
                found.append(one)
        runs = self.runs if self.subject_columns or self.named(*OCCASIONS) else self.sites
        if not any(is_nested(runs, one.codes) for one in found):
            # A trial of several volumes is one step of the sequence.
            inside = [one for one in found if is_nested(one.codes, runs)][:1]
            steps = inside[0].codes if inside else np.arange(self.n_rows)
            first = np.unique(steps, return_index=True)[1]
            is_timed = bool(self.named("onset")) and not inside
            codes = stretches(target.take(first), runs[first], self.times[first], is_timed)
            if codes is not None and not any(is_nested(codes[steps], one.codes) for one in found):
                found = [one for one in found if not is_nested(one.codes, codes[steps])]
                found.append(Grouping("stretch", (), codes[steps]))
        return found or [Grouping("row", (), np.arange(self.n_rows))]

    @cached_property
    def blocks(self) -> list[Grouping]:
        """The groupings that hold whole units, and within which the target varies."""
        assert self.target is not None
        return exchangeable(self.target, self.unit, self.groupings)

    @cached_property
    def strata(self) -> list[Grouping]:
        """The groupings whose mean targets must earn nothing: the blocks, and those units cross."""
        assert self.target is not None
        return [
            one
            for one in self.groupings
            if any(one is block for block in self.blocks)
            or (
                one.name in ("site", "subject", "session", "run")
                and not any(is_nested(one.codes, unit.codes) for unit in self.units)
                and not is_nested(self.unit.codes, one.codes)
            )
        ]

    def permutation(self, random: np.random.Generator, within: Array | None = None) -> Array:
        """The row whose target each row takes, under the null that the features say nothing of it.

        Whole units move, within the ``blocks`` and the levels of ``within``.
        """
        blocks = [one.codes for one in self.blocks] + ([] if within is None else [within])
        block = combine(np.zeros(self.n_rows, np.intp), *blocks)
        return permute(self.unit.codes, block, self.times, random)

    @property
    def table(self) -> pd.DataFrame:
        """A row per grouping: its labels, its size, what it lies in, and what the target does."""
        rows = {}
        for one in self.groupings:
            outer = [o for o in self.groupings if o is not one and is_nested(one.codes, o.codes)]
            outer = [other for other in outer if other.n_groups < one.n_groups]
            rows[one.name] = {
                "labels": ", ".join(one.columns),
                "groups": one.n_groups,
                "within": max(outer, key=lambda other: other.n_groups).name if outer else "",
            }
            if self.target is not None and one.repeats:
                is_constant = self.target.hardly_varies_within(one.codes)
                rows[one.name]["target"] = "constant" if is_constant else "varies"
        return pd.DataFrame.from_dict(rows, orient="index").fillna("")

    def __repr__(self) -> str:
        lines = [f"Study design: {self.n_rows:,} rows"]
        lines += [self.table.to_string()] if self.groupings else []
        used = {name for one in self.groupings for name in one.columns}
        if others := [name for name in self.labels if name not in used]:
            lines.append(f"Labels that make no groups: {', '.join(others)}.")
        if self.target is not None:
            within = " and ".join(one.name for one in self.blocks)
            lines.append(f"The target is exchangeable by {self.unit.name}")
            lines[-1] += f", within {within}." if within else "."
        return "\n".join(lines)

    @cached_property
    def _codes(self) -> dict[str, tuple[Array, Array]]:
        return {}

    def _encoded(self, name: str) -> tuple[Array, Array]:
        if name not in self._codes:
            values, what = require(self.labels, name), f"{name!r} labels"
            if self._has_allowed_gaps(name, values):
                missing = pd.isna(values)
                distinct, present = encode(values[~missing], what)
                codes = np.full(self.n_rows, len(distinct))
                codes[~missing] = present
                self._codes[name] = distinct, codes
            else:
                self._codes[name] = encode(values, what)
        return self._codes[name]

    def _has_allowed_gaps(self, name: str, values: Array) -> bool:
        """A study without sessions may sit beside one with, but no person lacks only some runs."""
        if name in self.effects.columns or role_of(name) == "subject":
            return False
        missing = pd.isna(values)
        return bool(missing.any()) and (role_of(name) != "run" or is_nested(self.sessions, missing))

    def _other_groupings(self) -> list[str]:
        """Stimuli and labels of unknown name whose values repeat, unless they spell the target."""
        taken = {*self.variables, *self.effects.columns, *self.named("subject")[:1]}
        found, phenotypes = [], []
        for name, values in self.labels.items():
            if name in taken or role_of(name) not in (None, "stimulus", "subject"):
                continue
            if not _are_names(values):
                continue
            codes = pd.factorize(values, use_na_sentinel=False)[0]
            is_target = self.target is not None and self.target.is_spelt_by(values, codes)
            if self._may_be_phenotype(name, codes):
                phenotypes.append(name)
                # A test that only patients took says no more than who they are.
                if self.target is not None:
                    is_target |= len(np.unique(self.target.values[pd.notna(values)])) < 2
            if codes.max(initial=0) + 1 < self.n_rows and not is_target:
                found.append(name)
        return [name for name in found if name not in phenotypes or len(phenotypes) <= _MOST_CODES]

    def _may_be_phenotype(self, name: str, codes: Array) -> bool:
        """Whether a label of unknown name is a number or has gaps, and is one for each visit."""
        if not self.subject_columns or role_of(name) or is_gathering(name):
            return False
        values = pd.Series(self.labels[name]).infer_objects()
        return (values.dtype.kind in "biuf" or values.hasnans) and is_nested(self.sessions, codes)

    def _place(self, name: str) -> list[Grouping]:
        """What a further label groups: people or stimuli, and parts of a person or of a run."""
        codes = pd.factorize(self.labels[name])[0]
        # Those who have no family, say, are not one family.
        whole = combine(np.where(codes < 0, codes.max() + 1 + self.subjects, codes))
        found = [Grouping(name, (name,), whole)]
        for outer, codes in (("session", self.sessions), ("run", self.runs)):
            part = Grouping(f"{name} in {outer}", (name,), combine(codes, whole))
            if part.n_groups > max(codes.max() + 1, found[-1].n_groups) and part.repeats:
                found.append(part)
        return found

    def _infer_effects(self, offered: list[str]) -> Effects:
        """People if they are named, otherwise the innermost other grouping."""
        people = self.named("subject")
        unknown = [n for n in offered if role_of(n) is None and _are_names(self.labels[n])]
        role = role_of(offered[0]) if offered else None
        is_detail = role not in (None, "subject", *PLACES) and bool(people)
        is_detail |= role in ("stimulus", "onset", "trial") and len(self.labels) > 1
        if len(offered) == 1 and not is_detail:
            name = offered[0]
        elif people:
            name = people[0]
        else:
            names = [name for name in self._other_groupings() if role_of(name) is None]
            names += [name for name in self.named(*PLACES) if name not in self.variables]
            codes = {n: pd.factorize(self.labels[n], use_na_sentinel=False)[0] for n in names}
            inner = [
                n for n in names if all(is_nested(codes[n], other) for other in codes.values())
            ]
            names = names or [n for n in unknown if len(pd.unique(self.labels[n])) < self.n_rows]
            if names and not inner:
                raise ValueError(
                    f"The labels {names} group the rows, and none is known as the person. Say "
                    "which are domain types with effects=, such as 'study/subject' (nested) or "
                    "'study + subject' (crossed)."
                )
            if not inner:
                return Effects()
            name = inner[0]
        for other in sorted({*unknown, *self.named("study", "site")} - {name}):
            own, codes = (
                pd.factorize(self.labels[n], use_na_sentinel=False) for n in (name, other)
            )
            if not is_nested(own[0], codes[0]):
                pairs = np.unique(np.column_stack([own[0], codes[0]]), axis=0)
                label = own[1].tolist()[np.argmax(np.bincount(pairs[:, 0]) > 1)]
                raise repeated_label(name or DEFAULT_TYPE, label, other)
        return Effects(((name or DEFAULT_TYPE,),))

    def _check_ids(self) -> None:
        for columns in {*self.effects.types, self.subject_columns} - {()}:
            values, codes = self._encoded(columns[-1])
            if values.dtype.kind in "OU":
                # A nested label only has to differ from those under the same parent.
                pairs = np.unique(self.codes(*columns[:-1]) * len(values) + codes)
                for own in np.split(pairs, np.flatnonzero(np.diff(pairs // len(values))) + 1):
                    check_distinct(values[own % len(values)].tolist(), columns[-1])
        for name in self.named(*PLACES):
            if name not in self.effects.columns:
                check_distinct(self._encoded(name)[0].tolist(), name)


def _are_names(values: Array) -> bool:
    """Whether values could name groups, unlike a measurement such as a reaction time."""
    return values.dtype.kind != "f" or not (np.nan_to_num(values) % 1).any()


def _under_names(labels: dict[str, Array], names: tuple[str, ...]) -> dict[str, Array]:
    """``labels`` with each of ``names`` among them: ``participant_id`` answers for ``subject``."""
    for name in names:
        role = role_of(name)
        is_usual = role is not None and role in (name, "subject")
        others = [n for n in labels if is_usual and role_of(n) == role and n not in names]
        if name not in labels and len(others) == 1:
            labels = {name if key == others[0] else key: values for key, values in labels.items()}
    if lacking := [name for name in names if name not in labels]:
        raise ValueError(
            f"The model needs each example's {' and '.join(map(repr, lacking))}, and "
            + (f"the columns at hand are {[*labels]}. " if labels else "none was given. ")
            + "Pass domains= (a table with a column for each name in effects), or make them "
            "levels of X's index."
        )
    return labels
