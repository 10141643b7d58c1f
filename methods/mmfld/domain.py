"""What the schemes need of a convex set, and the arithmetic that the sets share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwbed.core.errors import InputError

Normal = Callable[[Sequence[int]], Tensor]
"""Returns standard Gaussians of a shape."""

INSET = 1e-12
"""After each step, particles move this share of the way to the centre. Rounding would put some on a face."""
SUM_TOLERANCE = 1e-12


class Domain(ABC):
    """A convex set. Its methods take float64 particles of shape [N, *shape], on any device."""

    shape: tuple[int, ...]
    """The shape of one particle."""

    @abstractmethod
    def contains(self, particles: Tensor) -> Tensor:
        """Return [N]: whether each is strictly inside, as floating point has it. NaN is not."""

    @abstractmethod
    def margin(self, particles: Tensor) -> Tensor:
        """Return [N]: how far each is from the boundary, where it is 0."""

    @abstractmethod
    def _center(self, device: torch.device) -> Tensor: ...

    @abstractmethod
    def _uniform(self, count: int, normal: Normal) -> Tensor: ...

    @abstractmethod
    def _mirror(self, x: Tensor, normal: Normal) -> tuple[Tensor, Tensor]:
        """Return ∇φ(x), and Gaussian noise whose covariance is ∇²φ(x)."""

    @abstractmethod
    def _unmirror(self, y: Tensor) -> Tensor:
        """Return ∇φ*(y)."""

    @abstractmethod
    def _project(self, x: Tensor) -> Tensor:
        """Return the nearest points of the closed set."""

    @abstractmethod
    def _stable_step(self, x: Tensor, push: Tensor, heat: float, normal: Normal) -> Tensor:
        """Drift by `push`, which is −ηg, and diffuse by `heat`, which is λη.

        Each set's uniform law is the image of that on a sphere. The diffusion lifts x to the sphere, adds
        round Gaussian noise, and rescales. That keeps the uniform law at any step size.
        """

    def _inset(self, x: Tensor) -> Tensor:
        return torch.lerp(x, self._center(x.device), INSET)


def gaussians(generator: torch.Generator) -> Normal:
    """Draw in float32, which is three times as fast on a CPU. All arithmetic is in float64."""
    return lambda shape: torch.randn(
        tuple(shape), generator=generator, device=generator.device, dtype=torch.float32
    ).double()


def row_sums(x: Tensor) -> Tensor:
    """Return [N, 1]. On a CPU a product is many times faster than `sum` over short rows."""
    return x @ x.new_ones(x.shape[-1], 1)


def growth(exponent: Tensor) -> Tensor:
    """Return exp, continued along its tangent above 1.

    A term such as log x has the gradient 1/x, whose exponential would throw a particle across the set.
    """
    return exponent.clamp(max=1).exp_().mul_(exponent.clamp(min=1))


def finite_tensor(name: str, values: Any) -> Tensor:
    """Return a float64 copy of a tensor, an array, a table or lists."""
    try:
        if not isinstance(values, Tensor):
            values = torch.from_numpy(np.array(values, dtype=complex if np.iscomplexobj(values) else float))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers, in rows of one length: {error}") from error
    given: Tensor = values
    if given.is_complex():
        raise InputError(f"{name} must be real, not complex.")
    if not given.numel():
        raise InputError(f"{name} is empty.")
    if len(bad := (~given.isfinite()).nonzero()):
        place = f", first at index {bad[0].tolist()}" if given.ndim else ""
        raise InputError(f"{name} has NaN or an infinity{place}.")
    return given.detach().to(torch.float64, copy=True).contiguous()
