"""The shipped cases against closed forms. Each function returns an error, relative to the solution's size."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from hwbed.core.arrays import Floats
from hwbed.methods.antic.flow import KolmogorovFlow
from hwbed.methods.antic.study.binary import Orbit

_SIZE = 32
_Y, _X = np.mgrid[:_SIZE, :_SIZE] * (2 * math.pi / _SIZE)


def _after(flow: KolmogorovFlow, start: Floats, time: float) -> Floats:
    return list(flow.snapshots(start, 2, time))[1][1]


def _miss(found: Floats, exact: Floats) -> float:
    return float(np.abs(found - exact).max() / np.abs(exact).max())


def taylor_green(device: str) -> float:
    flow, start = KolmogorovFlow(_SIZE, force=0, max_step=0.05, device=device), 2 * np.sin(_X) * np.sin(_Y)
    return _miss(_after(flow, start, 1), start * math.exp(-2 * 0.01))


def advection(device: str) -> float:
    """Without viscosity, −ω runs the flow backwards, which gives a central difference."""
    flow, start = KolmogorovFlow(_SIZE, viscosity=0, force=0, device=device), np.cos(_X) + np.cos(2 * _Y)
    slope = (_after(flow, start, 1e-5) + _after(flow, -start, 1e-5)) / 2e-5
    return _miss(slope, 1.5 * np.sin(_X) * np.sin(2 * _Y))


def laminar(device: str) -> float:
    flow = KolmogorovFlow(_SIZE, viscosity=0.05, force=2, drag=0.2, max_step=0.02, device=device)
    decay = 0.05 * 4**2 + 0.2
    return _miss(_after(flow, 0 * _X, 1), 2 * 4 * np.cos(4 * _Y) * math.expm1(-decay) / decay)


def conservation(device: str) -> float:
    flow = KolmogorovFlow(_SIZE, viscosity=0, force=0, device=device)
    start, waves = flow.random_vorticity(np.random.default_rng(0), speed=1), np.fft.fftfreq(_SIZE, 1 / _SIZE)
    squares = np.maximum(waves**2 + waves[:, None] ** 2, 1)
    before, after = (np.abs(np.fft.fft2(each)) ** 2 for each in (start, _after(flow, start, 0.5)))
    return max(abs(float((after / by).sum() / (before / by).sum()) - 1) for by in (1, squares))


def waves(device: str) -> float:
    """Compare central second differences in time and in space, at points outside the orbit."""
    rng, step = np.random.default_rng(0), 1e-3
    orbit = replace(Orbit.random(rng), softening=0.0)
    points = torch.from_numpy(rng.uniform(1, 4, (20, 3)) * rng.choice([-1, 1], (20, 3))).to(device)
    shifts = step * torch.eye(3, dtype=torch.float64, device=device)[:, None]
    middle = 2 * orbit.field(points, 1)
    in_space = (orbit.field(points + shifts, 1) + orbit.field(points - shifts, 1) - middle).sum(0)
    in_time = orbit.field(points, 1 + step) + orbit.field(points, 1 - step) - middle
    return _miss(in_space.cpu().numpy(), in_time.cpu().numpy())


CHECKS: dict[str, tuple[Callable[[str], float], float]] = {
    "A Taylor-Green vortex decays as exp(−2νt)": (taylor_green, 1e-13),
    "From ω = cos x + cos 2y, advection gives ω_t = 1.5 sin x sin 2y": (advection, 1e-8),
    "From rest, the force and drag give the exact laminar flow": (laminar, 1e-9),
    "Without viscosity or force, energy and enstrophy are conserved": (conservation, 1e-9),
    "Without softening, the binary's field solves the wave equation": (waves, 1e-4),
}
"""By statement, the error and its limit."""
