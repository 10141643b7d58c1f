"""Experts in checkpoints: a layer for each matrix, or all of a layer's in one tensor of three axes.

A stack is packed as ordinary layers, `experts.<i>.gate_proj` and so on. vLLM reads that form, and it
gives each expert a tensor scale of its own.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hwbed.core.settings import Count, Settings
from hwbed.emu.checkpoint.shards import Stored

_EXPERT = re.compile(r"((?:.*\.)?experts)\.(\d+)\.(\w+)")
_HALVES = ("gate_proj", "up_proj")


class Stack(Settings):
    """How a tensor of [experts, outputs, inputs] is cut into layers."""

    container: str
    """Such as `model.layers.0.mlp.experts`."""
    experts: Count
    parts: tuple[str, ...]
    """The layers of one expert, which take equal shares of its outputs."""
    transposed: bool = False
    """Whether the tensor is [experts, inputs, outputs]."""
    servable: bool = True
    """Whether vLLM takes these layers in place of the tensor."""

    def layers(self, expert: int) -> list[str]:
        return [f"{self.container}.{expert}.{part}" for part in self.parts]


class _Naming(NamedTuple):
    first: dict[str, tuple[str, ...]]
    """The tensors that take the hidden state, and the parts of each."""
    down: str
    servable: bool = True
    widths: int = 2
    """How many times the down projection's inputs each of `first` gives: 2 for gate and up together."""


_NAMINGS = (
    _Naming({"experts.gate_up_proj": _HALVES}, "experts.down_proj"),  # Qwen3.5, Gemma 4, Llama 4, gpt-oss
    _Naming({"input_linear.weight": _HALVES}, "output_linear.weight"),  # Granite
    _Naming(
        {"gate_proj.weight": ("gate_proj",), "up_proj.weight": ("up_proj",)}, "down_proj.weight", widths=1
    ),  # Step
    _Naming({"experts.up_proj": ("up_proj",)}, "experts.down_proj", servable=False, widths=1),
    _Naming({"experts.w13_weight": ("w13",)}, "experts.w2_weight", servable=False),  # Inkling
    _Naming({"experts.fc1.weight": ("fc1",)}, "experts.fc2.weight", servable=False),  # Aria
)


def find_stacks(tensors: Mapping[str, Stored], config: dict[str, Any]) -> dict[str, Stack]:
    """Return the stacks of experts, under their tensors' names."""
    shapes = {name: t.shape for name, t in tensors.items() if len(t.shape) == 3 and all(t.shape)}
    stacks = {}
    for name, down in shapes.items():
        for naming in _NAMINGS:
            parent = name.removesuffix(naming.down)
            first = {parent + each: parts for each, parts in naming.first.items()}
            if not parent.endswith(".") or not first.keys() <= shapes.keys():
                continue
            transposed = _is_transposed(shapes[min(first)], down, naming.widths, config)
            if transposed is None:
                continue
            servable = naming.servable
            if f"{name}_bias" in tensors:  # gpt-oss, whose gate and up also alternate
                first, servable = dict.fromkeys(first, ("gate_up_proj",)), False
            for tensor, parts in (first | {name: ("down_proj",)}).items():
                stacks[tensor] = Stack(
                    container=f"{parent}experts",
                    experts=shapes[tensor][0],
                    parts=parts,
                    transposed=transposed,
                    servable=servable,
                )
    return stacks


def _is_transposed(
    first: tuple[int, ...], down: tuple[int, ...], widths: int, config: dict[str, Any]
) -> bool | None:
    """Tell from the shapes which axis is the inputs'. None if they fit both ways, or neither."""
    text = config.get("text_config")
    hidden = (text if isinstance(text, dict) else config).get("hidden_size")

    def fits(first: tuple[int, ...], down: tuple[int, ...]) -> bool:
        (outputs, inputs), (down_outputs, width) = first, down
        return inputs == down_outputs and outputs == widths * width and (widths == 2 or inputs == hidden)

    plain, transposed = fits(first[1:], down[1:]), fits(first[:0:-1], down[:0:-1])
    return None if plain == transposed else transposed


class Expert(NamedTuple):
    container: str
    number: int
    part: str


def expert_of(layer: str) -> Expert | None:
    found = _EXPERT.fullmatch(layer)
    return Expert(found[1], int(found[2]), found[3]) if found else None
