"""Skipped snapshots wait on disk for the next kept frame, so that memory does not grow with the gap."""

import tempfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError


class Spool:
    """Numbered arrays of one shape, in a nameless file. It is made in `folder` when first needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    def put(self, index: int, values: Floats) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.seek(index * values.nbytes)
            self._file.write(values.data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot hold a skipped snapshot in {self._folder}: {error.strerror}."
            ) from error

    def get(self, index: int, like: Floats) -> Floats:
        assert self._file
        self._file.seek(index * like.nbytes)
        return np.frombuffer(self._file.read(like.nbytes)).reshape(like.shape)

    def close(self) -> None:
        if self._file:
            self._file.close()
