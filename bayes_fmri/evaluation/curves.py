"""Accuracy against the number of trials from the subject being decoded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri.data.arguments import check_count
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.labels import is_nested
from bayes_fmri.evaluation.baselines import Baselines, with_baselines
from bayes_fmri.evaluation.parallel import run_all
from bayes_fmri.evaluation.scores import Record, Scoring, Within, record, with_errors
from bayes_fmri.evaluation.splits import Split, Splitter
from bayes_fmri.evaluation.task import DecodingTask, read_task
from bayes_fmri.evaluation.workflows import Workflow
from bayes_fmri.inference.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FOLDS_WITHOUT_RUNS = 2


@dataclass(frozen=True, repr=False, eq=False)
class LearningCurve(Report):
    """What ``learning_curve`` returns. It prints as ``table`` and draws itself with ``plot``.

    Attributes
    ----------
    table : DataFrame
        Indexed by ``method`` and ``n_trials``, with the columns of ``CrossValidation.table``.
    per_subject : DataFrame
        The same scores for each method, size and subject.
    predictions : DataFrame
        As in ``CrossValidation``, with ``n_trials``.
    trials_used : Series
        For each ``n_trials``, the mean number that subjects could really supply.
    metric : str
        The score behind ``gain``.
    n_classes : int or None
        None in regression.
    study_design : StudyDesign
        How the labels were read.

    Examples
    --------
    >>> from sklearn.naive_bayes import GaussianNB
    >>> subject, run, y, _ = np.indices((3, 2, 2, 4)).reshape(4, -1)
    >>> X = np.random.default_rng(0).normal(size=(48, 5)) + 5 * y[:, None]
    >>> curve = learning_curve(GaussianNB(), X, y, domains=subject, n_trials=[0, 2], baselines=None)
    >>> figure = curve.plot(["accuracy"])
    """

    table: pd.DataFrame
    per_subject: pd.DataFrame
    predictions: pd.DataFrame
    trials_used: pd.Series
    metric: str
    n_classes: int | None
    study_design: StudyDesign
    _scoring: Scoring
    _notes: list[str]

    def plot(self, metrics: Sequence[str] | None = None) -> "Figure":
        """Draw the curves with their standard errors; see ``plot_learning_curve``."""
        from bayes_fmri.plotting.curves import plot_learning_curve

        return plot_learning_curve(self, metrics)

    def _layout(self) -> tuple[str, pd.DataFrame, list[str]]:
        notes = ["± is one standard error over subjects."]
        if "gain" in self.table:
            notes[0] += f" gain is the model's lead in {self.metric}."
        notes += [
            f"Subjects could supply only {used:.2f} of {wanted} trials on average."
            for wanted, used in self.trials_used.items()
            if used < wanted - 0.005
        ]
        notes += self._notes
        unit = "trials per class" if self.n_classes else "trials"
        heading = f"Learning curve: all other subjects, plus n {unit} from the tested one"
        return heading, with_errors(self.table), notes + self._scoring.notes(self.predictions)


@dataclass(frozen=True)
class _OwnTrials:
    """One test set of one subject, and that subject's other rows in the order they are added."""

    test: Array
    spare: Array
    turns: Array  # Each spare row's place in the queue of its class.


