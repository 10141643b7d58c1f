"""Turns the `aes` study's settings into cells. A bad environment or learner is refused before any runs."""

from hwbed.core.errors import require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.aes.study import arms
from hwbed.methods.aes.study.settings import Aes
from hwbed.methods.aes.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs


def cells_of(settings: Aes) -> list[Cell]:
    require_packages("aes needs Stable-Baselines3", "torch", "gymnasium", "stable_baselines3")
    from hwbed.methods.aes.study import cells, side_by_side

    made, updates = [], cells.checked_updates(settings)
    in_lanes = side_by_side.suits(settings)
    for drift in settings.drifts:
        for size in settings.sizes(drift):
            sized, labels = settings.at_size(size), {"drift": drift, "size": size}
            made.append(Cell(cells.Yardsticks(sized, drift), labels | {"arm": arms.YARDSTICK}))
            for each in [] if in_lanes else arms.candidates(settings, drift, size):
                made.append(Cell(cells.Trained(sized, drift, each, updates), labels | each._asdict()))
        if in_lanes:
            made.append(Cell(side_by_side.SideBySide(settings, drift, updates), {"drift": drift}))
    return made


def jobs_of(settings: Aes, context: Context) -> Jobs:
    from hwbed.methods.aes.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=Aes, cells=cells_of, summarize=summarize, costing=Costing(jobs_of), one_thread=True
)
