"""How far a response may stray from its rollout policy."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from hwbed.core.errors import InputError, require_choice


def require_number(name: str, value: object, *, zero: bool = False) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 <= number < math.inf or not (zero or number):
        wanted = "0 or more" if zero else "above 0"
        raise InputError(f"{name} must be a finite number, {wanted}; got {value!r}.")


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number, 1 or more; got {value!r}.")


@dataclass(frozen=True, kw_only=True)
class TrustRegion:
    """Limits on a response's token KL, in nats. It is accepted if it is within all that are given."""

    max_kl: float | None = None
    mean_kl: float | None = None

    def __post_init__(self) -> None:
        if self.max_kl is None and self.mean_kl is None:
            raise InputError("a trust region needs max_kl, mean_kl or both.")
        for name, limit in vars(self).items():
            if limit is not None:
                require_number(name, limit)


PAPER = {
    "max": TrustRegion(max_kl=0.05),
    "mean": TrustRegion(mean_kl=0.001),
    "combined": TrustRegion(max_kl=0.1, mean_kl=0.002),
}


def as_region(region: str | TrustRegion) -> TrustRegion:
    if isinstance(region, TrustRegion):
        return region
    if not isinstance(region, str):
        raise InputError(f"region must be {', '.join(PAPER)} or a TrustRegion; got {region!r}.")
    require_choice("region", region, PAPER)
    return PAPER[region]
