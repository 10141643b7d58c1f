"""Compiles a few lines of CUDA C++, and runs them on the interpreter."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from hwbed.emu.cuda.compiler import SOURCES, Program, Resources, compile_source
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


def run_ptx(body, registers, architecture="sm_120a", shared=0):
    """Run PTX with no compiler. `registers` is [blocks, threads, count] words, which are r0, r1 and so on."""
    blocks, threads, count = registers.shape
    text = f""".entry k(.param .u64 held) {{ .reg .b32 r<{count}>, t, b; .reg .b64 own;
      mov.u32 t, %tid.x; mov.u32 b, %ctaid.x; mad.lo.u32 b, b, {threads}, t;
      ld.param.u64 own, [held]; mad.wide.u32 own, b, {4 * count}, own;
      {"".join(f"ld.global.b32 r{i}, [own+{4 * i}];" for i in range(count))} {{ {body} }}
      {"".join(f"st.global.b32 [own+{4 * i}], r{i};" for i in range(count))} }}"""
    device, program = (
        Interpreter(architecture),
        Program(architecture, text, b"", {"k": Resources(0, 0, 0, 0)}, "k"),
    )
    held = device.hold(registers.view(np.int32), "registers")
    device.launch(Call(program, "k", (blocks, 1, 1), (threads, 1, 1), shared, [held]))
    registers[...] = device.to_host(held).view(registers.dtype)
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
