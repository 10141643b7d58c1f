"""Privacy budgets, kept in zero-concentrated differential privacy (zCDP), whose ρ adds up.

ρ-zCDP implies (ρ + 2√(ρ ln(1/δ)), δ)-DP (Bun and Steinke, 2016). Neighbouring corpora differ by
adding or removing one document.
"""

import math
import threading

from hwbed.core.arguments import require_number
from hwbed.core.errors import InputError

ROUNDING = 1e-9
"""The share by which a sum of floats may pass the cap that it was divided from."""
LEGIBLE = 0.95
"""Text is garbled if a token that every shard is sure of is drawn less often than this."""


class BudgetError(InputError):
    """An answer would cost more privacy than is left. Nothing was read or spent."""


def rho_of(epsilon: float, delta: float) -> float:
    require_number("epsilon", epsilon)
    require_number("delta", delta)
    if delta >= 1:
        raise InputError(f"delta must be below 1; got {delta!r}.")
    log = -math.log(delta)
    return (epsilon / (math.sqrt(log + epsilon) + math.sqrt(log))) ** 2  # (√(L+ε) − √L)², without cancelling


def epsilon_of(rho: float, delta: float) -> float:
    return rho + 2 * math.sqrt(rho * -math.log(delta))


def token_epsilon(rho: float) -> float:
    """Return the range ε₀ that an exponential mechanism may have for ρ = ε₀²/8 (Cesar and Rogers, 2021)."""
    return math.sqrt(8 * rho)


def gaussian_sigma(sensitivity: float, rho: float) -> float:
    """Return the deviation that hides a move of this Euclidean length, for ρ."""
    return sensitivity / math.sqrt(2 * rho)


def best_token_probability(vocabulary: int, shards: int, rho: float) -> float:
    """Return the most probable that a token can be, at ρ a token: when every shard is sure of it."""
    return 1 / (1 + (vocabulary - 1) * math.exp(-shards * token_epsilon(rho) / 2))


def legible_shards(vocabulary: int, rho: float) -> int:
    """Return the fewest shards at which `best_token_probability` reaches `LEGIBLE`."""
    return math.ceil(2 * math.log((vocabulary - 1) * LEGIBLE / (1 - LEGIBLE)) / token_epsilon(rho))


class Ledger:
    """A cap of (`epsilon`, `delta`) on all the answers from one corpus, and what they have spent.

    Objects that read the same documents must share one. It lives in memory: store `spent_rho` before
    showing an answer, and pass it back in after a restart. Threads may share it.
    """

    def __init__(self, *, epsilon: float, delta: float = 1e-5, spent_rho: float = 0.0) -> None:
        self._cap, self._delta = rho_of(epsilon, delta), delta
        if spent_rho != 0:
            require_number("spent_rho", spent_rho)
        self._spent, self._lock = float(spent_rho), threading.Lock()

    @property
    def delta(self) -> float:
        """The δ at which every ε here is stated."""
        return self._delta

    @property
    def spent_rho(self) -> float:
        """The ρ that has been charged so far."""
        return self._spent

    @property
    def remaining_epsilon(self) -> float:
        """The largest ε that one more answer may have."""
        left = self._cap - self._spent
        return epsilon_of(left, self._delta) if left > self._cap * ROUNDING else 0.0

    def charge(self, epsilon: float) -> None:
        """Spend the ρ of one answer, or raise `BudgetError` and spend nothing."""
        rho = rho_of(epsilon, self._delta)
        with self._lock:
            if self._spent + rho > self._cap * (1 + ROUNDING):
                cap = epsilon_of(self._cap, self._delta)
                raise BudgetError(
                    f"an answer at ε = {epsilon:g} would pass the ledger's cap of ε = {cap:g}. "
                    f"What is left pays for ε = {math.floor(self.remaining_epsilon * 1000) / 1000:g}."
                )
            self._spent += rho
