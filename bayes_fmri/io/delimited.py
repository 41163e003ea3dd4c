"""Finding the table in a text file as people save it, and reading its cells."""

import csv
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io.files import PathLike

MISSING = {"", "n/a", "N/A", "NaN", "nan", "#N/A"}
SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|Err:5\d\d")
# As labels these could be real: a site in North America, a condition with no stimulus.
_MISSING_NUMBERS = {cell.casefold() for cell in MISSING} | {"na", "null", "none"}
# In order of precedence: a comma may be a decimal mark, and a space part of a name.
_SEPARATORS = "\t;|, "
# What stands for a separator and a line end within quotes while rows are measured.
_QUOTED_SEPARATOR, _QUOTED_BREAK = "\x01", "\x02"
_QUOTED = re.compile(r'"[^"]*"')
_SIGNS = str.maketrans("\N{MINUS SIGN}\N{FULLWIDTH FULL STOP}", "-.")
#: NumPy has read a file this small before Arrow has woken its thread, or joblib its own.
TINY_BYTES = 50_000
#: How much of a table is looked at before its rows are tried as `plain_numbers`.
HEAD_LINES = 8

_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\N{NBSP}\N{NNBSP}\N{THIN SPACE}](?=\d{3}\b)")
is_comment = re.compile(rf'[ "]*(?!#N/A|{SPREADSHEET_ERROR.pattern})#').match


@dataclass(frozen=True)
class TextTable:
    """Rows of equal width, from the header on, and the line on which each stands."""

    rows: list[str]
    lines: list[int]
    #: Lines between rows that hold separators and nothing else.
    empty_lines: list[int]
    separator: str

    def cells(self, rows: slice) -> Array:
        """The text of some rows, as (rows, columns)."""
        cells = [_split(row, self.separator) for row in self.rows[rows]]
        return np.array(cells, object).reshape(len(cells), self.width)

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.rows[0].count(self.separator) + 1


def read_text(path: PathLike, n_lines: int | None = None) -> str:
    """A file's text. Accents get one form, as macOS and other systems store them differently."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = "".join(islice(file, n_lines)) if n_lines else file.read()
    except UnicodeDecodeError:
        raise ValueError("this is not UTF-8 text. Save it as TSV or CSV in UTF-8.") from None
    return unicodedata.normalize("NFC", text)


def plain_numbers(path: Path, start: TextTable, skip: int) -> Array:
    """The body of a file whose ``start`` is known. A ValueError unless it is all plain numbers."""
    content, above = path.read_bytes(), start.lines[skip] - 1
    if len(content) < TINY_BYTES and b"n/a" not in content:
        layout: dict[str, Any] = {"delimiter": start.separator.strip(" ") or None, "ndmin": 2}
        values = np.loadtxt(content.splitlines(), comments=None, skiprows=above, **layout)
    else:
        values = _parse_with_arrow(content, start, above)
    # A row with nothing in it may be a gap in the data or only in the layout.
    if len(values) < 2 or values.shape[1] != start.width or all_nan(values).any():
        raise ValueError("The rows must be looked at one by one.")
    return values


def _parse_with_arrow(content: bytes, start: TextTable, above: int) -> Array:
    """Arrow checks each row's width as it goes, and frees the GIL for the other files."""
    if start.separator == " ":
        content = b"\n".join(b" ".join(line.split()) for line in content.splitlines())
    types = dict.fromkeys(map(str, range(start.width)), pa.float64())
    table = arrow_csv.read_csv(
        pa.BufferReader(content),
        arrow_csv.ReadOptions(use_threads=False, column_names=list(types), skip_rows=above),
        arrow_csv.ParseOptions(delimiter=start.separator),
        arrow_csv.ConvertOptions(column_types=types, null_values=list(MISSING)),
    )
    return np.concatenate([b.to_tensor(null_to_nan=True).to_numpy() for b in table.to_batches()])


def all_nan(rows: Array) -> Array:
    """Whether each row is NaN throughout. Most are settled by their first value."""
    found: Array = np.isnan(rows[:, 0])
    found[found] = np.isnan(rows[found]).all(axis=1)
    return found


