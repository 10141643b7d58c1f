"""What passes between the algorithms, which work on a torch model, and checkpoints."""

from dataclasses import dataclass
from typing import Literal

from hwbed.emu.formats.block_formats import Format
from hwbed.emu.quantized import Quantized
from hwbed.emu.scaled import Scaled

LayerFormat = Format | Literal["fp8"] | None
"""A 4-bit format, FP8 with a scale for each output, or None for a layer that stays in 16 bits."""


@dataclass(frozen=True)
class Rounded:
    """One matrix of a torch model, rounded. A stack of experts gives one for each expert."""

    layer: str
    """A module's name; or a stack's, such as `model.layers.0.mlp.experts.gate_up_proj`."""
    weight: Quantized | Scaled
    """[outputs, inputs]. The layers of a fused group have one tensor scale."""
    expert: int | None = None


@dataclass(frozen=True)
class InputRounding:
    """How a server rounds a layer's input."""

    format: Format | Literal["fp8", "int8"]
    peak: float | None = None
    """The magnitude that the tensor scale was fixed for. Larger values clip. None if no scale is stored."""
    group: int | None = None
    """With 8 bits and no peak, the inputs under one scale. None is a whole token, and 0 the whole call."""
