"""Keeps Python's garbage collector from walking objects that are sure to stay."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
        if not gc.get_freeze_count():  # This moves them to the oldest generation without a walk.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
