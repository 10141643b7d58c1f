"""A sparse mixture-of-experts layer in torch. Importing this module imports torch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hwbed.methods.moe.bound import require_top_k


class Routed(NamedTuple):
    output: Tensor
    balance_loss: Tensor
    """M Σ f P, over each expert's share f of the visits and its mean probability P. 1 when even."""
    visits: Tensor
    """The tokens that each expert computed."""


class SparseMoe(nn.Module):
    """A softmax router over `experts` bias-free ReLU networks, of which each token visits `k`.

    An expert multiplies only the tokens that chose it, and none is dropped. With `renormalise` the gate is
    the paper's, and Mixtral's: a softmax over the chosen experts alone. At K = 1 that gate is constant, so
    the task gives the router no gradient.
    """

    def __init__(self, hidden: int, width: int, experts: int, k: int, *, renormalise: bool = False) -> None:
        super().__init__()
        require_top_k(k, experts)
        self.k, self.renormalise = k, renormalise
        self.router = nn.Parameter(torch.randn(hidden, experts) / hidden**0.5)
        self.up = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(experts, width, hidden) / width**0.5)

    def forward(self, inputs: Tensor) -> Routed:
        """Route `inputs` of shape [..., hidden]. The output has the same shape."""
        tokens, experts = inputs.flatten(0, -2), len(self.up)  # [tokens, hidden]
        probabilities = (tokens @ self.router).softmax(-1)
        gates, chosen = probabilities.topk(self.k)  # [tokens, k]
        if self.renormalise:
            gates = gates / gates.sum(-1, keepdim=True)
        order = chosen.flatten().argsort(stable=True)  # the visits, grouped by expert
        # bincount would wait for the GPU.
        visits = order.new_zeros(experts).index_add(0, chosen.flatten(), torch.ones_like(order))
        senders = order // self.k
        groups = torch.split(tokens.index_select(0, senders), visits.tolist())
        work = zip(groups, self.up.unbind(), self.down.unbind(), strict=True)
        answers = torch.cat([(group @ up).relu() @ down for group, up, down in work if len(group)])
        weighted = answers * gates.flatten().index_select(0, order)[:, None]
        output = torch.zeros_like(tokens).index_add(0, senders, weighted.to(tokens.dtype))
        balance = (visits * probabilities.mean(0)).sum() * (experts / len(order))
        return Routed(output.view_as(inputs), balance, visits)
