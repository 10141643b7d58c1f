"""Verdicts and causes, on kernels written in numpy with ml_dtypes' conversions, which we did not write."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from fp4 import BF16

from hwbed import emu
from hwbed.emu.reference.tensor_core import HOPPER
from hwbed.methods.kernels import runs
from hwbed.methods.kernels.checking import check
from hwbed.methods.kernels.judging import judge
from hwbed.methods.kernels.plans import plans
from hwbed.methods.kernels.targets import Target
from hwbed.methods.kernels.task import MIXED, OPERATIONS, Subject, Task

F32, FP4, FP8 = np.float32, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], F32)
MIDPOINTS = (GRID[1:] + GRID[:-1]) / 2


def task_of(operation, format="nvfp4", dtype="float32", match="rounding", **keys):
    return Task(operation, emu.get_format(format), dtype, "any", match=match, is_described=True, **keys)


def verdict(task, kernel, **faults):
    with np.errstate(all="ignore"):
        return check(Subject("kernel", task, lambda case, _: kernel(case, **faults)), Target("python"))


def assert_caught(found, cause):
    assert found.result == "WRONG"
    assert cause in found.finding.split("Likely cause:")[1], found.finding


def same(x, *_):
    return x


def nearest(x):
    return np.clip(np.nan_to_num(x, nan=6), -6, 6).astype(FP4).view(np.uint8)


def with_sign(codes, x):
    return (codes | np.signbit(x) << 3).astype(np.uint8)


def ties_away(x):
    return with_sign(np.searchsorted(MIDPOINTS, abs(x), "right"), x)


def to_fp8(x):
    return np.minimum(x, 448).astype(FP8)


def packed(case, codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).reshape(case.expected["payload"].shape)


def quantizer(case, rcp=(np.reciprocal,) * 3, peak=same, scale=to_fp8, divisor=same, encode=nearest, **edits):
    """vLLM's order of operations."""
    x, divisor = (
        case.arrays["x"].astype(F32).reshape(case.sizes["m"], -1, 16),
        divisor(case.numbers["tensor_scale"]),
    )
    wanted = divisor * (peak(abs(x)).max(axis=-1) * rcp[0](F32(6)))
    stored = scale(wanted)
    used = edits.get("used", same)(stored.astype(F32), wanted)
    factor = np.where(used > 0, rcp[1](used * rcp[2](divisor)), 0)
    payload = packed(case, encode(x * factor[..., None]))
    made = {"payload": payload, "scales": stored.view(np.uint8)}
    return {name: edits.get(name, same)(array) for name, array in made.items()}


def off_by(ulps):
    def reciprocal(x):
        exact = 1 / x
        return np.where(np.frexp(x)[0] == 0.5, exact, np.nextafter(exact, F32(ulps * np.inf)))[()]

    return reciprocal


def from_row(row, value):
    return lambda array: np.where(np.arange(len(array))[:, None] >= row, np.uint8(value), array)


def truncated_fp8(x):
    rounded = to_fp8(x)
    return (rounded.view(np.uint8) - (rounded.astype(F32) > x)).view(FP8)


VLLM = task_of("quantize", "nvfp4-vllm")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_family_is_deep_and_tall_and_skip_drops_no_shape(operation):
    task = task_of(operation)
    planned = plans(task)
    families = {each.family for each in planned} - {MIXED}
    for family in families:
        own = [each.sizes for each in planned if family in (each.family, *each.mixture)]
        assert max(each["k"] for each in own) > 8192 and max(each["m"] for each in own) > 256
        for skip in ((family,), tuple(families - {"zeros"})):
            left = plans(replace(task, skip=skip))
            assert {str(each.sizes) for each in left} == {str(each.sizes) for each in planned}
            assert not {name for each in left for name in (each.family, *each.mixture)} & set(skip)


