"""What cells run on: the device, the versions of the code, and the memory that they took."""

import functools
import hashlib
import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

from hwbed.core.errors import InputError, require_choice
from hwbed.core.study import Study

DEVICES = ("auto", "cpu", "cuda")
_PACKAGES = ("hwbed", "numpy", "numba", "pandas", "scipy", "simpy", "ml_dtypes")
_EXTRAS = (
    *("torch", "transformers", "peft", "scikit-learn", "quantile-forest", "zuko"),
    *("stable-baselines3", "gymnasium", "mujoco", "cma", "ase", "pysz", "zfpy", "diffusers"),
)
OWN_PACKAGES = (
    "hwbed",
    *(f"hwbed.{name}" for name in ("serving", "methods", "sim", "emu", "core", "hw_profiles")),
)
"""In a checkout, each is a folder of its own. In an install, the first holds the others."""
_CODE = (".py", ".pyi", ".yaml", ".csv", ".json", ".cu", ".cuh")


@dataclass(frozen=True)
class Provenance:
    device: str
    device_name: str
    versions: dict[str, str]

    @classmethod
    def here(cls, study: Study, device: str) -> Self:
        device = choose_device("cpu" if device == "auto" and not study.uses_device else device)
        if device == "cuda":
            name = import_module("torch").cuda.get_device_name()
        else:
            name = _linux_field("cpuinfo", "model name") or platform.processor() or platform.machine()
        extras = [name for name in _EXTRAS if study.uses_device and any(metadata.distributions(name=name))]
        versions = {name: metadata.version(name) for name in (*_PACKAGES, *extras)}
        return cls(device, name, {"python": platform.python_version()} | versions)


def choose_device(asked: str) -> str:
    require_choice("device", asked, DEVICES)
    if asked == "cpu":
        return "cpu"
    found = find_spec("torch") is not None and import_module("torch").cuda.is_available()
    if asked == "cuda" and not found:
        raise InputError("--device cuda needs a GPU and a CUDA build of torch. Use --device cpu.")
    return "cuda" if found else "cpu"


def code_digest(study: Study) -> str:
    """Hash hwbed's files, and those of a study from another package. An edit changes no version number."""
    homes = {part.__module__.partition(".")[0] for part in (study.settings, study.run, study.cells)}
    return _digest(code_files(homes - {"__main__", "hwbed"}), _own_digest())


@functools.cache
def _own_digest() -> str:
    """It is taken once, since a process keeps running the code that it has loaded."""
    return _digest(code_files(OWN_PACKAGES))


def _digest(files: dict[str, Path], start: str = "") -> str:
    digest = hashlib.sha256(start.encode())
    for name, path in sorted(files.items()):
        digest.update(name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def code_files(packages: Iterable[str]) -> dict[str, Path]:
    """Return the files by their paths in an install, which are the same for a checkout."""
    files = {}
    for spec in filter(None, map(find_spec, packages)):
        for folder in spec.submodule_search_locations or ():
            for path in Path(folder).rglob("*.*"):
                if path.suffix in _CODE:
                    files[Path(*spec.name.split("."), path.relative_to(folder)).as_posix()] = path
        if not spec.submodule_search_locations and spec.origin and spec.has_location:
            files[spec.name] = Path(spec.origin)
    return {name: path for name, path in files.items() if not name.startswith("hwbed/scenarios/")}


class Peaks(NamedTuple):
    """The most that a process has held since it started. 0 where that is unknown."""

    memory_bytes: float
    gpu_memory_bytes: float

    def with_those_of(self, *others: "Peaks") -> "Peaks":
        return Peaks(*map(max, zip(self, *others, strict=True)))

    def record(self) -> dict[str, float | None]:
        return {
            "peak_memory_mb": round(self.memory_bytes / 1e6, 1) or None,
            "peak_gpu_memory_mb": round(self.gpu_memory_bytes / 1e6, 1) or None,
        }


def peaks(device: str, _: Any = None) -> Peaks:
    memory = 0
    if held := _linux_field("self/status", "VmHWM"):  # Linux's getrusage would count a parent's peak too.
        memory = 1024 * int(held.split()[0])
    elif sys.platform == "darwin":
        import resource

        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch = sys.modules.get("torch")
    return Peaks(memory, torch.cuda.max_memory_allocated() if torch and device == "cuda" else 0)


def _linux_field(file: str, name: str) -> str | None:
    path = Path("/proc", file)
    found = re.search(rf"^{name}\s*:\s*(.+)", path.read_text(), re.MULTILINE) if path.exists() else None
    return found[1] if found else None
