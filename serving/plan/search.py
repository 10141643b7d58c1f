"""Finds the cheapest candidate with a given chance, and simulates as few as it can.

It assumes that more replicas never do worse. So each configuration needs one test: with the most replicas
that would still beat the best candidate so far.
"""

import bisect
import math
from collections.abc import Iterator, Sequence

from hwbed.serving.commands import has_stock_scheduler
from hwbed.serving.plan.bounds import Bounds
from hwbed.serving.plan.screen import Screen
from hwbed.serving.plan.space import Candidate, Layout, Shape
from hwbed.serving.plan.trials import Trials, serve

_FIRST_REACH = 2
"""The first round tries what costs up to this many times the least conceivable. Each doubles that."""
_NEAREST_TRIED = 8


def is_stock(candidate: Candidate) -> bool:
    serving = candidate.shape.serving
    return has_stock_scheduler(serving) and serving.engine.quantization != "mixfp4"


def _most_within(shape: Shape, cost: float, *, below: bool = False) -> int:
    find = bisect.bisect_left if below else bisect.bisect_right
    return find(range(1, shape.most + 1), cost, key=shape.layout.cost)


def every_candidate(layouts: Sequence[Layout]) -> Iterator[Candidate]:
    for shape in (shape for layout in layouts for shape in layout.shapes if shape.server):
        yield from (Candidate(shape, replicas) for replicas in range(shape.most, shape.fewest - 1, -1))


