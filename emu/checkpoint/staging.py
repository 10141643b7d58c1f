"""An output folder that holds a whole checkpoint or none of it."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from hwbed.core.errors import InputError
from hwbed.core.io.staging import Staging, staged

_STAGING = ".hwbed-partial"


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(item.name != _STAGING for item in folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Remove it, or choose another.")


@contextlib.contextmanager
def new_checkpoint(folder: Path) -> Iterator[Staging]:
    """Yield where to write the files. Those that are given a name appear if the block succeeds."""
    hidden, is_new = folder / _STAGING, not folder.exists()
    try:
        hidden.mkdir(parents=True, exist_ok=True)
        with FileLock(hidden / "lock", timeout=0):
            try:
                require_empty(folder)
                with staged(hidden / "files") as staging:
                    yield staging
                    _publish(staging, folder)
            finally:
                shutil.rmtree(hidden, ignore_errors=True)
                if is_new:
                    with contextlib.suppress(OSError):
                        folder.rmdir()  # which only an empty folder allows
    except Timeout:
        raise InputError(f"another run is writing to {folder}.") from None
    except OSError as error:
        raise InputError(f"cannot write the checkpoint to {folder}: {error.strerror}.") from error


def _publish(staging: Staging, folder: Path) -> None:
    try:
        staging.publish(folder)
    except BaseException:
        for name in staging.files:
            (folder / name).unlink(missing_ok=True)
        raise