def find_table(path: PathLike, n_lines: int | None = None) -> TextTable:
    """The table in a file, without titles, comments, blank rows and empty last columns."""
    content = read_text(path, n_lines)
    separator = _separator(content)
    rows, blank = _rows(content, separator), separator + ' \t"'
    odd = {line: row for line, row in rows.items() if row[:1] in blank or row[0] == "#"}
    blanks = [line for line, row in odd.items() if not row.strip(blank)]
    comments = [line for line, row in odd.items() if is_comment(row)]
    for line in blanks:
        del rows[line]
    if not rows:
        raise ValueError("the file is empty.")
    gaps = dict(zip(rows, map(str.count, rows.values(), repeat(separator)), strict=True))
    usual = Counter(reversed(gaps.values())) - Counter(gaps[line] for line in comments)
    width = 1 + (usual or Counter(gaps.values())).most_common(1)[0][0]
    while all(row.rstrip(' "')[-1] == separator for n, row in rows.items() if gaps[n] == width - 1):
        width -= 1
        for line in [line for line in rows if gaps[line] == width]:
            rows[line], gaps[line] = rows[line].rpartition(separator)[0], width - 1
    last = next((line for line in reversed(rows) if line not in comments), max(rows))
    first, header = _header(rows, separator, width, _split(rows[last], separator))
    rows[first], gaps[first] = header, header.count(separator)
    for line in sorted(
        {n for n, count in gaps.items() if count != width - 1 or n < first} | {*comments}
    ):
        cells = _split(rows[line], separator)
        # At full width, "#" starts a label.
        if line < first or (line in comments and not _is_full(cells, width)):
            del rows[line]
        elif len(cells) >= width and not any(map(str.strip, cells[width:])):
            rows[line] = rows[line].rsplit(separator, len(cells) - width)[0]
        else:
            raise ValueError(
                f"line {line} has {len(cells)} cells where other lines have {width}. The file is "
                "truncated, or a cell is missing or split: write n/a for a missing value."
            )
    empty = [line for line in blanks if first < line < last and separator in odd[line]]
    return TextTable(list(rows.values()), list(rows), empty, separator)


def _separator(content: str) -> str:
    sample: list[str] = []
    end = len(content)
    while end > 0 and len(sample) < 9:
        line = content[(start := content.rfind("\n", 0, end)) + 1 : end]
        sample += [_QUOTED.sub("_", line)] if line.strip() and line[0] != "#" else []
        end = start
    common = (one for one in _SEPARATORS if sum(one in line for line in sample) > len(sample) / 2)
    return next(common, "\t")


def _rows(content: str, separator: str) -> dict[int, str]:
    """Each row by its first line, with the separators and line ends within quotes hidden."""
    if separator == " ":
        content = "\n".join(" ".join(line.split()) for line in content.split("\n"))
    if '"' not in content:
        return dict(enumerate(content.split("\n"), 1))

    def hide(cell: re.Match[str]) -> str:
        if "\n" in cell[0] and cell[0].count(separator) > 1:
            line = content.count("\n", 0, cell.start()) + 1
            raise ValueError(f"a quote is left open on line {line}.")
        return cell[0].replace(separator, _QUOTED_SEPARATOR).replace("\n", _QUOTED_BREAK)

    quoted = rf'(?<![^\n{separator}]) *"[^"]*(?:""[^"]*)*"'
    rows = re.sub(quoted, hide, content).split("\n")
    lines = accumulate((1 + row.count(_QUOTED_BREAK) for row in rows), initial=1)
    return dict(zip(lines, rows, strict=False))


def _split(row: str, separator: str) -> list[str]:
    if '"' not in row:
        return row.split(separator)
    # An open quote swallows the separators after it, and so at least the one added here.
    *cells, _ = next(csv.reader([row + separator], delimiter=separator, skipinitialspace=True))
    if len(cells) != row.count(separator) + 1:
        raise ValueError(f"a quote is left open in {row[:40]!r}.")
    return [c.replace(_QUOTED_SEPARATOR, separator).replace(_QUOTED_BREAK, "\n") for c in cells]


