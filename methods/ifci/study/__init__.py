"""Turns the `ifci` study's settings into cells. Bad data is refused here, before any runs."""

from hwbed.core.study import Cell
from hwbed.methods.ifci.study.cells import OnData, OnEveryClass, OnGraph, Trial
from hwbed.methods.ifci.study.inputs import known_edges, table_arguments
from hwbed.methods.ifci.study.settings import Ifci
from hwbed.methods.ifci.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study

Work = OnData | OnGraph | OnEveryClass | Trial


def _cell(work: Work, part: str, case: str | None = None) -> Cell:
    return Cell(work, {"part": part, "case": case}, once=part != "trials")


def cells_of(settings: Ifci) -> list[Cell]:
    made = []
    if "data" in settings.chosen and settings.data is not None:
        arguments = table_arguments(settings.data, settings)
        variables = [name for name in arguments["data"] if name != arguments["environment"]]
        known = known_edges(settings.known_graph.path, variables) if settings.known_graph else set()
        made.append(_cell(OnData(settings, arguments, known), "data"))
    if "graph" in settings.chosen:
        made.append(_cell(OnGraph(settings), "graph"))
    if "exhaustive" in settings.chosen:
        made += [_cell(OnEveryClass(design), "exhaustive", design.name) for design in settings.exhaustive]
    if "trials" in settings.chosen:
        densities = settings.trials.bidirected
        made += [_cell(Trial(settings, each), "trials", f"bidirected density {each:g}") for each in densities]
    return made


STUDY = workload_study(
    settings=Ifci, cells=cells_of, summarize=summarize, costing=None, basis="measured and simulated"
)
