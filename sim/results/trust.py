"""How far to trust a serving result: its basis, and the error band that held-out runs give that basis."""

import functools
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from hwbed.core.hardware.calibration import Bands, Reach
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import read_yaml
from hwbed.core.settings import Settings, validate
from hwbed.sim.results.calibrated import coverage_of, least_bands
from hwbed.sim.results.coverage import Extent, beyond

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


def basis_of(gpu: Gpu, stack: str, extent: Extent) -> str:
    coverage = coverage_of(gpu, stack)
    if coverage and not any(beyond(extent, coverage)):
        return CALIBRATED
    return CARRIED if gpu.measured_on or coverage else DATASHEET


def never_checked(features: list[str]) -> str:
    return f"No real run behind the error band had {' or '.join(features)}, so the error may be larger."


def judge(gpu: Gpu, stack: str, extent: Extent) -> Trust:
    basis, coverage, warnings = basis_of(gpu, stack, extent), coverage_of(gpu, stack), []
    bands = held_out().bands[basis].at_least(least_bands(gpu, stack))
    if coverage and basis != CALIBRATED:
        reasons = " and ".join(beyond(extent, coverage))
        warnings.append(
            f"This leaves the range that {gpu.name} is calibrated for, with {reasons}. It gets the wider "
            "band of a carried-over result."
        )
    if basis != CALIBRATED:
        unchecked = ["a CPU"] if gpu.arch.vendor == "cpu" else []
        unchecked += beyond(extent, held_out().checked)
        if unchecked:
            warnings.append(never_checked(unchecked))
    return Trust(basis, bands, warnings)
