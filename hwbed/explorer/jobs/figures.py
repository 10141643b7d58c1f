"""A set-up's few main figures, each with the range that its error band gives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.study import Outcome
from hwbed.sim.results.trust import BASES

Metrics = dict[str, Any]


def mean_metrics(repeats: Sequence[Outcome]) -> Metrics:
    """Join a cell's repeats as the study's table does: means, with the widest band and the worst verdict."""
    joined = {}
    for name, first in repeats[0].result.metrics.items():
        values = [outcome.result.metrics[name] for outcome in repeats]
        if name == "basis":
            joined[name] = max(values, key=BASES.index)
        elif name == "meets_targets":
            joined[name] = all(values)
        elif name == "overloaded" or name.endswith("_band"):
            joined[name] = max(values)
        elif all(value == first for value in values):
            joined[name] = first
        else:
            known = [value for value in values if not math.isnan(value)]
            joined[name] = sum(known) / len(known) if known else math.nan
    return joined


@dataclass(frozen=True)
class Figure:
    value: float
    low: float
    high: float
    band: str
    """The column that holds its band. Empty where the traffic or a price sets the figure."""

    @classmethod
    def banded(cls, value: float, metrics: Mapping[str, Any], band: str) -> "Figure":
        factor = 1 + metrics[band] if band else 1
        return cls(value, value / factor, value * factor, band)


def checked_price(price: Any) -> float | None:
    if price is not None and (type(price) not in (int, float) or not 0 < price < 1e12):
        raise InputError("expected a number above 0.", key=("price",))
    return None if price is None else float(price)


def figures_of(metrics: Mapping[str, Any], price_per_gpu_hour: float | None) -> dict[str, Figure]:
    """A server that keeps up at the slow end of its band serves just what arrives, whatever its error."""
    if not metrics["completed"]:
        return {}
    capacity, served = metrics["saturated_request_throughput"], metrics["request_throughput"]
    keeps_up = not metrics["overloaded"] and served * (1 + metrics["throughput_band"]) < capacity
    paced = "" if keeps_up else "throughput_band"
    values = {name: (metrics[name], paced) for name in ("output_throughput", "request_throughput")}
    values["saturated_request_throughput"] = capacity, "throughput_band"
    for name in ("mean_ttft", "p99_ttft", "mean_tpot", "p99_tpot", "mean_e2el"):
        values[f"{name}_ms"] = metrics[f"{name}_ms"], f"{name}_band"
    if price_per_gpu_hour:
        hourly = price_per_gpu_hour * metrics["gpus"]
        per_million = hourly / 3600 / metrics["output_throughput"] * 1e6
        values["cost_per_hour"] = hourly, ""
        values["cost_per_million"] = per_million, paced
        if not metrics["overloaded"]:
            values["cost_per_million_at_capacity"] = per_million * served / capacity, "throughput_band"
    return {
        name: Figure.banded(value, metrics, band)
        for name, (value, band) in values.items()
        if math.isfinite(value)
    }
