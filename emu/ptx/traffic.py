"""What a kernel's memory accesses would cost: bytes, 32-byte sectors and bank conflicts.

A request is one instruction of one warp. No cache is modelled, so a sector that two requests touch
counts twice, and a GPU moves no more than this.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numba import types

from hwbed.core.jit import compiled
from hwbed.emu.cuda.device import SECTOR_BYTES
from hwbed.emu.ptx.opcodes import Lanes


@dataclass
class Traffic:
    """Summed over launches. The counters are by the name of a global buffer."""

    bytes: Counter[str] = field(default_factory=Counter)
    sectors: Counter[str] = field(default_factory=Counter)
    shared_passes: int = 0
    """What shared memory would need with no conflicts."""
    bank_conflicts: int = 0
    """The further passes that conflicts cost."""


def _passes(threads: Any, units: Any, group_size: Any, banks: Any) -> Any:
    """Return how many groups of threads there are, and the sum of their most distinct units in one bank."""
    groups = total = worst = count = 0
    seen = np.empty(32, np.int64)
    for i in range(len(threads)):
        if i == 0 or threads[i] // group_size != threads[i - 1] // group_size:
            groups, total, worst, count = groups + 1, total + worst, 0, 0
        new, in_bank = True, 1
        for j in range(count):
            new &= seen[j] != units[i]
            in_bank += (seen[j] ^ units[i]) & (banks - 1) == 0
        if new:
            seen[count] = units[i]
            worst, count = max(worst, in_bank), count + 1
    return groups, total + worst


@functools.cache
def _kernel() -> Any:
    return compiled(_passes, (types.int64[::1], types.int64[::1], types.int64, types.int64), allocates=True)


def sectors(threads: Lanes, offsets: Lanes) -> int:
    return int(_kernel()(threads, offsets // SECTOR_BYTES, 32, 1)[1])


def shared_passes(threads: Lanes, offsets: Lanes, size: int) -> tuple[int, int]:
    """Return the passes without conflicts and with them.

    A pass serves 32 banks of 4 bytes, so wider accesses go half or a quarter of a warp at a time.
    """
    lanes = 128 // max(size, 4)
    ideal, actual = _kernel()(threads, offsets // max(size, 4), lanes, lanes)
    return int(ideal), int(actual)
