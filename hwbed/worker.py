"""A process that runs one call at a time, so that its death is one cell's failure and no other's.

It is a plain subprocess, since a Dask worker is a daemon, which multiprocessing allows no children.
It ends when its parent does, however that happens.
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
from hwbed.tasks import Failure, Watcher

# The parent ends its workers, so they ignore Ctrl-C.
_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    "from hwbed.worker import serve; serve()"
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
                is_answer, value = pickle.loads(_receive(process.stdout))
                if is_answer:
                    return value
                watch(value)
        except (EOFError, BrokenPipeError):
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
            bufsize=0,  # A buffer's lock would make `stop` wait for a reader.
            cwd=self._folder,
            env=os.environ | self._environment,
        )
        return self._process


def _ended(process: "subprocess.Popen[bytes]") -> int:
    for pipe in filter(None, (process.stdin, process.stdout)):
        pipe.close()
    return process.wait()


def _cause(status: int) -> str:
    if status == -9:
        return "killed, perhaps for lack of memory; try fewer --jobs"
    return f"exit status {status}" if status >= 0 else str(signal.strsignal(-status)).lower()


def _send(pipe: IO[bytes], message: bytes) -> None:
    rest = memoryview(len(message).to_bytes(8) + message)
    while rest:
        rest = rest[pipe.write(rest) :]


def _receive(pipe: IO[bytes]) -> bytes:
    def exactly(size: int) -> bytes:
        parts = []
        while size:
            if not (part := pipe.read(min(size, 2**16))):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    return exactly(int.from_bytes(exactly(8)))


def serve() -> None:
    """The worker's side. What a cell prints goes to standard error."""
    incoming, outgoing = (os.fdopen(os.dup(number), mode, 0) for number, mode in enumerate(("rb", "wb")))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    sending, reported = threading.Lock(), time.monotonic()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                requests.put(_receive(incoming))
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
