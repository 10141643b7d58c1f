"""The hardware view's cell: records each step, estimates it on GPUs, and checks the estimate here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.study import Context, Result
from hwbed.methods.shared.experiment.settings import Workload
from hwbed.sim.torch_step.estimate import estimate_step

Steps = Callable[[Any, Context], dict[str, Callable[[], object]]]
"""Takes the settings, and returns representative steps by name. Each must bear being called many times."""

_ROUNDS = 3
_POOR_RATIO = 2


@dataclass(frozen=True)
class View:
    settings: Workload
    steps: Steps

    def run(self, context: Context) -> Result:
        from hwbed.sim.torch_step.record import record_operations

        own = self.settings.hardware.profile
        if (
            own
            and self.settings.hardware.is_checked
            and (own.arch.vendor == "cpu") != (context.device == "cpu")
        ):
            kind = "CPU" if own.arch.vendor == "cpu" else "GPU"
            raise InputError(
                f"{own.name} is a {kind}, and this run is on the {context.device}. For an estimate on it, "
                "list it under `gpus`.",
                key=("hardware", "profile"),
            )
        steps, recorded = self.steps(self.settings, context), {}
        for name, step in steps.items():
            step()  # The first call also makes caches and optimizer state.
            recorded[name] = record_operations(step)
            context.progress(len(recorded) / len(steps) / 2)
        tables = {
            "hardware_view": pd.DataFrame(self._estimates(recorded)),
            "hardware_operations": pd.concat(
                map(_by_operation, recorded, recorded.values()), ignore_index=True
            ),
        }
        warnings = [
            f"The hardware view has only a rough cost for {', '.join(names)}, so '{name}' may take longer."
            for name, rows in recorded.items()
            if (names := estimate_step(rows, self.settings.hardware.gpus[0]).uncounted)
        ]
        if self.settings.hardware.is_checked:
            tables["hardware_view_check"] = checked = self._checked(steps, recorded, context.device)
            ratios = checked["estimated_ms"] / checked["measured_ms"]
            warnings += [
                f"On this machine the hardware view's estimate for '{name}' is {ratio:.2g} times the "
                "measured time. The machine may be busy, or the step may work outside torch."
                for name, ratio in zip(steps, ratios, strict=True)
                if not 1 / _POOR_RATIO < ratio < _POOR_RATIO
            ]
        return Result({}, tables, warnings=warnings)

    def _estimates(self, recorded: dict[str, pd.DataFrame]) -> Iterator[dict[str, Any]]:
        for name, operations in recorded.items():
            for gpu in self.settings.hardware.gpus:
                estimate = estimate_step(operations, gpu)
                yield {
                    "step": name,
                    "gpu": gpu.name,
                    "estimated_ms": 1e3 * estimate.seconds,
                    "bound_by": estimate.bound_by,
                    "compute_ms": 1e3 * estimate.compute_s,
                    "memory_ms": 1e3 * estimate.memory_s,
                    "launches_ms": 1e3 * estimate.launches_s,
                    "in_bf16_ms": 1e3 * estimate_step(operations, gpu, bf16=True).seconds,
                    "without_python_ms": 1e3 * estimate.device_s,
                }

    def _checked(
        self, steps: dict[str, Callable[[], object]], recorded: dict[str, pd.DataFrame], device: str
    ) -> pd.DataFrame:
        from hwbed.sim.calibration.eager import median_seconds
        from hwbed.sim.calibration.measure import measure

        profile: Gpu = self.settings.hardware.profile or measure(device, quick=device == "cpu").gpu
        estimates = [estimate_step(operations, profile) for operations in recorded.values()]
        table = pd.DataFrame(
            {
                "step": list(steps),
                "profile": profile.name,
                "operations": [len(operations) for operations in recorded.values()],
                "gflop": [operations["flops"].sum() / 1e9 for operations in recorded.values()],
                "gb": [operations["bytes"].sum() / 1e9 for operations in recorded.values()],
                "bound_by": [estimate.bound_by for estimate in estimates],
                "estimated_ms": [1e3 * estimate.seconds for estimate in estimates],
                "measured_ms": [1e3 * each for each in median_seconds(list(steps.values()), device, _ROUNDS)],
            }
        )
        return table.assign(error_percent=100 * (table["estimated_ms"] / table["measured_ms"] - 1))


def _by_operation(step: str, operations: pd.DataFrame) -> pd.DataFrame:
    totals = operations.groupby("operation").agg(
        calls=("kernel", "size"), kernels=("kernel", "sum"), flops=("flops", "sum"), bytes=("bytes", "sum")
    )
    table = totals.sort_values(["flops", "bytes"], ascending=False).reset_index()
    table.insert(0, "step", step)
    return table
