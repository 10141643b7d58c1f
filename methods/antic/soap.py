"""SOAP (Vyas et al., arXiv 2409.11321): AdamW in the eigenbases of each matrix's GGᵀ and GᵀG.

Without the rotation it is AdamW, which is also what vectors get. We start the bases from the first gradient,
and warm the rate up in the caller, where the authors skip their first step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_REFRESH_EVERY = 10
_EPSILON = 1e-8


class _Bases:
    """One matrix's running GGᵀ and GᵀG, and their eigenvectors."""

    def __init__(self, gradient: Tensor) -> None:
        self.moments = [gradient @ gradient.T, gradient.T @ gradient]
        self.left, self.right = (torch.linalg.eigh(m.double())[1].flip(1).float() for m in self.moments)

    def observe(self, gradient: Tensor, decay: float) -> None:
        self.moments[0].addmm_(gradient, gradient.T, beta=decay, alpha=1 - decay)
        self.moments[1].addmm_(gradient.T, gradient, beta=decay, alpha=1 - decay)

    def into(self, matrix: Tensor) -> Tensor:
        rotated: Tensor = self.left.T @ matrix @ self.right
        return rotated

    def back(self, matrix: Tensor) -> Tensor:
        rotated: Tensor = self.left @ matrix @ self.right.T
        return rotated

    def refresh(self, mean: Tensor, square: Tensor) -> None:
        """Take one step of orthogonal iteration, and carry Adam's moments into the new bases."""
        plain, bases = self.back(mean), []
        for axis, basis in enumerate((self.left, self.right)):
            moved = self.moments[axis] @ basis
            order = (basis * moved).sum(0).argsort(descending=True)
            square.copy_(square.index_select(axis, order))
            bases.append(torch.linalg.qr(moved[:, order].double())[0].float())
        self.left, self.right = bases
        mean.copy_(self.into(plain))


class Soap:
    """Trains its own copy of some tensors. They are views of one buffer, so Adam's part is a few kernels."""

    def __init__(self, start: Sequence[Tensor], weight_decay: float, *, rotate: bool) -> None:
        self._shapes = [each.shape for each in start]
        self._flat = torch.cat([each.flatten() for each in start])
        self.parameters = [view.detach().requires_grad_() for view in self._views(self._flat)]
        self._mean, self._square = torch.zeros_like(self._flat), torch.zeros_like(self._flat)
        self._rotated = [index for index, each in enumerate(start) if rotate and each.ndim == 2]
        self._betas = (0.95, 0.95) if rotate else (0.9, 0.999)
        self._bases: dict[int, _Bases] = {}
        self._weight_decay, self._steps = weight_decay, 0

    def _views(self, flat: Tensor) -> list[Tensor]:
        pieces = torch.split(flat, [shape.numel() for shape in self._shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        first, second = self._betas
        self._bases = self._bases or {index: _Bases(gradients[index]) for index in self._rotated}
        self._steps += 1
        turned = list(gradients)
        for index, bases in self._bases.items():
            turned[index] = bases.into(gradients[index])
            bases.observe(gradients[index], second)
        gradient = torch.cat([each.flatten() for each in turned])
        self._mean.lerp_(gradient, 1 - first)
        self._square.lerp_(gradient.square(), 1 - second)
        move = self._mean / ((self._square / (1 - second**self._steps)).sqrt() + _EPSILON)
        moves = self._views(move)
        for index, bases in self._bases.items():
            moves[index].copy_(bases.back(moves[index]))
        self._flat.mul_(1 - rate * self._weight_decay).sub_(move, alpha=rate / (1 - first**self._steps))
        if self._steps % _REFRESH_EVERY == 0:
            means, squares = self._views(self._mean), self._views(self._square)
            for index, bases in self._bases.items():
                bases.refresh(means[index], squares[index])
