"""The formats that weights are stored in, and a model with its layers in another."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import BF16, Arithmetic, Layer, LayerGroup, Matrix, Precision
from hwbed.core.models.model import Model


def block_format_bits(block_size: int) -> float:
    """Return the bits per value of a 4-bit format with a scale byte for each block."""
    return 4 + 8 / block_size


NVFP4_BITS = block_format_bits(16)

FP8 = Precision("fp8", 8, "fp8")
FP8_BLOCK = Precision("fp8", 8 + 32 / 128**2, "fp8", (128, 128))
MXFP8 = Precision("mxfp8", 8 + 8 / 32, "fp8", (1, 32))
INT8 = Precision("int8", 8, "int8")
NVFP4 = Precision("nvfp4", NVFP4_BITS, "fp4", (1, 16))
MXFP4 = Precision("mxfp4", block_format_bits(32))
"""Weights alone, as in gpt-oss. vLLM pads a split that would cut a block."""
INT4 = Precision("int4", 4 + (16 + 4) / 128, block=(1, 128))
"""AWQ's: a scale and a zero point for each 128 inputs."""
NF4 = Precision("nf4", 4 + 32 / 64)
"""bitsandbytes': a 32-bit scale for each 64 values."""


def grouped(layers: Iterable[tuple[int, Layer]]) -> tuple[LayerGroup, ...]:
    """Gather equal layers, given each after its index."""
    indices: dict[Layer, list[int]] = {}
    for index, layer in layers:
        indices.setdefault(layer, []).append(index)
    groups = (LayerGroup(tuple(sorted(found)), layer) for layer, found in indices.items())
    return tuple(sorted(groups, key=lambda group: group.indices))


def stored_as(
    layer: Layer, dense: Callable[[Matrix], Precision], routed: Callable[[Matrix], Precision]
) -> Layer:
    """Return the layer with a precision chosen for each quantizable matrix: its own, and its experts'."""

    def stored(matrices: tuple[Matrix, ...], choose: Callable[[Matrix], Precision]) -> tuple[Matrix, ...]:
        return tuple(replace(each, precision=choose(each)) if each.quantizable else each for each in matrices)

    experts = layer.experts and replace(layer.experts, matrices=stored(layer.experts.matrices, routed))
    return replace(layer, matrices=stored(layer.matrices, dense), experts=experts)


def with_precision(model: Model, precision: Precision) -> Model:
    """Return the model with every quantizable matrix of its layers in `precision`, and a 16-bit head."""

    def stored(layer: Layer) -> Layer:
        return stored_as(layer, lambda _: precision, lambda _: precision)

    layers = [(group.indices, stored(group.layer)) for group in model.groups]
    return replace(
        model,
        groups=grouped((index, layer) for indices, layer in layers for index in indices),
        mtp=tuple(replace(group, layer=stored(group.layer)) for group in model.mtp),
        head=replace(model.head, precision=BF16),
        quantization="" if precision == BF16 else precision.name,
        fp8_kv=model.fp8_kv and precision != BF16,
    )


def quantized(model: Model, arithmetic: Arithmetic, bits: float | None = None) -> Model:
    """Return the model with its layers multiplied in `arithmetic`, and by default stored in it too."""
    precision = {"bf16": BF16, "fp8": FP8, "int8": INT8, "fp4": NVFP4}[arithmetic]
    return with_precision(model, replace(precision, bits=bits or precision.bits))


def as_stored(model: Model, config: Config | None) -> Model:
    if config is None:
        return model
    method = config.get("quant_method")
    if method == "mxfp4":
        groups = (
            replace(it, layer=stored_as(it.layer, lambda _: BF16, lambda _: MXFP4)) for it in model.groups
        )
        return replace(model, groups=tuple(groups), quantization=method)
    bits, arithmetic = _format(config)
    precision = {"fp8": FP8_BLOCK if config.get("weight_block_size") else FP8, "fp4": NVFP4}.get(arithmetic)
    return replace(with_precision(model, precision or replace(INT4, bits=bits)), quantization=method)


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
