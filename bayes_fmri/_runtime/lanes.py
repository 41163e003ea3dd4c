"""Short vectors and bit positions, for use inside kernels.

numba vectorises only long loops, and only through memory. These values stay in registers. They
are generic LLVM vectors, which compile for any processor.

Each operation has a twin on NumPy arrays, which runs under ``NUMBA_DISABLE_JIT=1``. Loads and
stores check their bounds only then and under ``NUMBA_BOUNDSCHECK=1``.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from bayes_fmri._runtime.arrays import Array

LANES = 32  # in a wide vector of float32
FEW_LANES = 8  # in a narrow one, and in a vector of float64
LINE_BYTES = 64  # in a line: a vector of an array's own precision that fills a cache line

_INTEGER = ir.IntType(32)


class _Vector(types.Type):  # type: ignore[misc]
    """The numba type of a vector. ``+``, ``-``, ``*`` and ``/`` work on it lane by lane."""

    def __init__(self, dtype: Any, count: int) -> None:
        super().__init__(f"vector of {count} {dtype}")
        self.dtype = dtype
        element = ir.FloatType() if dtype == types.float32 else ir.DoubleType()
        self.layout = ir.VectorType(element, count)


_WIDE, _NARROW = _Vector(types.float32, LANES), _Vector(types.float32, FEW_LANES)
_DOUBLE = _Vector(types.float64, FEW_LANES)

register_model(_Vector)(
    lambda manager, vector: models.PrimitiveModel(manager, vector, vector.layout)
)


def _intrinsic(twin: Callable[..., Any]) -> Callable[[Any], Any]:
    """Declare an intrinsic, for which ``twin`` stands in when nothing is compiled."""
    return lambda definition: twin if config.DISABLE_JIT else intrinsic(definition)


def _operation(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What an intrinsic returns, given ``emit(builder, *arguments)``."""
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


def _repeat(builder: Any, value: Any, count: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    first = builder.insert_element(empty, value, _INTEGER(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INTEGER, count), None))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, layout: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    first = arguments[1]
    if context.enable_boundscheck:
        for position in first, builder.add(first, first.type(layout.count - 1)):
            cgutils.do_boundscheck(context, builder, position, array.nitems)
    return builder.bitcast(builder.gep(array.data, [first]), layout.as_pointer())


def _span(array: Array, position: int, count: int) -> Array:
    """The twin of ``_address``: a view of ``count`` items."""
    if not 0 <= position <= array.size - count:
        raise IndexError("index is out of bounds")
    return array.reshape(-1)[position : position + count]


def _line(array: Any) -> _Vector:
    return _Vector(array.dtype, 8 * LINE_BYTES // array.dtype.bitwidth)


def _loader(fixed: _Vector | None) -> Any:
    def twin(array: Array, position: int) -> Array:
        count = fixed.layout.count if fixed else LINE_BYTES // array.itemsize
        return _span(array, position, count).copy()

    @_intrinsic(twin)
    def load(_typing: Any, array: Any, _position: Any) -> Any:
        """The vector at a flat position of a contiguous array."""
        vector = fixed or _line(array)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = _address(context, builder, signature, arguments, vector.layout)
            return builder.load(address, align=4)

        return vector(array, types.intp), emit

    return load


def _copy_bits(array: Array, position: int, vector: Array) -> None:
    _span(array, position, len(vector))[:] = vector.view(array.dtype)


@_intrinsic(_copy_bits)
def store(_typing: Any, array: Any, _position: Any, vector: Any) -> Any:
    """Write a vector's bits at a flat position of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, arguments[2].type)
        builder.store(arguments[2], address, align=4)

    return types.void(array, types.intp, vector), emit


def _splatter(vector: _Vector) -> Any:
    @_intrinsic(lambda value: np.full(vector.layout.count, value, vector.dtype.name))
    def splat(_typing: Any, _value: Any) -> Any:
        """One value, rounded to the vector's type, in every lane."""
        return _operation(
            vector(vector.dtype), lambda builder, item: _repeat(builder, item, vector.layout.count)
        )

    return splat


@_intrinsic(lambda array, value: np.full(LINE_BYTES // array.itemsize, value, array.dtype))
def splat_line(_typing: Any, array: Any, _value: Any) -> Any:
    """One value in every lane of a line for ``array``."""
    line = _line(array)
    return _operation(
        line(array, line.dtype), lambda builder, _, item: _repeat(builder, item, line.layout.count)
    )


def _define_arithmetic(symbol: Any, instruction: str) -> None:
    def emit(builder: Any, first: Any, second: Any) -> Any:
        return getattr(builder, instruction)(first, second, flags=["contract"])

    apply = intrinsic(lambda _typing, first, second: _operation(first(first, second), emit))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, _Vector) else None)


def _elementwise(function: str, twin: Callable[[Array], Array]) -> Any:
    """LLVM's ``function`` of each lane."""

    def emit(builder: Any, value: Any) -> Any:
        bits = 32 if value.type.element == ir.FloatType() else 64
        name = f"llvm.{function}.v{value.type.count}f{bits}"
        kind = ir.FunctionType(value.type, [value.type])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [value])

    return _intrinsic(twin)(lambda _typing, vector: _operation(vector(vector), emit))


