"""The measured part of a GPU profile: the constants of the step cost, and what they rest on."""

from typing import Annotated, Self

from pydantic import Field

from hwbed.core.settings import Count, NonNegative, Positive, Settings, Share, one_of

STACKS = ("vllm-2025-12", "vllm-0.19")
DEFAULT_STACK = STACKS[0]
StackName = Annotated[str, one_of("stack", *STACKS)]

FLASH_2, FLASH_3, SEPARATE = KERNELS = ("flash-attention-2", "flash-attention-3", "separate")
KernelName = Annotated[str, one_of("attention kernel", *KERNELS)]

HOST_CONSTANTS = ("step_overhead_ms", "request_overhead_us", "eager_layer_us")
LINK_CONSTANTS = ("link_latency_us", "link_hop_us", "link_efficiency", "link_contention")
MIXED_CONSTANTS = ("mixed_tile_rows", "mixed_setup_keys", "mixed_padding_ns", "uneven_context_cost")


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

    stack: StackName | None = None
    """The stack that the three host times below belong to. By default, any."""
    step_overhead_ms: NonNegative | None = None
    """Host time per step that the GPU waits for."""
    request_overhead_us: NonNegative | None = None
    """The same per request in the step: sampling and bookkeeping."""
    eager_layer_us: NonNegative | None = None
    """Host time to launch one layer without CUDA graphs."""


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
    """Which of moe, mla, sliding, quantized and fp8-kv whole steps or runs had."""


class Coverage(Reach):
    """What was measured of whole models on this GPU under one stack. `hwbed calibrate` writes it."""

    stack: StackName
    holds_for: str
    """A digest of the speeds and constants that were fitted. With any others, this coverage lapses."""
