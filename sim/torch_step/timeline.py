"""A step's time: Python queues kernels, the GPU runs them, and collectives run beside them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.sim.torch_step.constants import Constants
from hwbed.sim.torch_step.kernels import Device, Floats, Kernels, kernel_times
from hwbed.sim.torch_step.parallel import Layout, exposed_seconds
from hwbed.sim.torch_step.table import Parameters

OPERATION_US = 10.0
"""A CPU's time for one operation where its profile has none."""

Flags = NDArray[np.bool_]


class Parts(NamedTuple):
    compute_s: float
    memory_s: float
    launches_s: float
    communication_s: float
    device_s: float

    @property
    def seconds(self) -> float:
        return self.compute_s + self.memory_s + self.launches_s + self.communication_s


def queued_seconds(host_s: Floats, kernels_s: Floats, waits: Flags) -> float:
    """Python queues kernels and runs ahead of the GPU, until it needs a result.

    Between two waits, the GPU ends at the latest of these: a kernel's launch, plus all the work from it on.
    """
    if not len(host_s):
        return 0.0
    starts = np.flatnonzero(np.concatenate([[True], waits[:-1]]))
    launched, done = np.cumsum(host_s), np.cumsum(kernels_s)
    latest = np.maximum.reduceat(launched - done + kernels_s, starts)
    ends = np.append(starts[1:], len(host_s)) - 1
    return float((latest + done[ends] - (launched - host_s)[starts]).sum())


@dataclass(frozen=True)
class Timeline:
    """A recorded step, in the form that is timed. The arrays have an entry for each kernel."""

    kernels: Kernels
    others: Floats
    """The views and other operations of the host's since the kernel before. The last entry is those after."""
    calls: Floats
    tensors: Floats
    waits: Flags
    backward: Flags
    optimizer: Flags
    on_weights: Flags
    held: Parameters

    @classmethod
    def of(cls, operations: pd.DataFrame, *, bf16: bool = False, compiled: bool = False) -> Self:
        places = np.flatnonzero(operations["kernel"].to_numpy(bool))
        rows = operations.iloc[places]
        kernels = Kernels.of(rows, bf16=bf16, compiled=compiled)
        others = np.diff(places, prepend=-1, append=len(operations)) - 1.0
        optimizer = (rows["phase"] == "optimizer").to_numpy()
        held = Parameters.of(operations)
        if bf16 and len(operations):
            share = operations["live_float32"].max() / max(operations["live_bytes"].max(), 1)
            held = Parameters(*(round(size * (1 - share / 2)) for size in held))
        return cls(
            kernels,
            others * np.append(optimizer, True) if compiled else others,
            np.minimum(kernels.launches, 1),
            rows["tensors"].to_numpy(float) - 1,
            rows["waits"].to_numpy(bool),
            (rows["phase"] == "backward").to_numpy(),
            optimizer,
            rows["on_weights"].to_numpy(bool),
            held,
        )

    def _host_seconds(self, device: Device, constants: Constants) -> tuple[Floats, float]:
        """Return the host's time before each kernel, and after the last."""
        own = device.gpu.eager.operation_us or (OPERATION_US if device.is_cpu else None)
        call_us, view_us = (own, own) if own else (constants["host.kernel_us"], constants["host.view_us"])
        host_us = (
            self.calls * call_us + self.others[:-1] * view_us + self.tensors * constants["host.tensor_us"]
        )
        return host_us * 1e-6, self.others[-1] * view_us * 1e-6

    def parts(self, device: Device, layout: Layout, constants: Constants) -> Parts:
        work_s, fixed_s, by_compute = kernel_times(self.kernels, device, constants)
        if layout.share("optimizer") < 1:
            divided = self.on_weights if layout.share("gradients") < 1 else self.optimizer
            work_s = np.where(divided, work_s / layout.gpus, work_s)
        host_s, after_s = self._host_seconds(device, constants)
        kernels_s = work_s + fixed_s
        busy_s = kernels_s if device.is_cpu else kernels_s + self.waits * constants["host.wait_us"] * 1e-6

        def seconds(chosen: Flags | slice) -> float:
            if device.is_cpu:  # Python and the kernels take turns.
                return float((host_s + busy_s)[chosen].sum())
            return queued_seconds(host_s[chosen], busy_s[chosen], self.waits[chosen])

        total_s = seconds(slice(None))
        total_s = total_s + after_s if device.is_cpu else max(total_s, host_s.sum() + after_s)
        # Gradients are clipped and cleared once a step, whichever side of the optimiser that is on.
        once = self.optimizer | (self.on_weights & (np.cumsum(self.backward[::-1])[::-1] == 0))
        once = once if self.backward.any() else self.optimizer
        repeats = np.where(once, 1, layout.accumulation)
        if layout.accumulation > 1:
            total_s += (layout.accumulation - 1) * seconds(~once)
        communication_s = 0.0
        if layout.gpus > 1:
            passes_s = seconds(~once & ~self.backward), seconds(self.backward)
            communication_s = exposed_seconds(layout, self.held, device, constants, *passes_s)
        compute_s, all_work_s = float(work_s @ (repeats * by_compute)), float(work_s @ repeats)
        device_s = float(kernels_s @ repeats) + communication_s
        return Parts(compute_s, all_work_s - compute_s, total_s - all_work_s, communication_s, device_s)
