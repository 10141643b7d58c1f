"""Continual fine-tuning: fits each kept frame, starting from what the file already holds."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.antic.codec import Codec
from hwbed.methods.antic.field import Network, coordinates, forward, merged
from hwbed.methods.antic.snapshots import Grid
from hwbed.methods.antic.soap import Soap

_WARM_UP_SHARE = 0.1
_LAST_RATE_SHARE = 0.01


@contextmanager
def _full_precision() -> Iterator[None]:
    """torch has an overall setting and one for each backend, and raises an error where they disagree."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = "none"  # One that followed torch.backends.fp32_precision still does.
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


@contextmanager
def own_modes(device: torch.device) -> Iterator[None]:
    """Undo a calling simulation's no_grad, inference_mode, autocast and TF32 or bfloat16 products."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), no_autocast, _full_precision():
        yield


def network_of(codec: Codec, grid: Grid) -> Network:
    return Network(len(grid.shape), grid.outputs, codec.frequencies, codec.width, codec.layers)


class Training:
    """One frame's training. It moves `start`: all the weights, or a low-rank change to `frozen`."""

    def __init__(
        self,
        codec: Codec,
        grid: Grid,
        targets: NDArray[np.floating],
        start: Sequence[Tensor],
        frozen: Sequence[Tensor],
        generator: torch.Generator,
    ) -> None:
        self.codec, self.grid, self.frozen, self.generator = codec, grid, frozen, generator
        self.targets = torch.from_numpy(targets).to(generator.device, torch.float32)
        self.varies = (self.targets != 0).any(0)  # A constant channel needs no network.
        self.optimizer = Soap(start, codec.weight_decay, rotate=codec.optimizer == "soap")

    def step(self, rate: float) -> None:
        trained, points, device = self.optimizer.parameters, self.grid.points, self.generator.device
        if points <= self.codec.batch:
            chosen = torch.arange(points, device=device)
        else:
            chosen = torch.randint(points, (self.codec.batch,), generator=self.generator, device=device)
        weights = merged(self.frozen, trained) if self.frozen else trained
        misses = (forward(weights, coordinates(chosen, self.grid.shape)) - self.targets[chosen]) * self.varies
        self.optimizer.step(torch.autograd.grad(misses.square().mean(), trained), rate)

    def run(self, steps: int) -> list[Tensor]:
        """Return what was trained, rounded as the file will hold it."""
        rate = self.codec.low_rank_learning_rate if self.frozen else self.codec.learning_rate
        for step in range(steps):
            cosine = (1 + math.cos(math.pi * step / steps)) / 2
            warmth = min((step + 1) / (_WARM_UP_SHARE * steps), 1)
            share = warmth * (_LAST_RATE_SHARE + (1 - _LAST_RATE_SHARE) * cosine)
            self.step(share * rate)
        trained = [each.detach() for each in self.optimizer.parameters]
        exact = 0 if self.frozen else 1  # Rounding the frequencies would shift every phase.
        stored = getattr(torch, self.codec.precision)
        rounded = trained[:exact] + [each.to(stored).float() for each in trained[exact:]]
        if not torch.stack([each.isfinite().all() for each in rounded]).all():
            raise InputError("training diverged, so the frame was not written. Lower the learning rates.")
        return rounded


@dataclass(frozen=True)
class Fit:
    """The network after a frame. It is never changed, so a fit that is interrupted spoils nothing."""

    base: Sequence[Tensor]
    weights: Sequence[Tensor]
    change: Sequence[Tensor] = ()
    """What the frame stores, unless it is a base."""
    since_base: int = 0


def fit(codec: Codec, grid: Grid, targets: Floats, last: Fit | None, generator: torch.Generator) -> Fit:
    network = network_of(codec, grid)
    if last is None or codec.update == "full" or last.since_base + 1 >= codec.base_every:
        start = last.weights if last else network.random_weights(codec.frequency_scale, generator)
        training = Training(codec, grid, targets, start, (), generator)
        weights = training.run(codec.steps if last else codec.first_steps)
        return Fit(weights, weights)
    refines = codec.update == "adapter"
    frozen = last.base if refines else last.weights
    start = last.change if refines and last.change else network.no_change(codec.rank, generator)
    change = Training(codec, grid, targets, start, frozen, generator).run(codec.steps)
    return replace(last, weights=merged(frozen, change), change=change, since_base=last.since_base + 1)
