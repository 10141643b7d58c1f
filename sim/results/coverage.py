"""The sizes and features of a run or a measurement, and whether a calibration covers them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from hwbed.core.hardware.calibration import FEATURES, Reach
from hwbed.core.models.model import Model
from hwbed.sim.cost.step import Placement

_SIZE_SLACK = 2  # A model this many times smaller or larger than a measured one still counts as covered.


@dataclass(frozen=True)
class Extent:
    context_tokens: int = 0
    """For measured steps, the longest context. For a run, the mean request length, weighted by tokens."""
    decodes: int = 0
    active_parameters_b: float = 0
    gpus: int = 1
    features: frozenset[str] = frozenset()

    def of(self, model: Model, placement: Placement | None = None) -> Self:
        """Add the model. Its features count only if it ran whole, and so has a placement."""
        sized = replace(self, active_parameters_b=model.active_parameters / 1e9, gpus=1, features=frozenset())
        if placement is None:
            return sized
        has = {
            "moe": model.expert_count > 0,
            "mla": model.attention.latent,
            "sliding": 0 < model.window < self.context_tokens,
            "quantized": min(model.dense.bits, model.experts.bits) < 16,
            "fp8-kv": placement.kv_bytes < 2,
        }
        return replace(sized, gpus=placement.gpus, features=frozenset(name for name in has if has[name]))


def beyond(extent: Extent, coverage: Reach) -> Iterator[str]:
    """Name each way in which a run leaves what was measured."""
    yield from (words for name, words in FEATURES.items() if name in extent.features - set(coverage.features))
    if extent.gpus > coverage.gpus:
        yield "several GPUs" if coverage.gpus == 1 else f"more than {coverage.gpus} GPUs"
    least, most = coverage.active_parameters_b
    if not least / _SIZE_SLACK <= extent.active_parameters_b <= most * _SIZE_SLACK:
        measured = f"{least:g}" if least == most else f"{least:g} to {most:g}"
        yield f"a model far from the {measured} B active parameters measured"
    if extent.context_tokens > coverage.context_tokens:
        yield f"typical contexts over {coverage.context_tokens:,} tokens"
    if extent.decodes > coverage.decodes:
        yield f"batches over {coverage.decodes:,} requests"