@_intrinsic(lambda vector: vector.astype(np.float32))
def rounded(_typing: Any, _vector: Any) -> Any:
    """A vector of float64 as a narrow one of float32."""
    return _operation(_NARROW(_DOUBLE), lambda builder, old: builder.fptrunc(old, _NARROW.layout))


@_intrinsic(lambda flags, a, b: (flags.view(np.uint32) << 1 | (a > b)).view(np.float32))
def flag_above(_typing: Any, flags: Any, first: Any, second: Any) -> Any:
    """Shift a bit into each lane of ``flags``: 1 where ``first > second``, and so 0 for NaN."""
    integers = ir.VectorType(_INTEGER, LANES)

    def emit(builder: Any, flags: Any, first: Any, second: Any) -> Any:
        minus_one = builder.sext(builder.fcmp_ordered(">", first, second), integers)
        bits = builder.bitcast(flags, integers)
        return builder.bitcast(builder.sub(builder.add(bits, bits), minus_one), flags.type)

    return _operation(flags(flags, first, second), emit)


@_intrinsic(lambda a, b, above, otherwise: np.where(a > b, above, otherwise))
def where_above(_typing: Any, first: Any, second: Any, above: Any, otherwise: Any) -> Any:
    """``above`` in the lanes where ``first > second``, and ``otherwise`` elsewhere, as for NaN."""

    def emit(builder: Any, first: Any, second: Any, above: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", first, second), above, otherwise)

    return _operation(above(first, second, above, otherwise), emit)


@_intrinsic(lambda a, b: sum(1 << int(lane) for lane in np.flatnonzero(a > b)))
def lanes_above(_typing: Any, first: Any, second: Any) -> Any:
    """An integer whose bit k says that ``first > second`` in lane k. NaN sets nothing."""

    def emit(builder: Any, first: Any, second: Any) -> Any:
        above = builder.fcmp_ordered(">", first, second)
        return builder.zext(builder.bitcast(above, ir.IntType(first.type.count)), ir.IntType(64))

    return _operation(types.int64(first, second), emit)


@_intrinsic(lambda word: (int(word) & -int(word) or 1 << 64).bit_length() - 1)
def lowest_bit(_typing: Any, _word: Any) -> Any:
    """The position of the lowest set bit; 64 if there is none."""
    return _operation(
        types.int64(types.uint64), lambda builder, word: builder.cttz(word, cgutils.false_bit)
    )


@_intrinsic(lambda word: int(word).bit_length() - 1)
def highest_bit(_typing: Any, _word: Any) -> Any:
    """The position of the highest set bit; -1 if there is none."""

    def emit(builder: Any, word: Any) -> Any:
        return builder.sub(word.type(63), builder.ctlz(word, cgutils.false_bit))

    return _operation(types.int64(types.uint64), emit)


load, load_few, load_double = map(_loader, (_WIDE, _NARROW, _DOUBLE))
splat, splat_few, splat_double = map(_splatter, (_WIDE, _NARROW, _DOUBLE))
load_line = _loader(None)
magnitude, root = _elementwise("fabs", np.abs), _elementwise("sqrt", np.sqrt)
_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
