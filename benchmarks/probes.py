"""PTX instructions, each in a kernel of its own, with operands that bring out its edge cases."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hwbed.emu.cuda.compiler import SOURCES
from hwbed.emu.cuda.kernels import has_native_products, program
from hwbed.emu.ptx.opcodes import opcode_of, storage

BLOCK = 256
_B, _SUMS = 16 * BLOCK, 32 * BLOCK
"""Where `wmma` keeps B and the sums in shared memory. A comes first."""
FLOATS = {"f64": np.float64, "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_BY_SOURCES = {
    1: "abs cnot not neg rcp sqrt rsqrt ex2 lg2 sin cos tanh popc clz brev cvt",
    2: "add sub mul div rem min max and or xor shl shr copysign setp",
    3: "fma mad selp prmt shf bfe dp4a",
}
_SOURCES = {name: count for count, names in _BY_SOURCES.items() for name in names.split()}
_FROM = {
    80: """add.rz.f32 add.rm.f32 add.ftz.f32 mul.rp.f32 mul.ftz.f32 fma.rz.f32 fma.rn.ftz.f32 fma.rn.sat.f32
        div.rz.f32 sqrt.rn.f32 min.NaN.f32 add.f64 fma.rn.f64 div.rn.f64 add.f16x2 fma.rn.f16x2 max.f16x2
        fma.rn.relu.bf16x2 cvt.rn.f16.f32 cvt.rz.bf16.f32 cvt.rn.f32.f64 cvt.rn.f32.u32 cvt.rzi.s32.f32
        cvt.rmi.f32.f32 cvt.sat.u8.s32 mul.hi.u32 mul.hi.s64 div.s32 rem.s32 add.sat.s32 popc.b32 clz.b32
        brev.b32 bfe.u32 bfe.s32 dp4a.s32.s32 shf.l.clamp.b32 rcp.approx.ftz.f32 div.approx.f32 div.full.f32
        sqrt.approx.f32 rsqrt.approx.f32 ex2.approx.f32 lg2.approx.f32 tanh.approx.f32""",
    89: "cvt.rn.satfinite.e4m3x2.f32 cvt.rn.satfinite.e5m2x2.f32 cvt.rn.f16x2.e4m3x2 cvt.rn.f16x2.e5m2x2",
    90: "add.rn.bf16x2 mul.rn.bf16x2 max.s16x2",
    100: """cvt.rn.f16x2.e2m1x2 cvt.rp.satfinite.ue8m0x2.f32 cvt.rz.satfinite.ue8m0x2.f32
        cvt.rn.bf16x2.ue8m0x2 add.rn.f32x2 mul.rn.f32x2 fma.rn.f32x2 fma.rn.f32.f16 fma.rn.f32.bf16""",
}
"""What is probed beside the shipped kernels' own arithmetic, by the first architecture that has it."""


class Probe(NamedTuple):
    name: str
    code: str
    """PTX that works out d0, d1 and so on from a0, a1 and so on."""
    results: list[str]
    sources: list[str]
    """Their PTX types. A matrix's fragments are named by their elements, after `of-`."""


def _listed(letter: str, start: int, count: int) -> str:
    return ", ".join(f"{letter}{index}" for index in range(start, start + count))


def _arithmetic(opcode: str) -> Probe:
    parts = opcode_of(opcode)
    name, types = parts.name, parts.types
    result, sources, before = types[0], [types[-1]] * _SOURCES[name], ""
    if name == "cvt" and result.endswith("x2") and not types[-1].endswith("x2"):
        sources *= 2
    if "wide" in parts.flags:
        result = f"{result[0]}{2 * int(result[1:])}"
    if name in ("mad", "fma"):
        sources[2] = result
    elif name == "selp":
        sources[2] = "pred"
    elif name in ("shl", "shr", "bfe"):
        sources[1:] = ["count"] * (len(sources) - 1)
    elif name in ("setp", "popc", "clz"):
        result = "pred" if name == "setp" else "u32"
    elif name in ("div", "rem") and result[0] in "su":  # Dividing by 0, or the least by -1, is undefined.
        before = f"or.b{result[1:]} a1, a1, 1; and.b{result[1:]} a1, a1, -3; "
    return Probe(opcode, f"{before}{opcode} d0, {_listed('a', 0, len(sources))};", [result], sources)


