"""An output folder that holds a whole checkpoint or none of it."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from hwbed.core.errors import InputError

_STAGING = ".hwbed-partial"


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(item.name != _STAGING for item in folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Remove it, or choose another.")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Callable[[str], Path]]:
    """Yield a function that says where to write a file of this name.

    If the block succeeds, the files move into `folder` in the order that they were named. Until then
    they lie in a hidden folder under names that no reader looks for, and the next run clears that.
    """
    staging, is_new, names = folder / _STAGING, not folder.exists(), list[str]()

    def place(name: str) -> Path:
        names.append(name)
        return staging / f"{name}.partial"

    try:
        staging.mkdir(parents=True, exist_ok=True)
        with FileLock(staging / "lock", timeout=0):
            try:
                require_empty(folder)
                for stale in staging.glob("*.partial"):
                    stale.unlink()
                yield place
                _publish(staging, names, folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
                if is_new:
                    with contextlib.suppress(OSError):
                        folder.rmdir()  # which only an empty folder allows
    except Timeout:
        raise InputError(f"another run is writing to {folder}.") from None
    except OSError as error:
        raise InputError(f"cannot write the checkpoint to {folder}: {error.strerror}.") from error


def _publish(staging: Path, names: list[str], folder: Path) -> None:
    try:
        for name in names:
            (staging / f"{name}.partial").rename(folder / name)
    except BaseException:
        for name in names:
            (folder / name).unlink(missing_ok=True)
        raise
