"""Latency against load: a sweep of the `serving` study, from a light load to past the server's capacity."""

import math

import numpy as np

from hwbed.core.study import Context, Outcome
from hwbed.explorer.job import Answer, Job
from hwbed.explorer.jobs.figures import figures_of, means_of
from hwbed.explorer.jobs.overview import scenario, setup_in
from hwbed.explorer.setups import open_along
from hwbed.sim.results.load import offered_rate, start_times
from hwbed.sim.traffic.workload import Workload

_SHARES_OF_CAPACITY = (0.1, 0.35, 0.6, 0.75, 0.87, 0.96, 1.08)
_CLIENT_STEPS = 7


def _loads(first: Outcome) -> tuple[str, list[float], float | None]:
    """Return the key that sets the load, the values to try, and the value that meets the capacity."""
    workload: Workload = first.settings.workload
    capacity = first.result.metrics["saturated_request_throughput"]
    if workload.is_closed_loop:
        server = first.settings.deployment().limits
        slots = server.max_num_seqs * server.ranks * first.settings.replicas
        most = max(min(2 * slots, workload.request_count() // 2), 2)
        return (
            "concurrency",
            sorted(set(np.geomspace(1, most, _CLIENT_STEPS).round().astype(int).tolist())),
            None,
        )
    traffic = workload.traffic(Context())
    starts_s = start_times(traffic)
    if workload.rate or not np.ptp(starts_s):
        key, limit = "rate", capacity * len(starts_s) / len(traffic)  # A rate counts conversations.
    else:
        key, limit = "speedup", (workload.speedup or 1) * capacity / offered_rate(traffic)
    return key, [float(f"{share * limit:.3g}") for share in _SHARES_OF_CAPACITY], limit


def answer(job: Job) -> Answer:
    (first,) = job.run(scenario(job) | {"repeats": 1})
    metrics, workload = first.result.metrics, first.settings.workload
    if workload.phases:
        return {"why_not": "Traffic in phases has no single load to vary."}
    if not metrics["completed"] or not (
        workload.is_closed_loop or math.isfinite(metrics["saturated_request_throughput"])
    ):
        return {"why_not": "No request was served, so there is no latency to draw."}
    name, loads, limit = _loads(first)
    key = f"workload.{name}"
    outcomes = job.run({"study": "serving", **open_along(setup_in(job), key), "sweep": {key: loads}})
    points = [
        {"load": load, "figures": figures_of(means, None)}
        for load, means in zip(loads, means_of(outcomes), strict=True)
    ]
    return {"key": key, "points": points, "limit": limit}
