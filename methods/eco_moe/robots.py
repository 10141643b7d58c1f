"""Turns latents into robots by a decoder, and says why any that fails does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.eco_moe.bodies import Body, InvalidBody, compile_body, on_ground, within_ranges
from hwbed.methods.eco_moe.plan import Task

Decoder = Callable[[Floats], str | None]
"""Takes a latent, and returns MJCF as text. It returns None, or raises, if the latent has no body."""


@dataclass(frozen=True, eq=False)
class Robot:
    latent: Floats
    body: Body | None
    fault: str = ""
    """Why it has no body."""


def decoded(decoder: Decoder, latent: Floats, task: Task) -> Robot:
    try:
        mjcf = decoder(latent.copy())
    except Exception as error:  # One odd latent must not end a long run. It is counted, with its cause.
        return Robot(latent, None, f"the decoder raised {type(error).__name__}: {error}")
    if not isinstance(mjcf, str):
        return Robot(latent, None, f"the decoder returned {type(mjcf).__name__}, not MJCF as text.")
    try:
        return Robot(latent, within_ranges(compile_body(on_ground(mjcf, task), task), task))
    except InvalidBody as error:
        return Robot(latent, None, error.message)


def with_bodies(robots: list[Robot]) -> list[Robot]:
    return [robot for robot in robots if robot.body]


def require_some_body(robots: list[Robot]) -> None:
    if not with_bodies(robots):
        raise InputError(f"none of the first latents has a valid body: {robots[0].fault}")


def as_latent(values: ArrayLike) -> Floats:
    try:
        latent = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"a latent is a list of numbers: {error}.") from error
    if latent.ndim != 1 or not len(latent):
        raise InputError(f"a latent is one row of numbers; got the shape {latent.shape}.")
    if not np.isfinite(latent).all():
        raise InputError("the latent holds NaN or infinity.")
    return latent
