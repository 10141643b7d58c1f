"""Runs one call in a copy of this process, which unlike a new one has nothing to import again."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any, NoReturn, Self

from hwbed.core.study import unwatched
from hwbed.execution.tasks import Failure, Watcher

_REPORT_EVERY_S = 0.1


def can_fork() -> bool:
    """Elsewhere there is no fork, or the system's libraries do not survive one."""
    return sys.platform == "linux"


class Forked:
    """The call starts on entry. The copy ends on exit, or when this process does, however that happens."""

    def __init__(self, function: Callable[[Watcher], Any]) -> None:
        self._function, self._pid = function, 0

    def __enter__(self) -> Self:
        (answers, outgoing), (lifeline, self._held) = os.pipe(), os.pipe()
        try:
            self._pid = os.fork()
        except OSError:  # There is no room for another process, so `result` makes the call itself.
            self._pid = -1
        if self._pid == 0:
            os.close(self._held)
            _serve(self._function, os.fdopen(outgoing, "wb"), lifeline)
        os.close(outgoing)
        os.close(lifeline)
        self._answers = os.fdopen(answers, "rb")
        return self

    def result(self, watch: Watcher = unwatched) -> Any:
        """Return what the function did, or a `Failure`."""
        if self._pid < 0:
            return self._function(watch)
        try:
            while True:
                is_answer, value = pickle.load(self._answers)
                if is_answer:
                    return value
                watch(value)
        except (EOFError, pickle.UnpicklingError):
            return Failure("its process died, perhaps for lack of memory.")

    def __exit__(self, *_: object) -> None:
        self._answers.close()
        os.close(self._held)
        if self._pid > 0:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _serve(function: Callable[[Watcher], Any], outgoing: IO[bytes], lifeline: int) -> NoReturn:
    reported = time.monotonic()

    def send(message: tuple[bool, Any]) -> None:
        outgoing.write(pickle.dumps(message))
        outgoing.flush()

    def watch(done: float) -> None:
        nonlocal reported
        if time.monotonic() > reported + _REPORT_EVERY_S:
            reported = time.monotonic()
            send((False, done))

    def end_with_parent() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
        # The old streams may hold the parent's text, or a lock of its progress bar.
        sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
        threading.Thread(target=end_with_parent, daemon=True).start()
        try:
            send((True, function(watch)))
        except Exception as error:
            send((True, Failure.of(error)))
    finally:
        os._exit(0)
