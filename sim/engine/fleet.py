"""Several copies of a deployment, and the rules that route requests among them."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, NamedTuple

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError, require_choice
from hwbed.core.settings import one_of
from hwbed.sim.cost.memory import Limits
from hwbed.sim.cost.step import StepCost
from hwbed.sim.engine.policy import Policy
from hwbed.sim.engine.records import Records, Requests
from hwbed.sim.traffic.prefixes import Prefixes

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
    """The rate at which each GPU sends KV. By default that of its link."""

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
            if not self.prefill_replicas:
                raise InputError("transfer_gb_s would have no effect without prefill_replicas.")


class Job(NamedTuple):
    """What either engine runs: requests through identical replicas, one for each of `records.totals`."""

    requests: Requests
    limits: Limits
    cost: StepCost
    policy: Policy
    records: Records
    router: int
    prefixes: Prefixes | None
    """None where there is no prefix cache."""
    receives: bool
    """Prompts come with their KV, from replicas that prefilled them."""


def may_take(load: int, least_load: int) -> bool:
    """Whether the prefix-aware router considers a replica. Without a bound, one would draw all traffic."""
    return 4 * load <= 5 * least_load + 16
