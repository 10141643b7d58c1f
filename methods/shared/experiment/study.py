"""Makes a study of a method's experiment, with the hardware view added."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from hwbed.core.errors import InputError, about
from hwbed.core.settings import Settings
from hwbed.core.study import Basis, Cell, Context, Metric, Outcome, Result, Study, Summary
from hwbed.methods.shared.experiment.points import over_points
from hwbed.methods.shared.experiment.settings import Workload
from hwbed.methods.shared.hardware_view.jobs import Costing
from hwbed.methods.shared.hardware_view.stored import StoredExperiment
from hwbed.methods.shared.hardware_view.summary import stored_summary, with_hardware_view, without_gpu
from hwbed.methods.shared.hardware_view.view import View
from hwbed.methods.shared.threads import torch_threads


@dataclass(frozen=True)
class _Workload:
    experiment_cells: Callable[[Any], Sequence[Cell]]
    run_experiment: Callable[[Any, Context], Result]
    summarize_experiment: Callable[[Sequence[Outcome]], Summary]
    costing: Costing | None
    one_thread: bool

    def cells(self, settings: Workload) -> Sequence[Cell]:
        if self.costing is None:
            return self.experiment_cells(settings)
        hardware = settings.hardware
        is_timed = hardware.is_checked("cuda")
        view = Cell(View(settings, self.costing), {"part": "hardware view"}, once=True, timed=is_timed)
        if not hardware.is_alone:
            return [*self.experiment_cells(settings), view]
        (self.costing.require or self.experiment_cells)(settings)
        if hardware.experiment:
            with about("hardware", "experiment"):
                _require_same_study(hardware.experiment, settings)
        return [view]

    def run(self, work: Any, context: Context) -> Result:
        if isinstance(work, View):
            return work.run(context)
        with torch_threads(1) if self.one_thread else nullcontext():
            return self.run_experiment(work, context)

    def summarize(self, outcomes: Sequence[Outcome]) -> Summary:
        views = [each for each in outcomes if isinstance(each.cell.work, View)]
        experiment = [each for each in outcomes if not isinstance(each.cell.work, View)]
        summary = over_points(self.summarize_experiment, experiment) if experiment else Summary("")
        if self.costing is None:
            return without_gpu(summary)
        if views and (stored := views[0].settings.hardware.experiment):
            summary = stored_summary(stored)
        return with_hardware_view(summary, views) if views else summary


def _require_same_study(stored: StoredExperiment, settings: Workload) -> None:
    name = stored.record.get("scenario", {}).get("study")
    found = entry_points(group="hwbed.studies", name=str(name))
    if any(not isinstance(settings, each.load().settings) for each in found):
        raise InputError(f"{stored.folder} holds a run of another study, {name}.")
    if not any(claim.kind == "claim" for claim in stored.claims):
        raise InputError(f"the run in {stored.folder} judged no claim, so it has no gain to give.")


def _run_itself(work: Any, context: Context) -> Result:
    result: Result = work.run(context)
    return result


def workload_study(
    *,
    settings: type[Settings],
    cells: Callable[[Any], Sequence[Cell]],
    run: Callable[[Any, Context], Result] = _run_itself,
    summarize: Callable[[Sequence[Outcome]], Summary],
    costing: Costing | None,
    basis: Basis = "measured",
    metrics: Sequence[Metric] = (),
    rivals: str = "",
    one_thread: bool = False,
) -> Study:
    """`summarize` sees the experiment at one point of a sweep. By default a cell's work has a `run` method.

    `settings` is a `Workload`. A method with no tensor work has plain settings, and None for `costing`.
    `one_thread` suits small networks: torch gets one thread, and the cells share the cores.
    """
    whole = _Workload(cells, run, summarize, costing, one_thread)
    return Study(
        settings,
        whole.run,
        whole.summarize,
        basis,
        whole.cells,
        metrics,
        rivals,
        uses_device=costing is not None,
        one_thread=one_thread,
    )
