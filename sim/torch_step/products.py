"""The arithmetic of the operations that run on tensor cores: products, convolutions and attention."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hwbed.sim.torch_step.operators import is_channels_last

Given = Mapping[str, Any]
Fields = dict[str, Any]
"""Some of those of a `Work`."""

_OPERANDS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "_addmm_activation": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "_scaled_mm": ("self", "mat2"),
    "_int_mm": ("self", "mat2"),
}
_TILE_SIDE, _TILE_DEPTH, _ATTENTION_TILE = 64, 32, 128


def _whole(size: int, tile: int) -> int:
    return -(-size // tile) * tile


def _tiled(count: int, rows: int, columns: int, depth: int) -> Fields:
    """A product with a short side gets narrower tiles. One with few tiles is also split along its depth."""
    rows_held, columns_held = (_whole(side, _TILE_SIDE if side > 32 else 16) for side in (rows, columns))
    pieces = math.ceil(rows / _TILE_SIDE) * math.ceil(columns / _TILE_SIDE) * math.ceil(depth / 1024)
    return {
        "flops": 2.0 * count * rows * columns * depth,
        "tile_flops": 2.0 * count * rows_held * columns_held * _whole(depth, _TILE_DEPTH),
        "tiles": count * pieces,
    }


def _is_aligned(matrix: Tensor) -> bool:
    """cuBLAS's fast kernels load 16 bytes at a time, so each row must start at a multiple of that."""
    return min(matrix.shape[-2:]) == 1 or max(matrix.stride()[-2:]) * matrix.itemsize % 16 == 0


def _product(left: Tensor, right: Tensor, output: Tensor) -> Fields:
    aligned = left.itemsize > 2 or all(map(_is_aligned, (left, right, output)))
    rows, depth = left.shape[-2:]
    return _tiled(math.prod(left.shape[:-2]), rows, right.shape[-1], depth) | {
        "family": "product" if aligned else "unaligned_product",
        "dtype": str(left.dtype).removeprefix("torch."),
    }


def _attention(name: str, given: Given) -> Fields:
    query, keys, value = given["query"], given["key"].shape[-2], given["value"]
    rows, heads, backward = query.shape[-2], math.prod(query.shape[:-2]), "backward" in name

    def flops(rows: int, keys: int, width: int, value_width: int, diagonal: int) -> float:
        near = min(rows, keys)
        pairs = (
            near * (near + diagonal) // 2 + (rows - near) * keys if given.get("is_causal") else rows * keys
        )
        # The backward pass computes the scores again, and then four gradients.
        return 2.0 * heads * pairs * (3 * width + 2 * value_width if backward else width + value_width)

    widths = query.shape[-1], value.shape[-1]
    masked = given.get("attn_bias", given.get("attn_mask")) is not None
    flash = "efficient" not in name and not masked and query.itemsize == 2
    # For a few queries, FlashAttention fills a tile with the heads that share a key, and splits the keys.
    few = flash and rows < 16
    rows_held = 16 if few else _whole(rows, _ATTENTION_TILE if flash else _TILE_SIDE)
    held = rows_held, _whole(keys, _TILE_SIDE), _whole(widths[0], _TILE_DEPTH), _whole(widths[1], _TILE_DEPTH)
    return {
        "family": ("flash_attention" if flash else "efficient_attention") + ("_backward" if backward else ""),
        "flops": flops(rows, keys, *widths, 1),
        "tile_flops": flops(*held, min(_ATTENTION_TILE, rows_held)),
        "tiles": heads * math.ceil((keys if few or backward else rows) / _TILE_SIDE),
        "scratch_bytes": 4 * query.numel() if backward else 0,  # The query's gradient is summed in float32.
    }


def _convolution(given: Given, output: Tensor, passes: int, backward: bool) -> Fields:
    """Each gradient, of the input or of the weights, takes as much arithmetic as the forward pass."""
    image, weight, groups = given["input"], given["weight"], given["groups"]
    wide = image if given["transposed"] else output
    pixels, window = wide.numel() // max(wide.shape[1], 1), math.prod(weight.shape[2:])
    channels_last = is_channels_last(image) or is_channels_last(weight)
    # Tensor cores take channels eight at a time.
    fields = _tiled(passes * groups, pixels, weight.shape[0] // groups, _whole(weight.shape[1], 8) * window)
    fields["flops"] = 2.0 * passes * pixels * weight.numel()
    if groups > 1 and weight.shape[1] == 1:
        family = "depthwise_channels_last" if channels_last else "depthwise"
        fields |= {"tile_flops": 0.0, "elements": int(fields["flops"] / 2)}
    else:
        family = "grouped_convolution" if groups > 1 else "convolution" if window > 1 else "convolution_1x1"
        if not channels_last and image.itemsize == 2:  # cuDNN transposes the images, there and back.
            fields["scratch_bytes"] = 2 * (image.numel() + output.numel())
    return fields | {"family": family + ("_backward" if backward else "")}


def product_fields(name: str, given: Given, output: Any) -> Fields | None:
    """Return the arithmetic of a product, a convolution or attention, and None for any other operation."""
    if name in _OPERANDS:
        left, right = (given[key] for key in _OPERANDS[name])
        return _product(left, right, output) if left.layout == right.layout == torch.strided else None
    if name == "_grouped_mm":  # Each row of the first operand meets one group's matrix.
        left, right = given["self"], given["mat2"]
        rows = left.numel() // left.shape[-1]
        return _tiled(1, rows, right.shape[-1], left.shape[-1]) | {"family": "product"}
    if name in ("mv", "addmv", "dot", "vdot"):
        flops = 2.0 * given.get("mat", given["self"]).numel()
        return {"family": "product", "flops": flops, "tile_flops": flops}
    if name.startswith("_scaled_dot_product"):
        return _attention(name, given)
    if name in ("convolution", "_convolution"):
        return _convolution(given, output, 1, backward=False)
    if name == "convolution_backward":
        return _convolution(given, given["grad_output"], sum(given["output_mask"][:2]), backward=True)
    return None
