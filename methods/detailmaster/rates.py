"""Shares of items, with 95% intervals that allow for the items of one picture going together."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from hwbed.core import bootstrap
from hwbed.core.claims import Evidence, bootstrapped


class Rate(NamedTuple):
    value: float
    low: float
    high: float

    def text(self) -> str:
        if math.isnan(self.value):
            return "unknown"
        return f"{self.value:.0%} ({self.low:.0%} to {self.high:.0%})"


def _totals(passed: "pd.Series[bool]", images: "pd.Series[str]") -> pd.DataFrame:
    return passed.astype(float).groupby(images).agg(["sum", "count"]).query("count > 0")


def rate(passed: "pd.Series[bool]", images: "pd.Series[str]") -> Rate:
    """Return successes over scored items, with Korn and Graubard's interval for clustered samples.

    That is Clopper and Pearson's, at the number of independent items that would vary as much as these do.
    Unlike a bootstrap's, it does not shrink to a point when every item passes. Where the pictures show no
    spread, each counts as one item.
    """
    from scipy.special import betaincinv, stdtrit

    totals = _totals(passed, images)
    items, pictures = totals["count"].sum(), len(totals)
    if not items:
        return Rate(math.nan, math.nan, math.nan)
    share, size = float(totals["sum"].sum() / items), float(pictures)
    spread = ((totals["sum"] - share * totals["count"]) ** 2).sum() / items**2
    if spread > 1e-20:
        size = min(share * (1 - share) / (spread * pictures / (pictures - 1)), items)
        size *= (stdtrit(items - 1, 0.975) / stdtrit(pictures - 1, 0.975)) ** 2
    passes, fails = size * share, size * (1 - share)
    low = betaincinv(passes, fails + 1, 0.025) if passes else 0
    high = betaincinv(passes + 1, fails, 0.975) if fails else 1
    return Rate(share, round(float(low), 4), round(float(high), 4))


def gap(first: pd.DataFrame, second: pd.DataFrame) -> Evidence:
    """Return the first's share of passes less the second's. The sample size is the smaller side's pictures.

    The bootstrap draws pictures, so one that is on both sides is paired. Its percentiles are too close
    together with few pictures, so the interval is Student's, on its standard error.
    """
    from scipy.special import stdtrit

    sides = [_totals(each["passed"], each["image"]) for each in (first, second)]
    if not (pictures := min(map(len, sides))):
        return Evidence(math.nan, math.nan, math.nan, 0, "pictures")
    totals = pd.concat(sides, axis=1).sort_index().fillna(0).to_numpy(float)
    drawn = bootstrap.resamples(np.arange(len(totals))) @ totals
    gaps = bootstrap.ratio(drawn[:, 0], drawn[:, 1]) - bootstrap.ratio(drawn[:, 2], drawn[:, 3])
    margin = math.nan
    if pictures > 1:
        margin = stdtrit(pictures - 1, 0.975) * np.nanstd(gaps[1:]) * math.sqrt(pictures / (pictures - 1))
    value, low, high = np.clip(gaps[0] + np.array([0, -margin, margin]), -1, 1).tolist()
    return bootstrapped(value, low, high, pictures, "pictures")
