"""Distributions of token counts."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from hwbed.core.errors import InputError
from hwbed.core.settings import Count, NonNegative, Positive, Settings, Sources, Whole

_LONGEST = 1_000_000_000


class Gamma(Settings):
    mean: Positive = Field(ge=1, le=_LONGEST)
    """The mean length."""
    shape: Positive = Field(ge=0.001)
    """1 is exponential. Above 1, a request grows likelier to end as it goes on."""


class Lognormal(Settings):
    mean: Positive = Field(ge=1, le=_LONGEST)
    """The mean length, not the mean of its logarithm."""
    sigma: NonNegative = Field(le=10)
    """The standard deviation of the logarithm."""


class Lengths(Settings):
    """A number, or one distribution. Drawn lengths are rounded, and at least 1."""

    shorthand: ClassVar[str] = "fixed"

    fixed: Whole | None = Field(default=None, le=_LONGEST)
    """The same length every time."""
    uniform: tuple[Count, ...] | None = None
    """[least, most], both included."""
    geometric: Positive | None = Field(default=None, ge=1, le=_LONGEST)
    """The mean of a length that is as likely to end at every token."""
    gamma: Gamma | None = None
    lognormal: Lognormal | None = None

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        if isinstance(data.get("fixed"), list):
            raise InputError(
                "expected a number or a distribution. For a range, write {uniform: [least, most]}."
            )
        return data

    @model_validator(mode="after")
    def _one_distribution(self) -> Self:
        if sum(value is not None for value in vars(self).values()) != 1:
            raise InputError(f"give a number, or exactly one of: {', '.join(type(self).model_fields)}.")
        if self.uniform is not None and (len(self.uniform) != 2 or self.uniform[0] > self.uniform[1]):
            raise InputError(f"expected [least, most]; got {list(self.uniform)}.", key=("uniform",))
        return self

    def sample(self, count: int, rng: np.random.Generator) -> NDArray[np.int32]:
        drawn: NDArray[np.int64] | NDArray[np.float64]
        if self.uniform is not None:
            drawn = rng.integers(self.uniform[0], self.uniform[1] + 1, count)
        elif self.geometric is not None:
            drawn = rng.geometric(1 / self.geometric, count)
        elif self.gamma is not None:
            drawn = rng.gamma(self.gamma.shape, self.gamma.mean / self.gamma.shape, count)
        elif self.lognormal is not None:
            sigma = self.lognormal.sigma
            drawn = rng.lognormal(np.log(self.lognormal.mean) - sigma**2 / 2, sigma, count)
        else:
            return np.full(count, self.fixed, np.int32)
        return whole_lengths(drawn)


def whole_lengths(lengths: NDArray[np.int64] | NDArray[np.float64]) -> NDArray[np.int32]:
    return np.asarray(np.clip(np.rint(lengths), 1, _LONGEST), np.int32)
