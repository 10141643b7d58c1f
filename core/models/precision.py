"""The formats that weights are stored in, and a model with its layers in another."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from hwbed.core.models.layers import BF16, Arithmetic, Layer, LayerGroup, Matrix, Precision
from hwbed.core.models.model import Model


def block_format_bits(block_size: int) -> float:
    """Return the bits per value of a 4-bit format with a scale byte for each block."""
    return 4 + 8 / block_size


def fp8_in_blocks(outputs: int, inputs: int) -> Precision:
    return Precision("fp8", 8 + 32 / (outputs * inputs), "fp8", (outputs, inputs))


def integers(bits: int, group: int, *, zero_points: bool, arithmetic: Arithmetic = "bf16") -> Precision:
    """Return integers with a 16-bit scale for each `group` inputs. With 0, a scale serves a whole row."""
    if not group:
        return Precision(f"int{bits}", bits, arithmetic)
    return Precision(f"int{bits}", bits + (16 + (bits if zero_points else 0)) / group, arithmetic, (1, group))


NVFP4_BITS = block_format_bits(16)

FP8 = Precision("fp8", 8, "fp8")
FP8_BLOCK = fp8_in_blocks(128, 128)
MXFP8 = Precision("mxfp8", 8 + 8 / 32, "fp8", (1, 32))
INT8 = Precision("int8", 8, "int8")
NVFP4 = Precision("nvfp4", NVFP4_BITS, "fp4", (1, 16))
MIXFP4 = replace(NVFP4, name="mixfp4")
"""MixFP4 weights, and NVFP4 activations where the GPU multiplies those."""
MXFP4 = Precision("mxfp4", block_format_bits(32))
"""Weights alone, as in gpt-oss. vLLM pads a split that would cut a block."""
INT4 = integers(4, 128, zero_points=True)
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


def stored_as(layer: Layer, dense: Callable[[Matrix], Precision], routed: Precision) -> Layer:
    """Return the layer with a precision chosen for each quantizable matrix, and one for its experts."""
    matrices = tuple(_at(each, dense(each)) if each.quantizable else each for each in layer.matrices)
    if layer.experts is None:
        return replace(layer, matrices=matrices)
    experts = replace(layer.experts, matrices=tuple(_at(each, routed) for each in layer.experts.matrices))
    return replace(layer, matrices=matrices, experts=experts)


def _at(matrix: Matrix, precision: Precision) -> Matrix:
    return matrix if matrix.precision == precision else replace(matrix, precision=precision)


def with_precision(model: Model, precision: Precision) -> Model:
    """Return the model with every quantizable matrix of its layers in `precision`, and a 16-bit head."""

    def stored(layer: Layer) -> Layer:
        return stored_as(layer, lambda _: precision, precision)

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
    if bits and bits != precision.bits:
        precision = replace(
            precision, name=f"{bits:g}-bit" if precision == BF16 else precision.name, bits=bits
        )
    return with_precision(model, precision)
