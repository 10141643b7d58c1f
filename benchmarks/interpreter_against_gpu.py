"""Runs PTX instructions one at a time on the GPU and on the interpreter, and compares their bits.

Any NaN equals any other. Where the interpreter itself warns that a GPU may differ, as for `.approx`, the
difference is shown and is no failure.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from probes import BLOCK, FLOATS, Probe, kernel, operands, probes

from hwbed.emu.cuda.assembler import assemble
from hwbed.emu.cuda.compiler import Program
from hwbed.emu.cuda.device import Call, Device
from hwbed.emu.cuda.gpu import Gpu
from hwbed.emu.cuda.kernels import program
from hwbed.emu.ptx.interpreter import Interpreter

THREADS = 2**16
Words = NDArray[np.uint64]


class Comparison(NamedTuple):
    instruction: str
    differing: int
    """The threads that got other bits."""
    first: str
    may_differ: bool


def _results(device: Device, compiled: Program, symbol: str, probe: Probe, given: Words) -> Words:
    threads = given.shape[1]
    made = device.empty((len(probe.results), 8 * threads), np.uint8, "made", zeroed=True)
    arguments = device.hold(given, "given"), made
    device.launch(Call(compiled, symbol, (threads // BLOCK, 1, 1), (BLOCK, 1, 1), 0, arguments))
    words = np.array(device.to_host(made))
    if dtype := FLOATS.get(probe.results[0].removesuffix("x2")):
        with np.errstate(invalid="ignore"):
            words.view(dtype)[np.isnan(words.view(dtype))] = np.nan
    return words.view(np.uint64)


def _shown(words: Words) -> str:
    return " ".join(f"{word:#x}" for word in words)


def comparisons(gpu: Gpu, threads: int = THREADS) -> Iterator[Comparison]:
    target = program("max", gpu.architecture).architecture
    named = {f"probe_{index}": probe for index, probe in enumerate(probes(gpu.architecture))}
    kernels = (kernel(symbol, probe, threads) for symbol, probe in named.items())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probes.ptx")
        path.write_text("\n".join([".version 9.0", f".target {target}", ".address_size 64", *kernels]))
        compiled = assemble(path, target, "probe_0")
    rng = np.random.default_rng(0)
    for symbol, probe in named.items():
        given = np.array([operands(type, threads, rng) for type in probe.sources])
        interpreter = Interpreter(target)
        theirs, ours = (_results(device, compiled, symbol, probe, given) for device in (gpu, interpreter))
        differs = (theirs != ours).any(axis=0)
        thread = differs.argmax()
        first = (
            f"thread {thread} has {_shown(given[:, thread])}; the GPU gives {_shown(theirs[:, thread])}, "
            f"and the interpreter {_shown(ours[:, thread])}"
        )
        yield Comparison(probe.name, int(differs.sum()), first, bool(interpreter.caveats))


def agrees(gpu: Gpu, threads: int = THREADS) -> bool:
    found = list(comparisons(gpu, threads))
    differing = [each for each in found if each.differing]
    print(
        f"On {gpu.name}, {len(found) - len(differing)} of {len(found)} instructions give the interpreter's "
        f"bits in all {threads:,} threads."
    )
    for instruction, count, first, may_differ in differing:
        print(f"{instruction} {'differs, as it may,' if may_differ else 'DIFFERS'} in {count:,}: {first}.")
    return all(each.may_differ for each in differing)
