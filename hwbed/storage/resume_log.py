"""The finished cells of an unfinished run, from which the same run resumes.

A log's name is a digest of all that its cells depend on, so another run never opens it. Each cell is
appended with its length and checksum, and so is there whole or not at all. SQLite has no checksums, and
a commit for each cell would add to a large sweep's overhead.
"""

import os
import struct
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from hwbed.core.errors import InputError
from hwbed.core.study import Result
from hwbed.storage.result_codec import pack, unpack

_START = b"hwbed cells, format 1\n"
_HEAD = struct.Struct("<QI")
"""The length and CRC-32 of what follows: the cell's number in eight bytes, then its result."""
_MOST_OTHERS = 2
"""Other runs' logs stay, so that a quick trial in the same folder loses no long run."""
_SYNC_EVERY_S = 10


class ResumeLog:
    """As a context, it adds a note of what is saved to an error or Ctrl-C that passes through."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._synced, self._count = folder, time.monotonic(), 0
        self._file: BinaryIO | None = None
        self.is_spent = False
        """The run has no more use for it."""

    def open(self, digest: str) -> dict[int, Result]:
        """Return the saved cells, and cut off any that was being written when the run stopped."""
        try:
            file = self._file = (self._folder / f"{digest}.cells").open("a+b")
        except OSError as error:
            raise InputError(f"cannot save cells in {self._folder}: {error.strerror}.") from error
        found, end, size = {}, 0, file.seek(0, os.SEEK_END)
        file.seek(0)
        if file.read(len(_START)) == _START:
            end = file.tell()
            while len(head := file.read(_HEAD.size)) == _HEAD.size:
                length, checksum = _HEAD.unpack(head)
                content = file.read(min(length, size))
                if not 0 < length == len(content) or zlib.crc32(content) != checksum:
                    break
                with suppress(ValueError, TypeError, LookupError, StopIteration):  # Then it runs again.
                    found[int.from_bytes(content[:8])] = unpack(content[8:])
                end = file.tell()
        file.truncate(file.seek(end))
        if not end:
            file.write(_START)  # It reaches the disk with the first cell.
        self._count = len(found)
        return found

    def add(self, index: int, result: Result) -> None:
        assert self._file
        try:
            content = index.to_bytes(8) + pack(result)
        except (TypeError, ValueError):  # It holds another study's own objects, and runs again after a stop.
            return
        try:
            self._file.write(_HEAD.pack(len(content), zlib.crc32(content)) + content)
            self._file.flush()
            if time.monotonic() > self._synced + _SYNC_EVERY_S:  # against a power cut
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise InputError(f"cannot save a cell in {self._folder}: {error.strerror}.") from error
        self._count += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._file:
            return
        if error and self._count:
            error.add_note(f"{self._count:,} finished cell(s) are saved. The same command resumes.")
        with suppress(OSError):  # Closing tries again to write what a full disk refused.
            self._file.close()
        path = Path(self._file.name)
        if self.is_spent or not self._count:
            path.unlink(missing_ok=True)
        else:
            others = set(self._folder.glob("*.cells")) - {path}
            for other in sorted(others, key=lambda other: other.stat().st_mtime_ns)[:-_MOST_OTHERS]:
                other.unlink()
