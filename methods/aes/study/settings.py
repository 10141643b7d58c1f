"""The settings of the `aes` study."""

import re
from collections.abc import Iterator
from importlib import metadata
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter, ValidationInfo, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.io.code_setting import Code, CodeSetting
from hwbed.core.io.documents import inline
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    NonNegative,
    OpenShare,
    Positive,
    Settings,
    Share,
    one_of,
)
from hwbed.methods.aes.patterns import PATTERNS, PHASES, has_jumps
from hwbed.methods.aes.scheduler import OFF_POLICY_MAXIMUM, PPO_MAXIMUM
from hwbed.methods.shared.experiment.settings import Workload

MULTI_GOAL = "multi-goal"
LEARNERS = {"soft-q": "soft Q-learning", "sac": "SAC", "ppo": "PPO"}
_MULTI_GOAL_STEPS = 50
_GOAL_SIZE, _USUAL_SIZE = 0.5, 0.3
_EXTRA_ARMS = ("automatic", "default", "paper", "windowed", "explores")
_SET_BY_THE_STUDY = ("env", "ent_coef", "seed", "device", "policy")


def _id_or_code(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, Code) or ".py" in str(value):
        return TypeAdapter(CodeSetting).validate_python(value, context=info.context)
    if not isinstance(value, str):
        raise InputError(f"expected {MULTI_GOAL}, a Gymnasium id or mine.py:name; got {inline(value)}.")
    if ":" in value:
        _require_environments(value.partition(":")[0])
    return str(value)


def _require_environments(module: str) -> None:
    """Gymnasium imports whatever stands before an id's colon, and that runs it."""
    packages = metadata.packages_distributions().get(module, ())
    needs = [need for package in packages for need in metadata.requires(package) or ()]
    if module != "gymnasium" and not any(re.match(r"gymnasium\b", need, re.IGNORECASE) for need in needs):
        raise InputError(
            f"'{module}' is not an installed package that depends on Gymnasium, so it is not imported. "
            "Install it, or make the environment in a function of your own, and name that as mine.py:name."
        )


class Task(Settings):
    """An environment, and what drifts in it."""

    shorthand = "name"

    name: Annotated[Any, PlainValidator(_id_or_code), PlainSerializer(str)] = MULTI_GOAL
    """multi-goal, a Gymnasium id, or your environment's class or function, as mine.py:name."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for making it."""
    episode_steps: Count | None = None
    """A limit on an episode. By default the environment's own, and for multi-goal 50 (the paper has 1000)."""
    steps: Count = 16_000
    """Of training, in each run."""
    parameter: str | None = None
    """An attribute of the environment, to multiply by 1 + size × level. The level goes from −1 to 1."""
    hook: CodeSetting | None = None
    """Or a function of the environment and the level, as mine.py:name. With neither, what drifts is
    multi-goal's goals, or MuJoCo's masses and friction."""
    size: Positive | None = None
    """How far the goals move, by default 0.5. Or the share by which the others change, by default 0.3."""
    other_sizes: Distinct[NonNegative] | None = None
    """Tuned AES and the fixed temperatures also run at these, to draw the crossover. 0 is no drift."""

    @property
    def drift_size(self) -> float | None:
        """None with a hook, which has its own."""
        if self.hook or self.size is not None:
            return self.size
        return _GOAL_SIZE if self.moves_goals else _USUAL_SIZE

    @property
    def multi_goal_steps(self) -> int:
        return self.episode_steps or _MULTI_GOAL_STEPS

    @property
    def moves_goals(self) -> bool:
        return self.name == MULTI_GOAL and not self.hook and not self.parameter

    @property
    def label(self) -> str:
        return f"{self.name.path.name}:{self.name.name}" if isinstance(self.name, Code) else str(self.name)

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.hook:
            for name in ("parameter", "size", "other_sizes"):
                yield (name,), Because("the `hook` says what drifts, and how far", "remove `hook`")
        if self.name == MULTI_GOAL:
            yield ("arguments",), Because(f"{MULTI_GOAL} takes none", "set task.name to a Gymnasium task")


