"""Where a fit starts, and the units of its steps, so that one learning rate suits data of any scale."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.pvi.model import Forecast, Model
from hwbed.methods.pvi.rows import Rows
from hwbed.methods.pvi.space import Space

_CANDIDATES = 16
_ROUNDS = 6
_SEARCHES = 30
_SMOOTHING_PAIRS = 8
_JUDGING_PAIRS = 32
_NUMBERS_AT_ONCE = 2**20
_MOST_LOST_NATS = 10  # How far the mode's ELBO may fall below what a Gaussian posterior would give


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
    offsets: Tensor | None = None
    """If given, the density is smoothed: its logarithm is averaged over these steps from each point."""

    def at(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log joint density [draws] and its gradients, in float64. Overflow gives −∞."""
        if self.offsets is None:
            return self._exactly_at(vectors)
        values, gradients = torch.zeros_like(vectors[:, 0]), torch.zeros_like(vectors)
        for offsets in torch.split(self.offsets, max(_NUMBERS_AT_ONCE // vectors.numel(), 1)):
            heights, slopes = self._exactly_at((offsets[:, None] + vectors).flatten(0, 1))
            values += heights.view(len(offsets), -1).sum(0)
            gradients += slopes.view(len(offsets), *vectors.shape).sum(0)
        return values / len(self.offsets), gradients / len(self.offsets)

    def _exactly_at(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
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

        def loss(step: Floats) -> tuple[float, Floats]:
            point = origin + factor @ origin.new_tensor(step)
            value, gradient = self.at(point[None])
            reached, *slope = torch.cat([value, -gradient[0] @ factor]).tolist()
            tried.append((reached, point))
            # A finite wall lets the line search back away from an overflow.
            drop = height - reached if np.isfinite(reached) else abs(height) + 1e3
            return drop, np.array(slope)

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


def _offsets(start: Start, pairs: int) -> Tensor:
    half = torch.randn(pairs, len(start.centre)).to(start.centre) @ start.factor.T
    return torch.cat([half, -half])


def _elbo(posterior: _Posterior, start: Start) -> float:
    """Return the ELBO of the start's Gaussian, up to a constant."""
    values, _ = posterior.at(start.centre + _offsets(start, _JUDGING_PAIRS))
    return float(values.mean() + start.factor.diag().log().sum())


def _in_the_bulk(posterior: _Posterior, centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """Return a centre and its curvature, by turns climbing the smoothed density and smoothing it anew.

    A mode can lie far from the posterior's mass. With more slopes than rows, it fits every row with no noise.
    """
    prior = spread.pow(-2).diag()
    start = _from_precision(centre, posterior.curvature(centre, spread) + prior)
    for _ in range(_ROUNDS):
        smoothed = replace(posterior, offsets=_offsets(start, _SMOOTHING_PAIRS))
        centre = smoothed.climb(centre, start.factor)
        hessian = smoothed.curvature(centre, spread)
        start = _from_precision(centre, hessian + prior)
    return centre, hessian


def find_start(model: Model, space: Space, rows: Rows, *, per_row: bool) -> Start:
    """Start at the posterior's mode, or in its bulk if that is elsewhere. A simulator starts at the priors.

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
    first = centre = candidates[values.argmax()]
    for _ in range(_ROUNDS):
        centre = posterior.climb(centre, start.factor)
        hessian = posterior.curvature(centre, spread)
        start = _from_precision(centre, hessian + prior)
        height, slope = posterior.at(centre[None])
        is_mode = bool((slope @ start.factor).abs().max() < 0.2)
        if is_mode:
            break
    at_mode = _elbo(posterior, start)
    if_gaussian = float(height + start.factor.diag().log().sum()) - space.size / 2
    is_wide = len(rows) < 2 * space.size
    if is_wide or not is_mode or at_mode < if_gaussian - _MOST_LOST_NATS:
        other, curvature = _in_the_bulk(posterior, first, spread)
        if _elbo(posterior, _from_precision(other, curvature + prior)) > at_mode:
            centre, hessian = other, curvature
    return _from_precision(centre, (hessian / len(rows) if per_row else hessian) + prior)
