"""Finds each shape's fewest replicas, trying cheap fleets first and none that costs far more than the best.

It assumes that adding replicas never makes a fleet miss targets that it met.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hwbed.serving.plan.settings import Search, Shape
from hwbed.serving.plan.trials import Trials

_NEAR = 2.0
_FINISHED = 10


@dataclass
class Bracket:
    """Doubles the replicas until they are enough, and then halves the gap."""

    too_few: int
    most: int
    enough: int | None = None

    def next(self) -> int | None:
        wanted = max(2 * self.too_few, 1) if self.enough is None else (self.too_few + self.enough) // 2
        return count if (count := min(wanted, self.most)) > self.too_few else None

    def tell(self, replicas: int, meets: bool) -> None:
        if meets:
            self.enough = replicas
        else:
            self.too_few = replicas


def search(shapes: Sequence[Shape], trials: Trials, plan: Search, progress: Callable[[float], None]) -> None:
    """Leave what was simulated in `trials`."""
    if plan.exhaustive:
        for done, shape in enumerate(shapes, start=1):
            for count in range(shape.serving.replicas, shape.most + 1):
                trials.of(shape, count)
            progress(done / len(shapes))
        return
    brackets = [Bracket(shape.serving.replicas - 1, shape.most) for shape in shapes]
    queue, ceiling = [(0.0, index) for index in range(len(shapes))], math.inf
    tries, most_tries = 0, sum(shape.most.bit_length() for shape in shapes)
    while queue:
        cost, index = heapq.heappop(queue)
        shape, bracket = shapes[index], brackets[index]
        bracket.most = int(min(bracket.most, ceiling / shape.cost(1) + 1e-6))
        if (replicas := bracket.next()) is None:
            continue
        if shape.cost(replicas) > cost:  # Something cheaper may be left to try.
            heapq.heappush(queue, (shape.cost(replicas), index))
            continue
        # Until something meets the targets, near misses may be the answer, so they run in full.
        if trials.fails_early(shape, replicas, _NEAR if ceiling == math.inf else 1):
            bracket.tell(replicas, meets=False)
        else:
            trial = trials.of(shape, replicas)
            bracket.tell(replicas, trial.meets)
            if trial.meets:
                ceiling = min(ceiling, plan.reach * trial.cost)
            elif trial.is_hopeless:
                bracket.most = replicas
        heapq.heappush(queue, (0.0, index))
        tries += 1
        progress(min(tries / most_tries, 1))
    if ceiling == math.inf:
        _finish_the_nearest(trials)


def _finish_the_nearest(trials: Trials) -> None:
    """Run in full the stopped candidates that came nearest, overall and on each target."""
    nearest = heapq.nsmallest(_FINISHED, trials.stopped, key=lambda trial: trial.strain)
    for name in trials.stopped[0].values if trials.stopped else ():
        values = {trial: trial.values[name] for trial in trials.stopped}
        nearest += heapq.nsmallest(_FINISHED, values, key=values.__getitem__)
    for trial in nearest:
        trials.of(trial.shape, trial.replicas)
