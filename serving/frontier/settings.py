"""The settings of the `frontier` study."""

from collections.abc import Iterator

from pydantic import Field

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.settings import Count, Distinct, Positive
from hwbed.serving.search.layouts import layouts, refusal
from hwbed.serving.search.settings import Choices, Searching
from hwbed.serving.simulate.settings import Serving
from hwbed.sim.traffic.workload import ModelsWorkload

_ARRIVALS = ("rate", "concurrency", "burstiness", "speedup", "shared_prefix", "tokens_per_hash_id")


class ReplicaChoices(Choices):
    """Every combination of these that the engine starts is tried, on every GPU."""

    max_gpus: Count = Field(default=8, le=1024)
    """In the one replica."""


class Frontier(Searching):
    """Compare GPUs by the tokens a second that each gives, at every speed that a user may get."""

    workload: ModelsWorkload
    """Only its lengths count."""
    gpus: Distinct[Gpu]
    """The GPUs to compare."""
    search: ReplicaChoices = ReplicaChoices()
    tokens_per_s_per_user: Distinct[Positive] = (50, 20, 100)
    """The speeds at which the table compares the GPUs. The headline takes the first."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        yield from ((("workload", name), "a frontier takes only the lengths") for name in _ARRIVALS)

    def servers(self, gpu: Gpu) -> list[Serving]:
        """Return the layouts that start on a GPU. If none does, raise the cause."""
        started, refused = [], []
        for layout in layouts(self, gpu):
            try:
                layout.deployment()
            except InputError as error:
                refused.append((layout, error))
            else:
                started.append(Serving.model_construct(**dict(layout), workload=self.workload))
        if not started:
            raise InputError(refusal(self, refused))
        return started
