"""The settings of the `serving` study."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.gpu import Rate
from hwbed.core.memory import Need
from hwbed.core.settings import Count, Distinct, OpenShare, one_of
from hwbed.core.study import unwatched
from hwbed.methods.batching.schedulers import Scheduler, scheduler_name
from hwbed.serving.simulate.targets import Targets
from hwbed.sim import Deployment, Fleet, Policy, Run, Traffic, simulate
from hwbed.sim.deployment import DeploymentSettings, Engine
from hwbed.sim.engine.fleet import MOST_REPLICAS, Router
from hwbed.sim.simulation import Backend, pools_of
from hwbed.sim.traffic.workload import Workload

_SAVED_BYTES = {"requests": (330, 90), "bench": (360, 45)}
"""For each request, as measured: the memory that writing the file takes, and the file's size."""


class FleetScheduler(Scheduler):
    """A name, or `name` with settings."""

    name: Annotated[str, scheduler_name("pd")] = "default"
    """default (the stack's own), mb, eb, eb+, prefill-first, mine.py:name, or pd: prefill on separate GPUs."""
    prefill_share: OpenShare = 0.5
    """Under pd, the share of the replicas that prefill. Each side gets at least one."""
    transfer_gb_s: Rate | None = None
    """Under pd, the rate at which a GPU sends KV. By default its link's. Between hosts, the network's."""

    def policy(self) -> Policy:
        return self.policy_for("default" if self.name == "pd" else self.name)

    def fleet(self, replicas: int, router: str) -> Fleet:
        if self.name != "pd":
            return Fleet(replicas, router=router)
        if replicas < 2:
            raise InputError("pd needs `replicas` of 2 or more.", key=("scheduler",))
        prefills = min(max(int(self.prefill_share * replicas + 0.5), 1), replicas - 1)
        return Fleet(replicas, router=router, prefill_replicas=prefills, transfer_gb_s=self.transfer_gb_s)

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if self.name != "pd":
            yield from (((key,), "it applies only to pd") for key in ("prefill_share", "transfer_gb_s"))


def unused_prefixes(engine: Engine, router: str | None) -> Iterator[tuple[Key, str]]:
    if engine.enable_prefix_caching is False:
        reason = "engine.enable_prefix_caching is off"
        yield from ((("workload", key), reason) for key in ("shared_prefix", "tokens_per_hash_id"))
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
    workload: Workload
    targets: Targets = Field(default_factory=dict)
    """Limits such as p99_ttft_ms: 500. The summary gains their metrics, `meets_targets` and goodput."""
    save: Distinct[Annotated[str, one_of("file", "requests", "bench", "timeline")]] | None = None
    """Files for each cell, of: requests (a row each), bench (as vllm bench serve), timeline (Perfetto)."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        sends = self.scheduler.name == "pd" and not self.scheduler.transfer_gb_s
        yield from (each for each in super().unused() if not (sends and each[0] == ("gpu", "link")))
        yield from unused_prefixes(self.engine, self.router)
        if self.replicas == 1:
            yield ("router",), "there is one replica"

    def memory(self) -> Iterator[Need]:
        yield from super().memory()
        for name in set(self.save or ()) & set(_SAVED_BYTES):
            working, kept = (size * self.workload.request_count() for size in _SAVED_BYTES[name])
            yield Need(("save",), working, kept)

    def fleet(self) -> Fleet:
        return self.scheduler.fleet(self.replicas, self.router)

    def checked_deployment(self) -> Deployment:
        deployment = self.deployment()
        pools_of(deployment, self.fleet())
        return deployment

    def serve(
        self,
        traffic: Traffic,
        *,
        stretch: float = 1.0,
        timeline_rows: int = 2,
        progress: Callable[[float], None] = unwatched,
    ) -> Run:
        """`stretch` multiplies every step's time."""
        deployment = self.deployment()
        deployment = replace(deployment, cost=deployment.cost._replace(scale=stretch))
        options: dict[str, Any] = {
            "backend": self.backend,
            "timeline_rows": timeline_rows,
            "progress": progress,
        }
        return simulate(deployment, traffic, self.scheduler.policy(), fleet=self.fleet(), **options)
