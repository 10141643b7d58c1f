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


def _passes(threads: Any, offsets: Any, seen: Any, shift: Any, group_size: Any, banks: Any) -> Any:
    """Return how many groups of threads there are, and the sum of their most distinct units in one bank."""
    groups = total = worst = count = taken = highest = 0
    for i in range(len(threads)):
        unit = offsets[i] >> shift
        if i == 0 or threads[i] ^ threads[i - 1] >= group_size or count == len(seen):
            groups, total, worst, count, taken, highest = groups + 1, total + worst, 0, 0, 0, -1
        elif unit == offsets[i - 1] >> shift:
            continue
        new, in_bank, bank = True, 1, 1 << (unit & banks - 1)
        if banks == 1 and unit > highest:
            in_bank += count
        elif taken & bank:
            for j in range(count):
                new &= seen[j] != unit
                in_bank += (seen[j] ^ unit) & (banks - 1) == 0
        if new:
            seen[count] = unit
            worst, count, taken, highest = max(worst, in_bank), count + 1, taken | bank, max(highest, unit)
    return groups, total + worst


@functools.cache
def _kernel() -> Any:
    return compiled(_passes, (types.int64[::1],) * 3 + (types.int64,) * 3, allocates=False)


def sectors(threads: Lanes, offsets: Lanes) -> int:
    return int(_kernel()(threads, offsets, np.empty(32, np.int64), SECTOR_BYTES.bit_length() - 1, 32, 1)[1])


def shared_passes(threads: Lanes, offsets: Lanes, size: int) -> tuple[int, int]:
    """Return the passes without conflicts and with them.

    A pass serves 32 banks of 4 bytes, so wider accesses go half or a quarter of a warp at a time.
    """
    lanes = 128 // max(size, 4)
    ideal, actual = _kernel()(
        threads, offsets, np.empty(32, np.int64), max(size, 4).bit_length() - 1, lanes, lanes
    )
    return int(ideal), int(actual)
