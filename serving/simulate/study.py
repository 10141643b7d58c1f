"""The `serving` study's one cell."""

import functools
import math
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from hwbed.core.collector import loading
from hwbed.core.study import Cell, Context, Metric, Result, Study
from hwbed.methods.shared.serving_notes import P99_TPOT, THROUGHPUT
from hwbed.serving.simulate import exports, targets
from hwbed.serving.simulate.breakdown import memory_table
from hwbed.serving.simulate.settings import Serving
from hwbed.serving.simulate.summary import summarize
from hwbed.sim import Run
from hwbed.sim.results.load import judge_load, offered_rate, start_times

_PERCENTILES = (*range(0, 99), 99, 99.5, 99.9, 100)
_TIMELINE_ROWS = 2**18
"""For all of a sweep's cells together, so that their table stays small enough to open."""
_UNCACHED = (
    "Some prompts begin alike, but {stack} has no prefix caching for this model by default. Set "
    "engine.enable_prefix_caching."
)
_UNSHARED = (
    "No prompts are known to begin alike, so the prefix cache helps only after a preemption. Give a trace "
    "with hash_ids, workload.shared_prefix or workload.conversation."
)


def cells(settings: Serving) -> list[Cell]:
    settings.checked_deployment()
    settings.workload.phase_sizes()
    return [Cell(settings)]


def _saved(settings: Serving, served: Run, metrics: dict[str, Any]) -> tuple[dict[str, bytes], list[str]]:
    files, warnings, asked = {}, [], settings.save or ()
    if "requests" in asked:
        files["requests.csv"] = exports.requests_csv(served)
    if "bench" in asked:
        files["bench.json"] = exports.bench_json(served, settings, metrics)
    if "timeline" in asked:
        detailed = settings.serve(served.traffic, timeline_rows=exports.MOST_STEPS // settings.replicas)
        files["timeline.json"] = exports.timeline_json(detailed)
        warnings = exports.timeline_warnings(detailed)
    return files, warnings


def _cache_warnings(settings: Serving) -> list[str]:
    """Speak only where the user asks for a cache that the traffic cannot use, or a default takes one away."""
    prefiller, has_prefixes = settings.prefiller(), settings.workload.has_prefixes()
    engine = prefiller.engine
    if has_prefixes and not prefiller.prefix_caching and engine.enable_prefix_caching is None:
        return [_UNCACHED.format(stack=settings.rules.title)]
    relies_on_it = engine.kv_offloading_size or settings.router == "prefix-aware"
    return [_UNSHARED] if relies_on_it and not has_prefixes else []


def _size(served: Run) -> dict[str, int]:
    server, fleet = served.deployment, served.fleet
    gpus = (fleet.replicas - fleet.prefill_replicas) * server.gpus
    gpus += fleet.prefill_replicas * (fleet.prefill or server).gpus
    return {"gpus": gpus, "kv_cache_tokens": server.kv_cache_tokens, "max_model_len": server.max_model_len}


@functools.cache
def _load_compiler() -> None:
    with loading():
        import_module("hwbed.sim.engine.compiled.compilation")


def simulated(settings: Serving, context: Context) -> Run:
    if settings.backend == "numba":
        _load_compiler()
    traffic = settings.workload.traffic(context)
    rows = min(512, 8192 // settings.replicas, max(_TIMELINE_ROWS // context.cells, 32))
    return settings.serve(traffic, timeline_rows=rows, progress=context.progress)


def run(settings: Serving, context: Context) -> Result:
    return result_of(simulated(settings, context), settings)


def _offered_rate(served: Run) -> float:
    """Return the requests a second: infinite if they come at once, and NaN if clients set the pace."""
    traffic = served.traffic[served.served] if served.served.any() else served.traffic
    starts_s = start_times(traffic)
    if traffic.concurrency is not None or len(starts_s) == 1:
        return math.nan
    return offered_rate(traffic) if np.ptp(starts_s) else math.inf


def result_of(served: Run, settings: Serving) -> Result:
    trust = served.trust()
    load = judge_load(served, settings.scheduler.policy(), settings.backend, trust.bands.throughput)
    metrics: dict[str, Any] = served.metrics()
    if settings.targets:
        metrics |= targets.reached(served, settings.targets)
        metrics["request_goodput"] = targets.goodput(served, settings.targets)
        values = targets.judged(served, settings.targets) if served.failures else metrics
        is_in_time = max(targets.shares(values, settings.targets).values()) <= 1
        # An overloaded server's queue grows, so it is in time only because the traffic stopped.
        metrics["meets_targets"] = is_in_time and not load.overloaded
    metrics |= {"saturated_request_throughput": load.capacity_per_s, "overloaded": load.overloaded}
    metrics |= _size(served) | trust.columns()
    files, notes = _saved(settings, served, metrics)
    tables = {
        "percentiles": served.percentiles(_PERCENTILES),
        "timeline": served.timeline(),
        "step_parts": served.step_parts(),
        "memory": memory_table(served),
    }
    return Result(
        metrics,
        tables,
        files,
        served.invariants(),
        [*served.warnings(), *load.warnings, *trust.warnings, *notes, *_cache_warnings(settings)],
        details={"offered_per_s": _offered_rate(served)},
    )


STUDY = Study(
    settings=Serving,
    cells=cells,
    run=run,
    summarize=summarize,
    basis="simulated",
    rivals="scheduler",
    forks=True,
    result_bytes=55_000,  # 45,000 as measured on a sweep of 10,000 cells, and two small tables
    metrics=(
        THROUGHPUT,
        Metric(
            "mean_e2el_ms",
            "Mean end-to-end latency (ms)",
            higher_is_better=False,
            band="mean_e2el_band",
            scheduler_band="mean_e2el_difference_band",
            overloaded="overloaded",
        ),
        Metric(
            "p99_ttft_ms",
            "p99 TTFT (ms)",
            higher_is_better=False,
            band="p99_ttft_band",
            scheduler_band="p99_ttft_difference_band",
            overloaded="overloaded",
        ),
        replace(P99_TPOT, overloaded="overloaded"),
    ),
)
