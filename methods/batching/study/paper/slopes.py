"""The paper's measure of interference: the slope of step time against tokens, by decode share."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

SHARES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_NEAR = 0.0201


def slopes_by_share(decodes: ArrayLike, prefill_tokens: ArrayLike, seconds: ArrayLike) -> "pd.Series[float]":
    """Return microseconds per token, from the steps within two points of each share."""
    tokens = np.add(decodes, prefill_tokens)
    near = (np.abs(np.divide(decodes, tokens) - share) <= _NEAR for share in SHARES)
    slopes_us = [1e6 * np.polyfit(tokens[rows], np.asarray(seconds)[rows], 1)[0] for rows in near]
    return pd.Series(slopes_us, SHARES)


def first_dearer_share(slopes: "pd.Series[float]") -> float:
    """Return the first share at which a mixed token costs more than a pure decode, or 1 if none does."""
    return float(min(slopes.index[slopes > slopes.iloc[-1]], default=1.0))