def _product(form: str, elements: tuple[str, str], scale: str = "", selectors: str = "0, 0") -> Probe:
    opcode = f"mma.sync.aligned.{form}"
    code = f"{opcode} {{d0, d1, d2, d3}}, {{a0, a1, a2, a3}}, {{a4, a5}}, {{a6, a7, a8, a9}}"
    types = [*[elements[0]] * 4, *[elements[1]] * 2, *["f32"] * 4]
    if scale:
        code += f", a10, {{{selectors}}}, a11, {{{selectors}}}"
        opcode, types = f"{opcode} {{{selectors}}}", [*types, scale, scale]
    return Probe(opcode, f"{code};", ["f32"] * 4, [f"of-{type}" for type in types])


def _of_warps(architecture: str, number: int) -> Iterator[Probe]:
    for mode, last in {"bfly": 31, "up": 0, "down": 31, "idx": 31}.items():
        opcode = f"shfl.sync.{mode}.b32"
        yield Probe(opcode, f"{opcode} d0, a0, a1, {last}, -1;", ["b32"], ["b32", "count"])
    yield Probe("vote.sync.ballot.b32", "vote.sync.ballot.b32 d0, a0, -1;", ["b32"], ["pred"])
    yield Probe("redux.sync.max.u32", "redux.sync.max.u32 d0, a0, -1;", ["u32"], ["u32"])
    if number in (100, 103):
        for opcode in ("redux.sync.max.abs.f32", "redux.sync.min.NaN.f32"):
            yield Probe(opcode, f"{opcode} d0, a0, -1;", ["f32"], ["f32"])
        opcode = "cvt.rs.satfinite.e2m1x4.f32"
        yield Probe(opcode, f"{opcode} d0, {{a0, a1, a2, a3}}, a4;", ["b16"], [*["f32"] * 4, "b32"])
    opcode = "movmatrix.sync.aligned.m8n8.trans.b16"
    yield Probe(opcode, f"{opcode} d0, a0;", ["b32"], ["b32"])
    words, sources, results = ["b32"] * 4, "{a0, a1, a2, a3}", "{d0, d1, d2, d3}"
    for form in ("sync.aligned.m8n8.x4.shared.b16", "sync.aligned.m8n8.x4.trans.shared.b16"):
        code = f"st.shared.v4.b32 [row], {sources}; bar.sync 0; ldmatrix.{form} {results}, [row];"
        yield Probe(f"ldmatrix.{form}", code, words, words)
        if number >= 90:
            code = f"stmatrix.{form} [row], {sources}; bar.sync 0; ld.shared.v4.b32 {results}, [row];"
            yield Probe(f"stmatrix.{form}", code, words, words)
    for type in ("f16", "bf16"):
        yield _product(f"m16n8k16.row.col.f32.{type}.{type}.f32", (type, type))
    yield _product("m16n8k8.row.col.f32.tf32.tf32.f32", ("f32", "f32"))
    if number >= 89:
        yield _product("m16n8k32.row.col.f32.e4m3.e5m2.f32", ("e4m3", "e5m2"))
    if has_native_products(architecture):
        fp4 = "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::{}X.f32.e2m1.e2m1.f32.{}"
        for count, scale, other in ((4, "ue4m3", "0, 1"), (2, "ue8m0", "2, 1")):
            for selectors in ("0, 0", other):
                yield _product(fp4.format(count, scale), ("e2m1", "e2m1"), scale, selectors)
        fp8 = "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0"
        yield _product(fp8, ("e4m3", "e4m3"), "ue8m0")
        yield _product("m16n8k32.row.col.kind::f8f6f4.f32.e2m1.e3m2.f32", ("e2m1-in-bytes", "e3m2"))


def _of_wmma() -> Iterator[Probe]:
    """A warp's A, B and C go through shared memory, since PTX leaves the layout of the fragments open."""
    d = f"{{{_listed('d', 0, 8)}}}"
    for type, count, types in (("f16", 8, "f32.f32"), ("bf16", 4, "f32.bf16.bf16.f32")):
        a, b = (f"{{{_listed(letter, 0, count)}}}" for letter in "xy")
        for orders in ("row.col", "col.row"):
            left, right = orders.split(".")
            opcode = f"wmma.mma.sync.aligned.{orders}.m16n16k16.{types}"
            code = f""".reg .b32 x<8>, y<8>, tile, sums, mine;
                mov.u32 tile, %laneid; mad.lo.u32 tile, tile, -16, row;
                mov.u32 sums, rows; sub.u32 mine, row, sums; add.u32 mine, mine, row;
                sub.u32 sums, tile, sums; add.u32 sums, sums, tile;
                st.shared.v4.b32 [row], {{a0, a1, a2, a3}}; st.shared.v4.b32 [row+{_B}], {{a4, a5, a6, a7}};
                st.shared.v4.b32 [mine+{_SUMS}], {{a8, a9, a10, a11}};
                st.shared.v4.b32 [mine+{_SUMS + 16}], {{a12, a13, a14, a15}}; bar.sync 0;
                wmma.load.a.sync.aligned.{left}.m16n16k16.shared.{type} {a}, [tile], 16;
                wmma.load.b.sync.aligned.{right}.m16n16k16.shared.{type} {b}, [tile+{_B}], 16;
                wmma.load.c.sync.aligned.row.m16n16k16.shared.f32 {d}, [sums+{_SUMS}], 16;
                {opcode} {d}, {a}, {b}, {d}; bar.sync 0;
                wmma.store.d.sync.aligned.col.m16n16k16.shared.f32 [sums+{_SUMS}], {d}, 16;
                bar.sync 0;
                ld.shared.v4.b32 {{d0, d1, d2, d3}}, [mine+{_SUMS}];
                ld.shared.v4.b32 {{d4, d5, d6, d7}}, [mine+{_SUMS + 16}];"""
            yield Probe(opcode, code, ["f32"] * 8, [*[f"of-{type}"] * 8, *["of-f32"] * 8])


