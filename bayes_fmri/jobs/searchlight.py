"""``bayes-fmri searchlight``."""

from pathlib import Path
from typing import Any

import pandas as pd

from bayes_fmri import evaluation, models
from bayes_fmri.io.plan import plan_trials
from bayes_fmri.io.results import write_tsv
from bayes_fmri.io.space import Space
from bayes_fmri.io.trials import read_plan
from bayes_fmri.jobs.decode import MODELS
from bayes_fmri.jobs.output import Results, log
from bayes_fmri.plotting.maps import Canvas
from bayes_fmri.reports.maps import accuracy_clusters


def run(
    results: Results,
    images: list[str],
    *,
    model: str,
    radius: float,
    separately: bool,
    control: str,
    permutations: int,
    seed: int,
    atlas: Path | None = None,
    effects: str | None = None,
    leave_out: str | None = None,
    folds: int | None = None,
    anatomy: list[str] | None = None,
    n_jobs: int | None = None,
    **reading: Any,
) -> None:
    """Decode in every sphere or region, and write the accuracies with their group inference."""
    plan, folder = results.note(plan_trials(images, **reading)), results.folder
    if plan.space.grid.kind != "NIfTI":
        raise ValueError("This command needs NIfTI images. For a surface, call searchlight().")
    canvas, trials = Canvas.read(plan.space, anatomy), read_plan(plan, n_jobs)
    result = evaluation.searchlight(
        getattr(models, MODELS[model])(effects=effects),
        trials.X,
        trials.y,
        radius=radius,
        atlas=atlas,
        separately=separately,
        leave_out=leave_out,
        cv=folds,
        n_jobs=n_jobs,
        random_state=seed,
    )
    log.info("%s", result)
    results.record.update(design=result.design, chance=result.chance)
    options: dict[str, Any] = {"n_permutations": permutations, "random_state": seed}
    try:
        group = evaluation.group_accuracy(
            result, control=None if control == "none" else control, n_jobs=n_jobs, **options
        )
    except ValueError as error:
        raise ValueError(f"{error} With --control none, no family-wise map is made.") from None
    _write_images(result, group, plan.space, results)
    if (clusters := accuracy_clusters(result, group, canvas)) is not None:
        write_tsv(clusters, folder / "clusters.tsv")
    if atlas is not None:
        _write_regions(result, group, folder)
    results.write_report(trials, result, group, mask=canvas)


def _write_images(result: Any, group: Any, space: Space, results: Results) -> None:
    maps = {"accuracy": result.accuracy, "accuracy_by_subject": result.per_subject}
    maps |= {f"group_{name}": group[name] for name in group}
    results.write_images({k: result.neighbourhoods.to_features(v) for k, v in maps.items()}, space)
    people = pd.DataFrame({"subject": result.per_subject["subject"].to_numpy()})
    write_tsv(people.rename_axis("map"), results.folder / "subjects.tsv")


def _write_regions(result: Any, group: Any, folder: Path) -> None:
    write_tsv(group.assign(accuracy=result.accuracy).to_dataframe(), folder / "regions.tsv")
    counts = {name: result.confusion(name).stack() for name in result.neighbourhoods.names}
    write_tsv(pd.concat(counts, names=["region"]).to_frame("count"), folder / "confusion.tsv")
