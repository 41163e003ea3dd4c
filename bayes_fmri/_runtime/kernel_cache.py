"""Compiled kernels on disk, in numba's cache folder.

numba's own cache numbers a function's builds and lists them in an index, without a lock. Two
nodes that compile at once take the same number, so one's entry can name the other's code. The
index is also written first, so that after a failed write it names an outdated build. Here there
is no index: a file's name says whom the build suits, and its checksum what it was built from.
"""

import hashlib
import inspect
import pickle
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import numba
import numpy as np
from numba.core import caching, serialize
from numba.extending import is_jitted

from bayes_fmri._runtime.compiler import Kernel


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """One file per signature and processor. A file that cannot be read or written is a miss."""

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher.py_func)
        self._dispatcher = dispatcher

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            stored = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        checksum, _, build = stored.partition(b"\n")
        if checksum != self._checksum(signature, build):
            return None
        return self._impl.rebuild(context, pickle.loads(build))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not self._impl.check_cachable(compiled):
            return
        build = serialize.dumps(self._impl.reduce(compiled))
        path = self._path(signature, compiled.codegen)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(self._checksum(signature, build) + b"\n" + build)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def _path(self, signature: Any, codegen: Any) -> Path:
        versions = sys.version, numba.__version__, np.__version__
        target = codegen.magic_tuple(), numba.config.BOUNDSCHECK, numba.config.OPT
        is_part = self._dispatcher.targetoptions.get("no_cpython_wrapper")
        key = repr((signature, is_part, target, versions))
        suits = hashlib.sha256(key.encode()).hexdigest()[:32]
        function = self._dispatcher.py_func
        module = function.__module__.rpartition(".")[2]
        return Path(self.cache_path, f"{module}.{function.__name__}-{suits}.nbc")

    def _checksum(self, signature: Any, build: bytes) -> bytes:
        recipe = [*_ingredients((self._dispatcher, signature, Kernel.__init__), set())]
        return hashlib.sha256(repr(recipe).encode() + build).hexdigest().encode()


def _ingredients(value: Any, seen: set[Any]) -> Iterator[Any]:
    """All that compiling ``value`` reads: bytecode, constants and callees, in whatever file."""
    parts: Any = ()
    if is_jitted(value):
        function = value.py_func
        yield function.__module__, function.__qualname__, getattr(value, "unroll", False)
        if value not in seen:
            seen.add(value)
            parts = [*value.targetoptions.items(), function.__defaults__, function.__code__]
            parts += [cell.cell_contents for cell in function.__closure__ or ()]
            parts += _named(function.__code__, function.__globals__, function.__module__)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames
        parts = value.co_consts
    elif isinstance(value, numba.types.BaseTuple):
        yield getattr(value, "fields", None)
        parts = value.types
    elif isinstance(value, tuple | set | frozenset):
        yield len(value), getattr(value, "_fields", None)
        parts = value if isinstance(value, tuple) else sorted(value)
    elif isinstance(value, type):
        yield value.__module__, value.__name__, getattr(value, "_fields", None)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif inspect.isfunction(source := inspect.unwrap(value)):  # An intrinsic, or the compiler.
        if source.__module__ not in seen:
            seen.add(source.__module__)
            yield Path(inspect.getfile(source)).read_bytes()  # Its whole file.
    else:
        yield value
    for part in parts:
        yield from _ingredients(part, seen)


def _named(code: CodeType, scope: dict[str, Any], home: str) -> Iterator[Any]:
    """The globals that ``code`` names, also as attributes of the package's own modules."""
    for value in (scope[name] for name in code.co_names if name in scope):
        if not inspect.ismodule(value):
            yield value
        elif value.__name__.partition(".")[0] == home.partition(".")[0]:
            yield from _named(code, vars(value), home)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _named(inner, scope, home)
