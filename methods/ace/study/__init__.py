"""Turns the `ace` study's settings into cells. A faulty environment is refused before any runs."""

from hwbed.core.errors import about, require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.ace.study.settings import Ace
from hwbed.methods.ace.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs


def cells_of(settings: Ace) -> list[Cell]:
    for_saving = ["safetensors"] if "own" in settings.chosen else []
    require_packages("ace needs more packages", "torch", *for_saving)
    from hwbed.methods.ace.study import cells

    made = []
    for part in settings.chosen:
        plan = getattr(settings, part)
        with about(part):
            exact = cells.checked_target(plan)
        for name in plan.methods:
            made.append(Cell(cells.Trained(plan, name, exact), {"part": part, "method": name}))
    return made


def jobs_of(settings: Ace, context: Context) -> Jobs:
    from hwbed.methods.ace.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=Ace, cells=cells_of, summarize=summarize, costing=Costing(jobs_of), one_thread=True
)
