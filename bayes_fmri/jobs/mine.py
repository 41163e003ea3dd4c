"""``bayes-fmri mine``."""

from pathlib import Path
from typing import Any

import pandas as pd

from bayes_fmri import mining
from bayes_fmri.io.results import write_tsv
from bayes_fmri.io.scans import read_scans
from bayes_fmri.jobs.output import Results, log
from bayes_fmri.reports.connectivity import group_names


def run(
    results: Results,
    files: list[str],
    *,
    window: int | str | None = None,
    step: int | str,
    threshold: float | str | None = None,
    min_support: int | float | None = None,
    max_size: int | None = None,
    top_k: int | None = None,
    min_length: int | str | None = None,
    features: list[str] | None = None,
    surrogates: int,
    seed: int,
    n_jobs: int | None = None,
    **reading: Any,
) -> None:
    """Write the transient groups of some scans and, on request, intervals and features."""
    scans, folder = read_scans(files, n_jobs=n_jobs, **reading), results.folder
    results.record.update(inputs=scans.metadata["file"].tolist(), found=scans.summary.as_dict())
    log.info("Mining %r", scans)
    censored = [int(mask.sum()) for mask in scans.censor]
    about = scans.metadata.assign(volumes=scans.lengths, censored=censored, tr=scans.tr)
    write_tsv(about.rename_axis("scan"), folder / "scans.tsv")

    rule: dict[str, Any] = {"window": window, "step": step, "threshold": threshold}
    rule = {name: value for name, value in rule.items() if value is not None}
    rule |= {"min_support": min_support, "max_size": max_size, "n_jobs": n_jobs}
    test: dict[str, Any] = {"null": True, "n_surrogates": surrogates} if surrogates else {}
    groups = mining.mine_groups(scans, top_k=top_k, random_state=seed, **rule, **test)
    log.info("Found %d groups", len(groups))
    _write_groups(groups.reset_index(drop=True).rename_axis("group"), folder)
    shown: list[Any] = [groups]
    if min_length is not None:
        log.info("Finding intervals")
        level = {name: rule[name] for name in rule.keys() & {"threshold", "n_jobs"}}
        shown.append(mining.lamina(scans, min_length, **level))
        write_tsv(shown[-1], folder / "intervals.tsv")
    if features:
        log.info("Computing features")
        transformer = mining.TransientFeatures(features=features, min_length=min_length, **rule)
        table = transformer.fit_transform(scans).reset_index(drop=True)
        write_tsv(table.rename_axis("scan"), folder / "features.tsv")
        transformer.save(folder / "features.nc")
        shown.append(f"features.tsv has {table.shape[1]:,} features of each scan.")
    results.write_report(scans, *shown)


def _write_groups(groups: pd.DataFrame, folder: Path) -> None:
    # A name may hold any separator, so members also get a row each.
    members = groups["regions"].explode().to_frame("region")
    if "opposed" in groups:
        camps = groups["opposed"]
        members["opposed"] = [region in camps[group] for group, region in members.itertuples()]
    write_tsv(members, folder / "members.tsv")
    table = groups.assign(regions=group_names(groups)).drop(columns="opposed", errors="ignore")
    write_tsv(table, folder / "groups.tsv")
