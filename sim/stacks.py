"""Serving stacks: the step-cost constants that belong to a vLLM release and its attention kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from hwbed.core.gpu import Gpu
from hwbed.core.settings import one_of


@dataclass(frozen=True)
class Constants:
    """The fields of `Calibration`, each with a value. The defaults suit a GPU known by its datasheet."""

    matmul_overlap: float
    step_overhead_ms: float
    decode_overhead_us: float
    mixed_kv_reread: float
    mixed_padding_ns: float
    weight_bandwidth_efficiency: float = 0.90
    kv_bandwidth_efficiency: float = 0.92
    matmul_efficiency: float = 0.80
    attention_efficiency: float = 0.50


# Overheads: for December 2025, from linear fits to the EB authors' step traces of Qwen3-8B, which
# leave 1.6 ms (H200) and 2.8 ms (RTX PRO 6000) a step beyond the weight reads. For 0.19, from
# LLMServingSim's RTX PRO 6000 profiles.
_DECEMBER_2025 = {"matmul_overlap": 0.0, "step_overhead_ms": 2.2, "decode_overhead_us": 6.0}
_V0_19 = {"matmul_overlap": 0.74, "step_overhead_ms": 1.0, "decode_overhead_us": 10.0}

# Interference: FlashAttention 2 shares a KV head's reads between its query heads only when a batch
# is all decodes. With 4 query heads to a KV head, mixing multiplies the cost of KV reads by 3.98
# (December 2025) and 1.66 (0.19), and by 1.34 under FlashAttention 3. Each is 1 + 3 × reread.
_FLASH_3 = {"mixed_kv_reread": 0.113, "mixed_padding_ns": 0.017}

STACKS: Mapping[str, Mapping[str, Constants]] = {
    "vllm-2025-12": {
        "FlashAttention 2": Constants(**_DECEMBER_2025, mixed_kv_reread=0.993, mixed_padding_ns=0.0),
        "FlashAttention 3": Constants(**_DECEMBER_2025, **_FLASH_3),
    },
    "vllm-0.19": {
        "FlashAttention 2": Constants(**_V0_19, mixed_kv_reread=0.22, mixed_padding_ns=0.93),
        "FlashAttention 3": Constants(**_V0_19, **_FLASH_3),
    },
}
DEFAULT_STACK = "vllm-2025-12"

StackName = Annotated[str, one_of("stack", *STACKS)]


def attention_kernel(gpu: Gpu) -> str:
    """Hopper runs FlashAttention 3. B200 has kernels of its own, which we assume to mix as well."""
    return "FlashAttention 3" if 9 <= gpu.compute_capability < 11 else "FlashAttention 2"


def constants(gpu: Gpu, stack: str) -> Constants:
    """Return the stack's constants for this GPU, under any that its profile sets."""
    usual = STACKS[stack][attention_kernel(gpu)]
    return Constants(**vars(usual) | gpu.calibration.model_dump(exclude_none=True))
