"""A run's device, and its random streams: one for each purpose, so that runs of one seed are paired."""

import numpy as np
import torch

from hwbed.core.arguments import require_count
from hwbed.methods.shared.torch_setup import usable_device

_FIRST_TRAINING_SEED = 2**32
"""No training episode has a smaller seed, so every smaller one is fresh."""


class Streams:
    def __init__(self, seed: int, device: torch.device | str | None) -> None:
        require_count("seed", seed, least=0)
        self.device = str(usable_device(device))
        self.search, self.batches, self._training, self._fresh, rng = np.random.default_rng(seed).spawn(5)
        self.weights = torch.Generator().manual_seed(int(rng.integers(2**63)))

    def training_seeds(self, count: int) -> list[int]:
        return [int(seed) for seed in self._training.integers(_FIRST_TRAINING_SEED, 2**63, count)]

    def fresh_seeds(self, count: int) -> list[int]:
        return [int(seed) for seed in self._fresh.choice(_FIRST_TRAINING_SEED, count, replace=False)]
