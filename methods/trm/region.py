"""How far a response may stray from its rollout policy."""

from dataclasses import dataclass

from hwbed.core.arguments import require_number
from hwbed.core.errors import InputError, require_choice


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
WIDE = TrustRegion(max_kl=5.0, mean_kl=0.25)
"""Ours, and the default. Rounding to bfloat16 alone can take a response past the paper's limits.

It admits the noise of rounded or stale weights. It rejects a response with one token on which the
policies are opposed, as when a router flips 0.9 to 0.001 (5.9 nats), and one on which they differ throughout.
"""
REGIONS = {**PAPER, "wide": WIDE}


def as_region(region: str | TrustRegion) -> TrustRegion:
    if isinstance(region, TrustRegion):
        return region
    if not isinstance(region, str):
        raise InputError(f"region must be {', '.join(REGIONS)} or a TrustRegion; got {region!r}.")
    require_choice("region", region, REGIONS)
    return REGIONS[region]
