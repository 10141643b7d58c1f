"""The settings of the `calibration` study."""

from typing import Annotated, Any

from pydantic import Field

from hwbed.core.hardware.gpu import Gpu
from hwbed.core.settings import Sources, one_of
from hwbed.sim.calibration.published import recipe
from hwbed.sim.calibration.settings import MeasuredServer, Measurement, with_folders_opened


class Calibrate(MeasuredServer):
    """Fit a GPU profile's constants to measurements; write profile.yaml and a fit report."""

    gpu: Gpu
    """The GPU that was measured: a shipped name, or a profile with at least its datasheet figures."""
    measurements: tuple[Measurement, ...] = Field(default=(), min_length=1)
    """By default the published ones of a shipped GPU, from the folder that HWBED_DATA names."""
    start: Annotated[str, one_of("start", "profile", "datasheet")] = "profile"
    """profile keeps the GPU's constants where the data says nothing; datasheet discards them first."""
    slowdowns: Annotated[str, one_of("slowdowns", "fitted", "neutral")] = "fitted"
    """fitted blames a miss in steps or runs on their stack. neutral blames the GPU's own constants."""
    name: str | None = None
    """The new profile's name. By default the GPU's, with -calibrated."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        if "measurements" not in data and "gpu" in data:
            return recipe(data["gpu"]) | data
        return data | {"measurements": with_folders_opened(data.get("measurements", ()), sources)}
