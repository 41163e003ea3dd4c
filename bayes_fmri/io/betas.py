"""Images that hold an example per map, and the table that labels them."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.roles import named
from bayes_fmri.io import bids
from bayes_fmri.io.events import FSL_COLUMNS
from bayes_fmri.io.files import FileError, Summary, as_list, is_path, name_of, naming
from bayes_fmri.io.images import Image
from bayes_fmri.io.labels import (
    UNLABELLED,
    Selection,
    count_within,
    level_columns,
    other_groupings,
    typed_labels,
    with_levels,
    with_places,
)
from bayes_fmri.io.matching import file_link, match_rows
from bayes_fmri.io.pairing import pair
from bayes_fmri.io.space import Space
from bayes_fmri.io.tables import find_column, number_columns, read_table, with_types, without_codes

_MAPS_PER_PART = 64


@dataclass(frozen=True)
class Betas:
    """Some beta images: each with which of its maps become examples."""

    images: list[tuple[Image, Array]]
    keep_zeros: bool

    def __len__(self) -> int:
        return sum(int(chosen.sum()) for _, chosen in self.images)

    @property
    def names(self) -> list[str]:
        """The files that are read."""
        return [image.name for image, chosen in self.images if chosen.any()]

    def read(self, space: Space) -> Array:
        """The (chosen maps, features) examples."""
        return np.concatenate(
            [
                space.checked(space.read_maps(image, self.keep_zeros)[chosen], image.name)
                for image, chosen in self.images
                if chosen.any()
            ]
        )


def _tables(given: Any) -> list[Any] | None:
    """The tables that were given, or None for a plain list of labels."""
    if isinstance(given, Mapping) and all(map(np.isscalar, given.values())):
        return [pd.Series(given).rename(index=str)]
    if is_path(given) or isinstance(given, pd.DataFrame | Mapping):
        return as_list(given)
    is_listed = any(isinstance(one, Path | pd.DataFrame | Mapping) for one in given)
    if is_listed or all(str(one).endswith((".tsv", ".csv", ".txt")) for one in given):
        return as_list(given)
    return [given] if isinstance(given, pd.Series) else None


def are_betas(sources: list[Any], images: list[Image], events: Any, is_timed: bool) -> bool:
    """Whether the images hold estimates. ``is_timed`` says that the caller means runs."""
    counts = [image.n_volumes for image in images]
    if max(counts) == 1 or any(image.holds_maps for image in images):
        return True
    if events is None or (tables := _tables(events)) is None:
        return events is not None and len(events) == sum(counts)
    is_timed |= all(is_path(one) and "_bold." in bids.modern_name(one.name) for one in sources)
    is_folder = is_path(tables[0]) and tables[0].is_dir()
    if is_folder or (len(tables) > 1 and (is_timed or len(tables) != len(sources))):
        return False
    with naming(name_of(tables[0], "events")):
        table = read_table(tables[0])
        sizes = {sum(counts), counts[0]}
        if (onset := find_column(table, "onset")) is None:
            is_labels = len(table) in sizes or file_link(table, sources) is not None
            return is_labels and list(table) != FSL_COLUMNS
        if is_timed or sizes.isdisjoint([len(table), *table.count()]):
            return False
        # A row for each map. Only a run that its events fit in could be a time series too.
        last = np.nanmax(number_columns(table, [onset])) / (images[0].tr or np.inf)
    in_runs = any(table[name].nunique() > len(sources) for name in named(table, "run", "subject"))
    if images[0].tr and last < counts[0] and not in_runs:
        raise FileError(
            f"{images[0].name}: there is a row with an onset for each of its volumes. If these "
            "are betas, drop the onset column; if it is a run, pass estimate= or window=."
        )
    return True


def plan_betas(
    sources: list[Any],
    images: list[Image],
    given: Any,
    about: pd.DataFrame,
    choice: Selection,
    summary: Summary,
    keep_zeros: bool,
) -> tuple[list[Betas], pd.DataFrame, pd.DataFrame, pd.Series]:
    """The parts to read, and the index levels, table row and label of every example."""
    counts = [image.n_volumes for image in images]
    table, rows = _label_table(given, sources, about, counts, choice, summary)
    with naming(name_of(given, "The label table")):
        labels = choice.labels(table)
    choice.count(labels[rows[rows >= 0]], summary)
    chosen = choice.rows(labels)[rows] & (rows >= 0)
    table, labels = table.iloc[rows[chosen]], labels[rows[chosen]]
    is_file = np.full(len(table), is_path(given))
    typed = typed_labels(pd.Series(labels, table.index), is_file, choice)

    ids = level_columns(table, needed={"subject", "run"} - set(about))
    files = np.repeat(about.index, counts)[chosen]
    levels, link = (
        table[list(ids.values())],
        file_link(table, sources, find_column(table, choice.name)),
    )
    table = with_types(table, summary, ["trial_type", *levels])
    others = other_groupings(
        table.drop(columns=[*levels, link.column] if link else list(levels)), typed
    )
    table = table.drop(columns=[name for level, name in ids.items() if name == level])
    levels = with_levels(about.loc[files], levels.assign(**table[others]), summary)
    levels = bids.with_acquisitions(levels, [sources[file] for file in files])
    levels["trial"] = count_within(levels)

    starts = np.cumsum([0, *counts[:-1]])
    maps = np.split(chosen, starts[1:])
    parts = [
        Betas([(images[file], maps[file]) for file in group], keep_zeros)
        for _, group in groupby(range(len(sources)), lambda file: starts[file] // _MAPS_PER_PART)
    ]
    return parts, levels, table, typed


def _label_table(
    given: Any,
    sources: list[Any],
    about: pd.DataFrame,
    counts: list[int],
    choice: Selection,
    summary: Summary,
) -> tuple[pd.DataFrame, Array]:
    """The table, and the row of each map."""
    if given is None and choice.needs_labels:
        raise ValueError("These are beta images. They need a table or list with a label per map.")
    tables = None if given is None else _tables(given)
    if tables is None:
        labels = [UNLABELLED] * sum(counts) if given is None else list(given)
        tables = [pd.DataFrame({choice.name: labels})]
    groups = [list(range(len(sources)))]
    if len(tables) > 1:
        tables, groups = pair(sources, tables, "label", ".tsv"), [[file] for file in groups[0]]
    found, rows, start = [], [], 0
    for source, files in zip(tables, groups, strict=True):
        with naming(name := name_of(source, "the label table")):
            source = source.rename(choice.name) if isinstance(source, pd.Series) else source
            table = without_codes(read_table(source), summary)
            own = [sources[n] for n in files], about.iloc[files], [counts[n] for n in files]
            what = "beta maps"
            if find_column(table, "onset") and max(counts) == 1:
                what += " (volumes of a run must be joined, as by nilearn.image.concat_imgs)"
            matched = match_rows(table, *own, what, find_column(table, choice.name))
        summary["Labels", "table(s) with a row per map"] += given is not None
        summary["Left out", "row(s) for other images"] += len(table) - len(set(matched) - {-1})
        summary["Left out", "map(s) that no row picks"] += int((matched < 0).sum())
        found.append(with_places(table, name))
        rows.append(np.where(matched >= 0, matched + start, -1))
        start += len(table)
    return pd.concat(found), np.concatenate(rows)
