"""Simulates candidates, each way at most once, and finds their chances of meeting the targets."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hwbed.core.hardware.calibration import Bands
from hwbed.serving.plan.draws import Draw
from hwbed.serving.plan.errors import room_for, worse_by
from hwbed.serving.plan.space import Candidate
from hwbed.serving.simulate import targets
from hwbed.sim import Run, Traffic, simulate
from hwbed.sim.cost.step import FrontCost
from hwbed.sim.results.load import overload, saturated_rate

REFUSED = "refused requests"
OVERLOAD = "overload"
EVEN = 0.5
"""At this chance the simulator has no error in throughput."""
_OVERLOAD_AT_PEAKS = 1.01
"""What stands for the load of a fleet that keeps up only on average."""
_PERCENTS = (1, *range(5, 80, 5), 80, 82, 84, 86, 88, *range(90, 100))


@dataclass(frozen=True)
class Trial:
    """What a run of all the traffic gave."""

    values: dict[str, float]
    """The targets' metrics, over all requests. One is infinite if too many of them failed."""
    refused: int
    """Requests that the model allows, but that this server's memory, or an unchunked budget, cannot hold."""
    bands: Bands
    is_overloaded: bool = False
    """It is asked only where the latencies pass, as they can in overload if the traffic ends in time."""

    @property
    def is_hopeless(self) -> bool:
        """It fails requests, which more replicas would fail too."""
        return bool(self.refused) or math.inf in self.values.values()

    def is_within(self, limits: Mapping[str, float]) -> bool:
        is_in_time = max(targets.shares(self.values, limits).values()) <= 1
        return is_in_time and not (self.refused or self.is_overloaded)


def tightened(limits: Mapping[str, float], bands: Bands, level: float) -> dict[str, float]:
    """Return what simulated metrics may reach, for the real ones to be within their limits at `level`."""
    return {name: limit / room_for(name, bands, level) for name, limit in limits.items()}


def serve(candidate: Candidate, traffic: Traffic, stretch: float = 1.0) -> Run:
    """`stretch` multiplies every time that the server takes."""
    server, serving = candidate.shape.server, candidate.shape.serving
    assert server is not None
    if stretch != 1:
        front = FrontCost._make(stretch * seconds for seconds in server.cost.front)
        server = replace(server, cost=server.cost._replace(scale=stretch, front=front))
    fleet = serving.scheduler.fleet(candidate.replicas, serving.router)
    return simulate(server, traffic, serving.scheduler.policy(), fleet=fleet, timeline_rows=2)


def sameness(candidate: Candidate) -> object:
    """Several shares of prefill can give the same split of a small fleet."""
    (scheduler, *sizes), shape = candidate.shape.tuning, candidate.shape
    if not shape.has_pools:
        return candidate
    return shape.layout, *sizes, scheduler.fleet(candidate.replicas, shape.layout.serving.router)


