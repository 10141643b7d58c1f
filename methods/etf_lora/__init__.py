"""ETF-LoRA: start a LoRA adapter from an equiangular tight frame, or from a tight frame that comes near one.

From Ding et al., "Towards Understanding the Dynamics of Low-Rank Adaptation", PMLR 306.
docs/methods/etf-lora.md says what is reconstructed. Names load on first use, because they need torch.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.etf_lora.frames import Frame, build_frame
    from hwbed.methods.etf_lora.geometry import coherence, gradient_capture, welch_bound
    from hwbed.methods.etf_lora.initialization import initialize

__all__ = ["Frame", "build_frame", "coherence", "gradient_capture", "initialize", "welch_bound"]

_HOMES = {
    "Frame": "frames",
    "build_frame": "frames",
    "coherence": "geometry",
    "gradient_capture": "geometry",
    "initialize": "initialization",
    "welch_bound": "geometry",
}
__getattr__ = lazy_names(__name__, _HOMES)
