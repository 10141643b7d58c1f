"""Makes a study of a method's experiment, with the hardware view added."""

from collections.abc import Callable, Sequence
from typing import Any

from hwbed.core.study import Basis, Cell, Context, Metric, Outcome, Result, Study, Summary
from hwbed.methods.workloads.settings import Workload

Steps = Callable[[Any, Context], dict[str, Callable[[], object]]]
"""Takes the settings, and returns representative steps by name. Each must bear being called many times."""


def workload_study(
    *,
    settings: type[Workload],
    cells: Callable[[Any], Sequence[Cell]],
    run: Callable[[Any, Context], Result],
    summarize: Callable[[Sequence[Outcome]], Summary],
    steps: Steps | None,
    basis: Basis = "measured",
    metrics: Sequence[Metric] = (),
    rivals: str = "",
) -> Study:
    return Study(settings, run, summarize, basis, cells, metrics, rivals, uses_device=True)
