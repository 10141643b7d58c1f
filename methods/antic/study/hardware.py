"""The hardware view's jobs: every frame fitted by low-rank updates, and by training all the weights."""

import math
from functools import partial

import numpy as np

from hwbed.core.study import Context
from hwbed.methods.antic.fitting import Training, network_of
from hwbed.methods.antic.study import sources
from hwbed.methods.antic.study.settings import Antic, Arm
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.shared.torch_setup import torch_generator

_AT_ONCE = 10
"""SOAP refreshes its bases once in this many steps."""


def jobs(settings: Antic, context: Context) -> Jobs:
    codec, grid = settings.codec, sources.grid_of(settings, context)
    frames = len(sources.own(settings.data, context)) if settings.data else settings.flow.frames
    rank = next((arm.rank for arm in settings.arms if arm.update != "full"), Arm().rank)
    network, generator = network_of(codec, grid), torch_generator(context, "steps")
    targets = context.rng("steps").standard_normal((grid.points, grid.outputs), np.float64)

    def fitting(is_full: bool, batch: int) -> Call:
        weights = network.random_weights(codec.frequency_scale, generator)
        start, frozen = (weights, ()) if is_full else (network.no_change(rank, generator), weights)
        training = Training(
            codec.model_copy(update={"batch": batch}), grid, targets, start, frozen, generator
        )

        def steps() -> None:
            for _ in range(_AT_ONCE):
                training.step(1e-4)

        return Call(steps)

    bases = math.ceil(frames / codec.base_every)
    first, later = codec.first_steps / _AT_ONCE, codec.steps / _AT_ONCE
    terms = Terms(
        method="ANTIC's low-rank update",
        baseline="full updates",
        job=f"{frames:,} frames of {'×'.join(map(str, grid.shape))} at rank {rank}, if every one is kept",
        batch_key="codec.batch",
        batch=min(codec.batch, grid.points),
        most_batch=grid.points,
        gain=f"^Updates of rank {rank} are about as accurate as full ones",
        left_out="the simulation, selecting frames and writing them. SZ3 and ZFP need no GPU at all",
    )
    full = first + (bases - 1) * later, first + (frames - 1) * later
    return Jobs(
        terms,
        [
            Step("ten low-rank steps", partial(fitting, False), method=(frames - bases) * later),
            Step("ten full steps", partial(fitting, True), *full),
        ],
    )
