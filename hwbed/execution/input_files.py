"""The files that a run's cells may read."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hwbed.core.settings import Sources


class Stamp(NamedTuple):
    size: int
    modified_ns: int


def stamp_of(path: Path) -> Stamp | None:
    with suppress(OSError):
        found = path.stat()
        return Stamp(found.st_size, found.st_mtime_ns)
    return None


def folder_files(sources: Sources) -> dict[Path, Stamp]:
    """Return the files in the recorded folders. They are known by size and time, not by a hash."""
    paths = (path for folder, endings in sources.folders.items() for path in _files_in(folder, endings))
    return {path: stamp for path in paths if path not in sources.files and (stamp := stamp_of(path))}


def changed_folders(sources: Sources, stamps: Mapping[Path, Stamp]) -> list[Path]:
    """Return the recorded folders in which one of these files has changed, unless cells write there."""
    changed = [path for path, stamp in stamps.items() if stamp_of(path) != stamp]
    read_only = [folder for folder in sources.folders if folder not in sources.written]
    return [folder for folder in read_only if any(path.is_relative_to(folder) for path in changed)]


def _files_in(folder: Path, endings: tuple[str, ...]) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := Path(parent).resolve()) not in seen  # Links may form a loop.
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if name.lower().endswith(endings or ""))
