"""The mixture of experts, its routing loss, and the controllers that it is compared with.

The gate is w(z) = softmax(Wz + b), and each actuator's policy is π(a|s,z) = Σₖ wₖ(z) πₖ(a|s). The paper's
experts are graph transformers. Ours are perceptrons that all actuators share, so any number fits.
"""

from itertools import count, pairwise

import torch
from torch import Generator, Tensor, nn

FEATURES = 29
"""What an actuator sees. `episodes` lists them."""
LEVELS = 5
"""Its choices, evenly spaced over its control range."""


def _normal(generator: Generator, scale: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(scale * torch.randn(shape, generator=generator))


class Networks(nn.Module):
    """Perceptrons of one shape with two hidden layers, which run together."""

    def __init__(self, count: int, inputs: int, width: int, outputs: int, generator: Generator) -> None:
        super().__init__()
        sizes = list(pairwise((inputs, width, width, outputs)))
        scales = ((2 / inputs) ** 0.5, (2 / width) ** 0.5, 0.01)  # A new policy is nearly uniform.
        self.weights = nn.ParameterList(
            _normal(generator, scale, count, n, m) for scale, (m, n) in zip(scales, sizes, strict=True)
        )
        self.biases = nn.ParameterList(nn.Parameter(torch.zeros(count, n, 1)) for _, n in sizes)

    def __len__(self) -> int:
        return len(self.weights[0])

    def forward(self, x: Tensor) -> Tensor:
        """[1 or networks, n, inputs] → [networks, outputs, n]."""
        x = x.mT.expand(len(self), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, weight, x.relu_() if layer else x)
        return x

    def one(self, index: int) -> "Networks":
        """Return a copy of one network, on the CPU."""
        _, width, inputs = self.weights[0].shape
        copy = Networks(1, inputs, width, self.weights[-1].shape[1], Generator())
        copy.load_state_dict({name: each[index, None] for name, each in self.state_dict().items()})
        return copy


def with_latents(features: Tensor, latents: Tensor) -> Tensor:
    return torch.cat([features, latents[:, None].expand(-1, features.shape[1], -1)], -1)


class Mixture(nn.Module):
    """Experts under a gate. A `frozen` expert comes first, and is never trained."""

    def __init__(
        self, experts: Networks, dimension: int, generator: Generator, frozen: Networks | None = None
    ) -> None:
        super().__init__()
        self.experts = experts
        self.frozen = None if frozen is None else frozen.one(0).requires_grad_(False)
        self.sees_latent = experts.weights[0].shape[-1] > FEATURES
        total = len(experts) + (frozen is not None)
        # Not zero: the routing loss has no gradient where all robots are routed alike.
        self.gate_weight = _normal(generator, 0.5 / dimension**0.5, total, dimension)
        self.gate_bias = nn.Parameter(torch.zeros(total))

    def gate(self, latents: Tensor) -> Tensor:
        """[robots, dimension] → [robots, experts]."""
        return torch.addmm(self.gate_bias, latents, self.gate_weight.T).softmax(-1)

    def forward(self, features: Tensor, latents: Tensor) -> Tensor:
        """[robots, n, FEATURES] → probabilities [robots, LEVELS, n]."""
        x = (with_latents(features, latents) if self.sees_latent else features).flatten(0, 1)[None]
        logits = self.experts(x) if self.frozen is None else torch.cat([self.frozen(x), self.experts(x)])
        each = logits.softmax(1).unflatten(2, features.shape[:2])  # [experts, LEVELS, robots, n]
        mixed: Tensor = (each * self.gate(latents).T[:, None, :, None]).sum(0)
        return mixed.transpose(0, 1)

    def expert(self, index: int) -> Networks:
        if self.frozen is None:
            return self.experts.one(index)
        return self.experts.one(index - 1) if index else self.frozen.one(0)


class PerRobot(nn.Module):
    """A policy for each robot. They share nothing."""

    def __init__(self, experts: Networks) -> None:
        super().__init__()
        self.experts = experts

    def gate(self, latents: Tensor) -> Tensor:
        return latents.new_ones(len(latents), 1)

    def forward(self, features: Tensor, latents: Tensor) -> Tensor:
        logits: Tensor = self.experts(features)
        return logits.softmax(1)


Policy = Mixture | PerRobot


def routing_loss(gates: Tensor, latents: Tensor) -> Tensor:
    """−mean over pairs of (dᵢⱼ / mean d) ‖wᵢ − wⱼ‖, with dᵢⱼ = ‖zᵢ − zⱼ‖. It lies in [−√2, 0]."""
    first, second = torch.triu_indices(len(gates), len(gates), 1, device=gates.device)
    apart: Tensor = (latents[first] - latents[second]).norm(dim=1)
    routed: Tensor = (gates[first] - gates[second]).norm(dim=1)
    return -(apart * routed).sum() / apart.sum().clamp_min(1e-12)


def matched_width(experts: int, width: int, dimension: int) -> int:
    """Return the least width at which one network that sees z has as many parameters as the mixture."""

    def size(inputs: int, hidden: int) -> int:
        return (inputs + 1) * hidden + (hidden + 1) * (hidden + LEVELS)

    mixture = experts * (size(FEATURES, width) + dimension + 1)
    return next(hidden for hidden in count(1) if size(FEATURES + dimension, hidden) >= mixture)
