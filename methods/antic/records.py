"""The file's outer layer: a signature, a version, and numbered records with checksums.

docs/methods/antic.md specifies it. Every later hwbed must read what this writes.
"""

import os
import struct
import uuid
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hwbed.core.errors import InputError
from hwbed.core.settings import require_version

_SIGNATURE = b"\x89ANTIC\r\n"
_PREAMBLE_BYTES = len(_SIGNATURE) + 4
_MARK = b"\xa7REC"
_HEAD = struct.Struct("<4scIQI")  # mark, kind, number, the body's length, the body's CRC-32
_HEAD_BYTES = _HEAD.size + 4  # The head's own CRC-32 tells a damaged length from a file cut short.
_SEARCH_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class Record:
    kind: bytes
    number: int
    offset: int
    """Of the body."""
    length: int
    checksum: int

    def body(self, file: BinaryIO) -> bytes | None:
        """Return None if it is damaged."""
        file.seek(self.offset)
        body = file.read(self.length)
        return body if len(body) == self.length and zlib.crc32(body) == self.checksum else None


@dataclass(frozen=True)
class Damage:
    offset: int


def _checked(head: bytes) -> bytes:
    return head + struct.pack("<I", zlib.crc32(head))


def _next_mark(file: BinaryIO, offset: int) -> int:
    """Return where the next mark starts, or the end of the file."""
    while True:
        file.seek(offset)
        piece = file.read(_SEARCH_BYTES)
        if (found := piece.find(_MARK)) >= 0 or len(piece) < _SEARCH_BYTES:
            return offset + (found if found >= 0 else len(piece))
        offset += _SEARCH_BYTES - len(_MARK)


def scan(file: BinaryIO) -> Iterator[tuple[Record, bytes] | Damage]:
    """Yield each sound record with its body, and each place that is not one. A cut record ends it quietly."""
    size = os.fstat(file.fileno()).st_size
    start = file.read(_PREAMBLE_BYTES)
    if not _SIGNATURE.startswith(start[: len(_SIGNATURE)]):
        raise InputError("this is not an ANTIC file.")
    if version := start[len(_SIGNATURE) :]:  # The file may be cut short before it.
        require_version(int.from_bytes(version, "little"), newest=2)
    offset, expected = _PREAMBLE_BYTES, 0
    while offset + _HEAD_BYTES <= size:
        file.seek(offset)
        head = file.read(_HEAD_BYTES)
        if not head.startswith(_MARK) or head != _checked(head[: _HEAD.size]):
            yield Damage(offset)
            offset = _next_mark(file, offset + 1)
            continue
        _, kind, number, length, checksum = _HEAD.unpack_from(head)
        record = Record(kind, number, offset + _HEAD_BYTES, length, checksum)
        if record.offset + length > size:
            return
        if (body := record.body(file)) is None:
            yield Damage(offset)
            offset = _next_mark(file, record.offset)  # If bytes were lost, the next record starts early.
            continue
        if number != expected:
            yield Damage(offset)
        if number >= expected:
            yield record, body
            expected = number + 1
        offset = record.offset + length


def partial_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


class Writer:
    """Appends records, each synced to disk. An old file is replaced only when the first ones are written."""

    def __init__(self, path: Path, version: int, *, overwrite: bool) -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file.")
        self.path, self.size, self._count = path.resolve(), 0, 0
        self._preamble = _SIGNATURE + struct.pack("<I", version)
        self._open_as = partial_beside(self.path) if overwrite else self.path
        try:
            self._file = self._open_as.open("xb", buffering=0)
        except FileExistsError:
            raise InputError(f"{path} exists. Choose another name, or give overwrite=True.") from None
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}.") from error

    def append(self, *records: tuple[bytes, bytes]) -> None:
        """Take kinds and bodies. If they cannot all be written, the file is left as it was."""
        data = b"" if self.size else self._preamble
        for number, (kind, body) in enumerate(records, self._count):
            data += _checked(_HEAD.pack(_MARK, kind, number, len(body), zlib.crc32(body))) + body
        try:
            self._file.seek(self.size)
            left = memoryview(data)
            while left:
                left = left[self._file.write(left) :]
            os.fsync(self._file.fileno())
            if self._open_as != self.path:
                self._file.close()  # Windows cannot rename an open file.
                try:
                    self._open_as = self._open_as.replace(self.path)
                finally:
                    self._file = self._open_as.open("r+b", buffering=0)
        except BaseException as error:
            self._file.truncate(self.size)
            if isinstance(error, OSError):
                raise InputError(f"cannot write {self.path}: {error.strerror}.") from error
            raise
        self.size, self._count = self.size + len(data), self._count + len(records)

    def close(self) -> None:
        self._file.close()
        if not self.size:
            self._open_as.unlink(missing_ok=True)
