"""Cohorts beyond memory: each file is reduced on its own, and the results are merged.

The work goes through joblib, so ``joblib.parallel_config(backend="dask")`` moves it to a cluster.
"""

from collections.abc import Hashable, Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.groupings import Target
from bayes_fmri.data.labels import ranks_within
from bayes_fmri.io.betas import Betas
from bayes_fmri.io.files import map_files
from bayes_fmri.io.plan import Plan, plan_trials
from bayes_fmri.io.regions import all_regions, line_up
from bayes_fmri.io.runs import Run
from bayes_fmri.io.scans import ScanFile, plan_scans
from bayes_fmri.io.space import Space
from bayes_fmri.io.trials import as_frame
from bayes_fmri.models import HierarchicalLDA
from bayes_fmri.models.estimators.classifier import HierarchicalClassifier
from bayes_fmri.models.hierarchy.statistics import CellStatistics

_CALIBRATION_DOMAINS = 5
_CALIBRATION_PARTS = 4  # Per domain.
# A covariance, or a label that is each person's own, needs as many people as fit in these values.
_KEPT_VALUES = 2**26


def fit_files(
    model: HierarchicalClassifier,
    images: Any,
    events: Any = None,
    *,
    n_jobs: int | None = None,
    **options: Any,
) -> HierarchicalClassifier:
    """Fit a model to more images than fit in memory.

    Each file is reduced to per-condition counts, means and sums of squares, and only those are
    merged. The estimates are those of ``model.fit(trials.X, trials.y)``. Probabilities are
    calibrated on the trials of five subjects, the only ones that are kept. ``HierarchicalLDA``
    learns its covariance from those too, and keeps more: as many subjects as fit in 256 MB.
    Where the label is a person's, as a diagnosis is, the others draw 256 MB from everyone.

    Parameters
    ----------
    model : HierarchicalGNB, HierarchicalLDA or DomainMixture
    images, events, n_jobs, **options
        As in `read_trials`.

    Returns
    -------
    model
        Fitted, with the images' space as ``space_``.

    Examples
    --------
    >>> import nibabel as nib
    >>> from bayes_fmri.models import HierarchicalGNB
    >>> for subject, values in enumerate(np.random.default_rng(0).normal(size=(3, 2, 2, 2, 40))):
    ...     nib.Nifti1Image(values, np.eye(4)).to_filename(f"sub-{subject}_bold.nii")
    >>> events = pd.DataFrame({"onset": [0, 20, 40, 60], "duration": 4, "trial_type": list("abab")})
    >>> fit_files(HierarchicalGNB(), "sub-*_bold.nii", events, tr=2).theta_.shape
    (3, 2, 8)
    """
    return fit_plan(model, plan_trials(images, events, **options), n_jobs)


