"""The traffic that a plan serves: as it was given, and as it might have come on other days."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.study import Context
from hwbed.serving.plan.settings import Plan
from hwbed.sim import Traffic
from hwbed.sim.results.load import offered_rate, start_times

_REDRAWN_REQUESTS = 40_000
"""Short traffic varies more, so it is drawn more often."""
_FEWEST_REDRAWS, _MOST_REDRAWS = 2, 8
_LONGEST_SHIFT = 61
_REPEATS_APART = 2**32


@dataclass(frozen=True, eq=False)
class Draw:
    traffic: Traffic
    longest: int
    """The most tokens that the model allows a request."""

    @cached_property
    def is_possible(self) -> NDArray[np.bool]:
        inputs, outputs = self.traffic.input_tokens, self.traffic.output_tokens
        return (inputs > 0) & (outputs > 0) & (inputs + outputs <= self.longest)

    @cached_property
    def possible(self) -> Traffic:
        """The traffic without the requests that no deployment of the model would serve."""
        return self.traffic[self.is_possible]

    @property
    def has_rate(self) -> bool:
        return bool(self.is_possible.any() and np.ptp(start_times(self.possible)))

    @cached_property
    def rate(self) -> float:
        return offered_rate(self.possible) if self.has_rate else 0.0

    @cached_property
    def starts_s(self) -> NDArray[np.float64]:
        """When each request's conversation starts, or the request itself."""
        first = np.arange(len(self.traffic))
        if self.traffic.conversation is not None:
            _, opening, which = np.unique(self.traffic.conversation, return_index=True, return_inverse=True)
            first = opening[which]
        return np.asarray(self.traffic.arrival_s)[first]

    def arriving(self, arrival_s: NDArray[np.float64]) -> "Draw":
        old = self.traffic
        same = {name: getattr(old, name) for name in ("prefixes", "conversation", "think_s", "notes")}
        return Draw(Traffic(old.input_tokens, old.output_tokens, arrival_s=arrival_s, **same), self.longest)

    def faster(self, speed: float) -> "Draw":
        return self.arriving(np.asarray(self.traffic.arrival_s) / speed)

    def shifted(self, number: int) -> "Draw":
        """Keep the requests in order and every burst, but let the bursts fall on other requests."""
        places = number * min(1 + len(self.traffic) // 100, _LONGEST_SHIFT)
        opens = self.traffic.previous_turns() < 0
        starts_s = start_times(self.traffic)
        gaps_s = np.roll(np.diff(starts_s), places)
        return self.arriving((starts_s[0] + np.append(0, np.cumsum(gaps_s)))[np.cumsum(opens) - 1])


def given_draw(plan: Plan, context: Context) -> Draw:
    draw = Draw(plan.workload.traffic(context), plan.longest)
    if not np.ptp(start_times(draw.traffic)):
        message = "a plan needs arrival times. Give `rate`, or a trace that has them."
        raise InputError(message, key=("workload",))
    if not draw.has_rate:
        message = f"nearly every request is empty, or over the model's limit of {plan.longest:,} tokens."
        raise InputError(message, key=("workload",))
    return draw


def draws_of(plan: Plan, context: Context) -> list[Draw]:
    """Return the traffic as given, and then drawn again. A trace keeps its requests, and shifts its times."""
    draws = [given_draw(plan, context)]
    count = len(draws[0].traffic)
    for number in range(1, 1 + min(max(_REDRAWN_REQUESTS // count, _FEWEST_REDRAWS), _MOST_REDRAWS)):
        other = replace(context, repeat=context.repeat + number * _REPEATS_APART)
        draw = Draw(plan.workload.traffic(other), plan.longest)
        if plan.workload.trace:
            draw = draw.shifted(number)
        draws += [draw] if draw.has_rate else []
    return draws
