"""The `aes` study's figures."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.aes.patterns import PHASES
from hwbed.methods.aes.study.arms import ARMS

_YARDSTICKS = {"near-optimal": "-", "do-nothing": "--", "random": ":"}


def _arms(table: pd.DataFrame, *, markers: bool) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    for index, arm in enumerate(ARMS):
        if len(rows := table[table["arm"] == arm]):
            yield rows, plotting.line_style(index, markers=markers) | {"label": arm}


def training(curves: pd.DataFrame, yardsticks: pd.DataFrame, drifts: Sequence[str]) -> Chart:
    figure, grid = plotting.panels(len(drifts), 3, width=3.3, height=2.4, sharex=True)
    end = curves["step"].max()
    start = 0.8 * end / PHASES
    for (whole, close, temperature), drift in zip(grid, drifts, strict=True):
        own = curves[curves["drift"] == drift]
        for rows, style in _arms(own, markers=False):
            means = rows.groupby("step")[["return", "temperature"]].mean()
            whole.plot(means["return"], **style)
            close.plot(means["return"][means.index > start], **style)
            temperature.plot(means["temperature"], **style)
        for policy, rows in yardsticks[yardsticks["drift"] == drift].groupby("policy", sort=False):
            played = rows.groupby("step")["return"].mean()
            style = {"color": "#555555", "linewidth": 0.9, "linestyle": _YARDSTICKS[str(policy)]}
            whole.plot(played, label=policy, **style)
            if policy == "near-optimal":
                close.plot(played[played.index > start], **style)
        whole.set_title(f"Return, {drift}")
        close.set_title("Close up, without the start")
        temperature.set(title="Temperature", ylim=(0, None))
        for axes in (whole, close, temperature):
            axes.set_xticks([end * phase / PHASES for phase in range(PHASES + 1)])
            axes.xaxis.set_major_formatter(lambda step, _: f"{step / end:.0%}")
    for axes in grid[-1]:
        axes.set_xlabel(f"Share of {end:,.0f} steps")
    plotting.legend_above(figure, 4)
    caption = (
        "Means over seeds, with each arm at its best value. Abrupt and mixed drift jump at the grid lines."
    )
    return Chart("training", caption, figure)


def tuning(runs: pd.DataFrame, drifts: Sequence[str]) -> Chart:
    figure, panels = plotting.wrapped_panels(len(drifts), width=max(3.5, 7 / len(drifts)))
    for axes, drift in zip(panels, drifts, strict=True):
        for rows, style in _arms(runs[runs["drift"] == drift], markers=True):
            means = rows.groupby("value", dropna=False)[["temperature", "area"]].mean()
            axes.plot(means["temperature"], means["area"], **style)
            axes.scatter(rows["temperature"], rows["area"], s=7, lw=0, alpha=0.45, color=style["color"])
        axes.set(title=drift.capitalize(), xlabel="Mean temperature over the run", ylabel="Area")
        if runs["temperature"].min() > 0:
            plotting.log_scale(axes, "x")
    plotting.legend_above(figure)
    caption = (
        "Every value tried: means, and a dot for each seed. Where arms lie on one curve, the level of the "
        "temperature explains the area, and its timing does not."
    )
    return Chart("tuning", caption, figure)
