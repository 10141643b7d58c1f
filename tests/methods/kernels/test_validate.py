"""`hwbed validate` on the shipped kernels, the examples, and users' kernels and functions."""

import re
import shutil

import pytest
from checkout import ROOT
from cuda_runs import FILES

from hwbed import InputError
from hwbed.core.io.documents import read_yaml, yaml_text
from hwbed.emu.cuda.compiler import SOURCES
from hwbed.emu.cuda.kernels import program
from hwbed.emu.ptx.interpreter import Interpreter
from hwbed.methods.kernels import validate

EXAMPLES = ROOT / "examples/kernels"


def test_every_shipped_kernel_runs_with_no_mismatch(cli, monkeypatch, shapes_take_turns):
    launched, launch = set(), Interpreter.launch
    monkeypatch.setattr(Interpreter, "launch", lambda *given: launched.add(given[1].symbol) or launch(*given))
    done = cli("validate", "--backend", "ptx")
    assert done.status == 0, done.out
    assert len(re.findall(r"ptx +sm_90 +bit-exact +\d+ +[\d,]+ +0 +ok", done.out)) == 23
    assert len(re.findall(r"native.* ptx +sm_120 +bit-exact +\d+ +[\d,]+ +0 +ok", done.out)) == 3
    assert "No GPU ran" in done.out
    assert launched == {name for file in FILES for name in program(file, "sm_120").resources}


def test_the_examples(cli, shapes_take_turns):
    done = cli(
        "validate",
        "--backend",
        "ptx",
        *(EXAMPLES / f"{name}.yaml" for name in ("correct", "gemm", "function")),
    )
    assert done.status == 0 and re.search(r"gemm\.cu.*error bound", done.out)
    done = cli("validate", EXAMPLES / "faulty.yaml")
    assert done.status == 1 and "Likely cause: a tie is rounded away from zero" in done.out
    assert re.search(r"column +input +expected +got\n(.*\n)*.*<\n", done.out)


