"""One training step, as SimPy processes: a GPU each, which meet at every all-to-all and share a link.

In the last micro-batch a layer's gradients leave during the dense backward pass of the layer below.
They hide behind it, but hold up any all-to-all that finds the link busy. All-to-alls are not
overlapped with arithmetic. Earlier micro-batches are alike, so one is simulated for all of them.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hwbed.methods.moe.job import Job, Memory
from hwbed.methods.moe.kernel_costs import Pass, Sweep, Update, draw_pass, update

if TYPE_CHECKING:
    import simpy

PARTS = ("dense", "experts", "all_to_all", "waiting", "gradient_sync", "optimiser")
_Process = Generator["simpy.Event", Any, None]


@dataclass(frozen=True)
class Step:
    """Where a step's seconds go, as the mean over its GPUs. `waiting` is for a busier or slower GPU."""

    passes: int
    memory: Memory
    ordinary_s: Mapping[str, float]
    """A micro-batch before the last."""
    last_s: Mapping[str, float]
    """The last, with the update."""

    @property
    def parts_s(self) -> dict[str, float]:
        """The whole step's seconds, by part."""
        return {part: (self.passes - 1) * self.ordinary_s[part] + self.last_s[part] for part in PARTS}

    @property
    def seconds(self) -> float:
        """How long the whole step takes."""
        return sum(self.parts_s.values())


class _Group:
    """The GPUs that divide the experts, running one micro-batch and, if it is the last, the update."""

    def __init__(self, work: Pass, last: Update | None, recomputed_layers: int) -> None:
        import simpy

        self.work, self.last, self.recomputed = work, last, recomputed_layers
        self.size = len(work.head_s)
        self.env = simpy.Environment()
        self.link = simpy.Resource(self.env)
        self.spent = dict.fromkeys(PARTS, 0.0)
        self.arrivals: list[float] = []
        self.meeting = self.env.event()

    def run(self) -> dict[str, float]:
        for rank in range(self.size):
            self.env.process(self._gpu(rank))
        self.env.run()
        assert np.isclose(sum(self.spent.values()), self.env.now), "every GPU's time is accounted for"
        return self.spent

    def _gpu(self, rank: int) -> _Process:
        work, last = self.work, self.last
        # Layers without experts come first, and so have a negative index among the experts'.
        layers = range(len(work.forward.experts_s) - len(work.forward.dense_s), len(work.forward.experts_s))
        for layer in layers:
            yield from self._forward(layer, rank)
        yield self._compute("dense", work.head_s[rank])
        for layer in reversed(layers):
            if layer - layers[0] < self.recomputed:
                yield from self._forward(layer, rank)
            yield from self._experts(work.backward, layer, rank)
            if last and rank == 0:  # Rank 0 is the straggler, if there is one.
                ready_s = (layer < layers[-1]) * last.dense_sync_s + (layer >= 0) * last.expert_sync_s
                self.env.process(self._send(ready_s))
            yield self._compute("dense", work.backward.dense_s[layer, rank])
        yield self._collective("gradient_sync", last.dense_sync_s + last.embedding_sync_s if last else 0.0)
        if last:
            yield self._compute("optimiser", last.adam_s)
            yield self._collective("optimiser", last.gather_s)

    def _forward(self, layer: int, rank: int) -> _Process:
        yield self._compute("dense", self.work.forward.dense_s[layer, rank])
        yield from self._experts(self.work.forward, layer, rank)

    def _experts(self, sweep: Sweep, layer: int, rank: int) -> _Process:
        if layer >= 0:
            yield self._collective("all_to_all", sweep.exchange_s[layer])
            yield self._compute("experts", sweep.experts_s[layer, rank])
            yield self._collective("all_to_all", sweep.exchange_s[layer])

    def _compute(self, part: str, seconds: float) -> "simpy.Event":
        self.spent[part] += float(seconds) / self.size
        return self.env.timeout(float(seconds))

    def _collective(self, part: str, seconds: float) -> "simpy.Event":
        """Return the end of a transfer that starts when every GPU has asked for it."""
        meeting = self.meeting
        self.arrivals.append(self.env.now)
        if len(self.arrivals) == self.size:
            self.spent["waiting"] += self.env.now - sum(self.arrivals) / self.size
            self.arrivals, self.meeting = [], self.env.event()
            self.env.process(self._exchange(part, float(seconds), meeting))
        return meeting

    def _exchange(self, part: str, seconds: float, done: "simpy.Event") -> _Process:
        asked = self.env.now
        yield from self._send(seconds)
        self.spent[part] += seconds
        self.spent["gradient_sync"] += max(self.env.now - (asked + seconds), 0)  # what held the link
        done.succeed()

    def _send(self, seconds: float) -> _Process:
        with self.link.request() as turn:
            yield turn
            yield self.env.timeout(seconds)


def simulate_step(job: Job, k: int, seed: int = 0) -> Step:
    """Simulate an optimiser step with `k` experts a token. Raises `InputError` if it does not fit."""
    memory = job.require_fit(k)
    ordinary, last = (draw_pass(job, k, np.random.default_rng([seed, index])) for index in range(2))
    ordinary_s = _Group(ordinary, None, memory.recomputed_layers).run()
    last_s = _Group(last, update(job), memory.recomputed_layers).run()
    return Step(job.passes, memory, ordinary_s, last_s)
