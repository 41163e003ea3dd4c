"""Each run's events: from its BIDS table, its rows of a table for all, or FSL's three columns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.roles import id_key
from bayes_fmri.io import bids
from bayes_fmri.io.files import FileError, Summary, as_list, is_path, name_of, naming
from bayes_fmri.io.labels import Selection
from bayes_fmri.io.layout import Layout
from bayes_fmri.io.matching import Link, find_links, going_by, grouped, positions
from bayes_fmri.io.pairing import distinctive_words, pair, path_words
from bayes_fmri.io.tables import column_key, find_column, number_columns, read_table, without_codes

FSL_COLUMNS = ["0", "1", "2"]


@dataclass(frozen=True)
class Events:
    """One run's events. ``chosen`` says which of them are to become examples."""

    name: str
    is_file: bool
    table: pd.DataFrame
    onset: Array
    duration: Array
    labels: Array
    chosen: Array


def find_events(sources: list[Any], given: Any, layout: Layout) -> list[Any]:
    """The table of each run, or a tuple of its FSL files."""
    if given is None:
        found = [layout.companion(source, bids.EVENTS) for source in sources]
        if None in found:
            raise FileError(
                f"{name_of(sources[found.index(None)], 'The image')}: no events file goes with "
                "it. Pass events=: the files, or the raw BIDS folder."
            )
        return found
    given = as_list(given)
    if isinstance(given[0], list | tuple) and len(given) == len(sources):
        return [_fsl_conditions([run], as_list(given[n]))[0] for n, run in enumerate(sources)]
    files = [path for path in given if is_path(path) and path.is_file() and path.stat().st_size]
    with naming(files[0] if files else ""):
        if not files or list(read_table(files[0])) != FSL_COLUMNS:
            return pair(sources, given, "events", bids.EVENTS)
    return _fsl_conditions(sources, files)


def _fsl_conditions(runs: list[Any], files: list[Path]) -> list[Any]:
    """Each run's files and their labels: the words of their names that are not the run's."""
    files = [file for file in files if file.stat().st_size]  # A condition that never occurred.
    own = [frozenset(path_words(run)) if is_path(run) else frozenset() for run in runs]
    everywhere = frozenset.intersection(*own)
    telling = frozenset.union(*own) - everywhere
    kinds = {word.rstrip("0123456789") for word in telling | everywhere}
    ids, labels = {}, {}
    for file, distinctive in zip(files, distinctive_words(files), strict=True):
        words = frozenset(path_words(file))
        numbered = {word for word in words if id_key(word).isdigit() and not word.isdigit()}
        # Another person's or run's number rules a file out.
        foreign = {
            one for one in numbered if one in distinctive or one.rstrip("0123456789") in kinds
        }
        ids[file] = (words & telling) | (foreign - everywhere)
        stem = re.sub("(sub|ses|task|acq|dir)-[^_]+", "", file.stem)
        parts = re.findall(r"[^_]*[a-z]_\d+(?=_|$)|[^_]+", stem)
        known = telling | everywhere | numbered | {"events"}
        labels[file] = (
            "_".join(p for p in parts if not {*path_words(Path(p))} <= known) or file.stem
        )
    index = bids.NameIndex(ids)
    found = [tuple((labels[file], file) for file in index.applying(words)) for words in own]
    for run, pairs in zip(runs, found, strict=True):
        if not pairs or len(dict(pairs)) < len(pairs):
            raise FileError(
                f"{name_of(run, 'The image')}: the names of FSL's three-column files do not say "
                "which are its own. Name them after the run and the condition, as in run1_face.txt."
            )
    return found


def _read(source: Any) -> pd.DataFrame:
    if not isinstance(source, tuple):
        return read_table(source)
    tables = []
    for label, file in source:
        with naming(file):
            if list(table := read_table(file)) != FSL_COLUMNS:
                raise ValueError("FSL's events are three columns of numbers, with no header.")
            values = number_columns(table, FSL_COLUMNS)
        table = pd.DataFrame(values, table.index, ["onset", "duration", "weight"])
        # FSL's empty condition is the row "0 0 0".
        tables.append(table[values[:, 1:].any(axis=1)].assign(trial_type=label))
    return pd.concat(tables).sort_values("onset", kind="stable")