def fit_plan(model: Any, plan: Plan, n_jobs: int | None) -> HierarchicalClassifier:
    """`fit_files`, for files that have been planned."""
    if not isinstance(model, HierarchicalClassifier):
        raise TypeError(
            f"{type(model).__name__} needs all trials at once. Use HierarchicalLDA, or read the "
            "trials with read_trials, where an atlas or a smaller mask saves memory."
        )
    # No single file shows that two studies both have a sub-01, so the whole index is checked.
    domains = StudyDesign.read(plan.labels, effects=model.effects).domains.codes
    owners = np.array([domains[rows.start] for rows in plan.rows])
    sizes = [len(part) for part in plan.parts]
    keep = np.repeat(_calibration_parts(owners), sizes)
    if isinstance(model, HierarchicalLDA):
        keep |= np.repeat(_covariance_parts(owners, plan), sizes)
    elif Target.read(plan.labels, len(keep)).hardly_varies_within(domains):
        keep = _some_of_each(domains, max(keep.sum(), _KEPT_VALUES // len(plan.space.features)))
    tasks = [
        (part, plan.labels.iloc[rows], keep[rows])
        for part, rows in zip(plan.parts, plan.rows, strict=True)
    ]
    reduced = map_files(partial(_reduce, model, plan.space), tasks, "Reducing images", n_jobs)
    statistics, examples = [], []
    for _, results in groupby(zip(owners, reduced, strict=True), lambda each: each[0]):
        summaries, kept = zip(*(result for _, result in results), strict=True)
        statistics.append(CellStatistics.merge(summaries) if summaries[1:] else summaries[0])
        examples += list(kept)
    names = plan.space.features.to_numpy()
    merged = replace(CellStatistics.merge(statistics), feature_names=names, space=plan.space)
    del statistics
    y = plan.labels[keep]
    X = as_frame(np.concatenate(examples), y.index, plan.space)
    del examples
    return model.fit_statistics(merged, calibration=[(X, y)])


def _calibration_parts(owners: Array) -> Array:
    """True for the first few parts of a few domains, spread over the cohort."""
    distinct = pd.unique(owners)
    spread = np.linspace(0, len(distinct) - 1, _CALIBRATION_DOMAINS).round().astype(int)
    order = pd.Series(owners).groupby(owners).cumcount().to_numpy()
    allowed = _CALIBRATION_PARTS * max(1, _CALIBRATION_DOMAINS // len(distinct))
    return np.asarray(np.isin(owners, distinct[spread]) & (order < allowed))


def _covariance_parts(owners: Array, plan: Plan) -> Array:
    """True for whole domains, in a fixed random order, while their trials fit in the budget."""
    turns = np.random.default_rng(0).permutation(owners.max() + 1)[owners]
    order, keep = np.argsort(turns, kind="stable"), np.empty(len(owners), bool)
    sizes = np.array([len(part) for part in plan.parts]) * len(plan.space.features)
    keep[order] = np.cumsum(sizes[order]) <= _KEPT_VALUES
    return keep


def _some_of_each(domains: Array, n_rows: int) -> Array:
    """True for as many rows of each domain. A label that is a person's is tested by people."""
    shuffled = np.random.default_rng(0).permutation(len(domains))
    order = np.lexsort((shuffled, ranks_within(domains, shuffled)))
    return np.asarray(np.argsort(order) < n_rows)


def _reduce(
    model: Any, space: Space, task: tuple[Run | Betas, pd.Series, Array]
) -> tuple[CellStatistics, Array]:
    part, y, keep = task
    values = part.read(space)
    # The features' names would outweigh the statistics, so they are added once, after merging.
    return model.summarize(pd.DataFrame(values, y.index, copy=False), y), values[keep]


def transform_files(
    transformer: Any,
    paths: Any,
    *,
    regions: Iterable[Hashable] | None = None,
    n_jobs: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Mine features from more scans than fit in memory, one file at a time.

    Parameters
    ----------
    transformer : TransientFeatures
        Fitted, or one that learns nothing (no ``"groups"`` among its features), which is then
        fitted here to record the regions.
    paths, regions, n_jobs, **options
        As in `read_scans`.

    Returns
    -------
    DataFrame
        What ``transformer.transform(read_scans(paths))`` gives: a row per scan.

    Examples
    --------
    >>> from bayes_fmri.mining import TransientFeatures
    >>> for subject, series in enumerate(np.random.default_rng(0).normal(size=(2, 100, 3))):
    ...     np.save(f"sub-{subject}_rest.npy", series)
    >>> pairs = TransientFeatures(features="pairs")
    >>> transform_files(pairs, "sub-*_rest.npy", orientation="time-by-regions").shape
    (2, 3)
    """
    files, metadata, _ = plan_scans(paths, **options)
    if not hasattr(transformer, "regions_"):
        if not transformer.row_wise:
            raise ValueError(
                "Groups are learnt from many scans together. Fit the transformer first, on as "
                "many training scans as fit in memory, or ask for features='pairs'."
            )
        if regions is None:
            regions = all_regions(list(map_files(_outline, files, "Listing regions", n_jobs)))
        _fit_on_any(transformer, files, list(regions))
    # The files are what runs in parallel.
    worker = copy(transformer).set_params(n_jobs=1) if len(files) > 1 else transformer
    columns = pd.Index(transformer.get_feature_names_out())
    require_memory(
        8.0 * len(files) * len(columns),
        f"{len(columns):,} features of {len(files):,} scans",
        "Ask for fewer kinds of features, or transform fewer files at a time.",
    )
    values, indexes = np.empty((len(files), len(columns))), []
    tasks = [(file, metadata.iloc[[row]]) for row, file in enumerate(files)]
    mined = map_files(partial(_transform, worker), tasks, "Mining scans", n_jobs)
    for row, (features, index) in enumerate(mined):
        values[row] = features
        indexes.append(index)
    return pd.DataFrame(values, index=indexes[0].append(indexes[1:]), columns=columns, copy=False)


def _outline(file: ScanFile) -> tuple[str, list[Hashable] | int]:
    if file.space is not None:
        return file.name, file.space.features.tolist()
    return file.read().outline


def _fit_on_any(transformer: Any, files: list[ScanFile], regions: list[Hashable]) -> None:
    """Fit on the first scan that is long enough for a window."""
    for file in files:
        scans = line_up([file.read()], None, regions)
        try:
            transformer.fit(scans)
        except ValueError:
            if file is files[-1]:
                raise
        else:
            return


def _transform(transformer: Any, task: tuple[ScanFile, pd.DataFrame]) -> tuple[Any, pd.Index]:
    file, metadata = task
    features = transformer.transform(line_up([file.read()], metadata, transformer.regions_))
    return features.to_numpy()[0], features.index