def test_vllms_order_is_matched_to_the_bit_and_named():
    found = verdict(task_of("quantize", "nvfp4-compressed-tensors", "bfloat16", "exact"), quantizer)
    assert found.result == "INEXACT" and "add `match: rounding`" in found.finding
    assert "`format: nvfp4-vllm`, it matches to the bit" in found.finding


def test_a_divisor_for_a_multiplier_gets_the_format_that_has_one():
    found = verdict(task_of("quantize", dtype="bfloat16", match="exact"), quantizer)
    assert_caught(found, "the tensor scale is inverted")
    assert "With `format: nvfp4-vllm`" in found.finding


@pytest.mark.parametrize("error", [-(2**-17), 2**-17])
def test_16_bit_values_hide_no_slight_error_of_the_block_scale(error):
    task = replace(VLLM, dtype="bfloat16", is_described=False)
    assert verdict(task, quantizer, scale=lambda x: to_fp8(x * F32(1 + error))).result == "WRONG"


def test_reciprocals_may_err_by_a_last_bit_either_way():
    cases = [runs.make_case(VLLM, plan, HOPPER, 0, index) for index, plan in enumerate(plans(VLLM)[:12])]
    moved = 0
    for ways, case in itertools.product(itertools.product((-1, 1), repeat=3), cases):
        with np.errstate(all="ignore"):
            got = quantizer(case, list(map(off_by, ways)))
        moved += judge(replace(VLLM, match="exact"), case, got).mismatches
        assert not judge(VLLM, case, got).mismatches
    assert moved > 1000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_library_is_within_rounding_of_the_others(dtype):
    """They differ in tiny scales, which spread values have."""
    task = task_of("quantize", dtype=dtype)
    for index, plan in enumerate(plans(task)[:12]):
        if plan.family in ("gaussian", "boundaries"):
            case = runs.make_case(task, plan, HOPPER, 0, index)
            for name in ("torchao", "modelopt", "compressed-tensors", "vllm", "transformer-engine"):
                q = emu.quantize(case.arrays["x"], f"nvfp4-{name}", backend="numpy")
                assert not judge(task, case, {"payload": q.payload, "scales": q.scales}).mismatches


QUANTIZER_FAULTS = {
    "rounded away from zero": {"encode": ties_away},
    "not rounded to the nearest code, but toward zero": {
        "encode": lambda x: with_sign(np.searchsorted(GRID, abs(x), "right") - 1, x)
    },
    "by more than float32's rounding": {"encode": lambda x: nearest(x * F32(1 + 2**-17))},
    "as in a narrower type": {"encode": lambda x: nearest(x.astype(np.float16).astype(F32))},
    "signs are wrong": {"encode": lambda x: nearest(abs(x))},
    "do not saturate": {"encode": lambda x: np.where(abs(x) > 7, 0, nearest(x)).astype(np.uint8)},
    "right codes, in another order": {"encode": lambda x: np.roll(nearest(x), 8, axis=-1)},
    "before it is rounded": {"used": lambda stored, wanted: np.where(stored > 0, np.minimum(wanted, 448), 0)},
    "too low, as when it is rounded down": {"scale": truncated_fp8},
    "becomes NaN": {"scale": lambda x: x.astype(FP8)},
    "zero or subnormal block scale": {"scale": lambda x: to_fp8(np.where(x < 2**-6, 0, x))},
    "about 0.5 times": {"scale": lambda x: to_fp8(x / 2)},
    "misses some of the block": {"peak": lambda x: x[..., :8]},
    "is inverted": {"divisor": np.reciprocal},
    "is left out": {"divisor": np.ones_like},
    "nibbles of each byte are swapped": {"payload": lambda bytes: bytes << 4 | bytes >> 4},
    "never written": {"payload": from_row(128, 0xFF)},
    "wrong places": {"payload": np.flipud, "scales": np.flipud},
    "Check their addresses": {"scales": lambda bytes: np.vstack([bytes[:512], bytes[512:][::-1]])},
    "Check their encoding": {"scales": lambda bytes: bytes | 0x80},
    "none that we know": {"payload": lambda bytes: bytes ^ 0x22},
}


