"""Turns the `pvi` study's settings into cells. Bad data and models are refused here, before any runs."""

from dataclasses import dataclass

from hwbed.core.errors import require_packages
from hwbed.core.study import Cell, Context, Result
from hwbed.methods.pvi.study.settings import EXPERIMENTS, Budget, Pvi
from hwbed.methods.pvi.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs


@dataclass(frozen=True)
class Experiment:
    part: str
    plan: Budget

    def run(self, context: Context) -> Result:
        from hwbed.methods.pvi.study import cells

        result: Result = getattr(cells, self.part)(self.plan, context)
        return result


def cells_of(settings: Pvi) -> list[Cell]:
    packages = ["torch", "zuko"] if "simulator" in settings.parts else ["torch"]
    require_packages("the pvi study needs more packages", *packages)
    from hwbed.methods.pvi.study.regressions import planned

    made = [
        Cell(Experiment(part, getattr(settings, part)), {"part": part, "set": None}, once=part == "golf")
        for part in EXPERIMENTS
        if part in settings.parts
    ]
    if "regressions" in settings.parts:
        made += [Cell(work, {"part": "regressions", "set": work.name}) for work in planned(settings)]
    return made


def jobs_of(settings: Pvi, context: Context) -> Jobs:
    from hwbed.methods.pvi.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(settings=Pvi, cells=cells_of, summarize=summarize, costing=Costing(jobs_of))
