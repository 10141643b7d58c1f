"""The `ifci` study's figures."""

import numpy as np
import pandas as pd

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.ifci.stages import STAGE_COLOURS, STAGES
from hwbed.methods.ifci.study.claims import SHD_THAT_MATTERS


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


def trials(gains: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 1, width=5.6, height=2.6)
    axes, places = grid[0, 0], np.arange(len(gains))
    margins = (gains["high"] - gains["shd_gain"]).fillna(0)
    axes.errorbar(
        places, gains["shd_gain"], margins, label="completed graph over I-FCI", **plotting.line_style(0)
    )
    axes.axhline(0, color="#555555", linewidth=0.8)
    axes.axhline(SHD_THAT_MATTERS, color="#555555", linewidth=1, linestyle=":", label="a gain that matters")
    axes.set_xticks(places, [f"{rows:,.0f}" if np.isfinite(rows) else "unlimited" for rows in gains["rows"]])
    axes.set(xlabel="Rows in each environment", ylabel="More right edges in a graph")
    plotting.legend_above(figure)
    return Chart("trials", "What completion gains as the data grows, with 95% intervals over seeds.", figure)
