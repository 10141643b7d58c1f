"""ECo-MoE: evolves robots' bodies, while one mixture of experts, gated by the body, learns to control them.

From Wang, Li, Guo and Kriegman, "ECo-MoE: Embodiment-Conditioned Mixture of Experts Increases the
Evolvability of Robots", arXiv 2605.24225. docs/methods/eco-moe.md says what is reconstructed, and what is
ours. Names load on first use, and need torch, mujoco, cma and safetensors.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
