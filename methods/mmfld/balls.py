"""The ball, with the mirror map φ = −log(1 − ‖u‖²), and the box, a product of one-dimensional balls.

u is a particle in units of the radius, from the centre.
"""

import math
from abc import abstractmethod

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError
from hwbed.methods.mmfld.domain import INSET, Domain, Normal, finite_tensor, growth, row_sums

_FLOAT = torch.finfo(torch.float64)
_COARSEST_INSET = 1e-6


class _Balls(Domain):
    def __init__(self, center: Tensor, radius: Tensor) -> None:
        self.shape = tuple(center.shape)
        self._frames = {center.device: (center, radius)}
        # Far from the origin, floating point's grid is coarser than the usual inset.
        self._inset_share = max(INSET, 8 * _FLOAT.eps * float(self._sum((center / radius) ** 2).max()) ** 0.5)
        if not self._inset_share < _COARSEST_INSET:
            raise InputError("the domain is too small for float64 so far from 0. Shift your coordinates.")

    @abstractmethod
    def _sum(self, values: Tensor) -> Tensor:
        """Sum over the coordinates of each ball."""

    def _frame(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._frames:
            center, radius = next(iter(self._frames.values()))
            self._frames[device] = center.to(device), radius.to(device)
        return self._frames[device]

    def _unit(self, x: Tensor) -> Tensor:
        center, radius = self._frame(x.device)
        return (x - center) / radius

    def _placed(self, u: Tensor) -> Tensor:
        center, radius = self._frame(u.device)
        return torch.addcmul(center, radius, u)

    def _rescaled(self, u: Tensor, rest: Tensor) -> Tensor:
        """Put on the sphere a point whose two hidden coordinates have the squared norm `rest`."""
        return self._placed(u / (self._sum(u * u) + rest).sqrt_())

    def contains(self, particles: Tensor) -> Tensor:
        return self.margin(particles) > 0

    def margin(self, particles: Tensor) -> Tensor:
        return 1 - self._sum(self._unit(particles).square_()).amax(1).sqrt()

    def _center(self, device: torch.device) -> Tensor:
        return self._frame(device)[0]

    def _inset(self, x: Tensor) -> Tensor:
        return torch.lerp(x, self._center(x.device), self._inset_share)

    def _uniform(self, count: int, normal: Normal) -> Tensor:
        u = normal((count, *self.shape))
        return self._rescaled(u, normal((2, *self._sum(u).shape)).square().sum(0))

    def _mirror(self, x: Tensor, normal: Normal) -> tuple[Tensor, Tensor]:
        """In u, with c = 1 − ‖u‖², the gradient is y = 2u/c and the Hessian is 2I/c + yyᵀ."""
        u, radius = self._unit(x), self._frame(x.device)[1]
        steepness = 2 / (1 - self._sum(u * u))
        y = steepness * u
        noise = steepness.sqrt() * normal(u.shape) + y * normal(steepness.shape)
        return y / radius, noise / radius

    def _unmirror(self, y: Tensor) -> Tensor:
        y = y * self._frame(y.device)[1]
        return self._placed(y / (1 + (1 + self._sum(y * y)).sqrt()))

    def _project(self, x: Tensor) -> Tensor:
        u = self._unit(x)
        return self._placed(u / self._sum(u * u).sqrt().clamp(min=1))

    def _stable_step(self, x: Tensor, push: Tensor, heat: float, normal: Normal) -> Tensor:
        """u is a unit vector with two coordinates dropped. It moves by (I − uuᵀ)/2 times the force.

        That equals the inverse Hessian at the centre, and falls more slowly towards the boundary.
        """
        u, push = self._unit(x), push * self._frame(x.device)[1]
        strength = self._sum(push * push).sqrt()
        direction = push / strength.clamp(min=_FLOAT.tiny)
        along = self._sum(u * direction)
        # Along the force, u is a point of a two-coordinate simplex. The cross-section scales to fit.
        ahead, behind = (1 + along) / 2, (1 - along) / 2
        gain, loss = growth(strength * behind), growth(-strength * ahead)
        total = ahead * gain + behind * loss
        across = (gain * loss).sqrt() / total
        u = across * u + ((ahead * gain - behind * loss) / total - across * along) * direction
        hidden = (1 - self._sum(u * u)).clamp(min=0).sqrt()
        spread = math.sqrt(heat)
        rest = hidden.add_(normal(hidden.shape), alpha=spread).square_() + heat * normal(hidden.shape) ** 2
        return self._rescaled(u.add_(normal(u.shape), alpha=spread), rest)


class Ball(_Balls):
    """Vectors within `radius` of `center`. The margin is the distance to the sphere, over the radius."""

    def __init__(self, dimension: int, *, radius: float = 1.0, center: ArrayLike = 0.0) -> None:
        require_count("dimension", dimension)
        require_number("radius", radius)
        middle = finite_tensor("center", center).cpu()
        if middle.shape not in ((), (dimension,)):
            raise InputError(f"center must be one number or {dimension}; got the shape {list(middle.shape)}.")
        self._radius = float(radius)
        super().__init__(middle.expand(dimension), torch.tensor(self._radius, dtype=torch.float64))

    def __repr__(self) -> str:
        return f"Ball({self.shape[0]}, radius={self._radius:g})"

    def _sum(self, values: Tensor) -> Tensor:
        return row_sums(values)


class Box(_Balls):
    """Vectors between `lower` and `upper`. Either may be one number for all coordinates.

    The margin is the least distance to a face, over half of that coordinate's range.
    """

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        low, high = finite_tensor("lower", lower).cpu(), finite_tensor("upper", upper).cpu()
        if max(low.ndim, high.ndim) > 1 or (low.ndim == high.ndim and low.shape != high.shape):
            shapes = f"{list(low.shape)} and {list(high.shape)}"
            raise InputError(f"lower and upper must be lists of one length; got the shapes {shapes}.")
        low, high = (each.expand((low + high).numel()) for each in (low, high))
        if len(bad := (low >= high).nonzero()):
            raise InputError(f"lower must be below upper, and is not in coordinate {int(bad[0])}.")
        self._bounds = low.tolist(), high.tolist()
        super().__init__(low / 2 + high / 2, high / 2 - low / 2)

    def __repr__(self) -> str:
        return f"Box({self._bounds[0]}, {self._bounds[1]})"

    def _sum(self, values: Tensor) -> Tensor:
        return values
