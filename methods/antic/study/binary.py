"""The 3D case: the scalar field that two orbiting masses radiate. It stands in for the paper's black holes.

Each mass m on a circle z(τ) adds its retarded (Liénard-Wiechert) potential m / (R − ż·(x − z)), at the time τ
that solves t − τ = R. Waves travel at the speed 1, and the masses are 1 apart. R² = |x − z|² + ε², where the
softening ε rounds the two peaks. At ε = 0 the field solves the wave equation exactly, away from the masses.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from hwbed.core.arrays import Floats

HALF_SIDE = 8.0
"""The box reaches this far from the centre of mass. It is three wavelengths across."""
_TURN_RATE = 0.6  # The masses move at 0.2 to 0.4 of the waves' speed.
_NEWTON_STEPS = 4


@dataclass(frozen=True)
class Orbit:
    heavier: float
    """One mass. The two add up to 1."""
    axes: Floats
    """[3, 3]: a rotation, which takes the orbit's plane to z = 0."""
    softening: float = 0.4

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        return cls(rng.uniform(1 / 2, 2 / 3), Rotation.from_quat(rng.normal(size=4)).as_matrix())

    def field(self, points: Tensor, time: float) -> Tensor:
        """Take [..., 3]."""
        x, y, z = (points @ torch.from_numpy(self.axes).to(points)).unbind(-1)
        from_axis, angle = torch.hypot(x, y), torch.atan2(y, x) - _TURN_RATE * time
        total = torch.zeros_like(x)
        for mass, radius in ((self.heavier, 1 - self.heavier), (1 - self.heavier, -self.heavier)):
            mean_square = from_axis**2 + z**2 + (radius**2 + self.softening**2)
            swing, delay = radius * from_axis, mean_square.sqrt()
            for _ in range(_NEWTON_STEPS):
                phase = angle + _TURN_RATE * delay
                distance = (mean_square - 2 * swing * phase.cos()).sqrt()
                doppler = 1 - _TURN_RATE * swing * phase.sin() / distance
                delay = delay - (delay - distance) / doppler
            total += mass / (distance * doppler)
        return total

    def snapshot(self, size: int, time: float, device: str) -> Floats:
        """Return [z, y, x] on `size`³ points, a few planes at a time."""
        axis = HALF_SIDE * (2 * torch.arange(size, device=device) / size - 1)
        planes = max((2**16 if device == "cpu" else 2**24) // size**2, 1)
        slabs = (torch.cartesian_prod(heights, axis, axis) for heights in torch.split(axis, planes))
        return torch.cat([self.field(slab, time) for slab in slabs]).view(size, size, size).cpu().numpy()
