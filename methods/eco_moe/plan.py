"""What a run is asked to do. The library and the scenarios share these settings."""

from typing import Annotated, Self, TypeVar

from pydantic import Field, model_validator

from hwbed.core.errors import InputError
from hwbed.core.settings import Count, NonNegative, OpenShare, Positive, Settings, Whole

CONTROLLERS = ("mixture", "single", "one-expert", "per-robot")
_Plan = TypeVar("_Plan", bound=Settings)


def or_default(name: str, given: _Plan | None, kind: type[_Plan]) -> _Plan:
    if not isinstance(given, kind | None):
        raise InputError(f"{name} must be an eco_moe.{kind.__name__}; got {given!r}.")
    return given or kind()


class Task(Settings):
    """Walk along +x, for as long as an episode lasts."""

    bump_height_m: NonNegative = 0.0
    """The tallest of the logs that lie across the way. With 0, the ground is flat."""
    steps: Annotated[Count, Field(ge=2)] = 40
    """Control steps in an episode."""
    step_s: Positive = 0.1
    """The time between actions. It must be a whole number of the body's own time steps."""
    clock_s: Positive = 0.6
    """The period of the sine and cosine that the controller sees."""
    max_tilt_degrees: Annotated[Positive, Field(le=180)] = 60.0
    """A robot that tips further has fallen, and its episode ends. 180 lets robots roll."""
    max_speed_m_s: Positive = 20.0
    """A faster centre of mass counts as an unstable simulation."""


class Search(Settings):
    """CMA-ES over latents, from mean 0 and step size 1, which it never exceeds, within ±6."""

    generations: Count = 10
    """How many generations to run."""
    population: Annotated[Count, Field(ge=4)] = 12
    """New designs in each generation."""
    elites: Whole = 2
    """The last generation's best, which also train the controller. CMA-ES does not see them again."""
    rounds: Count = 6
    """Times in a generation that every robot walks and PPO learns. The later half gives the fitness."""
    episodes: Count = 1
    """A robot's episodes in each round."""
    trials: Count = 2
    """A robot's episodes when a generation is judged on fresh seeds. The champion gets 8 times as many."""

    @model_validator(mode="after")
    def _has_its_elites(self) -> Self:
        if self.elites > self.population:
            raise InputError(f"a population of {self.population} cannot have {self.elites}.", key=("elites",))
        return self


class Training(Settings):
    """The controller, and PPO."""

    experts: Count = 4
    """K, the number of experts in the mixture."""
    width: Count = 32
    """Of an expert's two hidden layers."""
    routing_weight: NonNegative = 0.01
    """The weight of the routing loss."""
    learning_rate: Positive = 0.008
    """AdamW's learning rate."""
    updates: Count = 4
    """Gradient steps in each round."""
    batch: Count = 64
    """Actions of each robot in a gradient step."""
    discount: OpenShare = 0.9
    """For each control step."""
    gae_lambda: Annotated[NonNegative, Field(le=1)] = 0.7
    """With 1, advantages come from plain returns."""
    clip: OpenShare = 0.2
    """PPO's ε."""
    entropy_weight: NonNegative = 0.01
    """The weight of the policy's entropy."""
