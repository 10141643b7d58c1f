"""A byte-level language model with experts. This imports torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from hwbed.methods.moe.layer import Routed, SparseMoe
from hwbed.methods.moe.study.settings import HEAD_SIZE, Training
from hwbed.methods.shared.torch_setup import initialised_from

_PROBE_BATCHES = 8


class _Block(nn.Module):
    def __init__(self, settings: Training, k: int, gate: str) -> None:
        super().__init__()
        self.qkv = nn.Linear(settings.hidden, 3 * settings.hidden, bias=False)
        self.out = nn.Linear(settings.hidden, settings.hidden, bias=False)
        sizes = settings.hidden, settings.expert_width, settings.experts
        self.experts = SparseMoe(*sizes, k, renormalise=gate == "renormalised")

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
    def __init__(self, settings: Training, k: int, gate: str) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.1 * torch.randn(256, settings.hidden))
        self.positions = nn.Parameter(0.1 * torch.randn(settings.context, settings.hidden))
        self.blocks = nn.ModuleList(_Block(settings, k, gate) for _ in range(settings.layers))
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

    def learner(self, k: int, gate: str, rate: float, seed: int) -> "LanguageLearner":
        with initialised_from(seed):
            model = _Transformer(self.settings, k, gate)
        return LanguageLearner(self, model.to(self.text.device), rate)

    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, Sequence[Routed]]:
        windows = self.text[batch[:, None] + self.window].long()
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            logits, layers = model(windows[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten()), layers


class LanguageLearner:
    def __init__(self, task: Language, model: nn.Module, rate: float) -> None:
        kind = torch.optim.Adam if task.settings.optimiser == "adam" else torch.optim.SGD
        self.task, self.model, self.optimiser = task, model, kind(model.parameters(), lr=rate)

    def _objective(self, batch: Tensor) -> Tensor:
        loss, layers = self.task.loss(self.model, batch)
        return loss + self.task.settings.balance / len(layers) * sum(layer.balance_loss for layer in layers)

    def descend(self, batches: NDArray[Any]) -> None:
        for batch in torch.tensor(batches, device=self.task.text.device):
            self.optimiser.zero_grad()
            torch.autograd.backward(self._objective(batch))
            self.optimiser.step()
        if self.task.text.is_cuda:
            torch.cuda.synchronize()

    def squared_gradient(self) -> float:
        self.model.zero_grad()
        for batch in self.task.probe:
            torch.autograd.backward(self._objective(batch) / len(self.task.probe))
        gradients = (each.grad for each in self.model.parameters() if each.grad is not None)
        return float(sum(each.square().sum() for each in gradients))

    @torch.no_grad()
    def validate(self) -> tuple[float, float]:
        losses, layers = zip(
            *(self.task.loss(self.model, batch) for batch in self.task.validation), strict=True
        )
        visits = (
            torch.stack([torch.stack([layer.visits for layer in each]) for each in layers]).sum(0).float()
        )
        return float(torch.stack(losses).mean()), float(visits.max() / visits.mean())
