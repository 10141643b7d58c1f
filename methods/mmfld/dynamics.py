"""Runs a cloud of particles towards the minimiser of F(μ) + λ∫μ log μ."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError, require_choice
from hwbed.core.study import unwatched
from hwbed.methods.mmfld.domain import Domain, finite_tensor, gaussians
from hwbed.methods.mmfld.names import NEAR, SCHEMES, TRAPPED_SHARE
from hwbed.methods.mmfld.schemes import Functional, advance, evaluate
from hwbed.methods.mmfld.step_size import StepSizer

_PINNED = 1e-9
_JUDGED_STEPS = 20
_STEPS_AT_ONE_SIZE = 10
_MOST_REVERSED = 0.4  # On a quadratic, the variance is then half again too large.
_START_TOLERANCE = 1e-6  # It admits float32's rounding.


@dataclass(frozen=True, eq=False)
class Run:
    """What `minimize` returns: the last particles, and a trace of the steps."""

    particles: Tensor
    """The last particles, in float64. Pass them to `minimize` to go on."""
    trace: pd.DataFrame
    """A row for each traced step: `step`, `time`, `value` (F, without the entropy), `least_margin`, the
    shares `near_boundary` (a margin under 0.001) and `on_boundary` (under 1e-9), and what `observe` gave."""
    step_size: float = math.nan
    """The size of the last step."""


class RunStopped(InputError):
    """A run could not go on. `run` ends at the last particles whose value and gradient were finite."""

    run: Run


class StepWarning(UserWarning):
    """The particles' law is wrong: the Euler step has trapped some on the boundary, or steps overshoot."""


def _start(domain: Domain, particles: Any, generator: torch.Generator) -> Tensor:
    if not isinstance(particles, Tensor) and not hasattr(particles, "__len__"):
        require_count("particles", particles)
        return domain._inset(domain._uniform(int(particles), gaussians(generator))).contiguous()
    x = finite_tensor("particles", particles).to(generator.device)
    if x.shape[1:] != domain.shape:
        wanted = ", ".join(map(str, domain.shape))
        raise InputError(f"particles on {domain} must have the shape [N, {wanted}]; got {list(x.shape)}.")
    if (doubtful := ~domain.contains(x)).any():
        nearest = domain._project(x[doubtful])
        errors = (nearest - x[doubtful]).abs().flatten(1).amax(1)
        sizes = torch.maximum(nearest.abs(), (nearest - domain._center(x.device)).abs()).flatten(1).amax(1)
        if (far := ~(errors <= _START_TOLERANCE * sizes)).any():
            index = int(doubtful.nonzero()[far][0])
            raise InputError(f"particle {index} is outside {domain}, by {float(errors[far][0]):.3g}.")
        x[doubtful] = domain._inset(nearest)
    return x


def _observed(found: Mapping[str, Any], row: Mapping[str, float]) -> dict[str, float]:
    if taken := [name for name in found if name in row]:
        raise InputError(f"observe returns '{taken[0]}', which the trace already has. Rename it.")
    return {name: float(each) for name, each in found.items()}


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    cause = f"{type(error).__name__}: {str(error).rstrip('.')}."
    if any(word in str(error) for word in ("dtype", "scalar type", "device")):
        cause += " Particles are float64: convert your tensors with .to(particles)."
    return cause


