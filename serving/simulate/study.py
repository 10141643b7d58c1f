"""The `serving` study's one cell."""

from typing import Any

from hwbed.core.study import Cell, Context, Metric, Result, Study
from hwbed.methods.shared.serving_notes import P99_TPOT, THROUGHPUT
from hwbed.serving.simulate import exports, targets
from hwbed.serving.simulate.settings import Serving
from hwbed.serving.simulate.summary import summarize
from hwbed.sim import Run
from hwbed.sim.results.load import judge_load

_PERCENTILES = (*range(0, 99), 99, 99.5, 99.9, 100)
_TIMELINE_ROWS = 2**18
"""For all of a sweep's cells together, so that their table stays small enough to open."""
_UNCACHED = (
    "The trace says which prompts begin alike, but engine.enable_prefix_caching is off. vLLM has it on."
)
_UNSHARED = (
    "No prompts are known to begin alike, so the prefix cache helps only after a preemption. Give a trace "
    "with hash_ids, or workload.shared_prefix."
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


def run(settings: Serving, context: Context) -> Result:
    traffic = settings.workload.traffic(context)
    rows = min(512, 8192 // settings.replicas, max(_TIMELINE_ROWS // context.cells, 32))
    served = settings.serve(traffic, timeline_rows=rows, progress=context.progress)
    trust = served.trust()
    load = judge_load(served, settings.scheduler.policy(), settings.backend, trust.bands.throughput)
    metrics: dict[str, Any] = served.metrics()
    if settings.targets:
        metrics |= targets.reached(served, settings.targets)
        metrics["request_goodput"] = targets.goodput(served, settings.targets)
        values = targets.judged(served, settings.targets) if served.failures else metrics
        metrics["meets_targets"] = max(targets.shares(values, settings.targets).values()) <= 1
    metrics |= {"saturated_request_throughput": load.capacity_per_s, "overloaded": load.overloaded}
    metrics |= trust.columns()
    files, notes = _saved(settings, served, metrics)
    caches, has_prefixes = settings.engine.enable_prefix_caching, traffic.prefixes is not None
    if caches and not has_prefixes:
        notes.append(_UNSHARED)
    elif has_prefixes and not caches and not settings.workload.shared_prefix:
        notes.append(_UNCACHED)
    return Result(
        metrics,
        {"percentiles": served.percentiles(_PERCENTILES), "timeline": served.timeline()},
        files,
        served.invariants(),
        [*served.warnings(), *load.warnings, *trust.warnings, *notes],
    )


STUDY = Study(
    settings=Serving,
    cells=cells,
    run=run,
    summarize=summarize,
    basis="simulated",
    rivals="scheduler",
    result_bytes=45_000,  # as measured on a sweep of 10,000 cells
    metrics=(
        THROUGHPUT,
        Metric("mean_e2el_ms", "Mean end-to-end latency (ms)", higher_is_better=False, band="mean_e2el_band"),
        Metric("p99_ttft_ms", "p99 TTFT (ms)", higher_is_better=False, band="p99_ttft_band"),
        P99_TPOT,
    ),
)
