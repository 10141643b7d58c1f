"""The measured part of a GPU profile: the constants of the step cost, and what they rest on."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from hwbed.core.errors import InputError, suggest
from hwbed.core.settings import Count, NonNegative, Positive, Settings, Share, one_of

MeasuredStack = Annotated[str, Field(pattern=r"^(vllm|sglang|trtllm)(-[\d.-]+)?$")]

FLASH_2, FLASH_3, SEPARATE = KERNELS = ("flash-attention-2", "flash-attention-3", "separate")
KernelName = Annotated[str, one_of("attention kernel", *KERNELS)]

FRONT_CONSTANTS = ("front_request_ms", "front_token_us", "front_latency_ms")
HOST_CONSTANTS = (
    "step_overhead_ms",
    "request_overhead_us",
    "eager_layer_us",
    "compiled_layer_us",
    *FRONT_CONSTANTS,
)
LINK_CONSTANTS = ("link_latency_us", "link_hop_us", "link_efficiency", "link_contention")
MIXED_CONSTANTS = ("mixed_tile_rows", "mixed_setup_keys", "mixed_padding_ns", "uneven_context_cost")

KERNEL_FORMATS = ("bf16", "fp8", "fp8-block", "fp4", "mxfp4", "unpacked")
"""`mxfp4` and `unpacked` have 16-bit inputs: the first is gpt-oss's, and the second any other format's."""
_KERNELS = (
    *(f"{family}.{name}" for family in ("dense", "experts") for name in KERNEL_FORMATS),
    *(f"attention.{kind}" for kind in ("grouped", "latent", "sparse")),
    "recurrent",
)
SLOWDOWNS = (
    *(f"{kernel}.{term}" for kernel in _KERNELS for term in ("read", "rate", "launch")),
    *("fp8-kv.read", "fp8-kv.rate", "routing.bytes", "routing.foreign", "routing.tile", "routing.skew"),
    *("norms.launch", "norms.bytes", "sampler.bytes"),
    *(f"{kind}.{term}" for kind in ("all-reduce", "exchange") for term in ("latency", "bytes")),
    *("all-reduce.ramp", "all-reduce.switch"),
    *("launches.experts", "launches.recurrent", "launches.piecewise"),
    *("host.async", "host.streaming", "host.template"),
)
"""Factors on the terms of the step cost, which say how an engine's kernels differ from a GPU's plain ones."""


def _known(kind: str, names: tuple[str, ...]) -> AfterValidator:
    def check(given: dict[str, float]) -> dict[str, float]:
        for name in given.keys() - set(names):
            raise InputError(f"unknown {kind}. {suggest(name, names)}", key=(name,))
        return given

    return AfterValidator(check)


Slowdowns = Annotated[dict[str, Annotated[NonNegative, Field(le=1e6)]], _known("slowdown", SLOWDOWNS)]
HostTimes = Annotated[dict[str, NonNegative], _known("host time", HOST_CONSTANTS)]


class Calibration(Settings):
    """The constants of the step cost. Those left out are typical of the GPU's generation."""

    weight_bandwidth_efficiency: Share | None = None
    """The share of memory bandwidth reached on weights and activations."""
    matmul_efficiency: Share | None = None
    """The share of peak BF16 FLOP/s reached by a large matrix product."""
    fp8_efficiency: Share | None = None
    """The same for FP8."""
    fp4_efficiency: Share | None = None
    """The same for FP4."""
    matmul_overlap: NonNegative | None = Field(default=None, le=1)
    """How far weight reads and arithmetic hide each other: 0 adds their times, 1 adds their squares."""
    matmul_launch_us: NonNegative | None = None
    """The fixed time of a matrix product."""
    quantize_launch_us: NonNegative | None = None
    """What FP8 and FP4 add to that, to quantize the activations."""
    small_kernel_us: NonNegative | None = None
    """The fixed time of a norm, an activation or a copy."""
    expert_efficiency: Share | None = None
    """The FLOP/s of the fused expert kernel, as a share of a plain matrix product's."""
    expert_launch_us: NonNegative | None = None
    """The fixed time of a layer of experts."""
    sustained_clock: Positive | None = Field(default=None, le=1.5)
    """FLOP/s within a whole step, as a share of those of a kernel timed alone."""

    kv_bandwidth_efficiency: Share | None = None
    """The share of memory bandwidth reached on the KV cache."""
    attention_efficiency: Share | None = None
    """The share of peak BF16 FLOP/s reached by attention over long prompts."""
    attention_launch_us: NonNegative | None = None
    """The fixed time of a layer's attention."""
    prefill_setup_keys: NonNegative | None = None
    """The fixed work of each prompt token's attention, counted in keys."""
    decode_setup_ns: NonNegative | None = None
    """The fixed time of each decode, per KV head and layer."""
    uneven_context_cost: NonNegative | None = None
    """The share that the decodes of a mixed step slow by when their contexts differ in length."""

    attention_kernel: KernelName | None = None
    """flash-attention-2, flash-attention-3, or separate. By default what vLLM runs on this generation."""
    mixed_tile_rows: Positive | None = None
    """In a mixed step, each decode is computed as a tile of this many query rows."""
    mixed_setup_keys: NonNegative | None = None
    """The fixed work of such a tile, counted in keys."""
    mixed_padding_ns: NonNegative | None = None
    """In a mixed step, time per decode, query head, layer and token of the longest prefill chunk."""
    resident_tiles: Positive | None = None
    """The tiles that FlashAttention 2 runs at once: about the number of multiprocessors."""
    interference: NonNegative | None = None
    """For what-if runs: scales all that mixing adds to attention. 1 is the kernel's own, and 0 none."""

    link_latency_us: NonNegative | None = None
    """The time of the smallest all-reduce between two GPUs."""
    link_hop_us: NonNegative | None = None
    """What each further GPU adds to that."""
    link_efficiency: Share | None = None
    """The share of the link's bandwidth that two GPUs reach."""
    link_contention: NonNegative | None = None
    """With n GPUs, that bandwidth is divided by (n / 2) to this power."""

    slowdowns: dict[MeasuredStack, Slowdowns] | None = None
    """By stack, factors such as experts.fp8.read: 1.2. Those left out are the ones fitted to public runs."""
    host_times: dict[MeasuredStack, HostTimes] | None = None
    """By stack, host times under the names below. For `stack` itself, those below come first."""

    stack: MeasuredStack | None = None
    """The stack that the host times below belong to. By default, any."""
    step_overhead_ms: NonNegative | None = None
    """Host time per step that the GPU waits for, with the stack's default scheduling."""
    request_overhead_us: NonNegative | None = None
    """The same per request in the step: sampling and bookkeeping."""
    eager_layer_us: NonNegative | None = None
    """Host time to launch one layer under `enforce_eager`."""
    compiled_layer_us: NonNegative | None = None
    """The same otherwise, in a step that is too large for a CUDA graph."""
    front_request_ms: NonNegative | None = None
    """The API server's time for each request. It takes one at a time."""
    front_token_us: NonNegative | None = None
    """The same for each token of the prompt."""
    front_latency_ms: NonNegative | None = None
    """What the way to the engine and back adds to the first token, without keeping the server busy."""


