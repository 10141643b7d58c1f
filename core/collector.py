"""Keeps Python's garbage collector from walking objects that are sure to stay."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_frozen = threading.Event()


def _is_frozen() -> bool:
    """Counting frozen objects walks them all, so a freeze is remembered once it has been seen."""
    if not _frozen.is_set() and gc.get_freeze_count():
        _frozen.set()
    return _frozen.is_set()


@contextmanager
def frozen() -> Iterator[None]:
    """Keep the collector from walking what exists now, such as every cell's result while it is written."""
    if _is_frozen():  # The caller froze it, and we must not undo that.
        yield
        return
    gc.freeze()
    _frozen.set()
    try:
        yield
    finally:
        gc.unfreeze()
        _frozen.clear()


@contextmanager
def loading() -> Iterator[None]:
    """Pause the collector around work that is done once and keeps what it makes, as imports do.

    Left on, it walks those objects again and again, which took a sixth of a short run.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not _is_frozen():  # This moves them to the oldest generation without a walk.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
