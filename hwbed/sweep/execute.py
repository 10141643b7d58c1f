"""Stage 3: run every cell that is not saved yet, and save each as it finishes."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import to_json

from hwbed.core.errors import InputError, require_choice
from hwbed.core.study import Result
from hwbed.execution.input_files import Stamp, changed_folders, folder_files
from hwbed.execution.local import LocalWorkers, default_jobs
from hwbed.execution.provenance import DEVICES, Provenance, code_digest
from hwbed.execution.tasks import Answer, Failure
from hwbed.storage.resume_log import ResumeLog
from hwbed.sweep.expand import Sweep

if TYPE_CHECKING:
    from hwbed.execution.dask_client import Cluster

RESULTS_FORMAT_VERSION = 1

Progress = Callable[[float, int], None]
"""Takes the cells done, which may include parts of cells, and their total."""


@dataclass(frozen=True)
class Placement:
    """Where the cells are to run."""

    jobs: int | None
    device: str
    cluster: str | None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise InputError(f"jobs must be at least 1; got {self.jobs}.")
        if self.cluster is not None and self.jobs not in (None, 1):
            raise InputError("a cluster runs a cell on each of its threads. Leave out --jobs.")
        require_choice("device", self.device, DEVICES)


class Execution(NamedTuple):
    answers: list[Answer]
    """One for each of the sweep's cells, in order."""
    changed_inputs: list[Path]
    warnings: list[str]
    record: dict[str, Any]
    """What run.json says of the scenario, and of where it ran."""


def execute(sweep: Sweep, placement: Placement, log: ResumeLog | None, progress: Progress) -> Execution:
    with _workers(sweep, placement) as workers:
        record = {"format_version": RESULTS_FORMAT_VERSION, **sweep.record(), **asdict(workers.provenance)}
        saved: dict[int, Result] = {}
        stamps = folder_files(sweep.scenario.sources)
        if log:
            record["digest"] = _digest(sweep, record, stamps)
            saved = log.open(record["digest"])
        answers, changed = _answers(sweep, workers, saved, log, progress)
    if not workers.has_copies:  # Their stamps are in the digest, so no later run reuses the saved cells.
        changed += changed_folders(sweep.scenario.sources, stamps)
    _raise_if_all_refused(sweep, answers)
    record |= asdict(workers.provenance) | workers.peaks.record() | {"resumed_cells": len(saved)}
    return Execution(answers, changed, workers.warnings, record)


def _workers(sweep: Sweep, placement: Placement) -> "AbstractContextManager[LocalWorkers | Cluster]":
    scenario, study = sweep.scenario, sweep.scenario.study
    if placement.cluster is not None:
        from hwbed.execution.dask_client import connected, run_inputs

        inputs = run_inputs(scenario.common.study, placement.device, scenario.sources, sweep.cell_inputs)
        return connected(placement.cluster, inputs, study)
    provenance = Provenance.here(study, placement.device)
    shares_cores = not study.uses_device or (study.one_thread and provenance.device == "cpu")
    jobs = placement.jobs or (default_jobs() if shares_cores else 1)
    return nullcontext(
        LocalWorkers(provenance, min(jobs, sweep.room_for_cells), forks=study.forks and jobs > 1)
    )


def _digest(sweep: Sweep, record: Mapping[str, Any], stamps: Mapping[Path, Stamp]) -> str:
    """Hash all that the cells' results depend on. A processor's name counts only if they time or use it."""
    study = sweep.scenario.study
    depends = {
        **{name: record[name] for name in ("scenario", "revisions", "device", "versions")},
        "device_name": record["device_name"] if study.uses_device or "measured" in study.basis else "",
        "inputs": [(str(file.path.resolve()), file.sha256) for file in sweep.cell_inputs],
        "folders": [(str(path.resolve()), *stamp) for path, stamp in stamps.items()],
        "cells": [cell.labels for _, cell, _ in sweep.planned],
        "code": code_digest(study),
    }
    return hashlib.sha256(to_json(depends, serialize_unknown=True)).hexdigest()[:32]


def _answers(
    sweep: Sweep,
    workers: "LocalWorkers | Cluster",
    saved: Mapping[int, Result],
    log: ResumeLog | None,
    progress: Progress,
) -> tuple[list[Answer], list[Path]]:
    """Return every cell's answer, in order, and the inputs that changed meanwhile."""
    tasks = sweep.tasks(workers.provenance.device)
    answers: dict[int, Answer] = dict(saved)
    inputs = [] if workers.has_copies else sweep.cell_inputs  # Copies cannot change.
    changed, shown = list[Path](), 0.0

    def watch(under_way: float) -> None:
        nonlocal shown
        shown = max(shown, len(answers) + under_way)
        progress(shown, len(tasks))

    watch(0)
    left = {index: task for index, task in enumerate(tasks) if index not in saved}
    with closing(workers.answers(left, watch)) as coming:
        for index, answer in coming:
            answers[index] = answer
            changed = changed or [file.path for file in inputs if file.has_changed()]
            if log and isinstance(answer, Result) and not changed:
                log.add(index, answer)
            watch(0)
    return [answers[index] for index in range(len(tasks))], changed


def _raise_if_all_refused(sweep: Sweep, answers: list[Answer]) -> None:
    refusals = [each.input_error for each in answers if isinstance(each, Failure) and each.input_error]
    if refusals and len(refusals) == len(answers):
        with sweep.points[0].document.blamed():
            raise refusals[0]
