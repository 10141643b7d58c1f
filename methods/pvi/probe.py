"""Tries a model on its data before any fitting, so that a fault is named and not silently broadcast."""

import itertools
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributions import Distribution

from hwbed.core.errors import InputError
from hwbed.methods.pvi.model import Forecast, Model, Theta, isolated, validating
from hwbed.methods.pvi.plan import SIMULATED
from hwbed.methods.pvi.rows import Rows, named
from hwbed.methods.pvi.space import Space

_FEWEST = 7


def _kind(model: Model) -> str:
    return "simulator" if model.likelihood is None else "likelihood"


def _given(forecast: Forecast) -> str:
    shapes = {f"theta[{name!r}]": value[:, None] for name, value in forecast.theta.items()}
    parts = (shapes | named(forecast.rows.x)).items()
    return f"It was given {', '.join(f'{name} as {list(value.shape)}' for name, value in parts)}."


@contextmanager
def blaming(forecast: Forecast) -> Iterator[None]:
    """Turn on torch's own checks, and turn any failure of the user's function into an InputError."""
    try:
        with validating(True):
            yield
    except InputError:
        raise
    except Exception as error:
        cause = textwrap.shorten(str(error).partition(", but found invalid values")[0].rstrip("."), 300)
        kind = _kind(forecast.model)
        message = f"the {kind} failed with {type(error).__name__}: {cause}. {_given(forecast)}"
        if "but found invalid values" in str(error):
            message += " Check y's values, and that each prior's support keeps its parameter valid."
        raise InputError(message) from error


def _require_shape(forecast: Forecast, draws: int) -> None:
    kind, rows, output = _kind(forecast.model), forecast.rows, forecast.output
    if not isinstance(output, Tensor if kind == "simulator" else Distribution):
        wanted = "tensor" if kind == "simulator" else "distribution"
        raise InputError(f"the {kind} must return a torch {wanted}; got {type(output).__name__}.")
    shape = [*output.shape] if isinstance(output, Tensor) else [*output.batch_shape, *output.event_shape]
    expected = [draws, 1 if rows.x is None else len(rows), *rows.y.shape[1:]]
    if shape != expected:
        remedy = " Pass whatever differs by row as x." if rows.x is None else ""
        raise InputError(
            f"the {kind} must have the shape [draws, rows, *one outcome's], here {expected}; got {shape}. "
            f"{_given(forecast)} One outcome in y has the shape {expected[2:]}.{remedy}"
        )
    if isinstance(output, Distribution) and len(output.batch_shape) < 2:
        raise InputError(
            f"the likelihood's batch shape must start with {expected[:2]}; got {list(output.batch_shape)}. "
            "Rows are scored one by one, so they cannot form one event."
        )


def _require_independent(forecast: Forecast) -> None:
    first = {name: value[:1] for name, value in forecast.theta.items()}
    if forecast.model.likelihood is not None:
        alone = Forecast(forecast.model, first, forecast.rows[-3:]).log_likelihood
        together = forecast.log_likelihood[:1, -3:]
        if alone.shape != together.shape or not alone.allclose(together, 1e-3, 1e-4, equal_nan=True):
            raise InputError(
                "a row's likelihood changes with the other rows or draws. Look for randomness, a bare "
                "squeeze(), or a mean, sum or softmax over the first two axes. Standardise x beforehand."
            )
        return
    copies = {name: value.expand_as(forecast.theta[name]) for name, value in first.items()}
    once, again = (Forecast(forecast.model, copies, forecast.rows).simulations for _ in range(2))
    if ((once == once[0]).all(0) & (again == again[0]).all(0) & (once[0] != again[0])).all():
        raise InputError(
            "the simulator gives every draw the same noise. Make noise of the result's whole shape, as "
            "torch.randn_like(mean) does."
        )


def require_scorable(forecast: Forecast, score: str | None, *, fitting: bool) -> None:
    if forecast.model.likelihood is None:
        if score not in SIMULATED:
            need = f"the {score} score" if score else "ordinary VI or the posterior regulariser"
            raise InputError(f"{need} needs a likelihood. A simulator takes the crps or interval score.")
        return
    output = forecast.output
    kind = type(output).__name__
    if score in SIMULATED and fitting and not output.has_rsample:
        raise InputError(f"the {score} score needs differentiable samples, and {kind} has none. Use 'log'.")
    if score == "quadratic":
        try:
            output.enumerate_support(expand=False)
            listed = len(output.batch_shape) == 2
        except NotImplementedError:
            listed = False
        if not listed:
            raise InputError(
                "the quadratic score needs one outcome a row, from the same few values in every row, as "
                f"Bernoulli and Categorical give. This {kind} does not. Use 'log'."
            )


def _require_gradients(model: Model, theta: Theta, rows: Rows, draws: int) -> None:
    """Also refuses NaN, and outcomes that the likelihood cannot have, in any row."""
    leaves = {name: value.detach().requires_grad_() for name, value in theta.items()}
    dead, start = set(leaves), 0
    for chunk in rows.chunks(draws):
        forecast = Forecast(model, leaves, chunk)
        with blaming(forecast):
            values = forecast.simulations if model.likelihood is None else forecast.log_likelihood
        if len(bad := (values.isnan() | (values.isinf() & (model.likelihood is None))).nonzero()):
            raise InputError(
                f"the {_kind(model)} gives NaN or an infinity in row {start + int(bad[0, 1])}, near the "
                "centre of the priors. Give each parameter a prior whose support keeps it valid."
            )
        start += len(chunk)
        if values.requires_grad:
            weights = torch.randn_like(values)  # A plain sum could be constant, as a softmax's is.
            found = torch.autograd.grad(values, list(leaves.values()), weights, allow_unused=True)
            for name, gradient in zip(leaves, found, strict=True):
                if gradient is not None and (model.likelihood is not None or gradient.any()):
                    dead.discard(name)
    if dead:
        raise InputError(
            f"the {_kind(model)} has no gradient in {', '.join(map(repr, sorted(dead)))}. Use each "
            "parameter, through torch alone: rsample() and not sample(), and no rounding or detach()."
        )


def probe(model: Model, rows: Rows, scores: list[str | None]) -> None:
    """Refuse a model that cannot be fitted to these rows by each score. None stands for the ELBO."""
    if not isinstance(model, Model):
        raise InputError(f"the model must be a pvi.Model; got {type(model).__name__}.")
    with isolated(0, rows.y.device), torch.enable_grad():
        space = Space(model.priors, rows.y)
        centre, spread = space.prior_box()
        # The counts of draws and rows match no other axis, so that a wrong broadcast cannot pass by luck.
        taken = {size for each in (rows.y, *named(rows.x).values()) for size in each.shape}
        taken |= {size for each in space.parameters for size in each.shape}
        draws, count = itertools.islice((n for n in itertools.count(_FEWEST) if n not in taken), 2)
        theta = space.constrain(centre + spread.clamp(max=1) / 2 * torch.randn(draws, space.size).to(centre))
        forecast = Forecast(model, theta, rows[torch.arange(count) * len(rows) // count])
        with blaming(forecast):
            _require_shape(forecast, draws)
            for score in scores:
                require_scorable(forecast, score, fitting=True)
            _require_independent(forecast)
        _require_gradients(model, theta, rows, draws)
