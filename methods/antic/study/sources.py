"""The study's snapshots. A simulated run goes through a temporary npy file, as a user's would."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.signal import resample

from hwbed.core.arrays import Floats
from hwbed.core.study import Context
from hwbed.methods.antic.flow import KolmogorovFlow
from hwbed.methods.antic.series import Series
from hwbed.methods.antic.snapshots import Grid
from hwbed.methods.antic.study.binary import HALF_SIDE, Orbit
from hwbed.methods.antic.study.settings import Antic, Binary, Data, Flow, Selectors


def own(data: Data, context: Context) -> Series:
    path = context.path(data.file)
    return Series(path, data.dataset, times=data.times, interval=data.interval, channels=data.channels)


def grid_of(settings: Antic, context: Context) -> Grid:
    if settings.data:
        return own(settings.data, context).grid
    if settings.flow:
        return Grid((settings.flow.size * settings.flow.refine,) * 2, None, None)
    return Grid((settings.binary.size,) * 3, None, None)


def frame_count(settings: Antic, context: Context) -> int:
    return len(own(settings.data, context)) if settings.data else (settings.flow or settings.binary).frames


@contextmanager
def _stored(
    snapshots: Iterable[Floats],
    shape: tuple[int, ...],
    times: NDArray[np.floating],
    side: float = 2 * math.pi,
) -> Iterator[Series]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "field.npy")
        with path.open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(times), *shape)}
            np.lib.format.write_array_header_1_0(file, header)
            for snapshot in snapshots:
                file.write(snapshot.astype("<f4").tobytes())
        yield Series(path, times=times, extents=[(0, side * (1 - 1 / size)) for size in shape])


def binary(plan: Binary, context: Context) -> AbstractContextManager[Series]:
    orbit, times = Orbit.random(context.rng("orbit")), plan.interval * np.arange(plan.frames)
    snapshots = (orbit.snapshot(plan.size, time, context.device) for time in times.tolist())
    return _stored(snapshots, (plan.size,) * 3, times, 2 * HALF_SIDE)


def _refined(snapshot: Floats, size: int) -> Floats:
    return snapshot if len(snapshot) == size else resample(resample(snapshot, size), size, axis=1)


def kolmogorov(plan: Flow, context: Context) -> AbstractContextManager[Series]:
    flow = KolmogorovFlow(
        plan.size, viscosity=plan.viscosity, force=plan.force, drag=plan.drag, device=context.device
    )
    start, size = flow.random_vorticity(context.rng("flow")), plan.size * plan.refine
    if plan.spin_up:
        _, (_, start) = flow.snapshots(start, 2, plan.spin_up)
    snapshots = (_refined(each, size) for _, each in flow.snapshots(start, plan.frames, plan.interval))
    return _stored(snapshots, (size, size), plan.spin_up + plan.interval * np.arange(plan.frames))


def burst(plan: Selectors, context: Context) -> AbstractContextManager[Series]:
    """A flow that drag holds quiet. In its second half, the force rises 80-fold for about four frames."""
    rng, interval = context.rng("burst"), 0.05
    peak = rng.uniform(0.5, 0.8) * plan.frames * interval

    def force(time: float) -> float:
        return 0.5 + 40 * math.exp(-(((time - peak) / 0.1) ** 2))

    flow = KolmogorovFlow(plan.burst_size, force=force, drag=1, max_step=0.025, device=context.device)
    run = flow.snapshots(flow.random_vorticity(rng, speed=1), plan.frames, interval)
    return _stored((each for _, each in run), (plan.burst_size,) * 2, interval * np.arange(plan.frames))


def chosen(settings: Antic, context: Context, **changes: float) -> AbstractContextManager[Series]:
    """The user's file, or else the shipped case with these changes."""
    if settings.data:
        return nullcontext(own(settings.data, context))
    if settings.flow:
        return kolmogorov(settings.flow.model_copy(update=changes), context)
    return binary(settings.binary.model_copy(update=changes), context)
