"""3D visual grounding, with text-aware feature tuning (TFT) and decomposed spectral geometry (DSG).

From He et al., "DSGCR: Decomposed Spectral Geometry-Aware Cross-Modal Semantic Representation for 3D Visual
Grounding", PMLR 306. Both modules' formulas are our reconstruction, and the model around them is ours: see
docs/methods/tft-dsg.md. Names load on first use, and need the `vision` extra.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
