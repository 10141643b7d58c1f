"""A model on GPUs under engine settings: everything about a server but its scheduling policy."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.calibration import (
    DEFAULT_STACK,
    HOST_CONSTANTS,
    LINK_CONSTANTS,
    MIXED_CONSTANTS,
    SEPARATE,
    StackName,
)
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import Document
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.models.model import Arithmetic, Model
from hwbed.core.models.precision import quantized
from hwbed.core.settings import Count, Settings, Share, one_of, validate
from hwbed.sim.cost.constants import attention_kernel, constants
from hwbed.sim.cost.memory import Limits, gpu_bytes
from hwbed.sim.cost.step import Placement, StepCost, step_cost

QUANTIZATIONS: dict[str, Arithmetic] = {"fp8": "fp8", "fp4": "fp4", "mixfp4": "fp4"}
NO_CACHING: tuple[Key, str] = (
    ("engine", "enable_prefix_caching"),
    "this study takes only the requests' lengths",
)


class Engine(Settings):
    """vLLM's engine arguments, with its defaults for a server."""

    max_num_seqs: Count | None = Field(default=None, le=1_000_000)
    """Slots. By default 1,024 from 70 GB of memory (not on A100), otherwise 256."""
    max_num_batched_tokens: Count | None = None
    """The token budget of a step. By default 8,192 from 70 GB (not on A100), otherwise 2,048."""
    tensor_parallel_size: Count = 1
    """GPUs that split every layer."""
    enable_expert_parallel: bool = False
    """Give each GPU whole experts, not a slice of every one."""
    data_parallel_size: Count = Field(default=1, le=1024)
    """For MoE models: ranks that share the experts and step together. Slots, budget and KV are per rank."""
    quantization: Annotated[str, one_of("quantization", *QUANTIZATIONS)] | None = None
    """fp8, fp4 (NVFP4) or mixfp4 (taken as fp4), for weights and activations. By default the config's."""
    kv_cache_dtype: Annotated[str, one_of("KV type", "auto", "fp8")] = "auto"
    """auto, which is 16 bits, or fp8."""
    enforce_eager: bool = False
    """Run without CUDA graphs, so that launching the kernels can set the pace."""
    max_model_len: Count | None = Field(default=None, le=20_000_000)
    """The longest request, input plus output. By default the model's own limit."""
    gpu_memory_utilization: Share = 0.90
    """The share of GPU memory that the engine may take."""
    kv_cache_tokens: Count | None = None
    """KV capacity, as vLLM logs it at start-up. By default derived from memory."""
    block_size: Count = Field(default=16, le=4096)
    """Tokens per KV block, a power of two."""
    scheduler_reserve_full_isl: bool = False
    """Admit a request only if its whole prompt fits in memory, not just its first chunk."""
    enable_prefix_caching: bool = False
    """Reuse the KV of prompts that begin alike. vLLM has it on by default, and hwbed off."""

    @model_validator(mode="after")
    def _power_of_two(self) -> Self:
        if self.block_size & (self.block_size - 1):
            raise InputError(f"must be a power of two; got {self.block_size}.", key=("block_size",))
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.kv_cache_tokens:
            yield ("gpu_memory_utilization",), "`kv_cache_tokens` gives the capacity"


@dataclass(frozen=True)
class Deployment:
    """A model on its GPUs, with the KV capacity and step cost that follow. Made by `deploy`."""

    gpu: Gpu
    model: Model
    stack: str
    placement: Placement
    max_model_len: int
    kv_cache_tokens: int
    cost: StepCost
    limits: Limits
    prefix_caching: bool = False

    @property
    def gpus(self) -> int:
        """The GPUs of one replica."""
        return self.placement.gpus


