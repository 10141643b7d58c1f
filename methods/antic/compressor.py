"""The one-pass compressor that a running simulation calls."""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.antic import contents
from hwbed.methods.antic.codec import Codec
from hwbed.methods.antic.contents import Frame, Header, packed_weights
from hwbed.methods.antic.corrections import corrected, packed_corrections
from hwbed.methods.antic.field import render
from hwbed.methods.antic.fitting import Fit, fit, network_of, own_modes
from hwbed.methods.antic.records import Writer
from hwbed.methods.antic.selectors import Selector, Surge, Uniform, require_channel
from hwbed.methods.antic.snapshots import Channels, Grid, Scaling, as_time, between, checked_copy
from hwbed.methods.antic.spool import Spool
from hwbed.methods.antic.target import LEAST_FOR_A_NETWORK, NETWORK_ROUNDING, Target
from hwbed.methods.shared.torch_setup import usable_device

_MOST_WEIGHT_BYTES_A_VALUE = 2  # Half of a float32, which leaves room for the corrections.


class FitWarning(UserWarning):
    """A kept frame was stored with a large error."""


class _Decoded(NamedTuple):
    """A kept frame, as a reader will have it."""

    time: float
    values: Floats
    drift: Floats
    """How far each channel may differ on another machine."""


class Compressor:
    """Takes snapshots one at a time, and appends each one that it keeps to the file at `path`.

    A snapshot is [y, x] or [z, y, x]. `channels` says whether a channel axis follows, or names the channels.
    `extents` is each axis's first and last coordinate, and is only stored.
    No point of any snapshot misses by more than `max_error`, in the data's units (a number, or one for each
    channel), or by more than `tolerance` of its channel's standard deviation. Given neither, the tolerance is
    0.01. Every snapshot gets weights, unless a `selector` skips it.
    With `tolerance=None` alone there are only weights, as in the paper, and the first frame whose error is
    above `warn_above` of that deviation gives a `FitWarning`.
    With `overwrite`, the first frame replaces any old file, so that the run can be read as it goes.
    Use it in a `with` block, or call `close`: that keeps the last snapshot.
    """

    def __init__(
        self,
        path: str | Path,
        codec: Codec | None = None,
        selector: Selector | None = None,
        *,
        channels: Channels = None,
        extents: ArrayLike | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        tolerance: float | Literal["auto"] | None = "auto",
        max_error: ArrayLike | None = None,
        warn_above: float | None = 0.1,
        overwrite: bool = False,
    ) -> None:
        if not isinstance(codec, Codec | None) or not isinstance(selector, Selector | None):
            raise InputError("give a Codec(...), and then an Enstrophy(...), Surge(...) or Uniform(...).")
        if codec and "rank" in codec.model_fields_set and "update" not in codec.model_fields_set:
            raise InputError("a `rank` needs update='low-rank' or 'adapter'. The default update is full.")
        require_count("seed", seed, least=0)
        if warn_above is not None:
            require_number("warn_above", warn_above)
        self._target = Target.of(tolerance, max_error)
        self._codec, self._selector = codec or Codec(), selector or Uniform()
        self._channels, self._extents, self._warn_above = (
            channels,
            extents,
            None if self._target else warn_above,
        )
        self._generator = torch.Generator(usable_device(device)).manual_seed(int(seed))
        self._rule = self._selector.start()
        self._header: Header | None = None
        self._fit: Fit | None = None
        self._decoded: _Decoded | None = None
        self._held: Floats | None = None  # The last snapshot, unless it is written.
        self._unwritten_times: list[float] = []
        self._last_time, self._seen, self._has_activity = -math.inf, 0, False
        self._poor_fit, self._closed = "", False
        version = 2 if self._target else 1
        self._writer = Writer(Path(path).expanduser(), version, overwrite=overwrite)
        self._skipped = Spool(self._writer.path.parent)

    def add(self, snapshot: Any, time: float | None = None, *, activity: float | None = None) -> None:
        """Take an array or tensor, which is copied. Times must rise, and by default count from 0.

        `activity` is for the `Surge` selector. A snapshot that raises `InputError` is not added:
        the file stays good, and the next one may follow.
        """
        if self._closed:
            raise InputError("the compressor is closed.")
        time = float(self._seen) if time is None else as_time(time)
        if time <= self._last_time:
            raise InputError(f"times must rise, but {time!r} follows {self._last_time!r}.")
        try:
            values = checked_copy(snapshot)
            header = self._header_for(values.shape)
            activity = self._checked_activity(activity)
        except InputError as error:
            raise InputError(error.message, where=f"at time {time:g}") from error
        values = values.reshape(-1, header.grid.outputs)
        keep = self._rule(values, activity)
        if keep.previous:
            self._write_held()
        if keep.current or self._header is None:
            self._write(header, values, [*self._unwritten_times, time])
        else:
            if self._target:
                self._skipped.put(len(self._unwritten_times), values)
            self._held, self._unwritten_times = values, [*self._unwritten_times, time]
        self._last_time, self._seen, self._has_activity = time, self._seen + 1, activity is not None
        self._warn()

    def flush(self) -> None:
        """Keep the last snapshot now, as at a checkpoint, so that a kill loses nothing before it."""
        self._write_held()
        self._warn()

    def close(self) -> None:
        """Keep the last snapshot, and mark the file as complete. With no snapshots there is no file."""
        self._finish(complete=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._finish(complete=failure is None)

    def _finish(self, *, complete: bool) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self._write_held()
            if complete and self._header:
                self._writer.append((contents.END, b""))
        finally:
            self._held = self._decoded = None
            self._writer.close()
            self._skipped.close()
        self._warn()

    def _header_for(self, shape: tuple[int, ...]) -> Header:
        if self._header is None:
            codec, grid = self._codec, Grid.of(shape, self._channels, self._extents)
            require_channel(self._selector, grid.outputs)
            self._target.require_channels(grid.outputs)
            return Header(grid, network_of(codec, grid), codec.rank, codec.precision, self._target)
        if shape != (first := self._header.grid.snapshot_shape):
            raise InputError(f"the snapshot's shape is {shape}, but the first was {first}.")
        return self._header

    def _checked_activity(self, activity: Any) -> float | None:
        if self._seen and self._has_activity != (activity is not None):
            raise InputError("give an activity with every snapshot, or with none.")
        if activity is None:
            return None
        if not isinstance(self._selector, Surge):
            raise InputError("only the Surge selector takes an activity.")
        if getattr(activity, "ndim", None) == 0:
            activity = activity.item()
        require_number("activity", activity, zero=True)
        return float(activity)

    def _write_held(self) -> None:
        if self._header and self._held is not None:
            self._write(self._header, self._held, self._unwritten_times)

    def _kind_without_weights(self, header: Header, scaling: Scaling) -> bytes | None:
        if not scaling.varies.any():
            return contents.CONSTANT
        if not self._target:
            return None
        grid = header.grid
        is_too_large = (
            header.weight_bytes(contents.BASE) > _MOST_WEIGHT_BYTES_A_VALUE * grid.points * grid.outputs
        )
        is_too_coarse = (self._target.bound(scaling) < LEAST_FOR_A_NETWORK * scaling.deviation).any()
        return contents.PLAIN if is_too_large or is_too_coarse else None

    def _skipped_corrections(self, grid: Grid, times: list[float], after: _Decoded) -> Iterator[bytes]:
        for index, time in enumerate(times):
            before = self._decoded or after
            values = self._skipped.get(index, after.values)
            guess = between(before.values, after.values, (time - before.time) / (after.time - before.time))
            room = self._target.room(values, Scaling.of(values)[0], np.maximum(before.drift, after.drift))
            yield packed_corrections(values, guess, room, grid)

    def _write(self, header: Header, values: Floats, times: list[float]) -> None:
        (scaling, targets), fitted, grid = Scaling.of(values), self._fit, header.grid
        outputs: NDArray[np.floating] = np.zeros_like(targets)
        weights, corrections, decoded = b"", [], None
        if not (kind := self._kind_without_weights(header, scaling)):
            with own_modes(self._generator.device):
                fitted = fit(self._codec, grid, targets, self._fit, self._generator)
                outputs = render(fitted.weights, grid.shape)
            kind = contents.RESIDUAL if self._codec.update == "low-rank" else contents.ADAPTER
            kind = kind if fitted.change else contents.BASE
            weights = packed_weights(kind, fitted.change or fitted.weights, header)
        if self._target:
            guess, drift = scaling.restore(outputs), (NETWORK_ROUNDING if weights else 0) * scaling.deviation
            own = packed_corrections(values, guess, self._target.room(values, scaling, drift), grid)
            decoded = _Decoded(times[-1], corrected(guess, own, grid), drift)
            corrections = [*self._skipped_corrections(grid, times[:-1], decoded), own]
            outputs = scaling.standardized(decoded.values)
        misses = np.abs(outputs.clip(targets.min(0), targets.max(0)) - targets)
        error = np.sqrt(np.square(misses).mean(0))
        frame = Frame(kind, np.array(times), scaling, error, misses.max(0), weights, corrections)
        opening = [] if self._header else [(contents.HEADER, header.pack())]
        self._writer.append(*opening, (kind, frame.pack()))
        self._header, self._fit, self._held, self._unwritten_times = header, fitted, None, []
        self._decoded = decoded
        if self._warn_above is not None and error.max() > self._warn_above:
            self._warn_above = None
            self._poor_fit = (
                f"the frame at time {times[-1]:g} is stored with an error of {error.max():.0%} of its "
                "standard deviation. Give a `tolerance` or `max_error`, or a Codec with more width, "
                "frequencies, rank or steps. Reader.frames lists every error; this warning comes once."
            )

    def _warn(self) -> None:
        """Call this last, so that a warning turned into an error leaves nothing half done."""
        message, self._poor_fit = self._poor_fit, ""
        if message:
            warnings.warn(message, FitWarning, stacklevel=3)
