"""Latency against load: a sweep of the `serving` study, from a light load to past the server's capacity."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from hwbed.core.study import Context, Outcome, Result, by_point
from hwbed.explorer.job import Answer, Job
from hwbed.explorer.jobs.figures import Figure
from hwbed.explorer.jobs.overview import scenario, setup_in
from hwbed.explorer.setups import open_along
from hwbed.serving.simulate.settings import Serving
from hwbed.serving.simulate.study import simulated
from hwbed.sim.results.load import judge_load, offered_rate, start_times
from hwbed.sim.traffic.workload import Workload

_SHARES_OF_CAPACITY = (0.1, 0.4, 0.65, 0.82, 0.95, 1.05, 1.25)
_CLIENT_STEPS = 7
_DRAWN = {"p99_ttft_ms": "p99_ttft_band", "p99_tpot_ms": "p99_tpot_band"}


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
        key, limit = "rate", capacity * (len(starts_s) / len(traffic))  # A rate counts conversations.
    else:
        key, limit = "speedup", (workload.speedup or 1) * capacity / offered_rate(traffic)
    return key, [float(f"{share * limit:.3g}") for share in _SHARES_OF_CAPACITY], limit


def _capacity(settings: Serving, context: Context) -> Result:
    served = simulated(settings, context)
    load = judge_load(served, settings.scheduler.policy(), settings.backend, 0.0)
    return Result(
        {"completed": int(served.served.sum()), "saturated_request_throughput": load.capacity_per_s}
    )


def _latencies(settings: Serving, context: Context) -> Result:
    """The study's own simulation, without the tables and the test of capacity that take most of its time."""
    served = simulated(settings, context)
    return Result(served.metrics() | served.trust().columns())


def _figures(repeats: Sequence[Outcome]) -> dict[str, Figure]:
    """As in the study's summary: the mean over the repeats, with the widest band."""
    rows, figures = [each.result.metrics for each in repeats], {}
    for name, band in _DRAWN.items():
        if (value := fmean(row[name] for row in rows)) > 0:
            figures[name] = Figure.banded(value, {band: max(row[band] for row in rows)}, band)
    return figures


def answer(job: Job) -> Answer:
    (first,) = job.run(scenario(job) | {"repeats": 1}, _capacity)
    metrics, workload = first.result.metrics, first.settings.workload
    if workload.phases:
        return {"why_not": "Traffic in phases has no single load to vary."}
    if not metrics["completed"] or not (
        workload.is_closed_loop or math.isfinite(metrics["saturated_request_throughput"])
    ):
        return {"why_not": "No request was served, so there is no latency to draw."}
    name, loads, limit = _loads(first)
    key = f"workload.{name}"
    swept = {"study": "serving", **open_along(setup_in(job), key), "sweep": {key: loads}}
    groups = by_point(job.run(swept, _latencies)).values()
    points = [{"load": load, "figures": _figures(own)} for load, own in zip(loads, groups, strict=True)]
    return {"key": key, "points": points, "limit": limit}
