"""Where a kernel is checked: on a GPU if there is one that can run it, and else on the interpreter."""

from dataclasses import dataclass

from hwbed.core.errors import InputError
from hwbed.emu.cuda.device import DEFAULT_ARCHITECTURE
from hwbed.emu.cuda.gpu import Gpu
from hwbed.methods.kernels.task import Subject

BACKENDS = ("auto", "ptx", "cuda")


@dataclass(frozen=True)
class Target:
    backend: str
    """ptx, cuda or python."""
    architecture: str = ""
    about: str = ""
    """The GPU's name, or why none is used."""


def choose_target(subject: Subject, backend: str, architecture: str | None) -> Target:
    if subject.is_python:
        return Target("python")
    wanted = architecture or subject.architecture
    if backend == "ptx":
        return Target("ptx", wanted or DEFAULT_ARCHITECTURE, "the ptx back end was asked for")
    try:
        gpu = Gpu()
        if wanted and wanted.rstrip("af") != gpu.architecture:
            raise InputError(f"{gpu.name} is {gpu.architecture}: it cannot run code for {wanted}.")
    except InputError as error:
        if backend == "cuda":
            raise
        return Target("ptx", wanted or DEFAULT_ARCHITECTURE, error.message.split(":")[0])
    return Target("cuda", wanted or gpu.architecture, gpu.name)
