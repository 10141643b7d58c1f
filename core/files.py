"""Users' files as text, and the record of which files a run read."""

import codecs
import gzip
import hashlib
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hwbed.core.errors import InputError

_NOT_TEXT = {b"PK\x03\x04": "a spreadsheet or zip archive", b"PAR1": "a Parquet file"}


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text, gzipped or not, with line ends turned into `\\n`."""
    try:
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.decompress(raw)
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from error
    if raw[:4] in _NOT_TEXT:
        raise InputError(f"this is {_NOT_TEXT[raw[:4]]}. Export it as text, such as CSV.", where=str(path))
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if utf16 else ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError("this is not a text file. Save it as UTF-8.", where=str(path))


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
    """A path and any ending, as text. It pickles as a path, so it follows its file to another machine."""

    _parts: tuple[Path, str]

    def __new__(cls, path: Path, ending: str = "") -> Self:
        text = super().__new__(cls, f"{path}{ending}")
        text._parts = (path, ending)
        return text

    def __reduce__(self) -> tuple[type[Self], tuple[Path, str]]:
        return type(self), self._parts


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
