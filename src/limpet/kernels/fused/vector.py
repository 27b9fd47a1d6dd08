"""Vectors of float32 for Numba. LLVM maps them to whatever registers the processor has.

Kernels are written in these because Numba's own vectoriser keeps no tile in registers and
does not vectorise `exp`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from limpet.kernels.ops import LANES

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FUSE = ("contract",)  # lets a product and a sum become one instruction


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(F32, vector.lanes))


VECTOR = Vector(LANES)
FLOATS = types.CPointer(types.float32)


def _constant(value: float, kind: Any = F32, lanes: int = LANES) -> Any:
    return ir.Constant(ir.VectorType(kind, lanes), [value] * lanes)


def _splat(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, _constant(0, I32, lanes))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, lanes: int = LANES) -> Any:
    if isinstance(kind, Vector):
        return value
    return _splat(builder, context.cast(builder, value, kind, types.float32), lanes)


def _swap(builder: Any, x: Any, distance: int) -> Any:
    order = ir.Constant(ir.VectorType(I32, LANES), [lane ^ distance for lane in range(LANES)])
    return builder.shuffle_vector(x, x, order)


def _define_operator(symbols: tuple[Any, ...], instruction: str) -> None:
    def typer(x: Any, y: Any) -> Any:
        return x if isinstance(x, Vector) else y if isinstance(y, Vector) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, y = (
            _as_vector(context, builder, value, kind, signature.return_type.lanes)
            for value, kind in zip(values, signature.args, strict=True)
        )
        return getattr(builder, instruction)(x, y, flags=_FUSE)

    for symbol in symbols:
        type_callable(symbol)(lambda context: typer)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(symbol, *kinds)(lower)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv, operator.itruediv), "fdiv")


def _vector_at(builder: Any, pointer: Any, offset: Any, lanes: int) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(F32, lanes).as_pointer())


def loader(lanes: int) -> Callable[..., Any]:
    """`load(pointer, offset)` for vectors of `lanes` numbers."""

    @intrinsic
    def load(typing: Any, pointer: Any, offset: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(_vector_at(builder, values[0], values[1], lanes), align=4)

        return Vector(lanes)(pointer, types.int64), lower

    return load


load = loader(LANES)


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, x: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _vector_at(builder, values[0], values[1], x.lanes), align=4)

    return types.void(pointer, types.int64, x), lower


@intrinsic
def floats(typing: Any, address: Any) -> Any:
    """The float32 numbers at an address."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], F32.as_pointer())

    return FLOATS(types.int64), lower


@intrinsic
def integers(typing: Any, address: Any) -> Any:
    """The int32 numbers at an address."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], I32.as_pointer())

    return types.CPointer(types.int32)(types.int64), lower


@intrinsic
def advance(typing: Any, pointer: Any, offset: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return pointer(pointer, types.int64), lower


@intrinsic
def prefetch(typing: Any, pointer: Any, offset: Any) -> Any:
    """Ask for a line to be brought to the second-level cache. Any address is allowed."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.gep(values[0], [values[1]])
        kind = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, I32(0), I32(2), I32(1)])

    return types.void(pointer, types.int64), lower


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """A vector with one number in every lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_vector(context, builder, values[0], number)

    return VECTOR(number), lower


@intrinsic
def first_lanes(typing: Any, x: Any, count: Any) -> Any:
    """`x` with zeros from lane `count` on, for the padding at the end of a row."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
        inside = builder.icmp_signed("<", lanes, _splat(builder, builder.trunc(values[1], I32)))
        return builder.select(inside, values[0], _constant(0.0))

    return x(x, types.int64), lower


@intrinsic
def sum_lanes(typing: Any, x: Any, period: Any) -> Any:
    """Replace each lane by the sum of the lanes equal to it modulo `period`, a power of two."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = cgutils.alloca_once_value(builder, values[0])
        for distance in (8, 4, 2, 1):
            with builder.if_then(builder.icmp_signed("<=", values[1], I64(distance))):
                partial = builder.load(total)
                builder.store(builder.fadd(partial, _swap(builder, partial, distance)), total)
        return builder.load(total)

    return x(x, types.int64), lower


@intrinsic
def maximum(typing: Any, x: Any, y: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *values), values[1], values[0])

    return x(x, y), lower


@intrinsic
def sqrt(typing: Any, x: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(values[0].type, [values[0].type])
        name = f"llvm.sqrt.v{LANES}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    return x(x), lower


def _exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^n exp(r) with |r| < ln(2)/2, where seven Taylor terms reach float32's rounding."""

    def multiply_add(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=_FUSE), c, flags=_FUSE)

    for comparison, bound in (("<", _constant(-87.0)), (">", _constant(87.0))):
        x = builder.select(builder.fcmp_ordered(comparison, x, bound), bound, x)
    # Adding 1.5 * 2^23 rounds to a whole number, which lands in the low bits with the bias of 127.
    rounder = _constant(1.5 * 2**23 + 127)
    biased = multiply_add(x, _constant(1 / math.log(2)), rounder)
    n = builder.fsub(biased, rounder)
    ln2_high = 355 / 512  # so few bits that n times it is exact
    r = multiply_add(n, _constant(-ln2_high), x)
    r = multiply_add(n, _constant(ln2_high - math.log(2)), r)
    series = _constant(1 / math.factorial(7))
    for power in range(6, -1, -1):
        series = multiply_add(series, r, _constant(1 / math.factorial(power)))
    exponent = builder.shl(builder.bitcast(biased, ir.VectorType(I32, LANES)), _constant(23, I32))
    return builder.fmul(series, builder.bitcast(exponent, x.type))


@intrinsic
def exp(typing: Any, x: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _exp(builder, values[0])

    return x(x), lower
