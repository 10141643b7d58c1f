"""Turns the `ace` study's settings into cells. A faulty environment is refused before any runs."""

from collections.abc import Callable

from hwbed.core.errors import about, require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.ace.names import PLACES
from hwbed.methods.ace.study.settings import Ace
from hwbed.methods.ace.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study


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


def steps_of(settings: Ace, context: Context) -> dict[str, Callable[[], object]]:
    from hwbed.methods.ace.study.cells import one_step

    plans = {PLACES[part]: getattr(settings, part) for part in settings.chosen}
    return {f"ACE on {place}": one_step(plan, context) for place, plan in plans.items()}


STUDY = workload_study(settings=Ace, cells=cells_of, summarize=summarize, steps=steps_of, one_thread=True)
