"""Writing results: whole or not at all, and never as a spreadsheet formula."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_fmri.io.files import PathLike

# Cells that a spreadsheet would evaluate, and cells that look like an escaped one.
_ESCAPED = re.compile(r"'*(\s*[=+\-@]|[\t\r]|n/a\Z)")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")
_LABELS = (
    *("study", "site", "subject", "session", "task"),
    *("label", "predicted", "condition", "feature", "region", "region_a", "region_b"),
)


@contextmanager
def atomically(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of ``path`` once it is complete."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    scratch = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, scratch)  # A private file stays private.
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_tsv(table: pd.DataFrame, path: PathLike) -> None:
    """Write a table as BIDS-style TSV, with its named index levels as the first columns.

    Text that a spreadsheet would run as a formula (it starts with ``=``, ``+``, ``-`` or ``@``
    and is not a number) gets a leading apostrophe, which `read_tsv` takes off again.

    Examples
    --------
    >>> write_tsv(pd.DataFrame({"label": ["=1+1"], "score": [0.5]}), "scores.tsv")
    >>> pd.read_csv("scores.tsv", sep="\\t")["label"].tolist()
    ["'=1+1"]
    """
    named = [name for name in table.index.names if name is not None and name not in table]
    table = table.reset_index(named) if named else table.copy(deep=False)
    for position, dtype in enumerate(table.dtypes):
        if dtype.kind not in "biuf":
            table.isetitem(position, table.iloc[:, position].astype(object).map(_escape))
    table.columns = [_escape(str(name)) for name in table.columns]
    with atomically(path) as scratch:
        table.to_csv(scratch, sep="\t", index=False, na_rep="n/a", lineterminator="\r\n")


def read_tsv(path: PathLike, text: tuple[str, ...] = _LABELS) -> Any:
    """Read a table that `write_tsv` wrote, with its labels as they were.

    Parameters
    ----------
    path : path
    text : tuple of str
        Columns to keep as text even where they look like numbers, such as ``007``. By default
        those in which the commands write ids, conditions and regions.

    Returns
    -------
    DataFrame

    Examples
    --------
    >>> write_tsv(pd.DataFrame({"subject": ["007"], "label": ["=1+1"]}), "scores.tsv")
    >>> read_tsv("scores.tsv").iloc[0].tolist()
    ['007', '=1+1']
    """
    types = dict.fromkeys(text, str)
    table = pd.read_csv(path, sep="\t", dtype=types, na_values=["n/a"], keep_default_na=False)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(unescape, na_action="ignore")
    return table.rename(columns=unescape)


def _escape(cell: Any) -> Any:
    if isinstance(cell, str) and _ESCAPED.match(cell) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


def unescape(cell: Any) -> Any:
    """Take off the apostrophe that `write_tsv` put in front of a formula."""
    return cell[1:] if isinstance(cell, str) and cell[:1] == "'" and _ESCAPED.match(cell) else cell
