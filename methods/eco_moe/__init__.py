"""ECo-MoE: evolves robots' bodies, while one mixture of experts, gated by the body, learns to control them.

From Wang, Li, Guo and Kriegman, "ECo-MoE: Embodiment-Conditioned Mixture of Experts Increases the
Evolvability of Robots", arXiv 2605.24225. docs/methods/eco-moe.md says what is reconstructed, and what is
ours. Names load on first use, and need torch, mujoco, cma and safetensors.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.eco_moe.champion import Champion, Walk
    from hwbed.methods.eco_moe.demo import Demo, pretrain
    from hwbed.methods.eco_moe.evolution import Evolution, evolve
    from hwbed.methods.eco_moe.plan import Search, Task, Training
    from hwbed.methods.eco_moe.walkers import walker

__all__ = [
    "Champion",
    "Demo",
    "Evolution",
    "Search",
    "Task",
    "Training",
    "Walk",
    "evolve",
    "pretrain",
    "walker",
]

_HOMES = {
    "Champion": "champion",
    "Demo": "demo",
    "Evolution": "evolution",
    "Search": "plan",
    "Task": "plan",
    "Training": "plan",
    "Walk": "champion",
    "evolve": "evolution",
    "pretrain": "demo",
    "walker": "walkers",
}
__getattr__ = lazy_names(__name__, _HOMES)
