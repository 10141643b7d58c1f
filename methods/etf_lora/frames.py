"""Unit-norm tight frames of any size: an exact ETF if we know one, and otherwise one of low coherence.

The paper's construction is not known to us. Ours draws Gaussian columns, pushes close pairs apart, and
returns to a tight frame after each push by whitening the rows and normalising the columns.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hwbed.core.arguments import require_count
from hwbed.methods.etf_lora import geometry
from hwbed.methods.etf_lora.exact import exact_frame, naimark_complement

STEPS = 60
_TOLERANCE = 1e-11
_MOST_PASSES = 2000
_FIRST_MOVE, _MOMENTUM = 0.03, 0.9
_SAMPLED_COLUMNS = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class Frame:
    """A tight frame from `build_frame`, with its coherence and the bounds on that coherence."""

    matrix: Tensor = field(repr=False)
    """[rank, width], float64, on the CPU. Columns have length 1, and all singular values are equal."""
    construction: str
    exact: bool
    """Whether it is built as an ETF, whose coherence is the Welch bound."""
    coherence: float
    welch_bound: float
    lower_bound: float
    """No frame of this size has a lower coherence: the larger of Welch's and Levenshtein's bounds."""


def _tighter(columns: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(columns @ columns.T)
    return functional.normalize((vectors * values.rsqrt()) @ vectors.T @ columns, dim=0)


def _tight(columns: Tensor) -> Tensor | None:
    """Return a tight frame near these columns, or None if they are too degenerate to reach one."""
    rank, width = columns.shape
    identity = torch.eye(rank, dtype=columns.dtype, device=columns.device)
    for _ in range(_MOST_PASSES):
        columns = _tighter(columns)
        if (columns @ columns.T * (rank / width) - identity).abs().max() < _TOLERANCE:
            return columns
    return None


def repulsion(columns: Tensor, neighbours: int) -> Tensor:
    """Return the tangent gradient of Σ max(|cosine| − t, 0)², where a column has `neighbours` above t."""
    sample = (columns[:, :_SAMPLED_COLUMNS].T @ columns).abs_()
    threshold = float(sample.topk(neighbours + 1).values[:, -1].mean())  # The first is the column itself.
    gradient = torch.zeros_like(columns)
    for left, right, block in geometry.inner_products(columns):
        excess = functional.softshrink(block, min(threshold, 1.0))
        gradient[:, right].addmm_(columns[:, left], excess)
        if left != right:
            gradient[:, left].addmm_(columns[:, right], excess.T)
    return gradient - columns * (columns * gradient).sum(0)


def _spread(columns: Tensor, steps: int) -> Tensor:
    """Lower the coherence. Each column is pushed from its 2·rank nearest at first, and `rank` at the end.

    A column of a jammed packing touches about `rank` others.
    """
    rank, width = columns.shape
    velocity = torch.zeros_like(columns)
    with geometry.without_autocast(columns):
        for step in range(steps):
            left = 1 - step / steps
            push = repulsion(columns, min(round(rank * 2**left), width - 2))
            velocity = _MOMENTUM * velocity + push * (math.sqrt(width) / push.norm().clamp(min=1e-20))
            columns = _tighter(functional.normalize(columns - _FIRST_MOVE * left * velocity, dim=0))
    return columns


def _approximate(rank: int, width: int, rng: np.random.Generator, steps: int, device: torch.device) -> Tensor:
    if width < 2 * rank:  # The complement is smaller, tightens sooner, and has a coherence in proportion.
        smaller = _approximate(width - rank, width, rng, steps, device)
        return torch.from_numpy(naimark_complement(smaller.numpy()))
    if rank == 2 and steps:  # Evenly spaced lines are the best in a plane.
        angles = torch.from_numpy(np.arange(width) * math.pi / width)
        return torch.stack([angles.cos(), angles.sin()])
    start = None
    while start is None:
        start = _tight(torch.from_numpy(rng.standard_normal((rank, width))))
    if not steps or (end := _tight(_spread(start.float().to(device), steps).cpu().double())) is None:
        return start
    return min(end, start, key=lambda frame: geometry.coherence(frame.float().to(device)))


def build_frame(
    rank: int, width: int, *, seed: int = 0, steps: int = STEPS, device: str | torch.device = "cpu"
) -> Frame:
    """Return `width` unit vectors in `rank` dimensions that form a tight frame of low coherence.

    It is an exact ETF where we can build one: orthonormal (rank ≥ width), a line, a simplex, a Paley, Steiner
    or Tremain frame, or the Naimark complement of one. Otherwise `steps` steps on `device` lower the
    coherence of a random tight frame. Each takes about 3·rank·width² FLOPs; 0 leaves it random.
    """
    require_count("rank", rank)
    require_count("width", width)
    require_count("seed", seed, least=0)
    require_count("steps", steps, least=0)
    rank, width, device = int(rank), int(width), torch.device(device)
    if exact := exact_frame(rank, width):
        construction, matrix = exact[0], torch.from_numpy(exact[1])
    else:
        construction = "low coherence" if steps else "random tight"
        matrix = _approximate(rank, width, np.random.default_rng(seed), steps, device)
    return Frame(
        matrix=matrix,
        construction=construction,
        exact=exact is not None,
        coherence=geometry.coherence(matrix),
        welch_bound=geometry.welch_bound(rank, width),
        lower_bound=geometry.lower_bound(rank, width),
    )


def drawn(frame: Frame | None, rank: int, width: int, rng: np.random.Generator) -> Tensor:
    """Return a shuffled copy of the frame, or without one its Gaussian control."""
    return shuffled(frame.matrix, rng) if frame else torch.from_numpy(rng.standard_normal((rank, width)))


def shuffled(frame: Tensor, rng: np.random.Generator) -> Tensor:
    """Rotate a frame, and permute and flip its columns, at random. This keeps every |cosine|.

    The row space becomes random, with a mean projector of (rank/width)·I, so layers can share one frame.
    """
    rank, width = frame.shape
    rotation, triangle = np.linalg.qr(rng.standard_normal((rank, rank)))
    rotation *= np.sign(triangle.diagonal())
    columns = frame.numpy()[:, rng.permutation(width)] * rng.choice([-1.0, 1.0], width)
    return torch.from_numpy(rotation) @ torch.from_numpy(columns)
