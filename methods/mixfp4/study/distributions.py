"""QSNR on drawn values: by distribution, and by a block's crest factor.

The crest factor is a block's largest magnitude over its RMS. The paper motivates MixFP4 with a
Gaussian model in which integers beat E2M1 below a crest factor of 2.224277. We reconstructed that
model's formulas, and they give the same figure.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import ndtr

from hwbed import emu
from hwbed.core.arrays import Floats
from hwbed.emu.formats.qsnr import energy

PAPER_CROSSOVER = 2.224277
TENSORS = 8
"""Independent tensors in a sample, each with its own tensor scale."""
_BIN_WIDTH = 0.05
_LEAST_IN_A_BIN = 30

DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, int], Floats]] = {
    "uniform": lambda rng, count: rng.uniform(-1, 1, count),
    "gaussian": lambda rng, count: rng.standard_normal(count),
    "laplace": lambda rng, count: rng.laplace(size=count),
    "student-t3": lambda rng, count: rng.standard_t(3, count),
}


def draw(distribution: str, rng: np.random.Generator, values: int) -> NDArray[np.float32]:
    """Return [TENSORS, length] values, where every block size divides the length."""
    length = -(-values // (256 * TENSORS)) * 256
    return DISTRIBUTIONS[distribution](rng, TENSORS * length).astype(np.float32).reshape(TENSORS, length)


def losses(tensors: NDArray[np.float32], format: emu.Format) -> pd.DataFrame:
    """Return a row for each tensor."""
    rows = []
    for index, tensor in enumerate(tensors):
        q = emu.quantize(tensor, format)
        lost = energy(tensor, emu.dequantize(q))
        rows.append({"tensor": index, "qsnr_db": lost.qsnr_db, "e1m2_share": q.e1m2_share, **lost._asdict()})
    return pd.DataFrame(rows)


def modelled_noise(crest: Any, block_size: int = 16) -> tuple[Any, Any]:
    """Return the noise power of integers and of E2M1, for unit Gaussian values and an exact scale.

    A uniform step of Δ adds Δ²/12, and the block's largest value is exact. E2M1's steps are uniform
    below its smallest normal number. Above it, one mantissa bit loses 1/96 of the energy.
    """
    normal_from = crest / 6
    below = 2 * ndtr(normal_from) - 1
    energy_above = 1 - below + np.sqrt(2 / np.pi) * normal_from * np.exp(-(normal_from**2) / 2)
    integers = (crest / 7) ** 2 / 12 * (1 - 1 / block_size)
    return integers, (energy_above - crest**2 / block_size) / 96 + below * (normal_from / 2) ** 2 / 12


def modelled_crossover(block_size: int = 16) -> float:
    return float(brentq(lambda crest: np.subtract(*modelled_noise(crest, block_size)), 1, 4))


def block_errors(tensor: NDArray[np.float32], block_size: int) -> pd.DataFrame:
    """Return each block's crest factor, the share of its energy that each format loses, and its type."""
    blocks = tensor.reshape(-1, block_size).astype(float)
    power = np.square(blocks).mean(axis=1)
    columns = {"crest": np.abs(blocks).max(axis=1) / np.sqrt(power)}
    for name in ("nvint4", "nvfp4", "mixfp4"):
        q = emu.quantize(tensor, emu.get_format(name, block_size=block_size))
        columns[name] = np.square(emu.dequantize(q).reshape(blocks.shape) - blocks).mean(axis=1) / power
    return pd.DataFrame(columns | {"e1m2_share": q.scales.ravel() >> 7})


def by_crest(blocks: pd.DataFrame) -> pd.DataFrame:
    """Average the blocks in narrow bins of the crest factor."""
    bins = blocks.groupby((blocks["crest"] // _BIN_WIDTH).to_numpy())
    table = bins.mean().assign(blocks=bins.size())
    return table[table["blocks"] >= _LEAST_IN_A_BIN].reset_index(drop=True)


def crossover(bins: pd.DataFrame) -> float:
    """Return the crest factor at which integers first fall behind E2M1, or NaN if they never do."""
    behind: Sequence[float] = np.log(bins["nvint4"] / bins["nvfp4"]).tolist()
    for i in range(1, len(bins)):
        if behind[i - 1] < 0 <= behind[i]:
            return float(np.interp(0, behind[i - 1 : i + 1], bins["crest"].iloc[i - 1 : i + 1]))
    return np.nan
