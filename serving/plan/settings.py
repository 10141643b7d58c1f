"""The settings of the `plan` study."""

import math
from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.settings import Because, Count, Distinct, NonNegative, Positive, Settings
from hwbed.serving.search.settings import Choices, Searching
from hwbed.serving.simulate.settings import FleetScheduler, unused_prefixes
from hwbed.serving.simulate.targets import Targets
from hwbed.sim.engine.fleet import MOST_REPLICAS, Router
from hwbed.sim.traffic.workload import ModelsWorkload

_MOST_TUNINGS = 1000
_PD = tuple({"name": "pd", "prefill_share": share} for share in (0.25, 0.5, 0.75))


class Offer(Settings):
    gpu: Gpu
    price_per_hour: Positive = Field(le=1e12)
    """Of one GPU."""
    rented_in: Count = Field(default=1, le=MOST_REPLICAS)
    """You pay for a multiple of this many, such as 8 where only whole hosts are rented."""
    example: bool = False
    """The price is not a real quote, and the report says so."""

    @property
    def name(self) -> str:
        return self.gpu.name

    def rented(self, gpus: int) -> int:
        return -(-gpus // self.rented_in) * self.rented_in

    def cost(self, gpus: int) -> float:
        return float(f"{self.price_per_hour * self.rented(gpus):.12g}")  # so that 3 × 0.1 ties with 0.3


class Search(Choices):
    """Every combination of these that the engine starts is tried, with any number of replicas."""

    scheduler: tuple[FleetScheduler, ...] = Field(
        default=("default", *_PD), min_length=1, validate_default=True
    )
    max_num_batched_tokens: Distinct[Annotated[Count, Field(le=10**9)]] = (8192, 4096, 2048, 1024, 512)
    """Token budgets."""
    max_num_seqs: Distinct[Annotated[Count, Field(le=1_000_000)]] = (128, 512)
    """Slots."""
    enable_prefix_caching: Distinct[bool] | None = None
    """By default on if some prompts begin alike. With recurrent layers, off is tried too."""
    reach: Annotated[Positive, Field(ge=1)] = 2
    """A GPU gets a finalist only if that costs at most this many times the recommended deployment."""
    exhaustive: bool = False
    """Simulate every configuration with every number of replicas. Use it on a narrow search."""
    finalists: Count = Field(default=5, le=50)
    """Runners-up fill the table to this many rows."""


class Plan(Searching):
    """Find the cheapest deployment that is likely to serve your traffic within latency targets."""

    workload: ModelsWorkload
    targets: Targets = Field(min_length=1)
    """Limits such as p99_ttft_ms: 500. Any mean, median or percentile of ttft, tpot, itl or e2el."""
    gpus: Distinct[Offer]
    """The GPUs on offer."""
    confidence: float = Field(default=0.9, ge=0.5, le=0.99)
    """The least chance of meeting the targets that the recommended deployment must have."""
    currency: str = Field(default="", max_length=12)
    """Of the prices, such as EUR or $. Nothing is converted."""
    search: Search = Search()
    router: Router | None = None
    """By default prefix-aware if the cache is on and some prompts begin alike, and otherwise least-loaded."""
    hourly_load: tuple[NonNegative, ...] | None = Field(default=None, min_length=24, max_length=24)
    """Each hour's load from midnight on, in any unit. The workload stands for the highest."""
    startup_minutes: NonNegative = Field(default=10, le=60)
    """What a replica is paid for before it serves, where the replicas change by the hour."""

    @model_validator(mode="after")
    def _can_be_planned(self) -> Self:
        if self.workload.is_closed_loop:
            problem = "a plan needs arrival times. Give `rate` instead."
            raise InputError(problem, key=("workload", "concurrency"))
        if self.hourly_load and not any(self.hourly_load):
            raise InputError(
                "every hour is 0. Give the hour that the workload stands for.", key=("hourly_load",)
            )
        if not self.currency.isprintable():
            raise InputError("expected a code or a sign, such as EUR or $.", key=("currency",))
        for index, scheduler in enumerate(self.search.scheduler):
            if scheduler.prefill:
                problem = "a plan gives both pools the same servers. Try different ones in the serving study."
                raise InputError(problem, key=("search", "scheduler", index, "prefill"))
        axes = self.search.scheduler, self.values("max_num_batched_tokens"), self.values("max_num_seqs")
        if (size := math.prod(map(len, axes))) > _MOST_TUNINGS:
            problem = f"{size:,} combinations of scheduler, budget and slots; the limit is {_MOST_TUNINGS:,}."
            raise InputError(problem, key=("search",))
        return self

    @property
    def cachings(self) -> tuple[bool | None, ...]:
        """The values of enable_prefix_caching to try. None leaves it to the engine."""
        if given := self.values("enable_prefix_caching"):
            return tuple(sorted(given, reverse=True))
        if not self.workload.has_prefixes():
            return (None,)
        needs_it = self.engine.kv_offloading_size or self.router == "prefix-aware"
        is_recurrent = any(group.layer.recurrence for group in self.model.groups)
        return (True, False) if is_recurrent and not needs_it else (True,)

    @property
    def may_vary(self) -> bool:
        """Say whether the traffic may change from hour to hour."""
        return bool(
            self.hourly_load or self.workload.phases or (self.workload.trace and not self.workload.rate)
        )

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if not self.may_vary:
            yield ("startup_minutes",), Because("the traffic is steady", "give `hourly_load`")
        yield from unused_prefixes(self.workload, self.router, caches=self.cachings != (False,))

    def money(self, amount: float) -> str:
        """Write an amount with cents, or with three digits if that is more, and its currency."""
        number = f"{amount:,.0f}" if amount >= 1000 else f"{amount:.2f}"
        if 0 < amount < 1 and float(number) != float(f"{amount:.3g}"):
            number = f"{amount:.{2 - math.floor(math.log10(amount))}f}"
        is_sign = len(self.currency) == 1 and not self.currency.isalpha()
        return f"{self.currency}{number}" if is_sign else f"{number} {self.currency}".strip()
