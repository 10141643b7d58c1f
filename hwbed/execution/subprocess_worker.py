"""A process that runs one call at a time, so that its death is one cell's failure and no other's.

It ends when its parent does, however that happens. It is a plain subprocess, since the pools built on
multiprocessing either run the caller's script again, or import modules from the working folder, and a
Dask worker is a daemon, which they allow no children.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from hwbed.core.study import unwatched
from hwbed.execution.tasks import Failure, Watcher

# The parent ends its workers, so they ignore Ctrl-C.
_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    "from hwbed.execution.subprocess_worker import serve; serve()"
)
_REPORT_EVERY_S = 0.1


class Worker:
    """Starts at the first call, and again after a death. One thread calls it; any may stop it."""

    def __init__(self, folder: Path | None = None, environment: dict[str, str] | None = None) -> None:
        self._folder, self._environment = folder, environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._changing, self._stopped = threading.Lock(), False

    def call(self, function: Callable[[Any, Watcher], Any], argument: Any, watch: Watcher = unwatched) -> Any:
        """Return `function(argument, watch)`, or a `Failure`."""
        try:
            request = pickle.dumps((function, argument))
            with self._changing:
                if self._stopped:
                    return Failure("the run was stopped.")
                process = self._running()
            assert process.stdin and process.stdout
            _send(process.stdin, request)
            while True:
                is_answer, value = pickle.loads(pickle.load(process.stdout))
                if is_answer:
                    return value
                watch(value)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            return Failure(f"its worker process died ({_cause(_ended(process))}).")
        except Exception as error:
            return Failure.of(error)

    def stop(self) -> None:
        with self._changing:
            self._stopped = True
            if self._process:
                self._process.kill()
                _ended(self._process)

    def _running(self) -> "subprocess.Popen[bytes]":
        if self._process and self._process.poll() is None:
            return self._process
        if self._process:
            _ended(self._process)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *(str(Path(entry).absolute()) for entry in sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._folder,
            env=os.environ | self._environment,
        )
        return self._process


class Workers:
    """A worker for each thread that asks."""

    def __init__(self, folder: Path | None = None, environment: dict[str, str] | None = None) -> None:
        self._folder, self._environment = folder, environment
        self._by_thread: dict[int, Worker] = {}
        self._stopped = False

    def own(self) -> Worker:
        worker = self._by_thread.setdefault(threading.get_ident(), Worker(self._folder, self._environment))
        if self._stopped:
            worker.stop()
        return worker

    def started(self) -> list[Worker]:
        return list(self._by_thread.values())

    def stop(self) -> None:
        self._stopped = True
        for worker in self.started():
            worker.stop()


def _ended(process: "subprocess.Popen[bytes]") -> int:
    for pipe in filter(None, (process.stdin, process.stdout)):
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
    return process.wait()


def _cause(status: int) -> str:
    if status == -9:
        return "killed, perhaps for lack of memory; try fewer --jobs"
    return f"exit status {status}" if status >= 0 else str(signal.strsignal(-status)).lower()


def _send(pipe: IO[bytes], message: bytes) -> None:
    """The outer pickle marks the message's end, so one that cannot be loaded spoils no later one."""
    pickle.dump(message, pipe)
    pipe.flush()


def serve() -> None:
    """The worker's side. What a cell prints goes to standard error."""
    incoming, outgoing = (os.fdopen(os.dup(number), mode) for number, mode in enumerate(("rb", "wb")))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    sending, reported = threading.Lock(), time.monotonic()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(incoming))
        os._exit(0)

    def send(message: bytes) -> None:
        with sending, contextlib.suppress(BrokenPipeError):
            _send(outgoing, message)

    def watch(done: float) -> None:
        nonlocal reported
        if time.monotonic() > reported + _REPORT_EVERY_S:
            reported = time.monotonic()
            send(pickle.dumps((False, done)))

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            function, argument = pickle.loads(requests.get())
            reply = pickle.dumps((True, function(argument, watch)))
        except Exception as error:
            reply = pickle.dumps((True, Failure.of(error)))
        send(reply)