class Bands(Settings):
    """Relative errors: a real value is expected within a factor of 1 + band of the simulated one."""

    throughput: NonNegative = 0
    mean_ttft: NonNegative = 0
    mean_tpot: NonNegative = 0
    mean_e2el: NonNegative = 0
    p99_ttft: NonNegative = 0
    p99_tpot: NonNegative = 0

    def at_least(self, other: Self) -> Self:
        return self.model_copy(update={name: max(band, getattr(other, name)) for name, band in self})


FEATURES = {
    "moe": "routed experts",
    "mla": "latent attention",
    "sliding": "sliding windows",
    "quantized": "quantized weights",
    "fp8-kv": "an FP8 KV cache",
    "sparse": "sparse attention",
    "recurrent": "recurrent layers",
    "ranks": "data-parallel ranks",
    "pipeline": "pipeline stages",
    "hosts": "several hosts",
    "speculation": "speculative decoding",
}


class Reach(Settings):
    """The range of a set of measurements."""

    active_parameters_b: tuple[Positive, Positive]
    """The smallest and the largest model, in billions of active parameters."""
    context_tokens: Count
    """The longest context."""
    decodes: Count
    """The largest batch."""
    gpus: Count = 1
    """The most GPUs in whole steps or runs."""
    features: tuple[Annotated[str, one_of("feature", *FEATURES)], ...] = ()
    """What whole steps or runs had, such as moe, mla, sliding, quantized and fp8-kv."""


class Coverage(Reach):
    """What was measured of whole models on this GPU under one stack. `hwbed calibrate` writes it."""

    stack: MeasuredStack
    holds_for: str
    """A digest of the speeds and constants that were fitted. With any others, this coverage lapses."""
    cost_version: Literal[1, 2] = 1
    """Of the step cost that was fitted. Version 1 had no slowdowns and no front end."""
