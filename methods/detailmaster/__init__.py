"""DetailMaster: does a text-to-image model follow a long prompt? The benchmark's construction and scoring.

From Jiao et al., "DetailMaster: Can Your Text-to-Image Model Handle Long Prompts?", ICML 2026, arXiv
2505.16915. docs/methods/detailmaster.md says what is reconstructed, and what is ours. Names load on first
use. They need the `vision` extra, and `generate` the `diffusers` extra.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
