"""``bayes-fmri predict``."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor

from bayes_fmri.data.domains import RepeatedLabelError
from bayes_fmri.io.files import FileError
from bayes_fmri.io.labels import UNLABELLED
from bayes_fmri.io.plan import Plan, plan_trials
from bayes_fmri.io.results import write_tsv
from bayes_fmri.io.saving import load
from bayes_fmri.io.space import Space
from bayes_fmri.io.trials import map_trials, read_plan
from bayes_fmri.jobs.output import RECORD, Results, drawing, fingerprint, log, read_record
from bayes_fmri.reports import figures


def run(
    results: Results,
    model: Path,
    images: list[str],
    *,
    subjects: str | None = None,
    adapt: bool = False,
    n_jobs: int | None = None,
    **reading: Any,
) -> None:
    """Predict new trials, read as the saved model's own were, a file at a time unless adapting."""
    estimator = load(model)
    if not isinstance(getattr(estimator, "space_", None), Space):
        raise FileError(f"{model}: this model was not fitted to images, so it has no mask.")
    if not (is_classifier(estimator) or is_regressor(estimator)):
        raise FileError(f"{model}: {type(estimator).__name__} is not a decoder.")
    plan, folder = results.note(plan_trials(images, like=estimator, **reading)), results.folder
    if adapt:  # A subject's or a site's trials may lie in many files.
        log.info("Adapting to these trials, without their labels")
    batches = [read_plan(plan, n_jobs).X] if adapt else map_trials(plan, n_jobs)
    found = np.concatenate([_predict(estimator, X, subjects, adapt) for X in batches])
    table = plan.table.filter(["onset", "duration"]).set_axis(plan.labels.index)
    if labelled := (plan.labels != UNLABELLED).any():
        table["label"] = plan.labels.to_numpy()
    if is_regressor(estimator):
        table["predicted"] = found
    else:
        classes = pd.Index(estimator.classes_, name="condition")
        table["predicted"], table["probability"] = classes[found.argmax(1)], found.max(1)
        probabilities = pd.DataFrame(found, table.index, classes)
        tidy = probabilities.melt(ignore_index=False, value_name="probability")
        write_tsv(tidy, folder / "probabilities.tsv")
        by_trial = probabilities.reset_index(drop=True).rename_axis(index="trial")
        with drawing("the probabilities"):
            (folder / "probabilities.png").write_bytes(figures.matrix(by_trial, "").png)
    write_tsv(table, folder / "predictions.tsv")
    if labelled and (is_classifier(estimator) or plan.labels.dtype.kind in "iuf"):
        _report_held_out(table, plan, model, estimator, folder)
    else:
        log.info("Not scoring: if these trials have labels, name their column with --label")


def _predict(estimator: Any, X: pd.DataFrame, subjects: str | None, adapt: bool) -> Any:
    """Most studies have a sub-01. The model refuses one from another study unless it is told."""
    if subjects == "new" and "subject" in X.index.names:
        X = X.rename(index="new/{}".format, level="subject")
    elif subjects == "same" and "study" in X.index.names:
        X = X.droplevel("study")
    try:
        estimator = estimator.adapt(X) if adapt else estimator
        return estimator.predict(X) if is_regressor(estimator) else estimator.predict_proba(X)
    except RepeatedLabelError:
        raise ValueError(
            f"The model knows a {X.index.get_level_values('subject')[0]!r} from another study or "
            "site. Add --subjects new if these are other people, or --subjects same if not."
        ) from None


def _report_held_out(
    table: pd.DataFrame, plan: Plan, model: Path, estimator: Any, folder: Path
) -> None:
    """Score the trials of the images that, by the record beside the model, did not train it."""
    trained = set(read_record(model.parent).get("fingerprints", ()))
    what = "on held-out trials"
    if fingerprint(model) not in trained:
        what = f"which may be on training data: no {RECORD} beside the model lists its images"
    is_new = [trained.isdisjoint(map(fingerprint, part.names)) for part in plan.parts]
    new = table[np.repeat(is_new, [len(part) for part in plan.parts])]
    if len(new) < len(table):
        log.info("Not scoring %d trials of the training images", len(table) - len(new))
    if not (regresses := is_regressor(estimator)):
        is_known = new["label"].astype(str).isin(list(map(str, estimator.classes_)))
        if unknown := new["label"][~is_known].tolist():
            why = f"whose {plan.labels.name} is no class of the model, such as {unknown[0]!r}"
            log.info("Not scoring %d trials %s", len(unknown), why)
        new = new[is_known]
    if new.empty:
        return
    truth, predicted = (
        new[name].astype(float if regresses else str) for name in ("label", "predicted")
    )
    if regresses:
        log.info("Root mean squared error %.3g, %s", np.mean((truth - predicted) ** 2) ** 0.5, what)
    else:
        log.info("Accuracy %.3f, %s", (truth == predicted).mean(), what)
    with drawing("the predictions"):
        name, picture = figures.predictions(truth, predicted, has_classes=not regresses)
        (folder / name).write_bytes(picture.png)