@pytest.fixture
def example(tmp_path, small_cases):
    """Validate an example with other keys, and with one edit to its source."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)

    def run(name, edit=("", ""), **changes):
        keys = read_yaml(tmp_path / f"{name}.yaml").data
        source = tmp_path / keys["source"]
        assert edit[0] in source.read_text()
        source.write_text(source.read_text().replace(*edit))
        (tmp_path / "mine.yaml").write_text(
            yaml_text({k: v for k, v in (keys | changes).items() if v is not None})
        )
        return validate(tmp_path / "mine.yaml", backend="ptx")

    return run


@pytest.mark.parametrize(
    ("name", "edit", "changes"),
    [
        (
            "faulty",
            ("magnitude >= midpoint", "magnitude > midpoint || (magnitude == midpoint && code % 2)"),
            {},
        ),
        ("faulty", ("", ""), {"skip": ["ties", "boundaries", "subnormals"]}),
        ("correct", ("", ""), {"architecture": "sm_80"}),
        ("correct", ("1 / *tensor_scale", "FACTOR"), {"options": "-DFACTOR=1/(*tensor_scale)"}),
        (
            "gemm",
            (
                "i < DEPTH; i += 16) {\n      __pipe",
                "i < DEPTH && first_row + lane % 16 < m; i += 16) {\n      __pipe",
            ),
            {"allow_unwritten_shared": True, "most": {"k": 128}},
        ),
        ("gemm", ("", ""), {"most": {"m": 4, "k": 512}, "architecture": "sm_89"}),
    ],
)
def test_right_kernels_pass(example, name, edit, changes):
    assert example(name, edit, **changes).findings == []


@pytest.mark.parametrize(
    ("name", "edit", "changes", "finding"),
    [
        ("correct", ("", ""), {"format": "nvfp4"}, "that of nvfp4-torchao"),
        ("correct", ("", ""), {"options": "--ftz=true", "skip": "spread"}, "flushed to zero"),
        (
            "correct",
            ("", ""),
            {"arguments": ["x", "1 / tensor_scale", "payload", "scales", "2 * blocks"]},
            "inverted",
        ),
        ("correct", ("", ""), {"grid": 1}, "never written"),
        ("correct", ("payload[half] =", "*(int*)(x + half) = 7, payload[half] ="), {}, "changes `x`"),
        ("correct", ("", ""), {"scale_layout": "swizzled"}, "laid out in rows"),
        ("correct", ("if (half >= halves) return;", ""), {}, "out-of-bounds access at correct.cu, line 12"),
        ("gemm", ("", ""), {"accumulate": "ordered", "most": {"k": 2048}}, "another order"),
        ("gemm", ("sums[i] * tensor_scale", "sums[i] * tensor_scale * 1.01f"), {"most": {"k": 64}}, "bound"),
        ("gemm", ("sums[i] * tensor_scale", "sums[i] * tensor_scale / 2"), {"most": {"k": 64}}, "0.5"),
        (
            "gemm",
            ("__float2half(sums[i] * tensor_scale)", "__half(sums[i] * 64) * __half(tensor_scale / 64)"),
            {"most": {"k": 64}},
            "overflows",
        ),
        ("gemm", ("", ""), {"multiples": None}, "out-of-bounds"),
        ("function", ("payload & 15, payload >> 4", "payload >> 4, payload & 15"), {}, "swapped"),
        ("function", ("", ""), {"format": "nvfp4-torchao"}, "order of its operations is that of nvfp4."),
        (
            "function",
            ("16)", "17)"),
            {},
            "ValueError: cannot reshape array of size 16 into shape (1,1,17) (function.py, line 9)",
        ),
        (
            "function",
            ("np.float32(scale)", "np.float64(scale)"),
            {},
            "should be float32[1, 16]; got float64[1, 16]",
        ),
        ("function", ("    return", "    _ ="), {}, "wrong result"),
        ("function", ("    return", "    raise SystemExit(0)\n    return"), {}, "SystemExit"),
    ],
)
def test_wrong_kernels_are_explained(example, name, edit, changes, finding):
    found = example(name, edit, **changes)
    assert not found.ok and finding in found.findings[0]


def test_approximate_instructions_bring_a_warning(example):
    assert "div.approx.ftz.f32" in example("correct", options="--use_fast_math").warnings[0]


def test_a_torch_function_with_swizzled_scales_from_another_library(tmp_path, small_cases):
    (tmp_path / "theirs.py").write_text(
        "from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize\n"
        "from torchao.prototype.mx_formats.utils import to_blocked\n"
        "def quantize(x, scale):\n"
        "    scales, payload = nvfp4_quantize(x, 16, x.new_tensor(0).float() + scale)\n"
        "    return payload, to_blocked(scales.view(len(x), -1))\n"
    )
    keys = "source: theirs.py\nentry: quantize\noperation: quantize\ndtype: bfloat16\ntensors: torch\n"
    for format, ok in (("nvfp4-torchao", True), ("nvfp4-modelopt", False)):
        (tmp_path / "theirs.yaml").write_text(f"{keys}scale_layout: swizzled\nformat: {format}")
        assert validate(tmp_path / "theirs.yaml").ok == ok


def test_a_shipped_source_can_be_described_like_any_other(tmp_path, small_cases):
    (tmp_path / "max.yaml").write_text(
        f"source: {SOURCES / 'max.cu'}\nentry: max_float16\noperation: max\ndtype: float16\n"
        "arguments: [x, values // 8, out]\ngrid: ceil(values / 16384)\nblock: 256\n"
    )
    assert "unwritten memory" in validate(tmp_path / "max.yaml", backend="ptx").findings[0]
    (tmp_path / "max.yaml").write_text((tmp_path / "max.yaml").read_text() + "zeroed: true")
    assert validate(tmp_path / "max.yaml", backend="ptx").ok


SWIZZLED = "if (half % 2 == 0) { const int r = half / 2 / c, b = half / 2 % c; scales[INDEX] = scale; }"


@pytest.mark.parametrize(("tiles", "ok"), [("(c + 3) / 4", True), ("1", False)])
def test_swizzled_scales_are_checked_beyond_the_first_tile(example, tmp_path, tiles, ok):
    source = tmp_path / "correct.cu"
    source.write_text(source.read_text().replace("int halves)", "int halves, int c)"))
    index = f"512 * (r / 128 * ({tiles}) + b / 4) + r % 32 * 16 + r % 128 / 32 * 4 + b % 4"
    edit = "if (half % 2 == 0) scales[half / 2] = scale;", SWIZZLED.replace("INDEX", index)
    arguments = ["x", "tensor_scale", "payload", "scales", "2 * blocks", "k / 16"]
    assert example("correct", edit, scale_layout="swizzled", zeroed=True, arguments=arguments).ok == ok
    if ok:
        assert (
            "pad the swizzled" in example("correct", scale_layout="swizzled", arguments=arguments).findings[0]
        )


def test_cooperative_groups_and_standard_headers(tmp_path):
    headers = "cuda.h cuda_runtime.h cstdint cmath limits type_traits cooperative_groups.h"
    (tmp_path / "max.cu").write_text(
        "".join(f"#include <{name}>\n" for name in headers.split())
        + """__global__ void largest(const float* x, uint n, int* out) {
          const auto warp = cooperative_groups::tiled_partition<32>(cooperative_groups::this_thread_block());
          float best = std::numeric_limits<std::remove_cv_t<const float>>::lowest();
          for (uint i = threadIdx.x; i < n; i += 1024) best = std::fmax(best, std::fabs(x[i]));
          for (int by = 16; by; by /= 2) best = fmaxf(best, warp.shfl_down(best, by));
          if (!warp.thread_rank()) atomicMax(out, __float_as_int(best)); }"""
    )
    keys = {"source": "max.cu", "entry": "largest", "operation": "max", "arguments": ["x", "values", "out"]}
    (tmp_path / "max.yaml").write_text(
        yaml_text(keys | {"grid": 1, "block": 1024, "zeroed": True, "skip": "peaks"})
    )
    assert validate(tmp_path / "max.yaml", backend="ptx").findings == []


def test_a_fault_is_placed_in_the_users_header_and_never_in_the_toolkits(tmp_path):
    (folder := tmp_path / "cuda-work/include").mkdir(parents=True)
    (folder / "read.cuh").write_text(
        "\n__device__ inline float read(const float* x) { return __ldg(x - 1); }"
    )
    (folder / "max.cu").write_text(
        '#include "read.cuh"\n__global__ void largest(const float* x, float* out) { *out = read(x); }'
    )
    keys = {"source": "max.cu", "entry": "largest", "operation": "max", "arguments": ["x", "out"]}
    (folder / "max.yaml").write_text(yaml_text(keys | {"grid": 1, "block": 1}))
    assert "read.cuh, line 2" in validate(folder / "max.yaml", backend="ptx").findings[0]


ARGUMENTS = ["x", "tensor_scale", "payload", "scales", "blocks"]


@pytest.mark.parametrize(
    ("name", "edit", "changes", "message"),
    [
        (
            "faulty",
            ("", ""),
            {"entry": "quantise"},
            "line 3: entry: faulty.cu has no kernel 'quantise'. Did you mean 'quantize'?",
        ),
        ("faulty", ("", ""), {"entry": "encode"}, "has no kernel 'encode'"),
        ("gemm", ("", ""), {"entry": "gemm"}, "template arguments"),
        ("faulty", ("code = 0;", "code = nought;"), {}, 'faulty.cu(7): error: identifier "nought"'),
        ("faulty", ("code = 0;", 'code = ZERO;\n#include "zero.h"'), {}, "zero.h"),
        ("faulty", ("", ""), {"options": "--fast"}, "--fast"),
        ("faulty", ("", ""), {"source": "gone.cu"}, "cannot read"),
        ("faulty", ("", ""), {"arguments": ARGUMENTS[:4]}, "quantize takes 5, and 4 are listed"),
        (
            "faulty",
            ("", ""),
            {"arguments": ARGUMENTS[::-1]},
            "`scales` is an array, and the kernel takes a float",
        ),
        (
            "faulty",
            ("", ""),
            {"arguments": ["x", "tensor_scale", "payload", "x", "blocks"]},
            "output `scales`",
        ),
        ("faulty", ("", ""), {"grid": "blocks / 128"}, "is 0.0078125 when m = 1, k = 16"),
        ("faulty", ("", ""), {"grid": "blocs"}, "Did you mean 'blocks'?"),
        ("faulty", ("", ""), {"grid": "x + 1"}, "x is an array"),
        ("faulty", ("", ""), {"grid": "open('f')"}, "cannot read `open('f')`"),
        ("faulty", ("", ""), {"grid": "1 / (m - 1)"}, "divides by zero"),
        ("faulty", ("", ""), {"grid": None}, "grid: a CUDA kernel needs this"),
        ("faulty", ("", ""), {"architecture": "sm_70"}, "unknown architecture"),
        ("faulty", ("", ""), {"accumulate": "exact"}, "quantize has no use for it"),
        ("faulty", ("", ""), {"multiples": {"n": 8}}, "quantize has no n"),
        ("faulty", ("", ""), {"most": {"k": 8}}, "no k is both a multiple of 16 and at most 8"),
        ("faulty", ("", ""), {"format_version": 2}, "Upgrade hwbed"),
        ("gemm", ("", ""), {"dtype": "float32"}, "bfloat16 or float16"),
        ("function", ("", ""), {"block": 32}, "the source is Python"),
        ("function", ("", ""), {"entry": "dequantise"}, "Did you mean 'dequantize'?"),
        (
            "function",
            ("import ml_dtypes", "import nothing"),
            {},
            "No module named 'nothing' (function.py, line 3)",
        ),
        (
            "function",
            ("", ""),
            {"skip": ["gaussian", "ties", "zeros", "spread", "subnormals", "extremes", "codes"]},
            "no case",
        ),
    ],
)
def test_bad_descriptions(example, name, edit, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        example(name, edit, **changes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "gpu"], "unknown backend"),
        (["--arch", "hopper"], "sm_90"),
        ([EXAMPLES / "correct.cu"], "give a YAML file"),
        (["gone.yaml"], "cannot read"),
    ],
)
def test_bad_commands(cli, arguments, message):
    done = cli("validate", *arguments)
    assert done.status == 2 and message in done.err
