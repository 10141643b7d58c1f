"""Rounds a torch model's matrices to nearest, under the tensor scales that a checkpoint gives them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from hwbed.core.arguments import require_number
from hwbed.core.errors import InputError
from hwbed.emu.arrays import Tensor, as_floats, on_gpu
from hwbed.emu.codec import Prepared, dequantize, quantize
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.models.fused import fused_groups
from hwbed.emu.models.matrices import Matrix
from hwbed.emu.quantized import Quantized
from hwbed.emu.scaled import INT4_GROUP, Scaled, quantize_fp8, quantize_int4

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Int4:
    """The integers -8 to 7 under a float scale for each block of inputs: the usual W4A16."""

    block_size: int = INT4_GROUP


WeightFormat = Format | Int4 | Literal["fp8"]


def bits_of(format: WeightFormat | None, inputs: int) -> float:
    """Return the bits of a weight in a row of this many, with its share of the scales. None is 16 bits."""
    if isinstance(format, Format):
        return format.bits_per_value
    if isinstance(format, Int4):
        return 4 + 16 / format.block_size
    return 16.0 if format is None else 8 + 16 / inputs


def require_budget(bits: float, format: Format) -> None:
    require_number("bits", bits)
    if not format.bits_per_value <= bits < 16:
        raise InputError(
            f"bits must be from {format.name}'s own {format.bits_per_value:g} to under 16; got {bits:g}."
        )


def name_of(format: WeightFormat) -> str:
    return format.name if isinstance(format, Format) else "int4" if isinstance(format, Int4) else format


def peak_of(weight: "torch.Tensor", format: Format, name: str) -> float:
    """Return the largest magnitude that the format sees, which a rotation changes."""
    if on_gpu(weight) and format.hadamard_seed is None and weight.isfinite().all():
        return float(weight.abs().max().float())
    return Prepared(as_floats(weight, name), format, "numba", name).peak


def shared_peaks(matrices: Iterable[Matrix], formats: Mapping[str, WeightFormat | None]) -> dict[str, float]:
    """Return the peak that sets the tensor scale, for each layer that a server joins with others."""
    found = {
        each.name: (each, format)
        for each in matrices
        if isinstance(format := formats.get(each.name), Format) and not each.is_stack
    }
    peaks: dict[str, float] = {}
    for group in fused_groups(found):
        if len(group) > 1:
            members = (found[name] for name in group)
            peak = max(peak_of(each.weight, format, each.part_name(None)) for each, format in members)
            peaks |= dict.fromkeys(group, peak)
    return peaks


def nearest(
    weight: "torch.Tensor", format: WeightFormat, peak: float | None, name: str, backend: str = "numba"
) -> Quantized | Scaled:
    """Round one matrix. With no `peak`, its own sets the tensor scale."""
    if isinstance(format, Format):
        scale = None if peak is None else format.stored(format.scale_for(peak))
        return quantize(weight, format, backend=backend, tensor_scale=scale, name=name)
    if isinstance(format, Int4):
        return quantize_int4(weight, format.block_size, name)
    return quantize_fp8(weight, name)


def restored(weight: Quantized | Scaled, backend: str = "numba") -> Tensor:
    return weight.values() if isinstance(weight, Scaled) else dequantize(weight, backend=backend)