def read_events(
    tables: list[Any], sources: list[Any], about: pd.DataFrame, choice: Selection, summary: Summary
) -> list[Events]:
    """The checked events of each run. A table that several runs share is read once."""
    found: dict[int, Events] = {}
    for runs in positions(t if isinstance(t, Path | tuple) else id(t) for t in tables).values():
        source, served = tables[runs[0]], [sources[run] for run in runs]
        files = [file for _, file in source] if isinstance(source, tuple) else [source]
        name = ", ".join(name_of(file, "The events") for file in files)
        summary["Labels", "events table(s)"] += len(files)
        with naming(f"{name} (for {name_of(served[0], 'the image')})"):
            table = without_codes(_read(source), summary)
            names = {find_column(table, name): name for name in ("onset", "duration")}
            if None in names:
                lacking = "duration" if "onset" in names.values() else "onset"
                raise ValueError(f"there is no {lacking!r} column; the columns are {list(table)}.")
            if any(column != name for column, name in names.items()):
                table = table.rename(columns=names)
            links = list(_links(table, source, served, about.iloc[runs], choice))
            unused = len(table)
            for members, rows in grouped(links, len(table), len(runs)):
                unused -= len(rows)
                if not rows:
                    whose = f" for {name_of(served[members[0]], 'an image')}{going_by(links)}"
                    advice = ". Say whose each run is with metadata=, or rename that column"
                    raise ValueError(f"there are no events in it{(whose + advice) * bool(links)}.")
                own = table.iloc[rows] if links else table
                events = _checked(own, name, is_path(source), choice, summary)
                found |= {runs[member]: events for member in members}
        if links:
            summary["Left out", "row(s) for other runs"] += unused
            summary["Labels", f"run(s) with their own rows{going_by(links)}"] += len(runs)
    return [found[run] for run in range(len(sources))]


def _links(
    table: pd.DataFrame, source: Any, runs: list[Any], about: pd.DataFrame, choice: Selection
) -> Iterator[Link]:
    """The columns that split a table among runs, unlike ``half`` or ``animal`` within one run."""
    restarts = (np.diff(number_columns(table, ["onset"])[:, 0]) < 0).any()
    groups: list[Any] = [()] * len(runs)
    label = find_column(table, choice.name)
    for link in find_links(table, runs, about, spare=label):
        is_plain = bool(re.match("sub|partic|ses|run", column_key(link.column)))
        values = sorted(set(link.rows) - {None}, key=lambda key: str(key).zfill(20))
        if bids.KEYS.get(link.level, link.level) in bids.entities(source):
            # The table's own name says it already, and a log may count from 0 or use initials.
            is_person = link.level == "subject"
            is_bids = is_person and str(table[link.column].iloc[0]).startswith("sub-")
            is_obeyed = is_bids or (link.is_met and is_plain and (restarts or is_person))
        elif link.is_met:
            is_obeyed = link.level != "run" or is_plain or restarts
        else:
            is_obeyed = (is_plain or restarts) and link.level in ("subject", "session", "run")
            is_obeyed &= len(values) > (set(link.files) == {None})
        if not is_obeyed or link.column == label:
            continue
        if None in link.rows and (link.level in ("subject", "file") or None not in link.files):
            line = table.index[link.rows.index(None)]
            raise ValueError(f"line {line} has no value under {link.column!r}.")
        if link.level == "run" and set(link.files) == {None}:
            for members in positions(groups).values():  # Runs without numbers come in order.
                for place, member in enumerate(members if len(members) == len(values) else ()):
                    link.files[member] = values[place]
        groups = list(zip(groups, link.files, strict=True))
        yield link


def _checked(
    table: pd.DataFrame, name: str, is_file: bool, choice: Selection, summary: Summary
) -> Events:
    onset, duration = number_columns(table, ["onset", "duration"]).T
    labels = choice.labels(table)
    if pd.isna(labels).all():
        raise ValueError("every label is n/a. Choose another column with label=.")
    chosen = choice.rows(labels)
    for row in np.flatnonzero(chosen & ~np.isfinite(onset))[:1]:
        what = "an n/a" if np.isnan(onset[row]) else "an infinite"
        raise ValueError(f"line {table.index[row]} has {what} onset. Correct or delete the row.")
    is_absurd = (duration < 0) | np.isinf(duration)
    for row in np.flatnonzero(chosen & is_absurd)[:1]:
        raise ValueError(f"line {table.index[row]} has a duration of {duration[row]:g} s.")
    if len(set(onset)) < len(onset):
        if (again := table.astype(str).duplicated().to_numpy()).any():
            summary["Left out", "row(s) written twice"] += int(again.sum())
            return _checked(table[~again], name, is_file, choice, summary)
        again = pd.DataFrame({"onset": onset, "duration": duration, "label": labels}).duplicated()
        for row in np.flatnonzero(again & chosen & choice.needs_labels)[:1]:
            raise ValueError(
                f"line {table.index[row]} repeats the onset, duration and label of an earlier "
                "line. Delete one or, if they are of two runs, add a subject or run column."
            )
    duration[is_absurd] = np.nan
    return Events(name, is_file, table, onset, duration, labels, chosen)
