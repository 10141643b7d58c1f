"""What is trained: a regression on clusters, or a byte-level language model. This imports torch."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hwbed.methods.moe.layer import Routed, SparseMoe
from hwbed.methods.moe.study.settings import HEAD_SIZE, Training

_CLUSTERS, _POINTS, _VALIDATION_POINTS = 8, 8192, 1024
_PROBE_BATCHES = 8


class Task(Protocol):
    """A model maps a batch of example numbers to its loss and what each expert layer did."""

    examples: int
    probe: Sequence[Tensor]
    """Equal batches, whose mean gradient stands for that of the whole training set."""
    validation: Sequence[Tensor]

    def model(self, k: int) -> nn.Module: ...

    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, Sequence[Routed]]: ...


class Clusters:
    """Each of eight Gaussian clusters has its own noisy map, tanh(xA), for one layer of experts to learn."""

    def __init__(self, settings: Training, rng: np.random.Generator, device: str) -> None:
        size, count = settings.hidden, _POINTS + _VALIDATION_POINTS
        centres = rng.normal(size=(_CLUSTERS, size))
        maps = rng.normal(size=(_CLUSTERS, size, size)) / size**0.5
        cluster = rng.integers(_CLUSTERS, size=count)
        inputs = centres[cluster] + 0.5 * rng.normal(size=(count, size))
        targets = np.tanh((inputs @ maps)[cluster, np.arange(count)]) + 0.1 * rng.normal(size=(count, size))
        self.inputs, self.targets = (torch.tensor(each).float().to(device) for each in (inputs, targets))
        self.settings, self.examples = settings, _POINTS
        numbers = torch.arange(count, device=device)
        self.probe: Sequence[Tensor] = [numbers[:_POINTS]]
        self.validation: Sequence[Tensor] = [numbers[_POINTS:]]

    def model(self, k: int) -> nn.Module:
        return SparseMoe(self.settings.hidden, self.settings.expert_width, self.settings.experts, k)

    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, Sequence[Routed]]:
        routed = model(self.inputs[batch])
        return functional.mse_loss(routed.output, self.targets[batch]), [routed]


class _Block(nn.Module):
    def __init__(self, settings: Training, k: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(settings.hidden, 3 * settings.hidden, bias=False)
        self.out = nn.Linear(settings.hidden, settings.hidden, bias=False)
        self.experts = SparseMoe(settings.hidden, settings.expert_width, settings.experts, k)

    def forward(self, x: Tensor) -> tuple[Tensor, Routed]:
        heads = self.qkv(_normed(x)).unflatten(-1, (3, -1, HEAD_SIZE))  # [batch, tokens, 3, heads, size]
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        routed = self.experts(_normed(x))
        return x + routed.output, routed


def _normed(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:])


class _Transformer(nn.Module):
    def __init__(self, settings: Training, k: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.1 * torch.randn(256, settings.hidden))
        self.positions = nn.Parameter(0.1 * torch.randn(settings.context, settings.hidden))
        self.blocks = nn.ModuleList(_Block(settings, k) for _ in range(settings.layers))
        self.head = nn.Linear(settings.hidden, 256, bias=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, list[Routed]]:
        x, layers = functional.embedding(tokens, self.embedding) + self.positions, []
        for block in self.blocks:
            x, routed = block(x)
            layers.append(routed)
        return self.head(_normed(x)), layers


class Language:
    """Predict the next byte. An example is a window's first byte, and the text's last tenth is held out."""

    def __init__(self, settings: Training, text: bytes, rng: np.random.Generator, device: str) -> None:
        self.text = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
        self.window = torch.arange(settings.context + 1, device=device)
        split, shape = len(text) * 9 // 10, (_PROBE_BATCHES, settings.batch)
        self.settings, self.examples = settings, split - settings.context
        probed = rng.integers(self.examples, size=shape)
        self.probe: Sequence[Tensor] = list(torch.tensor(probed, device=device))
        starts = rng.integers(split, len(text) - settings.context, shape)
        self.validation: Sequence[Tensor] = list(torch.tensor(starts, device=device))

    def model(self, k: int) -> nn.Module:
        return _Transformer(self.settings, k)

    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, Sequence[Routed]]:
        windows = self.text[batch[:, None] + self.window].long()
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            logits, layers = model(windows[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten()), layers