@pytest.mark.parametrize("cause", QUANTIZER_FAULTS)
def test_a_quantizers_fault_is_beyond_rounding_and_gets_its_own_cause(cause):
    assert_caught(verdict(replace(VLLM, is_described=False), quantizer, **QUANTIZER_FAULTS[cause]), cause)


def test_other_roundings_of_elements_pass_only_where_they_are_stated():
    def stochastic(x):
        below = np.minimum(np.searchsorted(GRID, abs(x), "right") - 1, 6)
        chance = (abs(x) - GRID[below]) / np.diff(GRID)[below]
        return with_sign(below + (np.random.default_rng(0).random(x.shape) < chance), x)

    for encode, rounding, result in (
        (ties_away, "nearest", "ok"),
        (stochastic, "nearest", "WRONG"),
        (stochastic, "stochastic", "ok"),
        (lambda x: nearest(x * F32(1.3)), "stochastic", "WRONG"),
    ):
        task = replace(VLLM, element_rounding=rounding, is_described=False)
        assert verdict(task, quantizer, encode=encode).result == result


@pytest.mark.parametrize(("match", "shift"), [("exact", 0), ("rounding", 0), ("rounding", 2)])
def test_mxfp4s_scale_rule_is_named(match, shift):
    def rounding_up(case):
        x = case.arrays["x"].astype(float).reshape(case.sizes["m"], -1, 32)
        exponent = np.clip(np.ceil(np.log2(abs(x).max(axis=-1) / 6)) + shift, -127, 127)
        payload = packed(case, nearest(x / 2 ** exponent[..., None]))
        return {"payload": payload, "scales": (exponent + 127).astype(np.uint8)}

    found = verdict(task_of("quantize", "mxfp4", match=match), rounding_up)
    assert found.result == "WRONG" and ("`format: mxfp4-rceil`" in found.finding) == (shift == 0)


@pytest.mark.parametrize("format", ["mixfp4", "4over6", "if4"])
def test_either_candidate_may_win_a_near_tie_and_no_other(format):
    task = task_of("quantize", format)
    case = runs.make_case(task, plans(task)[10], HOPPER, 0, 10)
    assert case.family == "boundaries"

    def mismatches(x, format, match):
        q = emu.quantize(x, format, backend="numpy", tensor_scale=case.numbers["tensor_scale"])
        return judge(replace(task, match=match), case, {"payload": q.payload, "scales": q.scales}).mismatches

    nudged, first_alone = case.arrays["x"] * F32(1 + 2**-22), task.format.candidates[:1]
    assert mismatches(nudged, format, "exact") > 100 and not mismatches(nudged, format, "rounding")
    assert mismatches(case.arrays["x"], replace(task.format, candidates=first_alone), "rounding") > 100


def decoded(q, weight=lambda code, scale, g: code * scale * g, scales=same):
    codes = np.stack([q.payload & 15, q.payload >> 4], axis=-1).view(FP4).astype(F32)
    blocks = scales(q.scales.view(FP8).astype(F32))[..., None]
    return weight(codes.reshape(*q.scales.shape, 16), blocks, q.tensor_scale).reshape(q.shape)


def bf16(x):
    return np.asarray(x).astype(BF16).astype(F32)


def toward_zero(x):
    return (x.view(np.uint32) & 0xFFFF0000).view(F32)


def decoder(case, **faults):
    return {"out": decoded(case.operands[0], **faults).astype(case.expected["out"].dtype)}


def test_a_decoder_that_overflows_at_the_end_of_the_range_passes_with_a_warning():
    from_the_peak = {"weight": lambda code, scale, g: code * (scale * (g * F32(2688)) * F32(1 / 2688))}
    found = verdict(task_of("dequantize"), decoder, **from_the_peak)
    assert found.result == "ok" and "values in extremes are beyond rounding" in found.gaps
    assert verdict(task_of("dequantize", match="exact"), decoder, **from_the_peak).result == "INEXACT"


