"""Turns the `antic` study's settings into cells. A bad file is refused before any runs."""

from collections.abc import Callable
from functools import partial

import numpy as np

from hwbed.core.errors import InputError, about, require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.antic.selectors import require_channel
from hwbed.methods.antic.snapshots import Grid
from hwbed.methods.antic.study.settings import Antic, Data
from hwbed.methods.antic.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study


def _grid(settings: Antic, context: Context) -> Grid:
    from hwbed.methods.antic.study import sources

    if settings.data:
        return sources.own(settings.data, context).grid
    return Grid((settings.flow.size * settings.flow.refine,) * 2, None, None)


def _require_usable(data: Data, settings: Antic) -> None:
    from hwbed.methods.antic.study import sources

    series, gap = sources.own(data, Context()), settings.warm.gap
    columns = (each.reshape(-1, series.grid.outputs) for _, each in series)  # Reading checks each.
    varies = [(each != each[0]).any() for each in columns]
    if len(series) < 2 or not any(varies):
        raise InputError("a comparison needs two or more snapshots, and one that is not constant.")
    if "warm" in settings.chosen and not (gap < len(series) and varies[0] and varies[gap]):
        raise InputError(f"the part `warm` needs the frames 0 and {gap}, and neither may be constant.")


def cells_of(settings: Antic) -> list[Cell]:
    parts, data = settings.chosen, settings.data
    rivals = ("pysz", "zfpy") if "codecs" in parts else ()
    require_packages("antic needs more packages", "torch", *rivals)
    from hwbed.methods.antic.study import cells

    with about("data"):
        if data:
            _require_usable(data, settings)
    for name in ("enstrophy", "surge"):
        with about(name, "channel"):
            require_channel(getattr(settings, name), _grid(settings, Context()).outputs)
    made, first = [], "yours" if data else "Kolmogorov"
    if "codecs" in parts:
        made.append(Cell(cells.Codecs(settings), {"part": "codecs", "flow": first}))
    if "warm" in parts:
        made.append(Cell(cells.WarmStart(settings), {"part": "warm", "flow": first}))
    if "selectors" in parts:
        for flow in [first] if data else [first, "burst"]:
            labels = {"part": "selectors", "flow": flow}
            made.append(Cell(cells.Selection(settings, flow), labels, once=bool(data)))
    if "solver" in parts:
        made.append(Cell(cells.Solver(), {"part": "solver", "flow": None}, once=True))
    return made


def steps_of(settings: Antic, context: Context) -> dict[str, Callable[[], object]]:
    from hwbed.methods.antic.field import render
    from hwbed.methods.antic.fitting import Training, network_of
    from hwbed.methods.shared.torch_setup import torch_generator

    codec, grid, generator = settings.codec, _grid(settings, context), torch_generator(context, "steps")
    network = network_of(codec, grid)
    weights = network.random_weights(codec.frequency_scale, generator)
    targets = context.rng("steps").standard_normal((grid.points, grid.outputs), np.float64)

    def ten_steps(training: Training) -> None:
        for _ in range(10):  # SOAP refreshes its bases once in ten.
            training.step(1e-4)

    made = {"ten full steps": partial(ten_steps, Training(codec, grid, targets, weights, (), generator))}
    if ranks := [arm.rank for arm in settings.arms if arm.update != "full"]:
        training = Training(codec, grid, targets, network.no_change(ranks[0], generator), weights, generator)
        made["ten low-rank steps"] = partial(ten_steps, training)
    return {**made, "decoding a frame": partial(render, weights, grid.shape)}


STUDY = workload_study(settings=Antic, cells=cells_of, summarize=summarize, steps=steps_of, one_thread=True)