class DeploymentSettings(Settings):
    gpu: Gpu
    model: ModelSetting
    """A shipped name, a config.json or its folder, or a Hugging Face id."""
    stack: StackName = DEFAULT_STACK
    """The vLLM release, which sets the host's overheads: vllm-2025-12 or vllm-0.19."""
    engine: Engine = Engine()

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        engine, gpu, model = self.engine, self.gpu, self.served_model
        if not model.expert_count:
            yield ("engine", "enable_expert_parallel"), f"{model.name} has no experts"
        if gpu.base is None:  # Only a change to a base profile is expected to have an effect.
            return
        idle: dict[str, tuple[str, ...]] = {}
        if engine.tensor_parallel_size * engine.data_parallel_size == 1:
            yield ("gpu", "link"), "one GPU has no traffic on its link"
            idle["one GPU has no traffic on its link"] = LINK_CONSTANTS
        if model.attention.latent or attention_kernel(gpu) == SEPARATE:
            mixed = (*MIXED_CONSTANTS, "resident_tiles", "interference")
            idle["attention runs prefill and decode apart"] = mixed
        if not model.expert_count:
            idle[f"{model.name} has no experts"] = ("expert_efficiency", "expert_launch_us")
        if not engine.enforce_eager:
            idle["it applies only with engine.enforce_eager"] = ("eager_layer_us",)
        if gpu.calibration.stack not in (None, self.stack):
            why = f"this GPU's host times are for {gpu.calibration.stack}; set gpu.calibration.stack too"
            idle[why] = HOST_CONSTANTS
        for arithmetic in {"fp8", "fp4"} - {model.dense.arithmetic, model.experts.arithmetic}:
            yield ("gpu", "tflops", arithmetic), f"{model.name} does no {arithmetic} arithmetic"
            idle[f"{model.name} does no {arithmetic} arithmetic"] = (f"{arithmetic}_efficiency",)
        yield from ((("gpu", "calibration", name), why) for why, names in idle.items() for name in names)

    @property
    def served_model(self) -> Model:
        name = self.engine.quantization
        return quantized(self.model, QUANTIZATIONS[name]) if name else self.model

    def deployment(self) -> Deployment:
        gpu, model, engine = self.gpu, self.served_model, self.engine
        placement = self.placement()
        large = gpu.memory_gb >= 70 and gpu.compute_capability != 8.0
        slots = engine.max_num_seqs or (1024 if large else 256)
        budget = engine.max_num_batched_tokens or max(8192 if large else 2048, slots)
        if budget < slots and engine.max_num_seqs:
            message = f"{budget:,} is less than max_num_seqs ({slots:,}), which vLLM refuses too."
            raise InputError(message, key=("engine", "max_num_batched_tokens"))
        slots, ranks = min(slots, budget), placement.data
        if engine.enable_prefix_caching and (model.sliding_layers or ranks > 1):
            cause = "data-parallel ranks" if ranks > 1 else f"{model.name}'s sliding windows"
            raise InputError(f"this is not simulated with {cause}.", key=("engine", "enable_prefix_caching"))
        blocks = self._kv_blocks(placement, slots, budget)
        pages = (blocks - 1) * model.layers  # vLLM reserves one block.
        whole_prompt = engine.scheduler_reserve_full_isl
        return Deployment(
            gpu=gpu,
            model=model,
            stack=self.stack,
            placement=placement,
            max_model_len=engine.max_model_len or model.max_length,
            kv_cache_tokens=blocks * engine.block_size,
            cost=step_cost(gpu, model, constants(gpu, self.stack), placement),
            # Data-parallel ranks are simulated as one pool.
            limits=Limits(ranks * slots, ranks * budget, engine.block_size, ranks * pages, whole_prompt),
            prefix_caching=engine.enable_prefix_caching,
        )

    def placement(self) -> Placement:
        engine, model, attention = self.engine, self.model, self.model.attention
        gpus, key = engine.tensor_parallel_size, ("engine", "tensor_parallel_size")
        placement = Placement(
            tensor=gpus,
            data=engine.data_parallel_size,
            expert_parallel=engine.enable_expert_parallel,
            kv_bytes=1 if engine.kv_cache_dtype == "fp8" else 2,
            eager=engine.enforce_eager,
        )
        if attention.query_heads % gpus or (attention.kv_heads % gpus and gpus % attention.kv_heads):
            heads = f"{attention.query_heads} attention heads and {attention.kv_heads} KV heads"
            raise InputError(f"{model.name}'s {heads} do not split evenly over {gpus} GPUs.", key=key)
        if placement.data > 1 and not model.expert_count:
            message = (
                f"{model.name} has no experts, so its ranks are separate servers. Set `replicas` instead."
            )
            raise InputError(message, key=("engine", "data_parallel_size"))
        if placement.expert_parallel and 0 < model.expert_count < placement.gpus:
            message = f"{model.name} has {model.expert_count} experts, too few for {placement.gpus} GPUs."
            raise InputError(message, key=("engine", "enable_expert_parallel"))
        if placement.gpus > 1 and self.gpu.link is None:
            message = f"{self.gpu.name} has no link. Add `link: {{bandwidth_gb_s: ...}}` to it."
            raise InputError(message, key=key if gpus > 1 else ("engine", "data_parallel_size"))
        return placement

    def _kv_blocks(self, placement: Placement, slots: int, budget: int) -> int:
        engine, model, given = self.engine, self.served_model, self.engine.kv_cache_tokens
        utilization = 1.0 if given else engine.gpu_memory_utilization
        usable, weights, activations = gpu_bytes(self.gpu, model, placement, utilization, slots, budget)
        block_bytes = engine.block_size * model.layers * model.key_bytes(placement.tensor, placement.kv_bytes)
        room = int((usable - weights if given else usable - weights - activations) // block_bytes)
        if room < 2:
            remedy = "Lower engine.max_num_seqs, raise" if weights < usable else "Raise"
            raise InputError(
                f"{model.name} does not fit on {placement.gpus} × {self.gpu.name}: each GPU needs "
                f"{weights / 2**30:.1f} GiB for weights and {activations / 2**30:.1f} GiB for "
                f"activations, and has {usable / 2**30:.1f} GiB to use. "
                f"{remedy} engine.tensor_parallel_size, set engine.quantization, or choose a larger GPU.",
                key=("model",),
            )
        if given and not 2 <= given // engine.block_size <= room:
            raise InputError(
                f"must be from {2 * engine.block_size} (two blocks) to {room * engine.block_size:,}, which "
                f"fills {self.gpu.name} beside {model.name}'s weights; got {given:,}.",
                key=("engine", "kv_cache_tokens"),
            )
        return given // engine.block_size if given else room


def deploy(
    gpu: str | Path | Gpu, model: str | Path | Model, *, stack: str = DEFAULT_STACK, **engine: Any
) -> Deployment:
    """Put a model on a GPU. Further keywords are the scenario's `engine` keys."""
    data = {"gpu": gpu, "model": model, "stack": stack, "engine": engine}
    return validate(DeploymentSettings, Document(data)).deployment()
