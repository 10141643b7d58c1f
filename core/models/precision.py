"""What a checkpoint's `quantization_config` means for bytes and arithmetic.

Unquantized weights count as 16 bits whatever `torch_dtype` says, since vLLM serves them so.
"""

import dataclasses

from hwbed.core.models.hf_config import Config
from hwbed.core.models.model import Arithmetic, Model, Weights


def block_format_bits(block_size: int) -> float:
    """Return the bits per value of a 4-bit format with a scale byte for each block."""
    return 4 + 8 / block_size


_MXFP4_BITS = block_format_bits(32)
NVFP4_BITS = block_format_bits(16)


def quantized(model: Model, arithmetic: Arithmetic, bits: float | None = None) -> Model:
    """Return the model with its layers multiplied in `arithmetic`, and by default stored in it too."""
    bits = bits or {"bf16": 16, "fp8": 8, "fp4": NVFP4_BITS}[arithmetic]
    dense, experts = (Weights(part.parameters, bits, arithmetic) for part in (model.dense, model.experts))
    return dataclasses.replace(model, dense=dense, experts=experts)


def stored_weights(quantization: Config | None, *, dense: int, experts: int) -> tuple[Weights, Weights]:
    """Return the dense and the expert weights, given their parameter counts."""
    if quantization is None:
        return Weights(dense), Weights(experts)
    if quantization.get("quant_method") == "mxfp4" and experts:
        return Weights(dense), Weights(experts, _MXFP4_BITS)  # gpt-oss quantizes its experts alone
    bits, arithmetic = _format(quantization)
    return Weights(dense, bits, arithmetic), Weights(experts, bits, arithmetic)


def _format(config: Config) -> tuple[float, Arithmetic]:
    method = config.get("quant_method")
    algorithm = config.get("quant_algo") if method == "modelopt" else None
    if method in ("fp8", "fbgemm_fp8") or algorithm == "FP8":
        return 8, "fp8"
    if algorithm == "NVFP4":
        return NVFP4_BITS, "fp4"
    if method in ("awq", "gptq"):
        bits = config.size("bits")
        return bits + _per_group(config, 16 + bits), "bf16"  # a scale and a zero point
    groups = config.section("config_groups") if method == "compressed-tensors" else None
    if groups is not None and len(groups.document.data) == 1:
        group = groups.section(next(iter(groups.document.data)))
        if group is not None and (weights := group.section("weights")) is not None:
            return _compressed_tensors(weights, activations=group.section("input_activations"))
    known = "fp8, mxfp4 experts, awq, gptq, modelopt FP8 and NVFP4, and compressed-tensors with one group"
    raise config.error(
        "quant_method", f"cannot cost the quantization '{algorithm or method}'. Known: {known}."
    )


def _compressed_tensors(weights: Config, activations: Config | None) -> tuple[float, Arithmetic]:
    bits = weights.size("num_bits")
    fp4 = bits == 4 and weights.get("type") == "float"
    stored = bits + _per_group(weights, 8 if fp4 else 16)
    if activations is None:
        return stored, "bf16"
    # INT8 runs at the FP8 rate on GPUs that have both.
    return stored, "fp4" if fp4 and activations.size("num_bits") == 4 else "fp8"


def _per_group(config: Config, bits: int) -> float:
    return 0 if config.get("group_size", -1) == -1 else bits / config.size("group_size")
