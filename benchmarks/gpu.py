"""Runs the GPU tests, then times the kernels beside a device copy and cuBLAS. It needs CuPy and torch.

Each job goes round buffers that add up to several times the L2 cache. It is captured as a CUDA
graph, so that Python's time is left out, and timed with device events. The exit status is 1 if a
test fails or a target is missed.
"""

import functools
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hwbed import InputError, emu
from hwbed.emu.cuda.backend import packed
from hwbed.emu.cuda.gpu import Gpu
from hwbed.emu.cuda.kernels import Kernels

SIDE, REPLAYS, TIMES_L2 = 8192, 30, 8
Job = Callable[[], Any]


class Row(NamedTuple):
    job: str
    seconds: float
    ratio: float
    against: str
    target: float = 0


def seconds_each(jobs: Sequence[Job]) -> float:
    for job in jobs:
        job()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [job() for job in jobs]  # They are kept, so that no two jobs write the same memory.
    times = []
    for _ in range(REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / len(results))
    return statistics.median(times)


def matrices(bytes_per_value: float, dtype: torch.dtype) -> list[torch.Tensor]:
    count = 2 + int(
        TIMES_L2 * torch.cuda.get_device_properties(0).L2_cache_size / (SIDE**2 * bytes_per_value)
    )
    return [torch.randn(SIDE, SIDE, dtype=dtype, device="cuda") for _ in range(count)]


def timed(function: Callable[[Any], Any], operands: Sequence[Any]) -> float:
    return seconds_each([functools.partial(function, operand) for operand in operands])


def streaming(dtype: str) -> Iterator[Row]:
    """Bandwidth counts the bytes read and the bytes written, for the copy too."""
    size = getattr(torch, dtype).itemsize
    xs = matrices(size, getattr(torch, dtype))
    kernels, shape = Kernels(Gpu(xs[0])), (SIDE, SIDE)
    copy = timed(torch.clone, xs)
    yield Row(f"copy {dtype}, at {2 * size * SIDE**2 / copy / 1e9:,.0f} GB/s", copy, 1, "")

    def row(job: str, seconds: float, bytes_per_value: float, target: float = 0) -> Row:
        return Row(job, seconds, bytes_per_value / seconds / (2 * size / copy), "copy bandwidth", target)

    yield row(f"max {dtype}", timed(lambda x: kernels.max(x, shape, dtype), xs), size)
    for format in ("mixfp4", "nvfp4"):
        scale = emu.quantize(xs[0], format, backend="cuda").tensor_scale
        job = functools.partial(kernels.quantize, shape=shape, dtype=dtype, format=format, tensor_scale=scale)
        yield row(f"quantize {format} {dtype}", timed(job, xs), size + 9 / 16, 0.8)
    if dtype == "float32":
        held = [packed(emu.quantize(x, backend="cuda"), kernels.device) for x in xs]
        yield row("dequantize", timed(lambda q: kernels.dequantize(q, np.float32(1)), held), 4 + 9 / 16)


def products() -> Iterator[Row]:
    dense = matrices(9 / 16, torch.bfloat16)
    weights = [emu.quantize(w, backend="cuda") for w in dense]
    for rows, scheme in ((1, "w4a16"), (8, "w4a16"), (16, "w4a16"), (SIDE, "w4a4")):
        x = dense[0][:rows]
        a = x if scheme == "w4a16" else weights[0]
        ours = timed(functools.partial(emu.matmul, a, backend="cuda"), weights)
        theirs = timed(functools.partial(torch.nn.functional.linear, x), dense)
        yield Row(
            f"gemm-{scheme} {rows}×{SIDE}×{SIDE}", ours, theirs / ours, "cuBLAS bf16", 2.5 * (rows == 1)
        )


def benchmark() -> bool:
    print(f"Measured on {Gpu().name}: medians of {REPLAYS} replays.")
    met = True
    for rows in (streaming("float32"), streaming("bfloat16"), streaming("float16"), products()):
        for job, seconds, ratio, against, target in rows:
            verdict = f"; target {target}: {'met' if ratio >= target else 'MISSED'}" * bool(target)
            print(
                f"{job:<34}{seconds * 1e6:10,.1f} µs  "
                + f"{ratio:.2f} times {against}{verdict}" * bool(against),
                flush=True,
            )
            met &= ratio >= target
    return met


def main() -> int:
    try:
        Gpu()
        if not torch.cuda.is_available():
            raise InputError("torch finds no GPU. Install a CUDA build of it.")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    tests = Path(__file__).resolve().parents[1] / "tests/emu/cuda/test_on_a_gpu.py"
    failed = subprocess.call([sys.executable, "-m", "pytest", "-q", tests])
    return int(not benchmark() or bool(failed))


if __name__ == "__main__":
    sys.exit(main())
