"""Where a fit starts, and the units of its steps, so that one learning rate suits data of any scale."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from hwbed.core.errors import InputError
from hwbed.methods.pvi.model import Forecast, Model
from hwbed.methods.pvi.rows import Rows
from hwbed.methods.pvi.space import Space

_CANDIDATES = 16
_ROUNDS = 6
_SEARCHES = 30


@dataclass(frozen=True)
class Start:
    centre: Tensor
    factor: Tensor
    """A lower-triangular root of the covariance that is one unit."""
    widths: Tensor
    """One unit of each coordinate, when the others are held fixed."""


@dataclass(frozen=True)
class _Posterior:
    model: Model
    space: Space
    rows: Rows

    def at(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log joint density [draws] and its gradients, in float64. Overflow gives −∞."""
        free = vectors.to(self.rows.y).detach().requires_grad_()
        values, gradients = torch.zeros_like(vectors[:, 0]), torch.zeros_like(vectors)
        for index, chunk in enumerate(self.rows.chunks(len(free))):
            theta = self.space.constrain(free)
            part = Forecast(self.model, theta, chunk).log_likelihood.sum(1, dtype=torch.float64)
            part = part if index else part + self.space.log_prior(free, theta)
            values += part.detach()
            gradients += torch.autograd.grad(part.sum(), free)[0]
        finite = values.isfinite() & gradients.isfinite().all(1)
        return values.where(finite, -torch.inf), gradients.where(finite[:, None], 0)

    def climb(self, origin: Tensor, factor: Tensor) -> Tensor:
        """Return the best point tried: at a kink the line search fails, and would return the origin."""
        tried = [(float(self.at(origin[None])[0]), origin)]
        height = tried[0][0]

        def loss(step: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            point = origin + factor @ origin.new_tensor(step)
            value, gradient = self.at(point[None])
            tried.append((float(value), point))
            # A finite wall lets the line search back away from an overflow.
            drop = height - float(value) if value.isfinite() else abs(height) + 1e3
            return drop, (-gradient[0] @ factor).cpu().numpy()

        minimize(loss, np.zeros(len(origin)), jac=True, method="L-BFGS-B", tol=1e-5, options={"maxfun": 100})
        return max(tried, key=lambda each: each[0])[1]

    def curvature(self, point: Tensor, widest: Tensor) -> Tensor:
        """Difference the gradient over steps that cost about half a nat, so that a kink has one too."""
        steps = widest
        for _ in range(_SEARCHES):
            values, gradients = self.at(torch.cat([point + steps.diag(), point - steps.diag(), point[None]]))
            drops = (values[-1] - values[:-1].view(2, -1).mean(0)).abs()
            if ((drops < 2) & ((drops > 0.1) | (steps == widest))).all():
                break
            steps = (steps * (0.5 / drops).sqrt().clamp(0.03, 3)).minimum(widest)
        above, below = gradients[:-1].chunk(2)
        scaled = (below - above) * steps / 2
        sizes, axes = torch.linalg.eigh((scaled + scaled.T) / 2)
        hessian: Tensor = (axes * sizes.abs().clamp(min=1e-9)) @ axes.T / steps.outer(steps)
        return hessian


def _from_precision(centre: Tensor, precision: Tensor) -> Start:
    widths = precision.diag().rsqrt()
    # The Cholesky factor of the inverse, without forming the inverse.
    upper = torch.linalg.cholesky((precision * widths.outer(widths)).flip(0, 1)).flip(0, 1)
    return Start(centre, widths[:, None] * torch.linalg.inv(upper).T.tril(), widths)


def find_start(model: Model, space: Space, rows: Rows, *, per_row: bool) -> Start:
    """Start at the posterior's mode, or for a simulator at the priors.

    One unit is the Laplace approximation's spread. With `per_row` it is that of a single row's
    information, the spread at which a prediction changes.
    """
    centre, spread = (each.double() for each in space.prior_box())
    start = Start(centre, spread.diag(), spread)
    if model.likelihood is None:
        return start
    posterior, prior = _Posterior(model, space, rows), spread.pow(-2).diag()
    reaches = torch.logspace(-2, 0, _CANDIDATES).to(centre)[:, None]
    candidates = centre + spread * reaches * torch.randn(_CANDIDATES, space.size).to(centre)
    values, _ = posterior.at(candidates)
    if not values.isfinite().any():
        raise InputError(
            "the likelihood or its gradient is NaN or infinite wherever we tried within the priors. Check "
            "that every outcome is possible, and that the priors suit the data's scale."
        )
    centre = candidates[values.argmax()]
    for _ in range(_ROUNDS):
        centre = posterior.climb(centre, start.factor)
        hessian = posterior.curvature(centre, spread)
        start = _from_precision(centre, hessian + prior)
        if (posterior.at(centre[None])[1] @ start.factor).abs().max() < 0.2:
            break
    return _from_precision(centre, hessian / len(rows) + prior) if per_row else start
