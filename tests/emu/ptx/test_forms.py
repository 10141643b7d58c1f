"""Single instructions, run with no compiler, against NVIDIA's assembler, numpy and the ISA's own rules."""

from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from cuda_runs import run_ptx

from hwbed import InputError
from hwbed.emu.cuda.device import KernelFault

DECLARED = ".reg .pred x1_<8>;" + "".join(f".reg .b{bits} x{bits}_<8>;" for bits in (8, 16, 32, 64))


def floats(body, *columns):
    """Each column is a register of 32 or more threads. Return the registers afterwards."""
    registers = np.stack([np.asarray(each).view(np.uint32) for each in columns], axis=1)[None]
    caveats = run_ptx(body, registers).caveats
    return registers[0].T.copy(), caveats


def test_forms_give_what_the_assembler_folds_them_to():
    wrong = {}
    for line in Path(__file__).with_name("folded.txt").read_text().splitlines():
        if not line.startswith("#"):
            body, expected = line.split(" = ")
            registers = np.zeros((1, 1, 2), np.uint32)
            run_ptx(DECLARED + body, registers)
            if registers.view(np.uint64).item() != int(expected, 16):
                wrong[line] = hex(registers.view(np.uint64).item())
    assert not wrong


@pytest.mark.parametrize("name", ["add.rz", "sub", "mul.rp.ftz", "fma.rn", "fma.rm.ftz"])
def test_f32x2_is_two_float32_operations(name):
    given = np.random.default_rng(0).standard_normal((6, 64)) * 2.0 ** np.tile([0, -64, -127, 64], 16)
    count = 3 if "fma" in name else 2
    packed = "".join(f"mov.b64 q{i}, {{r{i}, r{i + 3}}};" for i in range(3))
    packed += f"{name}.f32x2 q0, {', '.join(f'q{i}' for i in range(count))}; mov.b64 {{r0, r3}}, q0;"
    single = "".join(f"{name}.f32 r{j}, {', '.join(f'r{i + j}' for i in range(count))};" for j in (0, 3))
    ours, scalar = (
        floats(f".reg .b64 q<3>; {each}", *given.astype(np.float32))[0] for each in (packed, single)
    )
    np.testing.assert_array_equal(ours, scalar)


