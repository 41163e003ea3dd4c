"""A classifier of studies that ran different conditions: one model for each group that shares them.

Means exist only for the conditions that a group ran, so time and memory follow the cells that have
examples, and a new study leaves the others as they were.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import wraps
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import log_softmax, logsumexp
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.features import refuse_infinity
from bayes_fmri.models.calibration.studies import Studies
from bayes_fmri.models.calibration.units import EFFECTIVE_FEATURES
from bayes_fmri.models.estimators.adapting import AdaptingClassifier
from bayes_fmri.models.estimators.base import HierarchicalModel
from bayes_fmri.models.estimators.fitting import fitting, unfitted
from bayes_fmri.models.hierarchy.batch import Batch
from bayes_fmri.models.hierarchy.contrasts import contrast_weights
from bayes_fmri.models.hierarchy.statistics import CellStatistics

_ON_ONE_GRID = ("statistics_", "means_fit_", "domain_units_", "domain_noise_", "hidden_dims_")
_FEATURES = ("n_features_in_", "feature_names_in_", "column_numbers_", "space_")


class PartsClassifier(AdaptingClassifier):
    """Knows which conditions each study ran, and hands its examples to that study's part."""

    studies_: Studies | None = None
    parts_: list[Any] | None = None
    groups_: list[int]  # Each study's position among the parts.
    _has_parts = False  # Whether studies that ran different conditions get a model each.

    def __sklearn_is_fitted__(self) -> bool:
        return bool(self.parts_) or "means_fit_" in vars(self)

    def __getattr__(self, name: str) -> Any:
        """A model with parts lays out every domain and condition only for results that need it."""
        if name not in _ON_ONE_GRID or not self.parts_:
            return object.__getattribute__(self, name)
        if vars(self).get("whole_") is None:
            self.whole_ = self._whole()
        return getattr(self.whole_, name)

    def adapt(self, X: Any, domains: Any = None) -> Self:
        """A copy that has learnt each domain's offset and scale from examples without labels.

        The examples may be of any mixture of the classes, and may be those to predict. Pass all
        new people together: their batches tell each other what mixture to expect. Where the class
        belongs to the person, as a diagnosis does, it is their site that is adapted to.
        """
        batch = self._read_unlabelled(X, domains)
        refuse_infinity(batch.values)

        def adapt(grid: Self, own: Batch) -> Self:
            counts = _class_counts(grid.means_fit_.statistics, self.studies_)
            return grid._adapted(own, self.studies_, counts)

        if not self.parts_:
            return adapt(self, batch)
        adapted = copy(self)
        adapted.parts_ = list(self.parts_)
        for index, part, rows, _ in self._shared_out(batch):
            adapted.parts_[index] = adapt(part, some_rows(batch, rows))
        return adapted

    def study(self, name: Any) -> Self:
        """The model of one study's conditions, with its own maps, contrasts and draws."""
        check_is_fitted(self)
        names = self.studies_.names if self.studies_ else []
        if name not in names:
            raise ValueError(f"{name!r} is not a fitted study. They begin {names[:5]}.")
        return copy(self.parts_[self.groups_[names.index(name)]] if self.parts_ else self)

    @wraps(HierarchicalModel.contrast)
    def contrast(self, contrast: Any = None, *arguments: Any, **options: Any) -> Any:
        able = []
        for part in self.parts_ or () if isinstance(contrast, str | Mapping) else ():
            with suppress(ValueError):
                contrast_weights(contrast, part.classes_.tolist(), [])
                able.append(part)
        model = able[0] if len(able) == 1 else self
        return HierarchicalModel.contrast(model, contrast, *arguments, **options)

    def summary(self) -> pd.Series:
        """What was fitted, and the typical size of each source of variation."""
        if not self.parts_ or not self.studies_:
            return super().summary()
        rows: dict[str, object] = {"features": self.n_features_in_, "classes": len(self.classes_)}
        for index, part in enumerate(self.parts_):
            names = np.array(self.studies_.names, object)[np.equal(self.groups_, index)]
            counts = part.statistics_.cell_counts
            rows[f"{self.studies_.column} {', '.join(map(str, names))}"] = (
                f"{counts.sum():.0f} examples, {len(counts)} domains, {counts.shape[1]} classes"
            )
        return pd.Series(rows, name="fit")

    def _borrow(self, parts: list[Any], started: dict[int, Batch]) -> None:
        """Let the parts that were just ``started``, from these examples, borrow from the others."""

    def _whole(self) -> Any:
        """The means of all parts on one grid of every domain and condition."""
        joint = blank(self)
        joint.batches_, joint.hidden_dims_ = [], []
        joint._fit_statistics(CellStatistics.merge(part.statistics_ for part in self.parts_ or ()))
        return joint

    def _learn(self, batch: Batch, classes: Any) -> None:
        """Start from ``batch`` or add it, in parts if its studies ran different conditions."""
        assert batch.design is not None
        is_fitted, earlier, studies = self.__sklearn_is_fitted__(), self.studies_, None
        if is_fitted and not earlier:
            earlier = studies_in(self.statistics_)
        if earlier or not is_fitted:
            studies = Studies.read(batch.design, batch.conditions[batch.condition_codes], earlier)
        settled = self.groups_ if self.parts_ else [0] * len(earlier.names if earlier else ())
        if studies and self._has_parts and any(groups := studies.groups(settled)):
            known = self.classes_ if is_fitted else batch.conditions
            self.parts_ = own = self._added_to_parts(batch, studies, groups)
            for name in (*_ON_ONE_GRID, "whole_", "decoder_", "usual_examples_", "batches_"):
                self.__dict__.pop(name, None)
            self.groups_, self.classes_, self.adaptation_ = groups, known, None
            counts = np.concatenate([p.class_prior_ * p.statistics_.cell_counts.sum() for p in own])
            self._set_classes(np.concatenate([part.classes_ for part in own]), counts, classes)
        elif is_fitted:
            self._add(batch, classes)
        else:
            self._start(self._summarize(batch), [batch], classes)
        self._set_studies(studies)

    def _set_studies(self, studies: Studies | None) -> None:
        self.studies_ = studies
        if studies and not self.parts_:
            self._count_classes(studies)

    def _count_classes(self, studies: Studies) -> None:
        """Set the class priors of one grid, given which studies could give which class."""
        self._set_classes(self.statistics_.conditions, _class_counts(self.statistics_, studies))

    def _added_to_parts(self, batch: Batch, studies: Studies, groups: list[int]) -> list[Any]:
        """The parts with the examples of ``batch`` added, each to its study's."""
        owner = _owners(studies, groups, batch)
        if (owner < 0).any():
            raise ValueError(
                "The studies ran different conditions, so every example needs its "
                f"{studies.column!r} label, and row {owner.argmin()} has none."
            )
        parts, started = [copy(part) for part in self.parts_ or ()], {}
        if not parts and self.__sklearn_is_fitted__():
            parts = [copy(self).set_params(priors=None)]
            parts[0].classes_, parts[0].studies_ = self.statistics_.conditions, None
            parts[0]._count_classes(studies)
        for index in np.unique(owner):
            own = some_rows(batch, np.flatnonzero(owner == index))
            if index == len(parts):
                parts.append(blank(self))
                started[index] = own
            with fitting(part := parts[index], afresh=False):
                if index in started:
                    part._start(part._summarize(own), [own], None)
                else:
                    part._add(own, None)
                part._count_classes(studies)
        self._borrow(parts, started)
        return parts

    def _shared_out(self, batch: Batch) -> Iterator[tuple[int, Any, Array, Array]]:
        """Each part with its place, the rows that may be its own, and which lack a known study."""
        assert self.studies_ is not None
        owner = _owners(self.studies_, self.groups_, batch)
        for index, part in enumerate(self.parts_ or ()):
            if (rows := np.flatnonzero((owner == index) | (owner < 0))).size:
                yield index, part, rows, owner[rows] < 0

    def _scores(self, batch: Batch, posterior: Any) -> Array:
        """Log probabilities up to a constant for each example, (n_examples, n_classes)."""
        if self.parts_ and posterior is not None:
            raise ValueError(
                "The studies ran different conditions, so each has its own posterior. Sample and "
                "predict with model.study(name)."
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.parts_:
                scores = self._scores_in_parts(batch)
            else:
                scores = self._evidence(batch, posterior) + np.log(self.class_prior_)
        if self.studies_:
            study = self.studies_.find(batch.design, len(scores))
            scores[~self.studies_.possible(self.classes_)[study]] = -np.inf
        return scores

    def _scores_in_parts(self, batch: Batch) -> Array:
        scores = np.full((len(batch.values), len(self.classes_)), -np.inf)
        for _, part, rows, unknown in self._shared_out(batch):
            own, columns = some_rows(batch, rows), np.searchsorted(self.classes_, part.classes_)
            priors, found = self.class_prior_[columns], part._evidence(own, None)
            found += np.log(part.class_prior_ if self.priors is None else priors)
            if unknown.any() and priors.any():
                chance = _log_density(part.statistics_, own.values[unknown]) + np.log(priors.sum())
                found[unknown] = log_softmax(found[unknown], axis=1) + chance[:, None]
            scores[np.ix_(rows, columns)] = np.logaddexp(scores[np.ix_(rows, columns)], found)
        return scores

    def _read_unlabelled(self, X: Any, domains: Any) -> Batch:
        check_is_fitted(self)
        return self._read_labels(self._read_values(X, reset=False), X, domains, reset=False)

    def _read_labels(self, *arguments: Any, **options: Any) -> Batch:
        reader = self.parts_[0] if self.parts_ else self
        return HierarchicalModel._read_labels(reader, *arguments, **options)


def blank(model: Any) -> Any:
    """An unfitted copy that knows the model's features, and leaves the class priors to it."""
    part = unfitted(model)
    vars(part).update(
        {name: v for name, v in vars(model).items() if name in _FEATURES}, priors=None
    )
    return part


def some_rows(batch: Batch, rows: Array) -> Batch:
    """Some examples, on a grid of their own domains and classes."""
    assert batch.design is not None
    labels = {name: values[rows] for name, values in batch.design.labels.items()}
    design = replace(batch.design, labels=labels, n_rows=len(rows), target=None)
    used, codes = np.unique(batch.condition_codes[rows], return_inverse=True)
    batch = replace(batch.take(rows, slice(None)), domains=design.domains, design=design)
    return replace(batch, conditions=batch.conditions[used], condition_codes=codes)


def studies_in(statistics: CellStatistics) -> Studies | None:
    """The studies that the cells' labels name."""
    domains, conditions = np.nonzero(statistics.cell_counts)
    return Studies.read(_design_of(statistics, domains), statistics.conditions[conditions])


def _class_counts(statistics: CellStatistics, studies: Studies | None) -> Array:
    """What the classes' usual shares are proportional to."""
    counts = statistics.cell_counts
    if studies is None or counts.all() or not any(studies.is_task):
        return np.asarray(counts.sum(axis=0))
    design = _design_of(statistics, np.arange(len(counts)))
    return studies.class_counts(design, statistics.conditions, counts)


def _design_of(statistics: CellStatistics, domains: Array) -> StudyDesign:
    """With a row for each of ``domains``."""
    table = pd.DataFrame(statistics.domains, columns=list(statistics.effects.columns))
    for name in {name for name, _, _ in statistics.origins}:
        places = {label: value for column, label, value in statistics.origins if column == name}
        table[name] = [places.get(label) for label in statistics.domains]
    labels = {str(name): column.to_numpy()[domains] for name, column in table.items()}
    return StudyDesign(labels, len(domains), statistics.effects)


def _owners(studies: Studies, groups: list[int], batch: Batch) -> Array:
    """Each example's part; -1 if its study is unknown."""
    return np.asarray(np.append(groups, -1)[studies.find(batch.design, len(batch.values))])


def _log_density(statistics: CellStatistics, values: Array) -> Array:
    """How well a part's classes explain examples, if their features were only a few."""
    counts, pooled = statistics.counts, statistics.pooled
    totals = counts.sum(axis=0)
    means = (counts * statistics.means).sum(axis=0) / np.maximum(totals, 1) - pooled.mean
    variance = (pooled.total_squares - (totals * means**2).sum(axis=0)) / np.maximum(
        pooled.count, 1
    )
    present = ~np.isnan(values) & (variance > 1e-12 * variance.max())
    variance = np.where(present.any(axis=0), variance, 1.0)
    gaps = np.where(present, values - pooled.mean, 0.0)
    misfit = present @ (means**2 / variance + np.log(variance)).T - 2 * gaps @ (means / variance).T
    misfit += (gaps**2 @ (1 / variance))[:, None]
    misfit *= EFFECTIVE_FEATURES / np.maximum(present.sum(axis=1, keepdims=True), 1)
    return np.asarray(logsumexp(-misfit / 2, axis=1) - np.log(len(means)))
