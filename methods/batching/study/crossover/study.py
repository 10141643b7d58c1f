"""The cells of the `crossover` study: one simulation each, and one of closed forms per GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hwbed.core.hardware.gpu import Gpu
from hwbed.core.study import Cell, Context, Result, Study
from hwbed.methods.batching.own_policy import title_of
from hwbed.methods.batching.schedulers import Threshold
from hwbed.methods.batching.study.crossover.formulas import closed_form_gains, marginal_costs
from hwbed.methods.batching.study.crossover.settings import Crossover, EbAgainstMb, Shift, at_decode_share
from hwbed.methods.batching.study.crossover.summary import summarize
from hwbed.methods.shared.closed_loop import RequestLengths
from hwbed.methods.shared.serving_notes import P99_TPOT, THROUGHPUT
from hwbed.sim.deployment import Deployment
from hwbed.sim.simulation import servable, simulate
from hwbed.sim.traffic.requests import Traffic


@dataclass(frozen=True)
class Simulation:
    deployment: Deployment
    lengths: RequestLengths
    threshold: Threshold
    scheduler: str
    concurrency: int = 0
    decode_share: float | None = None
    shifts: Sequence[Shift] = ()
    what_if: bool = False
    """The GPU or model is varied on purpose, so only the summary warns about the calibrated range."""


@dataclass(frozen=True)
class Formulas:
    deployment: Deployment
    settings: Crossover


def require_servable(settings: EbAgainstMb) -> None:
    settings.workload.require_servable(map(settings.deployment, settings.gpus))


def cells(settings: Crossover) -> list[Cell]:
    require_servable(settings)
    return [cell for gpu in settings.gpus for cell in _cells_of(gpu, settings)]


def _cells_of(gpu: Gpu, settings: Crossover) -> Iterator[Cell]:
    usual, most = settings.deployment(gpu), max(settings.concurrency)

    def panel(
        name: str, schedulers: Sequence[str], on: Deployment, clients: int = 0, share: float | None = None
    ) -> Iterator[Cell]:
        shifts = () if clients else settings.shifts
        labels = {
            "panel": name,
            "gpu": gpu.name,
            "model": on.model.name,
            "memory_bandwidth_gb_s": on.gpu.memory_bandwidth_gb_s,
            "max_num_seqs": on.limits.max_num_seqs,
            "concurrency": clients or None,
            "decode_share": share,
        }
        if not schedulers:
            yield Cell(Formulas(on, settings), labels | {"scheduler": None})
        for scheduler in schedulers:
            work = Simulation(
                on, settings.workload, settings.scheduler, scheduler, clients, share, shifts, on is not usual
            )
            yield Cell(work, labels | {"scheduler": title_of(scheduler)})

    for clients in settings.concurrency:
        yield from panel(
            "clients", ("mb", "eb", "eb+", "prefill-first", *settings.other_rivals), usual, clients
        )
    for clients in settings.concurrency:
        for share in settings.decode_shares:
            yield from panel("map", ("mb", "eb"), usual, clients, share)
    for bandwidth in sorted({*settings.memory_bandwidths_gb_s, gpu.memory_bandwidth_gb_s}):
        changed = gpu.changed(memory_bandwidth_gb_s=bandwidth)
        yield from panel("bandwidth", ("mb", "eb"), settings.deployment(changed), most)
    for deployment in settings.sized_deployments(gpu)[0]:
        yield from panel("model", ("mb", "eb"), deployment, most)
    yield from panel("shift", ("mb", "eb", "eb+", *settings.other_rivals), usual)
    yield from panel("formulas", (), usual)


def run(work: Simulation | Formulas, context: Context) -> Result:
    return _formulas(work, context) if isinstance(work, Formulas) else run_simulation(work, context)


def run_simulation(work: Simulation, context: Context) -> Result:
    lengths = work.lengths.draw(context)
    if work.shifts:
        traffic = _shifting(lengths, work.shifts)
    else:
        lengths = at_decode_share(lengths, work.decode_share)
        traffic = Traffic(lengths.input_tokens, lengths.output_tokens, concurrency=work.concurrency)
    policy = work.threshold.policy_for(work.scheduler)
    served = simulate(work.deployment, traffic, policy, timeline_rows=1024 if work.shifts else 2)
    tables, trust = {}, served.trust()
    if work.shifts:
        firsts = np.cumsum([0, *(shift.requests for shift in work.shifts[:-1])])
        starts_s = served.requests()["sent_s"].bfill().to_numpy()[firsts]
        tables = {"shift_timeline": served.timeline(), "shift_phases": pd.DataFrame({"start_s": starts_s})}
    return Result(
        {**served.metrics(), **trust.columns()},
        tables,
        checks=served.invariants(),
        warnings=[*served.failure_warnings(), *([] if work.what_if else trust.warnings)],
    )


def _shifting(lengths: Traffic, shifts: Sequence[Shift]) -> Traffic:
    inputs, outputs, start = [], [], 0
    for shift in shifts:
        scaled = at_decode_share(lengths, shift.decode_share)
        chosen = (start + np.arange(shift.requests)) % len(lengths)
        inputs.append(scaled.input_tokens[chosen])
        outputs.append(scaled.output_tokens[chosen])
        start += shift.requests
    clients = np.repeat([shift.concurrency for shift in shifts], [shift.requests for shift in shifts])
    return Traffic(np.concatenate(inputs), np.concatenate(outputs), concurrency=clients)


def _formulas(work: Formulas, context: Context) -> Result:
    settings, deployment = work.settings, work.deployment
    lengths = settings.workload.draw(context)
    lengths = lengths[servable(deployment, lengths)[0]]
    tables = {
        "closed_form": closed_form_gains(deployment, lengths, settings),
        "marginal_cost": marginal_costs(deployment, lengths),
    }
    return Result({}, tables)


STUDY = Study(
    settings=Crossover,
    cells=cells,
    run=run,
    summarize=summarize,
    basis="simulated",
    rivals="scheduler",
    metrics=(THROUGHPUT, P99_TPOT),
)
