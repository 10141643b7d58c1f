"""Records a method's steps, and adds up the time and memory of its job and its baseline's on a GPU."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd

from hwbed.core.hardware.gpu import Gpu
from hwbed.methods.shared.hardware_view.growth import Growth
from hwbed.methods.shared.hardware_view.jobs import Step, Terms
from hwbed.sim.torch_step.estimate import Estimate, estimate_step, room_bytes
from hwbed.sim.torch_step.parallel import Layout, held_bytes

_FACTOR = 4
"""Between the two recorded batches, and between the crossover's."""
_RUNGS = range(-2, 6)
_MOST_BATCH = 2**31
PRICED = ("gpus", "seconds", "low_s", "high_s", "baseline_gpus", "baseline_s")
"""Those of a job's costs that its price rests on."""


@dataclass(frozen=True)
class Recorded:
    step: Step
    operations: pd.DataFrame
    """At the scenario's batch."""
    growth: Growth | None


def _keeping_values() -> AbstractContextManager[Any]:
    """Have `torch.tensor` go through the CPU. Otherwise the recorder cannot see a mask's values."""
    import torch
    from torch.utils._pytree import tree_map_only

    made = torch.tensor

    def tensor(data: Any, *, device: Any = None, **options: Any) -> torch.Tensor:
        if str(device) != "meta" or options.get("requires_grad"):
            return made(data, device=device, **options)
        values = tree_map_only(torch.Tensor, torch.Tensor.tolist, data)
        return made(values, **options).to(device)

    return patch.object(torch, "tensor", tensor)


def record(step: Step, terms: Terms, device: str) -> Recorded:
    from hwbed.sim.torch_step.record import record_operations

    def at(batch: int) -> pd.DataFrame:
        call = step.build(batch)
        if device != "meta":
            call.run()  # The first call also fills caches, which a job does once.
        with _keeping_values():
            return record_operations(call.run, resident=call.resident)

    operations = at(terms.batch)
    if step.grows != "in size":
        return Recorded(step, operations, None)
    other = terms.batch // _FACTOR
    if other < terms.least_batch:
        other = max(2 * terms.batch, terms.least_batch)
    return Recorded(step, operations, Growth(terms.batch, operations, other, at(other)))


class Taken(NamedTuple):
    """A step at some batch, with how often each job takes it."""

    operations: pd.DataFrame
    passes: int
    method: float
    baseline: float


def taken_at(recorded: Sequence[Recorded], terms: Terms, batch: int) -> list[Taken]:
    """The number of steps is kept, so the job grows with the batch."""
    taken = []
    for each in recorded:
        step, operations = each.step, each.growth.at(batch) if each.growth else each.operations
        share = batch / terms.batch if step.grows == "in number" else 1
        taken.append(Taken(operations, step.passes, share * step.method, share * step.baseline))
    return taken


def estimates_of(taken: Sequence[Taken], gpu: Gpu) -> list[Estimate]:
    return [estimate_step(each.operations, gpu, accumulation=each.passes) for each in taken]


def _gpus_for(estimates: Sequence[Estimate], terms: Terms, gpu: Gpu) -> float:
    """Return the fewest GPUs whose memory holds these steps, or NaN if they need more than one and cannot."""
    if all(each.fits for each in estimates):
        return 1
    if not terms.splits:
        return math.nan
    return max(2, *(math.ceil(each.peak_bytes / room_bytes(gpu)) for each in estimates))


def job_costs(
    taken: Sequence[Taken], estimates: Sequence[Estimate], terms: Terms, gpu: Gpu
) -> dict[str, Any]:
    """GPUs that share a model's layers take turns, so they take the time of one, at the price of all."""
    pairs = list(zip(taken, estimates, strict=True))
    own = [estimate for each, estimate in pairs if each.method]

    def total(name: str) -> float:
        return float(sum(each.method * getattr(estimate, name) for each, estimate in pairs))

    return {
        "gpus": _gpus_for(own, terms, gpu),
        "peak_bytes": max(estimate.peak_bytes for estimate in own),
        **{name: total(name) for name in ("seconds", "low_s", "high_s", "device_s")},
        "baseline_gpus": _gpus_for([estimate for each, estimate in pairs if each.baseline], terms, gpu),
        "baseline_s": sum(each.baseline * estimate.seconds for each, estimate in pairs),
    }


def largest_batches(recorded: Sequence[Recorded], terms: Terms, gpus: Sequence[Gpu]) -> list[int]:
    """Return the largest batch at which the method's job fits on one of each GPU, to three digits, or 0."""
    rooms = np.array([room_bytes(gpu) for gpu in gpus])[:, None]
    largest = np.full(len(gpus), float(terms.most_batch or _MOST_BATCH))
    for each in (each for each in recorded if each.step.method):
        twice = each.growth.extended(2 * terms.batch) if each.growth else each.operations
        layout = Layout(1, "none", each.step.passes)
        held, more = (
            np.sum(list(held_bytes(table, layout, bf16=False, compiled=False).values()), axis=0)
            for table in (each.operations, twice)
        )
        slopes = np.maximum((more - held) / terms.batch, 1e-9)  # What does not grow fits always, or never.
        largest = np.minimum(largest, terms.batch + ((rooms - held) / slopes).min(1, initial=np.inf))
    whole = [max(math.floor(batch), 0) for batch in largest]
    return [
        each if each == terms.most_batch else each - each % 10 ** max(len(str(each)) - 3, 0) for each in whole
    ]


def crossover_batches(terms: Terms) -> list[int]:
    rungs = {round(terms.batch * float(_FACTOR) ** rung) for rung in _RUNGS}
    least, most = min(terms.least_batch, terms.batch), terms.most_batch or _MOST_BATCH
    return sorted({min(max(batch, least), most) for batch in rungs})
