"""One file of region time series: text, .npy or .mat."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io.files import decoding
from bayes_fmri.io.results import unescape
from bayes_fmri.io.tables import is_number, is_unnamed, read_cells, to_numbers

ORIENTATIONS = ("time-by-regions", "regions-by-time")

_INDEX_NAMES = {"index", "idx", "row", "time", "t", "tr", "volume", "vol", "frame", "timepoint"}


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
    if values.ndim != 2 or values.dtype.kind not in "fiu":
        raise ValueError(
            f"it holds {values.dtype} of shape {values.shape}, not a table of numbers."
        )
    if orientation is None:
        raise ValueError(
            f"this {values.shape[0]} x {values.shape[1]} table has no region names to show which "
            "way round it is. Pass orientation='time-by-regions' (a row per volume) or "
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
    if np.prod(shapes[variable], dtype=float) > 1032 * path.stat().st_size:
        raise ValueError(
            f"the header claims shape {shapes[variable]}, more than the file can hold."
        )
    with decoding(path, "a MATLAB file"):
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                return np.asarray(file[variable]).T
        return np.asarray(scipy.io.loadmat(path, variable_names=[variable])[variable])


def _read_text(path: Path, orientation: str | None) -> tuple[Array, list[str] | None]:
    cells = read_cells(path)
    text, lines = cells.text, cells.lines
    header = None
    if len(text) > 1 and _is_header(text):
        header = [unescape(name.strip().lstrip("# ")) for name in text[0]]
        text, lines = text[1:], lines[1:]
    if len(text) < 2 or text.shape[1] < 1:
        raise ValueError("it has fewer than two rows of numbers.")
    row_names = None
    named_index = header is not None and (
        is_unnamed(header[0]) or header[0].casefold() in _INDEX_NAMES
    )
    if named_index or not any(map(is_number, text[:, 0])) or _counts_up(text[:, 0]):
        if not any(map(is_number, text[:, 0])):
            row_names = [unescape(name.strip()) for name in text[:, 0]]
        text, header = text[:, 1:], header and header[1:]
    if header is not None and _counts_up(header) and header[0] == "0":
        header = None  # What pandas writes above an array that had no names.
    columns = header or [f"column {number + 1}" for number in range(text.shape[1])]
    values = to_numbers(text, lines, columns)
    if orientation is None and (header is None) != (row_names is None):
        orientation = ORIENTATIONS[row_names is not None]
    elif orientation is None and header is not None and _counts_up(header):
        orientation = ORIENTATIONS[1]
    if orientation == ORIENTATIONS[1] and header and not row_names and not _are_times(header):
        raise ValueError(
            f"its header names the columns ({header[0]!r}, ...), so they are regions, but "
            "orientation='regions-by-time' was given."
        )
    values = oriented(values, orientation)
    if cells.empty_lines and orientation == ORIENTATIONS[0]:
        raise ValueError(
            f"line {cells.empty_lines[0]} has separators but no values, and may or may not be a "
            "volume. Delete it, or fill it with n/a to keep its place in time."
        )
    return values, _distinct(header if orientation == ORIENTATIONS[0] else row_names)


def _is_header(text: Array) -> bool:
    """Whether the first row names the columns, perhaps with the numbers of an atlas."""
    first = [cell.strip() for cell in text[0]]
    if first[0].startswith("#") and first[0] != "#N/A":
        return True
    if len(first) == 1:
        return not is_number(first[0])
    if not any(map(is_number, filter(None, first[1:]))) and any(first[1:]):
        return True
    if not is_number(first[0]) and is_number(text[1, 0]):
        return True
    codes = first if first[0].isdigit() else first[1:]
    if not all(code.isdigit() for code in codes):
        # Names and numbers mixed, as in "V1, 4, 55b": a header if it is not one bad cell.
        return sum(not is_number(cell) for cell in first[1:]) > 1
    if all(cell.strip().lstrip("-").isdigit() for cell in text[1:, 1:].flat):
        return len(codes) > 3 and _counts_up(codes) and not _counts_up(text[:, 0])
    return len(set(codes)) == len(codes) > 1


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
