"""What a run needs of this machine's memory, so that one that cannot fit is refused before it starts."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hwbed.core.errors import InputError, Key

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Need(NamedTuple):
    """The least memory that a setting asks for. It errs low, since a refusal must be right."""

    key: Key
    working_bytes: float
    """Held by a cell while it runs."""
    kept_bytes: float = 0
    """Held in the cell's result, until the run ends."""


def machine_bytes() -> int:
    """Return the memory that a run may have: the machine's, or less in a container or under `ulimit -v`."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return int(min(limit for limit in limits if limit > 0))


def require_memory(needed: float, available: float, what: str, remedy: str, key: Key = ()) -> None:
    if needed > available:
        raise InputError(
            f"{what} would need at least {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{available / 1e9:,.1f}. {remedy}",
            key=key,
        )
