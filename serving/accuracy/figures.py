"""The figures of the accuracy study."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.batching.study.crossover.gain_plots import decode_share_axis
from hwbed.serving.accuracy.public_tables import MEANS
from hwbed.sim.stacks.stack import ENGINES

_LABELS = {"throughput": "Requests per second", "mean_tpot": "Mean TPOT (ms)", "mean_ttft": "Mean TTFT (ms)"}
_RING: dict[str, Any] = {"s": 50, "facecolors": "none", "edgecolors": "black", "linewidths": 0.7, "zorder": 5}


def _points(axes: Axes, x: "pd.Series[float]", y: "pd.Series[float]", index: int, label: object) -> None:
    style = {key: plotting.line_style(index)[key] for key in ("color", "marker")}
    size = 8 if len(x) > 30 else 26
    axes.scatter(x, y, s=size, alpha=0.75, linewidths=0, label=label, zorder=3 + 1 / len(x), **style)


def predicted(runs: pd.DataFrame) -> Chart:
    metrics = [metric for metric in _LABELS if runs[f"measured_{metric}"].notna().any()]
    figure, grid = plotting.panels(2, len(metrics), width=3.5, height=2.9, sharex="col", height_ratios=(3, 2))
    for (top, bottom), metric in zip(grid.T, metrics, strict=True):
        measured, simulated = runs[f"measured_{metric}"], runs[f"simulated_{metric}"]
        for axes, values in ((top, simulated), (bottom, simulated / measured)):
            for index, (name, rows) in enumerate(runs.groupby("set", sort=False)):
                _points(axes, measured[rows.index], values[rows.index], index, name)
            if (fitted := runs["fitted"]).any():
                axes.scatter(measured[fitted], values[fitted], label="used in fitting", **_RING)
        ends = [min(measured.min(), simulated.min()) / 1.2, max(measured.max(), simulated.max()) * 1.2]
        top.plot(ends, ends, color="#555555", linewidth=0.8)
        for which in "xy":
            plotting.log_scale(top, which)
        plotting.ratio_scale(bottom, np.asarray(simulated / measured))
        top.set(title=_LABELS[metric], ylabel="Simulated")
        bottom.set(xlabel="Measured", ylabel="Simulated over measured")
    plotting.legend_above(figure, 6)
    return Chart(
        "predicted_against_measured", "Each replayed run. On the line, the simulator is exact.", figure
    )


def gains(pairs: pd.DataFrame) -> Chart:
    figure, (axes,) = plotting.wrapped_panels(1, width=5.4, height=3.6)
    for index, ((name, family), rows) in enumerate(pairs.groupby(["set", "family"], sort=False)):
        _points(axes, rows["measured"], rows["simulated"], index, f"{name}: {family}")
    axes.axline((0, 0), slope=1, color="#555555", linewidth=0.8)
    axes.set(xlabel="EB's measured throughput gain over MB", ylabel="Simulated gain")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    plotting.legend(axes, loc="upper left", fontsize=8)
    return Chart("gains", "Pairs of runs that differ only in their scheduler.", figure)


def public(runs: pd.DataFrame) -> Chart:
    runs = runs[runs["sampled"]]
    figure, grid = plotting.panels(1, len(MEANS), width=3.6, height=3.2, sharey=True)
    for axes, (metric, label) in zip(grid[0], MEANS.items(), strict=True):
        known = runs.dropna(subset=metric)
        for index, (engine, rows) in enumerate(known.groupby("engine")):
            _points(axes, 100 * rows[f"{metric}_band"], rows[metric], index, ENGINES[str(engine)])
        bands = np.geomspace(known[f"{metric}_band"].min(), known[f"{metric}_band"].max())
        axes.fill_between(100 * bands, 1 / (1 + bands), 1 + bands, color="#dddddd", linewidth=0, label="band")
        plotting.log_scale(axes, "x")
        ticks = [tick for tick in (10, 20, 50, 100, 200, 500) if bands[0] <= tick / 100 <= bands[-1]]
        axes.set_xticks(ticks, map(str, ticks))
        axes.set(title=label[0].upper() + label[1:], xlabel="The run's band (%)")
    plotting.ratio_scale(grid[0, 0], runs[list(MEANS)].stack().dropna().to_numpy())
    grid[0, 0].set_ylabel("Simulated over measured")
    plotting.legend_above(figure)
    caption = "Public runs, each with its family left out of the fit. Nine in ten should lie in the grey."
    return Chart("public_runs", caption, figure)


def slopes(table: pd.DataFrame) -> Chart:
    figure, panels = plotting.wrapped_panels(table["gpu"].nunique(), width=4.1)
    for axes, (gpu, rows) in zip(panels, table.set_index("share").groupby("gpu"), strict=True):
        for index, name in enumerate(("measured", "simulated")):
            style = plotting.line_style(index)
            axes.plot(rows[f"{name}_us"], label=name, **style)
            axes.axhline(rows[f"{name}_us"].iloc[-1], color=style["color"], linewidth=0.8, linestyle="--")
        axes.set(title=gpu, ylabel="Slope (µs per token)", ylim=(0, None))
        decode_share_axis(axes)
    plotting.legend_above(figure)
    return Chart(
        "step_grid",
        "Step time against tokens on the Qwen3-4B grid; dashes are pure decode. The profiles were fitted "
        "to this grid.",
        figure,
    )
