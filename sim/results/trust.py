"""How far to trust a serving result: its basis, and the error bands that held-out runs give it."""

import functools
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from hwbed.core.hardware.calibration import Bands, Reach
from hwbed.core.hardware.gpu import Gpu, load_gpu, shipped_gpus
from hwbed.core.io.documents import read_yaml
from hwbed.core.settings import validate
from hwbed.sim.deployment import Deployment
from hwbed.sim.results.calibrated import coverage_of, least_bands, speed_digest
from hwbed.sim.results.coverage import Extent, beyond
from hwbed.sim.results.widths import Traits, bands_of, shipped_widths

CALIBRATED, PUBLIC, CARRIED, DATASHEET = BASES = (
    "calibrated",
    "public runs",
    "carried over",
    "datasheet only",
)
_FEWEST_FAMILIES = 3


@functools.cache
def calibrated_bands() -> Bands:
    """Return what the accuracy study found on runs that the calibrated profiles were not fitted to."""
    return validate(
        Bands, read_yaml(Path(str(resources.files("hwbed.sim.results") / "bands.yaml")), is_shipped=True)
    )


@dataclass(frozen=True)
class Trust:
    basis: str
    """"calibrated", "public runs", "carried over" or "datasheet only"."""
    bands: Bands
    warnings: list[str]
    difference_bands: Bands
    """The same for its ratio to a result of the same GPU, stack and precision, which shares some error."""

    def columns(self) -> dict[str, str | float]:
        bands = {f"{metric}_band": band for metric, band in self.bands}
        differences = {f"{metric}_difference_band": band for metric, band in self.difference_bands}
        return {"basis": self.basis, **bands, **differences}


@functools.cache
def _shipped_digest(name: str, stack: str) -> str:
    return speed_digest(load_gpu(name), stack, 2)


def _ran_in_public(gpu: Gpu, stack: str) -> bool:
    """Say whether public runs were on this GPU, and it still has the speeds they were replayed with."""
    name, shipped = (gpu.base or gpu.name).lower(), set(shipped_gpus())
    # A fit renames a profile, and may leave its speeds under other stacks as they were.
    origins = shipped if gpu.fitted_to and name not in shipped else shipped & {name}
    digest = speed_digest(gpu, stack, 2)
    return any(digest == _shipped_digest(each, stack) for each in shipped_widths().gpus if each in origins)


def _outside(extent: Extent, traits: Traits, coverage: Reach) -> list[str]:
    return [*beyond(extent, coverage), *(["KV transfer between pools"] if traits.pools else [])]


def _uncalibrated_basis(gpu: Gpu, stack: str, traits: Traits, coverage: Reach | None) -> str:
    if not _ran_in_public(gpu, stack):
        return CARRIED if gpu.measured_on or coverage else DATASHEET
    return PUBLIC if traits.rarest <= 1 / (1 + _FEWEST_FAMILIES) and not traits.pools else CARRIED


def never_checked(features: list[str]) -> str:
    return f"No real run behind the error band had {' or '.join(features)}, so the error may be larger."


def judge(server: Deployment, extent: Extent, traits: Traits) -> Trust:
    gpu, stack = server.gpu, server.stack
    least = calibrated_bands().at_least(least_bands(gpu, stack))
    warnings: list[str] = []
    if coverage := coverage_of(gpu, stack):
        reasons = " and ".join(_outside(extent, traits, coverage))
        if not reasons:
            return Trust(CALIBRATED, least, warnings, least)
        warnings.append(
            f"This leaves the range that {gpu.name} is calibrated for, with {reasons}. It gets a wider band."
        )
    unchecked = ["a CPU"] if gpu.arch.vendor == "cpu" else []
    if unchecked := [*unchecked, *beyond(extent, Reach.model_construct(**shipped_widths().reach))]:
        warnings.append(never_checked(unchecked))
    basis = _uncalibrated_basis(gpu, stack, traits, coverage)
    bands, differences = bands_of(server, traits, is_datasheet=basis == DATASHEET)
    return Trust(basis, bands.at_least(least), warnings, differences.at_least(calibrated_bands()))
