"""Mirror mean-field Langevin dynamics: minimise F(μ) + λ∫μ log μ over distributions on a convex set.

From "Mirror Mean-Field Langevin Dynamics", ICML 2026, arXiv 2505.02621. docs/methods/mmfld.md says what
is reconstructed, and what is ours. Names load on first use, and need torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
