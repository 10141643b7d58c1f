"""Latency targets, named as the metrics are, and how a run stands against them."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from hwbed.core.documents import inline
from hwbed.core.errors import InputError
from hwbed.core.settings import Positive
from hwbed.sim.run import LATENCIES, Run

_NAME = re.compile(rf"(mean|median|p[1-9]\d?(?:\.\d+)?)_({'|'.join(LATENCIES)})_ms")


def _named(given: Any) -> Any:
    if not isinstance(given, dict):
        raise InputError(f"expected a mapping, such as {{p99_ttft_ms: 500}}; got {inline(given)}.")
    for name in given:
        if not _NAME.fullmatch(str(name)):
            raise InputError(
                "unknown target. Join mean, median or a percentile, one of ttft, tpot, itl and e2el, and ms, "
                "as in p99_ttft_ms.",
                key=(name,),
            )
    return {name: limit for name, limit in given.items() if limit is not None}


Targets = Annotated[dict[str, Positive], BeforeValidator(_named)]


def in_words(name: str) -> str:
    statistic, latency, _ = name.split("_")
    return f"{statistic} {latency.upper()}"


def reached(run: Run, targets: Mapping[str, float]) -> dict[str, float]:
    """Return the run's value of each target's metric."""
    parts = {name: name.replace("median", "p50").split("_")[:2] for name in targets}
    percents = [float(statistic[1:]) for statistic, _ in parts.values() if statistic != "mean"]
    found = run._statistics_ms(percents)
    return {
        name: found[latency][0 if statistic == "mean" else 1 + percents.index(float(statistic[1:]))]
        for name, (statistic, latency) in parts.items()
    }


def shares(values: Mapping[str, float], targets: Mapping[str, float]) -> dict[str, float]:
    """Return each value over its target. A latency that no request has takes none of it."""
    return {name: values[name] / limit if values[name] > 0 else 0.0 for name, limit in targets.items()}


def goodput(run: Run, targets: Mapping[str, float]) -> float:
    """Return the requests a second that are within the loosest target on each of TTFT, TPOT and E2EL."""
    table = run.request_latencies()
    for latency in ("ttft", "tpot", "e2el"):
        if limits := [limit for name, limit in targets.items() if f"_{latency}_" in name]:
            table = table[table[f"{latency}_ms"].fillna(0) <= max(limits)]
    return len(table) / run.duration_s if len(table) else 0.0
