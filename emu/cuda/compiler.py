"""Compiles CUDA C++ with NVRTC, which needs no GPU and no driver.

CuPy's own compiler always adds -ftz=true, which flushes subnormals. So both back ends take what
this module makes: the GPU its cubin, and the interpreter the PTX that the cubin was assembled from.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from hwbed.core.errors import InputError, missing_extra, suggest
from hwbed.core.io.files import read_text
from hwbed.emu.cuda.device_code import device_code
from hwbed.emu.cuda.tokens import NAME
from hwbed.emu.ptx.syntax import Module

SOURCES = Path(__file__).parent
_C_HEADERS = ("stdint", "stddef", "stdlib", "stdio", "stdbool", "string", "math", "float", "limits", "assert")
_CPP_HEADERS = (
    *("array", "bit", "concepts", "functional", "initializer_list", "limits", "numeric", "optional", "span"),
    *("tuple", "type_traits", "utility"),
)
_ALGORITHMS = ("min", "max", "clamp")
_CUB_FOR_KERNELS = ("block/block_reduce", "block/block_scan", "block/block_load", "block/block_store")
_FOR_KERNELS = re.compile(
    r"cuda_(fp\d+|bf16|pipeline\w*|awbarrier\w*|runtime)\.h|(mma|math_constants|cuComplex)\.h"
    r"|cooperative_groups.*|(cuda|nv|cub|thrust)/.*"
)
"""The toolkit's headers that hold device code."""
_INCLUDE_PATH = re.compile(r"(?:-I ?|--include-path=)(.+)")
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
    caveat: str = ""
    """Why the user's own build may give other code."""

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
        packages = "cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-cuda-cccl nvidia-cuda-crt"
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
def _stand_in_headers() -> dict[str, str]:
    """NVRTC has no standard library. CUDA's own has the C++ templates, under another namespace."""
    names = ["cuda.h", *(form.format(name) for name in _C_HEADERS for form in ("{}.h", "c{}"))]
    texts = dict.fromkeys(names, (SOURCES / "standard.cuh").read_text(encoding="utf-8"))
    included = {name: [f"cuda/std/{name}"] for name in _CPP_HEADERS}
    included["algorithm"] = [f"cuda/std/__algorithm/{name}.h" for name in _ALGORITHMS]
    for name, headers in included.items():
        lines = "".join(f"#include <{header}>\n" for header in headers)
        texts[name] = f"{lines}namespace std {{ using namespace cuda::std; }}\n"
    texts["cub/cub.cuh"] = "".join(f"#include <cub/{name}.cuh>\n" for name in _CUB_FOR_KERNELS)
    return texts


def _is_provided(header: str) -> bool:
    return header in _stand_in_headers() or bool(_FOR_KERNELS.fullmatch(header))


class _Compiled(NamedTuple):
    program: Program | None
    log: str


def _compile(
    path: Path, text: str, headers: dict[str, str], architecture: str, options: Sequence[str], entry: str
) -> _Compiled:
    nvrtc, include = _toolkit()
    headers = _stand_in_headers() | headers
    names, texts = ([each.encode() for each in part] for part in (headers, headers.values()))
    flags = [f"-arch={architecture}", "-lineinfo", "--ptxas-options=-v", f"-I{path.parent}", *options]
    if include:
        flags += [f"-I{include}", f"-I{include}/cccl"]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), bytes(path), len(names), texts, names)

    def output(kind: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return bytes(buffer)

    try:
        if entry:
            nvrtc.nvrtcAddNameExpression(program, entry.encode())
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log, ptx = (output(kind).rstrip(b"\0").decode(errors="replace") for kind in ("ProgramLog", "PTX"))
        if failed:
            return _Compiled(None, log)
        symbol = nvrtc.nvrtcGetLoweredName(program, entry.encode())[1].decode() if entry else ""
        return _Compiled(Program(architecture, ptx, output("CUBIN"), resources_in(log), symbol), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_source(
    path: Path, architecture: str, options: Sequence[str] = (), entry: str = "", appended: str = ""
) -> Program:
    """Compile a file, and any code `appended`. `entry` is a kernel's C++ name, with any template arguments.

    If the whole file does not compile, only what that kernel needs is taken from it.
    """
    text, missing = read_text(path), list[str]()
    program, log = _compile(path, f"{text}\n{appended}", {}, architecture, options, entry)
    if entry and not program:
        folders = [Path(found[1]) for each in options if (found := _INCLUDE_PATH.fullmatch(each))]
        given = NAME.findall(" ".join([entry, *(each[2:] for each in options if each[:2] in ("-D", "-U"))]))
        code = device_code(path, [path.parent, *folders], set(given), _is_provided)
        # As nvcc's --expt-relaxed-constexpr does, this lets the kernel call any constexpr function.
        relaxed = [*options, *{"-default-device"}.difference(options)]
        program, log = _compile(path, code.text + appended, code.headers, architecture, relaxed, entry)
        missing = [name for name in code.missing if not Path(_toolkit()[1] or "", name).is_file()]
        program = program and replace(program, caveat=_caveat(code.unset, missing))
    if program:
        return program
    errors = [line for line in log.splitlines() if line.strip() and " info " not in line]
    first = next((index for index, line in enumerate(errors) if "error" in line), 0)
    if errors and "__nv_name_map" in errors[first]:
        kernels = re.findall(r"__global__[^;{]*?(\w+)\s*\((?![^;{]*?\)\s*\w+\s*\()", text)
        remedy = f"Give its namespace and any template arguments ({errors[first].partition('error: ')[2]})."
        known = remedy if not kernels or set(kernels) & set(NAME.findall(entry)) else suggest(entry, kernels)
        raise InputError(f"{path.name} has no kernel '{entry}'. {known}", key=("entry",))
    shown = "\n".join(errors[first:][:_MOST_LOG_LINES])
    advice = _advice(log, missing)
    raise InputError(f"this does not compile for {architecture}.{advice}\n{shown}", where=str(path))


def _few(headers: list[str]) -> str:
    return ", ".join(headers[:4]) + (f" and {len(headers) - 4} more" if headers[4:] else "")


def _caveat(unset: list[str], missing: list[str]) -> str:
    if not unset or not missing:
        return ""
    return (
        f"its code tests {', '.join(unset)}, which nothing defines, and these headers were not found: "
        f"{_few(missing)}. Settle each macro in `options`, with -D or -U"
    )


def _advice(log: str, missing: list[str]) -> str:
    if "not supported on .target" in log:
        return " Set `architecture` to one that has it, such as sm_120a."
    if missing:
        return (
            f" These headers were not found: {_few(missing)}. If it needs one, add its folder to `include`."
        )
    return ""


def resources_in(log: str) -> dict[str, Resources]:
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
