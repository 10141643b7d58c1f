"""The settings of the `ace` study."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.io.code_setting import CodeSetting
from hwbed.core.memory import Need
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    NonNegative,
    Positive,
    Settings,
    Share,
    Sources,
    Whole,
    one_of,
    require_distinct,
)
from hwbed.methods.ace.names import BACKWARD_POLICIES, BYTES, METHODS, ONE_NETWORK, PLACES
from hwbed.methods.shared.experiment.settings import Workload

_ALWAYS = ("ace", "tempered")
_PARTS = (*PLACES, "sharpness")
_USUAL_PARTS = ("knapsack", "sharpness")
_EVALUATION_BYTES = 18
"""A run keeps each reward and object, and joins them into a copy."""
_WEIGHT_BYTES = 32
"""Two networks in float32, with gradients and Adam's two moments."""
Baselines = Annotated[
    tuple[Annotated[str, one_of("baseline", *METHODS)], ...], AfterValidator(require_distinct)
]
Backward = Annotated[str, one_of("backward policy", *BACKWARD_POLICIES)]
Batch = Annotated[Count, Field(ge=2)]


class Training(Settings):
    baselines: Baselines = ONE_NETWORK
    """Of ace-paper, ace-even, teacher, novelty, epsilon and tb. ACE and its tempering ablation always run."""
    evaluations: Count = 32_000
    """Of the reward, in each method's run."""
    batch: Batch = 32
    """Evaluations in an iteration. An explorer makes half of them."""
    backward: Backward = "uniform"
    """P_B: uniform or learned."""
    hidden: tuple[Count, ...] = (64, 64)
    """The widths of a policy's layers."""
    learning_rate: Positive = 0.003
    """The policies'."""
    log_z_learning_rate: Positive = 0.1
    """An iteration moves log Z by about this, at most."""
    alpha: Positive = 0.3
    """ACE's explorer avoids objects whose implied reward is at least α·R."""
    beta: NonNegative = 0.25
    """Every explorer's target is built on R^β."""
    epsilon: Annotated[NonNegative, Field(le=1)] = 0.05
    """The chance of a uniform action, for explorers and ε-greedy TB."""
    novelty_weight: Positive = 0.01
    """Of a trajectory's novelty, in units of the batch's mean R^β. Setting it adds that baseline."""
    exact_states: Whole = 20_000
    """With at most this many states, every reward is evaluated once more, for the exact total variation."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        if "novelty_weight" not in data:
            return data
        return {"baselines": ["novelty", *cls.model_fields["baselines"].default]} | data

    @property
    def methods(self) -> list[str]:
        return [name for name in METHODS if name in (*_ALWAYS, *self.baselines)]

    @property
    def recipe(self) -> dict[str, Any]:
        """What a trainer takes, less the method."""
        others = ("baselines", "evaluations", "batch", "exact_states")
        return {name: getattr(self, name) for name in Training.model_fields if name not in others}

    @model_validator(mode="after")
    def _fills_a_batch(self) -> Self:
        if self.evaluations < self.batch:
            raise InputError(f"it must be at least the batch, {self.batch}.", key=("evaluations",))
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        if "novelty" not in self.baselines:
            yield ("novelty_weight",), Because("`baselines` has no novelty", "add novelty to `baselines`")

    def memory(self) -> Iterator[Need]:
        yield Need(("evaluations",), _EVALUATION_BYTES * self.evaluations)
        yield Need(("hidden",), _WEIGHT_BYTES * sum(ins * outs for ins, outs in pairwise(self.hidden)))
        yield Need(("batch",), 4 * self.batch * sum(self.hidden))


class Own(Training):
    """Trains on your environment, and saves the samplers and the best objects."""

    environment: CodeSetting
    """As mine.py:name, an object that follows `hwbed.methods.ace.Environment`."""


class Grid(Training):
    """The hypergrid, with a mode in each corner and almost no reward between them."""

    side: Annotated[Count, Field(ge=2, le=10_000)] = 24
    """Cells along each coordinate."""
    dimensions: Annotated[Count, Field(ge=2, le=100)] = 2
    """Figures show the first two."""
    floor: Positive = 1e-4
    """The reward between the corners."""


class _Large(Training):
    evaluations: Count = 12_800
    """Of the reward, in each method's run."""
    batch: Batch = 64
    """Evaluations in an iteration. An explorer makes half of them."""
    learning_rate: Positive = 0.01
    """The policies'."""
    log_z_learning_rate: Positive = 0.3
    """An iteration moves log Z by about this, at most."""
    instance: Whole = 0
    """Seeds the problem. Every method and repeat has the same one."""
    offset: float = 0.0
    """log R of the best known object. It leaves the target as it is, and moves only ace-paper's weight w."""


