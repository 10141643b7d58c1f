"""GPTQ for block formats: rounds a matrix so that its outputs change least, rather than its weights.

GPTQ is from Frantar, Ashkboos, Hoefler and Alistarh, arXiv 2210.17323. With H = Σ x·xᵀ over the layer's
inputs, it lowers Σ (w − ŵ)ᵀ·H·(w − ŵ) over the rows. It rounds one column at a time, and moves the columns
still to come so as to make up for the error. With H⁻¹ = Uᵀ·U and U upper triangular, an error e in column i
adds (e / Uᵢᵢ)² to the loss, and takes e·Uᵢⱼ / Uᵢᵢ from column j.

The rest is ours:

- A block's scale and type are chosen when its turn comes, from the weights as they then are. Every choice is
  rounded through the whole block, and the one that adds least to the loss is kept. The choices are each of
  the format's candidates, with its own scale and with the scales near that.
- So that a block's columns stay together, blocks go in the order of their largest input energy, and so do
  the columns within each.
- Off its diagonal, H is multiplied by tokens / (tokens + inputs). That keeps a short text, or an expert that
  is seldom chosen, from fitting noise.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwbed.emu.arrays import as_array
from hwbed.emu.backends import load_backend
from hwbed.emu.formats import hadamard
from hwbed.emu.formats.block_formats import Candidate, Format
from hwbed.emu.formats.minifloat import E2M1, E4M3
from hwbed.emu.models.nearest import Int4
from hwbed.emu.quantized import Quantized, block_scales
from hwbed.emu.scaled import Scaled

_DAMPING = 0.01
"""The paper's: this share of the mean of H's diagonal is added to it."""
_E4M3_STEPS = (0, -1, 1, 4, 5)
"""Added to a block's own scale byte. The last two take its largest value to about 4, as 4-over-6 does."""
_POWER_OF_TWO_STEPS = (0, 1, -1)
_INT4_FACTORS = (1.0, 0.95, 0.9, 0.85, 0.8)
_FLOAT32_EXPONENT = 0x7F800000
_TINY = torch.finfo(torch.float32).tiny


def rotation(format: Format, device: torch.device) -> Tensor | None:
    """Return the matrix by which the format multiplies each block, if it has one."""
    if format.hadamard_seed is None:
        return None
    identity = np.eye(format.block_size, dtype=np.float32)
    return torch.tensor(hadamard.rotate(identity, format.hadamard_seed, load_backend("numpy")), device=device)


def rotated(x: Tensor, matrix: Tensor | None) -> Tensor:
    return x if matrix is None else (x.reshape(-1, len(matrix)) @ matrix).reshape(x.shape)


def gptq(
    weight: Tensor, hessian: Tensor, tokens: int, format: Format | Int4, peak: float, *, search: bool = True
) -> Quantized | Scaled:
    """Round [outputs, inputs] weights, on the device of `hessian`, which is Σ x·xᵀ over `tokens` inputs.

    `peak` sets a format's tensor scale. INT4's scales take the weight's type. Without `search`, each
    candidate has only the scale that rounding to nearest would give it.
    """
    device, size = hessian.device, format.block_size
    values = weight.to(device, torch.float32)
    choices: _BlockChoices | _IntegerChoices
    if isinstance(format, Format):
        mixing = rotation(format, device)
        values, hessian = rotated(values, mixing), rotated(rotated(hessian, mixing).T, mixing)
        choices = _BlockChoices(format, peak, device, search)
    else:
        choices = _IntegerChoices(size, weight.dtype, device, search)
    order = _order(hessian.diagonal(), size)
    feedback, weights = _factored(hessian[order[:, None], order], tokens)
    # From here on a column of the matrix is a row of the array. Once rounded, it holds its error instead.
    columns = values.T[order]
    elements = torch.empty_like(columns, dtype=torch.float16)
    picks, scales = [], []
    for start in range(0, len(columns), size):
        block = slice(start, start + size)
        current = torch.addmm(columns[block], feedback[:start, block].T, columns[:start], alpha=-1)
        stored, steps = choices.scales(current.abs().amax(0))  # each [choices, outputs]
        trials, errors = _tried(current, steps, choices.grids, feedback[block, block])
        losses = torch.tensordot(weights[block], errors.square(), 1) * (steps / steps[0]).square()
        pick = losses.T.contiguous().argmin(1)[None]
        for_each_column = pick.expand(size, 1, -1)
        elements[block] = trials.gather(1, for_each_column)[:, 0]
        columns[block] = errors.gather(1, for_each_column)[:, 0] * steps.gather(0, pick)
        picks.append(pick)
        scales.append(stored.gather(0, pick))
    blocks_back = order[::size].argsort()
    by_block = (torch.cat(each)[blocks_back].T for each in (picks, scales))
    return choices.packed(elements[order.argsort()].T, *by_block)


def _order(energy: Tensor, size: int) -> Tensor:
    ranked, within = energy.reshape(-1, size).sort(dim=1, descending=True, stable=True)
    blocks = ranked[:, 0].argsort(descending=True, stable=True)
    return (blocks[:, None] * size + within[blocks]).flatten()


