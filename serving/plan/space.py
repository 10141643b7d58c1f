"""What a plan chooses among: layouts, their tunings, and numbers of replicas."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hwbed.core.errors import InputError
from hwbed.serving.plan.settings import Offer, Plan
from hwbed.serving.search.layouts import layouts, refusal
from hwbed.serving.simulate.settings import FleetScheduler, Serving
from hwbed.sim import Deployment
from hwbed.sim.deployment import DeploymentSettings


class Tuning(NamedTuple):
    scheduler: FleetScheduler
    budget: int
    slots: int


@dataclass(frozen=True, eq=False)
class Layout:
    offer: Offer
    serving: Serving
    """With the smallest budget and slots that are tried, which leave the most memory for KV."""
    server: Deployment
    tunings: tuple[Tuning, ...]
    most: int
    """Replicas."""

    def cost(self, replicas: int) -> float:
        return self.offer.cost(replicas * self.server.gpus)

    @cached_property
    def shapes(self) -> list["Shape"]:
        return [Shape(self, tuning) for tuning in self.tunings]


@dataclass(frozen=True, eq=False)
class Shape:
    """A configuration: a deployment whose number of replicas is still open."""

    layout: Layout
    tuning: Tuning

    @property
    def has_pools(self) -> bool:
        return self.tuning.scheduler.name == "pd"

    @property
    def fewest(self) -> int:
        return 2 if self.has_pools else 1

    @property
    def most(self) -> int:
        """Under pd, a fleet of GPUs with no known network between their hosts must fit in one host."""
        link, most = self.layout.offer.gpu.link, self.layout.most
        if not self.has_pools or self.tuning.scheduler.transfer_gb_s or (link and link.between_nodes_gb_s):
            return most
        return min(most, link.gpus_per_node // self.layout.server.gpus) if link else 0

    @cached_property
    def serving(self) -> Serving:
        scheduler, budget, slots = self.tuning
        tuned = self.layout.serving.with_engine(max_num_batched_tokens=budget, max_num_seqs=slots)
        return tuned.model_copy(update={"scheduler": scheduler, "replicas": self.fewest})

    @cached_property
    def server(self) -> Deployment | None:
        """None if the engine would not start with this tuning."""
        try:
            return self.serving.checked_deployment()
        except InputError:
            return None


class Candidate(NamedTuple):
    shape: Shape
    replicas: int

    @property
    def cost(self) -> float:
        return self.shape.layout.cost(self.replicas)

    @property
    def gpus(self) -> int:
        return self.replicas * self.shape.layout.server.gpus

    @property
    def serving(self) -> Serving:
        return self.shape.serving.model_copy(update={"replicas": self.replicas})


class Space(NamedTuple):
    layouts: list[Layout]
    """In the order of preference: by GPU, and from the simplest on."""
    left_out: dict[str, str]
    """For each GPU on which nothing starts, the cause."""

    @property
    def configurations(self) -> int:
        return sum(len(layout.tunings) for layout in self.layouts)


def _tunings(plan: Plan) -> tuple[Tuning, ...]:
    """Slots beyond the token budget make no other server."""
    sizes = itertools.product(plan.values("max_num_batched_tokens"), plan.values("max_num_seqs"))
    distinct = dict.fromkeys((budget, min(slots, budget)) for budget, slots in sizes)
    return tuple(Tuning(each, *size) for each in dict.fromkeys(plan.search.scheduler) for size in distinct)


def _servings(plan: Plan, offer: Offer, tunings: tuple[Tuning, ...]) -> Iterator[Serving]:
    least = {
        "max_num_batched_tokens": min(each.budget for each in tunings),
        "max_num_seqs": min(each.slots for each in tunings),
    }
    has_prefixes = plan.workload.has_prefixes()
    for caches, layout in itertools.product(plan.cachings, layouts(plan, offer.gpu)):
        layout = layout.with_engine(**least, **({} if caches is None else {"enable_prefix_caching": caches}))
        router = plan.router or ("prefix-aware" if caches and has_prefixes else "least-loaded")
        if router == "prefix-aware" and caches is False:
            continue
        yield Serving.model_construct(
            **dict(layout), workload=plan.workload, targets=plan.targets, router=router
        )


def space_of(plan: Plan) -> Space:
    space, tunings = Space([], {}), _tunings(plan)
    for offer in plan.gpus:
        started: list[Layout] = []
        refused: list[tuple[DeploymentSettings, InputError]] = []
        for serving in _servings(plan, offer, tunings):
            try:
                server = _roomiest(serving, tunings)
            except InputError as error:
                refused.append((serving, error))
                continue
            most = plan.search.max_gpus // server.gpus
            own = tuple(each for each in tunings if most > 1 or each.scheduler.name != "pd")
            started += [Layout(offer, serving, server, own, most)] if own else []
        if not started:
            space.left_out[offer.name] = refusal(plan, refused)
        space.layouts.extend(started)
    return space


def _roomiest(serving: Serving, tunings: tuple[Tuning, ...]) -> Deployment:
    """Drafted tokens, or a block of recurrent state, may need more than the smallest budget."""
    *smaller, largest = sorted({each.budget for each in tunings})
    for budget in smaller:
        try:
            return serving.with_engine(max_num_batched_tokens=budget).deployment()
        except InputError as error:
            if error.key[-1:] != ("max_num_batched_tokens",):
                raise
    return serving.with_engine(max_num_batched_tokens=largest).deployment()
