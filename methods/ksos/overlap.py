"""Notices calibration rows that were also training rows, which would void the coverage."""

import math
import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError

Hashes = NDArray[np.uint64]


def row_hashes(x: Floats, y: Floats) -> Hashes:
    return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(np.column_stack([x, y])), index=False))


def require_fresh(rows: Hashes, fitted: Hashes) -> None:
    """Discrete data repeats by chance: a new row has a twin about as often as a training row does."""
    seen, chance = int(np.isin(rows, fitted).sum()), float(pd.Series(fitted).duplicated(keep=False).mean())
    spread = math.sqrt(2 * len(rows) * (1 + len(rows) / len(fitted)) * chance * (1 - chance))
    beyond_chance = seen > chance * len(rows) + 4 * spread + 2
    if np.array_equal(rows, fitted) or (beyond_chance and seen == len(rows)):
        raise InputError("these are rows that `fit` was given. Coverage needs other rows.")
    if beyond_chance:
        warnings.warn(
            f"{seen:,} of these {len(rows):,} rows were also given to `fit`, so the intervals may cover too "
            "little. Calibrate on other rows.",
            stacklevel=3,
        )
