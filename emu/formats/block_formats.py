"""The block formats, as data.

A block is `block_size` consecutive values of the last axis: a nibble each, and one scale byte. The
quantizer tries each of a format's candidates on the block, and keeps the one with the least
squared error.

MixFP4 is from Zou, Chen, Wu and Chen, arXiv 2605.31035. 4-over-6 and IF4 follow the fouroversix
package of MIT's HAN Lab, and MXFP4's four scale rules follow torchao's modes.
"""

import re
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple

import numpy as np

from hwbed.core.errors import InputError, suggest
from hwbed.core.models.precision import block_format_bits
from hwbed.emu.formats import scale_recipes
from hwbed.emu.formats.minifloat import E1M2, E2M1, Minifloat

TYPE_BIT = 0x80
BLOCK_SIZES = (8, 16, 32, 64, 128, 256)


class Candidate(NamedTuple):
    """One way to encode a block."""

    grid: Minifloat
    target: float
    """The element that the block's largest magnitude should become."""
    type_bit: int = 0
    stretch: float = 1.0
    """A further factor on the scale."""
    in_sevenths: bool = False
    """IF4's integers: two's complement, each step worth 6/7, so that they share E2M1's scale."""


class TensorScale(NamedTuple):
    """Each is rounded on its own, so neither need be the other's float32 reciprocal."""

    multiplier: np.float32
    divisor: np.float32


@dataclass(frozen=True)
class Format:
    """A 4-bit block format: its element types, scales and order of operations. Made by `get_format`."""

    name: str
    about: str
    candidates: tuple[Candidate, ...]
    """One or two."""
    order: type[scale_recipes.Order] = scale_recipes.Order
    last_wins_ties: bool = False
    tensor_target: float = 6 * 448
    """What the tensor scale maps the tensor's largest magnitude to."""
    power_of_two_scales: bool = False
    """E8M0 block scales and no tensor scale, where the others have E4M3 and a float32."""
    block_size: int = 16
    hadamard_seed: int | None = None
    exponent_carry: int = 0
    """The rule for a power-of-two scale: this is added to the float32 bits of the block's largest magnitude,
    and the scale is a quarter of the sum's power of two."""

    def __repr__(self) -> str:
        return f"get_format({self.name!r}, block_size={self.block_size}, hadamard_seed={self.hadamard_seed})"

    @property
    def bits_per_value(self) -> float:
        """The bits of an element, with its share of the block's scale."""
        return block_format_bits(self.block_size)

    @property
    def has_integers(self) -> bool:
        """Whether a block may hold integers."""
        return any(candidate.type_bit for candidate in self.candidates)

    @property
    def in_sevenths(self) -> bool:
        """Whether its integer blocks are IF4's, of which each step is worth 6/7."""
        return any(candidate.in_sevenths for candidate in self.candidates)

    @property
    def fits_kernels(self) -> bool:
        """Whether the GEMM kernels can decode its bytes."""
        return self.block_size == 16 and not self.power_of_two_scales and not self.in_sevenths

    def scale_for(self, peak: float) -> TensorScale:
        """Return the tensor scale of a tensor whose largest magnitude is `peak`."""
        if self.power_of_two_scales or peak == 0:
            return self.scale_from(1.0)
        with np.errstate(over="ignore", divide="ignore"):
            scale = TensorScale(*self.order.tensor_scales(np.float32(peak), np.float32(self.tensor_target)))
        smallest = np.float32(self.order.smallest_multiplier)
        return scale if scale.multiplier >= smallest else TensorScale(smallest, 1 / smallest)

    def scale_from(self, stored: float | np.float32) -> TensorScale:
        """Return the tensor scale of which this format stores `stored`."""
        pair = np.float32(stored), 1 / np.float32(stored)
        return TensorScale(*(pair[::-1] if self.order.stores_divisor else pair))

    def stored(self, scale: TensorScale) -> np.float32:
        """Return the one number that this format stores for a tensor scale."""
        return scale.divisor if self.order.stores_divisor else scale.multiplier


