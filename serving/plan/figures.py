"""The finalists' costs and chances, the frontier of their GPUs, and the replicas by hour."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.serving.frontier.curve import PER_GPU, PER_USER
from hwbed.serving.frontier.figure import CAPTION, frontier_figure
from hwbed.serving.plan.answer import percent
from hwbed.serving.plan.decision import RECOMMENDED
from hwbed.serving.plan.settings import Plan

_VERDICTS = {"safe": plotting.COLOURS[2], "marginal": plotting.COLOURS[4], "failing": plotting.COLOURS[1]}
_GREY = "#555555"


def charts(best: Mapping[str, Any], tables: Mapping[str, pd.DataFrame], plan: Plan) -> list[Chart]:
    caption = "Each finalist's cost, and its chance of meeting the targets. The dashed line is the goal."
    made = [Chart("finalists", caption, _finalists(tables["finalist_details"], plan))]
    if "hour_details" in tables:
        caption = "The replicas that each hour needs, under the fixed fleet's, and the traffic."
        made.append(Chart("hours", caption, _hours(tables["hour_details"], best["replicas"])))
    if "frontier" in tables:
        planned = (best[PER_USER], best[PER_GPU]) if best["role"] == RECOMMENDED else None
        figure = frontier_figure(tables["frontier"], planned)
        made.append(Chart("frontier", f"The finalists' layouts, on your lengths. {CAPTION}", figure))
    return made


def _finalists(finalists: pd.DataFrame, plan: Plan) -> Figure:
    figure, (costs, chances) = plotting.wrapped_panels(
        2, width=4.6, height=0.5 + 0.32 * len(finalists), sharey=True
    )
    for verdict, own in finalists.groupby("verdict", sort=False):
        style: dict[str, Any] = {"color": _VERDICTS[str(verdict)], "height": 0.6}
        bars = costs.barh(own.index, own["cost_per_hour"], label=str(verdict).capitalize(), **style)
        costs.bar_label(bars, own["cost_per_hour"].map(plan.money), padding=3, fontsize=8)
        bars = chances.barh(own.index, 100 * own["chance"], **style)
        chances.bar_label(bars, own["chance"].map(percent), padding=3, fontsize=8)
    chances.axvline(100 * plan.confidence, color=_GREY, linewidth=0.8, linestyle="--", zorder=0)
    names = finalists["deployment"].tolist()
    costs.set_yticks(range(len(names)), names, fontsize=8)
    costs.set(
        xlabel="Cost an hour", xlim=(0, 1.3 * finalists["cost_per_hour"].max()), ylim=(len(names) - 0.5, -0.5)
    )
    chances.set(xlabel="Chance of meeting the targets (%)", xlim=(0, 112), xticks=range(0, 101, 25))
    for axes in (costs, chances):
        axes.grid(False, axis="y")
    plotting.legend_above(figure)
    return figure


def _hours(hours: pd.DataFrame, fixed: int) -> Figure:
    figure, grid = plotting.panels(2, 1, width=8.5, height=1.7, sharex=True)
    (replicas, traffic), edges = grid.flat, [0, *hours["hours"].cumsum()]
    replicas.stairs(hours["replicas"], edges, fill=True, color=plotting.COLOURS[0], label="By the hour")
    replicas.axhline(fixed, color=_GREY, linewidth=1, linestyle="--", label="Fixed fleet")
    replicas.set(ylabel="Replicas", ylim=(0, 1.1 * fixed))
    replicas.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    traffic.stairs(hours["requests_per_s"], edges, color=_GREY, baseline=None)
    traffic.set(xlabel="Hour", ylabel="Requests a second", xlim=(0, edges[-1]))
    traffic.set_ylim(bottom=0)
    plotting.legend_above(figure)
    return figure
