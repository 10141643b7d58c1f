"""A set-up's few main figures, each with the range that its error band gives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.study import Outcome
from hwbed.serving.simulate.summary import rows_and_means


def means_of(outcomes: Sequence[Outcome]) -> list[dict[Any, Any]]:
    """Return the study's means over the repeats, for each swept value or cell label, in their order."""
    labelled = [replace(each, swept={**each.swept, **each.cell.labels}) for each in outcomes]
    return rows_and_means(labelled)[1].to_dict("records")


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
    is_paced_by_server = metrics["closed_loop"] or metrics["overloaded"] or metrics["near_capacity"]
    paced = "throughput_band" if is_paced_by_server else ""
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
