"""Finds each shape's fewest replicas, trying cheap fleets first and none far dearer than the best.

It takes one thing on trust: that adding replicas never makes a fleet miss targets that it met.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hwbed.methods.plan.settings import Search, Shape
from hwbed.methods.plan.trials import Trials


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
    queue, ceiling, done = [(0.0, index) for index in range(len(shapes))], math.inf, 0
    while queue:
        cost, index = heapq.heappop(queue)
        shape, bracket = shapes[index], brackets[index]
        bracket.most = int(min(bracket.most, ceiling / shape.cost(1) + 1e-6))
        if (replicas := bracket.next()) is None:
            done += 1
            progress(done / len(shapes))
            continue
        if shape.cost(replicas) > cost:  # Something cheaper may be left to try.
            heapq.heappush(queue, (shape.cost(replicas), index))
            continue
        # Until something meets the targets, the misses are the answer, so they run in full.
        if ceiling < math.inf and trials.fails_early(shape, replicas):
            bracket.tell(replicas, meets=False)
        else:
            trial = trials.of(shape, replicas)
            bracket.tell(replicas, trial.meets)
            if trial.meets:
                ceiling = min(ceiling, plan.reach * trial.cost)
            elif trial.refused:  # More replicas would refuse them too.
                bracket.most = replicas
        heapq.heappush(queue, (0.0, index))
