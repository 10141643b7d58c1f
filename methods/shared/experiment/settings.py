"""The settings that every workload has."""

from collections.abc import Iterator
from typing import Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key, suggest
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.settings import Because, Distinct, NonNegative, Positive, Settings
from hwbed.methods.shared.hardware_view.stored import ExperimentSetting

EXAMPLE_PRICES = {
    "a100-sxm": 1.6,
    "b200-sxm": 5.5,
    "h100-sxm": 2.8,
    "h200-sxm": 3.5,
    "l40s": 1.0,
    "rtx-pro-6000-server": 1.8,
    "rtx-pro-6000-workstation": 1.8,
}
"""The usual GPUs, with round figures in dollars a GPU-hour, which are nobody's quote."""


class HardwareView(Settings):
    """Estimates the time, memory and price of the method's job on GPUs, beside its baseline's."""

    gpus: Distinct[Gpu] = Field(default_factory=lambda: tuple(EXAMPLE_PRICES), validate_default=True)
    """Shipped names or profiles. By default, A100, H100, H200, B200, L40S and two RTX PRO 6000s."""
    prices: dict[str, Positive] = Field(default_factory=dict)
    """Dollars for one GPU-hour, by name, such as {h100-sxm: 2.4}. The default GPUs have examples."""
    worth: NonNegative = 0.05
    """The share of the baseline's price that you would pay on top for the method's gain."""
    only: bool = False
    """Skip the experiment, to see what a large one would cost. A model then needs only its config."""
    experiment: ExperimentSetting | None = None
    """An earlier run's folder. Its experiment gives the measured gain, and is not run again."""
    check: bool | None = None
    """Also time the steps here, with real weights, and report the estimate's error. By default, where an
    experiment runs on a GPU or has a `profile`."""
    profile: Gpu | None = None
    """This machine's profile: the gpu.yaml of `hwbed measure`. By default the check measures it."""

    @model_validator(mode="after")
    def _prices_its_own_gpus(self) -> Self:
        names = [gpu.name for gpu in self.gpus]
        for name in self.prices:
            if name not in names:
                message = f"'{name}' is not among hardware.gpus. {suggest(name, names)}"
                raise InputError(message, key=("prices", name))
        return self

    @property
    def is_alone(self) -> bool:
        """Whether the run has no experiment of its own."""
        return self.only or self.experiment is not None

    @property
    def needs_weights(self) -> bool:
        return not self.is_alone or bool(self.check)

    def is_checked(self, device: str) -> bool:
        if self.check is not None:
            return self.check
        return not self.is_alone and (device != "cpu" or self.profile is not None)

    def price_of(self, gpu: str) -> float | None:
        return self.prices.get(gpu) or EXAMPLE_PRICES.get(gpu.removesuffix(" (modified)"))

    def unused(self) -> Iterator[tuple[Key, str]]:
        if not self.is_checked("cuda"):
            yield ("profile",), Because("`check` is off", "set hardware.check to true")


class Workload(Settings):
    hardware: HardwareView = Field(default_factory=dict, validate_default=True)
