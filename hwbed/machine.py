"""What a run took of its machine: the processor's name, and the peaks of memory."""

import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple


class Peaks(NamedTuple):
    """The most that a process has held since it started. 0 where that is unknown."""

    memory_bytes: float
    gpu_memory_bytes: float


def _linux_field(file: str, name: str) -> str | None:
    path = Path("/proc", file)
    found = re.search(rf"^{name}\s*:\s*(.+)", path.read_text(), re.MULTILINE) if path.exists() else None
    return found[1] if found else None


def peaks(device: str) -> Peaks:
    memory = 0
    if held := _linux_field("self/status", "VmHWM"):  # Linux's getrusage would count a parent's peak too.
        memory = 1024 * int(held.split()[0])
    elif sys.platform == "darwin":
        import resource

        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch = sys.modules.get("torch")
    return Peaks(memory, torch.cuda.max_memory_allocated() if torch and device == "cuda" else 0)


def usage_record(device: str, most: Peaks) -> dict[str, object]:
    if device == "cuda":
        import torch

        name = torch.cuda.get_device_name()
    else:
        name = _linux_field("cpuinfo", "model name") or platform.processor() or platform.machine()
    return {
        "device": device,
        "device_name": name,
        "peak_memory_mb": round(most.memory_bytes / 1e6, 1) or None,
        "peak_gpu_memory_mb": round(most.gpu_memory_bytes / 1e6, 1) or None,
    }
