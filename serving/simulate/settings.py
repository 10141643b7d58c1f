"""The settings of the `serving` study."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.gpu import Gpu, Rate
from hwbed.core.memory import Need
from hwbed.core.settings import Because, Count, Distinct, OpenShare, Settings, one_of
from hwbed.core.study import unwatched
from hwbed.methods.batching.schedulers import Scheduler, scheduler_name
from hwbed.serving.simulate.targets import Targets
from hwbed.sim import Deployment, Fleet, Policy, Run, Traffic, simulate
from hwbed.sim.deployment import DeploymentSettings
from hwbed.sim.engine.fleet import MOST_REPLICAS, Router
from hwbed.sim.server.settings import Engine
from hwbed.sim.server.support import require_transferable
from hwbed.sim.simulation import Backend, pools_of
from hwbed.sim.traffic.workload import ModelsWorkload, Workload

_SAVED_BYTES = {"requests": (330, 90), "bench": (360, 45)}
"""For each request, as measured: the memory that writing the file takes, and the file's size."""


class PrefillPool(Settings):
    """Under pd, what the replicas that prefill have of their own."""

    gpu: Gpu | None = None
    """By default the scenario's."""
    engine: Engine = Engine()
    """These keys replace the scenario's, and the others are kept."""


class FleetScheduler(Scheduler):
    """A name, or `name` with settings."""

    name: Annotated[str, scheduler_name("pd")] = "default"
    """default (the stack's own), mb, eb, eb+, prefill-first, mine.py:name, or pd: prefill on GPUs apart."""
    prefill_share: OpenShare = 0.5
    """Under pd, the share of the replicas that prefill. Each side gets at least one."""
    transfer_gb_s: Rate | None = None
    """Under pd, the rate at which a GPU sends KV. By default its link's, or the network's past one host."""
    prefill: PrefillPool | None = None

    def policy(self) -> Policy:
        return self.policy_for("default" if self.name == "pd" else self.name)

    def prefill_replicas(self, replicas: int) -> int:
        return min(max(int(self.prefill_share * replicas + 0.5), 1), replicas - 1) if self.name == "pd" else 0

    def fleet(self, replicas: int, router: str) -> Fleet:
        if self.name != "pd":
            return Fleet(replicas, router=router)
        if replicas < 2:
            raise InputError("pd needs `replicas` of 2 or more. Set `replicas: 2`.", key=("scheduler",))
        prefills = self.prefill_replicas(replicas)
        return Fleet(replicas, router=router, prefill_replicas=prefills, transfer_gb_s=self.transfer_gb_s)

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if self.name != "pd":
            yield from (
                ((key,), Because("it applies only to pd", "set scheduler.name to pd"))
                for key in ("prefill_share", "transfer_gb_s", "prefill")
            )


def unused_prefixes(workload: Workload, router: str | None, *, caches: bool) -> Iterator[tuple[Key, str]]:
    if caches:
        return
    reason = Because("engine.enable_prefix_caching is off", "set engine.enable_prefix_caching to true")
    yield ("workload", "tokens_per_hash_id"), reason
    if workload.trace or not workload.conversation:  # Otherwise it lengthens the prompts.
        yield ("workload", "shared_prefix"), reason
    if router == "prefix-aware":
        yield ("router",), reason


class Serving(DeploymentSettings):
    """Replay or generate LLM traffic on one server or a fleet; report throughput, latency and load."""

    backend: Backend = "numba"
    """numba, or simpy: the readable reference, which gives the same results slowly."""
    scheduler: FleetScheduler = FleetScheduler()
    replicas: Count = Field(default=1, le=MOST_REPLICAS)
    """Copies of the server."""
    router: Router = "least-loaded"
    """round-robin, least-loaded or prefix-aware."""
    workload: ModelsWorkload
    targets: Targets = Field(default_factory=dict)
    """Limits such as p99_ttft_ms: 500. The summary gains their metrics, goodput and `meets_targets`,
    which an overloaded server never does."""
    save: Distinct[Annotated[str, one_of("file", "requests", "bench", "timeline")]] | None = None
    """Files for each cell, of: requests (a row each), bench (as vllm bench serve), timeline (Perfetto)."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        sends = self.scheduler.name == "pd" and not self.scheduler.transfer_gb_s
        yield from (each for each in super().unused() if not (sends and each[0] == ("gpu", "link")))
        prefiller = self.prefiller()
        yield from unused_prefixes(self.workload, self.router, caches=prefiller.prefix_caching)
        if self.scheduler.prefill:
            own = (each for each in DeploymentSettings.unused(prefiller) if each[0][0] == "engine")
            yield from ((("scheduler", "prefill", *key), why) for key, why in own)
        if self.replicas * self.engine.data_parallel_size == 1:
            yield ("router",), Because("there is one replica", "set `replicas` to 2 or more")

    def memory(self) -> Iterator[Need]:
        yield from super().memory()
        for name in set(self.save or ()) & set(_SAVED_BYTES):
            working, kept = (size * self.workload.request_count() for size in _SAVED_BYTES[name])
            yield Need(("save",), working, kept)

    def prefiller(self) -> DeploymentSettings:
        """Return the settings of the replicas that compute the prompts."""
        if self.scheduler.name != "pd" or (own := self.scheduler.prefill) is None:
            return self
        return self.with_engine(**own.engine.given()).model_copy(update={"gpu": own.gpu or self.gpu})

    def fleet(self) -> Fleet:
        fleet = self.scheduler.fleet(self.replicas, self.router)
        if (prefiller := self.prefiller()) is self:
            return fleet
        try:
            return replace(fleet, prefill=prefiller.deployment())
        except InputError as error:
            raise InputError(f"in the prefill pool, {error.message}", key=("scheduler", "prefill")) from None

    def checked_deployment(self) -> Deployment:
        deployment, fleet = self.deployment(), self.fleet()
        pools_of(deployment, fleet)
        if fleet.prefill_replicas:
            require_transferable(self.rules, (fleet.prefill or deployment).placement, deployment.placement)
        return deployment

    def serve(
        self,
        traffic: Traffic,
        *,
        timeline_rows: int = 2,
        progress: Callable[[float], None] = unwatched,
    ) -> Run:
        options: dict[str, Any] = {
            "backend": self.backend,
            "timeline_rows": timeline_rows,
            "progress": progress,
        }
        return simulate(self.deployment(), traffic, self.scheduler.policy(), fleet=self.fleet(), **options)
