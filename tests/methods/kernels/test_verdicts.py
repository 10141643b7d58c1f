"""What `hwbed validate` says of small CUDA kernels: deep faults, limits, unreached lines, our own faults."""

import re

import pytest

from hwbed import InputError
from hwbed.core.io.documents import yaml_text
from hwbed.emu.ptx.interpreter import Interpreter
from hwbed.methods.kernels import user_kernels, validate
from hwbed.methods.kernels.cases import make_case
from hwbed.methods.kernels.description import read_description
from hwbed.methods.kernels.plans import plans

HEADERS = "#include <cstdint>\n#include <cuda_fp4.h>\n#include <cuda_fp8.h>\n"
DECODER = """__global__ void run(__nv_fp4x2_e2m1* in, __nv_fp8_e4m3* scales, float g, float2* out, int k) {
  const int pair = blockIdx.x * blockDim.x + threadIdx.x, at = blockIdx.y * (k / 2) + pair;
  if (pair >= k / 2) return;
  const float2 codes = float2(in[at]);
  const float scale = float(scales[blockIdx.y * (k / 16) + pair / 8 % RING]);
  out[at] = {codes.x * scale * g, codes.y * scale * g};
  if (k == 7168)
    out[at].x = 1;
}"""
DECODES = {
    "operation": "dequantize",
    "arguments": ["payload", "scales", "tensor_scale", "out", "k"],
    "grid": ["ceil(k / 64)", "m"],
    "block": 32,
    "options": "-DRING=9999",
}
# MXFP4 on FP8 tensor cores: each scale is folded into its elements, and one chain runs through K.
FP8_PRODUCT = """__device__ uint32_t four(const uint8_t* payload, const uint8_t* scales, int at) {
  const float scale = __uint_as_float(scales[at / 32] << 23), grid[] = {0, .5, 1, 1.5, 2, 3, 4, 6};
  const uint32_t codes = reinterpret_cast<const uint16_t*>(payload)[at / 4];
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= (__nv_fp8_e5m2(grid[codes >> 4 * i & 7] * scale).__x | (codes >> 4 * i & 8) << 4) << 8 * i;
  return word;
}
__global__ void run(uint8_t* a, uint8_t* sa, uint8_t* b, uint8_t* sb, float* out, int n, int k) {
  const int t = threadIdx.x % 4, row = 16 * blockIdx.y + threadIdx.x / 4, column = 8 * blockIdx.x;
  float d[4] = {};
  for (int i = 4 * t; i < k; i += 32) {
    const int p = row * k + i, q = (column + threadIdx.x / 4) * k + i;
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e5m2.e5m2.f32 "
        "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(four(a, sa, p)), "r"(four(a, sa, p + 8 * k)), "r"(four(a, sa, p + 16)),
          "r"(four(a, sa, p + 8 * k + 16)), "r"(four(b, sb, q)), "r"(four(b, sb, q + 16)));
  }
  for (int i = 0; i < 4; ++i) out[(row + i / 2 * 8) * n + column + 2 * t + i % 2] = d[i] * FACTOR;
}"""
MULTIPLIES = {
    "operation": "gemm-w4a4",
    "format": "mxfp4",
    "architecture": "sm_89",
    "arguments": ["a_payload", "a_scales", "b_payload", "b_scales", "out", "n", "k"],
    "multiples": {"m": 16, "n": 8},
    "most": {"m": 32, "n": 32, "k": 640},
    "skip": ["codes", "spread", "subnormals", "ties"],  # Their scales are beyond E5M2.
    "grid": ["n / 8", "m / 16"],
    "block": 32,
}


@pytest.fixture
def described(tmp_path):
    def write(source=DECODER, keys=DECODES, **changes):
        (tmp_path / "mine.cu").write_text(HEADERS + source)
        common = {"source": "mine.cu", "entry": "run", "format": "nvfp4", "architecture": "sm_120a"}
        (tmp_path / "mine.yaml").write_text(yaml_text(common | keys | changes))
        return tmp_path / "mine.yaml"

    return write


def test_a_line_that_no_case_reaches_is_reported_and_a_shape_reaches_it(described, cli):
    done = cli("validate", "--backend", "ptx", described())
    printed = " ".join(done.out.split())
    assert done.status == 0 and "passes up to m = 1,157, k = 28,688" in printed
    assert "No case reached these lines of mine.cu: 11." in printed
    assert not validate(described(shapes=[{"m": 1, "k": 7168}]), backend="ptx").ok


