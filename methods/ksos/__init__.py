"""Adaptive asymmetric prediction intervals for any regressor, from kernel sum-of-squares (kSoS) bands.

From Allain, Da Veiga and Staber, "Asymmetric conformal prediction with penalized kernel sum-of-squares",
ICML 2026, arXiv 2601.22834. docs/methods/ksos-conformal.md says what is reconstructed. Names load on first
use, and need torch and scikit-learn.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
