"""A GFlowNet's parameters: P_F, P_B and log Z, and the trajectory-balance residual.

δ(τ) = log Z + log P_F(τ) − log P_B(τ | x) − log R(x), from Malkin et al., "Trajectory balance", 2022.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, linear

from hwbed.core.arrays import Mask
from hwbed.core.errors import InputError
from hwbed.methods.ace.environment import Indices, Space, shown
from hwbed.methods.ace.walks import Logits, Trajectories


class Perceptron(nn.Module):
    """Leaky ReLU layers, initialised as torch does but from the caller's stream."""

    def __init__(self, widths: Sequence[int], rng: np.random.Generator, device: torch.device) -> None:
        super().__init__()
        self.layers: list[tuple[Tensor, Tensor]] = []  # A module's own containers are slow to read.
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            shapes = (outputs, inputs), (outputs,)
            drawn = [rng.uniform(-1, 1, shape) / math.sqrt(inputs) for shape in shapes]
            weight, bias = (nn.Parameter(torch.from_numpy(each).float().to(device)) for each in drawn)
            self.register_parameter(f"weight_{index}", weight)
            self.register_parameter(f"bias_{index}", bias)
            self.layers.append((weight, bias))

    def forward(self, x: Tensor) -> Tensor:
        for weight, bias in self.layers[:-1]:
            x = leaky_relu(linear(x, weight, bias))
        return linear(x, *self.layers[-1])


class Network(nn.Module):
    """One perceptron gives the forward logits, and after them the backward ones if they are learned."""

    def __init__(
        self,
        space: Space,
        hidden: Sequence[int],
        backward: str,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.space, self.hidden, self.backward = space, tuple(map(int, hidden)), backward
        outputs = space.stop + 1 + (space.stop if backward == "learned" else 0)
        self.policy = Perceptron([space.inputs, *self.hidden, outputs], rng, device)
        self.log_z = nn.Parameter(torch.zeros((), dtype=torch.float64, device=device))

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.log_z.device)

    def _logits(self, features: NDArray[np.float32]) -> NDArray[Any]:
        with torch.inference_mode():
            logits = self.policy.forward(self.tensor(features)).cpu().numpy()
        if not np.isfinite(logits).all():
            raise InputError(
                "the policy is no longer finite. Lower the learning rate, or scale the features."
            )
        return logits

    def forward_logits(self, features: NDArray[np.float32]) -> NDArray[Any]:
        return self._logits(features)[:, : self.space.stop + 1]

    @property
    def backward_logits(self) -> Logits | None:
        if self.backward == "uniform":
            return None
        return lambda features: self._logits(features)[:, self.space.stop + 1 :]

    def _log_chances(self, logits: Tensor, mask: Mask, places: Indices, actions: Indices) -> Tensor:
        chances = torch.where(self.tensor(mask), logits, -math.inf).log_softmax(1)
        return chances.flatten().index_select(0, self.tensor(places * mask.shape[1] + actions))

    def log_flow(self, walks: Trajectories) -> Tensor:
        """Return log Z + log P_F(τ) − log P_B(τ | x) for each trajectory. Less log R(x), it is δ."""
        space, (states, places), arrived = self.space, walks.distinct(), walks.arrived.clip(0)
        allowed, parents = space.forward_mask(states).copy(), space.backward_mask(states).copy()
        parents[places[walks.arrived < 0], 0] = True  # The start gets one made-up parent, of probability 1.
        agreed = {"forward": allowed[places, walks.taken], "backward": parents[places, arrived]}
        for name, known in agreed.items():
            if not known.all():
                state = shown(walks.states[~known][0])
                raise InputError(f"`{name}_mask` at {state} forbids a step that the other mask allows.")
        logits = self.policy(self.tensor(space.features(states)))
        if self.backward == "learned":
            logits, backward = logits.split([space.stop + 1, space.stop], 1)
            back = self._log_chances(backward, parents, places, arrived)
        else:
            back = self.tensor(-np.log(parents.sum(1))[places])
        steps = self._log_chances(logits, allowed, places, walks.taken).double() - back
        return self.log_z.expand(len(walks.objects)).index_add(0, self.tensor(walks.owner), steps)
