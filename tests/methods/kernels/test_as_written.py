"""Kernels in the forms that their authors give them: PTX, Triton, structs, and layouts of their own."""

import re
import shutil
import sys

import pytest
import stand_in_gpu
from checkout import ROOT

from hwbed import InputError
from hwbed.core.io.documents import read_yaml, yaml_text
from hwbed.core.settings import Sources
from hwbed.emu.cuda.compiler import compile_source
from hwbed.methods.kernels import validate
from hwbed.methods.kernels.description import read_description

EXAMPLES = ROOT / "examples/kernels"
LARGEST = """
__device__ float largest(const float* x, int count) {
  float best = 0;
  for (int i = 0; i < count; ++i) best = fmaxf(best, fabsf(x[i]));
  return best;
}
"""
MAX = {"source": "a.cu", "entry": "k", "operation": "max", "grid": 1, "block": 1, "skip": "peaks"}


@pytest.fixture
def check(tmp_path):
    def run(files, backend="ptx", **keys):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        (tmp_path / "a.yaml").write_text(yaml_text({"most": {"m": 2, "k": 32}} | keys))
        return validate(tmp_path / "a.yaml", backend=backend)

    return run


JOB = LARGEST + """
struct Shape { short rows; long long columns; };
struct Job { bool negates; Shape shape; const float* __restrict__ x; alignas(32) float factors[2]; EXTRA };
__global__ void k(const __grid_constant__ Job j, float* out) {
  *out = largest(j.x, j.shape.rows * j.shape.columns) * j.factors[0] * j.factors[1] * (j.negates ? -1 : 1);
}"""  # fmt: skip
NAMED = {"x": "x", "shape.columns": "k", "shape.rows": "m", "factors[0]": 1, "factors[1]": 1}


def test_a_struct_takes_its_fields_in_order_or_by_name(check):
    files, plain = {"a.cu": JOB}, MAX | {"options": "-DEXTRA="}
    assert check(files, **plain, arguments=[True, "m", "k", "x", 1, -1, "out"]).ok
    assert not check(files, **plain, arguments=[False, "m", "k", "x", 1, -1, "out"]).ok
    assert check(files, **MAX, options="-DEXTRA=__device__ Job(int);", arguments=[NAMED, "out"]).ok


