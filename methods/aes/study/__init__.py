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
    from hwbed.methods.aes.study import cells

    made, updates = [], cells.checked_updates(settings)
    for drift in settings.drifts:
        labels = {"drift": drift, "arm": arms.YARDSTICK, "value": None}
        made.append(Cell(cells.Yardsticks(settings, drift), labels))
        for each in arms.candidates(settings.learner):
            made.append(Cell(cells.Trained(settings, drift, each, updates), labels | each._asdict()))
    return made


def jobs_of(settings: Aes, context: Context) -> Jobs:
    from hwbed.methods.aes.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=Aes, cells=cells_of, summarize=summarize, costing=Costing(jobs_of), one_thread=True
)
