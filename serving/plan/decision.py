"""Chooses the deployment to recommend, the finalists beside it, and what a change would save."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hwbed.serving.plan.search import Searcher
from hwbed.serving.plan.settings import Plan
from hwbed.serving.plan.space import Candidate, Space, space_of
from hwbed.serving.plan.trials import EVEN
from hwbed.serving.simulate.settings import FleetScheduler
from hwbed.sim.stacks.stack import ENGINES

RECOMMENDED, MIGHT_WORK, BEST_ON_GPU, RUNNER_UP, CLOSEST = (
    "recommended",
    "might work",
    "best on its GPU",
    "runner-up",
    "closest",
)
_RUNNER_UP_REACH = 1.25
_LOWER_LEVELS = (0.9, 0.8, 0.7, 0.6)


class Decision(NamedTuple):
    level: float
    """The chance that the search reached: `confidence`, or the nearest below it that anything has."""
    roles: dict[Candidate, str]
    """The finalists, with the answer first."""

    @property
    def first(self) -> Candidate:
        return next(iter(self.roles))

    @property
    def has_winner(self) -> bool:
        return self.roles[self.first] == RECOMMENDED


def decide(plan: Plan, space: Space, searcher: Searcher) -> Decision:
    trials = searcher.trials
    if (cheapest := searcher.best(space.layouts, EVEN)) is None:
        nearest = searcher.nearest(space.layouts)
        firsts = {each.shape.layout: each for each in reversed(nearest)}.values()
        kept = [each for each in nearest if each in firsts][: plan.search.finalists]
        return Decision(plan.confidence, dict.fromkeys(kept, CLOSEST))
    winner, level = cheapest, EVEN
    for wanted in (plan.confidence, *(each for each in _LOWER_LEVELS if each < plan.confidence)):
        if found := cheapest if trials.reaches(cheapest, wanted) else searcher.best(space.layouts, wanted):
            winner, level = found, wanted
            break
    roles = {winner: RECOMMENDED} | ({cheapest: MIGHT_WORK} if cheapest.cost < winner.cost else {})
    below, others = math.nextafter(plan.search.reach * winner.cost, math.inf), {}
    for offer in (each for each in plan.gpus if each is not winner.shape.layout.offer):
        if found := searcher.cheapest([each for each in space.layouts if each.offer is offer], level, below):
            others[found] = BEST_ON_GPU
    for candidate in sorted(searcher.held(level), key=lambda each: each.cost):
        shown = [*roles, *others]
        is_new = all(candidate.shape.layout is not each.shape.layout for each in shown)
        has_room = len(shown) < plan.search.finalists and candidate.cost <= _RUNNER_UP_REACH * winner.cost
        if is_new and has_room and trials.reaches(candidate, level):
            others[candidate] = RUNNER_UP
    return Decision(level, roles | dict(sorted(others.items(), key=lambda each: each[0].cost)))


class Change(NamedTuple):
    """Something that only the user may choose, since it changes the model's answers or the engine."""

    title: str
    setting: str
    """What asks for it."""
    space: Space


def _changes(plan: Plan, space: Space) -> Iterator[tuple[str, dict[str, tuple[str, ...]]]]:
    has_wide_kv = any(layout.server.placement.kv_bytes > 1 for layout in space.layouts)
    kv: dict[str, tuple[str, ...]] = {}
    if has_wide_kv and not plan.is_given("kv_cache_dtype"):
        kv = {"kv_cache_dtype": ("fp8",)}
        yield "FP8 KV cache", kv
    for name in () if plan.model.quantization or plan.is_given("quantization") else ("fp8", "fp4"):
        yield f"{name.upper()} weights", {"quantization": (name,)}
        if kv:
            yield f"{name.upper()} weights, FP8 KV", {"quantization": (name,), **kv}
    for engine, title in () if plan.is_given("stack") else ENGINES.items():
        if engine != space.layouts[0].serving.rules.engine:
            yield title, {"stack": (engine,)}
    if not plan.is_given("scheduler"):
        yield "EB+, in no stock engine", {"scheduler": ("eb+",)}


def changes(plan: Plan, space: Space) -> Iterator[Change]:
    """Yield those that the scenario is silent on, and that some server starts with."""
    for title, lists in _changes(plan, space):
        keys = {
            key: tuple(FleetScheduler(name=each) for each in values) if key == "scheduler" else values
            for key, values in lists.items()
        }
        if (changed := space_of(plan.searching(**keys))).layouts:
            setting = ", ".join(f"{key}: [{', '.join(values)}]" for key, values in lists.items())
            yield Change(title, setting, changed)
