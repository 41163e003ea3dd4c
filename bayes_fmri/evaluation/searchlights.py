"""Where a class can be decoded: cross-validation in every neighbourhood of features."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import clone, is_classifier

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.domains import domain_names
from bayes_fmri.data.features import refuse_infinity
from bayes_fmri.data.labels import combine
from bayes_fmri.evaluation.balanced import HeldOut
from bayes_fmri.evaluation.local_decoders import as_local
from bayes_fmri.evaluation.neighbourhoods import Neighbourhoods
from bayes_fmri.evaluation.parallel import on_threads, run_all, side_by_side
from bayes_fmri.evaluation.scores import Scoring, Within, record
from bayes_fmri.evaluation.splits import Split, Splitter
from bayes_fmri.evaluation.task import DecodingTask, read_task, settings
from bayes_fmri.evaluation.workflows import MODEL, Workflow, make_workflow
from bayes_fmri.inference.report import Report

_FITTED_AT_ONCE, _BEST_SHOWN = 32, 5


@dataclass(frozen=True, repr=False, eq=False)
class Searchlight(Report):
    """What ``searchlight`` returns. Pass it to ``group_accuracy`` for inference.

    Maps have the dim ``feature``, the centre of a neighbourhood, or with an atlas ``region``.

    Attributes
    ----------
    predicted : ndarray of shape (n_tested, n_neighbourhoods)
        Positions in ``held_out.classes``; -1 where the row had no data.
    held_out : HeldOut
        The tested ``rows``, in the order of the folds, with their ``truth``.
    neighbourhoods : Neighbourhoods
    folds : list of (train, test)
    separately : bool
    design : str
    study_design : StudyDesign
    estimator : classifier or Pipeline
        Not fitted.

    Examples
    --------
    >>> from sklearn.naive_bayes import GaussianNB
    >>> X, y = np.random.default_rng(0).normal(size=(20, 4)), np.arange(20) % 2
    >>> X[:, 2:] += 5 * y[:, None]
    >>> result = searchlight(GaussianNB(), X, y, atlas=["V1", "V1", "FFA", "FFA"])
    >>> result.confusion("FFA").to_numpy().tolist()
    [[10, 0], [0, 10]]
    """

    predicted: Array
    held_out: HeldOut
    neighbourhoods: Neighbourhoods
    folds: list[Split]
    separately: bool
    design: str
    study_design: StudyDesign
    estimator: Any

    @property
    def chance(self) -> float:
        """The accuracy of guessing."""
        return self.held_out.chance

    @cached_property
    def accuracy(self) -> xr.DataArray:
        """Balanced accuracy over all tested rows, as ``cross_validate`` scores it."""
        (values,) = self.held_out.accuracy(self.predicted, 0 * self.held_out.rows)
        return xr.DataArray(values, [self.neighbourhoods.names], name="accuracy")

    @cached_property
    def per_subject(self) -> xr.DataArray:
        """Each person's accuracy, with a first dim ``subject``; NaN where they have no data."""
        people = self.study_design.subjects[self.held_out.rows]
        values = self.held_out.accuracy(self.predicted, combine(people))
        names = subject_names(self.study_design)[np.unique(people)]
        return xr.DataArray(values, [names, self.neighbourhoods.names], name="accuracy")

    def confusion(self, where: Any, subject: Any = None) -> pd.DataFrame:
        """Counts of true (down) against predicted (across) classes, at one centre or region."""
        names, held_out = self.neighbourhoods.names, self.held_out
        if where not in names:
            raise ValueError(f"{where!r} is no {names.name}. They begin {names[:5].tolist()}.")
        predicted = self.predicted[:, names.get_loc(where)]
        chosen = predicted >= 0
        if subject is not None:
            if subject not in (people := subject_names(self.study_design)):
                raise ValueError(f"{subject!r} is no subject. They begin {people[:5].tolist()}.")
            chosen &= self.study_design.subjects[held_out.rows] == people.get_loc(subject)
        counts = np.zeros((len(held_out.classes),) * 2, int)
        np.add.at(counts, (held_out.truth[chosen], predicted[chosen]), 1)
        return pd.DataFrame(counts, *(held_out.classes.rename(n) for n in ("true", "predicted")))

    def to_image(self, values: Any = None) -> Any:
        """A NIfTI image of ``accuracy``, or of other maps such as ``per_subject``; 0 outside."""
        if (graph := self.neighbourhoods.graph) is None:
            raise ValueError("Only a searchlight that was given a mask knows where its voxels lie.")
        maps = self.neighbourhoods.to_features(self.accuracy if values is None else values)
        if (regions := self.neighbourhoods.regions) is not None:
            maps = np.where(regions >= 0, maps, 0)
        return graph.to_image(maps)

    def plot(self, group: xr.Dataset | None = None, **options: Any) -> Any:
        """Draw the accuracy, and what ``group_accuracy`` found. See ``plot_searchlight``."""
        from bayes_fmri.plotting.searchlight import plot_searchlight

        return plot_searchlight(self, group, **options)

    def _layout(self) -> tuple[str, pd.DataFrame, list[str]]:
        accuracy = self.accuracy.to_series()
        notes = [
            f"The best of {len(accuracy):,}, so too high. The mean is {accuracy.mean():.3f} and "
            f"chance is {self.chance:.3f}; group_accuracy says which are above it."
        ]
        return f"Searchlight: {self.design}", accuracy.nlargest(_BEST_SHOWN).to_frame(), notes


