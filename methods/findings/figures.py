"""The figures of the `batching-paper` and `crossover-causes` studies."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from hwbed.core import plotting
from hwbed.core.study import Chart
from hwbed.methods.crossover.gain_plots import GAIN, SIGNED, decode_share_axis, gain_maps
from hwbed.methods.findings.slopes import first_dearer_share


def published(table: pd.DataFrame) -> Chart:
    figure, (axes,) = plotting.wrapped_panels(1, width=8.2, height=0.28 * len(table) + 0.5)
    stars = table["traffic"].map(lambda traffic: "" if traffic == "as published" else " *")
    names, gains, band = table["experiment"] + stars, table["simulated"], table["band"]
    ratio, label = 1 + gains, "Simulated, with its band"
    reach = [ratio - ratio / (1 + band), ratio * band]
    axes.errorbar(gains, names, xerr=reach, fmt="o", color=plotting.COLOURS[0], elinewidth=1, label=label)
    axes.plot(table["published"], names, "D", color=plotting.COLOURS[1], zorder=3, label="Published")
    axes.axvline(0, color="#555555", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Throughput gain over MB: EB's, or under shifts EB+'s")
    axes.xaxis.set_major_formatter(SIGNED)
    plotting.legend_above(figure)
    return Chart(
        "published_gains",
        "The paper's gains beside ours. A star marks traffic that the paper does not publish, where only "
        "the sign is comparable.",
        figure,
    )


def slopes(by_gpu: Mapping[str, "pd.Series[float]"]) -> Chart:
    figure, panels = plotting.wrapped_panels(len(by_gpu), width=4.1)
    for axes, (gpu, slope) in zip(panels, by_gpu.items(), strict=True):
        share = first_dearer_share(slope)
        axes.plot(slope, label="Slope", **plotting.line_style(0))
        axes.axhline(slope.iloc[-1], color="#555555", linewidth=0.8, linestyle="--", label="Decode alone")
        label = "First share above it"
        axes.plot(share, slope[share], "o", markersize=11, fillstyle="none", color="black", label=label)
        axes.set(title=gpu, ylabel="Slope (µs per token)", ylim=(0, 1.12 * slope.max()))
        decode_share_axis(axes)
    plotting.legend_above(figure)
    return Chart(
        "decode_shares",
        "Step time against tokens, for Qwen3-4B steps of 640 to 2,560 tokens with one prompt and contexts "
        "of 32.",
        figure,
    )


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
