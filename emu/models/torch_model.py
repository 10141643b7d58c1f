"""Applies a format to a torch model's linear layers. torch loads when that is first done."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from hwbed.core.errors import InputError
from hwbed.emu.formats.block_formats import Format, get_format
from hwbed.emu.models import layers
from hwbed.emu.models.inputs import input_roundings, round_inputs
from hwbed.emu.models.matrices import Matrix, find_matrices, format_groups
from hwbed.emu.models.recipe import Recipe, apply_weights, work_out
from hwbed.emu.models.taps import set_tap

if TYPE_CHECKING:
    import pandas as pd
    import torch


def quantize_model(
    model: "torch.nn.Module",
    format: str | Format = "mixfp4",
    *,
    activations: bool = False,
    keep: str | Iterable[str] = (),
    backend: str = "numba",
    separate_scales: bool = True,
    calibration: Any = None,
    method: str = "rtn",
    bits: float | None = None,
) -> "pd.DataFrame":
    """Round the weights of every `Linear`, GPT-2 `Conv1D` and stack of experts, in place, and report on each.

    With `activations`, each also rounds its input whenever it is called; gradients pass straight through.
    Values keep their dtype, so only a float32 model holds them exactly. Embeddings, the output head, expert
    routers and the layers that `keep` names stay as they are. After an error the model is unchanged.

    With `separate_scales=False`, layers that a server joins share their tensor scales and are kept together,
    as in a checkpoint. `calibration` is token ids as [windows, tokens], such as `calibration_windows` gives.
    It fixes the inputs' tensor scales, which otherwise come from each call. `method="gptq"` needs it. So does
    `bits`, a budget for the mean bits of a weight, within which the most sensitive layers get FP8 or 16 bits.
    """
    format = get_format(format)
    recipe = Recipe(format, method, bits, activations, separate_scales)
    if calibration is not None and not (activations or recipe.needs_text):
        raise InputError('nothing uses `calibration`. Add method="gptq", `activations` or `bits`.')
    matrices = plan_model(model, format, keep, activations=activations, whole_groups=not separate_scales)
    rounding = work_out(model, matrices, recipe, calibration, backend=backend)
    peaks = rounding.peaks
    if activations and calibration is not None and method == "rtn":
        from hwbed.emu.calibrated.rounding import input_peaks

        peaks = input_peaks(model, calibration, rounding.formats)
    report = apply_weights(matrices, rounding, backend)
    for each in matrices:
        if each.name in rounding.formats:
            set_tap(each, None)
    if activations:
        inputs = input_roundings(rounding.formats, peaks, separate_scales=separate_scales)
        round_inputs(model, inputs, backend)
    return report


def plan_model(
    model: "torch.nn.Module",
    format: Format,
    keep: str | Iterable[str],
    *,
    activations: bool,
    whole_groups: bool = False,
) -> list[Matrix]:
    """Return the model's matrices, each with any reason to keep it."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module; got {type(model).__name__}.")
    matrices = list(find_matrices(model))
    linear = {each.name: each for each in matrices if not each.kept_because}
    patterns = layers.checked_patterns(keep, [each.name for each in matrices])
    # This module multiplies by its output layer's weight without calling the layer.
    bypassed = [m.out_proj for m in model.modules() if isinstance(m, torch.nn.MultiheadAttention)]
    for each in matrices:
        each.keep(layers.reason_to_keep(each.name, tuple(each.weight.shape), format, patterns))
        if activations and each.module in bypassed:
            each.keep("its input cannot be reached")
    kept = {id(each.parameter): each.name for each in matrices if each.kept_because}
    for each in matrices:
        if id(each.parameter) in kept:
            each.keep(f"it shares its weight with {kept[id(each.parameter)]}")
    for group in format_groups(linear) if whole_groups else ():
        if first := next((name for name in group if linear[name].kept_because), None):
            for name in group:
                linear[name].keep(f"a server needs it in the format of {first}")
    layers.require_some([each.kept_because for each in matrices])
    return matrices
