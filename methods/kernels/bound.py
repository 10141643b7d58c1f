"""How far a product may be from the exact one, when its sums are in float32 and in any order.

Each of the K additions, and each of a few multiplications by a scale, may lose a whole last bit,
since tensor cores truncate. So the error is at most (K + 4)·2⁻²³·Σ|a·b|. Each may also lose 2⁻¹²⁶,
since atomics flush. Rounding to the output type adds half of that type's last bit.
"""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hwbed import emu
from hwbed.emu.arrays import FLOAT_TYPES
from hwbed.emu.reference import w4a16
from hwbed.methods.kernels.task import Task


def exact_values(operand: Any) -> NDArray[np.float64]:
    if isinstance(operand, emu.Quantized):
        return w4a16.unscaled(operand, "numpy").astype(np.float64) * operand.multiplier
    return np.asarray(operand, np.float64)


class ErrorBound:
    def __init__(self, operands: tuple[Any, ...], task: Task) -> None:
        a, b = map(exact_values, operands)
        output, operations = ml_dtypes.finfo(FLOAT_TYPES[task.output_dtype]), a.shape[1] + 4
        self.exact = a @ b.T
        summed = operations * (2.0**-23 * (np.abs(a) @ np.abs(b).T) + 2.0**-126)
        rounded = np.maximum(
            (np.abs(self.exact) + summed) * float(output.eps), float(output.smallest_subnormal)
        )
        self.allowed = summed + rounded / 2

    def exceeded_by(self, result: NDArray[Any]) -> NDArray[np.bool]:
        return np.asarray(~(np.abs(result.astype(np.float64) - self.exact) <= self.allowed))
