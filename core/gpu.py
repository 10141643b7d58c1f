"""GPU profiles."""

from importlib import resources
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from hwbed.core.documents import Document, inline, read_yaml
from hwbed.core.errors import InputError, suggest
from hwbed.core.settings import FormatVersion, NonNegative, Positive, Settings, Share, Sources, validate

Rate = Annotated[Positive, Field(ge=1e-3)]


class Tflops(Settings):
    bf16: Rate
    """Dense BF16 TFLOP/s."""
    fp8: Rate | None = None
    """Dense FP8 TFLOP/s, where the GPU has FP8."""
    fp4: Rate | None = None
    """Dense FP4 TFLOP/s, where the GPU has FP4."""


class Link(Settings):
    bandwidth_gb_s: Rate
    """Bandwidth to the other GPUs, each way."""
    latency_us: NonNegative = 5.0
    """The time of the smallest all-reduce."""


class Calibration(Settings):
    """The constants of the step cost. Those left out take the stack's values."""

    weight_bandwidth_efficiency: Share | None = None
    """The share of memory bandwidth reached when reading weights."""
    kv_bandwidth_efficiency: Share | None = None
    """The share of memory bandwidth reached when reading the KV cache."""
    matmul_efficiency: Share | None = None
    """The share of peak FLOP/s reached by a large step's layers, norms and activations included."""
    attention_efficiency: Share | None = None
    """The share of peak FLOP/s reached by attention."""
    matmul_overlap: NonNegative | None = Field(default=None, le=1)
    """How far weight reads and arithmetic hide each other: 0 adds their times, 1 is the roofline."""
    step_overhead_ms: NonNegative | None = None
    """Host and launch time per step."""
    decode_overhead_us: NonNegative | None = None
    """Sampling and bookkeeping time per decoding request per step."""
    mixed_kv_reread: NonNegative | None = None
    """Interference: in a mixed step, the share of its KV that each further query head reads again."""
    mixed_padding_ns: NonNegative | None = None
    """Interference: in a mixed step, time per layer per decode per token of the longest prefill chunk."""


class Gpu(Settings):
    """A shipped name, a profile's path, a whole profile, or `base` and the fields to change."""

    shorthand: ClassVar[str] = "base"

    format_version: FormatVersion = 1
    """The version of the profile format."""
    base: str | None = None
    """A shipped name or a profile's path, which supplies the fields left out."""
    name: str
    """What tables and figures call this GPU."""
    memory_gb: Positive
    """Memory as sold: 80 for an H100."""
    memory_bandwidth_gb_s: Rate
    """Peak memory bandwidth."""
    tflops: Tflops
    compute_capability: Positive = Field(lt=30)
    """9.0 for sm_90. It decides which attention kernel the stack runs."""
    link: Link | None = None
    """Needed for tensor parallelism."""
    calibration: Calibration = Calibration()
    sources: dict[str, str] = Field(default_factory=dict)
    """Where each figure comes from."""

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
        if data.keys() - {"base", "format_version"}:
            merged["name"] += " (modified)"
        for key, value in (data | {"base": base}).items():
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) and key in _NESTED else value
        return merged


_NESTED = ("tflops", "link", "calibration", "sources")


def shipped_gpus() -> dict[str, Path]:
    folder = Path(str(resources.files("hwbed.hw_profiles")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _read_profile(name: str, sources: Sources) -> Gpu:
    shipped = shipped_gpus()
    path = shipped.get(name.lower()) or sources.path(name)
    if not path.is_file():
        raise InputError(f"'{name}' is neither a shipped GPU nor a file. {suggest(name, shipped)}")
    sources.record(path)
    document = read_yaml(path)
    if "base" in document.data and str(document.data["base"]).lower() not in shipped:
        message = f"a profile's base must be a shipped GPU. {suggest(document.data['base'], shipped)}"
        raise InputError(message, where=document.place(("base",)), key=("base",))
    return validate(Gpu, document, sources)


def load_gpu(gpu: str | Path, **changes: Any) -> Gpu:
    """Return a shipped profile or the one in a file, with any fields changed."""
    return validate(Gpu, Document({"base": gpu, **changes}))
