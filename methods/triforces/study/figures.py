"""The `triforces` study's figures."""

import numpy as np
import pandas as pd

from hwbed.core.claims import mean_of
from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.triforces.study.claims import ERRORS, MATTERS, gains, probe_ratios
from hwbed.methods.triforces.study.settings import ARMS, LINEAR

_UNITS = {"energy": "Energy MAE (meV/atom)", "force": "Force MAE (meV/Å)"}


def streams(tests: pd.DataFrame) -> Chart:
    """Take the test errors at one size."""
    figure, grid = plotting.panels(1, 2, width=3.3, height=2.7, sharey=True)
    networks = tests.groupby("network", sort=False)
    for axes, error in zip(grid[0], ERRORS, strict=True):
        for index, (_, rows) in enumerate(networks):
            cuts, colour = 100 * gains(rows, "both", "matched", error), plotting.COLOURS[index]
            mean = mean_of(cuts)
            axes.plot(np.full(len(cuts), index - 0.1), cuts, ".", color=colour)
            axes.plot([index + 0.1] * 2, [mean.low, mean.high], color=colour)
            axes.plot(index + 0.1, mean.value, "s", color=colour)
        axes.axhline(0, color="#555555", linewidth=0.8)
        axes.axhline(100 * MATTERS, color="#555555", linestyle=":", label="the smallest cut that matters")
        axes.set_xticks(range(networks.ngroups), [str(name) for name, _ in networks])
        axes.set(title=f"{error.capitalize()} error", xlabel="Network", xlim=(-0.6, networks.ngroups - 0.4))
    grid[0, 0].set_ylabel("Cut by both streams (%)")
    plotting.legend_above(figure)
    caption = "Against the same network, widened to as many parameters. Seeds, and their mean's 95% interval."
    return Chart("streams", caption, figure)


def learning_curves(runs: pd.DataFrame, network: str, labels: str) -> Chart:
    sets, sizes = list(runs["set"].unique()), sorted(set(runs["structures"]))
    shown = {error: column for error, column in ERRORS.items() if runs[column].notna().any()}
    figure, grid = plotting.panels(len(sets), len(shown), width=4.0, height=2.9)
    for name, row in zip(sets, grid, strict=True):
        for axes, (error, column) in zip(row, shown.items(), strict=True):
            known = runs[(runs["set"] == name) & (runs[column] > 0)]
            if known.empty:
                axes.set_axis_off()
                continue
            for (around, arm), rows in known.groupby(["network", "arm"], sort=False):
                by_size = rows.groupby("structures")[column].agg(["median", "min", "max"])
                if arm == LINEAR:
                    axes.plot(by_size["median"], ":.", color="#555555", label="elements alone")
                    continue
                index = list(ARMS).index(str(arm))
                style = plotting.line_style(index) | {"label": arm, "linewidth": 1.4, "markersize": 4}
                if around != network:
                    style |= {"label": f"{around}, {arm}", "linestyle": "none", "fillstyle": "none"}
                x = by_size.index * 1.03 ** (index - 2.5 + 6 * (around != network))  # Bars would overlap.
                axes.plot(x, by_size["median"], **style)
                axes.vlines(x, by_size["min"], by_size["max"], color=style["color"], linewidth=0.7)
            axes.set(title=f"The {name} set", xlabel="Training structures", ylabel=_UNITS[error])
            plotting.log_scale(axes, "x", sizes)
            plotting.log_scale(axes, "y")
    plotting.legend_above(figure)
    marks = f"Filled marks are around the network {network}."
    return Chart("learning_curves", f"Medians and ranges over seeds, against {labels}. {marks}", figure)


def pretraining(trace: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 3, width=3.0, height=2.3)
    titles = {
        "left": "Share of the noise left",
        "mask": "Masked elements' cross-entropy",
        "jepa": "JEPA loss",
    }
    trace = trace.assign(left=trace["denoise"] / trace["noise"])
    for index, (part, rows) in enumerate(trace.groupby("part", sort=False)):
        means, style = rows.groupby("step")[list(titles)].mean(), plotting.line_style(index, markers=False)
        for axes, (column, title) in zip(grid[0], titles.items(), strict=True):
            axes.plot(means[column], label=f"for the {part}", **style)
            axes.set(title=title, xlabel="Step")
    for axes in grid[0]:
        axes.set_ylim(bottom=0)
    plotting.legend_above(figure)
    return Chart("pretraining", "The three losses on the training batches. Means over seeds.", figure)


def probes(runs: pd.DataFrame) -> Chart:
    targets, names = list(runs["target"].unique()), list(runs["features"].unique()[2:])
    figure, grid = plotting.panels(1, 1, width=max(5.5, 0.85 * len(targets)))
    axes = grid[0, 0]
    for index, name in enumerate(names):
        ratios = probe_ratios(runs, name, "counts").agg(["median", "min", "max"]).T
        x = np.arange(len(targets)) + 0.26 * (index - 1)
        axes.bar(x, ratios["median"], 0.24, color=plotting.COLOURS[index], label=name)
        axes.vlines(x, ratios["min"], ratios["max"], color="black", linewidth=0.8)
    axes.axhline(1, color="#555555", linestyle=":", label="counts alone")
    axes.set_xticks(range(len(targets)), targets)
    axes.set_ylabel("MAE over that of element counts")
    axes.grid(visible=False, axis="x")
    plotting.legend_above(figure)
    return Chart("probes", "Ridge probes on frozen embeddings. Medians and ranges over seeds.", figure)
