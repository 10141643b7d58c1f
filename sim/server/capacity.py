"""What fits on a server: its batch, its KV capacity and its longest request."""

import bisect
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.model import Model
from hwbed.sim.cost.pages import Memory, most_pages
from hwbed.sim.cost.placement import Drafter, Placement, stage_layers
from hwbed.sim.server import sizing
from hwbed.sim.server.kv_layout import Layout, kv_layout, start_up_pages
from hwbed.sim.server.settings import Engine
from hwbed.sim.server.sizing import GIB, GpuMemory
from hwbed.sim.stacks.stack import Stack

_LENGTH = ("engine", "max_model_len")
_PCIE_4 = ("turing", "ampere", "ampere-rtx", "ada")
_PCIE_EFFICIENCY = 0.8


class Capacity(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    kv_cache_tokens: int
    pool: Memory
    page_bytes: int
    gpu_memory: GpuMemory
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Sizer:
    gpu: Gpu
    model: Model
    stack: Stack
    engine: Engine
    placement: Placement
    drafter: Drafter | None
    caches: bool
    async_scheduling: bool

    @property
    def drafts(self) -> int:
        return self.engine.speculative_config.num_speculative_tokens if self.engine.speculative_config else 0

    @cached_property
    def batch(self) -> tuple[int | None, int]:
        """The slots, unless they follow from the KV capacity, and the token budget."""
        engine, (slots, budget) = self.engine, self.stack.batch_defaults(self.gpu)
        if self.stack.limits_span_ranks:
            budget = max(budget // self.placement.data, 1)
        slots = engine.max_num_seqs or slots
        whole_prompt = self.asked_length if self._takes_requests_whole else 0
        budget = engine.max_num_batched_tokens or max(budget, slots or 0, whole_prompt)
        if engine.max_num_seqs and budget < engine.max_num_seqs and self.stack.engine == "vllm":
            problem = f"{budget:,} is less than max_num_seqs ({slots:,}), which vLLM refuses too."
            problem += " Raise it, or lower engine.max_num_seqs."
            raise InputError(problem, key=("engine", "max_num_batched_tokens"))
        is_paged = self.stack.engine == "sglang" and engine.enable_chunked_prefill is not False
        if is_paged and budget % (engine.block_size or 1):
            problem = (
                f"{self.stack.title} needs a multiple of block_size ({engine.block_size}); got {budget:,}."
            )
            raise InputError(problem, key=("engine", "max_num_batched_tokens"))
        return slots and min(slots, budget), budget

    @property
    def _takes_requests_whole(self) -> bool:
        """Without chunks, vLLM starts only if one step can hold a request of `max_model_len`."""
        return self.stack.engine == "vllm" and self.engine.enable_chunked_prefill is False

    @cached_property
    def layout(self) -> Layout:
        return kv_layout(
            self.gpu,
            self.model,
            self.drafter,
            self.placement,
            self.stack,
            block_size=self.engine.block_size or self.stack.block_size,
            step_tokens=self.batch[1] + self.drafts,
            states=1 + self.caches + self.drafts,
        )

    @cached_property
    def asked_length(self) -> int:
        model, given = self.model, self.engine.max_model_len
        limit = max(model.max_length, model.yarn_length if self.stack.yarn_extends else 0)
        if given and given > limit and not self.engine.allow_long_max_model_len:
            raise InputError(
                f"{given:,} is more than {model.name}'s {limit:,}, so {self.stack.title} would not start. "
                "Lower it, or set engine.allow_long_max_model_len if you extend the model's positions.",
                key=_LENGTH,
            )
        if self._takes_requests_whole and (budget := self.engine.max_num_batched_tokens):
            if given and given > budget:
                raise InputError(
                    f"without chunked prefill, {self.stack.title} starts only if max_num_batched_tokens "
                    f"({budget:,}) holds this many. Lower it, raise that, or enable chunked prefill.",
                    key=_LENGTH,
                )
            limit = min(limit, budget)
        return given or limit

    def _request_pages(self, tokens: int) -> int:
        """Return what the engine counts, as it starts, for one request of this length."""
        if self.stack.engine != "vllm":
            return most_pages(self.layout.memory, tokens)
        batches = self.placement.stages + self.async_scheduling if self.stack.counts_batches_in_flight else 1
        return start_up_pages(self.layout.memory, tokens, batches * self.batch[1])

    def _pages_per_logged_token(self, length: int) -> float:
        """The logged size counts every layer as full, or in later releases requests of `max_model_len`."""
        layout = self.layout.memory
        if self.stack.logs_kv_by_length and (layout.windows or layout.state_pages):
            return self._request_pages(length) / length
        return layout.cached_block_pages / layout.block_size

    def _share(self) -> float:
        stack, placement = self.stack, self.placement
        share = self.engine.gpu_memory_utilization or stack.gpu_memory_utilization
        if share is None:
            latent = any(each.kind == "latent" for _, each in self.model.attentions())
            splits = placement.tensor, placement.stages, placement.data
            chunk, slots = self.batch[1] * placement.data, self.engine.max_num_seqs
            share = stack.static_fraction(self.gpu, chunk, *splits, latent=latent, given_seqs=slots)
        return share * stack.fraction_scale(self.gpu, self.asked_length)

    def _tightest_stage(self) -> tuple[GpuMemory, float]:
        """Return its memory, and its bytes of each page."""
        model, placement, stack, (slots, budget) = self.model, self.placement, self.stack, self.batch
        if self.engine.language_model_only:
            model = replace(model, tower_parameters=0)
        activations = sizing.activation_bytes(self.gpu, model, placement, stack, slots or 512, budget)
        runtime = sizing.runtime_bytes(model, placement, stack, eager=self.engine.enforce_eager)
        stages = []
        for stage in range(placement.stages):
            weights = sizing.weights_of(self.gpu, stack, model, self.drafter, placement, stage)
            share = stage_layers(model.layers, placement.stages, stage) / model.layers
            memory = sizing.sized(self.gpu, stack, self._share(), weights, activations, runtime)
            stages.append((memory, self.layout.page_bytes * share))
        return min(stages, key=lambda each: each[0].kv_cache / each[1])

    def _pages(self, memory: GpuMemory, page_bytes: float) -> int:
        engine = self.engine
        least = self._request_pages(1) + self._spare_pages
        if not (engine.kv_cache_tokens or engine.kv_cache_memory_bytes):
            if memory.kv_cache < least * page_bytes:
                raise self._too_large(memory)
            return int(memory.kv_cache // page_bytes)
        most = int((self.gpu.memory_bytes - memory.weights) // page_bytes)
        if most < least:
            raise self._too_large(memory)
        key, given, unit = "kv_cache_memory_bytes", engine.kv_cache_memory_bytes or 0, page_bytes
        if engine.kv_cache_tokens:
            key, given = "kv_cache_tokens", engine.kv_cache_tokens
            unit = 1 / self._pages_per_logged_token(min(self.asked_length, given))
        if not least <= (pages := int(given / unit + 1e-6)) <= most:
            raise InputError(
                f"must be from {math.ceil(least * unit):,} to {int(most * unit):,}, which fills "
                f"{self.gpu.name} beside {self.model.name}'s weights; got {given:,}.",
                key=("engine", key),
            )
        return pages

    @property
    def _spare_pages(self) -> int:
        """vLLM keeps one block back."""
        layout = self.layout.memory
        return layout.block_pages or min((window.pages for window in layout.windows), default=1)

    def _too_large(self, memory: GpuMemory) -> InputError:
        gpus, link = self.placement.gpus, self.gpu.link
        usable, remedies = self._share() * self.gpu.memory_bytes, []
        if self.stack.sizing == "free-fraction":
            usable, working = self.gpu.memory_bytes, memory.activations + memory.runtime
        else:  # This takes in any margin that the engine leaves.
            working = max(usable - memory.weights - memory.kv_cache, 0)
        derives_share = not (self.engine.gpu_memory_utilization or self.stack.gpu_memory_utilization)
        could_fit = memory.weights + memory.runtime < (self.gpu.memory_bytes if derives_share else usable)
        if could_fit:
            remedies.append("lower engine.max_num_seqs or max_num_batched_tokens")
        if (
            self.engine.gpu_memory_utilization or derives_share
        ) and memory.weights + working < self.gpu.memory_bytes:
            remedies.append("raise engine.gpu_memory_utilization")
        if link and gpus >= link.gpus_per_node:
            remedies.append("add a host with engine.pipeline_parallel_size")
        else:
            remedies.append("raise engine.tensor_parallel_size")
        remedies += [] if self.model.quantization else ["set engine.quantization"]
        return InputError(
            f"{self.model.name} does not fit on {gpus} × {self.gpu.name}: each GPU needs "
            f"{memory.weights / GIB:.1f} GiB for weights and {working / GIB:.1f} GiB for activations and "
            f"buffers, and has {usable / GIB:.1f} GiB to use. "
            f"You could {', '.join(remedies)}, or choose a larger GPU.",
            key=("model",),
        )

    def _length(self, pages: int) -> tuple[int, tuple[str, ...]]:
        asked, stack = self.asked_length, self.stack
        fitting = bisect.bisect_right(range(1, asked + 1), pages, key=self._request_pages)
        if fitting == asked:
            return asked, ()
        if self.engine.max_model_len and stack.refuses_long_max_model_len:
            raise InputError(
                f"{stack.title} would not start: one request of {asked:,} tokens does not fit the KV cache, "
                f"which holds one of {fitting:,}. Lower it, leave it out, or free some memory.",
                key=_LENGTH,
            )
        note = f"max_model_len is {fitting:,}, the longest request that fits the KV cache, and not {asked:,}."
        if stack.refuses_long_max_model_len:
            note += f" {stack.title} starts only if it is given that."
        return fitting, (note,)

    def _with_cpu_tier(self, pool: Memory) -> Memory:
        """Each GPU copies its own share over its own PCIe link."""
        if not (gib := self.engine.kv_offloading_size) or not self.caches:
            return pool
        block_bytes = pool.cached_block_pages * self.layout.page_bytes
        blocks = int(gib * GIB / self.placement.tensor // block_bytes)
        bytes_per_s = (32e9 if self.gpu.arch.name in _PCIE_4 else 64e9) * _PCIE_EFFICIENCY
        return pool._replace(
            cpu_blocks=blocks, load_block_s=block_bytes / self.placement.stages / bytes_per_s
        )

    def capacity(self) -> Capacity:
        (slots, budget), (memory, page_bytes) = self.batch, self._tightest_stage()
        layout, pages = self.layout.memory, self._pages(memory, page_bytes)
        length, notes = self._length(pages)
        tokens = int(pages / self._pages_per_logged_token(length) + 1e-6)
        if not self.stack.logs_kv_by_length:
            tokens -= tokens % layout.block_size
        slots = slots or min(self.stack.derived_seqs(tokens, length), budget)
        pool = self._with_cpu_tier(layout._replace(pages=pages - self._spare_pages))
        memory = sizing.with_kv_cache(memory, pages * page_bytes)
        return Capacity(slots, budget, length, tokens, pool, self.layout.page_bytes, memory, notes)
