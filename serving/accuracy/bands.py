"""Error bands from held-out runs, and how often they hold."""

import numpy as np
import pandas as pd

from hwbed.core.hardware.calibration import Bands, Reach
from hwbed.serving.accuracy.scoring import METRICS, SHIPPED
from hwbed.sim.calibration.evidence import power_of_two
from hwbed.sim.results.trust import BASES, HeldOut

LEVEL = 0.9


def error(runs: pd.DataFrame, metric: str) -> "pd.Series[float]":
    return runs[f"simulated_{metric}"] / runs[f"measured_{metric}"] - 1


def miss(runs: pd.DataFrame, metric: str) -> "pd.Series[float]":
    """Return the larger of simulated and measured over the smaller, less 1: what a band must cover."""
    ratio = error(runs, metric) + 1
    return ratio.where(ratio >= 1, 1 / ratio) - 1


def usable(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the held-out runs that bands rest on, each once per basis.

    A family with a run faster than the roofline did not serve the workload that it states.
    """
    runs = runs[~runs["fitted"] & ~runs.groupby(["set", "family"])["past_roofline"].transform("any")]
    runs = runs[~runs.duplicated(["set", "number", "basis"])].copy()
    # This set's TTFT depends on a token budget and a spread of lengths that it does not record.
    runs.loc[runs["set"] == "e2e_vllm_dense", "measured_mean_ttft"] = np.nan
    return runs.assign(group=runs["set"] + runs["family"])


def _band(runs: pd.DataFrame, metric: str) -> float:
    """Give each family the same weight, so that 160 runs of one model do not drown a log of another."""
    misses = miss(runs, metric).dropna()
    weights = 1 / misses.groupby(runs["group"]).transform("size")
    return float(np.ceil(1000 * np.quantile(misses, LEVEL, weights=weights, method="inverted_cdf")) / 1000)


def held_out_bands(runs: pd.DataFrame) -> HeldOut:
    runs, bands, floor = usable(runs), {}, Bands()
    for basis in BASES:  # Knowing less never earns a narrower band.
        own = runs[runs["basis"] == basis]
        bands[basis] = floor = floor.at_least(Bands(**{metric: _band(own, metric) for metric in METRICS}))
    sizes = runs["active_parameters_b"].round(1)
    checked = Reach(
        active_parameters_b=(sizes.min(), sizes.max()),
        context_tokens=power_of_two(int(runs["context_tokens"].max())),
        decodes=power_of_two(int(runs["decodes"].max())),
        gpus=int(runs["gpus"].max()),
        features=tuple(sorted(set(" ".join(runs["features"]).split()))),
    )
    return HeldOut(bands=bands, checked=checked)


def band_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each band, with the share of held-out runs inside it.

    That share is near `LEVEL` by construction. The real test is the last column, where each family
    is judged by the band that the other families give.
    """
    stated, runs, rows = held_out_bands(runs).bands, usable(runs), []
    blind = {group: held_out_bands(runs[runs["group"] != group]).bands for group in runs["group"].unique()}
    for basis in BASES:
        own = runs[runs["basis"] == basis]
        for metric in METRICS:
            misses, band = miss(own, metric).dropna(), getattr(stated[basis], metric)
            groups = own["group"][misses.index]
            others = groups.map({group: getattr(bands[basis], metric) for group, bands in blind.items()})
            shares = (round(100 * (misses <= limit).mean(), 1) for limit in (band, others))
            rows.append((basis, metric, round(100 * band, 1), len(misses), groups.nunique(), *shares))
    columns = ["basis", "metric", "band %", "runs", "families", "inside %", "inside others' band %"]
    return pd.DataFrame(rows, columns=columns)


def winners(runs: pd.DataFrame) -> pd.DataFrame:
    """Return EB's measured and simulated gain over MB, for each pair of runs under the shipped profiles."""
    paired = runs[(runs["profile"] == SHIPPED) & (runs["setting"] != "")]
    rates = paired.set_index(["scheduler", "set", "family", "setting"])
    rates = rates[["measured_throughput", "simulated_throughput"]].set_axis(["measured", "simulated"], axis=1)
    return pd.DataFrame(rates.loc["eb"] / rates.loc["mb"] - 1).reset_index()
