"""Vectors of 32 floats and bit counting, for use inside kernels.

numba vectorises a loop only through memory. These values stay in registers from one window to
the next. They are generic LLVM vectors, which compile for any processor.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 32

_INTEGER = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(_INTEGER, LANES)


class _LanesType(types.Type):  # type: ignore[misc]
    """The numba type of such a vector."""


_LANES = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _operation(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What an intrinsic returns, given ``emit(builder, *arguments)``."""
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


def _repeat(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, value, _INTEGER(0))
    return builder.shuffle_vector(first, empty, ir.Constant(_INTEGERS, None))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _FLOATS.as_pointer())


def _load(_typing: Any, array: Any, _position: Any) -> Any:
    """The 32 values from a flat position of a contiguous float32 array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _LANES(array, types.intp), emit


def _store(_typing: Any, array: Any, _position: Any, _vector: Any) -> Any:
    """Write a vector's bits at a flat position of a contiguous array of 4-byte items."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, _LANES), emit


def _splat(_typing: Any, _value: Any) -> Any:
    """One value in every lane."""
    return _operation(_LANES(types.float32), _repeat)


def _subtract(_typing: Any, _first: Any, _second: Any) -> Any:
    """``first - second``."""
    return _operation(_LANES(_LANES, _LANES), ir.IRBuilder.fsub)


def _add_scaled(_typing: Any, _total: Any, _scale: Any, _vector: Any) -> Any:
    """``total + scale * vector``, for a scalar ``scale``."""

    def emit(builder: Any, total: Any, scale: Any, vector: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        fused = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        return builder.call(fused, [_repeat(builder, scale), vector, total])

    return _operation(_LANES(_LANES, types.float32, _LANES), emit)


def _flag_above(_typing: Any, _flags: Any, _vector: Any, _limit: Any, _bit: Any) -> Any:
    """Set ``bit`` in the lanes of ``flags`` where ``vector > limit``. NaN sets nothing."""

    def emit(builder: Any, flags: Any, vector: Any, limit: Any, bit: Any) -> Any:
        above = builder.sext(builder.fcmp_ordered(">", vector, _repeat(builder, limit)), _INTEGERS)
        raised = builder.and_(above, _repeat(builder, bit))
        return builder.bitcast(builder.or_(builder.bitcast(flags, _INTEGERS), raised), _FLOATS)

    return _operation(_LANES(_LANES, _LANES, types.float32, types.uint32), emit)


def _count_bits(_typing: Any, _word: Any) -> Any:
    """The number of set bits."""
    return _operation(types.int64(types.uint64), lambda builder, word: builder.ctpop(word))


def _lowest_bit(_typing: Any, _word: Any) -> Any:
    """The position of the lowest set bit."""
    return _operation(
        types.int64(types.uint64), lambda builder, word: builder.cttz(word, cgutils.false_bit)
    )


load = intrinsic(_load)
store = intrinsic(_store)
splat = intrinsic(_splat)
subtract = intrinsic(_subtract)
add_scaled = intrinsic(_add_scaled)
flag_above = intrinsic(_flag_above)
count_bits = intrinsic(_count_bits)
lowest_bit = intrinsic(_lowest_bit)
