"""Fitted state as a JSON description and a set of named arrays, and back.

Only plain data and this package's own classes can be described, and only they are rebuilt.
"""

import dataclasses
import importlib
import inspect
import json
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.estimator import Estimator

_PACKAGE = "bayes_fmri"
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_SPARSE = {
    kind.__name__: kind
    for kind in (
        *(scipy.sparse.csr_array, scipy.sparse.csc_array, scipy.sparse.coo_array),
        *(scipy.sparse.csr_matrix, scipy.sparse.csc_matrix, scipy.sparse.coo_matrix),
    )
}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# scikit-learn's metadata routing is a setting of the calling code, not part of a model.
_NOT_STATE = {"_metadata_request"}


class Encoder:
    """Describes values, and collects their arrays in ``arrays``."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._texts: dict[bytes, str] = {}
        # Holding each value keeps its id from being used again.
        self._seen: dict[int, tuple[int, Any]] = {}

    def encode(self, value: Any, where: str) -> Any:
        """A JSON-ready description. ``where`` is a path of attribute names, never of labels."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._seen:
            return {"kind": "same", "number": self._seen[id(value)][0]}
        kind, parts = self._take_apart(value, where)
        if kind in ("object", "array"):  # What several attributes share is stored once.
            parts["number"] = len(self._seen)
            self._seen[id(value)] = (len(self._seen), value)
        return {"kind": kind} | parts

    def _take_apart(self, value: Any, where: str) -> tuple[str, dict[str, Any]]:
        def each(**parts: Any) -> dict[str, Any]:
            return {name: self.encode(part, where) for name, part in parts.items()}

        if _is_own_class(type(value)):
            state = {name: self.encode(v, f"{where}.{name}") for name, v in _state(value).items()}
            name = f"{type(value).__module__}:{type(value).__qualname__}"
            return "object", {"class": name, "state": state}
        if type(value) is np.ndarray or isinstance(value, np.memmap):
            return "array", self._array(np.asarray(value), where)
        if isinstance(value, np.generic):
            return "scalar", {"dtype": value.dtype.str, "item": self.encode(value.item(), where)}
        if type(value).__name__ in _CONTAINERS:
            return type(value).__name__, {"items": [self.encode(item, where) for item in value]}
        if isinstance(value, dict):
            return "dict", each(keys=list(value), values=list(value.values()))
        if isinstance(value, bytes):
            return "bytes", each(values=np.frombuffer(value, np.uint8))
        if isinstance(value, slice | range):
            return type(value).__name__, each(start=value.start, stop=value.stop, step=value.step)
        if isinstance(value, Path):
            return "path", {"text": str(value)}
        if isinstance(value, np.dtype):
            return "dtype", {"text": value.str}
        if isinstance(value, pd.MultiIndex):
            levels, codes = list(value.levels), [np.asarray(codes) for codes in value.codes]
            return "multiindex", each(levels=levels, codes=codes, names=list(value.names))
        if isinstance(value, pd.RangeIndex):
            return "index", each(values=range(value.start, value.stop, value.step), name=value.name)
        if isinstance(value, pd.Index):
            return "index", each(values=_values(value), name=value.name)
        if isinstance(value, pd.Series):
            return "series", each(values=_values(value), index=value.index, name=value.name)
        if isinstance(value, pd.Categorical):
            categories = {"values": value.categories, "ordered": value.ordered}
            return "categorical", each(codes=np.asarray(value.codes), **categories)
        if isinstance(value, pd.api.extensions.ExtensionArray):
            return "extension", each(
                values=value.to_numpy(object, na_value=None), dtype=str(value.dtype)
            )
        if isinstance(value, pd.DataFrame):
            if len(set(value.dtypes)) == 1 and value.dtypes.iloc[0] in (np.float32, np.float64):
                data: Any = value.to_numpy()
            else:
                data = [_values(column) for _, column in value.items()]
            return "frame", each(
                data=data, index=value.index, columns=value.columns, attrs=value.attrs
            )
        if isinstance(value, xr.Variable):
            return "variable", each(dims=value.dims, values=value.to_numpy(), attrs=value.attrs)
        if isinstance(value, xr.DataArray):
            return "dataarray", each(variable=value.variable, name=value.name, **_coords(value))
        if isinstance(value, xr.Dataset):
            variables = {name: array.variable for name, array in value.data_vars.items()}
            return "dataset", each(variables=variables, attrs=value.attrs, **_coords(value))
        if type(value).__name__ in _SPARSE:
            entries = value.tocoo()
            where_from = [entries.row, entries.col]
            return "sparse", each(
                format=type(value).__name__, data=entries.data, at=where_from, shape=value.shape
            )
        if isinstance(value, np.random.Generator):
            return "generator", each(state=value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            return "randomstate", each(state=value.get_state(legacy=False))
        if isinstance(value, nib.Nifti1Image):
            return "nifti", each(values=np.asarray(value.dataobj), affine=value.affine)
        raise TypeError(
            f"Cannot save {where}: it is a {type(value).__name__}, and only plain data and "
            f"{_PACKAGE}'s own objects are saved without pickle."
        )

    def _array(self, array: Array, where: str) -> dict[str, Any]:
        described = {"dtype": array.dtype.str, "shape": list(array.shape)}
        if array.dtype.kind in "biuf" and array.dtype.itemsize <= 8 and array.dtype != np.float16:
            if not array.size:
                return described
            # Keeping the layout keeps the order of sums, and so every bit of a prediction.
            transposed = array.flags.f_contiguous and not array.flags.c_contiguous
            stored = array.view(np.uint8) if array.dtype == bool else array
            name = self._store(np.atleast_1d(stored.T if transposed else stored), where)
            return described | {"variable": name, "transposed": transposed}
        items = array.ravel().tolist()
        if array.dtype.kind != "U":
            items = [item if type(item) is str else self.encode(item, where) for item in items]
        # As JSON, any text survives; names that many results share are stored once.
        text = json.dumps(items).encode()
        if text not in self._texts:
            self._texts[text] = self._store(np.frombuffer(text, np.uint8), f"{where}.labels")
        return described | {"json": self._texts[text]}

    def _store(self, array: Array, where: str) -> str:
        stem = re.sub(r"[^\w.]", "_", where.partition(".")[2]).lstrip("_.") or "value"
        name = stem if stem not in self.arrays else f"{stem}.{len(self.arrays)}"
        self.arrays[name] = array
        return name


def _values(values: pd.Index | pd.Series) -> Any:
    return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array


def _coords(labelled: xr.DataArray | xr.Dataset) -> dict[str, Any]:
    stacked = {
        dim: index
        for dim, index in labelled.indexes.items()
        if isinstance(index, pd.MultiIndex) and dim in labelled.dims
    }
    covered = {*stacked, *(name for index in stacked.values() for name in index.names)}
    coords = {name: c.variable for name, c in labelled.coords.items() if name not in covered}
    return {"coords": coords, "stacked": stacked}


def _is_own_class(kind: Any) -> bool:
    return (
        isinstance(kind, type)
        and kind.__module__.partition(".")[0] == _PACKAGE
        and (
            dataclasses.is_dataclass(kind)
            or issubclass(kind, Estimator)
            or hasattr(kind, "_fields")
        )
    )


def _state(value: Any) -> dict[str, Any]:
    if isinstance(value, tuple):
        return dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    if not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {
        name: item
        for name, item in vars(value).items()
        if name not in _NOT_STATE
        and not isinstance(inspect.getattr_static(type(value), name, None), cached_property)
    }


class Decoder:
    """Rebuilds what an `Encoder` described; ``fetch`` returns an array by name."""

    def __init__(self, fetch: Callable[[str], Array]) -> None:
        self._fetch = fetch
        self._built: dict[int, Any] = {}

    def decode(self, description: Any) -> Any:
        """The value that ``description`` stands for."""
        if not isinstance(description, dict):
            return description
        kind = description["kind"]
        if kind == "object":
            state = {name: self.decode(item) for name, item in description["state"].items()}
            self._built[description["number"]] = _build_object(description["class"], state)
        elif kind == "array":
            self._built[description["number"]] = self._array(description)
        if kind in ("object", "array", "same"):
            return self._built[description["number"]]
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](map(self.decode, description["items"]))
        parts = {name: self.decode(part) for name, part in description.items() if name != "kind"}
        return _BUILDERS[kind](**parts)

    def _array(self, description: dict[str, Any]) -> Array:
        dtype, shape = np.dtype(description["dtype"]), description["shape"]
        if "variable" in description:
            stored = self._fetch(description["variable"]).astype(dtype, copy=False)
            return stored.T if description["transposed"] else stored.reshape(shape)
        text = self._fetch(description["json"]).tobytes() if "json" in description else "[]"
        items = [item if type(item) is str else self.decode(item) for item in json.loads(text)]
        return np.fromiter(items, dtype, len(items)).reshape(shape)


