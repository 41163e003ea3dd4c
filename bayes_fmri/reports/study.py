"""What was read, how it was cleaned, and how its labels were understood."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import evenly
from bayes_fmri.data.design import StudyDesign
from bayes_fmri.data.groupings import Grouping
from bayes_fmri.data.labels import index_columns
from bayes_fmri.data.roles import role_of
from bayes_fmri.data.scans import Scans
from bayes_fmri.io.cleaning import Preprocessing
from bayes_fmri.io.files import abridged
from bayes_fmri.io.labels import LEVELS
from bayes_fmri.io.maps import EffectMaps
from bayes_fmri.io.pairing import distinctive_words
from bayes_fmri.io.space import Space
from bayes_fmri.plotting.maps import Canvas
from bayes_fmri.reports import figures
from bayes_fmri.reports.page import (
    DESIGN,
    DIAGNOSTICS,
    METHODS,
    READ,
    Facts,
    Listing,
    Page,
    as_text,
    listed,
)

_MOST_PHRASES, _MOST_COLUMNS, _MOST_COMPARED = 12, 120, 5000


def add_trials(page: Page, trials: Any, labels: pd.Series, canvas: Canvas) -> None:
    """``Trials``, the ``Plan`` of a fit that held none, or a ``SimulatedStudy``."""
    space = getattr(trials, "space", None)
    unit = "maps" if space and not space.preprocessing else "trials"
    size = f"{len(labels):,} {unit} of {_features(space, canvas, trials)}"
    _add_reading(page, trials, {"Data": size} | _grid(space))
    page.add(METHODS, f"The data were {size}{'' if space else ', all simulated'}.")
    if space and (settings := space.preprocessing):
        page.add(METHODS, _cleaning(settings, trials, "run"), _estimates(settings))
    page.add(DESIGN, Facts({"Label": f"{labels.name}: {_values(labels)}"}))


def add_effect_maps(page: Page, maps: EffectMaps, canvas: Canvas) -> None:
    """First-level maps, their table, and how alike they are."""
    size = f"{len(maps.X):,} effect maps of {_features(maps.space, canvas, maps)}"
    size += "" if maps.sigma is None else ", with their variances"
    _add_reading(page, maps, {"Data": size} | _grid(maps.space))
    page.add(METHODS, f"The data were {size}.")
    columns = {name: own.to_numpy() for name, own in maps.table.items()}
    _add_columns(page, pd.DataFrame(index_columns(maps.X) | columns))

    values = maps.X.to_numpy()[:, evenly(np.arange(maps.X.shape[1]), _MOST_COMPARED)]
    sizes = pd.DataFrame(np.abs(values).T).median()
    names = _map_names(maps)
    caption = "The size of each map. One far from the rest may be in other units, or faulty."
    page.add(
        DIAGNOSTICS, figures.dots(sizes.set_axis(names).to_frame(), "median |value|", caption, 0)
    )


def _map_names(maps: EffectMaps) -> list[str]:
    """What tells the maps apart: their ids, or else their files' paths, or else their places."""
    labels = index_columns(maps.X)
    if ids := [labels[name] for name in LEVELS if len(set(labels.get(name, ()))) > 1]:
        return [" ".join(map(str, own)) for own in zip(*ids, strict=True)]
    files = maps.files[: len(maps.files) // (1 if maps.sigma is None else 2)]
    if len(files) == len(maps.X):
        return [" ".join(sorted(own)) for own in distinctive_words([*map(Path, files)])]
    return [str(row) for row in range(len(maps.X))]


def add_scans(page: Page, scans: Scans) -> None:
    """Region series and their metadata."""
    count = f"{len(scans):,} scans" if len(scans) > 1 else "one scan"
    size = f"{count} of {scans.n_regions:,} regions and {_span(scans.lengths)} volumes"
    if scans.tr is not None and not np.isnan(scans.tr).any():
        size += f", at a TR of {_span(scans.tr)} s"
    _add_reading(page, scans, {"Data": size, "Regions": listed(scans.regions)})
    page.add(METHODS, f"The data were {size}.")
    if settings := getattr(scans, "preprocessing", None):
        page.add(METHODS, _cleaning(settings, scans, "scan"))
    _add_columns(page, scans.metadata.drop(columns="file", errors="ignore"))


def add_design(page: Page, design: StudyDesign) -> None:
    """Who gave the rows, and what the label does within each grouping."""
    if design.groupings:
        caption = "How the rows are grouped, and whether the label varies within a group."
        table = design.table.rename_axis("grouping").rename(columns={"target": "label"})
        page.add(DESIGN, Listing(caption, table.rename(columns={"labels": "read from"})))
        used = [one.name for one in (*design.units, *design.blocks)] if design.target else []
        shown = [one for one in design.groupings if role_of(one.name) or one.name in used]
        if shown:
            page.add(METHODS, f"The rows came from {listed(map(_count, shown))}.")
    if design.target is None:
        return
    within = listed(one.name for one in design.blocks)
    unit = {"row": "Single rows", "stretch": "Stretches of neighbouring rows with one label"}.get(
        design.unit.name, f"The rows of each {design.unit.name}, as one,"
    )
    page.add(DESIGN, f"{unit} are taken to be exchangeable{within and ' within ' + within}.")


def _count(grouping: Grouping) -> str:
    if grouping.name in ("subject", "session", "run", "block", "trial"):
        return f"{grouping.n_groups:,} {grouping.name}s"
    name = " and ".join(grouping.columns) if grouping.name == "site" else grouping.name
    return f"{grouping.n_groups:,} levels of {name}"


def _add_reading(page: Page, data: Any, facts: dict[str, Any]) -> None:
    found = data.summary.as_dict() if hasattr(data, "summary") else {}
    page.add(READ, Facts(facts | {k: abridged(own, _MOST_PHRASES) for k, own in found.items()}))


def _features(space: Space | None, canvas: Canvas, data: Any) -> str:
    return f"{len(space.features) if space else data.X.shape[1]:,} {canvas.unit}"


def _grid(space: Space | None) -> dict[str, str]:
    if space is None:
        return {}
    grid = f"{space.grid.kind}, {' x '.join(map(str, space.grid.shape))}"
    if space.grid.affine is not None:
        sides = np.linalg.norm(space.grid.affine[:3, :3], axis=0)
        grid += f" voxels of {' x '.join(map(as_text, sides))} mm"
    return {"Grid": grid}


def _add_columns(page: Page, table: pd.DataFrame) -> None:
    if len(table.columns):
        rows = [(name, _values(own), own.isna().sum()) for name, own in table.items()]
        frame = pd.DataFrame(rows, columns=["column", "values", "missing"])
        page.add(DESIGN, Listing("What came with each row.", frame, _MOST_COLUMNS))


def _values(column: pd.Series) -> str:
    counts = column.value_counts(sort=False)
    if column.dtype.kind in "iuf" and len(counts) > 6:
        return f"{_span(column.dropna())}, with a mean of {as_text(column.mean())}"
    if len(counts) == len(column):
        return f"{len(counts):,} different ones, such as {column.iloc[0]}"
    return listed((f"{level} ({count:,})" for level, count in counts.items()), 30)


def _span(values: Any) -> str:
    return " to ".join(dict.fromkeys(map(as_text, (np.min(values), np.max(values)))))


def _cleaning(settings: Preprocessing, data: Any, unit: str) -> str:
    # The reader's summary knows the confounds' names, as "run(s) less trans_x, trans_y".
    phrases = [phrase for topic, phrase in +data.summary if topic == "Confounds"]
    named = [phrase.partition(" less ")[2] for phrase in phrases if " less " in phrase]
    removed = ["a linear trend"] * settings.detrend
    removed += [f"cosines slower than {settings.high_pass} Hz"] * bool(settings.high_pass)
    removed += [f"confounds ({'; or '.join(named)})"] * bool(named)
    steps = [f"cleared of {listed(removed)} by regression"] * bool(removed)
    steps += ["z-scored"] * settings.standardize
    text = f"In each {unit}, every series was {' and '.join(steps)}." if steps else ""
    if settings.max_fd:
        text += f" Volumes that moved more than {settings.max_fd:g} mm were censored."
    return text.strip()


def _estimates(settings: Preprocessing) -> str:
    response = {"glover": "Glover's", "spm": "SPM's"}[settings.hrf] + " haemodynamic response"
    if settings.estimate == "glm":
        return f"Trials were estimated by one linear model per run, with {response}."
    if settings.estimate == "lss":
        return f"Each trial was estimated by its own model (Mumford et al. 2012), with {response}."
    if settings.window is None:
        span = "from 4 s after its onset, for as long as the event and at least 4 s"
    else:
        span = "from {:g} to {:g} s after its onset".format(*settings.window)
    return f"A trial was the mean of the volumes {span}."
