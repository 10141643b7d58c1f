"""A run's folder. One run holds it at a time, and deletes only files that it has made again."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import from_json

from hwbed.core.errors import InputError
from hwbed.core.io.files import InputFile
from hwbed.core.io.staging import Staging, replace_text, staged
from hwbed.storage.resume_log import ResumeLog

RECORD = "run.json"
STATE = ".hwbed"
"""Holds the lock, the cells of unfinished runs, and files that are being written."""
EARLIER, FAILED = "earlier", "failed"
"""These hold a folder for each run that gave way to a later one, or that failed beside good results."""
_REPLACING = "replacing.json"
"""While files are being replaced, it lists the old and the new, and there is no run.json."""
_OUR_NAMES = (RECORD, "summary.csv", "claims.csv", "report.html", "figures", "tables", "files")

Owned = dict[str, list[str]]
"""Files by name, each with the hashes that it may have. With none, any content counts."""


@dataclass(frozen=True)
class ResultFolder:
    path: Path
    owned: Owned
    """The files of the run that is there."""
    record: dict[str, Any]
    """Its run.json, or nothing."""
    resume_log: ResumeLog

    def keep_earlier(self) -> Path:
        """Copy the run that is there to a new folder under `earlier`, and return that."""
        with self._staged() as staging:
            for name in self.owned:
                if (self.path / name).is_file():
                    shutil.copy2(self.path / name, staging.place(name))
            return _filed(staging, self.path / EARLIER, (self.path / RECORD).stat().st_mtime)

    def write_failed(self, contents: Mapping[str, bytes]) -> Path:
        """Write a run to a new folder under `failed`, and return that."""
        with self._staged() as staging:
            staging.write(contents)
            return _filed(staging, self.path / FAILED, time.time())

    def replace_results(
        self, contents: Mapping[str, bytes], digests: Mapping[str, str], inputs: Collection[str]
    ) -> dict[Path, Path]:
        """Put these files in place of an earlier run's. run.json goes first, and is last in `contents`.

        An earlier file is the user's now if they changed it, or if this run read it, as a profile to refine.
        A user's file that is in the way is renamed. Returns the old and new paths of those.
        """
        with self._staged() as staging:
            staging.write(contents)  # A full disk stops us here, with the earlier run intact.
            earlier = {name: known for name, known in self.owned.items() if self._is_ours(name, inputs)}
            both = {name: [*earlier.get(name, ()), digest] for name, digest in digests.items()}
            replace_text(self.path / STATE / _REPLACING, json.dumps(earlier | both))
            for name in sorted(earlier, key=lambda name: name != RECORD):
                (self.path / name).unlink()
                with suppress(OSError):  # It goes only if that was its last file.
                    if "/" in name:
                        (self.path / name).parent.rmdir()
            in_the_way = [self.path / name for name in contents if os.path.lexists(self.path / name)]
            renamed = {path: path.rename(_spare_name(path)) for path in in_the_way}
            staging.publish(self.path)
            (self.path / STATE / _REPLACING).unlink()
        return renamed

    def _is_ours(self, name: str, inputs: Collection[str]) -> bool:
        path, known = self.path / name, self.owned[name]
        if not path.is_file() or str(path.resolve()) in inputs:
            return False
        return not known or InputFile.at(path).sha256 in known

    @contextmanager
    def _staged(self) -> Iterator[Staging]:
        with _writing(self.path), staged(self.path / STATE / "staged") as staging:
            yield staging


def require_writable(folder: Path) -> None:
    with _writing(folder, " Choose another --out."):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def _writing(folder: Path, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write results to {folder}: {error.strerror or error}.{remedy}") from error


@contextmanager
def locked(folder: Path) -> Iterator[ResultFolder]:
    """Make sure, before any work, that the results can go here, and keep other runs out."""
    require_writable(folder)
    if not (folder / STATE).exists():  # Leave nothing in a folder that is refused.
        _earlier_files(folder)
    lock = FileLock(folder / STATE / "lock", timeout=0)
    with _writing(folder):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is writing to {folder}. Wait, or choose another --out.") from None
    try:
        with ResumeLog(folder / STATE) as log:
            yield ResultFolder(folder, _earlier_files(folder), _record(folder), log)
    finally:
        lock.release()


def _earlier_files(folder: Path) -> Owned:
    if (owned := _owned(folder)) is None:
        for name in _OUR_NAMES:
            if (folder / name).exists():
                raise InputError(
                    f"{folder / name} exists and is not from an hwbed run. Choose another --out."
                )
    return owned or {}


def _record(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record: dict[str, Any] = from_json((folder / RECORD).read_bytes())
        if "hwbed" in record["versions"] and isinstance(record["sha256"], dict):
            return record
    return {}


def _owned(folder: Path) -> Owned | None:
    found: Owned | None = None
    if record := _record(folder):
        found = {RECORD: []} | {name: [digest] for name, digest in record["sha256"].items()}
    if found is None:
        with suppress(OSError, ValueError, TypeError):
            found = dict(json.loads((folder / STATE / _REPLACING).read_bytes()))
    return found and {
        name: digests
        for name, digests in found.items()
        if not Path(name).anchor and ".." not in Path(name).parts
    }


def _filed(staging: Staging, parent: Path, ended: float) -> Path:
    """Move a whole run into `parent`, under the time at which it ended."""
    parent.mkdir(exist_ok=True)
    stamp = time.strftime("%Y-%m-%d_%H%M%S", time.localtime(ended))
    target, number = parent / stamp, 1
    while os.path.lexists(target):
        number += 1
        target = parent / f"{stamp}_{number}"
    return staging.publish(staging.folder / "whole").rename(target)


def _spare_name(path: Path) -> Path:
    number = path.lstat().st_mtime_ns
    while os.path.lexists(spare := path.with_name(f"{path.stem}.kept-{number}{path.suffix}")):
        number += 1
    return spare