def test_a_ring_that_is_too_short_is_caught_in_whatever_family_is_left(described):
    skip = ["gaussian", "ties", "zeros", "spread", "subnormals", "extremes"]
    found = validate(described(options="-DRING=512", skip=skip), backend="ptx")
    assert "codes, m = 2, k = 8464: row 0, column 8" in found.findings[0]
    assert validate(described(options="-DRING=512", most={"k": 8192}), backend="ptx").ok


def test_a_large_case_that_cannot_be_launched_is_made_smaller_unless_it_was_asked_for(described):
    wide = {"grid": [8, "m"], "block": "k / 16"}
    found = validate(described(**wide), backend="ptx")
    assert found.ok and "k = 28688 cannot be run" in found.warnings[0] and "k = 14,336" in found.coverage[0]
    found = validate(described(**wide, shapes={"m": 1, "k": 32768}), backend="ptx")
    assert "impossible launch" in found.findings[0] and "It ran up to k = 14,336" in found.findings[0]


def test_fp8_tensor_cores_short_sums_are_within_rounding(described):
    found = validate(described(FP8_PRODUCT, MULTIPLIES, options="-DFACTOR=1"), backend="ptx")
    assert "right within rounding, with FP8 tensor cores' 13-bit sums" in found.findings[0]
    wrong = described(FP8_PRODUCT, MULTIPLIES, options="-DFACTOR=1.0001f", match="rounding")
    assert not validate(wrong, backend="ptx").ok


def test_a_fault_of_ours_has_its_own_status_and_no_traceback(described, cli, monkeypatch):
    monkeypatch.setattr(Interpreter, "launch", lambda *_: {}["f32x2"])
    done = cli("validate", "--backend", "ptx", described())
    assert done.status == 3 and "Traceback" not in done.err
    assert re.search(r"hwbed itself failed, with KeyError: 'f32x2'.*run in mine.cu.*no verdict", done.err)
    done = cli("run", "kernels", "--jobs", 1, "--set", "shipped=[]", "--set", f"kernels=[{described()}]")
    assert done.status == 3 and "Traceback" not in done.err + done.out


def test_a_max_that_loses_any_one_thread_block_is_wrong(described, small_cases):
    source = """__global__ void run(const float4* x, int values, unsigned* out) {
      const int at = blockIdx.x * 32 + threadIdx.x;
      const float4 v = 4 * at < values && blockIdx.x != 37 ? x[at] : float4{};
      const float own = fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
      const unsigned best = __reduce_max_sync(~0u, __float_as_uint(own));
      if (threadIdx.x == 0) atomicMax(out, best); }"""
    keys = {"operation": "max", "arguments": ["x", "values", "out"], "grid": "ceil(values / 128)"}
    path = described(source, keys | {"block": 32, "zeroed": True})
    assert "It has mismatches in: peaks" in validate(path, backend="ptx").findings[0]
    task = user_kernels.described(*read_description(path)).task
    peaks = [(index, plan) for index, plan in enumerate(plans(task)) if plan.sizes == {"m": 5, "k": 4112}]
    places = [abs(make_case(task, plan, None, 7, index).arrays["x"]).argmax() for index, plan in peaks]
    assert {place // 128 for place in places} >= set(range(160))
    assert len({place % 128 for place in places}) >= 127


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"match": "round"}, "Did you mean 'rounding'?"),
        ({"shapes": [{"m": 1}]}, "shapes.0: a shape of dequantize has m, k"),
        ({"shapes": [{"m": 1, "k": 24}]}, "shapes.0.k: 24 is no multiple of 16"),
        ({"shapes": [{"m": 9, "k": 16}], "most": {"m": 8}}, "9 is beyond `most`"),
        ({"shapes": [{"m": 65536, "k": 65536}]}, "the limit is 67,108,864"),
        ({"shapes": [{"m": 0, "k": 16}]}, "shapes.0.m"),
        ({"operation": "quantize", "element_rounding": "nearest"}, "needs `match: rounding`"),
    ],
)
def test_keys_that_cannot_be_met(described, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        validate(described(**changes), backend="ptx")
