"""What a method tells the hardware view: its job and its baseline's, as counts of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hwbed.core.study import Context


class Call(NamedTuple):
    run: Callable[[], object]
    """Takes one step. It must bear being called many times."""
    resident: Sequence[Any] = ()
    """Modules, optimizers and tensors that the job keeps on the GPU meanwhile."""


@dataclass(frozen=True)
class Step:
    """One kind of step, and how often each of the two jobs takes it."""

    name: str
    build: Callable[[int], Call]
    """Takes the batch."""
    method: float = 0
    baseline: float = 0
    grows: Literal["in size", "in number", "not"] = "in size"
    """How it follows the batch. Only a step that grows in size is built at another batch."""
    passes: int = 1
    """Forward and backward passes before each update. The call makes one pass, and the update."""


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What the report says of the two jobs."""

    method: str
    baseline: str
    job: str
    """One run of either, as in "192 steps of 32 records"."""
    batch_key: str
    """The setting that the batch is."""
    batch: int
    least_batch: int = 2
    """The least that a step can be built at. At 1, torch skips some operations."""
    most_batch: int | None = None
    """The data's own limit."""
    gain: str = ""
    """A regular expression. Of the claims that it finds, the headline, or else the first, gives the gain."""
    left_out: str = ""
    """The job's work that is not counted, as in "the environment's own steps"."""
    splits: bool = False
    """Whether the model's layers can be spread over several GPUs."""


class Jobs(NamedTuple):
    terms: Terms
    steps: Sequence[Step]


@dataclass(frozen=True)
class Costing:
    """A method's part in the hardware view."""

    jobs: Callable[[Any, Context], Jobs]
    """Takes the settings. Building the steps waits until the view asks."""
    weightless: bool = False
    """Whether `jobs` takes the device "meta", where tensors have shapes and no memory."""
    require: Callable[[Any], object] | None = None
    """Refuses bad settings where no experiment runs. By default, laying out the experiment's cells does."""
