"""The shipped interaction networks, and the protocol that any other follows.

A network is a callable `(width, cutoff)`, such as a class, that makes a torch module. The module takes a
`Graph` and returns invariant features, as [atoms, width].
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hwbed.methods.triforces.bases import bessels, by_degree, harmonics
from hwbed.methods.triforces.frames import ELEMENTS
from hwbed.methods.triforces.graph import Graph
from hwbed.methods.triforces.mace import Mace

Network = Callable[[int, float], nn.Module]

RADIALS = 16
_LAYERS = 2
_DEGREE = 2


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def radial_features(graph: Graph) -> Tensor:
    """Return [edges, 16], of order 1 and zero at the cutoff. Smooth Gaussians would learn far more slowly."""
    return 2 * bessels(graph.lengths, graph.cutoff, RADIALS) * graph.envelope


class _Layer(nn.Module):
    """A continuous-filter convolution, as in SchNet. With `channels`, also three-body terms, as in ACE.

    Those are A_clm = Σ_j w_c(message_ij) Y_lm(r̂_ij), and Σ_m A_clm A′_clm, where A′ mixes A's channels.
    """

    degrees: Tensor

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.send, self.filter = nn.Linear(width, width), nn.Linear(RADIALS, width, bias=False)
        self.update = mlp(2 * width + channels * (_DEGREE + 1), width, width)
        if channels:
            self.weigh = nn.Linear(width, channels, bias=False)
            self.mix = nn.Linear(channels, channels, bias=False)
            self.register_buffer("degrees", by_degree(_DEGREE), persistent=False)

    def forward(self, features: Tensor, graph: Graph, radial: Tensor, angular: Tensor | None) -> Tensor:
        messages = self.send(features).index_select(0, graph.neighbours) * self.filter(radial)
        seen = [features, graph.sum_edges(messages)]
        if angular is not None:
            moments = graph.sum_edges(angular[:, :, None] * self.weigh(messages)[:, None])  # [atoms, lm, c]
            seen.append(((moments * self.mix(moments)).mT @ self.degrees).flatten(1))
        updated: Tensor = features + self.update(torch.cat(seen, 1))
        return updated


class _MessagePassing(nn.Module):
    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.sees_angles = channels > 0
        self.elements = nn.Embedding(ELEMENTS, width)
        self.layers = nn.ModuleList(_Layer(width, channels) for _ in range(_LAYERS))

    def forward(self, graph: Graph) -> Tensor:
        radial = radial_features(graph)
        angular = 4 * harmonics(graph.directions, _DEGREE) if self.sees_angles else None  # of order 1
        features: Tensor = self.elements(graph.numbers)
        for layer in self.layers:
            features = layer(features, graph, radial, angular)
        return features


class _Pairs(nn.Module):
    """One convolution, with no angles and no update: a weak network, for the study's control."""

    def __init__(self, width: int, cutoff: float) -> None:
        super().__init__()
        self.elements, self.filter = nn.Embedding(ELEMENTS, width), nn.Linear(RADIALS, width, bias=False)

    def forward(self, graph: Graph) -> Tensor:
        own: Tensor = self.elements(graph.numbers)
        messages = own.index_select(0, graph.neighbours) * self.filter(radial_features(graph))
        return own + graph.sum_edges(messages)


SHIPPED: dict[str, Network] = {
    "pairs": _Pairs,
    "distance": lambda width, cutoff: _MessagePassing(width, 0),
    "angular": lambda width, cutoff: _MessagePassing(width, max(width // 4, 1)),
    "mace": Mace,
}
