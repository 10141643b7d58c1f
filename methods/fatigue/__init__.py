"""The Fatigue Index: a monitor for `generate()`, its presets, and the repetition that it should track.

From "Cognitive Fatigue in Autoregressive Transformers" (Marwah et al., arXiv 2605.30981).
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.fatigue.calibration import calibrate
    from hwbed.methods.fatigue.index import PUBLISHED, Preset, Reading
    from hwbed.methods.fatigue.monitor import Monitor
    from hwbed.methods.fatigue.quality import repetition

__all__ = ["PUBLISHED", "Monitor", "Preset", "Reading", "calibrate", "repetition"]

_HOMES = {
    "PUBLISHED": "index",
    "Monitor": "monitor",
    "Preset": "index",
    "Reading": "index",
    "calibrate": "calibration",
    "repetition": "quality",
}
__getattr__ = lazy_names(__name__, _HOMES)
