"""From a fit to a GPU profile: its constants and their sources."""

from collections.abc import Sequence

from hwbed.core.errors import InputError
from hwbed.core.hardware.calibration import HOST_CONSTANTS, Bands, Calibration
from hwbed.core.hardware.gpu import Gpu
from hwbed.sim.calibration.evidence import rounded, with_evidence
from hwbed.sim.calibration.fit import Fit
from hwbed.sim.calibration.samples import WHOLE, Samples
from hwbed.sim.cost.constants import own_constants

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
    changes = {
        "calibration": Calibration(attention_kernel=gpu.calibration.attention_kernel),
        "measured_on": None,
        "coverage": (),
        "held_out_errors": Bands(),
        "fitted_to": (),
        "sources": {key: text for key, text in gpu.sources.items() if key != "calibration"},
    }
    return gpu.model_copy(update=changes)


def calibrated(gpu: Gpu, name: str, stack: str, data: Sequence[Samples], found: Fit, notes: list[str]) -> Gpu:
    before = gpu.calibration
    values = before.model_dump(exclude_none=True)
    if set(found.determined) & set(HOST_CONSTANTS):
        values = own_constants(gpu, stack) | {"stack": stack}
        if before.stack not in (None, stack):
            notes.append(f"The new profile has host times for {stack}, in place of those for {before.stack}.")
    values |= {key: rounded(getattr(found.constants, key)) for key in found.determined}
    files = list(dict.fromkeys(part.file.path.name for part in data if part.file))
    named = ", ".join(files[:_MOST_NAMED])
    if len(files) > _MOST_NAMED:
        named += f" and {len(files) - _MOST_NAMED} more"
    earlier = f", starting from {gpu.measured_on}'s constants" if gpu.measured_on else ""
    changes = {
        "base": None,
        "name": name,
        "measured_on": name,
        "calibration": Calibration.model_validate(values),
        "sources": gpu.sources | {"calibration": f"fitted by `hwbed calibrate` to {named}{earlier}"},
    }
    return with_evidence(gpu.model_copy(update=changes), gpu, data, found.held_out_s, notes)
