"""How far to trust a serving result: its basis, and the error band that held-out runs give that basis."""

import functools
import hashlib
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from hwbed.core.hardware.calibration import Bands, Coverage, Reach
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import read_yaml
from hwbed.core.settings import Settings, validate
from hwbed.sim.cost.constants import own_constants, same_release
from hwbed.sim.results.coverage import Extent, beyond
from hwbed.sim.stacks.stack import load_stack

CALIBRATED, CARRIED, DATASHEET = BASES = ("calibrated", "carried over", "datasheet only")


class HeldOut(Settings):
    """What the accuracy study found, as `bands.yaml` stores it."""

    bands: dict[str, Bands]
    """By basis."""
    checked: Reach
    """The sizes and features that the real runs cover, all together."""


@functools.cache
def held_out() -> HeldOut:
    return validate(HeldOut, read_yaml(Path(str(resources.files("hwbed.sim.results") / "bands.yaml"))))


@dataclass(frozen=True)
class Trust:
    basis: str
    """"calibrated", "carried over" or "datasheet only"."""
    bands: Bands
    warnings: list[str]

    def columns(self) -> dict[str, str | float]:
        return {"basis": self.basis} | {f"{metric}_band": band for metric, band in self.bands}


def speed_digest(gpu: Gpu, stack: str, gpus: int) -> str:
    """Digest all in a profile that sets a step's time. Profiles store this, so it must never change."""
    figures = own_constants(gpu, load_stack(stack)) | vars(gpu.tflops)
    figures |= {
        "memory_bandwidth_gb_s": gpu.memory_bandwidth_gb_s,
        "compute_capability": gpu.compute_capability,
        "l2_cache_mb": gpu.l2_cache_mb,
        "link": gpu.link.bandwidth_gb_s if gpu.link and gpus > 1 else None,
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
            gpu, stack, coverage.gpus
        ):
            return coverage
    return None


def basis_of(gpu: Gpu, stack: str, extent: Extent) -> str:
    coverage = coverage_of(gpu, stack)
    if coverage and not any(beyond(extent, coverage)):
        return CALIBRATED
    return CARRIED if gpu.measured_on or coverage else DATASHEET


def provenance(gpu: Gpu, stack: str) -> str:
    """Say where a GPU's constants come from, in words that follow its name."""
    if coverage_of(gpu, stack):
        return f"is calibrated for {stack}"
    if others := [each.stack for each in gpu.coverage if coverage_of(gpu, each.stack)]:
        return f"is calibrated for {others[0]}, and carried over to {stack}"
    if gpu.coverage:
        return f"differs from {gpu.measured_on} as calibrated, and has its constants carried over"
    if gpu.measured_on == gpu.name:
        return "has measured constants, but too few whole steps or runs, so the rest is carried over"
    if gpu.measured_on:
        return f"has its constants carried over from {gpu.measured_on}"
    return "is known by its datasheet only, and takes the constants typical of its generation"


def never_checked(features: list[str]) -> str:
    return f"No real run behind the error band had {' or '.join(features)}, so the error may be larger."


def judge(gpu: Gpu, stack: str, extent: Extent) -> Trust:
    basis, coverage, warnings = basis_of(gpu, stack, extent), coverage_of(gpu, stack), []
    bands = held_out().bands[basis].at_least(gpu.held_out_errors)
    if coverage and basis != CALIBRATED:
        reasons = " and ".join(beyond(extent, coverage))
        warnings.append(
            f"This leaves the range that {gpu.name} is calibrated for, with {reasons}. It gets the wider "
            "band of a carried-over result."
        )
    if basis != CALIBRATED:
        unchecked = ["a CPU"] if gpu.compute_capability == 0 else []
        unchecked += beyond(extent, held_out().checked)
        if unchecked:
            warnings.append(never_checked(unchecked))
    return Trust(basis, bands, warnings)
