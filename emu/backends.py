"""The back ends, by name. All give the same bytes.

An emulator has the functions of `reference/quantize.py`. The others run the CUDA kernels.
"""

from importlib import import_module
from types import ModuleType

from hwbed.core.errors import require_choice

_EMULATORS = {"numba": "hwbed.emu.compiled.backend", "numpy": "hwbed.emu.reference.quantize"}
KERNEL_BACKENDS = ("ptx", "cuda")


def runs_kernels(name: str) -> bool:
    require_choice("backend", name, (*_EMULATORS, *KERNEL_BACKENDS))
    return name in KERNEL_BACKENDS


def load_backend(name: str) -> ModuleType:
    return import_module(_EMULATORS[name])
