"""The `ifci` study's figures."""

import numpy as np
import pandas as pd

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.ifci.stages import STAGE_COLOURS, STAGES


def classes(table: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 1, width=6.4, height=0.9 + 0.45 * len(table))
    axes, places = grid[0, 0], np.arange(len(table))
    for offset, (stage, label) in enumerate(STAGES.items(), start=-1):
        counts = table[f"incomplete_{stage}"]
        shares = 100 * counts / table["classes"]
        bars = axes.barh(places + 0.28 * offset, shares, 0.26, color=STAGE_COLOURS[stage], label=label)
        axes.bar_label(bars, [f"{count:,}" for count in counts], padding=2, fontsize=7)
    rows = table.to_dict("records")
    names = [f"{row['environments']}\n{row['nodes']} nodes, {row['classes']:,} classes" for row in rows]
    axes.set_yticks(places, names)
    axes.set_xlabel("classes with a compelled mark left as a circle (%)")
    axes.set_xlim(0, max(axes.get_xlim()[1], 1) * 1.05)
    axes.invert_yaxis()
    axes.grid(visible=False, axis="y")
    plotting.legend_above(figure)
    return Chart("classes", "What each stage misses, over every ADMG. The numbers count classes.", figure)


def trials(means: pd.DataFrame) -> Chart:
    means = means[means["arm"].isin(STAGES.values())]
    densities = means["bidirected"].unique()
    figure, grid = plotting.panels(2, len(densities), height=2.1, sharex=True, sharey="row")
    for column, density in zip(grid.T, densities, strict=True):
        for index, (tests, own) in enumerate(means[means["bidirected"] == density].groupby("tests")):
            for axes, name in zip(column, ("shd", "f1"), strict=True):
                places, margin = np.arange(len(own)) + 0.08 * (index - 0.5), own[f"{name}_high"] - own[name]
                label = "tests on data" if tests == "data" else "oracle"
                axes.errorbar(places, own[name], margin.fillna(0), label=label, **plotting.line_style(index))
        column[0].set_title(f"bidirected density {density:g}")
        column[1].set(xticks=range(len(STAGES)), xticklabels=STAGES.values(), xlim=(-0.4, len(STAGES) - 0.6))
    grid[0, 0].set_ylabel("SHD (lower is better)")
    grid[1, 0].set_ylabel("endpoint F1")
    plotting.legend_above(figure)
    caption = "Each stage against all that the environments can show. Bars are 95% intervals over the trials."
    return Chart("trials", caption, figure)
