"""Applies a format to a torch model's linear layers. torch loads when that is first done."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hwbed.core.errors import InputError
from hwbed.emu.codec import dequantize, quantize
from hwbed.emu.formats.block_formats import Format, get_format
from hwbed.emu.formats.qsnr import energy
from hwbed.emu.models import layers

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
) -> "pd.DataFrame":
    """Round the weights of every `Linear`, GPT-2 `Conv1D` and stack of experts, in place, and report on each.

    With `activations`, a `Linear` or `Conv1D` also rounds its input whenever it is called, under one
    tensor scale for that call; gradients pass straight through. Values keep their dtype, so only a
    float32 model holds them exactly. Embeddings, the output head, expert routers and the layers that
    `keep` names stay as they are. After an error the model is unchanged.
    """
    format = get_format(format)
    matrices = plan_model(model, format, keep, activations=activations)
    packed = {
        id(each.parameter): quantize(each.weight, format, backend=backend, name=f"{each.name}.weight")
        for each in matrices
        if not each.kept_because
    }
    rows, losses = [], {}
    for each in matrices:
        if each.kept_because:
            rows.append(layers.kept_row(each.name, each.weight.shape, each.kept_because))
            continue
        key = id(each.parameter)
        q = packed[key]
        if key not in losses:
            values = dequantize(q, backend=backend)
            losses[key] = energy(each.weight, values)
            each.weight.copy_(_like(values, each.weight))
        rows.append(layers.quantized_row(each.name, q.shape, losses[key], q.e1m2_share))
        if (earlier := vars(each.module).pop("_hwbed_hook", None)) is not None:
            earlier.remove()
        if activations and each.parameter.ndim == 2:
            hook = _RoundInput(format, backend, f"the input of {each.name}")
            vars(each.module)["_hwbed_hook"] = each.module.register_forward_pre_hook(hook, with_kwargs=True)
    return layers.layer_report(rows)


def plan_model(
    model: "torch.nn.Module", format: Format, keep: str | Iterable[str], *, activations: bool
) -> list["_Matrix"]:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module; got {type(model).__name__}.")
    matrices = list(_matrices(model))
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
    layers.require_some([each.kept_because for each in matrices])
    return matrices


@dataclass
class _Matrix:
    name: str
    module: "torch.nn.Module"
    parameter: "torch.Tensor"
    transposed: bool
    kept_because: str

    def keep(self, reason: str) -> None:
        self.kept_because = self.kept_because or reason

    @property
    def weight(self) -> "torch.Tensor":
        """[..., outputs, inputs], sharing the parameter's memory."""
        return self.parameter.detach().mT if self.transposed else self.parameter.detach()


def _matrices(model: "torch.nn.Module") -> Iterator[_Matrix]:
    """Yield every parameter of two or more axes, so that the report leaves none out."""
    from torch import nn

    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    for path, module in model.named_modules():
        conv1d = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf")
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim < 2:
                continue
            # transformers stacks a layer's experts in one parameter, and says which way round they lie.
            experts = parameter.ndim == 3 and hasattr(module, "is_transposed")
            obstacle = ""
            if not experts and (name != "weight" or not (conv1d or isinstance(module, nn.Linear))):
                obstacle = f"it belongs to {type(module).__name__}, not to a linear layer"
            elif module is head:
                obstacle = layers.HEAD
            elif not parameter.is_floating_point() or parameter.dtype.itemsize < 2:
                obstacle = f"it is stored as {parameter.dtype}"
            layer = f"{path}.{name}".removesuffix(".weight").lstrip(".") or type(module).__name__
            yield _Matrix(
                layer, module, parameter, bool(module.is_transposed) if experts else conv1d, obstacle
            )


def _like(values: Any, original: "torch.Tensor") -> "torch.Tensor":
    import torch

    tensor, largest = torch.as_tensor(values), torch.finfo(original.dtype).max
    return (tensor.clamp_(-largest, largest) if original.dtype.itemsize < 4 else tensor).to(original)


@dataclass(frozen=True)
class _RoundInput:
    format: Format
    backend: str
    name: str

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if args:
            return (self._rounded(args[0]), *args[1:]), kwargs
        return args, kwargs | {key: self._rounded(kwargs[key]) for key in ("input", "x") if key in kwargs}

    def _rounded(self, x: "torch.Tensor") -> "torch.Tensor":
        q = quantize(x, self.format, backend=self.backend, name=self.name)
        rounded = _like(dequantize(q, backend=self.backend), x)
        return rounded + (x - x.detach()) if x.requires_grad else rounded