def _factored(hessian: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Return Uᵢⱼ / Uᵢᵢ and 1 / Uᵢᵢ². `hessian` is overwritten."""
    mean = hessian.diagonal().mean().clamp(min=_TINY)
    diagonal = hessian.diagonal() / mean + _DAMPING
    hessian.mul_(tokens / (tokens + len(hessian)) / mean).diagonal().copy_(diagonal)
    # Factoring H from its last row gives H = R·Rᵀ with R upper triangular, and so U = R⁻¹.
    while True:
        lower, failed = torch.linalg.cholesky_ex(hessian.flip(0, 1))
        if not failed:
            break
        hessian.diagonal().mul_(1.1)  # Rounding errors made it indefinite.
    upper = lower.flip(0, 1)
    identity = torch.eye(len(upper), device=upper.device)
    pivots = upper.diagonal()
    return torch.linalg.solve_triangular(upper / pivots, identity, upper=True), pivots.square()


class _Grids(NamedTuple):
    """The values that an element may take, under each choice. Each is [choices, 1]."""

    finest: Tensor
    coarsest: Tensor
    """Values are half of their power of two apart, but within these two gaps."""
    lowest: Tensor
    highest: Tensor

    @staticmethod
    def of(rows: list[tuple[float, float, float, float]], device: torch.device) -> "_Grids":
        return _Grids(*torch.tensor(rows, dtype=torch.float32, device=device).T[..., None])


def _tried(block: Tensor, steps: Tensor, grids: _Grids, feedback: Tensor) -> tuple[Tensor, Tensor]:
    """Run GPTQ through a block under every choice. Return elements and errors: [column, choice, output]."""
    errors = block[:, None] / steps
    elements, flat = torch.empty_like(errors), errors.flatten(1)
    for column, (x, rounded) in enumerate(zip(errors, elements, strict=True)):
        gap = (x.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32).mul_(0.5)
        gap.clamp_(grids.finest, grids.coarsest)
        torch.div(x, gap, out=rounded).round_().mul_(gap).clamp_(grids.lowest, grids.highest)
        x.sub_(rounded)
        flat[column + 1 :].addcmul_(feedback[column, column + 1 :, None], flat[column], value=-1)
    return elements, errors


class _BlockChoices:
    """Each of a format's candidates, under each scale byte near its own."""

    def __init__(self, format: Format, peak: float, device: torch.device, search: bool) -> None:
        self._format, self._tensor = format, format.scale_for(peak)
        nearby = _POWER_OF_TWO_STEPS if format.power_of_two_scales else _E4M3_STEPS
        candidates = format.candidates[::-1] if format.last_wins_ties else format.candidates
        pairs = [(each, step) for step in (nearby if search else (0,)) for each in candidates]

        def column(values: list[Any]) -> Tensor:
            return torch.tensor(values, device=device)[:, None]

        self.grids = _Grids.of([self._grid(each) for each, _ in pairs], device)
        self._offsets = column([step for _, step in pairs])
        self._factors = column([each.stretch / each.target for each, _ in pairs])
        self._units = column([6 / 7 if each.in_sevenths else 1.0 for each, _ in pairs])
        self._type_bits = column([each.type_bit for each, _ in pairs])[:, 0]
        valid = np.arange(0xFF if format.power_of_two_scales else 0x7F, dtype=np.uint8)
        self._values = torch.tensor(block_scales(valid, format), device=device)
        self._midpoints = (self._values[:-1] + self._values[1:]) / 2
        self._least = max(int(E4M3.encode(np.array(format.order.smallest_scale))), 1)

    @staticmethod
    def _grid(candidate: Candidate) -> tuple[float, float, float, float]:
        return (0.5, 2, -6, 6) if candidate.grid == E2M1 else (1, 1, -7, 7)

    def scales(self, peaks: Tensor) -> tuple[Tensor, Tensor]:
        """Return each choice's scale byte, with no type bit, and what an element of 1 is then worth."""
        multiplier = float(self._tensor.multiplier)
        if self._format.power_of_two_scales:
            own = ((peaks.view(torch.int32).long() + self._format.exponent_carry) >> 23) - 2
        else:
            own = torch.bucketize(peaks / multiplier * self._factors, self._midpoints)
        codes = (own + self._offsets).clamp_(self._least, len(self._values) - 1)
        return codes, (self._values[codes] * self._units * multiplier).clamp_(min=_TINY)

    def packed(self, elements: Tensor, picks: Tensor, codes: Tensor) -> Quantized:
        type_bits = self._type_bits[picks]
        is_integer = type_bits.bool().repeat_interleave(self._format.block_size, 1)
        size = elements.abs()
        as_e2m1 = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4)
        nibbles = torch.where(is_integer, size, as_e2m1).to(torch.uint8) | (elements < 0).to(torch.uint8) << 3
        if self._format.in_sevenths:
            nibbles = torch.where(is_integer, (elements.to(torch.int8) & 15).to(torch.uint8), nibbles)
        payload, scales = nibbles[:, 0::2] | nibbles[:, 1::2] << 4, (codes | type_bits).to(torch.uint8)
        return Quantized(payload.cpu(), scales.cpu(), self._format.stored(self._tensor), self._format)


class _IntegerChoices:
    """INT4's scale, and smaller ones that clip the block's largest values."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device, search: bool) -> None:
        self._size, self._dtype = size, dtype
        self._factors = torch.tensor(_INT4_FACTORS if search else (1.0,), device=device)[:, None]
        self.grids = _Grids.of([(1, 1, -8, 7)], device)

    def scales(self, peaks: Tensor) -> tuple[Tensor, Tensor]:
        stored = (peaks / 7.5 * self._factors).to(self._dtype)
        stored = torch.where(stored > 0, stored, torch.finfo(self._dtype).eps)
        return stored, stored.float()

    def packed(self, elements: Tensor, picks: Tensor, scales: Tensor) -> Scaled:
        codes = as_array(elements.to(torch.int8).contiguous(), "codes")
        return Scaled(codes, as_array(scales.contiguous(), "scales"), (1, self._size), bits=4)
