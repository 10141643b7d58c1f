"""The tensor core's sums of `tensor_core.py`, compiled, for batches of matrices."""

from typing import Any

import ml_dtypes
import numpy as np
from numba import types
from numpy.typing import NDArray

from hwbed.core.jit import compiled
from hwbed.emu.formats.minifloat import Floats
from hwbed.emu.reference.tensor_core import TensorCore


def _binade(value: Any, smallest_normal: Any) -> Any:
    """Return 2 to a float32's stored exponent, or zero for one that does not count."""
    power = np.uint32(np.float32(value).view(np.uint32) & 0x7F800000).view(np.float32)
    return max(np.float64(power), smallest_normal) if value != 0 and power < np.inf else 0.0


def _truncated_to_float32(value: Any) -> Any:
    nearest = np.float32(value)
    overshoots = abs(nearest) > abs(value) and abs(value) < 2.0**128
    return np.uint32(np.float32(nearest).view(np.uint32) - overshoots).view(np.float32) + np.float32(0)


def _chain(a: Any, b: Any, sums: Any, smallest_normal: Any, products: Any, steps: Any, floor: Any) -> None:
    # a: [batch, row, k]; b: [batch, k, column]; sums: [batch, row, column]. Columns run in SIMD lanes.
    columns = b.shape[2]
    per_step, total = np.empty(columns), np.empty(columns)
    for batch in range(len(a)):
        for start in range(0, a.shape[2], products):
            for row in range(a.shape[1]):
                c = sums[batch, row]
                for n in range(columns):
                    total[n] = max(_binade(c[n], 2.0**-126), floor)
                for k in range(start, start + products):
                    left = _binade(a[batch, row, k], smallest_normal)
                    for n in range(columns):
                        total[n] = max(total[n], left * _binade(b[batch, k, n], smallest_normal))
                for n in range(columns):
                    per_step[n] = steps / total[n]
                    total[n] = np.trunc(c[n] * per_step[n])
                for k in range(start, start + products):
                    left = np.float64(a[batch, row, k])
                    for n in range(columns):
                        total[n] += np.trunc(left * b[batch, k, n] * per_step[n])
                for n in range(columns):
                    c[n] = _truncated_to_float32(total[n] / per_step[n])


def multiply_add(
    a: NDArray[Any], b: NDArray[Any], c: Floats, dtype: np.dtype[Any], core: TensorCore
) -> Floats:
    """Return A[batch, M, K] times B[batch, N, K] transposed, plus C."""
    batches, real = types.float32[:, :, ::1], types.float64
    kernel = compiled(_chain, (batches, batches, batches, real, types.int64, real, real), allocates=True)
    left, right, sums = (np.array(each, np.float32, order="C") for each in (a, b.swapaxes(1, 2), c))
    smallest_normal = float(ml_dtypes.finfo(dtype).smallest_normal)
    kernel(left, right, sums, smallest_normal, core.products, 2.0**core.kept_bits, 2.0**core.least_exponent)
    return sums
