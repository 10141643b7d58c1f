"""The settings of the `plan` study, and the servers that they describe."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.calibration import DEFAULT_STACK, StackName
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.settings import Count, Distinct, Positive, Settings, one_of
from hwbed.serving.simulate.settings import FleetScheduler, Serving, unused_prefixes
from hwbed.serving.simulate.targets import Targets
from hwbed.sim.deployment import QUANTIZATIONS, Engine
from hwbed.sim.engine.fleet import MOST_REPLICAS, Router
from hwbed.sim.traffic.workload import Workload

_SEARCHED = ("tensor_parallel_size", "quantization", "max_num_batched_tokens", "max_num_seqs")
_MOST_SHAPES = 20_000


class Offer(Settings):
    gpu: Gpu
    price_per_hour: Positive
    """Of one GPU, in any one currency."""
    example: bool = False
    """The price is not a real quote, and the report says so."""

    @property
    def name(self) -> str:
        return self.gpu.name


class Search(Settings):
    """Every combination of these is tried on every GPU, with as few replicas as it needs."""

    tensor_parallel_size: Distinct[Count] = (1, 2, 4, 8)
    """GPUs in a replica."""
    quantization: Distinct[Annotated[str, one_of("quantization", "none", *QUANTIZATIONS)]] = ("none", "fp8")
    """none leaves the model as its config says. Also fp8, fp4 and mixfp4."""
    scheduler: tuple[FleetScheduler, ...] = Field(
        default=("mb", "eb", "eb+", *({"name": "pd", "prefill_share": share} for share in (0.25, 0.5, 0.75))),
        min_length=1,
        validate_default=True,
    )
    max_num_batched_tokens: Distinct[Count] = (512, 2048, 8192)
    """Token budgets."""
    max_num_seqs: Distinct[Annotated[Count, Field(le=1_000_000)]] = (128, 512)
    """Slots."""
    max_gpus: Count = Field(default=32, le=MOST_REPLICAS)
    """In a whole deployment."""
    reach: Annotated[Positive, Field(ge=1)] = 1.5
    """Nothing is tried that costs over this many times the cheapest deployment found."""
    exhaustive: bool = False
    """Try every number of replicas, up to `max_gpus`."""
    finalists: Count = Field(default=5, le=50)
    """So many of the cheapest are rerun at the ends of the error band, beside each GPU's best."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if self.exhaustive:
            yield ("reach",), "the search is exhaustive"


@dataclass(frozen=True, eq=False)
class Shape:
    """A deployment whose number of replicas is still open."""

    offer: Offer
    serving: Serving
    """With the fewest replicas that it can have."""
    most: int

    @property
    def gpus(self) -> int:
        """In a replica."""
        return self.serving.engine.tensor_parallel_size * self.serving.engine.data_parallel_size

    def cost(self, replicas: int) -> float:
        return round(self.offer.price_per_hour * self.gpus * replicas, 9)  # so that 3 × 0.1 ties with 0.3

    def at(self, replicas: int) -> Serving:
        return self.serving.model_copy(update={"replicas": replicas})


class Plan(Settings):
    """Find the cheapest deployment that serves your traffic within latency targets."""

    model: ModelSetting
    """A shipped name, a config.json or its folder, or a Hugging Face id."""
    workload: Workload
    targets: Targets = Field(min_length=1)
    """Limits such as p99_ttft_ms: 500. Any mean, median or percentile of ttft, tpot, itl or e2el."""
    gpus: Distinct[Offer]
    """The GPUs on offer."""
    search: Search = Search()
    stack: StackName = DEFAULT_STACK
    """The vLLM release, which sets the host's overheads: vllm-2025-12 or vllm-0.19."""
    engine: Engine = Engine()
    """What is not searched. Prefix caching is on by default if the traffic says which prompts begin alike."""
    router: Router | None = None
    """By default prefix-aware with prefix caching, and otherwise least-loaded."""

    @model_validator(mode="after")
    def _can_be_planned(self) -> Self:
        if self.workload.is_closed_loop:
            problem = "a plan needs arrival times. Give `rate` instead."
            raise InputError(problem, key=("workload", "concurrency"))
        for name in _SEARCHED:
            if name in self.engine.model_fields_set:
                raise InputError(f"the plan chooses this. Set search.{name} to a list.", key=("engine", name))
        if self.engine.kv_cache_tokens:
            raise InputError("it differs among the candidates. Remove it.", key=("engine", "kv_cache_tokens"))
        axes = [self.gpus, self.search.scheduler, *(getattr(self.search, name) for name in _SEARCHED)]
        if (size := math.prod(map(len, axes))) > _MOST_SHAPES:
            raise InputError(f"{size:,} combinations; the limit is {_MOST_SHAPES:,}.", key=("search",))
        return self

    @property
    def longest(self) -> int:
        return self.engine.max_model_len or self.model.max_length

    def _engine(self) -> Engine:
        cacheable = not self.model.sliding_layers and self.engine.data_parallel_size == 1
        is_set = "enable_prefix_caching" in self.engine.model_fields_set
        if cacheable and not is_set and self.workload.has_prefixes():
            return self.engine.model_copy(update={"enable_prefix_caching": True})
        return self.engine

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        yield from unused_prefixes(self._engine(), self.router)
        if not self.model.expert_count:
            yield ("engine", "enable_expert_parallel"), f"{self.model.name} has no experts"

    def shapes(self) -> tuple[list[Shape], dict[str, str]]:
        """Return what can be deployed. For a GPU with nothing, give the cause for its largest replica."""
        shared, search = self._engine(), self.search
        router = self.router or ("prefix-aware" if shared.enable_prefix_caching else "least-loaded")
        common = {name: getattr(self, name) for name in ("model", "stack", "workload", "targets")}
        shapes: list[Shape] = []
        causes: dict[str, str] = {}
        choices = (sorted(getattr(search, name)) for name in _SEARCHED)
        for offer, scheduler, *values in itertools.product(self.gpus, search.scheduler, *choices):
            chosen = {name: value for name, value in zip(_SEARCHED, values, strict=True) if value != "none"}
            engine, fewest = shared.model_copy(update=chosen), 2 if scheduler.name == "pd" else 1
            serving = Serving.model_construct(
                **common, gpu=offer.gpu, engine=engine, scheduler=scheduler, replicas=fewest, router=router
            )
            most = search.max_gpus // (engine.tensor_parallel_size * engine.data_parallel_size)
            if most < fewest:
                causes.setdefault(offer.name, f"it needs over {search.max_gpus} GPUs (search.max_gpus).")
                continue
            try:
                serving.checked_deployment()
                shapes.append(Shape(offer, serving, most))
            except InputError as error:
                causes[offer.name] = error.message
        usable = {shape.offer.name for shape in shapes}
        return shapes, {name: cause for name, cause in causes.items() if name not in usable}
