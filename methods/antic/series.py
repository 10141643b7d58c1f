"""Snapshots stored in an npy or HDF5 file, read one at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwbed.core.arguments import require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, require_packages, suggest
from hwbed.core.io.files import unreadable
from hwbed.methods.antic.snapshots import Channels, Grid, checked_copy

_TIME_NAMES = ("time", "times", "t")
_NOT_PLAIN = ("scale_factor", "add_offset")
_FILL_NAMES = ("_FillValue", "missing_value")


class Series:
    """An array [time, y, x] or [time, z, y, x] in an npy or HDF5 file, perhaps with channels last.

    In HDF5, `dataset` may be left out if only one has three or more axes. `times` is numbers or a dataset's
    name. By default it is the first axis's dimension scale, or a neighbour named time, times or t, or else
    0, 1, 2 and so on. `interval` spaces them evenly from 0 instead.
    `extents` defaults to the ends of the other scales, or of neighbours named z, y and x.
    """

    def __init__(
        self,
        path: str | Path,
        dataset: str | None = None,
        *,
        times: ArrayLike | str | None = None,
        interval: float | None = None,
        channels: Channels = None,
        extents: ArrayLike | None = None,
    ) -> None:
        if interval is not None:
            require_number("interval", interval)
            if times is not None:
                raise InputError("give `times` or `interval`, not both.")
        self.path, self._dataset = Path(path).expanduser().absolute(), dataset
        try:
            with self.path.open("rb") as file:
                self._is_npy = file.read(6) == b"\x93NUMPY"
        except OSError as error:
            raise unreadable(self.path, error) from error
        with self._opened() as load:
            if self._is_npy and (dataset is not None or isinstance(times, str)):
                raise InputError("an npy file has no named datasets. Give any times as numbers.")
            array = load()
            if array.ndim < 3 or not len(array):
                raise InputError(f"expected one or more snapshots, as [time, y, x]; got {array.shape}.")
            axes = len(Grid.of(array.shape[1:], channels, None).shape)
            times = times if interval is None else interval * np.arange(len(array))
            self._fills: list[Any] = []
            if not self._is_npy:
                if any(name in array.attrs for name in _NOT_PLAIN):
                    raise InputError("its values are packed with a scale_factor or add_offset. Unpack them.")
                self._fills = [_fill(array, name) for name in _FILL_NAMES if name in array.attrs]
                times = _named(array.file, times) if isinstance(times, str) else times
                times = _along(array, 0, _TIME_NAMES) if times is None else times
                extents = _ends(array, axes) if extents is None else extents
            self.grid = Grid.of(array.shape[1:], channels, extents)
            self.times = _checked_times(np.arange(len(array)) if times is None else times, len(array))
            self.nbytes = int(array.size * array.dtype.itemsize)
            """The size of the values as they are stored, without any compression."""
        self.shape, self.channels = self.grid.snapshot_shape, self.grid.channels
        self.extents = self.grid.extents

    def __len__(self) -> int:
        return len(self.times)

    def __iter__(self) -> Iterator[tuple[float, Floats]]:
        return zip(self.times.tolist(), self.read(range(len(self))), strict=True)

    def read(self, frames: Iterable[int]) -> Iterator[Floats]:
        """Yield these snapshots in float64. One with a value that is NaN or missing raises `InputError`."""
        with self._opened() as load:
            for frame in frames:
                try:
                    values = checked_copy(load()[frame])
                    if any(np.isin(values, fill).any() for fill in self._fills):
                        raise InputError("the snapshot has values marked as missing. Fill them first.")
                except InputError as error:
                    raise InputError(f"frame {frame}: {error.message}") from error
                yield values

    @contextmanager
    def _opened(self) -> Iterator[Callable[[], Any]]:
        try:
            if self._is_npy:  # A new map for each frame, so that pages already read leave the process.
                yield lambda: np.load(self.path, mmap_mode="r", allow_pickle=False)
                return
            require_packages("a file that is not npy is read as HDF5, which needs h5py", "h5py")
            import h5py

            if not h5py.is_hdf5(self.path):
                raise InputError("this is neither an npy nor an HDF5 file. Save it with numpy.save.")
            with h5py.File(self.path, "r") as file:
                array = _only_field(file) if self._dataset is None else _named(file, self._dataset)
                yield lambda: array
        except InputError as error:
            raise InputError(error.message, where=str(self.path)) from error
        except (OSError, EOFError, ValueError) as error:
            raise unreadable(self.path, error) from error


def _fill(array: Any, name: str) -> Any:
    """Return the attribute as the dataset would hold it: 1e20 is another number in float32."""
    fill = np.asarray(array.attrs[name])
    with np.errstate(over="ignore"):
        return fill.astype(array.dtype) if array.dtype.kind == "f" and fill.dtype.kind in "iuf" else fill


def _datasets(file: Any) -> dict[str, Any]:
    names: list[str] = []
    file.visit(names.append)
    return {name: file[name] for name in names if hasattr(file[name], "dims")}


def _named(file: Any, name: str) -> Any:
    if not hasattr(file.get(name), "dims"):
        raise InputError(f"it has no dataset '{name}'. {suggest(name, _datasets(file))}")
    return file[name]


def _only_field(file: Any) -> Any:
    fields = [name for name, array in _datasets(file).items() if array.ndim >= 3]
    if not fields:
        raise InputError("no dataset is [time, y, x]. If each step has its own, add them to a Compressor.")
    if len(fields) > 1:
        more = ", …" if len(fields) > 20 else ""
        raise InputError(f"name the `dataset`, one of: {', '.join(fields[:20])}{more}.")
    return file[fields[0]]


def _along(array: Any, axis: int, names: Iterable[str]) -> Any:
    """Return the coordinates along an axis, or None."""
    # netCDF gives an axis without coordinates a scale of zeros, and says so in its name.
    scales = [scale for name, scale in array.dims[axis].items() if "not a netCDF variable" not in name]
    nearby = [group.get(name) for group in (array.parent, array.file) for name in names]
    fitting = (each for each in scales + nearby if getattr(each, "shape", None) == (array.shape[axis],))
    return next(fitting, None)


def _ends(array: Any, axes: int) -> list[tuple[float, float]] | None:
    found = [_along(array, axis, name) for axis, name in enumerate("zyx"[-axes:], 1)]
    return None if any(each is None for each in found) else [(each[0], each[-1]) for each in found]


def _checked_times(given: Any, frames: int) -> Floats:
    times = np.asarray(given)
    if times.shape != (frames,) or times.dtype.kind not in "iuf":
        raise InputError(f"expected {frames} numbers as times; got {times.dtype} of shape {times.shape}.")
    times = times.astype(np.float64)
    if (bad := ~np.isfinite(times) | np.append(False, times[1:] <= times[:-1])).any():
        raise InputError(f"times must be finite and rise; frame {bad.argmax()} has {times[bad.argmax()]}.")
    return times
