"""The settings of the `plan` study, and the servers that they describe."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.settings import Count, Distinct, Positive, Settings, one_of
from hwbed.serving.simulate.settings import FleetScheduler, Serving, unused_prefixes
from hwbed.serving.simulate.targets import Targets
from hwbed.sim.deployment import DeploymentSettings
from hwbed.sim.engine.fleet import MOST_REPLICAS, Router
from hwbed.sim.server.quantization import QUANTIZATIONS
from hwbed.sim.server.settings import Engine
from hwbed.sim.stacks.stack import DEFAULT_STACK, StackName, load_stack
from hwbed.sim.traffic.workload import ModelsWorkload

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
    """GPUs that split every layer."""
    quantization: Distinct[Annotated[str, one_of("quantization", "none", *QUANTIZATIONS)]] = ("none", "fp8")
    """none, or as in engine.quantization. A quantized checkpoint is tried only as it is."""
    scheduler: tuple[FleetScheduler, ...] = Field(
        default=(
            "default",
            "eb",
            "eb+",
            *({"name": "pd", "prefill_share": share} for share in (0.25, 0.5, 0.75)),
        ),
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


def _replica_gpus(engine: Engine) -> int:
    return engine.tensor_parallel_size * engine.data_parallel_size * engine.pipeline_parallel_size


def _most_connected(serving: Serving, most: int) -> int:
    """Under pd, a fleet of GPUs with no known network between their hosts must fit in one host."""
    link, scheduler = serving.gpu.link, serving.scheduler
    if scheduler.name != "pd" or scheduler.transfer_gb_s or link is None or link.between_nodes_gb_s:
        return most
    return min(most, link.gpus_per_node // _replica_gpus(serving.engine))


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
        return _replica_gpus(self.serving.engine)

    def choices(self) -> dict[str, Any]:
        """Return what the search chose of a server, as the tables give it."""
        chosen = {name: getattr(self.serving.engine, name) or "none" for name in _SEARCHED}
        return {"gpu": self.offer.name, **chosen}

    def cost(self, replicas: int) -> float:
        return round(self.offer.price_per_hour * self.gpus * replicas, 9)  # so that 3 × 0.1 ties with 0.3

    def at(self, replicas: int) -> Serving:
        return self.serving.model_copy(update={"replicas": replicas})


class Plan(Settings):
    """Find the cheapest deployment that serves your traffic within latency targets."""

    model: ModelSetting
    """A shipped name, a config.json or its folder, or a Hugging Face id."""
    workload: ModelsWorkload
    targets: Targets = Field(min_length=1)
    """Limits such as p99_ttft_ms: 500. Any mean, median or percentile of ttft, tpot, itl or e2el."""
    gpus: Distinct[Offer]
    """The GPUs on offer."""
    search: Search = Search()
    stack: StackName = DEFAULT_STACK
    """vllm, sglang or trtllm, for the newest release; or with a version or a month, as vllm-0.11."""
    engine: Engine = Engine()
    """What is not searched."""
    router: Router | None = None
    """By default prefix-aware if the cache is on and some prompts begin alike, and otherwise least-loaded."""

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
        for index, scheduler in enumerate(self.search.scheduler):
            if scheduler.prefill:
                problem = "a plan gives both pools the same servers. Try different ones in the serving study."
                raise InputError(problem, key=("search", "scheduler", index, "prefill"))
        axes = [self.gpus, self.search.scheduler, *(getattr(self.search, name) for name in _SEARCHED)]
        if (size := math.prod(map(len, axes))) > _MOST_SHAPES:
            raise InputError(f"{size:,} combinations; the limit is {_MOST_SHAPES:,}.", key=("search",))
        return self

    @property
    def longest(self) -> int:
        extended = self.model.yarn_length if load_stack(self.stack).yarn_extends else 0
        return self.engine.max_model_len or max(self.model.max_length, extended)

    @property
    def caches(self) -> bool:
        server = DeploymentSettings.model_construct(model=self.model, stack=self.stack, engine=self.engine)
        return server.prefix_caching

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        yield from unused_prefixes(self.workload, self.router, caches=self.caches)
        if not self.model.expert_count:
            yield ("engine", "enable_expert_parallel"), f"{self.model.name} has no experts"

    def _quantizations(self) -> list[str]:
        """Return one name for each format. The engines refuse to quantize a checkpoint a second time."""
        if self.model.quantization:
            return ["none"]
        formats: dict[object, str] = {}
        for name in self.search.quantization:
            formats.setdefault(name if name == "mixfp4" else QUANTIZATIONS.get(name) or name, name)
        return list(formats.values())

    def shapes(self) -> tuple[list[Shape], dict[str, str]]:
        """Return what can be deployed. For a GPU with nothing, give the cause for its largest replica."""
        search, reuses = self.search, self.caches and self.workload.has_prefixes()
        router = self.router or ("prefix-aware" if reuses else "least-loaded")
        common = {name: getattr(self, name) for name in ("model", "stack", "workload", "targets")}
        shared = self.engine
        if shared.enable_chunked_prefill is None and not load_stack(self.stack).enable_chunked_prefill:
            # Otherwise the real server would refuse every prompt over the budget that the search chose.
            shared = shared.model_copy(update={"enable_chunked_prefill": True})
        shapes: dict[object, Shape] = {}
        causes: dict[str, str] = {}
        choices = {name: getattr(search, name) for name in _SEARCHED} | {
            "quantization": self._quantizations()
        }
        for offer, scheduler, *values in itertools.product(
            self.gpus, search.scheduler, *map(sorted, choices.values())
        ):
            chosen = {name: value for name, value in zip(_SEARCHED, values, strict=True) if value != "none"}
            engine, fewest = shared.model_copy(update=chosen), 2 if scheduler.name == "pd" else 1
            serving = Serving.model_construct(
                **common, gpu=offer.gpu, engine=engine, scheduler=scheduler, replicas=fewest, router=router
            )
            most = search.max_gpus // _replica_gpus(engine)
            if most < fewest:
                causes.setdefault(offer.name, f"it needs over {search.max_gpus} GPUs (search.max_gpus).")
                continue
            try:
                server = serving.checked_deployment()
            except InputError as error:
                causes[offer.name] = error.message
                continue
            # Slots beyond the token budget make no other server.
            same = offer.name, scheduler, server.placement, engine.quantization, server.limits
            shapes.setdefault(same, Shape(offer, serving, _most_connected(serving, most)))
        usable = {shape.offer.name for shape in shapes.values()}
        return list(shapes.values()), {name: cause for name, cause in causes.items() if name not in usable}
