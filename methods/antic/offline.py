"""Compresses a stored run, and measures a reconstruction against one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.antic.codec import Codec
from hwbed.methods.antic.compressor import Compressor
from hwbed.methods.antic.reader import Reader
from hwbed.methods.antic.records import partial_beside
from hwbed.methods.antic.selectors import Selector
from hwbed.methods.antic.series import Series
from hwbed.methods.antic.snapshots import rms


def _series(source: Series | str | Path) -> Series:
    return source if isinstance(source, Series) else Series(source)


@contextmanager
def _replacing(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield where to write. A file that is to be overwritten stays unless the block succeeds."""
    if not (overwrite and path.is_file()):
        yield path
        return
    partial = partial_beside(path.resolve())
    try:
        yield partial
        try:
            partial.replace(path.resolve())
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}.") from error
    finally:
        if partial.exists():
            partial.unlink()


def compress(
    source: Series | str | Path,
    path: str | Path,
    codec: Codec | None = None,
    selector: Selector | None = None,
    *,
    progress: Callable[[float], None] = unwatched,
    **options: Any,
) -> None:
    """Compress an npy or HDF5 file. `options` are `Compressor`'s, such as max_error and overwrite.

    It first reads the source through, so that a NaN is refused before any training.
    With `overwrite`, an old file is replaced only once the new one is complete.
    """
    series, path = _series(source), Path(path).expanduser()
    if path.exists() and path.samefile(series.path):
        raise InputError(f"{path} is the source. Choose another name.")
    described: dict[str, Any] = {"channels": series.channels or False, "extents": series.extents}
    if misplaced := described.keys() & options.keys():
        raise InputError(f"give `{min(misplaced)}` to Series(...), and pass that as the source.")
    with (
        _replacing(path, options.get("overwrite", False)) as target,
        Compressor(target, codec, selector, **described, **options) as compressor,
    ):
        for _ in series:  # Reading checks each snapshot.
            pass
        for done, (time, snapshot) in enumerate(series, 1):
            compressor.add(snapshot, time)
            progress(done / len(series))


def frame_errors(series: Series, decoded: Iterable[Floats]) -> pd.DataFrame:
    names = series.channels or ("0",)
    rows: list[tuple[Any, ...]] = []
    for (time, truth), guess in zip(series, decoded, strict=True):
        truth = truth.reshape(-1, len(names))
        peak = np.abs(truth).max(0)
        unit = np.where(peak > 1, 2.0, 1.0)  # The difference of two halves cannot overflow.
        misses = np.abs(guess.reshape(truth.shape) / unit - truth / unit)
        miss, size = rms(misses), rms(truth / unit)
        with np.errstate(over="ignore"):  # An error past float64's range is infinite.
            # A field of zeros has no size, so there the miss is taken over itself.
            relative = np.divide(miss, size, out=(miss > 0).astype(float), where=size > 0)
            rows += zip([time] * len(names), names, relative, unit * misses.max(0), peak, strict=True)
    return pd.DataFrame(rows, columns=["time", "channel", "relative_l2", "max_error", "max_value"])


def compare(
    source: Series | str | Path, path: str | Path, *, device: torch.device | str | None = None
) -> pd.DataFrame:
    """Return a row for each snapshot and channel, kept or skipped: its relative L2 and largest errors.

    `max_value` is the true snapshot's largest magnitude.
    """
    series, reader = _series(source), Reader(path, device=device)
    if series.shape != reader.shape or not np.array_equal(series.times, reader.times):
        raise InputError(
            f"the shapes or times differ: the source has {len(series)} of {series.shape}, up to time "
            f"{series.times[-1]:g}, and {path} has {len(reader)} of {reader.shape}, "
            f"up to {reader.times[-1]:g}."
        )
    errors = frame_errors(series, (snapshot for _, snapshot in reader))
    return errors.assign(kept=errors["time"].isin(reader.frames["time"]))
