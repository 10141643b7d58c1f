"""Predictive variational inference: fit the distribution of parameters whose mixture predicts best.

From Lai, Linero and Yao, "Predictive variational inference: Learn the predictively optimal posterior
distribution", ICML 2026, arXiv 2410.14843. docs/methods/pvi.md says what is reconstructed. Names load on
first use, and need torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
