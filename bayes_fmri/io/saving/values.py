"""Parameters and labels as JSON that keeps their types.

What JSON lacks is written ``{"type": "tuple", "value": [...]}``.
"""

import json
from collections.abc import Callable, Mapping
from datetime import date, datetime
from typing import Any

import numpy as np
import pandas as pd

_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (
        *(np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM),
        *(np.random.Philox, np.random.SFC64),
    )
}


def dumps(value: Any) -> str:
    """``value`` as ASCII text."""
    return json.dumps(_plain(value))


def loads(text: str | bytes) -> Any:
    """What `dumps` was given."""
    return json.loads(
        text, object_hook=lambda d: BUILDERS[d["type"]](d["value"]) if "type" in d else d
    )


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict) and all(type(key) is str and key != "type" for key in value):
        return {key: _plain(item) for key, item in value.items()}
    kind, parts = _take_apart(value)
    return {"type": kind, "value": _plain(parts)}


def _take_apart(value: Any) -> tuple[str, Any]:
    if type(value) in (tuple, set, frozenset):
        return type(value).__name__, list(value)
    if isinstance(value, np.generic):
        return "scalar", [value.dtype.str, value.item()]
    if isinstance(value, Mapping):
        return "dict", [list(pair) for pair in value.items()]
    if type(value) in (date, datetime, pd.Timestamp):
        return type(value).__name__, value.isoformat()
    if isinstance(value, bytes):
        return "bytes", value.decode("latin-1")
    if isinstance(value, range):
        return "range", [value.start, value.stop, value.step]
    if isinstance(value, pd.Series):
        return "series", [value.values, value.index.values, value.name]
    if isinstance(value, pd.Categorical):
        return "categorical", [value.codes, value.categories.values, value.ordered]
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return "extension", [value.to_numpy(object, na_value=None), str(value.dtype)]
    if isinstance(value, np.random.Generator):
        return "generator", value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return "randomstate", value.get_state(legacy=False)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return "array", [array.ravel().tolist(), array.dtype.str, list(array.shape)]
    raise TypeError(f"Cannot save {value!r}: a {type(value).__name__} is not plain data.")


def _generator(state: dict[str, Any]) -> np.random.Generator:
    bits: Any = _BIT_GENERATORS[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]]())
    generator.set_state(state)
    return generator


#: For each type, the value from its parts.
BUILDERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (tuple, set, frozenset, dict)},
    **{kind.__name__: kind.fromisoformat for kind in (date, datetime)},
    "Timestamp": pd.Timestamp,
    "scalar": lambda parts: np.array(parts[1], parts[0])[()],
    "bytes": lambda text: text.encode("latin-1"),
    "range": lambda parts: range(*parts),
    "series": lambda parts: pd.Series(parts[0], parts[1], parts[0].dtype, parts[2]),
    "categorical": lambda parts: pd.Categorical.from_codes(*parts),
    "extension": lambda parts: pd.array(*parts),
    "generator": _generator,
    "randomstate": _random_state,
    "array": lambda parts: np.fromiter(parts[0], parts[1]).reshape(parts[2]),
}
