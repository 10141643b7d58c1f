"""How likely an error of the simulator is, given its band.

The logarithm of a real figure over the simulated one is taken to be logistic, with 90% inside the band.
Tail latencies are shifted towards worse. A test holds both shapes to the errors on families that were left
out of the fit.
"""

import math

from hwbed.core.hardware.calibration import Bands
from hwbed.serving.simulate.targets import parts_of

_BAND_ODDS = 19  # A band leaves 5% on each side.
_TAIL_PERCENT = 90
_TAIL_LEAN, _TAIL_SPREAD = 0.17, 1.2
"""A real server's slowest requests meet stalls that we do not simulate, so p99 errs more on the slow side.

These are the median and the spread of that side's held-out errors, in units of log(1 + band).
"""


def worse_by(band: float, level: float, *, is_tail: bool = False) -> float:
    """Return the factor by which a real figure is worse at most, with the chance `level`."""
    bands = math.log(level / (1 - level)) / math.log(_BAND_ODDS)
    return float((1 + band) ** (_TAIL_LEAN + _TAIL_SPREAD * bands if is_tail else bands))


def band_name(target: str) -> str:
    """Name the statistic that has a measured band, and is most like a target's."""
    percent, latency = parts_of(target)
    is_tail = percent is not None and percent >= _TAIL_PERCENT
    if latency == "e2el" and not is_tail:
        return "mean_e2el"
    return f"{'p99' if is_tail else 'mean'}_{'ttft' if latency == 'ttft' else 'tpot'}"


def room_for(target: str, bands: Bands, level: float) -> float:
    """Return the factor by which a target's real metric is worse at most, with the chance `level`."""
    name = band_name(target)
    return worse_by(getattr(bands, name), level, is_tail=name.startswith("p99"))
