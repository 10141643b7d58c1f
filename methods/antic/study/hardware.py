"""The hardware view's jobs: every frame fitted as the first arm fits it. SZ3, its rival, needs no GPU."""

import math
from functools import partial

import numpy as np

from hwbed.core.study import Context
from hwbed.methods.antic.fitting import Training, network_of
from hwbed.methods.antic.study import sources
from hwbed.methods.antic.study.settings import Antic
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.shared.torch_setup import torch_generator

_AT_ONCE = 10
"""SOAP refreshes its bases once in this many steps."""


def jobs(settings: Antic, context: Context) -> Jobs:
    codec, grid = settings.codec_of(settings.arms[0]), sources.grid_of(settings, context)
    frames, rank = sources.frame_count(settings, context), codec.rank
    network, generator = network_of(codec, grid), torch_generator(context, "steps")
    targets = np.ones((grid.points, grid.outputs), np.float32)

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

    bases = frames if codec.update == "full" else math.ceil(frames / codec.base_every)
    first, later = codec.first_steps / _AT_ONCE, codec.steps / _AT_ONCE
    terms = Terms(
        method="ANTIC",
        baseline="SZ3",
        job=f"fitting {frames:,} frames of {'×'.join(map(str, grid.shape))}, if every one is kept",
        batch_key="codec.batch",
        batch=min(codec.batch, grid.points),
        most_batch=grid.points,
        gain="is smaller than SZ3",
        left_out="the simulation, and selecting, decoding, correcting and writing frames",
    )
    return Jobs(
        terms,
        [
            Step("ten low-rank steps", partial(fitting, False), method=(frames - bases) * later),
            Step("ten full steps", partial(fitting, True), method=first + (bases - 1) * later),
        ],
    )
