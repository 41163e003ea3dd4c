"""Which of the tables that a user lists goes with which run."""

import re
from pathlib import Path
from typing import Any

from bayes_fmri.io import bids
from bayes_fmri.io.files import FileError, as_list, downloaded, is_path, name_of

_OTHER_DATA_TYPES = {"beh", "eeg", "ieeg", "meg", "nirs", "pet", "perf", "motion", "emg", "mrs"}


def pair(runs: list[Any], given: Any, role: str, ending: str) -> list[Any]:
    """One of ``given`` for each run: by name where the names tell, and otherwise in order."""
    given = as_list(given)
    if len(given) == 1 and is_path(given[0]) and given[0].is_dir():
        foreign = {"derivatives", *(_OTHER_DATA_TYPES if ending == bids.EVENTS else ())}
        below = [path.relative_to(given[0]) for path in given[0].rglob("[!.]*.tsv")]
        below = [path for path in below if bids.modern_name(path.name).endswith(ending)]
        below = [path for path in below if foreign.isdisjoint(path.parts)]
        below = [path for path in below if "sourcedata" not in path.parts] or below
        files = [given[0] / path for path in below]
        return _by_name(runs, {path: bids.words(path, ending) for path in files}, role)
    if len(given) == len(runs) > 1 and all(map(is_path, [*runs, *given])):
        for keys in (distinctive_words, lambda paths: list(map(bids.identity, paths))):
            tables, own = dict(zip(keys(given), given, strict=True)), keys(runs)
            if set(own) == set(tables) and len(tables) == len(runs):
                given = [tables[key] for key in own]
    if len(given) == 1 and (len(runs) == 1 or ending == bids.EVENTS):
        given *= len(runs)
    if len(given) == len(runs) and all(map(_agree, runs, given)):
        return list(given)
    if all(map(bids.identity, [*runs, *given])):
        return _by_name(runs, {path: bids.identity(path) for path in given}, role)
    raise ValueError(f"There are {len(runs)} runs and {len(given)} {role} tables; give one each.")


def path_words(path: Path) -> list[str]:
    """The folders of a path and the words of its name, in one spelling: run-01.feat has run1."""
    text = re.sub(r"(?<=[a-z])[-_](?=\d)", "", str(path.with_name(path.name.split(".")[0])).lower())
    return re.split(r"[\\/_ ]|\.(?=[a-z])", re.sub(r"(?<!\d)0+(?=\d)", "", text))


def distinctive_words(paths: list[Path]) -> list[frozenset[str]]:
    """The words of each path that not all of them have."""
    found = [frozenset(path_words(path)) for path in paths]
    common = frozenset.intersection(*found)
    return [own - common for own in found]


def _agree(run: Any, other: Any) -> bool:
    own = bids.entities(run)
    return all(own.get(key, value) == value for key, value in bids.identity(other))


def _by_name(runs: list[Any], candidates: dict[Path, frozenset[Any]], role: str) -> list[Path]:
    index, found = bids.NameIndex(candidates), []
    for run in runs:
        if not (files := index.applying(bids.words(run))):
            raise FileError(
                f"{name_of(run, 'An image without a name')}: 0 of the {role} files match its "
                "subject, session, task and run."
            )
        found.append(downloaded(index.best(files, run)))
    return found
