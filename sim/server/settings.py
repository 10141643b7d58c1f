"""A server's `engine` settings, under vLLM's names and as the engines spell their values."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.settings import Because, Count, Positive, Settings, Share, one_of
from hwbed.sim.server.quantization import QUANTIZATIONS
from hwbed.sim.server.speculation import SpeculativeConfig
from hwbed.sim.server.unsimulated import real_values
from hwbed.sim.stacks.flags import human_count, real_flag

_FP8_KV = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla")
_16_BITS = ("bfloat16", "float16", "half", "bf16", "fp16")
_REAL_KV_TYPES = real_values(
    "KV type", "nvfp4", "fp4_", "int8", "int4", "turboquant", "octave", "fp8_per_token"
)
_REAL_QUANTIZATIONS = real_values(
    "quantization",
    *("gguf", "torchao", "inc", "humming", "online", "experts_int8", "int8_per_channel", "inkling"),
    *("nvfp4_", "mxfp4_", "lut_b_moe"),
)


def _count(value: Any) -> Any:
    return human_count(value) if isinstance(value, str) else value


def _dtype(value: Any) -> Any:
    if str(value).lower() in ("float", "float32", "fp32"):
        raise InputError("the engines can serve in 32 bits, but hwbed simulates only 16 bits or fewer.")
    return value


def _json(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InputError("expected a mapping, such as {method: mtp, num_speculative_tokens: 1}.") from None


HumanCount = Annotated[Count, BeforeValidator(_count)]


class Engine(Settings):
    """vLLM's engine arguments, on every stack. A key that is left out takes the stack's default."""

    max_num_seqs: HumanCount | None = Field(default=None, le=1_000_000)
    """Slots, for each rank."""
    max_num_batched_tokens: HumanCount | None = Field(default=None, le=1_000_000_000)
    """The token budget of a step, for each rank."""
    tensor_parallel_size: Count = Field(default=1, le=1024)
    """GPUs that split every layer."""
    pipeline_parallel_size: Count = Field(default=1, le=1024)
    """Stages, each with a run of the layers on GPUs of its own."""
    data_parallel_size: Count = Field(default=1, le=1024)
    """For MoE models: ranks that share the experts and step together. Each has its own queue and KV."""
    enable_expert_parallel: bool = False
    """Give each GPU whole experts, not a slice of every one."""
    quantization: Annotated[str, one_of("quantization", *QUANTIZATIONS), _REAL_QUANTIZATIONS] | None = None
    """Such as fp8, fp4, awq or mixfp4, for a 16-bit model. A quantized checkpoint keeps its own."""
    dtype: Annotated[str, one_of("dtype", "auto", *_16_BITS), BeforeValidator(_dtype)] = "auto"
    """auto, bfloat16 or float16, which all cost the same."""
    kv_cache_dtype: Annotated[str, one_of("KV type", "auto", *_FP8_KV, *_16_BITS), _REAL_KV_TYPES] = "auto"
    """fp8, in any of its spellings, or bfloat16. auto is the checkpoint's or the engine's, mostly 16 bits."""
    enforce_eager: bool = False
    """Run without CUDA graphs, so that launching the kernels can set the pace."""
    max_model_len: HumanCount | None = Field(default=None, le=20_000_000)
    """The longest request, input plus output. By default the model's limit, or the longest that fits."""
    allow_long_max_model_len: bool = False
    """Let that pass the model's limit, as VLLM_ALLOW_LONG_MAX_MODEL_LEN does."""
    gpu_memory_utilization: Share | None = None
    """The engine's share of GPU memory. On SGLang it is mem_fraction_static, and on TensorRT-LLM
    free_gpu_memory_fraction."""
    kv_cache_tokens: HumanCount | None = None
    """A rank's KV capacity, as the engine logs it at start-up. By default derived from memory."""
    kv_cache_memory_bytes: Annotated[int, BeforeValidator(_count), Field(ge=1, le=10**15)] | None = None
    """In its place, the KV memory on each GPU."""
    block_size: Count | None = Field(default=None, le=4096)
    """Tokens per KV block, a power of two. Recurrent layers raise it."""
    scheduler_reserve_full_isl: bool | None = None
    """Admit a request only if its whole prompt fits in memory, not just its first chunk."""
    enable_prefix_caching: bool | None = None
    """Reuse the KV of prompts that begin alike."""
    kv_offloading_size: Positive | None = Field(default=None, le=1e7)
    """GiB of CPU memory for a second tier of the prefix cache, for each rank."""
    enable_chunked_prefill: bool | None = None
    """Split a prompt over steps to fill the budget. Otherwise it waits until it fits whole."""
    async_scheduling: bool | None = None
    """Plan each step while the last one runs. It hides most host time; a request waits a step longer."""
    stream_interval: Count | None = Field(default=None, le=1_000_000)
    """After the first token, a request's output is streamed in chunks of this many."""
    api_server_count: Count = Field(default=1, le=1024)
    """Processes that tokenize requests, for each rank."""
    language_model_only: bool = False
    """Leave out the towers for images and sound."""
    speculative_config: Annotated[SpeculativeConfig, BeforeValidator(_json)] | None = None

    @classmethod
    def spelled(cls, data: dict[str, Any]) -> dict[str, Any]:
        for key in data.keys() - cls.model_fields.keys():
            if sentence := real_flag(str(key)):
                raise InputError(sentence, key=(key,))
        is_automatic = str(data.get("max_model_len")).lower() in ("-1", "auto")
        return data | {"max_model_len": None} if is_automatic else data

    @model_validator(mode="after")
    def _power_of_two(self) -> Self:
        if self.block_size and self.block_size & (self.block_size - 1):
            raise InputError(f"must be a power of two; got {self.block_size}.", key=("block_size",))
        return self

    def given(self) -> dict[str, Any]:
        """Return the keys that were set."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def kv_bytes(self, auto_is_fp8: bool) -> int:
        is_fp8 = auto_is_fp8 if self.kv_cache_dtype == "auto" else self.kv_cache_dtype in _FP8_KV
        return 1 if is_fp8 else 2

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if self.kv_cache_tokens:
            yield (
                ("kv_cache_memory_bytes",),
                Because("`kv_cache_tokens` gives the capacity", "remove engine.kv_cache_tokens"),
            )
        if self.kv_cache_tokens or self.kv_cache_memory_bytes:
            yield (
                ("gpu_memory_utilization",),
                Because(
                    "the KV capacity is given",
                    "remove engine.kv_cache_tokens and engine.kv_cache_memory_bytes",
                ),
            )
        if self.enable_prefix_caching is False:
            yield (
                ("kv_offloading_size",),
                Because(
                    "it is a tier of the prefix cache, which is off",
                    "set engine.enable_prefix_caching to true",
                ),
            )
        if not self.max_model_len:
            yield (
                ("allow_long_max_model_len",),
                Because("no `max_model_len` is given", "set engine.max_model_len"),
            )
