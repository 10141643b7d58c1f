"""Turns the `admission` study's settings into cells."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from hwbed.core.errors import InputError
from hwbed.core.study import Cell, Context, Metric, Result, Study
from hwbed.methods.admission.study.cells import CONTROL, Contest, Growth
from hwbed.methods.admission.study.gateways import GATE, RULES
from hwbed.methods.admission.study.policies import FIXED, LEARNER, policy_names
from hwbed.methods.admission.study.settings import Admission
from hwbed.methods.admission.study.summary import summarize

_HORIZON_FOR_K = 5000
_MOST_PERIODS = 2_000_000
_LABELS = ("varied", "scaling_alpha", "T", "K")
_CROSSOVER_LABELS = ("delay_s", "budget_share")


def _configurations(settings: Admission) -> list[str]:
    """Build the environment once, so that a fault in it stops the run before any cell starts."""
    if settings.workload and (requests := sum(settings.workload.phase_sizes())) > _MOST_PERIODS:
        problem = f"admission takes at most {_MOST_PERIODS:,}; got {requests:,}."
        raise InputError(problem, key=("workload", "requests"))
    return list(Contest(settings, LEARNER).market(Context())[0].population)


def _contests(settings: Admission, configurations: list[str]) -> Iterator[Contest]:
    yield from (Contest(settings, policy) for policy in (*policy_names(configurations), CONTROL))
    if (serving := settings.serving) is None:
        return
    yield from (Contest(settings, policy) for policy in (*RULES, GATE))
    if serving.unknown_lengths:
        yield Contest(settings, GATE, blind=True)
    if delay_s := serving.switching_delay_s:
        yield from (Contest(settings, policy, delay_s) for policy in (GATE, LEARNER))
        if serving.unknown_lengths:
            yield Contest(settings, GATE, delay_s, blind=True)
        if serving.dwell and serving.dwell > 1:
            yield Contest(settings, LEARNER, delay_s, dwell=serving.dwell)


def _crossover(settings: Admission, configurations: list[str], others: list[Contest]) -> Iterator[Contest]:
    """Yield the runs that it needs, beside the `others`."""
    if not (settings.serving and (crossover := settings.serving.crossover)):
        return
    arms = [(FIXED + name, 0.0) for name in configurations] + [(GATE, each) for each in crossover.delays_s]
    for share, (policy, delay_s) in itertools.product(crossover.budget_shares, arms):
        if (contest := Contest(settings, policy, delay_s, budget_share=share)) not in others:
            yield replace(contest, is_crossover=True)


def cells_of(settings: Admission) -> list[Cell]:
    configurations = _configurations(settings)
    contests = list(_contests(settings, configurations))
    extra = list(_crossover(settings, configurations, contests))
    blank = dict.fromkeys(
        ["policy", *(_CROSSOVER_LABELS if extra else ()), *(_LABELS if settings.scaling else ())]
    )
    made = []
    for each in contests + extra:
        place = dict(zip(_CROSSOVER_LABELS, (each.delay_s, each.budget_share), strict=True)) if extra else {}
        made.append(Cell(each, blank | {"policy": each.name} | place))
    if scaling := settings.scaling:
        points = [("T", horizon, 2) for horizon in scaling.horizons]
        points += [("K", _HORIZON_FOR_K, count) for count in scaling.configurations]
        for alpha, (varied, horizon, count) in itertools.product(scaling.alphas, points):
            labels = {"varied": varied, "scaling_alpha": alpha, "T": horizon, "K": count}
            made.append(Cell(Growth(alpha, horizon, count), blank | labels))
    return made


def run(work: Contest | Growth, context: Context) -> Result:
    return work.run(context)


STUDY = Study(
    settings=Admission,
    cells=cells_of,
    run=run,
    summarize=summarize,
    basis="simulated",
    rivals="policy",
    metrics=(
        Metric("ratio", "Share of the oracle's reward", higher_is_better=True),
        Metric("revenue_per_hour", "Revenue ($ an hour)", higher_is_better=True, band="throughput_band"),
        Metric("p99_ttft_ms", "p99 TTFT (ms)", higher_is_better=False, band="p99_ttft_band"),
    ),
)
