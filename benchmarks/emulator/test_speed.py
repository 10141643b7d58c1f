"""The emulator beside torchao, a memory copy and a float32 matmul. `conftest.py` takes the ratios.

Every job is timed once in each of several passes, so that a machine whose speed drifts slows both
sides of a ratio alike.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numba
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

from hwbed import emu

SIDE = 4096
GEMM_ROWS = 1024
PASSES = 9


def torchao_nvfp4(x):
    return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))


@numba.njit(nogil=True)
def busy(shares):
    """Vector arithmetic in the nearest cache: what a second core is worth on this machine just now."""
    x = np.ones(2048, np.float32)
    for _ in range(shares * 60_000):
        for i in range(len(x)):
            x[i] = x[i] * np.float32(0.5) + np.float32(1)
    return x[0]


@functools.cache
def jobs():
    """Return each job's threads, rounds and function. All quantizers find the tensor's maximum too."""
    x = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    tensor, copy, bf16 = torch.from_numpy(x), x.copy(), x.astype(ml_dtypes.bfloat16)
    q, rows = emu.quantize(x), emu.quantize(x[:GEMM_ROWS])
    compiled = functools.cache(lambda: torch.compile(torchao_nvfp4))
    pool = ThreadPoolExecutor(2)
    return {
        "torchao eager": (1, 2, lambda: torchao_nvfp4(tensor)),
        "mixfp4": (1, 40, lambda: emu.quantize(x)),
        "mixfp4, two threads": (2, 40, lambda: emu.quantize(x)),
        "control": (1, 10, lambda: list(pool.map(busy, [2]))),
        "control, two threads": (2, 10, lambda: list(pool.map(busy, [1, 1]))),
        "torchao compiled": (1, 3, lambda: compiled()(tensor)),
        "memory copy": (1, 20, lambda: np.copyto(copy, x)),
        "mixfp4 from bfloat16": (1, 20, lambda: emu.quantize(bf16)),
        "nvfp4 in torchao's order": (1, 20, lambda: emu.quantize(x, "nvfp4-torchao")),
        "dequantize": (1, 10, lambda: emu.dequantize(q)),
        "float32 matmul": (1, 1, lambda: tensor[:GEMM_ROWS] @ tensor.T),
        "ordered GEMM": (1, 1, lambda: emu.matmul(rows, q)),
        "exact GEMM": (1, 1, lambda: emu.matmul(rows, q, accumulate="exact")),
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch.compile's own
@pytest.mark.parametrize("job", jobs())
@pytest.mark.parametrize("turn", range(PASSES))
def test_speed(benchmark, job, turn):
    threads, rounds, function = jobs()[job]
    if threads > numba.config.NUMBA_NUM_THREADS:
        pytest.skip("this needs two cores")
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)
    benchmark.pedantic(function, rounds=rounds, warmup_rounds=int(turn == 0 or rounds > 1))


def test_the_rivals_do_the_same_work():
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    scales, payload = torchao_nvfp4(x)
    ours = emu.quantize(x, "nvfp4-torchao")
    assert emu.Quantized(payload, scales, ours.tensor_scale, ours.format) == ours
