"""How a tool paced its requests, and the traffic that repeats it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.study import Context
from hwbed.sim.calibration.source import Unusable
from hwbed.sim.traffic.requests import LATEST_S, Traffic

EVEN = 1e6
"""The burstiness of a constant rate."""


@dataclass(frozen=True)
class Sent:
    """The requests to replay, in the order of sending."""

    inputs: Floats
    outputs: Floats
    starts_s: Floats | None = None

    @classmethod
    def in_order(cls, rows: Sequence[tuple[float, float, float]]) -> Self:
        """Take a row for each request: its start in seconds, its input and its output."""
        starts_s, inputs, outputs = np.array(sorted(rows, key=lambda row: row[0]), dtype=float).T
        return cls(inputs, np.maximum(outputs, 1), starts_s)


@dataclass(frozen=True)
class Load:
    """With neither a rate nor a concurrency, everything is sent at once."""

    concurrency: int | None = None
    """The clients of a closed loop, or with a rate the most requests in flight."""
    rate: float | None = None
    burstiness: float = 1.0
    head_start_s: float = 0.0
    """The requests of this first stretch go out together."""
    irregular: str | None = None
    """For a load that only the requests' own times describe: the refusal if those are missing."""

    def traffic(self, sent: Sent, measured: Mapping[str, float], label: str, notes: list[str]) -> Traffic:
        if self.irregular and sent.starts_s is None:
            raise Unusable(self.irregular)
        is_closed_loop = not self.irregular and self._clients_set_the_pace(sent, measured)
        if is_closed_loop and self._clients_paused(sent, measured):
            is_closed_loop = sent.starts_s is None
            replay = "with no pauses, and so too fast" if is_closed_loop else "from its requests' times"
            notes.append(f"{label} had its clients idle over half of the time. It is replayed {replay}.")
        if is_closed_loop:
            if self.rate:
                notes.append(f"{label} was held back by max_concurrency, so it is replayed as a closed loop.")
            return Traffic(sent.inputs, sent.outputs, concurrency=self.concurrency)
        if sent.starts_s is not None:
            return Traffic(sent.inputs, sent.outputs, arrival_s=sent.starts_s - sent.starts_s[0])
        if self.rate is None:
            return Traffic(sent.inputs, sent.outputs)
        return Traffic(sent.inputs, sent.outputs, arrival_s=self._arrivals(len(sent.inputs), self.rate))

    def _clients_set_the_pace(self, sent: Sent, measured: Mapping[str, float]) -> bool:
        """Whether the run was a closed loop. One with a rate was, if it fell short with a nearly full cap."""
        if not (self.concurrency and self.rate):
            return self.concurrency is not None
        fell_short = measured["request_throughput"] < 0.8 * self.rate
        return fell_short and in_flight(sent, measured) > 0.7 * self.concurrency

    def _clients_paused(self, sent: Sent, measured: Mapping[str, float]) -> bool:
        """Whether clients waited between requests, as between turns. In a short run, the tail looks alike."""
        clients = self.concurrency or 1
        is_timed = "request_throughput" in measured and measured.keys() & {"mean_e2el_ms", "mean_tpot_ms"}
        if len(sent.inputs) < 20 * clients or not is_timed:
            return False
        return in_flight(sent, measured) < 0.5 * clients

    def _arrivals(self, count: int, rate: float) -> Floats:
        """Draw gamma gaps, rescaled to last count / rate, as `vllm bench serve` does."""
        if count / rate > LATEST_S:
            raise InputError(f"at a rate of {rate:g}, the requests would span over 30 years.")
        gaps = Context().rng("arrivals").standard_gamma(min(self.burstiness, EVEN), count)
        gaps += 1e-100  # never all zero
        times_s: Floats = np.cumsum(gaps * (count / rate / gaps.sum()))
        return np.maximum(times_s - self.head_start_s, 0)


def in_flight(sent: Sent, measured: Mapping[str, float]) -> float:
    """Return the mean number of requests in the server, by Little's law."""
    e2el_ms, ttft_ms, tpot_ms = (
        measured.get(f"mean_{name}_ms", measured.get(f"median_{name}_ms", 0.0))
        for name in ("e2el", "ttft", "tpot")
    )
    latency_ms = e2el_ms or ttft_ms + (float(sent.outputs.mean()) - 1) * tpot_ms
    return measured["request_throughput"] * latency_ms / 1e3
