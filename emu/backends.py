"""The back ends, by name. Each has the functions of `reference.py`, and gives the same bytes."""

from importlib import import_module
from types import ModuleType

from hwbed.core.errors import require_choice

_MODULES = {"numba": "hwbed.emu.fast", "numpy": "hwbed.emu.reference"}


def load_backend(name: str) -> ModuleType:
    require_choice("backend", name, _MODULES)
    return import_module(_MODULES[name])
