"""The cuda back end. Without a GPU, the adapter runs on a stand-in, and what needs hardware skips."""

import ctypes
import importlib
import re
import sys

import numpy as np
import pytest
import stand_in_gpu
import torch
from checkout import ROOT
from cuda_runs import FILES
from fp4 import BF16, assert_same_bits, spread

from hwbed import InputError, emu
from hwbed.emu.arrays import as_array, on_gpu
from hwbed.emu.cuda import gpu
from hwbed.emu.cuda.kernels import has_native_products, program
from hwbed.emu.reference import w4a4, w4a16
from hwbed.emu.reference.tensor_core import core_of
from hwbed.methods import kernels
from hwbed.methods.kernels.shipped import shipped_for
from hwbed.methods.kernels.targets import choose_target

EXAMPLES = ROOT / "examples/kernels"


def has_gpu():
    try:
        return bool(gpu.Gpu()) and torch.cuda.is_available()
    except InputError:
        return False


REAL = has_gpu()
needs_hardware = pytest.mark.skipif(not REAL, reason="there is no GPU; `python3 run.py gpu` runs this")


@pytest.fixture
def stand_in(monkeypatch):
    return stand_in_gpu.install(monkeypatch)


@pytest.fixture
def blackwell(monkeypatch):
    return stand_in_gpu.install(monkeypatch, "120")


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def cupy(request):
    return gpu.load_cupy() if REAL else request.getfixturevalue("stand_in")


def to_torch(x):
    return torch.tensor(x.view(np.uint8), device="cuda").view(getattr(torch, x.dtype.name))


@pytest.fixture(params=["cupy", "torch"])
def upload(request, cupy):
    return cupy.asarray if request.param == "cupy" else to_torch


def twin(x, w):
    return w4a16.product(x, w.to_host(), "numba", core_of(gpu.Gpu().architecture))


def assert_on_gpu_and_equal(result, expected):
    assert on_gpu(result)
    assert_same_bits(as_array(result, "result"), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_results_stay_on_the_gpu_in_the_callers_library(upload, dtype):
    x = spread(0, (19, 80), 8).astype(dtype)
    q, right = emu.quantize(held := upload(x), backend="cuda"), emu.quantize(x)
    assert type(q.payload) is type(q.scales) is type(held)
    assert q == right and q.e1m2_share == right.e1m2_share and not on_gpu(q.to_host().payload)
    assert_on_gpu_and_equal(emu.dequantize(q, backend="cuda"), emu.dequantize(q))
    assert_on_gpu_and_equal(emu.matmul(right, q, backend="cuda"), emu.matmul(q, q))
    if dtype != np.float32:
        assert_on_gpu_and_equal(emu.matmul(held, q, backend="cuda"), twin(x, q))


def test_host_arrays_come_back_to_the_host(cupy):
    x = spread(0, (3, 32)).astype(BF16)
    q = emu.quantize(x, "nvfp4", backend="cuda")
    assert type(q.payload) is np.ndarray and q == emu.quantize(x, "nvfp4")
    assert_same_bits(emu.matmul(x, q, backend="cuda"), twin(x, q))


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[:, 16:], lambda x: x.reshape(-1)[1:33], lambda x: x[:0]], ids=range(4)
)
def test_strided_misaligned_and_empty_views(upload, view):
    x = spread(0, (32, 48))
    assert emu.quantize(view(upload(x)), backend="cuda") == emu.quantize(view(x))


def test_bad_input_on_the_gpu(upload, cupy):
    x = np.ones((2, 16), np.float32)
    with pytest.raises(InputError, match="float64"):
        emu.quantize(upload(x.astype(float)), backend="cuda")
    with pytest.raises(InputError, match=r"tensor\[0, 0\] \(and 31 more\): the value is NaN"):
        emu.quantize(upload(x * np.nan), backend="cuda")
    payload, scales = np.zeros((1, 8), np.uint8), np.full((1, 1), 0xB8, np.uint8)
    with pytest.raises(InputError, match="bit 7"):
        emu.dequantize(emu.Quantized(upload(payload), upload(scales), 1, "nvfp4"), backend="cuda")
    with pytest.raises(InputError, match="all from torch or all from CuPy"):
        emu.matmul(to_torch(x.astype(BF16)), emu.quantize(cupy.asarray(x), backend="cuda"), backend="cuda")


