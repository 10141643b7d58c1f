"""The `aes` study's figures."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.ticker import PercentFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.aes.patterns import PHASES
from hwbed.methods.aes.study.arms import ARMS, FIXED
from hwbed.methods.aes.study.claims import MATTERS

_GREY = {"color": "#555555", "linewidth": 0.9}


def _arms(table: pd.DataFrame, *, markers: bool) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    for index, arm in enumerate(ARMS):
        if len(rows := table[table["arm"] == arm]):
            yield rows, plotting.line_style(index, markers=markers) | {"label": arm}


def training(curves: pd.DataFrame, yardsticks: pd.DataFrame, drifts: Sequence[str]) -> Chart:
    figure, grid = plotting.panels(len(drifts), 2, width=4.2, height=2.7, sharex=True)
    end = curves["step"].max()
    for (returns, temperature), drift in zip(grid, drifts, strict=True):
        own = curves[curves["drift"] == drift]
        for rows, style in _arms(own, markers=False):
            means = rows.groupby("step")[["return", "temperature"]].mean()
            returns.plot(means["return"], **style)
            temperature.plot(means["temperature"], **style)
        frozen = own[own["arm"] == FIXED].groupby("step")["frozen_return"].mean()
        returns.plot(frozen[frozen.index >= end / PHASES], ":", label="fixed, then frozen", **_GREY)
        played = yardsticks[yardsticks["drift"] == drift].groupby(["policy", "step"])["return"].mean()
        for policy, dashes in (("near-optimal", "-"), ("random", "--")):
            if policy in played:
                returns.plot(played[policy], dashes, label=policy, **_GREY)
        returns.set_title(f"Return, {drift}")
        temperature.set(title="Temperature", ylim=(0, None))
    for axes in grid[-1]:
        axes.set_xticks([end * phase / PHASES for phase in range(PHASES + 1)])
        axes.xaxis.set_major_formatter(PercentFormatter(end, decimals=0))
        axes.set_xlabel(f"Share of {end:,.0f} steps")
    plotting.legend_above(figure, 4)
    caption = (
        "Means over seeds, with each arm at its best value. Abrupt and mixed drift jump at the grid lines."
    )
    return Chart("training", caption, figure)


def tuning(runs: pd.DataFrame, drifts: Sequence[str]) -> Chart:
    figure, panels = plotting.wrapped_panels(len(drifts), width=max(3.5, 6 / len(drifts)))
    for axes, drift in zip(panels, drifts, strict=True):
        for rows, style in _arms(runs[runs["drift"] == drift], markers=True):
            means = rows.groupby("value", dropna=False)[["temperature", "late_area"]].mean()
            axes.plot(means["temperature"], means["late_area"], **style)
        axes.set(title=drift.capitalize(), xlabel="Mean temperature over the run", ylabel="Late area")
        if runs["temperature"].min() > 0:
            plotting.log_scale(axes, "x")
    plotting.legend_above(figure, 3)
    caption = (
        "Every value tried, as means over seeds. Where arms lie on one curve, the level of the temperature "
        "explains the return, and its timing does not."
    )
    return Chart("tuning", caption, figure)


def crossover(table: pd.DataFrame) -> Chart:
    figure, ((leads, frozen),) = plotting.panels(1, 2, width=4.2, sharex=True)
    lines = (
        (leads, "lead", "both tuned at each size"),
        (leads, "kept_lead", "both kept as tuned for the headline"),
        (frozen, "frozen_loss", None),
    )
    for index, (axes, column, label) in enumerate(lines):
        style = plotting.line_style(index)
        axes.plot(table["size"], table[column], label=label, **style)
        ends = table[f"{column}_low"], table[f"{column}_high"]
        axes.fill_between(table["size"], *ends, color=style["color"], alpha=0.15, lw=0)
    leads.axhline(MATTERS, linestyle="--", label="smallest gain that matters", **_GREY)
    leads.set(title="Tuned AES's lead over a fixed temperature", ylabel="Score")
    frozen.set(title="What a frozen policy loses")
    for axes in (leads, frozen):
        axes.axhline(0, **_GREY)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("Size of the drift")
    plotting.legend_above(figure)
    caption = (
        "Means over seeds, with 95% intervals. Where a frozen policy loses nothing, no recovery is needed."
    )
    return Chart("drift_size", caption, figure)
