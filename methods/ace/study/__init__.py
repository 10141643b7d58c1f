"""Turns the `ace` study's settings into cells. A faulty environment is refused before any runs."""

from collections.abc import Callable

from hwbed.core.errors import about, require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.ace.names import PLACES
from hwbed.methods.ace.study.settings import Ace
from hwbed.methods.ace.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study


def cells_of(settings: Ace) -> list[Cell]:
    require_packages("ace needs more packages", "torch", *["safetensors"] * ("own" in settings.chosen))
    from hwbed.methods.ace.study import cells

    made = []
    for part in settings.chosen:
        plan = getattr(settings, part)
        with about(part):
            exact = cells.checked_target(plan)
        made += [
            Cell(cells.Trained(plan, name, exact), {"part": part, "method": name}) for name in plan.methods
        ]
    return made


def steps(settings: Ace, context: Context) -> dict[str, Callable[[], object]]:
    from hwbed.methods.ace.study.cells import one_step

    return {
        f"ACE on {PLACES[part]}": one_step(getattr(settings, part), "ace", context)
        for part in settings.chosen
    }


STUDY = workload_study(settings=Ace, cells=cells_of, summarize=summarize, steps=steps, one_thread=True)
