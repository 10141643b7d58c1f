"""How many experts per token to train with: a convergence bound, its fit, and a training step's time.

After Zhu, Shi, Wei, Wang, Zhou and Zhang, "Rethinking Convergence in MoE Training: The Role of Routing
Sparsity", ICML 2026. `docs/moe.md` lists what is reconstructed. The torch layer is `layer.SparseMoe`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