def fastest_contract():
    return "native" if has_native_products(gpu.Gpu().architecture) else "chained"


def fastest_twin(a, b):
    return w4a4.product(
        a.to_host(), b.to_host(), fastest_contract(), "numba", core_of(gpu.Gpu().architecture)
    )


def test_a_cuda_graph_holds_a_whole_layer_and_replays_it_on_new_values(request):
    if not REAL:
        request.getfixturevalue("blackwell")
    first, second = (spread(seed, (3, 80), 8).astype(BF16) * BF16(size) for seed, size in ((0, 1), (1, 37)))
    x, w = to_torch(first), emu.quantize(to_torch(spread(2, (5, 80), 8)), backend="cuda")

    def layer():
        q = emu.quantize(x, "nvfp4", backend="cuda", scale_layout="swizzled")
        return emu.matmul(q, w, accumulate=fastest_contract(), backend="cuda")

    layer()  # This loads the kernels.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        product = layer()
    for values in (second, first):  # The smaller maximum comes last, so it must be cleared each time.
        x.copy_(to_torch(values))
        graph.replay()
        assert_on_gpu_and_equal(product, fastest_twin(emu.quantize(values, "nvfp4"), w))


@pytest.mark.parametrize("given", [None, 0.25])
def test_without_waiting_the_scale_stays_on_the_gpu_and_carries_a_nan(upload, given):
    x = spread(0, (2, 32), 8).astype(BF16)
    q, right = (
        emu.quantize(upload(x), backend="cuda", tensor_scale=given, wait=False),
        emu.quantize(x, tensor_scale=given),
    )
    assert (
        on_gpu(q.tensor_scale) and q == right and q.to_host().tensor_scale == q.multiplier == right.multiplier
    )
    assert_on_gpu_and_equal(emu.dequantize(q, backend="cuda"), emu.dequantize(right))
    assert_on_gpu_and_equal(emu.matmul(x, q, backend="cuda"), twin(x, right))
    assert_same_bits(emu.matmul(q, q, backend="ptx"), emu.matmul(q, q))
    x[1, 3] = np.inf
    q = emu.quantize(upload(x), backend="cuda", tensor_scale=given, wait=False, name="x")
    for result in (emu.dequantize(q, backend="cuda"), emu.matmul(q, right, backend="cuda")):
        assert np.isnan(as_array(result, "result")).all()
    with pytest.raises(InputError, match="x: it had NaN or Inf"):
        q.to_host()


def test_native_products_are_refused_on_other_gpus_and_validated_on_the_interpreter(stand_in):
    q = emu.quantize(np.ones((1, 16)))
    with pytest.raises(InputError, match="needs sm_120's tensor cores, and this GPU is sm_90"):
        emu.matmul(q, q, accumulate="native", backend="cuda")
    assert not [each for each in shipped_for("cuda", None) if "native" in each.name]
    native = [each for each in shipped_for("auto", None) if "native" in each.name]
    assert [choose_target(each, "auto", None).backend for each in native] == ["ptx"] * 3


def test_the_instruction_that_a_gpu_runs_otherwise_is_named(blackwell, benchmarks, monkeypatch, capsys):
    """This stand-in flips a bit in one thread of the quantizer's conversion, and of `rcp.approx`."""

    def faulty(function, grid, block, values, shared_mem):
        launch(function, grid, block, values, shared_mem)
        opcodes = {each.opcode for each in function.program.module.kernel(function.symbol).instructions}
        if opcodes & {"cvt.rn.satfinite.e2m1x2.f32", "rcp.approx.ftz.f32"}:
            ctypes.c_uint64.from_address(int(values[1]) + 8 * 7).value ^= 1 << 40

    launch = stand_in_gpu.Function.__call__
    monkeypatch.setattr(stand_in_gpu.Function, "__call__", faulty)
    assert not benchmarks("interpreter_against_gpu").agrees(gpu.Gpu(), threads=256)
    first, conversion, reciprocal = capsys.readouterr().out.splitlines()
    agreeing, probed = map(int, re.findall(r"\d+", first)[:2])
    assert agreeing == probed - 2 > 150
    assert conversion.startswith("cvt.rn.satfinite.e2m1x2.f32 DIFFERS in 1: thread 7 has 0x")
    assert reciprocal.startswith("rcp.approx.ftz.f32 differs, as it may, in 1")


