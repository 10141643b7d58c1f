"""Muon (Jordan et al., 2024), with the matrices of one shape orthogonalized together.

It takes the steps of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`. That one works on a matrix at
a time and in bfloat16, which for small matrices costs more than the backward pass.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM, WEIGHT_DECAY = 0.9, 0.05
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Take [count, rows, columns], and bring each singular value near 1 by Newton and Schulz's iteration."""
    a, b, c = _QUINTIC
    matrices = matrices / matrices.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


class Muon:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[_wide(weight).shape].append(weight)
        self._groups = [(own, own[0].new_zeros(len(own), *shape)) for shape, own in by_shape.items()]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Update the weights, and clear their gradients. A missing gradient counts as zero."""
        for weights, momentum in self._groups:
            slopes = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
            gradients = torch.stack([_wide(each) for each in slopes])
            momentum.lerp_(gradients, 1 - MOMENTUM)
            updates = _orthogonalized(gradients.lerp(momentum, MOMENTUM))
            size = 0.2 * math.sqrt(updates.shape[-1])  # The size of AdamW's steps, so that rates carry over.
            for weight, update in zip(weights, updates, strict=True):
                _wide(weight).mul_(1 - rate * WEIGHT_DECAY).sub_(update, alpha=rate * size)
                weight.grad = None
