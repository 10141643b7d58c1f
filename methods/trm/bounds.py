"""The paper's three bounds on the error of the surrogate objective.

With rewards in [0, 1], J the expected reward and ρ_t = π_θ(y_t|c_t) / π_roll(y_t|c_t):

    L = E_roll[R · Σ_t (ρ_t − 1)]        Error = J(π_θ) − J(π_roll) − L
"""

import math
from dataclasses import dataclass

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError

NAMES = {"classical": "Classical", "pinsker_marginal": "Pinsker-Marginal", "mixed": "Mixed"}


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """Each bounds |Error|. An update is sure to improve the policy if L exceeds the tightest."""

    classical: float
    """T(T − 1)δ"""
    pinsker_marginal: float
    """(4/3) T^1.5 δ"""
    mixed: float
    """2T √(δ · D_seq)"""

    @property
    def tightest(self) -> float:
        """The smallest of the three."""
        return min(self.classical, self.pinsker_marginal, self.mixed)


def error_bounds(length: int, max_kl: float, *, sequence_kl: float | None = None) -> Bounds:
    """Bound the error for responses of at most T = `length` tokens.

    `max_kl` is δ, the largest token KL in any context that the rollout policy can reach. The largest in
    a sample is below it, and so certifies nothing. `sequence_kl` is D_seq, the expected sum of a
    response's token KLs; by default it is Tδ, the most that it can be.
    """
    require_count("length", length)
    require_number("max_kl", max_kl, zero=True)
    most = length * max_kl
    if sequence_kl is None:
        sequence_kl = most
    require_number("sequence_kl", sequence_kl, zero=True)
    if sequence_kl > most * (1 + 1e-5):  # A sum in float32 may pass it by rounding.
        raise InputError(f"sequence_kl cannot exceed length × max_kl = {most:g}; got {sequence_kl:g}.")
    return Bounds(
        classical=float(most * (length - 1)),
        pinsker_marginal=float(4 / 3 * length**1.5 * max_kl),
        mixed=float(2 * length * math.sqrt(max_kl * sequence_kl)),
    )
