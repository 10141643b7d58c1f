"""Makes a program from a PTX file. nvJitLink assembles it, with no GPU, so what is run is valid PTX."""

import re
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError, missing_extra, suggest
from hwbed.core.io.files import read_text
from hwbed.emu.cuda.compiler import Program, resources_in

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INSTRUCTION = re.compile(r"(?:[;{}]|:(?!:)(?<!::))\s*(?=@|[a-z][a-z0-9]*+[.\s;])")


def target_of(path: Path) -> str | None:
    found = re.search(r"^\s*\.target\s+(sm_\d+[af]?)", read_text(path), re.MULTILINE)
    return found[1] if found else None


def assemble(path: Path, architecture: str, entry: str) -> Program:
    """`entry` is a kernel's symbol, or its C++ name if only one symbol has that."""
    text = read_text(path).replace("\r\n", "\n")
    text = _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
    cubin, log = _link(text, path, architecture)
    # A newer toolkit marks its PTX as newer whether or not it uses anything new.
    if not cubin and (newest := re.search(r"current version is '([\d.]+)'", log)):
        cubin, log = _link(re.sub(r"(?<=\.version)[ \t]+[\d.]+", f" {newest[1]}", text), path, architecture)
    if not cubin:
        shown = "\n".join(log.splitlines()[:20])
        raise InputError(f"this does not assemble for {architecture}.\n{shown}", where=str(path))
    resources = resources_in(log)
    mangled = "".join(f"{len(part)}{part}" for part in entry.split("::"))
    symbols = [entry] if entry in resources else [each for each in resources if mangled in each]
    if len(symbols) != 1:
        known = f"Choose from: {', '.join(symbols)}." if symbols else suggest(entry, resources)
        raise InputError(f"{path.name} has no one kernel '{entry}'. {known}", key=("entry",))
    return Program(architecture, _with_lines(text, path), cubin, resources, symbols[0])


def _link(text: str, path: Path, architecture: str) -> tuple[bytes, str]:
    """Return the cubin and the assembler's report, or no bytes and its errors."""
    options = [f"-arch={architecture}", "-Xptxas=-v", "-no-cache"]
    try:
        from cuda.bindings import nvjitlink

        handle = nvjitlink.create(len(options), options)
    except (ImportError, RuntimeError) as error:
        raise missing_extra("PTX files need nvJitLink", "cuda-bindings nvidia-nvjitlink") from error

    def output(kind: str) -> bytes:
        buffer: Any = bytearray(getattr(nvjitlink, f"get_{kind}_size")(handle))
        if buffer:
            getattr(nvjitlink, f"get_{kind}")(handle, buffer)
        return bytes(buffer)

    try:
        source = text.encode() + b"\0"
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, source, len(source), path.name)
        nvjitlink.complete(handle)
        return output("linked_cubin"), output("info_log").decode(errors="replace")
    except nvjitlink.nvJitLinkError:
        return b"", output("error_log").rstrip(b"\0").decode(errors="replace")
    finally:
        nvjitlink.destroy(handle)


def _with_lines(text: str, path: Path) -> str:
    """PTX that names no source lines is given its own, so that a fault has a place."""
    if re.search(r"\.loc\s", text):
        return text
    pieces, at, line = [f'.file 1 "{path.name}"\n'], 0, 1
    for found in _INSTRUCTION.finditer(text):
        line += text.count("\n", at, found.end())
        pieces += [text[at : found.end()], f".loc 1 {line} 0\n"]
        at = found.end()
    return "".join(pieces) + text[at:]