class Learner(Settings):
    """An algorithm, and the values to tune. Give `temperatures` and `kappas` equally many."""

    shorthand = "name"

    name: Annotated[str, one_of("learner", *LEARNERS)] = "soft-q"
    """soft-q, sac or ppo."""
    copies: Count = 1
    """Environments that step together. Off-policy learners update once for each step of them all."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Stable-Baselines3's keyword arguments, such as learning_rate and buffer_size."""
    temperatures: Distinct[NonNegative] | None = None
    """The fixed ones. By default 0.01, 0.1 and 1, and for PPO 0, 0.01 and 0.1."""
    kappas: Distinct[Positive] | None = None
    """For tuned and for windowed AES. By default 0.01, 0.1 and 1, and for PPO a tenth of these."""
    maximum: Positive | None = None
    """Their upper limit. By default the paper's, or the highest fixed temperature if that is more."""
    window: Share | None = None
    """Windowed AES averages over this share of the run's updates, by default 0.02. Giving it adds the arm."""
    told_factor: Annotated[Positive, Field(gt=1)] = 4.0
    """The arm that is told of each jump, and explores, multiplies a fixed temperature by this."""
    told_share: OpenShare = 0.25
    """It does so for this share of the time until the next jump."""

    @property
    def fixed_grid(self) -> tuple[float, ...]:
        return self.temperatures or ((0.0, 0.01, 0.1) if self.name == "ppo" else (0.01, 0.1, 1.0))

    @property
    def kappa_grid(self) -> tuple[float, ...]:
        return self.kappas or ((0.001, 0.01, 0.1) if self.name == "ppo" else (0.01, 0.1, 1.0))

    @property
    def paper_maximum(self) -> float:
        return PPO_MAXIMUM if self.name == "ppo" else OFF_POLICY_MAXIMUM

    @property
    def tuned_maximum(self) -> float:
        return self.maximum or max(self.paper_maximum, *self.fixed_grid)

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        for name in _SET_BY_THE_STUDY:
            if name in self.options:
                raise InputError("the study sets this for each run. Leave it out.", key=("options", name))
        if self.name == "soft-q" and 0 in self.fixed_grid:
            raise InputError("soft Q-learning needs temperatures above 0.", key=("temperatures",))
        return self


class Evaluation(Settings):
    """Each checkpoint plays episodes, while the drift stands still."""

    actions: Annotated[str, one_of("kind of actions", "best", "drawn")] = "best"
    """best, or drawn from the policy as in training. With best, exploring costs nothing."""
    checkpoints: Annotated[Count, Field(ge=2)] = 8
    """In each fifth of training."""
    episodes: Count = 3
    """At each. Every arm and checkpoint of one seed has the same starts."""
    tolerance: OpenShare = 0.1
    """A run has recovered once it is within this share of its earlier return, whatever that one's sign."""


class Aes(Workload):
    """Adaptive entropy scheduling against fixed and automatic temperatures, in an environment that drifts."""

    task: Task = Task()
    """The environment."""
    learner: Learner = Learner()
    """The algorithm."""
    drifts: Distinct[Annotated[str, one_of("drift", *PATTERNS)]] = ("abrupt", "steady")
    """Of abrupt, linear, periodic, mixed and steady. The first of abrupt and mixed has the headline."""
    extra_arms: tuple[Annotated[str, one_of("arm", *_EXTRA_ARMS)], ...] = ("automatic", "default")
    """What runs beside tuned AES, the fixed temperatures and the control. Of automatic (SAC's tuning),
    default (our relative rule), paper (the paper's, with κ = 1), windowed, and explores (told of each jump,
    it raises its temperature)."""
    evaluation: Evaluation = Evaluation()
    """How a run is measured."""

    @property
    def main_drift(self) -> str:
        return next(filter(has_jumps, self.drifts), self.drifts[0])

    def sizes(self, drift: str) -> list[float | None]:
        others = self.task.other_sizes if drift == self.main_drift and drift != "steady" else None
        return list(dict.fromkeys([self.task.drift_size, *(others or ())]))

    def at_size(self, size: float | None) -> Self:
        return self.model_copy(update={"task": self.task.model_copy(update={"size": size})})

    @property
    def first_late(self) -> int:
        """The place among `checkpoints` of the one at the first change."""
        return self.evaluation.checkpoints - 1

    @property
    def rounds(self) -> int:
        """The steps that each copy of the environment takes."""
        return self.task.steps // self.learner.copies

    @property
    def checkpoints(self) -> list[int]:
        """The rounds after which to evaluate. The last of a phase is just after the change that ends it."""
        count = PHASES * self.evaluation.checkpoints
        return [-(-index * self.rounds // count) for index in range(1, count + 1)]

    @model_validator(mode="after")
    def _has_time_for_its_checkpoints(self) -> Self:
        if self.task.steps < (least := PHASES * self.evaluation.checkpoints * self.learner.copies):
            message = f"this many checkpoints and copies need at least {least:,} steps"
            raise InputError(f"{message}; got {self.task.steps:,}.", key=("task", "steps"))
        return self
