"""Several copies of a deployment, and the rules that route requests among them."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, NamedTuple

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError, require_choice
from hwbed.core.settings import one_of
from hwbed.sim.cost.placement import stage_layers
from hwbed.sim.cost.step import Parts, StepCost, layer_seconds, step_seconds
from hwbed.sim.deployment import Deployment
from hwbed.sim.engine.limits import Limits
from hwbed.sim.engine.policy import Policy
from hwbed.sim.engine.records import Records, Requests
from hwbed.sim.traffic.prefixes import Pieces, Tree, pieces

ROUTERS = ("round-robin", "least-loaded", "prefix-aware")
ROUND_ROBIN, LEAST_LOADED, PREFIX_AWARE = range(3)
Router = Annotated[str, one_of("router", *ROUTERS)]
MOST_REPLICAS = 1024


@dataclass(frozen=True)
class Fleet:
    """Copies of one deployment behind a router. Some may be set apart to prefill."""

    replicas: int = 1
    _: KW_ONLY
    router: str = "least-loaded"
    """round-robin, least-loaded or prefix-aware."""
    prefill_replicas: int = 0
    """How many of the replicas only prefill. They send the KV to the others, which decode."""
    transfer_gb_s: float | None = None
    """The rate at which each GPU sends KV. By default its link's, or the network's past one host."""
    prefill: Deployment | None = None
    """What the replicas that prefill are, if their GPU or engine settings differ from the others'."""

    def __post_init__(self) -> None:
        require_count("replicas", self.replicas)
        require_choice("router", self.router, ROUTERS)
        require_count("prefill_replicas", self.prefill_replicas, least=0)
        if self.replicas > MOST_REPLICAS:
            raise InputError(f"replicas can be at most {MOST_REPLICAS:,}; got {self.replicas:,}.")
        if self.prefill_replicas >= self.replicas:
            raise InputError("prefill_replicas must be less than replicas, so that some decode.")
        if self.transfer_gb_s is not None:
            require_number("transfer_gb_s", self.transfer_gb_s)
        if self.prefill is not None and not isinstance(self.prefill, Deployment):
            raise InputError(f"prefill must be made by `deploy`; got {self.prefill!r}.")
        for name in ("transfer_gb_s", "prefill"):
            if getattr(self, name) is not None and not self.prefill_replicas:
                raise InputError(f"{name} would have no effect without prefill_replicas.")


class Pool(NamedTuple):
    """Identical replicas behind one router."""

    limits: Limits
    cost: StepCost
    replicas: int
    caches: bool = False
    """Only the first pool can have a prefix cache."""
    hands_over: bool = False
    """Its replicas only prefill, and the next pool decodes."""
    receive_page_s: float = 0.0
    """In that next pool, the time to fetch a page of KV."""


class Job(NamedTuple):
    """What either engine runs."""

    requests: Requests
    pools: tuple[Pool, ...]
    policy: Policy
    records: Records
    router: int
    tree: Tree | None
    """None where there is no prefix cache."""


def pieces_of(job: Job) -> Pieces | None:
    layout, inputs = job.pools[0].limits.memory, job.requests.input_tokens
    return job.tree and pieces(job.tree, inputs, layout.block_size, checkpoints=layout.checkpoints)


def stage_seconds(limits: Limits, cost: StepCost, parts: Parts, stage: int) -> float:
    """Return how long a batch keeps one stage of a pipeline busy. The last also has the head and the host."""
    if limits.stages == 1:
        return step_seconds(cost, parts)  # type: ignore[no-any-return]
    seconds = layer_seconds(parts) * stage_layers(limits.layers, limits.stages, stage) / limits.layers
    if stage == limits.stages - 1:
        seconds += parts.head + parts.drafter + parts.host
    return cost.scale * seconds  # type: ignore[no-any-return]


def may_take(load: int, least_load: int) -> bool:
    """Whether the prefix-aware router considers a replica. Without a bound, one would draw all traffic."""
    return 4 * load <= 5 * least_load + 16
