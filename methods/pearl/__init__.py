"""PEARL: differentially private answers from a corpus, regulated by the confidence gap.

From Joo, Koh and Jung, "PEARL: Differentially Private and Entropy-Aware Regulated Language Generation",
ICML 2026. Every constant is reconstructed: docs/methods/pearl.md says what is ours.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
