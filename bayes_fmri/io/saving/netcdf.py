"""Nested dicts as the groups of a NetCDF-4 file, and back.

The keys to write are declarations: ``"mean(domain, feature)"`` is a variable with its dimensions,
``"prior/"`` a group, and ``"count"`` an attribute. Any of them may be None. The keys that are read
are the bare names. Dimensions are HDF5's dimension scales, as in the NetCDF-4 format.
"""

import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import h5py
import numpy as np
from isal import isal_zlib

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io.saving.values import dumps, loads

Group: TypeAlias = dict[str, Any]

#: The root's attributes that every format has. Their text is plain, and any other's is JSON.
HEADER = ("format", "format_version", "bayes_fmri_version", "estimator")
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
# NetCDF's prefix for a variable that has a dimension's name and is not its scale.
_NAMESAKE = "_nc4_non_coord_"


def declare(source: Any, fields: dict[str, str]) -> Group:
    """Some attributes of ``source``. ``fields`` maps each to its declaration."""
    return {declaration: getattr(source, name) for name, declaration in fields.items()}


def arguments(saved: Group, fields: dict[str, str]) -> dict[str, Any]:
    """What `declare` was given, by the attributes' names."""
    return {name: saved[declaration.partition("(")[0]] for name, declaration in fields.items()}


def numbered(groups: Iterable[Group]) -> Group:
    """A sequence of groups, as one."""
    return {f"{number}/": group for number, group in enumerate(groups)}


def in_order(saved: Group) -> list[Group]:
    """What `numbered` was given."""
    return [saved[str(number)] for number in range(len(saved))]


def write(path: Path, header: Group, groups: Group) -> None:
    """Write a new file, with a checksum on every variable."""
    with path.open("w+b", buffering=0) as disk:
        output = _Output(disk)
        # From this version on, HDF5 keeps a checksum of names and attributes too.
        with h5py.File(output, "w", libver=("v108", "v108"), track_order=True) as file:
            for name, value in header.items():
                _set_attribute(file, name, value)
            _write_group(file, groups, {})
    if output.error:
        raise output.error


def read(group: h5py.h5g.GroupID, size: int) -> Group:
    """All that a group holds, in a file of ``size`` bytes.

    Identifiers take a third of the time of h5py's objects, which a small model's load consists of.
    """
    saved: Group = {}
    names: list[bytes] = []
    h5py.h5a.iterate(group, names.append)
    for name in map(bytes.decode, names):
        if name not in HEADER and not name.startswith("_"):
            value = attribute(group, name)
            saved[name] = loads(value) if isinstance(value, str) else value
    for link in group:
        name, item = link.decode().removeprefix(_NAMESAKE), h5py.h5o.open(group, link)
        if isinstance(item, h5py.h5g.GroupID):
            saved[name] = read(item, size)
        elif item.get_storage_size() or not h5py.h5a.exists(item, b"NAME"):  # No bare dimension.
            saved[name] = _decode(contents(item, size), attribute(item, "restore") or "")
    return saved


def attribute(item: h5py.h5g.GroupID | h5py.h5d.DatasetID, name: str) -> Any:
    """A number or text, or None if there is no such attribute."""
    if not h5py.h5a.exists(item, name.encode()):
        return None
    stored = h5py.h5a.open(item, name.encode())
    stored.read(array := np.empty(stored.shape, stored.dtype))
    value = array.item()
    return value.decode() if isinstance(value, bytes) else value


def contents(variable: h5py.h5d.DatasetID, size: int) -> Array:
    """A variable's values, from a file of ``size`` bytes."""
    shape, dtype = variable.shape, variable.dtype
    if math.prod(shape) * dtype.itemsize > size:  # Nothing is compressed.
        raise ValueError(f"a variable claims shape {shape}, more than the file holds")
    variable.read(h5py.h5s.ALL, h5py.h5s.ALL, array := np.zeros(shape, dtype))
    if attribute(variable, "crc32") not in (None, _checksum(array)):  # Format 1 has HDF5's.
        raise ValueError("a variable fails its checksum")
    return array


