"""Exact real equiangular tight frames (ETFs), as [rank, width] matrices with unit columns.

One can exist only if width ≤ rank(rank + 1)/2, so few LoRA layers have one.
"""

import math

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.methods.etf_lora.designs import conference, hadamard, steiner_system


def _unit(matrix: Floats) -> Floats:
    return np.asarray(matrix / np.linalg.norm(matrix, axis=0))


def naimark_complement(frame: Floats) -> Floats:
    """Return the tight frame whose rows span what this one's leave out.

    Each inner product is −rank/(width − rank) times this frame's, so an ETF gives an ETF.
    """
    basis, _ = np.linalg.qr(frame.T, mode="complete")
    return _unit(basis[:, len(frame) :].T)


def _paley(rank: int, width: int) -> Floats | None:
    if width != 2 * rank or rank % 2 == 0 or (matrix := conference(width)) is None:
        return None
    return _unit(np.linalg.eigh(matrix)[1][:, rank:].T)


def _simplices(block_size: int, points: int) -> tuple[Floats, Floats] | None:
    """Put a flat simplex on the blocks through each point. Also return the Hadamard row that it omits."""
    if points <= block_size:
        return None
    signs, incidence = hadamard((points - 1) // (block_size - 1) + 1), steiner_system(block_size, points)
    if signs is None or incidence is None:
        return None
    frame = np.zeros((len(incidence), points, len(signs)))
    for point, blocks in enumerate(incidence.T):
        frame[blocks, point] = signs[1:]
    return frame.reshape(len(incidence), -1), signs[0]


def _steiner(rank: int, width: int) -> Floats | None:
    """Fickus, Mixon and Tremain's frames, from the systems of pairs and of triples."""
    for size in (2, 3):
        points = (1 + math.isqrt(1 + 4 * rank * size * (size - 1))) // 2
        fits = points * (points - 1) == rank * size * (size - 1) and width == points + rank * size
        if fits and (parts := _simplices(size, points)):
            return _unit(parts[0])
    return None


def _tremain(rank: int, width: int) -> Floats | None:
    """Fickus, Jasper, Mixon and Peterson's frames: a triple system's, joined to one more simplex."""
    order = math.isqrt(width // 2)
    if width != order * (2 * order + 1) or 3 * rank != (order + 1) * (2 * order + 1):
        return None
    points = 2 * order - 1
    parts, signs = _simplices(3, points), hadamard(points + 1)
    if parts is None or signs is None:
        return None
    steiner, omitted = parts
    blocks, first = steiner.shape
    frame = np.zeros((rank, width))
    frame[:blocks, :first] = steiner
    frame[blocks:-1, :first] = math.sqrt(2) * np.kron(np.eye(points), omitted)
    frame[blocks:-1, first:] = math.sqrt(1 / 2) * signs[1:]
    frame[-1, first:] = math.sqrt(3 / 2) * signs[0]
    return _unit(frame)


_FAMILIES = {"Paley": _paley, "Steiner": _steiner, "Tremain": _tremain}


def exact_frame(rank: int, width: int) -> tuple[str, Floats] | None:
    """Return the name of a construction and its ETF, or None if we know of none at this size."""
    if rank >= width:
        return "orthonormal", np.eye(rank, width)
    if rank == 1:
        return "line", np.ones((1, width))
    if rank == width - 1:
        return "simplex", naimark_complement(np.ones((1, width)))
    for name, family in _FAMILIES.items():
        if (frame := family(rank, width)) is not None:
            return name, frame
        if (frame := family(width - rank, width)) is not None:
            return f"{name} complement", naimark_complement(frame)
    return None
