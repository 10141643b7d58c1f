"""GPU profiles."""

import functools
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationInfo, model_validator

from hwbed.core.errors import InputError, suggest
from hwbed.core.hardware.architecture import ARCHITECTURES, Architecture, ArchitectureName, architecture_of
from hwbed.core.hardware.calibration import Bands, Calibration, Coverage
from hwbed.core.io.documents import SHORTHAND, Document, inline, read_yaml, yaml_text
from hwbed.core.io.files import InputFile
from hwbed.core.settings import (
    Count,
    FormatVersion2,
    NonNegative,
    Positive,
    Settings,
    Sources,
    one_of,
    validate,
)

Rate = Annotated[Positive, Field(ge=1e-3)]

BYTES_PER_SOLD_GB = 0.99 * 2**30
"""A card sold as N GB usually has N GiB, less the driver's share."""


class Tflops(Settings):
    bf16: Rate
    """Dense BF16 TFLOP/s."""
    fp8: Rate | None = None
    """Dense FP8 TFLOP/s, where the GPU has FP8."""
    fp4: Rate | None = None
    """Dense FP4 TFLOP/s, where the GPU has FP4."""


class Link(Settings):
    bandwidth_gb_s: Rate
    """Bandwidth to the other GPUs of the node, each way."""
    gpus_per_node: Count = 8
    """The GPUs that share that link: a host's, or the 72 of a GB200 rack."""
    between_nodes_gb_s: Rate | None = None
    """One GPU's share of the network between nodes, each way."""


class Eager(Settings):
    """What plain torch reaches, for a workload's hardware view. `hwbed measure` writes these."""

    operation_us: Positive | None = None
    """The host's time for one operation. By default, as fitted to published steps; 10 for a CPU."""
    fp32_tflops: Positive | None = None
    """In large float32 products. By default the share of BF16's rate that is usual for the GPU's class."""
    fp64_tflops: Positive | None = None
    """The same for float64."""
    product_gb_s: Positive | None = None
    """The bandwidth of products. By default the calibrated share of the memory's."""
    elementwise_gb_s: Positive | None = None
    """The same for all other kernels."""


