"""The interpreter as a device that launch code can use in place of a GPU."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hwbed.core.errors import InputError
from hwbed.emu.arrays import Tensor, as_array
from hwbed.emu.cuda.device import DEFAULT_ARCHITECTURE, Call, KernelFault
from hwbed.emu.ptx.coverage import Coverage
from hwbed.emu.ptx.machine import Launch
from hwbed.emu.ptx.memory import Region
from hwbed.emu.ptx.traffic import Traffic

_SHARED_KIB = {"80": 163, "87": 163, "86": 99, "88": 99, "89": 99, "120": 99, "121": 99}  # Others have 227.


class Array(Region):
    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, name: str) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        super().__init__(name, "global", math.prod(shape) * self.dtype.itemsize)


class Interpreter:
    def __init__(
        self, architecture: str = DEFAULT_ARCHITECTURE, *, allows_unwritten_shared: bool = False
    ) -> None:
        self.architecture, self._allows_unwritten_shared = architecture, allows_unwritten_shared
        self.traffic = Traffic()
        self.caveats: dict[str, str] = {}
        self.coverage = Coverage()

    def hold(self, tensor: Tensor, name: str) -> Array:
        values = as_array(tensor, name)
        array = Array(values.shape, values.dtype, name)
        array.fill(values)
        return array

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, name: str, *, zeroed: bool = False) -> Array:
        return self.hold(np.zeros(shape, dtype), name) if zeroed else Array(shape, dtype, name)

    def launch(self, call: Call) -> None:
        program, symbol, grid, block, shared_bytes, _ = call
        kernel, used = program.module.kernel(symbol), program.resources[symbol]
        if len(call.arguments) != len(kernel.parameters):
            raise InputError(f"{symbol} takes {len(kernel.parameters)} arguments; got {len(call.arguments)}.")
        threads, target = math.prod(block), program.architecture
        limits = {
            "threads in a block": (threads, kernel.most_threads),
            "threads along z": (block[2], 64),
            "blocks along y or z": (max(grid[1:]), 65535),
            "registers in a block": (threads * used.registers, 65536),
            "bytes of shared memory": (
                shared_bytes + used.shared_bytes,
                1024 * _SHARED_KIB.get(target[3:].rstrip("af"), 227),
            ),
        }
        for what, (asked, most) in limits.items():
            if asked > most:
                raise KernelFault(
                    "impossible launch", f"it needs {asked:,} {what}, and may have {most:,} on {target}."
                )
        if kernel.required_block not in (None, tuple(block)):
            raise KernelFault(
                "impossible launch", f"it was compiled for blocks of {kernel.required_block} threads."
            )
        ran = self.coverage.of(kernel)
        Launch(call, kernel, self.traffic, self.caveats, self._allows_unwritten_shared, ran).run()

    def to_host(self, buffer: Array) -> NDArray[Any]:
        return buffer.data[: buffer.size].view(buffer.dtype).reshape(buffer.shape)

    to_caller = to_host
