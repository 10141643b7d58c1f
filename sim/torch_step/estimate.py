"""Estimates a recorded step's time and memory on a GPU, and a job's time and price."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from hwbed.core.arguments import require_number
from hwbed.core.hardware.gpu import Gpu, load_gpu
from hwbed.sim.torch_step.constants import fitted
from hwbed.sim.torch_step.factorisations import FACTORISATIONS
from hwbed.sim.torch_step.kernels import Device
from hwbed.sim.torch_step.parallel import Layout, Sharding, held_bytes
from hwbed.sim.torch_step.table import require_operations
from hwbed.sim.torch_step.timeline import Parts, Timeline

_CONTEXT_BYTES = 2**29
"""CUDA's context, and its libraries' kernels."""
_FRAGMENTATION = 0.05
"""What torch's allocator holds, over what it has handed out, once it has freed all that it can."""

Bound = Literal["compute", "memory", "launches", "communication"]


@dataclass(frozen=True, kw_only=True)
class Job:
    """Many steps. The low and high hours are the ends of the estimate's band."""

    hours: float
    low_hours: float
    high_hours: float
    dollars: float | None
    """For all the GPUs, or None without a price."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A step's estimated time, whose four parts add up to `seconds`, and its memory on each GPU."""

    compute_s: float
    memory_s: float
    launches_s: float
    """The kernels' fixed times, and the time that the device waits for Python."""
    communication_s: float
    """What the exchange of gradients and weights adds."""
    device_s: float
    """What is left with Python out of the way, as in a CUDA graph."""
    low_s: float
    high_s: float
    """Nine in ten published steps took between these two, where their source was left out of the fit."""
    memory: Mapping[str, int]
    """The bytes of weights, gradients, optimizer and activations at the peak."""
    fits: bool
    """Whether the peak fits, with room for CUDA's context and for fragmentation."""
    gpus: int
    uncounted: tuple[str, ...]
    """Operations that may take longer. Factorisations are counted at a product's rate, and the rest of these
    by their bytes alone."""

    @property
    def seconds(self) -> float:
        """The time of the whole step."""
        return self.compute_s + self.memory_s + self.launches_s + self.communication_s

    @property
    def peak_bytes(self) -> int:
        """The most that tensors take at once, as `torch.cuda.max_memory_allocated` gives it."""
        return sum(self.memory.values())

    @property
    def bound_by(self) -> Bound:
        """Which of the four parts is the largest."""
        parts: dict[Bound, float] = {
            "launches": self.launches_s,
            "memory": self.memory_s,
            "compute": self.compute_s,
            "communication": self.communication_s,
        }
        return max(parts, key=parts.__getitem__)

    def job(self, steps: float, price_per_hour: float | None = None) -> Job:
        """Return the time and price of this many steps. The price is in dollars for one GPU."""
        require_number("steps", steps, zero=True)
        if price_per_hour is not None:
            require_number("price_per_hour", price_per_hour, zero=True)
        hours, low, high = (steps * each / 3600 for each in (self.seconds, self.low_s, self.high_s))
        dollars = None if price_per_hour is None else hours * self.gpus * price_per_hour
        return Job(hours=hours, low_hours=low, high_hours=high, dollars=dollars)


def room_bytes(gpu: Gpu) -> float:
    """Return the most that a step's tensors can take."""
    return (gpu.memory_bytes - _CONTEXT_BYTES) / (1 + _FRAGMENTATION)


def band_name(parts: Parts, compiled: bool) -> str:
    """Steps that wait for Python depend on a host that we do not know, and so have a band of their own."""
    if parts.device_s < 0.8 * parts.seconds:
        return "host"
    return "compiled" if compiled else "eager"


def peak_of(operations: pd.DataFrame, layout: Layout, *, bf16: bool, compiled: bool) -> dict[str, int]:
    held = held_bytes(operations, layout, bf16=bf16, compiled=compiled)
    if operations.empty:
        return dict.fromkeys(held, 0)
    peak = np.sum(list(held.values()), axis=0).argmax()
    return {kind: round(sizes[peak]) for kind, sizes in held.items()}


def estimate_step(
    operations: pd.DataFrame,
    gpu: str | Path | Gpu,
    *,
    bf16: bool = False,
    compiled: bool = False,
    gpus: int = 1,
    sharding: Sharding = "none",
    accumulation: int = 1,
) -> Estimate:
    """Estimate `record_operations`' table on a GPU, or on a CPU from `hwbed measure`.

    With `bf16`, every float32 tensor is taken to be bfloat16. With `compiled`, small kernels are fused as by
    torch.compile. The table is one micro-batch on one of `gpus` GPUs, and a step has `accumulation` of them
    before its optimiser. `sharding` is `none` (DDP), `optimizer`, `gradients` or `full` (FSDP).
    """
    require_operations(operations)
    gpu, layout = gpu if isinstance(gpu, Gpu) else load_gpu(gpu), Layout(gpus, sharding, accumulation)
    layout.require_links(gpu)
    timeline = Timeline.of(operations, bf16=bf16, compiled=compiled)
    parts = timeline.parts(Device.of(gpu), layout, fitted()["constants"])
    low, high = fitted()["bands"][band_name(parts, compiled)]
    memory = peak_of(operations, layout, bf16=bf16, compiled=compiled)
    uncounted = operations["flops"].isna() | operations["operation"].isin(list(FACTORISATIONS))
    return Estimate(
        **parts._asdict(),
        low_s=low * parts.seconds,
        high_s=high * parts.seconds,
        memory=memory,
        fits=sum(memory.values()) <= room_bytes(gpu),
        gpus=gpus,
        uncounted=tuple(operations["operation"][uncounted & operations["kernel"]].unique()),
    )
