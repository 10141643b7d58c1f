"""The work of `hwbed measure` and `hwbed calibrate`: their files, and the scenario that calibration runs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hwbed.core.errors import InputError, require_packages
from hwbed.core.hardware.gpu import profile_text
from hwbed.execution.provenance import choose_device
from hwbed.storage.result_folder import require_writable

if TYPE_CHECKING:
    from hwbed.sim.calibration.measure import Measured

_DATASHEET = "gpu.yaml"
_FILES = (_DATASHEET, "copy.csv", "gemm.csv", "attention.csv")


def measure_into(folder: Path, device: str, quick: bool, progress: Callable[[float], None]) -> "Measured":
    require_packages("`hwbed measure` needs torch", "torch")
    device = choose_device(device)
    require_writable(folder)
    for name in _FILES:  # Measurements may have cost GPU time, so none is ever replaced.
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists. Move it, or choose another --out.")
    from hwbed.sim.calibration.measure import measure

    measured = measure(device, quick=quick, progress=progress)
    for name, table in measured.tables.items():
        table.to_csv(folder / f"{name}.csv", index=False, float_format="%.6g", lineterminator="\n")
    (folder / _DATASHEET).write_text(profile_text(measured.gpu), encoding="utf-8")
    return measured


def calibration_scenario(
    files: Sequence[Path], gpu: str | None, model: str | None, stack: str | None
) -> dict[str, Any]:
    """Return the command's scenario. Without a GPU, use the one that `hwbed measure` described."""
    beside = [(file if file.is_dir() else file.parent) / _DATASHEET for file in files]
    chosen = gpu or next((path for path in beside if path.is_file()), None)
    if chosen is None:
        raise InputError("give --gpu: a shipped name, or a profile with the datasheet's figures.")
    keys = {
        "study": "calibration",
        "gpu": chosen,
        "measurements": list(files),
        "model": model,
        "stack": stack,
    }
    return {key: value for key, value in keys.items() if value}
