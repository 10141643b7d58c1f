"""A run's folder. One run holds it at a time, and replaces only files that are as a run left them."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock, Timeout
from pydantic_core import from_json

from hwbed.core.errors import InputError
from hwbed.core.files import InputFile, replace_text

RECORD = "run.json"
STATE = ".hwbed"
"""Holds the lock, the cells of unfinished runs, and files that are being written."""
_HANDOVER = "replacing.json"
"""While files are being replaced, it lists the old and the new, and there is no run.json."""
_OUR_NAMES = (RECORD, "summary.csv", "claims.csv", "report.html", "figures", "tables", "files")
_UNHASHED_PRODUCTS = ("profile.yaml", "bands.yaml", "fitted_runs.csv", "preset.json", "data.dot", "graph.dot")
"""The other files that a record without hashes may list."""

Owned = dict[str, list[str]]
"""Files by name, each with the hashes that it may have. With none, any content counts."""


class Claim(NamedTuple):
    folder: Path
    earlier: Owned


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
        yield Claim(folder, _earlier_files(folder))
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


def _owned(folder: Path) -> Owned | None:
    found: Owned | None = None
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, IndexError):
        record = from_json((folder / RECORD).read_bytes())
        if "hwbed" in record["versions"]:
            known = (*_OUR_NAMES, *_UNHASHED_PRODUCTS)
            found = {name: [] for name in record["files"] if PurePosixPath(name).parts[0] in known}
            found |= {name: [digest] for name, digest in record.get("sha256", {}).items()}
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


def replace_results(
    claim: Claim, contents: Mapping[str, bytes], digests: Mapping[str, str], inputs: Collection[str]
) -> None:
    """Put these files in place of an earlier run's. run.json goes first and comes last.

    An earlier file is the user's now if they changed it, or if this run read it, as a profile to refine.
    A user's file that is in the way is renamed.
    """
    folder = claim.folder
    staging, handover = folder / STATE / "staged", folder / STATE / _HANDOVER
    try:
        with _writing(folder):
            staging.mkdir()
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
                    target.rename(_spare_name(target))
                staged[name].replace(target)
            handover.unlink()
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _spare_name(path: Path) -> Path:
    number = path.lstat().st_mtime_ns
    while os.path.lexists(spare := path.with_name(f"{path.stem}.kept-{number}{path.suffix}")):
        number += 1
    return spare
