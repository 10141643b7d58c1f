"""Turns the `ksos-conformal` study's settings into cells. Bad data and regressors are refused here."""

from collections.abc import Callable

from hwbed.core.errors import about, require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.ksos.problems import generated, problems
from hwbed.methods.ksos.settings import KsosConformal
from hwbed.methods.ksos.summary import summarize
from hwbed.methods.workloads.study import workload_study


def cells(settings: KsosConformal) -> list[Cell]:
    require_packages("ksos-conformal needs more packages", "torch", "sklearn", "quantile_forest")
    from hwbed.methods.ksos import work
    from hwbed.methods.ksos.inputs import require_regressor

    found = problems(settings)
    if settings.regressor:
        with about("regressor"):
            require_regressor(regressor := settings.regressor.load(), prefit=False)
            work.require_fits(regressor, found[0])
    made = [
        Cell(work.Compared(settings, problem), {"part": "comparison", "problem": problem.name})
        for problem in found
    ]
    if settings.data is None:
        made.append(Cell(work.Optima(), {"part": "optima", "problem": None}, once=True))
        if settings.benchmark.large_rows:
            large = work.Large(settings, generated("skewed", "large_rows", settings))
            made.append(Cell(large, {"part": "large", "problem": None}, once=True))
    return made


def steps(settings: KsosConformal, context: Context) -> dict[str, Callable[[], object]]:
    from hwbed.methods.ksos import work

    return work.steps(settings, context)


STUDY = workload_study(settings=KsosConformal, cells=cells, summarize=summarize, steps=steps)
