"""How likely an error of the simulator is, given its band.

The logarithm of a real figure over the simulated one is taken to be logistic, with 90% inside the band.
A test holds that shape to the errors on families that were left out of the fit.
"""

import math

from hwbed.core.hardware.calibration import Bands
from hwbed.serving.simulate.targets import parts_of

_BAND_ODDS = 19  # A band leaves 5% on each side.
_TAIL_PERCENT = 90


def worse_by(band: float, level: float) -> float:
    """Return the factor by which a real figure is worse at most, with the chance `level`."""
    return float((1 + band) ** (math.log(level / (1 - level)) / math.log(_BAND_ODDS)))


def band_name(target: str) -> str:
    """Name the statistic that has a measured band, and is most like a target's."""
    percent, latency = parts_of(target)
    is_tail = percent is not None and percent >= _TAIL_PERCENT
    if latency == "e2el" and not is_tail:
        return "mean_e2el"
    return f"{'p99' if is_tail else 'mean'}_{'ttft' if latency == 'ttft' else 'tpot'}"


def band_of(bands: Bands, target: str) -> float:
    return float(getattr(bands, band_name(target)))
