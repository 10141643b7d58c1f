"""The interpreter's arithmetic, against this CPU, ml_dtypes, NVIDIA's software paths and H200 captures."""

import ctypes
import hashlib
import itertools
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from cuda_runs import evaluate, run, statements
from fp4 import BF16, assert_same_bits, spread

from hwbed.emu.compiled import backend as compiled
from hwbed.emu.reference import quantize
from hwbed.emu.reference.tensor_core import AMPERE, HOPPER

PRELUDE = Path(__file__).with_name("expressions.h").read_text()


def ptx(instruction, count, constraint="r", cast="u32"):
    operands = ", ".join(f"%{index}" for index in range(count + 1))
    inputs = ", ".join(f'"{constraint}"({cast}({name}))' for name in "abc"[:count])
    statement = f'asm("{instruction} {operands};" : "={constraint}"(r) : {inputs});'
    return f"[&] {{ decltype({cast}(a)) r; {statement} return r; }}()"


def float_ptx(instruction, count):
    return f"bits({ptx(instruction, count, 'f', 'F')})"


SAME = [
    *(f"{t}(a) {op} {t}(b)" for t in ("u32", "U") for op in ("+", "-", "*", "&", "|", "^", "<", ">=", "==")),
    *(
        f"{t}(a) {op} {t}(b & ~2 | 1)"
        for t in ("int", "u32", "i64", "U", "short")
        for op in ("/", "%", "<=", ">")
    ),
    *(f"{t}(a) {op} (b & 31)" for t in ("int", "u32", "i64", "U") for op in ("<<", ">>")),
    *(
        f"{t}(a)"
        for t in ("(signed char)", "(unsigned char)", "short", "(unsigned short)", "int", "~u32", "!")
    ),
    "i64(int(a)) * int(b) + c",
    "U(u32(a)) * u32(b)",
    "u32(a) * u32(b) + u32(c)",
    "u32(a) / 7 + int(b) / 9 + a / 11 + i64(b) % 13",
    *(f"bits({t}(a) {op} {t}(b))" for t in "FD" for op in "+-*/"),
    *(f"{t}(a) {op} {t}(b)" for t in "FD" for op in ("<", "<=", "==", "!=")),
    *(f"!(F(a) {op} F(b))" for op in ("<", "<=", ">", ">=")),
    *(f"bits({name}f(F(a)))" for name in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "round")),
    *(f"bits({name}(D(a)))" for name in ("sqrt", "floor", "rint", "float", "-")),
    *(f"bits({to}({t}(a)))" for to in ("float", "double") for t in ("int", "u32", "i64", "U", "F")),
    "bits(1 / F(a))",
    "bits(fmaf(F(a), F(b), F(c)))",
    "bits(fmaf(F(a), F(b), -(F(a) * F(b))))",
    "bits(fma(D(a), D(b), D(c)))",
    "bits(copysignf(F(a), F(b)))",
    "bits(ldexpf(F(a), int(b % 64) - 32))",
]
MODES = {"rz": "FE_TOWARDZERO", "rd": "FE_DOWNWARD", "ru": "FE_UPWARD"}
DIRECTED = {
    "__fadd_{}(F(a), F(b))": "F(a) + F(b)",
    "__fsub_{}(F(a), F(b))": "F(a) - F(b)",
    "__fmul_{}(F(a), F(b))": "F(a) * F(b)",
    "__fdiv_{}(F(a), F(b))": "F(a) / F(b)",
    "__fsqrt_{}(F(a))": "sqrtf(F(a))",
    "__fmaf_{}(F(a), F(b), F(c))": "fmaf(F(a), F(b), F(c))",
    "__ll2float_{}(a)": "float(i64(a))",
    "__uint2float_{}(a)": "float(u32(a))",
    "__double2float_{}(D(a))": "float(D(a))",
}
PAIRS = {
    **dict(zip(SAME, SAME, strict=True)),
    **{
        f"bits({d.format(mode)})": f"ROUNDING({MODES[mode]}, {h})"
        for d, h in DIRECTED.items()
        for mode in MODES
    },
    "__popc(a)": "__builtin_popcount(a)",
    "__popcll(a)": "__builtin_popcountll(a)",
    "__clz(a)": "u32(a) ? __builtin_clz(a) : 32",
    "__clzll(a)": "a ? __builtin_clzll(a) : 64",
    "__ffs(a)": "__builtin_ffs(a)",
    "__umulhi(a, b)": "U(u32(a)) * u32(b) >> 32",
    "__umul64hi(a, b)": "(unsigned __int128)a * b >> 64",
    "__mul64hi(a, b)": "(__int128)i64(a) * i64(b) >> 64",
    "__umul24(a, b)": "u32((a & 0xFFFFFF) * (b & 0xFFFFFF))",
    "__usad(a, b, c)": "u32(__builtin_llabs(i64(u32(a)) - u32(b)) + c)",
    "__funnelshift_l(a, b, c)": "u32((b << 32 | u32(a)) << c % 32 >> 32)",
    "__funnelshift_rc(a, b, c % 64)": "u32((b << 32 | u32(a)) >> (c % 64 < 32 ? c % 64 : 32))",
    "u32(__dp4a(int(a), int(b), int(c)))": "u32(c"
    + "".join(f" + (signed char)(a >> {i}) * (signed char)(b >> {i})" for i in (0, 8, 16, 24))
    + ")",
    "min(int(a), int(b)) + i64(max(u32(a), u32(c)))": "i64(fmin(int(a), int(b))) + i64(fmax(u32(a), u32(c)))",
    "__float2int_rn(F(a))": "clamped<int>(rintf(F(a)), -0x1p31, 0x1p31 - 1)",
    "__float2uint_rd(F(a))": "clamped<u32>(floorf(F(a)), 0, 0x1p32 - 1)",
    "F(a) == F(a) ? __float2ll_rz(F(a)) : 0": "clamped<i64>(F(a), -0x1p63L, 0x1p63L - 1)",
    "bits(__saturatef(F(a)))": "bits(F(a) > 0 ? fminf(F(a), 1) : 0.f)",
    "bits(fminf(F(a), F(b)))": "bits(F(a) == F(b) ? F(a | b) : F(a) != F(a) || F(b) < F(a) ? F(b) : F(a))",
    "bits(fmaxf(F(a), F(b)))": "bits(F(a) == F(b) ? F(a & b) : F(a) != F(a) || F(b) > F(a) ? F(b) : F(a))",
    ptx("prmt.b32", 3): "pick(a, b, c)",
    ptx("bfe.u32", 3): "field(a, b, c, false)",
    ptx("bfe.s32", 3): "field(a, b, c, true)",
    ptx("bfi.b32", 3).replace("%3;", "%3, 9;"): "insert(a, b, c, 9)",
    ptx("lop3.b32", 3).replace("%3;", "%3, 0x6A;"): "u32(a & b ^ c)",
    ptx("shl.b32", 2): "u32(b) < 32 ? u32(a) << u32(b) : 0",
    ptx("shr.s32", 2): "u32(int(a) >> (u32(b) < 32 ? u32(b) : 31))",
    ptx("add.sat.s32", 2): "u32(clamped<int>(i64(int(a)) + int(b), -0x1p31, 0x1p31 - 1))",
    ptx("cvt.sat.u8.s32", 1): "clamped<u32>(int(a), 0, 255)",
    float_ptx("mul.ftz.f32", 2): "bits(ftz(ftz(F(a)) * ftz(F(b))))",
    float_ptx("abs.ftz.f32", 1): "bits(fabsf(ftz(F(a))))",
}


