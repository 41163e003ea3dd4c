"""Validated examples on their way into, or out of, a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import map_threads, shares
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.domains import Domains, Effects
from bayes_fmri.data.groupings import Target
from bayes_fmri.data.roles import PLACES, role_of, text_key
from bayes_fmri.models.calibration.folds import FoldPlanner
from bayes_fmri.models.hierarchy.formula import CovariateKey, Formula, code

Result = TypeVar("Result")

#: The last domain column of examples by unit.
RUN, ROW = "(run)", "(row)"

_THREADED_SIZE, _WIDEST = 500_000, 4096
_MOST_ROW_UNITS = 5000


@dataclass(frozen=True)
class Batch:
    """Examples with their labels.

    Attributes
    ----------
    values : ndarray of shape (n_examples, n_features)
    domains : Domains
    conditions : ndarray of shape (n_conditions,)
        The sorted classes; one placeholder where there are none.
    condition_codes : ndarray of shape (n_examples,)
    covariate_keys : list of (name, level)
    covariates : ndarray of shape (n_examples, n_covariates)
    weights : ndarray of shape (n_examples, 1 or n_features), optional
        Known precisions of the examples.
    design : StudyDesign, optional
        Their labels.
    formula : Formula, optional
        What made the covariates.
    """

    values: Array
    domains: Domains
    conditions: Array
    condition_codes: Array
    covariate_keys: list[CovariateKey]
    covariates: Array
    weights: Array | None = None
    design: StudyDesign | None = None
    formula: Formula | None = None

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """The examples of batches that lie on one grid."""
        if len(batches) == 1:
            return batches[0]
        first, designs = batches[0], [batch.design for batch in batches if batch.design]
        domains = np.concatenate([batch.domains.codes for batch in batches])
        labels = {
            name: np.concatenate([design.labels[name] for design in designs])
            for name in designs[0].labels
            if all(name in design.labels for design in designs)
        }
        return replace(
            first,
            values=np.concatenate([batch.values for batch in batches]),
            domains=replace(first.domains, codes=domains),
            condition_codes=np.concatenate([batch.condition_codes for batch in batches]),
            covariates=np.concatenate([batch.covariates for batch in batches]),
            design=replace(designs[0], labels=labels, n_rows=len(domains)),
        )

    @property
    def cells(self) -> Array:
        """Each example's position in the flattened domain x condition grid."""
        return np.asarray(self.domains.codes * len(self.conditions) + self.condition_codes)

    def take(self, rows: slice | Array, features: slice | Array) -> "Batch":
        """Some examples and features, on the same grid. At least one of the two is a slice."""
        return replace(
            self,
            values=self.values[rows, features],
            domains=replace(self.domains, codes=self.domains.codes[rows]),
            condition_codes=self.condition_codes[rows],
            covariates=self.covariates[rows],
            weights=None if self.weights is None else take_features(self.weights[rows], features),
            design=None,
        )

    def by_unit(self, keep_rows: bool) -> "Batch | None":
        """With one person's runs, or unnamed people's rows, as domains; None if not needed."""
        design, domains = self.design, self.domains
        places = all(role_of(name) in PLACES for name in domains.effects.columns)
        if design is None or (len(domains.labels) > 1 and not places):
            return None
        names = design.named("session", "task", "run") or design.named("block")
        if names and len(domains.labels) == 1 and not (places and design.subjects.any()):
            column, codes = RUN, design.codes(*names)
            rows = np.unique(codes, return_index=True)[1]
            units: list[Any] = [
                ":".join(text_key(design.labels[n][row]) for n in names) for row in rows
            ]
        elif (
            keep_rows
            and design.n_rows <= _MOST_ROW_UNITS
            and not (design.named("subject") and design.subjects.any())
        ):
            if len(domains.labels) == design.n_rows > 1:
                return None
            column, rows = ROW, np.argsort(domains.codes, kind="stable")
            codes, units = np.argsort(rows), list(range(design.n_rows))
        else:
            return None
        labels = [
            (*domains.labels[domains.codes[row]], unit)
            for row, unit in zip(rows, units, strict=True)
        ]
        return replace(
            self, domains=Domains(Effects((*domains.effects.types, (column,))), labels, codes)
        )

    def in_units(self, units: Array) -> "Batch":
        """With values divided by ``units``, which has an entry for each of the batch's domains."""
        if (units == 1).all():
            return self
        divisor = units[self.domains.codes, None].astype(self.values.dtype)
        return replace(self, values=self.values / divisor)

    def planner(self, varying: Array) -> FoldPlanner:
        """What makes folds of these examples. ``varying`` marks the features that vary."""
        design = self.design and self.design.with_target(Target(self.condition_codes, False))
        features = np.flatnonzero(varying)
        return FoldPlanner.read(
            self.values, features, self.domains.codes, self.condition_codes, design
        )

    def covariates_for(self, keys: Sequence[CovariateKey]) -> Array:
        """The covariates as the columns ``keys`` of a fitted model."""
        columns = np.zeros((len(self.values), len(keys)))
        for key, column in zip(self.covariate_keys, self.covariates.T, strict=True):
            if key not in keys and isinstance(key[0], tuple) and not column.any():
                continue  # A combination of levels that none of these examples has.
            if key not in keys:
                known = [level for name, level in keys if name == key[0]]
                raise ValueError(
                    f"Covariate {key[0]!r} was fitted with "
                    f"{'numbers' if known == [None] else known} and now has "
                    f"{'numbers' if key[1] is None else repr(key[1])}."
                )
            columns[:, keys.index(key)] = column
        return columns


