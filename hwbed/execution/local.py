"""Runs cells on this machine, in this process or in several others."""

import os
import queue
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib import import_module

from hwbed.core.collector import loading
from hwbed.execution.forked import Forked, can_fork
from hwbed.execution.provenance import Peaks, Provenance, peaks
from hwbed.execution.subprocess_worker import Workers
from hwbed.execution.tasks import Answer, Failure, Task, Watcher, attempt

# Each worker costs a second or two of imports, which short sweeps do not earn back.
_MOST_DEFAULT_JOBS = 8
_REPORT_MODULES = (
    "hwbed.report.sweep_plots",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_svg",
)


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_DEFAULT_JOBS)


class LocalWorkers:
    has_copies = False

    def __init__(self, provenance: Provenance, jobs: int, *, forks: bool = False) -> None:
        self.provenance, self._jobs, self._forks = provenance, jobs, forks and can_fork()
        self.peaks = Peaks(0, 0)
        self.warnings: list[str] = []

    def answers(self, tasks: Mapping[int, Task], watch: Watcher) -> Generator[tuple[int, Answer], None, None]:
        """Yield each task's number and answer as it finishes. Timed tasks run last, and alone."""
        shared = {index: task for index, task in tasks.items() if not task.timed}
        count = min(self._jobs, len(shared))
        if count > 1:
            yield from self._in_workers(shared, count, watch)
        for index, task in tasks.items():
            if self._forks and len(tasks) == 1 and not task.timed:
                yield index, self._beside_imports(task, watch)
            elif task.timed or count <= 1:
                yield index, attempt(task, watch)
        self.peaks = self.peaks.with_those_of(peaks(self.provenance.device))

    def _beside_imports(self, task: Task, watch: Watcher) -> Answer:
        """Run a lone cell in a copy of this process, while this one loads what draws the report."""

        def call(progress: Watcher) -> tuple[Answer, Peaks]:
            return attempt(task, progress), peaks(self.provenance.device)

        with Forked(call) as copy:
            with loading():
                for name in _REPORT_MODULES:
                    import_module(name)
            found = copy.result(watch)
        if isinstance(found, Failure):
            return found
        answer: Answer = found[0]
        self.peaks = self.peaks.with_those_of(found[1])
        return answer

    def _in_workers(
        self, tasks: Mapping[int, Task], count: int, watch: Watcher
    ) -> Iterator[tuple[int, Answer]]:
        threads, workers, shares = ThreadPoolExecutor(count), Workers(), dict[int, float]()
        finished: queue.SimpleQueue[Future[tuple[int, Answer]]] = queue.SimpleQueue()

        def answer(index: int) -> tuple[int, Answer]:
            return index, workers.own().call(attempt, tasks[index], partial(shares.__setitem__, index))

        try:
            for index in tasks:
                threads.submit(answer, index).add_done_callback(finished.put)
            for _ in tasks:
                while True:
                    try:
                        index, found = finished.get(timeout=0.2).result()
                        break
                    except queue.Empty:
                        watch(sum(list(shares.values())))
                shares.pop(index, None)
                yield index, found
            held = [worker.call(peaks, self.provenance.device) for worker in workers.started()]
            self.peaks = self.peaks.with_those_of(*(each for each in held if isinstance(each, Peaks)))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            workers.stop()
