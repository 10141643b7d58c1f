"""Turns the `antic` study's settings into cells. A bad file is refused before any runs."""

from hwbed.core.errors import InputError, about, require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.antic.selectors import require_channel
from hwbed.methods.antic.study.settings import Antic, Data
from hwbed.methods.antic.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs


def _require_usable(data: Data, settings: Antic) -> None:
    from hwbed.methods.antic.study import sources

    series, gap = sources.own(data, Context()), settings.warm.gap
    columns = (each.reshape(-1, series.grid.outputs) for _, each in series)  # Reading checks each.
    varies = [(each != each[0]).any() for each in columns]
    if len(series) < 2 or not any(varies):
        raise InputError("a comparison needs two or more snapshots, and one that is not constant.")
    if "warm" in settings.chosen and not (gap < len(series) and varies[0] and varies[gap]):
        raise InputError(f"the part `warm` needs the frames 0 and {gap}, and neither may be constant.")


def cells_of(settings: Antic) -> list[Cell]:
    parts, data = settings.chosen, settings.data
    rivals = ("pysz", "zfpy") if {"codecs", "grids"} & set(parts) else ()
    require_packages("antic needs more packages", "torch", *rivals)
    from hwbed.methods.antic.study import cells, codecs, sources

    with about("data"):
        if data:
            _require_usable(data, settings)
    for name in ("enstrophy", "surge"):
        with about(name, "channel"):
            require_channel(getattr(settings, name), sources.grid_of(settings, Context()).outputs)
    made, case = [], settings.case
    if "codecs" in parts:
        made.append(Cell(codecs.Codecs(settings), {"part": "codecs", "flow": case}))
    if "grids" in parts:
        if case != "binary":
            raise InputError(
                "the part `grids` resizes `binary`, which `data` and `flow` replace.", key=("parts",)
            )
        for size in settings.binary.other_sizes:
            resized = {"binary": settings.binary.model_copy(update={"size": size}), "arms": settings.arms[:1]}
            work = codecs.Codecs(settings.model_copy(update=resized))
            made.append(Cell(work, {"part": "grids", "flow": case, "size": size}, once=True))
    if "warm" in parts:
        made.append(Cell(cells.WarmStart(settings), {"part": "warm", "flow": case}))
    if "selectors" in parts:
        for flow in [case] if data else ["Kolmogorov", "burst"]:
            labels = {"part": "selectors", "flow": flow}
            made.append(Cell(cells.Selection(settings, flow), labels, once=bool(data)))
    if "solver" in parts:
        made.append(Cell(cells.Solver(), {"part": "solver", "flow": None}, once=True))
    return made


def jobs_of(settings: Antic, context: Context) -> Jobs:
    from hwbed.methods.antic.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=Antic, cells=cells_of, summarize=summarize, costing=Costing(jobs_of), one_thread=True
)
