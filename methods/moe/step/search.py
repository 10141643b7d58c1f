"""One optimiser step, in the fastest layout that fits.

Every layout that the recipe leaves open is timed at once, as arrays: `memory.py` decides what each must
recompute, `work.py` counts its work, and `timing.py` turns that into seconds.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from hwbed.core.errors import InputError
from hwbed.methods.moe.bound import require_top_k
from hwbed.methods.moe.step.job import Job
from hwbed.methods.moe.step.layouts import Layout
from hwbed.methods.moe.step.memory import Memory, plan_memory
from hwbed.methods.moe.step.recipe import OPTIMISER_BYTES
from hwbed.methods.moe.step.timing import Tuning, fitted, shipped_tuning, step_parts
from hwbed.methods.moe.step.work import Work, step_work

_Record = TypeVar("_Record", Layout, Memory, Work)
_UNCHECKED_WIDENING = 2  # An assumption, in log terms, for an architecture that no published step ran on.


class DoesNotFitError(InputError):
    """No layout fits in the GPUs' memory."""


@dataclass(frozen=True)
class Step:
    """An optimiser step. Made by `simulate_step`."""

    layout: Layout
    memory: Memory
    parts_s: Mapping[str, float]
    """Its seconds by part. `waiting` is for a busier or slower GPU, and `host` for kernels to be launched."""
    overlapped: bool
    """Whether all-to-alls run beside arithmetic."""
    band: float
    """A real step should take from `seconds` over this to `seconds` times this, nine times in ten."""

    @property
    def seconds(self) -> float:
        """How long the whole step takes."""
        return sum(self.parts_s.values())

    @property
    def optimiser_precision(self) -> str:
        """That of Adam's state."""
        return next(name for name, size in OPTIMISER_BYTES.items() if size == self.memory.optimiser_bytes)

    @property
    def recomputed(self) -> str:
        """What the backward pass computes again, in words."""
        if layers := self.memory.recomputed_layers:
            return f"{layers} of each stage's layers"
        return "selective" if self.memory.selective else "nothing"


def _taken(record: _Record, index: Any) -> _Record:
    """Return some of the layouts' values, or one layout's as plain numbers."""
    values: tuple[Any, ...] = record
    fields = (each[index] if np.ndim(each) else each for each in values)
    return type(record)(*(each.item() if isinstance(each, np.generic) else each for each in fields))


def is_checked(job: Job) -> bool:
    """Whether any published step ran on this architecture."""
    return job.gpu.arch.name in fitted()["architectures"]


def _does_not_fit(job: Job, memory: Memory, k: int) -> DoesNotFitError:
    least, recipe = _taken(memory, memory.needed.argmin()), job.recipe
    fixed = [
        name
        for name in ("micro_batch", "recompute", "optimiser_precision")
        if getattr(recipe, name) is not None
    ]
    if recipe.layout.model_dump(exclude_none=True):
        fixed.insert(0, "layout")
    remedy = f", or leave {' or '.join(fixed)} to the search" if fixed else ""
    return DoesNotFitError(
        f"{job.model.name} does not fit {job.name} at K = {k}: at best a GPU needs "
        f"{least.state / 1e9:,.1f} GB for weights, gradients and Adam and {least.activations / 1e9:,.1f} GB "
        f"for activations, and has {least.usable / 1e9:,.1f} GB. Use more or larger GPUs{remedy}."
    )


def fastest(job: Job, k: int, tuning: Tuning, seed: int = 0) -> tuple[Layout, Memory, Work]:
    require_top_k(k, job.model.expert_count)
    if not isinstance(k, Integral):
        raise InputError(f"K must be a whole number; got {k!r}.")
    memory = plan_memory(job, job.layouts, k)
    if not memory.fits.any():
        raise _does_not_fit(job, memory, k)
    layouts, memory = _taken(job.layouts, memory.fits), _taken(memory, memory.fits)
    work = step_work(job, layouts, memory, int(k), seed)
    best = np.argmin(sum(step_parts(work, tuning).values()))
    return _taken(layouts, best), _taken(memory, best), _taken(work, best)


def simulate_step(job: Job, k: int, seed: int = 0) -> Step:
    """Simulate an optimiser step with `k` experts a token, in the fastest layout that the job allows.

    `seed` draws the experts' popularity. Raises `InputError` if no layout fits.
    """
    tuning = shipped_tuning()
    layout, memory, work = fastest(job, k, tuning, seed)
    parts_s = {name: float(seconds) for name, seconds in step_parts(work, tuning).items()}
    band = fitted()["band"] ** (1 if is_checked(job) else _UNCHECKED_WIDENING)
    return Step(layout, memory, parts_s, bool(work.overlaps), band)