@pytest.mark.parametrize(("type", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_mixed_fma_rounds_once(type, dtype):
    rng = np.random.default_rng(1)
    pairs = (rng.standard_normal((64, 2)) * 2.0 ** rng.integers(-20, 9, (64, 2))).astype(dtype)
    c = (rng.standard_normal(64) * 2.0 ** rng.integers(-30, 9, 64)).astype(np.float32)
    body = f".reg .b16 x, y; mov.b32 {{x, y}}, r0; sub.f32.{type} r0, x, r1; fma.rz.f32.{type} r1, x, y, r1;"
    differences, sums = floats(body, pairs.ravel(), c)[0].view(np.float32)
    np.testing.assert_array_equal(differences, pairs[:, 0].astype(np.float32) - c)
    for (x, y), z, found in zip(pairs.astype(float).tolist(), c.tolist(), np.abs(sums), strict=True):
        assert (
            float(found) <= abs(Fraction(x) * Fraction(y) + Fraction(z)) < float(np.nextafter(found, np.inf))
        )


@pytest.mark.parametrize(
    ("form", "first", "second"),
    [("max", 0.0, 3), ("min", -7, -2), ("max.abs", 7, 3), ("min.abs", 0.0, 2), ("max.NaN", 0.0, np.nan)],
)
def test_redux_of_floats(form, first, second):
    values = np.concatenate([np.resize(x, 32) for x in ([-0.0, -7, 0.0], [np.nan, 3, -2], [np.nan])])
    found = floats(f"redux.sync.{form}.f32 r0, r0, -1;", values.astype(np.float32))[0][0]
    expected = np.repeat([first, second, np.nan], 32).astype(np.float32)
    np.testing.assert_array_equal(found, np.where(np.isnan(expected), 0x7FFFFFFF, expected.view(np.uint32)))


def test_stochastic_rounding_is_unbiased_and_puts_the_first_value_on_top():
    values = np.array([0.125, -2.5, 4.5, 99], np.float32)
    body = ".reg .b16 h; cvt.rs.satfinite.e2m1x4.f32 h, {r1, r2, r3, r4}, r0; cvt.u32.u16 r0, h;"
    (codes, *_), caveats = floats(
        body, np.arange(256, dtype=np.uint32) * 0x01010101, *values[:, None].repeat(256, 1)
    )
    found = (
        (codes >> np.array([[12], [8], [4], [0]]) & 15)
        .astype(np.uint8)
        .view(ml_dtypes.float4_e2m1fn)
        .astype(float)
    )
    assert found.mean(axis=1).tolist() == [0.125, -2.5, 4.5, 6]
    assert [set(row) for row in found] == [{0, 0.5}, {-2, -3}, {4, 6}, {6}] and "cvt.rs" in str(caveats)


def test_stochastic_rounding_to_bfloat16_adds_the_random_bits_to_the_lost_ones():
    rng = np.random.default_rng(2)
    (a, b), bits = (
        rng.standard_normal((2, 64), np.float32).view(np.uint32),
        rng.integers(0, 2**32, 64, np.uint32),
    )
    found = floats("cvt.rs.bf16x2.f32 r0, r0, r1, r2;", a, b, bits)[0][0]
    np.testing.assert_array_equal(found, a + (bits >> 16) & 0xFFFF0000 | b + (bits & 0xFFFF) >> 16)


def test_match_finds_the_lanes_with_equal_values():
    found = floats(
        "match.any.sync.b32 r1, r0, -1; match.all.sync.b32 r0, r0, -1;",
        *[np.uint32([1, 2] * 16 + [3] * 32)] * 2,
    )[0]
    assert found.tolist() == [[0] * 32 + [2**32 - 1] * 32, [0x55555555, 0xAAAAAAAA] * 16 + [2**32 - 1] * 32]


@pytest.mark.parametrize(
    "instruction",
    [
        "add.rz.f64 x64_0, x64_1, x64_2",
        "add.sat.u8x4 r0, r0, r0",
        "fma.rn.oob.f16 x16_0, x16_0, x16_0, x16_0",
        "lop3.or.b32 r0|x1_0, r0, r0, r0, 1, x1_1",
        "cvt.rn.satfinite.s2f6x2.f32 x16_0, r0, r0",
        "cvt.rn.scaled::n2::ue8m0.bf16x2.e2m1x2 r0, x8_0, x16_0",
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {x64_0, x64_1}, {x64_2}, {x64_3}, {x64_0, x64_1}",
        "mma.sp.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {r0, r0}, {r0, r0}, {r0, r0}, {r0, r0}, r0, 0",
        "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {r0, r0}, {r0}, {r0}, {r0, r0}",
        "stmatrix.sync.aligned.m16n8.x1.trans.shared.b8 [r0], {r0}",
        "ldmatrix.sync.aligned.m8n16.x1.shared.b8x16.b4x16_p64 {r0}, [r0]",
        "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [r0], [own, {r0}], [r0]",
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [own], [r0], 16",
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [r0], r0, [r0]",
        "wgmma.fence.sync.aligned",
        "ld.global.b128 r0, [own]",
        "selp.b32 r0, r0",
        "bra r0",
    ],
)
def test_a_form_that_cannot_be_run_is_refused_by_name(instruction):
    with pytest.raises(InputError, match=f"lacks `{instruction.split()[0]}`"):
        run_ptx(f"{DECLARED} {instruction};", np.zeros((1, 32, 1), np.uint32))


def test_only_tritons_own_shared_memory_may_be_read_unwritten():
    body, registers = ".shared .b32 NAME[1]; ld.shared.b32 r0, [NAME];", np.zeros((1, 32, 1), np.uint32)
    run_ptx(body.replace("NAME", "global_smem"), registers)
    assert np.isnan(registers.view(np.float32)).all()
    with pytest.raises(KernelFault, match="read of unwritten memory"):
        run_ptx(body, registers)