def _build_object(name: str, state: dict[str, Any]) -> Any:
    module, _, qualname = name.partition(":")
    inside = re.fullmatch(rf"{_PACKAGE}(\.(?!__)\w+)+", module)
    kind: Any = vars(importlib.import_module(module)).get(qualname) if inside else None
    if not _is_own_class(kind):
        raise ValueError(f"it names {name}, which is no class of {_PACKAGE}")
    if issubclass(kind, tuple):
        return kind(**state)
    built = object.__new__(kind)
    for attribute, value in state.items():
        if attribute.startswith("__"):
            raise ValueError(f"it sets {attribute}")
        object.__setattr__(built, attribute, value)
    return built


def _dtype(values: Any) -> Any:
    return getattr(values, "dtype", None)


def _build_frame(data: Any, index: pd.Index, columns: pd.Index, attrs: Any) -> pd.DataFrame:
    if isinstance(data, list):
        data = {n: pd.Series(column, dtype=column.dtype) for n, column in enumerate(data)}
    frame = pd.DataFrame(data, index=range(len(index)))
    frame.index, frame.columns, frame.attrs = index, columns, attrs
    return frame


def _with_stacked(labelled: Any, stacked: dict[str, pd.MultiIndex]) -> Any:
    for dim, index in stacked.items():
        labelled = labelled.assign_coords(xr.Coordinates.from_pandas_multiindex(index, dim))
    return labelled


