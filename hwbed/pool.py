"""Runs cells on this machine, in this process or in several others."""

import os
import queue
import threading
from collections import deque
from collections.abc import Generator, Mapping
from contextlib import suppress
from functools import partial

from hwbed.machine import Machine, Peaks, peaks
from hwbed.tasks import Answer, Task, Watcher, attempt
from hwbed.worker import Worker

# Each worker costs a second or two of imports, which short sweeps do not earn back.
_MOST_DEFAULT_JOBS = 8


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_DEFAULT_JOBS)


class Pool:
    def __init__(self, machine: Machine, jobs: int) -> None:
        self.machine, self._jobs = machine, jobs
        self.peaks = Peaks(0, 0)
        self.warnings: list[str] = []

    def answers(self, tasks: Mapping[int, Task], watch: Watcher) -> Generator[tuple[int, Answer], None, None]:
        """Yield each task's number and answer as it finishes. Timed tasks run last, and alone."""
        shared = {index: task for index, task in tasks.items() if not task.timed}
        if (count := min(self._jobs, len(shared))) > 1:
            yield from self._in_workers(shared, count, watch)
        for index, task in tasks.items():
            if task.timed or count <= 1:
                yield index, attempt(task, watch)
        self.peaks = self.peaks.with_those_of(peaks(self.machine.device))

    def _in_workers(
        self, tasks: Mapping[int, Task], count: int, watch: Watcher
    ) -> Generator[tuple[int, Answer], None, None]:
        waiting, shares = deque(tasks), dict[int, float]()
        finished: queue.SimpleQueue[tuple[int, Answer]] = queue.SimpleQueue()
        found = []

        def feed(worker: Worker) -> None:
            with suppress(IndexError):
                while True:
                    index = waiting.popleft()
                    finished.put(
                        (index, worker.call(attempt, tasks[index], partial(shares.__setitem__, index)))
                    )
            found.append(worker.call(peaks, self.machine.device))
            worker.stop()

        workers = [Worker() for _ in range(count)]
        threads = [threading.Thread(target=feed, args=(worker,), daemon=True) for worker in workers]
        try:
            for thread in threads:
                thread.start()
            left = len(tasks)
            while left:
                try:
                    index, answer = finished.get(timeout=0.2)
                except queue.Empty:
                    watch(sum(list(shares.values())))
                else:
                    left -= 1
                    shares.pop(index, None)
                    yield index, answer
            for thread in threads:
                thread.join()
        finally:
            waiting.clear()
            for worker in workers:
                worker.stop()
        self.peaks = self.peaks.with_those_of(*(each for each in found if isinstance(each, Peaks)))