@pytest.mark.parametrize(
    ("output", "weight", "cause"),
    [
        ("bfloat16", lambda code, scale, g: code * bf16(scale * g), ""),
        ("float16", lambda code, scale, g: code * (scale * g).astype(np.float16), ""),
        ("float32", lambda code, scale, g: code * bf16(scale * g), "narrower type"),
        ("bfloat16", lambda code, scale, g: toward_zero(code * scale * g), "toward zero"),
        ("float32", lambda code, scale, g: code * scale * g * F32(1 + 2**-18), "times the right one"),
        ("float32", lambda code, scale, g: code * scale / g, "inverted"),
        ("float32", lambda code, scale, g: abs(code) * scale * g, "signs are wrong"),
        ("float32", lambda code, scale, g: code * scale * (scale >= 2**-6) * g, "read as zero"),
        ("float32", lambda code, scale, g: (code * scale * g)[:, ::-1], "wrong places"),
        (
            "float32",
            lambda code, scale, g: np.where(code == 3, F32(2.5), code) * scale * g,
            "only code 5 is",
        ),
    ],
)
def test_decoders(output, weight, cause):
    found = verdict(
        replace(task_of("dequantize", output_dtype=output), is_described=False), decoder, weight=weight
    )
    if cause:
        assert_caught(found, cause)
    else:
        assert found.result == "ok" and f"block scales rounded to {output}" in found.coverage


def product(case, x=same, sums=np.matmul, **faults):
    left = x(case.arrays["x"].astype(F32))
    return {"out": sums(left, decoded(case.operands[1], **faults).T).astype(case.expected["out"].dtype)}


def half_weights(code, scale, g):
    return bf16(code * scale * g)


def in_halves(a, b):
    parts = (a[:, i : i + 512] @ b[i : i + 512] for i in range(0, len(b), 512))
    return sum(bf16(part) for part in parts)


def stale_ring(scales):
    return np.hstack([scales[:, :512], scales[:, 512 - 32 : -32]]) if scales.shape[1] > 512 else scales


W4A16 = task_of("gemm-w4a16", dtype="bfloat16", output_dtype="bfloat16")


def test_weights_in_16_bits_pass_within_rounding_only():
    assert "its weights rounded to bfloat16" in verdict(W4A16, product, weight=half_weights).coverage
    found = verdict(replace(W4A16, match="exact"), product, weight=half_weights)
    assert found.result == "INEXACT" and "add `match: rounding`" in found.finding


PRODUCT_FAULTS = {
    "a ring or a buffer does not wrap": {"scales": stale_ring},
    "fails from k = 8,464": {"x": lambda x: x * (np.arange(x.shape[1]) != 8200)},
    "before row 256": {"x": lambda x: x[np.arange(len(x)) % 256]},
    "k is no multiple of 32": {"x": lambda x: x * (np.arange(x.shape[1]) < x.shape[1] // 32 * 32)},
    "narrower type": {"sums": in_halves},
    "toward zero": {"sums": lambda a, b: toward_zero(a @ b)},
    "applied twice": {"weight": lambda code, scale, g: code * scale * g * g},
    "none that we know": {"scales": lambda scales: np.roll(scales, 1, axis=0)},
}


@pytest.mark.parametrize("cause", PRODUCT_FAULTS)
def test_16_bit_weights_hide_no_fault_of_a_product(cause):
    assert_caught(verdict(W4A16, product, **{"weight": half_weights} | PRODUCT_FAULTS[cause]), cause)


def test_a_shape_that_is_asked_for_is_run():
    def wrong_at_one_size(case):
        return product(case, x=np.negative if case.sizes["k"] == 7168 else same)

    assert verdict(W4A16, wrong_at_one_size).result == "ok"
    found = verdict(replace(W4A16, shapes=({"m": 1, "n": 40, "k": 7168},)), wrong_at_one_size)
    assert found.result == "WRONG" and "m = 1, n = 40, k = 7168" in found.finding
