"""The structure stream: a learned power spectrum of each atom's neighbours, blind to elements.

c_alm = Σ_j Σ_k M_ak R_k(r_ij) f_s(r_ij) Y_lm(r̂_ij), and p_abl = Σ_m c_alm c_blm. Two things depart from the
released code: every scale s has a spectrum, and messages are multiplied by an envelope, without which the
energy jumps when a neighbour crosses the cutoff.
"""

import torch
from torch import Tensor, nn

from hwbed.methods.triforces.bases import bessels, cosine_envelope, harmonics
from hwbed.methods.triforces.graph import Graph
from hwbed.methods.triforces.networks import mlp
from hwbed.methods.triforces.options import Architecture

_BESSELS = 8


class StructureStream(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, channels = architecture.width, architecture.channels
        self.degree, self.scales = architecture.degree, architecture.scales
        size = len(self.scales) * channels**2 * (self.degree + 1)
        self.mixing = nn.Parameter(0.1 * torch.randn(_BESSELS, channels))
        self.norm, self.skip = nn.LayerNorm(size), nn.Linear(size, width)
        self.blocks = nn.Sequential(mlp(size, width, width), nn.SiLU(), nn.Linear(width, width))
        self.messages = nn.ModuleList(
            mlp(2 * width + _BESSELS, width, width) for _ in range(architecture.messages)
        )

    def spectrum(self, graph: Graph, radial: Tensor) -> Tensor:
        """Return p, as [atoms, scales × degrees, channels, channels]."""
        angular, mixed, spectra = harmonics(graph.directions, self.degree), radial @ self.mixing, []
        for scale in self.scales:
            weights = mixed * cosine_envelope(graph.lengths, scale * graph.cutoff)
            moments = graph.sum_edges(angular[:, :, None] * weights[:, None])  # [atoms, lm, channels]
            by_degree = torch.split(moments, [2 * n + 1 for n in range(self.degree + 1)], 1)
            spectra += [c.mT @ c for c in by_degree]
        return torch.stack(spectra, 1)

    def forward(self, graph: Graph) -> Tensor:
        radial = bessels(graph.lengths, graph.cutoff, _BESSELS)
        spectrum = self.norm(self.spectrum(graph, radial).flatten(1))
        features: Tensor = self.blocks(spectrum) + self.skip(spectrum)
        for message in self.messages:
            ends = [features.index_select(0, end) for end in (graph.neighbours, graph.centres)]
            sent = message(torch.cat([*ends, radial], 1)) * graph.envelope
            features = features + graph.sum_edges(sent) / graph.cutoff**2  # Sums grow with the cutoff.
        return features
