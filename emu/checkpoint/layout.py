"""The compressed-tensors layout, and the manifest that adds what it cannot hold."""

import re
from collections.abc import Collection
from typing import Any

from hwbed.core.settings import Count, FormatVersion, Positive, Settings
from hwbed.emu.checkpoint.plan import Layer
from hwbed.emu.checkpoint.shards import Slot
from hwbed.emu.formats.block_formats import FORMATS, Format
from hwbed.emu.models.layers import LANGUAGE_HEADS

MANIFEST, REPORT = "hwbed.json", "report.csv"
PAYLOAD, SCALES, DIVISOR = ".weight_packed", ".weight_scale", ".weight_global_scale"
NVFP4, MXFP4, MIXFP4, OURS_ALONE = (
    f"{kind}-pack-quantized" for kind in ("nvfp4", "mxfp4", "mixfp4", "hwbed")
)


class Manifest(Settings):
    format_version: FormatVersion
    format: str
    block_size: Count
    hadamard_seed: int | None = None
    tensor_scales: dict[str, Positive]
    """By layer. The layout stores a divisor, whose reciprocal is not always the multiplier to the bit."""
    transposed: tuple[str, ...] = ()
    """Layers whose weights were [inputs, outputs], and are packed as [outputs, inputs]."""


def packed_slots(layer: Layer, format: Format) -> dict[str, Slot]:
    rows, length = layer.shape
    scales = Slot("U8" if format.power_of_two_scales else "F8_E4M3", (rows, length // format.block_size))
    slots = {PAYLOAD: Slot("U8", (rows, length // 2)), SCALES: scales}
    if not format.power_of_two_scales:
        slots[DIVISOR] = Slot("F32", (1,))
    return {layer.name + suffix: slot for suffix, slot in slots.items()}


def layout_name(format: Format, layers: Collection[Layer]) -> str:
    """Name the layout. One that other readers would decode wrongly gets a name that they refuse."""
    if format != FORMATS[format.name] or format.in_sevenths or any(layer.transposed for layer in layers):
        return OURS_ALONE
    return MXFP4 if format.power_of_two_scales else MIXFP4 if format.has_integers else NVFP4


def quantization_config(format: Format, layers: Collection[Layer]) -> dict[str, Any]:
    name, mx = layout_name(format, layers), format.power_of_two_scales
    weights = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "dynamic": False,
        "group_size": format.block_size,
        "strategy": "group" if mx else "tensor_group",
        "scale_dtype": "torch.uint8" if mx else "torch.float8_e4m3fn",
    }
    kept = [layer.name for layer in layers if layer.kept_because]
    # A tied head has no tensor of its own, and transformers may put a prefix before any name.
    patterns = [rf"re:(.*\.)?{re.escape(name)}$" for name in dict.fromkeys([*kept, *LANGUAGE_HEADS])]
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": name}},
        "ignore": [*dict.fromkeys([*kept, "lm_head"]), *patterns],
    }