class Gpu(Settings):
    """A shipped name, a profile's path, a whole profile, or `base` and the fields to change."""

    shorthand: ClassVar[str] = "base"

    format_version: FormatVersion2 = 1
    """The version of the profile format."""
    base: str | None = None
    """A shipped name or a profile's path, which supplies the fields left out."""
    name: str
    """What tables and figures call this GPU."""
    memory_gb: Positive
    """Memory as sold: 80 for an H100."""
    driver_memory_mib: Annotated[Positive, Field(ge=1)] | None = None
    """What a program gets: nvidia-smi's Total less Reserved. By default 0.99 GiB for each sold GB."""
    memory_bandwidth_gb_s: Rate
    """Peak memory bandwidth."""
    tflops: Tflops
    architecture: ArchitectureName | None = None
    """Such as hopper, blackwell or cdna3. It decides the kernels. Give this or `compute_capability`."""
    compute_capability: NonNegative | None = Field(default=None, lt=30)
    """9.0 for sm_90, and 0 for a CPU."""
    l2_cache_mb: Positive | None = None
    """The L2 cache. By default the usual size for the architecture."""
    link: Link | None = None
    """Needed for several GPUs."""
    calibration: Calibration = Calibration()
    eager: Eager = Eager()
    measured_on: str | None = None
    """The GPU that the constants were fitted to. Without one, results count as datasheet only."""
    coverage: tuple[Coverage, ...] = ()
    """The stacks and ranges that this GPU is calibrated for."""
    held_out_errors: Bands = Bands()
    """The worst on vLLM's steps and runs that were fitted. A result's band is never narrower."""
    held_out_errors_by_engine: dict[Annotated[str, one_of("engine", "sglang", "trtllm")], Bands] = Field(
        default_factory=dict
    )
    """The same on another engine's, for that engine's results only."""
    fitted_to: tuple[str, ...] = ()
    """A digest of the times in each of those."""
    sources: dict[str, str] = Field(default_factory=dict)
    """Where each figure comes from."""

    @model_validator(mode="wrap")
    @classmethod
    def _shared(cls, data: Any, handler: Callable[[Any], Self], info: ValidationInfo) -> Self:
        """The points of a sweep share each GPU, which is most of a point's settings."""
        base = data.get("base", data.get(SHORTHAND)) if isinstance(data, dict) else data
        if not isinstance(base, str):
            return handler(data)
        return Sources.of(info).once(f"gpu {data!r}", base, lambda: handler(data))

    @model_validator(mode="after")
    def _has_one_architecture(self) -> Self:
        implied, names = architecture_of(self.compute_capability), ", ".join(ARCHITECTURES)
        if self.architecture is None and self.compute_capability is None:
            raise InputError(f"give `compute_capability`, or `architecture`: one of {names}.")
        if self.architecture is None and implied is None:
            raise InputError(
                f"no GPU that hwbed knows has {self.compute_capability:g}. Write sm_90 as 9.0, or give "
                f"the nearest `architecture`: one of {names}.",
                key=("compute_capability",),
            )
        if implied and self.architecture not in (None, implied.name):
            raise InputError(
                f"{self.architecture} contradicts compute_capability {self.compute_capability}, which is "
                f"{implied.name}. Keep one of the two.",
                key=("architecture",),
            )
        return self

    @model_validator(mode="after")
    def _has_one_memory_size(self) -> Self:
        """Otherwise a copied profile whose `memory_gb` was edited would silently keep its old size."""
        if not 0.85 <= self.memory_bytes / (self.memory_gb * 2**30) <= 1.05:
            raise InputError(
                f"{self.driver_memory_mib:,g} MiB does not go with a memory_gb of {self.memory_gb:g}. "
                "Change both, or leave this one out.",
                key=("driver_memory_mib",),
            )
        return self

    @property
    def arch(self) -> Architecture:
        """The architecture that the profile names, or else that of its compute capability."""
        return architecture_of(self.compute_capability) or ARCHITECTURES[str(self.architecture)]

    @property
    def memory_bytes(self) -> float:
        """The total that `torch.cuda.mem_get_info` gives, on which engines size their KV cache."""
        if self.driver_memory_mib is None:
            return self.memory_gb * BYTES_PER_SOLD_GB
        return self.driver_memory_mib * 2**20

    def _outdated_by(self, changes: dict[str, Any]) -> list[str]:
        """Return the fields that would overrule or contradict these changes, if they were kept."""
        outdated = []
        if changes.get("memory_gb", self.memory_gb) != self.memory_gb:
            outdated.append("driver_memory_mib")
        if str(changes.get("architecture") or self.arch.name).lower() != self.arch.name:
            outdated.append("compute_capability")
        if changes.get("compute_capability") not in (None, self.compute_capability):
            outdated.append("architecture")
        return outdated

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        if "base" not in data:
            return data
        base = data["base"]
        if not isinstance(base, str | Path):
            raise InputError(f"expected a GPU's name or a profile's path, got {inline(base)}.")
        base = base if isinstance(base, str) else str(base)
        profile = sources.once("gpu", base, lambda: _read_profile(base, sources))
        merged = profile.model_dump(exclude_none=True)
        for key in profile._outdated_by(data):
            merged.pop(key, None)
            merged["sources"].pop(key, None)
        if data.keys() - {"base", "format_version"}:
            merged["name"] += " (modified)"
        for key, value in (data | {"base": base}).items():
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) and key in _NESTED else value
        return merged

    def changed(self, **changes: Any) -> Self:
        """Return a what-if GPU with these constants or speeds."""
        constants = {name: changes.pop(name) for name in Calibration.model_fields if name in changes}
        changes["calibration"] = self.calibration.model_copy(update=constants)
        return self.model_copy(update=dict.fromkeys(self._outdated_by(changes)) | changes)


_NESTED = ("tflops", "link", "calibration", "eager", "sources")


def shipped_gpus() -> dict[str, Path]:
    folder = Path(str(resources.files("hwbed.hw_profiles")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


@functools.cache
def measured_gpus() -> tuple[Gpu, ...]:
    """Return the shipped GPUs that have measurements of their own. The others are not parsed."""
    return tuple(
        load_gpu(name)
        for name, path in shipped_gpus().items()
        if f"measured_on: {name}" in path.read_text(encoding="utf-8").splitlines()
    )


def _read_profile(name: str, sources: Sources) -> Gpu:
    shipped = shipped_gpus()
    path = shipped.get(name.lower()) or sources.path(name)
    if not path.is_file():
        raise InputError(f"'{name}' is neither a shipped GPU nor a file. {suggest(name, shipped)}")
    file = sources.record(path)
    return _shipped_profile(file) if name.lower() in shipped else _parsed_profile(path, sources)


@functools.cache
def _shipped_profile(file: InputFile) -> Gpu:
    """Parsing takes longer than a small simulation."""
    return _parsed_profile(file.path, Sources())


def _parsed_profile(path: Path, sources: Sources) -> Gpu:
    shipped = shipped_gpus()
    document = read_yaml(path, is_shipped=path in shipped.values())
    if "base" in document.data and str(document.data["base"]).lower() not in shipped:
        message = f"a profile's base must be a shipped GPU. {suggest(document.data['base'], shipped)}"
        raise InputError(message, where=document.place(("base",)), key=("base",))
    return validate(Gpu, document, sources)


def load_gpu(gpu: str | Path, **changes: Any) -> Gpu:
    """Return a shipped profile or the one in a file, with any fields changed."""
    return validate(Gpu, Document({"base": gpu, **changes}))


def profile_text(gpu: Gpu) -> str:
    return yaml_text(
        {"format_version": gpu.format_version} | gpu.model_dump(exclude_defaults=True, mode="json")
    )
