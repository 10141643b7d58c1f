"""Turns the `ace` study's settings into cells. A faulty environment is refused before any runs."""

from itertools import product

from hwbed.core.errors import about, require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.ace.names import CONTROL, ONE_NETWORK
from hwbed.methods.ace.study.settings import Ace
from hwbed.methods.ace.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs


def _cell(work: object, part: str, method: str) -> Cell:
    return Cell(work, {"part": part, "method": method, "sharpness": None, "sweep_seed": None})


def cells_of(settings: Ace) -> list[Cell]:
    for_saving = ["safetensors"] if "own" in settings.chosen else []
    require_packages("ace needs more packages", "torch", *for_saving)
    from hwbed.methods.ace.study import cells

    made = []
    for part in settings.places:
        plan = getattr(settings, part)
        with about(part):
            exact = cells.checked_target(plan)
        made += [_cell(cells.Trained(plan, name, exact), part, name) for name in plan.methods]
        if settings.control and part == settings.places[0]:
            longer = plan.model_copy(update={"evaluations": round(plan.evaluations * (1 + settings.control))})
            # On the same random numbers it would repeat the shorter run first, and so could not lose to it.
            made.append(_cell(cells.Trained(longer, "tempered", exact, stream=CONTROL), part, CONTROL))
    if "sharpness" in settings.chosen:
        sweep = settings.sharpness
        for value, seed, name in product(sweep.values, range(sweep.seeds), ("ace", "tempered", *ONE_NETWORK)):
            plan = settings.knapsack.model_copy(update={"sharpness": value})
            labels = {"part": "sharpness", "method": name, "sharpness": value, "sweep_seed": seed}
            made.append(Cell(cells.Swept(cells.Trained(plan, name, None), seed), labels, once=True))
    return made


def jobs_of(settings: Ace, context: Context) -> Jobs:
    from hwbed.methods.ace.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=Ace, cells=cells_of, summarize=summarize, costing=Costing(jobs_of), one_thread=True
)
