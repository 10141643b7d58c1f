"""Values that show faults in 4-bit formats, and ways to look at bytes."""

import ml_dtypes
import numpy as np
import pytest

from hwbed import emu

BF16 = ml_dtypes.bfloat16
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
E4M3 = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
MAIN_FORMATS = ("mixfp4", "nvfp4", "nvint4", "mxfp4", "4over6", "if4")

each_backend = pytest.mark.parametrize("backend", ["numpy", "numba"])


def spread(seed, shape, octaves=20, block=16):
    """Values of bfloat16, which often tie, in blocks whose scales are far apart. Some are zero."""
    rng = np.random.RandomState(seed)  # Its stream is frozen.
    blocks = rng.standard_normal((np.prod(shape, dtype=int) // block, block))
    blocks *= 2.0 ** -rng.randint(0, octaves + 1, (len(blocks), 1))
    blocks *= (rng.random_sample(blocks.shape) > 0.05) & (rng.random_sample((len(blocks), 1)) > 0.02)
    return blocks.astype(BF16).astype(np.float32).reshape(shape)


def padded(*values, size=16):
    return np.array([*values, *[0] * (size - len(values))], np.float32)


def nibbles(q):
    return np.stack([q.payload & 15, q.payload >> 4], axis=-1).reshape(q.shape)


def hexes(array):
    return array.tobytes().hex(" ").upper()


def neighbours(values):
    values = np.asarray(values, np.float32)
    return np.concatenate(
        [np.nextafter(values, np.float32(0)), values, np.nextafter(values, np.float32("inf"))], -1
    )


def assert_same_bits(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    np.testing.assert_array_equal(ours.view(f"u{ours.itemsize}"), theirs.view(f"u{ours.itemsize}"))


def round_trip(x, format="mixfp4", backend="numba", **options):
    return emu.dequantize(emu.quantize(x, format, backend=backend, **options), backend=backend)
