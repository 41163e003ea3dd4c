"""Cross-validation by run, subject or site, with baselines and a permutation test."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri.evaluation import scores, splits
from bayes_fmri.evaluation.decoders import (
    MODEL,
    Baselines,
    Decoder,
    confounds_decoder,
    make_decoders,
)
from bayes_fmri.evaluation.examples import Examples, read_examples
from bayes_fmri.evaluation.parallel import run_all
from bayes_fmri.inference.report import Report


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(Report):
    """What ``cross_validate`` returns. It prints as ``table``.

    Attributes
    ----------
    table : DataFrame
        One row for ``"model"`` and one per baseline. Each score has its standard error in
        ``<score>_se``, and ``gain`` is the model's lead over that row on ``metric``.
    per_subject : DataFrame
        The model's scores for each subject, with the number of tested rows ``n``.
    predictions : DataFrame
        Every held-out prediction, indexed by its row's labels: ``method``, ``fold``, ``row``
        (position in X), ``truth``, ``predicted`` and, where available, their probabilities
        ``p_truth`` and ``p_predicted`` and the ``score`` for the second of two classes: its log
        odds, or the decision function of a classifier without probabilities.
    folds : list of (train, test)
        Row positions, to run other tools on the same splits.
    metric : str
    null_scores : ndarray of shape (n_permutations,)
    p_value : float
        NaN without permutations.
    design : str
        How rows were split and scored, in words.
    """

    table: pd.DataFrame
    per_subject: pd.DataFrame
    predictions: pd.DataFrame
    folds: list[splits.Fold]
    metric: str
    null_scores: Array
    p_value: float
    design: str

    def scores_by(self, *columns: str) -> pd.DataFrame:
        """Score every method at each level of labels, such as ``"site"``, or of ``"fold"``."""
        return scores.score_groups(self.predictions, [], columns)

    def _layout(self) -> tuple[str, pd.DataFrame, list[str]]:
        notes = ["± is one standard error."]
        if "gain" in self.table:
            notes[0] += f" gain is the model's lead in {self.metric}."
        if len(self.null_scores):
            notes.append(
                f"p = {self.p_value:.3g} for {self.metric} from {len(self.null_scores)} "
                f"permutations, which average {np.mean(self.null_scores):.3f}."
            )
        return f"Cross-validation: {self.design}", scores.with_errors(self.table), notes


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
    within: str | None = None,
    baselines: Baselines = None,
    confounds: str | Sequence[str] = (),
    metric: str | None = None,
    n_permutations: int = 0,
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
        ``"run"``, ``"subject"``, ``"trial"`` or any label, such as ``"site"``. By default subjects
        if the target hardly varies within them, otherwise runs, and subjects if there are no runs.
    cv : int, splitter or list of (train, test), optional
        The number of folds. By default there is one per run, site or subject left out, but five
        for trials, and for subjects when ``leave_out`` is not given. Folds of subjects are
        stratified by site and class. A group splitter gets the ``leave_out`` units as its groups.
    within : str, optional
        Score within each level of this label and average, so that telling sites apart earns
        nothing.
    baselines : list of str, or dict of str to estimator, optional
        Others to run on the same folds. ``"individual"`` and ``"pooled"`` are naive Bayes (ridge
        for regressors) on each subject's own rows and on all rows, fed by the Pipeline's steps.
    confounds : str or list of str
        Labels from which alone a linear baseline predicts y.
    metric : str, optional
        The score behind ``gain`` and the permutation test; by default accuracy, or ``"r2"``.
    n_permutations : int
        Reruns with shuffled targets. Trials move within runs; if a subject has a single target,
        subjects move within sites.
    n_jobs : int, optional
        joblib workers. By default folds run in turn, each free to use every core.
    random_state : int, Generator or None
    progress : bool

    Returns
    -------
    CrossValidation
    """
    if not isinstance(n_permutations, Integral) or n_permutations < 0:
        raise ValueError(f"n_permutations={n_permutations!r} must be 0 or a positive integer.")
    if not isinstance(confounds, str | list | tuple):
        raise TypeError("confounds takes names. Put the values in columns of domains=.")
    confounds = [confounds] if isinstance(confounds, str) else list(confounds)
    examples = read_examples(estimator, X, y, domains, runs, effects, confounds)
    _warn_if_sites_give_the_answer(examples)
    levels = None if within is None else examples.codes(within)
    unit = leave_out or splits.default_unit(examples, own_voxels=isinstance(X, Mapping))
    if cv is None:
        cv = splits.default_fold_count(unit, chosen=leave_out is not None)
    elif isinstance(cv, Iterable):
        cv = list(cv)
    random = np.random.default_rng(random_state)
    folds = splits.make_folds(examples, unit, cv, random)
    decoders = make_decoders(estimator, X, examples, baselines)
    if confounds:
        decoders.append(confounds_decoder(confounds, examples))

    test_fold = partial(_test_fold, decoders, examples)
    found = run_all(test_fold, [*enumerate(folds)], "Folds", n_jobs, progress)
    predictions = scores.gather((entry for fold in found for entry in fold), examples)
    own = predictions[predictions["method"] == MODEL]
    table, metric = scores.summarize_methods(predictions, [], examples, metric, levels)

    model = replace(decoders[0], finals={MODEL: decoders[0].finals[MODEL]})
    permute = partial(_permuted_score, model, examples, unit, cv, levels, metric)
    null = np.array(
        run_all(permute, random.spawn(n_permutations), "Permutations", n_jobs, progress)
    )
    lead = (table.loc[MODEL, metric] - null) * (-1 if metric in scores.LOSSES else 1)
    design = f"{len(folds)} folds"
    design += f", leaving out each {unit}" if cv is None else ""
    design += f" of {unit}s" if isinstance(cv, Integral) else ""
    return CrossValidation(
        table=table,
        per_subject=scores.score_groups(own, [], examples.subject_columns or ["fold"]).loc[MODEL],
        predictions=predictions,
        folds=folds,
        metric=metric,
        null_scores=null,
        # A tie, also one blurred by rounding, counts against the model.
        p_value=(1 + np.sum(~(lead > 1e-12))) / (1 + len(null)) if len(null) else np.nan,
        design=design + (f", scored within each {within}" if within else ""),
    )


def _test_fold(
    decoders: list[Decoder], examples: Examples, fold: tuple[int, splits.Fold]
) -> list[scores.Record]:
    number, (train, test) = fold
    found = (decoder.fit(examples, train).predict(examples, test) for decoder in decoders)
    return [entry for methods in found for entry in scores.record(methods, test, fold=number)]


def _permuted_score(
    model: Decoder,
    examples: Examples,
    unit: str,
    cv: Any,
    levels: Array | None,
    metric: str,
    random: np.random.Generator,
) -> float:
    shuffled = splits.shuffle_targets(examples, random, levels)
    # Folds are stratified by the targets, so they are drawn again.
    folds = splits.make_folds(shuffled, unit, cv, random)
    found = [entry for fold in enumerate(folds) for entry in _test_fold([model], shuffled, fold)]
    return scores.score(scores.gather(found, shuffled), levels)[metric]


def _warn_if_sites_give_the_answer(examples: Examples) -> None:
    if examples.site_columns and examples.is_constant_within(examples.sites):
        where = " and ".join(examples.site_columns)
        warnings.warn(
            f"y is wholly confounded with {where}: each has a single value of y, so a good score "
            f"may only mean that the {where} can be recognised.",
            stacklevel=3,
        )
