"""A run's folder. One run holds it at a time, and deletes only files that it has made again."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from pydantic_core import from_json

from hwbed.core.errors import InputError
from hwbed.core.files import InputFile, replace_text

RECORD = "run.json"
STATE = ".hwbed"
"""Holds the lock, the cells of unfinished runs, and files that are being written."""
EARLIER, FAILED = "earlier", "failed"
"""These hold a folder for each run that gave way to a later one, or that failed beside good results."""
_HANDOVER = "replacing.json"
"""While files are being replaced, it lists the old and the new, and there is no run.json."""
_OUR_NAMES = (RECORD, "summary.csv", "claims.csv", "report.html", "figures", "tables", "files")

Owned = dict[str, list[str]]
"""Files by name, each with the hashes that it may have. With none, any content counts."""


class Claim(NamedTuple):
    folder: Path
    earlier: Owned
    record: dict[str, Any]
    """The run.json that is there, or nothing."""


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
def claimed(folder: Path) -> Iterator[Claim]:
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
        shutil.rmtree(folder / STATE / "staged", ignore_errors=True)
        yield Claim(folder, _earlier_files(folder), _record(folder))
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
            found = dict(json.loads((folder / STATE / _HANDOVER).read_bytes()))
    return found and {
        name: digests
        for name, digests in found.items()
        if not Path(name).anchor and ".." not in Path(name).parts
    }


def digests_of(contents: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def keep_earlier(claim: Claim) -> Path:
    """Copy the run that is in the folder to a new one under `earlier`, and return that."""
    with _writing(claim.folder), _staging(claim.folder) as staging:
        for name in claim.earlier:
            if (claim.folder / name).is_file():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(claim.folder / name, staging / name)
        return _filed(staging, claim.folder / EARLIER, (claim.folder / RECORD).stat().st_mtime)


def write_failed(claim: Claim, contents: Mapping[str, bytes]) -> Path:
    """Write a run to a new folder under `failed`, and return that."""
    with _writing(claim.folder), _staging(claim.folder) as staging:
        for name, content in contents.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_bytes(content)
        return _filed(staging, claim.folder / FAILED, time.time())


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    staging = folder / STATE / "staged"
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _filed(staging: Path, parent: Path, ended: float) -> Path:
    """Move a whole run into `parent`, under the time at which it ended."""
    parent.mkdir(exist_ok=True)
    stamp = time.strftime("%Y-%m-%d_%H%M%S", time.localtime(ended))
    target, number = parent / stamp, 1
    while os.path.lexists(target):
        number += 1
        target = parent / f"{stamp}_{number}"
    return staging.rename(target)


def replace_results(
    claim: Claim, contents: Mapping[str, bytes], digests: Mapping[str, str], inputs: Collection[str]
) -> dict[Path, Path]:
    """Put these files in place of an earlier run's. run.json goes first and comes last.

    An earlier file is the user's now if they changed it, or if this run read it, as a profile to refine.
    A user's file that is in the way is renamed. Returns the old and new paths of those.
    """
    folder = claim.folder
    handover, renamed = folder / STATE / _HANDOVER, {}
    with _writing(folder), _staging(folder) as staging:
        staged = {name: staging / str(index) for index, name in enumerate(contents)}
        for name, path in staged.items():  # A full disk stops us here, with the earlier run intact.
            path.write_bytes(contents[name])
        earlier = {
            name: known
            for name, known in claim.earlier.items()
            if (path := folder / name).is_file()
            and str(path.resolve()) not in inputs
            and (not known or InputFile.at(path).sha256 in known)
        }
        both = {name: [*earlier.get(name, ()), digest] for name, digest in digests.items()}
        replace_text(handover, json.dumps(earlier | both))
        for name in sorted(earlier, key=lambda name: name != RECORD):
            (folder / name).unlink()
            with suppress(OSError):  # It goes only if that was its last file.
                if "/" in name:
                    (folder / name).parent.rmdir()
        for name in sorted(staged, key=lambda name: name == RECORD):
            (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(target):
                renamed[target] = target.rename(_spare_name(target))
            staged[name].replace(target)
        handover.unlink()
    return renamed


def _spare_name(path: Path) -> Path:
    number = path.lstat().st_mtime_ns
    while os.path.lexists(spare := path.with_name(f"{path.stem}.kept-{number}{path.suffix}")):
        number += 1
    return spare
