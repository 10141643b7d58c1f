"""Runs cells on a Dask cluster that exists already. `dask_worker` is the workers' side."""

import copyreg
import io
import pickle
import queue
import uuid
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hwbed import catalog
from hwbed.core.errors import InputError, missing_extra
from hwbed.core.io.files import InputFile, unreadable
from hwbed.core.settings import Sources
from hwbed.core.study import Study
from hwbed.execution import dask_worker
from hwbed.execution.input_files import folder_files, stamp_of
from hwbed.execution.provenance import Peaks, Provenance, code_digest
from hwbed.execution.tasks import Answer, Failure, Task, Watcher

MOST_CARRIED_BYTES = 10**9
_MOST_QUEUED_BYTES = 2**28
_MOST_IN_BATCH = 32
_LEAST_BATCHES = 256
"""Small cells go in batches, but in enough of them to keep a large cluster busy."""


@contextmanager
def connected(address: str, inputs: dask_worker.RunInputs, study: Study) -> Iterator["Cluster"]:
    """Wait for a first worker, since that decides the device."""
    if find_spec("distributed") is None:
        raise missing_extra("--cluster needs Dask", '"dask[distributed]"')
    from distributed import Client
    from distributed.versions import VersionMismatchWarning

    if not address.strip():  # Dask would start a cluster of its own.
        raise InputError("--cluster needs a scheduler's address, such as tcp://HOST:8786.")
    try:
        with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):  # We compare our own.
            client = Client(address, set_as_default=False, name="hwbed")
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from error
    try:
        yield Cluster(client, inputs, Provenance.here(study, "cpu").versions)
    finally:
        with suppress(Exception):  # A worker may be gone. The others also tidy up once the client is.
            if client.status == "running":
                client.run(dask_worker.close_run, inputs.run, on_error="ignore", callback_timeout=5)
        client.close()


def run_inputs(
    study: str, device: str, sources: Sources, hashed: Sequence[InputFile]
) -> dask_worker.RunInputs:
    """Collect what each worker needs. `study` is its name."""
    for folder in sources.written:
        raise InputError(f"cells write into {folder}, which a worker cannot reach. Leave out --cluster.")
    stamps = {file.path: stamp_of(file.path) for file in hashed} | folder_files(sources)
    files = [
        dask_worker.InputCopy(str(path.absolute()), str(path.resolve()), stamp)
        for path, stamp in stamps.items()
        if stamp
    ]
    sizes, contents = {file.real_path: file.stamp.size for file in files}, None
    if sum(sizes.values()) <= MOST_CARRIED_BYTES:
        try:
            contents = {path: Path(path).read_bytes() for path in sizes}
        except OSError as error:
            raise unreadable(error.filename, error) from error
    for file in hashed:
        if file.has_changed():
            raise InputError("the file changed as the run started. Run again.", where=str(file.path))
    code = code_digest(catalog.load_study(study))
    return dask_worker.RunInputs(uuid.uuid4().hex, study, device, code, str(Path.cwd()), files, contents)