def _of_copies(number: int) -> Iterator[Probe]:
    """Data crosses between warps, so that it arrives only if the copy or the barrier does its work."""
    words, results = ["b32"] * 4, "{d0, d1, d2, d3}"
    other = "mov.u32 flag, %tid.x; xor.b32 flag, flag, 33; mov.u32 row, rows; mad.lo.u32 row, flag, {}, row;"
    for name, type, last in (("a size", "count", "rem.u32 a0, a0, 17;"), ("a predicate", "pred", "")):
        code = f"""{last} and.b64 from, from, -16; cp.async.cg.shared.global [row], [from], 16, a0;
            cp.async.wait_all; bar.sync 0; {other.format(16)} ld.shared.v4.b32 {results}, [row];"""
        yield Probe(f"cp.async.cg.shared.global with {name}", code, words, [type])
    start = """.shared .align 8 .b64 gate; .reg .b64 state; .reg .pred first, ended; .reg .b32 count;
        mov.u32 flag, %tid.x; setp.eq.u32 first, flag, 0; mov.u32 count, {};
        @first mbarrier.init.shared.b64 [gate], count;"""
    for wait in ("test_wait", "try_wait") if number >= 90 else ("test_wait",):
        code = f"""{start.format("%ntid.x")} bar.sync 0;
            st.shared.b32 [row], a0; mbarrier.arrive.shared.b64 state, [gate];
            WAIT: mbarrier.{wait}.shared.b64 ended, [gate], state; @!ended bra WAIT;
            {other.format(16)} ld.shared.b32 d0, [row];
            selp.b32 flag, 1, 0, a1; mbarrier.test_wait.parity.shared.b64 d1, [gate], flag;"""
        yield Probe(f"mbarrier.{wait}.shared.b64", code, ["b32", "pred"], ["b32", "pred"])
    if number < 90:
        return
    opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    code = f"""{start.format(1)} fence.proxy.async; bar.sync 0;
        mov.u32 count, %ntid.x; shl.b32 count, count, 3;
        @first mbarrier.arrive.expect_tx.shared.b64 state, [gate], count;
        @first {opcode} [row], [from], count, [gate];
        WAIT: mbarrier.try_wait.parity.shared.b64 ended, [gate], 0; @!ended bra WAIT;
        {other.format(8)} ld.shared.b64 d0, [row];"""
    yield Probe(opcode, code, ["b64"], ["b64"])
    opcode = "cp.async.bulk.global.shared::cta.bulk_group"
    code = f""".reg .pred first; .reg .b32 count; mov.u32 flag, %tid.x; setp.eq.u32 first, flag, 0;
        {other.format(8)} st.shared.b64 [row], a0; fence.proxy.async; bar.sync 0;
        mov.u32 count, %ntid.x; shl.b32 count, count, 3; mov.u32 row, rows;
        @first {opcode} [to], [row], count;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; bar.sync 0; ld.global.b64 d0, [to];"""
    yield Probe(opcode, code, ["b64"], ["b64"])


def probes(architecture: str) -> list[Probe]:
    number = int(architecture[3:].rstrip("af"))
    opcodes = {opcode for first, listed in _FROM.items() if number >= first for opcode in listed.split()}
    for source in SOURCES.glob("*.cu"):
        if source.stem != "gemm_native" or has_native_products(architecture):
            words = re.findall(r"[\s;{](\w+\.[\w.]+)\s", program(source.stem, architecture).ptx)
            opcodes.update(word for word in words if word.split(".")[0] in _SOURCES)
    return [
        *map(_arithmetic, sorted(opcodes)),
        *_of_warps(architecture, number),
        *_of_wmma(),
        *_of_copies(number),
    ]


