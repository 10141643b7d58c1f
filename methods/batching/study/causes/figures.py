"""The `crossover-causes` study's figures."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.batching.study.crossover.gain_plots import GAIN, SIGNED, gain_maps


def waterfall(start: float, effects: "pd.Series[float]", gpus: Sequence[str]) -> Chart:
    figure, (axes,) = plotting.wrapped_panels(1, width=7, height=3)
    heights = np.array([start, *effects, start + effects.sum()])
    tops = np.cumsum(heights[:-1])
    colours = ["#777777", *(plotting.COLOURS[int(effect > 0)] for effect in effects), "#777777"]
    x = np.arange(len(heights))
    bars = axes.bar(x, heights, 0.7, bottom=[0, *tops[:-1], 0], color=colours)
    axes.hlines(tops, x[:-1] + 0.35, x[:-1] + 0.65, color="#555555", linewidth=0.8)
    axes.bar_label(bars, [SIGNED(round(height, 2)) for height in heights], padding=2)
    factors = [name.replace(" and ", "\nand ") for name in effects.index]
    axes.set_xticks(x, [gpus[0], *factors, gpus[1]], fontsize=8)
    axes.set_ylabel(GAIN)
    axes.yaxis.set_major_formatter(SIGNED)
    axes.grid(False, axis="x")
    axes.use_sticky_edges = False
    axes.margins(y=0.1)
    caption = "From one GPU's gain to the other's, a part at a time, averaged over every order of the parts."
    return Chart("causes", caption, figure)


def cause_maps(grids: Mapping[str, pd.DataFrame]) -> Chart:
    figure, panels = gain_maps({name: pd.DataFrame(grid.to_numpy()) for name, grid in grids.items()})
    for axes, grid in zip(panels, grids.values(), strict=True):
        axes.set_xticks(range(grid.shape[1]), [f"{bandwidth:,.0f}" for bandwidth in grid.columns])
        axes.set_yticks(range(grid.shape[0]), [f"×{scale:g}" for scale in grid.index])
        axes.set_xlabel("Memory bandwidth (GB/s)")
    figure.supylabel("Interference, against the kernel's own", fontsize=9)
    return Chart(
        "bandwidth_and_interference",
        "EB's gain in percent, with bandwidth and interference varied apart. At ×0, attention costs the "
        "same mixed as apart.",
        figure,
    )
