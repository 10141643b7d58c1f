"""A configuration's requests in flight, and the limit on them that late answers teach. This is ours."""

from dataclasses import dataclass
from typing import NamedTuple

from hwbed.core.settings import NonNegative, Positive, Whole

_TOLERATED = 0.05
"""The share of late answers above which a limit is cut."""
_FEWEST_JUDGED = 50
_GROWTH = 1.05
_HOPELESS = 0.9
"""With this share late, the queue is too long to show what a cut did."""


class Open(NamedTuple):
    """An admitted request that has not been settled."""

    configuration: int
    period: int
    window: int
    reward: float
    consumption: list[float]
    charged: list[float]


@dataclass(slots=True)
class Queue:
    """The limit moves once a round, as DCTCP's window does: down by half the late share, or else up a little.

    A round judges only requests that were admitted under the present limit.
    """

    limit: Positive | None
    in_flight: Whole = 0
    began: Whole = 0
    """The period in which this round did."""
    answers: Whole = 0
    late: Whole = 0
    peak: Whole = 0
    tolerated: NonNegative = _TOLERATED
    before_cuts: tuple[Positive, NonNegative] | None = None
    """The level and the late share at the first of the present run of cuts."""

    @property
    def is_full(self) -> bool:
        return self.limit is not None and self.in_flight + 1 > self.limit

    def enter(self) -> None:
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)

    def leave(self, admitted: int, period: int, *, on_time: bool, most: int | None) -> None:
        self.in_flight -= 1
        if admitted < self.began:
            return
        self.answers += 1
        self.late += not on_time
        if self.answers >= max(_FEWEST_JUDGED, self.peak / 2):
            self._judge(self.late / self.answers)
            if self.limit and most:
                self.limit = min(self.limit, most)
            self.began, self.answers, self.late, self.peak = period, 0, 0, self.in_flight

    def _judge(self, late_share: float) -> None:
        level = max(min(self.peak, self.limit or self.peak), 1)
        if late_share <= self.tolerated:
            self.before_cuts, self.tolerated = None, max(0.99 * self.tolerated, _TOLERATED)
            if self.limit and self.peak + 1 > self.limit:
                self.limit = max(_GROWTH * self.limit, self.limit + 1)
            return
        if self.before_cuts is None or self.before_cuts[1] > _HOPELESS:
            self.before_cuts = level, late_share
        first_level, first_share = self.before_cuts
        if level <= first_level / 2 and late_share > first_share / 2:
            # Halving the load did not help, so the queue is not what makes these requests late.
            self.limit, self.before_cuts = first_level, None
            self.tolerated = min(max(first_share, late_share) + 3 * _TOLERATED, _HOPELESS)
        else:
            self.limit = max(level * (1 - late_share / 2), 1)
