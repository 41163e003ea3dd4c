"""The quick way through a table that is plain numbers below its first lines, as most are."""

import unicodedata
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io.tables import MISSING, Cells, split_cells

_HEAD_LINES = 6
_SMALL_BYTES = 30_000  # NumPy has read these before Arrow has woken its reading thread.


class PlainNumbers(NamedTuple):
    """A table's numbers, the cells above them if any, and the line on which they begin."""

    values: Array
    header: Array | None
    first_line: int


def read_plain_numbers(path: Path, has_header: Callable[[Array], bool]) -> PlainNumbers | None:
    """The table, or None if it must be read cell by cell. ``has_header`` sees its first rows."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            head = split_cells(unicodedata.normalize("NFC", "".join(islice(file, _HEAD_LINES))))
        if len(head.text) < 2:
            return None
        header = head.text[0] if has_header(head.text) else None
        skipped = int(head.lines[0]) - (header is None)
        parse = _with_numpy if path.stat().st_size < _SMALL_BYTES else _with_arrow
        values = parse(path, head, skipped)
    except ValueError:
        return None
    # A row with nothing in it may be a gap in the data or only in the layout.
    has_empty_row = np.isnan(values[np.isnan(values[:, 0])]).all(axis=1).any()
    if has_empty_row or len(values) < 2 or values.shape[1] != head.text.shape[1]:
        return None
    return PlainNumbers(values, header, skipped + 1)


def _with_numpy(path: Path, head: Cells, skipped: int) -> Array:
    separator = head.separator.strip(" ") or None
    with path.open(encoding="utf-8-sig") as file:
        return np.loadtxt(file, comments=None, delimiter=separator, skiprows=skipped, ndmin=2)


def _with_arrow(path: Path, head: Cells, skipped: int) -> Array:
    content = path.read_bytes()
    if head.separator == " ":  # Arrow splits at every space, so aligned columns keep one each.
        content = b"\n".join(b" ".join(line.split()) for line in content.splitlines())
    names = list(map(str, range(head.text.shape[1])))
    table = csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(use_threads=False, skip_rows=skipped, column_names=names),
        csv.ParseOptions(delimiter=head.separator),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.float64()), null_values=list(MISSING)
        ),
    )
    parts = [batch.to_tensor(null_to_nan=True).to_numpy() for batch in table.to_batches()]
    return np.concatenate(parts)
