"""The bands of calibrated results, from the runs that the calibrated profiles were not fitted to."""

import numpy as np
import pandas as pd

from hwbed.core.hardware.calibration import Bands
from hwbed.serving.accuracy.held_out import LEVEL
from hwbed.serving.accuracy.scoring import METRICS
from hwbed.sim.results.trust import CALIBRATED


def error(runs: pd.DataFrame, metric: str) -> "pd.Series[float]":
    return runs[f"simulated_{metric}"] / runs[f"measured_{metric}"] - 1


def as_miss(ratio: "pd.Series[float]") -> "pd.Series[float]":
    """Return the larger of simulated and measured over the smaller, less 1: what a band must cover."""
    return ratio.where(ratio >= 1, 1 / ratio) - 1


def miss(runs: pd.DataFrame, metric: str) -> "pd.Series[float]":
    return as_miss(error(runs, metric) + 1)


def _usable(runs: pd.DataFrame) -> pd.DataFrame:
    runs = runs[~runs["fitted"] & (runs["basis"] == CALIBRATED)]
    return runs.assign(group=runs["set"] + runs["family"])


def _band(runs: pd.DataFrame, metric: str) -> float:
    """Give each family the same weight, so that 160 runs of one model do not drown a log of another."""
    misses = miss(runs, metric).dropna()
    weights = 1 / misses.groupby(runs["group"]).transform("size")
    return float(np.ceil(1000 * np.quantile(misses, LEVEL, weights=weights, method="inverted_cdf")) / 1000)


def calibrated_bands_of(runs: pd.DataFrame) -> Bands:
    return Bands(**{metric: _band(_usable(runs), metric) for metric in METRICS})


def band_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each band, with the share of runs that are inside the band that the other families give."""
    runs, rows = _usable(runs), []
    for metric in METRICS:
        misses = miss(runs, metric).dropna()
        groups = runs["group"][misses.index]
        others = groups.map({group: _band(runs[runs["group"] != group], metric) for group in groups.unique()})
        inside = round(100 * (misses <= others).mean(), 1)
        rows.append((metric, round(100 * _band(runs, metric), 1), len(misses), groups.nunique(), inside))
    return pd.DataFrame(rows, columns=["metric", "band %", "runs", "families", "inside others' band %"])


def winners(runs: pd.DataFrame) -> pd.DataFrame:
    """Return EB's measured and simulated gain over MB, for each pair of runs."""
    rates = runs[runs["setting"] != ""].set_index(["scheduler", "set", "family", "setting"])
    rates = rates[["measured_throughput", "simulated_throughput"]].set_axis(["measured", "simulated"], axis=1)
    return pd.DataFrame(rates.loc["eb"] / rates.loc["mb"] - 1).reset_index()
