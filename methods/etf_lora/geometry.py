"""Measures of a [rank, width] matrix A, whose columns are a frame's vectors."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError

# A CPU's block of inner products stays in its cache. An accelerator's is large, to save launches.
_CPU_BLOCK, _DEVICE_BLOCK = 384, 8192


def welch_bound(rank: int, width: int) -> float:
    """Return the least coherence that `width` vectors in `rank` dimensions could have. Only an ETF has it."""
    require_count("rank", rank)
    require_count("width", width)
    return math.sqrt((width - rank) / (rank * (width - 1))) if width > rank else 0.0


def lower_bound(rank: int, width: int) -> float:
    """Return the larger of Welch's bound and Levenshtein's, which takes over where no ETF can exist."""
    if 2 * width <= rank * (rank + 1):
        return welch_bound(rank, width)
    return math.sqrt((3 * width - rank * (rank + 2)) / ((rank + 2) * (width - rank)))


def without_autocast(tensor: Tensor) -> torch.autocast:
    """A caller's autocast would round inner products to 16 bits."""
    return torch.autocast(tensor.device.type, enabled=False)


def inner_products(columns: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the blocks of AᵀA on and above its diagonal, with the diagonal itself zeroed."""
    size = _CPU_BLOCK if columns.is_cpu else _DEVICE_BLOCK
    parts = [slice(start, start + size) for start in range(0, columns.shape[1], size)]
    for index, left in enumerate(parts):
        for right in parts[index:]:
            block = columns[:, left].T @ columns[:, right]
            yield left, right, block.fill_diagonal_(0) if left == right else block


def _matrix(name: str, values: Any) -> Tensor:
    try:
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        message = f"{name} must be a tensor or array of numbers; got a {type(values).__name__}."
        raise InputError(message) from error
    if tensor.ndim < 2 or not tensor.numel() or tensor.is_complex():
        raise InputError(f"{name} must be a real matrix with entries; got the shape {tuple(tensor.shape)}.")
    tensor = tensor.flatten(1).to(torch.promote_types(tensor.dtype, torch.float32))
    if not (largest := tensor.abs().amax()).isfinite():
        raise InputError(f"{name} has NaN or infinite values.")
    if not largest:
        raise InputError(f"{name} is all zeros.")
    return tensor / largest  # No measure depends on scale, and squares must not underflow.


def coherence(matrix: Any) -> float:
    """Return the largest |cosine| between two columns of a tensor or array, such as a `lora_A` weight.

    A convolution's weight is flattened after its first axis. Memory does not grow as the width squared.
    """
    columns = _matrix("matrix", matrix)
    lengths = columns.norm(dim=0)
    if not lengths.all():
        raise InputError(f"column {int(lengths.argmin())} of the matrix is zero, so it has no direction.")
    with without_autocast(columns):
        peaks = [block.abs_().amax() for _, _, block in inner_products(columns / lengths)]
    return min(float(torch.stack(peaks).max()), 1.0)


def row_basis(matrix: Tensor) -> Tensor:
    """Return orthonormal rows V that span the matrix's, so that the projector Aᵀ(AAᵀ)†A is VᵀV."""
    _, values, rows = torch.linalg.svd(matrix, full_matrices=False)
    basis: Tensor = rows[values > values[0] * len(values) * torch.finfo(matrix.dtype).eps]
    return basis


def gradient_capture(gradient: Any, matrix: Any) -> float:
    """Return ‖GP‖²/‖G‖²: the share of a weight's gradient G [outputs, width] that lies in A's row space.

    A random A captures rank/width on average. Transpose the gradient of a Conv1D, as in GPT-2.
    """
    full, rows = _matrix("gradient", gradient), _matrix("matrix", matrix)
    if full.shape[1] != rows.shape[1]:
        raise InputError(
            f"the gradient has {full.shape[1]:,} columns and the matrix has {rows.shape[1]:,}. "
            "Give the gradient as [outputs, width] and the matrix as [rank, width]."
        )
    with without_autocast(full):
        return float((full @ row_basis(rows).to(full).T).square().sum() / full.square().sum())


def tightness_error(matrix: Tensor) -> float:
    """Return how far the squared singular values stray from their mean, as a share of it."""
    squares = torch.linalg.svdvals(matrix).square()
    return float((squares / squares.mean() - 1).abs().max())


def weakest_input(matrix: Tensor) -> float:
    """Return the least capture of a gradient on one input, over the mean. A unit-norm tight frame has 1."""
    captures = row_basis(matrix).square().sum(0)
    return float(captures.min() / captures.mean())
