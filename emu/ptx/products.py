"""`mma.sync` and `wmma.mma`. The sums are those of `reference/mma_forms.py`, for many warps at once."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import types

from hwbed.core.jit import compiled
from hwbed.emu.cuda.device import KernelFault
from hwbed.emu.ptx.fragments import WMMA_SHAPES, places, shape_of
from hwbed.emu.ptx.opcodes import WORD, Lanes, Opcode, Unsupported
from hwbed.emu.ptx.rounding import encoder, float_type
from hwbed.emu.ptx.syntax import Operand, Register
from hwbed.emu.ptx.threads import Threads, as_list
from hwbed.emu.reference import mma_forms

_SHAPES = tuple(f"m16n8k{k}" for k in (4, 8, 16, 32, 64))
_KINDS = tuple(f"kind::{kind}" for kind in ("f8f6f4", "mxf8f6f4", "mxf4", "mxf4nvf4"))
_SCALE_COUNTS = {f"scale_vec::{count}X": count for count in (1, 2, 4)}
_BITS = {"tf32": 32, "f16": 16, "bf16": 16, "s4": 4, "u4": 4}
_INTEGERS = ("s8", "u8", "s4", "u4")
_SUM_TYPES = {"f32": "f4", "f16": "f2", "s32": "i4"}
_MOST_KEPT = 16
_NEVER = -4000
"""The exponent of a value that does not count."""
_UNMODELLED = "this GPU runs an FP8 `mma` as float16 ones, and its sums are taken here to be sm_120's"


class _Layout(NamedTuple):
    """How to read a matrix from a warp's registers."""

    words: Lanes
    """[rows, columns], as 32 × register + lane."""
    shifts: Lanes
    values: Lanes
    """By code."""
    exponents: Lanes


@functools.cache
def _tables(type: str, bits: int, *, nominal: bool = True) -> tuple[Lanes, Lanes]:
    codes = np.arange(1 << min(bits, 19))
    if type in _INTEGERS:
        return codes - (type[0] == "s") * (codes >> bits - 1 << bits) + 0.0, np.zeros(len(codes), np.int32)
    if type == "tf32":
        values = float_type("f32").values((codes << 13).astype(WORD))
    elif type == "ue4m3":
        values = float_type("e4m3").values(codes & 127)
    else:
        values = float_type(type).values(codes >> 2 if (type, bits) == ("e2m1", 8) else codes)
    binades = mma_forms.binades(values, type)
    return values, np.where(binades > 0, (np.frexp(binades)[1] - 1) * nominal, _NEVER).astype(np.int32)


