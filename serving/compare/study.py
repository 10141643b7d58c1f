"""The cells of the `compare` study: a run of the `serving` study for each option and value."""

from dataclasses import replace

from hwbed.core.study import Cell, Context, Result, Study
from hwbed.serving.compare.settings import Compare
from hwbed.serving.compare.summary import summarize
from hwbed.serving.simulate.settings import Serving
from hwbed.serving.simulate.study import STUDY as SERVING, result_of, simulated
from hwbed.sim.deployment import Deployment, DeploymentSettings


def cells(settings: Compare) -> list[Cell]:
    made = []
    for option, value, serving in settings.variants:
        with settings.blamed(option):
            (cell,) = SERVING.cells(serving)
        made.append(Cell(cell.work, {"option": option, "value": value}))
    return made


def _kernels(server: Deployment, settings: DeploymentSettings) -> str:
    precisions = sorted({matrix.precision.name for matrix in server.model.matrices()})
    return " ".join(
        [server.gpu.name, server.stack, server.model.name, *precisions, settings.engine.kv_cache_dtype]
    )


def run(settings: Serving, context: Context) -> Result:
    served = simulated(settings, context)
    result, kernels = result_of(served, settings), [_kernels(served.deployment, settings)]
    if served.fleet.prefill:
        kernels.append(_kernels(served.fleet.prefill, settings.prefiller()))
    label = "; ".join(dict.fromkeys(kernels))
    return replace(result, metrics={**result.metrics, "kernels": label}, tables={})


STUDY = Study(settings=Compare, cells=cells, run=run, summarize=summarize, basis="simulated")
