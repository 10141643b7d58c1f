"""Reads and writes safetensors files one tensor at a time.

The safetensors package saves only whole files from memory, and does not say where a file is cut
short. A file is a header's length in 8 bytes, the header as JSON, and the tensors' bytes.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.io.files import unreadable

FLOATS = ("F64", "F32", "F16", "BF16")
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_COPIED_AT_ONCE = 1 << 24
DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(bool),
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}


@dataclass(frozen=True)
class Slot:
    """What a header says of a tensor."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Stored(Slot):
    """A tensor in a file."""

    name: str
    path: Path
    offset: int

    def read(self) -> NDArray[Any]:
        return self._read(0, self.bytes).reshape(self.shape)

    def entry(self, index: int) -> NDArray[Any]:
        """Read one entry of the first axis, such as one expert of a stack."""
        size = self.bytes // self.shape[0]
        return self._read(index * size, size).reshape(self.shape[1:])

    def pieces(self) -> Iterator[NDArray[Any]]:
        for start in range(0, self.bytes, _COPIED_AT_ONCE):
            yield self._read(start, min(_COPIED_AT_ONCE, self.bytes - start))

    def _read(self, start: int, count: int) -> NDArray[Any]:
        try:
            data = np.fromfile(self.path, np.uint8, count, offset=self.offset + start)
        except OSError as error:
            raise unreadable(self.path, error) from error
        if len(data) < count:
            raise self.cut_short(self.offset + start + len(data))
        return data.view(DTYPES[self.dtype])

    def cut_short(self, size: int) -> InputError:
        return InputError(
            f"the file is truncated: it ends at byte {size:,}, but {self.name} takes bytes "
            f"{self.offset:,} to {self.offset + self.bytes:,}. Download or copy it again.",
            where=str(self.path),
        )


def read_header(path: Path) -> list[Stored]:
    """Return a file's tensors in the order of their bytes, having checked that they are all there."""
    try:
        with path.open("rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(8)
            length = int.from_bytes(start, "little")
            text = file.read(length) if length <= _MOST_HEADER_BYTES else b""
    except OSError as error:
        raise unreadable(path, error) from error

    def fault(problem: str) -> InputError:
        return InputError(problem, where=str(path))

    if start == b"version ":
        raise fault("this is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if size > 8 and not text.startswith(b"{"):
        raise fault("this is not a safetensors file.")
    if size < 8 + length:
        raise fault(
            f"the file is truncated: it ends at byte {size:,}, in its header. Download or copy it again."
        )
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise fault(f"the header is damaged: {error}.") from error
    header.pop("__metadata__", None)
    tensors = [_entry(name, entry, path, 8 + length) for name, entry in header.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.bytes))
    end = 8 + length
    for tensor in tensors:
        if tensor.offset != end:
            raise fault(
                f"the header is damaged: {tensor.name} starts at byte {tensor.offset:,}, not {end:,}."
            )
        end += tensor.bytes
        if end > size:
            raise tensor.cut_short(size)
    if end < size:
        raise fault(f"the file is damaged: its tensors end at byte {end:,} of {size:,}.")
    return tensors


def _entry(name: str, entry: Any, path: Path, data_start: int) -> Stored:
    match entry:
        case {"dtype": str(dtype)} if dtype not in DTYPES:
            raise InputError(f"{name} has the type {dtype}, which hwbed cannot read.", where=str(path))
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            tensor = Stored(dtype, tuple(shape), name, path, data_start + start)
            if all(type(length) is int and length >= 0 for length in shape) and tensor.bytes == stop - start:
                return tensor
    raise InputError(
        f"the header is damaged: {name}'s type, shape and offsets do not agree.", where=str(path)
    )


class ShardWriter:
    """Safetensors files whose headers are written first, so that their tensors may come in any order."""

    def __init__(self) -> None:
        self._awaited: dict[str, tuple[Path, int, Slot]] = {}
        self._paths: list[Path] = []

    def start(self, path: Path, slots: Mapping[str, Slot]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        aligned = sorted(slots.items(), key=lambda item: -DTYPES[item[1].dtype].itemsize)
        for name, slot in aligned:
            start, end = end, end + slot.bytes
            header[name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._paths.append(path)
        for name, slot in aligned:
            self._awaited[name] = path, 8 + len(text) + header[name]["data_offsets"][0], slot

    def put(self, name: str, pieces: Iterable[NDArray[Any]]) -> None:
        path, offset, slot = self._awaited.pop(name)
        with path.open("r+b") as file:
            file.seek(offset)
            written = sum(file.write(piece.reshape(-1).view(np.uint8).data) for piece in pieces)
        assert written == slot.bytes

    def finish(self) -> None:
        assert not self._awaited
        for path in self._paths:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
