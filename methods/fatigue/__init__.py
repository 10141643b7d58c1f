"""The Fatigue Index: a monitor for `generate()`, its presets, and the repetition that it should track.

From "Cognitive Fatigue in Autoregressive Transformers" (Marwah et al., arXiv 2605.30981).
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
