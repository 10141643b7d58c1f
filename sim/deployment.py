"""A model on GPUs under engine settings: everything about a server but its scheduling policy."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from hwbed.core.documents import Document
from hwbed.core.errors import InputError, Key
from hwbed.core.gpu import Gpu
from hwbed.core.model import Model
from hwbed.core.model_catalog import ModelSetting
from hwbed.core.settings import Count, Settings, Share, validate
from hwbed.sim.cost import StepCost, step_cost
from hwbed.sim.memory import Limits, plan_memory
from hwbed.sim.stacks import DEFAULT_STACK, StackName, constants


class Engine(Settings):
    """vLLM's engine arguments, with its defaults for a server."""

    max_num_seqs: Count | None = Field(default=None, le=1_000_000)
    """Slots. By default 1,024 from 70 GB of memory (not on A100), otherwise 256."""
    max_num_batched_tokens: Count | None = None
    """The token budget of a step. By default 8,192 from 70 GB (not on A100), otherwise 2,048."""
    tensor_parallel_size: Count = 1
    """GPUs that share the model."""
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
    """Made by `deploy`."""

    gpu: Gpu
    model: Model
    stack: str
    gpus: int
    max_model_len: int
    kv_cache_tokens: int
    cost: StepCost
    limits: Limits


class DeploymentSettings(Settings):
    gpu: Gpu
    model: ModelSetting
    """A shipped name, a config.json or its folder, or a Hugging Face id."""
    stack: StackName = DEFAULT_STACK
    """Overheads and kernel behaviour: vllm-2025-12 or vllm-0.19."""
    engine: Engine = Engine()

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if self.gpu.base is None:  # A whole profile describes a GPU; only a change asks for an effect.
            return
        if self.engine.tensor_parallel_size == 1:
            yield ("gpu", "link"), "one GPU has no traffic on its link"
        for key in ("mixed_kv_reread", "mixed_padding_ns") if self.model.attention.latent else ():
            yield ("gpu", "calibration", key), "latent attention runs prefill and decode apart"
        for arithmetic in {"fp8", "fp4"} - {self.model.dense.arithmetic, self.model.experts.arithmetic}:
            yield ("gpu", "tflops", arithmetic), f"{self.model.name} does no {arithmetic} arithmetic"

    def deployment(self) -> Deployment:
        gpu, model, engine = self.gpu, self.model, self.engine
        gpus = self._gpus()
        large = gpu.memory_gb >= 70 and gpu.compute_capability != 8.0
        slots = engine.max_num_seqs or (1024 if large else 256)
        budget = engine.max_num_batched_tokens or max(8192 if large else 2048, slots)
        if budget < slots and engine.max_num_seqs:
            message = f"{budget:,} is less than max_num_seqs ({slots:,}), which vLLM refuses too."
            raise InputError(message, key=("engine", "max_num_batched_tokens"))
        slots = min(slots, budget)
        blocks = self._kv_blocks(slots, budget)
        pages = (blocks - 1) * model.layers  # vLLM reserves one block.
        return Deployment(
            gpu=gpu,
            model=model,
            stack=self.stack,
            gpus=gpus,
            max_model_len=engine.max_model_len or model.max_length,
            kv_cache_tokens=blocks * engine.block_size,
            cost=step_cost(gpu, model, constants(gpu, self.stack), gpus),
            limits=Limits(slots, budget, engine.block_size, pages, engine.scheduler_reserve_full_isl),
        )

    def _gpus(self) -> int:
        gpus, attention = self.engine.tensor_parallel_size, self.model.attention
        key = ("engine", "tensor_parallel_size")
        if attention.query_heads % gpus or (attention.kv_heads % gpus and gpus % attention.kv_heads):
            heads = f"{attention.query_heads} attention heads and {attention.kv_heads} KV heads"
            raise InputError(f"{self.model.name}'s {heads} do not split evenly over {gpus} GPUs.", key=key)
        if gpus > 1 and self.gpu.link is None:
            raise InputError(
                f"{self.gpu.name} has no link. Add `link: {{bandwidth_gb_s: ...}}` to it.", key=key
            )
        return gpus

    def _kv_blocks(self, slots: int, budget: int) -> int:
        engine, gpus = self.engine, self.engine.tensor_parallel_size
        given = engine.kv_cache_tokens
        utilization = 1.0 if given else engine.gpu_memory_utilization
        plan = plan_memory(
            self.gpu, self.model, gpus=gpus, utilization=utilization, slots=slots, budget=budget
        )
        block_bytes = engine.block_size * self.model.layers * self.model.key_bytes(gpus)
        room = int((plan.usable - plan.weights if given else plan.kv) // block_bytes)
        if room < 2:
            remedy = "Lower engine.max_num_seqs, raise" if plan.weights < plan.usable else "Raise"
            raise InputError(
                f"{self.model.name} does not fit on {gpus} × {self.gpu.name}: each GPU needs "
                f"{plan.weights / 2**30:.1f} GiB for weights and {plan.activations / 2**30:.1f} GiB for "
                f"activations, and has {plan.usable / 2**30:.1f} GiB to use. "
                f"{remedy} engine.tensor_parallel_size, or choose a larger GPU or a quantized model.",
                key=("model",),
            )
        if given and not 2 <= given // engine.block_size <= room:
            raise InputError(
                f"must be from {2 * engine.block_size} (two blocks) to {room * engine.block_size:,}, which "
                f"fills {self.gpu.name} beside {self.model.name}'s weights; got {given:,}.",
                key=("engine", "kv_cache_tokens"),
            )
        return given // engine.block_size if given else room


def deploy(
    gpu: str | Path | Gpu, model: str | Path | Model, *, stack: str = DEFAULT_STACK, **engine: Any
) -> Deployment:
    """Put a model on a GPU. Further keywords are the scenario's `engine` keys."""
    data = {"gpu": gpu, "model": model, "stack": stack, "engine": engine}
    return validate(DeploymentSettings, Document(data)).deployment()
