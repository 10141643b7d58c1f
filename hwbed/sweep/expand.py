"""Stage 2: validate every point of the sweep, lay the points out as cells, and check that they fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwbed.core import scenario as scenarios
from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu, shipped_gpus
from hwbed.core.io.files import InputFile
from hwbed.core.memory import machine_bytes, require_memory
from hwbed.core.models.hub import pinned
from hwbed.core.models.model import Model
from hwbed.core.study import Cell, Context, Study
from hwbed.execution.tasks import Task
from hwbed.sweep.read import Scenario

_MEMORY_MARGIN = 1.5
"""Needs are lower bounds, so cells that run together get this much more."""


@dataclass(frozen=True)
class Sweep:
    scenario: Scenario
    points: list[scenarios.Point]
    planned: list[tuple[scenarios.Point, Cell, int]]
    """Each cell with its point and repeat, in the order of the summary's rows."""
    revisions: dict[str, str]
    """The commit that each Hub id stands for, in every cell."""
    room_for_cells: int
    """How many of its largest cells fit in this machine's memory at once."""

    @property
    def cell_inputs(self) -> list[InputFile]:
        """The hashed files, but for the scenario and shipped profiles: they count through the settings."""
        settled = {self.scenario.file, *shipped_gpus().values()}
        return [file for path, file in self.scenario.sources.files.items() if path not in settled]

    def tasks(self, device: str) -> list[Task]:
        run, seed, count = self.scenario.study.run, self.scenario.common.seed, len(self.planned)
        return [
            Task(run, cell.work, Context(seed, repeat, device, cells=count), cell.timed, self.revisions)
            for _, cell, repeat in self.planned
        ]

    def record(self) -> dict[str, Any]:
        scenario = self.scenario
        written = scenarios.as_written(scenario.document.data, scenario.study.settings)
        return {
            "scenario": scenario.common.model_dump() | written,
            "points": list(_point_records(self.points)),
            "inputs": {str(path.resolve()): file.sha256 for path, file in scenario.sources.files.items()},
            "revisions": self.revisions,
        }


def expand(scenario: Scenario, *, is_local: bool = True) -> Sweep:
    """Unless `is_local`, the cells run on other machines, and only their results need fit on this one."""
    common, study, sources = scenario.common, scenario.study, scenario.sources
    cells = scenarios.count_points(common) * common.repeats
    if cells <= scenarios.MOST_CELLS:  # Past that, its limit is the plainer message.
        with scenario.document.blamed():
            _require_room_for_results(cells * study.result_bytes, common)
    revisions: dict[str, str] = {}
    with pinned(revisions):  # A study looks at each of its models as it lays out its cells.
        points = scenarios.expand(scenario.document, common, study.settings, sources)
        _require_recordable([*sources.files, *sources.folders])
        room = _room_for_cells(study, points, common, is_local)
        planned = _planned(study, points, common)
    return Sweep(scenario, points, planned, revisions, room)


def _point_records(points: Sequence[scenarios.Point]) -> Iterator[dict[str, Any]]:
    """A GPU and a model are most of a point's settings. Points share them, and so share their records."""
    records: dict[tuple[str, int], dict[str, Any]] = {}
    for point in points:
        shared = {name: id(value) for name, value in point.settings if isinstance(value, Gpu | Model)}
        settings: dict[str, Any] = {}
        for key in shared.items():
            if key not in records:
                records[key] = point.settings.model_dump(mode="json", include={key[0]})
            settings |= records[key]
        settings |= point.settings.model_dump(mode="json", exclude=set(shared))
        yield {"swept": point.swept, "settings": settings}


def _require_recordable(paths: Sequence[Path]) -> None:
    for path in (str(each.resolve()) for each in paths):
        if path.encode(errors="replace").decode() != path:
            raise InputError(f"the path {path!a} is not UTF-8, so run.json cannot name it. Rename it.")


def _require_room_for_results(needed: float, common: scenarios.Common) -> None:
    key = ("sweep",) if common.sweep else ("repeats",)
    require_memory(needed, machine_bytes(), "the results", "Split the run, or save less of each cell.", key)


def _room_for_cells(
    study: Study, points: Sequence[scenarios.Point], common: scenarios.Common, is_local: bool
) -> int:
    """Refuse a run that cannot fit in memory, and return how many of its cells may run at once."""
    available, largest, kept = machine_bytes(), 1.0, 0.0
    for point in points:
        with point.document.blamed():
            for need in point.settings.memory():
                if is_local:
                    require_memory(need.working_bytes, available, "a cell", "Lower this.", need.key)
                largest = max(largest, need.working_bytes)
                kept += common.repeats * need.kept_bytes
        kept += common.repeats * study.result_bytes
    with points[0].document.blamed():
        _require_room_for_results(kept, common)
    return max(int((available - kept) / (_MEMORY_MARGIN * largest)), 1)


def _planned(
    study: Study, points: Sequence[scenarios.Point], common: scenarios.Common
) -> list[tuple[scenarios.Point, Cell, int]]:
    planned: list[tuple[scenarios.Point, Cell, int]] = []
    for point in points:
        with point.document.blamed():
            cells = study.cells(point.settings)
            repeats = [1 if cell.once else common.repeats for cell in cells]
            scenarios.require_few_cells(len(planned) + sum(repeats))
        planned += [
            (point, cell, n) for cell, count in zip(cells, repeats, strict=True) for n in range(count)
        ]
    return planned
