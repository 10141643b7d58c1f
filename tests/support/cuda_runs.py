"""Compiles a few lines of CUDA C++, and runs them on the interpreter."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from hwbed.emu.cuda.compiler import SOURCES, compile_source
from hwbed.emu.cuda.device import Call
from hwbed.emu.ptx.interpreter import Interpreter

FILES = sorted(path.stem for path in SOURCES.glob("*.cu"))


@functools.cache
def compiled(source, architecture="sm_90", options=("--fmad=false",)):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "test.cu")
        path.write_text(source)
        return compile_source(path, architecture, options, "k")


def run(source, *arguments, grid=1, block=32, shared=0, architecture="sm_90", **options):
    """Launch the kernel `k`. Arrays are changed in place, and are named a, b, c and so on."""
    device, program = Interpreter(architecture), compiled(source, architecture, **options)
    held = [device.hold(x, name) if x.ndim else x for name, x in zip("abcdefg", arguments, strict=False)]
    grid, block = ((each, 1, 1) if isinstance(each, int) else each for each in (grid, block))
    device.launch(Call(program, program.symbol, grid, block, shared, held))
    for array, buffer in zip(arguments, held, strict=True):
        if array.ndim:
            array[...] = device.to_host(buffer)
    return device


def evaluate(expressions, inputs, prelude="", architecture="sm_90"):
    """Return [expression, value] as uint64, for C expressions of a, b and c, which are unsigned 64-bit."""
    count = inputs.shape[1]
    out = np.zeros((len(expressions), count), np.uint64)
    source = (
        f"typedef unsigned long long U;\n{prelude}\n__global__ void k(const U* in, U* out, int n) {{\n"
        "const int i = blockIdx.x * 256 + threadIdx.x; if (i >= n) return;\n"
        f"{statements(expressions)}}}"
    )
    run(source, inputs, out, np.int32(count), grid=-(-count // 256), block=256, architecture=architecture)
    return out


def statements(expressions):
    lines = [f"out[{row} * n + i] = {text};" for row, text in enumerate(expressions)]
    return "\n".join(["const U a = in[i], b = in[n + i], c = in[2 * n + i];", *lines, ""])
