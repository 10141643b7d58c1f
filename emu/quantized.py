"""A packed tensor, and what its bytes mean."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hwbed.core.errors import InputError, require_choice
from hwbed.emu.arrays import FLOAT32_MAX, Tensor, as_array, as_floats, bytes_in_place, first_fault, on_gpu
from hwbed.emu.formats.block_formats import TYPE_BIT, Format, TensorScale, get_format
from hwbed.emu.formats.minifloat import E4M3, Bytes, Floats, from_e2m2, to_e2m2
from hwbed.emu.formats.swizzle import swizzled_size, unswizzle_scales

SCALE_LAYOUTS = ("rows", "swizzled")
_E4M3_SCALES = np.tile(np.append(E4M3.magnitudes(), np.float32("nan")), 2)
_E8M0_SCALES = np.append(np.exp2(np.arange(-127, 128)), np.nan).astype(np.float32)


@dataclass(frozen=True, init=False, eq=False)
class Quantized:
    """A packed tensor. Made by `quantize`, or from another program's bytes, as uint8 or float8.

    Bytes that are on a GPU stay there, as CuPy arrays or torch tensors. All others become numpy arrays.
    """

    payload: Bytes
    """[..., K/2]. Element 2i is the low nibble of byte i."""
    scales: Bytes
    """[..., K/block_size], or flat if swizzled. In formats with integer blocks, bit 7 marks those."""
    tensor_scale: np.float32
    """A multiplier; but a divisor in the orders of libraries that store one, and 1 in MXFP4.

    If `quantize` did not wait for the GPU, it is an array of one number there.
    """
    format: Format
    name: str
    """What errors call this tensor."""
    scale_layout: str = "rows"
    """Or swizzled, in Blackwell's 128×4 tiles. All axes but the last then count as rows."""

    def __init__(
        self,
        payload: Tensor,
        scales: Tensor,
        tensor_scale: Tensor,
        format: str | Format,
        name: str = "tensor",
        *,
        scale_layout: str = "rows",
    ) -> None:
        require_choice("scale layout", scale_layout, SCALE_LAYOUTS)
        format = get_format(format)
        vars(self).update(
            payload=bytes_in_place(payload, f"{name}.payload"),
            scales=bytes_in_place(scales, f"{name}.scales"),
            tensor_scale=checked_tensor_scale(tensor_scale, format, name),
            format=format,
            name=name,
            scale_layout=scale_layout,
        )
        if not self._scales_fit():
            layout = ", and give `scale_layout` for swizzled scales" if scale_layout == "rows" else ""
            raise InputError(
                f"a payload of shape {list(self.payload.shape)} and scales of shape "
                f"{list(self.scales.shape)} do not fit: each scale covers {format.block_size // 2} bytes of "
                f"the last axis. Check the format{layout}.",
                where=name,
            )

    def _scales_fit(self) -> bool:
        if not self.payload.ndim or self.shape[-1] % self.format.block_size:
            return False
        if self.scale_layout == "rows":
            return tuple(self.scales.shape) == (*self.shape[:-1], self._scale_matrix[1])
        return math.prod(self.scales.shape) == swizzled_size(self._scale_matrix)

    @property
    def _scale_matrix(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1] // self.format.block_size

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values that the bytes stand for."""
        return (*self.payload.shape[:-1], 2 * self.payload.shape[-1])

    @property
    def row_scales(self) -> Bytes:
        """The scale bytes as a numpy array of [..., K/block_size], whatever their layout."""
        scales = as_array(self.scales, self.name)
        if self.scale_layout == "swizzled":
            scales = unswizzle_scales(scales, self._scale_matrix)
        return scales.reshape(*self.shape[:-1], self._scale_matrix[1])

    @property
    def multiplier(self) -> np.float32:
        """The tensor scale as a multiplier, whichever way the format stores it."""
        return self.format.scale_from(self._fetched_scale()).multiplier

    def _fetched_scale(self) -> np.float32:
        if not on_gpu(self.tensor_scale):
            return self.tensor_scale
        (value,) = as_array(self.tensor_scale, self.name)
        if np.isnan(value):
            raise InputError("it had NaN or Inf when it was quantized.", where=self.name)
        return np.float32(value)

    def to_host(self) -> "Quantized":
        """Return the same tensor, with numpy arrays for its bytes."""
        if not on_gpu(self.payload) and not on_gpu(self.scales):
            return self
        payload, scales = as_array(self.payload, self.name), as_array(self.scales, self.name)
        return replace(self, payload=payload, scales=scales, tensor_scale=self._fetched_scale())

    @property
    def e1m2_share(self) -> float:
        """The share of blocks that hold integers."""
        if not self.format.has_integers or not (scales := self.row_scales).size:
            return 0.0
        return int(np.count_nonzero(scales & TYPE_BIT)) / scales.size

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Quantized):
            return False
        if (self.format, self._fetched_scale()) != (other.format, other._fetched_scale()):
            return False
        ours, theirs = (as_array(q.payload, q.name) for q in (self, other))
        return np.array_equal(self.row_scales, other.row_scales) and np.array_equal(ours, theirs)


def checked_tensor_scale(given: Tensor, format: Format, name: str) -> np.float32:
    where = f"{name}.tensor_scale"
    values = as_floats(given, where).astype(np.float32).ravel()
    if values.size != 1:
        raise InputError(f"expected one number; got {values.size}.", where=where)
    value = np.float32(values[0])
    if format.power_of_two_scales and value != 1:
        raise InputError(f"{format.name} has no tensor scale, so it must be 1; got {value}.", where=where)
    if not np.finfo(np.float32).smallest_normal <= value <= FLOAT32_MAX:
        raise InputError(f"must be a positive, normal float32; got {value}.", where=where)
    return value


def trusted(q: Quantized) -> Quantized:
    """Note that the scales are valid. On a GPU they are then not fetched to be checked again."""
    vars(q)["_trusted"] = on_gpu(q.scales)
    return q


def require_valid_scales(q: Quantized) -> None:
    if vars(q).get("_trusted"):
        return
    scales = q.row_scales

    def refuse(faulty: np.typing.NDArray[np.bool], problem: str) -> None:
        if faulty.any():
            index, where = first_fault(faulty, f"{q.name}.scales")
            raise InputError(f"the scale byte 0x{scales[index]:02X} {problem}", where=where)

    refuse((scales if q.format.power_of_two_scales else scales | TYPE_BIT) == 0xFF, "is NaN.")
    if not q.format.has_integers and not q.format.power_of_two_scales:
        refuse(scales > TYPE_BIT, f"has bit 7 set, which {q.format.name} never does. Is this mixfp4 or if4?")
    trusted(q)


def nibbles_of(payload: Bytes) -> Bytes:
    return np.stack([payload & 15, payload >> 4], axis=-1).reshape(*payload.shape[:-1], 2 * payload.shape[-1])


def block_scales(scales: Bytes, format: Format) -> Floats:
    return (_E8M0_SCALES if format.power_of_two_scales else _E4M3_SCALES)[scales]


def elements(nibbles: Bytes, scales: Bytes, format: Format) -> Floats:
    """Return what nibbles stand for before scaling, given their blocks' scale bytes."""
    is_integer = (scales >= TYPE_BIT) & format.has_integers
    decoded = from_e2m2(to_e2m2(nibbles, is_integer))
    if not format.in_sevenths:
        return decoded
    signed = (nibbles ^ 8).astype(np.float32) - 8
    return np.where(is_integer, signed * np.float32(6 / 7), decoded)


def values(nibbles: Bytes, scales: Bytes, format: Format, tensor: TensorScale) -> Floats:
    """Return what nibbles stand for. A value past the range of float32 saturates."""
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = format.order.value(elements(nibbles, scales, format), block_scales(scales, format), *tensor)
    return np.asarray(np.nan_to_num(scaled))
