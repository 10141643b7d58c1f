"""Makes a torch model's layers round their inputs, as a server does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from hwbed.core.errors import InputError, suggest
from hwbed.emu.codec import dequantize, quantize
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.models.fused import fused_groups
from hwbed.emu.models.matrices import find_matrices, like
from hwbed.emu.models.nearest import Int4, WeightFormat
from hwbed.emu.models.rounded import InputRounding
from hwbed.emu.models.taps import Tap, set_tap
from hwbed.emu.scaled import FP8, FP8_MAX

if TYPE_CHECKING:
    import torch


def served_inputs(format: WeightFormat | None) -> Format | Literal["fp8"] | None:
    """Return the format of the inputs that go with these weights. INT4's and 16 bits' are not rounded."""
    return None if isinstance(format, Int4) else format


def input_roundings(
    formats: Mapping[str, WeightFormat | None], peaks: Mapping[str, float], *, separate_scales: bool = False
) -> dict[str, InputRounding]:
    """Say how each layer rounds its input. FP8 takes a scale for each token, and needs no peak."""
    if not separate_scales:
        peaks = {name: max(peaks[each] for each in group) for group in fused_groups(peaks) for name in group}
    return {
        name: InputRounding(inputs, peaks.get(name) if isinstance(inputs, Format) else None)
        for name, format in formats.items()
        if (inputs := served_inputs(format))
    }


def round_inputs(
    model: "torch.nn.Module", inputs: Mapping[str, InputRounding], backend: str = "numba"
) -> dict[str, "RoundsInput"]:
    """Have the named layers and stacks round their inputs from now on. Gradients pass straight through."""
    matrices = {each.name: each for each in find_matrices(model)}
    if unknown := inputs.keys() - matrices.keys():
        raise InputError(f"the model has no layer '{min(unknown)}'. {suggest(min(unknown), matrices)}")
    taps = {name: RoundsInput(rounding, backend, f"the input of {name}") for name, rounding in inputs.items()}
    for name, tap in taps.items():
        set_tap(matrices[name], tap)
    return taps


@dataclass
class RoundsInput(Tap):
    rounding: InputRounding
    backend: str
    name: str
    was_reached: bool = False
    """Some models multiply by a layer's weight without calling the layer."""

    def before(self, x: "torch.Tensor", expert: int | None) -> "torch.Tensor":
        self.was_reached = True
        rounded = self.rounded(x.detach())
        return rounded + (x - x.detach()) if x.requires_grad else rounded

    def rounded(self, x: "torch.Tensor") -> "torch.Tensor":
        format, peak = self.rounding.format, self.rounding.peak
        if not x.numel():
            return x
        if not isinstance(format, Format):
            return like(_in_8_bits(x.float(), self.rounding), x)
        scale = None if peak is None else format.stored(format.scale_for(peak))
        q = quantize(x, format, backend=self.backend, tensor_scale=scale, name=self.name)
        return like(dequantize(q, backend=self.backend), x)


def _in_8_bits(x: "torch.Tensor", rounding: InputRounding) -> "torch.Tensor":
    import torch

    largest = FP8_MAX if rounding.format == FP8 else 127.0
    width = x.shape[-1]
    if rounding.group:
        x = torch.nn.functional.pad(x, (0, -width % rounding.group))
    groups = x.reshape(-1, x.numel() if rounding.group == 0 else rounding.group or width)
    peaks = groups.abs().amax(1, keepdim=True) if rounding.peak is None else x.new_tensor(rounding.peak)
    scales = (peaks / largest).clamp(min=torch.finfo(torch.float32).tiny)
    steps = (groups / scales).clamp(-largest, largest)
    codes = steps.to(torch.float8_e4m3fn).float() if rounding.format == FP8 else steps.round()
    return (codes * scales).reshape(x.shape)[..., :width]
