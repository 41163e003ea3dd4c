"""Held-out scores beside chance and the baselines."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bayes_fmri.evaluation.cross_validation import CrossValidation
from bayes_fmri.evaluation.scores import with_errors
from bayes_fmri.evaluation.workflows import MODEL
from bayes_fmri.reports import figures
from bayes_fmri.reports.models import as_call
from bayes_fmri.reports.page import DIAGNOSTICS, METHODS, SCORES, SUMMARY, Listing, Page, listed

_WHOSE = {"pooled": "all training rows together", "individual": "each person's own rows"}


def add_scores(page: Page, result: CrossValidation) -> None:
    """The table, the confusions, each person's score and the calibration."""
    own = result.predictions[result.predictions["method"] == MODEL]
    has_classes = "accuracy" in result.table
    metric = "balanced_accuracy" if has_classes else "correlation"
    chance, name = 1 / own["truth"].nunique() if has_classes else 0.0, metric.replace("_", " ")
    baselines = _baselines(result, "plain naive Bayes" if has_classes else "ridge regression")

    value, error = (result.table[column] for column in (metric, f"{metric}_se"))
    others = [f"{value[method]:.3f} for {words}" for method, words in baselines.items()]
    if np.isfinite(value[MODEL]):
        page.add(
            SUMMARY,
            f"Held-out {name} is {value[MODEL]:.3f} ± {error[MODEL]:.3f} (one standard error), "
            f"against {listed([f'{chance:.3g} by chance', *others])}.",
        )
    lead = f" Gain is the model's lead in {result.metric}, with its paired error." * bool(others)
    caption = f"{result.design}. ± is one standard error.{lead}"
    page.add(SCORES, Listing(caption, with_errors(result.table).rename_axis("method")))
    page.add(SCORES, *(f"The baseline “{key}” is {words}." for key, words in baselines.items()))
    file, picture = figures.predictions(own["truth"], own["predicted"], has_classes)
    page.add(SCORES, picture, file=file)

    page.add(
        METHODS,
        f"The model was cross-validated in {result.design}. It was refitted in each fold"
        + (f", beside {listed(baselines.values())}." if baselines else "."),
        "Standard errors are from a jackknife of the held-out predictions.",
    )
    if count := len(result.null_scores):
        tested = result.metric.replace("_", " ")
        page.add(SUMMARY, f"p = {result.p_value:.3g} for {tested}, from {count:,} permutations.")
        page.add(METHODS, f"The {tested} was tested by {count:,} reruns with permuted labels.")
        caption, found = "Permuted labels; the line is the real score.", result.table[result.metric]
        page.add(SCORES, figures.histogram(result.null_scores, tested, caption, found[MODEL]))

    if "p_predicted" in own and own["p_predicted"].notna().all():
        caption = "Held-out predictions. Probabilities that can be trusted lie on the diagonal."
        is_right = own["truth"] == own["predicted"]
        page.add(DIAGNOSTICS, figures.calibration(own["p_predicted"], is_right, caption))
    people = result.study_design.subject_columns
    by = list(people) if people and np.ptp(result.study_design.subjects) else ["fold"]
    each = result.scores_by(*by)[metric].unstack("method").dropna(how="all")
    if len(each) > 1:
        each.index = pd.Index(["/".join(map(str, np.atleast_1d(key))) for key in each.index])
        # Someone who did fewer of the conditions has a higher chance level.
        fewest = own["truth"].groupby(result.study_design.subjects[own["row"]]).nunique().min()
        is_level = not has_classes or by == ["fold"] or fewest == own["truth"].nunique()
        caption = f"The score of each {by[-1]}." + " The dotted line is chance." * int(is_level)
        line = chance if is_level else None
        page.add(SCORES, figures.dots(each[[MODEL, *baselines]], name, caption, line))


def _baselines(result: CrossValidation, usual: str) -> dict[str, str]:
    given = result.baselines if isinstance(result.baselines, Mapping) else {}
    words = {}
    for method in result.table.index.drop(MODEL):
        baseline = given.get(method, method)
        if not isinstance(baseline, str):
            words[method] = as_call(baseline)
        elif baseline in _WHOSE:
            words[method] = f"{usual} on {_WHOSE[baseline]}"
        else:
            words[method] = "a linear model of the confounds alone"
    return words
