"""The `antic` study's figures."""

import numpy as np
import pandas as pd
from matplotlib import colormaps

from hwbed.core.display import plotting
from hwbed.core.study import Chart

_RIVALS = {
    "SZ3": "#000000",
    "ZFP": "#999999",
    "SZ3 in blocks": "#5e3c99",
    "ZFP in blocks": "#b2abd2",
}
_SHADES = 31  # Few shades and square pixels keep the file small.
_SELECTIONS = {"all": "-", "enstrophy": "-.", "uniform": "--", "surge": ":"}
_MEASURES = {"relative_l2": "Mean relative L2 error (%)", "max_error": "Largest error (% of the peak)"}


def rate_distortion(arms: pd.DataFrame, curves: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 2, width=4.3, height=3.7)
    for axes, (measure, title) in zip(grid[0], _MEASURES.items(), strict=True):
        for (codec, selector), rows in curves[curves[measure] > 0].groupby(["codec", "selector"], sort=False):
            label = codec if selector == "all" else f"{codec}, {selector}"
            style = {"color": _RIVALS[str(codec)], "linestyle": _SELECTIONS[str(selector)], "marker": "."}
            axes.plot(rows["ratio"], 100 * rows[measure], label=label, linewidth=1.1, **style)
        for index, row in enumerate(arms.to_dict("records")):
            mark = plotting.line_style(index) | {"linestyle": "", "markersize": 7}
            axes.plot(row["ratio"], 100 * row[measure], label=f"ANTIC: {row['arm']}", **mark)
        axes.set(xlabel="Compression ratio", ylabel=title)
        plotting.log_scale(axes, "x")
        plotting.log_scale(axes, "y")
    plotting.legend_above(figure, 3)
    caption = "Lower and further right is better. Errors cover skipped frames too. Means over seeds."
    return Chart("rate_distortion", caption, figure)


def grids(table: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 1, width=5.2, height=3.0)
    axes = grid[0, 0]
    for codec, rows in table.groupby("codec", sort=False):
        style = {"color": _RIVALS[str(codec)], "marker": "."} if codec in _RIVALS else plotting.line_style(0)
        axes.plot(rows["size"], rows["ratio"], label=codec, **style)
    axes.set(xlabel="Points along each of the three axes", ylabel="Compression ratio")
    plotting.log_scale(axes, "x", sorted(set(table["size"])))
    plotting.log_scale(axes, "y")
    plotting.legend_above(figure)
    return Chart(
        "grids", "The same field on finer grids, with the rivals at ANTIC's error. One seed.", figure
    )


def frames(errors: pd.DataFrame, picture: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 3, width=2.6, height=2.2)
    planes = picture.pivot(index="y", columns="x", values=["truth", "decoded"])
    truth, decoded = planes["truth"].to_numpy(), planes["decoded"].to_numpy()
    reach, signed = np.abs(decoded - truth).max(), colormaps["RdBu_r"].resampled(_SHADES)
    images = {
        "The last snapshot": (truth, {"cmap": colormaps["viridis"].resampled(_SHADES)}),
        "The first arm's error": (decoded - truth, {"cmap": signed, "vmin": -reach, "vmax": reach}),
    }
    for axes, (title, (values, colours)) in zip(grid[0], images.items(), strict=False):
        image = axes.imshow(values, origin="lower", aspect="auto", interpolation="nearest", **colours)
        figure.colorbar(image, ax=axes)
        axes.set(title=title, xticks=[], yticks=[])
    axes = grid[0, 2]
    for index, (arm, rows) in enumerate(errors.groupby("arm", sort=False)):
        means = rows.groupby("time").agg({"relative_l2": "mean", "kept": "all"})
        style = plotting.line_style(index) | {"markevery": means["kept"].tolist(), "markersize": 3}
        axes.plot(means.index, 100 * means["relative_l2"], label=arm, **style)
    axes.set(title="Relative L2 error (%)", xlabel="Time", ylim=(0, None))
    plotting.legend_above(figure)
    caption = "One seed. Marks are kept frames. Pictures show the first channel, and in 3D the middle plane."
    return Chart("frames", caption, figure)


def selections(activity: pd.DataFrame, kept: pd.DataFrame) -> Chart:
    flows = activity.groupby("flow", sort=False)
    count = flows.ngroups
    figure, grid = plotting.panels(2, count, width=4.4, height=1.6, height_ratios=[2, 1], sharex="col")
    for (above, below), (flow, rows) in zip(grid.T, flows, strict=True):
        above.plot(rows["time"], rows["rms"], color="black")
        above.set(title="Your data" if flow == "yours" else f"The {flow} flow", ylabel="Root mean square")
        chosen = kept[kept["flow"] == flow].groupby("selector", sort=False)["time"]
        for index, (_, times) in enumerate(chosen):
            below.vlines(times, index - 0.35, index + 0.35, color=plotting.COLOURS[index], linewidth=0.6)
        below.set_yticks(range(chosen.ngroups), [f"{name}: {len(times)}" for name, times in chosen])
        below.set(xlabel="Time")
        below.grid(visible=False)
    return Chart("selections", "The frames that each selector keeps, and how many. One seed.", figure)
