"""Turns the `ksos-conformal` study's settings into cells. Bad data and regressors are refused here."""

from hwbed.core.errors import about, require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.ksos.study.problems import generated, problems_of
from hwbed.methods.ksos.study.settings import KsosConformal
from hwbed.methods.ksos.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs


def cells_of(settings: KsosConformal) -> list[Cell]:
    require_packages("ksos-conformal needs more packages", "torch", "sklearn", "quantile_forest")
    from hwbed.methods.ksos.inputs import require_regressor
    from hwbed.methods.ksos.study import cells

    found = problems_of(settings)
    if settings.regressor:
        with about("regressor"):
            require_regressor(regressor := settings.regressor.load(), prefit=False)
            cells.require_fits(regressor, found[0])
    made = [
        Cell(cells.Compared(settings, each, each is found[0]), {"part": "comparison", "problem": each.name})
        for each in found
    ]
    if settings.data is None:
        made.append(Cell(cells.Optima(), {"part": "optima", "problem": None}, once=True))
        if settings.benchmark.large_rows:
            large = cells.Large(settings, generated("skewed", "large_rows", settings))
            made.append(Cell(large, {"part": "large", "problem": None}, once=True))
    return made


def jobs_of(settings: KsosConformal, context: Context) -> Jobs:
    from hwbed.methods.ksos.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(settings=KsosConformal, cells=cells_of, summarize=summarize, costing=Costing(jobs_of))