class Bits(_Large):
    """Strings of bits, filled a word at a time in any order, and rewarded near a few targets."""

    backward: Backward = "learned"
    """P_B: uniform or learned."""
    length: Annotated[Count, Field(multiple_of=8, le=4096)] = 32
    """In bits."""
    word: Annotated[Count, Field(le=8)] = 4
    """The bits that an action sets."""
    modes: Annotated[Count, Field(le=10_000)] = 20
    """The targets. Each is a random string of five fixed bytes."""
    radius: Whole = 2
    """An object within this many bits of a target has found it."""
    sharpness: Positive = 5.0
    """What each wrong bit takes from log R."""

    @model_validator(mode="after")
    def _has_enough_strings(self) -> Self:
        if self.modes > (most := len(BYTES) ** (self.length // 8)):
            raise InputError(f"{self.length} bits have only {most} targets.", key=("modes",))
        return self


class Packing(_Large):
    """A quadratic knapsack: items have profits alone and in pairs."""

    baselines: Baselines = ()
    """Of ace-paper, ace-even, teacher, novelty, epsilon and tb. ACE and its tempering ablation always run."""
    beta: NonNegative = 0.5
    """Every explorer's target is built on R^β."""
    items: Annotated[Count, Field(le=2000)] = 40
    """Each weighs 5 to 15."""
    capacity: Annotated[Count, Field(ge=15)] = 70
    """A packing is finished when no more fits."""
    density: Share = 0.25
    """The share of items and pairs that have a profit."""
    goal: Share = 0.8
    """A mode is a packing worth this share of the best that a greedy search finds."""
    sharpness: Positive = 80.0
    """What that best packing adds to log R. Others add in proportion to their worth."""


class Sharpness(Settings):
    """Runs ACE, the tempered explorer, ε-greedy TB and TB on the knapsack, at each sharpness."""

    values: Distinct[Positive] = (20.0, 40.0, 80.0, 160.0, 320.0)
    """Each takes the place of knapsack.sharpness."""
    seeds: Annotated[Count, Field(le=1000)] = 3
    """Runs of each method at each value, whatever `repeats` is."""


class Ace(Workload):
    """GFlowNets trained by ACE and by its baselines, on equally many reward evaluations."""

    parts: Distinct[Annotated[str, one_of("part", *_PARTS)]] | None = None
    """What to run, of the sections below. By default, `own` if it is given, or else knapsack, sharpness and
    any other that you set."""
    control: Annotated[NonNegative, Field(le=10)] = 0.2
    """The control is the tempered explorer with this share more evaluations. 0 leaves it out, and the
    headline then has no verdict."""
    own: Own | None = None
    """Your environment."""
    knapsack: Packing = Packing()
    """Judged by modes found."""
    sharpness: Sharpness = Sharpness()
    """Where ACE starts to pay."""
    grid: Grid = Grid()
    """Small enough for the exact total variation."""
    bits: Bits = Bits()
    """Judged by modes found."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        if data.get("parts") is not None or data.get("own") is not None:
            return data
        return data | {"parts": [name for name in _PARTS if name in _USUAL_PARTS or data.get(name)]}

    @property
    def chosen(self) -> tuple[str, ...]:
        return self.parts or ("own",)

    @property
    def places(self) -> list[str]:
        """The environments whose methods are compared in every repeat. The first has the headline."""
        return [name for name in PLACES if name in self.chosen]

    @model_validator(mode="after")
    def _has_its_environment(self) -> Self:
        if "own" in self.chosen and self.own is None:
            raise InputError("the part `own` needs own.environment.", key=("parts",))
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        used = (*self.chosen, "knapsack") if "sharpness" in self.chosen else self.chosen
        running = f"the parts that run are {', '.join(self.chosen)} (see `parts`)"
        for name in _PARTS:
            if name not in used:
                yield (name,), Because(running, f"add {name} to `parts`")
        if not self.places:
            yield ("control",), Because(running, "add knapsack to `parts`")
