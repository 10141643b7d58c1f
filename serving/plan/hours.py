"""The replicas that each hour needs, where traffic varies over a day."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from hwbed.serving.plan.draws import Draw
from hwbed.serving.plan.search import Searcher
from hwbed.serving.plan.settings import Plan
from hwbed.serving.plan.space import Candidate
from hwbed.serving.plan.trials import Trials

MOST_HOURS = 24 * 31
_FEWEST_HOURS = 2
_MOST_DRAWS = 3


class Hour(NamedTuple):
    hours: float
    """Its length. A trace's last one takes in what is left over."""
    requests_per_s: float
    replicas: int
    is_enough: bool
    """False if even the whole fixed fleet lacks the chance, in this hour alone."""


def _needed(winner: Candidate, draws: Sequence[Draw], trials: Trials, level: float) -> tuple[int, bool]:
    if not draws[0].has_rate:
        return winner.shape.fewest, True
    layout = replace(winner.shape.layout, tunings=(winner.shape.tuning,), most=winner.replicas)
    own = Trials([each for each in draws if each.has_rate], trials.limits, trials.confidence, trials.tick)
    found = Searcher(own, layout.shapes[0]).cheapest([layout], level)
    return (found.replicas, True) if found else (winner.replicas, False)


def _of_profile(loads: Sequence[float], winner: Candidate, trials: Trials, level: float) -> list[Hour]:
    """Slow the workload down to each hour's load. A load between two that need the same needs that too."""
    shares = sorted({load / max(loads) for load in loads} | {0.0})
    needs = {0.0: winner.shape.fewest, 1.0: winner.replicas}

    def fill(low: int, high: int) -> None:
        if high - low < 2:
            return
        middle, (least, most) = (low + high) // 2, (needs[shares[each]] for each in (low, high))
        needs[shares[middle]] = least
        if least < most:
            slowed = [draw.faster(max(shares[middle], 1e-3)) for draw in trials.draws[:_MOST_DRAWS]]
            needs[shares[middle]] = min(max(_needed(winner, slowed, trials, level)[0], least), most)
        fill(low, middle)
        fill(middle, high)

    fill(0, len(shares) - 1)
    return [
        Hour(1.0, trials.draws[0].rate * load / max(loads), needs[load / max(loads)], True) for load in loads
    ]


def _slicer(draw: Draw, count: int) -> Callable[[int], Draw | None]:
    """A conversation belongs to the hour in which it starts."""
    starts_s = draw.starts_s
    hour_of = np.minimum((starts_s - starts_s[0]) // 3600, count - 1)
    return lambda hour: Draw(draw.traffic[own], draw.longest) if (own := hour_of == hour).any() else None


def _of_traffic(span_h: float, winner: Candidate, trials: Trials, level: float, is_trace: bool) -> list[Hour]:
    """A trace's times shift within each hour, so that no hour gets another's bursts."""
    count, hours = round(span_h), []
    slicers = [_slicer(draw, count) for draw in trials.draws[: 1 if is_trace else _MOST_DRAWS]]
    for hour in range(count):
        length_h = 1.0 if hour < count - 1 else span_h - hour
        given, *others = (slicer(hour) for slicer in slicers)
        if given is None:
            hours.append(Hour(length_h, 0.0, winner.shape.fewest, True))
            continue
        if is_trace:
            others = [given.shifted(number) for number in range(1, _MOST_DRAWS)]
        needed = _needed(winner, [given, *filter(None, others)], trials, level)
        hours.append(Hour(length_h, len(given.traffic) / 3600 / length_h, *needed))
    return hours


def by_hour(plan: Plan, winner: Candidate, trials: Trials, level: float) -> pd.DataFrame | None:
    """Return a row for each hour, if the traffic has several. The last hour is followed by the first."""
    span_h = float(np.ptp(trials.draws[0].starts_s)) / 3600
    if plan.hourly_load:
        hours = _of_profile(plan.hourly_load, winner, trials, level)
    elif (
        plan.may_vary
        and _FEWEST_HOURS <= round(span_h) <= MOST_HOURS
        and winner.replicas > winner.shape.fewest
    ):
        hours = _of_traffic(span_h, winner, trials, level, bool(plan.workload.trace))
    else:
        return None
    table = pd.DataFrame(hours).rename_axis("hour").reset_index()
    prices = np.array([winner.shape.layout.cost(each.replicas) for each in hours])
    added_next = np.maximum(np.roll(prices, -1) - prices, 0)
    return table.assign(cost=prices * table["hours"] + added_next * plan.startup_minutes / 60)


def saving(table: pd.DataFrame | None, fixed_cost_per_hour: float) -> float:
    """Return the share of the fixed fleet's cost that following the hours saves."""
    if table is None:
        return math.nan
    return round(float(1 - table["cost"].sum() / (fixed_cost_per_hour * table["hours"].sum())), 9)