def _header(rows: dict[int, str], separator: str, width: int, last: list[str]) -> tuple[int, str]:
    """The line and text of the header, or of the first values if there is no header."""
    commented = None
    for (line, text), following in zip(rows.items(), [*rows.values(), ""][1:], strict=True):
        if is_comment(text):
            text = re.sub(r"^#[# ]*", "#", text)
            if text.count(separator) == width and text.startswith("#" + separator):
                text = text.replace(separator, "", 1)
            commented = (line, text) if _is_full(_split(text, separator), width) else commented
        elif not _is_title(row := _split(text, separator), _split(following, separator), width):
            numbers = list(map(is_number, row))
            if _holds_values(row) or (any(numbers) and numbers == list(map(is_number, last))):
                return commented or (line, text)
            # R leaves out the header cell above row names. Two words may be one label, though.
            has_row_names = len(row) == width - 1 and (width > 2 or any(map(is_number, last)))
            return line, separator * has_row_names + text
    if commented is None:
        raise ValueError("there is no table in it.")
    return commented


def _is_full(row: list[str], width: int) -> bool:
    return len(row) == width and (width == 1 or any(map(str.strip, row[1:])))


def _is_title(row: list[str], following: list[str], width: int) -> bool:
    words = [cell for cell in row if cell.strip()]
    if _holds_values(row) and (len(words) > 1 or is_number(words[0])):
        return False
    if row[0].strip() and len(words) < width:
        header_follows = len(following) == width and not any(map(is_number, following))
        if len(words) == 1 or header_follows:
            return True
    return len(row) != width and not width - 1 <= len(words) <= width


def _holds_values(row: list[str]) -> bool:
    """Whether a row is numbers, perhaps after a name."""
    return all(map(is_number, row[1:] if len(row) > 2 else row))


@lru_cache(maxsize=4096)  # The files of a cohort repeat their headers.
def is_number(cell: str) -> bool:
    """Whether a cell reads as a number or as a missing one."""
    try:
        as_float(cell)
    except ValueError:
        return False
    return "_" not in cell


def as_float(cell: str) -> float:
    """A cell's number, with a comma taken as the decimal mark."""
    return float(_plain(cell).replace(",", "."))


def _plain(cell: str) -> str:
    cell = _THOUSANDS_SPACE.sub("", cell.strip().translate(_SIGNS))
    return "nan" if cell.casefold() in _MISSING_NUMBERS else cell


def to_numbers(cells: Array, lines: Any, names: Any) -> Array:
    """Convert (rows, columns) cells to floats; ``lines`` and ``names`` locate a bad one."""
    if cells.dtype != object:
        return cells
    with suppress(TypeError, ValueError):
        return np.where((cells == "n/a") | (cells == ""), np.nan, cells).astype(np.float64)
    plain = ["nan" if pd.isna(cell) else _plain(str(cell)) for cell in cells.flat]
    doubtful = [(n, "which is not a number.") for n, c in enumerate(plain) if not is_number(c)]
    commas = [n for n, cell in enumerate(plain) if _DECIMAL_COMMA.fullmatch(cell)]
    if commas and _commas_are_ambiguous(plain, [plain[n] for n in commas]):
        advice = "Write all decimals with a point, and no thousands marks."
        doubtful.append((commas[0], f"where the comma may mark decimals or thousands. {advice}"))
    for position, why in doubtful[:1]:
        row, column = divmod(position, cells.shape[1])
        raise ValueError(
            f"line {lines[row]} has {cells[row, column]!r} under {names[column]!r}, {why}"
        )
    return np.array(list(map(as_float, plain))).reshape(cells.shape)


def _commas_are_ambiguous(cells: list[str], with_comma: list[str]) -> bool:
    if with_point := [cell for cell in cells if "." in cell]:
        return any(map(THOUSANDS.fullmatch, with_point + with_comma))
    whole_numbers = any(cell.lstrip("+-").isdigit() for cell in cells)
    return whole_numbers and all(map(THOUSANDS.fullmatch, with_comma))
