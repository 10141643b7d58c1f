"""Whether a profile's calibration still holds for a stack."""

import hashlib

from hwbed.core.hardware.calibration import Bands, Coverage
from hwbed.core.hardware.gpu import Gpu
from hwbed.sim.cost.constants import given_constants, same_release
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


def coverage_of(gpu: Gpu, stack: str) -> Coverage | None:
    for coverage in gpu.coverage:
        if same_release(coverage.stack, load_stack(stack)) and coverage.holds_for == speed_digest(
            gpu, stack, coverage.gpus, coverage.cost_version
        ):
            return coverage
    return None


def least_bands(gpu: Gpu, stack: str) -> Bands:
    """Return the errors that the profile's own fit showed. One engine's never widen vLLM's bands."""
    by_engine = gpu.held_out_errors_by_engine
    return gpu.held_out_errors.at_least(by_engine.get(load_stack(stack).engine, Bands()))


def provenance(gpu: Gpu, stack: str) -> str:
    """Say where a GPU's constants come from, in words that follow its name."""
    if coverage_of(gpu, stack):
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
