"""The hardware view's cell: records the steps of a method and its baseline, and costs both jobs on GPUs."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.study import Context, Result
from hwbed.methods.shared.experiment.settings import Workload
from hwbed.methods.shared.hardware_view import costs
from hwbed.methods.shared.hardware_view.costs import Recorded
from hwbed.methods.shared.hardware_view.jobs import Costing, Step, Terms
from hwbed.sim.torch_step.estimate import Estimate, estimate_step

_ROUNDS = 3
_POOR_RATIO = 2


@dataclass(frozen=True)
class View:
    settings: Workload
    costing: Costing

    def run(self, context: Context) -> Result:
        is_checked = self.settings.hardware.is_checked(context.device)
        if is_checked:
            self._require_own_profile(context.device)
        device = "meta" if self.costing.weightless else context.device
        terms, steps = self._jobs(replace(context, device=device))
        recorded = []
        for step in steps:
            recorded.append(costs.record(step, terms, device))
            context.progress(len(recorded) / (len(steps) + 1))
        taken, rows, jobs, rough = costs.taken_at(recorded, terms, terms.batch), [], [], set[str]()
        gpus = self.settings.hardware.gpus
        for gpu, largest in zip(gpus, costs.largest_batches(recorded, terms, gpus), strict=True):
            estimates = costs.estimates_of(taken, gpu)
            jobs.append(
                {"gpu": gpu.name, **costs.job_costs(taken, estimates, terms, gpu), "largest_batch": largest}
            )
            for step, estimate in zip(steps, estimates, strict=True):
                rows.append({"step": step.name, "gpu": gpu.name} | _figures(step, estimate))
                rough.update(estimate.uncounted)
        tables = {
            "hardware_view": pd.DataFrame(rows),
            "hardware_operations": pd.concat(map(_by_operation, recorded), ignore_index=True),
        }
        warnings = []
        if rough:
            warnings.append(
                f"The hardware view has only a rough cost for {', '.join(sorted(rough))}, "
                "so the jobs may take longer."
            )
        if is_checked:
            checked, doubts = self._checked(context)
            tables |= {"hardware_view_check": checked} if len(checked) else {}
            warnings += doubts
        crossover = pd.DataFrame(
            self._crossover(recorded, terms, jobs), columns=["gpu", "batch", *costs.PRICED]
        )
        details = {"terms": asdict(terms), "jobs": pd.DataFrame(jobs), "crossover": crossover}
        return Result({}, tables, warnings=warnings, details=details)

    def _jobs(self, context: Context) -> tuple[Terms, list[Step]]:
        terms, steps = self.costing.jobs(self.settings, context)
        return terms, [step for step in steps if step.method or step.baseline]

    def _require_own_profile(self, device: str) -> None:
        own = self.settings.hardware.profile
        if own and (own.arch.vendor == "cpu") != (device == "cpu"):
            kind = "CPU" if own.arch.vendor == "cpu" else "GPU"
            raise InputError(
                f"{own.name} is a {kind}, and this run is on the {device}. For an estimate on it, "
                "list it under `gpus`.",
                key=("hardware", "profile"),
            )

    def _crossover(
        self, recorded: Sequence[Recorded], terms: Terms, jobs: Sequence[dict[str, Any]]
    ) -> Iterator[dict[str, Any]]:
        """Follow each GPU up the batches, for as long as the job needs no more GPUs than the scenario's."""
        gpus = self.settings.hardware.gpus
        followed = {gpu.name: (gpu, job) for gpu, job in zip(gpus, jobs, strict=True)}
        for batch in costs.crossover_batches(terms):
            taken = costs.taken_at(recorded, terms, batch) if followed else []
            for name, (gpu, job) in list(followed.items()):
                found = (
                    job
                    if batch == terms.batch
                    else costs.job_costs(taken, costs.estimates_of(taken, gpu), terms, gpu)
                )
                if found["gpus"] == 1 or found["gpus"] <= job["gpus"]:
                    yield {"gpu": name, "batch": batch} | {key: found[key] for key in costs.PRICED}
                else:
                    del followed[name]

    def _checked(self, context: Context) -> tuple[pd.DataFrame, list[str]]:
        """Time each step with real tensors, beside its estimate for this machine."""
        import torch

        from hwbed.sim.calibration.eager import median_seconds
        from hwbed.sim.calibration.measure import measure
        from hwbed.sim.torch_step.record import record_operations

        device, rows, warnings = context.device, [], []
        profile = self.settings.hardware.profile or measure(device, quick=device == "cpu").gpu
        try:
            terms, steps = self._jobs(context)
            for step in steps:
                run = step.build(terms.batch).run
                run()
                operations = record_operations(run, as_cuda=device != "cpu")
                estimate, (measured_s,) = (
                    estimate_step(operations, profile),
                    median_seconds([run], device, _ROUNDS),
                )
                ratio = estimate.seconds / measured_s
                rows.append(
                    {
                        "step": step.name,
                        "profile": profile.name,
                        "operations": len(operations),
                        "gflop": operations["flops"].sum() / 1e9,
                        "gb": operations["bytes"].sum() / 1e9,
                        "bound_by": estimate.bound_by,
                        "estimated_ms": 1e3 * estimate.seconds,
                        "measured_ms": 1e3 * measured_s,
                        "error_percent": 100 * (ratio - 1),
                    }
                )
                if not 1 / _POOR_RATIO < ratio < _POOR_RATIO:
                    warnings.append(
                        f"On this machine the hardware view's estimate for '{step.name}' is {ratio:.2g} "
                        "times the measured time. The machine may be busy, or the step work outside torch."
                    )
        except torch.OutOfMemoryError:
            warnings.append(
                "This GPU ran out of memory, so some of the hardware view's steps were not timed."
            )
        return pd.DataFrame(rows), warnings


def _figures(step: Step, estimate: Estimate) -> dict[str, Any]:
    return {
        "in_method": float(step.method),
        "in_baseline": float(step.baseline),
        "estimated_ms": 1e3 * estimate.seconds,
        "low_ms": 1e3 * estimate.low_s,
        "high_ms": 1e3 * estimate.high_s,
        "peak_gb": estimate.peak_bytes / 1e9,
        "bound_by": estimate.bound_by,
        "compute_ms": 1e3 * estimate.compute_s,
        "memory_ms": 1e3 * estimate.memory_s,
        "launches_ms": 1e3 * estimate.launches_s,
        "without_python_ms": 1e3 * estimate.device_s,
    }


def _by_operation(recorded: Recorded) -> pd.DataFrame:
    totals = recorded.operations.groupby("operation").agg(
        calls=("kernel", "size"), kernels=("kernel", "sum"), flops=("flops", "sum"), bytes=("bytes", "sum")
    )
    table = totals.sort_values(["flops", "bytes"], ascending=False).reset_index()
    table.insert(0, "step", recorded.step.name)
    return table