def operands():
    """Edge cases in every combination, then random bits, small counts, and floats of like size."""
    rng = np.random.default_rng(0)
    floats = np.array(
        [0, -0.0, 1, -1.5, 2.5, np.inf, np.nan, 1e-45, -1e-38, 3.4e38, 2**31, 2**-24], np.float32
    )
    edges = [*floats.view(np.uint32).tolist(), 31, 32, 2**31 - 1, 2**63, 2**64 - 1]
    random = rng.integers(0, 2**64, (3, 1000), np.uint64)
    counts = np.vstack([random[:1], rng.integers(0, 40, (2, 1000), np.uint64)])
    alike = rng.standard_normal((3, 1000)) * 2.0 ** rng.integers(-12, 12, (3, 1000))
    crossed = np.array(list(itertools.product(edges, repeat=3)), np.uint64).T
    return np.hstack(
        [crossed, random, counts, alike.astype(np.float32).view(np.uint32), alike.view(np.uint64)]
    ).copy()


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("g++ builds the same expressions for this CPU")
    folder, inputs = tmp_path_factory.mktemp("host"), operands()
    loop = f"for (int i = 0; i < n; ++i) {{ {statements(PAIRS.values())} }}"
    (folder / "host.cpp").write_text(f'{PRELUDE}\nextern "C" void k(const U* in, U* out, int n) {{ {loop} }}')
    flags = "-shared -fPIC -w -fwrapv -ffp-contract=off -frounding-math host.cpp -o host.so"
    subprocess.run(["g++", *flags.split()], cwd=folder, check=True)
    out = np.zeros((len(PAIRS), inputs.shape[1]), np.uint64)
    ctypes.CDLL(str(folder / "host.so")).k(inputs.ctypes, out.ctypes, inputs.shape[1])
    return out


