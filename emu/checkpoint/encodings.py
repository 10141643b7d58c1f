"""The ways in which checkpoints store a quantized weight, told apart by their tensors' names and types.

They are those of compressed-tensors, ModelOpt, `quant_method: fp8` and gpt-oss. A tensor that looks
quantized and fits none of them is an error, since its codes are not its values.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.models.hf_config import Config
from hwbed.core.models.quantization.scheme import block_shape
from hwbed.emu.arrays import require_finite
from hwbed.emu.checkpoint.layout import DIVISOR, PAYLOAD, SCALES, WEIGHT
from hwbed.emu.checkpoint.shards import FLOATS, Stored
from hwbed.emu.checkpoint.source import Source
from hwbed.emu.codec import dequantize
from hwbed.emu.formats.block_formats import FORMATS, Format
from hwbed.emu.formats.minifloat import Floats
from hwbed.emu.quantized import Quantized, block_scales, require_valid_scales
from hwbed.emu.scaled import Scaled

_MULTIPLIER, _ZERO_POINTS = ".weight_scale_2", ".weight_zero_point"
_EIGHT_BITS = {"F8_E4M3": "fp8", "F8_E5M2": "fp8", "I8": "int8"}
_SCALE_SUFFIXES = (SCALES, ".weight_scale_inv", ".scale", "_scale_inv")
_USUAL_BLOCK = (128, 128)


@dataclass(frozen=True)
class Encoded:
    """A quantized weight in its files."""

    name: str
    """The tensor that it stands for."""
    format: Format | str
    """A block format, or a name such as fp8 or int4."""
    shape: tuple[int, ...]
    parts: tuple[Stored, ...]
    read: Callable[[], Quantized | Scaled]
    transposed: bool = False
    """Whether that tensor has its inputs before its outputs."""

    @property
    def layer(self) -> str:
        return self.name.removesuffix(WEIGHT)

    def values(self) -> Floats:
        weight = self.read()
        if isinstance(weight, Quantized):
            values: Floats = dequantize(weight)
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                values = weight.values()
            require_finite(values, f"{self.parts[0].path}, {self.name}")
        return np.ascontiguousarray(values.swapaxes(-1, -2)) if self.transposed else values


class Finder:
    """Finds the quantized weights of one checkpoint. `config` is its account of its quantization."""

    def __init__(self, source: Source, config: Config) -> None:
        self._source, self._tensors, self._config = source, source.tensors, config
        groups = config.part("config_groups")
        self._schemes = [groups.part(name).part("weights") for name in groups.written()]
        stated = [(config, "weight_block_size"), *((each, "block_structure") for each in self._schemes)]
        self._blocks = [block_shape(*each) for each in stated if each[0].get(each[1])] or [_USUAL_BLOCK]

    def all(self) -> Iterator[Encoded]:
        for name, tensor in self._tensors.items():
            layer = name.removesuffix(WEIGHT)
            if name.endswith(PAYLOAD):
                yield self._compressed(name.removesuffix(PAYLOAD), tensor)
            elif name.endswith("_blocks") and tensor.dtype == "U8":
                yield self._gpt_oss(name.removesuffix("_blocks"), tensor)
            elif name.endswith(_MULTIPLIER):
                layer = name.removesuffix(_MULTIPLIER)
                yield self.fp4(layer, FORMATS["nvfp4-modelopt"], WEIGHT, SCALES, _MULTIPLIER)
            elif tensor.dtype in _EIGHT_BITS and any(layer + end in self._tensors for end in _SCALE_SUFFIXES):
                yield self.eight_bits(name)

    def _part(self, name: str, *types: str) -> Stored:
        if name not in self._tensors:
            raise InputError(f"{name} is missing.", where=self._source.name)
        tensor = self._tensors[name]
        if types and tensor.dtype not in types:
            raise self._unknown(tensor, f"is stored as {tensor.dtype}, where {types[0]} was expected")
        return tensor

    def _unknown(self, tensor: Stored, problem: str) -> InputError:
        return InputError(f"{tensor.name} {problem}. hwbed cannot read this layout.", where=self._source.name)

    def _compressed(self, layer: str, payload: Stored) -> Encoded:
        if payload.dtype == "I32":
            return self._packed_integers(layer, payload)
        if self._part(layer + SCALES).dtype == "U8":
            return self.fp4(layer, FORMATS["mxfp4"], PAYLOAD, SCALES)
        return self.fp4(layer, FORMATS["nvfp4-compressed-tensors"], PAYLOAD, SCALES, DIVISOR)

    def fp4(self, layer: str, format: Format, *suffixes: str) -> Encoded:
        """`suffixes` name the payload, the scales and any tensor scale."""
        scale_types = ("U8", "F8_E8M0") if format.power_of_two_scales else ("F8_E4M3", "U8")
        types = ("U8", "I8"), scale_types, FLOATS
        parts = tuple(self._part(layer + end, *each) for end, each in zip(suffixes, types, strict=False))
        read = partial(_blocks, parts, format, f"{self._source.name}, {layer}{WEIGHT}")
        *rows, pairs = parts[0].shape or (0,)
        return Encoded(layer + WEIGHT, format, (*rows, 2 * pairs), parts, read)

    def _gpt_oss(self, name: str, blocks: Stored) -> Encoded:
        scales = self._part(f"{name}_scales", "U8")
        if len(scales.shape) < 2 or blocks.shape != (*scales.shape, 16):
            raise self._unknown(blocks, f"does not have 16 bytes for each of {scales.name}")
        *rows, count = scales.shape

        def read() -> Quantized:
            where = f"{self._source.name}, {name}"
            return _valid(Quantized(blocks.read().reshape(*rows, -1), scales.read(), 1, "mxfp4", where))

        return Encoded(name, FORMATS["mxfp4"], (*rows, 32 * count), (blocks, scales), read, transposed=True)

    def eight_bits(self, name: str) -> Encoded:
        codes, layer = self._part(name, *_EIGHT_BITS), name.removesuffix(WEIGHT)
        suffix = next((end for end in _SCALE_SUFFIXES if layer + end in self._tensors), SCALES)
        if codes.dtype == "I8" and self._config.text("quant_method") == "fp8":  # DeepSeek-V4's experts
            return self.fp4(layer, FORMATS["mxfp4"], WEIGHT, suffix)
        scales = self._part(layer + suffix, *FLOATS, "U8", "F8_E8M0")
        return self._scaled(name, _EIGHT_BITS[codes.dtype], codes.shape, (codes, scales), codes.read)

    def _packed_integers(self, layer: str, payload: Stored) -> Encoded:
        scales, size = self._part(layer + SCALES, *FLOATS), self._part(f"{layer}.weight_shape", "I64", "I32")
        shape = tuple(size.read().ravel().tolist())
        stated = {
            each.size("num_bits")
            for each in self._schemes
            if each.text("type", "int") == "int" and each.written()
        }
        fitting = [bits for bits in (2, 4, 8) if bits in stated and payload.shape == _in_words(shape, bits)]
        if len(fitting) != 1:
            raise self._unknown(payload, f"does not hold {list(shape)} integers of the stated 2, 4 or 8 bits")
        (bits,) = fitting

        def codes() -> NDArray[np.int8]:
            return _unpacked(payload.read(), bits, shape[-1])

        return self._scaled(layer + WEIGHT, f"int{bits}", shape, (payload, scales, size), codes, bits)

    def _scaled(
        self,
        name: str,
        kind: str,
        shape: tuple[int, ...],
        parts: tuple[Stored, ...],
        codes: Callable[[], NDArray[Any]],
        bits: int = 8,
    ) -> Encoded:
        """`parts` begin with the codes and the scales."""
        scales, layer = parts[1], name.removesuffix(WEIGHT)
        grid, block = self._grid(shape, scales)
        zeros, order = (self._tensors.get(layer + end) for end in (_ZERO_POINTS, ".weight_g_idx"))
        if zeros is None and kind.startswith("int") and self._only_asymmetric(bits):
            self._part(layer + _ZERO_POINTS)

        def read() -> Scaled:
            zero_points = None if zeros is None else self._zero_points(zeros, grid, bits)
            groups = None if order is None else self._groups(order, shape[-1], grid[-1])
            return Scaled(codes(), _as_scales(scales).reshape(grid), block, bits, zero_points, groups)

        return Encoded(name, kind, shape, (*parts, *filter(None, (zeros, order))), read)

    def _only_asymmetric(self, bits: int) -> bool:
        alike = [each for each in self._schemes if each.get("num_bits") == bits]
        return bool(alike) and all(each.get("symmetric") is False for each in alike)

    def _grid(self, shape: tuple[int, ...], scales: Stored) -> tuple[tuple[int, ...], tuple[int, int]]:
        """Return the shape that the scales should have, and the block under each."""
        misfit = self._unknown(scales, f"has the shape {list(scales.shape)}, for a weight of {list(shape)}")
        if len(shape) < 2 or not all(shape):
            raise misfit
        *stack, outputs, inputs = shape
        sides = scales.shape[len(stack) :]
        if len(sides) == 4:  # ModelOpt's blocks: [rows, 1, columns, 1]
            sides = sides[::2]
        rows, columns = (*sides, 1, 1)[:2]
        grid = (*stack, rows, columns)
        if math.prod(grid) != math.prod(scales.shape) or not all(grid):
            raise misfit
        for block in self._blocks:
            if (math.ceil(outputs / block[0]), math.ceil(inputs / block[1])) == (rows, columns):
                return grid, block
        if rows not in (1, outputs) or inputs % columns:
            raise misfit
        return grid, (outputs // rows, inputs // columns)

    def _zero_points(self, zeros: Stored, grid: tuple[int, ...], bits: int) -> NDArray[Any]:
        values = zeros.read()
        if zeros.dtype == "I32" and values.ndim == 2:  # packed along the outputs
            values = _unpacked(values.T, bits, grid[0]).T
        if values.size != math.prod(grid):
            raise self._unknown(zeros, "does not have one value for each scale")
        return values.reshape(grid)

    def _groups(self, order: Stored, inputs: int, count: int) -> NDArray[Any] | None:
        groups = order.read()
        if (groups == -1).all():  # compressed-tensors' mark for no reordering
            return None
        if groups.shape != (inputs,) or groups.dtype.kind != "i" or not np.isin(groups, range(count)).all():
            raise self._unknown(order, "does not name a group for each input")
        return groups


def _valid(q: Quantized) -> Quantized:
    require_valid_scales(q)
    return q


def _blocks(parts: tuple[Stored, ...], format: Format, where: str) -> Quantized:
    payload, scales, *rest = (part.read() for part in parts)
    return _valid(Quantized(payload, scales, rest[0] if rest else 1, format, where))


def _as_scales(scales: Stored) -> NDArray[Any]:
    if scales.dtype in FLOATS:
        return scales.read()
    return np.asarray(block_scales(scales.read().view(np.uint8), FORMATS["mxfp4"]))


def _in_words(shape: tuple[int, ...], bits: int) -> tuple[int, ...]:
    return (*shape[:-1], math.ceil(shape[-1] * bits / 32)) if shape else ()


def _unpacked(words: NDArray[Any], bits: int, length: int) -> NDArray[np.int8]:
    """Return the integers along the last axis. The first is lowest, and each is stored with an offset."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    fields = (octets[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    signed: NDArray[np.int8] = (fields - np.uint8(1 << (bits - 1))).view(np.int8)
    return signed.reshape(*words.shape[:-1], -1)[..., :length]
