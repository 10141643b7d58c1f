"""The optimisation loop that pretraining and fitting share."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from hwbed.core.errors import InputError
from hwbed.methods.triforces.frames import Frame
from hwbed.methods.triforces.options import Pretraining, Training

Losses = Callable[[Sequence[Frame]], dict[str, Tensor]]
"""Takes a batch, and returns figures by name. The one named `loss` is minimised."""

_WARM_UP = 0.05
_LARGEST_GRADIENT = 10.0


def _batches(frames: Sequence[Frame], size: int, rng: np.random.Generator) -> Iterator[list[Frame]]:
    size = min(size, len(frames))
    while True:
        order = rng.permutation(len(frames))
        for start in range(0, len(frames) - size + 1, size):
            yield [frames[index] for index in order[start : start + size]]


class Descent:
    """Adam on shuffled batches, with a linear warm-up and a cosine decay."""

    def __init__(
        self,
        module: nn.Module,
        losses: Losses,
        frames: Sequence[Frame],
        plan: Training | Pretraining,
        rng: np.random.Generator,
    ) -> None:
        self.weights = [weight for weight in module.train().parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(self.weights, plan.learning_rate, fused=True)
        self.losses, self.plan, self.batches = losses, plan, _batches(frames, plan.batch, rng)

    def step(self) -> dict[str, float]:
        with torch.enable_grad():
            losses = self.losses(next(self.batches))
        self.optimizer.zero_grad()
        torch.autograd.backward(losses["loss"], inputs=self.weights)
        norm = nn.utils.clip_grad_norm_(self.weights, _LARGEST_GRADIENT, foreach=True)
        *values, size = torch.stack([*losses.values(), norm]).tolist()
        if not math.isfinite(sum(values) + size):
            raise InputError(
                "the loss or its gradient is not finite, and the model keeps its weights from before this "
                "step. Lower `learning_rate`, or look for a division by zero in your network."
            )
        self.optimizer.step()
        return dict(zip(losses, values, strict=True))

    def run(self, progress: Callable[[float], None]) -> pd.DataFrame:
        rows, steps = [], self.plan.steps
        for step in range(steps):
            share = min((step + 1) / (_WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)
            self.optimizer.param_groups[0]["lr"] = share * self.plan.learning_rate
            rows.append({"step": step + 1, **self.step()})
            progress((step + 1) / steps)
        return pd.DataFrame(rows)
