"""Decodes a file at any time, with a network and two snapshots in memory."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.io.files import unreadable
from hwbed.methods.antic import contents
from hwbed.methods.antic.contents import Frame, Header
from hwbed.methods.antic.corrections import corrected
from hwbed.methods.antic.field import merged, render
from hwbed.methods.antic.fitting import own_modes
from hwbed.methods.antic.records import Damage, Record, scan
from hwbed.methods.antic.snapshots import Extents, as_time, between
from hwbed.methods.shared.torch_setup import usable_device

_TIME_ROUNDING = 1e-9  # As a share of the first or last gap between times: 3 × 0.1 is a little past 0.3.


@dataclass(frozen=True, slots=True)
class _Entry:
    record: Record
    time: float
    parent: int | None
    """The entry whose weights this one changes."""
    follows: bool
    """No frame is lost between the entry before and this one."""
    row: tuple[float, str, int, float, float]
    """Its row of `Reader.frames`."""


class Reader:
    """Opens a file, and checks every record. It holds no open handle, and sees no frames written later.

    A file cut short gives its complete frames. Damage raises `InputError`, unless `salvage` is set:
    then only the frames that depend on a damaged record are left out.
    """

    shape: tuple[int, ...]
    """The shape of a snapshot."""
    channels: tuple[str, ...] | None
    extents: Extents | None
    times: Floats
    """The time of every snapshot, kept or skipped."""
    tolerance: float | None
    """The bound on the error at any point of any snapshot, over its channel's standard deviation."""
    max_error: tuple[float, ...] | None
    """The same bound in the data's units: one for all channels, or one for each."""
    complete: bool
    """The writer finished, and nothing is lost."""

    def __init__(
        self, path: str | Path, *, salvage: bool = False, device: torch.device | str | None = None
    ) -> None:
        self._path, self._device = Path(path).expanduser().absolute(), usable_device(device)
        self._entries: list[_Entry] = []
        self._networks: dict[int, list[Tensor]] = {}
        self._snapshots: dict[int, Floats] = {}
        with self._open() as file:
            try:
                self._header = self._index(file, salvage)
            except InputError as error:
                raise InputError(error.message, where=str(path)) from error
        grid, target = self._header.grid, self._header.target
        self.tolerance, self.max_error = target.tolerance, target.max_error
        self.shape, self.channels, self.extents = grid.snapshot_shape, grid.channels, grid.extents

    @property
    def frames(self) -> pd.DataFrame:
        """A row for each kept frame. Errors are over the standard deviation, in the worst channel."""
        rows = [entry.row for entry in self._entries]
        return pd.DataFrame(rows, columns=["time", "update", "bytes", "error", "max_error"])

    def at(self, time: float) -> Floats:
        """Return the float64 snapshot at any time in the run. Between snapshots it is interpolated."""
        entries, time = self._entries, as_time(time)
        nearest = min(max(time, entries[0].time), entries[-1].time)
        gaps = np.diff(self.times[:2] if time < nearest else self.times[-2:])
        if abs(time - nearest) > _TIME_ROUNDING * gaps.sum():
            cause = "" if self.complete else " The file is not complete."
            raise InputError(f"time {time!r} is outside {entries[0].time!r} to {entries[-1].time!r}.{cause}")
        index = bisect_left(entries, nearest, key=lambda entry: entry.time)
        before, after = entries[index - 1], entries[index]
        if after.time == nearest:
            return self._snapshot(index).copy()
        if not after.follows:
            raise InputError(f"the frames between times {before.time!r} and {after.time!r} are lost.")
        if not self._header.target:
            return self._interpolated(index, nearest)
        place = int(np.searchsorted(self.times, nearest))
        earlier, later = self.times[place - 1 : place + 1].tolist()
        if later == nearest:
            return self._corrected(index, later)
        ends = self._corrected(index, earlier), self._corrected(index, later)
        return between(*ends, (nearest - earlier) / (later - earlier))

    def __len__(self) -> int:
        return len(self.times)

    def __iter__(self) -> Iterator[tuple[float, Floats]]:
        return ((time, self.at(time)) for time in self.times.tolist())

    def _open(self) -> BinaryIO:
        try:
            return self._path.open("rb")
        except OSError as error:
            raise unreadable(self._path, error) from error

    def _index(self, file: BinaryIO, salvage: bool) -> Header:
        header, entries, ended, damaged, follows = None, self._entries, False, False, True
        parents: dict[bytes, int] = {}  # By kind, the entry that such a frame would change.
        times: list[float] = []
        for found in scan(file):
            record, body = (None, b"") if isinstance(found, Damage) else found
            if header is None:
                if record is None or record.kind != contents.HEADER:
                    raise InputError("the header is damaged, and no frame can be read without it.")
                header = Header.unpack(body)
                continue
            if record and record.kind == contents.END and not ended:
                ended = True
                continue
            frame = Frame.unpack(record.kind, body, header) if record and not ended else None
            if record is None or frame is None or (times and frame.times[0] <= times[-1]):
                usable = False
                parents.clear()
            else:
                usable = frame.kind in (contents.BASE, *contents.WITHOUT_WEIGHTS, *parents)
            if not (usable and record and frame):
                if not salvage:
                    place = found.offset if isinstance(found, Damage) else found[0].offset
                    raise InputError(f"the file is damaged near byte {place:,}. salvage=True reads the rest.")
                damaged, follows = True, False
                continue
            times += frame.times[0 if follows and entries else -1 :].tolist()
            errors = float(frame.error.max()), float(frame.max_error.max())
            row = (times[-1], contents.FRAME_KINDS[frame.kind], record.length, *errors)
            entries.append(_Entry(record, times[-1], parents.get(frame.kind), follows, row))
            follows = True
            if frame.kind not in contents.WITHOUT_WEIGHTS:
                parents[contents.RESIDUAL] = len(entries) - 1
            if frame.kind == contents.BASE:
                parents[contents.ADAPTER] = len(entries) - 1
        if header is None or not entries:
            raise InputError("the file holds no complete frame.")
        self.times, self.complete = np.array(times), ended and not damaged
        self.times.flags.writeable = False
        return header

    def _frame(self, index: int) -> Frame:
        record = self._entries[index].record
        with self._open() as file:
            body = record.body(file)
        if body is None or (frame := Frame.unpack(record.kind, body, self._header)) is None:
            raise InputError("the file has changed since it was opened.", where=str(self._path))
        return frame

    def _weights(self, index: int) -> list[Tensor]:
        chain: list[int] = []
        link: int | None = index
        while link is not None and link not in self._networks:
            chain.append(link)
            link = self._entries[link].parent
        weights = [] if link is None else self._networks[link]
        for link in reversed(chain):
            stored = self._frame(link).tensors(self._header, self._device)
            weights = merged(weights, stored) if weights else stored
        self._networks = {index: weights}
        return weights

    def _snapshot(self, index: int) -> Floats:
        if index not in self._snapshots:
            self._snapshots = {near: s for near, s in self._snapshots.items() if abs(near - index) == 1}
            frame, grid = self._frame(index), self._header.grid
            outputs: NDArray[np.floating] = np.zeros((grid.points, grid.outputs), np.float32)
            if frame.kind not in contents.WITHOUT_WEIGHTS:
                with own_modes(self._device):
                    outputs = render(self._weights(index), grid.shape)
            values = corrected(frame.scaling.restore(outputs), b"".join(frame.corrections[-1:]), grid)
            self._snapshots[index] = values.reshape(self.shape)
        return self._snapshots[index]

    def _interpolated(self, index: int, time: float) -> Floats:
        """Take a time between this kept frame and the one before."""
        start, end = self._entries[index - 1].time, self._entries[index].time
        return between(self._snapshot(index - 1), self._snapshot(index), (time - start) / (end - start))

    def _corrected(self, index: int, time: float) -> Floats:
        """Take the time of a snapshot, from the kept frame before this one up to this one."""
        for kept in (index - 1, index):
            if self._entries[kept].time == time:
                return self._snapshot(kept)
        frame, grid = self._frame(index), self._header.grid
        guess = self._interpolated(index, time).reshape(-1, grid.outputs)
        return corrected(guess, frame.corrections[bisect_left(frame.times, time)], grid).reshape(self.shape)
