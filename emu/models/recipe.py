"""A way to quantize a torch model: first worked out in full, and then applied."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hwbed.core.errors import InputError, require_choice
from hwbed.core.study import unwatched
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.formats.qsnr import Energy, energy, pooled
from hwbed.emu.models import layers
from hwbed.emu.models.matrices import Matrix, like
from hwbed.emu.models.nearest import WeightFormat, nearest, require_budget, restored, shared_peaks
from hwbed.emu.models.rounded import Rounded
from hwbed.emu.quantized import Quantized

if TYPE_CHECKING:
    import pandas as pd
    import torch

METHODS = ("rtn", "gptq")
SENSITIVE = "it is among the most sensitive, and the budget has room"


@dataclass(frozen=True)
class Recipe:
    format: WeightFormat
    method: str = "rtn"
    bits: float | None = None
    """A budget: the mean over the layers that would be in `format`, scales included."""
    activations: bool = False
    """Whether inputs will be rounded too, which a budget allows for."""
    separate_scales: bool = False

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        if self.bits is not None:
            if not isinstance(self.format, Format):
                raise InputError("a budget of bits needs one of the block formats.")
            require_budget(self.bits, self.format)

    @property
    def needs_text(self) -> bool:
        return self.method == "gptq" or self.bits is not None


@dataclass
class Rounding:
    """What a recipe makes of a model. It takes about 4.5 bits for each weight."""

    formats: Mapping[str, WeightFormat | None]
    """Of each layer that was not kept. None if the budget leaves it in 16 bits."""
    weights: dict[str, list[Rounded]] = field(default_factory=lambda: defaultdict(list))
    peaks: dict[str, float] = field(default_factory=dict)
    """Of the inputs, if GPTQ saw them."""


def work_out(
    model: "torch.nn.Module",
    matrices: Sequence[Matrix],
    recipe: Recipe,
    windows: Any = None,
    *,
    backend: str = "numba",
    device: "torch.device | str | None" = None,
    progress: Callable[[float], None] = unwatched,
) -> Rounding:
    """Round the matrices that are not kept, and leave the model as it is."""
    if recipe.needs_text and windows is None:
        raise InputError("GPTQ and a budget of bits need `calibration`: windows of tokens from your text.")
    names = [each.name for each in matrices if not each.kept_because]
    rounding = Rounding(dict.fromkeys(names, recipe.format))
    if recipe.bits is not None and isinstance(recipe.format, Format):
        from hwbed.emu.calibrated.budget import choose_formats

        rounding.formats = choose_formats(
            model, windows, names, recipe.format, recipe.bits, activations=recipe.activations, device=device
        )
    formats = rounding.formats
    if recipe.method == "gptq":
        from hwbed.emu.calibrated.rounding import gptq_layers

        for done in gptq_layers(
            model,
            windows,
            formats,
            separate_scales=recipe.separate_scales,
            peaks=rounding.peaks,
            device=device,
            progress=progress,
        ):
            rounding.weights[done.layer].append(done)
    shared = {} if recipe.separate_scales else shared_peaks(matrices, formats)
    for each in matrices:
        if (format := formats.get(each.name)) and each.name not in rounding.weights:
            for expert in each.experts:
                weight = nearest(
                    each.part(expert), format, shared.get(each.name), each.part_name(expert), backend
                )
                held = weight.to_host() if isinstance(weight, Quantized) else weight
                rounding.weights[each.name].append(Rounded(each.name, held, expert))
    return rounding


def apply_weights(matrices: Sequence[Matrix], rounding: Rounding, backend: str = "numba") -> "pd.DataFrame":
    """Write the rounded values into the model, and return the report on its layers."""
    rows, figures = [], dict[int, tuple[Energy, float]]()
    for each in matrices:
        if not rounding.formats.get(each.name):
            rows.append(layers.kept_row(each.name, each.weight.shape, each.kept_because or SENSITIVE))
            continue
        if id(each.parameter) not in figures:  # Two layers may share it.
            figures[id(each.parameter)] = _write(each, rounding.weights[each.name], backend)
        rows.append(layers.quantized_row(each.name, each.weight.shape, *figures[id(each.parameter)]))
    return layers.layer_report(rows)


def _write(matrix: Matrix, parts: Sequence[Rounded], backend: str) -> tuple[Energy, float]:
    """Return the loss, and the share of blocks that hold integers."""
    losses = []
    for part in parts:
        weight, values = matrix.part(part.expert), restored(part.weight, backend)
        losses.append(energy(weight, values))
        weight.copy_(like(values, weight))
    shares = [part.weight.e1m2_share if isinstance(part.weight, Quantized) else 0.0 for part in parts]
    return pooled(losses), sum(shares) / len(shares)