@functools.cache
def _elements(operand: str, rows: int, k: int, type: str, packed: bool) -> _Layout:
    bits = 4 if packed else _BITS.get(type, 8)
    lane, position = places(operand, rows, k, 32 // bits)
    shifts = position * bits % 32 + 13 * (type == "tf32")
    return _Layout(position * bits // 32 * 32 + lane, shifts, *_tables(type, bits, nominal=not packed))


@functools.cache
def _scales(rows: int, type: str, count: int, byte: int, thread: int) -> _Layout | None:
    """Of each four lanes, a pair has the scales of two rows of A, and one has those of a column of B."""
    if byte % count or byte > 3 or thread >= 32 // rows:
        return None
    row, chunk = np.indices((rows, count))
    return _Layout(row % 8 * 4 + rows // 8 * thread + row // 8, 8 * (byte + chunk), *_tables(type, 8))


def _unpack(values: Any, exponents: Any, held: Any, words: Any, shifts: Any, table: Any, powers: Any) -> None:
    mask = len(table) - 1
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            word, shift = words[row, column], shifts[row, column]
            first = (word >> 5) * 32 * values.shape[2] + (word & 31)
            for warp in range(values.shape[2]):
                code = np.uint64(np.int64(held[np.uint64(first + 32 * warp)]) >> shift & mask)
                values[row, column, warp], exponents[row, column, warp] = table[code], powers[code]


def _power_of_two(exponent: Any) -> Any:
    return np.int64(np.int64(exponent) + 1023 << 52).view(np.float64)


def _exponent(value: Any, least: Any) -> Any:
    return max((np.float64(value).view(np.int64) >> 52 & 0x7FF) - 1023, least)


def _add_products(
    sums: Any, a: Any, a_powers: Any, b: Any, b_powers: Any, scratch: Any, largest: Any, form: Any
) -> None:
    # sums: [row, column, warp]; a and b: [row or column, k, warp]. Warps run in SIMD lanes.
    start, products, grouped, kept_bits, least, least_result, result_bits, to_nearest = form
    per_step, total, term, warps = scratch[0], scratch[1], scratch[2], sums.shape[2]
    for row in range(sums.shape[0]):
        for column in range(sums.shape[1]):
            c = sums[row, column]
            for w in range(warps):
                largest[w] = _exponent(c[w], least_result) if 0 < abs(c[w]) < np.inf else least
            for k in range(start, start + products, 4):
                x, y = a_powers[row, k : k + 4], b_powers[column, k : k + 4]
                for w in range(warps):
                    first = max(np.int32(x[0, w] + y[0, w]), np.int32(x[1, w] + y[1, w]))
                    second = max(np.int32(x[2, w] + y[2, w]), np.int32(x[3, w] + y[3, w]))
                    largest[w] = max(largest[w], first, second)
            for w in range(warps):
                per_step[w] = _power_of_two(kept_bits - largest[w])
                total[w], term[w] = np.trunc(c[w] * per_step[w]), 0
            for k in range(start, start + products, 4):
                p, q = a[row, k : k + 4], b[column, k : k + 4]
                if not grouped:
                    for w in range(warps):
                        s = per_step[w]
                        pair = np.trunc(p[0, w] * q[0, w] * s) + np.trunc(p[1, w] * q[1, w] * s)
                        total[w] += pair + np.trunc(p[2, w] * q[2, w] * s) + np.trunc(p[3, w] * q[3, w] * s)
                    continue
                for w in range(warps):
                    term[w] += p[0, w] * q[0, w] + p[1, w] * q[1, w] + p[2, w] * q[2, w] + p[3, w] * q[3, w]
                for w in range(warps if k % 16 == 12 else 0):
                    total[w], term[w] = total[w] + np.trunc(term[w] * per_step[w]), 0
            for w in range(warps):
                exact = total[w] * _power_of_two(largest[w] - kept_bits)
                last_bit = _exponent(exact, least_result) - result_bits
                places = exact * _power_of_two(-last_bit)
                c[w] = (np.rint(places) if to_nearest else np.trunc(places)) * _power_of_two(last_bit) + 0.0


@functools.cache
def _kernels() -> tuple[Any, Any]:
    real, power, whole = types.float64, types.int32, types.int64
    matrices = real[:, :, ::1], power[:, :, ::1]
    unpacking = *matrices, types.uint32[::1], whole[:, ::1], whole[:, ::1], real[::1], power[::1]
    adding = real[:, :, ::1], *matrices, *matrices, real[:, ::1], power[::1], types.UniTuple(whole, 8)
    return compiled(_unpack, unpacking, allocates=False), compiled(_add_products, adding, allocates=False)


class _Product(NamedTuple):
    a: _Layout
    b: _Layout
    total: str
    form: mma_forms.Form | None
    """None for integers."""
    scale_count: int
    caveat: str


@functools.cache
def _decode(op: Opcode, architecture: str) -> _Product:
    (m, n, k), named = shape_of(op), op.types
    if op.name == "wmma":
        op.allow("mma", "sync", "aligned", "row", "col", "satfinite", *WMMA_SHAPES)
        named = (named[0], "f16", "f16", named[1]) if len(named) == 2 else named
    else:
        op.allow(
            "sync", "aligned", "row", "col", "satfinite", "block_scale", *_SHAPES, *_KINDS, *_SCALE_COUNTS
        )
    total, left, right, added, scale = (*named, "")[:5]
    if added != total or total not in _SUM_TYPES or (total != "s32" and "satfinite" in op.flags):
        raise Unsupported
    packed, form = left == "e2m1" and k == 64, None
    if total != "s32":
        form = mma_forms.form_of(architecture, left, right, total, scale)
        form = mma_forms.NVFP4._replace(scale=scale) if packed else form
        form = form._replace(products=4 if (op.name, left) == ("wmma", "tf32") else min(form.products, k))
    emulated = left[0] == "e" and not architecture.startswith(("sm_89", "sm_12"))
    count = _SCALE_COUNTS.get(op.choice(_SCALE_COUNTS, ""), 2 if packed else 1)
    layouts = _elements("a", m, k, left, packed), _elements("b", n, k, right, packed)
    return _Product(*layouts, total, form, count, _UNMODELLED if emulated else "")


@functools.lru_cache(64)
def _sum_places(rows: int, columns: int, warps: int, per_word: int) -> tuple[Lanes, Lanes]:
    """Return where [rows, columns, warps] sums lie among their registers' elements, and the inverse."""
    lane, position = (each[..., None] for each in places("c", rows, columns, 2))
    where = ((position // per_word * warps + np.arange(warps)) * 32 + lane) * per_word + position % per_word
    return where, np.argsort(where, axis=None)


def _held(threads: Threads, registers: Operand, lanes: Lanes) -> Lanes:
    return np.concatenate([threads.read(each, WORD, lanes) for each in as_list(registers)])


def _matrix(threads: Threads, registers: Operand, layout: _Layout, lanes: Lanes) -> tuple[Lanes, Lanes]:
    """Return values and exponents, as [rows, columns, warps]."""
    shape, held = (*layout.words.shape, len(lanes) // 32), _held(threads, registers, lanes)
    if len(held) // len(lanes) <= layout.words[-1, -1] // 32:
        raise Unsupported
    values, exponents = np.empty(shape), np.empty(shape, np.int32)
    _kernels()[0](values, exponents, held, *layout)
    return values, exponents


def _scale(
    threads: Threads, matrix: tuple[Lanes, Lanes], product: _Product, given: list[Operand], lanes: Lanes
) -> None:
    assert product.form is not None
    (values, exponents), count = matrix, product.scale_count
    byte, thread = (threads.read_uniform(each, lanes) for each in given[1])
    if (layout := _scales(len(values), product.form.scale, count, byte, thread)) is None:
        raise KernelFault("undefined operand", f"selects scales by {{{byte}, {thread}}}", lanes[0])
    scales, powers = _matrix(threads, given[0], layout, lanes)
    values.reshape(len(values), count, -1, values.shape[2])[...] *= scales[:, :, None]
    exponents.reshape(len(values), count, -1, values.shape[2])[...] += powers[:, :, None]


def _float_sums(a: tuple[Lanes, Lanes], b: tuple[Lanes, Lanes], sums: Lanes, form: mma_forms.Form) -> Lanes:
    half, warps = form.result == "f16", sums.shape[2]
    rounding = mma_forms.LEAST_EXPONENTS[form.result], 10 if half else form.result_bits, int(half)
    for start in range(0, a[0].shape[1], form.products):
        settings = start, form.products, int(form.group > 1), form.kept_bits, form.least_exponent, *rounding
        _kernels()[1](sums, *a, *b, np.empty((3, warps)), np.empty(warps, np.int32), settings)
        if start + form.products < a[0].shape[1]:  # so that an overflow is carried on
            sums = sums.astype(float_type(form.result).dtype).astype(np.float64)
    return encoder(form.result)(sums.ravel())


class Products:
    def __init__(self, threads: Threads, architecture: str) -> None:
        self._threads, self._architecture = threads, architecture
        self._recent: dict[tuple[int, ...], tuple[object, tuple[Lanes, Lanes]]] = {}

    def _operand(
        self, product: _Product, layout: _Layout, given: list[Operand], lanes: Lanes
    ) -> tuple[Lanes, Lanes]:
        """Unpack a fragment with any scales. Kernels use each several times, so the latest are kept."""
        threads = self._threads
        sources = [x for each in given for x in as_list(each)]
        arrays = [
            product,
            layout,
            lanes,
            *(threads.values.get(x.name) if type(x) is Register else x for x in sources),
        ]
        key = tuple(map(id, arrays))  # Those arrays never change, and the entry keeps them alive.
        if key not in self._recent:
            if len(self._recent) == _MOST_KEPT:
                del self._recent[next(iter(self._recent))]
            matrix = _matrix(threads, given[0], layout, lanes)
            if len(given) > 1:
                _scale(threads, matrix, product, given[1:], lanes)
            self._recent[key] = arrays, matrix
        return self._recent[key][1]

    def multiply(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> str:
        threads, product = self._threads, _decode(op, self._architecture)
        a = self._operand(product, product.a, [operands[1], *operands[4:6]], lanes)
        b = self._operand(product, product.b, [operands[2], *operands[6:8]], lanes)
        dtype = np.dtype(_SUM_TYPES[product.total])
        where, back = _sum_places(len(a[0]), len(b[0]), len(lanes) // 32, 4 // dtype.itemsize)
        c = _held(threads, operands[3], lanes).view(dtype).take(where).astype(np.float64)
        if product.form:
            d = _float_sums(a, b, c, product.form)
        else:
            exact = (np.einsum("rkw,ckw->rcw", a[0], b[0]) + c).astype(np.int64)
            d = (np.clip(exact, -(2**31), 2**31 - 1) if "satfinite" in op.flags else exact).astype(np.int32)
        for register, words in zip(operands[0], d.take(back).view(WORD).reshape(-1, len(lanes)), strict=True):
            threads.write(register, words, lanes)
        return product.caveat
