"""SZ3, ZFP and exact frames, each on a given choice of frames and judged on all of them.

SZ3 and ZFP compress each channel of each kept frame alone, in float32, with ANTIC's scaling and clipping.
ANTIC also gains from the likeness of successive frames, so both are tried on blocks of them too.
Channels stay apart, so a block has at most four axes, which is ZFP's limit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice, pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.arrays import Floats
from hwbed.methods.antic.offline import frame_errors
from hwbed.methods.antic.selectors import Selector
from hwbed.methods.antic.series import Series
from hwbed.methods.antic.snapshots import Scaling, between
from hwbed.methods.antic.target import Target

Single = NDArray[np.float32]

_TIME_BYTES = 8
_CHANNEL_BYTES = 4 * 8 + 4  # Its scaling, and its stream's length.
_MATCH = 0.02
_MOST_TRIES = 10
_BOUNDS = (1e-5, 1e3)  # float32 cannot keep a smaller one, and a larger one leaves nothing.


def _sz3(values: Single) -> tuple[int, Single]:
    import pysz

    streams = []
    # On small arrays SZ3's own choice of predictor is often worse than plain interpolation.
    for algorithm in (pysz.szAlgorithm.INTERP_LORENZO, pysz.szAlgorithm.INTERP):
        config = pysz.szConfig()
        config.errorBoundMode, config.absErrorBound = pysz.szErrorBoundMode.ABS, 1.0
        config.cmprAlgo = algorithm
        streams.append(pysz.sz.compress(values, config)[0])
    stream = min(streams, key=len)
    return stream.nbytes, pysz.sz.decompress(stream, np.float32, values.shape)[0]


def _zfp(values: Single) -> tuple[int, Single]:
    import zfpy

    stream = zfpy.compress_numpy(values, tolerance=1.0)
    return len(stream), zfpy.decompress_numpy(stream)


# Each keeps a bound of 1. Scaling the values gives any other, where ZFP alone has only powers of two.
CODECS = {"SZ3": (_sz3, 1), "ZFP": (_zfp, 1), "SZ3 in blocks": (_sz3, 8), "ZFP in blocks": (_zfp, 8)}
"""By name, the codec and the kept frames that it takes at once."""


def selected(series: Series, selector: Selector) -> list[int]:
    rule, kept = selector.start(), {len(series) - 1}
    for frame, (_, snapshot) in enumerate(series):
        previous, current = rule(snapshot.reshape(-1, series.grid.outputs), None)
        kept.update(compress([frame - 1, frame], [previous, current]))
    return sorted(kept)


def evenly(frames: int, count: int) -> list[int]:
    return [round(place) for place in np.linspace(0, frames - 1, count)]


def _interpolated(times: Floats, kept: Sequence[int], stored: Iterator[Floats]) -> Iterator[Floats]:
    """Yield every frame, when the `kept` ones come back as `stored`."""
    yield (before := next(stored))
    for (start, end), after in zip(pairwise(kept), stored, strict=True):
        for time in times[start + 1 : end + 1]:
            yield between(before, after, (time - times[start]) / (times[end] - times[start]))
        before = after


def scores(series: Series, kept: int, size: int, errors: pd.DataFrame) -> dict[str, Any]:
    """The largest error is over the largest magnitude that its channel ever has."""
    largest = errors.groupby("channel")[["max_error", "max_value"]].max()
    return {
        "kept": kept,
        "bytes": size,
        "ratio": series.nbytes / size,
        "relative_l2": float(errors["relative_l2"].mean()),
        "max_error": float((largest["max_error"] / largest["max_value"]).max()),
    }


def exact(series: Series, kept: Sequence[int]) -> dict[str, Any]:
    size = len(kept) * series.nbytes // len(series) + _TIME_BYTES * len(series)
    errors = frame_errors(series, _interpolated(series.times, kept, series.read(kept)))
    return scores(series, len(kept), size, errors)


def _in_deviations(target: Target, scaling: Scaling) -> Floats:
    ones = np.ones_like(scaling.low)
    bounds: Floats = np.divide(target.bound(scaling), scaling.deviation, out=ones, where=scaling.varies)
    return bounds.clip(*_BOUNDS)


@dataclass
class Baseline:
    """One codec on one choice of frames. It remembers every bound that it has tried."""

    codec: str
    series: Series
    kept: Sequence[int]
    tried: dict[float, dict[str, Any]] = field(default_factory=dict)
    keeps_bounds: bool = True

    def at(self, bound: float) -> dict[str, Any]:
        """`bound` is on each point's error, over its frame's standard deviation."""
        if bound not in self.tried:
            self.tried[bound] = {"bound": bound} | self.within(Target(bound))
        return self.tried[bound]

    def within(self, target: Target) -> dict[str, Any]:
        series, sizes = self.series, [_TIME_BYTES * len(self.series)]
        errors = frame_errors(series, _interpolated(series.times, self.kept, self._stored(target, sizes)))
        return scores(series, len(self.kept), sum(sizes), errors)

    def _stored(self, target: Target, sizes: list[int]) -> Iterator[Floats]:
        """Yield the kept frames as they decode, and append their bytes to `sizes`."""
        (codec, at_once), grid = CODECS[self.codec], self.series.grid
        scaled = (Scaling.of(each.reshape(-1, grid.outputs)) for each in self.series.read(self.kept))
        while block := list(islice(scaled, at_once)):
            units = np.stack([unit for _, unit in block])  # [frame, point, channel]
            bounds = np.stack([_in_deviations(target, scaling) for scaling, _ in block])  # [frame, channel]
            sizes.append(_CHANNEL_BYTES * grid.outputs * len(block))
            for channel in np.flatnonzero(units.any((0, 1))):
                bound = bounds[:, [channel]]
                given = (units[..., channel] / bound).astype(np.float32).reshape(-1, *grid.shape).squeeze()
                size, back = codec(given)
                self.keeps_bounds &= bool(np.abs(back - given).max() <= 1.001)
                units[..., channel] = back.reshape(len(block), -1) * bound
                sizes.append(size)
            yield from (scaling.restore(unit) for (scaling, _), unit in zip(block, units, strict=True))

    def matched(self, error: float) -> dict[str, Any] | None:
        """Return the smallest result that is no worse than `error`, after a search to within 2% of it.

        Call `at` first. None means that no bound tried is so good.
        """
        for _ in range(_MOST_TRIES):
            errors = {bound: row["relative_l2"] for bound, row in self.tried.items()}
            good = max((bound for bound in errors if errors[bound] <= error), default=None)
            bad = min((bound for bound in errors if bound > (good or 0)), default=None)
            if good is not None and errors[good] >= (1 - _MATCH) * error:
                break
            aim = (1 - _MATCH / 2) * error
            if good is None or bad is None:  # The error grows a little slower than the bound.
                nearest = good or min(errors)
                factor = (aim / errors[nearest]) ** 1.3 if errors[nearest] else np.inf
                factor = np.clip(factor, 1.1, 64) if good else np.clip(factor, 1 / 64, 0.5)
                self.at(float(np.clip(nearest * factor, *_BOUNDS)))
            else:
                share = (aim - errors[good]) / (errors[bad] - errors[good])
                self.at(good + (bad - good) * min(max(share, 0.05), 0.95))
        passing = (row for row in self.tried.values() if row["relative_l2"] <= error)
        return min(passing, key=lambda row: row["bytes"], default=None)
