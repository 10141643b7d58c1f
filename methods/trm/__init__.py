"""Trust Region Masking: leave out of a policy update every response that strays from its rollout policy.

From Li et al., "Trust Region Masking for Long-Horizon LLM Reinforcement Learning", ICML 2026,
arXiv 2512.23075. docs/methods/trm.md says what is reconstructed. Names load on first use; all but
`TrustRegion`, `error_bounds` and `Bounds` need torch, and `TrmTrainer` needs TRL.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
