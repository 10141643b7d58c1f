"""The neural field: Fourier features, layers of Linear → LayerNorm → SiLU, and a linear output.

Weights are a flat list in the file's order: the frequencies B; each hidden layer's matrix, bias, gain and
shift; the output's matrix and bias. A low-rank change is a list too: A and C for each hidden layer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Network:
    axes: int
    outputs: int
    frequencies: int
    width: int
    layers: int

    @property
    def _inputs(self) -> list[int]:
        return [2 * self.frequencies] + [self.width] * (self.layers - 1)

    def shapes(self) -> Shapes:
        hidden = [s for inputs in self._inputs for s in [(inputs, self.width), *[(self.width,)] * 3]]
        return [(self.axes, self.frequencies), *hidden, (self.width, self.outputs), (self.outputs,)]

    def change_shapes(self, rank: int) -> Shapes:
        return [shape for inputs in self._inputs for shape in ((inputs, rank), (rank, self.width))]

    def random_weights(self, frequency_scale: float, generator: torch.Generator) -> list[Tensor]:
        zeros = [torch.zeros(s, dtype=torch.float32, device=generator.device) for s in self.shapes()]
        zeros[0].normal_(0, frequency_scale, generator=generator)
        for matrix in zeros[1::4]:
            matrix.normal_(0, len(matrix) ** -0.5, generator=generator)
        for gain in zeros[3::4]:
            gain.fill_(1)
        return zeros

    def no_change(self, rank: int, generator: torch.Generator) -> list[Tensor]:
        """A is He-uniform and C is zero."""
        device = generator.device
        zeros = [torch.zeros(s, dtype=torch.float32, device=device) for s in self.change_shapes(rank)]
        for factor in zeros[::2]:
            reach = math.sqrt(6 / len(factor))
            factor.uniform_(-reach, reach, generator=generator)
        return zeros


def merged(weights: Sequence[Tensor], change: Sequence[Tensor]) -> list[Tensor]:
    """Return the weights with W + AC for each hidden matrix W."""
    result = list(weights)
    for layer, (a, c) in enumerate(zip(change[::2], change[1::2], strict=True)):
        result[1 + 4 * layer] = torch.addmm(weights[1 + 4 * layer], a, c)
    return result


def coordinates(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """Take flat indices in C order. Point i of an axis of n is at 2πi/n."""
    columns = []
    for size in reversed(shape):
        columns.append((indices % size).float() * (2 * math.pi / size))
        indices = indices // size
    return torch.stack(columns[::-1], 1)


def forward(weights: Sequence[Tensor], x: Tensor) -> Tensor:
    phase = x @ weights[0]
    hidden = torch.cat([phase.cos(), phase.sin()], 1)
    for start in range(1, len(weights) - 2, 4):
        matrix, bias, gain, shift = weights[start : start + 4]
        hidden = torch.addmm(bias, hidden, matrix)
        hidden = functional.silu(functional.layer_norm(hidden, gain.shape, gain, shift, 1e-5))
    return torch.addmm(weights[-1], hidden, weights[-2])


def render(weights: Sequence[Tensor], shape: Sequence[int]) -> NDArray[np.float32]:
    """Return the outputs on the whole grid, as [point, channel]."""
    device, points = weights[0].device, math.prod(shape)
    outputs = np.empty((points, len(weights[-1])), np.float32)
    at_once = 2**12 if device.type == "cpu" else 2**18
    for start in range(0, points, at_once):
        indices = torch.arange(start, min(start + at_once, points), device=device)
        outputs[start : start + at_once] = forward(weights, coordinates(indices, shape)).cpu().numpy()
    return outputs
