"""The finished cells of an unfinished run, from which the same run resumes.

A journal's name is a digest of all that its cells depend on, so another run never opens it. Each cell is
appended with its length and checksum, and so is there whole or not at all.
"""

import os
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hwbed.core.errors import InputError
from hwbed.core.study import Result
from hwbed.result_bytes import pack, unpack

_START = b"hwbed cells, format 1\n"
_HEAD = struct.Struct("<QI")
"""The length and CRC-32 of what follows: the cell's number in eight bytes, then its result."""
_MOST_OTHERS = 2
"""Other runs' journals stay, so that a quick trial in the same folder loses no long run."""
_SYNC_EVERY_S = 10


class Journal:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._synced = file, time.monotonic()
        self.count, self._is_empty = 0, True
        self.is_spent = False
        """The run has no more use for it."""

    def read(self) -> dict[int, Result]:
        """Return the saved cells, and cut off any that was being written when the run stopped.

        Call it once, before `add`.
        """
        file, found, end = self._file, {}, 0
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if file.read(len(_START)) == _START:
            end = file.tell()
            while len(head := file.read(_HEAD.size)) == _HEAD.size:
                length, checksum = _HEAD.unpack(head)
                if (
                    not 0 < length <= size - file.tell()
                    or zlib.crc32(content := file.read(length)) != checksum
                ):
                    break
                with suppress(ValueError, TypeError, LookupError, StopIteration):  # Then it runs again.
                    found[int.from_bytes(content[:8])] = unpack(content[8:])
                end = file.tell()
        file.truncate(end)
        self.count, self._is_empty = len(found), end == 0
        return found

    def add(self, index: int, result: Result) -> None:
        try:
            content = index.to_bytes(8) + pack(result)
        except (TypeError, ValueError):  # It holds another study's own objects, and runs again after a stop.
            return
        file = self._file
        try:
            file.write(_START * self._is_empty + _HEAD.pack(len(content), zlib.crc32(content)) + content)
            file.flush()
            if time.monotonic() > self._synced + _SYNC_EVERY_S:  # against a power cut
                os.fsync(file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise InputError(f"cannot save a cell in {Path(file.name).parent}: {error.strerror}.") from error
        self.count, self._is_empty = self.count + 1, False


@contextmanager
def opened_journal(folder: Path, digest: str) -> Iterator[Journal]:
    """An error or Ctrl-C that passes through gains a note of what is saved."""
    path = folder / f"{digest}.cells"
    try:
        journal = Journal(file := path.open("a+b"))
    except OSError as error:
        raise InputError(f"cannot save cells in {folder}: {error.strerror}.") from error
    try:
        yield journal
    except BaseException as error:
        if journal.count:
            error.add_note(f"{journal.count:,} finished cell(s) are saved. The same command resumes.")
        raise
    finally:
        with suppress(OSError):  # Closing tries again to write what a full disk refused.
            file.close()
        if journal.is_spent or not journal.count:
            path.unlink(missing_ok=True)
        else:
            others = sorted(set(folder.glob("*.cells")) - {path}, key=lambda other: other.stat().st_mtime_ns)
            for other in others[:-_MOST_OTHERS]:
                other.unlink()
