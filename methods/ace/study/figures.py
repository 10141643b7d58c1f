"""The `ace` study's figures."""

from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.ace.names import METHODS

_TITLES = {
    "total_variation": "Exact total variation",
    "modes": "Modes found",
    "best_log_reward": "Best log reward",
    "log_z": "Learned log Z",
}


def _label(method: object) -> str:
    return METHODS[str(method)].removeprefix("the ")


def _style(method: object) -> dict[str, Any]:
    return plotting.line_style(list(METHODS).index(str(method)), markers=False) | {"label": _label(method)}


def curves(part: str, trace: pd.DataFrame, place: str) -> Chart:
    left_out = "best_log_reward" if "modes" in trace else None
    names = [name for name in _TITLES if name in trace and name != left_out]
    views = [*((name, "evaluations") for name in names), (names[0], "cpu_seconds")]
    figure, panels = plotting.wrapped_panels(len(views), width=3.3, height=2.5)
    for method, rows in trace.groupby("method", sort=False):
        points, style = rows[["evaluations", "cpu_seconds", *names]].groupby("evaluations"), _style(method)
        middle = points.median().reset_index()
        for axes, (name, x) in zip(panels, views, strict=True):
            axes.plot(middle[x], middle[name], **style)
            if x == "evaluations":
                least, most = points[name].min(), points[name].max()
                axes.fill_between(middle[x], least, most, color=style["color"], alpha=0.1, lw=0)
    for axes, (name, x) in zip(panels, views, strict=True):
        axes.set(title=_TITLES[name], xlabel="Reward evaluations" if x == "evaluations" else "CPU seconds")
        axes.locator_params("x", nbins=4)
        plotting.plain_ticks(axes.xaxis)
        if name in ("total_variation", "modes"):
            axes.set_ylim(0, 1.05 * trace[name].max() or 1)
            axes.locator_params("y", integer=name == "modes")
    plotting.legend_above(figure, 4)
    caption = f"Training on {place}. Lines are medians over seeds, and bands their range."
    return Chart(f"{part}_training", caption, figure)


def sharpness(runs: pd.DataFrame, table: pd.DataFrame) -> Chart:
    figure, panels = plotting.panels(1, 2, width=4, height=3)
    found, fit = panels[0]
    best_fit = table.groupby("sharpness")["log_z_bound"].max()
    for method, rows in table.groupby("method", sort=False):
        style, means = _style(method) | {"marker": "o"}, rows.set_index("sharpness")
        counts = runs[runs["method"] == method].groupby("sharpness")["modes"]
        found.plot(means["modes"], **style)
        found.fill_between(means.index, counts.min(), counts.max(), color=style["color"], alpha=0.12, lw=0)
        fit.plot(best_fit - means["log_z_bound"], **style)
    found.set(title="Modes found in training", ylim=(0, None))
    fit.set(title="The sampler's KL divergence, above the best one's", ylabel="Nats (lower is better)")
    for axes in (found, fit):
        axes.set_xlabel("Sharpness of the reward")
        plotting.log_scale(axes, "x", list(best_fit.index))
    plotting.legend_above(figure, 4)
    caption = (
        "The knapsack at each sharpness: what the best packing adds to log R. Lines are means over seeds, "
        "and bands their range."
    )
    return Chart("sharpness", caption, figure)


def grid(part: str, cells: pd.DataFrame) -> Chart:
    from matplotlib.colors import PowerNorm

    methods = dict(iter(cells.groupby("method", sort=False)))
    shown = {"target": (next(iter(methods.values())), "target")}
    shown |= {_label(method): (rows, "learned") for method, rows in methods.items()}
    figure, array = plotting.panels(-(-len(shown) // 4), min(len(shown), 4), width=2.3, height=1.9)
    scale = PowerNorm(0.5, 0, 1.5 * cells["target"].max())
    for axes in array.flat:
        axes.set_axis_off()
    for axes, (title, (rows, column)) in zip(array.flat, shown.items(), strict=False):
        image = axes.imshow(rows.pivot(index="x_2", columns="x_1", values=column), origin="lower", norm=scale)
        axes.set(title=title)
    figure.colorbar(image, ax=array, label="Probability", shrink=0.8, extend="max")
    caption = (
        "The exact distributions that one seed learned, over two coordinates. The start is at the lower left."
    )
    return Chart(f"{part}_distributions", caption, figure)


def ranked(part: str, objects: pd.DataFrame) -> Chart:
    figure, panels = plotting.wrapped_panels(objects["method"].nunique(), width=3, height=2, sharey=True)
    for axes, (method, rows) in zip(panels, objects.groupby("method", sort=False), strict=True):
        ranks = np.arange(1, len(rows) + 1)
        axes.plot(ranks, rows["learned"], ".", color=plotting.COLOURS[0], label="learned")
        axes.plot(ranks, rows["target"], color="black", linewidth=1, label="target")
        axes.set(title=_label(method), xlabel="Objects, by falling reward", ylabel="Probability")
    plotting.legend_above(figure)
    caption = f"The exact probabilities that one seed learned, for the best {len(rows):,} objects."
    return Chart(f"{part}_distributions", caption, figure)
