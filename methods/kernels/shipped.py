"""The shipped kernels as subjects of validation, through the launch code that `hwbed.emu` uses."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from hwbed import emu
from hwbed.emu.arrays import FLOAT_TYPES, SIXTEEN_BITS
from hwbed.emu.cuda.backend import KERNEL_FORMATS, held, packed
from hwbed.emu.cuda.compiler import SOURCES
from hwbed.emu.cuda.device import Buffer, Device, KernelFault
from hwbed.emu.cuda.kernels import NATIVE_ARCHITECTURE, Kernels, Packed, has_native_products
from hwbed.methods.kernels.targets import choose_target
from hwbed.methods.kernels.task import Arrays, Case, Subject, Task

_OF_ARITHMETIC = ("zeros", "boundaries", "subnormals", "spread", "extremes", "given-scale")


def _quantize(task: Task, kernels: Kernels, case: Case) -> list[Buffer]:
    """The kernel works out the tensor scale itself, unless the case has another one than the format's."""
    device, peak, scale = kernels.device, case.numbers["peak"], case.numbers["tensor_scale"]
    given = None if scale == task.format.scale_for(float(peak)).multiplier else scale
    x, held_peak = held(case.operands[0], device), device.hold(np.array([peak]), "peak")
    made = kernels.quantize(x, task.format.name, held_peak, given, swizzled=task.swizzled)
    if (written := device.to_host(made.multiplier)[0]) != scale:
        raise KernelFault("wrong tensor scale", f"it wrote {written}, where the emulator has {scale}.")
    return [made.payload, made.scales]


def _run(task: Task, folder: Path, case: Case, device: Device) -> Arrays:
    kernels, first = Kernels(device, folder), case.operands[0]

    def operand(q: emu.Quantized, prefix: str = "") -> Packed:
        if task.swizzled:
            q = replace(q, scales=case.arrays[f"{prefix}scales"], scale_layout="swizzled")
        return packed(q, device, prefix)

    match task.operation:
        case "max":
            outputs = [kernels.max(held(first, device))]
        case "quantize":
            outputs = _quantize(task, kernels, case)
        case "dequantize":
            outputs = [kernels.dequantize(operand(first), task.output_dtype)]
        case "gemm-w4a4":
            a, b = operand(first, "a_"), operand(case.operands[1], "b_")
            outputs = [kernels.gemm_w4a4(a, b, task.accumulate, task.output_dtype)]
        case _:
            b = operand(case.operands[1], "b_")
            outputs = [kernels.gemm_w4a16(held(first, device), b, task.output_dtype)]
    return dict(zip(task.signature.outputs, map(device.to_host, outputs), strict=True))


def _tasks() -> Iterator[tuple[str, Task]]:
    """One kernel decodes both formats, so NVFP4's rows try the other layout and the 16-bit outputs."""
    mixfp4, nvfp4 = formats = [emu.get_format(name) for name in KERNEL_FORMATS]
    for dtype in FLOAT_TYPES:
        yield dtype, Task("max", mixfp4, dtype)
    # Both layouts have the same code for a block, so the second needs fewer kinds of value.
    for swizzled, skip in ((False, ()), (True, _OF_ARITHMETIC)):
        for format, dtype in itertools.product(formats, FLOAT_TYPES):
            yield f"{format.name} {dtype}", Task("quantize", format, dtype, swizzled=swizzled, skip=skip)
    yield "mixfp4", Task("dequantize", mixfp4)
    yield "nvfp4", Task("dequantize", nvfp4, output_dtype="bfloat16", swizzled=True)
    for accumulate in ("ordered", "exact", "chained"):
        yield f"mixfp4 {accumulate}", Task("gemm-w4a4", mixfp4, accumulate=accumulate)
    native = Task("gemm-w4a4", mixfp4, accumulate="native", swizzled=True)
    yield "nvfp4 native", replace(native, format=nvfp4)
    yield "nvfp4×mixfp4 native", replace(native, a_format=nvfp4)
    yield "mixfp4 native", replace(native, swizzled=False)
    for dtype in SIXTEEN_BITS:
        yield f"mixfp4 {dtype}", Task("gemm-w4a16", mixfp4, dtype)
    yield "nvfp4 bfloat16", Task("gemm-w4a16", nvfp4, "bfloat16", output_dtype="bfloat16")


def shipped(folder: Path = SOURCES, architecture: str | None = None) -> list[Subject]:
    """Return the kernels that an architecture has. With none, the native products name their own."""
    subjects = []
    for variant, task in _tasks():
        is_native = task.accumulate == "native"
        if is_native and architecture and not has_native_products(architecture):
            continue
        words = [task.operation, variant]
        if task.swizzled != is_native:  # The usual layout is not named.
            words.append("swizzled" if task.swizzled else "from rows")
        if task.output_dtype != "float32":
            words.append(f"to {task.output_dtype}")
        own = NATIVE_ARCHITECTURE if is_native and not architecture else None
        subjects.append(Subject(" ".join(words), task, functools.partial(_run, task, folder), own))
    return subjects


def shipped_for(backend: str, architecture: str | None) -> list[Subject]:
    """Where the native products cannot run they are interpreted, unless the choices rule that out."""
    everything = shipped()
    target = choose_target(everything[0], backend, architecture)
    if architecture or backend == "cuda" or has_native_products(target.architecture):
        return shipped(architecture=target.architecture)
    return everything


def files_of(operation: str, architecture: str) -> list[str]:
    """Return the sources of an operation's kernels, without their suffix."""
    files = {"dequantize": ["dequantize", "swizzle"]}.get(operation, [operation.replace("-", "_")])
    return (
        [*files, "gemm_native"] if operation == "gemm-w4a4" and has_native_products(architecture) else files
    )
