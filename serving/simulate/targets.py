"""Latency targets, named as the metrics are, and how a run stands against them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from hwbed.core.errors import InputError
from hwbed.core.io.documents import inline
from hwbed.core.settings import Positive
from hwbed.core.winners import is_tie
from hwbed.sim.results.run import LATENCIES, Run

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


def parts_of(name: str) -> tuple[float | None, str]:
    """Return a target's percentile, or None for a mean, and its latency."""
    statistic, latency, _ = name.replace("median", "p50").split("_")
    return None if statistic == "mean" else float(statistic[1:]), latency


def reached(run: Run, targets: Mapping[str, float]) -> dict[str, float]:
    """Return each target's metric over the requests that were served."""
    return _statistics(run, {name: parts_of(name) for name in targets})


def judged(run: Run, targets: Mapping[str, float]) -> dict[str, float]:
    """Return each target's metric over all requests. A failed request counts as infinitely late."""
    served_share = float(run.served.mean())
    lost, parts = lost_to_failures(targets, served_share), {}
    for name in targets:
        percent, latency = parts_of(name)
        if name not in lost:
            parts[name] = (percent and min(percent / served_share, 100), latency)
    return dict.fromkeys(targets, math.inf) | _statistics(run, parts)


def lost_to_failures(targets: Iterable[str], served_share: float) -> list[str]:
    """Return the targets that no speed can meet, when only this share of the requests is served."""
    return [name for name in targets if (parts_of(name)[0] or 100) > 100 * served_share + 1e-9]


def _statistics(run: Run, parts: Mapping[str, tuple[float | None, str]]) -> dict[str, float]:
    percents = [percent for percent, _ in parts.values() if percent]
    found = run._statistics_ms(percents)
    return {
        name: found[latency][1 + percents.index(percent) if percent else 0]
        for name, (percent, latency) in parts.items()
    }


def shares(values: Mapping[str, float], targets: Mapping[str, float]) -> dict[str, float]:
    """Return each value over its target. A latency that no request has (NaN) counts as 0."""
    return {name: values[name] / limit if values[name] > 0 else 0.0 for name, limit in targets.items()}


def is_close(row: Mapping[Any, Any], name: str, limit: float) -> bool:
    """Return whether a run's metric is within its error band of the limit.

    A percentile that has no band of its own takes the wider of the mean's and the p99's.
    """
    latency = parts_of(name)[1].replace("itl", "tpot")
    bands = [row.get(f"{statistic}_{latency}_band", 0) for statistic in ("mean", "p99")]
    band = row.get(name.removesuffix("ms") + "band", max(bands))
    return bool(is_tie(row[name] / limit - 1, band))


def goodput(run: Run, targets: Mapping[str, float]) -> float:
    """Return the requests a second that are within the loosest target on each of TTFT, TPOT and E2EL."""
    table = run.request_latencies()
    for latency in ("ttft", "tpot", "e2el"):
        if limits := [limit for name, limit in targets.items() if f"_{latency}_" in name]:
            table = table[table[f"{latency}_ms"].fillna(0) <= max(limits)]
    return len(table) / run.duration_s if len(table) else 0.0