class Searcher:
    def __init__(self, trials: Trials, any_shape: Shape) -> None:
        self.trials, self.screen = trials, Screen(trials)
        draw = trials.draws[0]
        self.bounds = Bounds(
            draw, trials.limits, serve(Candidate(any_shape, any_shape.fewest), draw.possible)
        )
        self._hopeless: set[Shape] = set()
        self._held: dict[tuple[Candidate, float], None] = {}
        self._unlucky: set[tuple[Candidate, float]] = set()

    def _fewest(self, shape: Shape, level: float) -> float:
        least = self.bounds.replicas(shape, level)
        return max(math.ceil(least), shape.fewest) if least <= shape.most else math.inf

    def _holds(self, candidate: Candidate, level: float) -> bool:
        """Test it on the traffic as given, by the quickest means first."""
        shape = candidate.shape
        if candidate.replicas < self._fewest(shape, level) or (candidate, level) in self._unlucky:
            return False
        if shape in self._hopeless or self.screen.has_missed(candidate, level) or shape.server is None:
            return False
        if self.screen.rules_out(candidate, level, self.bounds.of(shape.layout).least_bands(shape.has_pools)):
            return False
        if self.trials.of(candidate).is_hopeless:
            self._hopeless.add(shape)
        if holds := self.trials.holds(candidate, level):
            self._held[candidate, level] = None
        return holds

    def held(self, level: float) -> list[Candidate]:
        """Return the candidates that were seen to hold on the traffic as given, at this level or above."""
        return [candidate for candidate, seen in self._held if seen >= level]

    def _shrunk(self, candidate: Candidate, level: float) -> Candidate:
        """Return its shape at the least cost that holds, with all the replicas which that pays for."""
        shape, enough = candidate
        too_few = int(self._fewest(shape, level)) - 1
        while (cheaper := _most_within(shape, shape.layout.cost(enough), below=True)) > too_few:
            middle = min(_most_within(shape, shape.layout.cost((too_few + enough) // 2)), cheaper)
            if self._holds(Candidate(shape, middle), level):
                enough = middle
            else:
                too_few = middle
        return Candidate(shape, enough)

    def _hopeful(self, layouts: Sequence[Layout], level: float, reach: float) -> list[Shape]:
        """Return the shapes that could hold within `reach`, from the most promising on."""
        shapes = (shape for layout in layouts if layout.cost(1) <= reach for shape in layout.shapes)
        counts = {shape: self._fewest(shape, level) for shape in shapes}
        hopeful = [
            each
            for each, count in counts.items()
            if count < math.inf and each.layout.cost(int(count)) <= reach
        ]

        def promise(shape: Shape) -> tuple[float, float]:
            layout = shape.layout
            return layout.cost(int(counts[shape])), self.bounds.replicas(shape, level) * layout.cost(1)

        return sorted(hopeful, key=promise)

    def _cheapest_as_given(self, layouts: Sequence[Layout], level: float, below: float) -> Candidate | None:
        dearest = min(below, max(layout.cost(layout.most) for layout in layouts))
        reach, best, has_begun = min(layout.cost(1) for layout in layouts), None, False
        while best is None:
            reach = min(reach, dearest)
            hopeful = self._hopeful(layouts, level, reach)
            if hopeful and not has_begun:
                has_begun, first = True, hopeful[0]
                reach = _FIRST_REACH * first.layout.cost(int(self._fewest(first, level)))
                continue
            for shape in hopeful:
                cheaper = _most_within(shape, best.cost if best else below, below=True)
                candidate = Candidate(shape, min(cheaper, _most_within(shape, reach)))
                if self._holds(candidate, level):
                    best = self._shrunk(candidate, level)
            if reach == dearest:
                break
            reach *= 2
        return best

    def cheapest(self, layouts: Sequence[Layout], level: float, below: float = math.inf) -> Candidate | None:
        """Return a candidate whose chance is `level` or more, at the least cost under `below`."""
        while layouts and (best := self._cheapest_as_given(layouts, level, below)):
            if self.trials.reaches(best, level):
                return best
            self._unlucky.add((best, level))
        return None

    def best(self, layouts: Sequence[Layout], level: float, below: float = math.inf) -> Candidate | None:
        """Of the cheapest, return one that the stock engine runs, then the safest, then the simplest."""
        if (found := self.cheapest(layouts, level, below)) is None:
            return None
        best, is_past, levels = found, False, self.trials.levels
        for shape in (shape for layout in layouts if layout.cost(1) <= found.cost for shape in layout.shapes):
            rival = Candidate(shape, _most_within(shape, found.cost))
            is_past = is_past or rival == best
            if rival == best or rival.cost != found.cost or rival.replicas < self._fewest(shape, level):
                continue
            if is_stock(rival) != is_stock(best):
                wins = is_stock(rival) and self._holds(rival, level) and self.trials.reaches(rival, level)
            else:
                chance = self.trials.chance(best)
                place = (bisect.bisect_right if is_past else bisect.bisect_left)(levels, chance)
                wins = place < len(levels) and self._holds(rival, levels[place])
                wins = wins and (self.trials.chance(rival), not is_past) > (chance, False)
            if wins:
                best, is_past = rival, True
        return best

    def nearest(self, layouts: Sequence[Layout]) -> list[Candidate]:
        """Return the largest fleets that come nearest to the targets, where nothing meets them."""
        limits, ranked = self.trials.limits, []
        for layout in layouts:
            outlook = self.bounds.of(layout)
            for shape in (each for each in layout.shapes if each.most >= each.fewest):
                load = outlook.load(shape) / shape.most
                alone = outlook.strain_alone(shape.tuning.budget, limits)
                ranked.append(((max(alone, load), shape.has_pools, load), shape))
        chosen: dict[object, Candidate] = {}
        for _, shape in sorted(ranked, key=lambda each: each[0]):
            if len(chosen) < _NEAREST_TRIED and shape.server:
                chosen.setdefault((shape.layout, shape.tuning.budget), Candidate(shape, shape.most))
        return sorted(chosen.values(), key=lambda each: (max(self.trials.shares(each).values()), each.cost))


class Enumerator(Searcher):
    """Assumes nothing: it simulates every candidate in full."""

    def best(self, layouts: Sequence[Layout], level: float, below: float = math.inf) -> Candidate | None:
        holding = [each for each in every_candidate(layouts) if self.trials.holds(each, level)]
        for cost in sorted({each.cost for each in holding if each.cost < below}):
            if found := [each for each in holding if each.cost == cost and self.trials.reaches(each, level)]:
                return max(found, key=lambda each: (is_stock(each), self.trials.chance(each)))
        return None

    def cheapest(self, layouts: Sequence[Layout], level: float, below: float = math.inf) -> Candidate | None:
        return self.best(layouts, level, below)

    def nearest(self, layouts: Sequence[Layout]) -> list[Candidate]:
        ranked = sorted(
            every_candidate(layouts), key=lambda each: (max(self.trials.shares(each).values()), each.cost)
        )
        return ranked[:_NEAREST_TRIED]
