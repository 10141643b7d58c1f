"""Points on the surfaces of simple furniture. Each piece stands on z = 0, about the z axis."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hwbed.methods.tft_dsg.scans import Reals


class _Surface(NamedTuple):
    area: float
    at: Callable[[Reals, Reals], Reals]
    """Maps pairs of numbers from 0 to 1 to [3, n]."""


def _level(x: float, y: float, z: float) -> _Surface:
    return _Surface(x * y, lambda u, v: np.stack([(u - 0.5) * x, (v - 0.5) * y, 0 * u + z]))


def _upright(start: tuple[float, float], end: tuple[float, float], low: float, high: float) -> _Surface:
    (x, y), dx, dy = start, end[0] - start[0], end[1] - start[1]
    area = float(np.hypot(dx, dy)) * (high - low)
    return _Surface(area, lambda u, v: np.stack([x + u * dx, y + u * dy, low + v * (high - low)]))


def _turned(area: float, radius: Callable[[Reals], Reals], low: float, high: float) -> _Surface:
    def at(u: Reals, v: Reals) -> Reals:
        rim = radius(v) * np.exp(2j * np.pi * u)
        return np.stack([rim.real, rim.imag, low + v * (high - low)])

    return _Surface(area, at)


def _sides(x: float, y: float, high: float) -> list[_Surface]:
    corners = [(-x / 2, -y / 2), (x / 2, -y / 2), (x / 2, y / 2), (-x / 2, y / 2)]
    return [_upright(corners[at - 1], corners[at], 0, high) for at in range(4)]


def _legs(x: float, y: float, high: float) -> list[_Surface]:
    """A leg is a thin strip, with the area of a square post."""
    feet = [(a * x / 2, b * y / 2) for a in (-1, 1) for b in (-1, 1)]
    return [_upright((a - 0.02, b), (a + 0.02, b), 0, high)._replace(area=0.3 * high) for a, b in feet]


_PIECES = {
    "table": [_level(0.9, 0.6, 0.7), *_legs(0.8, 0.5, 0.7)],
    "chair": [
        _level(0.5, 0.5, 0.45),
        _upright((-0.25, 0.25), (0.25, 0.25), 0.45, 0.95),
        *_legs(0.45, 0.45, 0.45),
    ],
    "cabinet": [_level(0.55, 0.4, 0.9), *_sides(0.55, 0.4, 0.9)],
    "lamp": [
        _turned(0.4, lambda v: 0.03 + 0 * v, 0, 1.3),
        _level(0.24, 0.24, 1.3)._replace(area=0.1),
        _turned(0.5, lambda v: 0.28 - 0.16 * v, 0.95, 1.3),
    ],
    "bin": [_turned(0.9, lambda v: 0.2 + 0.05 * v, 0, 0.6)],
    "ball": [_turned(1.1, lambda v: 0.6 * np.sqrt(v * (1 - v)), 0, 0.6)],
}
CLASSES = tuple(_PIECES)


def _sampled(surfaces: list[_Surface], count: int, rng: np.random.Generator) -> Reals:
    areas = np.cumsum([0, *(each.area for each in surfaces)])
    counts = np.diff((count * areas / areas[-1]).round().astype(int))
    return np.hstack([each.at(*rng.random((2, n))) for each, n in zip(surfaces, counts, strict=True)]).T


def area_of(name: str) -> float:
    return sum(each.area for each in _PIECES[name])


def piece(name: str, count: int, rng: np.random.Generator) -> Reals:
    """Return one of this class, stretched by up to 20% each way and turned at random."""
    points = _sampled(_PIECES[name], count, rng) * rng.uniform(0.8, 1.2, 3)
    flat = (points[:, 0] + 1j * points[:, 1]) * np.exp(2j * np.pi * rng.random())
    return np.column_stack([flat.real, flat.imag, points[:, 2]])


def floor(side: float, count: int, rng: np.random.Generator) -> Reals:
    return _sampled([_level(side, side, 0)], count, rng)


def walls(side: float, count: int, rng: np.random.Generator) -> Reals:
    return _sampled(_sides(side, side, 2.0), count, rng)
