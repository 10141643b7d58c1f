"""Whether a server keeps up with its traffic."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.core.display.number_text import plain_number
from hwbed.sim import Deployment, Fleet, Run, Traffic, simulate
from hwbed.sim.engine.policy import Policy
from hwbed.sim.results.conversation_capacity import conversation_capacity

_FEWEST_SAMPLED = 4000
_BATCHES_SAMPLED = 8
_MOST_SAMPLED = 200_000
_MOST_PACES = 12
_SMALLEST_BACKLOG = 50
_FEWEST_LIFETIMES = 3
_UNSTEADY = "Latency percentiles therefore depend on how long the traffic lasts."
_QUEUED = "There are more clients than the server runs at once (`peak_running`), so TTFT includes queueing."
_NEAR = (
    "The rate is within the error band of this server's capacity. The real one may not keep up, and its "
    "latency may be far outside the band."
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
        clients: float = min(int(traffic.concurrency.max()), len(traffic))
        if traffic.conversation is not None:  # Those that think are not at the server.
            clients = run.request_latencies()["e2el_ms"].sum() / 1e3 / run.duration_s
        return Load(math.nan, False, [_QUEUED] if clients > 1.25 * _batches(run) else [])
    capacity = saturated_rate(run.deployment, traffic, policy, backend, fleet=run.fleet)
    if cause := overload(run, capacity):
        return Load(capacity, True, [cause])
    if len(starts_s := start_times(traffic)) == 1:
        return Load(capacity, False, [])
    near = [_NEAR] if offered_rate(traffic) * (1 + band) >= capacity else []
    return Load(capacity, False, near + _too_brief(run, float(np.ptp(starts_s))))


def _batches(run: Run) -> int:
    return (run.fleet.replicas - run.fleet.prefill_replicas) * run.peak_running


def overload(run: Run, capacity_per_s: float) -> str:
    """Return how an open loop overloads servers of this capacity, or nothing if it does not."""
    traffic = run.traffic[run.served] if run.failures else run.traffic
    if len(starts_s := start_times(traffic)) == 1:
        return ""
    if traffic.arrival_s is None or not np.ptp(starts_s):
        return _FLOOD
    if (offered := offered_rate(traffic)) >= capacity_per_s:
        rate = plain_number(offered)
        cause = f"{rate} requests arrive a second, more than the server finishes with a full queue"
        if traffic.conversation is not None:
            cause = f"the conversations bring {rate} turns a second, more than the server sustains"
        return f"Overloaded: {cause} (`saturated_request_throughput`). {_UNSTEADY}"
    is_talk = traffic.conversation is not None
    backlog = _queue(run) if is_talk else _backlog(traffic, traffic.arrival_s, capacity_per_s)
    return _PEAKS if np.percentile(backlog, 99) > max(_batches(run) / 2, _SMALLEST_BACKLOG) else ""


def start_times(traffic: Traffic) -> NDArray[np.float64]:
    """Return when each conversation starts. A request outside any is one by itself."""
    times_s = np.zeros(len(traffic)) if traffic.arrival_s is None else traffic.arrival_s
    return times_s if traffic.conversation is None else times_s[traffic.previous_turns() < 0]


def offered_rate(traffic: Traffic) -> float:
    """Return the mean requests a second. For conversations, that is their rate times their mean turns."""
    starts_s = start_times(traffic)
    return float((len(starts_s) - 1) / np.ptp(starts_s) * (len(traffic) / len(starts_s)))


def _too_brief(run: Run, span_s: float) -> list[str]:
    if run.traffic.conversation is None:
        return []
    turns = run.requests().groupby("conversation")
    lifetime_s = float((turns["finished_s"].max() - turns["sent_s"].min()).mean())
    if span_s >= _FEWEST_LIFETIMES * lifetime_s:
        return []
    return [
        f"A conversation lasts {plain_number(lifetime_s)} s, and new ones start for only "
        f"{plain_number(span_s)} s. The load is below its steady level for much of the run, so latencies "
        "read too low. Raise workload.requests."
    ]


def _queue(run: Run) -> NDArray[np.float64]:
    """Return how many requests had no first token yet, as each was sent.

    A slow answer puts off the next turn, so the times of sending alone would hide an overload.
    """
    table = run.requests()[run.served]
    sent_s, started_s = (np.sort(table[name].to_numpy()) for name in ("sent_s", "first_token_s"))
    return np.arange(len(sent_s), dtype=float) - np.searchsorted(started_s, sent_s)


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
    fleet = fleet or Fleet()
    if traffic.conversation is not None:
        return conversation_capacity(deployment, traffic, policy, backend, fleet)
    prefixes = traffic.prefixes if (fleet.prefill or deployment).prefix_caching else None
    together = fleet if fleet.prefill_replicas else Fleet(router=fleet.router)  # One replica stands for all.
    slots = deployment.limits.max_num_seqs * deployment.limits.ranks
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
    caches = fleet.replicas * deployment.limits.ranks
    for _ in range(_MOST_PACES if prefixes and caches > 1 and fleet.router == "prefix-aware" else 0):
        pace = 1.5 * rate
        if (rate := served(fleet, pace)) < 0.9 * pace:
            break
    return rate
