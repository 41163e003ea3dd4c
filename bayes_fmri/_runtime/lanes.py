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


def _line(array: Any) -> _Vector:
    return _Vector(array.dtype, 8 * LINE_BYTES // array.dtype.bitwidth)


def _loader(fixed: _Vector | None) -> Any:
    def load(_typing: Any, array: Any, _position: Any) -> Any:
        """The vector at a flat position of a contiguous array. Bounds are not checked."""
        vector = fixed or _line(array)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = _address(context, builder, signature, arguments, vector.layout)
            return builder.load(address, align=4)

        return vector(array, types.intp), emit

    return intrinsic(load)


def _store(_typing: Any, array: Any, _position: Any, vector: Any) -> Any:
    """Write a vector's bits at a flat position of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, arguments[2].type)
        builder.store(arguments[2], address, align=4)

    return types.void(array, types.intp, vector), emit


def _splatter(vector: _Vector) -> Any:
    def splat(_typing: Any, _value: Any) -> Any:
        """One value, rounded to the vector's type, in every lane."""
        return _operation(
            vector(vector.dtype), lambda builder, item: _repeat(builder, item, vector.layout.count)
        )

    return intrinsic(splat)


def _splat_line(_typing: Any, array: Any, _value: Any) -> Any:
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


def _elementwise(function: str) -> Any:
    """LLVM's ``function`` of each lane."""

    def emit(builder: Any, value: Any) -> Any:
        bits = 32 if value.type.element == ir.FloatType() else 64
        name = f"llvm.{function}.v{value.type.count}f{bits}"
        kind = ir.FunctionType(value.type, [value.type])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [value])

    return intrinsic(lambda _typing, vector: _operation(vector(vector), emit))


def _rounded(_typing: Any, _vector: Any) -> Any:
    """A vector of float64 as a narrow one of float32."""
    return _operation(_NARROW(_DOUBLE), lambda builder, old: builder.fptrunc(old, _NARROW.layout))


def _flag_above(_typing: Any, flags: Any, first: Any, second: Any) -> Any:
    """Shift a bit into each lane of ``flags``: 1 where ``first > second``, and so 0 for NaN."""
    integers = ir.VectorType(_INTEGER, LANES)

    def emit(builder: Any, flags: Any, first: Any, second: Any) -> Any:
        minus_one = builder.sext(builder.fcmp_ordered(">", first, second), integers)
        bits = builder.bitcast(flags, integers)
        return builder.bitcast(builder.sub(builder.add(bits, bits), minus_one), flags.type)

    return _operation(flags(flags, first, second), emit)


def _where_above(_typing: Any, first: Any, second: Any, above: Any, otherwise: Any) -> Any:
    """``above`` in the lanes where ``first > second``, and ``otherwise`` elsewhere, as for NaN."""

    def emit(builder: Any, first: Any, second: Any, above: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", first, second), above, otherwise)

    return _operation(above(first, second, above, otherwise), emit)


def _least_positive(_typing: Any, least: Any, vector: Any) -> Any:
    """Fold a wide ``vector`` into the narrow minimum ``least``.

    Negative values and NaN are passed over, since their bits are larger unsigned numbers.
    """
    narrow, wide = ir.VectorType(_INTEGER, FEW_LANES), ir.VectorType(_INTEGER, LANES)

    def emit(builder: Any, least: Any, value: Any) -> Any:
        smallest, bits = builder.bitcast(least, narrow), builder.bitcast(value, wide)
        for lane in range(0, LANES, FEW_LANES):
            part = builder.shuffle_vector(bits, bits, narrow(list(range(lane, lane + FEW_LANES))))
            smallest = builder.select(builder.icmp_unsigned("<", part, smallest), part, smallest)
        return builder.bitcast(smallest, least.type)

    return _operation(least(least, vector), emit)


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


load, load_few, load_double = map(_loader, (_WIDE, _NARROW, _DOUBLE))
splat, splat_few, splat_double = map(_splatter, (_WIDE, _NARROW, _DOUBLE))
load_line, splat_line = _loader(None), intrinsic(_splat_line)
store = intrinsic(_store)
rounded = intrinsic(_rounded)
magnitude, root = _elementwise("fabs"), _elementwise("sqrt")
flag_above = intrinsic(_flag_above)
where_above = intrinsic(_where_above)
least_positive = intrinsic(_least_positive)
lanes_above = intrinsic(_lanes_above)
count_bits = intrinsic(_count_bits)
lowest_bit = intrinsic(_lowest_bit)
highest_bit = intrinsic(_highest_bit)
_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
