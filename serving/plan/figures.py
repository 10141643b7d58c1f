"""Cost against latency, and the finalists across their error bands."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.serving.simulate.targets import in_words

_STRAIN = "Worst metric over its target"
_VERDICTS = {"safe": plotting.COLOURS[2], "marginal": plotting.COLOURS[4], "failing": plotting.COLOURS[1]}
_HIGHEST_SHOWN = 20


def charts(candidates: pd.DataFrame, finalists: pd.DataFrame, targets: Mapping[str, float]) -> list[Chart]:
    served, finalists = (table[np.isfinite(table["strain"])] for table in (candidates, finalists))
    if served.empty:
        return []
    return [
        Chart(
            "frontier",
            "The candidates simulated, less those far over a target. Filled ones meet every target. The line "
            "is the best found for the money, and the ring marks the answer.",
            _frontier(served, finalists.iloc[0], targets),
        ),
        Chart(
            "finalists",
            "Each finalist, with step times from the fast end of its band to the slow.",
            _bands(finalists),
        ),
    ]


def _panel(axes: Axes, rows: pd.DataFrame, column: str, limit: float, best: pd.Series) -> None:
    gpus = sorted(rows["gpu"].unique())
    rows = rows[rows[column] > 0]
    for (gpu, meets), own in rows.groupby(["gpu", "meets_targets"]):
        style = plotting.line_style(gpus.index(gpu))
        style.update(linestyle="", markersize=3.5, markeredgewidth=0.5)
        if not meets:
            style.update(markerfacecolor="none", alpha=0.6)
        axes.plot(own["cost_per_hour"], own[column], label=gpu, **style)
    frontier = rows.groupby("cost_per_hour")[column].min().cummin()
    axes.step(frontier.index, frontier, where="post", color="black", linewidth=1)
    axes.plot(best["cost_per_hour"], best[column], "o", markersize=10, markerfacecolor="none", color="black")
    axes.axhline(limit, color="#555555", linewidth=0.8, linestyle="--", label="Target")
    axes.set_xlabel("Cost per hour")
    plotting.log_scale(axes, "y")


def _frontier(rows: pd.DataFrame, best: pd.Series, targets: Mapping[str, float]) -> Figure:
    limits = {"strain": 1.0, **targets} if len(targets) > 1 else dict(targets)
    figure, panels = plotting.wrapped_panels(len(limits), width=3.6, height=3.2, sharex=True)
    rows = rows[rows["strain"] <= _HIGHEST_SHOWN * max(best["strain"], 1)]
    for axes, (column, limit) in zip(panels, limits.items(), strict=True):
        _panel(axes, rows, column, limit, best)
        axes.set_ylabel(_STRAIN if column == "strain" else f"{in_words(column)} (ms)")
    plotting.legend_above(figure, 6)
    return figure


def _bands(finalists: pd.DataFrame) -> Figure:
    figure, (axes,) = plotting.wrapped_panels(1, width=9, height=0.6 + 0.3 * len(finalists))
    for place, row in enumerate(finalists.to_dict("records")):
        strains = np.maximum([row["strain_if_fast"], row["strain"], row["strain_if_slow"]], 1e-3)
        colour = _VERDICTS[row["verdict"]]
        axes.plot(strains, [place] * 3, "o-", markevery=[1], color=colour, label=row["verdict"].capitalize())
    names = [f"{row['deployment']}: {row['cost_per_hour']:,.2f}/h" for row in finalists.to_dict("records")]
    axes.axvline(1, color="#555555", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(xlabel=_STRAIN, ylim=(len(names) - 0.5, -0.5))
    plotting.log_scale(axes, "x")
    plotting.legend_above(figure)
    return figure