def _bits(type: str) -> int:
    return 32 if type in ("pred", "count") or type.startswith("of-") else 8 * storage(type).itemsize


def kernel(symbol: str, probe: Probe, threads: int) -> str:
    """Return PTX that takes [source, thread] and [result, thread] arrays of 64-bit words."""
    lines = [
        f".visible .entry {symbol}(.param .u64 given, .param .u64 made) {{",
        f".reg .b32 thread, row, flag; .reg .b64 from, to; .shared .align 128 .b8 rows[{64 * BLOCK}];",
        "mov.u32 thread, %tid.x; mov.u32 row, rows; mad.lo.u32 row, thread, 16, row;",
        f"mov.u32 flag, %ctaid.x; mad.lo.u32 thread, flag, {BLOCK}, thread;",
        "ld.param.u64 from, [given]; mad.wide.u32 from, thread, 8, from;",
        "ld.param.u64 to, [made]; mad.wide.u32 to, thread, 8, to;",
    ]
    stores = []
    for letter, types in (("a", probe.sources), ("d", probe.results)):
        for index, type in enumerate(types):
            register, offset, kind = f"{letter}{index}", 8 * threads * index, f"b{_bits(type)}"
            lines.append(f".reg .{'pred' if type == 'pred' else kind} {register};")
            moved = "flag" if type == "pred" else register
            if letter == "a":
                lines.append(f"ld.global.{kind} {moved}, [from+{offset}];")
                lines += [f"setp.lt.s32 {register}, flag, 0;"] if type == "pred" else []
            else:
                stores += [f"selp.b32 flag, 1, 0, {register};"] if type == "pred" else []
                stores.append(f"st.global.{kind} [to+{offset}], {moved};")
    return "\n".join([*lines, probe.code, *stores, "ret; }"])


def _floats(dtype: Any, count: int, rng: np.random.Generator) -> NDArray[Any]:
    """Return special values, ties of narrower types and their neighbours, like sizes, and any bits."""
    limits, unsigned = ml_dtypes.finfo(dtype), f"u{np.dtype(dtype).itemsize}"
    special = [0, 1, np.inf, np.nan, limits.max, limits.smallest_normal, limits.smallest_subnormal]
    signs, powers = rng.choice([-1, 1], count), 2.0 ** rng.integers(-12, 8, count)
    kinds = [
        (rng.choice(np.array(special, float), count) * signs).astype(dtype).view(unsigned),
        (rng.integers(16, 32, count) * powers * signs).astype(dtype).view(unsigned)
        + rng.integers(-1, 2, count).astype(unsigned),
        (rng.standard_normal(count) * powers).astype(dtype).view(unsigned),
        rng.integers(0, 2**64, count, np.uint64).astype(unsigned),
    ]
    return np.choose(rng.integers(4, size=count), kinds)


def _fragments(type: str, count: int, rng: np.random.Generator) -> NDArray[Any]:
    """They are finite, since one NaN would hide a whole row."""
    if type in FLOATS:
        size = 4 * count // np.dtype(FLOATS[type]).itemsize
        return (rng.standard_normal(size) * 2.0 ** rng.integers(-12, 8, size)).astype(FLOATS[type])
    codes = rng.integers(0, 256, 4 * count, np.uint8)
    if type == "ue8m0":
        return codes % 32 + 112
    masks = {"e2m1": 0xFF, "e2m1-in-bytes": 0x3C, "e3m2": 0x3F, "e4m3": 0xF7, "e5m2": 0xFB, "ue4m3": 0x77}
    return codes & masks[type]


def operands(type: str, count: int, rng: np.random.Generator) -> NDArray[np.uint64]:
    width, element = _bits(type), type.removesuffix("x2")
    if type.startswith("of-"):
        values = _fragments(type[3:], count, rng)
    elif element in FLOATS:
        values = _floats(FLOATS[element], count if element == type else 2 * count, rng)
    elif type == "count":
        values = rng.integers(0, 70, count, np.uint32)
    else:
        edges = np.array([0, 1, 2, 31, 32, 2 ** (width - 1) - 1, 2 ** (width - 1), 2**width - 1], np.uint64)
        any_bits = rng.integers(0, 2**width, count, np.uint64)
        return np.where(rng.random(count) < 0.3, rng.choice(edges, count), any_bits)
    return values.view(f"u{width // 8}").astype(np.uint64)
