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
from hwbed.core.io.files import ROOT_VARIABLE
from hwbed.execution.input_files import Stamp, stamp_of
from hwbed.execution.provenance import Peaks, Provenance, code_digest, peaks
from hwbed.execution.subprocess_worker import Workers
from hwbed.execution.tasks import Answer, Failure, Watcher, attempt

_BATCH_S = 1.0
_TEXT_FILES = (".json", ".csv", ".yaml", ".txt", ".sh")


class InputCopy(NamedTuple):
    path: str
    """Absolute, as the run spells it."""
    real_path: str
    stamp: Stamp


@dataclass(frozen=True)
class RunInputs:
    """What each worker gets once."""

    run: str
    study: str
    device: str
    code: str
    working_folder: str
    files: Sequence[InputCopy]
    contents: Mapping[str, bytes] | None
    """By real path. None if they are too large to send, and the workers must see them in place."""


class Batch(NamedTuple):
    answers: list[Answer]
    """Of the first tasks. The others wait for a later batch."""
    provenance: Provenance
    peaks: Peaks


class _RunFolder:
    def __init__(self, inputs: RunInputs) -> None:
        self.root = "" if inputs.contents is None else str(Path(tempfile.mkdtemp(prefix="hwbed-")).resolve())
        self.working_folder = Path(self.root + inputs.working_folder)
        self.workers = Workers(self.working_folder, {ROOT_VARIABLE: self.root})
        self.provenance: Provenance | None = None

    def lay_out(self, inputs: RunInputs) -> None:
        if inputs.contents is None:
            for file in inputs.files:
                found = stamp_of(Path(file.path))
                if not found or found.size != file.stamp.size or not self.working_folder.is_dir():
                    raise InputError(
                        f"the inputs are too large to send, and a worker does not see {file.path} as it is "
                        "here. Run from a file system that the workers share."
                    )
            return
        self.working_folder.mkdir(parents=True, exist_ok=True)
        for file in inputs.files:
            path, real = Path(self.root + file.path), Path(self.root + file.real_path)
            real.parent.mkdir(parents=True, exist_ok=True)
            real.write_bytes(inputs.contents[file.real_path])
            os.utime(real, ns=(file.stamp.modified_ns,) * 2)
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.symlink_to(real)

    def close(self) -> None:
        self.workers.stop()
        if self.root:
            shutil.rmtree(self.root, ignore_errors=True)


_folders: dict[str, _RunFolder] = {}
_lock = threading.RLock()


def unpickled_inputs(content: bytes) -> RunInputs:
    """Unpickle the inputs in a Dask task, so that Dask copies them to each worker, and again after a loss."""
    inputs: RunInputs = pickle.loads(content)
    return inputs


def close_run(run: str) -> None:
    with _lock:
        if folder := _folders.pop(run, None):
            folder.close()


def _run_folder(inputs: RunInputs) -> _RunFolder:
    with _lock:
        if inputs.run not in _folders:
            _folders[inputs.run] = _RunFolder(inputs)
            weakref.finalize(inputs, close_run, inputs.run)  # Dask drops it even if the client is killed.
            try:
                _folders[inputs.run].lay_out(inputs)
            except BaseException:
                close_run(inputs.run)
                raise
        return _folders[inputs.run]


def run_batch(inputs: RunInputs, tasks: Sequence[bytes]) -> Batch:
    """Run pickled tasks for about a second, or one if it takes longer, so that a loss is small."""
    folder = _run_folder(inputs)
    worker = folder.workers.own()
    if folder.provenance is None:
        found = worker.call(_provenance, (inputs.study, inputs.device, inputs.code))
        if isinstance(found, Failure):
            raise InputError(f"on a worker: {found.message}")
        folder.provenance = found
    answers, end = [], time.monotonic() + _BATCH_S
    for task in tasks:
        answers.append(_without_root(worker.call(_attempt, task), folder.root))
        if time.monotonic() > end:
            break
    held = worker.call(peaks, folder.provenance.device)
    return Batch(answers, folder.provenance, held if isinstance(held, Peaks) else Peaks(0, 0))


def _provenance(asked: tuple[str, str, str], _: Watcher) -> Provenance:
    name, device, code = asked
    if code_digest(study := catalog.load_study(name)) != code:
        raise InputError("its code differs from the client's. Install the same hwbed on both.")
    return Provenance.here(study, device)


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
