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


def in_parts(count: int, step: int, work: Callable[[slice], T]) -> list[T]:
    """Call `work` on each slice of `step` items, on as many threads as numba is set to use.

    The results come in no particular order.
    """
    starts = range(0, count, step)
    waiting = iter(starts)

    def drain() -> list[T]:
        return [work(slice(start, min(start + step, count))) for start in waiting]

    threads = min(len(starts), numba.get_num_threads()) if len(starts) > 1 else 1
    helping = [_helpers(os.getpid()).submit(drain) for _ in range(threads - 1)]
    results = drain()
    for helper in helping:
        results += [] if helper.cancel() else helper.result()
    return results
