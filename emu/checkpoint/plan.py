"""Decides, from names and shapes alone, what becomes of each tensor in a checkpoint."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.emu.checkpoint.experts import Stack, expert_of, find_stacks
from hwbed.emu.checkpoint.shards import FLOATS, Stored
from hwbed.emu.checkpoint.source import Source
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.models import layers as rules
from hwbed.emu.models.fused import fused_groups
from hwbed.emu.models.rounded import LayerFormat
from hwbed.emu.scaled import FP8

_EMBEDDING = re.compile(
    r"(^|_)(emb|embed|embeds|embeddings?)(_|$)|^(wte|wpe|shared|relative_attention_bias|bias_values)$"
)
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_fc", "c_proj")


@dataclass(frozen=True)
class Layer:
    """A tensor of two or more axes, or one matrix of a stack of experts."""

    name: str
    tensor: Stored
    transposed: bool = False
    """GPT-2's Conv1D stores [inputs, outputs], as do some stacks."""
    stack: Stack | None = None
    format: LayerFormat = None
    kept_because: str = ""
    is_linear: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.tensor.shape[1:] if self.stack else self.tensor.shape
        outputs, *rest = shape[::-1] if self.transposed else shape
        return (outputs // len(self.stack.parts) if self.stack else outputs, *rest)

    @property
    def unit(self) -> str:
        """What a config names to give this layer a format: the layer, or all the experts beside it."""
        expert = expert_of(self.name)
        return expert.container if expert else self.name

    def read(self) -> NDArray[Any]:
        """Return [outputs, inputs]."""
        if self.stack is None:
            return self.tensor.read().T if self.transposed else self.tensor.read()
        expert = expert_of(self.name)
        assert expert is not None
        whole = self.tensor.entry(expert.number)
        parts = np.split(whole.T if self.transposed else whole, len(self.stack.parts))
        return parts[self.stack.parts.index(expert.part)]

    def kept(self, reason: str) -> "Layer":
        return replace(self, format=None, kept_because=reason)


def plan(source: Source, format: Format, keep: str | Iterable[str]) -> list[Layer]:
    """Return every layer, each with `format` or a reason to keep it."""
    found = list(_layers(source))
    names = {name: None for layer in found for name in (layer.name, _own_name(layer))}
    patterns = rules.checked_patterns(keep, list(names))
    planned, routers = [], _routers(found)
    for layer in found:
        if obstacle := _obstacle(layer, source):
            planned.append(layer.kept(obstacle))
            continue
        reason = rules.reason_to_keep(layer.name, layer.shape, format, patterns)
        if layer.name in routers:
            reason = "it is an expert router"
        elif layer.stack:
            reason = reason or rules.reason_to_keep(_own_name(layer), layer.shape, format, patterns)
        layer = replace(layer, format=format, is_linear=True)
        planned.append(layer.kept(reason) if reason else layer)
    return planned


def _routers(layers: Sequence[Layer]) -> set[str]:
    """Return the gates that sit beside experts, whatever the module around them is called."""
    return {layer.unit.removesuffix("experts") + "gate" for layer in layers if layer.unit != layer.name}


def _own_name(layer: Layer) -> str:
    return layer.tensor.name.removesuffix(".weight")


def _layers(source: Source) -> Iterator[Layer]:
    matrices = [tensor for tensor in source.tensors.values() if len(tensor.shape) > 1]
    matrices.sort(key=lambda tensor: re.sub(r"\d+", lambda digits: digits[0].zfill(9), tensor.name))
    # The first attention matrix has more outputs than inputs, which shows how the model stores them.
    conv1d = any(f".{t.name}".endswith(".c_attn.weight") and t.shape[0] < t.shape[1] for t in matrices)
    stacks = find_stacks(source.tensors, source.config)
    for tensor in matrices:
        if stack := stacks.get(tensor.name):
            for expert in range(stack.experts):
                yield from (Layer(name, tensor, stack.transposed, stack) for name in stack.layers(expert))
        else:
            name = tensor.name.removesuffix(".weight")
            yield Layer(name, tensor, conv1d and name.rpartition(".")[2] in _CONV1D_LAYERS)


def _obstacle(layer: Layer, source: Source) -> str:
    tensor, last = layer.tensor, layer.name.rpartition(".")[2]
    if layer.name == tensor.name or len(layer.shape) > 2:
        return "it is not a linear layer's weight"
    if _EMBEDDING.search(last) and last not in rules.LANGUAGE_HEADS:
        return "it is an embedding"
    if tensor.shape[0] == source.config.get("vocab_size") and not re.search(r"\.\d+\.", f".{layer.name}"):
        return "it is an embedding or the output head"
    return "" if tensor.dtype in FLOATS else f"it is stored as {tensor.dtype}"


def whole_groups(layers: Sequence[Layer], *, fused: bool) -> list[Layer]:
    """Give one format, the widest among them, to a layer's experts and, with `fused`, to each fused group."""
    units: dict[str, list[Layer]] = {}
    for layer in layers:
        if len(layer.shape) == 2:
            units.setdefault(layer.unit, []).append(layer)
    changed = {}
    for names in fused_groups(units) if fused else ((name,) for name in units):
        group = [layer for name in names for layer in units[name]]
        widest = max(group, key=lambda layer: (layer.format is None, layer.format == FP8))
        reason = "" if widest.format else "a server joins it to a layer that is kept"
        for layer in group:
            if layer.format != widest.format:
                changed[layer.name] = replace(layer, format=widest.format, kept_because=reason)
    settled = [changed.get(layer.name, layer) for layer in layers]
    rules.require_some([layer.kept_because for layer in settled])
    return settled
