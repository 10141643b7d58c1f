"""From a scenario to its results: validate, run the cells, summarize, save."""

import gc
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from hwbed import folder, output
from hwbed.core.errors import InputError, require_choice
from hwbed.core.study import Result
from hwbed.gathering import gather
from hwbed.inputs import folder_files
from hwbed.journal import Journal, opened_journal
from hwbed.machine import DEVICES, Machine, code_digest
from hwbed.pool import Pool, default_jobs
from hwbed.results import Results
from hwbed.sweep import Sweep, read_sweep
from hwbed.tasks import Answer, Failure

if TYPE_CHECKING:
    from hwbed.cluster import Cluster

RESULTS_FORMAT_VERSION = 1

Progress = Callable[[float, int], None]
"""Takes the cells done, which may include parts of cells, and their total."""


def run(
    scenario: str | Path | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    jobs: int | None = 1,
    device: str = "auto",
    cluster: str | None = None,
    progress: Progress = lambda done, total: None,
) -> Results:
    """Run a scenario: a file, a shipped name, or a mapping of its keys.

    `overrides` maps dotted keys to values, as `--set` does. Nothing is written unless `out` names
    a folder, and then a run that was stopped resumes. `jobs=None` takes a worker for each core, but only
    one where the cells use a GPU, or every core themselves. `cluster` is a Dask scheduler's address.

    Raises `InputError` for bad input. A failed cell or check raises nothing: see `Results.ok`.
    """
    started = time.monotonic()
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1; got {jobs}.")
    if cluster is not None and jobs not in (None, 1):
        raise InputError("a cluster runs a cell on each of its threads. Leave out --jobs.")
    require_choice("device", device, DEVICES)
    sweep = read_sweep(scenario, overrides or {}, is_local=cluster is None)
    if device == "cuda" and not sweep.study.uses_device:
        raise InputError(f"the {sweep.common.study} study runs no torch model. Leave out --device cuda.")
    with ExitStack() as stack:
        claim = None if out is None else stack.enter_context(folder.claimed(Path(out)))
        workers = stack.enter_context(_workers(sweep, jobs, device, cluster))
        record = {"format_version": RESULTS_FORMAT_VERSION, **sweep.record(), **asdict(workers.machine)}
        journal = None
        if claim:
            record["digest"] = _digest(sweep, record)
            journal = stack.enter_context(opened_journal(claim.folder / folder.STATE, record["digest"]))
        saved = journal.read() if journal else {}
        answers, changed = _answers(sweep, workers, saved, journal, progress)
        _raise_if_all_refused(sweep, answers)
        record |= asdict(workers.machine) | workers.peaks.record()
        record |= {"resumed_cells": len(saved), "wall_time_s": round(time.monotonic() - started, 3)}
        stack.enter_context(_set_aside())
        results = gather(sweep, answers, record, [*sweep.warnings, *workers.warnings], changed)
        if claim and journal:
            results = output.save(results, claim)
            journal.is_spent = not results.failures
    return results


@contextmanager
def _set_aside() -> Iterator[None]:
    """Keep the garbage collector from walking every cell's result again and again while they are written."""
    if gc.get_freeze_count():  # The caller's own, which we must not undo.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _workers(
    sweep: Sweep, jobs: int | None, device: str, cluster: str | None
) -> "AbstractContextManager[Pool | Cluster]":
    if cluster is not None:
        from hwbed.cluster import connected

        return connected(cluster, sweep, device)
    machine = Machine.here(study := sweep.study, device)
    shares_cores = not study.uses_device or (study.one_thread and machine.device == "cpu")
    jobs = jobs or (default_jobs() if shares_cores else 1)
    return nullcontext(Pool(machine, min(jobs, sweep.room_for_cells)))


def _digest(sweep: Sweep, record: Mapping[str, Any]) -> str:
    """Hash all that the cells' results depend on. A processor's name counts only if they time or use it."""
    depends = {
        **{name: record[name] for name in ("scenario", "revisions", "device", "versions")},
        "device_name": record["device_name"] * (sweep.study.uses_device or "measured" in sweep.study.basis),
        "inputs": [(str(file.path.resolve()), file.sha256) for file in sweep.cell_inputs],
        "folders": [(str(path.resolve()), *stamp) for path, stamp in folder_files(sweep.sources).items()],
        "cells": [cell.labels for _, cell, _ in sweep.planned],
        "code": code_digest(sweep.study),
    }
    return hashlib.sha256(to_json(depends, serialize_unknown=True)).hexdigest()[:32]


def _answers(
    sweep: Sweep,
    workers: "Pool | Cluster",
    saved: Mapping[int, Result],
    journal: Journal | None,
    progress: Progress,
) -> tuple[list[Answer], list[Path]]:
    """Return every cell's answer, in order, and the inputs that changed meanwhile."""
    tasks = sweep.tasks(workers.machine.device)
    answers: dict[int, Answer] = dict(saved)
    inputs, changed, shown = sweep.cell_inputs, list[Path](), 0.0

    def watch(under_way: float) -> None:
        nonlocal shown
        progress(shown := max(shown, len(answers) + under_way), len(tasks))

    watch(0)
    left = {index: task for index, task in enumerate(tasks) if index not in saved}
    with closing(workers.answers(left, watch)) as coming:
        for index, answer in coming:
            answers[index] = answer
            changed = changed or [file.path for file in inputs if file.has_changed()]
            if journal and isinstance(answer, Result) and not changed:
                journal.add(index, answer)
            watch(0)
    return [answers[index] for index in range(len(tasks))], changed


def _raise_if_all_refused(sweep: Sweep, answers: list[Answer]) -> None:
    refusals = [each.input_error for each in answers if isinstance(each, Failure) and each.input_error]
    if refusals and len(refusals) == len(answers):
        with sweep.points[0].document.blamed():
            raise refusals[0]