class Examples(NamedTuple):
    """Examples placed on a fit's grid, to be scored."""

    values: Array  # (n_examples, n_features)
    domains: Array  # (n_examples,) positions among the fitted domains, then the new ones
    classes: Array  # (n_examples,) zero where unknown
    covariates: Array  # (n_examples, n_covariates) standardised
    units: Array  # (n_examples,) what the values are divided by
    noise: Array  # (n_examples,) its domain's noise variance, in units of the fit's

    def take(self, rows: slice | Array) -> "Examples":
        """Some of the examples."""
        return Examples(*(array[rows] for array in self))

    def less(self, slopes: Array) -> "Examples":
        """With the effect of further ``slopes`` on the covariates taken from the values."""
        if not slopes.any():
            return self
        effect = (self.covariates * self.units[:, None]).astype(self.values.dtype)
        return self._replace(values=self.values - effect @ slopes.astype(self.values.dtype))


def read_covariates(design: StudyDesign, names: Sequence[str]) -> tuple[list[CovariateKey], Array]:
    """Numeric columns as they are, and an indicator for every level of the others."""
    columns: dict[CovariateKey, Array] = {}
    for name in names:
        if name not in design.labels:
            raise ValueError(
                f"Covariate {name!r} is neither a column of domains nor a level of X's index. "
                f"The columns at hand are {list(design.labels)}."
            )
        columns |= {(name, level): own for level, own in code(name, design.labels[name]).items()}
    values = np.array([*columns.values()], float).reshape(len(columns), design.n_rows)
    return list(columns), values.T.copy()


def take_features(array: Array, features: slice | Array) -> Array:
    """Select along the last axis, which has length one where all features share the values."""
    if array.shape[-1] == 1:
        return array
    if isinstance(features, slice):
        return np.ascontiguousarray(array[..., features])
    return array.take(features, -1)


def group_rows(codes: Array, n_groups: int) -> tuple[Array, Array]:
    """Row numbers ordered by group, and where each group starts (with the end last)."""
    order = codes.argsort(kind="stable")
    return order, codes[order].searchsorted(np.arange(n_groups + 1))


def map_columns(
    function: Callable[[Array, int, slice], Result], values: Array, n_jobs: int | None
) -> list[Result]:
    """Call ``function(array, first, block)`` on blocks of features, on threads.

    The block is ``array[:, first:]`` of a read-only C-ordered array, so kernels compile for one
    layout. Other layouts are copied a cache-sized block at a time.
    """
    direct = values.flags.c_contiguous

    def run(block: slice) -> Result:
        array = values.view() if direct else np.array(values[:, block], order="C")
        array.flags.writeable = False
        return function(array, block.start if direct else 0, block)

    width = _WIDEST if direct else min(_WIDEST, max(64, 2**18 // len(values)))
    threads = n_jobs if values.size > _THREADED_SIZE else 1
    return map_threads(run, shares(values.shape[1], width), threads)
