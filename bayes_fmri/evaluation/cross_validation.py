"""Cross-validation by run, subject or site, with baselines and a permutation test."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri.data.arguments import check_count
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.evaluation.baselines import Baselines, confounds_workflow, with_baselines
from bayes_fmri.evaluation.parallel import run_all
from bayes_fmri.evaluation.scores import LOSSES, Record, Scoring, Within, record, with_errors
from bayes_fmri.evaluation.splits import Split, Splitter
from bayes_fmri.evaluation.task import DecodingTask, read_task
from bayes_fmri.evaluation.workflows import MODEL, Workflow
from bayes_fmri.inference.report import Report


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(Report):
    """What ``cross_validate`` returns. It prints as ``table``.

    Attributes
    ----------
    table : DataFrame
        One row for ``"model"`` and one per baseline. Each score has its standard error in
        ``<score>_se``, and ``gain`` is the model's lead over that row on ``metric``.
    predictions : DataFrame
        Every held-out prediction, indexed by its row's labels: ``method``, ``fold``, ``row``
        (position in X), ``stratum`` (the rows that it is compared with), ``truth``, ``predicted``
        and, where available, their probabilities ``p_truth`` and ``p_predicted`` and the ``score``
        for the second of two classes: its log odds, or else the decision function.
    folds : list of (train, test)
        Row positions, to run other tools on the same splits.
    metric : str
    null_scores : ndarray of shape (n_permutations,)
    p_value : float
        NaN without permutations.
    design : str
        How rows were split and scored, in words.
    study_design : StudyDesign
        How the labels were read.
    estimator, baselines
        As given, so that a report can say what was scored.

    Examples
    --------
    >>> from sklearn.naive_bayes import GaussianNB
    >>> subject, run, y, _ = np.indices((3, 2, 2, 4)).reshape(4, -1)
    >>> X = np.random.default_rng(0).normal(size=(48, 5)) + 5 * y[:, None]
    >>> result = cross_validate(GaussianNB(), X, y, domains=subject, runs=run)
    >>> result.scores_by("run")["n"].tolist()
    [24, 24]
    """

    table: pd.DataFrame
    predictions: pd.DataFrame
    folds: list[Split]
    metric: str
    null_scores: Array
    p_value: float
    design: str
    study_design: StudyDesign
    estimator: Any
    baselines: Baselines
    _scoring: Scoring
    _notes: list[str]

    @cached_property
    def per_subject(self) -> pd.DataFrame:
        """The model's scores for each subject, with the number of tested rows ``n``."""
        own = self.predictions[self.predictions["method"] == MODEL]
        by = self.study_design.subject_columns or ["fold"]
        return self._scoring.score_by(own, [], by).loc[MODEL]

    def scores_by(self, *columns: str) -> pd.DataFrame:
        """Score every method at each level of labels, such as ``"site"``, or of ``"fold"``."""
        return self._scoring.score_by(self.predictions, [], columns)

    def _layout(self) -> tuple[str, pd.DataFrame, list[str]]:
        notes = ["± is one standard error."]
        if "gain" in self.table:
            notes[0] += f" gain is the model's lead in {self.metric}."
        if len(self.null_scores):
            notes.append(
                f"p = {self.p_value:.3g} for {self.metric} from {len(self.null_scores)} "
                f"permutations, which average {np.nanmean(self.null_scores):.3f}."
            )
        notes += self._notes + self._scoring.notes(self.predictions)
        return f"Cross-validation: {self.design}", with_errors(self.table), notes


