"""An NVFP4 decoder in Python. A function that calls Triton or a torch extension is described the same way."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


def dequantize(payload: NDArray[np.uint8], scales: NDArray[np.uint8], scale: float) -> NDArray[np.float32]:
    nibbles = np.dstack([payload & 15, payload >> 4]).reshape(*scales.shape, 16)
    elements = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    block_scales = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return (elements * block_scales[..., None] * np.float32(scale)).reshape(len(scales), -1)
