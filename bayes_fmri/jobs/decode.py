"""``bayes-fmri decode``."""

from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import is_classifier

from bayes_fmri import evaluation, models
from bayes_fmri.data.roles import is_amount
from bayes_fmri.io.cohort import fit_plan
from bayes_fmri.io.plan import plan_trials
from bayes_fmri.io.results import write_tsv
from bayes_fmri.io.space import Space
from bayes_fmri.io.trials import Trials, read_plan
from bayes_fmri.jobs.output import Results, fingerprint, log, neighbours
from bayes_fmri.models.hierarchy.contrasts import contrast_weights
from bayes_fmri.plotting.maps import Canvas
from bayes_fmri.reports.maps import decoder_maps

MODELS = {"gnb": "HierarchicalGNB", "lda": "HierarchicalLDA"}
_MOST_DEFAULT_CONTRASTS = 10
_MOST_NUMBERED_CLASSES = 10


def run(
    results: Results,
    images: list[str],
    *,
    spatial: bool,
    stream: bool,
    permutations: int,
    seed: int,
    model: str | None = None,
    effects: str | None = None,
    leave_out: str | None = None,
    folds: int | None = None,
    contrast: list[str] | None = None,
    anatomy: list[str] | None = None,
    n_jobs: int | None = None,
    **reading: Any,
) -> None:
    """Cross-validate a decoder, fit it to all trials, and write it with its maps."""
    is_scored = not stream and leave_out != "none"
    if not is_scored and (leave_out not in (None, "none") or folds or permutations):
        why = "--stream holds no trials, so it" if stream else "--leave-out none"
        raise ValueError(f"{why} does not score the model.")
    plan = results.note(plan_trials(images, **reading))
    canvas, contrasts = Canvas.read(plan.space, anatomy), {}
    if _is_regression(plan.labels, model):
        if stream or spatial or contrast:
            raise ValueError("--stream, --spatial and --contrast need a label with classes.")
        estimator = models.SparseFactorRegressor(effects=effects, n_jobs=n_jobs)
    else:
        contrasts = _contrasts(contrast, sorted(plan.labels.unique().tolist()))
        graph = neighbours(canvas, "--spatial") if spatial else None
        kind = getattr(models, MODELS[model or ("gnb" if stream else "lda")])
        estimator = kind(effects=effects, spatial=graph, n_jobs=n_jobs)
    results.record["model"] = repr(estimator)
    shown: list[Any] = [plan]
    if stream:
        fit_plan(estimator, plan, n_jobs)
    else:
        shown = [trials := read_plan(plan, n_jobs)]
        log.info("Fitting %s", type(estimator).__name__)
        estimator.fit(trials.X, trials.y)
    if is_scored:
        splits = {"leave_out": leave_out, "cv": folds, "n_permutations": permutations}
        splits["n_jobs"] = n_jobs and 1  # Each fit takes all the threads that were allowed.
        shown += [_score(estimator, trials, results.folder, random_state=seed, **splits)]
    estimator.save(saved := results.folder / "model.nc")
    results.record["fingerprints"] = [*map(fingerprint, [saved, *results.record["inputs"]])]
    _write_maps(estimator, plan.space, results.folder)
    found = [estimator.contrast(own).assign_attrs(contrast=name) for name, own in contrasts.items()]
    results.write_contrasts(found, canvas)
    results.write_report(estimator, *shown, *found, mask=canvas)


def _is_regression(labels: pd.Series, model: str | None) -> bool:
    """Whole numbers may be codes of classes: they are if few, or if all are equally frequent."""
    if labels.dtype.kind not in "iuf":
        if model == "regression":
            raise ValueError(f"{labels.name!r} holds text. Choose a column of numbers as --label.")
        return False
    counts, is_whole = labels.value_counts(), not (labels % 1).any()
    if model in MODELS and not is_whole:
        raise ValueError(f"{labels.name!r} is continuous, so use --model regression.")
    are_codes = len(counts) <= _MOST_NUMBERED_CLASSES or counts.min() == counts.max() > 1
    are_codes &= not is_amount(labels.name) or len(counts) <= 3
    return model == "regression" if model else not (is_whole and are_codes)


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


def _score(estimator: Any, trials: Trials, folder: Path, **options: Any) -> Any:
    log.info("Cross-validating")
    try:
        result = evaluation.cross_validate(
            estimator, trials.X, trials.y, baselines="pooled", **options
        )
    except ValueError as error:
        raise ValueError(f"{error} With --leave-out none, the model is not scored.") from None
    log.info("%s", result)
    scores = result.table.rename_axis("method").assign(design=result.design)
    if len(result.null_scores):
        scores.loc["model", "p_value"] = result.p_value
    write_tsv(scores, folder / "scores.tsv")
    write_tsv(result.per_subject, folder / "scores_by_subject.tsv")
    predictions = result.predictions[result.predictions["method"] == "model"]
    predictions = predictions.drop(columns=["method", "row", "stratum"])
    write_tsv(predictions.rename(columns={"truth": "label"}), folder / "predictions.tsv")
    return result


def _write_maps(estimator: Any, space: Space, folder: Path) -> None:
    log.info("Writing maps")
    for name, maps in decoder_maps(estimator).items():
        # A region's feature is the mean of its voxels, so they share its weight.
        is_shared = name == "weights" and space.sizes is not None
        space.write_image(maps / space.sizes if is_shared else maps, folder / name)
    if is_classifier(estimator):
        space.write_image(means := estimator.mu_, folder / "condition_means")
        conditions = {"map": range(len(means)), "label": means["condition"].to_numpy()}
        write_tsv(pd.DataFrame(conditions), folder / "conditions.tsv")