@dataclass(eq=False)
class Trials:
    draws: Sequence[Draw]
    """The first is the traffic as it was given."""
    limits: Mapping[str, float]
    confidence: float
    tick: Callable[[], None] = lambda: None
    """Called after each simulation."""
    tried: dict[object, Candidate] = field(default_factory=dict)
    """The candidates that ran in full."""
    chances: dict[object, float] = field(default_factory=dict)
    invariants: dict[str, bool] = field(default_factory=dict)
    _made: dict[object, Trial] = field(default_factory=dict)
    _capacities: dict[object, float] = field(default_factory=dict)

    @property
    def levels(self) -> list[float]:
        """The chances that a candidate is tested at."""
        return sorted({self.confidence, *(percent / 100 for percent in _PERCENTS)})

    def judged(
        self, candidate: Candidate, draw: Draw, stretch: float = 1.0, bands: Bands | None = None
    ) -> Trial:
        run = serve(candidate, draw.traffic, stretch)
        self.tick()
        for statement, holds in run.invariants().items():
            self.invariants[statement] = holds and self.invariants.get(statement, True)
        refused = sum(run.failures.values()) - (len(draw.traffic) - len(draw.possible))
        if not (limits := run.deployment.limits).chunked_prefill:
            refused += int((run.traffic.input_tokens[run.served] > limits.max_num_batched_tokens).sum())
        trial = Trial(targets.judged(run, self.limits), refused, bands or run.trust().bands)
        if trial.is_within(self.limits) and overload(run, self.capacity(candidate) / stretch):
            return replace(trial, is_overloaded=True)
        return trial

    def of(self, candidate: Candidate, draw: int = 0, stretch: float = 1.0) -> Trial:
        """The bands are always those of the plain run."""
        if (key := (sameness(candidate), draw, stretch)) not in self._made:
            self.tried.setdefault(key[0], candidate)
            bands = None if (draw, stretch) == (0, 1) else self.of(candidate).bands
            self._made[key] = self.judged(candidate, self.draws[draw], stretch, bands)
        return self._made[key]

    def capacity(self, candidate: Candidate) -> float:
        """Return the requests a second that it finishes with a full queue."""
        shape, traffic = candidate.shape, self.draws[0].possible
        assert shape.server is not None
        one_stands_for_all = not (shape.has_pools or traffic.prefixes or traffic.conversation is not None)
        tried = Candidate(shape, 1) if one_stands_for_all else candidate
        if (key := sameness(tried)) not in self._capacities:
            scheduler = shape.tuning.scheduler
            fleet = scheduler.fleet(tried.replicas, shape.serving.router)
            self._capacities[key] = saturated_rate(shape.server, traffic, scheduler.policy(), fleet=fleet)
        return self._capacities[key] * candidate.replicas / tried.replicas

    def shares(self, candidate: Candidate) -> dict[str, float]:
        """Return each simulated metric over its target, and the load of a fleet that is overloaded."""
        trial = self.of(candidate)
        if trial.refused:
            return {REFUSED: math.inf}
        shares = targets.shares(trial.values, self.limits)
        if trial.is_overloaded:
            shares[OVERLOAD] = max(self.draws[0].rate / self.capacity(candidate), _OVERLOAD_AT_PEAKS)
        return shares

    def _has_room(self, candidate: Candidate, level: float, draw: int) -> bool:
        trial = self.of(candidate, draw)
        return level < EVEN or trial.is_within(tightened(self.limits, trial.bands, level))

    def holds(self, candidate: Candidate, level: float, draw: int = 0) -> bool:
        """Say whether it meets the targets, if the simulator errs as it does at most with the chance `level`.

        Each metric must have room for its own error. And a server that is slower throughout, by the error
        in throughput, must meet the targets and keep up.
        """
        if candidate.shape.server is None or not self._has_room(candidate, level, draw):
            return False
        stretch = worse_by(self.of(candidate).bands.throughput, level)
        return self.of(candidate, draw, stretch).is_within(self.limits)

    def _highest_level(self, candidate: Candidate, draw: int) -> float:
        if self.of(candidate, draw).is_hopeless:
            return 0.0
        levels = [0.0, *(each for each in self.levels if self._has_room(candidate, each, draw))]
        # The top is tried first, since it often holds. Then come the levels that decide a verdict.
        first = [levels.index(each) for each in (levels[-1], self.confidence, EVEN) if each in levels]
        holding, failing = 0, len(levels)
        while failing - holding > 1:
            place = next((each for each in first if holding < each < failing), (holding + failing) // 2)
            holding, failing = (
                (place, failing) if self.holds(candidate, levels[place], draw) else (holding, place)
            )
        return levels[holding]

    def chance(self, candidate: Candidate) -> float:
        """Return its chance on the traffic as given, or its mean over all the draws if that is lower."""
        if (key := sameness(candidate)) not in self.chances:
            found = [self._highest_level(candidate, draw) for draw in range(len(self.draws))]
            self.chances[key] = round(min(found[0], statistics.fmean(found)), 9)
        return self.chances[key]

    def reaches(self, candidate: Candidate, level: float) -> bool:
        """Say whether its chance is `level` or more."""
        if not self.holds(candidate, level):
            return False
        others = range(1, len(self.draws))
        return all(self.holds(candidate, level, draw) for draw in others) or self.chance(candidate) >= level
