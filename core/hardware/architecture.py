"""GPU architectures: what a datasheet leaves unsaid, and what decides the kernels that an engine runs."""

from dataclasses import dataclass
from typing import Annotated, Literal

from hwbed.core.settings import one_of


@dataclass(frozen=True)
class Architecture:
    """The figures are those of the usual serving GPU of each. They are recalled, not checked."""

    name: str
    vendor: Literal["nvidia", "amd", "cpu"]
    title: str
    compute_capabilities: tuple[float, ...]
    """As torch reports them. On ROCm, gfx942 is 9.4."""
    hbm: bool
    l2_cache_mb: float
    int8_over_bf16: float
    """INT8's peak rate over BF16's, or 0 without INT8 products."""
    bf16_over_fp32: float
    """BF16's peak rate over float32's, without TF32."""
    bf16_over_fp64: float
    mesh: bool = False
    """A host's GPUs are joined pair by pair, without a switch, so a few of them use only part of the link."""


_UP_TO_TURING = (3.5, 3.7, 5.0, 5.2, 5.3, 6.0, 6.1, 6.2, 7.0, 7.2, 7.5)
_ROWS = (
    # name, vendor, title, compute capabilities, HBM, L2, INT8, FP32, FP64
    Architecture("cpu", "cpu", "CPU", (0.0,), False, 50, 0, 1, 2),
    Architecture("turing", "nvidia", "Turing or older", _UP_TO_TURING, False, 4, 2, 4, 256),
    Architecture("ampere", "nvidia", "data-centre Ampere", (8.0,), True, 40, 2, 16, 16),
    Architecture("ampere-rtx", "nvidia", "RTX Ampere", (8.6, 8.7), False, 6, 2, 4, 256),
    Architecture("ada", "nvidia", "Ada", (8.9,), False, 72, 2, 4, 256),
    Architecture("hopper", "nvidia", "Hopper", (9.0,), True, 50, 2, 16, 16),
    # A B200 has 126 MB of L2 over two dies. Its constants were fitted with 50.
    Architecture(
        "blackwell", "nvidia", "data-centre Blackwell", (10.0, 10.1, 10.3, 11.0), True, 50, 2, 30, 60
    ),
    Architecture("blackwell-rtx", "nvidia", "RTX Blackwell", (12.0, 12.1), False, 96, 2, 4, 256),
    Architecture("cdna3", "amd", "CDNA 3", (9.4,), True, 32, 2, 8, 8, mesh=True),
    Architecture("cdna4", "amd", "CDNA 4", (9.5,), True, 32, 2, 16, 32, mesh=True),
)
ARCHITECTURES = {row.name: row for row in _ROWS}
ArchitectureName = Annotated[str, one_of("architecture", *ARCHITECTURES)]

_BY_CAPABILITY = {capability: row for row in _ROWS for capability in row.compute_capabilities}


def architecture_of(compute_capability: float | None) -> Architecture | None:
    """Return None for an unknown capability. Its neighbours say nothing: 9.0 is NVIDIA's and 9.4 AMD's."""
    return None if compute_capability is None else _BY_CAPABILITY.get(round(compute_capability, 6))
