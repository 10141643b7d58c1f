"""What an operator learns of a server before any traffic: how much it serves on time, at what concurrency."""

from typing import NamedTuple

import numpy as np

from hwbed.methods.admission.study.serving import Targets
from hwbed.sim import Deployment, Traffic, simulate
from hwbed.sim.engine.policy import Policy

_STEP = 0.85
_FEWEST_JUDGED = 1500
_AS_GOOD, _CLEARLY_WORSE = 0.99, 0.9


class LoadTest(NamedTuple):
    concurrency: int
    requests_per_s: float
    on_time: float
    """The share of them that meet the targets."""

    @property
    def goodput(self) -> float:
        return self.requests_per_s * self.on_time


def _trial(
    deployment: Deployment, policy: Policy, traffic: Traffic, targets: Targets, clients: int
) -> LoadTest:
    """The first two rounds of requests, which start together, and the last are not judged."""
    judged = slice(2 * clients, 2 * clients + max(_FEWEST_JUDGED, 2 * clients))
    rows = np.random.default_rng(0).integers(len(traffic), size=judged.stop + clients)
    loop = Traffic(traffic.input_tokens[rows], traffic.output_tokens[rows], concurrency=clients)
    table = simulate(deployment, loop, policy, timeline_rows=2).requests()
    sent_s, first_s, last_s = (table[f"{name}_s"].to_numpy() for name in ("sent", "first_token", "finished"))
    on_time = targets.met(first_s - sent_s, last_s - sent_s, loop.output_tokens)[judged]
    return LoadTest(
        clients, len(on_time) / float(sent_s[judged.stop] - sent_s[judged.start]), float(on_time.mean())
    )


def load_test(deployment: Deployment, policy: Policy, traffic: Traffic, targets: Targets) -> LoadTest:
    """Return the least concurrency that serves within 1% of the most requests on time."""
    clients, trials = min(deployment.limits.max_num_seqs * deployment.limits.ranks, 16_384), []
    while clients:
        trials.append(_trial(deployment, policy, traffic, targets, clients))
        best = max(each.goodput for each in trials)
        if trials[-1].requests_per_s < _CLEARLY_WORSE * best:  # Fewer clients can only serve less.
            break
        clients = int(clients * _STEP)
    return [each for each in trials if each.goodput >= _AS_GOOD * best][-1]