def subject_names(design: StudyDesign) -> pd.Index:
    """A name for each of ``design.subjects``; within a study, ``study/subject``."""
    first = np.unique(design.subjects, return_index=True)[1]
    parts = [design.labels[name][first].tolist() for name in design.subject_columns]
    labels = list(zip(*parts or [range(len(first))], strict=True))
    return pd.Index(domain_names(labels), name="subject")


def searchlight(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    domains: Any = None,
    runs: Any = None,
    mask: Any = None,
    radius: float = 10.0,
    atlas: Any = None,
    separately: bool = False,
    effects: str | None = None,
    leave_out: str | None = None,
    cv: Any = None,
    within: Within = None,
    n_jobs: int | None = None,
    random_state: Seed = 0,
    progress: bool = True,
) -> Searchlight:
    """Cross-validate a classifier in a sphere around each feature, or in each region.

    Parameters
    ----------
    estimator : classifier or Pipeline
        ``HierarchicalGNB`` and ``HierarchicalLDA`` are fitted once per fold, unless they have
        ``covariates`` or ``priors`` of your own. Any other is fitted in each neighbourhood.
    X : array or DataFrame of shape (rows, features)
    y, domains, runs, effects, leave_out, cv, within, random_state, progress
        As in ``cross_validate``, whose folds and balanced accuracy this uses.
    mask : image, path, array or Graph, optional
        Where the features lie; the ``X`` of ``read_trials`` knows. On a graph without voxels,
        such as a surface, a neighbourhood is what edges reach without leaving the radius.
    radius : float
        In millimetres; for a mask that is an array, in voxels; for a bare adjacency, in edges.
    atlas : image, path, array like the mask, or a label per feature, optional
        Decode in each region instead. 0 is no region.
    separately : bool
        Fit each person on their own rows alone, so that patterns need not agree between people.
    n_jobs : int, optional
        Threads for the hierarchical decoders, by default every core. For other estimators,
        joblib's workers, by default one.

    Examples
    --------
    >>> from bayes_fmri.models import HierarchicalGNB
    >>> X, y = np.random.default_rng(0).normal(size=(80, 30)), np.arange(80) % 2
    >>> X[:, 14:17] += 2 * y[:, None]
    >>> runs, line = np.arange(80) // 20, np.ones(30)
    >>> result = searchlight(HierarchicalGNB(), X, y, runs=runs, mask=line, radius=1)
    >>> int(result.accuracy.argmax("feature"))
    15
    """
    if not is_classifier(estimator):
        raise TypeError(f"searchlight needs a classifier, not {type(estimator).__name__}.")
    if any(value is not None for value in settings(estimator, "spatial").values()):
        raise ValueError("spatial= spans the whole map, so a searchlight cannot use it. Drop it.")
    X, values = as_matrix(X)
    where = Neighbourhoods.read(X, mask, radius, atlas)
    task = read_task(estimator, X, y, domains, runs, effects)
    design, scoring = task.design, Scoring.plan(task.design, within)
    if separately and not task.target.varies_within(design.subjects):
        raise ValueError("Each person has one class, so none can be decoded separately.")
    splitter = Splitter.plan(design, leave_out, cv, separately and not leave_out)
    folds = splitter.splits(task.target, np.random.default_rng(random_state))
    fits = [
        (number, fit)
        for number, fold in enumerate(folds)
        for fit in (_by_person(task, *fold) if separately else [fold])
    ]
    splits = [split for _, split in fits]
    ends = np.cumsum([len(test) for _, test in splits])
    assert task.classes is not None
    predicted = np.empty((ends[-1], len(where)), np.min_scalar_type(-len(task.classes)))

    if (local := as_local(estimator)) is not None:
        threads = local.n_jobs if n_jobs is None else n_jobs
        workflow = make_workflow(local.set_params(n_jobs=threads), values, task)
        fill = partial(_fill_from_one_fit, workflow, task, where)
        work = zip(splits, np.split(predicted, ends[:-1]), strict=True)
        at_once = threads if separately else side_by_side(len(splits), values.nbytes, threads)
        on_threads(fill, work, at_once, "Folds" if progress else None)
    else:
        parts = blocks(len(where), _FITTED_AT_ONCE if atlas is None else 1)
        loop = partial(_fit_each, estimator, task, splits)
        found = run_all(loop, _Parts(values, where, parts), "Neighbourhoods", n_jobs, progress)
        for part, columns in zip(parts, found, strict=True):
            predicted[:, part] = columns

    records = (
        record({MODEL: {"predicted": 0 * test}}, test, fold=number)[0] for number, (_, test) in fits
    )
    held_out = HeldOut.from_table(scoring.gather(records, task))
    described = splitter.describe(len(folds)) + ", each person separately" * separately
    return Searchlight(
        predicted, held_out, where, folds, separately, described, design, clone(estimator)
    )