def assert_rows_equal(names, ours, theirs, inputs):
    wrong = {
        name: [hex(value) for value in (*inputs[:, column], mine[column], other[column])]
        for name, mine, other in zip(names, ours, theirs, strict=True)
        for column in np.flatnonzero(mine != other)[:1]
    }
    assert not wrong


@pytest.mark.parametrize("architecture", ["sm_90", "sm_120"])
def test_c_expressions_give_the_hosts_bits(on_host, architecture):
    assert_rows_equal(PAIRS, evaluate(list(PAIRS), operands(), PRELUDE, architecture), on_host, operands())


HEADERS = (
    "".join(f"#include <cuda_{name}.h>\n" for name in ("fp16", "bf16", "fp8", "fp6", "fp4"))
    + PRELUDE
    + """
#define H(x) __ushort_as_half(x)
#define B(x) __ushort_as_bfloat16(x)
#define H2(x) __half2(H(x), H(x >> 16))
#define B2(x) __nv_bfloat162(B(x), B(x >> 16))
template <class Pair> INLINE U both(Pair x) { return bits(float(x.x)) << 32 | bits(float(x.y)); }
"""
)


def test_narrow_conversions_equal_nvidias_software():
    """For sm_80 the headers convert with integer code, and for sm_120a with one instruction."""
    expressions = [
        *(
            f"__nv_cvt_float2_to_fp8x2({{F(a), F(b)}}, __NV_SATFINITE, __NV_{kind})"
            for kind in ("E4M3", "E5M2")
        ),
        *(f"both(__half2(__nv_cvt_fp8x2_to_halfraw2(a, __NV_{kind})))" for kind in ("E4M3", "E5M2")),
        "__nv_cvt_float2_to_fp6x2({F(a), F(b)}, __NV_E3M2, cudaRoundNearest)",
        "both(__half2(__nv_cvt_fp6x2_to_halfraw2(a & 0x3F3F, __NV_E2M3)))",
        "__nv_cvt_halfraw2_to_fp8x2(H2(a), __NV_SATFINITE, __NV_E4M3)",
        "__nv_cvt_float2_to_fp4x2({F(a), F(b)}, __NV_E2M1, cudaRoundNearest)",
        "both(__half2(__nv_cvt_fp4x2_to_halfraw2(a, __NV_E2M1)))",
        *(
            f"__nv_cvt_float_to_e8m0(fabsf(F(a)), __NV_{saturation}, cudaRound{mode})"
            for saturation in ("SATFINITE", "NOSAT")
            for mode in ("Zero", "PosInf")
        ),
        "bits(float(__nv_bfloat16(__nv_cvt_e8m0_to_bf16raw(a))))",
        *(f"both({name}(B2(a), B2(b)))" for name in ("__hadd2", "__hsub2", "__hmul2", "__hlt2", "__hneu2")),
        "bits(float(__int2bfloat16_rz(a)))",
        "__bfloat162int_rn(B(a))",
        "__vmaxs2(a, b) + (U(__vminu2(a, b)) << 32)",
        "__vadd2(a, b) + (U(__vimax_s32_relu(a, b)) << 32)",
    ]
    inputs = operands()
    software, hardware = (evaluate(expressions, inputs, HEADERS, each) for each in ("sm_80", "sm_120a"))
    assert_rows_equal(expressions, hardware, software, inputs)


def test_every_float16_narrows_as_ml_dtypes_has_it():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].astype(np.float32)
    expressions = {
        "__nv_fp8_e4m3(F(a)).__x": np.clip(values, -448, 448).astype(ml_dtypes.float8_e4m3fn),
        "__nv_fp8_e5m2(F(a)).__x": np.clip(values, -57344, 57344).astype(ml_dtypes.float8_e5m2),
        "__nv_fp4_e2m1(F(a)).__x": values.astype(ml_dtypes.float4_e2m1fn),
        "__bfloat16_as_ushort(__float2bfloat16(F(a)))": values.astype(BF16),
        "__half_as_ushort(__float2half(F(a) * 0.75f))": (values * np.float32(0.75)).astype(np.float16),
    }
    inputs = np.tile(values.view(np.uint32).astype(np.uint64), (3, 1))
    expected = [each.view(f"u{each.itemsize}") for each in expressions.values()]
    assert_rows_equal(expressions, evaluate(list(expressions), inputs, HEADERS, "sm_120a"), expected, inputs)