_FLOAT = Candidate(E2M1, 6.0)
_INTEGER = Candidate(E1M2, 7.0, TYPE_BIT)
_TO_FOUR = Candidate(E2M1, 6.0, stretch=6 / 4)
_SEVENTHS = Candidate(E1M2, 6.0, TYPE_BIT, in_sevenths=True)


def _nvfp4_as(library: str, about: str, order: type[scale_recipes.Order]) -> Format:
    return Format(f"nvfp4-{library}", f"NVFP4, with the bytes of {about}", (_FLOAT,), order)


def _mxfp4(name: str, about: str, carry: int) -> Format:
    return Format(name, about, (_FLOAT,), power_of_two_scales=True, block_size=32, exponent_carry=carry)


FORMATS = {
    each.name: each
    for each in (
        Format("mixfp4", "E2M1 or E1M2, chosen for each block", (_FLOAT, _INTEGER), last_wins_ties=True),
        Format("nvfp4", "E2M1, with an E4M3 scale for each 16", (_FLOAT,)),
        Format("nvint4", "Integers, with an E4M3 scale for each 16", (_INTEGER,)),
        _mxfp4("mxfp4", "E2M1, with a power of two for each 32", 0),
        Format(
            "4over6",
            "NVFP4, with each block scaled to reach 6 or 4",
            (_FLOAT, _TO_FOUR),
            scale_recipes.FourOverSix,
            tensor_target=6 * 256,
        ),
        Format(
            "if4", "E2M1 or integers, under the same scale", (_FLOAT, _SEVENTHS), scale_recipes.FourOverSix
        ),
        _nvfp4_as("torchao", "torchao", scale_recipes.Torchao),
        _nvfp4_as("modelopt", "ModelOpt", scale_recipes.ModelOpt),
        _nvfp4_as("compressed-tensors", "compressed-tensors, given float32", scale_recipes.CompressedTensors),
        _nvfp4_as(
            "compressed-tensors-bf16",
            "compressed-tensors, given bfloat16",
            scale_recipes.CompressedTensorsBf16,
        ),
        _nvfp4_as("vllm", "vLLM's CUDA quantizer", scale_recipes.Vllm),
        _nvfp4_as("flashinfer", "FlashInfer", scale_recipes.FlashInfer),
        _nvfp4_as("flashinfer-kv", "FlashInfer's KV cache", scale_recipes.FlashInferKv),
        _nvfp4_as("transformer-engine", "TransformerEngine", scale_recipes.TransformerEngine),
        _mxfp4("mxfp4-even", "MXFP4, with the scale of the maximum rounded to two bits", 0x200000),
        _mxfp4("mxfp4-rceil", "MXFP4, with the smallest scale that clips nothing", 0x3FFFFF),
        _mxfp4("mxfp4-ceil", "MXFP4, with the maximum's exponent rounded up", 0x7FFFFF),
    )
}
"""The shipped formats, by name."""


def _plain(name: object) -> str:
    return re.sub("[-_ ]", "", str(name).lower())


_BY_PLAIN_NAME = {_plain(name): each for name, each in FORMATS.items()} | {"mxfp4floor": FORMATS["mxfp4"]}


def get_format(
    format: str | Format, *, block_size: int | None = None, hadamard_seed: int | None = None
) -> Format:
    """Return a format by name, with another block size or a random Hadamard transform if asked.

    Letter case, hyphens and underscores in the name do not matter.
    """
    found = format if isinstance(format, Format) else _BY_PLAIN_NAME.get(_plain(format))
    if found is None:
        raise InputError(f"unknown format '{format}'. {suggest(format, FORMATS)}")
    if block_size is not None:
        if block_size not in BLOCK_SIZES:
            raise InputError(f"the block size must be one of {list(BLOCK_SIZES)}; got {block_size!r}.")
        found = replace(found, block_size=int(block_size))
    if hadamard_seed is not None:
        if isinstance(hadamard_seed, bool) or not isinstance(hadamard_seed, Integral):
            raise InputError(f"the Hadamard seed must be a whole number; got {hadamard_seed!r}.")
        found = replace(found, hadamard_seed=int(hadamard_seed))
    return found
