"""The settings of the `serving` study, and its one cell."""

from hwbed.core.study import Cell, Context, Metric, Result, Study
from hwbed.methods.batching.schedulers import Scheduler
from hwbed.methods.serving.load import judge_load
from hwbed.methods.serving.summary import summarize
from hwbed.sim.deployment import DeploymentSettings
from hwbed.sim.simulation import Backend, simulate
from hwbed.sim.workload import Workload

_PERCENTILES = (*range(0, 99), 99, 99.5, 99.9, 100)
THROUGHPUT = Metric(
    "total_token_throughput", "Total tokens per second", higher_is_better=True, band="throughput_band"
)
P99_TPOT = Metric("p99_tpot_ms", "p99 TPOT (ms)", higher_is_better=False, band="p99_tpot_band")


class Serving(DeploymentSettings):
    """Replay or generate LLM traffic on one server; report throughput, latency and load."""

    backend: Backend = "numba"
    """numba, or simpy: the readable reference, which gives the same results slowly."""
    scheduler: Scheduler = Scheduler()
    workload: Workload


def cells(settings: Serving) -> list[Cell]:
    settings.deployment()
    settings.workload.phase_sizes()
    return [Cell(settings)]


def run(settings: Serving, context: Context) -> Result:
    policy = settings.scheduler.policy_for(settings.scheduler.name)
    served = simulate(
        settings.deployment(),
        settings.workload.traffic(context),
        policy,
        backend=settings.backend,
        timeline_rows=512,
        progress=context.progress,
    )
    trust = served.trust()
    load = judge_load(served, policy, settings.backend, trust.bands.throughput)
    return Result(
        metrics={
            **served.metrics(),
            "saturated_request_throughput": load.capacity_per_s,
            "overloaded": load.overloaded,
            **trust.columns(),
        },
        tables={"percentiles": served.percentiles(_PERCENTILES), "timeline": served.timeline()},
        checks=served.invariants(),
        warnings=[*served.warnings(), *load.warnings, *trust.warnings],
    )


STUDY = Study(
    settings=Serving,
    cells=cells,
    run=run,
    summarize=summarize,
    basis="simulated",
    rivals="scheduler",
    metrics=(
        THROUGHPUT,
        Metric("mean_e2el_ms", "Mean end-to-end latency (ms)", higher_is_better=False, band="mean_e2el_band"),
        Metric("p99_ttft_ms", "p99 TTFT (ms)", higher_is_better=False, band="p99_ttft_band"),
        P99_TPOT,
    ),
)