def minimize(
    functional: Functional,
    domain: Domain,
    particles: int | Tensor | ArrayLike,
    *,
    temperature: float,
    step_size: float | None = None,
    steps: int,
    generator: torch.Generator,
    scheme: str = "stable",
    trace_every: int = 10,
    observe: Callable[[Tensor], Mapping[str, Any]] | None = None,
    progress: Callable[[float], None] = unwatched,
) -> Run:
    """Minimise F(μ) + `temperature` · ∫μ log μ over distributions on `domain`.

    `functional` takes float64 particles [N, *domain.shape], and returns F of their empirical distribution
    as a torch scalar. `particles` is a number to draw uniformly, or the ones to start from; those on the
    boundary, or off it by rounding, are moved just inside. The run is on the generator's device.

    By default the step size is found anew every ten steps, so that the drift changes by about a tenth over
    a step. A `step_size` that you give is kept throughout.

    `scheme` is "stable" (ours), "euler" (the paper's) or "projected" (its baseline). `observe` takes the
    particles at each traced step, and returns numbers by name. `progress` takes the share that is done.

    Every step checks that all particles are strictly inside. A fault after the start raises `RunStopped`,
    which holds the run so far.
    """
    if not callable(functional):
        raise InputError(f"the functional must be a function of the particles; got {functional!r}.")
    if not isinstance(domain, Domain):
        raise InputError(f"domain must be a Simplex, Ball, Box or Spectraplex; got {domain!r}.")
    if not isinstance(generator, torch.Generator):
        raise InputError(f"generator must be as torch.Generator().manual_seed(0); got {generator!r}.")
    require_choice("scheme", scheme, SCHEMES)
    require_number("temperature", temperature, zero=True)
    if step_size is not None:
        require_number("step_size", step_size)
    require_count("steps", steps, least=0)
    require_count("trace_every", trace_every)

    def row(step: int, x: Tensor, value: float) -> dict[str, float]:
        margin = domain.margin(x)
        least, near, pinned = torch.stack(
            [margin.min(), (margin < NEAR).sum(), (margin < _PINNED).sum()]
        ).tolist()
        return {
            "step": step,
            "time": time if step_size is None else step * step_size,
            "value": value,
            "least_margin": least,
            "near_boundary": near / len(x),
            "on_boundary": pinned / len(x),
        }

    x, normal = _start(domain, particles, generator), gaussians(generator)
    try:
        value, gradient = evaluate(functional, x)
    except Exception as error:
        raise InputError(f"at the first particles, {_cause(error)}") from error
    rows, step, reversals = [], 0, x.new_zeros(())
    sizer = StepSizer(functional, domain, scheme, temperature, normal)
    size, time = step_size or math.nan, 0.0
    try:
        while True:
            if step % trace_every == 0 or step == steps:
                rows.append(row(step, x, value))
                if observe:
                    rows[-1] |= _observed(observe(x.clone()), rows[-1])
                progress(step / max(steps, 1))
            if step == steps:
                break
            if step_size is None and step % _STEPS_AT_ONE_SIZE == 0:
                size = sizer.next_size(x, gradient, size if step else None)
            before, heat = gradient, temperature * size
            moved, value, gradient = advance(functional, domain, scheme, x, gradient, size, heat, normal)
            if 0 < steps - _JUDGED_STEPS <= step:
                reversals += ((before * gradient).flatten(1).sum(1) < 0).sum()
            x, step, time = moved, step + 1, time + size
    except Exception as error:
        if not rows or rows[-1]["step"] != step:
            rows.append(row(step, x, value))
        stopped = RunStopped(f"after {step:,} steps, {_cause(error)} This error's `run` has those steps.")
        stopped.run = Run(x, pd.DataFrame(rows), size)
        raise stopped from error
    reversed_share = float(reversals) / len(x) / _JUDGED_STEPS
    if scheme == "euler" and temperature and (trapped := rows[-1]["on_boundary"]) > TRAPPED_SHARE:
        message = f"The Euler step has trapped {trapped:.1%} of the particles on the boundary of {domain}"
        warnings.warn(f"{message}, so their law is wrong. Use scheme='stable'.", StepWarning, stacklevel=2)
    elif temperature and reversed_share > _MOST_REVERSED:
        message = f"The gradient reverses at {reversed_share:.0%} of the last steps, so they overshoot"
        advice = f"Give a step_size below {size:.2g}" + ("." if step_size is None else ", or leave it out.")
        warnings.warn(f"{message} and the particles' law is wrong. {advice}", StepWarning, stacklevel=2)
    return Run(x, pd.DataFrame(rows), size)
