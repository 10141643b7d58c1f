"""Sixteen numbers as one value in numba code, so that a kernel is SIMD by construction.

Arithmetic, comparisons, `getfield` and `astype` act lane by lane as numpy's do, except that a
plain number takes the type of the lanes beside it. LLVM splits the lanes into whatever vectors the
CPU has. Nothing is fused or reordered, and no index is checked. Integer lanes compare and shift as
unsigned.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, overload_method, register_model, type_callable

WIDTH = 16


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), WIDTH))


def _shuffle(builder: Any, a: Any, b: Any, picks: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(picks))(list(picks)))


def _spread(context: Any, builder: Any, value: Any, given: Any, lanes: Lanes) -> Any:
    if isinstance(given, Lanes):
        return value
    number = context.cast(builder, value, given, lanes.dtype)
    first = builder.insert_element(context.get_value_type(lanes)(ir.Undefined), number, ir.IntType(32)(0))
    return _shuffle(builder, first, first, [0] * WIDTH)


def _common(*operands: Any) -> Lanes | None:
    lanes = {each for each in operands if not isinstance(each, types.Number | types.Boolean)}
    only = lanes.pop() if len(lanes) == 1 else None
    return only if isinstance(only, Lanes) else None


def _define(operation: Callable[..., Any], on_floats: str, on_integers: str, symbol: str = "") -> None:
    @type_callable(operation)
    def result_type(context: Any) -> Any:
        return lambda a, b: _common(a, b) and (Lanes(types.boolean) if symbol else _common(a, b))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = _common(*signature.args)
        assert lanes is not None
        a, b = (_spread(context, builder, *each, lanes) for each in zip(values, signature.args, strict=True))
        instruction = getattr(builder, on_floats if isinstance(lanes.dtype, types.Float) else on_integers)
        return instruction(symbol, a, b) if symbol else instruction(a, b)

    for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes), (Lanes, types.Boolean)):
        lower_builtin(operation, *operands)(lower)


for _row in (
    (operator.add, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", ""),
    (operator.and_, "", "and_"),
    (operator.or_, "", "or_"),
    (operator.lshift, "", "shl"),
    (operator.rshift, "", "lshr"),
    (operator.lt, "fcmp_ordered", "icmp_unsigned", "<"),
    (operator.le, "fcmp_ordered", "icmp_unsigned", "<="),
    (operator.gt, "fcmp_ordered", "icmp_unsigned", ">"),
):
    _define(*_row)


@intrinsic
def _reinterpret(_: Any, lanes: Lanes, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    return Lanes(dtype.dtype)(lanes, dtype), emit


@intrinsic
def _convert(_: Any, lanes: Lanes, dtype: Any) -> Any:
    old, new = lanes.dtype, dtype.dtype
    if not isinstance(old, types.Float):
        instruction = "zext" if new.bitwidth > old.bitwidth else "trunc"
    elif isinstance(new, types.Float):
        instruction = "fpext" if new.bitwidth > old.bitwidth else "fptrunc"
    else:
        instruction = "fptosi"

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(values[0], context.get_value_type(signature.return_type))

    return Lanes(new)(lanes, dtype), emit


@overload_method(Lanes, "getfield")  # numpy's other name for `view`, which numba keeps to itself
def _getfield(lanes, dtype):  # type: ignore[no-untyped-def]  # numba wants the lambda's very signature
    return lambda lanes, dtype: _reinterpret(lanes, dtype)


@overload_method(Lanes, "astype")
def _astype(lanes, dtype):  # type: ignore[no-untyped-def]
    return lambda lanes, dtype: _convert(lanes, dtype)


@intrinsic
def full(_: Any, value: Any, dtype: Any) -> Any:
    lanes = Lanes(dtype.dtype)
    return lanes(value, dtype), lambda context, builder, _, v: _spread(context, builder, v[0], value, lanes)


@intrinsic
def where(_: Any, mask: Lanes, a: Any, b: Any) -> Any:
    lanes = _common(a, b)
    assert lanes is not None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = (_spread(context, builder, *each, lanes) for each in zip(values[1:], (a, b), strict=True))
        return builder.select(values[0], *choices)

    return lanes(mask, a, b), emit


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: int) -> Any:
    """Return a pointer to `count` items of a contiguous array, from a flat index."""
    item = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(item, ir.VectorType(context.get_data_type(kind.dtype), count).as_pointer())


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(context, builder, array, values[0], values[1], WIDTH), align=1)

    return Lanes(array.dtype)(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, start: Any, lanes: Lanes) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _pointer(context, builder, array, values[0], values[1], WIDTH), align=1)

    return types.none(array, types.intp, Lanes(array.dtype)), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask the cache for an item. The index may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        item = _pointer(context, builder, array, values[0], values[1], 1)
        hints = map(cgutils.int32_t, (0, 2, 1))  # read, L2, data
        arguments = [builder.bitcast(item, cgutils.voidptr_t), *hints]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), arguments)

    return types.none(array, types.intp), emit


@intrinsic(prefer_literal=True)
def store_transposed(_: Any, array: Any, start: Any, source: Any, rows: Any) -> Any:
    """Store a [rows, WIDTH] array as [WIDTH, rows]. `rows` is a constant."""
    count = rows.literal_value

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first = _pointer(context, builder, source, values[2], values[1].type(0), count * WIDTH)
        matrix = builder.load(first, align=1)
        picks = [row * WIDTH + lane for lane in range(WIDTH) for row in range(count)]
        target = _pointer(context, builder, array, values[0], values[1], count * WIDTH)
        builder.store(_shuffle(builder, matrix, matrix, picks), target, align=1)

    return types.none(array, types.intp, source, rows), emit


@intrinsic
def load_columns(_: Any, array: Any, start: Any, stride: Any) -> Any:
    """Return four adjacent columns of sixteen rows that lie `stride` apart."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def row(number: int) -> Any:
            index = builder.add(values[1], builder.mul(values[2], values[1].type(number)))
            return builder.load(_pointer(context, builder, array, values[0], index, 4), align=1)

        def joined(a: Any, b: Any) -> Any:
            return _shuffle(builder, a, b, range(2 * a.type.count))

        def in_fours(a: Any, b: Any, picks: Sequence[int]) -> Any:  # CPUs shuffle fastest within fours.
            return _shuffle(builder, a, b, [four + pick for four in range(0, WIDTH, 4) for pick in picks])

        r0, r1, r2, r3 = (
            joined(joined(row(k), row(k + 4)), joined(row(k + 8), row(k + 12))) for k in range(4)
        )
        columns = []
        for picks in ((0, WIDTH, 1, WIDTH + 1), (2, WIDTH + 2, 3, WIDTH + 3)):
            upper, lower = in_fours(r0, r1, picks), in_fours(r2, r3, picks)
            columns += [in_fours(upper, lower, (k, k + 1, WIDTH + k, WIDTH + k + 1)) for k in (0, 2)]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(Lanes(array.dtype), 4)(array, types.intp, types.intp), emit
