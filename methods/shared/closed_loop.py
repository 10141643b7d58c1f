"""The traffic of a study that sets the number of clients itself."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import Field

from hwbed.core.errors import InputError, Key
from hwbed.core.memory import Need
from hwbed.core.settings import Because, Count, Settings
from hwbed.core.study import Context
from hwbed.sim.deployment import Deployment
from hwbed.sim.simulation import servable
from hwbed.sim.traffic.lengths import Lengths
from hwbed.sim.traffic.requests import Traffic
from hwbed.sim.traffic.traces import Trace
from hwbed.sim.traffic.workload import MOST_REQUESTS, REQUEST_BYTES, Workload

_GENERATED_REQUESTS = 4000


class RequestLengths(Settings):
    """The lengths of the requests. The study sets the number of clients itself."""

    trace: Trace | None = None
    """A file of lengths. Each repeat shuffles them, and none uses the arrival times."""
    requests: Count | None = Field(default=None, le=MOST_REQUESTS)
    """Requests in each run: by default all of a trace, or 4,000."""
    input_tokens: Lengths = Lengths(uniform=(256, 768))
    output_tokens: Lengths = Lengths(uniform=(128, 384))

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.trace:
            for name in ("input_tokens", "output_tokens"):
                yield (name,), Because("the trace gives the lengths", "remove `trace`")

    def memory(self) -> Iterator[Need]:
        yield Need(("requests",), REQUEST_BYTES * (self.requests or 0))

    def draw(self, context: Context) -> Traffic:
        requests = self.requests or (None if self.trace else _GENERATED_REQUESTS)
        settings: dict[str, Any] = dict(self) | {"requests": requests}
        if self.trace:
            settings["concurrency"] = 1  # so that nothing is asked about the trace's times
        traffic = Workload.model_construct(**settings).traffic(context)
        if not self.trace:
            return traffic
        order = context.rng("order").permutation(len(traffic))  # so that repeats are different samples
        return Traffic(traffic.input_tokens[order], traffic.output_tokens[order])

    def require_servable(self, deployments: Iterable[Deployment]) -> None:
        lengths = self.draw(Context())
        for deployment in deployments:
            served, failures = servable(deployment, lengths)
            if not served.any():
                problem = f"no request can be served on {deployment.gpu.name}"
                raise InputError(f"{problem}; they have {' or '.join(failures)}.", key=("workload",))


Clients = Annotated[Count, Field(le=MOST_REQUESTS)]
