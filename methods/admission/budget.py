"""What a gate has left to spend, and over how many requests."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from hwbed.core.settings import NonNegative, Positive

SLOTS = 24
_DOUBT = 0.02
"""The share of a window's usual requests that counts as already seen, in judging how busy this one is."""


@dataclass(slots=True)
class Budget:
    remaining: list[float]
    """Below zero only if requests used more than they were charged."""
    reserved: list[NonNegative]
    """What `at_most` has charged through `offer`, and `refund` may return."""
    held: list[float]
    """What open tickets were charged above their estimates. It is expected back."""

    def take(self, charged: Sequence[float]) -> bool:
        """Charge this, if it fits."""
        left = list(map(operator.sub, self.remaining, charged))
        # A resource that has been overrun stops only the requests that use it.
        if min(left) < 0 and any(rest < 0 < amount for rest, amount in zip(left, charged, strict=True)):
            return False
        self.remaining = left
        return True

    def expected(self) -> list[float]:
        return list(map(operator.add, self.remaining, self.held))


@dataclass(slots=True)
class Window:
    """The hour or day that a budget is for, in 24 slots, with the requests that each slot usually brings.

    Traffic that peaks in the evening must not spend the day's budget by noon.
    """

    number: int
    """How many windows the clock has counted since its zero."""
    since: NonNegative
    """When the gate first saw this window, in slots."""
    now: NonNegative
    usual: list[Positive]
    seen: list[NonNegative]

    @classmethod
    def at(cls, windows: float, requests: int) -> "Window":
        """Start at this time, in windows, and expect the requests evenly."""
        number, part = divmod(windows, 1)
        return cls(int(number), part * SLOTS, part * SLOTS, [requests / SLOTS] * SLOTS, [0.0] * SLOTS)

    @property
    def slot(self) -> int:
        return min(int(self.now), SLOTS - 1)

    def move_in_slot(self, windows: float) -> bool:
        """Move on to this time if it is in the present slot, as nearly every request's is."""
        now = (windows - self.number) * SLOTS
        if self.now <= now < self.now // 1 + 1:
            self.now = now
            return True
        return False

    def move_to(self, windows: float) -> bool:
        """Return whether a new window has begun. A clock that is set back renews nothing."""
        number, part = divmod(windows, 1)
        if number <= self.number:
            self.now = max(self.now, part * SLOTS) if number == self.number else self.now
            return False
        self.now = SLOTS
        busy = self._busyness()
        for slot, seen in enumerate(self.seen):
            scaled = self.usual[slot] * busy
            self.usual[slot] = max((scaled + 3 * seen) / 4 if slot >= self.since else scaled, 1e-3)
        self.number, self.since, self.now, self.seen = int(number), 0.0, part * SLOTS, [0.0] * SLOTS
        return True

    def requests_left(self) -> float:
        return self._busyness() * self._usual_between(self.now, SLOTS)

    def _usual_between(self, start: float, end: float) -> float:
        shares = (max(min(end, slot + 1) - max(start, slot), 0) for slot in range(SLOTS))
        return float(sum(map(operator.mul, shares, self.usual)))

    def _busyness(self) -> float:
        """Return this window's requests so far, over the usual number."""
        doubt = _DOUBT * min(sum(self.usual), 10_000)
        return (sum(self.seen) + doubt) / (self._usual_between(self.since, self.now) + doubt)
