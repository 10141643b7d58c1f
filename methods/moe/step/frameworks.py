"""What a training framework does when it is not told, after the recipes that it publishes.

Read from Megatron Bridge 0.8.0 and NeMo AutoModel 0.7.0. The months in which Megatron's defaults changed are
inferred from its published timings.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import inline
from hwbed.sim.cost.constants import has_fabric

_NAME = re.compile(r"automodel|megatron(?:-(?P<release>\d\d\.\d\d)(?:\.\d+)?)?")
_NEWEST, _FUSED_FROM, _DEDUPLICATES_ON_HOSTS_FROM = "26.08", "26.06", "26.04"
_HOST_GPUS = 8


def _named(value: Any) -> str:
    if not _NAME.fullmatch(name := str(value).lower()):
        choices = "megatron, automodel, or a NeMo container's release, such as megatron-26.04"
        raise InputError(f"unknown framework '{inline(value)}'. Write {choices}.")
    return name


FrameworkName = Annotated[str, BeforeValidator(_named)]


@dataclass(frozen=True)
class Framework:
    """One release, on one kind of GPU and in one precision."""

    is_megatron: bool
    fused: bool
    """The whole step is one CUDA graph, and an expert's products and activation are fused."""
    partial_graphs: bool
    """Attention and the router are in CUDA graphs. The host still launches the experts."""
    deduplicates: bool
    """It dispatches with DeepEP or HybridEP, which send a token once to each GPU or host."""
    overlaps_in_host: bool
    """Megatron overlaps all-to-alls that cross hosts, and with fused kernels or over PCIe the rest too."""

    @property
    def optimiser_precisions(self) -> list[str]:
        """In the order tried. AutoModel loads BF16 weights, and torch's Adam keeps its state in BF16 too."""
        return ["fp32", "bf16-moments"] if self.is_megatron else ["bf16"]


def framework_on(name: str, gpu: Gpu, *, fp8: bool) -> Framework:
    has_dispatcher = gpu.arch.name in ("hopper", "blackwell") and has_fabric(gpu)
    if name == "automodel":
        plain = dict.fromkeys(("is_megatron", "fused", "partial_graphs", "overlaps_in_host"), False)
        return Framework(**plain, deduplicates=has_dispatcher)
    found = _NAME.fullmatch(name)
    release = (found and found["release"]) or _NEWEST
    in_rack = gpu.link is not None and gpu.link.gpus_per_node > _HOST_GPUS
    fused = fp8 and gpu.arch.name == "blackwell" and release >= _FUSED_FROM
    return Framework(
        is_megatron=True,
        fused=fused,
        overlaps_in_host=fused or not has_fabric(gpu),
        partial_graphs=in_rack,
        deduplicates=has_dispatcher and (in_rack or release >= _DEDUPLICATES_ON_HOSTS_FROM),
    )
