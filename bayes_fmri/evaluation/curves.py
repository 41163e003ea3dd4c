"""Accuracy against the number of trials from the subject being decoded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri.evaluation import scores, splits
from bayes_fmri.evaluation.decoders import Baselines, Decoder, make_decoders
from bayes_fmri.evaluation.examples import Examples, read_examples
from bayes_fmri.evaluation.parallel import run_all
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
    """

    table: pd.DataFrame
    per_subject: pd.DataFrame
    predictions: pd.DataFrame
    trials_used: pd.Series
    metric: str
    n_classes: int | None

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
        unit = "trials per class" if self.n_classes else "trials"
        heading = f"Learning curve: all other subjects, plus n {unit} from the tested one"
        return heading, scores.with_errors(self.table), notes


@dataclass(frozen=True)
class _Split:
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
    metric: str | None = None,
    n_jobs: int | None = None,
    random_state: Seed = 0,
    progress: bool = True,
) -> LearningCurve:
    """Measure how many of a new subject's trials an estimator needs.

    Each run of each subject is tested in turn, after training on all the other subjects plus
    ``n`` random trials per class from that subject's other runs. Larger training sets contain the
    smaller ones, and all methods and sizes are tested on the same rows. Without runs, each
    subject's trials are split at random. A subject with a single run is only trained on.

    Parameters
    ----------
    estimator, X, y, domains, runs, effects, baselines, metric, n_jobs, random_state, progress
        As for ``cross_validate``. ``baselines=None`` runs none.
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
    """
    examples = read_examples(estimator, X, y, domains, runs, effects)
    if not examples.subject_columns or examples.subjects.max() == 0:
        raise ValueError(
            "A learning curve needs two subjects or more. Pass domains=, or give X's index a "
            "level named 'subject'."
        )
    for name, count, least in (("n_repeats", n_repeats, 1), ("cv", 2 if cv is None else cv, 2)):
        if not isinstance(count, Integral) or count < least:
            raise ValueError(f"{name}={count!r} must be an integer of at least {least}.")
    random = np.random.default_rng(random_state)
    plans = [
        [split for _ in range(n_repeats) for split in _split_subject(examples, subject, cv, random)]
        for subject in range(examples.subjects.max() + 1)
    ]
    plans = [plan for plan in plans if plan]
    if not plans or examples.is_constant_within(examples.subjects):
        raise ValueError(
            "A learning curve needs subjects with several runs (or trials, if no runs are given) "
            "and several values of y. For one run or one target per subject, use cross_validate."
        )
    every = [split for plan in plans for split in plan]
    per_turn = 1 if examples.classes is None else len(examples.classes)
    own_voxels = isinstance(X, Mapping)
    sizes = _sizes(n_trials, every, per_turn, own_voxels)
    if own_voxels and baselines == ("individual", "pooled"):
        baselines = "individual"
    decoders = make_decoders(estimator, X, examples, baselines)

    test_subject = partial(_test_subject, decoders, examples, sizes, incremental)
    found = run_all(test_subject, plans, "Subjects", n_jobs, progress)
    predictions = scores.gather((entry for subject in found for entry in subject), examples)
    table, metric = scores.summarize_methods(predictions, ["n_trials"], examples, metric)
    used = {n: np.mean([np.sum(split.turns < n) for split in every]) / per_turn for n in sizes}
    return LearningCurve(
        table=table,
        per_subject=scores.score_groups(predictions, ["n_trials"], examples.subject_columns),
        predictions=predictions,
        trials_used=pd.Series(used).rename_axis("n_trials"),
        metric=metric,
        n_classes=None if examples.classes is None else len(examples.classes),
    )


def _split_subject(
    examples: Examples, subject: int, cv: int | None, random: np.random.Generator
) -> Iterator[_Split]:
    rows = np.flatnonzero(examples.subjects == subject)
    classes = np.zeros_like(rows) if examples.classes is None else examples.targets[rows]
    if examples.runs is None:
        folds = splits.deal(np.arange(len(rows)), classes, cv or _FOLDS_WITHOUT_RUNS, random)
    else:
        folds = examples.runs[rows] % (cv or len(rows))
    for fold in np.unique(folds) if np.ptp(folds) else ():
        spare = random.permutation(np.flatnonzero(folds != fold))
        spare = spare[np.argsort(classes[spare], kind="stable")]
        turns = np.arange(len(spare)) - np.searchsorted(classes[spare], classes[spare])
        yield _Split(rows[folds == fold], rows[spare], turns)


def _sizes(
    n_trials: Sequence[int] | None, every: list[_Split], per_turn: int, own_voxels: bool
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
    decoders: list[Decoder],
    examples: Examples,
    sizes: list[int],
    incremental: bool,
    plan: list[_Split],
) -> list[scores.Record]:
    others = np.flatnonzero(examples.subjects != examples.subjects[plan[0].test[0]])
    records = []
    for decoder in decoders:
        without = decoder.fit(examples, others) if incremental or sizes[0] == 0 else None
        for fold, split in enumerate(plan):
            for size in sizes:
                added = np.sort(split.spare[split.turns < size])
                if without is None or (size > 0 and not incremental):
                    fitted = decoder.fit(examples, np.union1d(others, added))
                else:
                    fitted = without.updated(examples, added) if size > 0 else without
                found = fitted.predict(examples, split.test)
                records += scores.record(found, split.test, n_trials=size, fold=fold)
    return records
