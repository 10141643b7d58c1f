"""The cells of the `compare` study: a run of the `serving` study for each option and value."""

from dataclasses import replace

from hwbed.core.study import Cell, Context, Result, Study
from hwbed.serving.compare.settings import Compare
from hwbed.serving.compare.summary import summarize
from hwbed.serving.simulate.settings import Serving
from hwbed.serving.simulate.study import STUDY as SERVING


def cells(settings: Compare) -> list[Cell]:
    made = []
    for option, value, serving in settings.variants:
        with settings.blamed(option):
            (cell,) = SERVING.cells(serving)
        made.append(Cell(cell.work, {"option": option, "value": value}))
    return made


def run(settings: Serving, context: Context) -> Result:
    result = SERVING.run(settings, context)
    server = settings.deployment()
    precisions = sorted({matrix.precision.name for matrix in server.model.matrices()})
    kernels = [server.gpu.name, server.stack, server.model.name, *precisions, settings.engine.kv_cache_dtype]
    return replace(result, metrics={**result.metrics, "kernels": " ".join(kernels)}, tables={})


STUDY = Study(settings=Compare, cells=cells, run=run, summarize=summarize, basis="simulated")
