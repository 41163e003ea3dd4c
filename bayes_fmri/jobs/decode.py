"""``bayes-fmri decode`` and ``bayes-fmri predict``."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_fmri import data, evaluation, models
from bayes_fmri.io.cohort import fit_plan
from bayes_fmri.io.files import FileError
from bayes_fmri.io.labels import UNLABELLED
from bayes_fmri.io.plan import Plan, plan_trials
from bayes_fmri.io.results import write_tsv
from bayes_fmri.io.saving import load
from bayes_fmri.io.space import Space
from bayes_fmri.io.trials import Trials, map_trials, read_plan
from bayes_fmri.jobs import figures
from bayes_fmri.jobs.output import log, results_folder
from bayes_fmri.models.hierarchy.contrasts import contrast_weights

_MODELS = {"gnb": "HierarchicalGNB", "lda": "HierarchicalLDA"}
_MOST_DEFAULT_CONTRASTS = 10


def run_decode(
    images: list[str],
    output: Path,
    *,
    overwrite: bool,
    spatial: bool,
    stream: bool,
    permutations: int,
    seed: int,
    model: str | None = None,
    effects: str | None = None,
    leave_out: str | None = None,
    folds: int | None = None,
    contrast: list[str] | None = None,
    n_jobs: int | None = None,
    **reading: Any,
) -> None:
    """Cross-validate a classifier, fit it to all trials, and write it with its maps."""
    settings = {name: value for name, value in locals().items() if name != "reading"} | reading
    if stream and (model == "lda" or leave_out not in (None, "none") or folds or permutations):
        raise ValueError("--stream holds no trials, so it fits --model gnb and does not score it.")
    with results_folder(output, overwrite, "decode", settings) as (folder, record):
        plan = plan_trials(images, **reading)
        _describe(plan, record)
        contrasts = _contrasts(contrast, sorted(plan.labels.unique().tolist()))
        estimator = getattr(models, _MODELS[model or ("gnb" if stream else "lda")])(
            effects=effects, spatial=_graph(plan.space) if spatial else None, n_jobs=n_jobs
        )
        record["model"] = repr(estimator)
        if stream:
            fit_plan(estimator, plan, n_jobs)
        else:
            trials = read_plan(plan, n_jobs)
            log.info("Fitting %s", type(estimator).__name__)
            estimator.fit(trials.X, trials.y)
            if leave_out != "none":
                splits = {"leave_out": leave_out, "cv": folds, "n_permutations": permutations}
                _write_scores(estimator, trials, folder, random_state=seed, **splits)
        estimator.save(folder / "model.nc")
        _write_maps(estimator, contrasts, plan.space, folder)


def run_predict(
    model: Path,
    images: list[str],
    output: Path,
    *,
    overwrite: bool,
    subjects: str | None = None,
    n_jobs: int | None = None,
    **reading: Any,
) -> None:
    """Predict new trials, read as the saved model's own were, one file at a time."""
    settings = {name: value for name, value in locals().items() if name != "reading"} | reading
    with results_folder(output, overwrite, "predict", settings) as (folder, record):
        estimator = load(model)
        if not isinstance(getattr(estimator, "space_", None), Space):
            raise FileError(f"{model}: this model was not fitted to images, so it has no mask.")
        if not hasattr(estimator, "predict_proba"):
            raise FileError(f"{model}: {type(estimator).__name__} is not a classifier.")
        plan = plan_trials(images, like=estimator, **reading)
        _describe(plan, record)
        classes = pd.Index(estimator.classes_, name="condition")
        probabilities = pd.concat(
            pd.DataFrame(_probabilities(estimator, X, subjects), X.index, classes)
            for X in map_trials(plan, n_jobs)
        )
        table = plan.table.filter(["onset", "duration"])
        if labelled := (plan.labels != UNLABELLED).any():
            table["label"] = plan.labels.to_numpy()
        table["predicted"] = probabilities.idxmax(axis="columns").to_numpy()
        table["probability"] = probabilities.max(axis="columns").to_numpy()
        write_tsv(table, folder / "predictions.tsv")
        tidy = probabilities.melt(ignore_index=False, value_name="probability")
        write_tsv(tidy, folder / "probabilities.tsv")
        by_trial = probabilities.reset_index(drop=True).rename_axis(index="trial")
        figures.save_matrix(by_trial, "Probability", folder / "probabilities.png")
        if labelled:
            truth, predicted = table["label"].astype(str), table["predicted"].astype(str)
            log.info("Accuracy %.3f", (truth == predicted).mean())
            figures.save_confusion(truth, predicted, folder / "confusion.png")


