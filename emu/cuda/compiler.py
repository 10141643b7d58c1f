"""Compiles CUDA C++ with NVRTC, which needs no GPU and no driver.

CuPy's own compiler always adds -ftz=true, which flushes subnormals. So both back ends take what
this module makes: the GPU its cubin, and the interpreter the PTX that the cubin was assembled from.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hwbed.core.errors import InputError, missing_extra, suggest
from hwbed.core.io.files import read_text
from hwbed.emu.ptx.syntax import Module

SOURCES = Path(__file__).parent
_C_HEADERS = ("stdint", "stddef", "stdlib", "stdio", "stdbool", "string", "math", "float", "limits", "assert")
_CPP_HEADERS = ("type_traits", "limits", "utility", "array")
_MOST_LOG_LINES = 20


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class Program:
    architecture: str
    ptx: str
    cubin: bytes
    resources: dict[str, Resources]
    """What the assembler reports for each kernel, by its symbol."""
    symbol: str
    """Of the kernel that was asked for by its C++ name, if any."""

    @functools.cached_property
    def module(self) -> Module:
        return Module(self.ptx, _toolkit()[1])


@functools.cache
def _toolkit() -> tuple[Any, str | None]:
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
        return nvrtc, pathfinder.find_nvidia_header_directory("cudart")
    except (ImportError, AttributeError, RuntimeError) as error:
        packages = "cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-cuda-cccl"
        raise missing_extra(
            "the CUDA kernels need NVRTC, which runs on Linux and Windows", packages
        ) from error


def nvrtc_version() -> str:
    return "{}.{}".format(*_toolkit()[0].nvrtcVersion()[1:])


def checked_architecture(name: object) -> str:
    """Return a name such as sm_90 or sm_120a. The kernels need cp.async, so sm_80 is the least."""
    known = [f"sm_{number}" for number in _toolkit()[0].nvrtcGetSupportedArchs()[1] if number >= 80]
    text = f"sm_{str(name).lower().removeprefix('sm').lstrip('_')}"
    if text not in known and (text[-1] not in "af" or text[:-1] not in known or text[3] == "8"):
        raise InputError(
            f"unknown architecture '{name}'. Choose from: {', '.join(known)}; or one like sm_120a."
        )
    return text


@functools.cache
def _stand_in_headers() -> dict[bytes, bytes]:
    """NVRTC has no standard library. CUDA's own has the C++ templates, under another namespace."""
    names = ["cuda.h", *(form.format(name) for name in _C_HEADERS for form in ("{}.h", "c{}"))]
    texts = dict.fromkeys(names, (SOURCES / "standard.cuh").read_text(encoding="utf-8"))
    for name in _CPP_HEADERS:
        texts[name] = f"#include <cuda/std/{name}>\nnamespace std {{ using namespace cuda::std; }}\n"
    return {name.encode(): text.encode() for name, text in texts.items()}


def compile_source(path: Path, architecture: str, options: Sequence[str] = (), entry: str = "") -> Program:
    """Compile a file. `entry` is a kernel's C++ name, with any template arguments."""
    nvrtc, include = _toolkit()
    names, headers = map(list, zip(*_stand_in_headers().items(), strict=True))
    flags = [f"-arch={architecture}", "-lineinfo", "--ptxas-options=-v", f"-I{path.parent}", *options]
    if include:
        flags += [f"-I{include}", f"-I{include}/cccl"]
    _, program = nvrtc.nvrtcCreateProgram(read_text(path).encode(), bytes(path), len(names), headers, names)

    def output(kind: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return bytes(buffer)

    try:
        if entry:
            nvrtc.nvrtcAddNameExpression(program, entry.encode())
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log, ptx = (output(kind).rstrip(b"\0").decode(errors="replace") for kind in ("ProgramLog", "PTX"))
        if not failed:
            symbol = nvrtc.nvrtcGetLoweredName(program, entry.encode())[1].decode() if entry else ""
            return Program(architecture, ptx, output("CUBIN"), _resources(log), symbol)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if entry and "__nv_name_map" in log:  # If the file compiles without it, the name is the fault.
        compile_source(path, architecture, options)
        kernels = re.findall(r"__global__[^;{]*?(\w+)\s*\((?![^;{]*?\)\s*\w+\s*\()", read_text(path))
        known = (
            suggest(entry, kernels) if kernels and entry not in kernels else "Give any template arguments."
        )
        raise InputError(f"{path.name} has no kernel '{entry}'. {known}", key=("entry",))
    errors = [line for line in log.splitlines() if line.strip() and " info " not in line]
    shown = "\n".join(errors[:_MOST_LOG_LINES])
    raise InputError(f"this does not compile for {architecture}.{_advice(log)}\n{shown}", where=str(path))


def _advice(log: str) -> str:
    if "host function" in log or "open source file" in log:
        return " Put host code under `#ifndef __CUDACC_RTC__`, and headers' folders in `options`, as -I."
    if "not supported on .target" in log:
        return " Set `architecture` to one that has it, such as sm_120a."
    return ""


def _resources(log: str) -> dict[str, Resources]:
    def figure(pattern: str, text: str) -> int:
        return int(found[1]) if (found := re.search(pattern, text)) else 0

    patterns = (
        r"Used (\d+) reg",
        r"(\d+) bytes spill stores",
        r"(\d+) bytes stack frame",
        r"(\d+) bytes smem",
    )
    reports = (each.split("'", 1) for each in log.split("Compiling entry function '")[1:])
    return {symbol: Resources(*(figure(pattern, text) for pattern in patterns)) for symbol, text in reports}
