"""A run's whole state as a safetensors file, from which training goes on as if it had never stopped."""

import json
import math
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, require_packages
from hwbed.core.io.staging import replace_bytes
from hwbed.core.settings import FormatVersion, NonNegative, Settings
from hwbed.methods.ace.environment import States, shown
from hwbed.methods.ace.record import Mark, Record
from hwbed.methods.ace.trainer import Snapshot, Trainer
from hwbed.methods.shared.tensor_files import read_tensors

_KEY = "hwbed.ace.checkpoint"
_RECHECKED = 8
_START_ANEW = "To start anew, give `checkpoint` another path."


class _Description(Settings):
    format_version: FormatVersion
    run: dict[str, Any]
    rng: dict[str, Any]
    fell_behind: bool
    seconds: NonNegative
    cpu_seconds: NonNegative
    figures: dict[str, Any]
    trace: list[dict[str, Any]]


def _as_stored(values: Mapping[str, Any], what: str) -> Any:
    try:
        return json.loads(json.dumps(dict(values), default=float))
    except (TypeError, ValueError) as error:
        raise InputError(f"with a checkpoint, {what} must be single numbers or text: {error}.") from error


class Checkpoint:
    """Holds the state after the last whole batch, which a fault or Ctrl-C in the next one cannot spoil."""

    def __init__(
        self, path: Path, trainer: Trainer, record: Record, *, seed: int, batch: int, every_s: float
    ) -> None:
        require_packages("a checkpoint needs safetensors", "safetensors")
        self.path, self.trainer, self.record = path, trainer, record
        self.batch, self.every_s = int(batch), every_s
        space = trainer.space
        run = asdict(trainer.recipe) | {"seed": int(seed), "batch": self.batch} | space.shape
        run |= {"hidden": trainer.canonical.hidden, "state_type": space.start.dtype.name}
        self.run = _as_stored(run, "the options")
        self._unwritten: tuple[Snapshot, Mark] | None = None
        self._written_at = -math.inf  # So the first batch is written, and a bad path is found at once.

    def keep(self) -> None:
        """Call this after each whole batch. It writes the file if that is due."""
        mark = self.record.mark()
        if mark.rows:
            _as_stored(self.record.rows[-1], "the columns from `observe`")
        self._unwritten = self.trainer.snapshot(), mark
        if time.monotonic() - self._written_at >= self.every_s:
            self.write()

    def write(self) -> None:
        from safetensors.torch import save

        if self._unwritten is None:
            return
        (snapshot, mark), record = self._unwritten, self.record
        tensors = {name: value.cpu() for name, value in snapshot.tensors.items()}
        tensors["objects"] = torch.from_numpy(np.concatenate(record.objects[: mark.batches]).view(np.uint8))
        tensors["log_rewards"] = torch.from_numpy(np.concatenate(record.log_rewards[: mark.batches]))
        described = {
            "format_version": 1,
            "run": self.run,
            "rng": snapshot.rng,
            "fell_behind": snapshot.fell_behind,
            "seconds": mark.seconds,
            "cpu_seconds": mark.cpu_seconds,
            "figures": mark.figures,
            "trace": record.rows[: mark.rows],
        }
        replace_bytes(self.path, save(tensors, {_KEY: json.dumps(described, default=float)}))
        self._unwritten, self._written_at = None, time.monotonic()

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"{cause} {_START_ANEW}", where=str(self.path))

    def _history(self, tensors: dict[str, Tensor]) -> tuple[States, Floats]:
        start = self.trainer.space.start
        log_rewards = tensors.pop("log_rewards").numpy()
        objects = tensors.pop("objects").numpy().view(start.dtype)
        fits = objects.shape == (*log_rewards.shape, len(start)) and log_rewards.ndim == 1
        if not (fits and len(objects) and len(objects) % self.batch == 0 and np.isfinite(log_rewards).all()):
            raise ValueError("the objects and rewards are not whole batches")
        return objects, log_rewards

    def _require_same_reward(self, objects: States, log_rewards: Floats) -> None:
        spaced = np.linspace(0, len(objects) - 1, _RECHECKED - 1, dtype=int)
        rows = np.append(log_rewards.argmax(), spaced)
        now, then = self.trainer.space.log_reward(objects[rows]), log_rewards[rows]
        moved = np.flatnonzero(~np.isclose(now, then, rtol=1e-3, atol=1e-2))
        # Asking twice excuses a noisy reward, as in `check_environment`.
        if len(moved) and np.array_equal(now, self.trainer.space.log_reward(objects[rows])):
            row = moved[0]
            change = f"`log_reward` at {shown(objects[rows[row]])} was {then[row]:g}, and is {now[row]:g}"
            raise self._refusal(f"it was trained on another reward: {change}.")

    def resume(self, evaluations: int, *, check: bool) -> None:
        """Put the trainer and the record where the file left off, if there is one."""
        if not self.path.exists():
            return
        described, tensors = read_tensors(self.path, _KEY, _Description, "an ACE checkpoint")
        for name, value in self.run.items():
            if (saved := described.run.get(name)) != value:
                raise self._refusal(f"it holds another run: its {name} is {saved}, and not {value}.")
        try:
            objects, log_rewards = self._history(tensors)
            snapshot = Snapshot(tensors, described.rng, described.fell_behind, float(log_rewards.max()))
            self.trainer.restore(snapshot)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise self._refusal(f"it is damaged ({error}).") from error
        done = len(objects)
        if evaluations != done and evaluations < done + self.batch:
            advice = f"`evaluations` is the total, so give {done:,}, or {done + self.batch:,} or more."
            raise self._refusal(f"it already has {done:,} evaluations. {advice}")
        if check:
            self._require_same_reward(objects, log_rewards)
        record = self.record
        record.objects = np.split(objects, done // self.batch)
        record.log_rewards = np.split(log_rewards, done // self.batch)
        record.evaluations, record.rows, record.figures = done, described.trace, described.figures
        record.seconds, record.cpu_seconds = described.seconds, described.cpu_seconds
