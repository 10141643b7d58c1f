"""A model on GPUs under engine settings: everything about a server but its scheduling policy."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from hwbed.core.errors import Key
from hwbed.core.hardware.calibration import HOST_CONSTANTS, LINK_CONSTANTS, MIXED_CONSTANTS, SEPARATE
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import Document
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.models.model import Model
from hwbed.core.settings import Because, Settings, validate
from hwbed.sim.cost.attention import slowdown_kind
from hwbed.sim.cost.constants import Constants, attention_kernel, constants, same_release
from hwbed.sim.cost.factors import Effect
from hwbed.sim.cost.kernels import kernel_of
from hwbed.sim.cost.placement import Execution, Placement
from hwbed.sim.cost.pricing import step_cost
from hwbed.sim.cost.step import StepCost
from hwbed.sim.engine.limits import Limits, Reserve, Speculation
from hwbed.sim.server.capacity import Capacity, Sizer
from hwbed.sim.server.quantization import checkpoint_needed, served_model
from hwbed.sim.server.settings import Engine
from hwbed.sim.server.sizing import GpuMemory
from hwbed.sim.server.splits import require_even_heads, require_splittable
from hwbed.sim.server.support import Asked, require_supported, schedules_ahead
from hwbed.sim.stacks.stack import DEFAULT_STACK, Stack, StackName, load_stack

NO_CACHING: tuple[Key, str] = (
    ("engine", "kv_offloading_size"),
    Because("this study takes only the requests' lengths", "run the serving study, which has a prefix cache"),
)


@dataclass(frozen=True)
class Deployment:
    """A model on its GPUs, with the KV capacity and step cost that follow. Made by `deploy`."""

    gpu: Gpu
    model: Model
    stack: str
    """The engine and its release, such as vllm-0.36."""
    max_model_len: int
    kv_cache_tokens: int
    """Of one rank, as the engine would log it."""
    memory: GpuMemory
    """One GPU's bytes, by part."""
    prefix_caching: bool
    notes: tuple[str, ...]
    """What was assumed where the settings were silent."""
    placement: Placement
    execution: Execution
    attention_kernel: str
    page_bytes: int
    cost: StepCost
    limits: Limits

    @property
    def gpus(self) -> int:
        """The GPUs of one replica."""
        return self.placement.gpus

    @property
    def hosts(self) -> int:
        """The hosts, or the racks with one link, that a replica takes."""
        return -(-self.gpus // self.gpu.link.gpus_per_node) if self.gpu.link else 1


def constants_of(
    deployment: Deployment, peers: Sequence[Gpu] | None = None, effects: tuple[Effect, ...] | None = None
) -> Constants:
    stack, kernel = load_stack(deployment.stack), deployment.attention_kernel
    return constants(deployment.gpu, stack, peers, kernel=kernel, effects=effects)


class _Same:
    """Keys a cache by which GPU it is, since a profile is frozen but cannot be hashed."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def __hash__(self) -> int:
        return id(self.gpu)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.gpu is self.gpu


@functools.lru_cache(maxsize=128)
def _shipped_constants(same: _Same, stack: str, kernel: str) -> Constants:
    """A plan deploys thousands of settings on each GPU, and all have the same constants."""
    return constants(same.gpu, load_stack(stack), kernel=kernel)


def repriced(deployment: Deployment, given: Constants) -> Deployment:
    """Return the same server with other constants."""
    cost = step_cost(deployment.gpu, deployment.model, given, deployment.placement, deployment.execution)
    return replace(deployment, cost=cost)


def _or(given: bool | None, default: bool) -> bool:
    return default if given is None else given


class DeploymentSettings(Settings):
    gpu: Gpu
    model: ModelSetting
    """A shipped name, a config.json or its folder, or a Hugging Face id."""
    stack: StackName = DEFAULT_STACK
    """vllm, sglang or trtllm, for the newest release; or with a version or a month, as vllm-0.11."""
    engine: Engine = Engine()

    @property
    def rules(self) -> Stack:
        return load_stack(self.stack)

    @property
    def served_model(self) -> Model:
        return served_model(self.model, self.engine.quantization)

    @property
    def prefix_caching(self) -> bool:
        recurrent = any(group.layer.recurrence for group in self.model.groups)
        attends = any(True for _ in self.model.attentions())
        default = (
            self.rules.hybrid_prefix_caching and attends if recurrent else self.rules.enable_prefix_caching
        )
        return _or(self.engine.enable_prefix_caching, default or bool(self.engine.kv_offloading_size))

    def with_engine(self, **changes: Any) -> Self:
        return self.model_copy(update={"engine": self.engine.model_copy(update=changes)})

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if not self.model.expert_count:
            why = Because(f"{self.model.name} has no experts", "choose a mixture-of-experts model")
            yield ("engine", "enable_expert_parallel"), why
        if self.gpu.base is not None:  # Only a change to a base profile is expected to have an effect.
            yield from self._unused_figures()

    def _unused_figures(self) -> Iterator[tuple[Key, str]]:
        engine, gpu, model = self.engine, self.gpu, self.served_model
        idle: dict[str, tuple[str, ...]] = {}
        if engine.tensor_parallel_size * engine.data_parallel_size * engine.pipeline_parallel_size == 1:
            alone = Because("one GPU has no traffic on its link", "raise engine.tensor_parallel_size")
            yield ("gpu", "link"), alone
            idle[alone] = LINK_CONSTANTS
        if self._kernel() == SEPARATE or all(
            slowdown_kind(each) != "grouped" for _, each in model.attentions()
        ):
            mixed = (*MIXED_CONSTANTS, "resident_tiles", "interference")
            idle["attention runs prefill and decode apart"] = mixed
        if not model.expert_count:
            idle[f"{model.name} has no experts"] = ("expert_efficiency", "expert_launch_us")
        if not engine.enforce_eager:
            idle[Because("it applies only with engine.enforce_eager", "set engine.enforce_eager to true")] = (
                "eager_layer_us",
            )
        if gpu.calibration.stack and not same_release(gpu.calibration.stack, self.rules):
            why = f"this GPU's host times are for {gpu.calibration.stack}"
            idle[Because(why, "set gpu.calibration.stack too")] = HOST_CONSTANTS
        used = {matrix.precision.arithmetic for matrix in model.matrices()}
        used |= {kernel_of(gpu, matrix.precision).arithmetic for matrix in model.matrices()}
        for arithmetic in {"fp8", "fp4"} - used:
            lacking = Because(
                f"{model.name} does no {arithmetic} arithmetic", "set engine.quantization to such a format"
            )
            yield ("gpu", "tflops", arithmetic), lacking
            if arithmetic == "fp4" or "int8" not in used:
                idle[lacking] = (f"{arithmetic}_efficiency",)
        yield from ((("gpu", "calibration", name), why) for why, names in idle.items() for name in names)

    @property
    def _kv_bytes(self) -> int:
        engine_asks_fp8 = (self.model.model_type, self.gpu.arch.name) in self.rules.fp8_kv_by_default
        return self.engine.kv_bytes(self.model.fp8_kv or engine_asks_fp8)

    def _kernel(self) -> str:
        sinks = any(each.sinks for _, each in self.model.attentions())
        return attention_kernel(self.gpu, self.rules, fp8_kv=self._kv_bytes == 1, sinks=sinks)

    def placement(self) -> Placement:
        engine = self.engine
        stage_gpus = engine.tensor_parallel_size * engine.data_parallel_size
        placement = Placement(
            tensor=engine.tensor_parallel_size,
            data=engine.data_parallel_size,
            stages=engine.pipeline_parallel_size,
            expert_parallel=engine.enable_expert_parallel and stage_gpus > 1,
            kv_bytes=self._kv_bytes,
        )
        require_splittable(self.gpu, self.served_model, self.rules, placement)
        return placement

    def deployment(self) -> Deployment:
        gpu, model, engine, stack = self.gpu, self.served_model, self.engine, self.rules
        placement, speculation = self.placement(), engine.speculative_config
        asked = Asked(gpu, model, engine, placement)
        require_supported(stack, asked)
        is_async = schedules_ahead(stack, asked)
        drafter = speculation.drafter(model) if speculation else None
        if speculation and speculation.model:
            require_even_heads(speculation.model, placement.tensor)
        capacity = Sizer(
            gpu, model, stack, engine, placement, drafter, self.prefix_caching, is_async
        ).capacity()
        limits, kernel = self._limits(placement, capacity, is_async), self._kernel()
        execution = self._execution(limits)._replace(drafter=drafter)
        return Deployment(
            gpu=gpu,
            model=model,
            stack=stack.name,
            max_model_len=capacity.max_model_len,
            kv_cache_tokens=capacity.kv_cache_tokens,
            memory=capacity.gpu_memory,
            prefix_caching=self.prefix_caching,
            notes=(*stack.notes, *model.notes, *capacity.notes, *self._notes()),
            placement=placement,
            execution=execution,
            attention_kernel=kernel,
            page_bytes=capacity.page_bytes,
            cost=step_cost(
                gpu, model, _shipped_constants(_Same(gpu), stack.name, kernel), placement, execution
            ),
            limits=limits,
        )

    def _notes(self) -> Iterator[str]:
        if needed := checkpoint_needed(self.gpu, self.model, self.rules, self.engine.quantization):
            yield f"{self.model.name} is costed as {needed}. A real server needs a checkpoint in that format."
        if self.engine.speculative_config:
            yield self.engine.speculative_config.note()

    def _limits(self, placement: Placement, capacity: Capacity, is_async: bool) -> Limits:
        engine, stack = self.engine, self.rules
        chunked = _or(engine.enable_chunked_prefill, stack.enable_chunked_prefill)
        decay = (stack.reserve_start - stack.reserve_floor) / stack.reserve_steps
        return Limits(
            max_num_seqs=capacity.max_num_seqs,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            memory=capacity.pool,
            reserve_full_prompt=_or(engine.scheduler_reserve_full_isl, stack.scheduler_reserve_full_isl),
            chunked_prefill=chunked,
            prefill_first=stack.prefill_first,
            reserve=Reserve(stack.reserved_output_tokens, stack.reserve_start, stack.reserve_floor, decay),
            speculation=engine.speculative_config.rules() if engine.speculative_config else Speculation(),
            ranks=placement.data,
            stages=placement.stages,
            layers=self.model.layers,
            stage_tokens=stack.pipeline_least_tokens if chunked and placement.stages > 1 else 0,
            async_scheduling=is_async,
            stream_interval=engine.stream_interval or stack.stream_interval,
        )

    def _execution(self, limits: Limits) -> Execution:
        engine, stack = self.engine, self.rules
        graphs = stack.graph_sizes(
            self.gpu,
            limits.max_num_seqs * (1 + limits.speculation.drafts),
            engine.tensor_parallel_size * engine.data_parallel_size,
            seqs_given=engine.max_num_seqs is not None,
            latent=any(each.kind == "latent" for _, each in self.model.attentions()),
        )
        return Execution(
            engine.enforce_eager,
            *((0, 0) if engine.enforce_eager else graphs),
            pads_graphs=stack.pads_graphs,
            async_scheduling=limits.async_scheduling,
            all_to_all=stack.all_to_all(self.gpu),
            stream_interval=limits.stream_interval,
            api_servers=engine.api_server_count,
        )


def deploy(
    gpu: str | Path | Gpu, model: str | Path | Model, *, stack: str = DEFAULT_STACK, **engine: Any
) -> Deployment:
    """Put a model on a GPU. Further keywords are the scenario's `engine` keys."""
    data = {"gpu": gpu, "model": model, "stack": stack, "engine": engine}
    return validate(DeploymentSettings, Document(data)).deployment()
