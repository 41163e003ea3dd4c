"""``bayes-fmri maps``."""

from typing import Any

from bayes_fmri.io.maps import read_maps
from bayes_fmri.jobs.output import Results, log, neighbours
from bayes_fmri.models.estimators.normal import HierarchicalNormal
from bayes_fmri.plotting.maps import Canvas


def run(
    results: Results,
    images: list[str],
    *,
    control: str,
    alpha: float,
    alternative: str,
    spatial: bool,
    permutations: int,
    seed: int,
    formula: str | None = None,
    contrast: list[str] | None = None,
    anatomy: list[str] | None = None,
    n_jobs: int | None = None,
    **reading: Any,
) -> None:
    """Fit a group model to effect maps, and write each contrast's images and clusters."""
    maps = read_maps(images, n_jobs=n_jobs, **reading)
    log.info("%s", maps)
    canvas = Canvas.read(maps.space, anatomy)
    is_needed = spatial or control == "tfce"
    graph = neighbours(canvas, "--spatial or --control tfce") if is_needed else canvas.graph
    model = HierarchicalNormal(
        formula=formula or "1", spatial=graph if spatial else None, n_jobs=n_jobs
    ).fit(maps.X, maps.table, sigma=maps.sigma)
    log.info("Fitted %s", model.formula_)
    results.record.update(inputs=maps.files, found=maps.summary.as_dict(), formula=model.formula_)
    options: dict[str, Any] = {"control": control, "alternative": alternative, "graph": graph}
    options |= {"fdr": alpha, "alpha": alpha, "n_permutations": permutations}
    names: list[Any] = contrast or _usual_contrasts(model)
    found = [model.contrast(name, random_state=seed, **options) for name in names]
    if all(one["q_value"].isnull().all() for one in found):
        raise ValueError(f"{len(maps.X)} map(s) are too few to test {model.formula_} anywhere.")
    results.write_contrasts(found, canvas)
    model.save(results.folder / "model.nc")
    results.write_report(maps, model, *found, mask=canvas)


def _usual_contrasts(model: HierarchicalNormal) -> list[Any]:
    """Every coefficient, or the mean if there is none."""
    return model.beta_["covariate"].to_numpy().tolist() if hasattr(model, "beta_") else [None]
