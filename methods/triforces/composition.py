"""The composition stream: a transformer over a structure's distinct elements, blind to positions.

The logit of token t for token s is q_t·k_s/√d + ln c_s. With raw counts c, that equals attention over all
atoms. A class token has the count 1. Fractions in place of counts are ours: like the official option of
dividing by the gcd they make a doubled cell equivalent, and they do not jump from A₈B₈ to A₉B₇.
"""

import torch
from torch import Tensor, nn

from hwbed.methods.triforces.frames import ELEMENTS
from hwbed.methods.triforces.graph import Graph
from hwbed.methods.triforces.networks import mlp
from hwbed.methods.triforces.options import Architecture


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), mlp(width, 4 * width, width))

    def forward(self, tokens: Tensor, log_counts: Tensor) -> Tensor:
        q, k, v = self.project(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT / q.shape[-1] ** 0.5 + log_counts[:, None, None]).softmax(-1)
        tokens = tokens + self.merge((weights @ v).transpose(1, 2).flatten(2))
        result: Tensor = tokens + self.feed(tokens)
        return result


class CompositionStream(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, self.counts = architecture.width, architecture.counts
        self.elements = nn.Embedding(ELEMENTS + 1, width)  # The last is the class token.
        self.blocks = nn.ModuleList(_Block(width, architecture.heads) for _ in range(architecture.blocks))
        self.norm = nn.LayerNorm(width)

    def _weights(self, counts: Tensor, graph: Graph) -> Tensor:
        weights = counts.to(graph.vectors.dtype)
        if self.counts == "raw":
            return weights
        divisor = graph.sizes
        if self.counts == "gcd":
            for column in counts.T:
                divisor = torch.gcd(divisor, column)
        return weights / divisor[:, None]

    def _tokens(self, elements: Tensor, log_counts: Tensor) -> Tensor:
        """Take [structures, slots]. Return [structures, slots + 1, width], with the class token last."""
        tokens = self.elements(nn.functional.pad(elements, (0, 1), value=ELEMENTS))
        for block in self.blocks:
            tokens = block(tokens, nn.functional.pad(log_counts, (0, 1)))
        normed: Tensor = self.norm(tokens)
        return normed

    def alone(self, graph: Graph) -> Tensor:
        """Return the token that each atom would have with no other, as [atoms, width]."""
        elements, which = torch.unique(graph.numbers, return_inverse=True)
        tokens = self._tokens(elements[:, None], graph.vectors.new_zeros(len(elements), 1))
        return tokens[:, 0].index_select(0, which)

    def forward(self, graph: Graph) -> Tensor:
        """Return each atom's element's token, as [atoms, width]."""
        pairs = graph.structures * ELEMENTS + graph.numbers
        counts = pairs.new_zeros(len(graph.sizes), ELEMENTS)  # bincount would wait for the GPU.
        counts.view(-1).index_add_(0, pairs, torch.ones_like(pairs))
        counts, elements = counts.topk(int((counts > 0).sum(1).max()))  # Padding has the count 0.
        tokens = self._tokens(elements, self._weights(counts, graph).log())
        slots = (elements[graph.structures] == graph.numbers[:, None]).int().argmax(1)
        return tokens.flatten(0, 1).index_select(0, graph.structures * tokens.shape[1] + slots)