def _probabilities(estimator: Any, X: pd.DataFrame, subjects: str | None) -> Any:
    """Most studies have a sub-01. The model refuses one from another study unless it is told."""
    if subjects == "new" and "subject" in X.index.names:
        X = X.rename(index="new/{}".format, level="subject")
    elif subjects == "same" and "study" in X.index.names:
        X = X.droplevel("study")
    try:
        return estimator.predict_proba(X)
    except ValueError as error:
        if "repeats across 'study'" not in str(error):
            raise
        raise ValueError(
            f"The model knows a {X.index.get_level_values('subject')[0]!r} from another study. "
            "Add --subjects new if these are other people, or --subjects same if they are not."
        ) from None


def _describe(plan: Plan, record: dict[str, Any]) -> None:
    record["inputs"] = [name for part in plan.parts for name in part.names]
    record["preprocessing"] = plan.space.preprocessing and asdict(plan.space.preprocessing)
    sizes = (len(plan.table), len(plan.space.features), len(record["inputs"]))
    log.info("Reading %d trials of %d features from %d images", *sizes)


def _graph(space: Space) -> "data.Graph":
    if space.grid.kind != "NIfTI" or space.regions is not None:
        raise ValueError("--spatial needs voxels: NIfTI images, and no --atlas.")
    return data.Graph.from_mask(space.mask_image())


def _contrasts(formulas: list[str] | None, conditions: list[Any]) -> dict[str, Any]:
    """Weights by name. They are checked now, so that a typo does not cost the fit."""
    if formulas:
        return {formula: contrast_weights(formula, conditions, []) for formula in formulas}
    if len(conditions) == 2:
        return {"{} - {}".format(*conditions): [1, -1]}
    if not 2 < len(conditions) <= _MOST_DEFAULT_CONTRASTS:
        return {}
    share = 1 / (len(conditions) - 1)
    return {
        f"{one} - the others": [1 if other == one else -share for other in conditions]
        for one in conditions
    }


def _write_scores(estimator: Any, trials: Trials, folder: Path, **options: Any) -> None:
    log.info("Cross-validating")
    try:
        result = evaluation.cross_validate(estimator, trials.X, trials.y, **options)
    except ValueError as error:
        raise ValueError(f"{error} With --leave-out none, the model is not scored.") from None
    log.info("%s", result)
    scores = result.table.rename_axis("method").assign(design=result.design)
    if len(result.null_scores):
        scores["p_value"] = result.p_value
    write_tsv(scores, folder / "scores.tsv")
    write_tsv(result.per_subject, folder / "scores_by_subject.tsv")
    predictions = result.predictions.drop(columns=["method", "row"])
    write_tsv(predictions.rename(columns={"truth": "label"}), folder / "predictions.tsv")
    figures.save_confusion(predictions["truth"], predictions["predicted"], folder / "confusion.png")


def _write_maps(estimator: Any, contrasts: dict[str, Any], space: Space, folder: Path) -> None:
    """Files are numbered, and a table says which is which: a label never enters a path."""
    log.info("Writing maps")
    means = estimator.mu_
    space.write_image(means, folder / "condition_means")
    conditions = {"map": range(len(means)), "label": means["condition"].to_numpy()}
    write_tsv(pd.DataFrame(conditions), folder / "conditions.tsv")
    rows = []
    for number, (name, weights) in enumerate(contrasts.items(), start=1):
        stem = f"contrast-{number:02}"
        maps = estimator.contrast(weights, alternative="two-sided").assign_attrs(contrast=name)
        for statistic in ("mean", "sd", "probability", "discovery"):
            space.write_image(maps[statistic], folder / f"{stem}_{statistic}")
        if space.regions is not None:
            write_tsv(maps.to_dataframe(), folder / f"{stem}.tsv")
        figures.save_contrast(maps, space, folder / f"{stem}.png")
        rows.append({"files": stem, "contrast": name, "discoveries": int(maps["discovery"].sum())})
    if rows:
        write_tsv(pd.DataFrame(rows), folder / "contrasts.tsv")
