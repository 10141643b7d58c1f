"""Each test edits one line of the shipped CUDA sources, and validation must catch it and name it."""

import re
import shutil

import pytest

from hwbed.emu.cuda.compiler import SOURCES
from hwbed.methods.kernels.checking import check
from hwbed.methods.kernels.shipped import shipped
from hwbed.methods.kernels.targets import Target

QUANTIZE, W4A4, W4A16 = "quantize mixfp4 float32", "gemm-w4a4 mixfp4 ordered", "gemm-w4a16 mixfp4 bfloat16"
FAULTS = {
    "a tie rounded away": (
        QUANTIZE,
        "quantize.cu",
        "unrounded + 0x1p23f;",
        "roundf(unrounded) + 0x1p23f;",
        "rounded away from zero",
    ),
    "swapped nibbles": (
        QUANTIZE,
        "quantize.cu",
        "signs[1] & 0x88888888;",
        "signs[1] & 0x88888888; for (u32& n : block.nibbles) n = n << 4 & 0xF0F0F0F0 | n >> 4 & 0x0F0F0F0F;",
        "nibbles of each byte are swapped",
    ),
    "a dropped type bit": (QUANTIZE, "quantize.cu", "(INTEGERS ? 0x80 : 0)", "0", "type bit"),
    "an ignored type bit": (W4A16, "common.cuh", "scale_byte >= 0x80", "false", "type bit"),
    "errors summed in turn": (
        QUANTIZE,
        "quantize.cu",
        "errors[2 * i] + errors[2 * i + 1]",
        "errors[i ? 15 + i : 0] + errors[i + 1]",
        "summed in another order",
    ),
    "a tie between types": (
        QUANTIZE,
        "quantize.cu",
        "floats.error < ",
        "floats.error <= ",
        "tie goes the other way",
    ),
    "a reciprocal": (
        QUANTIZE,
        "quantize.cu",
        "fmaf(fmaf(-first, value, x), reciprocal, first)",
        "first",
        "boundaries",
    ),
    "no saturation": (QUANTIZE, "quantize.cu", "fminf(wanted, 448)", "wanted", "given-scale"),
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
        "dequantize nvfp4",
        "dequantize.cu",
        "return fmaxf(fminf(Float16::widen(pair, index) * tensor_scale,",
        'asm("mul.ftz.f32 %0, %1, %0;" : "+f"(tensor_scale) : "f"(Float16::widen(pair, index)));'
        "return fmaxf(fminf(tensor_scale,",
        "flushed to zero",
    ),
    "an unguarded tail": (
        QUANTIZE,
        "quantize.cu",
        "if (i < left) copy",
        "copy",
        "out-of-bounds access*HERE*of `x`",
    ),
    "an unguarded store": (
        W4A4,
        "gemm_w4a4.cu",
        "if (column + 1 < n) to[1]",
        "to[1]",
        "out-of-bounds access at HERE",
    ),
    "a forgotten tail": (
        "dequantize nvfp4",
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
        "if (warp) __syncthreads();",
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
def test_a_planted_fault_is_caught(fault, tmp_path):
    kernel, file, old, new, finding = FAULTS[fault]
    for source in SOURCES.glob("*.cu*"):
        shutil.copy(source, tmp_path)
    before, after = (SOURCES / file).read_text().split(old)
    # The file's other formats and types would only take time to compile.
    others = rf"\nKERNEL\((?!\w*_{kernel.split()[-1]})\w+,.*|\nKERNEL\(\w*nvfp4.*"
    (tmp_path / file).write_text(before + new + re.sub(others, "", after))
    subject = next(each for each in shipped(tmp_path) if each.name == kernel)
    verdict = check(subject, Target("ptx", "sm_90"))
    line = before.count("\n") + 1
    pattern = ".*".join(map(re.escape, finding.replace("HERE", f"{file}, line {line}").split("*")))
    assert verdict.result != "ok"
    assert re.search(pattern, verdict.finding), verdict.finding
