"""Trains a GFlowNet on a budget of reward evaluations, and records what it found."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch

from hwbed.core.arguments import require_count
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.ace.checks import check_environment
from hwbed.methods.ace.environment import Environment, Space, States
from hwbed.methods.ace.sampler import Sampler
from hwbed.methods.ace.trainer import Recipe, Trainer
from hwbed.methods.shared.torch_setup import usable_device


@dataclass(frozen=True, eq=False)
class Run:
    """What `train` returns."""

    sampler: Sampler
    """The canonical network. The explorer is dropped."""
    trace: pd.DataFrame
    """A row for each traced iteration: `evaluations`, `seconds`, `cpu_seconds`, `log_z`, `best_log_reward`,
    `modes` if the environment names them, the last batch's `loss`, and what `observe` gave. An explorer adds
    `explorer_log_z`, the canonical samples' `weight`, and the share `flagged` of its last objects."""
    objects: States
    """Every object whose reward was evaluated, in order, with repeats."""
    log_rewards: Floats


class TrainingStopped(InputError):
    """Training could not go on. `run` has the sampler, and every batch of rewards before the fault."""

    run: Run


@dataclass
class _Record:
    space: Space
    sampler: Sampler
    seconds: float = 0
    cpu_seconds: float = 0
    objects: list[States] = field(default_factory=list)
    log_rewards: list[Floats] = field(default_factory=list)
    modes: set[Hashable] = field(default_factory=set)
    rows: list[dict[str, float]] = field(default_factory=list)
    traced: int = 0
    """How many batches `modes` and `best` cover."""
    best: float = -math.inf

    @contextmanager
    def timed(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        self.seconds += time.perf_counter() - wall
        self.cpu_seconds += time.process_time() - cpu

    def trace(self, figures: Mapping[str, float]) -> None:
        for batch in range(self.traced, len(self.objects)):
            self.modes |= self.space.modes(self.objects[batch])
            self.best = max(self.best, self.log_rewards[batch].max())
        self.traced = len(self.objects)
        row: dict[str, float] = {"evaluations": self.space.evaluations, "seconds": self.seconds}
        row |= {"cpu_seconds": self.cpu_seconds, "log_z": self.sampler.log_z, "best_log_reward": self.best}
        if self.space.has_modes:
            row["modes"] = len(self.modes)
        self.rows.append({**row, **figures})

    def run(self) -> Run:
        objects = np.concatenate([self.space.start[None][:0], *self.objects])
        return Run(self.sampler, pd.DataFrame(self.rows), objects, np.concatenate([[], *self.log_rewards]))


def train(
    environment: Environment,
    *,
    evaluations: int,
    seed: int,
    method: str = "ace",
    backward: str = "uniform",
    batch: int = 32,
    hidden: Sequence[int] = (64, 64),
    learning_rate: float = 0.003,
    log_z_learning_rate: float = 0.1,
    alpha: float = 0.3,
    beta: float = 0.25,
    epsilon: float = 0.05,
    novelty_weight: float = 0.01,
    device: torch.device | str | None = None,
    check: bool = True,
    trace_every: int = 25,
    observe: Callable[[Sampler], Mapping[str, float]] | None = None,
    progress: Callable[[float], None] = unwatched,
) -> Run:
    """Train a sampler of objects x with probability R(x)/ΣR, by exactly `evaluations` rewards.

    An iteration evaluates `batch` rewards in one call, and the last also takes the remainder. An object that
    comes up again is evaluated again. `check` first runs `check_environment`, which costs up to 32 more.

    | `method` | Trains on |
    |---|---|
    | ace | Its own samples, and an explorer's that seeks R^`beta` only where Z·P(x) < `alpha`·R(x) |
    | tempered | The same, with an explorer that seeks R^`beta` everywhere |
    | ace-paper | As ace, with no lift of log Z, and w = Z/(Z + Z′), which moves with the scale of R |
    | ace-even | As ace, with both halves weighted alike. Ours |
    | teacher | The explorer seeks R^`beta` times the sampler's loss |
    | novelty | The explorer seeks R^`beta` plus `novelty_weight` times its trajectory's novelty |
    | epsilon | Its own samples, with each action uniform with probability `epsilon`, as explorers' are |
    | tb | Its own samples |

    ace and tempered give their own samples the weight w, taken as if the best reward so far were 1 and kept
    between 0.2 and 0.8. So both halves always count, and multiplying R by a constant changes nothing.
    If log Z falls far behind a sharp reward, these two and ace-even lift it, and turn to Huber's loss.

    `backward` is "uniform" or "learned". The networks are on `device`, by default CUDA if there is one.
    Every `trace_every` iterations, and at the end, `observe` may add columns to the trace. Its time and that
    of counting modes are left out. `progress` takes the share done.
    """
    recipe = Recipe(
        method, backward, hidden, learning_rate, log_z_learning_rate, alpha, beta, epsilon, novelty_weight
    )
    require_count("batch", batch, least=2)
    require_count("evaluations", evaluations, least=batch)
    require_count("seed", seed, least=0)
    require_count("trace_every", trace_every)
    device = usable_device(device)
    if check:
        check_environment(environment)
    space = Space(environment)
    trainer = Trainer(space, recipe, seed, device)
    record, iterations = _Record(space, Sampler(trainer.canonical)), evaluations // batch
    try:
        for iteration in range(1, iterations + 1):
            with record.timed():
                last = iteration == iterations
                drawn, objects = trainer.draw(evaluations - space.evaluations if last else batch)
                record.log_rewards.append(space.log_reward(objects))
                record.objects.append(objects)
                figures = trainer.update(drawn, record.log_rewards[-1])
            if last or iteration % trace_every == 0:
                observed = observe(record.sampler) if observe else {}
                if not isinstance(observed, Mapping):
                    raise InputError(f"`observe` must return a dict of columns; got {observed!r}.")
                record.trace({**figures, **observed})
            progress(iteration / iterations)
    except InputError as error:
        message = f"training stopped after {space.evaluations:,} evaluations: {error.message}"
        stopped = TrainingStopped(message)
        stopped.run = record.run()
        raise stopped from error
    return record.run()