def test_the_benchmark_has_jobs_for_the_kernels(blackwell, benchmarks, monkeypatch):
    """The launches are noted and not run, and the times are made up."""
    timing, launched = benchmarks("gpu"), set()
    monkeypatch.setattr(gpu.Gpu, "launch", lambda _, call: launched.add(call.symbol))
    monkeypatch.setattr(gpu.Gpu, "is_capturing", True)
    monkeypatch.setattr(timing, "SIDE", 32)
    monkeypatch.setattr(timing, "matrices", lambda _, dtype: [to_torch(spread(0, (32, 32))).to(dtype)])
    monkeypatch.setattr(timing, "seconds_each", lambda jobs: float(len([job() for job in jobs])))
    assert not timing.benchmark()
    every = {symbol for file in FILES for symbol in program(file, "sm_120").resources}
    assert every == launched


def test_tensors_are_read_in_place_on_the_callers_stream(stand_in):
    x = spread(0, (2, 32))
    ours, theirs = stand_in.asarray(x), to_torch(x)
    with stand_in.cuda.Stream(5):
        emu.quantize(ours, backend="cuda")
    emu.quantize(theirs, backend="cuda")
    seen = [(launch.stream, launch.values[0]) for launch in stand_in.launches]
    assert seen == [(5, ours.data.ptr)] * 2 + [(77, theirs.data_ptr())] * 2


def test_validation_says_that_a_gpu_ran_and_interprets_what_it_cannot_run(stand_in):
    found = kernels.validate(EXAMPLES / "faulty.yaml", EXAMPLES / "correct.yaml")
    assert found.table[["backend", "result"]].to_numpy().tolist() == [["cuda", "WRONG"], ["ptx", "ok"]]
    assert found.gpu_ran and "A GPU ran the cuda rows: Stand-in." in found.conclusion
    with pytest.raises(InputError, match="Stand-in is sm_90: it cannot run code for sm_120a"):
        kernels.validate(EXAMPLES / "correct.yaml", backend="cuda")


@pytest.mark.parametrize(
    ("guard", "finding"), [("blocks - 1", "never written"), ("blocks + 1", "error on the GPU")]
)
def test_outputs_are_poisoned_and_a_gpus_error_is_a_finding(stand_in, tmp_path, guard, finding):
    its_ties_are_meant = "match: rounding\nelement_rounding: nearest\n"
    (tmp_path / "faulty.cu").write_text(
        (EXAMPLES / "faulty.cu").read_text().replace(">= blocks", f">= {guard}")
    )
    (tmp_path / "mine.yaml").write_text((EXAMPLES / "faulty.yaml").read_text() + its_ties_are_meant)
    assert finding in kernels.validate(tmp_path / "mine.yaml").findings[0]


def test_without_cupy_the_message_has_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(InputError, match="pip install cupy-cuda13x"):
        emu.quantize(np.ones(16), backend="cuda")


@needs_hardware
def test_every_shipped_kernel_validates_on_the_gpu():
    found = kernels.validate(backend="cuda")
    assert found.gpu_ran and found.findings == []


@needs_hardware
def test_a_layer_of_real_size_behind_slow_work_on_another_stream():
    """Many blocks in flight show races, and a kernel on the wrong stream would read zeros."""
    values = spread(0, (4096, 4096), 8).astype(BF16)
    source, right = to_torch(values), emu.quantize(values)
    x = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(200):
            source @ source
        q = emu.quantize(x.copy_(source), backend="cuda")
        assert q == right
        assert_on_gpu_and_equal(emu.dequantize(q, backend="cuda"), emu.dequantize(right))
        for rows in (1, 16):
            assert_on_gpu_and_equal(emu.matmul(x[:rows], q, backend="cuda"), twin(values[:rows], right))
        a = emu.quantize(x[:300], backend="cuda")
        for contract in ("ordered", "exact"):
            product = emu.matmul(a, q, accumulate=contract, backend="cuda")
            assert_on_gpu_and_equal(product, emu.matmul(a, right, accumulate=contract))
        assert_on_gpu_and_equal(
            emu.matmul(a, q, accumulate=fastest_contract(), backend="cuda"), fastest_twin(a, right)
        )
