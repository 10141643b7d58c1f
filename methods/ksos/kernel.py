"""Low-rank features of the Matérn-5/2 kernel."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_JITTER = 1e-8
_LANDMARKS = 256
_LANDMARKS_PER_RANK = 4
_ROWS_AT_ONCE = 8192


def matern(x: Tensor, z: Tensor, length_scale: float) -> Tensor:
    # The faster way, by a matrix product, loses half the digits of a short distance.
    t = torch.cdist(x, z, compute_mode="donot_use_mm_for_euclid_dist") * (math.sqrt(5) / length_scale)
    t = t.clamp(max=700)  # Beyond this the kernel underflows, and t² may overflow.
    return (1 + t + t * t / 3) * torch.exp(-t)


@dataclass(frozen=True)
class FeatureMap:
    """φ(x) = Λ^(−½)Uᵀk(x), for the kernel's leading eigenpairs on the landmarks, and one feature of ours.

    The added feature brings ‖φ‖² up to k(x, x) = 1. At full rank it is 0 on the training points. At low rank,
    an isolated point would otherwise have φ ≈ 0, and no band could enclose its residual.
    """

    landmarks: Tensor
    projection: Tensor
    length_scale: float

    @classmethod
    def of(cls, x: Tensor, length_scale: float, rank: int, rng: np.random.Generator) -> "FeatureMap":
        most = max(_LANDMARKS, _LANDMARKS_PER_RANK * rank)
        landmarks = x.clone() if len(x) <= most else x[rng.choice(len(x), most, replace=False).tolist()]
        values, vectors = torch.linalg.eigh(matern(landmarks, landmarks, length_scale))
        projection = vectors[:, -rank:] / (values[-rank:] + _JITTER).sqrt()
        return cls(landmarks.cpu(), projection.cpu(), length_scale)  # So a pickle loads without a GPU.

    def __call__(self, x: Tensor) -> Tensor:
        landmarks, projection = self.landmarks.to(x), self.projection.to(x)
        chunks = torch.split(x, _ROWS_AT_ONCE)
        leading = torch.cat([matern(rows, landmarks, self.length_scale) @ projection for rows in chunks])
        rest = (1 - leading.square().sum(1, keepdim=True)).clamp(min=0).sqrt()
        return torch.nn.functional.normalize(torch.cat([leading, rest], 1))
