"""Warm worker processes, lent to one job at a time. Quick jobs and long ones each have a lane of their own.

A job belongs to its HTTP request, and ends with it. So the server keeps nothing for a tab.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from hwbed.core.memory import machine_bytes
from hwbed.core.study import unwatched
from hwbed.execution.subprocess_worker import Worker
from hwbed.execution.tasks import Failure, Watcher
from hwbed.explorer.worker import Call, fault, line, perform, warm_up

MOST_SECONDS = 1800
MOST_MEMORY_BYTES = 8e9
_TICK_S = 0.25
_GRACE_S = 1.5
"""A job that is asked to stop has this long to do so. Then its process is killed, and another started."""
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class _Warm(NamedTuple):
    worker: Worker
    pid: int


class Lane:
    """It keeps `least` workers, and starts up to `most` while jobs wait. They work in an empty `folder`."""

    def __init__(self, folder: Path, least: int, most: int) -> None:
        self._folder, self._least, self.most = folder, least, most
        self._workers: set[Worker] = set()
        self._idle: asyncio.LifoQueue[_Warm | Failure] = asyncio.LifoQueue()
        self._threads, self._tasks = ThreadPoolExecutor(2 * most), set[asyncio.Task[None]]()
        self._warming, self._closed = asyncio.Lock(), False
        self._most_bytes = min(MOST_MEMORY_BYTES, machine_bytes() / 2)
        self.jobs = 0

    async def fill(self) -> None:
        while len(self._workers) < self._least and not self._closed:
            await self._add()

    def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            worker.stop()
        self._threads.shutdown(wait=False)

    async def lines(self, call: Call) -> AsyncIterator[bytes]:
        """Yield lines of progress, and then the answer. Closing this stops the job."""
        self.jobs += 1
        try:
            while (warm := await self._take()) is None:
                yield line({"waiting": True})
            if isinstance(warm, Failure):
                yield line(fault(f"The simulator could not start: {warm.message}"))
                return
            shares, started = [0.0], time.monotonic()
            running = self._call(warm.worker, perform, call, shares.append)
            try:
                while not (await asyncio.wait([running], timeout=_TICK_S))[0]:
                    if excess := self._excess(warm.pid, started):
                        warm.worker.stop()
                        yield line(fault(f"This took over {excess}, the page's limit. Use `hwbed run`."))
                        return
                    yield line({"progress": shares[-1]})
                reply = running.result()
                yield line(fault(f"The run failed: {reply.message}")) if isinstance(reply, Failure) else reply
            finally:
                self._later(self._give_back(warm, running, call.stop_file))
        finally:
            self.jobs -= 1

    def _call(
        self, worker: Worker, function: Callable[[Any, Watcher], Any], argument: Any, watch: Watcher
    ) -> "asyncio.Future[Any]":
        return asyncio.wrap_future(self._threads.submit(worker.call, function, argument, watch))

    def _later(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _add(self) -> None:
        """Workers start one at a time, so that only the first compiles the engine."""
        self._workers.add(worker := Worker(self._folder, _ONE_THREAD))
        async with self._warming:
            if not self._closed:
                pid = await self._call(worker, warm_up, None, unwatched)
                self._idle.put_nowait(pid if isinstance(pid, Failure) else _Warm(worker, pid))
                if isinstance(pid, Failure):  # Only a waiting job tries again.
                    worker.stop()
                    self._workers.discard(worker)
                    self._least = 0

    async def _take(self) -> _Warm | Failure | None:
        if self._closed:
            return Failure("hwbed explore is closing.")
        with suppress(TimeoutError):
            async with asyncio.timeout(_TICK_S):
                return await self._idle.get()
        if len(self._workers) < self.most and not self._warming.locked():
            self._later(self._add())
        return None

    def _excess(self, pid: int, started: float) -> str:
        with suppress(psutil.Error):
            if psutil.Process(pid).memory_info().rss > self._most_bytes:
                return f"{self._most_bytes / 1e9:.0f} GB of memory"
        return f"{MOST_SECONDS // 60} minutes" if time.monotonic() - started > MOST_SECONDS else ""

    async def _give_back(self, warm: _Warm, running: "asyncio.Future[Any]", stop_file: Path) -> None:
        if not running.done() and not self._closed:
            stop_file.touch()
            await asyncio.wait([running], timeout=_GRACE_S)
            stop_file.unlink(missing_ok=True)
        if running.done() and not isinstance(running.result(), Failure):
            self._idle.put_nowait(warm)
            return
        warm.worker.stop()
        self._workers.discard(warm.worker)
        await self.fill()
