"""Whether a server keeps up with its traffic."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.core.display.number_text import plain_number
from hwbed.sim import Deployment, Fleet, Run, Traffic, simulate
from hwbed.sim.engine.policy import Policy

_FEWEST_SAMPLED = 4000
_BATCHES_SAMPLED = 8
_MOST_SAMPLED = 200_000
_MOST_PACES = 12
_SMALLEST_BACKLOG = 50
_UNSTEADY = "Latency percentiles therefore depend on how long the traffic lasts."
_QUEUED = "There are more clients than the server runs at once (`peak_running`), so TTFT includes queueing."
_NEAR = (
    "The rate is within the error band of this server's capacity. The real one may be overloaded, and its "
    "latency far outside the band."
)
_PEAKS = (
    "Overloaded at its peaks: the mean rate fits, but over 1% of requests arrive behind more than half a "
    f"batch of excess work. {_UNSTEADY}"
)
_FLOOD = (
    "Overloaded: every request arrives at once, so latency percentiles depend on how many there are. Set "
    "workload.rate or workload.concurrency; if a trace of yours has times, name their column arrival_s."
)


class Load(NamedTuple):
    capacity_per_s: float
    """NaN in a closed loop, which cannot overload."""
    overloaded: bool
    warnings: list[str]


def judge_load(run: Run, policy: Policy, backend: str, band: float) -> Load:
    """Compare the offered rate with a saturated run's, then look for peaks that the mean hides."""
    if not run.served.any():
        return Load(math.nan, False, [])
    traffic = run.traffic[run.served]
    if traffic.concurrency is not None:
        clients = min(int(traffic.concurrency.max()), len(traffic))
        return Load(math.nan, False, [_QUEUED] if clients > 1.25 * run.peak_running else [])
    capacity = saturated_rate(run.deployment, traffic, policy, backend, fleet=run.fleet)
    if len(traffic) == 1:
        return Load(capacity, False, [])
    if traffic.arrival_s is None or not np.ptp(traffic.arrival_s):
        return Load(capacity, True, [_FLOOD])
    if (offered := offered_rate(traffic.arrival_s)) >= capacity:
        cause = f"{plain_number(offered)} requests arrive a second, more than the server finishes"
        warning = f"Overloaded: {cause} with a full queue (`saturated_request_throughput`). {_UNSTEADY}"
        return Load(capacity, True, [warning])
    backlog = _backlog(traffic, traffic.arrival_s, capacity)
    if np.percentile(backlog, 99) > max(run.fleet.replicas * run.peak_running / 2, _SMALLEST_BACKLOG):
        return Load(capacity, True, [_PEAKS])
    return Load(capacity, False, [_NEAR] if offered * (1 + band) >= capacity else [])


def offered_rate(arrival_s: NDArray[np.float64]) -> float:
    return float((len(arrival_s) - 1) / np.ptp(arrival_s))


def _backlog(traffic: Traffic, arrival_s: NDArray[np.float64], capacity_per_s: float) -> NDArray[np.float64]:
    """Return the work, in average requests, that each arrival would find at a server going flat out.

    This is Lindley's recursion. Unlike the real queue, it leaves out the waits that EB chooses.
    """
    work = (traffic.input_tokens + traffic.output_tokens).astype(float)
    work /= work.mean()
    excess = np.cumsum(work) - work - capacity_per_s * arrival_s
    return np.asarray(excess - np.minimum.accumulate(excess))


def saturated_rate(
    deployment: Deployment,
    traffic: Traffic,
    policy: Policy,
    backend: str = "numba",
    *,
    fleet: Fleet | None = None,
) -> float:
    """Return the requests a second that the servers finish when their queues never empty."""
    fleet, prefixes = fleet or Fleet(), traffic.prefixes if deployment.prefix_caching else None
    together = fleet if fleet.prefill_replicas else Fleet()  # Identical replicas need only one run.
    slots = deployment.limits.max_num_seqs
    per_replica = max(_FEWEST_SAMPLED, _BATCHES_SAMPLED * min(slots, 16_384))
    count = min(together.replicas * per_replica, _MOST_SAMPLED)
    # Steps of the golden ratio sample the whole trace evenly, and in no order of its own.
    chosen = (np.arange(count) * ((math.sqrt(5) - 1) / 2) % 1 * len(traffic)).astype(int)
    if prefixes:  # Cache hits depend on the order, and a repeated request would count as a hit.
        chosen = np.arange(min(len(traffic), _MOST_SAMPLED))

    def served(on: Fleet, sent_per_s: float) -> float:
        lengths = traffic.input_tokens[chosen], traffic.output_tokens[chosen]
        arrival_s = np.arange(len(chosen)) / sent_per_s
        flood = Traffic(*lengths, arrival_s=arrival_s, prefixes=prefixes and prefixes[chosen])
        table = simulate(deployment, flood, policy, fleet=on, backend=backend, timeline_rows=2).requests()
        # A line through the later starts leaves out the first fill and the drain, and evens out waves.
        starts_s = np.sort(table["first_token_s"].to_numpy())[len(chosen) // 4 :]
        if not np.ptp(starts_s):
            return float(len(chosen) / table["finished_s"].max())
        return float(1 / np.polyfit(np.arange(len(starts_s)), starts_s, 1)[0])

    rate = served(together, math.inf) * fleet.replicas / together.replicas
    # Sent all at once, requests are routed before any cache is warm. So raise the rate until queues grow.
    for _ in range(_MOST_PACES if prefixes and fleet.replicas > 1 and fleet.router == "prefix-aware" else 0):
        pace = 1.5 * rate
        if (rate := served(fleet, pace)) < 0.9 * pace:
            break
    return rate
