"""One step of each scheme, and the gradient that drives it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hwbed.core.errors import InputError
from hwbed.methods.mmfld.domain import Domain, Normal

Functional = Callable[[Tensor], Tensor]


def _differentiated(functional: Functional, particles: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return F and its gradient's squared norm, which are still on the device, and the gradient."""
    with torch.enable_grad():
        leaf = particles.detach().requires_grad_()
        value = functional(leaf)
        if not isinstance(value, Tensor):
            kind = type(value).__name__
            raise InputError(f"the functional must return a torch scalar; got a {kind}, with no gradient.")
        if value.numel() != 1:
            raise InputError(
                f"the functional must return one number for the whole cloud; got the shape "
                f"{list(value.shape)}. Take the mean over particles."
            )
        gradient = torch.autograd.grad(value, leaf, allow_unused=True)[0] if value.requires_grad else None
    if gradient is None:
        raise InputError(
            "the functional has no gradient in the particles. Compute it from them with torch, "
            "without .detach(), .item(), numpy or inference mode."
        )
    gradient = gradient.contiguous()
    flat = gradient.flatten()
    return [value.detach().reshape(()).to(flat), flat @ flat], gradient


def _require_finite(number: float, size: float) -> None:
    if not math.isfinite(number):
        raise InputError(f"the functional is {number}. It must be finite everywhere inside the domain.")
    if not math.isfinite(size):
        raise InputError("the functional's gradient is NaN or overflows. Look for a root or a division at 0.")


def evaluate(functional: Functional, particles: Tensor) -> tuple[float, Tensor]:
    """Return F and its gradient in the particles. N times that is the first variation's gradient."""
    figures, gradient = _differentiated(functional, particles)
    number, size = torch.stack(figures).tolist()
    _require_finite(number, size)
    return number, gradient


def _moved(
    domain: Domain, scheme: str, x: Tensor, gradient: Tensor, step_size: float, heat: float, normal: Normal
) -> Tensor:
    push = gradient * (-step_size * len(x))
    if scheme == "stable":
        moved = domain._stable_step(x, push, heat, normal)
    elif scheme == "euler":
        y, noise = domain._mirror(x, normal)
        moved = domain._unmirror(push.add_(y).add_(noise, alpha=math.sqrt(2 * heat)))
    else:
        moved = domain._project(push.add_(x).add_(normal(x.shape), alpha=math.sqrt(2 * heat)))
    return domain._inset(moved).contiguous()


def _require_inside(lost: float, x: Tensor, domain: Domain) -> None:
    if lost:
        raise InputError(f"{lost:,.0f} of {len(x):,} particles would leave {domain}. Lower step_size.")


def move(
    domain: Domain, scheme: str, x: Tensor, gradient: Tensor, step_size: float, heat: float, normal: Normal
) -> Tensor:
    """Return the next particles, checked to be strictly inside. `heat` is λη."""
    moved = _moved(domain, scheme, x, gradient, step_size, heat, normal)
    _require_inside(int((~domain.contains(moved)).sum()), x, domain)
    return moved


def advance(
    functional: Functional,
    domain: Domain,
    scheme: str,
    x: Tensor,
    gradient: Tensor,
    step_size: float,
    heat: float,
    normal: Normal,
) -> tuple[Tensor, float, Tensor]:
    """`move`, then `evaluate`, with one wait for the GPU. The functional never sees particles outside."""
    moved = _moved(domain, scheme, x, gradient, step_size, heat, normal)
    outside = (~domain.contains(moved)).sum()
    figures, gradient = _differentiated(functional, torch.where(outside == 0, moved, x))
    lost, number, size = torch.stack([outside.to(gradient), *figures]).tolist()
    _require_inside(lost, x, domain)
    _require_finite(number, size)
    return moved, number, gradient
