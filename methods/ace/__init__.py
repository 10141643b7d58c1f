"""Adaptive Complementary Exploration: trains a GFlowNet beside an explorer of what it samples too little.

From Dall'Antonia, da Silva, Csillag, Lahlou and Mesquita, "Avoid What You Know: Divergent Trajectory Balance
for GFlowNets", ICML 2026, arXiv 2602.17827. docs/methods/ace.md says what is reconstructed, and what is ours.
Names load on first use, and need torch.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.ace.checks import check_environment
    from hwbed.methods.ace.environment import Environment
    from hwbed.methods.ace.environments import BitSequences, Hypergrid, Knapsack
    from hwbed.methods.ace.exact import Exact
    from hwbed.methods.ace.sampler import Sampler
    from hwbed.methods.ace.training import Run, TrainingStopped, train

__all__ = [
    "BitSequences",
    "Environment",
    "Exact",
    "Hypergrid",
    "Knapsack",
    "Run",
    "Sampler",
    "TrainingStopped",
    "check_environment",
    "train",
]

_HOMES = {
    "BitSequences": "environments",
    "Environment": "environment",
    "Exact": "exact",
    "Hypergrid": "environments",
    "Knapsack": "environments",
    "Run": "training",
    "Sampler": "sampler",
    "TrainingStopped": "training",
    "check_environment": "checks",
    "train": "training",
}
__getattr__ = lazy_names(__name__, _HOMES)
