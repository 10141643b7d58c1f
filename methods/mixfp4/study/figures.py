"""The `mixfp4` study's figures."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.mixfp4.study import distributions
from hwbed.methods.mixfp4.study.tables import Point

_COST = "Each format's change in perplexity against the unquantized model, with its paired 95% interval."
_GAIN = (
    "The change in output tokens per second with 4-bit weights. Inside the grey band it is a tie. W4A4 "
    "is for E2M1 formats. W4A4-MIX, if shown, is MixFP4 weights with NVFP4 activations."
)
_MOST_MODELS = 2


def charts(point: Point) -> Iterator[Chart]:
    if point.changes or len(point.gains):
        yield _cost_and_gain(point)
    if point.part("qsnr"):
        yield _qsnr(point.qsnr().filter(point.settings.formats))
    if point.part("crest"):
        yield _crest(point)


def _cost_and_gain(point: Point) -> Chart:
    served = dict(list(point.gains.groupby("served_model", sort=False))) if len(point.gains) else {}
    served = plotting.spread(served, _MOST_MODELS)
    figure, grid = plotting.panels(1, bool(point.changes) + len(served), width=3.7, height=3.5)
    panels = list(grid.flat)
    if point.changes:
        _cost(panels.pop(0), point)
    for axes, (model, gains) in zip(panels, served.items(), strict=True):
        axes.set_title(f"Gain, simulated: {model!s}")
        _gain(axes, gains)
        if axes is not panels[0]:
            axes.sharey(panels[0])
    if served:
        panels[0].autoscale(axis="y")
        plotting.legend(panels[0], fontsize=7.5)
    caption = " ".join(text for text, shown in ((_COST, point.changes), (_GAIN, served)) if shown)
    return Chart("cost_and_gain" if point.changes else "serving_gain", caption, figure)


def _cost(axes: Axes, point: Point) -> None:
    changes = point.changes
    names, arms = (list(dict.fromkeys(keys)) for keys in zip(*changes, strict=True))
    for index, arm in enumerate(arms):
        own = {names.index(name): change for (name, its_arm), change in changes.items() if its_arm == arm}
        mean, low, high = np.transpose(list(own.values()))
        places = np.array(list(own)) + 0.22 * (index - (len(arms) - 1) / 2)
        style = plotting.line_style(index)
        style.update(linestyle="none", markersize=4.5, linewidth=1.3)
        axes.errorbar(mean, places, xerr=[mean - low, high - mean], label=point.shown(arm), **style)
    axes.axvline(0, color="#555555", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel="Change in perplexity")
    axes.set_title(f"Cost, emulated: {point.settings.model.name}")
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    plotting.legend(axes, fontsize=7.5)


def _gain(axes: Axes, gains: pd.DataFrame) -> None:
    for index, ((gpu, scheme), rows) in enumerate(gains.groupby(["gpu", "scheme"], sort=False)):
        rows = rows.sort_values("clients")
        style = plotting.line_style(index)
        style["color"] = plotting.COLOURS[(index + 3) % len(plotting.COLOURS)]  # not the first panel's
        axes.plot(rows["clients"], rows["gain"], label=f"{gpu}, {str(scheme).upper()}", **style)
    band = gains["band"].max()
    axes.axhspan(1 / (1 + band) - 1, band, color="#000000", alpha=0.07, linewidth=0)
    axes.set(xlabel="Clients", ylabel="Change in throughput")
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    plotting.log_scale(axes, "x", sorted(gains["clients"].unique()))


def _qsnr(table: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 1, width=6.5, height=0.9 + 0.45 * len(table))
    axes = grid[0, 0]
    for index, name in enumerate(table):
        places = np.arange(len(table)) + 0.6 * ((index + 0.5) / table.shape[1] - 0.5)
        style = plotting.line_style(index) | {"linestyle": "none", "markersize": 5}
        axes.plot(table[name], places, label=name, **style)
    for row in range(0, len(table), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#000000", alpha=0.04, linewidth=0)
    axes.set_yticks(range(len(table)), table.index)
    axes.set(ylim=(len(table) - 0.5, -0.5), xlabel="QSNR (dB); higher is better")
    axes.grid(visible=False, axis="y")
    plotting.legend_above(figure, 6 if max(map(len, table.columns)) < 10 else 3)
    return Chart("qsnr", "Signal to quantization noise, by format and by the values' distribution.", figure)


def _crest(point: Point) -> Chart:
    size, outcome = point.settings.format("mixfp4").block_size, point.part("crest")[0].result
    bins, modelled = outcome.tables["crest_bins"], distributions.modelled_crossover(size)
    figure, grid = plotting.panels(1, 2, width=3.9, height=2.9, sharex=True)
    noise, choice = grid[0]
    models = dict(zip(("nvint4", "nvfp4"), distributions.modelled_noise(bins["crest"], size), strict=True))
    for index, name in enumerate(("mixfp4", "nvfp4", "nvint4")):
        colour = plotting.COLOURS[index]
        noise.plot(bins["crest"], -10 * np.log10(bins[name]), color=colour, label=name)
        if name in models:
            noise.plot(bins["crest"], -10 * np.log10(models[name]), ":", color=colour, label=f"{name}, model")
    noise.set(xlabel="Crest factor of the block", ylabel="QSNR (dB)")
    plotting.legend(noise, fontsize=7.5)
    found = outcome.metrics["crossover"]
    if found > 0:
        noise.axvline(found, color="#555555", linewidth=0.8)
    choice.axvline(modelled, color="#555555", linewidth=0.8, linestyle=":", label=f"model: {modelled:.3f}")
    choice.plot(bins["crest"], bins["e1m2_share"], color=plotting.COLOURS[0], label="blocks that take E1M2")
    heights = 0.4 * bins["blocks"] / bins["blocks"].max()
    choice.fill_between(bins["crest"], heights, color="#dddddd", linewidth=0, label="where the blocks are")
    choice.set(xlabel="Crest factor of the block", ylim=(0, 1.02))
    choice.yaxis.set_major_formatter(PercentFormatter(1, 0))
    plotting.legend(choice, fontsize=7.5, loc="upper right")
    crossing = f"Integers lead below {found:.2f} (the line)" if found > 0 else "The curves do not cross"
    return Chart(
        "crest_crossover",
        f"Gaussian blocks of {size}, by crest factor: the largest magnitude over the RMS. {crossing}, "
        f"and the paper's model, which has exact scales, says {modelled:.2f}. Choosing by that figure "
        f"agrees with MixFP4's choice in {outcome.metrics['rule_agrees']:.0%} of blocks, and loses "
        f"{outcome.metrics['rule_loses_db']:.1f} dB.",
        figure,
    )
