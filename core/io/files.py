"""Users' files as text, and the record of which files a run read."""

import gzip
import hashlib
import io
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO

from bs4.dammit import UnicodeDammit

from hwbed.core.errors import InputError

MOST_TEXT_BYTES = 2_000_000_000
MOST_UNPACKED_BYTES, MOST_UNPACKED_RATIO = 500_000_000, 100
"""A packed file may unpack to this size, or to this many times its own, whichever is more."""
OTHER_ENCODING = "latin-1"
"""Any bytes can be read as this. It keeps the ASCII of a file whose encoding is none that we read."""
NOT_UTF8 = "this is not a text file, or its encoding is not one that hwbed reads. Save it as UTF-8."
_SAMPLE_BYTES = 64_000_000
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1": "a Parquet file",
}


def _decoded(content: bytes) -> UnicodeDammit:
    markup: Any = content or ""  # Empty bytes would log a false warning.
    return UnicodeDammit(markup, user_encodings=["utf-8", "cp1252", OTHER_ENCODING])


def read_text(path: Path, *, most_bytes: int = MOST_TEXT_BYTES) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text, gzipped or not, with line ends turned into `\\n`."""
    return text_of(b"".join(_blocks(path, most_bytes)), str(path))


def text_of(content: bytes, where: str) -> str:
    decoded = _decoded(content)
    text = decoded.unicode_markup or ""
    if decoded.original_encoding == OTHER_ENCODING or "\0" in text:
        raise InputError(NOT_UTF8, where=where)
    return text.replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True)
class TextFile:
    """Text that may be too large to hold, and so is read from its file each time that it is needed."""

    path: Path
    encoding: str
    has_quotes: bool
    lines: int
    content: bytes | None = None
    """What to read in place of the file."""

    @classmethod
    def at(cls, path: Path, *, most_lines: int) -> Self:
        """Check the file's size. Its encoding is that of its first 64 MB that are not plain ASCII."""
        sample, lines, has_quotes, block = bytearray(), 0, False, b""
        for block in _blocks(path, math.inf):
            lines += block.count(b"\n") or block.count(b"\r")
            if lines > most_lines:
                raise InputError(f"the file has over {most_lines:,} lines. Split it.", where=str(path))
            has_quotes = has_quotes or b'"' in block
            if len(sample) < _SAMPLE_BYTES and not block.isascii():
                sample += block
        if len(sample) >= _SAMPLE_BYTES:
            del sample[(sample.rfind(b"\n") + 1) // 2 * 2 :]  # so that it ends on a whole character
        if not block.endswith((b"\n", b"\r")):
            lines += 1
        return cls(path, _decoded(bytes(sample)).original_encoding or "utf-8", has_quotes, lines)

    def arrow_stream(self) -> Any:
        """Arrow reads ahead in threads of its own, so it gets no Python file."""
        import pyarrow as pa

        if self.content is not None:
            return pa.BufferReader(self.content)
        with _unpacked(self.path) as file:
            packing = "gzip" if isinstance(file, gzip.GzipFile) else None
        return pa.input_stream(str(self.path), compression=packing)

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        opened = _unpacked(self.path) if self.content is None else io.BytesIO(self.content)
        with opened as file, io.TextIOWrapper(file, self.encoding, errors="replace") as text:
            yield text


@contextmanager
def _unpacked(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from error


def require_unpackable(path: Path, size: int) -> None:
    most = max(MOST_UNPACKED_BYTES, MOST_UNPACKED_RATIO * path.stat().st_size)
    if size > most:
        problem = (
            f"it unpacks to over {most / 1e6:,.0f} MB. If that is right, unpack it, or export it as CSV."
        )
        raise InputError(problem, where=str(path))


def _blocks(path: Path, most_bytes: float) -> Iterator[bytes]:
    with _unpacked(path) as file:
        size, stored = 0, path.stat().st_size
        while block := file.read(1 << 20):
            if not size and block[:4] in _NOT_TEXT:
                problem = f"this is {_NOT_TEXT[block[:4]]}. Export it as text, such as CSV."
                raise InputError(problem, where=str(path))
            size += len(block)
            if max(size, stored) > most_bytes:
                problem = f"the file is over {most_bytes / 1e6:,.0f} MB, the limit for its kind."
                raise InputError(problem, where=str(path))
            require_unpackable(path, size)
            yield block


def parquet_files(folder: Path) -> list[Path]:
    """Return a folder's Parquet files, at any depth. Writers keep unfinished ones under `_` and `.` names."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix in (".parquet", ".parq", ".pq")
        and path.is_file()
        and not any(part.startswith(("_", ".")) for part in path.relative_to(folder).parts)
    )


def unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.")


class PathText(str):
    """Text that holds a path. It pickles as a path, so it follows its file to another machine."""

    path: Path
    _around: tuple[str, str]

    def __new__(cls, path: Path, ending: str = "", start: str = "") -> Self:
        text = super().__new__(cls, f"{start}{path}{ending}")
        text.path, text._around = path, (ending, start)
        return text

    def __reduce__(self) -> tuple[type[Self], tuple[Path, str, str]]:
        return type(self), (self.path, *self._around)


ROOT_VARIABLE = "HWBED_CLIENT_ROOT"
"""On a cluster's worker, it names the folder that stands for the client's root."""


def on_the_client(path: str) -> str:
    """Return a path as the user knows it, to put in a file that they keep."""
    return path.removeprefix(os.environ.get(ROOT_VARIABLE, ""))


@dataclass(frozen=True)
class InputFile:
    """A file, or a folder of Parquet files, as it was when the run began."""

    path: Path
    sha256: str
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
        if path.is_dir() and (parts := parquet_files(path)):
            digests = "".join(cls.at(part).sha256 for part in parts)
            return cls(path, hashlib.sha256(digests.encode()).hexdigest(), path.stat().st_mtime_ns)
        try:
            with path.open("rb") as file:
                return cls(path, hashlib.file_digest(file, "sha256").hexdigest(), path.stat().st_mtime_ns)
        except OSError as error:
            raise unreadable(path, error) from error

    def has_changed(self) -> bool:
        try:
            return (
                self.path.stat().st_mtime_ns != self.modified_ns and self.at(self.path).sha256 != self.sha256
            )
        except (OSError, InputError):
            return True
