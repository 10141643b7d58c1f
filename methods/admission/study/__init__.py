"""Turns the `admission` study's settings into cells."""

import itertools
from collections.abc import Iterator

from hwbed.core.errors import InputError
from hwbed.core.study import Cell, Context, Metric, Result, Study
from hwbed.methods.admission.study.cells import Contest, Growth
from hwbed.methods.admission.study.episode import LEARNER, policy_names
from hwbed.methods.admission.study.settings import Admission
from hwbed.methods.admission.study.summary import summarize

_HORIZON_FOR_K = 5000
_MOST_PERIODS = 2_000_000
_LABELS = ("policy", "varied", "scaling_alpha", "T", "K")


def _configurations(settings: Admission) -> list[str]:
    """Build the environment once, so that a fault in it stops the run before any cell starts."""
    if settings.workload and (requests := sum(settings.workload.phase_sizes())) > _MOST_PERIODS:
        problem = f"admission takes at most {_MOST_PERIODS:,}; got {requests:,}."
        raise InputError(problem, key=("workload", "requests"))
    return list(Contest(settings, LEARNER).market(Context())[0].population)


def _contests(settings: Admission) -> Iterator[Contest]:
    yield from (Contest(settings, policy) for policy in policy_names(_configurations(settings)))
    if (serving := settings.serving) is None:
        return
    if serving.unknown_lengths:
        yield Contest(settings, LEARNER, blind=True)
    if serving.switching_delay_s:
        yield from (Contest(settings, LEARNER, delayed=True, dwells=dwells) for dwells in (False, True))
    if serving.unknown_lengths and serving.switching_delay_s:
        yield Contest(settings, LEARNER, delayed=True, dwells=True, blind=True)


def cells_of(settings: Admission) -> list[Cell]:
    blank = dict.fromkeys(_LABELS if settings.scaling else ())
    made = [Cell(contest, blank | {"policy": contest.name}) for contest in _contests(settings)]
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
