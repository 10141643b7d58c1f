"""The variational families, over the unconstrained vector. Their weights are in the start's units."""

import math

import torch
from torch import Tensor, nn

from hwbed.core.errors import require_packages
from hwbed.methods.pvi.start import Start

_BINS = 16
_HIDDEN = (32, 32)
_NETWORK_RATE = 0.1  # A network's weights act together, so each takes a smaller step.


def _identity_flow(size: int) -> nn.Module:
    """Return rational-quadratic splines: one alone, or two autoregressive layers for a vector."""
    require_packages("the flow family needs one more package", "zuko")
    import zuko

    flow = zuko.flows.NSF(size, bins=_BINS, transforms=min(size, 2), hidden_features=_HIDDEN).transform
    for layer in flow.transforms:
        for weight in (layer.hyper[-1] if size > 1 else layer).parameters():
            nn.init.zeros_(weight)
    module: nn.Module = flow
    return module


class Family(nn.Module):
    """A Gaussian, diagonal or full-rank. The flow bends the full-rank one's noise first."""

    def __init__(self, name: str, start: Start, scale: float, like: Tensor) -> None:
        super().__init__()
        self.recipe = name, start, scale, like
        """The arguments that make it anew."""
        size = len(start.centre)
        self.centre, self.factor, self.widths = (each.to(like) for each in vars(start).values())
        self.shift = nn.Parameter(like.new_zeros(size))
        self.log_scale = nn.Parameter(like.new_full((size,), math.log(scale)))
        self.shear = None if name == "diagonal" else nn.Parameter(like.new_zeros(size, size))
        self.flow = _identity_flow(size).to(like) if name == "flow" else None
        units = self.widths if name == "diagonal" else self.factor.diag()
        self.log_volume = units.log().sum() + size * math.log(2 * math.pi) / 2

    def forward(self, draws: int, *, density: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return reparameterised draws [draws, size], and their log density if it is asked for."""
        noise = torch.randn(draws, len(self.shift), dtype=self.shift.dtype, device=self.shift.device)
        bent, stretch = (noise, 0) if self.flow is None else self.flow().call_and_ladj(noise)
        if self.shear is None:
            offsets = bent * (self.widths * self.log_scale.exp())
        else:
            offsets = (torch.addmm(bent, bent, self.shear.triu(1)) * self.log_scale.exp()) @ self.factor.T
        vectors = torch.addmv(self.centre, self.factor, self.shift) + offsets
        if not density:
            return vectors, None
        return vectors, -noise.square().sum(1) / 2 - stretch - (self.log_scale.sum() + self.log_volume)

    def rates(self) -> list[tuple[list[nn.Parameter], float]]:
        """Return the weights in groups, each with its share of the learning rate."""
        own = [(list(self.parameters(recurse=False)), 1.0)]
        if self.flow is None:
            return own
        return [*own, (list(self.flow.parameters()), _NETWORK_RATE if len(self.shift) > 1 else 1.0)]


class Pin(nn.Module):
    """Holds some coordinates at one value, which can be learned."""

    def __init__(self, columns: slice, values: Tensor, widths: Tensor) -> None:
        super().__init__()
        self.held = torch.zeros_like(values, dtype=torch.bool)
        self.held[columns] = True
        self.values, self.widths = values, widths
        self.shift = nn.Parameter(torch.zeros_like(values))

    def forward(self, vectors: Tensor) -> Tensor:
        return torch.where(self.held, self.values + self.widths * self.shift, vectors)
