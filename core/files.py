"""Users' files as text, and the record of which files a run read."""

import codecs
import gzip
import hashlib
import io
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TextIO

from hwbed.core.errors import InputError

MOST_TEXT_BYTES = 2_000_000_000
MOST_UNPACKED_BYTES, MOST_UNPACKED_RATIO = 500_000_000, 100
"""A gzip file may unpack to this size, or to this many times its own, whichever is more."""
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1": "a Parquet file",
}


def read_text(path: Path, *, most_bytes: int = MOST_TEXT_BYTES) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text, gzipped or not, with line ends turned into `\\n`."""
    blocks = list(_blocks(path, most_bytes))
    encoding = _encoding(path, lambda: blocks)
    return "".join(codecs.iterdecode(blocks, encoding)).replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def open_text(path: Path, *, most_lines: int) -> Iterator[TextIO]:
    """As `read_text`, for a file too large to hold. All of it is checked before any is given."""

    def counted() -> Iterator[bytes]:
        lines = 0
        for block in _blocks(path, math.inf):
            if (lines := lines + (block.count(b"\n") or block.count(b"\r"))) > most_lines:
                raise InputError(f"the file has over {most_lines:,} lines. Split it.", where=str(path))
            yield block

    encoding = _encoding(path, counted)
    with _unpacked(path) as file, io.TextIOWrapper(file, encoding) as text:
        yield text


@contextmanager
def _unpacked(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from error


def _blocks(path: Path, most_bytes: float) -> Iterator[bytes]:
    with _unpacked(path) as file:
        size, stored = 0, path.stat().st_size
        most_unpacked = max(MOST_UNPACKED_BYTES, MOST_UNPACKED_RATIO * stored)
        while block := file.read(1 << 20):
            if not size and block[:4] in _NOT_TEXT:
                problem = f"this is {_NOT_TEXT[block[:4]]}. Export it as text, such as CSV."
            elif max(size := size + len(block), stored) > most_bytes:
                problem = f"the file is over {most_bytes / 1e6:,.0f} MB, the limit for its kind."
            elif size > most_unpacked:
                problem = f"it unpacks to over {most_unpacked / 1e6:,.0f} MB. If that is right, unpack it."
            else:
                yield block
                continue
            raise InputError(problem, where=str(path))


def _encoding(path: Path, blocks: Callable[[], Iterable[bytes]]) -> str:
    utf16 = next(iter(blocks()), b"").startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if utf16 else ["utf-8-sig", "cp1252"]:
        with suppress(UnicodeDecodeError):
            if not any("\0" in text for text in codecs.iterdecode(blocks(), encoding)):
                return encoding
    raise InputError("this is not a text file, or it has NUL characters. Save it as UTF-8.", where=str(path))


def replace_bytes(path: Path, content: bytes) -> None:
    """Write a file. A failure leaves any earlier one as it was."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        if os.path.lexists(partial):
            partial.unlink()
        raise InputError(f"cannot write {path}: {error.strerror}.") from error


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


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
    """A file as it was when the run began."""

    path: Path
    sha256: str
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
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
