"""Whether a profile's calibration still holds for a stack."""

import hashlib

from hwbed.core.hardware.calibration import FEATURES, FLASH_2, Bands, Coverage
from hwbed.core.hardware.gpu import Gpu
from hwbed.sim.cost.constants import attention_kernel, given_constants, has_fabric, same_release
from hwbed.sim.stacks.stack import load_stack


def speed_digest(gpu: Gpu, stack: str, gpus: int, cost_version: int = 2) -> str:
    """Digest all in a profile that sets a step's time. Profiles store this, so it must never change."""
    figures = given_constants(gpu, load_stack(stack)) | vars(gpu.tflops)
    figures |= {
        "memory_bandwidth_gb_s": gpu.memory_bandwidth_gb_s,
        "compute_capability": gpu.compute_capability,
        "l2_cache_mb": gpu.l2_cache_mb,
        "link": gpu.link.bandwidth_gb_s if gpu.link and gpus > 1 else None,
    }
    if cost_version > 1:
        link = gpu.link if gpus > 1 else None
        figures |= {
            "architecture": gpu.arch.name,
            "gpus_per_node": link.gpus_per_node if link else None,
            "between_nodes_gb_s": link.between_nodes_gb_s if link and gpus > link.gpus_per_node else None,
        }
    text = " ".join(
        f"{name}={value if isinstance(value, str) else float(value)}"
        for name, value in sorted(figures.items())
        if value is not None
    )
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _as_fitted(gpu: Gpu, stack: str) -> Coverage | None:
    """Return the stack's coverage, if the profile's speeds and constants are still those that were fitted."""
    for each in gpu.coverage:
        digest = speed_digest(gpu, stack, each.gpus, each.cost_version)
        if same_release(each.stack, load_stack(stack)) and each.holds_for == digest:
            return each
    return None


def _still_valid(gpu: Gpu, coverage: Coverage) -> tuple[Coverage | None, list[str]]:
    """Return the part of a coverage where today's step cost gives what was fitted, and what differs."""
    if coverage.cost_version > 1:
        return coverage, []
    rules = load_stack(coverage.stack)
    if rules.async_scheduling:  # A request now waits a step longer for its first token.
        return None, ["asynchronous scheduling"]
    changed = {"moe", "mla"}
    if attention_kernel(gpu, rules) == FLASH_2 != attention_kernel(gpu, rules, fp8_kv=True):
        changed.add("fp8-kv")
    lost = [FEATURES[name] for name in coverage.features if name in changed]
    gpus = min(coverage.gpus, gpu.link.gpus_per_node) if gpu.link and has_fabric(gpu) else 1
    if gpus < coverage.gpus:
        lost.append("traffic between hosts" if has_fabric(gpu) else "traffic over PCIe")
    features = tuple(name for name in coverage.features if name not in changed)
    return coverage.model_copy(update={"features": features, "gpus": gpus}), lost


def coverage_of(gpu: Gpu, stack: str) -> Coverage | None:
    coverage = _as_fitted(gpu, stack)
    return _still_valid(gpu, coverage)[0] if coverage else None


def least_bands(gpu: Gpu, stack: str) -> Bands:
    """Return the errors that the profile's own fit showed. One engine's never widen vLLM's bands."""
    by_engine = gpu.held_out_errors_by_engine
    return gpu.held_out_errors.at_least(by_engine.get(load_stack(stack).engine, Bands()))


def provenance(gpu: Gpu, stack: str) -> str:
    """Say where a GPU's constants come from, in words that follow its name."""
    if fitted := _as_fitted(gpu, stack):
        if lost := _still_valid(gpu, fitted)[1]:
            return (
                f"was calibrated for {stack} by an earlier hwbed, which timed {' and '.join(lost)} "
                "differently. Such results count as carried over until you calibrate it again"
            )
        return f"is calibrated for {stack}"
    if others := [each.stack for each in gpu.coverage if coverage_of(gpu, each.stack)]:
        return f"is calibrated for {others[0]}, and carried over to {stack}"
    if gpu.coverage:
        origin = gpu.measured_on or "its profile"
        return f"differs from {origin} as calibrated, and has its constants carried over"
    if gpu.measured_on == gpu.name:
        return "has measured constants, but too few whole steps or runs, so the rest is carried over"
    if gpu.measured_on:
        return f"has its constants carried over from {gpu.measured_on}"
    return "is known by its datasheet only, and takes the constants typical of its generation"