def learning_curve(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    domains: Any = None,
    runs: Any = None,
    effects: str | None = None,
    n_trials: Sequence[int] | None = None,
    baselines: Baselines = ("individual", "pooled"),
    cv: int | None = None,
    n_repeats: int = 1,
    incremental: bool = False,
    adapt: bool = False,
    within: Within = None,
    metric: str | None = None,
    n_jobs: int | None = None,
    random_state: Seed = 0,
    progress: bool = True,
) -> LearningCurve:
    """Measure how many of a new subject's trials an estimator needs.

    Each run of each subject is tested in turn, after training on all the other subjects plus
    ``n`` random trials per class from that subject's other runs. Larger training sets contain the
    smaller ones, and all methods and sizes are tested on the same rows. Runs with one class
    each are tested in balanced sets, and without runs a subject's trials are split in two. A
    subject whose rows cannot be split is only trained on.

    Parameters
    ----------
    estimator, X, y, domains, runs, effects, adapt, within, metric, n_jobs, random_state, progress
        As for ``cross_validate``.
    baselines : list of str, or dict of str to estimator
        Likewise; None runs none.
    n_trials : sequence of int, optional
        Trials per class (in all, for a regressor); by default 0, 1, 2, 4, ... up to what the
        median subject can spare. A subject who has fewer gives all there are.
    cv : int, optional
        The most test sets per subject, made by merging runs. Without runs the default is 2.
    n_repeats : int
        How often to draw the training trials.
    incremental : bool
        Fit the other subjects once and add the trials by ``partial_fit``, as one would in use.
        It saves most with many trials. Transformers then see only the other subjects, and an
        estimator without ``partial_fit`` is still refitted.

    Returns
    -------
    LearningCurve

    Examples
    --------
    >>> from sklearn.naive_bayes import GaussianNB
    >>> subject, run, y, _ = np.indices((3, 2, 2, 4)).reshape(4, -1)
    >>> X = np.random.default_rng(0).normal(size=(48, 5)) + 5 * y[:, None]
    >>> curve = learning_curve(GaussianNB(), X, y, domains=subject, runs=run, baselines=None)
    >>> curve.table.loc["model", "accuracy"].to_dict()
    {0: 1.0, 1: 1.0, 2: 1.0, 4: 1.0}
    """
    task = replace(read_task(estimator, X, y, domains, runs, effects), adapts=adapt)
    design = task.design
    if not design.subject_columns or design.subjects.max() == 0:
        raise ValueError(
            "A learning curve needs two subjects or more. Pass domains=, or give X's index a "
            "level named 'subject'."
        )
    check_count("n_repeats", n_repeats, 1)
    check_count("cv", 2 if cv is None else cv, 2)
    splitter = Splitter.plan(design, None, cv, keeps_people=True)
    if cv is None and splitter.left_out[0].name not in ("run", "session"):
        splitter = replace(splitter, cv=_FOLDS_WITHOUT_RUNS)
    random = np.random.default_rng(random_state)
    try:
        repeats = [splitter.splits(task.target, random) for _ in range(n_repeats)]
    except ValueError as error:
        raise ValueError(
            "A learning curve needs subjects who have each class in several runs (or trials, if no "
            "runs are given). For one run or one target per subject, use cross_validate."
        ) from error
    folds = [fold for folds in repeats for fold in folds]
    plans = [[*_own_trials(task, one, folds, random)] for one in range(design.subjects.max() + 1)]
    plans = [plan for plan in plans if plan]
    every = [split for plan in plans for split in plan]
    per_turn = 1 if task.classes is None else len(task.classes)
    own_voxels = isinstance(X, Mapping)
    sizes = _sizes(n_trials, every, per_turn, own_voxels)
    if own_voxels and baselines == ("individual", "pooled"):
        baselines = "individual"
    workflows, scoring = with_baselines(estimator, X, task, baselines), Scoring.plan(design, within)

    test_subject = partial(_test_subject, workflows, task, sizes, incremental)
    size = min(workflow.threaded_bytes for workflow in workflows)
    found = run_all(test_subject, plans, "Subjects", n_jobs, progress, size)
    predictions = scoring.gather((entry for subject in found for entry in subject), task)
    table, metric = scoring.summarize(predictions, ["n_trials"], metric)
    used = {n: np.mean([np.sum(split.turns < n) for split in every]) / per_turn for n in sizes}
    return LearningCurve(
        table=table,
        per_subject=scoring.score_by(predictions, ["n_trials"], design.subject_columns),
        predictions=predictions,
        trials_used=pd.Series(used).rename_axis("n_trials"),
        metric=metric,
        n_classes=None if task.classes is None else len(task.classes),
        study_design=design,
        _scoring=scoring,
        _notes=task.adaptation_notes(),
    )


def _own_trials(
    task: DecodingTask, subject: int, folds: list[Split], random: np.random.Generator
) -> Iterator[_OwnTrials]:
    own, classes = task.design.subjects == subject, task.target.values
    classes = np.zeros(len(own), int) if task.classes is None else classes
    for train, test in folds:
        if own[test].any() and own[train].any():
            spare = random.permutation(train[own[train]])
            spare = spare[np.argsort(classes[spare], kind="stable")]
            turns = np.arange(len(spare)) - np.searchsorted(classes[spare], classes[spare])
            yield _OwnTrials(test[own[test]], spare, turns)


def _sizes(
    n_trials: Sequence[int] | None, every: list[_OwnTrials], per_turn: int, own_voxels: bool
) -> list[int]:
    """Check the requested numbers of trials, or choose them."""
    if n_trials is None:
        usual = max(1, int(np.median([len(split.spare) for split in every]) / per_turn))
        doubling = [2**power for power in range(usual.bit_length())]
        return doubling[len(doubling) > 1 :] if own_voxels else [0, *doubling]
    sizes = np.unique(n_trials)
    if sizes.size == 0 or sizes.dtype.kind not in "iu" or sizes[0] < 0:
        raise ValueError(f"n_trials={n_trials!r} must be whole numbers of trials, 0 or more.")
    most = max(split.turns.max() + 1 for split in every)
    if sizes[-1] > most:
        raise ValueError(
            f"n_trials goes up to {sizes[-1]}, but no subject has more than {most} trials of a "
            "class outside the tested run."
        )
    return [int(size) for size in sizes]


def _test_subject(
    workflows: list[Workflow],
    task: DecodingTask,
    sizes: list[int],
    incremental: bool,
    plan: list[_OwnTrials],
) -> list[Record]:
    people = task.design.subjects
    shared = [unit.codes for unit in task.design.units if not is_nested(unit.codes, people)]
    records = []
    for workflow in workflows:
        # Steps on a subject's own voxels cannot be learnt from the others.
        updates = incremental and not (isinstance(workflow.X, Mapping) and workflow.steps)
        for fold, split in enumerate(plan):
            if fold == 0 or shared:  # The others must not have seen the tested stimuli either.
                seen = [np.isin(codes, codes[split.test]) for codes in (people, *shared)]
                others = np.flatnonzero(~np.any(seen, axis=0))
                without = workflow.fit(task, others) if updates or sizes[0] == 0 else None
            for size in sizes:
                added = np.sort(split.spare[split.turns < size])
                if without is None or (size > 0 and not updates):
                    fitted = workflow.fit(task, np.union1d(others, added))
                else:
                    fitted = without.updated(task, added) if size > 0 else without
                found = fitted.predict(task, split.test)
                records += record(found, split.test, n_trials=size, fold=fold)
    return records
