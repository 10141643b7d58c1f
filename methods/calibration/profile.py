"""From a fit to a GPU profile: its constants, what they cover, and their sources."""

from collections.abc import Sequence

import numpy as np

from hwbed.core.calibration import HOST_CONSTANTS, Bands, Calibration, Coverage
from hwbed.core.errors import InputError
from hwbed.core.gpu import Gpu
from hwbed.methods.calibration.fit import Fit
from hwbed.methods.calibration.samples import RUN, WHOLE, Samples
from hwbed.sim.constants import own_constants
from hwbed.sim.trust import coverage_of

_MOST_NAMED = 16


def stack_of(data: Sequence[Samples], gpu: Gpu, otherwise: str) -> str:
    """Return the stack whose host times the fit starts from, and may change."""
    stacks = sorted({part.stack for part in data if part.kind in WHOLE and part.stack})
    if len(stacks) > 1:
        raise InputError(
            "a profile holds the host times of one stack, and these steps and runs are of "
            f"{' and '.join(stacks)}. Calibrate each apart.",
            key=("measurements",),
        )
    return stacks[0] if stacks else gpu.calibration.stack or otherwise


def uncalibrated(gpu: Gpu) -> Gpu:
    """Return the GPU as its datasheet alone describes it."""
    kernel = Calibration(attention_kernel=gpu.calibration.attention_kernel)
    sources = {key: text for key, text in gpu.sources.items() if key != "calibration"}
    return gpu.model_copy(
        update={"calibration": kernel, "coverage": (), "measured_on": None, "sources": sources}
    )


def calibrated(gpu: Gpu, name: str, stack: str, data: Sequence[Samples], found: Fit) -> Gpu:
    values = own_constants(gpu, stack) | {
        key: _rounded(getattr(found.constants, key)) for key in found.determined
    }
    if values.keys() & set(HOST_CONSTANTS):
        values["stack"] = stack
    files = list(dict.fromkeys(part.file.path.name for part in data if part.file))
    named = ", ".join(files[:_MOST_NAMED]) + (
        f" and {len(files) - _MOST_NAMED} more" if len(files) > _MOST_NAMED else ""
    )
    earlier = f", starting from {gpu.measured_on}'s constants" if gpu.measured_on else ""
    stacks = sorted({part.stack for part in data if part.stack and part.extent.active_parameters_b})
    changes = {
        "base": None,
        "name": name,
        "measured_on": name,
        "calibration": Calibration.model_validate(values),
        "coverage": tuple(_coverage(gpu, each, data, found) for each in stacks),
        "sources": gpu.sources | {"calibration": f"fitted by `hwbed calibrate` to {named}{earlier}"},
    }
    return gpu.model_copy(update=changes)


def _rounded(value: float) -> float:
    return float(f"{round(value, 4):.3g}")


def _coverage(gpu: Gpu, stack: str, data: Sequence[Samples], found: Fit) -> Coverage:
    extents = [part.extent for part in data if part.stack == stack]
    sizes = [extent.active_parameters_b for extent in extents if extent.active_parameters_b]
    contexts, batches = [extent.context_tokens for extent in extents], [extent.decodes for extent in extents]
    features = {feature for extent in extents for feature in extent.features}
    errors, runs = dict(Bands()), {part.file.sha256[:12] for part in data if part.kind == RUN and part.file}
    if before := coverage_of(gpu, stack):
        sizes += before.active_parameters_b
        contexts.append(before.context_tokens)
        batches.append(before.decodes)
        features |= set(before.features)
        errors, runs = dict(before.errors), runs | set(before.runs)
    for part, held_out_s in zip(data, found.held_out_s, strict=True):
        if part.kind == RUN and part.stack == stack:
            for metric, miss in zip(part.labels, np.abs(np.log(held_out_s / part.measured_s)), strict=True):
                # Only the throughput and two means are fitted. The other bands must not be narrower.
                for band in {
                    metric,
                    metric.replace("mean", "p99"),
                    "mean_e2el" if metric != "mean_ttft" else metric,
                }:
                    errors[band] = max(errors[band], round(float(np.expm1(miss)), 3))
    return Coverage(
        stack=stack,
        active_parameters_b=(_rounded(min(sizes)), _rounded(max(sizes))),
        context_tokens=power_of_two(max(contexts)),
        decodes=power_of_two(max(batches)),
        features=tuple(sorted(features)),
        errors=Bands(**errors),
        runs=tuple(sorted(runs)),
    )


def power_of_two(count: int) -> int:
    """Round up, so that a rerun of a measured workload is not out of range by chance."""
    return 1 << max(count - 1, 0).bit_length()
