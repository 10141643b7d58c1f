"""The sizes and features of a run or a measurement, and whether a calibration covers them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from hwbed.core.hardware.calibration import FEATURES, Reach
from hwbed.core.models.model import Model
from hwbed.sim.deployment import Deployment

_SIZE_SLACK = 2  # A model this many times smaller or larger than a measured one still counts as covered.


@dataclass(frozen=True)
class Extent:
    context_tokens: int = 0
    """For measured steps, the longest context. For a run, the mean request length, weighted by tokens."""
    decodes: int = 0
    active_parameters_b: float = 0
    gpus: int = 1
    features: frozenset[str] = frozenset()

    def of(self, model: Model) -> Self:
        """Add the size of a model whose layers were timed alone."""
        return replace(self, active_parameters_b=model.active_parameters / 1e9)

    def of_server(self, server: Deployment) -> Self:
        """Add a model that ran whole, with its features."""
        model, placement = server.model, server.placement
        attention = [each for _, each in model.attentions()]
        has = {
            "moe": model.expert_count > 0,
            "mla": any(each.kind == "latent" for each in attention),
            "sliding": any(0 < each.window < self.context_tokens for each in attention),
            "quantized": any(matrix.precision.bits < 16 for matrix in model.matrices()),
            "fp8-kv": placement.kv_bytes < 2,
            "sparse": any(each.top_keys for each in attention),
            "recurrent": any(group.layer.recurrence for group in model.groups),
            "ranks": placement.data > 1,
            "pipeline": placement.stages > 1,
            "hosts": server.hosts > 1,
            "speculation": server.limits.speculation.drafts > 0,
        }
        return replace(self.of(model), gpus=server.gpus, features=frozenset(filter(has.__getitem__, has)))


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
