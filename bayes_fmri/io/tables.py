"""Tables of named columns, and what their cells mean: numbers, labels, or nothing measured.

Cells stay text until a reader asks for numbers, so ids keep their leading zeros.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.roles import role_of, text_key
from bayes_fmri.io.delimited import (
    HEAD_LINES,
    MISSING,
    SPREADSHEET_ERROR,
    THOUSANDS,
    as_float,
    find_table,
    is_number,
    plain_numbers,
    to_numbers,
)
from bayes_fmri.io.files import Summary, is_path
from bayes_fmri.io.results import unescape

#: The column that a table's unnamed row labels become, unless they are numbers.
ROW_NAMES = "row names"
#: What databases write where there is no value.
CODES = (-99999, -9999, -999, -888, -777, -99, 777, 888, 999, 9999, 99999)
_WRITTEN_CODES = {f"{code}{end}": code for code in CODES for end in ("", ".0", ".00", ",0", ",00")}
_PLACEHOLDER = re.compile(r"[-.?\N{EN DASH}\N{EM DASH}]+")
_DIGITS = re.compile(r"[-+\N{MINUS SIGN}]?[\s.,]?\d[\d\s.,]*")
_GROUPED = {a: (b, rf"-?[1-9]\d{{0,2}}([{b}]\d{{3}})+([{a}]\d+)?") for a, b in (".,", ",.")}
_FEW_CATEGORIES = 4


class NotANumber(str):
    """Text in a column of numbers. It names its line to whatever tries to compute with it."""

    place = ""

    def __repr__(self) -> str:
        return f"{str(self)!r} ({self.place})"

    def __float__(self) -> float:
        raise ValueError(f"{self!r} is not a number, though the rest of its column is.")


def read_table(source: Any, numbers: bool = False) -> pd.DataFrame:
    """A table indexed by line. A file's cells are text, unless they are all plain ``numbers``."""
    if not is_path(source):
        table = pd.DataFrame(source)
        if table.index.names == [None] and table.index.inferred_type in ("string", "mixed"):
            table = table.rename_axis(ROW_NAMES)
        named = [name for name in table.index.names if name is not None and name not in table]
        table = table.reset_index(named) if named else table
        return table.set_axis(np.arange(len(table)) + 1).rename(columns=str)
    if numbers:
        with suppress(ValueError, IndexError):
            return _read_file(Path(source), is_plain=True)
    return _read_file(Path(source), is_plain=False)


def _read_file(path: Path, is_plain: bool) -> pd.DataFrame:
    found = find_table(path, HEAD_LINES if is_plain else None)
    header = found.cells(slice(1))[0]
    skip = int(not all(map(is_number, header)))
    names = [unescape(name.strip()) for name in (header if skip else map(str, range(len(header))))]
    names[0] = names[0].lstrip("# ")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"the column {repeated[0]!r} appears twice.")
    if is_plain:
        body = plain_numbers(path, found, skip)
        lines = list(range(found.lines[skip], found.lines[skip] + len(body)))
    else:
        body = np.asarray(np.frompyfunc(_label, 1, 1)(found.cells(slice(skip, None))))
        lines = found.lines[skip:]
        for row in np.flatnonzero((body == [n or None for n in names]).all(axis=1) & skip)[:1]:
            raise ValueError(f"line {lines[row]} repeats the header.")
        if is_unnamed(names[0]) and not all(map(is_number, filter(None, body[:, 0]))):
            names[0] = ROW_NAMES
    kept = [column for column, name in enumerate(names) if not is_unnamed(name)]
    columns = pd.Index([names[column] for column in kept], object)
    return pd.DataFrame(body[:, kept], np.array(lines, int), columns, body.dtype)


def is_unnamed(name: str) -> bool:
    """Whether a header cell is the one that pandas and R leave above row numbers."""
    return not name or name.startswith("Unnamed: ")


def _label(cell: str) -> str | None:
    cell = cell.strip().rstrip("\0")
    return None if cell in MISSING else unescape(cell)


