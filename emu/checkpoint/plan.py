"""Decides, from names and shapes alone, what becomes of each tensor in a checkpoint."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from hwbed.emu.checkpoint.shards import FLOATS, Stored
from hwbed.emu.checkpoint.source import Source
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.models import layers

_EMBEDDING = re.compile(
    r"(^|_)(emb|embed|embeds|embeddings?)(_|$)|^(wte|wpe|shared|relative_attention_bias)$"
)
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_fc", "c_proj")
# vLLM joins each of these into one matrix, and keeps only the largest of their divisors.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


@dataclass(frozen=True)
class Layer:
    tensor: Stored
    transposed: bool
    """GPT-2's Conv1D stores [inputs, outputs]."""
    kept_because: str

    @property
    def name(self) -> str:
        return self.tensor.name.removesuffix(".weight")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape[::-1] if self.transposed else self.tensor.shape

    @property
    def fused_name(self) -> str:
        """The same for layers that a server joins."""
        parent, _, last = self.name.rpartition(".")
        return next((f"{parent}.{group[0]}" for group in _FUSED if last in group), self.name)

    def read(self) -> NDArray[Any]:
        return self.tensor.read().T if self.transposed else self.tensor.read()


def plan(source: Source, format: Format, keep: str | Iterable[str]) -> dict[str, Layer]:
    """Return a layer for every tensor of two or more axes, under the tensor's name."""
    matrices = [tensor for tensor in source.tensors.values() if len(tensor.shape) > 1]
    matrices.sort(key=lambda tensor: re.sub(r"\d+", lambda digits: digits[0].zfill(9), tensor.name))
    patterns = layers.checked_patterns(keep, [tensor.name.removesuffix(".weight") for tensor in matrices])
    # The first attention matrix has more outputs than inputs, which shows how the model stores them.
    conv1d = any(f".{t.name}".endswith(".c_attn.weight") and t.shape[0] < t.shape[1] for t in matrices)
    planned = {}
    for tensor in matrices:
        name = tensor.name.removesuffix(".weight")
        last = name.rpartition(".")[2]
        transposed = conv1d and last in _CONV1D_LAYERS
        if name == tensor.name or len(tensor.shape) > 2:
            reason = "it is not a linear layer's weight"
        elif _EMBEDDING.search(last) and last not in layers.LANGUAGE_HEADS:
            reason = "it is an embedding"
        elif tensor.shape[0] == source.config.get("vocab_size") and not re.search(r"\.\d+\.", tensor.name):
            reason = "it is an embedding or the output head"
        elif tensor.dtype not in FLOATS:
            reason = f"it is stored as {tensor.dtype}"
        else:
            reason = layers.reason_to_keep(name, Layer(tensor, transposed, "").shape, format, patterns)
        planned[tensor.name] = Layer(tensor, transposed, reason)
    layers.require_some([layer.kept_because for layer in planned.values()])
    return planned
