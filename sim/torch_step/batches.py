"""Finds the largest batch that fits a GPU."""

import bisect
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu, load_gpu
from hwbed.sim.torch_step.estimate import room_bytes
from hwbed.sim.torch_step.kernels import Floats
from hwbed.sim.torch_step.parallel import Layout, Sharding, held_bytes
from hwbed.sim.torch_step.table import require_operations


def largest_batch(
    record: Callable[[int], pd.DataFrame],
    gpu: str | Path | Gpu,
    *,
    most: int = 2**24,
    bf16: bool = False,
    compiled: bool = False,
    gpus: int = 1,
    sharding: Sharding = "none",
    accumulation: int = 1,
) -> int:
    """Return the largest micro-batch that fits one GPU, up to `most`, or 0 if none does.

    `record` takes a batch size, and returns `record_operations`' table. Where memory grows in a straight
    line it is called with 2, 4 and 8 at most, and with 1 if 2 is too many, so `functools.cache` lets all
    GPUs share the recordings. The other arguments are those of `estimate_step`.
    """
    if not callable(record):
        raise InputError(f"expected a function from a batch size to its table; got {type(record).__name__}.")
    require_count("most", most)
    room = room_bytes(gpu if isinstance(gpu, Gpu) else load_gpu(gpu))
    layout, seen = Layout(gpus, sharding, accumulation), dict[int, Floats]()

    def fits(batch: int) -> bool:
        operations = record(batch)
        require_operations(operations)
        seen[batch] = np.sum(list(held_bytes(operations, layout, bf16=bf16, compiled=compiled).values()), 0)
        return bool(seen[batch].max(initial=0) <= room)

    fitting, tried = 0, min(2, most)
    while fits(tried):
        if tried == most:
            return most
        if tried == 8 and (slope := _slope(seen[2], seen[4], seen[8])) is not None:
            return int(min(most, 8 + ((room - seen[8])[slope > 0] / slope[slope > 0]).min(initial=most)))
        fitting, tried = tried, min(2 * tried, most)
    if tried == 8 and (slope := _slope(seen[2], seen[4], seen[8])) is not None:
        return int(4 + ((room - seen[4])[slope > 0] / slope[slope > 0]).min())
    return fitting + bisect.bisect_left(range(fitting + 1, tried), True, key=lambda batch: not fits(batch))


def _slope(two: Floats, four: Floats, eight: Floats) -> Floats | None:
    """Return what one more sample adds at each operation, if that is the same at every size."""
    if len(two) == len(four) == len(eight) and np.allclose(eight - four, 2 * (four - two), rtol=0, atol=1):
        return (eight - four) / 4
    return None