def find_column(table: Iterable[str], *wanted: str) -> str | None:
    """The first of ``wanted`` that the table has, whatever its case, spaces and hyphens."""
    columns = list(table)
    for name in wanted:
        if name in columns:
            return name
        for column in columns:
            if column_key(column) == column_key(name):
                return column
    return None


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """A column's name without its case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def number_columns(table: pd.DataFrame, names: list[str]) -> Array:
    """The named columns as a (rows, columns) array of floats, NaN where missing."""
    cells = np.empty((len(table), len(names)), object)
    for column, name in enumerate(names):
        cells[:, column] = table[name].to_numpy(dtype=object)
    return to_numbers(cells, table.index, names)


def are_codes(values: Array, positive: bool = False) -> Array:
    """True for each of the `CODES` that lies far beyond all the other values."""
    codes = np.isin(values, CODES)
    others = values[~codes & np.isfinite(values)]
    low, high = others.min(initial=0), others.max(initial=0)
    return np.asarray(codes & ((values < 3 * low) | (positive and high > 0) & (values > 5 * high)))


def without_codes(table: pd.DataFrame, summary: Summary) -> pd.DataFrame:
    """The table with codes such as -9999 missing. An id or a run can well be 999."""
    cells = table.to_numpy(dtype=object)
    suspects = pd.Index(cells.ravel(), object).isin([*CODES, *_WRITTEN_CODES]).reshape(cells.shape)
    for name in table.columns[suspects.any(axis=0)]:
        column = table[name].astype(str).str.replace(",", ".")
        values = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
        is_id = role_of(name) not in (None, "trait") or column_key(name) == "id"
        coded = are_codes(values, positive=not is_id)
        table = table.assign(**{name: table[name].mask(coded)})
        for code in values[coded]:
            summary["Missing", f"cell(s) of {name} with the code {code:g}"] += 1
    return table


def with_types(table: pd.DataFrame, summary: Summary, text: Iterable[Any] = ()) -> pd.DataFrame:
    """Columns of numbers as numbers, except ``text``. The index says where each row stands."""
    table, text = table.infer_objects(), set(text)
    names = table.select_dtypes(exclude=["number", "bool", "category", "datetime"]).columns
    cells = {name: {cell for cell in table[name].tolist() if type(cell) is str} for name in names}
    # Whether 1,234 has decimals shows in the other numbers.
    clear = [
        c for name in names for c in cells[name] if is_number(c) and not THOUSANDS.fullmatch(c)
    ]
    marks = {mark for mark in ".," if any(mark in cell for cell in clear)}
    for name in names:
        for error in filter(SPREADSHEET_ERROR.fullmatch, sorted(cells[name])):
            summary["Missing", f"cell(s) of {name} with {error}"] += (table[name] == error).sum()
            table[name] = table[name].mask(table[name] == error)
        has_zeros = any(re.fullmatch(r"0\d+", cell) for cell in cells[name])  # Such as 007.
        if cells[name] and name not in text and not has_zeros:
            table[name] = _as_numbers(table[name], marks, summary)
    return table


def _as_numbers(column: pd.Series, marks: set[str], summary: Summary) -> Any:
    """A column's numbers, if most of its cells are numbers, with these decimal ``marks``."""
    cells = [str(cell) for cell in column.tolist()]
    if grouping := _GROUPED.get(
        "".join(marks)
    ):  # A spreadsheet's thousands, in every large number.
        large = [cell for cell in cells if grouping[0] in cell or re.match(r"-?\d{4}", cell)]
        if all(re.fullmatch(grouping[1], cell) for cell in large):
            cells = [cell.replace(grouping[0], "") for cell in cells]
    counts = Counter(
        cell for cell in compress(cells, column.notna()) if not _PLACEHOLDER.fullmatch(cell)
    )
    marks = marks or {"."}
    digits = {c for c in counts if _DIGITS.fullmatch(c) or (is_number(c) and not c.isalpha())}
    odd = {c for c in counts if not is_number(c) or (THOUSANDS.fullmatch(c) and {c[-4]} != marks)}
    whole = all(cell.lstrip("+-").isdigit() for cell in digits)
    # Categories, such as 1, 2 and "rest".
    is_coded = odd and whole and len(digits) <= _FEW_CATEGORIES and all(counts[c] > 1 for c in odd)
    if is_coded or sum(counts[c] for c in digits) <= sum(counts[c] for c in odd - digits):
        return column
    if whole and sum(counts[cell] for cell in digits) == len(column):
        return [int(cell) for cell in cells]
    numbers = {cell: as_float(cell) for cell in counts.keys() - odd}
    values: list[Any] = [numbers.get(cell, np.nan) for cell in cells]
    for row in (rows := np.flatnonzero([cell in odd for cell in cells])):
        values[row] = NotANumber(column.iloc[row])
        values[row].place = column.index[row]
    if odd:
        summary["Unusable", f"cell(s) of {column.name}, such as {values[rows[0]]!r}"] += len(rows)
    return pd.Series(values, column.index, object if odd else float)


def respellings(labels: pd.Series, key: Callable[[Any], str] = text_key) -> dict[str, str]:
    """The commonest spelling for each label that differs from it only in case or spacing."""
    usual: dict[str, str] = {}
    counts = Counter(cell for cell in labels.tolist() if type(cell) is str)
    pairs = [(label, usual.setdefault(key(label), label)) for label, _ in counts.most_common()]
    return {label: commonest for label, commonest in pairs if label != commonest}


def spelt_alike(
    labels: pd.Series, summary: Summary, key: Callable[[Any], str] = text_key
) -> pd.Series:
    """The labels in one spelling each, so that York and YORK are one site."""
    changes = respellings(labels, key)
    for label, usual in changes.items():
        phrase = f"cell(s) of {labels.name} from {label!r} to {usual!r}"
        summary["Respelt", phrase] += int((labels == label).sum())
    return labels.map(lambda cell: changes.get(cell, cell)) if changes else labels
