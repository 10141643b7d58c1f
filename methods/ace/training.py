"""Trains a GFlowNet on a budget of reward evaluations, and records what it found."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.ace.checkpoint import Checkpoint
from hwbed.methods.ace.checks import check_environment
from hwbed.methods.ace.environment import Environment, Space, States
from hwbed.methods.ace.record import Record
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


def _run_of(record: Record) -> Run:
    objects = np.concatenate([record.space.start[None][:0], *record.objects])
    return Run(record.sampler, pd.DataFrame(record.rows), objects, np.concatenate([[], *record.log_rewards]))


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
    checkpoint: str | Path | None = None,
    checkpoint_every_s: float = 60,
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

    `checkpoint` is a file for the run's whole state. It is written every `checkpoint_every_s`, at the end,
    and on an error or Ctrl-C. If it exists, training goes on from it, up to `evaluations` in all. On the same
    machine and device, the result equals that of a run that never stopped, to the bit. A file with other
    options is refused, and left as it is. So is one with another reward, which `check` tries on 8 objects.
    """
    recipe = Recipe(
        method, backward, hidden, learning_rate, log_z_learning_rate, alpha, beta, epsilon, novelty_weight
    )
    require_count("batch", batch, least=2)
    require_count("evaluations", evaluations, least=batch)
    require_count("seed", seed, least=0)
    require_count("trace_every", trace_every)
    require_number("checkpoint_every_s", checkpoint_every_s, zero=True)
    if not isinstance(checkpoint, str | Path | None):
        raise InputError(f"checkpoint must be a file's path; got {checkpoint!r}.")
    device = usable_device(device)
    if check:
        check_environment(environment)
    space = Space(environment)
    trainer = Trainer(space, recipe, seed, device)
    record, file = Record(space, Sampler(trainer.canonical), observe), None
    if checkpoint is not None:
        file = Checkpoint(
            Path(checkpoint), trainer, record, seed=seed, batch=batch, every_s=checkpoint_every_s
        )
        file.resume(evaluations, check=check)
    iterations = evaluations // batch
    try:
        for iteration in range(len(record.objects) + 1, iterations + 1):
            count = evaluations - record.evaluations if iteration == iterations else batch
            with record.timed():
                drawn, objects = trainer.draw(count)
                record.figures = trainer.update(drawn, record.evaluate(objects))
            if iteration % trace_every == 0:
                record.trace()
            if file and count == batch:  # A longer run would not have had the larger last batch.
                file.keep()
            progress(iteration / iterations)
        record.trace()
        if file:
            file.write()
    except InputError as error:
        message = f"training stopped after {record.evaluations:,} evaluations: {error.message}"
        stopped = TrainingStopped(message)
        stopped.run = _run_of(record)
        raise stopped from error
    finally:
        if file:
            with suppress(InputError):  # The error that is on its way says more, and may carry the run.
                file.write()
    return _run_of(record)
