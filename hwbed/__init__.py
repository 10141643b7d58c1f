"""hwbed: will this method pay off on my GPU, with my workload?

Names load on first use, so that importing the package, and `hwbed --help`, stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hwbed.core.errors import InputError
    from hwbed.core.gpu import load_gpu
    from hwbed.core.model_catalog import load_model
    from hwbed.results import Results
    from hwbed.runner import run

__all__ = ["InputError", "Results", "load_gpu", "load_model", "run"]

_HOMES = {
    "InputError": "core.errors",
    "Results": "results",
    "load_gpu": "core.gpu",
    "load_model": "core.model_catalog",
    "run": "runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hwbed' has no attribute '{name}'")
    return getattr(import_module(f"hwbed.{_HOMES[name]}"), name)
