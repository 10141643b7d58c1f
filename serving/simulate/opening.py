"""The headline and card of a `serving` run. Each row of `means` is a point of the sweep."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from hwbed.core.display.headlines import counted, fitting, listed, qualified
from hwbed.core.display.number_text import plain_number
from hwbed.serving.simulate import targets
from hwbed.serving.simulate.settings import Serving

_NARROWLY = ", but by less than the simulator's error"
_NOTHING_SERVED = "The server could not serve any of these requests."


def _standing(row: Mapping[Any, Any], limits: Mapping[str, float]) -> str:
    """Say how one server does. The first fault found decides, so it never says two things at odds."""
    failed = row["failed"] / (row["failed"] + row["completed"])
    failing = f"fails {_percent(100 * failed)} of the requests"
    if row["overloaded"]:
        cause = "with every request sent at once" if row["all_at_once"] else "by this traffic"
        return f"is overloaded {cause}, and {failing}" if failed else f"is overloaded {cause}"
    if limits:
        standing = _against_targets(row, limits)
        return f"{standing}; it {failing}" if failed else standing
    if failed:
        return failing
    if row["closed_loop"]:
        return f"writes about {_rough(row['output_throughput'])} tokens a second for these users"
    return f"keeps up with this traffic{_NARROWLY if row['near_capacity'] else ''}"


def _against_targets(row: Mapping[Any, Any], limits: Mapping[str, float]) -> str:
    close = {name for name, limit in limits.items() if targets.is_close(row, name, limit)}
    if row["meets_targets"]:
        is_narrow = close or row["near_capacity"]
        return (
            f"is within your targets{_NARROWLY}" if is_narrow else "serves this traffic within your targets"
        )
    late = {name for name, limit in limits.items() if row[name] > limit}
    return f"misses your targets{_NARROWLY if close and late <= close and not row['failed'] else ''}"


def _percent(value: float) -> str:
    return "under 1%" if value < 1 else f"{value:,.0f}%"


def _rough(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.10g}"


def of_one(means: pd.DataFrame, settings: Serving) -> str:
    (row,) = means.to_dict("records")
    if not row["completed"]:
        return _NOTHING_SERVED
    gpus = round(row["gpus"])
    hardware = f"{gpus:,} × {settings.gpu.name}" if gpus > 1 else f"one {settings.gpu.name}"
    if settings.prefiller().gpu.name != settings.gpu.name:
        hardware = counted(gpus, "GPU")
    standing = _standing(row, settings.targets)
    return fitting(f"On {hardware}, {settings.model.name} {standing}.", f"This server {standing}.")


def _share(count: int, total: int) -> str:
    if count == total:
        return "every setting tried"
    return f"{f'{count:,}' if count else 'none'} of the {total:,} settings tried"


def of_sweep(means: pd.DataFrame, wins: Counter[Any], contests: int) -> str:
    """`wins` counts, for each scheduler, the `contests` in which it is best or tied."""
    if not means["completed"].any():
        return _NOTHING_SERVED
    total, overloaded = len(means), int(means["overloaded"].sum())
    if "meets_targets" in means:
        sentences = [f"The server is within your targets in {_share(means['meets_targets'].sum(), total)}."]
    elif wins:
        remark = f"; {overloaded:,} of {total:,} runs are overloaded" if overloaded else ""
        sentences = [qualified(each, remark) for each in _of_schedulers(wins, contests)]
    elif overloaded:
        sentences = [f"The server is overloaded in {_share(overloaded, total)}."]
    elif failing := int((means["failed"] > 0).sum()):
        return f"Requests fail in {_share(failing, total)}."
    elif not means["closed_loop"].any():
        remark = ", though narrowly in some" if means["near_capacity"].any() else ""
        sentences = [f"The server keeps up with the traffic in every setting tried{remark}."]
    else:
        rates = means.loc[means["completed"] > 0, "output_throughput"]
        sentences = [
            f"Of the {total:,} settings tried, the best writes about {_rough(rates.max())} tokens a second."
        ]
    remark = "; some requests fail" if means["failed"].any() else ""
    return fitting(*(qualified(each, remark) for each in sentences))


def _of_schedulers(wins: Counter[Any], contests: int) -> list[str]:
    always = [name for name, count in wins.items() if count == contests]
    if len(always) == len(wins):
        return ["No scheduler is clearly better than another here."]
    if not always:
        return ["No one scheduler is best in every setting."]
    if len(always) > 1:
        best = "share the lead in every setting" if contests > 1 else "share the lead"
        return [f"The schedulers {listed(always)} {best}.", f"{len(always)} of the schedulers {best}."]
    best = "is best or tied in every setting" if contests > 1 else "is the best here"
    return [f"The scheduler {always[0]} {best}.", f"One scheduler {best}."]


def card(means: pd.DataFrame) -> dict[str, str]:
    """Return figures that neither the headline nor the conclusion gives. A sweep has each one's range."""
    served = means[means["completed"] > 0]
    speeds = 1e3 / served["median_tpot_ms"].where(served["median_tpot_ms"] > 0)
    entries = {
        "GPUs": _span(served["gpus"]) if len(means) > 1 else "",
        "Output in all": _span(served["output_throughput"], " tokens/s"),
        "Typical wait for the first token": _span(served["median_ttft_ms"], " ms"),
        "Typical speed of a reply": _span(speeds, " tokens/s"),
        "Traffic as a share of capacity": _span(100 * served["load"], write=_percent),
    }
    if len(means) == 1 and means["closed_loop"].all() and "meets_targets" not in means:
        del entries["Output in all"]
    return {label: text for label, text in entries.items() if text}


def _span(values: "pd.Series[float]", unit: str = "", write: Callable[[float], str] = plain_number) -> str:
    if values.isna().all():
        return ""
    return " to ".join(dict.fromkeys(map(write, (values.min(), values.max())))) + unit
