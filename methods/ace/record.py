"""What a run has evaluated and traced so far."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.ace.environment import Space, States
from hwbed.methods.ace.sampler import Sampler


class Mark(NamedTuple):
    """How far a record had come. Its lists only grow, so their lengths suffice."""

    batches: int
    rows: int
    seconds: float
    cpu_seconds: float
    figures: Mapping[str, float]


@dataclass
class Record:
    space: Space
    sampler: Sampler
    observe: Callable[[Sampler], Mapping[str, float]] | None
    evaluations: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    objects: list[States] = field(default_factory=list)
    log_rewards: list[Floats] = field(default_factory=list)
    figures: Mapping[str, float] = field(default_factory=dict)
    """The last update's."""
    rows: list[dict[str, float]] = field(default_factory=list)
    modes: set[Hashable] = field(default_factory=set)
    best: float = -math.inf
    counted: int = 0
    """How many batches `modes` and `best` cover."""

    @contextmanager
    def timed(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        self.seconds += time.perf_counter() - wall
        self.cpu_seconds += time.process_time() - cpu

    def evaluate(self, objects: States) -> Floats:
        self.log_rewards.append(self.space.log_reward(objects))
        self.objects.append(objects)
        self.evaluations += len(objects)
        return self.log_rewards[-1]

    def trace(self) -> None:
        """Add a row, unless this iteration has one."""
        if self.rows and self.rows[-1]["evaluations"] == self.evaluations:
            return
        observed = self.observe(self.sampler) if self.observe else {}
        if not isinstance(observed, Mapping):
            raise InputError(f"`observe` must return a dict of columns; got {observed!r}.")
        for batch in range(self.counted, len(self.objects)):
            self.modes |= self.space.modes(self.objects[batch])
            self.best = max(self.best, self.log_rewards[batch].max())
        self.counted = len(self.objects)
        row: dict[str, float] = {"evaluations": self.evaluations, "seconds": self.seconds}
        row |= {"cpu_seconds": self.cpu_seconds, "log_z": self.sampler.log_z, "best_log_reward": self.best}
        if self.space.has_modes:
            row["modes"] = len(self.modes)
        self.rows.append({**row, **self.figures, **observed})

    def mark(self) -> Mark:
        return Mark(len(self.objects), len(self.rows), self.seconds, self.cpu_seconds, self.figures)
