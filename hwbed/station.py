"""A run's place on one Dask worker: a copy of the client's input files, and processes for its cells.

The copy is a folder that stands for the client's root. Cells start in its image of the client's working
folder, so relative paths hold as they are, and absolute ones are moved as they are unpickled.
"""

import os
import pickle
import re
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from hwbed import catalog
from hwbed.core.errors import InputError
from hwbed.core.files import ROOT_VARIABLE
from hwbed.inputs import Stamp, stamp_of
from hwbed.machine import Machine, Peaks, code_digest, peaks
from hwbed.tasks import Answer, Failure, Watcher, attempt
from hwbed.worker import Worker

_BATCH_S = 1.0
_TEXT_FILES = (".json", ".csv", ".yaml", ".txt", ".sh")


class Carried(NamedTuple):
    path: str
    """Absolute, as the run spells it."""
    real_path: str
    stamp: Stamp


@dataclass(frozen=True)
class Luggage:
    """What each worker gets once."""

    run: str
    study: str
    device: str
    code: str
    working_folder: str
    files: Sequence[Carried]
    contents: Mapping[str, bytes] | None
    """By real path. None if they are too large to send, and the workers must see them in place."""


class Batch(NamedTuple):
    answers: list[Answer]
    """Of the first tasks. The others wait for a later batch."""
    machine: Machine
    peaks: Peaks


class _Station:
    def __init__(self, luggage: Luggage) -> None:
        self.root = "" if luggage.contents is None else str(Path(tempfile.mkdtemp(prefix="hwbed-")).resolve())
        self.folder = Path(self.root + luggage.working_folder)
        self.workers: dict[int, Worker] = {}
        self.machine: Machine | None = None
        self.is_closed = False

    def lay_out(self, luggage: Luggage) -> None:
        if luggage.contents is None:
            for file in luggage.files:
                found = stamp_of(Path(file.path))
                if not found or found.size != file.stamp.size or not self.folder.is_dir():
                    raise InputError(
                        f"the inputs are too large to send, and a worker does not see {file.path} as it is "
                        "here. Run from a file system that the workers share."
                    )
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        for file in luggage.files:
            path, real = Path(self.root + file.path), Path(self.root + file.real_path)
            real.parent.mkdir(parents=True, exist_ok=True)
            real.write_bytes(luggage.contents[file.real_path])
            os.utime(real, ns=(file.stamp.modified_ns,) * 2)
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.symlink_to(real)

    def worker(self) -> Worker:
        """Return this thread's own."""
        with _arriving:
            if self.is_closed:
                raise InputError("the run was stopped.")
            new = Worker(self.folder, {ROOT_VARIABLE: self.root})
            return self.workers.setdefault(threading.get_ident(), new)

    def close(self) -> None:
        self.is_closed = True
        for worker in list(self.workers.values()):
            worker.stop()
        if self.root:
            shutil.rmtree(self.root, ignore_errors=True)


_stations: dict[str, _Station] = {}
_arriving = threading.RLock()


def unpacked(content: bytes) -> Luggage:
    """As a task's result, the luggage goes to any worker that needs it, and is made again if it is lost."""
    luggage: Luggage = pickle.loads(content)
    return luggage


def leave(run: str) -> None:
    with _arriving:
        if station := _stations.pop(run, None):
            station.close()


def _station(luggage: Luggage) -> _Station:
    with _arriving:
        if luggage.run not in _stations:
            _stations[luggage.run] = _Station(luggage)
            weakref.finalize(luggage, leave, luggage.run)  # Dask drops it even if the client is killed.
            try:
                _stations[luggage.run].lay_out(luggage)
            except BaseException:
                leave(luggage.run)
                raise
        return _stations[luggage.run]


def run_batch(luggage: Luggage, tasks: Sequence[bytes]) -> Batch:
    """Run pickled tasks for about a second, or one if it takes longer, so that a loss is small."""
    station = _station(luggage)
    worker = station.worker()
    if station.machine is None:
        found = worker.call(_machine, (luggage.study, luggage.device, luggage.code))
        if isinstance(found, Failure):
            raise InputError(f"on a worker: {found.message}")
        station.machine = found
    answers, end = [], time.monotonic() + _BATCH_S
    for task in tasks:
        answers.append(_without_root(worker.call(_attempt, task), station.root))
        if time.monotonic() > end:
            break
    held = worker.call(peaks, station.machine.device)
    return Batch(answers, station.machine, held if isinstance(held, Peaks) else Peaks(0, 0))


def _machine(asked: tuple[str, str, str], _: Watcher) -> Machine:
    name, device, code = asked
    if code_digest(study := catalog.load_study(name)) != code:
        raise InputError("its code differs from the client's. Install the same hwbed on both.")
    return Machine.here(study, device)


def _attempt(task: bytes, watch: Watcher) -> Answer:
    return attempt(pickle.loads(task), watch)


def moved(path: str) -> Path:
    """Return where this process finds one of the client's absolute paths."""
    return Path(os.environ[ROOT_VARIABLE] + path)


def _without_root(answer: Answer, root: str) -> Answer:
    """Give any path in the answer as the client knows it."""
    if not root or root.encode() not in pickle.dumps(answer):
        return answer

    def plain(value: Any) -> Any:
        return value.replace(root, "") if isinstance(value, str) else value

    if isinstance(answer, Failure):
        cause = answer.input_error
        cause = cause and InputError(plain(cause.message), where=plain(cause.where), key=cause.key)
        return Failure(plain(answer.message), plain(answer.details), cause)
    return replace(
        answer,
        metrics={name: plain(value) for name, value in answer.metrics.items()},
        tables={
            name: table.replace(re.escape(root), "", regex=True) for name, table in answer.tables.items()
        },
        files={
            name: content.replace(root.encode(), b"") if name.endswith(_TEXT_FILES) else content
            for name, content in answer.files.items()
        },
        checks={plain(statement): holds for statement, holds in answer.checks.items()},
        warnings=[*map(plain, answer.warnings)],
    )
