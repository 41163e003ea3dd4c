"""The quick way through a table that is plain numbers below its first lines, as most are."""

import unicodedata
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io.tables import MISSING, split_cells

_HEAD_LINES = 6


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
        header = head.text[0] if has_header(head.text) else None
        names = list(map(str, range(head.text.shape[1])))
        skipped = int(head.lines[0]) - (header is None)
        with _single_spaced(path) if head.separator == " " else pa.OSFile(str(path)) as stream:
            table = csv.read_csv(
                stream,
                csv.ReadOptions(use_threads=False, skip_rows=skipped, column_names=names),
                csv.ParseOptions(delimiter=head.separator),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.float64()), null_values=list(MISSING)
                ),
            )
    except ValueError:
        return None
    if len(table) < 2:
        return None
    parts = [batch.to_tensor(null_to_nan=True).to_numpy() for batch in table.to_batches()]
    values = np.concatenate(parts)
    # A row with nothing in it may be a gap in the data or only in the layout.
    is_plain = not np.isnan(values[np.isnan(values[:, 0])]).all(axis=1).any()
    return PlainNumbers(values, header, skipped + 1) if is_plain else None


def _single_spaced(path: Path) -> Any:
    """Columns aligned with runs of spaces, as Arrow can split them."""
    lines = path.read_bytes().splitlines()
    return pa.BufferReader(b"\n".join(b" ".join(line.split()) for line in lines))
