"""Turns the `detailmaster` study's settings into cells. Bad data and models are refused before any runs."""

from importlib.util import find_spec

from hwbed.core.errors import about, missing_extra
from hwbed.core.study import Cell, Context
from hwbed.methods.detailmaster.study.settings import DetailMaster
from hwbed.methods.detailmaster.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs


def _require_packages() -> None:
    if not all(map(find_spec, ("torch", "transformers", "PIL"))):
        raise missing_extra("detailmaster needs more packages", "torch transformers pillow")


def cells_of(settings: DetailMaster) -> list[Cell]:
    _require_packages()
    from hwbed.methods.detailmaster.study import cells, window

    made = []
    if "window" in settings.chosen:
        for tokens in dict.fromkeys([None, settings.window.tokens, *settings.window.others]):
            made.append(
                Cell(window.Drawn(settings, tokens), {"part": "window", "reads": str(tokens or "all")})
            )
    if "audit" in settings.chosen:
        made.append(Cell(cells.Audit(settings), {"part": "audit"}, once=True))
    folders = settings.images or ()
    for index, images in enumerate(folders):
        scored = cells.Scored(settings, images, has_control=index == len(folders) - 2)
        with about("images", index):
            scored.check()
        made.append(Cell(scored, {"part": "evaluation", "pictures": images.folder.resolve().name}, once=True))
    if "validation" in settings.chosen:
        made.append(Cell(cells.Validated(settings), {"part": "validation"}))
    if "construction" in settings.chosen:
        constructed = cells.Constructed(settings)
        with about("construction"):
            constructed.check()
        made.append(Cell(constructed, {"part": "construction"}, once=True))
    cells.require_inputs(settings)
    return made


def _require_for_view(settings: DetailMaster) -> None:
    _require_packages()
    from hwbed.methods.detailmaster.study.inputs import require_models

    require_models(settings, named=False, needs_weights=settings.hardware.needs_weights)


def jobs_of(settings: DetailMaster, context: Context) -> Jobs:
    from hwbed.methods.detailmaster.study import generator_cost, hardware

    if "window" in settings.chosen or not settings.uses_models:
        return generator_cost.jobs(settings, context)
    return hardware.jobs(settings, context)


STUDY = workload_study(
    settings=DetailMaster,
    cells=cells_of,
    summarize=summarize,
    costing=Costing(jobs_of, weightless=True, require=_require_for_view),
)
