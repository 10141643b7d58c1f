"""Runs cells, in this process or a pool of others. A cell that fails loses no other."""

import contextlib
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.study import Context, Result
from hwbed.usage import Peaks, peaks

Progress = Callable[[float, int], None]
"""Takes the cells done, which may include parts of cells, and their total."""

# Each worker costs a second or two of imports, which short sweeps do not earn back.
_MOST_DEFAULT_JOBS = 8


@dataclass(frozen=True)
class Task:
    run: Callable[[Any, Context], Result]
    work: Any
    context: Context
    timed: bool = False


@dataclass(frozen=True)
class Failure:
    message: str
    details: str = ""
    input_error: InputError | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, InputError):
            return cls(str(error), input_error=error)
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_DEFAULT_JOBS)


def run_tasks(tasks: Sequence[Task], jobs: int, progress: Progress) -> tuple[list[Result | Failure], Peaks]:
    """Return each task's result or failure, in the tasks' order, and the peaks of the largest process."""
    results: dict[int, Result | Failure] = {}
    found: list[Peaks] = []
    shared = {index: task for index, task in enumerate(tasks) if not task.timed}
    if (workers := min(jobs, len(shared))) > 1:
        answers, found = _run_in_pool([*shared.values()], workers, lambda done, _: progress(done, len(tasks)))
        results.update(zip(shared, answers, strict=True))
    for index, task in enumerate(tasks):
        if index not in results:
            results[index] = _attempt(task, lambda done: progress(len(results) + done, len(tasks)))
    found.append(peaks(tasks[0].context.device if tasks else "cpu"))
    return [results[index] for index in range(len(tasks))], Peaks(*map(max, zip(*found, strict=True)))


def _attempt(task: Task, progress: Callable[[float], None]) -> Result | Failure:
    progress(0)
    try:
        return task.run(task.work, replace(task.context, progress=progress))
    except Exception as error:
        return Failure.of(error)
    finally:
        progress(1)


_shares_done: Any = None
"""In a worker: the array, shared with the parent, of how far each task has come."""


def _start_worker(shares_done: Any) -> None:
    global _shares_done
    _shares_done = shares_done
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.


def _attempt_in_worker(index: int, task: Task) -> tuple[Result | Failure, Peaks]:
    return _attempt(task, lambda done: _shares_done.__setitem__(index, done)), peaks(task.context.device)


def _run_in_pool(
    tasks: Sequence[Task], jobs: int, progress: Progress
) -> tuple[list[Result | Failure], list[Peaks]]:
    spawn = multiprocessing.get_context("spawn")  # Forking is unsafe once threads or CUDA have started.
    shares_done = spawn.RawArray("d", len(tasks))
    others = set(multiprocessing.active_children())
    futures: list[Future[tuple[Result | Failure, Peaks]]] = []
    with ProcessPoolExecutor(jobs, spawn, _start_worker, (shares_done,)) as pool:
        try:
            with contextlib.suppress(BrokenProcessPool):
                for index, task in enumerate(tasks):
                    futures.append(pool.submit(_attempt_in_worker, index, task))
            pending = set(futures)
            while pending:
                pending = wait(pending, timeout=0.2).not_done
                progress(sum(shares_done), len(tasks))
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()
            raise
    lost = Failure("a worker process died, perhaps for lack of memory. Try fewer --jobs.")
    results: list[Result | Failure] = [lost] * len(tasks)
    found = []
    for index, future in enumerate(futures):
        if (error := future.exception()) is None:
            results[index], held = future.result()
            found.append(held)
        elif not isinstance(error, BrokenProcessPool):
            results[index] = Failure.of(error)
    return results, found
