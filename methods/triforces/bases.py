"""Radial functions and real spherical harmonics of a graph's edges."""

import math

import torch
from torch import Tensor


def bessels(lengths: Tensor, cutoff: float, count: int) -> Tensor:
    """Return R_k(r) = √(2/r_c) sin(kπr/r_c)/r, as [edges, count]."""
    orders = torch.arange(1, count + 1, dtype=lengths.dtype, device=lengths.device)
    return torch.sin(lengths * (orders * math.pi / cutoff)) * (math.sqrt(2 / cutoff) / lengths)


def cosine_envelope(lengths: Tensor, reach: float) -> Tensor:
    return (1 + torch.cos((lengths * (math.pi / reach)).clamp(max=math.pi))) / 2


def harmonics(directions: Tensor, degree: int) -> Tensor:
    """Return the orthonormal Y_lm of unit vectors, in column l² + l + m, with no Condon-Shortley sign.

    They are built as polynomials in x, y and z, so their derivatives are sound at the poles.
    """
    x, y, z = directions.unbind(1)
    columns: dict[int, Tensor] = {}
    real, imaginary = x, y  # of (x + iy)^m
    for m in range(degree + 1):
        if m > 1:
            real, imaginary = real * x - imaginary * y, real * y + imaginary * x
        before: Tensor | float = 0.0
        legendre: Tensor | float = float(math.prod(range(1, 2 * m, 2)))  # P_l^m(z) / sin^m θ
        for n in range(m, degree + 1):
            if n > m:
                above = z * (legendre * ((2 * n - 1) / (n - m))) - before * ((n + m - 1) / (n - m))
                before, legendre = legendre, above
            norm = math.sqrt((2 * n + 1) / (4 * math.pi) * math.factorial(n - m) / math.factorial(n + m))
            if m:
                scaled = legendre * (norm * math.sqrt(2))
                columns[n * n + n + m], columns[n * n + n - m] = real * scaled, imaginary * scaled
            else:
                columns[n * n + n] = torch.ones_like(z) * norm * legendre
    return torch.stack([columns[index] for index in range(len(columns))], 1)


def by_degree(degree: int) -> Tensor:
    """Return the 0/1 matrix that sums harmonics' columns over m, as [(degree + 1)², degree + 1]."""
    return torch.eye(degree + 1).repeat_interleave(2 * torch.arange(degree + 1) + 1, dim=0)
