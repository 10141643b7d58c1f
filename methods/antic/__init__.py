"""ANTIC: compresses a simulation in one pass, as the weights of a neural field that follows it.

From "ANTIC: Adaptive Neural Temporal In Situ Compressor", Cranganore et al., arXiv 2604.09543.
docs/methods/antic.md specifies the file, and says what is ours. Names load on first use, and most need torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
