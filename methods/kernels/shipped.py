"""The shipped kernels as subjects of validation, through the launch code that `hwbed.emu` uses."""

import functools
import itertools
from pathlib import Path

from hwbed import emu
from hwbed.emu.arrays import FLOAT_TYPES, SIXTEEN_BITS
from hwbed.emu.cuda.backend import KERNEL_FORMATS, packed
from hwbed.emu.cuda.compiler import SOURCES
from hwbed.emu.cuda.device import Device
from hwbed.emu.cuda.kernels import Kernels
from hwbed.methods.kernels.task import Arrays, Case, Subject, Task


def _run(task: Task, folder: Path, case: Case, device: Device) -> Arrays:
    kernels, first, numbers = Kernels(device, folder), case.operands[0], case.numbers
    if "x" in case.arrays:
        x = device.hold(first, "x"), first.shape, task.dtype
    if task.is_product:
        b = packed(case.operands[1], device, "b_")
    match task.operation:
        case "max":
            outputs = [kernels.max(*x)]
        case "quantize":
            outputs = [*kernels.quantize(*x, task.format.name, numbers["tensor_scale"])[:2]]
        case "dequantize":
            outputs = [kernels.dequantize(packed(first, device), numbers["tensor_scale"])]
        case "gemm-w4a4":
            outputs = [kernels.gemm_w4a4(packed(first, device, "a_"), b, numbers["alpha"], task.accumulate)]
        case _:
            outputs = [kernels.gemm_w4a16(*x, b, numbers["b_tensor_scale"])]
    return dict(zip(task.signature.outputs, map(device.to_host, outputs), strict=True))


def shipped(folder: Path = SOURCES) -> list[Subject]:
    variants = {
        "max": (("",), FLOAT_TYPES, ("",)),
        "quantize": (KERNEL_FORMATS, FLOAT_TYPES, ("",)),
        "dequantize": (KERNEL_FORMATS, ("",), ("",)),
        "gemm-w4a4": (KERNEL_FORMATS, ("",), ("ordered", "exact")),
        "gemm-w4a16": (KERNEL_FORMATS, SIXTEEN_BITS, ("",)),
    }
    subjects = []
    for operation, choices in variants.items():
        for format, dtype, accumulate in itertools.product(*choices):
            task = Task(
                operation, emu.get_format(format or "mixfp4"), dtype or "float32", accumulate or "ordered"
            )
            name = " ".join(filter(None, (operation, format, dtype, accumulate)))
            subjects.append(Subject(name, task, functools.partial(_run, task, folder)))
    return subjects
