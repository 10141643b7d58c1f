"""Writes files so that a failure leaves the earlier ones as they were."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from hwbed.core.errors import InputError


class Staging:
    """Files that wait in a hidden folder, under names that no reader looks for, until all are whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[str, Path] = {}

    def place(self, name: str) -> Path:
        """Return where to write the file of this name."""
        return self.files.setdefault(name, self.folder / f"{len(self.files)}.partial")

    def write(self, contents: Mapping[str, bytes]) -> None:
        for name, content in contents.items():
            self.place(name).write_bytes(content)

    def publish(self, target: Path) -> Path:
        """Move the files into `target`, in the order that they were named, and return it."""
        for name, path in self.files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(target / name)
        return target


@contextmanager
def staged(folder: Path) -> Iterator[Staging]:
    """Stage files in `folder`, which no one else may use. What a killed run left there is cleared."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield Staging(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def replace_bytes(path: Path, content: bytes) -> None:
    try:
        with staged(path.parent / f".{path.name}.{os.getpid()}.partial") as staging:
            staging.write({path.name: content})
            staging.publish(path.parent)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from error


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())