class Cluster:
    def __init__(self, client: Any, inputs: dask_worker.RunInputs, own_versions: Mapping[str, str]) -> None:
        self._client, self.has_copies = client, inputs.contents is not None
        paths = [Path(path) for file in inputs.files for path in (file.path, file.real_path)]
        self._moving = {*paths, *(parent for path in paths for parent in path.parents)}
        self._inputs = self._submit(dask_worker.unpickled_inputs, pickle.dumps(inputs))
        first = self._batch(self._submit(dask_worker.run_batch, self._inputs, []))
        if first is None:
            raise InputError("the cluster's workers die before they run a cell. Their logs say why.")
        self.provenance, self.peaks = first.provenance, Peaks(0, 0)
        self._device_names = {first.provenance.device_name}
        differing = _differences(own_versions, first.provenance.versions)
        note = f"The workers' libraries differ from the client's ({differing}), so a local run may differ."
        self.warnings = [note] if differing else []

    def answers(self, tasks: Mapping[int, Task], watch: Watcher) -> Generator[tuple[int, Answer], None, None]:
        """Yield each task's number and answer as it finishes. Timed tasks run last, and alone."""
        yield from self._together({index: task for index, task in tasks.items() if not task.timed})
        for index, task in tasks.items():
            if task.timed:
                yield from self._together({index: task})

    def _together(self, tasks: Mapping[int, Task]) -> Iterator[tuple[int, Answer]]:
        size = min(max(len(tasks) // _LEAST_BATCHES, 1), _MOST_IN_BATCH)
        waiting = deque(_batches(list(tasks), size))
        sent: dict[Any, tuple[list[int], int]] = {}
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        queued_bytes = 0
        while waiting or sent:
            while waiting and (queued_bytes < _MOST_QUEUED_BYTES or len(sent) <= self._threads()):
                indices = waiting.popleft()
                try:
                    pickled = [self._pickled(tasks[index]) for index in indices]
                except Exception as error:  # pickle raises errors of many kinds.
                    yield from _blamed(indices, Failure.of(error), waiting)
                    continue
                future = self._submit(dask_worker.run_batch, self._inputs, pickled)
                sent[future] = (indices, sum(map(len, pickled)))
                queued_bytes += sent[future][1]
                future.add_done_callback(finished.put)
            if sent:
                indices, weight = sent.pop(future := self._next(finished))
                queued_bytes -= weight
                if (batch := self._batch(future)) is None:
                    yield from _blamed(indices, Failure("each worker that took it died."), waiting)
                else:
                    self._note(batch)
                    waiting.extend(_batches(indices[len(batch.answers) :], len(batch.answers)))
                    yield from zip(indices, batch.answers, strict=False)

    def _submit(self, *call: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # The scheduler must keep our copy.
            try:
                return self._client.submit(*call, pure=False)
            except Exception as error:
                raise _lost(error) from error

    def _threads(self) -> int:
        return sum(self._client.nthreads().values())

    def _next(self, finished: "queue.SimpleQueue[Any]") -> Any:
        while self._client.status == "running":
            with suppress(queue.Empty):
                return finished.get(timeout=0.2)
        raise _lost("the scheduler is gone")

    def _batch(self, future: Any) -> dask_worker.Batch | None:
        """Return None if the batch was on several workers as they died."""
        from distributed import KilledWorker

        try:
            batch: dask_worker.Batch = future.result()
        except KilledWorker:
            return None
        except InputError:
            raise
        except (Exception, CancelledError) as error:
            raise _lost(error) from error
        finally:
            future.release()
        return batch

    def _note(self, batch: dask_worker.Batch) -> None:
        ours, theirs = (
            {**each.versions, "device": each.device} for each in (self.provenance, batch.provenance)
        )
        if differing := _differences(ours, theirs):
            raise InputError(f"the workers differ ({differing}). Give them one environment and one --device.")
        self._device_names.add(batch.provenance.device_name)
        self.provenance = replace(self.provenance, device_name=" and ".join(sorted(self._device_names)))
        self.peaks = self.peaks.with_those_of(batch.peaks)

    def _pickled(self, task: Task) -> bytes:
        def reduced(path: Path) -> Any:
            return (dask_worker.moved if path in self._moving else Path), (str(path),)

        pickler = pickle.Pickler(buffer := io.BytesIO())
        pickler.dispatch_table = {**copyreg.dispatch_table, type(Path()): reduced}
        pickler.dump(task)
        return buffer.getvalue()


def _batches(indices: list[int], size: int) -> list[list[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _blamed(indices: list[int], failure: Failure, waiting: deque[list[int]]) -> Iterator[tuple[int, Answer]]:
    """Fail a lone task. Several go again one by one, to find which is at fault."""
    if len(indices) == 1:
        yield indices[0], failure
    else:
        waiting.extend(_batches(indices, 1))


def _differences(first: Mapping[str, str], second: Mapping[str, str]) -> str:
    return ", ".join(
        f"{name} {first[name]} and {second[name]}"
        for name in first
        if name in second and first[name] != second[name]
    )


def _lost(cause: object) -> InputError:
    said = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
    return InputError(f"the cluster failed: {said}. Its scheduler and workers need hwbed; see their logs.")
