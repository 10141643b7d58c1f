"""Predictive variational inference: fit the distribution of parameters whose mixture predicts best.

From Lai, Linero and Yao, "Predictive variational inference: Learn the predictively optimal posterior
distribution", ICML 2026, arXiv 2410.14843. docs/methods/pvi.md says what is reconstructed. Names load on
first use, and need torch.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.pvi.diagnosis import diagnose
    from hwbed.methods.pvi.fitted import Fit
    from hwbed.methods.pvi.fitting import FitWarning, fit, fit_vi
    from hwbed.methods.pvi.model import Model

__all__ = ["Fit", "FitWarning", "Model", "diagnose", "fit", "fit_vi"]

_HOMES = {
    "Fit": "fitted",
    "FitWarning": "fitting",
    "Model": "model",
    "diagnose": "diagnosis",
    "fit": "fitting",
    "fit_vi": "fitting",
}
__getattr__ = lazy_names(__name__, _HOMES)
