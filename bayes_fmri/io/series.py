"""One file of region time series: text, .npy or .mat."""

from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.roles import role_of
from bayes_fmri.io.delimited import (
    HEAD_LINES,
    TextTable,
    find_table,
    is_comment,
    is_number,
    plain_numbers,
    to_numbers,
)
from bayes_fmri.io.files import MOST_COMPRESSION, decoding
from bayes_fmri.io.results import unescape
from bayes_fmri.io.tables import is_unnamed

ORIENTATIONS = ("time-by-regions", "regions-by-time")

_TIME_NAMES = {"index", "row", "time", "date", "t", "tr", "volume", "vol", "frame", "timepoint"}
_OWNERS = ("subject", "session", "run")
_HEAD_ROWS, _MOST_SKIPPED = 6, 20
_REGION_NAMES = {"region", "roi", "parcel", "label", "name"}


def read_series(
    path: Path, orientation: str | None, variable: str | None
) -> tuple[Array, list[str] | None]:
    """The (time, regions) values of a file, and the regions' names if it has them."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".mat"):
        return _read_text(path, orientation)
    if suffix == ".npy":
        # Mapping the file checks the size that its header claims without allocating it.
        with decoding(path, "a NumPy array of numbers"):
            values = np.array(np.load(path, mmap_mode="r", allow_pickle=False))
    else:
        values = _read_matlab(path, variable)
    return oriented(values, orientation), None


def oriented(values: Array, orientation: str | None) -> Array:
    """A bare array as (time, regions)."""
    if values.ndim != 2 or values.dtype.kind not in "fiu" or not values.size:
        raise ValueError(
            f"it holds {values.dtype} of shape {values.shape}, not a table of numbers."
        )
    if orientation is None:
        raise ValueError(
            f"this {values.shape[0]} x {values.shape[1]} table has no header of region names to "
            "show which way round it is. Pass orientation='time-by-regions' (a row per volume) or "
            "orientation='regions-by-time'."
        )
    values = values if values.dtype.kind == "f" else values.astype(np.float64)
    return np.ascontiguousarray(values if orientation == ORIENTATIONS[0] else values.T)


def _read_matlab(path: Path, variable: str | None) -> Array:
    import h5py
    import scipy.io

    with decoding(path, "a MATLAB file"):
        if h5py.is_hdf5(path):  # MATLAB's version 7.3, which stores arrays transposed.
            with h5py.File(path) as file:
                shapes = {name: getattr(item, "shape", ()) for name, item in file.items()}
        else:
            listed = scipy.io.whosmat(path)
            shapes = {name: shape for name, shape, kind in listed if kind not in ("char", "cell")}
    tables = [name for name, shape in shapes.items() if len(shape) == 2 and min(shape) > 1]
    if variable not in tables and (variable is not None or len(tables) != 1):
        raise ValueError(f"say which table holds the series with variable=: it has {tables}.")
    variable = variable or tables[0]
    if np.prod(shapes[variable], dtype=float) > MOST_COMPRESSION * path.stat().st_size:
        raise ValueError(
            f"the header claims shape {shapes[variable]}, more than the file can hold."
        )
    with decoding(path, "a MATLAB file"):
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                return np.asarray(file[variable]).T
        return np.asarray(scipy.io.loadmat(path, variable_names=[variable])[variable])


def _names(cells: Array) -> list[str]:
    return list(map(_name, cells))


@lru_cache(maxsize=4096)  # The files of a cohort repeat their headers.
def _name(cell: str) -> str:
    return str(unescape(cell.strip().lstrip("# ")))


def _read_cells(path: Path, is_quick: bool) -> tuple[TextTable, list[str] | None, bool, Array]:
    """The table, its header if any, whether its rows have names, and the cells below the header."""
    table = find_table(path, HEAD_LINES if is_quick else None)
    head = table.cells(slice(_HEAD_ROWS))
    skip = int(_is_header(head))
    header = _names(head[0]) if skip else None
    if len(head) - skip < 2:
        raise ValueError("it has fewer than two rows of numbers.")
    has_names = not any(map(is_number, head[skip:, 0]))
    has_names |= bool(header and header[0].casefold() in _REGION_NAMES)
    if not is_quick:
        return table, header, has_names, table.cells(slice(skip, None))
    if has_names or "" in (header or ())[1:]:
        raise ValueError("The rows must be looked at one by one.")
    return table, header, False, plain_numbers(path, table, skip)


def _read_text(path: Path, orientation: str | None) -> tuple[Array, list[str] | None]:
    try:  # Looking at every row takes as long as parsing it, and most tables are plain numbers.
        table, header, has_row_names, cells = _read_cells(path, is_quick=True)
    except ValueError:
        table, header, has_row_names, cells = _read_cells(path, is_quick=False)
    skip, row_names, corner = int(header is not None), None, ""
    if header and "" in header and cells.dtype == object:  # It may be there only for the layout.
        kept = [n for n, name in enumerate(header) if name or any(map(str.strip, cells[:, n]))]
        header, cells = [header[column] for column in kept], cells[:, kept]
        has_row_names = not any(map(is_number, cells[:, 0]))
    if has_row_names:
        row_names, cells = _names(cells[:, 0]), cells[:, 1:]
        if header:
            corner, *header = header
    columns = header or [f"column {number + 1}" for number in range(cells.shape[1])]
    values, empty_lines = to_numbers(cells, table.lines[skip:], columns), table.empty_lines
    if corner.casefold() in _TIME_NAMES | _REGION_NAMES:
        orientation = orientation or ORIENTATIONS[corner.casefold() in _REGION_NAMES]
    if header:
        values, header = _without_indexes(
            values, header, bool(row_names) or orientation == ORIENTATIONS[1]
        )
    while values.shape[1] > 1 and _is_evenly_rising(values):
        values, header = values[:, 1:], header and header[1:]
    if header and _counts_up(header) and (header[0] == "0" or row_names):
        header = None  # What pandas writes above columns that have no names.
    if orientation is None and bool(header) != bool(row_names):
        orientation = ORIENTATIONS[bool(row_names)]
    if orientation == ORIENTATIONS[1] and header and not row_names and not _are_times(header):
        raise ValueError(
            f"its header names the columns ({header[0]!r}, ...), so they are regions, but "
            "orientation='regions-by-time' was given."
        )
    values = oriented(values, orientation)
    if empty_lines and orientation == ORIENTATIONS[0]:
        raise ValueError(
            f"line {empty_lines[0]} has separators but no values, and may or may not be a "
            "volume. Delete it, or fill it with n/a to keep its place in time."
        )
    return values, _distinct(header if orientation == ORIENTATIONS[0] else row_names)


def _is_header(text: Array) -> bool:
    """Whether the first row names the columns, perhaps with the numbers of an atlas."""
    first = [cell.strip() for cell in text[0]]
    if is_comment(first[0]) or (len(first) == 1 and not is_number(first[0])):
        return True
    # The first cell says little: it may name a row, or stand above an index.
    rest = [cell for cell in first[1:] if cell]
    words = [cell for cell in rest if not is_number(cell)]
    numbers = [cell for cell in rest if is_number(cell)]
    if words:
        # Names may be mixed with numbers, as in "V1, 4, 55b", but not with fractions.
        return all(map(str.isdigit, numbers))
    if len(text) < 2 or not numbers:
        return False
    if is_unnamed(first[0]) or first[0].casefold() in _REGION_NAMES:
        return not any(map(is_number, text[1:, 0])) or all(map(str.isdigit, numbers))
    codes = [cell for cell in first if is_number(cell)]
    if len(codes) < 3 or not all(map(str.isdigit, codes)):
        return False
    if all(cell.strip().lstrip("-").isdigit() for cell in text[1:, 1:].flat):
        return _counts_up(first) and not _counts_up(text[:, 0])
    return len(set(codes)) == len(codes)


def _without_indexes(values: Array, header: list[str], is_turned: bool) -> tuple[Array, list[str]]:
    """Obey and drop the columns that number the rows, or say whose they are."""
    dropped, times = [], None
    for column, name in _index_names(tuple(header)):
        cells = values[:, column]
        # A region may be called T or SUB, but its values are neither whole nor rising.
        if (cells % 1).any() and name.casefold() != "time" and not (np.diff(cells) > 0).all():
            continue
        dropped.append(column)
        if role_of(name) not in _OWNERS:
            times = cells
        elif np.ptp(cells):
            raise ValueError(f"its column {name!r} changes. Give each run a file of its own.")
    values = np.delete(values, dropped, axis=1) if dropped else values
    values = values if times is None or is_turned else at_even_steps(values, times)
    return values, [name for column, name in enumerate(header) if column not in dropped]


@lru_cache(maxsize=16)
def _index_names(header: tuple[str, ...]) -> list[tuple[int, str]]:
    return [
        (column, name)
        for column, name in enumerate(header)
        if is_unnamed(name)
        or role_of(name) in _OWNERS
        or name.split(" (")[0].casefold() in _TIME_NAMES
    ]


def at_even_steps(values: Array, times: Array) -> Array:
    """Rows in the order of their ``times``, with NaN for those that were skipped."""
    order = np.argsort(times)
    values, steps = values[order], np.diff(times[order])
    if not (steps > 0).all():
        raise ValueError("a time or row number is missing or repeated. Give each run its own file.")
    counts = np.rint(steps := steps / steps.min())
    if counts.mean() > _MOST_SKIPPED or np.abs(steps - counts).max() > 0.1:
        return values
    spread = np.full((int(counts.sum()) + 1, values.shape[1]), np.nan, values.dtype)
    spread[np.r_[0, counts.cumsum()].astype(int)] = values
    return spread


def _is_evenly_rising(values: Array) -> bool:
    """Whether the first column counts rows or seconds, which no measured series does."""
    steps = np.diff(values[:, 0])
    even = steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-3, atol=0)
    return len(steps) > 3 and bool(even) and not np.allclose(np.diff(values, 2, axis=0), 0)


def _counts_up(cells: Any) -> bool:
    """Whether cells number the rows or columns, from 0 or from 1."""
    first = cells[0].strip()
    return first in ("0", "1") and all(
        cell.strip() == str(number) for number, cell in enumerate(cells, int(first))
    )


def _are_times(header: list[str]) -> bool:
    """Whether a header could number volumes, as ``1, 2`` or ``V1, V2`` do."""
    stem = header[0].rstrip("0123456789")
    return all(is_number(name.removeprefix(stem)) for name in header)


def _distinct(names: list[str] | None) -> list[str] | None:
    if names is None:
        return None
    if "" in names:
        raise ValueError(f"region {names.index('') + 1} has no name in the header.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"the region {repeated[0]!r} appears twice.")
    return names
