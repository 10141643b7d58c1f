"""What the file's records hold: the header, and frames. docs/methods/antic.md specifies them."""

import json
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hwbed.core.arguments import require_count
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.antic.field import Network
from hwbed.methods.antic.snapshots import Grid, Scaling
from hwbed.methods.antic.target import Target

HEADER, BASE, RESIDUAL, ADAPTER, CONSTANT, PLAIN, END = (bytes([letter]) for letter in b"HBRACPE")
FRAME_KINDS = {BASE: "full", RESIDUAL: "low-rank", ADAPTER: "adapter", CONSTANT: "constant", PLAIN: "plain"}
WITHOUT_WEIGHTS = (CONSTANT, PLAIN)

_DTYPES: dict[str, np.dtype[np.generic]] = {"float16": np.dtype("<f2"), "float32": np.dtype("<f4")}
_SIZES = ("frequencies", "width", "layers")
_COUNT = struct.Struct("<I")
_LENGTH = struct.Struct("<Q")
_FIGURES_A_CHANNEL = 6


@dataclass(frozen=True)
class Header:
    grid: Grid
    network: Network
    rank: int
    precision: str
    target: Target
    """With one, every frame ends in corrections."""

    def pack(self) -> bytes:
        described = vars(self.grid) | {name: getattr(self.network, name) for name in _SIZES}
        described |= {"rank": self.rank, "precision": self.precision}
        if self.target:
            described |= vars(self.target)
        return json.dumps(described, separators=(",", ":")).encode()

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        try:
            given = json.loads(body)
            for size in (*given["shape"], *(given[name] for name in (*_SIZES, "rank"))):
                require_count("a size", size)
            require_choice("precision", given["precision"], _DTYPES)
            target = Target.of(given.get("tolerance"), given.get("max_error"))
            names = given["channels"]
            shape = (*given["shape"], *([len(names)] if names else []))
            grid = Grid.of(shape, names or False, given["extents"])
            target.require_channels(grid.outputs)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the header does not follow the format: {error}") from error
        network = Network(len(grid.shape), grid.outputs, *(given[name] for name in _SIZES))
        return cls(grid, network, given["rank"], given["precision"], target)

    @cached_property
    def layouts(self) -> dict[bytes, list[tuple[tuple[int, ...], np.dtype[np.generic]]]]:
        """The shape and type of each tensor in each kind of frame."""
        dtype, (frequencies, *others) = _DTYPES[self.precision], self.network.shapes()
        change = [(shape, dtype) for shape in self.network.change_shapes(self.rank)]
        base = [(frequencies, _DTYPES["float32"]), *((shape, dtype) for shape in others)]
        return {BASE: base, RESIDUAL: change, ADAPTER: change, CONSTANT: [], PLAIN: []}

    def weight_bytes(self, kind: bytes) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.layouts[kind])


@dataclass(frozen=True)
class Frame:
    kind: bytes
    times: Floats
    """Of the snapshots skipped since the last frame, and then its own."""
    scaling: Scaling
    error: Floats
    """Each channel's root mean square error, over its standard deviation."""
    max_error: Floats
    """Its largest error, over the same."""
    weights: bytes
    corrections: Sequence[bytes]
    """For each of `times`, or none in a file with no target."""

    def pack(self) -> bytes:
        scaling = self.scaling
        figures = [scaling.low, scaling.high, scaling.centre, scaling.spread, self.error, self.max_error]
        numbers = np.concatenate([self.times, *figures]).astype("<f8")
        corrections = b"".join(_LENGTH.pack(len(each)) + each for each in self.corrections)
        return _COUNT.pack(len(self.times)) + numbers.tobytes() + self.weights + corrections

    @classmethod
    def unpack(cls, kind: bytes, body: bytes, header: Header) -> Self | None:
        """Return None if it does not follow the format."""
        if kind not in FRAME_KINDS:
            return None
        count = int.from_bytes(body[: _COUNT.size], "little")
        end = _COUNT.size + 8 * (count + _FIGURES_A_CHANNEL * header.grid.outputs)
        weights_end = end + header.weight_bytes(kind)
        if not count or len(body) < weights_end:
            return None
        corrections, offset = [], weights_end
        for _ in range(count if header.target else 0):
            start = offset + _LENGTH.size
            offset = start + int.from_bytes(body[offset:start], "little")
            corrections.append(body[start:offset])
        if offset != len(body):
            return None
        numbers = np.frombuffer(body[_COUNT.size : end], "<f8").astype(np.float64)
        times, figures = numbers[:count], numbers[count:].reshape(_FIGURES_A_CHANNEL, -1)
        if not np.isfinite(numbers).all() or (times[1:] <= times[:-1]).any():
            return None
        weights = body[end:weights_end]
        return cls(kind, times, Scaling(*figures[:4]), figures[4], figures[5], weights, corrections)

    def tensors(self, header: Header, device: torch.device) -> list[Tensor]:
        tensors, offset = [], 0
        for shape, dtype in header.layouts[self.kind]:
            stored = np.frombuffer(self.weights, dtype, math.prod(shape), offset)
            tensors.append(torch.tensor(stored.astype(np.float32).reshape(shape), device=device))
            offset += stored.nbytes
        return tensors


def packed_weights(kind: bytes, tensors: Sequence[Tensor], header: Header) -> bytes:
    pairs = zip(tensors, header.layouts[kind], strict=True)
    return b"".join(tensor.cpu().numpy().astype(dtype).tobytes() for tensor, (_, dtype) in pairs)
