"""Keeps the bands from thinning where they have seen no rows. This is ours."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from hwbed.core.arrays import Floats
from hwbed.methods.ksos.bands import Bands


@dataclass(frozen=True, eq=False)
class Floor:
    """The bands' least height: 0 within two usual gaps of a landmark, and the mean band from four on."""

    landmarks: Floats
    gap: float
    height: Floats

    @classmethod
    def under(cls, bands: Bands, x: Floats) -> "Floor":
        landmarks = np.unique(bands._features.landmarks.numpy(), axis=0)
        gaps = KDTree(landmarks).query(landmarks, k=[2])[0] if len(landmarks) > 1 else np.ones(1)
        return cls(landmarks, float(np.quantile(gaps, 0.95)), bands(x).mean(0))

    def __call__(self, x: Floats) -> Floats:
        distances = KDTree(self.landmarks).query(x, k=[1])[0]
        return np.asarray(np.clip(distances / (2 * self.gap) - 1, 0, 1) * self.height)
