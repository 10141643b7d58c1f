"""The figures of the `batching-paper` and `crossover-causes` studies."""

from collections.abc import Mapping

import pandas as pd

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.batching.study.crossover.gain_plots import SIGNED, decode_share_axis
from hwbed.methods.batching.study.paper.slopes import first_dearer_share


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
