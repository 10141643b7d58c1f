"""Turns the `mmfld` study's settings into cells. A bad functional or table is refused before any runs."""

from collections.abc import Sequence
from typing import Any

from hwbed.core.errors import about, require_packages
from hwbed.core.study import Cell, Context, Outcome, Summary
from hwbed.methods.mmfld.names import CONTROL, SCHEMES
from hwbed.methods.mmfld.study.settings import Mmfld
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs


def _cell(work: Any, part: str, scheme: str = "stable", problem: str = "") -> Cell:
    return Cell(work, {"part": part, "problem": problem or None, "scheme": scheme})


def cells_of(settings: Mmfld) -> list[Cell]:
    require_packages("mmfld needs torch", "torch")
    from hwbed.methods.mmfld.study import cells, own, training

    made, parts = [], settings.chosen
    if settings.own and "own" in parts:
        with about("own"):
            own.require_usable(settings.own)
        made.append(_cell(own.Minimized(settings.own), "own", settings.own.scheme))
    if "simplex" in parts:
        made += [_cell(cells.Paper(settings.simplex, s), "simplex", s) for s in SCHEMES]
    if "rate" in parts:
        made.append(_cell(cells.Relaxed(settings.rate), "rate"))
    if "scaling" in parts:
        made.append(_cell(cells.Scaled(settings.scaling), "scaling"))
    if "comparison" in parts:
        plan = settings.comparison
        for name in cells.compared_problems(plan):
            made += [_cell(cells.Compared(plan, name, s), "comparison", s, name) for s in SCHEMES]
        if settings.deciding == "comparison":
            first = next(iter(cells.compared_problems(plan)))
            made.append(_cell(cells.Compared(plan, first, CONTROL), "comparison", CONTROL, first))
    if "network" in parts:
        with about("network"):
            training.prepared(settings.network, Context())
        arms = [*SCHEMES, CONTROL] if settings.deciding == "network" else SCHEMES
        made += [_cell(training.Trained(settings.network, s), "network", s) for s in arms]
    return made


def jobs_of(settings: Mmfld, context: Context) -> Jobs:
    from hwbed.methods.mmfld.study.hardware import jobs

    return jobs(settings, context)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.mmfld.study import summary  # It loads matplotlib and torch.

    return summary.summarize(outcomes)


STUDY = workload_study(settings=Mmfld, cells=cells_of, summarize=summarize, costing=Costing(jobs_of))
