"""The tensors of the compressed-tensors layout, and the manifest that adds what they cannot hold."""

from pydantic import Field

from hwbed.core.settings import Count, FormatVersion, NonNegative, Positive, Settings
from hwbed.emu.checkpoint.experts import Stack
from hwbed.emu.checkpoint.plan import Layer
from hwbed.emu.checkpoint.shards import Slot
from hwbed.emu.formats.block_formats import FORMATS, Format, get_format

MANIFEST, REPORT = "hwbed.json", "report.csv"
WEIGHT, PAYLOAD, SCALES = ".weight", ".weight_packed", ".weight_scale"
DIVISOR, INPUT_DIVISOR = ".weight_global_scale", ".input_global_scale"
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
    fp8: tuple[str, ...] = ()
    stacks: dict[str, Stack] = Field(default_factory=dict)
    """The tensors that were cut into layers."""
    activations: bool = False
    input_peaks: dict[str, NonNegative] = Field(default_factory=dict)
    """By layer, the magnitude that its input's tensor scale is for."""


def has_tensor_scale(layer: Layer) -> bool:
    return isinstance(layer.format, Format) and not layer.format.power_of_two_scales


def input_format(format: Format) -> Format:
    """Return the format of a W4A4 layer's inputs. To a server, 4-over-6 is plain NVFP4."""
    if format.name != "4over6":
        return format
    return get_format(FORMATS["nvfp4"], block_size=format.block_size, hadamard_seed=format.hadamard_seed)


def packed_slots(layer: Layer, activations: bool) -> dict[str, Slot]:
    rows, length = layer.shape
    if not isinstance(layer.format, Format):
        scale_type = "F32" if layer.tensor.dtype == "F64" else layer.tensor.dtype
        slots = {WEIGHT: Slot("F8_E4M3", (rows, length)), SCALES: Slot(scale_type, (rows, 1))}
    else:
        scale_type = "U8" if layer.format.power_of_two_scales else "F8_E4M3"
        slots = {
            PAYLOAD: Slot("U8", (rows, length // 2)),
            SCALES: Slot(scale_type, (rows, length // layer.format.block_size)),
        }
    if has_tensor_scale(layer):
        slots |= dict.fromkeys([DIVISOR, INPUT_DIVISOR] if activations else [DIVISOR], Slot("F32", (1,)))
    return {layer.name + suffix: slot for suffix, slot in slots.items()}