@pytest.mark.parametrize(("name", "dtype"), [("H", np.float16), ("B", BF16)])
def test_sixteen_bit_arithmetic_equals_numpys(name, dtype):
    inputs = np.random.default_rng(1).integers(0, 2**16, (3, 8000), np.uint64)
    a, b, _ = inputs.astype(np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        results = {"__hadd": a + b, "__hsub": a - b, "__hmul": a * b, "__hmax_nan": np.maximum(a, b)}
        expected = [
            np.where(np.isnan(x), 1234, x.astype(np.float32).view(np.uint32)) for x in results.values()
        ]
    expressions = [f"bits(float({function}({name}(a), {name}(b))))" for function in results]
    assert_rows_equal(results, evaluate(expressions, inputs, HEADERS), expected, inputs)


# The fragments are written out from CUTLASS's layouts, with g = lane / 4 and u = lane % 4.
MMA = """
__global__ void k(const unsigned* a, const unsigned* b, %(total)s* c) {
  const int g = threadIdx.x / 4, u = threadIdx.x %% 4;
  a += 128 * blockIdx.x, b += 64 * blockIdx.x, c += 128 * blockIdx.x + 8 * g + 2 * u;
  asm("mma.sync.aligned.%(shape)s {%%0,%%1,%%2,%%3}, {%%4,%%5,%%6,%%7}, {%%8,%%9}, {%%0,%%1,%%2,%%3};"
      : "+%(kind)s"(c[0]), "+%(kind)s"(c[1]), "+%(kind)s"(c[64]), "+%(kind)s"(c[65])
      : "r"(a[8 * g + u]), "r"(a[8 * g + 64 + u]), "r"(a[8 * g + 4 + u]), "r"(a[8 * g + 68 + u]),
        "r"(b[8 * g + u]), "r"(b[8 * g + 4 + u]));
}"""


def test_integer_mma_equals_numpys_product():
    rng = np.random.default_rng(2)
    a, b = rng.integers(-128, 128, (3, 16, 32), np.int8), rng.integers(0, 256, (3, 8, 32), np.uint8)
    c = rng.integers(-999, 999, (3, 16, 8), np.int32)
    expected = a.astype(int) @ b.swapaxes(1, 2) + c
    run(MMA % {"total": "int", "kind": "r", "shape": "m16n8k32.row.col.s32.s8.u8.s32"}, a, b, c, grid=3)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize(("file", "kind", "dtype"), [("bf16", "bf16", BF16), ("fp16", "f16", np.float16)])
def test_mma_gives_every_h200_capture(data, file, kind, dtype):
    with np.load(data / f"tensor-core/h200_{file}.npz") as captures:
        left, right, start, expected = (captures[name] for name in "abcd")
    a, c, diagonal = np.zeros((625, 16, 16), dtype), np.zeros((625, 16, 8), np.float32), np.arange(8)
    a[:, ::2], c[:, 2 * diagonal, diagonal] = left.reshape(625, 8, 16), start.reshape(625, 8)
    source = MMA % {"total": "float", "kind": "f", "shape": f"m16n8k16.row.col.f32.{kind}.{kind}.f32"}
    run(source, a, right.astype(dtype), c, grid=625)
    assert_same_bits(c[:, 2 * diagonal, diagonal].ravel(), expected.ravel())


def tensor_core_operands(dtype):
    scale = 2.0**-62 if dtype is BF16 else 1  # so that sums, or inputs, are subnormal too
    a, b = ((spread(seed, (2, 24, 64), 14, block=4) * scale).astype(dtype) for seed in (3, 4))
    return a, b, spread(5, (2, 24, 24), 30) * np.float32(scale**2)


@pytest.mark.parametrize("backend", [quantize, compiled], ids=["numpy", "numba"])
@pytest.mark.parametrize(
    ("core", "dtype", "digest"),
    [
        (AMPERE, BF16, "d6621994f15c"),
        (AMPERE, np.float16, "de5e8d2d72f0"),
        (HOPPER, BF16, "6dd12d43f06d"),
        (HOPPER, np.float16, "0030f409e94e"),
    ],
)
def test_tensor_cores_equal_mma_sim(backend, core, dtype, digest):
    """The digests are of what the mmasim 2.1.1 package gives."""
    sums = backend.multiply_add(*tensor_core_operands(dtype), np.dtype(dtype), core)
    assert hashlib.sha256(sums.tobytes()).hexdigest()[:12] == digest
