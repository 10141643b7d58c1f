"""Makes a study of a method's experiment, with the hardware view added."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from hwbed.core.settings import Settings
from hwbed.core.study import Basis, Cell, Context, Metric, Outcome, Result, Study, Summary
from hwbed.methods.shared.experiment.points import over_points
from hwbed.methods.shared.experiment.settings import Workload
from hwbed.methods.shared.hardware_view.summary import NO_TENSOR_WORK, with_hardware_view
from hwbed.methods.shared.hardware_view.view import Steps, View
from hwbed.methods.shared.threads import torch_threads


@dataclass(frozen=True)
class _Workload:
    experiment_cells: Callable[[Any], Sequence[Cell]]
    run_experiment: Callable[[Any, Context], Result]
    summarize_experiment: Callable[[Sequence[Outcome]], Summary]
    steps: Steps | None
    one_thread: bool

    def cells(self, settings: Workload) -> Sequence[Cell]:
        cells = self.experiment_cells(settings)  # This also refuses bad data, which the steps use too.
        if self.steps is None:
            return cells
        view = Cell(View(settings, self.steps), {"part": "hardware view"}, once=True, timed=True)
        return [view] if settings.hardware.only else [*cells, view]

    def run(self, work: Any, context: Context) -> Result:
        if isinstance(work, View):
            return work.run(context)
        with torch_threads(1) if self.one_thread else nullcontext():
            return self.run_experiment(work, context)

    def summarize(self, outcomes: Sequence[Outcome]) -> Summary:
        views = [each for each in outcomes if isinstance(each.cell.work, View)]
        experiment = [each for each in outcomes if not isinstance(each.cell.work, View)]
        summary = over_points(self.summarize_experiment, experiment) if experiment else Summary("")
        if self.steps is None:
            return replace(summary, conclusion=f"{summary.conclusion} {NO_TENSOR_WORK}")
        return with_hardware_view(summary, views) if views else summary


def _run_itself(work: Any, context: Context) -> Result:
    result: Result = work.run(context)
    return result


def workload_study(
    *,
    settings: type[Settings],
    cells: Callable[[Any], Sequence[Cell]],
    run: Callable[[Any, Context], Result] = _run_itself,
    summarize: Callable[[Sequence[Outcome]], Summary],
    steps: Steps | None,
    basis: Basis = "measured",
    metrics: Sequence[Metric] = (),
    rivals: str = "",
    one_thread: bool = False,
) -> Study:
    """`summarize` sees the experiment at one point of a sweep. By default a cell's work has a `run` method.

    `settings` is a `Workload`. A method with no tensor work has plain settings, and None for `steps`.
    `one_thread` suits small networks: torch gets one thread, and the cells share the cores.
    """
    whole = _Workload(cells, run, summarize, steps, one_thread)
    return Study(
        settings,
        whole.run,
        whole.summarize,
        basis,
        whole.cells,
        metrics,
        rivals,
        uses_device=steps is not None,
        one_thread=one_thread,
    )
