"""The settings that every workload has."""

from collections.abc import Iterator

from pydantic import Field

from hwbed.core.errors import Key
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.settings import Because, Distinct, Settings

USUAL_GPUS = (
    "a100-sxm",
    "b200-sxm",
    "h100-sxm",
    "h200-sxm",
    "l40s",
    "rtx-pro-6000-server",
    "rtx-pro-6000-workstation",
)


class HardwareView(Settings):
    """Records the torch operations of a representative step, and estimates its time on GPUs."""

    gpus: Distinct[Gpu] = Field(default_factory=lambda: USUAL_GPUS, validate_default=True)
    """Shipped names or profiles. By default, A100, H100, H200, B200, L40S and two RTX PRO 6000s."""
    check: bool | None = None
    """Also time the step here, and report the estimate's error on this machine. By default, unless `only`."""
    profile: Gpu | None = None
    """This machine's profile: the gpu.yaml of `hwbed measure`. By default it is measured during the run."""
    only: bool = False
    """Skip the experiment, to see what a large one would cost. Its steps still run twice."""

    @property
    def is_checked(self) -> bool:
        return not self.only if self.check is None else self.check

    def unused(self) -> Iterator[tuple[Key, str]]:
        if not self.is_checked:
            yield ("profile",), Because("`check` is off", "set hardware.check to true")


class Workload(Settings):
    hardware: HardwareView = Field(default_factory=dict, validate_default=True)
