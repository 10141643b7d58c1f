"""Whether a server keeps up with its traffic."""

import math
from typing import NamedTuple

import numpy as np

from hwbed.core.text import plain_number
from hwbed.sim import Run, Traffic, simulate
from hwbed.sim.policy import Policy

_FEWEST_SAMPLED = 4000
_BATCHES_SAMPLED = 8
_LONG_BACKLOG = 0.05
_UNSTEADY = "Latency percentiles therefore depend on how long the traffic lasts."


class Load(NamedTuple):
    capacity_per_s: float
    """NaN in a closed loop, which cannot overload."""
    overloaded: bool
    warnings: list[str]


def judge_load(run: Run, policy: Policy, backend: str) -> Load:
    """Compare the offered rate with a saturated run's, then look for bursts that the mean hides."""
    if not run.served.any():
        return Load(math.nan, False, [])
    traffic, timeline = run.traffic[run.served], run.timeline()
    batch = run.peak_running
    if traffic.concurrency is not None:
        clients = min(int(traffic.concurrency.max()), len(traffic))
        queued = (
            "There are more clients than the server runs at once (`peak_running`), so TTFT includes queueing."
        )
        return Load(math.nan, False, [queued] if clients > 1.25 * batch else [])

    capacity = _saturated_rate(run, traffic, policy, backend)
    span_s = 0.0 if traffic.arrival_s is None else float(np.ptp(traffic.arrival_s))
    if len(traffic) == 1:
        return Load(capacity, False, [])
    if not span_s:
        cause = (
            "Overloaded: every request arrives at once, so latency percentiles depend on how many there are."
        )
        return Load(capacity, True, [f"{cause} Set workload.rate or workload.concurrency for a steady load."])
    if (offered := (len(traffic) - 1) / span_s) >= capacity:
        rates = (
            f"{plain_number(offered)} requests arrive a second, and with a full queue the server finishes "
            f"about {plain_number(capacity)}"
        )
        return Load(capacity, True, [f"Overloaded: {rates}. {_UNSTEADY}"])
    # No policy chooses to keep more requests waiting than it has ever run at once.
    held_s = np.diff(timeline["end_s"], prepend=timeline["start_s"].iloc[0])
    held_s = np.minimum(
        held_s, np.maximum(timeline["end_s"] - timeline["start_s"], span_s / 100)
    )  # not idle gaps
    if (share := held_s[timeline["waiting"] > batch].sum() / span_s) > _LONG_BACKLOG:
        cause = (
            f"the mean rate fits, but for about {min(share, 1):.0%} of the time more than a full batch is "
            "waiting"
        )
        return Load(capacity, True, [f"Overloaded at its peaks: {cause}. {_UNSTEADY}"])
    return Load(capacity, False, [])


def _saturated_rate(run: Run, traffic: Traffic, policy: Policy, backend: str) -> float:
    """Return the requests a second that the server finishes when its queue never empties."""
    slots = run.deployment.limits.max_num_seqs
    count = max(_FEWEST_SAMPLED, _BATCHES_SAMPLED * min(slots, 16_384))
    # Steps of the golden ratio sample the whole trace evenly, and in no order of its own.
    chosen = (np.arange(count) * ((math.sqrt(5) - 1) / 2) % 1 * len(traffic)).astype(int)
    flood = Traffic(traffic.input_tokens[chosen], traffic.output_tokens[chosen])
    table = simulate(run.deployment, flood, policy, backend=backend, timeline_rows=2).requests()
    # A line through the later starts leaves out the first fill and the drain, and evens out waves.
    starts_s = table["first_token_s"].to_numpy()[count // 4 :]
    if not np.ptp(starts_s):
        return float(count / table["finished_s"].max())
    return float(1 / np.polyfit(np.arange(len(starts_s)), starts_s, 1)[0])
