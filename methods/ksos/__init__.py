"""Adaptive asymmetric prediction intervals for any regressor, from kernel sum-of-squares (kSoS) bands.

From Allain, Da Veiga and Staber, "Asymmetric conformal prediction with penalized kernel sum-of-squares",
ICML 2026, arXiv 2601.22834. docs/methods/ksos-conformal.md says what is reconstructed. Names load on first
use, and need torch and scikit-learn.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.ksos.bands import Bands, fit_bands
    from hwbed.methods.ksos.estimator import KsosRegressor

__all__ = ["Bands", "KsosRegressor", "fit_bands"]

__getattr__ = lazy_names(__name__, {"Bands": "bands", "KsosRegressor": "estimator", "fit_bands": "bands"})