def cross_validate(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    domains: Any = None,
    runs: Any = None,
    effects: str | None = None,
    leave_out: str | None = None,
    cv: Any = None,
    within: Within = None,
    baselines: Baselines = None,
    confounds: str | Sequence[str] = (),
    metric: str | None = None,
    n_permutations: int = 0,
    adapt: bool = False,
    n_jobs: int | None = None,
    random_state: Seed = 0,
    progress: bool = True,
) -> CrossValidation:
    """Score an estimator on held-out runs, subjects or sites.

    Every step of a Pipeline that learns anything is refitted in each fold.

    Parameters
    ----------
    estimator : classifier, regressor or Pipeline
        From this library or any other that follows scikit-learn.
    X : array or DataFrame of shape (rows, features), Scans, or mapping of subject to array
    y : array-like of shape (rows,), the name of a label, or a mapping like X
    domains : array-like of shape (rows,) or DataFrame, optional
        Each row's subject, or a table of *labels*: subject, site, age and so on. The levels of
        X's index and the metadata of ``Scans`` are labels too.
    runs : array-like of shape (rows,) or str, optional
        Each row's run, or the label that holds it; by default the label ``"run"``.
    effects : str, optional
        As for the models, and by default the estimator's own. ``"study/subject"`` says that a
        subject label which recurs in another study is another person.
    leave_out : str, optional
        ``"run"``, ``"subject"``, ``"trial"`` or any label, such as ``"site"``. By default runs, or
        subjects if there are none. It widens to the coarsest groups in which y hardly varies.
    cv : int, splitter or list of (train, test), optional
        The most folds. By default there is one per run, site, subject or balanced set of them, but
        five for parts of a run, and for subjects when ``leave_out`` is not given. A group splitter
        gets what is left out as its groups.
    within : str or False, optional
        By default rows are compared within a fold and within the people, sessions and sites in
        which y varies, so that telling those apart earns nothing. A label compares them within
        its levels instead, and False pools them all.
    baselines : list of str, or dict of str to estimator, optional
        Others to run on the same folds. ``"individual"`` and ``"pooled"`` are naive Bayes (ridge
        for regressors) on each subject's own rows and on all rows, fed by the Pipeline's steps.
    confounds : str or list of str
        Labels from which alone a linear baseline predicts y.
    metric : str, optional
        The score behind ``gain`` and the permutation test; by default accuracy, or ``"r2"``.
    n_permutations : int
        Reruns with the targets shuffled as ``StudyDesign.permutation`` does.
    adapt : bool
        Let decoders ``adapt`` to each fold's test rows, without their targets. For other
        estimators each subject's rows are centred, or each site's where y belongs to the person.
    n_jobs : int, optional
        joblib workers. By default folds run on threads where that is quicker and safe; 1 runs them
        in turn.
    random_state : int, Generator or None
    progress : bool

    Returns
    -------
    CrossValidation

    Examples
    --------
    >>> from sklearn.naive_bayes import GaussianNB
    >>> subject, run, y, _ = np.indices((3, 2, 2, 4)).reshape(4, -1)
    >>> X = np.random.default_rng(0).normal(size=(48, 5)) + 5 * y[:, None]
    >>> result = cross_validate(GaussianNB(), X, y, domains=subject, runs=run)
    >>> result.design
    '2 folds, leaving out each run, scored within each run'
    >>> float(result.table.loc["model", "accuracy"])
    1.0
    """
    check_count("n_permutations", n_permutations, 0)
    if not isinstance(confounds, str | list | tuple):
        raise TypeError("confounds takes names. Put the values in columns of domains=.")
    confounds = [confounds] if isinstance(confounds, str) else list(confounds)
    task = replace(read_task(estimator, X, y, domains, runs, effects, confounds), adapts=adapt)
    design, random = task.design, np.random.default_rng(random_state)
    scoring = Scoring.plan(design, within)
    if design.sites.any() and not task.target.varies_within(design.sites):
        where = " and ".join(design.site_columns)
        warnings.warn(
            f"y is wholly confounded with {where}: each has a single value of y, so a good score "
            "may only mean that they differ in some other way.",
            stacklevel=2,
        )
    splitter = Splitter.plan(design, leave_out, cv, isinstance(X, Mapping) and not leave_out)
    folds = splitter.splits(task.target, random)
    workflows = with_baselines(estimator, X, task, baselines)
    size = min(workflow.threaded_bytes for workflow in workflows)
    if confounds:
        workflows.append(confounds_workflow(confounds, task))

    test_fold = partial(_test_fold, workflows, task)
    found = run_all(test_fold, [*enumerate(folds)], "Folds", n_jobs, progress, size)
    predictions = scoring.gather((entry for fold in found for entry in fold), task)
    table, metric = scoring.summarize(predictions, [], metric)

    model = replace(workflows[0], finals={MODEL: workflows[0].finals[MODEL]})
    permute = partial(_permuted_score, model, task, splitter, scoring, metric)
    draws = random.spawn(n_permutations)
    null = np.array(run_all(permute, draws, "Permutations", n_jobs, progress, model.threaded_bytes))
    lead = (table.loc[MODEL, metric] - null) * (-1 if metric in LOSSES else 1)
    return CrossValidation(
        table=table,
        predictions=predictions,
        folds=folds,
        metric=metric,
        null_scores=null,
        # A tie, also one blurred by rounding, counts against the model.
        p_value=(1 + np.sum(~(lead > 1e-12))) / (1 + len(null)) if len(null) else np.nan,
        design=splitter.describe(len(folds))
        + (f", scored within each {scoring.groupings[-1].name}" if scoring.groupings else "")
        + (", adapted without labels" if adapt else ""),
        study_design=design,
        estimator=clone(estimator),
        baselines=baselines,
        _scoring=scoring,
        _notes=task.adaptation_notes(),
    )


def _test_fold(
    workflows: list[Workflow], task: DecodingTask, fold: tuple[int, Split]
) -> list[Record]:
    number, (train, test) = fold
    found = (workflow.fit(task, train).predict(task, test) for workflow in workflows)
    return [entry for methods in found for entry in record(methods, test, fold=number)]


def _permuted_score(
    model: Workflow,
    task: DecodingTask,
    splitter: Splitter,
    scoring: Scoring,
    metric: str,
    random: np.random.Generator,
) -> float:
    """The score of one permutation. NaN, which counts against the model, if it cannot be fitted."""
    within = None if scoring.by_fold else scoring.groups
    task = task.with_targets_from(task.design.permutation(random, within))
    folds = splitter.splits(task.target, random)  # They are balanced by the targets.
    if not all(np.ptp(task.target.values[train]) for train, _ in folds):
        return np.nan
    found = [entry for fold in enumerate(folds) for entry in _test_fold([model], task, fold)]
    return scoring.score(found, task.target, metric)
