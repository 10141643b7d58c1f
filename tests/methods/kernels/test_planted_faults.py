"""Each test edits one line of the shipped CUDA sources, and validation must catch it and name it."""

import re

import pytest

from hwbed.emu.cuda import kernels
from hwbed.emu.cuda.compiler import SOURCES
from hwbed.methods.kernels.checking import check
from hwbed.methods.kernels.shipped import shipped
from hwbed.methods.kernels.targets import Target

QUANTIZE, W4A4, W4A16 = "quantize mixfp4 float32", "gemm-w4a4 mixfp4 ordered", "gemm-w4a16 mixfp4 bfloat16"
NATIVE, DEQUANTIZE = "gemm-w4a4 nvfp4×mixfp4 native", "dequantize mixfp4"
SWIZZLED = "quantize nvfp4 bfloat16 swizzled"
SYMBOLS = {W4A4: "gemm_w4a4_ordered", W4A16: r"gemm_w4a16_bfloat16_\d+", NATIVE: "gemm_native_2"}
FAULTS = {
    "a tie rounded away": (
        QUANTIZE,
        "encode.cuh",
        "large, fabsf(value)));",
        "large, fabsf(value) * 0x1.000002p0f));",
        "rounded away from zero",
    ),
    "swapped nibbles": (
        QUANTIZE,
        "quantize.cu",
        "payload[done] = {",
        "Encoded other = block; for (u32& n : other.nibbles) n = n << 4 & 0xF0F0F0F0 | n >> 4 & 0x0F0F0F0F;"
        "payload[done] = {other.nibbles[0], other.nibbles[1]}; if (false) payload[done] = {",
        "nibbles of each byte are swapped",
    ),
    "a dropped type bit": (
        QUANTIZE,
        "quantize.cu",
        "block.scale_byte",
        "block.scale_byte & 0x7F",
        "type bit",
    ),
    "an ignored type bit": (W4A16, "common.cuh", "scale_byte >= 0x80", "false", "type bit"),
    "errors summed in turn": (
        QUANTIZE,
        "encode.cuh",
        "(errors[2] + errors[3])",
        "errors[2] + errors[3]",
        "summed in another order",
    ),
    "a close call left to the estimate": (
        QUANTIZE,
        "encode.cuh",
        "0x1p-18f * peak",
        "0 * peak",
        "boundaries",
    ),
    "a tie between types": (
        QUANTIZE,
        "encode.cuh",
        "floats.error() < ",
        "floats.error() <= ",
        "tie goes the other way",
    ),
    "a reciprocal": (
        QUANTIZE,
        "encode.cuh",
        "fmaf(-fmaf(first, divisor, -x), nearest, first)",
        "first",
        "boundaries",
    ),
    "no saturation": (QUANTIZE, "encode.cuh", " && peak <= 2750 / SHRINK", "", "given-scale"),
    "a tensor scale with no floor": (
        QUANTIZE,
        "quantize.cu",
        "0x1p-126f",
        "0",
        "subnormals*wrong tensor scale",
    ),
    "a row's end missed": (SWIZZLED, "quantize.cu", "column >= columns", "column > columns", "mismatches"),
    "a wrong rest of seven": (
        NATIVE,
        "gemm_native.cu",
        "codes << 1 & codes << 2 & 0x44444444 | ",
        "",
        "mismatches",
    ),
    "rests for every block": (NATIVE, "gemm_native.cu", " & pick_bytes(scales, 0, 0xBA98)", "", "mismatches"),
    "blocks summed backwards": (
        W4A4,
        "gemm_w4a4.cu",
        "int block = 0; block < DEPTH; ++block",
        "int block = DEPTH - 1; block >= 0; --block",
        "sum is in another order",
    ),
    "parts summed in turn": (
        W4A16,
        "gemm_w4a16.cu",
        "(partial[2][r][c] + partial[3][r][c])",
        "partial[2][r][c] + partial[3][r][c]",
        "sum is in another order",
    ),
    "flushed inputs": (
        QUANTIZE,
        "common.cuh",
        "{ return __uint_as_float(word); }",
        '{ float x; asm("mul.ftz.f32 %0, %1, 1.0;" : "=f"(x) : "f"(__uint_as_float(word))); return x; }',
        "flushed to zero",
    ),
    "flushed outputs": (
        DEQUANTIZE,
        "dequantize.cu",
        "const float value = Float16::widen(pair, index) * tensor_scale;",
        "float value = Float16::widen(pair, index);"
        'asm("mul.ftz.f32 %0, %0, %1;" : "+f"(value) : "f"(tensor_scale));',
        "flushed to zero",
    ),
    "an unguarded tail": (
        QUANTIZE,
        "quantize.cu",
        "i >= unfetched",
        "false",
        "out-of-bounds access*HERE*of `x`",
    ),
    "an unguarded store": (
        W4A4,
        "tiles.cuh",
        "if (column + 1 < n) out.put",
        "out.put",
        "out-of-bounds access*of `out`",
    ),
    "a forgotten tail": (
        DEQUANTIZE,
        "dequantize.cu",
        "quarter >= 4 * count",
        "quarter >= count / 2 * 8",
        "never written",
    ),
    "a misaligned row": (
        W4A4,
        "gemm_w4a4.cu",
        "if (blocks % 2 == 0) {",
        "if (block + 1 < blocks) {",
        "misaligned access",
    ),
    "no barrier after writing": (
        W4A4,
        "gemm_w4a4.cu",
        "__syncthreads();  // The tiles are whole.",
        "",
        "race*writes at",
    ),
    "no barrier after reading": (
        W4A4,
        "gemm_w4a4.cu",
        "__syncthreads();  // The tiles are free.",
        "",
        "race*reads at",
    ),
    "no __syncwarp": (QUANTIZE, "quantize.cu", "__syncwarp();", "", "race*copies to"),
    "too short a wait": (W4A16, "gemm_w4a16.cu", "<STAGES - 2>", "<STAGES - 1>", "no cp.async wait"),
    "a barrier in a branch": (
        W4A4,
        "gemm_w4a4.cu",
        "__syncthreads();  // The tiles are free.",
        "if (warp_row()) __syncthreads();",
        "divergent barrier at HERE",
    ),
    "a wrong fragment of A": (
        W4A16,
        "gemm_w4a16.cu",
        "{above.x, below.x, above.y, below.y}",
        "{above.x, above.y, below.x, below.y}",
        "fragment",
    ),
    "a wrong fragment of the result": (W4A4, "gemm_w4a4.cu", "add(term.y)", "add(term.z)", "fragment"),
    "a word left out": ("max float32", "max.cu", "v.y, v.z, v.w}", "v.y, v.w}", "peaks"),
    "a warp left out": (
        "max float32",
        "max.cu",
        "/ 32] = best;",
        "/ 32] = threadIdx.x == 96 ? 0 : best;",
        "peaks",
    ),
    "half of each pair left out": ("max bfloat16", "max.cu", "Type::BYTES == 2", "false", "left out"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path, monkeypatch):
    # Only the PTX is run, so the assembler need not work hard.
    monkeypatch.setattr(kernels, "_OPTIONS", (*kernels._OPTIONS, "--ptxas-options=-O0"))
    kernel, file, old, new, finding = FAULTS[fault]
    before, after = (SOURCES / file).read_text().split(old)
    # The other formats and types would only take time to compile.
    others = rf"(?m)^KERNEL\((?!{SYMBOLS.get(kernel, kernel.replace(' ', '_'))},).*"
    for source in SOURCES.glob("*.cu*"):
        text = before + new + after if source.name == file else source.read_text()
        (tmp_path / source.name).write_text(re.sub(others, "", text))
    subject = next(each for each in shipped(tmp_path) if each.name == kernel)
    verdict = check(subject, Target("ptx", subject.architecture or "sm_90"))
    line = before.count("\n") + 1
    pattern = ".*".join(map(re.escape, finding.replace("HERE", f"{file}, line {line}").split("*")))
    assert verdict.result != "ok"
    assert re.search(pattern, verdict.finding), verdict.finding
