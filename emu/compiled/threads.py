"""Spreads compiled kernels, which release the GIL, over threads."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba

T = TypeVar("T")


@functools.cache
def _helpers(process_id: int) -> ThreadPoolExecutor:
    """Starting threads costs milliseconds, so they are kept. A forked child needs its own."""
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "hwbed-emu")


def _wanted() -> int:
    """Asking numba would start its own pool, which gives torch every core, whatever it was told."""
    try:
        numba.threading_layer()
    except ValueError:  # It has not started, so `numba.set_num_threads` was never called.
        return int(numba.config.NUMBA_NUM_THREADS)
    return int(numba.get_num_threads())


def in_parts(count: int, step: int, work: Callable[[slice], T], *, equal: bool = False) -> list[T]:
    """Call `work` on slices of `count` items, on as many threads as numba is set to use.

    Slices start at multiples of `step`. Unless they are to be `equal`, they shrink toward the end,
    so that there are few and yet the threads finish together. The results are in no set order.
    """
    threads = min(-(-count // step), _wanted()) if count > step else 1
    parts, start = [], 0
    while start < count:
        steps = 1 if equal else (count - start) // (step * (2 * threads - 1)) + 1
        parts.append(slice(start, min(start + steps * step, count)))
        start = parts[-1].stop
    waiting, held = iter(parts), [work]

    def drain() -> list[T]:
        return [held[0](part) for part in waiting]

    helping = [_helpers(os.getpid()).submit(drain) for _ in range(threads - 1)]
    results = drain()
    for helper in helping:
        results += [] if helper.cancel() else helper.result()
    held.clear()  # A cancelled helper stays queued until its thread wakes, and must keep no array alive.
    return results
