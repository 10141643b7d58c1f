"""Mirror mean-field Langevin dynamics: minimise F(μ) + λ∫μ log μ over distributions on a convex set.

From "Mirror Mean-Field Langevin Dynamics", ICML 2026, arXiv 2505.02621. docs/methods/mmfld.md says what
is reconstructed, and what is ours. Names load on first use, and need torch.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.mmfld.balls import Ball, Box
    from hwbed.methods.mmfld.dynamics import Run, RunStopped, StepWarning, minimize
    from hwbed.methods.mmfld.network import TwoLayerNetwork
    from hwbed.methods.mmfld.simplex import Simplex
    from hwbed.methods.mmfld.spectraplex import Spectraplex

__all__ = [
    "Ball",
    "Box",
    "Run",
    "RunStopped",
    "Simplex",
    "Spectraplex",
    "StepWarning",
    "TwoLayerNetwork",
    "minimize",
]

_HOMES = {
    "Ball": "balls",
    "Box": "balls",
    "Run": "dynamics",
    "RunStopped": "dynamics",
    "Simplex": "simplex",
    "Spectraplex": "spectraplex",
    "StepWarning": "dynamics",
    "TwoLayerNetwork": "network",
    "minimize": "dynamics",
}
__getattr__ = lazy_names(__name__, _HOMES)
