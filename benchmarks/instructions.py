"""Counts the machine instructions of the shipped kernels with cuobjdump. It needs no GPU, and gives no times.

A loop costs its longest path, leaving out the rare paths that call a subroutine or divide. The exit status is
1 if a target is missed.
"""

import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cuda import pathfinder

from hwbed.core.errors import InputError, missing_extra
from hwbed.emu.cuda.compiler import nvrtc_version
from hwbed.emu.cuda.kernels import blocks_per_warp, program

ARCHITECTURES = ("sm_80", "sm_90", "sm_120")
QUANTIZER_TARGETS = {("quantize_nvfp4_bfloat16", "sm_120"): 12, ("quantize_mixfp4_bfloat16", "sm_90"): 24}
SIDES = (8192, 1024)
"""Of a square tensor. The targets are for the first, which is the size that `run.py gpu` times."""
W4A4_INNER_ROUNDS = 4
_LEAVING = ("BRA", "CALL", "EXIT", "RET")
_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+ )?\s*(\w+)(.*?);")


class Instruction(NamedTuple):
    name: str
    target: int | None
    """The index of the instruction that it may jump to."""
    falls_through: bool


def parsed(listing: str) -> list[Instruction]:
    code = []
    for _, guard, name, operands in _LINE.findall(listing):
        target = int(operands.rpartition("0x")[2], 16) // 16 if name == "BRA" else None
        is_conditional = bool(guard) or (name == "BRA" and "," in operands)
        code.append(Instruction(name, target, name not in _LEAVING or is_conditional))
    return code


@functools.cache
def machine_code(file: str, architecture: str) -> dict[str, list[Instruction]]:
    tool = pathfinder.find_nvidia_binary_utility("cuobjdump")
    if tool is None:
        raise missing_extra("cuobjdump is not installed", "nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernels.cubin")
        cubin.write_bytes(program(file, architecture).cubin)
        listing = subprocess.check_output([tool, "-sass", cubin], text=True)
    return {each.split()[0]: parsed(each) for each in listing.split("Function : ")[1:]}


def longest_paths(code: list[Instruction], start: int, avoided: str = "") -> dict[int, list[str]]:
    """Return the longest way from `start` to each instruction that it reaches with no jump back."""
    paths = {start: [code[start].name]}
    for index, (name, target, falls_through) in enumerate(code[start:-1], start):
        if index not in paths or name == avoided:
            continue
        for after in (index + 1 if falls_through else None, target):
            if after is not None and after > index and len(paths[index]) >= len(paths.get(after, ())):
                paths[after] = [*paths[index], code[after].name]
    return paths


def loops(code: list[Instruction]) -> list[tuple[list[str], list[str]]]:
    """Return the way to each of a kernel's loops, and the way round it. The longest loop is first."""
    found = []
    reached = longest_paths(code, 0)
    for end, (_, start, _) in enumerate(code):
        if start is not None and start < end and start in reached:
            body = longest_paths(code, start, "FCHK").get(end)  # FCHK begins a division.
            if body:
                found.append((reached[start][:-1], body))
    return sorted(found, key=lambda each: -len(each[1]))


def quantizers() -> Iterator[tuple[str, bool]]:
    sides = "".join(f"{f'all, {side}²':>12}" for side in SIDES)
    yield f"{'Instructions for each value':<46}{'in the loop':>12}{sides}", True
    values_per_thread = [16 * blocks_per_warp(side**2 // 16) // 32 for side in SIDES]
    for architecture in ARCHITECTURES:
        for symbol, code in sorted(machine_code("quantize", architecture).items()):
            before, body = loops(code)[0]
            each = len(body) / 16
            totals = [each + len(before) / values for values in values_per_thread]
            line = f"{architecture:<8}{symbol:<38}" + "".join(f"{count:12.1f}" for count in (each, *totals))
            if target := QUANTIZER_TARGETS.get((symbol, architecture)):
                line += f"  target {target}: {'met' if totals[0] <= target else 'MISSED'}"
            yield line, not target or totals[0] <= target


def _tensor_core_products(path: list[str]) -> int:
    return sum(name.endswith("MMA") for name in path)


def products() -> Iterator[tuple[str, bool]]:
    yield f"{'Instructions for each tensor-core product':<46}{'all':>12}{'additions':>13}", True
    for architecture in ARCHITECTURES:
        for file in ("gemm_w4a4", "gemm_w4a16", *(["gemm_native"] if architecture == "sm_120" else [])):
            for symbol, code in sorted(machine_code(file, architecture).items()):
                path, *inner = (body for _, body in loops(code) if _tensor_core_products(body))
                if inner:
                    path = path + inner[-1] * (W4A4_INNER_ROUNDS - 1)
                count = _tensor_core_products(path)
                figures = f"{len(path) / count:12.1f}{path.count('FADD') / count:13.1f}"
                yield f"{architecture:<8}{symbol:<38}{figures}", True


def main() -> int:
    met = True
    try:
        print(f"Counted in the machine code that NVRTC {nvrtc_version()} makes. No GPU ran.")
        for table in (quantizers(), products()):
            print()
            for line, is_met in table:
                print(line, flush=True)
                met &= is_met
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
