"""The error target: how far any point of any snapshot may miss."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hwbed.core.arguments import require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.antic.snapshots import Scaling

DEFAULT_TOLERANCE = 0.01
NETWORK_ROUNDING = 1e-4
"""In standard deviations: what is kept back for a machine whose float32 network rounds differently."""
LEAST_FOR_A_NETWORK = 5 * NETWORK_ROUNDING


@dataclass(frozen=True)
class Target:
    """Either bound may be absent. If both are given, both hold."""

    tolerance: float | None = None
    """Over the channel's standard deviation in that snapshot."""
    max_error: tuple[float, ...] | None = None
    """In the data's units: one for all channels, or one for each."""

    @classmethod
    def of(cls, tolerance: Any, max_error: Any) -> Self:
        if isinstance(tolerance, str) and tolerance == "auto":
            tolerance = DEFAULT_TOLERANCE if max_error is None else None
        if tolerance is not None:
            require_number("tolerance", tolerance)
            if tolerance > 1:
                raise InputError(
                    f"tolerance is a share of the standard deviation, up to 1; got {tolerance}. "
                    "For a bound in the data's units, give `max_error`."
                )
            tolerance = float(tolerance)
        if max_error is None:
            return cls(tolerance)
        max_error = max_error.tolist() if hasattr(max_error, "tolist") else max_error
        bounds = max_error if isinstance(max_error, list | tuple) and max_error else [max_error]
        for bound in bounds:
            require_number("max_error", bound)
        return cls(tolerance, tuple(map(float, bounds)))

    def __bool__(self) -> bool:
        return bool(self.tolerance or self.max_error)

    def require_channels(self, count: int) -> None:
        if self.max_error and len(self.max_error) not in (1, count):
            raise InputError(
                f"give one max_error, or one for each channel: {count}; got {len(self.max_error)}."
            )

    def bound(self, scaling: Scaling) -> Floats:
        """Return each channel's bound in one snapshot."""
        relative = self.tolerance * scaling.deviation if self.tolerance else np.inf
        bounds: Floats = np.minimum(relative, np.broadcast_to(self.max_error or np.inf, scaling.low.shape))
        return bounds

    def room(self, values: Floats, scaling: Scaling, drift: Floats) -> Floats:
        """Return the bound, less the `drift` between machines, and less what a cast back to float32 adds."""
        bound = self.bound(scaling)
        with np.errstate(over="ignore", invalid="ignore"):
            is_single = (values.astype(np.float32) == values).all(0)
            cast = np.where(is_single, np.spacing(scaling.peak.astype(np.float32)) / 2, 0)
        # A cast to the nearest float32 at most doubles the distance from another.
        room: Floats = bound - np.fmin(cast, bound / 2) - drift
        return room
