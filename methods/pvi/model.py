"""The user's model, and what it forecasts for some rows under some draws of its parameters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.methods.pvi.rows import Rows

Theta = dict[str, Tensor]


@dataclass(frozen=True)
class Model:
    """Named parameters, and either a likelihood or a simulator.

    A prior gives its parameter's shape and constraint: `HalfNormal(1.0).expand([3])` is three positive
    numbers. Both functions take `(theta, x)`. Each parameter in `theta` is [draws, 1, *its shape], so it
    broadcasts against inputs that are [rows, ...]. The result is [draws, rows, *the shape of one outcome].
    With no inputs, `x` is None and the result has one row.
    """

    priors: Mapping[str, Distribution]
    _: KW_ONLY
    likelihood: Callable[[Theta, Any], Distribution] | None = None
    """Returns the outcomes' distribution."""
    simulator: Callable[[Theta, Any], Tensor] | None = None
    """Returns outcomes, differentiable in `theta`. Its noise comes from torch, anew for each draw."""

    def __post_init__(self) -> None:
        if not isinstance(self.priors, Mapping) or not self.priors:
            raise InputError("priors must map each parameter's name to a torch distribution.")
        for name, prior in self.priors.items():
            if not isinstance(prior, Distribution):
                raise InputError(f"the prior of '{name}' must be a torch distribution; got {prior!r}.")
        given = [each for each in (self.likelihood, self.simulator) if each is not None]
        if len(given) != 1 or not callable(given[0]):
            raise InputError("give either a likelihood or a simulator, as a function of (theta, x).")


@dataclass(frozen=True)
class Forecast:
    """Each part is computed at most once."""

    model: Model
    theta: Theta
    rows: Rows

    @cached_property
    def output(self) -> Any:
        function = self.model.likelihood or self.model.simulator
        assert function is not None
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.rows.y.dtype)  # Or arithmetic on whole-number inputs would be float32.
        try:
            return function({name: value[:, None] for name, value in self.theta.items()}, self.rows.x)
        finally:
            torch.set_default_dtype(before)

    @cached_property
    def log_likelihood(self) -> Tensor:
        """[draws, rows]"""
        values: Tensor = self.output.log_prob(self.rows.y)
        return values.flatten(2).sum(2) if values.ndim > 2 else values

    @cached_property
    def simulations(self) -> Tensor:
        """[draws, rows or 1, *outcome]"""
        found = self.output
        if self.model.likelihood is not None:
            found = found.rsample() if found.has_rsample else found.sample()
        simulated: Tensor = found.to(self.rows.y.dtype)
        return simulated


@contextmanager
def validating(on: bool) -> Iterator[None]:
    """Torch's checks of a distribution's arguments are slow, and would end a fit at one overflow."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(on)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


@contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's streams, since its distributions take no generator, and restore them afterwards."""
    require_count("seed", seed, least=0)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), validating(False):
        torch.default_generator.manual_seed(int(seed))
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(int(seed))
        yield
