"""The GEMM's block sums in SIMD lanes: four rows of A at a time, against sixteen of B."""

import functools
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from hwbed.core.jit import compiled
from hwbed.emu.compiled import simd
from hwbed.emu.compiled.simd import WIDTH, full, load, store
from hwbed.emu.compiled.threads import in_parts
from hwbed.emu.reference.quantize import Operand

_ROWS = 4
_VALUES_IN_CACHE = 1 << 17
_LEAST_WORK_FOR_A_THREAD = 1 << 24


@functools.cache
def _kernel(total: str) -> Any:
    def sum_tiles(a: Any, a_scales: Any, b: Any, b_scales: Any, sums: Any) -> None:
        # a: [row tile, block, element, row]; b: [column tile, block, element, column];
        # sums: [column tile, row, column]
        blocks, size = a.shape[1], a.shape[2]
        for m in range(len(a)):
            for n in range(len(b)):
                s0 = s1 = s2 = s3 = full(0, sums.dtype)
                for k in range(blocks):
                    d0 = d1 = d2 = d3 = full(0, np.float32)
                    for i in range(size):
                        column = load(b, ((n * blocks + k) * size + i) * WIDTH)
                        d0 = d0 + column * a[m, k, i, 0]
                        d1 = d1 + column * a[m, k, i, 1]
                        d2 = d2 + column * a[m, k, i, 2]
                        d3 = d3 + column * a[m, k, i, 3]
                    scale = load(b_scales, (n * blocks + k) * WIDTH)
                    s0 = s0 + (d0.astype(np.float64) * scale * a_scales[m, k, 0]).astype(sums.dtype)
                    s1 = s1 + (d1.astype(np.float64) * scale * a_scales[m, k, 1]).astype(sums.dtype)
                    s2 = s2 + (d2.astype(np.float64) * scale * a_scales[m, k, 2]).astype(sums.dtype)
                    s3 = s3 + (d3.astype(np.float64) * scale * a_scales[m, k, 3]).astype(sums.dtype)
                for row, summed in enumerate((s0, s1, s2, s3)):
                    store(sums, ((n * len(a) + m) * _ROWS + row) * WIDTH, summed)

    operand = (types.float32[:, :, :, ::1], types.float64[:, :, ::1])
    signature = types.none(*operand, *operand, getattr(types, total)[:, :, ::1])
    return compiled(sum_tiles, signature, allocates=False, extension=simd)


def _tiled(rows: NDArray[Any], count: int) -> NDArray[Any]:
    """Return [tile, ..., row]: `count` rows to a tile, padded with zeros."""
    if spare := -len(rows) % count:
        rows = np.concatenate([rows, np.zeros((spare, *rows.shape[1:]), rows.dtype)])
    return np.ascontiguousarray(np.moveaxis(rows.reshape(len(rows) // count, count, *rows.shape[1:]), 1, -1))


def sum_blocks(a: Operand, b: Operand, total: type[np.float32 | np.int64]) -> NDArray[Any]:
    kernel, a_tiles = _kernel(total.__name__), [_tiled(part, _ROWS) for part in a]
    sums = np.empty((len(a.whole), len(b.whole)), total)

    def work(columns: slice) -> None:
        b_tiles = [_tiled(part[columns], WIDTH) for part in b]
        tiles = np.empty((len(b_tiles[0]), len(a_tiles[0]) * _ROWS, WIDTH), total)
        kernel(*a_tiles, *b_tiles, tiles)
        rows = tiles.swapaxes(0, 1).reshape(tiles.shape[1], len(tiles) * WIDTH)
        sums[:, columns] = rows[: len(sums), : columns.stop - columns.start]

    depth = max(a.whole.shape[1] * a.whole.shape[2], 1)
    columns = max(_VALUES_IN_CACHE, _LEAST_WORK_FOR_A_THREAD // max(len(sums), _ROWS)) // depth
    in_parts(len(b.whole), (columns // WIDTH + 1) * WIDTH, work, equal=True)
    return sums
