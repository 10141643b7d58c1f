"""hwbed: will this method pay off on my GPU, with my workload?

Names load on first use, so that importing the package, and `hwbed --help`, stay quick.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.core.errors import InputError
    from hwbed.core.gpu import load_gpu
    from hwbed.core.model_catalog import load_model
    from hwbed.results import Results
    from hwbed.sweep.run import run

__all__ = ["InputError", "Results", "load_gpu", "load_model", "run"]

_HOMES = {
    "InputError": "core.errors",
    "Results": "results",
    "load_gpu": "core.gpu",
    "load_model": "core.model_catalog",
    "run": "sweep.run",
}
__getattr__ = lazy_names(__name__, _HOMES)