@pytest.mark.parametrize(
    ("extra", "arguments", "message"),
    [
        ("", ["x", "out"], "k takes 7, counting each field of a struct, and 2 are listed"),
        ("", [0, "m", "k", "m", 1, 1, "out"], "arguments.3: `m` is 1"),
        ("__device__ Job(int, int);", ["x", "out"], "Give its fields by name"),
        ("int a : 3, b : 3;", ["x", "out"], "Give its fields by name"),
        ("", [{"shape": "m"}, "out"], "`shape` is no number or pointer"),
        ("", [{"y": "x"}, "out"], 'has no member "y"'),
        ("", [{"x);": "x"}, "out"], "is no field's name"),
    ],
)
def test_bad_structs(check, extra, arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check({"a.cu": JOB}, **MAX, options=f"-DEXTRA={extra}", arguments=arguments)


def test_sizes_as_template_arguments_and_headers_beside_the_description(check):
    files = {
        "include/largest.cuh": f"#pragma once\n#include <ATen/ATen.h>\n{LARGEST}at::Tensor host();",
        "a.cu": "#include <largest.cuh>\n#include <largest.cuh>\n"
        "namespace n { template <int K> __global__ void k(float* x, float* out) "
        "{ *out = largest(x, M * K); } }",
    }
    keys = MAX | {"entry": "n::k<{k}>", "options": "-DM={m}", "include": "include", "arguments": ["x", "out"]}
    assert check(files, **keys).ok
    found = check(files, **keys | {"entry": "n::k<{k + 1}>"})
    assert "largest.cuh, line 6, called from a.cu, line 3" in found.findings[0]


GATHER = """__global__ void k(const float* x, const int* order, const float* start, int count, double* out) {
  double best = *start;
  for (int i = 0; i < count; ++i) best = fmax(best, fabs((double)x[2 * order[i]]));
  *out = -best;
}"""
HOOK = """import numpy as np
def pack(x, values):
    return {"spaced": np.stack([x, x * np.nan], axis=-1), "count": values}
def unpack(negated):
    return {"out": -negated.astype(np.float32)}
"""
ARRAYS = {
    "order": {"dtype": "int32", "shape": ["m", "k"], "fill": "index"},
    "start": {"dtype": "float32", "shape": 1, "fill": 0},
    "negated": {"dtype": "float64", "shape": 1},
}
REPACKED = MAX | {
    "repack": "hook.py",
    "arrays": ARRAYS,
    "arguments": ["spaced", "order", "start", "count", "negated"],
}


def test_a_struct_reaches_a_gpu(check, tmp_path, monkeypatch):
    stand_in_gpu.install(monkeypatch)
    found = check({"a.cu": JOB}, "cuda", **MAX, options="-DEXTRA=", arguments=[NAMED, "out"])
    assert found.ok and found.gpu_ran


def test_further_arrays_and_a_hook(check):
    assert check({"a.cu": GATHER, "hook.py": HOOK}, **REPACKED).ok
    assert not check({"hook.py": HOOK.replace("values}", "values // 2}")}, **REPACKED).ok
    writes = GATHER.replace("*out =", "*(float*)(x + 1) = 0; *out =")
    assert "changes `spaced`" in check({"a.cu": writes, "hook.py": HOOK}, **REPACKED).findings[0]


@pytest.mark.parametrize(
    ("edit", "changes", "message"),
    [
        (("x, values", "x, value"), {}, "repack: `pack` asks for 'value'. Did you mean 'values'?"),
        (("axis=-1", "axis=9"), {}, "(hook.py, line 3)"),
        ((".astype(np.float32)", ""), {}, "`out` should be float32[1], and is float64[1]"),
        (('{"out": -negated.astype(np.float32)}', "negated"), {}, "must return a dict"),
        (('{"out"', '{"result"'), {}, "`unpack` does not return `out`"),
        (("pack(", "fold("), {}, "neither `pack` nor `unpack`"),
        (("", ""), {"arrays": {"order": {"dtype": "int32"}}}, "arrays.order: a new array needs a `shape`"),
        (("", ""), {"arrays": {"x": {"dtype": "int32", "shape": 1}}}, "already an input"),
        (("", ""), {"arrays": {"a": {"dtype": "int8", "shape": 1, "fill": 300}}}, "from -128 to 127"),
        (("", ""), {"include": "gone"}, "there is no folder"),
    ],
)
def test_bad_hooks_and_arrays(check, edit, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check({"a.cu": GATHER, "hook.py": HOOK.replace(*edit)}, **REPACKED | changes)


def test_ptx_files(check, tmp_path):
    source = tmp_path / "a.cu"
    source.write_text(
        LARGEST + "__global__ void k(float* x, int n, float f, float* out) { *out = largest(x, n) * f; }"
    )
    ptx = re.sub(r"(?m)^\s*\.(loc|file)\s.*\n", "", compile_source(source, "sm_80").ptx)
    keys = MAX | {"source": "a.ptx", "arguments": ["x", "values", 1.0, "out"]}
    newer = re.sub(r"\.version \S+", ".version 9.9", ptx).replace(".param .f32", ".param .b32")
    assert check({"a.ptx": newer}, **keys).ok
    finding = check({}, **keys | {"arguments": ["x", "values + 1", 1.0, "out"]}).findings[0]
    assert "ld.global" in ptx.splitlines()[int(re.search(r"a\.ptx, line (\d+)", finding)[1]) - 1]
    assert check({"a.ptx": ptx.replace("sm_80", "sm_120a")}, **keys).table["architecture"][0] == "sm_120a"
    with pytest.raises(InputError, match="no one kernel 'other'"):
        check({}, **keys | {"entry": "other"})
    with pytest.raises(InputError, match=r"(?s)does not assemble.*maximum"):
        check({"a.ptx": ptx.replace("max.f32", "maximum.f32")}, **keys)


linux = pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")
TRITON = read_yaml(EXAMPLES / "triton_decode.yaml").data


@linux
def test_triton_kernels(check, tmp_path):
    shutil.copy(EXAMPLES / "triton_decode.py", tmp_path)
    assert check({}, **TRITON, most={"m": 9, "k": 64}).ok
    unmasked = (EXAMPLES / "triton_decode.py").read_text().replace("at < count", "at <= count")
    finding = check({"triton_decode.py": unmasked}, **TRITON).findings[0]
    assert "out-of-bounds access at triton_decode.py, line 18" in finding
    for changes, message in [
        ({"keywords": {}}, "decode also takes `TILE`"),
        ({"keywords": {"TILE": 256, "num_warp": 2}}, "Did you mean 'num_warps'?"),
        ({"keywords": {"TILE": 100}}, "power of 2"),
        ({"entry": "decoder"}, "Did you mean 'decode'?"),
        ({"block": 32}, "the source is Triton"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            check({}, **TRITON | changes)


@linux
def test_a_triton_kernel_inside_a_framework_that_is_not_installed(check, tmp_path):
    _, helper, kernel = (EXAMPLES / "triton_decode.py").read_text().split("\n\n\n")
    imports = "import absent\nfrom engine.triton_utils import tl, triton\n"
    tuned = "@triton.autotune(absent.configs(), key=[])\n" + kernel.replace(
        "* tensor_scale", "* tl.load(tensor_scale)"
    )
    files = {
        "engine/__init__.py": "import absent",
        "engine/numbers.py": f"{imports}SIZE = tl.constexpr(16)\n{helper}",
        "engine/ops/decode.py": f"{imports}from ..numbers import e2m1\n"
        + "from engine.numbers import SIZE as BLOCK\n"
        + tuned.replace("// 16", "// BLOCK")
        + "absent.register(decode)",
    }
    arguments = ["payload", "scales", ["tensor_scale"], "out", "values"]
    assert check(files, **TRITON | {"source": "engine/ops/decode.py", "arguments": arguments}).ok
    read_description(tmp_path / "a.yaml", sources := Sources())
    assert {path.name for path in sources.files} == {"decode.py", "numbers.py"}


def test_the_real_kernels_descriptions_can_be_read(tmp_path):
    """Their sources are fetched by benchmarks/real_kernels.py. Empty files stand in for them."""
    folder = shutil.copytree(EXAMPLES / "real", tmp_path / "examples/kernels/real")
    for path in folder.glob("*.yaml"):
        keys = read_yaml(path).data
        include = keys.get("include", [])
        for each in [include] if isinstance(include, str) else include:
            (folder / each).resolve().mkdir(parents=True, exist_ok=True)
        (source := (folder / keys["source"]).resolve()).parent.mkdir(parents=True, exist_ok=True)
        source.touch()
        assert read_description(path)[0].language == ("Triton" if source.suffix == ".py" else "CUDA")
    planted = read_yaml(ROOT / "benchmarks/real_kernel_faults.yaml").data
    assert planted.keys() <= {path.stem for path in folder.glob("*.yaml")}
