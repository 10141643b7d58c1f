"""Where torch does the work."""

import ctypes
import platform

import torch

from hwbed.core.errors import InputError


def usable_device(device: torch.device | str | None) -> torch.device:
    """None stands for CUDA where there is a GPU, and otherwise the CPU."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device must be 'cpu' or a CUDA device; got {device!r}.") from error
    if chosen.type != "cpu" and not (
        chosen.type == "cuda" and (chosen.index or 0) < torch.cuda.device_count()
    ):
        raise InputError(f"the device {chosen} is not available. Use 'cpu'.")
    return chosen


def release_freed_memory() -> None:
    """glibc keeps the pages of a freed tensor under 32 MB, and seldom finds another use for them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