def _checksum(array: Array) -> str:
    return f"{isal_zlib.crc32(array.ravel().view(np.uint8).data):08x}"


class _Output:
    """A file that goes on in memory after an error, such as a full disk, and keeps the error.

    HDF5 cannot close a file that it has failed to write, and crashes when Python tries again.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, data: Any) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._call("write", rest) :]

    def truncate(self, size: int) -> None:
        self._call("truncate", size)

    def _call(self, method: str, argument: Any) -> Any:
        try:
            return getattr(self._file, method)(argument)
        except OSError as error:
            self.error, position = error, self._file.tell()
            self._file.seek(0)
            self._file = io.BytesIO(self._file.read())
            self._file.seek(position)
            return getattr(self._file, method)(argument)


def _write_group(group: h5py.Group, content: Group, scales: dict[str, h5py.Dataset]) -> None:
    """``scales`` has the dimensions so far. A subgroup shares those that precede it."""
    for declaration, value in content.items():
        name, _, dims = declaration.rstrip("/)").partition("(")
        if value is None or name == declaration:
            _set_attribute(group, name, value if type(value) in (int, float) else dumps(value))
        elif dims:
            _write_variable(group, name, dims.split(", "), value, scales)
        else:
            _write_group(group.create_group(name, track_order=True), value, dict(scales))


def _set_attribute(item: h5py.HLObject, name: str, value: str | float) -> None:
    # Text of variable length would lie outside the checksums.
    item.attrs[name] = np.bytes_(value) if isinstance(value, str) else value


def _write_variable(
    group: h5py.Group, name: str, dims: list[str], value: Any, scales: dict[str, h5py.Dataset]
) -> None:
    array, attrs = _encode(np.fromiter(value, object) if isinstance(value, list) else value)
    # Keeping the layout keeps the order of sums, and so every bit of a prediction.
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        array, dims = array.T, dims[::-1]
        attrs["restore"] = f"{attrs.get('restore', '')} transposed".strip()
    if array.dtype.kind == "S":
        name, dims = _NAMESAKE * (name in dims) + name, [*dims, f"string{array.shape[-1]}"]
    variable = group.create_dataset(name, data=(array := np.ascontiguousarray(array)))
    # HDF5's own checksum needs chunks and a copy of each, which takes as long as the writing.
    for key, text in (attrs | {"crc32": _checksum(array)}).items():
        _set_attribute(variable, key, text)
    if dims == [name]:
        variable.make_scale(name)
        scales[name] = variable
        return
    for axis, (dim, length) in enumerate(zip(dims, array.shape, strict=True)):
        if dim in scales and len(scales[dim]) != length:
            dim = f"{dim}_{length}"  # Such as one count for all features.
        if dim not in scales:
            scales[dim] = group.create_dataset(dim, (length,), np.float32)
            scales[dim].make_scale(f"{_BARE_DIMENSION}{length:10}")
        h5py.h5ds.attach_scale(variable.id, scales[dim].id, axis)


def _encode(array: Array) -> tuple[Array, dict[str, str]]:
    """Values that NetCDF can hold. ``restore`` tells `_decode` the way back, the others xarray."""
    if array.dtype.kind in "iuf":
        return array, {}
    if array.dtype == bool:
        return array.view(np.int8), {"restore": "bool", "dtype": "bool"}
    items, restore = array.ravel().tolist(), array.dtype.str
    if set(map(type, items)) - {str} or not "".join(items).isprintable():
        items, restore = list(map(dumps, items)), f"{restore} json"
    text = np.array(list(map(str.encode, items)), bytes)
    characters = text.view("S1").reshape(*array.shape, text.itemsize)
    return characters, {"restore": restore, "_Encoding": "utf-8"}


def _decode(array: Array, restore: str) -> Array:
    steps = restore.split()
    if "bool" in steps:
        array = array.astype(bool)
    elif array.dtype.kind == "S":
        text = array.view(f"S{array.shape[-1]}")[..., 0]
        items = map(loads if "json" in steps else bytes.decode, text.ravel().tolist())
        array = np.fromiter(items, steps[0], text.size).reshape(text.shape)
    return array.T if "transposed" in steps else array
