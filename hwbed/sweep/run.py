"""From a scenario to its results, in five stages."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hwbed.core import collector
from hwbed.execution.local import default_jobs
from hwbed.results import Results
from hwbed.storage.result_folder import locked
from hwbed.sweep.execute import Placement, Progress, execute
from hwbed.sweep.expand import expand
from hwbed.sweep.read import read
from hwbed.sweep.store import store
from hwbed.sweep.summarize import summarize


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
    placement, started = Placement(jobs, device, cluster), time.monotonic()
    written = read(scenario, overrides or {}, device)
    sweep = expand(written, is_local=cluster is None)
    with nullcontext() if out is None else locked(Path(out)) as folder:
        execution = execute(sweep, placement, folder.resume_log if folder else None, progress)
        with collector.frozen():
            results = summarize(sweep, execution, wall_time_s=time.monotonic() - started)
            return store(results, folder, jobs or default_jobs()) if folder else results
