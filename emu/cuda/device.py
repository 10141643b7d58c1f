"""What launch code needs of a back end. The GPU adapter and the PTX interpreter both provide it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hwbed.emu.arrays import Tensor
from hwbed.emu.cuda.compiler import Program

Buffer = Any
"""A device's own kind of array: contiguous, and aligned to 16 bytes."""
Shape = tuple[int, int, int]
POISON = 0xFF
"""A byte that makes NaN in every float type, and no valid scale."""
DEFAULT_ARCHITECTURE = "sm_90"
SECTOR_BYTES = 32


class KernelFault(RuntimeError):
    """A kernel did what is undefined on a GPU. The interpreter adds the source line and the thread."""

    def __init__(self, kind: str, detail: str, thread: int = 0) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail, self.thread, self.place = kind, detail, thread, ""

    def __str__(self) -> str:
        return f"{self.kind}{f' at {self.place}' if self.place else ''}: {self.detail}"


class Struct(NamedTuple):
    """A struct or array that a kernel takes by value."""

    size: int
    fields: Sequence[tuple[int, Buffer | np.generic | bytes]]
    """Each with its offset. A buffer stands for its address, and the gaps are zero."""

    def packed(self, address_of: Callable[[Buffer], int]) -> bytes:
        content = bytearray(self.size)
        for offset, field in self.fields:
            value = field if isinstance(field, np.generic | bytes) else np.uint64(address_of(field))
            piece = value if isinstance(value, bytes) else value.tobytes()
            content[offset : offset + len(piece)] = piece
        return bytes(content)


class Call(NamedTuple):
    program: Program
    symbol: str
    grid: Shape
    block: Shape
    shared_bytes: int
    arguments: Sequence[Buffer | np.generic | Struct]


class Device(Protocol):
    architecture: str

    def hold(self, tensor: Tensor, name: str) -> Buffer:
        """Return a tensor's bytes on the device, with no copy if they are there and fit to use."""

    def empty(
        self, shape: tuple[int, ...], dtype: DTypeLike, name: str, *, zeroed: bool = False
    ) -> Buffer: ...

    def launch(self, call: Call) -> None: ...

    def to_host(self, buffer: Buffer) -> NDArray[Any]: ...

    def to_caller(self, buffer: Buffer) -> Tensor:
        """Return a result where the caller's tensors are."""
