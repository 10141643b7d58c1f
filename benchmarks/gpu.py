"""Checks hwbed on a real GPU: the interpreter, the kernels, the step estimate, and the torch studies.

A call stops within eight minutes, and the next goes on from there. Nothing is downloaded. The exit status is
0 if all is well, 1 if a check failed, and 3 if some are still to run.
"""

import argparse
import functools
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from interpreter_against_gpu import agrees
from on_a_gpu import parts, studies

from hwbed import InputError, emu, load_gpu
from hwbed.core.arguments import require_number
from hwbed.core.errors import require_choice
from hwbed.emu.cuda.backend import KERNEL_FORMATS, held
from hwbed.emu.cuda.gpu import Gpu
from hwbed.emu.cuda.kernels import Kernels, has_native_products

ROOT = Path(__file__).resolve().parents[1]
KERNEL_CHECKS = ("interpreter", "kernel-tests", "kernel-speed")
SIDE, REPLAYS, TIMES_L2 = 8192, 30, 8
Job = Callable[[], Any]


class Row(NamedTuple):
    job: str
    seconds: float
    ratio: float
    against: str
    target: float = 0


def seconds_each(jobs: Sequence[Job]) -> float:
    """The jobs are captured as a CUDA graph, so that Python's time is left out."""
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
    """Together they are several times the L2 cache."""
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
    kernels = Kernels(Gpu(xs[0]))
    copy = timed(torch.clone, xs)
    yield Row(f"copy {dtype}, at {2 * size * SIDE**2 / copy / 1e9:,.0f} GB/s", copy, 1, "")

    def row(job: str, seconds: float, bytes_per_value: float, target: float = 0) -> Row:
        return Row(job, seconds, bytes_per_value / seconds / (2 * size / copy), "copy bandwidth", target)

    values = [held(x, kernels.device) for x in xs]
    peak = kernels.max(values[0])
    yield row(f"max {dtype}", timed(kernels.max, values), size)
    for format in KERNEL_FORMATS:
        for swizzled in (False, True):
            job = functools.partial(kernels.quantize, format=format, peak=peak, swizzled=swizzled)
            name = f"quantize {format} {dtype}{' swizzled' if swizzled else ''}"
            yield row(name, timed(job, values), size + 9 / 16, 0.8)
        job = functools.partial(emu.quantize, format=format, backend="cuda")
        yield row(f"max and quantize {format} {dtype}", timed(job, xs), 2 * size + 9 / 16)
    packed = [emu.quantize(x, backend="cuda") for x in xs]
    job = functools.partial(emu.dequantize, backend="cuda", dtype=dtype)
    yield row(f"dequantize to {dtype}", timed(job, packed), size + 9 / 16)


def swizzles() -> Iterator[Row]:
    """Scales in the other layout cost a product or `dequantize` one of these."""
    xs = matrices(9 / 16, torch.bfloat16)
    kernels = Kernels(Gpu(xs[0]))
    values = [held(x, kernels.device) for x in xs]
    for name, swizzled in (("swizzle scales", True), ("unswizzle scales", False)):
        packed = [kernels.quantize(x, "nvfp4", kernels.max(x), swizzled=not swizzled) for x in values]
        yield Row(name, timed(functools.partial(kernels.laid_out, swizzled=swizzled), packed), 1, "")