def as_matrix(X: Any) -> tuple[Any, Array]:
    """``X`` with its labels if it has any, and its values as floats."""
    values = np.asarray(X)
    if values.ndim != 2 or values.dtype.kind not in "iufb":
        raise ValueError(
            "X must be numbers, with a row per example and a column per feature. read_trials "
            "makes it from images. People with their own voxels each need a call of their own."
        )
    values = values if values.dtype in (np.float32, np.float64) else values.astype(np.float32)
    refuse_infinity(values)
    return X if isinstance(X, pd.DataFrame) else values, values


def _by_person(task: DecodingTask, train: Array, test: Array) -> list[Split]:
    people, splits = task.design.subjects, []
    for person in np.unique(people[test]):
        splits.append((train[people[train] == person], test[people[test] == person]))
        if len(np.unique(task.target.values[splits[-1][0]])) < 2:
            raise ValueError(
                f"A fold leaves subject {subject_names(task.design).tolist()[person]!r} with fewer "
                "than two classes to learn from. Drop that person, leave out runs, or do not fit "
                "people separately."
            )
    return splits


def _fill_from_one_fit(
    workflow: Workflow, task: DecodingTask, where: Neighbourhoods, work: tuple[Split, Array]
) -> None:
    (train, test), out = work
    # As domains, since scikit-learn's check of a DataFrame's columns takes longer than a fit.
    model, labels = clone(workflow.finals[MODEL]), task.index.to_frame(index=False)
    if model.effects is None:
        model.effects, labels = "subject", labels.filter(task.design.labels).assign(subject=0)
    model.fit(workflow.X[train], task.y[train], labels.iloc[train])
    barred = model.predict_proba(workflow.X[test], labels.iloc[test]) == 0
    model.predict_locally(where, barred, out)
    assert task.classes is not None
    if len(model.classes_) < len(task.classes):
        out[:] = np.append(np.searchsorted(task.classes, model.classes_), -1)[out]


@dataclass(frozen=True)
class _Parts(Sequence[Any]):
    """Each part's columns of the data and its members among them, cut only when it is sent."""

    values: Array
    where: Neighbourhoods
    parts: list[slice]

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: Any) -> Any:
        members = self.where.members(self.parts[index])
        features, places = np.unique(members.indices, return_inverse=True)
        return self.values[:, features], np.split(places, members.indptr[1:-1])


def _fit_each(
    estimator: Any, task: DecodingTask, splits: list[Split], part: tuple[Array, list[Array]]
) -> Array:
    def predict(X: Array) -> Array:
        own = make_workflow(estimator, X, task)
        found = (own.fit(task, train).predict(task, test)[MODEL] for train, test in splits)
        return np.concatenate([one["predicted"] for one in found])

    return np.column_stack([predict(part[0][:, members]) for members in part[1]])
