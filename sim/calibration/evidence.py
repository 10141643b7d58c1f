"""What a fit's measurements entitle its profile to claim: a calibrated range, and a floor for its bands."""

from collections.abc import Sequence

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.hardware.calibration import Bands, Coverage
from hwbed.core.hardware.gpu import Gpu
from hwbed.sim.calibration.samples import RUN, WHOLE, Samples
from hwbed.sim.cost.constants import same_release
from hwbed.sim.results.calibrated import coverage_of, speed_digest
from hwbed.sim.results.coverage import Extent
from hwbed.sim.stacks.stack import load_stack

POOR_FIT = 0.25
_LEAST_WORKLOADS = 4  # With fewer, the host, the weights and the KV cache cannot be told apart.


def with_evidence(
    fitted: Gpu, start: Gpu, data: Sequence[Samples], held_out_s: Sequence[Floats], notes: list[str]
) -> Gpu:
    errors, sound = {"vllm": start.held_out_errors, **start.held_out_errors_by_engine}, list[Samples]()
    for part, predicted_s in zip(data, held_out_s, strict=True):
        if not part.stack:
            continue
        misses = _misses(part, predicted_s)
        if part.kind in WHOLE:
            engine = load_stack(part.stack).engine
            errors[engine] = misses.at_least(errors.get(engine, Bands()))
        if misses.mean_e2el <= POOR_FIT:
            sound.append(part)
        elif part.file:
            notes.append(
                f"{part.file.path.name} ({part.kind.name.lower()}) has a result that is predicted "
                f"{misses.mean_e2el:.0%} off when held out. That result adds nothing to the calibrated "
                "range. Check its GPU, model and engine."
            )
    coverage = {each.stack: each for each in start.coverage}
    for stack in sorted({part.stack for part in sound if part.stack and part.extent.active_parameters_b}):
        rules = load_stack(stack)
        parts, before = (
            [part for part in sound if same_release(str(part.stack), rules)],
            coverage_of(start, stack),
        )
        workloads = len({part.workload for part in parts})
        if before or workloads >= _LEAST_WORKLOADS or any(part.kind != RUN for part in parts):
            coverage = {name: each for name, each in coverage.items() if not same_release(name, rules)}
            coverage[stack] = _coverage(fitted, stack, parts, before)
        else:
            notes.append(
                f"Runs of {workloads} workload(s) are too few to count as calibrated. Measure at least "
                f"{_LEAST_WORKLOADS}, which differ twofold in lengths or concurrency."
            )
    whole = {part.digest for part in data if part.kind in WHOLE}
    if seen := whole & set(start.fitted_to):
        notes.append(
            f"{start.name} was already fitted to {len(seen)} of these measurements, so their errors are not "
            "truly held out. Start from a profile that was not, or set `start: datasheet`."
        )
    changes = {
        "coverage": tuple(coverage.values()),
        "held_out_errors": errors.pop("vllm"),
        "held_out_errors_by_engine": errors,
        "fitted_to": tuple(sorted(whole | set(start.fitted_to))),
    }
    fitted = fitted.model_copy(update=changes)
    notes += [
        f"The constants changed, so results under {stack} now count as carried over."
        for stack in coverage
        if coverage_of(start, stack) and not coverage_of(fitted, stack)
    ]
    return fitted


def _misses(part: Samples, predicted_s: Floats) -> Bands:
    """Return the least bands that would have covered these measurements."""
    misses = np.expm1(np.abs(np.log(predicted_s / part.measured_s)))
    if part.kind == RUN:
        by_metric = dict(zip((name.replace("median", "mean") for name in part.labels), misses, strict=True))
    else:  # The median passes over the pauses of an idle server.
        median = np.quantile(misses, 0.5, weights=part.weights, method="inverted_cdf")
        by_metric = dict.fromkeys(("throughput", "mean_tpot", "mean_ttft"), median)
    # No percentile is fitted. Their bands must not be narrower than the means'.
    by_metric["mean_e2el"] = max(by_metric.get(name, 0) for name in ("throughput", "mean_tpot", "mean_e2el"))
    by_metric |= {f"p99_{name}": by_metric.get(f"mean_{name}", 0) for name in ("ttft", "tpot")}
    return Bands(**{name: round(float(miss), 3) for name, miss in by_metric.items()})


def _coverage(gpu: Gpu, stack: str, parts: Sequence[Samples], before: Coverage | None) -> Coverage:
    extents = [part.extent for part in parts]
    sizes = [extent.active_parameters_b for extent in extents if extent.active_parameters_b]
    sizes += before.active_parameters_b if before else ()
    reaches: list[Extent | Coverage] = [*extents, *([before] if before else [])]
    gpus = max(reach.gpus for reach in reaches)
    return Coverage(
        stack=stack,
        cost_version=2,
        holds_for=speed_digest(gpu, stack, gpus),
        active_parameters_b=(rounded(min(sizes)), rounded(max(sizes))),
        context_tokens=power_of_two(max(reach.context_tokens for reach in reaches)),
        decodes=power_of_two(max(reach.decodes for reach in reaches)),
        gpus=gpus,
        features=tuple(sorted({feature for reach in reaches for feature in reach.features})),
    )


def rounded(value: float) -> float:
    return float(f"{round(value, 4):.3g}")


def power_of_two(count: int) -> int:
    """Round up, so that a rerun of a measured workload is not out of range by chance."""
    return 1 << max(count - 1, 0).bit_length()