def products() -> Iterator[Row]:
    """Results are bfloat16, as those of cuBLAS are."""
    dense = matrices(9 / 16, torch.bfloat16)

    def cublas(x: torch.Tensor) -> float:
        return timed(functools.partial(torch.nn.functional.linear, x), dense)

    def row(job: str, a: Any, weights: list[emu.Quantized], theirs: float, contract: str = "ordered") -> Row:
        product = functools.partial(emu.matmul, a, accumulate=contract, backend="cuda", dtype="bfloat16")
        ours, rows = timed(product, weights), a.shape[0]
        return Row(f"{job} {rows}×{SIDE}×{SIDE}", ours, theirs / ours, "cuBLAS bf16", 2.5 if rows == 1 else 0)

    weights = [emu.quantize(w, backend="cuda") for w in dense]
    for rows in (1, 8, 16):
        theirs = cublas(dense[0][:rows])
        for dtype in ("bfloat16", "float16"):
            yield row(f"gemm-w4a16 {dtype}", dense[0][:rows].to(getattr(torch, dtype)), weights, theirs)
    square = cublas(dense[0])
    for contract in ("ordered", "exact", "chained"):
        yield row(f"gemm-w4a4 {contract}", weights[0], weights, square, contract)
    if has_native_products(Gpu().architecture):
        swizzled = {
            format: [emu.quantize(w, format, backend="cuda", scale_layout="swizzled") for w in dense]
            for format in KERNEL_FORMATS
        }
        for left, right in (("nvfp4", "nvfp4"), ("nvfp4", "mixfp4"), ("mixfp4", "mixfp4")):
            yield row(
                f"gemm-w4a4 native {left}×{right}", swizzled[left][0], swizzled[right], square, "native"
            )


def benchmark() -> bool:
    print(f"Measured on {Gpu().name}: medians of {REPLAYS} replays.")
    met = True
    for rows in (streaming("float32"), streaming("bfloat16"), streaming("float16"), swizzles(), products()):
        for job, seconds, ratio, against, target in rows:
            verdict = f"; target {target}: {'met' if ratio >= target else 'MISSED'}" * bool(target)
            print(
                f"{job:<48}{seconds * 1e6:10,.1f} µs  "
                + f"{ratio:.2f} times {against}{verdict}" * bool(against),
                flush=True,
            )
            met &= ratio >= target
    return met


def check(name: str, folder: Path, profile: str) -> int:
    """Run one check, in a process of its own."""
    if name == "interpreter":
        return int(not agrees(Gpu()))
    if name == "kernel-tests":
        import pytest

        return int(pytest.main(["-q", str(ROOT / "tests/emu/cuda/test_on_a_gpu.py")]))
    if name == "kernel-speed":
        return int(not benchmark())
    if name == "steps":
        from on_a_gpu.steps import check_steps

        parts.save_result(folder, name, check_steps(profile))
    else:
        parts.save_result(folder, name, studies.check_study(name, folder / name, profile))
    return 0


def main(arguments: Sequence[str]) -> int:
    known = [*KERNEL_CHECKS, "steps", *studies.sizes()]
    parser = argparse.ArgumentParser(prog="run.py gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(known)}")
    parser.add_argument(
        "--gpu", help="the profile to score: a shipped name or a file; by default by its name"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "results/gpu", help="where results are kept")
    parser.add_argument("--minutes", type=float, default=7.5, help="when this call stops (7.5)")
    parser.add_argument("--again", action="store_true", help="forget these checks' results, and start over")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    names, folder = given.names or known, given.out.resolve()
    if given.here:
        return check(names[0], folder, given.gpu)
    try:
        require_number("--minutes", given.minutes)
        for name in names:
            require_choice("check", name, known)
        if not torch.cuda.is_available():
            raise InputError("torch finds no GPU. This needs one, and a CUDA build of torch.")
        if set(names) & set(KERNEL_CHECKS):
            Gpu()
        profile = ""
        if set(names) - set(KERNEL_CHECKS):
            load_gpu(profile := given.gpu or parts.profile_named(torch.cuda.get_device_name()))
        subject = (
            f"{torch.cuda.get_device_name()}, torch {torch.__version__}, profile {given.gpu or 'by name'}"
        )
        parts.prepare(folder, subject, names if given.again else ())
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    os.environ["HF_HUB_OFFLINE"] = "1"
    own = [sys.executable, __file__, "--here", "--out", str(folder), "--gpu", profile]
    parts.run_part({name: [*own, name] for name in names}, folder, 60 * given.minutes)
    return parts.report(names, folder)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
