"""Short vectors and bit counting, for use inside kernels.

numba vectorises only long loops, and only through memory. These values stay in registers. They
are generic LLVM vectors, which compile for any processor.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 32  # in a vector of float32
DOUBLE_LANES = 4  # in a vector of float64

_LAYOUTS = {
    types.float32: ir.VectorType(ir.FloatType(), LANES),
    types.float64: ir.VectorType(ir.DoubleType(), DOUBLE_LANES),
}
_INTEGER = ir.IntType(32)


class _Vector(types.Type):  # type: ignore[misc]
    """The numba type of a vector. ``+``, ``-`` and ``*`` work on it lane by lane."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(f"vector of {dtype}")
        self.dtype = dtype


register_model(_Vector)(
    lambda manager, vector: models.PrimitiveModel(manager, vector, _LAYOUTS[vector.dtype])
)


def _operation(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What an intrinsic returns, given ``emit(builder, *arguments)``."""
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


def _repeat(builder: Any, value: Any, count: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    first = builder.insert_element(empty, value, _INTEGER(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INTEGER, count), None))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, layout: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), layout.as_pointer())


def _load(_typing: Any, array: Any, _position: Any) -> Any:
    """The vector at a flat position of a contiguous array. Bounds are not checked."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, _LAYOUTS[array.dtype])
        return builder.load(address, align=4)

    return _Vector(array.dtype)(array, types.intp), emit


def _store(_typing: Any, array: Any, _position: Any, vector: Any) -> Any:
    """Write a vector's bits at a flat position of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, arguments[2].type)
        builder.store(arguments[2], address, align=4)

    return types.void(array, types.intp, vector), emit


def _splat(_typing: Any, value: Any) -> Any:
    """One value in every lane."""
    count = _LAYOUTS[value].count
    return _operation(_Vector(value)(value), lambda builder, item: _repeat(builder, item, count))


def _define_arithmetic(symbol: Any, instruction: str) -> None:
    def emit(builder: Any, first: Any, second: Any) -> Any:
        return getattr(builder, instruction)(first, second, flags=["contract"])

    apply = intrinsic(lambda _typing, first, second: _operation(first(first, second), emit))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, _Vector) else None)


def _magnitude(_typing: Any, vector: Any) -> Any:
    """The absolute value of each lane."""

    def emit(builder: Any, value: Any) -> Any:
        name = f"llvm.fabs.v{value.type.count}f{vector.dtype.bitwidth}"
        kind = ir.FunctionType(value.type, [value.type])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [value])

    return _operation(vector(vector), emit)


def _flag_above(_typing: Any, flags: Any, first: Any, second: Any, _bit: Any) -> Any:
    """Set ``bit`` in the lanes of float32 ``flags`` where ``first > second``. NaN sets nothing."""
    integers = ir.VectorType(_INTEGER, LANES)

    def emit(builder: Any, flags: Any, first: Any, second: Any, bit: Any) -> Any:
        above = builder.sext(builder.fcmp_ordered(">", first, second), integers)
        raised = builder.and_(above, _repeat(builder, bit, LANES))
        return builder.bitcast(builder.or_(builder.bitcast(flags, integers), raised), flags.type)

    return _operation(flags(flags, first, second, types.uint32), emit)


def _lanes_above(_typing: Any, first: Any, second: Any) -> Any:
    """An integer whose bit k says that ``first > second`` in lane k. NaN sets nothing."""

    def emit(builder: Any, first: Any, second: Any) -> Any:
        above = builder.fcmp_ordered(">", first, second)
        return builder.zext(builder.bitcast(above, ir.IntType(first.type.count)), ir.IntType(64))

    return _operation(types.int64(first, second), emit)


def _count_bits(_typing: Any, _word: Any) -> Any:
    """The number of set bits."""
    return _operation(types.int64(types.uint64), lambda builder, word: builder.ctpop(word))


def _lowest_bit(_typing: Any, _word: Any) -> Any:
    """The position of the lowest set bit; 64 if there is none."""
    return _operation(
        types.int64(types.uint64), lambda builder, word: builder.cttz(word, cgutils.false_bit)
    )


def _highest_bit(_typing: Any, _word: Any) -> Any:
    """The position of the highest set bit; -1 if there is none."""

    def emit(builder: Any, word: Any) -> Any:
        return builder.sub(word.type(63), builder.ctlz(word, cgutils.false_bit))

    return _operation(types.int64(types.uint64), emit)


load = intrinsic(_load)
store = intrinsic(_store)
splat = intrinsic(_splat)
magnitude = intrinsic(_magnitude)
flag_above = intrinsic(_flag_above)
lanes_above = intrinsic(_lanes_above)
count_bits = intrinsic(_count_bits)
lowest_bit = intrinsic(_lowest_bit)
highest_bit = intrinsic(_highest_bit)
_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