def _bit_generator(state: dict[str, Any]) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(f"it names the random generator {state['bit_generator']!r}")
    return getattr(np.random, state["bit_generator"])()


def _build_generator(state: dict[str, Any]) -> np.random.Generator:
    bits = _bit_generator(state)
    bits.state = state
    return np.random.Generator(bits)


def _build_random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_bit_generator(state))
    generator.set_state(state)
    return generator


_BUILDERS: dict[str, Callable[..., Any]] = {
    "scalar": lambda dtype, item: np.array(item, dtype)[()],
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "bytes": lambda values: values.tobytes(),
    "slice": lambda start, stop, step: slice(start, stop, step),
    "range": lambda start, stop, step: range(start, stop, step),
    "path": lambda text: Path(text),
    "dtype": lambda text: np.dtype(text),
    "multiindex": pd.MultiIndex,
    "index": lambda values, name: pd.Index(values, _dtype(values), name=name, tupleize_cols=False),
    "series": lambda values, index, name: pd.Series(values, index, values.dtype, name),
    "categorical": lambda codes, values, ordered: pd.Categorical.from_codes(codes, values, ordered),
    "extension": lambda values, dtype: pd.array(values, dtype),
    "frame": _build_frame,
    "variable": lambda dims, values, attrs: xr.Variable(dims, values, attrs),
    "dataarray": lambda variable, name, coords, stacked: _with_stacked(
        xr.DataArray(variable, coords, name=name), stacked
    ),
    "dataset": lambda variables, attrs, coords, stacked: _with_stacked(
        xr.Dataset(variables, coords, attrs), stacked
    ),
    "sparse": lambda format, data, at, shape: _SPARSE[format]((data, tuple(at)), shape=shape),
    "generator": _build_generator,
    "randomstate": _build_random_state,
    "nifti": lambda values, affine: nib.Nifti1Image(values, affine, dtype=values.dtype),
}
