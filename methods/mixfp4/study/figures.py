"""The `mixfp4` study's figures."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from hwbed.core.claims import mean_of
from hwbed.core.display import plotting
from hwbed.core.display.headlines import counted
from hwbed.core.study import Chart
from hwbed.methods.mixfp4.study import distributions
from hwbed.methods.mixfp4.study.arms import Arm
from hwbed.methods.mixfp4.study.tables import Point

_QUALITY = "Each model's distance from the unquantized one, with 95% intervals. Left is better."
_COST = (
    "Quality against the simulated cost of a million tokens; down and left is better. The dashed line is the "
    "unquantized model's cost. Costs in the grey band tie with the cheapest, and the ring marks the most "
    "faithful of those, unless that is the unquantized model."
)
_MARKERS = "os^DvPX*<>ph"
_GAIN = (
    "The change in output tokens per second with 4-bit weights. Inside the grey band it is a tie. W4A4 "
    "is for E2M1 formats. W4A4-MIX, if shown, is MixFP4 weights with NVFP4 activations."
)
_MOST_MODELS = 2
_MOST_GPUS = 3


def charts(point: Point) -> Iterator[Chart]:
    if len(point.costs):
        yield _quality_and_cost(point)
    if point.arms:
        yield _quality(point)
    if len(point.gains):
        yield _serving_gain(point)
    if point.part("qsnr"):
        yield _qsnr(point.qsnr().filter(point.settings.formats))
    if point.part("crest"):
        yield _crest(point)


def _styles(point: Point) -> dict[Arm, dict[str, Any]]:
    """A colour for each format, and a marker for each way. Formats past the eighth are hollow."""
    names = list(dict.fromkeys(arm.format for arm in point.scores if arm != Arm()))
    ways = list(dict.fromkeys(arm.way for arm in point.arms))
    return {
        arm: {
            "color": plotting.COLOURS[names.index(arm.format) % len(plotting.COLOURS)],
            "fillstyle": "full" if names.index(arm.format) < len(plotting.COLOURS) else "none",
            "marker": _MARKERS[ways.index(arm.way) % len(_MARKERS)],
            "linestyle": "none",
            "markersize": 5.5,
        }
        for arm in point.arms
    }


def _quality_and_cost(point: Point) -> Chart:
    costs, styles = point.costs, _styles(point)
    gpus = plotting.spread(dict(list(costs.groupby("gpu", sort=False))), _MOST_GPUS)
    loads = sorted({costs["clients"].min(), costs["clients"].max()})
    figure, grid = plotting.panels(len(gpus), len(loads), width=4.4, height=3.0, sharey=True)
    for row, (gpu, rows) in zip(grid, gpus.items(), strict=True):
        for axes, clients in zip(row, loads, strict=True):
            _priced(axes, rows[rows["clients"] == clients], styles)
            axes.set_title(f"{gpu!s}, {counted(clients, 'client')}")
            axes.set_xlabel(f"{point.cost_unit[0].upper()}{point.cost_unit[1:]} for a million tokens")
        row[0].set_ylabel("KL from the base model (nats)")
    if (costs["kl"] > 0).any():
        plotting.log_scale(grid[0, 0], "y")
    shown = [arm for arm in point.arms if arm in set(costs["arm"])]
    keys: dict[str, dict[str, Any]] = {
        f" {arm.format}": styles[arm] | {"marker": "s", "markersize": 8} for arm in shown
    }
    keys |= {f" {point.shown(arm)}": styles[arm] | {"color": "#555555", "fillstyle": "none"} for arm in shown}
    handles = [Line2D([], [], label=label, **style) for label, style in keys.items()]
    figure.legend(handles=handles, loc="outside right center", fontsize=8)
    return Chart("quality_and_cost", f"{point.settings.model.name}. {_COST}", figure)


def _priced(axes: Axes, rows: pd.DataFrame, styles: Mapping[Arm, dict[str, Any]]) -> None:
    cheapest = rows.nsmallest(1, "cost").iloc[0]
    edge = cheapest["cost"] * (1 + rows["band"].max())
    axes.axvspan(cheapest["cost"], edge, color="#000000", alpha=0.07, linewidth=0)
    for each in rows.to_dict("records"):
        if each["arm"] == Arm():
            axes.axvline(each["cost"], color="#555555", linewidth=1, linestyle="--")
            continue
        axes.plot(each["cost"], each["kl"], **styles[each["arm"]])
        if each["pick"]:
            axes.plot(each["cost"], each["kl"], "o", color="#000000", fillstyle="none", markersize=12)


def _quality(point: Point) -> Chart:
    arms, styles = point.arms, _styles(point)
    figure, grid = plotting.panels(1, 3, width=3.1, height=0.6 + 0.2 * len(arms), sharey=True)
    divergence, disagreement, perplexity = grid[0]
    for place, arm in enumerate(arms):
        differing = mean_of(1 - point.scores[arm]["agreement"])
        for axes, found in zip(grid[0], (point.kl(arm), differing, point.change(arm, Arm())), strict=True):
            mean, low, high = np.array(found[:3], float)
            axes.errorbar(mean, place, xerr=[[mean - low], [high - mean]], linewidth=1.2, **styles[arm])
    divergence.set_yticks(range(len(arms)), [f"{arm.format}, {point.shown(arm)}" for arm in arms], fontsize=8)
    divergence.set(ylim=(len(arms) - 0.5, -0.5), xlabel="KL (nats a token)")
    disagreement.set_xlabel("Another top token")
    perplexity.set_xlabel("Change in perplexity")
    for axes in (disagreement, perplexity):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    for axes in grid[0]:
        axes.axvline(0, color="#555555", linewidth=0.8)
    return Chart("quality", f"{point.settings.model.name}. {_QUALITY}", figure)


def _serving_gain(point: Point) -> Chart:
    served = plotting.spread(dict(list(point.gains.groupby("served_model", sort=False))), _MOST_MODELS)
    figure, grid = plotting.panels(1, len(served), width=3.7, height=3.5, sharey=True)
    for axes, (model, gains) in zip(grid[0], served.items(), strict=True):
        axes.set_title(str(model))
        _gain(axes, gains)
    plotting.legend(grid[0, 0], fontsize=7.5)
    return Chart("serving_gain", _GAIN, figure)


def _gain(axes: Axes, gains: pd.DataFrame) -> None:
    for index, ((gpu, scheme), rows) in enumerate(gains.groupby(["gpu", "scheme"], sort=False)):
        rows = rows.sort_values("clients")
        style = plotting.line_style(index)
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
